"""A layer's settings: checked on the way in, and read back for messages and specs."""

import copy
import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from nnft import _checks
from nnft.errors import InputError

T = TypeVar("T")


def size(name: str, value: Any) -> int:
    return _checks.integer(name, value, 1, 10**12)


def sizes(name: str, value: Any, count: int | None = None, most: int = 10**6) -> tuple[int, ...]:
    """One size for each position axis. A single number stands for `count` equal ones."""
    values = list(value) if isinstance(value, Iterable) else [value] * (count or 1)
    if not values or len(values) != (count or len(values)):
        raise InputError(f"`{name}` needs one number for each position axis, but got {value!r}.")
    return tuple(_checks.integer(name, item, 1, most) for item in values)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"`{name}` must be true or false, but got {value!r}.")
    return bool(value)


def numbers(name: str, value: Any) -> Any:
    """A finite array of floats, in NumPy unless it is being traced."""
    if _checks.is_traced(value):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"`{name}` must be a rectangular array of finite numbers.")
    return array.astype(float, copy=False)


def replaced(module: T, **fields: Any) -> T:
    """A copy with other values in some fields. Unlike `dataclasses.replace`, it skips checks."""
    new = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(new, name, value)
    return new


@cache
def parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """The arguments that build a layer. A layer keeps each in an attribute of the same name."""
    found = inspect.signature(getattr(kind, "__init__") if inspect.isclass(kind) else kind)  # noqa: B009
    return {name: parameter for name, parameter in found.parameters.items() if name != "self"}


def as_call(layer: Any) -> str:
    """The call that builds a layer, without the arguments that have their default."""
    words: list[str] = []
    kind: Any = type(layer)
    for name, parameter in parameters(kind).items():
        value = getattr(layer, name, parameter.default)
        if parameter.kind is parameter.VAR_POSITIONAL:
            words.extend(map(repr, value))
        elif parameter.default is parameter.empty:
            words.append(_brief(value))
        elif _brief(value) != _brief(parameter.default):
            words.append(f"{name}={_brief(value)}")
    return f"{kind.__name__}({', '.join(words)})"


def _brief(value: Any) -> str:
    if getattr(value, "ndim", 0):
        return f"<{'×'.join(map(str, value.shape))}>"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
