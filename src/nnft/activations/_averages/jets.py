"""⟨f f⟩ and ⟨f′f′⟩ at two inputs, with their derivatives by the covariances Kab, Kaa and Kbb.

By the theorem of Price (1958), derivatives by a covariance are derivatives of the factors:

    ∂⟨fg⟩/∂Kab = ⟨f′g′⟩,   ∂⟨fg⟩/∂Kaa = ½⟨f″g⟩,   ∂⟨fg⟩/∂Kbb = ½⟨fg″⟩.

Each is a Mehler sum. Where that converges too slowly, differences of quadratures take over.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nnft.activations._averages.pairs import pair_means
from nnft.activations._averages.standardised import StandardisedActivation
from nnft.algebra.gaussian.hermite import estimated_tail, mehler_error, power_table

# Each covariance differentiates the two factors this often, with this weight.
_ORDERS, _WEIGHTS = np.array([(1, 1), (2, 0), (0, 2)]), np.array([1, 0.5, 0.5])
_VALUE_ORDERS = np.array([(0, 0), *_ORDERS, *(_ORDERS[:, None] + _ORDERS).reshape(-1, 2)])
_JET_ORDERS = np.concatenate([_VALUE_ORDERS, _VALUE_ORDERS + 1])
_PAIRS_AT_ONCE = 256
_STEP = 5e-4
_PARALLEL = 1e-7
"""The 1 − c² below which c counts as fixed. Its effect is then smaller than its rounding."""


class Jet(NamedTuple):
    """A function of each pair of inputs, to second order in (Kab, Kaa, Kbb)."""

    value: Float[np.ndarray, "*pairs"]
    gradient: Float[np.ndarray, "... 3"]
    hessian: Float[np.ndarray, "... 3 3"]

    def take(self, places: np.ndarray) -> "Jet":
        return Jet(*(part[places] for part in self))

    def times(self, factor: np.ndarray) -> "Jet":
        return Jet(
            self.value * factor,
            self.gradient * factor[..., None],
            self.hessian * factor[..., None, None],
        )

    def plus(self, other: "Jet") -> "Jet":
        return Jet(*(own + added for own, added in zip(self, other, strict=True)))

    def bias(self, shift: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """The change of the mean, given the mean and covariance of the three arguments' errors."""
        return (self.gradient * shift).sum(-1) + (self.hessian * covariance).sum((-2, -1)) / 2


def pair_jets(
    units: StandardisedActivation,
    pairs: np.ndarray,
    c: np.ndarray,
    *,
    curvature: bool,
    tolerance: float,
) -> tuple[Jet, Jet]:
    """The jets of ⟨f f⟩ and ⟨f′f′⟩ at unit variances and correlations `c`.

    Without `curvature`, only the first's value and gradient can be relied on.
    """
    ladder = derivative_series(units, 5 if curvature else 2)
    orders = _JET_ORDERS if curvature else _JET_ORDERS[:4]
    sums = np.zeros((len(pairs), len(_JET_ORDERS)))
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        own = slice(start, start + _PAIRS_AT_ONCE)
        left = ladder[pairs[own, 0]] * power_table(c[own], ladder.shape[-1])[:, None]
        sums[own, : len(orders)] = (left @ ladder[pairs[own, 1]].mT)[:, *orders.T]
    value, slope = (
        Jet(
            kind[:, 0],
            kind[:, 1:4] * _WEIGHTS,
            kind[:, 4:].reshape(-1, 3, 3) * np.outer(_WEIGHTS, _WEIGHTS),
        )
        for kind in np.hsplit(sums, 2)
    )

    tails = estimated_tail(ladder[:, 3 if curvature else 1])
    errors = mehler_error(c, ladder.shape[-1], tails[pairs[:, 0]], tails[pairs[:, 1]])
    redo = (errors > tolerance * (10 if curvature else 1e-3)) | ~units.resolved[pairs].all(1)
    redo |= not units.phi.continuous
    if redo.any():
        exact = _by_differences(units, pairs[redo], c[redo], curvature)
        for jet, better in zip((value, slope), exact, strict=True):
            for part, replacement in zip(jet, better, strict=True):
                part[redo] = replacement
    return value, slope


def derivative_series(units: StandardisedActivation, highest: int) -> np.ndarray:
    """Hermite coefficients of f and its derivatives, delta functions included: (P, order, n)."""
    value, slope = units.coefficients.swapaxes(0, 1)
    ladder = [value, slope] if units.phi.continuous else [value]
    while len(ladder) <= highest:  # a derivative takes the coefficients aₙ to √(n + 1)·aₙ₊₁
        ladder.append(ladder[-1][:, 1:] * np.sqrt(np.arange(1, ladder[-1].shape[1])))
    return np.stack([series[:, : ladder[-1].shape[1]] for series in ladder[: highest + 1]], 1)


