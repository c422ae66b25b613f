"""Argument checks that the field theories share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError, NumericalError

MOST_DIMENSIONS, _MOST_COMPONENTS, _LARGEST = 32, 1024, 10**12


def number(name: str, value: Any, low: float = -1e12, high: float = 1e12) -> Any:
    """A NumPy scalar, which JAX treats as data: changing it never recompiles."""
    return np.float64(_checks.real(name, value, low, high))


def positive(name: str, value: Any) -> Any:
    return number(name, value, 1e-12)


def dimension(value: Any, low: int = 1, high: int = MOST_DIMENSIONS) -> int:
    return _checks.integer("dim", value, low, high)


def width(value: Any) -> int:
    return _checks.integer("width", value, 1, _LARGEST)


def components(value: Any) -> int:
    return _checks.integer("components", value, 1, _MOST_COMPONENTS)


def array(name: str, value: Any, low: float = -_LARGEST) -> np.ndarray:
    """A copy, which later edits of the caller's array do not reach."""
    return _checks.array(name, value, low, _LARGEST).copy()


def together(**arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return np.broadcast_arrays(*arrays.values())
    except ValueError:
        shapes = " and ".join(f"`{name}` {value.shape}" for name, value in arrays.items())
        raise InputError(f"The shapes of {shapes} must broadcast together.") from None


def functions(name: str, value: Any) -> dict[str, Any]:
    """A dict of names and functions, which may be left out."""
    value = {} if value is None else _checks.instance(name, value, Mapping, "a dict of functions")
    for key in value:
        _checks.function(
            f"{name}[{key!r}]", value[_checks.instance(f"A key of {name}", key, str, "text")]
        )
    return dict(value)


def finite(values: Any) -> Any:
    """A calculated result, unless it has overflowed."""
    if not np.isfinite(values).all():
        raise NumericalError(
            "The result is outside the range of float64. Use smaller coordinates or a lower order."
        )
    return values


def per_axis(name: str, value: Any, dim: int | None = None) -> list[Any]:
    """One entry for each axis. A single number stands for all of `dim`, or for one axis."""
    _checks.concrete(name, value)
    if not isinstance(value, Sequence) and np.ndim(value) == 0:
        return [value] * (dim or 1)
    if not 0 < len(value) <= MOST_DIMENSIONS or len(value) != (dim or len(value)):
        wanted = dim or f"1 to {MOST_DIMENSIONS}"
        raise InputError(f"`{name}` must have {wanted} entries, but has {len(value)}.")
    return list(value)


def counts(name: str, value: Any, dim: int | None = None, low: int = 1) -> tuple[int, ...]:
    return tuple(_checks.integer(name, size, low, 2**30) for size in per_axis(name, value, dim))


def lengths(name: str, value: Any, dim: int | None = None) -> np.ndarray:
    return np.array([positive(name, length) for length in per_axis(name, value, dim)])


def points(name: str, x: ArrayLike, columns: int) -> np.ndarray:
    x = _checks.inputs(name, x)
    if x.shape[1:] != (columns,):
        raise InputError(
            f"`{name}` must have shape (points, {columns}) for this field, but has shape {x.shape}."
        )
    return array(name, x)


def vector(name: str, value: Any, size: int) -> np.ndarray:
    value = array(name, value)
    if value.shape != (size,):
        raise InputError(f"`{name}` must list {size} numbers, but has shape {value.shape}.")
    return value


def indices(name: str, value: ArrayLike, count: int) -> np.ndarray:
    if not np.isin(value, np.arange(count)).all():
        raise InputError(f"{name} must hold whole numbers from 0 to {count - 1}.")
    return np.asarray(value, np.intp)


def result_of(name: str, function: Callable[[], Any]) -> Any:
    """The shapes that a JAX function returns, unless it closes over a traced value."""
    traced, like = jax.make_jaxpr(function, return_shape=True)()
    _checks.concrete(name, traced.consts)
    return like
