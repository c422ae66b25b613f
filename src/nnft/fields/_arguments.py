"""Argument checks that the field theories share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError

MOST_DIMENSIONS = 32


def number(name: str, value: Any, low: float = -1e12, high: float = 1e12) -> Any:
    """A NumPy scalar, which JAX treats as data: changing it never recompiles."""
    return np.float64(_checks.real(name, value, low, high))


def positive(name: str, value: Any) -> Any:
    return number(name, value, 1e-12)


def dimension(value: Any, low: int = 1, high: int = MOST_DIMENSIONS) -> int:
    return _checks.integer("dim", value, low, high)


def per_axis(name: str, value: Any, dim: int | None = None) -> list[Any]:
    """One entry for each axis. A single number stands for all of `dim`, or for one axis."""
    if not isinstance(value, Sequence) and np.ndim(value) == 0:
        return [value] * (dim or 1)
    if not len(value) or len(value) != (dim or len(value)):
        raise InputError(f"`{name}` must have {dim or 'some'} entries, but got {value!r}.")
    return list(value)


def counts(name: str, value: Any, dim: int | None = None, low: int = 1) -> tuple[int, ...]:
    return tuple(_checks.integer(name, size, low) for size in per_axis(name, value, dim))


def lengths(name: str, value: Any, dim: int | None = None) -> np.ndarray:
    return np.array([positive(name, length) for length in per_axis(name, value, dim)])


def points(name: str, x: ArrayLike, columns: int) -> np.ndarray:
    x = _checks.inputs(name, x)
    if x.shape[1:] != (columns,):
        raise InputError(
            f"`{name}` must have shape (points, {columns}) for this field, but has shape {x.shape}."
        )
    return x


def vector(name: str, value: Any, size: int) -> np.ndarray:
    if np.shape(value) != (size,):
        raise InputError(f"`{name}` must list {size} numbers, but has shape {np.shape(value)}.")
    return _checks.inputs(name, [value])[0]


def indices(name: str, value: ArrayLike, count: int) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.isin(array, np.arange(count)).all():
        raise InputError(f"{name} must hold whole numbers from 0 to {count - 1}.")
    return array.astype(np.intp)
