"""The noise that one layer adds to the kernel: Cov(φaφb, φcφd) over Gaussian z."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import ndtri
from scipy.stats import qmc

from nnft.activations import Activation
from nnft.algebra import pivoted_cholesky

_SOBOL_POINTS = 2**18
_SOBOL_CHUNK = 2**11
_BATCH = {2: 16, 3: 4, 4: 1}


def quartet_means(
    phi: Activation, std: np.ndarray, correlation: np.ndarray, rms: np.ndarray, quartets: np.ndarray
) -> np.ndarray:
    """⟨φaφbφcφd⟩ over the product of the four `rms`, for each sorted row of `quartets`."""
    is_new = np.diff(quartets, axis=1, prepend=-1) > 0
    is_new[~is_new[:, 1:].any(1), 2] = True  # one input counts as two equal ones
    means = np.empty(len(quartets))
    for size, batch in _BATCH.items():
        chosen = np.flatnonzero(is_new.sum(1) == size)
        slots = np.nonzero(is_new[chosen])[1].reshape(-1, size)
        points = np.take_along_axis(quartets[chosen], slots, 1)
        powers = np.diff(slots, axis=1, append=4)
        arguments = (
            correlation[points[:, :, None], points[:, None]],
            std[points],
            rms[points],
            powers,
        )
        for start in range(0, len(chosen), batch):
            padded = tuple(np.resize(a[start:][:batch], (batch, *a.shape[1:])) for a in arguments)
            rows = chosen[start : start + batch]
            means[rows] = np.asarray(_products(phi, padded))[: len(rows)]
    return means


@eqx.filter_jit
def _products(phi: Activation, arguments: tuple[Array, ...]) -> Array:
    def one(arguments: tuple[Array, ...]) -> Array:
        correlation, std, rms, powers = arguments
        root, order = pivoted_cholesky(correlation)
        return phi.product(jnp.tril((std[:, None] * root)[order]), powers[order], rms[order])

    return lax.map(one, arguments)


def sobol_noise(
    phi: Activation, std: np.ndarray, correlation: np.ndarray, rms: np.ndarray, layer: int
) -> np.ndarray:
    """The normalised covariance of φaφb between all packed pairs at once, from Sobol points.

    Each layer has its own scrambling, so that errors average out with depth.
    """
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
