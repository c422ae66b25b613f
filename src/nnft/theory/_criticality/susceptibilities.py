"""The fixed point of the variance and its susceptibilities, as a pure function of the sigmas."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from nnft import _checks, activations
from nnft.activations import Activation
from nnft.activations._landmarks.subclasses import refuse_moving_derivatives
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.theory._criticality.variance_flow import Drift, least_variance, settle


class Susceptibilities(NamedTuple):
    """The fields of `FixedPoint` that are smooth in the sigmas."""

    variance: Array
    chi_parallel: Array
    chi_perp: Array


def susceptibilities(
    activation: ActivationLike, sigma_w: ArrayLike, sigma_b: ArrayLike = 0.0, start: ArrayLike = 1.0
) -> Susceptibilities:
    """K*, χ∥ and χ⊥ as `fixed_point` gives them, for use inside `jax.grad`, `jit` and `vmap`.

    All three are NaN where the variance does not settle.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        start: The first layer's variance, which matters where there are several fixed points.
    """
    phi = as_activation(activation)
    refuse_moving_derivatives(phi)
    weight = jnp.square(1.0 * _checks.scalar("sigma_w", sigma_w))
    bias = jnp.square(1.0 * _checks.scalar("sigma_b", sigma_b))
    first = jnp.asarray(_checks.scalar("start", start), jnp.result_type(weight, bias))
    return _at_fixed_point(phi, weight, bias, first)


@eqx.filter_jit
def _at_fixed_point(phi: Activation, weight: Array, bias: Array, start: Array) -> Susceptibilities:
    # At a kink, the averages at K = 0 are limits, which the slope at z = 0 alone does not give.
    offset = 0 if phi.landmarks.smooth else least_variance(start)

    def squares(variance: Array) -> Array:
        return activations.diagonal_averages(phi, variance + offset).squares

    # K⁺ = σb² + σw²⟨φ²⟩
    def layer(variance: Array) -> Array:
        return bias + weight * squares(variance)[0]

    # The search has no derivatives. Those of its result follow from K⁺ = K.
    variance = lax.custom_root(
        lambda variance: layer(variance) - variance,
        _finite_fixed_point(*_without_derivatives((phi, weight, bias, start))),
        lambda _, found: found,
        lambda linear, value: value / linear(jnp.ones_like(value)),
    )
    # χ∥ = dK⁺/dK and χ⊥ = σw²⟨φ′²⟩. Their slopes in K at the offset would be rounding.
    at = jnp.where(variance < offset, 0, variance)
    chi_parallel = jax.jvp(layer, (at,), (jnp.ones_like(at),))[1]
    square, slope_square = squares(at)
    chi_perp = weight * slope_square
    if not phi.continuous:  # by a product, so that no derivative is finite either
        chi_perp = (1 + chi_perp) * jnp.where(square == 0, 0, jnp.inf)
    unsettled = jnp.where(jnp.isnan(variance), jnp.nan, 0)
    return Susceptibilities(variance, chi_parallel + unsettled, chi_perp + unsettled)


def _without_derivatives(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree)


def _finite_fixed_point(phi: Activation, weight: Array, bias: Array, start: Array) -> Array:
    def square(variance: Array) -> Array:
        return phi.squares(jnp.sqrt(variance))[0]

    rounding = 100 * float(jnp.finfo(start.dtype).eps)
    sigmas = weight[None].astype(start.dtype), bias[None].astype(start.dtype)
    variance = settle(square, _bisect, *sigmas, start, rounding=rounding).variance[0]
    return jnp.where(jnp.isfinite(variance), variance, jnp.nan)


def _bisect(drift: Drift, near: Array, far: Array, weight: Array, bias: Array) -> Array:
    """In ln K, down to rounding. The drift is positive at the lower end of a stable root."""

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.clip(low * jnp.sqrt(high / low), low, high)
        below_root = drift(middle, weight, bias) > 0
        return jnp.where(below_root, middle, low), jnp.where(below_root, high, middle)

    bracket = jnp.minimum(near, far), jnp.maximum(near, far)
    return lax.fori_loop(0, jnp.finfo(near.dtype).nmant + 8, halve, bracket)[0]
