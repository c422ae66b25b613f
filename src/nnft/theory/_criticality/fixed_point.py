"""Where variances and correlations settle with depth, and how fast."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.activations import Activation
from nnft.activations._averages.moments import moments, unresolved
from nnft.activations._averages.pairs import pair_means
from nnft.activations._critical import critical_points, root_between, scale_invariant
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.theory._criticality.mean_field import (
    HALF_STABLE_BAND,
    CorrelationMap,
    classify,
    deep_limit,
    depth_scale,
)
from nnft.theory._criticality.variance_flow import (
    ROUNDING,
    UNBOUNDED,
    VANISHING,
    Drift,
    Settled,
    settle,
)

MeanFieldPhase = Literal["ordered", "critical", "chaotic", "unstable"]


@dataclass(frozen=True)
class FixedPoint:
    """The deep limit of an infinitely wide network."""

    phase: MeanFieldPhase
    """"critical" if χ⊥ is within 1e-3 of 1; "unstable" if the variance grows exponentially."""
    variance: float
    """K*, which may be zero or infinite."""
    correlation: float
    """c*, the correlation between different inputs. NaN if each pair keeps one of its own."""
    chi_parallel: float
    """The factor by which one layer scales a change in the variance."""
    chi_perp: float
    """The same for the squared distance between nearby inputs, and for squared gradients."""
    chi_correlation: float
    """The slope of the correlation map at c*."""

    @property
    def depth_scale(self) -> float:
        """The layers in which c − c* shrinks e-fold; infinite if it follows a power law."""
        return float(depth_scale(self.chi_correlation))

    @property
    def variance_depth_scale(self) -> float:
        """The layers in which K − K* shrinks e-fold."""
        return float(depth_scale(self.chi_parallel))

    @property
    def gradient_depth_scale(self) -> float:
        """The layers in which squared gradients shrink or grow e-fold."""
        return float(depth_scale(self.chi_perp))

    @property
    def finite_variance(self) -> float:
        """K*, or a variance that stands in for zero or infinity."""
        return {0: VANISHING, math.inf: UNBOUNDED}.get(self.variance, self.variance)


def phase_of(chi_perp: float, exploding: bool) -> MeanFieldPhase:
    return classify(chi_perp, exploding).item()


def fixed_point(
    activation: ActivationLike, sigma_w: float, sigma_b: float = 0.0, *, start: float | None = None
) -> FixedPoint:
    """The phase of an initialisation, with its fixed point and susceptibilities.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        start: The first layer's variance. It matters where there are several fixed points, as for
            gelu and silu. Left out, it is 1, or K* if the sigmas are those of a critical point.

    Examples:
        >>> from nnft import theory
        >>> point = theory.fixed_point("relu", sigma_w=1.0, sigma_b=0.5)
        >>> point.phase, round(point.variance, 6), round(point.chi_perp, 6)
        ('ordered', 0.5, 0.5)
    """
    _checks.concrete("sigma_w or sigma_b", (sigma_w, sigma_b), "theory.susceptibilities")
    phi = as_activation(activation)
    sigma_w, sigma_b = _checks.real("sigma_w", sigma_w, 1e-20), _checks.real("sigma_b", sigma_b, 0)
    weight, bias = np.array([sigma_w**2]), np.array([sigma_b**2])
    if start is not None:
        start = _checks.real("start", start, VANISHING)
    averages = Quadrature(phi)
    settled = settle(averages.square, _brent, weight, bias, start or 1.0)
    if variance := _half_stable_on_the_way(phi, sigma_w, sigma_b, start, settled.variance.item()):
        settled = Settled(np.array([variance]), np.array([variance]))
    return FixedPoint(*(field.item() for field in deep_limit(averages, settled, weight, bias)))


class Quadrature:
    """The `Averages` of an activation for a single initialisation, each integrated as needed."""

    tolerance = ROUNDING

    def __init__(self, phi: Activation) -> None:
        self.phi = phi

    def square(self, variance: np.ndarray) -> np.ndarray:
        return moments(self.phi, variance).square

    def at(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = moments(self.phi, variance)
        return found.square, found.slope_square, found.growth

    def is_scale_invariant(self) -> bool:
        return scale_invariant(self.phi)

    def correlation_map(
        self, variance: np.ndarray, weight: np.ndarray, bias: np.ndarray
    ) -> CorrelationMap:
        sigma_w, sigma_b = math.sqrt(weight.item()), math.sqrt(bias.item())
        return lambda c, _: correlation_map(self.phi, sigma_w, sigma_b, variance.item(), c)


def _brent(
    drift: Drift, near: np.ndarray, far: np.ndarray, weight: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Checkpoints know a scan by the variance that it ran at, so even the last bit must stay."""
    if near == far:
        return near
    root = root_between(lambda k: drift(k, weight.item(), bias.item()), near.item(), far.item())
    return np.array([root])


def correlation_map(
    activation: ActivationLike,
    sigma_w: float,
    sigma_b: float,
    variance: float,
    correlation: ArrayLike,
) -> tuple[np.ndarray, np.ndarray]:
    """The correlation after one more layer, and its slope, for two inputs of equal variance.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        variance: That of both inputs before the layer.
        correlation: Their correlation there: a number or an array, from −1 to 1.
    """
    phi, std = as_activation(activation), math.sqrt(_checks.real("variance", variance, 1e-300))
    sigma_w, sigma_b = _checks.real("sigma_w", sigma_w, 1e-20), _checks.real("sigma_b", sigma_b, 0)
    correlation = _checks.array("correlation", correlation, -1 - 1e-3, 1 + 1e-3)
    # c⁺ = (σb² + σw²⟨φa φb⟩)/K⁺, where K⁺ is the numerator at the appended c = 1.
    means = pair_means(phi, std, std, np.append(correlation, 1.0))
    covariance = sigma_b**2 + sigma_w**2 * means.value
    if not 0 < covariance[-1] < math.inf:
        raise unresolved(phi, std**2)
    mapped = np.stack([covariance, sigma_w**2 * means.by_correlation])[:, :-1] / covariance[-1]
    return mapped[0].reshape(np.shape(correlation)), mapped[1].reshape(np.shape(correlation))


def _half_stable_on_the_way(
    phi: Activation, sigma_w: float, sigma_b: float, start: float | None, end: float
) -> float | None:
    """K* of a half-stable point that stops the flow, though rounded sigmas let it slip past."""
    if not (sigma_b and 0 < end < math.inf):
        return None
    # The search is slow, and such a flow always ends at a nearly marginal neighbour.
    if abs((1 - sigma_b**2 / end) * moments(phi, end).growth - 1) > HALF_STABLE_BAND:
        return None
    for point in critical_points(phi):
        passed = start is None or (start - point.variance) * (end - point.variance) <= 0
        if passed and np.allclose(
            (sigma_w, sigma_b), (point.sigma_w, point.sigma_b), rtol=1e-5, atol=0
        ):
            return point.variance
    return None
