"""`nnft check`."""


def check() -> None:
    """Check the initialisation of a model."""
