"""The rules of the deep limit, for one initialisation or for an array of them.

At infinite width, a layer maps the variance K and the correlation c of two inputs to

    K⁺ = σb² + σw²⟨φ²⟩
    c⁺ = (σb² + σw²⟨φa φb⟩)/K⁺

(Poole, Lahiri, Raghu, Sohl-Dickstein and Ganguli 2016). At their fixed points K* and c*,

    χ∥ = dK⁺/dK        χ⊥ = σw²⟨φ′²⟩        χc = dc⁺/dc

and each slope χ sets a depth scale 1/|ln χ| (Schoenholz, Gilmer, Ganguli and Sohl-Dickstein 2017).
`fixed_point` takes the averages by quadrature, and `phase_diagram` from a table.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from nnft.activations import Activation
from nnft.activations._averages.moments import unresolved
from nnft.activations._critical import linear_far_out
from nnft.theory._criticality.variance_flow import ROUNDING, UNBOUNDED, Settled

CRITICAL_BAND = 1e-3
"""A slope this close to one counts as marginal."""
HALF_STABLE_BAND = 0.01
"""A flow that slips past a half-stable critical point stops at slopes this close to one."""
_MOST_NEWTON_STEPS = 100

CorrelationMap = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""c⁺ and dc⁺/dc, from c and the numbers of the initialisations that it belongs to."""


class Averages(Protocol):
    """The Gaussian averages of one activation. Arrays have a number for each initialisation."""

    phi: Activation
    tolerance: float
    """To which c* is worth finding."""

    def at(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """⟨φ²⟩, ⟨φ′²⟩ and d ln⟨φ²⟩/d ln K."""

    def is_scale_invariant(self) -> bool:
        """Whether φ(λz) = λφ(z) for λ > 0."""

    def correlation_map(
        self, variance: np.ndarray, weight: np.ndarray, bias: np.ndarray
    ) -> CorrelationMap:
        """The map at these values of K, σw² and σb²."""


class DeepLimit(NamedTuple):
    """The fields of `FixedPoint`, with one value for each initialisation."""

    phase: np.ndarray
    variance: np.ndarray
    correlation: np.ndarray
    chi_parallel: np.ndarray
    chi_perp: np.ndarray
    chi_correlation: np.ndarray


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def deep_limit(
    averages: Averages, settled: Settled, weight: np.ndarray, bias: np.ndarray
) -> DeepLimit:
    """The slopes, c* and the phase where the variance has settled, given σw² and σb²."""
    variance, reached = settled
    if (failed := np.isnan(variance)).any():
        raise unresolved(averages.phi, reached[failed][0])
    square, slope_square, growth = averages.at(reached)
    out_of_reach = np.isinf(slope_square) & (square == 0)  # a jump, where every unit is dead
    chi_perp = np.where(out_of_reach, 0, weight * slope_square)
    # χ∥ = σw²⟨φ²⟩/K · d ln⟨φ²⟩/d ln K. At K* = 0 that equals χ⊥, which is safe from φ's rounding.
    linear = (variance == 0) & averages.phi.continuous
    chi_parallel = np.where(linear, chi_perp, weight * square * growth / reached)

    # At c = 1 the slope is χ⊥, or χ⊥·K/K⁺ where each layer rescales the variance for ever. That is
    # rounded, since the stand-in for an infinite variance leaves a marginal slope slightly off.
    rescaled = never_settles(averages, bias, variance)
    relative = np.round(chi_perp / ((bias + weight * square) / reached), 5)
    correlation, chi_correlation = np.ones_like(chi_perp), np.where(rescaled, relative, chi_perp)

    # Once the biases no longer count, a linear layer leaves every correlation as it is.
    frozen = rescaled & ((bias == 0) | (chi_parallel > 1 + CRITICAL_BAND))
    if frozen.any() and linear_far_out(averages.phi):
        correlation[frozen], chi_correlation[frozen] = np.nan, 1
    if (repelled := chi_correlation > 1 + CRITICAL_BAND).any():
        step = averages.correlation_map(reached[repelled], weight[repelled], bias[repelled])
        stable = _stable_correlation(step, int(repelled.sum()), averages.tolerance)
        correlation[repelled], chi_correlation[repelled] = stable
        # Beside an unbounded φ a jump counts for nothing, but at the stand-in it still repels.
        marginal = np.isinf(variance) & (correlation > 1 - 1e-6)
        correlation[marginal & repelled] = chi_correlation[marginal & repelled] = 1
    overflowed = np.isinf(variance) & (reached < UNBOUNDED)  # and so would the slopes
    chi_parallel[overflowed] = chi_perp[overflowed] = np.inf
    phase = classify(chi_perp, exploding=np.isinf(variance))
    return DeepLimit(phase, variance, correlation, chi_parallel, chi_perp, chi_correlation)


def never_settles(averages: Averages, bias: ArrayLike, variance: ArrayLike) -> np.ndarray:
    """Whether correlations are relative to a variance that each layer rescales for ever."""
    unbiased = np.equal(bias, 0)
    scale_free = unbiased.any() and averages.is_scale_invariant()
    return np.isinf(variance) | (unbiased & scale_free)


def classify(chi_perp: ArrayLike, exploding: ArrayLike) -> np.ndarray:
    """The name of the phase, from χ⊥ and whether the variance grows without bound."""
    chi_perp = np.asarray(chi_perp)
    conditions = [np.abs(chi_perp - 1) <= CRITICAL_BAND, chi_perp < 1, np.asarray(exploding)]
    return np.select(conditions, ["critical", "ordered", "unstable"], "chaotic")


def depth_scale(chi: ArrayLike) -> np.ndarray:
    """1/|ln χ|, which is infinite for a slope within rounding of one."""
    with np.errstate(divide="ignore"):
        rate = np.abs(np.log(np.abs(chi)))
        return 1 / np.where(rate > 1e-9, rate, 0)


def _stable_correlation(
    step: CorrelationMap, count: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """c* and χc for `count` initialisations whose fixed point at c = 1 is unstable.

    The map is convex on [0, 1], so Newton's method climbs from zero to the stable root.
    """
    # SciPy's Newton for arrays would integrate every cell at every step, and twice, for the slope.
    correlation, chi, active = np.zeros(count), np.zeros(count), np.arange(count)
    for _ in range(_MOST_NEWTON_STEPS):
        c = correlation[active]
        mapped, chi[active] = step(c, active)
        change = (mapped - c) / (1 - chi[active])
        correlation[active] = np.where(change > ROUNDING, np.minimum(c + change, 1 - 1e-12), c)
        if not len(active := active[change > tolerance]):
            break
    return correlation, chi
