"""Networks as JSON-like data."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnft import activations
from nnft.errors import InputError
from nnft.nn._layer import Layer
from nnft.nn._pointwise import Pointwise
from nnft.nn._sequential import MAX_LAYERS, Sequential

SPEC_VERSION = 1


def from_spec(spec: Any) -> Sequential:
    """A network from a list of layers, or from {"version": 1, "layers": […]}.

    Each layer is like {"type": "dense", "width": 64, "sigma_w": 1.4} or {"type": "relu"}.
    """
    if isinstance(spec, Mapping):
        if set(spec) != {"version", "layers"}:
            raise InputError(
                'A spec is a list of layers, or has exactly the keys "version" and "layers"; '
                f"this one has {list(spec)}."
            )
        if spec["version"] != SPEC_VERSION:
            raise InputError(
                f"The spec has version {spec['version']!r}, but this nnft reads version "
                f"{SPEC_VERSION}. Upgrade nnft, or correct the version."
            )
        spec = spec["layers"]
    if not isinstance(spec, list | tuple) or not 0 < len(spec) <= MAX_LAYERS:
        raise InputError(
            f"A spec needs a list of 1 to {MAX_LAYERS:,} layers, such as "
            '[{"type": "dense", "width": 64}, {"type": "relu"}, {"type": "dense", "width": 1}].'
        )
    kinds = _kinds()
    return Sequential(*(_layer(index, item, kinds) for index, item in enumerate(spec)))


def to_spec(net: Sequential) -> dict[str, Any]:
    """The data from which `from_spec` rebuilds `net`."""
    names = {kind: name for name, kind in _kinds().items()}
    layers = []
    for index, layer in enumerate(net.layers):
        part = layer.activation if isinstance(layer, Pointwise) else layer
        if type(part) not in names:
            raise InputError(f"{net.describe(index)} is Python code, which a spec cannot hold.")
        settings = {key: np.asarray(getattr(part, key)).tolist() for key in _settings(type(part))}
        layers.append({"type": names[type(part)], **settings})
    return {"version": SPEC_VERSION, "layers": layers}


def _kinds() -> dict[str, Any]:
    layers = {kind.spec_type: kind for kind in Layer.__subclasses__() if kind.spec_type}
    return layers | activations.by_name()


def _settings(kind: Any) -> dict[str, bool]:
    """The keys that a layer takes, and whether each is required."""
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    return {p.name: p.default is p.empty for p in parameters}


def _layer(index: int, item: Any, kinds: dict[str, Any]) -> Any:
    name = item.get("type") if isinstance(item, Mapping) else None
    if not isinstance(name, str) or name not in kinds:
        found = f"has the unknown type {name!r}" if name else 'needs a "type"'
        raise InputError(f"Layer {index} of the spec {found}. The types are {', '.join(kinds)}.")
    given = {key: value for key, value in item.items() if key != "type"}
    known = _settings(kinds[name])
    try:
        if unknown := [key for key in given if key not in known]:
            raise InputError(f"unknown key {unknown[0]!r}; it takes {', '.join(known) or 'none'}.")
        if missing := [key for key, required in known.items() if required and key not in given]:
            raise InputError(f"the key {missing[0]!r} is missing.")
        return kinds[name](**given)
    except InputError as error:
        raise InputError(f"Layer {index} ({name}) of the spec: {error}") from None
