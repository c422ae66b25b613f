"""Results for the Villain and XY models."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnft import _checks, _seeds, fields, sampling
from nnft.fields._topological.planar import Planar
from nnft.fields._topological.transition import winding_helicity
from nnft.report._comparison import Comparison, PendingFigure, Row, measurement
from nnft.report._fields.chains import account, saved_run
from nnft.sampling._chains.chain_run import ChainRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _PlanarModel(NamedTuple):
    make: Callable[[int, float], Planar]
    title: str
    sizes: tuple[int, int]
    accepted: float
    """The known K_c. It does not enter the search."""


_MODELS = {
    "villain": _PlanarModel(fields.Villain, "Villain network", (8, 32), 0.752),
    "cosine": _PlanarModel(fields.XY, "cosine XY model", (16, 48), 1.1199),
}
_PAGE_STEPS = 512
_DOTS = "Orange dots are vortices and green ones antivortices."


def _vortices(ax: "Axes", run: ChainRun, title: str) -> None:
    from nnft.plot.fields import angles

    theta, charges = (array[0, -1] for array in run.configurations.values())
    angles(ax, theta, title, charges)


def _spins(ax: "Axes", runs: list[tuple[Planar, ChainRun]]) -> None:
    from nnft.plot.fields import Series, curves

    series = []
    for model, run in runs:
        r, name = np.arange(model.length // 2 + 1), f"K = {model.stiffness:.3g}"
        series.append(Series(f"spin waves alone, {name}", r, model.spin_wave_correlator(r)))
        series.append(Series(name, model.separations, run.correlator))
    curves(ax, series, "Spin correlator", "r", "⟨cos(θ(0) − θ(r))⟩")


@measurement
def planar(
    model: str, size: int, stiffness: float, seed: int, save: Path | None = None, **options: Any
) -> Comparison:
    """The "villain" or "cosine" model at one stiffness."""
    theory = _MODELS[_checks.choice("model", model, _MODELS)].make(size, stiffness)
    run = saved_run(theory, seed, save, **options)
    rows = [
        Row("helicity Y", run.helicity),
        Row("vortices per plaquette", run.vortex_density),
        Row("neighbours' ⟨cos⟩", run.correlator[1]),
        Row("χ", run.chi),
    ]

    def draw(left: "Axes", right: "Axes") -> None:
        _vortices(left, run, "One configuration")
        _spins(right, [(theory, run)])

    alone = (
        "Gaussian spin waves without vortices would give Y = "
        f"{winding_helicity(stiffness):.4f} and ⟨cos⟩ = "
        f"{theory.spin_wave_correlator(1):.4f}."
    )
    return Comparison(
        "nnft field xy",
        f"The {_MODELS[model].title} on {size} × {size} sites, at K = {stiffness:g}",
        {"model": model, "size": size, "stiffness": stiffness, "seed": seed} | options,
        rows,
        [alone, account(run, "helicity")],
        [PendingFigure("Vortices", _DOTS, draw)],
        {"chains": run.details, "separations": theory.separations, "correlator": run.correlator},
    )


@measurement
def transition(model: str, sizes: tuple[int, int] | None, atol: float, seed: int) -> Comparison:
    """The BKT transition of the "villain" or "cosine" model, located by finite-size scaling."""
    make, _, usual_sizes, accepted = _MODELS[_checks.choice("model", model, _MODELS)]
    found = fields.locate_transition(make, sizes or usual_sizes, seed, atol=atol)
    error, critical = found.systematic, float(found.stiffness.value)
    rows = [
        Row("stiffness K_c", found.stiffness, accepted, error),
        Row("temperature 1/K_c", found.temperature, 1 / accepted, error / accepted**2),
    ]
    shares = np.array([0.6, 0.7, 0.82, 0.92, 1.15, 1.3])
    phases: list[tuple[Planar, ChainRun]] = []  # a hot and a cold run, which `jump` makes

    def jump(left: "Axes", right: "Axes") -> None:
        from nnft.plot.fields import Series, curves

        k = critical * np.linspace(0.58, 1.32, 40)
        series = [
            Series("2/π, the jump at infinite size", k, np.full(len(k), 2 / math.pi)),
            Series("no vortices", k, [winding_helicity(value) for value in k]),
        ]
        for column, size in enumerate(found.sizes):
            models = [make(size, critical * share) for share in shares]
            runs = [
                m.run(_PAGE_STEPS, _seeds.offset(seed, i), warmup=_PAGE_STEPS // 4)
                for i, m in enumerate(models)
            ]
            near = [found.helicity[i, column] for i in np.flatnonzero(found.fitted)]
            where = [*(critical * shares), *found.couplings[found.fitted]]
            series.append(
                Series(f"L = {size}", where, sampling.stack([*(r.helicity for r in runs), *near]))
            )
            phases[:] = [(models[i], runs[i]) for i in (1, -2)]
        curves(left, series, "Helicity modulus", "K", "Y")
        k = found.couplings[found.fitted]
        series = [
            Series("critical flow", [k.min(), k.max()], [0, 0]),
            Series("measured", k, found.flow[found.fitted]),
        ]
        curves(right, series, f"The zero is at K = {found.stiffness}", "K", "c(K)")

    def configurations(left: "Axes", right: "Axes") -> None:
        for ax, (theory, run), state in zip(
            (left, right), phases, ("free", "in pairs"), strict=True
        ):
            _vortices(ax, run, f"K = {theory.stiffness:.3g}: vortices {state}")

    def correlators(left: "Axes", right: "Axes") -> None:
        for ax, phase in zip((left, right), phases, strict=True):
            _spins(ax, [phase])

    return Comparison(
        "nnft field xy",
        f"Vortices of the {_MODELS[model].title} unbind at K = {found.stiffness}",
        {"model": model, "sizes": found.sizes, "atol": atol, "seed": seed},
        rows,
        [
            f"The transition is where the helicity on lattices of {found.sizes[0]} and "
            f"{found.sizes[1]} sites a side follows the critical flow. The error is statistical. "
            f"The deviation also allows {error:.2g} in K for the finite sizes: that is the effect "
            "of the last term that the flow keeps."
        ],
        [
            PendingFigure(
                "The helicity jump",
                "The step sharpens only as the logarithm of the size, so the transition is read "
                "from the zero of c(K), which compares the two sizes.",
                jump,
            ),
            PendingFigure("Vortices", _DOTS, configurations),
            PendingFigure(
                "Spin correlators",
                "Free vortices turn the power law into an exponential.",
                correlators,
            ),
        ],
        {
            "systematic": error,
            "couplings": found.couplings,
            "helicity": found.helicity,
            "flow": found.flow,
            "fitted": found.fitted,
        },
        reference="accepted",
    )
