"""The error of any statistic of independent draws, from leaving out one block at a time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.sampling._statistics import significance
from nnft.sampling._statistics.estimate import BLOCKS, Estimate, from_deviations, real_array


def jackknife(draws: ArrayLike, statistic: Callable[[np.ndarray], ArrayLike]) -> Estimate:
    """Any statistic of independent draws, with the error from leaving out one block at a time.

    With fewer than 64 draws the error is widened for Student's tails. Unlike `mean` and
    `cumulants`, this does not look for heavy tails in the draws.
    """
    draws, statistic = np.atleast_1d(real_array(draws)), _checks.function("statistic", statistic)
    count = min(_checks.integer("len(draws)", len(draws), 2), BLOCKS)
    blocks = np.arange(len(draws)) % count
    value = np.asarray(statistic(draws), float)
    replicas = np.array([statistic(draws[blocks != block]) for block in range(count)])
    return _from_replicas(value, replicas, len(draws))


def of_means(
    draws: ArrayLike,
    function: Callable[[np.ndarray], np.ndarray] = lambda means: means,
    *,
    student: bool = True,
) -> Estimate:
    """`jackknife` of function(draws.mean(0)), without averaging again for each block.

    Args:
        draws: Independent draws along the first axis.
        function: Maps a stack of means, along a new first axis, to a stack of results.
        student: Widen the error of fewer than 64 draws. Turn it off to apply your own quantile.
    """
    draws, function = (
        np.atleast_1d(real_array(draws)).astype(float),
        _checks.function("function", function),
    )
    count = min(_checks.integer("len(draws)", len(draws), 2), BLOCKS)
    mean, sums = draws.mean(0), np.zeros((count, *draws.shape[1:]))
    for start in range(0, len(draws), count):
        sums[: len(draws) - start] += draws[start : start + count] - mean
    others = len(draws) - np.bincount(np.arange(len(draws)) % count)
    found = function(np.concatenate([mean[None], mean - (sums.T / others).T]))
    return _from_replicas(np.asarray(found[0]), found[1:], len(draws), student)


def _from_replicas(
    value: np.ndarray, replicas: np.ndarray, samples: int, student: bool = True
) -> Estimate:
    """error² = (1 − 1/B) Σ (replica − their mean)², for B replicas that each lack one block."""
    deviations = np.zeros((BLOCKS, *value.shape))
    deviations[: len(replicas)] = (replicas.mean(0) - replicas) * (1 - 1 / len(replicas)) ** 0.5
    if student:
        deviations *= student_factor(len(replicas))
    return from_deviations(value, deviations, np.True_, samples, "jackknife", "given", None)


def student_factor(blocks: int) -> float:
    """An error from few blocks is itself uncertain, so deviations have Student's tails.

    With this factor, four errors cover the truth as often as they do with all 64 blocks.
    """
    if blocks >= BLOCKS:  # which spares the import of SciPy
        return 1.0
    return significance.threshold(blocks) / significance.threshold(BLOCKS)
