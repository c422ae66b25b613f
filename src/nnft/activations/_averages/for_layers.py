"""The Gaussian averages that a layer needs, with derivatives that hold at every covariance."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from nnft.activations._averages import degenerate
from nnft.activations._base import Activation, ClosedForm
from nnft.activations._kinds.analytic import Analytic, Pair, tangent_only
from nnft.activations._kinds.builtin import PiecewiseLinear
from nnft.algebra.elementary import correlation, safe_sqrt

Result = TypeVar("Result")


class Summary(NamedTuple):
    """What `pair_averages` needs to know about each input."""

    variance: Array
    expansion: PyTree[Array]
    """From `Activation.summarise`."""


class DiagonalAverages(NamedTuple):
    """Averages at each input by itself."""

    squares: Float[Array, "2 ..."]
    """⟨φ²⟩ and ⟨φ′²⟩, stacked."""
    mean: Float[Array, "*inputs"]
    """⟨φ⟩."""
    summary: Summary


class Marked(Activation):
    """An activation whose averages are NaN where they lack a derivative of this order.

    A kernel that is calculated with it shows which of its entries lack that derivative too.
    """

    inner: Activation
    order: int = eqx.field(static=True)
    at_zero: bool = eqx.field(static=True)
    """Whether it marks the variances that are zero, or else the parallel pairs."""

    def __call__(self, z: Array) -> Array:
        return self.inner(z)

    @property
    def lacking(self) -> tuple[bool, bool]:
        """Whether ⟨φφ⟩ and ⟨φ′φ′⟩ are marked.

        If the mth derivative of φ jumps, ⟨φφ⟩ has a term in σᵐ, and one in |θ|²ᵐ⁺¹ at a small angle
        θ. A first derivative of |θ| counts as zero, the mean of its two sides.
        """
        phi, marks = self.inner, self.inner.landmarks
        if isinstance(phi, Analytic):
            return False, False
        exact = degenerate.EXACT_ORDERS if marks.smooth else degenerate.EXACT_ORDERS_WITH_KINKS
        if self.order > exact:
            return True, True
        if self.at_zero:
            # At a kink, the first derivative is that of backpropagation through the finite network.
            jump = degenerate.first_jump(phi, (0.0,))
            lowest_missing = max(jump, 2) if jump > 0 else 0
            return self.order >= lowest_missing, self.order >= lowest_missing
        if not marks.continuous:
            return True, True
        return False, self.order == 2 and degenerate.first_jump(phi, marks.points) <= 1


def diagonal_averages(
    phi: Activation, variance: Array, real: Array | None = None
) -> DiagonalAverages:
    """⟨φ²⟩, ⟨φ′²⟩ and ⟨φ⟩ at each input, and the summary that `pair_averages` takes.

    Args:
        phi: The activation.
        variance: Of z at each input, in any shape.
        real: False at the entries that are padding.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft import activations, nn
        >>> activations.diagonal_averages(nn.Relu(), jnp.array(4.0)).squares.tolist()
        [2.0, 0.5]
    """
    if not isinstance(phi, Marked):
        return _with_derivatives_of(_diagonal_differentiable, _diagonal, phi, variance)
    found, real = _diagonal(phi.inner, variance), jnp.asarray(True) if real is None else real
    squares = jnp.where(phi.at_zero & real & (variance == 0), jnp.nan, found.squares)
    unmarked = found.summary._replace(variance=jnp.where(real, variance, 0))
    lacking = any(phi.lacking)
    return found._replace(squares=squares if lacking else found.squares, summary=unmarked)


def pair_averages(
    phi: Activation,
    covariance: Array,
    left: Summary,
    right: Summary,
    same: Array,
    determinant: Array | None = None,
) -> tuple[Array, Array]:
    """⟨φ(z₁)φ(z₂)⟩ and ⟨φ′(z₁)φ′(z₂)⟩, for arrays that broadcast against the covariances.

    `same` is true where z₁ and z₂ are one variable. `determinant` is that of their covariance
    matrix where it is known better than the entries give it, and negative elsewhere. With it, a
    pair whose averages rounding would decide is NaN.
    """
    if not isinstance(phi, Marked):
        arguments = phi, covariance, left, right, same, determinant
        return _with_derivatives_of(_pairs_differentiable, _pairs, *arguments)
    found = _pairs(phi.inner, covariance, left, right, same, None)
    parallel = jnp.abs(_correlation(covariance, left, right)) == 1
    marked = parallel & ~same & (left.variance > 0) & (right.variance > 0) & (not phi.at_zero)
    value, slope = (
        jnp.where(marked & lacks, jnp.nan, each)
        for lacks, each in zip(phi.lacking, found, strict=True)
    )
    return value, slope


def _with_derivatives_of(
    differentiable: Callable[..., Result], fast: Callable[..., Result], *arguments: PyTree
) -> Result:
    """`fast(*arguments)`. The other function has the same value, and serves derivatives only."""
    floats, rest = eqx.partition(arguments, eqx.is_inexact_array)
    others, fixed = eqx.partition(rest, eqx.is_array)

    @jax.custom_jvp
    def function(floats: PyTree, others: PyTree) -> Result:
        return fast(*eqx.combine(floats, others, fixed))

    @function.defjvp
    def rule(primals: PyTree, tangents: PyTree) -> tuple[Result, Result]:
        def moved(floats: PyTree) -> Result:
            return differentiable(*eqx.combine(floats, primals[1], fixed))

        return jax.jvp(moved, primals[:1], tangents[:1])

    return function(floats, others)


def _with_derivatives_where(found: Array, chosen: Array, expansion: Array) -> Array:
    """The values `found`, with the derivatives of `expansion` at the chosen entries."""
    return jnp.where(chosen, lax.stop_gradient(found) + tangent_only(expansion), found)


def _vanishes(phi: Activation, variance: Array) -> Array:
    """Zero, or so small that derivatives through its square root would be mostly rounding."""
    marks = phi.landmarks
    least = min(marks.scale, 1.0) ** 2 * float(jnp.finfo(variance.dtype).eps) ** 1.25
    return variance <= (least if marks.smooth else 0)


def _diagonal(phi: Activation, variance: Array) -> DiagonalAverages:
    squares, expansion = phi.summarise(variance)
    return DiagonalAverages(squares, phi.mean(safe_sqrt(variance)), Summary(variance, expansion))


def _diagonal_differentiable(phi: Activation, variance: Array) -> DiagonalAverages:
    """`_diagonal`, with derivatives that also hold at zero variance."""
    found, zero = _diagonal(phi, variance), _vanishes(phi, variance)
    coefficients = degenerate.taylor_coefficients(phi, variance.dtype)
    small = jnp.where(zero, variance, 0)
    return found._replace(
        squares=_with_derivatives_where(
            found.squares, zero, degenerate.near_zero(coefficients, small, small, small)
        ),
        mean=_with_derivatives_where(
            found.mean, zero, degenerate.mean_near_zero(coefficients, small)
        ),
    )


def _correlation(covariance: Array, left: Summary, right: Summary) -> Array:
    return correlation(covariance, safe_sqrt(left.variance), safe_sqrt(right.variance))


def _sine(
    phi: Activation, left: Summary, right: Summary, determinant: Array | None
) -> Array | None:
    """√(1 − c²) from the determinant, or −1 where that is unknown or of no use."""
    if determinant is None or not phi.angle_sensitive:
        return None
    smaller = jnp.minimum(left.variance, right.variance)
    least = 0 if isinstance(phi, ClosedForm) else (10 * min(phi.landmarks.scale, 1.0)) ** 2
    known = (determinant >= 0) & (smaller > least)
    stds = (jnp.sqrt(jnp.where(known, side.variance, 1)) for side in (left, right))
    return jnp.where(known, safe_sqrt(determinant) / jnp.multiply(*stds), -1)


def _pairs(
    phi: Activation,
    covariance: Array,
    left: Summary,
    right: Summary,
    same: Array,
    determinant: Array | None,
) -> tuple[Array, Array]:
    if (sine := _sine(phi, left, right, determinant)) is None:
        return phi.table(covariance, left.expansion, right.expansion)
    value, slope = phi.table(covariance, left.expansion, right.expansion, sine)
    trusted = _nan_if_lost(phi, covariance, left, right, same, sine)
    return value * trusted, slope * trusted


def _nan_if_lost(
    phi: Activation, covariance: Array, left: Summary, right: Summary, same: Array, sine: Array
) -> Array:
    """One, or NaN. The averages depend on 1 − c² + (scale/σ)², which is known to about 32 eps."""
    c, eps = _correlation(covariance, left, right), float(jnp.finfo(covariance.dtype).eps)
    blur = min(phi.landmarks.scale, 1.0) ** 2 / jnp.minimum(left.variance, right.variance)
    lost = (1 - c) * (1 + c) + blur < 32 * eps / (1e-4 if eps < 1e-10 else 0.1)
    return jnp.where(lost & (sine < 0) & ~same & phi.continuous, jnp.nan, 1)


def _pairs_differentiable(
    phi: Activation,
    covariance: Array,
    left: Summary,
    right: Summary,
    same: Array,
    determinant: Array | None,
) -> tuple[Array, Array]:
    """`_pairs`, with derivatives that also hold for parallel inputs and at zero variance."""
    entries = left.variance, right.variance, covariance
    std1, std2 = safe_sqrt(left.variance), safe_sqrt(right.variance)
    c, sine = correlation(covariance, std1, std2), _sine(phi, left, right, determinant)
    zero1, zero2 = _vanishes(phi, left.variance), _vanishes(phi, right.variance)
    # A variable stays parallel to itself, and there the usual formulas hold.
    parallel = (jnp.abs(c) == 1) & ~same
    if isinstance(phi, Analytic):
        pair = Pair.of(*lax.stop_gradient((std1, std2, covariance, sine)))
        tied = jnp.where(same, (left.variance + right.variance) / 2, covariance)
        value, slope = phi.formula(
            pair.with_derivatives_of(left.variance, right.variance, tied, determinant)
        )
        trusted = 1 if sine is None else _nan_if_lost(phi, covariance, left, right, same, sine)
        return value * trusted, slope * trusted
    found = jnp.stack(_pairs(phi, covariance, left, right, same, determinant))
    if isinstance(phi, PiecewiseLinear):  # by Price's theorem, ∂⟨φφ⟩/∂K₁₂ = ⟨φ′φ′⟩
        distance = jnp.where(parallel, tangent_only(covariance - c * std1 * std2), 0)
        return found[0] + found[1] * distance, found[1]
    if sine is not None:
        parallel &= sine <= 0
    zeros = zero1 & zero2
    on_line = (parallel | zero1 | zero2) & ~zeros
    found = _with_derivatives_where(found, on_line, degenerate.near_line(phi, on_line, *entries))
    coefficients = degenerate.taylor_coefficients(phi, covariance.dtype)
    small = (jnp.where(zeros, entry, 0) for entry in entries)
    found = _with_derivatives_where(found, zeros, degenerate.near_zero(coefficients, *small))
    return found[0], found[1]
