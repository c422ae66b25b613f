"""The power laws that replace depth scales at criticality, and what they ask of width.

The classes are those of Roberts, Yaida and Hanin (2022).
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, nn
from nnft.activations import Activation
from nnft.activations._averages.moments import moments
from nnft.activations._critical import CriticalInit, critical_init, scale_invariant
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import NoCriticalPointError, NoTheoryError
from nnft.theory._criticality.fixed_point import fixed_point
from nnft.theory._criticality.flow import flow_from
from nnft.theory._criticality.variance_flow import VANISHING
from nnft.theory._rg.beta import beta_function
from nnft.theory._studies.diagnosis import TARGET_COUPLING
from nnft.theory._width.mlp import checked_mlp

UniversalityClass = Literal["scale-invariant", "K*=0", "half-stable", "critical line", "none"]


class ScalingLaw(NamedTuple):
    """amplitude · depth^exponent, at large depth. NaN is an amplitude that the inputs set."""

    amplitude: float
    exponent: float

    def __call__(self, depth: ArrayLike) -> np.ndarray:
        return self.amplitude * np.asarray(depth, float) ** self.exponent


@dataclass(frozen=True)
class Universality:
    """A universality class, its critical initialisation and its power laws in the depth."""

    name: UniversalityClass
    init: CriticalInit | None = None
    laws: dict[str, ScalingLaw] = field(default_factory=dict)
    """For "variance" (K), "decorrelation" (1 − c), "jacobian" (Πχ⊥) and "quartic" (width·u).

    At a finite K*, the flow is taken to start there. A half-stable point also has "approach", the
    law of K − K* on the side that it attracts.
    """


def universality(activation: ActivationLike, sigma_b: float | None = None) -> Universality:
    """The universality class of an activation at criticality, with its power laws.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_b: A place on the critical line. Left out, the critical point is used.
    """
    phi = as_activation(activation)
    try:
        init = critical_init(phi, sigma_b)
    except NoCriticalPointError:
        return universality(phi, 0.0) if sigma_b is None else Universality("none")
    if scale_invariant(phi):
        return Universality("scale-invariant", init, _scale_invariant(phi, init))
    if init.variance == 0:
        return Universality("K*=0", init, _vanishing(phi))
    source = beta_function(phi, init.sigma_w, init.sigma_b, coupling="quartic", width=1).source
    laws = {
        "variance": ScalingLaw(init.variance, 0),
        "decorrelation": _decorrelation(phi, init),
        "jacobian": ScalingLaw(1, 0),
    }
    if abs(init.chi_parallel - 1) < 1e-6:
        laws |= {"quartic": ScalingLaw(source, 1), "approach": ScalingLaw(-1 / init.curvature, -1)}
        return Universality("half-stable", init, laws)
    laws["quartic"] = ScalingLaw(source / (1 - init.chi_parallel**2), 0)
    return Universality("critical line", init, laws)


def _decorrelation(phi: Activation, init: CriticalInit) -> ScalingLaw:
    """The solution of dε/dl = −a·ε^power."""
    beta = beta_function(phi, init.sigma_w, init.sigma_b)
    exponent = -1 / (beta.power - 1)
    return ScalingLaw((beta.a * (beta.power - 1)) ** exponent, exponent)


def _scale_invariant(phi: Activation, init: CriticalInit) -> dict[str, ScalingLaw]:
    """K is constant and u = s·l/n. A bias gives K = σb²·l, a third of that u, and ¼ of 1 − c."""
    source, bias = float(moments(phi, 1.0).response[1, 0]), init.sigma_b**2
    if abs(source - 2) < 1e-9 and beta_function(phi, init.sigma_w).a < 1e-6:  # linear
        decorrelation = ScalingLaw(math.nan, -1 if bias else 0)
    else:
        amplitude, exponent = _decorrelation(phi, init._replace(sigma_b=0.0))
        decorrelation = ScalingLaw(amplitude / 4 if bias else amplitude, exponent)
    return {
        "variance": ScalingLaw(bias, 1) if bias else ScalingLaw(math.nan, 0),
        "decorrelation": decorrelation,
        "jacobian": ScalingLaw(1, 0),
        "quartic": ScalingLaw(source / 3 if bias else source, 1),
    }


def _vanishing(phi: Activation) -> dict[str, ScalingLaw]:
    """K⁺/K = 1 − a·Kᵖ and χ⊥ = 1 − b·Kᵖ, with p = 1 unless φ is not smooth at zero."""

    def deficits(variances: np.ndarray) -> np.ndarray:
        averages = moments(phi, variances)
        return 1 - np.array([averages.square / variances, averages.slope_square]) / gain

    at_zero = moments(phi, VANISHING)
    gain, variances = float(at_zero.slope_square), 1e-5 * 4.0 ** np.arange(4)
    table = deficits(variances)
    if not np.all(table[0] > 1e-14):
        raise NoTheoryError(
            f"{phi.name} is straight near zero, so its variance falls more slowly than any power "
            "of depth. Follow it with theory.flow."
        )
    power = round(2 * math.log(table[0, 1] / table[0, 0], 4)) / 2
    steps = variances ** (1 if power % 1 == 0 else 0.5)
    a, b = np.polynomial.polynomial.polyfit(steps, (table / variances**power).T, 2)[0]
    jacobian = round(float(-b / (a * power)), 4)
    return {
        "variance": ScalingLaw(float(a * power) ** (-1 / power), -1 / power),
        "decorrelation": ScalingLaw(math.nan, round(jacobian + 1 / power, 4)),
        "jacobian": ScalingLaw(math.nan, jacobian),
        "quartic": ScalingLaw(float(at_zero.response[1, 0]) / 3, 1),
    }


def suggest_width(
    activation: ActivationLike,
    depth: int,
    sigma_w: float | None = None,
    sigma_b: float | None = None,
    *,
    coupling: float = TARGET_COUPLING,
    start: float | None = None,
) -> int:
    """The least width at which an MLP stays weakly coupled.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        depth: The number of hidden layers, up to 100,000.
        sigma_w: By default critical, as in `nn.mlp`.
        sigma_b: Likewise.
        coupling: The largest u = V/K² to allow at the output.
        start: The first layer's variance: by default K* where that is finite and positive, and
            otherwise 1.

    Examples:
        >>> from nnft import theory
        >>> theory.suggest_width("relu", depth=20)
        1000
    """
    depth = _checks.integer("depth", depth, 1, 10**5)
    coupling = _checks.real("coupling", coupling, 1e-12)
    (layer,) = checked_mlp(nn.mlp([1], activation, sigma_w, sigma_b)).hidden
    if start is None:
        settled = fixed_point(layer.activation, layer.sigma_w, layer.sigma_b).variance
        start = settled if 0 < settled < math.inf else 1.0
    u = flow_from([_checks.real("start", start, VANISHING)], [layer] * depth).u[-1, 0]
    return max(math.ceil(u / coupling * (1 - 1e-9)), 1)
