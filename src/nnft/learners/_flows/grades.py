"""How a learner's response to label noise divides among its orders, by sampling."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, accept
from nnft.learners._results import average, mean_square, of_positive
from nnft.sampling import Estimate

_ANGLES = 12  # round the circle of `harmonics`, which resolves half as many


@sampling.long_job(pure=arguments.PURE_CALL)
def grade_profile(
    learner: Learner,
    base: ArrayLike,
    sigma: float,
    order: int = 4,
    *,
    samples: int = 32,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """E‖c_n(σz)‖² about `base`, for n = 1 … order."""
    base, sigma = accept(learner, "base", base), arguments.positive("sigma", sigma)
    z = arguments.normals(samples, base.shape, seed)
    terms = learner.expand(base, sigma * z, arguments.order(order))
    return mean_square((terms[:, 1:] ** 2).sum(2), "taylor", seed)


@sampling.long_job(pure=arguments.PURE_CALL)
def grade_energies(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    order: int = 3,
    *,
    samples: int = 32,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """σ^(2n)‖D_n‖²/n! for n = 1 … order, without bias, for a smooth learner with many labels.

    For a circular complex direction v and independent labels y and y′, the mean of
    c_n(y; v)·c_n(y′; v̄) is ‖D_n‖²/n!. Real directions on a half circle give the complex one.
    """
    mean, sigma = accept(learner, "mean", mean), arguments.positive("sigma", sigma)
    if learner.may_jump(mean):
        raise InputError(
            "This learner may have kinks or jumps, which derivatives miss. Use `harmonics`, or "
            "`dressed` on a few labels."
        )
    order = arguments.order(order)
    orders = np.arange(1, order + 1)
    angles = np.pi * np.arange(order + 1) / (order + 1)
    modes = np.exp(1j * np.outer(angles, orders)) * 2 ** (orders / 2) / (order + 1)

    def energies(z: np.ndarray) -> np.ndarray:
        a, b, *noises = sigma * z
        directions = np.outer(np.cos(angles), a) + np.outer(np.sin(angles), b)
        one, other = (
            np.einsum("an,anm->nm", modes, learner.expand(mean + noise, directions, order)[:, 1:])
            for noise in noises
        )
        return (one * other.conj()).real.sum(1)

    draws = learner.for_each(energies, arguments.normals(samples, (4, len(mean)), seed))
    return average(draws, "taylor", seed)


@sampling.long_job(pure=arguments.PURE_CALL)
def harmonics(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    *,
    samples: int = 8,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """The variance of any learner's predictions, split over harmonics k = 1 … 6 of the noise.

    The noise goes round a circle, σ(a cos θ + b sin θ). Grade n feeds harmonics n, n − 2, …, so a
    linear learner has only the first. Harmonics above 6 fold back onto lower ones.
    """
    mean, sigma = accept(learner, "mean", mean), arguments.positive("sigma", sigma)
    angles = 2 * np.pi * np.arange(_ANGLES) / _ANGLES
    z = arguments.normals(arguments.count(samples, _ANGLES * len(mean)), (2, len(mean)), seed)
    noise = np.column_stack([np.cos(angles), np.sin(angles)]) @ z
    values = learner.predict(mean + sigma * noise.reshape(-1, len(mean)))
    waves = np.fft.rfft(values.reshape(len(z), _ANGLES, -1), axis=1)[:, 1:] / _ANGLES
    power = (np.abs(waves) ** 2).sum(2)
    power[:, :-1] *= 2  # for the negative frequency, which the last harmonic shares
    return mean_square(power, "values", seed)


@brief_repr
class AnomalousDimensions(NamedTuple):
    """The result of `anomalous_dimensions`."""

    sigmas: np.ndarray
    """The geometric means of neighbouring noise levels."""
    gamma: Estimate | np.ndarray
    """d log‖D_n‖/d log σ for n = 1, 2, …, shape (sigmas, orders). An `Estimate` if sampled."""


def anomalous_dimensions(
    sigmas: ArrayLike, energies: Sequence[Estimate] | ArrayLike
) -> AnomalousDimensions:
    """From the energies of grades 1, 2, … at each σ: `grade_energies` or `Dressed.energies()[1:]`.

    With one seed for all σ, most of the sampling error cancels.
    """
    sigmas = np.array(
        [arguments.positive("sigmas", sigma) for sigma in arguments.listed("sigmas", sigmas)]
    )
    energies = arguments.listed("energies", energies)
    sampled = all(isinstance(row, Estimate) and row.shape == energies[0].shape for row in energies)
    table = (
        sampling.stack(list(energies)) if sampled else arguments.finite_copy("energies", energies)
    )
    if table.shape[:-1] != sigmas.shape or len(sigmas) < 2 or np.any(np.diff(sigmas) <= 0):
        raise InputError("Give two or more rising `sigmas`, and a row of `energies` for each.")
    if np.any(np.asarray(getattr(table, "value", table)) <= 0):
        raise InputError(
            "A grade has no positive energy, so it has no dimension. Use a lower order, or more "
            "`samples`."
        )

    # A grade's energy is σ^(2n)‖D_n‖²/n!, so γ_n = ½·d log(energy)/d log σ − n.
    def slopes(values: np.ndarray) -> np.ndarray:
        steepness = np.diff(np.log(values), axis=0) / np.diff(np.log(sigmas))[:, None]
        return steepness / 2 - np.arange(1, values.shape[1] + 1)

    between = np.sqrt(sigmas[1:] * sigmas[:-1])
    if isinstance(table, Estimate):
        return AnomalousDimensions(between, of_positive(partial(sampling.derive, slopes), table))
    return AnomalousDimensions(between, slopes(table))
