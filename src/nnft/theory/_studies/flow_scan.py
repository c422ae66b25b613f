"""Flows with depth below, at and above the edge of the ordered phase, calculated and measured."""

import math
from dataclasses import dataclass

import numpy as np

from nnft import _seeds, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft.jobs.scope import Executor
from nnft.nn._mlp import HiddenLayer
from nnft.sampling import Estimate
from nnft.theory._criticality.fixed_point import MeanFieldPhase, fixed_point
from nnft.theory._criticality.flow import flow_from
from nnft.theory._probes import (
    WIDEST_MEASURED,
    affordable,
    kernels_from,
    measured_coupling,
    on_circle,
    squared_distance,
)
from nnft.theory._rg.beta import BetaFunction, beta_function
from nnft.theory._studies.arguments import checked_effort
from nnft.theory._studies.diagnosis import Diagnosis, checked_diagnosis
from nnft.theory._studies.weight_scan import ordered_edge

_LAYERS = 20
_FACTORS = (0.8, 1.0, 1.25)
_SMALL_ANGLE = 5e-4


@dataclass(frozen=True, repr=False)
class FlowCase(Brief):
    """One σw. Arrays run over layers, from the first."""

    sigma_w: float
    phase: MeanFieldPhase
    separation: np.ndarray
    """The squared distance between two nearby inputs, over its first value: the product of χ⊥."""
    measured_separation: Estimate
    beta: BetaFunction
    coupling: np.ndarray
    measured_coupling: Estimate
    grid: np.ndarray
    exact_beta: np.ndarray
    """g⁺ − g on `grid`."""
    probed: np.ndarray
    measured_beta: Estimate
    """g⁺ − g in one finite layer, for g in `probed`."""
    fixed_points: np.ndarray
    """The zeros of the exact beta function on `grid`."""


@dataclass(frozen=True, repr=False)
class FlowScan(Brief):
    """What `scan_flows` found, for `plot.coupling_flows` and `plot.propagation`."""

    coupling: str
    """"decorrelation" if there is a chaotic phase at a finite variance, else "variance"."""
    cases: list[FlowCase]


@sampling.long_job("effort")
def scan_flows(
    found: Diagnosis,
    *,
    effort: float = 1.0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> FlowScan:
    """Follow the network's commonest layer through twenty repeats, at three values of σw.

    Args:
        found: The result of `diagnose`.
        effort: Scales the number of networks drawn, from 0.01 to 10,000.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `effort` extends it.
    """
    found, effort = checked_diagnosis(found), checked_effort(effort)
    centre = ordered_edge(found) or found.bulk.sigma_w
    width = min(found.bulk.width, WIDEST_MEASURED)
    layers = [found.bulk._replace(width=width, sigma_w=centre * factor) for factor in _FACTORS]
    points = [fixed_point(layer.activation, layer.sigma_w, layer.sigma_b) for layer in layers]
    settles = all(0 < point.variance < math.inf for point in points)
    coupling = "decorrelation" if settles and found.bulk.activation.continuous else "variance"
    samples = affordable(1e7 * effort, width * _LAYERS, 3, most=round(5000 * effort) + 128)
    cases = [
        _case(layer, coupling, samples, _seeds.offset(found.seed, i))
        for i, layer in enumerate(layers)
    ]
    return FlowScan(coupling, cases)


def _case(layer: HiddenLayer, coupling: str, samples: int, seed: int) -> FlowCase:
    _, phi, sigma_w, sigma_b = layer
    point = fixed_point(phi, sigma_w, sigma_b)
    beta = beta_function(phi, sigma_w, sigma_b, coupling=coupling)
    if coupling == "decorrelation":
        variance, start = point.variance, 0.05
    else:
        variance = start = 0.05 if beta.centre == 0 and beta.source == 0 and beta.a > 0 else 1.0
    vectors = on_circle(variance, [0, _SMALL_ANGLE, math.acos(0.95)])
    draws = kernels_from(vectors, [layer] * _LAYERS, samples, seed)
    separation = sampling.mean(squared_distance(draws, 0, 1) / squared_distance(draws[0, 0], 0, 1))

    top = 1.0 if coupling == "decorrelation" else 8 * start if start < 1 else 3.0
    grid = top * np.linspace(0, 1, 41) ** 1.5
    exact = beta.step(grid) - grid
    exact[np.abs(exact) < 1e-12] = 0
    crossings = np.flatnonzero(exact[:-1] * exact[1:] < 0)
    zeros = (
        grid[crossings] - exact[crossings] * (np.diff(grid) / (np.diff(exact) + 1e-300))[crossings]
    )
    probed, changes = top * np.linspace(0.15, 0.95, 5), []
    for g in probed:
        size, gap = (variance, g) if coupling == "decorrelation" else (g, 1.0)
        after = kernels_from(on_circle(size, [0, -1, math.acos(1 - gap)]), [layer], samples, seed)
        changes.append(measured_coupling(coupling, after[:, 1]) - g)
    return FlowCase(
        sigma_w=sigma_w,
        phase=point.phase,
        separation=np.cumprod(flow_from([variance], [layer] * _LAYERS).chi_perp[:, 0]),
        measured_separation=separation,
        beta=beta,
        coupling=beta.flow(start, _LAYERS),
        measured_coupling=measured_coupling(coupling, draws),
        grid=grid,
        exact_beta=exact,
        probed=probed,
        measured_beta=sampling.stack(changes),
        fixed_points=np.append(grid[:1][exact[:1] == 0], zeros),
    )
