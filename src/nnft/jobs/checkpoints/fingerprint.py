"""A digest of a value that is the same in every process, to tell one job from another.

Pickles will not do: they name a function without its code, and their bytes vary between runs.
"""

import dataclasses
import dis
import hashlib
import numbers
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

# Code from these folders is known by its name. Users' code is read, since they edit it.
LIBRARIES = (
    str(Path(__file__).parents[2]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)

Named = TypeVar("Named", bound=Callable[..., Any])

_stored_names: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()


def stored_as(name: str) -> Callable[[Named], Named]:
    """Give a class or function the name that checkpoints know it by, where that is not its own.

    A dataclass field does the same with `metadata={"stored_as": name}`.
    """

    def mark(named: Named) -> Named:
        _stored_names[named] = name
        return named

    return mark


class StandIn:
    """Takes the place of a user's function, whose fingerprint it keeps."""

    source: Callable[..., Any]

    def samples(self) -> np.ndarray:
        """Some of the numbers that it computes."""
        raise NotImplementedError


def fingerprint(value: object) -> str:
    return Digester().text(value)


class Digester:
    """Checkpoints store these digests, so what goes into them must never change."""

    def text(self, value: object) -> str:
        return self.digest(value, ()).hex()[:32]

    def digest(self, value: Any, within: tuple[int, ...]) -> bytes:
        if isinstance(value, StandIn):
            value = value.source
        if isinstance(value, numbers.Number | np.bool_):  # 1, 1.0 and np.float64(1) are one number
            value = value.item() if isinstance(value, np.generic) else value
            value = int(value) if isinstance(value, float) and value.is_integer() else value
        if value is None or isinstance(value, numbers.Number | str | bytes | range | np.dtype):
            return hashlib.sha256(repr(value).encode(errors="replace")).digest()
        if id(value) in within:
            return b"cycle"
        digest, within = hashlib.sha256(), (*within, id(value))
        if (array := self.as_array(value)) is not None:
            digest.update(repr((array.dtype.name, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Mapping | set | frozenset):
            members = value.items() if isinstance(value, Mapping) else value
            digest.update(b"".join(sorted(self.digest(member, within) for member in members)))
        else:
            for part in value if isinstance(value, list | tuple) else self.parts(value):
                digest.update(self.digest(part, within))
        return digest.digest()

    def is_users(self, function: object) -> bool:
        return is_users(function)

    def as_array(self, value: Any) -> np.ndarray | None:
        if not hasattr(type(value), "__array__") or dataclasses.is_dataclass(value):
            return None
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if hasattr(value, "detach"):  # PyTorch, where NumPy lacks some of the dtypes
            value = value.detach().cpu().double()
        array = np.asarray(value)
        return array.astype(str) if array.dtype == object else array

    def parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield _stored_names.get(value, value.__name__)
            for own in (vars(base) for base in value.__mro__):
                yield from (
                    method for method in map(_function, own.values()) if self.is_users(method)
                )
        elif isinstance(value, types.FunctionType):
            yield _stored_names.get(value, value.__name__), value.__defaults__, value.__kwdefaults__
            yield closure(value)
            if self.is_users(value):
                yield (
                    value.__code__,
                    {n: value.__globals__.get(n) for n in global_names(value.__code__)},
                )
        elif isinstance(value, types.CodeType):
            yield value.co_code, value.co_consts, value.co_names
        elif isinstance(value, partial):
            yield value.func, value.args, value.keywords
        elif hasattr(value, "__func__") and hasattr(value, "__self__"):
            yield value.__func__, value.__self__
        elif dataclasses.is_dataclass(value):
            yield type(value)
            # A field may name a value that goes unrecorded: the one it had before it was added.
            # One that is derived from the others is never recorded.
            yield {
                field.metadata.get("stored_as", field.name): getattr(value, field.name, None)
                for field in dataclasses.fields(value)
                if not _equals(
                    getattr(value, field.name, None), field.metadata.get("unrecorded", field)
                )
                and not field.metadata.get("derived")
            }
        elif hasattr(value, "__wrapped__"):  # jit, custom derivatives and caches
            yield value.__wrapped__
        else:
            yield type(value)
            yield from _state(value)


def _state(value: Any) -> Iterator[object]:
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, ValueError, RuntimeError):  # locks, devices and files shape no result
        return
    for part in [reduced] if isinstance(reduced, str) else reduced[1:]:
        if isinstance(part, dict):
            kind = type(value)
            cached = {n for n in part if isinstance(getattr(kind, str(n), None), cached_property)}
            part = {name: part[name] for name in part.keys() - cached}
        yield list(part) if isinstance(part, Iterator) else part


def _function(member: object) -> object:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def is_users(function: object) -> bool:
    return (
        isinstance(function, types.FunctionType)
        and not function.__code__.co_filename.startswith(LIBRARIES)
        # Dataclasses and named tuples compile their methods from text, as `python -c` does.
        and not (function.__code__.co_filename == "<string>" and function.__name__.startswith("__"))
    )


def closure(function: types.FunctionType) -> list[object]:
    return [_contents(cell) for cell in function.__closure__ or ()]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """This code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


@lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> frozenset[str]:
    steps = (step for inner in with_inner(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _equals(value: object, unrecorded: object) -> bool:
    return value is unrecorded or (isinstance(value, float | str) and value == unrecorded)
