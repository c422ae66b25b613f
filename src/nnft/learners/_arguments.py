"""Checks of labels, matrices and noise levels, and the mean of seeded draws."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft.errors import InputError

HIGHEST_ORDER = 32


def finite(name: str, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must hold real numbers ({error}).") from None
    if not array.size or not np.isfinite(array).all():
        raise InputError(f"`{name}` is empty or has an entry that is not finite. Replace it.")
    return array


def vector(name: str, value: ArrayLike, size: int | None = None) -> np.ndarray:
    """One number for each label. Several labels for each input are read row by row."""
    array = finite(name, value)
    if size is not None and array.ndim == 0:
        return np.full(size, array)
    if size not in (None, array.size):
        raise InputError(f"`{name}` has {array.size:,} entries, but there are {size:,} labels.")
    return array.ravel()


def square(name: str, value: ArrayLike, size: int | None = None) -> np.ndarray:
    array = finite(name, value)
    if array.ndim != 2 or array.shape != (size or len(array),) * 2:
        wanted = f"{size} × {size}" if size else "square"
        raise InputError(f"`{name}` must be a {wanted} matrix, but has shape {array.shape}.")
    return array


def indices(name: str, value: ArrayLike, size: int) -> np.ndarray:
    array = np.atleast_1d(value)
    if array.dtype.kind not in "iu" or not array.size or array.min() < 0 or array.max() >= size:
        raise InputError(f"`{name}` must list whole numbers from 0 to {size - 1:,}.")
    return array


def positive(name: str, value: Any) -> float:
    return _checks.real(name, value, 1e-100)


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(_checks.seed(seed))


def average(draws: ArrayLike, method: str, seed: int) -> sampling.Estimate:
    """The mean of independent draws, which may be as few as two."""
    found = sampling.jackknife(draws, lambda kept: kept.mean(0))
    return replace(found, estimator="mean", method=method, seed=seed)
