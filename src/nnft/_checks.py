"""Argument checks that the public calls share."""

import copy
import inspect
import math
import numbers
import reprlib
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft._memory import within_ram
from nnft.errors import InputError, NumericalError, TooLargeError, TracedError

Entries = Sequence[Sequence[int]]

_LARGEST_COUNT = 10**15
PURE_CALLS = "a pure call, such as net.kernel, net.apply or net.draw"


def integer(name: str, value: Any, low: int = 1, high: float = _LARGEST_COUNT) -> int:
    """`value` as an int in [low, high]. Whole floats such as 1e6 count."""
    concrete(name, value)
    if not (_is_real(value) and low <= value <= high and value % 1 == 0):
        limits = (
            f"of at least {low}"
            if high == _LARGEST_COUNT and not _exceeds(value, high)
            else f"from {low} to {high:,}"
        )
        raise InputError(
            f"`{name}` must be a whole number {limits}, but got {reprlib.repr(value)}."
        )
    return int(value)


def real(name: str, value: Any, low: float = -1e100, high: float = 1e100) -> float:
    """`value` as a float in [low, high]. The default limits keep its square finite."""
    concrete(name, value)
    if getattr(value, "shape", None) == ():
        value = value.item()
    if not (_is_real(value) and low <= value <= high):
        raise InputError(
            f"`{name}` must be a number from {low:g} to {high:g}, but got {reprlib.repr(value)}."
        )
    return float(value)


def scalar(name: str, value: Any, low: float = 0, high: float = 1e100) -> Any:
    """`real` as a NumPy scalar, which JAX treats as data. A value being traced passes as it is."""
    return value if is_traced(value) else np.float64(real(name, value, low, high))


def is_traced(value: Any) -> bool:
    jax = sys.modules.get("jax")  # not imported here, so that the command line starts at once
    return jax is not None and isinstance(value, jax.core.Tracer)


def concrete(name: str, value: Any, pure: str = PURE_CALLS) -> None:
    """Refuse a value that JAX is tracing, since reading it would drop its derivative.

    `pure` names the call to use instead. `value` may be a network, or any other pytree.
    """
    jax = sys.modules.get("jax")
    if jax is not None and any(map(is_traced, jax.tree.leaves(value))):
        raise TracedError(
            f"`{name}` is being traced by jax.grad, jit or vmap, but this call needs plain "
            f"numbers. Inside those, use {pure}."
        )


def _exceeds(value: Any, limit: float) -> bool:
    return _is_real(value) and value > limit


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def seed(value: Any) -> int:
    return integer("seed", value, 0, 2**63 - 1)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(
            f"`{name}` must be one of {', '.join(options)}, but got {reprlib.repr(value)}."
        )
    return value


def float_type(dtype: DTypeLike) -> np.dtype:
    name = getattr(dtype, "__name__", str(dtype))
    return np.dtype(choice("dtype", name, ("float64", "float32")))


def inputs(name: str, x: ArrayLike, dtype: DTypeLike = "float64") -> np.ndarray:
    """`x` as a finite array of shape (sample, …, channel)."""
    dtype = float_type(dtype)
    concrete(name, x)
    try:
        given = _as_numpy(x)
        _can_be_checked(name, given, dtype)
        if given.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {given.dtype}")
        with np.errstate(over="ignore"):
            array = given.astype(dtype, copy=False)
    except TooLargeError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"`{name}` must be an array of real numbers ({error}).") from None
    if array.ndim < 2 or array.size == 0:
        raise InputError(
            f"`{name}` must have shape (inputs, features), with at least one of each, but has "
            f"shape {array.shape}. Use {name}[None, :] for one input, or {name}[:, None] for "
            "one feature."
        )
    return _finite(name, array, given)


def _as_numpy(value: Any) -> np.ndarray:
    """An array in a dtype of NumPy's own. bfloat16 and the 8-bit floats fit into float32."""
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        value = value.float()
    if np.ma.is_masked(value):  # a gap, like NaN
        value = value.astype(float).filled(np.nan)
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _can_be_checked(name: str, given: np.ndarray, dtype: np.dtype) -> None:
    if given.size > 10**8:  # it may be a file, or a broadcast view
        copy_bytes = 0 if given.dtype == dtype else dtype.itemsize
        needed = given.size * (1 + copy_bytes)
        within_ram(f"Checking `{name}`, of shape {given.shape},", needed, "Use less data")


