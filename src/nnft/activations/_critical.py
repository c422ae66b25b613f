"""Critical initialisations: the line χ⊥ = 1, and the points on it where χ∥ = 1 too.

The line is that of Poole, Lahiri, Raghu, Sohl-Dickstein and Ganguli (2016), and the points are
those of Roberts, Yaida and Hanin (2022).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from jax import Array
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._batching import map_rows
from nnft.activations._averages.moments import moments
from nnft.activations._base import Activation
from nnft.activations._lookup import ActivationLike, as_activation, cached_by_activation
from nnft.errors import NoCriticalPointError

_VARIANCES = np.geomspace(1e-6, 1e10, 128)
"""Where fixed points are looked for."""
_VANISHING_VARIANCE = 1e-40
_TOLERANCE = 1e-9


class CriticalInit(NamedTuple):
    """Standard deviations for which χ⊥ = 1, and the fixed point that they have."""

    sigma_w: float
    sigma_b: float
    variance: float
    """K*. Infinite if K grows linearly; 1 for a scale-invariant φ, which keeps any K."""
    chi_parallel: float
    curvature: float
    """a₁ in δK⁺ = χ∥·δK + a₁·δK²."""

    @property
    def repulsive(self) -> bool:
        """Whether every nearby variance flows away."""
        return self.chi_parallel > 1 + 1e-6 or (self.variance == 0 and self.curvature > _TOLERANCE)


def critical_line(activation: ActivationLike, variance: ArrayLike) -> tuple[np.ndarray, ...]:
    """σw², σb² and χ∥ of the initialisation that has χ⊥ = 1 at each fixed point `variance`.

        σw² = 1/⟨φ′²⟩        σb² = K* − σw²⟨φ²⟩        χ∥ = σw²·d⟨φ²⟩/dK

    Only the parts with σb² ≥ 0 and χ∥ ≤ 1 can be reached.
    """
    variance = _checks.array("variance", variance, 1e-300, 1e100)
    averages = moments(activation, variance)
    with np.errstate(divide="ignore", invalid="ignore"):
        weight = 1 / averages.slope_square
        signal = weight * averages.square
        return weight, variance - signal, signal * averages.growth / variance


def critical_points(activation: ActivationLike) -> list[CriticalInit]:
    """Every initialisation with χ∥ = χ⊥ = 1 and K* up to 10¹⁰, repulsive ones included."""
    return list(_critical_points(activation))


@cached_by_activation
def _critical_points(activation: Activation) -> list[CriticalInit]:
    if not activation.continuous:
        return []
    if scale_invariant(activation):
        return [CriticalInit(math.sqrt(critical_line(activation, 1.0)[0]), 0.0, 1.0, 1.0, 0.0)]
    points = []
    weight, bias, _ = critical_line(activation, _VANISHING_VARIANCE)
    if abs(bias) < _TOLERANCE * _VANISHING_VARIANCE:
        sigma_w = float(f"{math.sqrt(weight):.14g}")  # drops the rounding of the quadrature
        points.append(CriticalInit(sigma_w, 0.0, 0.0, 1.0, curvature_at_zero(activation)))
    for variance in _roots(lambda k: critical_line(activation, k)[2] - 1):
        if critical_line(activation, variance)[1] >= 0:
            points.append(_on_line(activation, variance))
    return points


def critical_init(activation: ActivationLike, sigma_b: float | None = None) -> CriticalInit:
    """The critical point of an activation, or the σw on its critical line.

    Raises `NoCriticalPointError`, which says what to use instead, if there is none.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_b: A place on the critical line, where χ⊥ = 1. Left out, χ∥ = 1 is asked too.

    Examples:
        >>> from nnft import theory
        >>> round(theory.critical_init("relu").sigma_w ** 2, 6)
        2.0
    """
    activation = as_activation(activation)
    if sigma_b is not None:
        sigma_b = _checks.real("sigma_b", sigma_b, 0, 1e4)
    points = attractive_points(activation)
    for point in points:
        if sigma_b is None or math.isclose(sigma_b, point.sigma_b, rel_tol=1e-5):
            return point
    on_line = _line_at(activation, sigma_b or 0.0)
    if on_line and sigma_b is not None:
        return on_line
    raise NoCriticalPointError(_explanation(activation, sigma_b, points, on_line))


def attractive_points(activation: ActivationLike) -> list[CriticalInit]:
    """The critical points that a variance can flow to."""
    return [point for point in critical_points(activation) if not point.repulsive]


def default_sigma_b(activation: ActivationLike) -> float:
    """σb at the critical point, or zero if there is none."""
    return next((point.sigma_b for point in attractive_points(activation)), 0.0)


def _line_at(activation: Activation, sigma_b: float) -> CriticalInit | None:
    if not activation.continuous:
        return None
    if scale_invariant(activation):
        return critical_points(activation)[0]._replace(sigma_b=sigma_b, variance=math.inf)
    for variance in _roots(lambda k: (critical_line(activation, k)[1] - sigma_b**2) / k):
        if not (point := _on_line(activation, variance)).repulsive:
            return point._replace(sigma_b=sigma_b)
    # So small a bias puts K* below the range searched, next to the point at K* = 0.
    if sigma_b**2 < _VARIANCES[0] * _TOLERANCE * 10:
        for point in attractive_points(activation):
            if point.variance == 0:
                return point._replace(sigma_b=sigma_b)
    return None


def _on_line(activation: Activation, variance: float) -> CriticalInit:
    weight, bias, chi = map(float, critical_line(activation, variance))
    curvature = curvature_at(activation, variance, bias)
    return CriticalInit(math.sqrt(weight), math.sqrt(max(bias, 0)), variance, chi, curvature)


@cached_by_activation
def scale_invariant(activation: Activation) -> bool:
    """Whether φ(λz) = λφ(z) for λ > 0, judged by its Gaussian averages."""
    _, bias, chi = critical_line(activation, _VARIANCES)
    return bool(np.all(np.abs(bias / _VARIANCES) + np.abs(chi - 1) < _TOLERANCE))


@cached_by_activation
def linear_far_out(activation: Activation) -> bool:
    """Whether φ(z)/z tends to one number, other than zero, at both ends."""
    z = 1e8 * np.array([-2.7, -1.0, 1.0, 2.7])
    gains = map_rows(_value, activation, z, per_call=len(z)) / z
    return bool(np.isfinite(gains).all() and np.ptp(gains) < 1e-6 * np.abs(gains).max())


def _value(activation: Activation, z: Array) -> Array:
    return activation(z)


def curvature_at(activation: Activation, variance: float, bias: float) -> float:
    """a₁ = ½ d²K⁺/dK² at the fixed point K* = `variance`, where σw²⟨φ²⟩ = K* − σb²."""
    second = float(moments(activation, variance).response[0, 2])
    return (variance - bias) * second / (2 * variance**2)


@cached_by_activation
def curvature_at_zero(activation: Activation) -> float:
    """a₁ from ⟨φ²⟩/K = φ′(0)²(1 + a₁K + …), extrapolated to K = 0."""
    variances = 1e-4 * np.arange(1, 6)
    gains = moments(activation, variances).square / variances
    gains /= moments(activation, _VANISHING_VARIANCE).slope_square
    return float(np.polynomial.Polynomial.fit(variances, (gains - 1) / variances, 3)(0))


def _roots(function: Callable[[np.ndarray], np.ndarray]) -> list[float]:
    """The variances where `function` changes sign by more than rounding."""
    values = function(_VARIANCES)
    clear = np.abs(values) > 1e-13
    return roots_on_grid(function, _VARIANCES[clear], values[clear])


def roots_on_grid(
    function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, values: np.ndarray
) -> list[float]:
    """One root between each two neighbours of `grid` whose `values` differ in sign."""
    signs = np.sign(values)
    changes = np.flatnonzero(signs[:-1] != signs[1:])
    return [root_between(function, grid[i], grid[i + 1]) for i in changes]


def root_between(function: Callable[[np.ndarray], np.ndarray], low: float, high: float) -> float:
    """A root to a relative accuracy, since fixed points may be of any size."""
    return scipy.optimize.brentq(function, low, high, xtol=1e-300, rtol=1e-14)


def _reachable_biases(activation: Activation) -> np.ndarray:
    """σb at some places of the critical line that a variance can flow to."""
    variances = _VARIANCES[_VARIANCES < 1e2]
    _, bias, chi = critical_line(activation, variances)
    return np.sqrt(bias[(bias > _TOLERANCE * variances) & (chi < 1)])


def _explanation(
    activation: Activation,
    sigma_b: float | None,
    points: list[CriticalInit],
    on_line: CriticalInit | None,
) -> str:
    name = activation.name
    if not activation.continuous:
        return (
            f"{name} has no critical point: it jumps, so nearby inputs are driven apart at every "
            "sigma_w. Choose sigma_w and sigma_b yourself, or use tanh or erf."
        )
    if points:
        return (
            f"{name} has no stable critical sigma_w at sigma_b={sigma_b:g}. Its critical point is "
            f"sigma_w={points[0].sigma_w:.6g}, sigma_b={points[0].sigma_b:.6g}."
        )
    if on_line:
        return (
            f"{name} has no critical point: the variance and the correlations cannot both be "
            "marginal. It has a critical line, where correlations are: give sigma_b to choose a "
            f"place on it (sigma_b=0 has sigma_w={on_line.sigma_w:.6g})."
        )
    if sigma_b is None and (reachable := _reachable_biases(activation)).size:
        return (
            f"{name} has no critical point, but it has a critical line: give a sigma_b on it, such "
            f"as {np.median(reachable):.3g}."
        )
    where = "and no critical line" if sigma_b is None else f"or line at sigma_b={sigma_b:g}"
    return (
        f"{name} has no critical point {where}: no stable variance keeps gradients from vanishing "
        "or exploding. Choose sigma_w and sigma_b yourself, or use relu, gelu or tanh."
    )
