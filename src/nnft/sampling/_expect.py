"""The mean of any function of a random draw, in chunks on the runner and in constant memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, PRNGKeyArray, PyTree
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError
from nnft.jobs.devices import full_precision
from nnft.sampling._ensemble import Cost, Ensemble, with_method
from nnft.sampling._measure import measure
from nnft.sampling._options import MeanOptions
from nnft.sampling._statistics.estimate import Estimate
from nnft.tracing.program import SWITCHES, Program, Step

_SATURATING = frozenset({"erf", "erfc", "exp", "expm1", "logistic", "tanh"})

Statistic = Callable[[PRNGKeyArray, Array], PyTree[Array]]
"""One draw of some real arrays, from a key and the inputs. A `Partial`'s arrays are data."""


def expect(
    ensemble: Ensemble,
    x: ArrayLike,
    observable: Callable[[Float[Array, "P ..."]], PyTree[Array]],
    samples: int | None = None,
    seed: int = 0,
    **options: Unpack[MeanOptions],
) -> PyTree[Estimate]:
    """The mean of `observable(values)`, a JAX function of one draw at `x`, with its error.

    Args:
        ensemble: A network, a field or another `Ensemble`.
        x: The P inputs.
        observable: Gives a real array, or a dict or other pytree of them. A list or tuple of
            equal shapes counts as one array.
        samples: The number of draws; 10,000 unless a precision is given instead.
        seed: Equal seeds give equal draws.
        options: Those of `nnft.measure`, such as `rtol`, `executor` and `checkpoint`.

    Returns:
        An `Estimate` in the place of each array. They come from the same draws, and arithmetic
        between them allows for that. If the observable compares, rounds or saturates, an entry
        that was the same in every draw has an infinite error: a rare event may have been missed.

    Examples:
        >>> from nnft import nn, sampling
        >>> line = nn.Sequential(nn.Dense(1, 1.0, 0.0))  # z is a standard normal number
        >>> found = sampling.expect(line, [[1.0]], lambda z: {"z2": z**2, "z4": z**4})
        >>> print((found["z4"] / found["z2"] ** 2)[0, 0])
        3.010(46)
    """
    statistic, x, cost = observed(ensemble, x, observable)
    with full_precision():
        values = eqx.filter_eval_shape(statistic.args[0].draw, jax.random.key(0), jnp.asarray(x))
        has_events = _can_stay_flat(Program.of(partial(_as_arrays, observable), values))
    return mean_of(statistic, x, cost, samples, seed, has_events=has_events, **options)


def observed(
    ensemble: Ensemble, x: ArrayLike, observable: Callable[[Array], PyTree[Array]]
) -> tuple[Partial, np.ndarray, Cost]:
    """The first arguments of `mean_of`, for an observable of an ensemble's values."""
    ensemble, x = with_method(ensemble, "auto").prepared(_checks.inputs("x", x))
    statistic = Partial(_observed, ensemble, _checks.function("observable", observable))
    return statistic, x, ensemble.cost(x.shape)


def _observed(
    ensemble: Ensemble, observable: Callable[[Array], PyTree[Array]], key: PRNGKeyArray, x: Array
) -> PyTree[Array]:
    found = _as_arrays(observable, ensemble.draw(key, x))
    return jax.tree.map(lambda leaf: leaf * jnp.ones((), x.dtype), found)


def _as_arrays(observable: Callable[[Array], PyTree[Array]], values: Array) -> PyTree[Array]:
    found = observable(values)
    if type(found) in (list, tuple) and _can_be_stacked(found):
        return jnp.asarray(found)
    return jax.tree.map(jnp.asarray, found)


def _can_stay_flat(program: Program) -> list[bool]:
    """For each result, whether it passes a step that hides a rare event behind a flat stretch."""

    def flattens(step: Step) -> bool:
        discrete = any(
            not jnp.issubdtype(program.types[n].dtype, jnp.inexact) for n in step.outputs
        )
        return discrete or step.nested or step.name in SWITCHES | _SATURATING

    varying, hidden = set(program.arguments), set[int]()
    for step in program.steps:
        if not varying.isdisjoint(step.inputs):
            varying.update(step.outputs)
            if flattens(step) or not hidden.isdisjoint(step.inputs):
                hidden.update(step.outputs)
    return [result in hidden for result in program.results]


def _can_be_stacked(parts: list[Any]) -> bool:
    try:
        jnp.asarray(parts)
    except (TypeError, ValueError):
        return False
    return True


def mean_of(
    statistic: Statistic,
    x: np.ndarray,
    cost: Cost,
    samples: int | None,
    seed: int,
    *,
    has_events: Sequence[bool] | bool = False,
    **options: Unpack[MeanOptions],
) -> PyTree[Estimate]:
    """The mean of `statistic(key, x)` over keys. `options` are those of `measure`.

    In a leaf that `has_events`, an entry that never varied may have missed one, and has no bound.
    """
    if misplaced := options.keys() & {"at", "normalize"}:
        raise InputError(f"`{min(misplaced)}` belongs to correlators, and not to a mean.")
    arrays, rest = eqx.partition((statistic, x), eqx.is_array)

    def one_draw(arrays: PyTree[Array]) -> PyTree[Array]:
        statistic, x = eqx.combine(arrays, rest)
        return statistic(jax.random.key(0), x)

    with full_precision():
        program, shapes = jax.make_jaxpr(one_draw, return_shape=True)(arrays)
    _checks.concrete("observable", program.consts)
    leaves, structure = jax.tree.flatten(shapes)
    ends = np.cumsum([0, *(leaf.size for leaf in leaves)])
    if not ends[-1] or any(leaf.dtype.kind == "c" for leaf in leaves):
        raise InputError(
            "`observable` must return a real array, or a pytree of them. Give the real and "
            "imaginary parts of a complex one."
        )
    rows = np.zeros((ends[-1], 1))
    events = np.repeat(np.broadcast_to(has_events, len(leaves)), np.diff(ends))
    flat = measure(_Statistic(statistic, x, cost, events), rows, 1, samples, seed, **options)
    flat = replace(flat, estimator="mean")
    return jax.tree.unflatten(
        structure,
        [
            flat[start + np.arange(leaf.size).reshape(leaf.shape)]
            for start, leaf in zip(ends[:-1], leaves, strict=True)
        ],
    )


class _Statistic(Ensemble):
    """Presents the entries of any statistic as the values of an ensemble at as many inputs."""

    statistic: Statistic
    x: np.ndarray
    size: Cost
    events: np.ndarray = eqx.field(metadata={"derived": True})

    stands_for: ClassVar[str] = "`ensemble`, `x` or what is averaged"

    def draw(self, key: PRNGKeyArray, x: Array) -> Array:
        drawn = self.statistic(key, jnp.asarray(self.x, x.dtype))
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(drawn)])

    @property
    def pointwise(self) -> bool:
        return False

    @property
    def has_events(self) -> np.ndarray:
        return self.events

    def cost(self, shape: tuple[int, ...]) -> Cost:
        return self.size
