"""The result for T-duality."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nnft import _seeds, fields, sampling
from nnft.report._comparison import Comparison, PendingFigure, Row, measurement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PIXELS = 96


@measurement
def duality(radius: float, tau1: float, tau2: float, samples: int, seed: int) -> Comparison:
    """The compact boson at the radii R and 1/R, each with its own sampled windings."""
    tau = complex(tau1, tau2)
    found = fields.check_duality(radius, tau, samples, seed)
    direct, dual = fields.CompactBoson(radius, tau), fields.CompactBoson(1 / radius, tau)
    rows = [
        Row("Z(R)", found.direct.partition_function, direct.partition_function()),
        Row("Z(1/R)", found.dual.partition_function, dual.partition_function()),
        Row("Z(R)/Z(1/R)", found.ratio, 1.0),
        Row("⟨w²⟩ at R", found.direct.winding_variance, direct.winding_variance()),
        Row("⟨w²⟩ at 1/R", found.dual.winding_variance, dual.winding_variance()),
    ]
    if found.sum_rule is not None:
        rows.append(Row("R²⟨w²⟩ at R + R⁻²⟨w²⟩ at 1/R", found.sum_rule, 1 / (2 * math.pi)))
    return Comparison(
        "nnft field duality",
        f"T-duality between the radii {radius:.4g} and {1 / radius:.4g}",
        {"radius": radius, "tau1": tau1, "tau2": tau2, "samples": samples, "seed": seed},
        rows,
        [
            "The two radii draw their windings independently, with α′ = 1. Nothing is relabelled. "
            "The oscillators' determinant comes from their sampled variances, and cancels in the "
            "ratio. Analytic inputs: the zero mode's factor R, and the term in the area that "
            "renormalises the determinant."
        ],
        [
            PendingFigure(
                "Samples",
                "The angle X/R over the torus. It winds more on a small circle.",
                partial(_draw_networks, direct, dual, seed),
            ),
            PendingFigure(
                "All radii",
                "Z is even in ln R, although the windings are not.",
                partial(_draw_radii, tau, max(samples // 10, 1000), seed),
            ),
        ],
    )


def _draw_networks(
    direct: fields.CompactBoson, dual: fields.CompactBoson, seed: int, left: "Axes", right: "Axes"
) -> None:
    from nnft.plot.fields import angles

    points = np.indices((_PIXELS, _PIXELS)).reshape(2, -1).T / _PIXELS
    for ax, name, boson in (left, "R", direct), (right, "1/R", dual):
        values = sampling.sample(boson, points, 1, seed).reshape(_PIXELS, _PIXELS)
        angles(ax, values / boson.radius, f"One network at {name} = {boson.radius:.3g}")


def _draw_radii(tau: complex, samples: int, seed: int, left: "Axes", right: "Axes") -> None:
    from nnft.plot.fields import Series, curves

    coarse, fine = np.linspace(-1.2, 1.2, 9), np.linspace(-1.3, 1.3, 61)  # ln R
    runs = [
        fields.CompactBoson(math.exp(log_radius), tau).measure_sectors(
            samples, _seeds.offset(seed, i)
        )
        for i, log_radius in enumerate(coarse)
    ]
    exact = [fields.CompactBoson(math.exp(log_radius), tau) for log_radius in fine]
    series = [
        Series("momenta and windings", fine, [boson.partition_function() for boson in exact]),
        Series("sampled networks", coarse, sampling.stack([r.partition_function for r in runs])),
    ]
    curves(left, series, "Partition function", "ln R", "Z")
    variances = sampling.stack([run.winding_variance for run in runs])
    series = [
        Series("exact", fine, [boson.radius**2 * boson.winding_variance() for boson in exact]),
        Series("measured", coarse, variances * np.exp(2 * coarse)),
    ]
    curves(right, series, "Windings", "ln R", "R²⟨w²⟩")
