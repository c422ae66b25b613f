"""Beta functions, with depth as renormalisation-group time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.activations import Activation
from nnft.activations._averages.moments import moments
from nnft.activations._critical import (
    curvature_at,
    curvature_at_zero,
    roots_on_grid,
    scale_invariant,
)
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import NoTheoryError, NumericalError
from nnft.theory._criticality.fixed_point import (
    FixedPoint,
    correlation_map,
    fixed_point,
)
from nnft.theory._criticality.mean_field import CRITICAL_BAND
from nnft.theory._criticality.variance_flow import VANISHING

COUPLINGS = ("variance", "decorrelation", "quartic")
_SEARCHED = np.geomspace(1e-12, 1e8, 256)
Kind = Literal["relevant", "marginal", "irrelevant"]


def kind_of(y: float, band: float = CRITICAL_BAND) -> Kind:
    return "marginal" if abs(y) <= band else "relevant" if y > 0 else "irrelevant"


class BetaZero(NamedTuple):
    """A fixed point of a flow. A small departure from it grows as exp(exponent·depth)."""

    coupling: float
    exponent: float

    @property
    def kind(self) -> Kind:
        return kind_of(self.exponent)


@dataclass(frozen=True)
class BetaFunction:
    """dg/dl ≈ source + y·δ − a·δ^power, with δ = g − centre. Calling it evaluates that form.

    The form holds near criticality and near the centre. `step` is the exact map of one layer.
    """

    coupling: str
    y: float
    a: float
    step: Callable[[np.ndarray], np.ndarray] = field(repr=False)
    power: float = 2.0
    centre: float = 0.0
    source: float = 0.0

    def __call__(self, g: ArrayLike) -> np.ndarray:
        offset = _checks.array("g", g) - self.centre
        return self.source + self.y * offset - self.a * np.abs(offset) ** self.power

    @property
    def kind(self) -> Kind:
        """ "relevant", "marginal" or "irrelevant", as y is above, within 1e-3 of, or below zero."""
        return kind_of(self.y)

    @property
    def fixed_points(self) -> list[BetaZero]:
        """The zeros of the exact map, in order. Of a whole line of them, only g = 0 is listed."""
        grid = np.geomspace(1e-7, 1, 64) if self.coupling == "decorrelation" else _SEARCHED

        def drift(g: np.ndarray) -> np.ndarray:
            return self.step(np.asarray(g)) / g - 1

        drifts = drift(grid)
        clear = np.abs(drifts) > 1e-9
        roots = roots_on_grid(drift, grid[clear], drifts[clear])
        if self.coupling == "decorrelation" and not clear[-1] and clear.any():
            roots.append(1.0)
        # The centre may only touch the diagonal, which rounded sigmas split or remove.
        found = [BetaZero(self.centre, _log_size(1 + self.y))] if self.source == 0 else []
        for root in roots:
            if not (found and math.isclose(root, self.centre, rel_tol=0.05)):
                slope = np.diff(self.step(root * np.array([1 - 1e-4, 1 + 1e-4])))[0] / (2e-4 * root)
                found.append(BetaZero(root, _log_size(slope)))
        return sorted(found)

    def flow(self, start: ArrayLike, layers: int) -> np.ndarray:
        """The coupling at the start and after each of `layers` exact steps."""
        values = [
            _checks.array("start", start, 0, 2 if self.coupling == "decorrelation" else 1e100)
        ]
        for _ in range(_checks.integer("layers", layers, 0, 10**5)):
            values.append(self.step(values[-1]))
            if not np.all(values[-1] < 1e300):
                raise NumericalError(
                    f"The flow overflows after {len(values) - 1} layers. Use fewer."
                )
        return np.array(values)


def _log_size(slope: float) -> float:
    return math.log(abs(slope)) if slope else -math.inf


def beta_function(
    activation: ActivationLike,
    sigma_w: float,
    sigma_b: float = 0.0,
    *,
    coupling: str = "decorrelation",
    width: int | None = None,
) -> BetaFunction:
    """The flow of one coupling with depth, in an MLP of equal layers.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        coupling: "variance" (K), "decorrelation" (1 − c) or "quartic" (u = V/K²). The last two flow
            at the fixed variance.
        width: The layers' width, which the quartic coupling needs.

    Examples:
        >>> from nnft import theory
        >>> beta = theory.beta_function("relu", 2**0.5, coupling="quartic", width=100)
        >>> beta.kind, round(beta.source, 6)
        ('marginal', 0.05)
    """
    coupling = _checks.choice("coupling", coupling, COUPLINGS)
    phi = as_activation(activation)
    point, sigma_w, sigma_b = fixed_point(phi, sigma_w, sigma_b), float(sigma_w), float(sigma_b)
    if coupling == "variance":
        return _variance(phi, sigma_w**2, sigma_b**2, point)
    if coupling == "quartic":
        return _quartic(phi, sigma_w**2, sigma_b**2, point, _checks.integer("width", width))
    return _decorrelation(phi, sigma_w, sigma_b, point)


def _variance(phi: Activation, weight: float, bias: float, point: FixedPoint) -> BetaFunction:
    """δK⁺ = χ∥·δK + a₁·δK², about K = 0 if that is a fixed point, and else about K*."""

    def step(variance: np.ndarray) -> np.ndarray:
        return bias + weight * moments(phi, variance).square

    if step(np.zeros(())) == 0 and phi.continuous:
        chi = weight * float(moments(phi, VANISHING).slope_square)
        return BetaFunction("variance", chi - 1, -chi * curvature_at_zero(phi), step)
    if point.variance == math.inf:
        return BetaFunction("variance", point.chi_parallel - 1, 0.0, step, source=bias)
    a = -curvature_at(phi, point.variance, bias)
    return BetaFunction("variance", point.chi_parallel - 1, a, step, centre=point.variance)


def _quartic(
    phi: Activation, weight: float, bias: float, point: FixedPoint, width: int
) -> BetaFunction:
    """u⁺ = (χ∥K/K⁺)²·u + s/n, with s = σw⁴·Var(φ²)/K⁺² (Roberts, Yaida and Hanin 2022)."""
    averages = moments(phi, point.finite_variance)
    share = float(weight * averages.square / (bias + weight * averages.square))
    memory = (share * float(averages.growth)) ** 2
    source = share**2 * float(averages.response[1, 0]) / width
    return BetaFunction("quartic", memory - 1, 0.0, lambda u: memory * u + source, source=source)


def _decorrelation(
    phi: Activation, sigma_w: float, sigma_b: float, point: FixedPoint
) -> BetaFunction:
    """ε⁺ = χ·ε − a·ε^power for ε = 1 − c. A smooth φ has a = ½σw²K*⟨φ″²⟩ and power 2."""
    variance = point.finite_variance
    if not phi.continuous or (point.variance == 0 and not scale_invariant(phi)):
        cause = "the variance flows to zero" if phi.continuous else f"{phi.name} jumps"
        raise NoTheoryError(
            f"The decorrelation has no beta function here, because {cause}. "
            "Use coupling='variance'."
        )

    def step(gap: np.ndarray) -> np.ndarray:
        return 1 - correlation_map(phi, sigma_w, sigma_b, variance, 1 - gap)[0]

    # The slope leaves its value at c = 1 as a·power·ε^(power − 1): a root for a kink, else linear.
    gap = 1e-6 / min(max(variance, 1), 100)
    chi, near, far = correlation_map(phi, sigma_w, sigma_b, variance, 1 - gap * np.r_[0, 1, 4])[1]
    power = 1.5 if chi - far < 3 * (chi - near) else 2.0
    a = float(chi - near) / (power * gap ** (power - 1))
    return BetaFunction("decorrelation", float(chi) - 1, a, step, power)
