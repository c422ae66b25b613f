"""Activations whose derivative rule is not their slope, as with a straight-through estimator.

The averages of a continuous φ are built from φ′ by Price's theorem, so they need its true slope.
Those of one that jumps are integrated directly: they hold, but their derivatives do not.
"""

from enum import IntEnum

import numpy as np
from numpy.polynomial import chebyshev

from nnft.activations._landmarks.fine_features import NODES, Evaluate, misfit

SURROGATE = (
    "Its derivative rule is not its slope, as with a straight-through estimator, or hides its "
    "curvature, and the theory needs the true ones. Give the function without its `stop_gradient` "
    "or `custom_jvp`, or draw networks with nnft.measure or kernels.estimate."
)
_WIDTH = 0.125
_STARTS = np.arange(-32, 32, _WIDTH) - np.pi / 100


class Surrogate(IntEnum):
    """Which derivative JAX gets wrong, from the least harm to the most."""

    NONE = 0
    CURVATURE = 1
    """A true slope that stands behind a `stop_gradient` has the derivative zero."""
    SLOPE = 2


def has_surrogate_slope(evaluate: Evaluate) -> bool:
    """Whether φ(b) − φ(a) differs from ∫ φ′ dz on some interval where both are smooth."""
    values = evaluate(_STARTS[:, None] + _WIDTH * (1 + NODES) / 2)
    values = values[:, np.isfinite(values).all((0, 2))]
    size = 1 + np.abs(values).max((0, 2))
    smooth = (misfit(values) <= 1e-10 * size).all(0)
    slope = chebyshev.chebfit(NODES, values[1].T, len(NODES) - 1)
    integral = chebyshev.chebval(1, chebyshev.chebint(slope, lbnd=-1, scl=_WIDTH / 2))
    rise = values[0, :, -1] - values[0, :, 0]
    return bool((smooth & (np.abs(rise - integral) > 1e-7 * size)).any())
