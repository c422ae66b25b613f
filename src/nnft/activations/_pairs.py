"""⟨φφ⟩ at two inputs, with its derivatives with respect to their covariance matrix."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft.activations._base import Activation, ClosedForm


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
    arguments = np.stack(np.broadcast_arrays(std1, std2, correlation), -1).astype(float)
    shape, rows = arguments.shape[:-1], arguments.reshape(-1, 3)
    size = 256 if isinstance(activation, ClosedForm) else 4
    padded = np.resize(rows, (-(-len(rows) // size), size, 3))
    with jax.enable_x64():
        means = np.concatenate([_pair_means(activation, batch) for batch in padded])
    return PairMeans(*np.moveaxis(means[: len(rows)].reshape(*shape, 4), -1, 0))


@eqx.filter_jit
def _pair_means(activation: Activation, rows: Array) -> Array:
    def one(row: Array) -> Array:
        std1, std2, c = row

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

    return jax.vmap(one)(rows)
