"""The fixed points of a whole plane of initialisations at once."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from nnft import _checks, _memory
from nnft._display import Brief
from nnft.activations import Activation
from nnft.activations._averages.moments import unresolved
from nnft.activations._averages.pairs import pair_means
from nnft.activations._averages.standardised import StandardisedActivation
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError
from nnft.theory._criticality.mean_field import CorrelationMap, DeepLimit, deep_limit, depth_scale
from nnft.theory._criticality.variance_flow import UNBOUNDED, VANISHING, Drift, settle

_FIRST_NODE = 1e-10
_LOG_VARIANCES = np.linspace(np.log(_FIRST_NODE), np.log(UNBOUNDED), 384)
_ROUNDING = 1e-12
"""That of the interpolated drift, which is coarser than the quadrature's."""
_CELLS_AT_ONCE = 4096


@dataclass(frozen=True, repr=False)
class PhaseDiagram(Brief):
    """The fields of `FixedPoint` as arrays of shape (len(sigma_b), len(sigma_w))."""

    activation: str
    sigma_w: np.ndarray
    sigma_b: np.ndarray
    phase: np.ndarray
    variance: np.ndarray
    correlation: np.ndarray
    chi_parallel: np.ndarray
    chi_perp: np.ndarray
    chi_correlation: np.ndarray

    @property
    def depth_scale(self) -> np.ndarray:
        return depth_scale(self.chi_correlation)

    @property
    def variance_depth_scale(self) -> np.ndarray:
        return depth_scale(self.chi_parallel)

    @property
    def gradient_depth_scale(self) -> np.ndarray:
        return depth_scale(self.chi_perp)


