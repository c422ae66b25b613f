"""At which orders in the labels SGD differs from gradient descent."""

from typing import Any, NamedTuple

import numpy as np
import optax
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft.jobs.scope import Executor
from nnft.kernels._empirical.kernel import Apply
from nnft.learners import _arguments as arguments
from nnft.learners._experiments.trainings import each_training
from nnft.learners._results import average
from nnft.learners._series.rays import series
from nnft.learners._sources.training import from_training
from nnft.learners._types import ModelInputs
from nnft.sampling import Estimate


@brief_repr
class BatchNoise(NamedTuple):
    """The result of `sgd_against_gd`."""

    full_batch: np.ndarray
    """c_0 … c_order for gradient descent, shape (order + 1, outputs)."""
    difference: Estimate
    """The mean for SGD over the order of batches, less that."""


@sampling.long_job(pure=arguments.PURE_CALL)
def sgd_against_gd(
    apply: Apply,
    params: PyTree,
    X: ModelInputs,
    optimizer: optax.GradientTransformation,
    steps: int,
    direction: ArrayLike,
    *,
    batch_size: int,
    shuffle: bool = False,
    centre: bool = False,
    order: int = 3,
    samples: int = 64,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> BatchNoise:
    """At which orders along `direction` SGD differs from gradient descent on average.

    The mean is over `samples` orders of the batches. The other arguments are those of
    `from_training`.
    """

    direction, samples = arguments.vector("direction", direction), arguments.count(samples)
    _checks.integer("batch_size", batch_size)

    def expanded(**settings: Any) -> np.ndarray:
        learner = from_training(apply, params, X, optimizer, steps, centre=centre, **settings)
        return series(learner, direction, order)

    seeds, full = _seeds.generator(seed).integers(2**62, size=samples).tolist(), expanded()
    draws = each_training(lambda s: expanded(batch_size=batch_size, shuffle=shuffle, seed=s), seeds)
    return BatchNoise(full, average(draws - full, "batches", seed))
