"""⟨φφ⟩ and ⟨φ′φ′⟩ for any activation, from one Hermite expansion for each input.

With the coefficients aₙ and bₙ of φ′ at two inputs of correlation c, Mehler's formula gives

    ⟨φ′φ′⟩ = Σ aₙbₙcⁿ.

By the theorem of Price (1958) that is ∂⟨φφ⟩/∂K₁₂, whose integral from K₁₂ = 0 is

    ⟨φφ⟩ = ⟨φ⟩₁⟨φ⟩₂ + K₁₂·Σ aₙbₙcⁿ/(n + 1).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from nnft.algebra.elementary import correlation, safe_sqrt
from nnft.algebra.gaussian.hermite import hermite_rule, hermite_table, mehler_error, mehler_sums
from nnft.algebra.gaussian.quadrature import Landmarks

_INPUTS_AT_ONCE = 16
_TOLERANCE = 1e-10


class HermiteSeries(NamedTuple):
    """φ′(std·u) in Hermite polynomials, for each input."""

    std: Float[Array, "*inputs"]
    mean: Float[Array, "*inputs"]
    """⟨φ⟩."""
    squares: Float[Array, "2 ..."]
    """⟨φ²⟩ and ⟨φ′²⟩."""
    coefficients: Float[Array, "terms ..."]
    truncated: Float[Array, "*inputs"]
    """The share of ⟨φ′²⟩ beyond the last coefficient."""
    unresolved: Float[Array, "*inputs"]
    """The relative error of the rule that gave the coefficients."""


def hermite_series(
    with_slope: Callable[[Array], Array],
    marks: Landmarks,
    std: Float[Array, " P"],
    squares: Float[Array, "2 P"],
) -> HermiteSeries:
    """Expand at each `std`. The `squares` come from another rule, and so check this one."""

    def basis(std: Array) -> tuple[Array, Array, Array]:
        u, weights = hermite_rule(marks, std)
        return u, weights, hermite_table(u)

    shared = None if any(marks.points) else basis(jnp.ones((), std.dtype))

    def expand(std: Array) -> tuple[Array, Array, Array]:
        u, weights, table = shared or basis(std)
        value, slope = with_slope(std * u)
        coefficients = jnp.matmul(table, weights * slope, precision="highest")
        return (weights * value).sum(), coefficients, (weights * slope**2).sum()

    mean, coefficients, energy = (
        jax.vmap(expand)(std) if shared else lax.map(expand, std, batch_size=_INPUTS_AT_ONCE)
    )
    slope_square = squares[1]
    total = jnp.where(slope_square > 0, slope_square, 1)
    truncated = jnp.abs(energy - (coefficients**2).sum(1)) / total
    unresolved = jnp.abs(energy - slope_square) / total
    # Where the check itself failed, no pair may pass for right.
    mean = mean * jnp.where(jnp.isnan(slope_square), jnp.nan, 1)
    return HermiteSeries(std, mean, squares, coefficients.T, truncated, unresolved)


def summed_series(
    covariance: Array, left: HermiteSeries, right: HermiteSeries, sine: Array | None, jumps: bool
) -> tuple[Float[Array, "2 ..."], Bool[Array, "*pairs"]]:
    """⟨φφ⟩ and ⟨φ′φ′⟩, stacked, and the pairs for which the series cannot be trusted.

    If φ `jumps`, the series of its slope misses that, and holds for equal inputs only.
    """
    c = correlation(covariance, left.std, right.std)
    slope, integral = mehler_sums(left.coefficients, right.coefficients, c)
    value = left.mean * right.mean + covariance * integral

    # Equal inputs must reproduce the variances exactly, or chaos amplifies the difference.
    eps = float(jnp.finfo(c.dtype).eps)
    equal = (c == 1) & (jnp.abs(left.std - right.std) <= 16 * eps * right.std)
    if sine is not None:
        equal &= sine <= 0
    averages = jnp.where(equal, (left.squares + right.squares) / 2, jnp.stack([value, slope]))

    tails = safe_sqrt(left.truncated), safe_sqrt(right.truncated)
    error = mehler_error(c, len(left.coefficients), *tails) + left.unresolved + right.unresolved
    return averages, ~equal & ((error > max(_TOLERANCE, 30 * eps)) | jumps)
