"""Where the variance settles with depth. This is the one search, for NumPy and for JAX arrays.

A layer changes the variance by the fraction

    drift(K) = K⁺/K − 1 = (σb² + σw²⟨φ²⟩)/K − 1,

so the flow ends at the first change of sign in the direction in which it starts. Newton's method,
as in Optimistix, would also find roots that the flow never reaches: K = 0 for erf at σw = 2.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

VANISHING, UNBOUNDED = 1e-60, 1e12
"""Stand-ins for a variance that flows to zero or to infinity."""
ROUNDING = 1e-13
"""A drift below this has no sign."""

_PATH = np.linspace(0, 1, 384) ** 3
"""Fractions of the way in ln K. Dense at the start, so that no close pair of roots is missed."""
_STRETCHES = 4

Cells: TypeAlias = Any
"""A NumPy or JAX array, with one number for each initialisation."""
Drift = Callable[[Cells, Cells, Cells], Cells]
"""K⁺/K − 1, from K, σw² and σb²."""
RootFinder = Callable[[Drift, Cells, Cells, Cells, Cells], Cells]
"""The root of a drift between two variances, given σw² and σb². If they are equal, that one."""


class Settled(NamedTuple):
    """The end of the flow, for each initialisation."""

    variance: Cells
    """K*, which may be zero or infinite. NaN where the averages failed on the way."""
    reached: Cells
    """K* if that is positive and finite, and otherwise the variance at which the search ended."""


def least_variance(like: Cells) -> float:
    """The stand-in for zero in the precision of this array."""
    return max(VANISHING, float(np.finfo(like.dtype).tiny) ** 0.5)


@np.errstate(over="ignore", invalid="ignore")
def settle(
    square: Callable[[Cells], Cells],
    find_root: RootFinder,
    weight: Cells,
    bias: Cells,
    start: float | Cells,
    *,
    highest: float = 1e300,
    rounding: float = ROUNDING,
) -> Settled:
    """Follow the flow from the variance `start`.

    Args:
        square: ⟨φ²⟩ at an array of variances, or NaN where it is not known.
        find_root: Refines a change of sign, in the array library of `weight`.
        weight: σw² of each initialisation.
        bias: σb² of each.
        start: The first variance, which they share.
        highest: No larger variance is tried.
        rounding: That of the drift.
    """
    xp = weight.__array_namespace__()
    precision = xp.finfo(weight.dtype)

    def drift(variance: Cells, weight: Cells, bias: Cells) -> Cells:
        return (bias + weight * square(variance)) / variance - 1

    lowest, highest = least_variance(weight), min(highest, float(precision.max))
    start = xp.maximum(start, lowest)
    first = drift(start, weight, bias)
    rising = first > 0
    far = xp.maximum(UNBOUNDED, 1e6 * start * (1 + xp.where(rising, first, 0).max()))
    ends = xp.stack([xp.asarray(lowest, far.dtype), xp.minimum(far, highest)])

    # All initialisations share two paths, down and up. A single one needs only its own.
    way = rising.astype(int)
    if len(way) == 1:
        ends, way = ends[way], xp.zeros_like(way)
    paths = start * (ends[:, None] / start) ** _PATH.astype(weight.dtype)

    # `onward` is the drift in the direction of the flow, so the flow stops where it is negative.
    stretches = []
    for path in xp.split(paths, _STRETCHES if xp is np else 1, axis=1):
        drifts = (bias[:, None] + weight[:, None] * square(path)[way]) / path[way] - 1
        stretches.append(drifts * xp.sign(first)[:, None])
        if xp is np and _stops(stretches[-1], rounding).any(1).all():
            break
    onward = xp.concatenate(stretches, axis=1)
    stops, cells, steps = _stops(onward, rounding), xp.arange(len(way)), xp.arange(onward.shape[1])
    stop = stops.argmax(1)
    last_clear = xp.where((onward > 0) & (steps < stop[:, None]), steps, 0).max(1)

    still, endless = xp.abs(first) <= rounding, ~stops.any(1)
    crossed = (onward[cells, stop] < 0) & ~still & ~endless
    # Without biases, a variance that is lost in the rounding of φ itself has vanished. That noise
    # gives a false root, or makes the averages fail.
    noise = xp.where(crossed, (100 * precision.eps) ** 2, precision.eps**0.5)
    vanishing = ~rising & (stop > 0) & (bias == 0) & (paths[way, stop] < noise)
    crossed &= ~vanishing
    # One that more than doubled, ever faster, before the averages failed was exploding.
    latest, earlier = onward[cells, stop - 1], onward[cells, stop - 2]
    exploding = rising & (stop > 1) & (latest > xp.maximum(earlier, 1))

    cases = [still, endless, crossed, exploding | vanishing]
    places = [start, ends[way], paths[way, last_clear], paths[way, stop - 1]]
    near = xp.select(cases, places, paths[way, stop])
    reached = find_root(drift, near, xp.where(crossed, paths[way, stop], near), weight, bias)
    limit = xp.where(rising, np.inf, 0)
    return Settled(xp.select(cases, [reached, limit, reached, limit], np.nan), reached)


def _stops(onward: Cells, rounding: float) -> Cells:
    """Where the drift has turned round, or is not known."""
    return ~((onward >= -rounding) & (onward < np.inf))