def _finite(name: str, array: np.ndarray, given: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        where = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        place = f"[{', '.join(map(str, where))}]" if where else ""
        raise InputError(
            f"`{name}{place}` is {given[where]}, which is not a finite {array.dtype}. Remove or "
            "replace it."
        )
    return array


def snapshot(name: str, value: Any) -> Any:
    """A copy to keep, which later edits of the caller's array, list or table do not reach.

    A file that is mapped read-only stays where it is, since it may exceed the memory.
    """
    if isinstance(value, np.memmap) and value.mode == "r":
        return value
    if not isinstance(value, np.ndarray) or np.ma.is_masked(value):
        return copy.deepcopy(value)
    if value.size > 10**7:
        within_ram(f"A copy of `{name}`, of shape {value.shape},", value.nbytes, "Use less data")
    return np.array(value)


def frozen(name: str, tree: Any) -> Any:
    """A pytree with read-only copies of its NumPy arrays. Freezing it again copies nothing."""

    def freeze(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and (leaf.flags.writeable or not leaf.flags.owndata):
            leaf = snapshot(name, leaf)
            leaf.flags.writeable = False
        return leaf

    return sys.modules["jax"].tree.map(freeze, tree)


def same_columns(name: str, table: Any, like: Any) -> Any:
    """`table` with its columns in the order of those of `like`, if both name their columns."""
    if not (hasattr(table, "columns") and hasattr(like, "columns")):
        return table
    given, wanted = list(table.columns), list(like.columns)
    if given == wanted:
        return table
    if set(given) != set(wanted) or len(set(given)) != len(given) or len(given) != len(wanted):
        raise InputError(
            f"`{name}` has the columns {reprlib.repr(given)}, but needs {reprlib.repr(wanted)}, "
            "each once. Rename them, or pass an array to match columns by position."
        )
    return table[wanted]


def entries(at: Entries, order: int, points: int) -> np.ndarray:
    """`at` as an array of shape (entries, order) of input indices."""
    try:
        array = np.asarray(at)
    except ValueError:
        array = np.empty(0)
    if array.dtype.kind not in "iu" or array.shape[1:] != (order,) or not len(array):
        raise InputError(
            f"`at` must be a list of entries, each with {order} whole-number input indices, "
            f"such as at=[{(0,) * order}]."
        )
    outside = array[(array < -points) | (array >= points)]
    if outside.size:
        raise InputError(f"`at` names input {outside[0]}, but `x` has rows 0 to {points - 1}.")
    return array.astype(np.intp) % points


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's code that led here."""
    level, frame, package = 1, inspect.currentframe(), str(Path(__file__).parent)
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def out_of_range() -> NumericalError:
    return NumericalError(
        "The correlator is outside the range of float64, because the signal grows or shrinks so "
        "much with depth. Pass normalize=True, or move sigma_w towards criticality."
    )


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"`{name}` must be true or false, but got {reprlib.repr(value)}.")
    return bool(value)


def array(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> np.ndarray:
    """`value` as finite floats in [low, high], of any shape."""
    concrete(name, value)
    try:
        given = _as_numpy(value)
    except ValueError:
        given = np.array(None)
    if given.dtype.kind not in "biuf":
        raise InputError(
            f"`{name}` must be a regular array of finite numbers, but got {reprlib.repr(value)}."
        )
    _can_be_checked(name, given, np.dtype(float))
    _finite(name, given, given)
    if (low, high) != (-math.inf, math.inf) and (
        outside := given[(given < low) | (given > high)]
    ).size:
        raise InputError(f"`{name}` must lie from {low:g} to {high:g}, but holds {outside[0]:g}.")
    return given.astype(float, copy=False)


def function(name: str, value: Any) -> Any:
    return instance(name, value, Callable, "a function")


def instance(name: str, value: Any, kind: Any, what: str) -> Any:
    """`value`, if it is a `kind`. `what` says so in words, with where to get one."""
    if not isinstance(value, kind):
        raise InputError(f"`{name}` must be {what}, but got {type(value).__name__}.")
    return value
