"""⟨φφ⟩ at two inputs, with its derivatives with respect to their covariance matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._batching import map_rows
from nnft.activations._base import Activation, ClosedForm, pair_root
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.algebra.gaussian.quadrature import gaussian_product
from nnft.errors import InputError


class PairMeans(NamedTuple):
    """⟨φ₁φ₂⟩, and its derivatives with respect to c, ln σ₁ and ln σ₂."""

    value: np.ndarray
    by_correlation: np.ndarray
    by_log_std1: np.ndarray
    by_log_std2: np.ndarray


def pair_means(
    activation: ActivationLike, std1: ArrayLike, std2: ArrayLike, correlation: ArrayLike
) -> PairMeans:
    """⟨φφ⟩ and its derivatives, for standard deviations and correlations that broadcast."""
    activation, given = (
        as_activation(activation),
        {"std1": std1, "std2": std2, "correlation": correlation},
    )
    arrays = [_checks.array(name, value) for name, value in given.items()]
    try:
        arguments = np.array(np.broadcast_arrays(*arrays))
    except ValueError:
        arguments = np.empty(0)
    if not arguments.size:
        raise InputError("`std1`, `std2` and `correlation` need shapes that broadcast, not empty.")
    method = (
        _by_autodiff
        if isinstance(activation, ClosedForm) or not activation.continuous
        else _by_quadrature
    )
    means = map_rows(method, activation, *arguments.reshape(3, -1))
    return PairMeans(*means.T.reshape(4, *arguments.shape[1:]))


def _by_quadrature(activation: Activation, std1: Array, std2: Array, c: Array) -> Array:
    """All four from one rule, which is much faster than differentiating the quadrature.

    The derivatives are σ₁σ₂⟨φ′₁φ′₂⟩ by c (Price's theorem), ⟨z₁φ′₁·φ₂⟩ and ⟨φ₁·z₂φ′₂⟩.
    """

    def first(z: Array) -> Array:
        value, slope = activation.with_slope(z)
        return jnp.stack([value, slope, z * slope, value])

    def second(z: Array) -> Array:
        value, slope = activation.with_slope(z)
        return jnp.stack([value, slope, value, z * slope])

    root = pair_root(std1, std2, jnp.clip(c, -1, 1))
    return gaussian_product([first, second], root, activation.landmarks).at[1].multiply(std1 * std2)


def _by_autodiff(activation: Activation, std1: Array, std2: Array, c: Array) -> Array:
    """The same four numbers, by differentiating `pair`: for closed forms, and at jumps."""

    def moved(step: Array) -> tuple[Array, tuple[Array, Array]]:
        left, right = std1 * (1 + step[0]), std2 * (1 + step[1])
        shifted = c if activation.continuous else c + step[2]
        means = activation.pair(left, right, left * right * shifted)
        return means[0], means

    steps = jnp.zeros(2 if activation.continuous else 3)
    slopes, (value, slope) = jax.jacfwd(moved, has_aux=True)(steps)
    # Price's theorem stays finite at c = ±1, where differentiating the integral does not.
    by_correlation = std1 * std2 * slope if activation.continuous else slopes[2]
    return jnp.stack([value, by_correlation, slopes[0], slopes[1]])
