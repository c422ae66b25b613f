"""Functions of the means of independent draws, with jackknife errors from one pass."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.sampling._estimate import BLOCKS, Estimate, _exact, from_deviations


def of_means(
    draws: ArrayLike, function: Callable[[np.ndarray], np.ndarray] = lambda means: means
) -> Estimate:
    """`jackknife` of function(draws.mean(0)), without averaging again for each block.

    Args:
        draws: Independent draws along the first axis.
        function: Maps a stack of means, along a new first axis, to a stack of results.
    """
    draws, function = (
        np.atleast_1d(_exact(draws)).astype(float),
        _checks.function("function", function),
    )
    count = min(_checks.integer("len(draws)", len(draws), 2), BLOCKS)
    mean, sums = draws.mean(0), np.zeros((count, *draws.shape[1:]))
    for start in range(0, len(draws), count):
        sums[: len(draws) - start] += draws[start : start + count] - mean
    others = len(draws) - np.bincount(np.arange(len(draws)) % count)
    found = function(np.concatenate([mean[None], mean - (sums.T / others).T]))
    deviations = np.zeros((BLOCKS, *found.shape[1:]))
    deviations[:count] = (found[1:].mean(0) - found[1:]) * (1 - 1 / count) ** 0.5
    value = np.asarray(found[0])
    return from_deviations(value, deviations, np.True_, len(draws), "jackknife", "given", None)
