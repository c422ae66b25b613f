"""The user's own code within a job, and digests of it and of all that it reads.

A checkpoint is refused once they differ, and so is a worker.
"""

import dataclasses
import dis
import importlib.util
import numbers
import os
import re
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, TypeGuard

import jax
import numpy as np

from nnft.jobs.checkpoints.fingerprint import (
    LIBRARIES,
    Digester,
    StandIn,
    closure,
    global_names,
    is_users,
    with_inner,
)

_PLAIN = (numbers.Number, str, bytes, type(None), np.ndarray, np.generic)
_RULES = ("jvp", "fwd", "bwd")  # the attributes of jax.custom_jvp and jax.custom_vjp
_READING_GLOBALS = frozenset({"eval", "exec", "globals"})
# A larger array is a data set, of which a function takes a part. Reading it all would take seconds.
_LARGEST_WATCHED = 2**24


def code_fingerprint(value: object) -> str | None:
    """A digest of the user's code in `value` and of all that it reads; None if there is none."""
    pieces = list(users_code(value))
    samples = [piece.samples() for piece in pieces if isinstance(piece, StandIn)]
    reader = _Reader()
    return reader.with_lookups(pieces + samples) if pieces else None


def state_of(code: object) -> str:
    """A digest of a function and of all that it reads, quick enough to take at every call."""
    return _Watcher().with_lookups([code])


def definitions(job: object) -> dict[str, str]:
    """Digests of the functions and numbers that a job takes from the user's modules, by name.

    A worker imports those modules itself. Numbers that the code assigns, such as counts, are left
    out.
    """
    watcher = _Watcher()
    watcher.text(list(users_code(job)))
    functions = list(filter(is_users_function, watcher.visited()))
    assigned = {name for function in functions for name in _assigned(function.__code__)}
    found = {}
    for function in functions:
        module, code = function.__module__, function.__code__
        if "<" not in function.__qualname__:  # lambdas and inner functions travel with the job
            found[f"{module}.{function.__qualname__}"] = _code_digest(code)
        read = [(module, name, function.__globals__.get(name)) for name in global_names(code)]
        for owner, name, value in (*read, *_read_from_modules(function)):
            if isinstance(value, numbers.Number) and name not in assigned:
                found[f"{owner}.{name}"] = repr(value)
    return dict(sorted(found.items()))


def users_code(value: object) -> Iterator[object]:
    """The outermost functions, classes and objects within `value` that the user has written."""
    seen: set[int] = set()
    waiting: list[object] = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, _PLAIN) or id(item) in seen:
            continue
        seen.add(id(item))
        if _is_users_piece(item):
            yield item
        else:
            waiting.extend(_members(item))


def _is_users_piece(item: Any) -> bool:
    if isinstance(item, type):
        return _is_users_class(item)
    if isinstance(item, tuple | list | dict) or dataclasses.is_dataclass(item):
        return False  # its members are arguments of the compiled code, and its class is one of them
    kind: Any = type(item)
    if kind is partial:
        return _is_users_piece(item.func)
    if isinstance(item, jax.custom_jvp | jax.custom_vjp):
        return any(is_users_function(getattr(item, name, None)) for name in ("fun", *_RULES))
    if isinstance(item, types.ModuleType):
        return _is_users_module(item)
    return isinstance(item, StandIn) or is_users_function(item) or _is_users_class(kind)


def _members(item: object) -> list[object]:
    """Where a container, or an object or function of a library, may hold the user's code."""
    if isinstance(item, list | tuple):
        holds_data = isinstance(item, list) and item and isinstance(item[0], numbers.Number)
        return [] if holds_data else [type(item), *item]
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, type):
        return []
    if isinstance(item, types.FunctionType):
        return closure(item)
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, partial):
        return [item.func, *item.args, *item.keywords.values()]
    if dataclasses.is_dataclass(item) or type(item).__module__.startswith("nnft."):
        return [type(item), *getattr(item, "__dict__", {}).values()]
    is_model = callable(item) or hasattr(type(item), "fit")  # or a wrapper, such as a jitted one
    return list(getattr(item, "__dict__", {}).values()) if is_model else []


def _is_installed(file: str) -> bool:
    return file.startswith(LIBRARIES) or "site-packages" in file or "dist-packages" in file


def is_users_function(function: object) -> TypeGuard[types.FunctionType]:
    if not isinstance(function, types.FunctionType) or _is_installed(function.__code__.co_filename):
        return False
    return is_users(function) or function.__name__ == "__call__"  # which no dataclass writes


def _is_users_module(module: object) -> TypeGuard[types.ModuleType]:
    if not isinstance(module, types.ModuleType):
        return False
    package = vars(sys.modules.get(module.__name__.partition(".")[0], module))
    if place := package.get("__file__") or next(iter(package.get("__path__", ())), None):
        return not _is_installed(place)
    return package["__name__"] not in sys.builtin_module_names  # a notebook has no file either


@lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return _is_users_module(module) or any(map(is_users_function, vars(kind).values()))


