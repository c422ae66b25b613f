"""How draws become estimates."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nnft import sampling
from nnft.sampling import Estimate
from nnft.sampling._statistics.dominance import widened_where_dominated
from nnft.sampling._statistics.estimate import with_deviations


def average(draws: ArrayLike, method: str, seed: int) -> Estimate:
    """The mean of independent draws, which may be as few as two."""
    return replace(sampling.of_means(draws), estimator="mean", method=method, seed=seed)


def mean_square(squares: np.ndarray, method: str, seed: int) -> Estimate:
    """`average` for squared norms, whose mean at a high order rests on rare draws."""
    return widened_where_dominated(average(squares, method, seed), squares)


def exact(value: np.ndarray) -> Estimate:
    """A calculated value as an estimate with no error."""
    return replace(average([value, value], "exact", 0), samples=0, seed=None)


def of_positive(function: Callable[[Estimate], Estimate], positive: Estimate) -> Estimate:
    """A root, logarithm or ratio of positive means, however wide their errors are.

    Errors pass through a function by moving its argument. That of two or three draws can far
    exceed the mean, and would move it below zero. So it passes through scaled down.
    """
    relative = positive.error / np.where(positive.value > 0, positive.value, np.inf)
    widest = float(np.max(relative))
    if not widest > 1:
        return function(positive)
    return _with_error_times(widest, function(_with_error_times(1 / widest, positive)))


def _with_error_times(factor: float, estimate: Estimate) -> Estimate:
    return with_deviations(estimate, factor * estimate.deviations, estimate.reliable)
