"""NaN for the derivatives of a kernel that do not exist.

A kinked activation leaves a kernel without some derivatives at parallel inputs, and at inputs whose
signal is zero. Differentiating the formulas would give finite numbers there. Which entries are
affected is worked out only when such a derivative is taken, by a pass with `Marked` activations.
"""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from nnft import _checks, activations
from nnft.activations._averages.for_layers import Marked
from nnft.activations._kinds.analytic import tangent_only
from nnft.activations._lookup import activations_in, is_activation
from nnft.nn._inputs import Inputs
from nnft.nn._layer import Kernel
from nnft.nn._limit.plan import InfiniteSequential
from nnft.nn._limit.tile import Tile

Sets = tuple[Inputs, ...]
"""The rows, then the columns if they are other inputs."""
Lacking = Callable[[int, InfiniteSequential, Sets], Array | None]
"""Where the derivative of this order is missing, for both kernels, or None if nowhere."""


def with_missing_derivatives(kernel: Kernel, limit: InfiniteSequential, sets: Sets) -> Kernel:
    """The same kernels, from `limit` on these inputs."""
    used = activations_in(limit)
    if all(isinstance(phi, activations.Analytic) for phi in used):
        return kernel
    fixed = jax.tree.map(
        lambda a: lax.stop_gradient(a) if _checks.is_traced(a) else a, (limit, sets)
    )
    # Each carrier is a function of the traced values, whose derivatives reach the entries at risk.
    carriers: list[tuple[Lacking, Array]] = []
    for side, inputs in ((0, sets[0]), (-1, sets[-1])):
        if _checks.is_traced(inputs.x):
            rows = inputs.x.reshape(len(inputs), -1)
            # A zero signal comes from an input's zeros, if it has any.
            culprits = (rows == 0) | (rows != 0).all(1, keepdims=True)
            silent = jnp.where(culprits, rows, 0).sum(1)
            carriers.append((partial(_at_silent_rows, side), _along(side, silent)))
    if any(_checks.is_traced(inputs.x) for inputs in sets):
        sums = (_along(side, sets[side].x.reshape(len(sets[side]), -1).sum(1)) for side in (0, -1))
        carriers.append((_at_parallel_rows, jnp.add(*sums)))
    if biases := [leaf for leaf in _biases(limit) if _checks.is_traced(leaf)]:
        absent = sum(jnp.where(bias == 0, bias, 0).sum() for bias in biases)
        carriers.append((_without_biases, jnp.reshape(absent, (1, 1))))

    def marked(matrix: Array, kind: int) -> Array:
        for lacking, carrier in carriers:
            zero = _derivative(
                lacking, kind, 0, carrier.astype(matrix.dtype), fixed, matrix.shape[:2]
            )
            # The second factor is one. It passes the NaN on to mixed derivatives.
            one = 1 + tangent_only(jnp.where(jnp.isfinite(matrix), matrix, 0))
            matrix += zero[..., *[None] * (matrix.ndim - 2)] * one
        return matrix

    return Kernel(*(marked(matrix, kind) for kind, matrix in enumerate(kernel)))


def _derivative(
    lacking: Lacking,
    kind: int,
    order: int,
    carrier: Array,
    fixed: tuple[InfiniteSequential, Sets],
    shape: tuple[int, ...],
) -> Array:
    """Derivative number `order` of a function of `carrier` that is zero everywhere.

    It is NaN at the entries of kernel number `kind` that lack a derivative of that order.
    """
    arrays, rest = eqx.partition(fixed, _checks.is_traced)

    @jax.custom_jvp
    def function(carrier: Array, arrays: PyTree) -> Array:
        found = lacking(order, *eqx.combine(arrays, rest)) if order else None
        missing = False if found is None else found[kind]
        return jnp.where(missing, jnp.nan, jnp.zeros(shape, carrier.dtype))

    @function.defjvp
    def rule(primals: tuple[Array, PyTree], tangents: tuple[Array, PyTree]) -> tuple[Array, Array]:
        again = jax.tree.map(lax.stop_gradient, primals[1])
        slope = _derivative(lacking, kind, order + 1, primals[0], eqx.combine(again, rest), shape)
        return function(*primals), slope * tangents[0]

    return function(carrier, arrays)


def _along(side: int, values: Array) -> Array:
    return values[:, None] if side == 0 else values[None, :]


def _is_bias(path: jax.tree_util.KeyPath) -> bool:
    return getattr(path[-1], "name", None) == "sigma_b"


def _biases(limit: InfiniteSequential) -> list[Array]:
    return [leaf for path, leaf in jax.tree.leaves_with_path(limit) if _is_bias(path)]


def _marked(limit: InfiniteSequential, order: int, at_zero: bool) -> InfiniteSequential | None:
    def mark(part: PyTree) -> PyTree:
        return Marked(part, order, at_zero) if is_activation(part) else part

    marked = jax.tree.map(mark, limit, is_leaf=is_activation)
    lacking = (Marked(phi, order, at_zero).lacking for phi in activations_in(limit))
    return marked if any(map(any, lacking)) else None


def _nans(tile: Tile) -> Array:
    both = jnp.isnan(jnp.stack([tile.nngp, tile.ntk]))
    return both.any(tuple(range(3, both.ndim)))


def _at_silent_rows(side: int, order: int, limit: InfiniteSequential, sets: Sets) -> Array | None:
    always_biased = all(not _checks.is_traced(b) and np.all(b > 0) for b in _biases(limit))
    if (always_biased and _biases(limit)) or (marked := _marked(limit, order, True)) is None:
        return None
    inputs = sets[side]
    here, always = (_nans(marked.own_kernels(each)[0]) for each in (inputs, *_elsewhere((inputs,))))
    rows = here & ~always
    return rows if side == 0 else rows.mT


def _elsewhere(sets: Sets) -> Sets:
    """Inputs in general position. What is singular there too does not depend on the inputs.

    Examples are a node without edges, and points on a line that no bias separates.
    """
    random = np.random.default_rng(0)
    return tuple(
        inputs.with_values(jnp.asarray(random.normal(size=inputs.shape), inputs.x.dtype))
        for inputs in sets
    )


def _parallel(marked: InfiniteSequential, sets: Sets) -> Array:
    summaries = [marked.summarise(inputs) for inputs in sets]
    return _nans(marked.between(summaries[0], summaries[-1]))


def _at_parallel_rows(order: int, limit: InfiniteSequential, sets: Sets) -> Array | None:
    if (marked := _marked(limit, order, False)) is None:
        return None
    return _parallel(marked, sets) & ~_parallel(marked, _elsewhere(sets))


def _without_biases(order: int, limit: InfiniteSequential, sets: Sets) -> Array | None:
    """A σb of zero acts as a further input that is zero. The kernel is even in it."""
    if order == 1 or (marked := _marked(limit, order, False)) is None:
        return None
    biased = jax.tree.map_with_path(
        lambda path, leaf: jnp.where(leaf == 0, 1, leaf) if _is_bias(path) else leaf, marked
    )
    found = _parallel(marked, sets) & ~_parallel(biased, sets)
    silent = (_at_silent_rows(side, order, limit, sets) for side in (0, -1))
    for rows in silent:
        found = found if rows is None else found | rows
    return found
