"""The approach to criticality: susceptibilities and the correlation map as σw varies."""

import math
from dataclasses import dataclass

import numpy as np

from nnft import _seeds, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft.jobs.scope import Executor
from nnft.nn._mlp import HiddenLayer
from nnft.sampling import Estimate
from nnft.theory._criticality.edge import edge_of_order
from nnft.theory._criticality.fixed_point import (
    FixedPoint,
    Quadrature,
    correlation_map,
    fixed_point,
)
from nnft.theory._criticality.mean_field import never_settles
from nnft.theory._probes import (
    WIDEST_MEASURED,
    affordable,
    kernels_from,
    on_circle,
    squared_distance,
)
from nnft.theory._studies.arguments import checked_effort
from nnft.theory._studies.diagnosis import Diagnosis, checked_diagnosis

_CURVE_POINTS, _MEASURED_EVERY = 41, 5
_NUDGE = 1e-4


@dataclass(frozen=True, repr=False)
class WeightScan(Brief):
    """The theory on a grid of σw, and one finite layer measured at some of them."""

    own: HiddenLayer
    edge: float | None
    """The σw at which the ordered phase ends, at this σb; None if it does not."""
    sigma_w: np.ndarray
    points: list[FixedPoint]
    measured_sigma_w: np.ndarray
    chi_parallel: Estimate
    chi_perp: Estimate
    variance_depth_scale: Estimate
    depth_scale: Estimate
    correlations: np.ndarray
    correlation_map: np.ndarray
    """The next correlation at the network's own σw, for each of `correlations`."""
    measured_correlations: np.ndarray
    measured_map: Estimate
    own_point: FixedPoint
    boundary_sigma_b: np.ndarray
    boundary_sigma_w: np.ndarray
    """Where the ordered phase ends, for each of `boundary_sigma_b`."""
    boundary_is_critical: np.ndarray
    """Whether χ⊥ = 1 there. Elsewhere the variance jumps to infinity instead."""


@sampling.long_job("effort")
def scan_weights(
    found: Diagnosis,
    *,
    effort: float = 1.0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> WeightScan:
    """Vary σw of the network's commonest layer around the edge of the ordered phase.

    Args:
        found: The result of `diagnose`.
        effort: Scales the number of networks drawn, from 0.01 to 10,000.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `effort` extends it.
    """
    found, effort = checked_diagnosis(found), checked_effort(effort)
    layer, start = found.bulk, _start(found)
    layer = layer._replace(width=min(layer.width, WIDEST_MEASURED))
    edge = ordered_edge(found)
    around = [layer.sigma_w, edge or layer.sigma_w]
    grid = np.linspace(0.5 * min(around), max(1.6 * around[1], 1.2 * around[0]), _CURVE_POINTS)
    measured = grid[_MEASURED_EVERY // 2 :: _MEASURED_EVERY]
    if edge:
        grid = np.union1d(grid, edge * (1 + np.outer([-1, 1], [2e-3, 5e-3, 1e-2, 2e-2])))
    points = {s: fixed_point(layer.activation, s, layer.sigma_b, start=start) for s in grid}
    samples = affordable(1e6 * effort, layer.width, 3)
    chis = sampling.stack(
        [
            _susceptibilities(
                layer._replace(sigma_w=s), points[s], samples, _seeds.offset(found.seed, i)
            )
            for i, s in enumerate(measured)
        ]
    )
    lengths = sampling.derive(lambda chi: 1 / np.abs(np.log(np.abs(chi) + 1e-300) + 1e-300), chis)

    own_point = fixed_point(layer.activation, layer.sigma_w, layer.sigma_b, start=start)
    variance = own_point.variance if 0 < own_point.variance < math.inf else start
    curve, probed = np.cos(np.linspace(np.pi, 0, 41)), np.linspace(-0.9, 0.9, 7)
    mapped = [
        _map(layer, variance, c, samples, _seeds.offset(found.seed, i))
        for i, c in enumerate(probed)
    ]
    curve_map, _ = correlation_map(layer.activation, layer.sigma_w, layer.sigma_b, variance, curve)
    heights = max(1.0, 1.5 * layer.sigma_b) * np.linspace(0, 1, 61) ** 2
    edges, critical = edge_of_order(layer.activation, heights, start)
    return WeightScan(
        own=layer,
        edge=edge,
        sigma_w=grid,
        points=list(points.values()),
        measured_sigma_w=measured,
        chi_parallel=chis[:, 0],
        chi_perp=chis[:, 1],
        variance_depth_scale=lengths[:, 0],
        depth_scale=lengths[:, 2],
        correlations=curve,
        correlation_map=curve_map,
        measured_correlations=probed,
        measured_map=sampling.stack(mapped),
        own_point=own_point,
        boundary_sigma_b=heights,
        boundary_sigma_w=edges,
        boundary_is_critical=critical,
    )


def _start(found: Diagnosis) -> float:
    return float(np.clip(found.flow.variance[0, 0], 1e-6, 1e6))


def ordered_edge(found: Diagnosis) -> float | None:
    """The critical σw at this σb or, where the phase jumps instead, the σw at which it does."""
    if found.critical and not found.critical_note:
        return found.critical.sigma_w
    edge = edge_of_order(found.bulk.activation, np.array([found.bulk.sigma_b]), _start(found))[
        0
    ].item()
    return edge * (1 - 1e-4) if edge > 1e-6 else None


def _susceptibilities(layer: HiddenLayer, point: FixedPoint, samples: int, seed: int) -> Estimate:
    """χ∥, χ⊥ and χc of one finite layer at the fixed point, as finite differences."""
    variance = point.finite_variance
    angle = 0.0 if math.isnan(point.correlation) else math.acos(point.correlation)
    turn = _NUDGE / math.sqrt(np.clip(variance, 1, 100))
    nearby = on_circle(variance, [0, 0, turn]) * [[1], [1 + _NUDGE], [1]]
    before, after = kernels_from(nearby, [layer], samples, seed).swapaxes(0, 1)
    parallel = (after[:, 1, 1] - after[:, 0, 0]) / (before[:, 1, 1] - before[:, 0, 0])
    perp = squared_distance(after, 0, 2) / squared_distance(before, 0, 2)
    if angle:
        step = 0.02 * min(angle, 1)
        apart = on_circle(variance, [0, angle - step, angle + step])
        before, after = kernels_from(apart, [layer], samples, seed).swapaxes(0, 1)
        slope = (after[:, 0, 1] - after[:, 0, 2]) / (before[:, 0, 1] - before[:, 0, 2])
    else:
        slope = perp
    means = sampling.mean(np.column_stack([parallel, perp, slope, after[:, 0, 0] / variance]))
    if never_settles(Quadrature(layer.activation), layer.sigma_b**2, point.variance):
        return sampling.derive(lambda m: m[:3] / [1, 1, m[3]], means)
    return means[:3]


def _map(
    layer: HiddenLayer, variance: float, correlation: float, samples: int, seed: int
) -> Estimate:
    vectors = on_circle(variance, [0, math.acos(correlation), -1])
    after = sampling.mean(kernels_from(vectors, [layer], samples, seed)[:, 1])
    return after[0, 1] / (after[0, 0] * after[1, 1]) ** 0.5
