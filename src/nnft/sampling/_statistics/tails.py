"""Detection of heavy tails, where the draws that matter most have not been seen yet.

A cumulant averages a product y of several centred variables. The estimator of Hill (1975) reads the
index k of a tail P(y > t) ∝ t^(−1/k) from the m most extreme draws, y₁ ≥ y₂ ≥ …:

    k = Σᵢ ln(yᵢ/yₘ₊₁)/m ± k/√m.

Beyond k = ½ the variance of y is set by unseen draws, and beyond k = 1 so is its mean. Our tails
steepen further out, so the limits below are a little higher.
"""

import numpy as np

_KEPT = 129
TRUSTED_INDEX = 0.7
"""Up to this index the jackknife error is left as it is."""
_HOPELESS_INDEX = 1.2


def extremes(values: np.ndarray) -> np.ndarray:
    """The lowest and highest few along the last axis. Merge by concatenating and calling again."""
    if values.shape[-1] <= 2 * _KEPT:
        return values
    parted = np.partition(values, (_KEPT - 1, -_KEPT), axis=-1)
    return np.concatenate([parted[..., :_KEPT], parted[..., -_KEPT:]], axis=-1)


def tail_index(extreme: np.ndarray, mean: np.ndarray, samples: int, rounding: float) -> np.ndarray:
    """Hill's index of each variable's distance from its mean, plus half its standard error."""
    used = int(min(samples**0.5, _KEPT - 1))
    centred = np.sort(extreme, axis=-1) - mean[:, None]
    largest = np.sort(np.abs(centred), axis=-1)[:, -used - 1 :]
    with np.errstate(all="ignore"):
        index = np.log(largest[:, 1:] / largest[:, :1]).mean(-1) * (1 + 0.5 / used**0.5)
    # A mean that lies beyond nearly all the draws is the work of a few.
    index[(centred[:, -used - 1] <= 0) | (centred[:, used] >= 0)] = np.inf
    constant = np.ptp(extreme, axis=-1) <= rounding * np.abs(mean)
    return np.where(constant, 0, index)


def widened(deviations: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Shares of an error, grown so that four errors cover log-normal kernels of that index."""
    factor = np.exp(6 * np.clip(index - TRUSTED_INDEX, 0, 1))
    return np.where(index < _HOPELESS_INDEX, deviations * factor, np.inf)
