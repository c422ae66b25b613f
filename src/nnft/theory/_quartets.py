"""The noise that one layer adds to the kernel: Cov(φaφb, φcφd) over Gaussian z."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from nnft.activations import Activation
from nnft.algebra import map_rows, pivoted_cholesky

_SOBOL_POINTS = 2**18
_SOBOL_CHUNK = 2**11


def quartet_means(
    phi: Activation, std: np.ndarray, correlation: np.ndarray, rms: np.ndarray, quartets: np.ndarray
) -> np.ndarray:
    """⟨φaφbφcφd⟩ over the product of the four `rms`, for each sorted row of `quartets`."""
    is_new = np.diff(quartets, axis=1, prepend=-1) > 0
    is_new[~is_new[:, 1:].any(1), 2] = True  # one input counts as two equal ones
    means = np.empty(len(quartets))
    for size in np.unique(is_new.sum(1)):
        chosen = is_new.sum(1) == size
        slots = np.nonzero(is_new[chosen])[1].reshape(-1, size)
        points = np.take_along_axis(quartets[chosen], slots, 1)
        among = correlation[points[:, :, None], points[:, None]]
        powers = np.diff(slots, axis=1, append=4)
        means[chosen] = map_rows(_product, phi, among, std[points], rms[points], powers)
    return means


def _product(phi: Activation, correlation: Array, std: Array, rms: Array, powers: Array) -> Array:
    root, order = pivoted_cholesky(correlation)
    return phi.product(jnp.tril((std[:, None] * root)[order]), powers[order], rms[order])


def sobol_noise(
    phi: Activation, std: np.ndarray, correlation: np.ndarray, rms: np.ndarray, layer: int
) -> np.ndarray:
    """The normalised covariance of φaφb between all packed pairs at once, from Sobol points.

    Each layer has its own scrambling, so that errors average out with depth.
    """
    from scipy.stats import qmc  # slow to import, and seldom needed

    eigenvalues, vectors = np.linalg.eigh(correlation)
    # The first Sobol coordinates are the most even, so they get the largest eigenvalues.
    root = (std[:, None] * vectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, ::-1]
    sobol = qmc.Sobol(len(std), rng=layer)
    second, first = np.tril_indices(len(std))
    origin, total, squares = None, 0.0, 0.0
    for _ in range(_SOBOL_POINTS // _SOBOL_CHUNK):
        z = root @ ndtri(sobol.random(_SOBOL_CHUNK) + 2.0**-31).T
        values = (np.asarray(_evaluate(phi, z)) / rms[:, None]).astype(np.float32)
        products = values[first] * values[second]
        origin = products.mean(1, keepdims=True) if origin is None else origin
        products -= origin
        total += products.sum(1, dtype=float) / _SOBOL_POINTS
        squares += (products @ products.T).astype(float)
    return squares / _SOBOL_POINTS - np.outer(total, total)


@eqx.filter_jit
def _evaluate(phi: Activation, z: Array) -> Array:
    return phi(z)
