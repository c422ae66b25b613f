"""The edge of the ordered phase: the σw at which it ends, for each σb."""

import numpy as np

from nnft.activations import Activation
from nnft.activations._averages.moments import moments

_LARGEST_STEP = 0.05
"""If χ⊥ passes 1 in a larger step between two variances of the grid, it has jumped over it."""
_CLOSE_TO_ONE = 1e-4


def edge_of_order(
    phi: Activation, sigma_b: np.ndarray, start: float
) -> tuple[np.ndarray, np.ndarray]:
    """The largest σw whose flow from `start` ends at χ⊥ < 1, and whether χ⊥ reaches 1 there.

    A variance K is a fixed point for σw² = (K − σb²)/⟨φ²⟩. Raising σw moves the flow's end to the
    first K above `start` whose σw² is a new record, or the last such K below it.
    """
    variance = np.union1d(np.geomspace(1e-8, 1e10, 1023), start)
    averages = moments(phi, variance)
    known = np.isfinite(averages.square)
    variance, square, slope = variance[known], averages.square[known], averages.slope_square[known]
    weight = np.maximum(variance - sigma_b[:, None] ** 2, 0) / square
    here = np.searchsorted(variance, start)
    above = np.maximum.accumulate(weight[:, here:], axis=1)
    below = np.minimum.accumulate(weight[:, here::-1], axis=1)[:, :0:-1]
    reached = np.hstack([below, above])
    chi = np.where(weight == reached, weight * np.minimum(slope, 1e100), np.nan)
    edges, critical = np.zeros(len(sigma_b)), np.zeros(len(sigma_b), bool)
    for row, (weights, chis) in enumerate(zip(reached, chi, strict=True)):
        weights, chis = weights[~np.isnan(chis)], np.maximum.accumulate(chis[~np.isnan(chis)])
        edges[row] = np.interp(1, chis, weights) if chis[0] < 1 else weights[0] / chis[0]
        jump = chis[chis >= 1].min(initial=np.inf) - chis[chis < 1].max(initial=0)
        reaches_one = jump < _LARGEST_STEP or np.abs(chis - 1).min() < _CLOSE_TO_ONE
        critical[row] = phi.continuous and reaches_one
    return np.sqrt(edges), critical
