"""The directions of the labels in which a learner responds most."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _seeds, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._capacity.hats import jacobian
from nnft.learners._learner import Learner, accept
from nnft.learners._results import average, of_positive
from nnft.sampling import Estimate


@brief_repr
class Coordinates(NamedTuple):
    """The result of `optimal_coordinates`."""

    basis: np.ndarray
    """Orthonormal columns, by falling energy: `restrict` takes the first few."""
    energies: np.ndarray
    """The eigenvalues of the sampled σ²E[JᵀJ]."""
    retained: Estimate
    """The share of the energy within each rank, measured on draws that did not choose the basis."""


@sampling.long_job(pure=arguments.PURE_CALL)
def optimal_coordinates(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    *,
    samples: int = 16,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Coordinates:
    """The directions of the labels that carry the most response, over all orders at once.

    For labels ~ N(mean, σ²) they are the eigenvectors of

        σ²E[JᵀJ] = Σ_{n≥1} σ^(2n) Gram(D_n)/(n − 1)!,

    where the Gram matrix of each dressed kernel D_n = E ∂ⁿf leaves one label index open. Half of
    the `samples` choose the directions, and the others measure what they retain.
    """
    mean, sigma = accept(learner, "mean", mean), arguments.positive("sigma", sigma)
    shape = 2, arguments.count(samples, len(mean) ** 2, low=4) // 2, len(mean)
    choosing, testing = mean + sigma * _seeds.generator(seed).normal(size=shape)

    def gram(y: np.ndarray) -> np.ndarray:
        found = jacobian(learner, y)
        return found.T @ found

    energies, basis = np.linalg.eigh(sigma**2 * learner.for_each(gram, choosing).mean(0))
    if energies[-1] <= 0:
        raise InputError("The learner's Jacobian vanishes, so no direction is preferred.")
    basis = basis[:, ::-1]
    kept = learner.for_each(
        lambda y: ((jacobian(learner, y) @ basis) ** 2).sum(0).cumsum(), testing
    )
    retained = of_positive(lambda within: within / within[-1], average(kept, "jacobians", seed))
    return Coordinates(basis, np.maximum(energies[::-1], 0), retained)
