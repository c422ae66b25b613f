"""Derivatives that see a jump. Automatic differentiation misses it, and an average feels it.

Each function here has its usual value, and is written as a Taylor polynomial about that same
point, in which the δ-function of a jump is spread over a small step.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from nnft.activations import Activation
from nnft.nn._channels.groups import Context

_STEP = 0.1
"""In units of the signal's size. What is left of the bias is of the order of its square."""


def _step_for(z: Array) -> Array:
    size = jnp.sqrt((z**2).mean(-1, keepdims=True))
    return _STEP * jnp.where(size > 0, size, 1)


def _spread_slope(function: Callable[[Array], Array], z: Array) -> Array:
    """2·D(δ/2) − D(δ) for central differences D, which has no bias of order δ at a kink."""
    step = _step_for(z)
    near, far = ((function(z + d) - function(z - d)) / (2 * d) for d in (step / 2, step))
    return 2 * near - far


def activation_for(context: Context, phi: Activation) -> Callable[[Array], Array]:
    """φ, with a slope at its jumps or, where tangents carry the slope, a curvature at its kinks."""

    def across_jumps(z: Array) -> Array:
        at = lax.stop_gradient(z)
        return phi(at) + _spread_slope(phi, at) * (z - at)

    def across_kinks(z: Array) -> Array:
        at = lax.stop_gradient(z)
        value, slope = phi.with_slope(at)
        curvature = _spread_slope(lambda z: phi.with_slope(z)[1], at)
        return value + (slope + curvature * (z - at) / 2) * (z - at)

    if context.mode.purpose != "influence":
        return phi
    if not phi.continuous:
        context.ledger.obstacles["ntk"] = f"{phi.label} jumps"
        return across_jumps
    return across_kinks if context.mode.tangents and not phi.landmarks.smooth else phi


def softened_maximum(a: Array, b: Array) -> Array:
    """max(a, b), with a curvature where the two cross.

    A ReLU before it leaves many exact zeros. Those cross nothing, and at a tie of two, either may
    be the next to rise.
    """
    real = jnp.isfinite(a) & jnp.isfinite(b)
    a_at, b_at = lax.stop_gradient((a, b))
    da, db = (jnp.where(jnp.isfinite(at), z - at, 0) for z, at in ((a, a_at), (b, b_at)))
    gap = jnp.where(real, a_at - b_at, 0)
    crossing = real & (a_at != 0) & (b_at != 0) & (gap != 0)
    curvature = jnp.where(crossing, _spread_slope(lambda d: (d > 0) * 1.0, gap), 0)
    both_zero = (a_at == 0) & (b_at == 0)
    linear = jnp.where(both_zero, da + db, jnp.where(a_at >= b_at, da, db))
    return jnp.maximum(a_at, b_at) + linear + curvature * (da - db) ** 2 / 2
