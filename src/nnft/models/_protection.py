"""The parameters that a repair must leave alone."""

from fnmatch import fnmatchcase
from typing import Any

from nnft.adapters import Adapter
from nnft.errors import InputError
from nnft.models._text import shortened
from nnft.models._trained import has_learnt


def protected_parameters(adapter: Adapter, exclude: Any, fresh: bool) -> frozenset[str]:
    """Frozen and excluded ones and, unless all are said to be `fresh`, any that have learnt."""
    names = list(adapter.parameter_shapes)
    protected = set(adapter.tape.frozen)
    for part in exclude if isinstance(exclude, list | tuple | set | frozenset) else [exclude]:
        patterns = [part] if isinstance(part, str) else adapter.names(adapter.model, part)
        if not (found := [name for name in names if any(_covers(p, name) for p in patterns)]):
            given = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
            raise InputError(
                f"`exclude` holds {given}, which names no parameter. The model has "
                f"{shortened(names)}."
            )
        protected.update(found)
    if not fresh:
        # A pretrained layer's bias belongs with its weight.
        learnt = {_module(name) for name in names if has_learnt(adapter.read(name))}
        protected.update(name for name in names if _module(name) in learnt)
    return frozenset(row for name in protected for row in adapter.parameter_rows(name))


def _covers(pattern: str, name: str) -> bool:
    return not pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name
