"""Recurrent layers in a population of channels.

One matrix reads the state at every step, so its outputs at all steps are jointly Gaussian. Their
covariance is factored a step at a time: each new state is written in a basis of the earlier ones,
and only what is left gets new noise.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from nnft._pytrees import replaced
from nnft.algebra.elementary import safe_sqrt
from nnft.nn._channels.groups import Context, ParameterBlock
from nnft.nn._channels.signals import Part, Signals, with_tangents
from nnft.nn._channels.softening import activation_for
from nnft.nn._channels.weights import (
    cholesky,
    count_affine,
    kept_parallel,
    needs_no_root,
    root_of,
    units,
)
from nnft.nn._layers.recurrent import Recurrent, _Cell

_JITTER = 1e-9
"""What is left of a state is a difference, and rounded more than a Gram matrix is."""


class _Memory(NamedTuple):
    state: Float[Array, "2 1+tangents P size"]
    """The state and the cell."""
    basis: Float[Array, "rows size"] | None
    """Orthonormal rows that span the earlier states, and zeros for the steps to come."""


def _extended(
    context: Context, basis: Array, rows: Array, weights: Array, step: Array
) -> tuple[Array, Array]:
    """The coefficients of new rows in the basis that now spans them too, and that basis."""
    weighted = rows * weights
    known, gram = weighted @ basis.T, weighted @ rows.T
    scale = safe_sqrt(jnp.diagonal(gram))
    unit = jnp.where(scale > 0, scale, 1)
    # A zero row keeps a unit pivot, so that it can be solved for.
    rest = cholesky(gram - known @ known.T, unit, _JITTER)
    added = solve_triangular(rest, rows - known @ basis, lower=True)
    start = step * len(rows)
    coefficients = lax.dynamic_update_slice_in_dim(known, rest * (scale > 0)[:, None], start, 1)
    coefficients = kept_parallel(context, coefficients, gram, _JITTER)
    return coefficients, lax.dynamic_update_slice_in_dim(basis, added, start, 0)


def recur(context: Context, signals: Signals, layer: _Cell) -> Signals:
    inputs, mode, gates = signals.inputs, context.mode, layer.gates
    (points, steps), size, copies = inputs.shape[:2], mode.size, 1 + mode.tangents
    reading, recurrent = layer.projections(signals.width)
    group = context.new_group("units", layer.width)
    count_affine(context, signals, reading, group, gates)
    context.ledger.parameters.append(ParameterBlock(gates * layer.width**2, (group, group)))
    if isinstance(layer, Recurrent):
        layer = replaced(layer, activation=activation_for(context, layer.activation))

    root = root_of(context, signals.stack, signals.weights(context), of_data=signals.is_data)
    driven = units(context, root, reading, signals.width, group, gates * size)
    driven = driven.reshape(copies, points, steps, gates, size).transpose(2, 0, 3, 1, 4)

    weights, rows = context.weights(group), copies * points * steps
    explicit = needs_no_root(context, rows, size)
    rank = size if explicit else rows
    changed = mode.tangents if mode.changing == "parameters" else 0
    noise = context.normal(1 + changed, rank, gates * size)
    context.ledger.rows = max(context.ledger.rows, 1 if explicit else rows)
    context.spend((3 + 2 * gates) * rows * rank * size, (steps * rank + 8 * gates * rows) * size)

    def cell(driven: Array, fed: Array, state: Array) -> tuple[Array, None]:
        return jnp.stack(layer.step(driven, fed, *state)), None

    def advance(memory: _Memory, now: tuple[Array, Array, Array]) -> tuple[_Memory, Array]:
        step, driven, real = now
        state, basis = memory.state[0].reshape(-1, size), memory.basis
        if basis is None:
            coefficients = state * safe_sqrt(weights)
        else:
            coefficients, basis = _extended(context, basis, state, weights, step)
        fed = (recurrent.sigma_w * coefficients @ noise[0]).reshape(copies, points, -1)
        if changed:
            rate = recurrent.ntk_rates(layer.width)[0]
            fed = fed.at[1:].add(jnp.sqrt(rate) * coefficients[:points] @ noise[1:])
        fed = fed.reshape(copies, points, gates, size).swapaxes(1, 2)
        stacks = driven, fed, memory.state.swapaxes(0, 1)
        value, tangents, _ = with_tangents(cell, [s[0] for s in stacks], [s[1:] for s in stacks])
        results = jnp.concatenate([value[None], tangents]).swapaxes(0, 1)
        return _Memory(jnp.where(real[:, None], results[1:], memory.state), basis), results[0]

    real = jnp.ones((points, steps), bool) if inputs.mask is None else inputs.mask
    basis = None if explicit else jnp.zeros((rank, size))
    start = _Memory(jnp.zeros((2, copies, points, size)), basis)
    _, outputs = lax.scan(advance, start, (jnp.arange(steps), driven, real.T))
    return Signals.unstacked(jnp.moveaxis(outputs, 0, 2), inputs, [Part(group, layer.width)])
