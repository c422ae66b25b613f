"""Argument checks that the field theories share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError, NumericalError
from nnft.sampling._chains.chain import Observables

MOST_DIMENSIONS = 32
_MOST_COMPONENTS = 1024
_LARGEST = 10**12  # for a width or a coordinate

Result = TypeVar("Result", bound=ArrayLike)


def number(name: str, value: object, low: float = -1e12, high: float = 1e12) -> float:
    """A NumPy scalar, which JAX treats as data: changing it never recompiles."""
    return np.float64(_checks.real(name, value, low, high))


def positive(name: str, value: object) -> float:
    return number(name, value, 1e-12)


def dimension(value: object, low: int = 1, high: int = MOST_DIMENSIONS) -> int:
    return _checks.integer("dim", value, low, high)


def width(value: object) -> int:
    return _checks.integer("width", value, 1, _LARGEST)


def components(value: object) -> int:
    return _checks.integer("components", value, 1, _MOST_COMPONENTS)


def array(name: str, value: object, low: float = -_LARGEST) -> np.ndarray:
    """A copy, which later edits of the caller's array do not reach."""
    return _checks.array(name, value, low, _LARGEST).copy()


def together(**arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return np.broadcast_arrays(*arrays.values())
    except ValueError:
        shapes = " and ".join(f"`{name}` {value.shape}" for name, value in arrays.items())
        raise InputError(f"The shapes of {shapes} must broadcast together.") from None


def functions(name: str, value: Observables | None) -> Observables:
    """A copy of a dict of names and functions, which may be left out."""
    if value is None:
        return {}
    _checks.instance(name, value, Mapping, "a dict of functions")
    for key, function in value.items():
        _checks.instance(f"A key of {name}", key, str, "text")
        _checks.function(f"{name}[{key!r}]", function)
    return dict(value)


def finite_result(values: Result) -> Result:
    """A calculated result, unless it has overflowed."""
    if not np.isfinite(values).all():
        raise NumericalError(
            "The result is outside the range of float64. Use smaller coordinates or a lower order."
        )
    return values


def per_axis(name: str, value: Any, dim: int | None = None) -> Sequence[object]:
    """One entry for each axis. A single number stands for all of `dim`, or for one axis."""
    _checks.concrete(name, value)
    if not isinstance(value, Sequence) and np.ndim(value) == 0:
        return [value] * (dim or 1)
    if not 0 < len(value) <= MOST_DIMENSIONS or len(value) != (dim or len(value)):
        wanted = dim or f"1 to {MOST_DIMENSIONS}"
        raise InputError(f"`{name}` must have {wanted} entries, but has {len(value)}.")
    return list(value)


def counts(name: str, value: ArrayLike, dim: int | None = None, low: int = 1) -> tuple[int, ...]:
    return tuple(_checks.integer(name, size, low, 2**30) for size in per_axis(name, value, dim))


def lengths(name: str, value: ArrayLike, dim: int | None = None) -> np.ndarray:
    return np.array([positive(name, length) for length in per_axis(name, value, dim)])


def points(name: str, x: ArrayLike, columns: int) -> np.ndarray:
    x = _checks.inputs(name, x)
    if x.shape[1:] != (columns,):
        raise InputError(
            f"`{name}` must have shape (points, {columns}) for this field, but has shape {x.shape}."
        )
    return array(name, x)


def vector(name: str, value: ArrayLike, size: int) -> np.ndarray:
    value = array(name, value)
    if value.shape != (size,):
        raise InputError(f"`{name}` must list {size} numbers, but has shape {value.shape}.")
    return value


def indices(name: str, value: ArrayLike, count: int) -> np.ndarray:
    if np.asarray(value).dtype == bool or not np.isin(value, np.arange(count)).all():
        raise InputError(f"{name} must hold whole numbers from 0 to {count - 1}.")
    return np.asarray(value, np.intp)
