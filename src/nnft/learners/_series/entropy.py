"""The metric entropy of each order of a series."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from nnft import _checks
from nnft._display import brief_repr
from nnft.learners import _arguments as arguments
from nnft.learners._series.volterra import Volterra, checked_series


@brief_repr
class Entropy(NamedTuple):
    """The ellipsoid that holds one order's outputs, for labels within a ball."""

    semi_axes: np.ndarray
    """s: the singular values of K_n as an M × Nⁿ matrix, times radiusⁿ/n!."""
    outputs: int

    def bounds(self, epsilon: float) -> tuple[float, float]:
        """Σ max(0, log(s/ε)) ≤ log 𝒩(ε) ≤ ½ Σ log(2 + 8s²/ε²), for the covering number 𝒩."""
        ratios = self.semi_axes / arguments.positive("epsilon", epsilon)
        lower, upper = np.log(np.maximum(ratios, 1)), np.log(2 + 8 * ratios**2) / 2
        return float(lower.sum()), float(upper.sum())

    @property
    def rademacher(self) -> float:
        """A bound on the Rademacher complexity: ‖s‖₂/M."""
        return float(np.linalg.norm(self.semi_axes)) / self.outputs

    @property
    def dudley(self) -> float:
        """Dudley's bound on it: (12/M) ∫ √log 𝒩 dε, up to the longest semi-axis."""
        if not (longest := self.semi_axes.max(initial=0)):
            return 0.0
        area = scipy.integrate.quad(lambda u: math.sqrt(self.bounds(u * longest)[1]), 0, 1)[0]
        return 12 * longest * area / self.outputs


def entropy(series: Volterra, n: int, radius: float = 1.0) -> Entropy:
    """The metric entropy of order n, for ‖y − base‖ ≤ radius.

    Upper bounds add across orders, at the summed scale.
    """
    values = np.linalg.svd(checked_series(series).unfolding(n), compute_uv=False)
    scale = _checks.real("radius", radius, 1e-9, 1e9) ** n / math.factorial(int(n))
    return Entropy(scale * values[values > 1e-12 * values[0]], series.outputs)
