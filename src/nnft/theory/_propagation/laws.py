"""Whether a quantity is constant, a power of the depth or exponential in it."""

import math
from typing import Literal, NamedTuple

import numpy as np

from nnft import sampling
from nnft.sampling import Estimate

FEWEST_BLOCKS = 4
_UNCHANGED, _SLOW = 0.03, math.log(2)
"""Changes of the logarithm over the second half of the depth."""
_GENTLEST_POWER, _STEEPEST_POWER = 0.1, 3.0
_ERRORS, _CLEAR_BEND, _VAGUEST_BEND = 3, 0.45, 0.3


class DepthLaw(NamedTuple):
    """How a positive quantity goes with the depth l, over the second half of the blocks.

    "slow" changes by less than a factor of two there, which does not tell a power from an
    exponential. "unresolved" changes by more, but its errors hide which it is.
    """

    kind: Literal["constant", "power", "exponential", "slow", "unresolved"]
    rate: Estimate
    """The change of its logarithm in each block."""
    exponent: Estimate | None = None
    """The p of a power (l + l₀)ᵖ."""

    @property
    def depth_scale(self) -> float:
        """The blocks over which it changes e-fold. Infinite for a constant or a power."""
        return math.inf if self.kind in ("constant", "power") else 1 / abs(float(self.rate.value))

    def __str__(self) -> str:
        return self.words("block")

    def words(self, step: str) -> str:
        if self.kind == "constant":
            return "constant"
        if self.kind == "power":
            return f"as depth^{self.exponent}"
        manner = {"exponential": "exponentially", "slow": "slowly"}.get(
            self.kind, "by an unclear law"
        )
        return f"{manner}, × {sampling.derive(np.exp, self.rate)} a {step}"


def _landmarks(logs: Estimate, depths: np.ndarray) -> list[int]:
    """The places of a quarter, a half and all of the depth, or neighbours with sounder errors."""
    detour = np.where(logs.reliable, 0, min(2.5, depths[-1] / 6))
    return [int((np.abs(depths - depths[-1] // part) + detour).argmin()) for part in (4, 2, 1)]


def late_rate(logs: Estimate) -> Estimate:
    """The mean step over the second half of values at depths 0, 1, …"""
    _, middle, last = _landmarks(logs, np.arange(len(logs)))
    return (logs[last] - logs[middle]) / (last - middle)


def depth_law(logs: Estimate, depths: np.ndarray | None = None) -> DepthLaw:
    """The law through the logarithms at about a quarter, a half and the whole of the depth.

    log g = p·log(l + l₀) + c has three unknowns, and is an exponential in the limit l₀ → ∞. It
    counts as a power if the curve bends, l₀ is below the depth, and |p| ≤ 3.
    """
    depths = np.arange(len(logs)) if depths is None else depths
    places = _landmarks(logs, depths)
    logs, (a, b, c) = logs[np.array(places)], depths[places]
    early, late = logs[1] - logs[0], logs[2] - logs[1]
    rate, change = late / (c - b), abs(late.value)
    if change <= max(_UNCHANGED, _ERRORS * late.error) and late.error < _SLOW / _ERRORS:
        return DepthLaw("constant", rate)
    if change > _SLOW and not 2 * late.error < change:
        return DepthLaw("unresolved", rate)
    if a == b or change > _STEEPEST_POWER * math.log(c / b) + 1:
        return DepthLaw("exponential" if change > _SLOW else "slow", rate)
    bend = early / (b - a) / rate - 1  # zero for an exponential, and one for lᵖ
    if not bend.error < _VAGUEST_BEND:
        return DepthLaw("slow" if change < _SLOW else "unresolved", rate)
    # The ratio of the two changes rises with l₀, so a table inverts it.
    offsets = np.geomspace(1e-9, 100 * c, 4096) - a
    spans = np.log((c + offsets) / (b + offsets))
    ratios = spans / np.log((b + offsets) / (a + offsets))
    bends = bend.value > min(_ERRORS * bend.error, _CLEAR_BEND)
    if bends and np.interp(late.value / early.value, ratios, offsets) < c:
        exponent = sampling.derive(lambda e, d: d / np.interp(d / e, ratios, spans), early, late)
        if abs(exponent.value) < _GENTLEST_POWER:  # it settles
            return DepthLaw("constant", rate)
        if abs(exponent.value) <= _STEEPEST_POWER:
            return DepthLaw("power", rate, exponent)
    return DepthLaw("exponential" if change > _SLOW else "slow", rate)
