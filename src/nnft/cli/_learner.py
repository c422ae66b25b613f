"""`nnft learner`."""


def learner() -> None:
    """Measure how a learner responds to its labels."""
