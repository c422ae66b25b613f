"""Whether an expansion in 1/width describes a network, by its couplings or by drawn networks."""

import numpy as np
from numpy.typing import ArrayLike

from nnft import nn
from nnft.errors import NoTheoryError
from nnft.sampling import Estimate
from nnft.theory._width.residual_blocks import count_noises

WORST_ERROR = 0.15
"""The relative error beyond which the leading order of a higher correlator is refused."""
ERROR_PER_COUPLING = {4: 0.5, 6: 1.5, 8: 3.0}
"""That error over the coupling, for each order. It is exact for a log-normal G."""
_DOUBT = 3
"""A gap counts against the theory once it exceeds the tolerance by this many errors."""


def extreme_rows(x: np.ndarray) -> list[int]:
    """The smallest input that is not zero, and the largest: where an expansion fails first."""
    sizes = np.abs(x.reshape(len(x), -1)).max(1)
    return [int(np.where(sizes > 0, sizes, np.inf).argmin()), int(sizes.argmax())]


def disproved_entry(gap: Estimate, tolerance: ArrayLike, trusted: ArrayLike = True) -> int | None:
    """If draws differ from a theory by more than `tolerance`, the flat index of the worst entry.

    An error that is not `trusted` excuses nothing.
    """
    proven = np.abs(gap.value) - _DOUBT * np.where(trusted, gap.error, 0)
    return int(proven.argmax()) if np.greater(proven, tolerance).any() else None


def check_four_point(net: nn.Sequential, u: float) -> None:
    """Refuse the leading order of κ₄ if the coupling u = V/K² is too large for it."""
    if count_noises(net).dense_layers > 2:  # one hidden layer is exact
        refuse_if_poor(ERROR_PER_COUPLING[4] * u)


def refuse_if_poor(error: float) -> None:
    if error > WORST_ERROR:
        raise too_narrow(f"the leading order would be off by about {error:.0%}")


def too_narrow(evidence: str) -> NoTheoryError:
    return NoTheoryError(
        f"This network is too narrow for its depth to be calculated in powers of 1/width: "
        f"{evidence}. nnft.measure gives its correlators at any width. For the leading term alone, "
        "use nnft.kernel, theory.four_point or theory.flow."
    )
