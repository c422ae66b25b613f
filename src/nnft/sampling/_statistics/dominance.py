"""Errors of statistics that a few draws dominate, where the draws are too few for a tail index.

A mean of squares from few draws is usually too small, and its error is then too small as well. Take
the mean of S draws x ≥ 0 to follow a gamma distribution. Its shape can be read in two ways,

    K = S·mean(x)²/var(x)   and   K = 4S/skewness(x)²,

of which the second also sees rare draws on top of a constant. The smaller one counts. If Q is the
quantile of Gamma(K) four Gaussian deviations down, the truth may lie (K/Q − 1)·√K errors higher.
"""

import numpy as np
import scipy

from nnft.sampling._statistics.estimate import BLOCKS, Estimate, with_deviations
from nnft.sampling._statistics.jackknife import student_factor
from nnft.sampling._statistics.significance import SIGMAS

_TRUSTED_SHAPE = 25
"""The least K at which an error is left as it is. It means a relative error of a fifth."""
_ROUNDING = 1e-5
"""Sizes that differ by less, relatively, may be one number in float32."""


def widened_where_dominated(estimate: Estimate, sizes: np.ndarray) -> Estimate:
    """A jackknife estimate, unreliable and with a wider error where a few draws dominate.

    Args:
        estimate: A statistic of independent draws.
        sizes: For each draw along the first axis, the size of what the statistic averages: x²
            for a variance, for example. The other axes broadcast against the estimate.
    """
    shape = np.broadcast_to(_gamma_shape(sizes), estimate.shape)
    dominated = shape < _TRUSTED_SHAPE
    if not dominated.any():
        return estimate
    shape = np.where(dominated, shape, _TRUSTED_SHAPE)
    quantile = scipy.special.gammaincinv(shape, scipy.special.ndtr(-SIGMAS))
    factor = (shape / quantile - 1) * np.sqrt(shape) / SIGMAS
    # Student's factor, which the error holds already, allows for the same doubt.
    factor = np.maximum(factor / student_factor(min(len(sizes), BLOCKS)), 1)
    deviations = estimate.deviations * np.where(dominated, factor, 1)
    return with_deviations(estimate, deviations, estimate.reliable & ~dominated)


def _gamma_shape(sizes: np.ndarray) -> np.ndarray:
    """K, which is infinite where the sizes are all equal."""
    with np.errstate(all="ignore"):
        excess = sizes / sizes.mean(0, dtype=float) - 1
        variance = (excess**2).mean(0)
        skewness = np.maximum((excess**2 * excess).mean(0), 0) / variance**1.5
        shape = np.minimum((len(sizes) - 1) / variance, 4 * len(sizes) / skewness**2)
    return np.where(variance > _ROUNDING**2, shape, np.inf)
