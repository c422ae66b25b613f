"""Activations from names and functions."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, wraps
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree, PyTreeDef

from nnft.activations._base import Activation
from nnft.activations._kinds.custom import Custom
from nnft.activations._landmarks.subclasses import findings
from nnft.errors import InputError
from nnft.jobs.edits import edits_noticed, notice_edits

ActivationLike = str | Activation | Callable[[Array], Array]
"""A name, an `Activation`, or an elementwise function written with `jax.numpy`."""
T = TypeVar("T")


def cached_by_activation(function: Callable[[Activation], T]) -> Callable[[ActivationLike], T]:
    """`function` of an activation, worked out once for all that are equal."""

    @lru_cache(maxsize=256)
    def cached(structure: PyTreeDef, settings: tuple[float, ...], edits: int) -> T:
        return function(jax.tree.unflatten(structure, settings))

    @wraps(function)
    def lookup(activation: ActivationLike) -> T:
        phi = as_activation(activation)
        settings, structure = jax.tree.flatten(phi)
        if all(isinstance(setting, int | float) for setting in settings):
            return cached(structure, tuple(settings), edits_noticed())
        return function(phi)

    return lookup


def named_activations() -> dict[str, type[Activation]]:
    """Every subclass that can be built without arguments, a user's own included."""
    kinds = [kind for kind in _descendants() if _is_ready_made(kind)]
    kinds.sort(key=lambda kind: kind.__module__.startswith("nnft."))  # built-in names win
    by_name = {}
    for kind in kinds:
        with suppress(InputError):  # a class that is refused must not spoil the others' names
            by_name[kind().name] = kind
    return dict(sorted(by_name.items()))


def _descendants(base: type[Activation] | None = None) -> Iterator[type[Activation]]:
    """The subclasses at every depth, of `Activation` by default."""
    for kind in (base or Activation).__subclasses__():
        yield kind
        yield from _descendants(kind)


@cache
def _is_ready_made(kind: type[Activation]) -> bool:
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    return not inspect.isabstract(kind) and all(p.default is not p.empty for p in parameters)


def activations_in(tree: PyTree) -> list[Activation]:
    """Those within a layer or a network, at any depth."""
    return list(filter(is_activation, jax.tree.leaves(tree, is_leaf=is_activation)))


def is_activation(part: object) -> bool:
    return isinstance(part, Activation)


def distinct_activations(
    activations: Iterable[Activation],
) -> tuple[tuple[Activation, ...], np.ndarray]:
    """The distinct activations, and each given one's place among them."""
    distinct: list[Activation] = []
    places = []
    for phi in activations:
        equal = (
            i for i, known in enumerate(distinct) if phi is known or eqx.tree_equal(phi, known)
        )
        places.append(next(equal, len(distinct)))
        if places[-1] == len(distinct):
            distinct.append(phi)
    return tuple(distinct), np.array(places)


def distinct_labels(activations: Iterable[Activation]) -> list[str]:
    """Each one's `label`, with a number where several share it, as lambdas do."""
    own = [phi.label for phi in activations]
    return [
        name if own.count(name) == 1 else f"{name} #{own[: i + 1].count(name)}"
        for i, name in enumerate(own)
    ]


def as_activation(activation: ActivationLike) -> Activation:
    """The activation with this name, or the one that wraps this function."""
    if isinstance(activation, Activation):
        if type(activation).__module__.startswith("nnft."):  # `Custom` follows its own edits
            return activation
        notice_edits(activation)
        return _with_fixed_kinks(activation)
    if isinstance(activation, type):
        raise InputError(f"Got the class {activation.__name__}; write {activation.__name__}(…).")
    if callable(activation):
        return Custom(activation)
    known = named_activations()
    if not isinstance(activation, str) or activation.lower() not in known:
        raise InputError(
            f"Unknown activation {reprlib.repr(activation)}. Choose one of {', '.join(known)}, "
            "or in Python pass a function."
        )
    return as_activation(known[activation.lower()]())


def _with_fixed_kinks(phi: Activation) -> Activation:
    """NumPy scalars are data in compiled code. Those that move a kink become Python numbers."""
    settings, structure = jax.tree.flatten(phi)
    if not any(isinstance(each, np.generic) for each in settings) or not findings(phi).moving:
        return phi
    plain = (each.item() if isinstance(each, np.generic) else each for each in settings)
    return jax.tree.unflatten(structure, plain)