class _Reader(Digester):
    """Follows code into the user's other modules, class attributes and derivative rules."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[object, bytes]] = {}  # holding a value keeps its address taken

    def digest(self, value: Any, within: tuple[int, ...]) -> bytes:
        if id(value) not in self._found:
            try:
                found = super().digest(value, within)
            except Exception:  # a global can be anything, such as a traced value or a connection
                found = type(value).__name__.encode()
            self._found[id(value)] = value, found
        return self._found[id(value)][1]

    def with_lookups(self, pieces: list[object]) -> str:
        """A digest of the pieces, and of what they may look up by name as they run."""
        digests = {self.text(piece) for piece in pieces}
        looked_up: set[tuple[str, str]] = set()
        while more := {k: v for k, v in _lookups(self.visited()) if k not in looked_up}:
            looked_up |= more.keys()
            digests |= {name + self.text(more[owner, name]) for owner, name in sorted(more)}
        return Digester().text(digests)

    def visited(self) -> list[object]:
        return [value for value, _ in self._found.values()]

    def is_users(self, function: object) -> bool:
        return is_users_function(function)

    def parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, types.CodeType):
            yield _code_digest(value)
            return
        yield from super().parts(value)
        if is_users_function(value):
            yield [(name, found) for _, name, found in _read_from_modules(value)]
            yield from filter(None, (vars(value), _read_from_process(value.__code__)))
        elif isinstance(value, jax.custom_jvp | jax.custom_vjp):
            yield [getattr(value, rule, None) for rule in _RULES]
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, type):
            for base in filter(_is_users_class, value.__mro__):
                yield {name: part for name, part in vars(base).items() if _shapes_results(name)}


def _shapes_results(attribute: str) -> bool:
    """Python's own attributes do not, but for `__call__`, which Flax or `jit` may have wrapped."""
    return attribute == "__call__" or not attribute.endswith("__")


class _Watcher(_Reader):
    def as_array(self, value: Any) -> np.ndarray | None:
        if not hasattr(type(value), "__array__"):
            return None
        if hasattr(value, "detach"):  # PyTorch counts the changes of a tensor
            return np.array([id(value), value._version])
        size = getattr(value, "size", None)
        if isinstance(size, int) and size > _LARGEST_WATCHED:
            value = np.asarray(value).flat[:: size // 2**16]
        return super().as_array(value)


@lru_cache(maxsize=1024)
def _code_digest(code: types.CodeType) -> str:
    return Digester().text(code)


def _read_from_modules(function: types.FunctionType) -> Iterator[tuple[str, str, object]]:
    """The attributes of the user's modules that this function names, as in `helpers.scale`."""
    code, namespace = function.__code__, function.__globals__
    at_hand = [namespace.get(name) for name in sorted(global_names(code))]
    at_hand += [*closure(function), *(function.__defaults__ or ())]
    at_hand += [_imported(name, namespace.get("__package__")) for name in _imports(code)]
    modules = list(filter(_is_users_module, at_hand))
    for module in modules:  # which grow as a package leads to its modules
        for name in _names(code):
            if name in vars(module):
                yield module.__name__, name, (found := vars(module)[name])
                if _is_users_module(found) and found not in modules:
                    modules.append(found)


def _lookups(reached: list[object]) -> Iterator[tuple[tuple[str, str], object]]:
    """What one piece of code may read by a name that another holds, with its module and name.

    A module may be passed to a function, and a name may be passed to `getattr` or `eval`.
    """
    functions = list(filter(is_users_function, reached))
    texts = {value for value in reached if isinstance(value, str) and _is_plain(value)}
    for function in functions:
        if global_names(function.__code__) & _READING_GLOBALS:
            words = re.findall(r"\w+", " ".join(texts | _texts(function.__code__)))
            for word in filter(_is_plain, function.__globals__.keys() & words):
                yield (function.__module__, word), function.__globals__[word]
    for module in filter(_is_users_module, reached):
        names = texts.union(*(_names(function.__code__) for function in functions))
        for name in names & vars(module).keys():
            yield (module.__name__, name), vars(module)[name]


def _read_from_process(code: types.CodeType) -> dict[str, object]:
    """The command line and the environment variables, as far as the code names them."""
    names = _names(code)
    found: dict[str, object] = {"sys.argv": sys.argv[1:]} if "argv" in names else {}
    if "environ" in names or "getenv" in names:
        found |= {name: os.environ[name] for name in names if name in os.environ}
    return found


@lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> list[str]:
    """Every name in the code, with the texts that `getattr` might be given."""
    names = {name for inner in with_inner(code) for name in inner.co_names}
    return sorted(filter(_is_plain, names | _texts(code)))


@lru_cache(maxsize=1024)
def _texts(code: types.CodeType) -> frozenset[str]:
    """The texts in the code, also those in a constant tuple."""
    constants = [constant for inner in with_inner(code) for constant in inner.co_consts]
    constants += [member for c in constants if isinstance(c, tuple | frozenset) for member in c]
    return frozenset(constant for constant in constants if isinstance(constant, str))


def _is_plain(name: str) -> bool:
    """Not one of Python's own, such as `__file__`."""
    return not name.endswith("__")


def _assigned(code: types.CodeType) -> Iterator[str]:
    steps = (step for inner in with_inner(code) for step in dis.get_instructions(inner))
    return (step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR"))


@lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> list[str]:
    """The modules that the code imports as it runs, with dots before those that are relative."""
    found = []
    for inner in with_inner(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":  # its operands are loaded just before it
                name = "." * level.argval + step.argval
                prefix = name if name.endswith(".") else f"{name}."
                found += [name, *(prefix + member for member in members.argval or ())]
        for function, argument in pairwise(step for step in steps if step.opname != "PUSH_NULL"):
            if function.argval == "import_module" and argument.opname == "LOAD_CONST":
                found.append(str(argument.argval))
    return found


def _imported(name: str, package: str | None) -> types.ModuleType | None:
    """The module if it is the user's, imported now so that a fresh process finds the same."""
    with suppress(ImportError, ValueError):
        name = importlib.util.resolve_name(name, package)
        if name in sys.modules:
            return sys.modules[name]
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.origin not in ("built-in", "frozen"):
            place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
            return None if _is_installed(place) else importlib.import_module(name)
    return None
