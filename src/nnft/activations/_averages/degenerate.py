"""⟨φφ⟩ and ⟨φ′φ′⟩, stacked, near a singular covariance: parallel inputs, or a variance of zero.

The usual formulas take √K₁₁ and √(1 − c²), which have no derivatives there although the averages
do. These expansions about the singular point give the derivatives. Their values are not used.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnft._batching import replaced_where
from nnft.activations._base import Activation
from nnft.activations._kinds.analytic import tangent_only
from nnft.algebra.elementary import derivatives
from nnft.algebra.gaussian.quadrature import landmark_rule

EXACT_ORDERS, EXACT_ORDERS_WITH_KINKS = 5, 2
"""Up to these orders, derivatives with respect to the inputs are exact."""

_PAIRS_AT_ONCE = 64


def _derivatives(phi: Activation, z: Array, highest: int) -> Array:
    """φ, φ′, …, stacked."""
    return jnp.stack(derivatives(phi, z, highest))


def taylor_coefficients(phi: Activation, dtype: jnp.dtype) -> Array:
    """Those of φ and φ′ at zero, to fourth order: shape (2, 5)."""
    at_zero = _derivatives(phi, jnp.zeros((), dtype), 5)
    return jnp.stack([at_zero[:5], at_zero[1:]]) / jnp.array([1, 1, 2, 6, 24], dtype)


def mean_near_zero(coefficients: Array, variance: Array) -> Array:
    """⟨φ⟩ = a₀ + a₂K + 3a₄K², for φ = Σ aₙzⁿ."""
    return coefficients[0, 0] + variance * (coefficients[0, 2] + 3 * variance * coefficients[0, 4])


def near_zero(coefficients: Array, variance1: Array, variance2: Array, covariance: Array) -> Array:
    """Where both variances vanish: Wick's theorem on φ = Σ aₙzⁿ gives, to second order,

    ⟨φφ⟩ = a₀·(a₀ + a₂(K₁₁ + K₂₂) + 3a₄(K₁₁² + K₂₂²)) + a₁·(a₁ + 3a₃(K₁₁ + K₂₂))·K₁₂
           + a₂²·(K₁₁K₂₂ + 2K₁₂²).
    """
    a = coefficients.T.reshape(5, 2, *[1] * covariance.ndim)
    trace = variance1 + variance2
    return (
        a[0] * (a[0] + a[2] * trace + 3 * a[4] * (variance1**2 + variance2**2))
        + a[1] * (a[1] + 3 * a[3] * trace) * covariance
        + a[2] ** 2 * (variance1 * variance2 + 2 * covariance**2)
    )


def near_line(
    phi: Activation, chosen: Array, variance1: Array, variance2: Array, covariance: Array
) -> Array:
    """For the `chosen` pairs, whose z₂ is a multiple of z₁ or the other way round."""
    variance1, variance2 = (jnp.broadcast_to(v, chosen.shape) for v in (variance1, variance2))
    ordered = variance1 >= variance2
    larger, smaller = (
        jnp.where(ordered, variance1, variance2),
        jnp.where(ordered, variance2, variance1),
    )
    one = _smooth_line if phi.landmarks.smooth else _kinked_line
    blank = jnp.zeros((2, *chosen.shape), covariance.dtype)
    entries = larger, smaller, covariance
    return replaced_where(chosen, partial(one, phi), entries, blank, _PAIRS_AT_ONCE)


def _rule(phi: Activation, *slopes: Array) -> tuple[Array, Array]:
    """Nodes for functions of φ(slope·u), for each slope. Edges at kinks move with them."""
    marks, stacked = phi.landmarks, jnp.stack(slopes)
    return landmark_rule(marks, lax.stop_gradient(stacked) if marks.smooth else stacked, 64, 10.0)


def _smooth_line(phi: Activation, larger: Array, smaller: Array, covariance: Array) -> Array:
    """With z₂ = λz₁ + η and η of variance v, ⟨f g⟩ = ⟨f(z₁)·(g + v g″/2 + v² g⁗/8)(λz₁)⟩."""
    std = jnp.sqrt(larger)
    along = covariance / std
    rest = tangent_only(smaller - along * along)
    u, weights = _rule(phi, std, lax.stop_gradient(along))
    g = _derivatives(phi, along * u, 5 if phi.landmarks.smooth else 3)
    blurred = g[:2] + rest / 2 * g[2:4] + (rest**2 / 8 * g[4:] if len(g) > 4 else 0)
    return (weights * phi.with_slope(std * u) * blurred).sum(-1)


def _kinked_line(phi: Activation, larger: Array, smaller: Array, covariance: Array) -> Array:
    """The average at c = ±1, plus its slope in K₁₂, ⟨f′g′⟩, times the distance from there.

    At equal variances both factors have their kinks in one place. So they keep one σ = √(σ₁σ₂),
    and r = ln(σ₁/σ₂)/2 adds r²·⟨(u⁴ − 4u² + 1) f g − 4 z₁f′ z₂g′⟩/2, by partial integration.
    """
    silent = smaller <= 0
    std1, std2 = jnp.sqrt(larger), jnp.sqrt(jnp.where(silent, 1, smaller))
    sign = jnp.where(covariance < 0, -1, 1)
    distance = tangent_only(covariance - sign * std1 * std2)
    tied = jnp.abs(std1 - std2) <= 64 * jnp.finfo(std1.dtype).eps * std1
    ratio = jnp.where(tied, tangent_only(jnp.log(std1 / std2) / 2), 0)
    common = jnp.sqrt(std1) * jnp.sqrt(std2)
    slope1, slope2 = jnp.where(tied, common, std1), sign * jnp.where(tied, common, std2)
    u, weights = _rule(phi, slope1, slope2)
    products = weights * _derivatives(phi, slope1 * u, 2) * _derivatives(phi, slope2 * u, 2)
    values, slopes, square = products[:2], products[1:], u * u
    spread = ((square - 4) * square + 1) * values - 4 * slope1 * slope2 * square * slopes
    parallel = (values + distance * slopes + ratio**2 / 2 * spread).sum(-1)
    return jnp.where(silent, _smooth_line(phi, larger, smaller, covariance), parallel)


def first_jump(phi: Activation, points: tuple[float, ...]) -> float:
    """The order of the first derivative of φ that jumps at one of the points: 0, 1, 2 or ∞."""
    marks = phi.landmarks
    if marks.smooth:
        return math.inf
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(phi)):
        return 1.0 if marks.continuous else 0.0
    gaps = [b - a for a, b in zip(marks.points, marks.points[1:], strict=False)]
    step = 1e-6 * min(1.0, marks.scale, *gaps)
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        z = jnp.add(jnp.array(points, float)[:, None], step * jnp.array([-1, 1, -16, 16]))
        sides = jax.jit(lambda z: _derivatives(phi, z, 2))(z)
        # A jump stays as it is when the two sides come 16 times closer.
        near, far = (jnp.abs(sides[..., n] - sides[..., n + 1]) for n in (0, 2))
        jumps = (near > far / 2) & (near > 1e-9 * jnp.abs(sides).max(-1))
        orders = jumps.any(1).tolist()
    return float(orders.index(True)) if any(orders) else math.inf
