"""Networks as JSON-like data."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nnft import _checks, activations
from nnft.activations._lookup import named_activations
from nnft.errors import InputError
from nnft.nn._inputs import Edges
from nnft.nn._layer import Layer
from nnft.nn._layers.pointwise import Pointwise
from nnft.nn._sequential import MAX_LAYERS, Sequential, as_network, repeat
from nnft.nn._settings import parameters

SPEC_VERSION = 1
MAX_NESTING = 16

Builder = Callable[..., Any]
"""A class or function whose arguments are the other keys of an item."""


def from_spec(spec: object) -> Sequential:
    """A network from a list of layers, or from {"version": 1, "layers": […]}.

    Each layer is like {"type": "dense", "width": 64, "sigma_w": 1.4} or {"type": "relu"}.

    Examples:
        >>> from nnft import nn
        >>> net = nn.from_spec([{"type": "dense", "width": 64}, {"type": "relu"}])
        >>> nn.from_spec(nn.to_spec(net))
        Sequential(Dense(64), Relu())
    """
    if isinstance(spec, Mapping):
        if set(spec) != {"version", "layers"}:
            raise InputError(
                'A spec is a list of layers, or has exactly the keys "version" and "layers"; '
                f"this one has {reprlib.repr(list(spec))}."
            )
        if spec["version"] != SPEC_VERSION:
            raise InputError(
                f"The spec has version {reprlib.repr(spec['version'])}, but this nnft reads "
                f"version {SPEC_VERSION}. Upgrade nnft, or correct the version."
            )
        spec = spec["layers"]
    if not isinstance(spec, list | tuple) or not 0 < len(spec) <= MAX_LAYERS:
        raise InputError(
            f"A spec needs a list of 1 to {MAX_LAYERS:,} layers, such as "
            '[{"type": "dense", "width": 64}, {"type": "relu"}, {"type": "dense", "width": 1}].'
        )
    return Sequential(*_SpecReader().layers(spec, 0))


def to_spec(net: Sequential) -> dict[str, Any]:
    """The data from which `from_spec` rebuilds `net`. `json.dumps` makes a spec file of it.

    Examples:
        >>> from nnft import nn
        >>> spec = nn.to_spec(nn.Sequential(nn.Dense(64), "relu", nn.Dense(1)))
        >>> nn.from_spec(spec)
        Sequential(Dense(64), Relu(), Dense(1))
    """
    _checks.concrete("net", net)
    names = {kind: name for name, kind in _kinds().items()}

    def write(part: object) -> object:
        part = part.activation if isinstance(part, Pointwise) else part
        part = part.layers if isinstance(part, Sequential) else part
        if isinstance(part, tuple):
            return [write(item) for item in part]
        if not isinstance(part, Layer | activations.Activation | Edges):
            return np.asarray(part).tolist()
        if type(part) not in names:
            raise InputError(f"{part!r} is Python code, which a spec cannot hold.")
        settings = {key: write(getattr(part, key)) for key in parameters(type(part))}
        return {"type": names[type(part)], **settings}

    return {"version": SPEC_VERSION, "layers": write(as_network(net))}


def _kinds() -> dict[str, Builder]:
    """What each "type" builds. Users' subclasses of `Layer` count too."""
    layers: dict[str, Builder] = {
        name: kind for kind in _descendants(Layer) if (name := vars(kind).get("spec_type"))
    }
    return {**dict(sorted(layers.items())), "repeat": repeat, "edges": Edges, **named_activations()}


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = base.__subclasses__()
    for kind in children:
        yield kind
        yield from _descendants(kind)


class _SpecReader:
    """Builds the items of one spec, and counts their layers on the way."""

    def __init__(self) -> None:
        self.kinds, self.count = _kinds(), 0

    def layers(self, items: object, depth: int) -> list[Any]:
        if not isinstance(items, list | tuple):
            raise InputError(f"expected a list of layers, but got {type(items).__name__}.")
        layers = []
        for index, item in enumerate(items):
            before = self.count
            layers.append(layer := self.part(f"Layer {index}", item, depth))
            # Counted as they come, since a short spec of nested repeats can describe billions.
            inside = len(layer.layers) if isinstance(layer, Sequential) else 1
            self.count = max(self.count, before + inside)
            if self.count > MAX_LAYERS:
                raise InputError(f"A spec may describe at most {MAX_LAYERS:,} layers.")
        return layers

    def part(self, place: str, item: object, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise InputError(f"it is nested more than {MAX_NESTING} deep.")
        given = dict(item) if isinstance(item, Mapping) else {}
        name = given.pop("type", None)
        whole = "" if depth else " of the spec"
        if not isinstance(name, str) or name not in self.kinds:
            found = f"has the unknown type {reprlib.repr(name)}" if name else 'needs a "type"'
            raise InputError(f"{place}{whole} {found}. The types are {', '.join(self.kinds)}.")
        try:
            return self._build(self.kinds[name], given, depth)
        except InputError as error:
            raise InputError(f"{place} ({name}){whole}: {error}") from None

    def _build(self, kind: Builder, given: dict[str, Any], depth: int) -> Any:
        known = parameters(kind)
        if unknown := [key for key in given if key not in known]:
            raise InputError(f"unknown key {unknown[0]!r}; it takes {', '.join(known) or 'none'}.")
        if missing := [
            key for key, p in known.items() if p.default is p.empty and key not in given
        ]:
            raise InputError(f"the key {missing[0]!r} is missing.")
        for key, value in given.items():
            if key == "layers":
                given[key] = self.layers(value, depth + 1)
            elif key == "branches":
                branches = value if isinstance(value, list | tuple) else [value]
                given[key] = [self.layers(branch, depth + 1) for branch in branches]
            elif isinstance(value, Mapping):
                given[key] = self.part(f"`{key}`", value, depth + 1)
        first = [given.pop("times")] if kind is repeat else []
        return kind(*first, *given.pop("layers", ()), *given.pop("branches", ()), **given)
