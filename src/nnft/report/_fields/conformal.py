"""The result for conformal nodes."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nnft import _seeds, fields, sampling
from nnft.fields._conformal.primary import ConformalScalar
from nnft.report._comparison import Comparison, PendingFigure, Row, measurement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# ⟨12⟩, ⟨34⟩, ⟨123⟩ and ⟨1234⟩. With a single set, all measurements share one compiled program.
_PRODUCTS = np.array([[0, 1, -1, -1], [2, 3, -1, -1], [0, 1, 2, -1], [0, 1, 2, 3]])


@measurement
def cft(
    dim: int, delta: int, density: str, width: int | None, samples: int, seed: int
) -> Comparison:
    """The correlators of a conformal node, or of a sum of `width` nodes, at points on a line."""
    settings = {
        "dim": dim,
        "delta": delta,
        "density": density,
        "width": width,
        "samples": samples,
        "seed": seed,
    }
    node = fields.ConformalNode(dim, delta, density)
    field = node if width is None else node.sum(width)
    x = _four_points(dim, second=0)
    real, imaginary = field.sample_moments(x, _PRODUCTS, samples, seed)
    u, v = fields.cross_ratios(x)
    rows = [
        Row("⟨12⟩", real[0], field.moment(x[:2]).real),
        Row("⟨123⟩", real[2], field.moment(x[:3]).real),
        Row("⟨1234⟩", real[3], field.moment(x).real),
        Row("⟨1234⟩, imaginary part", imaginary[3], 0.0),
        Row("g = ⟨1234⟩/(⟨12⟩⟨34⟩)", real[3] / (real[0] * real[1]), float(field.g(u, v))),
    ]
    coefficients = node.ope_coefficients(exact=True)
    blocks = " + ".join(f"{p} G({-2 * j})" for j, p in enumerate(coefficients))
    what = "A conformal node" if width is None else f"A sum of {width:,} conformal nodes"
    space = "1 dimension" if dim == 1 else f"{dim} dimensions"
    draw = partial(_draw_correlators, node, field, samples, seed)
    return Comparison(
        "nnft field cft",
        f"{what} of dimension {node.delta} in {space}",
        settings,
        rows,
        [
            f"One node exchanges only scalars: g = {blocks}, where G(Δ) is the block of dimension "
            "Δ. The four points lie at −1, 0, 0.8 and 2.5 on one axis."
        ],
        [PendingFigure("Correlators", "The second point moves along the line.", draw)],
        {"points": x, "ope_coefficients": [str(p) for p in coefficients]},
    )


def _four_points(dim: int, second: float) -> np.ndarray:
    return np.outer([-1, second, 0.8, 2.5], np.eye(dim)[0])


def _draw_correlators(
    node: fields.ConformalNode,
    field: ConformalScalar,
    samples: int,
    seed: int,
    left: "Axes",
    right: "Axes",
) -> None:
    """`field` is `node`, or a sum of its copies."""
    from nnft.plot.fields import Series, curves

    coarse, fine = np.linspace(-0.4, 0.6, 6), np.linspace(-0.45, 0.65, 60)
    measured_at = [_four_points(node.dim, second) for second in coarse]
    exact_at = [_four_points(node.dim, second) for second in fine]
    found = sampling.stack(
        [
            field.sample_moments(x, _PRODUCTS, samples, _seeds.offset(seed, 1 + i))[0]
            for i, x in enumerate(measured_at)
        ]
    )
    sign = (-1) ** node.delta
    series = [
        Series("exact", fine + 1, [sign * field.moment(x[:2]) for x in exact_at]),
        Series("measured", coarse + 1, sign * found[:, 0]),
    ]
    curves(left, series, "Two-point function", "r", "|⟨12⟩|", log=True)

    u, v = np.transpose([fields.cross_ratios(x) for x in exact_at])
    if field is node:
        weights = enumerate(node.ope_coefficients())
        total = sum(p * fields.conformal_block(node.dim, -2 * j, u, v) for j, p in weights)
        series = [Series("sum of blocks", u, total)]
    else:
        free = node.sum(math.inf)
        series = [Series("exact", u, field.g(u, v)), Series("infinite width", u, free.g(u, v))]
    g = found[:, 3] / (found[:, 0] * found[:, 1])
    series.append(Series("measured", [fields.cross_ratios(x)[0] for x in measured_at], g))
    curves(right, series, "Four points on a line", "u", "g(u, v)", log=True)