def correlation_jet(c: np.ndarray) -> Jet:
    """Kab/√(Kaa Kbb) at unit variances."""
    gradient = np.array([1, 0, 0]) + c[..., None] * np.array([0, -0.5, -0.5])
    constant = np.array([[0, -2, -2], [-2, 0, 0], [-2, 0, 0]]) / 4
    linear = np.array([[0, 0, 0], [0, 3, 1], [0, 1, 3]]) / 4
    return Jet(c, gradient, constant + c[..., None, None] * linear)


def _by_differences(
    units: StandardisedActivation, pairs: np.ndarray, c: np.ndarray, curvature: bool
) -> tuple[Jet, Jet]:
    """Central differences in artanh c and in the half sum and half difference of ln σa and ln σb.

    Kinks make the averages singular at c = ±1, but leave them smooth in these variables.
    """
    axes = np.eye(3)
    steps = np.array([*axes, *(axes[i] + axes[j] for i, j in combinations(range(3), 2))])
    stencil = np.vstack([0 * axes[0], steps, -steps]) if curvature else np.zeros((1, 3))
    turn, both, apart = _STEP * stencil.T
    c = np.clip(c, -1, 1)
    moved_c = (c[:, None] + np.tanh(turn)) / (1 + c[:, None] * np.tanh(turn))
    left, right = units.std[pairs].T[..., None] * np.exp([both + apart, both - apart])[:, None]
    means = pair_means(units.phi, left, right, moved_c)
    value, by_c, by_a, by_b = np.array(means) / units.rms[pairs].prod(1, keepdims=True)
    slope = by_c * np.exp(-2 * both)

    # The first derivatives of ⟨f f⟩ are known without differences.
    value_first = np.column_stack([by_c[:, 0], (by_a + by_b)[:, 0], (by_a - by_b)[:, 0]])
    _, value_second = _from_stencil(value, c)
    slope_first, slope_second = _from_stencil(slope, c)
    return (
        _in_covariances(value[:, 0], value_first, value_second, c),
        _in_covariances(slope[:, 0], slope_first, slope_second, c),
    )


def _from_stencil(
    table: Float[np.ndarray, "pairs points"], c: Float[np.ndarray, " pairs"]
) -> tuple[Float[np.ndarray, "pairs 3"], Float[np.ndarray, "pairs 3 3"]]:
    """First and second derivatives by c and the two logarithms: zero, from a single point."""
    second = np.zeros((len(c), 3, 3))
    if table.shape[1] == 1:
        return np.zeros((len(c), 3)), second
    ahead, behind = np.hsplit(table[:, 1:] - table[:, :1], 2)
    first, bends = (ahead - behind)[:, :3] / (2 * _STEP), (ahead + behind) / _STEP**2
    second[:, range(3), range(3)] = bends[:, :3]
    for k, (i, j) in enumerate(combinations(range(3), 2), 3):
        second[:, i, j] = second[:, j, i] = (bends[:, k] - bends[:, i] - bends[:, j]) / 2
    # With x = artanh c, ∂/∂c = (∂/∂x)/(1 − c²) and ∂²/∂c² = (∂²/∂x² + 2c·∂/∂x)/(1 − c²)².
    second[:, 0, 0] += 2 * c * first[:, 0]
    sine_squared, stretch = (1 - c) * (1 + c), np.ones((len(c), 3))
    stretch[:, 0] = 1 / np.where(sine_squared > _PARALLEL, sine_squared, np.inf)
    return first * stretch, second * stretch[:, :, None] * stretch[:, None]


def _in_covariances(value: np.ndarray, first: np.ndarray, second: np.ndarray, c: np.ndarray) -> Jet:
    """The chain rule, from derivatives by c and the two combinations of logarithms.

    With v those three variables and J = ∂v/∂K, the Hessian is Jᵀ·(∂²f/∂v²)·J + Σᵢ ∂f/∂vᵢ·∂²vᵢ/∂K².
    """
    inner = correlation_jet(c)
    logs = np.array([[0, 1, 1], [0, 1, -1]]) / 4
    jacobian = np.concatenate([inner.gradient[:, None], np.tile(logs, (len(c), 1, 1))], 1)
    hessian = jacobian.mT @ second @ jacobian + first[:, :1, None] * inner.hessian
    hessian[:, range(3), range(3)] -= first[:, 1:] @ logs
    return Jet(value, (first[:, None] @ jacobian)[:, 0], hessian)
