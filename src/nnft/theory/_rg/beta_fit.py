"""Beta functions fitted to measurements on finite layers."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft.activations._averages.moments import moments
from nnft.activations._critical import scale_invariant
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError, NoTheoryError
from nnft.jobs.scope import Executor
from nnft.nn._mlp import HiddenLayer
from nnft.sampling import Estimate
from nnft.sampling._statistics import significance
from nnft.theory._criticality.fixed_point import fixed_point
from nnft.theory._criticality.mean_field import CRITICAL_BAND
from nnft.theory._probes import (
    kernels_from,
    measured_coupling,
    on_circle,
    relative_variance,
)
from nnft.theory._rg.beta import COUPLINGS, Kind, kind_of

_LADDER = 2.0 ** np.arange(-4, 1)
_QUARTIC_LAYERS = 8


@dataclass(frozen=True, repr=False)
class FittedBeta(Brief):
    """g⁺ − g ≈ source + y·δ − a·δ^power, with δ = g − centre, as in `BetaFunction`."""

    coupling: np.ndarray
    change: Estimate
    """The measured g⁺ − g at each `coupling`."""
    source: Estimate
    y: Estimate
    a: Estimate
    power: float
    centre: float = 0.0
    band: float = CRITICAL_BAND

    @property
    def kind(self) -> Kind:
        """Marginal unless y is further from zero than four errors and `band`."""
        return kind_of(float(self.y.value), self.band + float(significance.margin(self.y.error)))

    @property
    def exponent(self) -> Estimate:
        """ln|1 + y|, the rate at which a small departure grows with depth."""
        return sampling.derive(lambda y: np.log(np.abs(1 + y)), self.y)

    @property
    def fixed_points(self) -> Estimate:
        """The zero near the centre and, where y and a have the same sign, the interacting one.

        The second holds near criticality, where it is close to the first.
        """
        near = self.centre - self.source / self.y
        if self.y.value * self.a.value <= 0:
            return sampling.stack([near])
        return sampling.stack([near, near + (self.y / self.a) ** (1 / (self.power - 1))])


def fit_beta(
    coupling: ArrayLike,
    change: Estimate,
    *,
    power: float = 2.0,
    centre: float = 0.0,
    source: bool = False,
) -> FittedBeta:
    """Fit a beta function to measurements of your own, from any kind of network.

    Two higher powers are fitted too if there are enough points, so that they do not bias y and a.

    Args:
        coupling: The values of g that were fed to a layer.
        change: The measured g⁺ − g at each.
        power: That of the second term: 2, or 1.5 for an activation with a kink.
        centre: The value of g to expand about.
        source: Fit a constant too. Without it, the centre is taken to be a fixed point.
    """
    g, power = _checks.array("coupling", coupling), _checks.real("power", power, 1.1, 4)
    centre, source = _checks.real("centre", centre), _checks.flag("source", source)
    _checks.instance("change", change, Estimate, "an Estimate, as from sampling.mean")
    fewest = 3 if source else 2
    if g.ndim != 1 or g.shape != change.shape or len(set(g) - {centre}) < fewest:
        raise InputError(
            f"`coupling` must list {fewest} or more different values, one for each entry of "
            f"`change`, but the shapes are {g.shape} and {change.shape}."
        )
    offset = g - centre
    unit = np.abs(offset).max()
    delta = offset / unit
    bend = -(np.abs(delta) ** power)
    higher = [delta**2, bend * delta] if power < 2 else [delta**3, delta**4]
    constant = np.ones_like(delta) if source else np.zeros_like(delta)
    # As many terms as there are points. A constant that is held at zero takes none of them.
    terms = len(set(g)) if source else len(set(g)) + 1
    columns = [constant, delta, bend, *higher][:terms]
    weights = 1 / np.maximum(np.abs(delta), 1 if source else 1e-9)
    design = np.column_stack(columns) * weights[:, None]
    solver = np.linalg.pinv(design)[:3] * weights / unit ** np.array([[0], [1], [power]])
    fit = sampling.derive(lambda values: solver @ values, change)
    return FittedBeta(g, change, fit[0], fit[1], fit[2], power, centre)


@sampling.long_job()
def measure_beta(
    activation: ActivationLike,
    sigma_w: float,
    sigma_b: float = 0.0,
    *,
    coupling: str = "decorrelation",
    width: int = 256,
    samples: int = 10_000,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> FittedBeta:
    """Fit `beta_function`'s form to finite layers. The theory only says which variance to feed.

    Args:
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        coupling: As in `beta_function`.
        width: The number of units.
        samples: How many layers to draw at each value of the coupling.
        seed: Equal seeds give equal draws.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.
    """
    coupling, phi = _checks.choice("coupling", coupling, COUPLINGS), as_activation(activation)
    point = fixed_point(phi, sigma_w, sigma_b)
    layer = HiddenLayer(_checks.integer("width", width), phi, sigma_w, sigma_b)
    samples = _checks.integer("samples", samples, 64)
    variance = point.variance if 0 < point.variance < math.inf else 1.0
    if coupling == "quartic":
        return _quartic(layer, point.finite_variance, samples, seed)

    def changes(values: np.ndarray) -> Estimate:
        """One seed serves every value, so that most noise cancels from slopes and curvatures."""
        found = []
        for g in values:
            size, gap = (variance, g) if coupling == "decorrelation" else (g, 1.0)
            vectors = on_circle(size, [0, -2, math.acos(1 - gap)])
            after = kernels_from(vectors, [layer], samples, seed)[:, 1]
            found.append(measured_coupling(coupling, after) - g)
        return sampling.stack(found)

    if coupling == "variance":
        if sigma_b == 0 and float(moments(phi, 0.0).square) == 0:
            return fit_beta(2e-3 * _LADDER, changes(2e-3 * _LADDER))
        values = variance * np.linspace(0.9, 1.1, 7)
        return fit_beta(values, changes(values), centre=variance, source=True)
    if not phi.continuous or (point.variance != variance and not scale_invariant(phi)):
        raise NoTheoryError(
            "The decorrelation has no beta function here, because the activation jumps or the "
            "variance does not settle. Use coupling='variance'."
        )
    variance = point.finite_variance if sigma_b else variance
    values = 0.04 / np.clip(variance, 1, 100) * _LADDER
    measured = changes(values)
    # Over three doublings, the steps of (g⁺ − g)/g grow 8-fold for power 2, and 2.8-fold for 3/2.
    steps = np.abs(np.diff(measured.value / values)) + 1e-300
    return fit_beta(values, measured, power=1.5 if steps[-1] < 4.5 * steps[0] else 2.0)


def _quartic(layer: HiddenLayer, variance: float, samples: int, seed: int) -> FittedBeta:
    """u builds up from zero with depth, so each layer's change is fitted against its input."""
    vectors = on_circle(variance, [0, 1, 2])
    draws = kernels_from(vectors, [layer] * _QUARTIC_LAYERS, samples, seed)[:, :, 0, 0]
    u = relative_variance(draws / draws.mean(0))
    line = sampling.derive(lambda u: np.polynomial.polynomial.polyfit(u[:-1], np.diff(u), 1), u)
    # y itself is only meaningful to leading order: it has corrections the size of the source.
    band = CRITICAL_BAND + 2 * abs(float(line.value[0]))
    return FittedBeta(u.value[:-1], u[1:] - u[:-1], line[0], line[1], 0 * line[1], 2.0, band=band)
