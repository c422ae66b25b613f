"""⟨φφ⟩ at two inputs, with its derivatives with respect to their covariance matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft.activations._base import Activation
from nnft.algebra import map_rows


class PairMeans(NamedTuple):
    """⟨φ₁φ₂⟩, and its derivatives with respect to c, ln σ₁ and ln σ₂."""

    value: np.ndarray
    by_correlation: np.ndarray
    by_log_std1: np.ndarray
    by_log_std2: np.ndarray


def pair_means(
    activation: Activation, std1: ArrayLike, std2: ArrayLike, correlation: ArrayLike
) -> PairMeans:
    """`PairMeans` for arguments that broadcast together."""
    arguments = np.array(np.broadcast_arrays(std1, std2, correlation), float)
    means = map_rows(_pair_means, activation, *arguments.reshape(3, -1))
    return PairMeans(*means.T.reshape(4, *arguments.shape[1:]))


def _pair_means(activation: Activation, std1: Array, std2: Array, c: Array) -> Array:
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
