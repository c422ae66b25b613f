"""Checks of the sizes and efforts that the studies share."""

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError


def checked_effort(effort: float) -> float:
    return _checks.real("effort", effort, 0.01, 1e4)


def whole_numbers(name: str, values: ArrayLike, most: int = 10**12) -> np.ndarray:
    """The different ones among a list of sizes, in order."""
    if not (listed := _checks.array(name, values).ravel().tolist()):
        raise InputError(f"`{name}` is empty. List whole numbers, such as [32, 64, 128].")
    return np.unique([_checks.integer(name, value, 1, most) for value in listed])
