"""A quotient N(u)/D(u) at and near a zero r that both sides share, without cancellation.

By Taylor's theorem, a function with a zero of multiplicity m is

    N(u) = (u − r)^m/(m − 1)! · ∫₀¹ (1 − s)^(m−1) N⁽ᵐ⁾(r + s(u − r)) ds,

so the quotient is a ratio of two such integrals, and neither vanishes at r.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnft.algebra.elementary import derivatives

Elementwise = Callable[[Array], Array]

_HIGHEST_MULTIPLICITY = 4
_NODE_COUNT = 24
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(_NODE_COUNT)
# These rows take an integrand's values to its last two Legendre coefficients.
_LAST_COEFFICIENTS = (
    _NODE_COUNT * _WEIGHTS * np.polynomial.legendre.legvander(_ROOTS, _NODE_COUNT - 1)[:, -2:].T
)
_NODES = (_ROOTS + 1) / 2


class DenominatorZero(NamedTuple):
    """Where a denominator vanishes, for each entry, and to which order."""

    place: np.ndarray
    multiplicity: int


def find_zero(denominator: Elementwise, like: jax.ShapeDtypeStruct) -> DenominatorZero | None:
    """Look at 0, at 1, and where a linear denominator vanishes. All constants must be known."""
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        origin = np.zeros(like.shape, like.dtype)
        at_zero, at_one = (np.asarray(denominator(jnp.asarray(origin + u))) for u in (0, 1))
        for place in origin, origin + 1, at_zero / (at_zero - at_one):
            for order in range(_HIGHEST_MULTIPLICITY + 1):
                values = np.asarray(_derivative(denominator, order)(jnp.asarray(place)))
                if order and np.all(np.isfinite(values) & (values != 0)):
                    return DenominatorZero(place, order)
                if values.any():
                    break
    return None


def cancelled_quotient(
    numerator: Elementwise, denominator: Elementwise, zero: DenominatorZero, u: Array
) -> tuple[Array, Array]:
    """N(u)/D(u), and where that holds: N shares the zero, and the quadrature has converged."""
    top, top_resolved = _remainder(numerator, zero, u)
    bottom, bottom_resolved = _remainder(denominator, zero, u)
    valid = shares_zero(numerator, zero) & top_resolved & bottom_resolved
    return top / jnp.where(valid, bottom, 1), valid


def shares_zero(numerator: Elementwise, zero: DenominatorZero) -> Array:
    """Where the numerator vanishes too, and to the same order."""
    place = jnp.asarray(zero.place)
    *lower, leading = (
        jnp.abs(_derivative(numerator, order)(place)) for order in range(zero.multiplicity + 1)
    )
    return sum(lower) <= 16 * jnp.finfo(place.dtype).eps * leading * jnp.abs(place)


def cancelled_root(
    radicand: Elementwise, degree: int, zero: DenominatorZero, u: Array
) -> tuple[Array, Array]:
    """The square or cube root of a function with such a zero, and where that holds."""
    integral, resolved = _remainder(radicand, zero, u)
    rest = integral / math.factorial(zero.multiplicity - 1)
    whole = (u - zero.place) ** (zero.multiplicity // degree)
    return (jnp.abs(whole) * jnp.sqrt(rest) if degree == 2 else whole * jnp.cbrt(rest)), resolved


def _remainder(function: Elementwise, zero: DenominatorZero, u: Array) -> tuple[Array, Array]:
    """The integral above, and whether the nodes resolve it."""
    nodes = _NODES.astype(u.dtype).reshape(-1, *[1] * u.ndim)
    path = zero.place + nodes * (u - zero.place)
    values = jax.vmap(_derivative(function, zero.multiplicity))(path)
    weights = (_WEIGHTS / 2 * (1 - _NODES) ** (zero.multiplicity - 1)).astype(u.dtype)
    fixed = lax.stop_gradient(values)
    tail = jnp.tensordot(_LAST_COEFFICIENTS.astype(u.dtype), fixed, 1, precision="highest")
    # Gauss's rule is exact to twice the degree, so its error is about the square of the tail.
    tolerance = jnp.finfo(u.dtype).eps ** 0.6
    resolved = jnp.abs(tail).max(0) <= tolerance * jnp.abs(fixed).max(0)
    return (weights.reshape(nodes.shape) * values).sum(0), resolved


def _derivative(function: Elementwise, order: int) -> Elementwise:
    return lambda u: derivatives(function, u, order)[-1]