def phase_diagram(
    activation: ActivationLike, sigma_w: ArrayLike, sigma_b: ArrayLike, *, start: float = 1.0
) -> PhaseDiagram:
    """`fixed_point` for a whole plane of initialisations at once.

    The Gaussian averages are tabulated once against the variance, and interpolated to about 1e-6.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: A list of values, up to 1,000.
        sigma_b: Another.
        start: The first layer's variance.

    Examples:
        >>> from nnft import theory
        >>> theory.phase_diagram("erf", [0.5, 2.0], [0.1]).phase.tolist()
        [['ordered', 'chaotic']]
    """
    phi, start = as_activation(activation), _checks.real("start", start, 1e-9, 1e9)
    sigma_w, sigma_b = _axis("sigma_w", sigma_w, 1e-20), _axis("sigma_b", sigma_b, 0)
    shape = len(sigma_b), len(sigma_w)
    _memory.within_ram("This phase diagram", 200 * shape[0] * shape[1], "Use a coarser grid")
    weight, bias = (grid.ravel() for grid in np.meshgrid(sigma_w**2, sigma_b**2))
    table = _Table(phi, start)

    def fixed_points(weight: np.ndarray, bias: np.ndarray) -> DeepLimit:
        settled = settle(
            table.square, _find_roots, weight, bias, start, highest=UNBOUNDED, rounding=_ROUNDING
        )
        return deep_limit(table, settled, weight, bias)

    chunks = np.array_split(np.arange(len(weight)), -(-len(weight) // _CELLS_AT_ONCE))
    parts = [fixed_points(weight[cells], bias[cells]) for cells in chunks]
    fields = (np.concatenate(field).reshape(shape) for field in zip(*parts, strict=True))
    return PhaseDiagram(phi.label, sigma_w, sigma_b, *fields)


def _axis(name: str, values: ArrayLike, low: float) -> np.ndarray:
    axis = np.atleast_1d(_checks.array(name, values, low, 1e3))
    if axis.ndim > 1 or not axis.size:
        raise InputError(
            f"`{name}` must list one or more values, such as np.linspace(0.5, 3, 100)."
        )
    return axis


def _find_roots(
    drift: Drift, near: np.ndarray, far: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    from scipy.optimize.elementwise import find_root

    bracket = np.minimum(near, far), np.maximum(near, far)
    found = find_root(drift, bracket, args=(weight, bias), tolerances={"xrtol": _ROUNDING})
    # It fails only where the near end is a fixed point to within rounding, or is also the far one.
    return np.where(found.success, found.x, near)


def _floor(squares: np.ndarray) -> np.ndarray:
    """What to add to ⟨φ²⟩ and ⟨φ′²⟩ so that a spline can follow their logarithms.

    If φ is zero near zero, they rise from nothing within a few nodes.
    """
    first_alive = int((squares[:, 0] > 0).argmax())
    risen = squares[min(first_alive + 30, len(squares) - 1)]
    return 1e-300 + (1e-12 * risen if first_alive else np.zeros(2))


class _Table:
    """The `Averages` of an activation as splines in ln K: ⟨φ²⟩, ⟨φ′²⟩ and the spectrum of φ′."""

    tolerance = 1e-9

    @np.errstate(over="ignore", invalid="ignore")
    def __init__(self, phi: Activation, start: float) -> None:
        spline = scipy.interpolate.make_interp_spline
        units = StandardisedActivation(phi, np.sqrt(np.append(np.exp(_LOG_VARIANCES), VANISHING)))
        known = np.flatnonzero(np.logical_and.accumulate(np.isfinite(units.squares[:-1]).all(1)))
        self.phi, self.grid, squares = phi, _LOG_VARIANCES[known], units.squares[known]
        if len(self.grid) < 8 or self.grid[-1] < np.log(start):
            raise unresolved(phi, start)
        self.floor = _floor(squares)
        self.log_squares = spline(self.grid, np.log(squares + self.floor), 5)
        self.at_zero, self.at_first_node = units.squares[-1], units.squares[0]

        series = units.coefficients[known]
        slope_energy = squares[:, 1] * (units.std[known] / units.rms[known]) ** 2
        shares = series[:, 1] ** 2 / (slope_energy[:, None] + 1e-300)
        self.spectrum = spline(self.grid, np.hstack([series[:, 0, :1] ** 2, shares]), 5)
        self.trusted = self.grid[np.logical_and.accumulate(units.resolved[known])]
        """The values of ln K at which the spectrum is accurate."""

    def square(self, variance: np.ndarray) -> np.ndarray:
        return self._squares(variance)[0]

    def at(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        square, slope_square = self._squares(variance)
        change = self.log_squares(np.log(variance), 1)[:, 0] * (square + self.floor[0])
        change = np.where(variance < _FIRST_NODE, slope_square * variance, change)
        growth = change / np.where(square > 0, square, np.inf)
        return square, slope_square + (0 if self.phi.continuous else np.inf), growth

    def _squares(self, variance: np.ndarray) -> np.ndarray:
        """⟨φ²⟩ and ⟨φ′²⟩, stacked. They are NaN above the table."""
        log_variance = np.where(np.log(variance) < self.grid[-1] + 1e-9, np.log(variance), np.nan)
        squares = np.exp(self.log_squares(log_variance.clip(self.grid[0]))) - self.floor
        squares = np.moveaxis(np.where(squares < self.floor, 0, squares), -1, 0)
        if not (below := variance < _FIRST_NODE).any():
            return squares
        # There ⟨φ²⟩ = φ(0)² + gain·K. The gain and ⟨φ′²⟩ meet at K = 0, and are linear in √K.
        (square, slope), (node_square, node_slope) = self.at_zero, self.at_first_node
        square -= slope * VANISHING
        share = np.sqrt(variance / _FIRST_NODE)
        gain = slope + share * ((node_square - square) / _FIRST_NODE - slope)
        small = [max(square, 0) + gain * variance, slope + share * (node_slope - slope)]
        return np.where(below, small, squares)

    def is_scale_invariant(self) -> bool:
        return bool(np.abs(self.log_squares(self.grid, 1)[:, 0] - 1).max() < 1e-9)

    def correlation_map(
        self, variance: np.ndarray, weight: np.ndarray, bias: np.ndarray
    ) -> CorrelationMap:
        """From the power series of c⁺ where that converges, and else by quadrature.

        With sₖ the share of ⟨φ′²⟩ in Hermite degree k, dc⁺/dc = (σw²⟨φ′²⟩K/K⁺)·Σₖ sₖ cᵏ.
        """
        log_variance, std = np.log(variance), np.sqrt(variance)
        square, slope = self._squares(variance)
        spectrum = self.spectrum(log_variance.clip(self.grid[0])).T.copy()
        trusted = (log_variance <= self.trusted.max(initial=-np.inf)) & self.phi.continuous
        total = bias + weight * square
        slope_series = spectrum[1:] * (weight * slope * std**2 / total)
        at_zero = (bias + weight * square * spectrum[0]) / total
        series = np.vstack([at_zero, slope_series / np.arange(1, len(slope_series) + 1)[:, None]])
        missing = np.abs(1 - spectrum[1:].sum(0))

        def step(c: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            terms = min(int(30 / -np.log(c.max() + 1e-30)) + 2, len(series))  # until cᵏ < e⁻³⁰
            mapped, slopes = np.zeros((2, len(c)))
            for coefficient in series[terms - 1 :: -1, active]:  # Horner's rule
                mapped, slopes = mapped * c + coefficient, slopes * c + mapped
            redo = (c ** len(slope_series) * missing[active] > 1e-7) | ~trusted[active]
            if redo.any():
                cells = active[redo]
                means = pair_means(self.phi, std[cells], std[cells], c[redo])
                mapped[redo] = (bias[cells] + weight[cells] * means.value) / total[cells]
                slopes[redo] = weight[cells] * means.by_correlation / total[cells]
            return mapped, slopes

        return step
