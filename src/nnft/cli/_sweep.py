"""`nnft sweep`."""


def sweep() -> None:
    """Scan a setting of a network."""
