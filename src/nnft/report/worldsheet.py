"""The results behind `nnft field boson`, `wzw` and `string`."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnft import _checks, _seeds
from nnft import worldsheet as ws
from nnft.errors import InputError
from nnft.report._comparison import Comparison, PendingFigure, Row, measurement
from nnft.worldsheet._networks.neurons import Width
from nnft.worldsheet._options import EstimatorOptions
from nnft.worldsheet._theories.free import Theory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RING_ACCURACY = 2e-5
_AMPLITUDE_ACCURACY = 1e-3  # the bias that the default cutoffs and width leave
_SCAN_WIDTHS, _SCAN_NEURONS, _SCAN_UV = (2, 3, 4, 8, 32), 2**21, 0.5
_MEANING = {
    "plain": "All weights are sampled, and the fields are multiplied at fixed points.",
    "field": "All weights are sampled, and products are averaged over a grid. No Wick theorem is "
    "used. The target is for infinite width.",
    "conditional": "Hidden weights are sampled, and output weights are integrated exactly.",
    "quadrature": "This is a randomised quadrature over frequencies, not Monte Carlo. It checks "
    f"the algebra to about {_RING_ACCURACY:g}, which the deviations allow for.",
}


class _Scattering(NamedTuple):
    worldsheet: str
    name: str
    amplitude: Callable[..., ws.Measurement]
    usual: tuple[float, float]
    """s and t, where they are left out."""


_STRINGS = {
    "open": _Scattering("bosonic", "Veneziano", ws.veneziano, (-3, -2.5)),
    "closed": _Scattering("bosonic", "Virasoro–Shapiro", ws.virasoro_shapiro, (-16 / 3, -16 / 3)),
    "super": _Scattering("super", "Four-gluon", ws.four_gluons, (-1, -0.5)),
}


class _Check(NamedTuple):
    """A measurement, and what the theory is known to give without cutoffs.

    `known` is a textbook formula. The measurement's own `exact` contracts the very operators that
    were sampled, so it would follow a mistake in them.
    """

    found: ws.Measurement
    known: float
    amplitude: bool = False

    def row(self, label: str) -> Row:
        found = self.found
        if self.amplitude:
            return Row(label, found, self.known, _AMPLITUDE_ACCURACY * abs(self.known))
        target = self.known + float(found.target - found.exact.real)
        rings = found.estimator == "quadrature"
        return Row(label, found, target, _RING_ACCURACY * max(abs(target), 1) if rings else 0.0)


def _comparison(
    name: str,
    headline: str,
    settings: Mapping[str, object],
    checks: dict[str, _Check],
    panels: PendingFigure,
    *notes: str,
) -> Comparison:
    """Values are judged against known ones, moved by the calculated bias of cutoffs and width."""
    rows, records, made = [], [], []
    for label, check in checks.items():
        found = check.found
        rows.append(check.row(label))
        made.append(f"{found.samples:,} draws of the {found.method}")
        records.append(
            {
                "name": label,
                "estimator": found.estimator,
                "samples": found.samples,
                "networks": [asdict(network) for network in found.networks],
                "exact": float(check.known),
                "regulator_bias": found.regulator_bias.real,
            }
        )
    estimator = rows[0].measured.estimator
    exact = "; ".join(
        f"{label} = {round(float(check.known), 9) + 0.0:.7g}" for label, check in checks.items()
    )
    notes = (
        f"The targets include the cutoffs and, where known, the width. Without them: {exact}.",
        f"Estimator: {estimator}. {_MEANING[estimator]} From {', and '.join(dict.fromkeys(made))}.",
        *notes,
    )
    data = {"measurements": records}
    return Comparison(
        f"nnft field {name}",
        headline,
        dict(settings),
        rows,
        notes,
        [panels],
        data,
        reference="target",
    )


def _width_scan(ax: "Axes", make: Callable[[int, float], Theory], neurons: int, seed: int) -> None:
    from nnft.plot.worldsheet import width_scan

    found = [
        make(width, _SCAN_UV).central_charge(
            samples=neurons // width, seed=_seeds.offset(seed, width)
        )
        for width in _SCAN_WIDTHS
    ]
    width_scan(ax, found)


def _stress_panels(
    c: ws.Measurement, make: Callable[..., Theory], run: EstimatorOptions
) -> PendingFigure:
    def draw(left: "Axes", right: "Axes") -> None:
        from nnft.plot.worldsheet import against

        network = c.networks[0]  # given in full, so that no cutoff adapts to the short distances
        stress = make(network.width, network.uv, network.ir).stress_tensor
        on_grid = run["estimator"] == "field"
        r = np.arange(1, 7) / 4 if on_grid else np.linspace(0.125, 1.5, 12)
        found = ws.correlator(2 * r**4 * stress(r), stress(0), **run)
        against(
            left, r, [found[i] for i in range(len(r))], "The stress tensor", "r", "2r⁴⟨T(r)T(0)⟩"
        )
        _width_scan(right, make, _SCAN_NEURONS, run["seed"])

    return PendingFigure(
        "The central charge",
        "Left: beyond the short cutoff, the correlator settles at c, and the noise grows as r⁴. "
        "Right: narrow networks miss c by an amount that is linear in 1/width. A coarse cutoff "
        "lifts that above the noise.",
        draw,
    )


@measurement
def boson(
    estimator: str,
    width: Width | None,
    uv: float | None,
    ir: float | None,
    samples: int | None,
    seed: int,
) -> Comparison:
    """The central charge and the propagator of the free boson."""
    settings = {
        "estimator": estimator,
        "width": width,
        "uv": uv,
        "ir": ir,
        "samples": samples,
        "seed": seed,
    }
    theory = ws.FreeBoson(width, uv, ir)
    run = EstimatorOptions(estimator=estimator, samples=samples, seed=seed)
    slope = theory.phi.d()
    c = theory.central_charge(**run)
    checks = {"c": _Check(c, 1), "z²⟨∂φ∂φ⟩": _Check(ws.two_point(slope, slope, 2, **run), -1)}
    panels = _stress_panels(c, ws.FreeBoson, run)
    return _comparison("boson", f"The free boson has central charge {c}", settings, checks, panels)


@measurement
def wzw(
    algebra: str,
    level: float,
    estimator: str,
    width: Width | None,
    uv: float | None,
    ir: float | None,
    samples: int | None,
    seed: int,
) -> Comparison:
    """The central charge, the level and a structure constant of a current algebra."""
    settings = {
        "algebra": algebra,
        "level": level,
        "estimator": estimator,
        "width": width,
        "uv": uv,
        "ir": ir,
        "samples": samples,
        "seed": seed,
    }
    model = ws.WZW(algebra, level, width, uv, ir)
    run = EstimatorOptions(estimator=estimator, samples=samples, seed=seed)
    h, e, f = ("h", "e", "f") if algebra == "su2" else ("h1", "e1", "f1")
    n, c = int(algebra[-1]), model.central_charge(**run)
    checks = {
        "c": _Check(c, (n**2 - 1) * level / (level + n)),
        f"k from ⟨{e} {f}⟩": _Check(model.measured_level(e, f, **run), level),
        f"k from ⟨{h} {h}⟩": _Check(model.measured_level(h, h, **run), level),
        f"z₁₂z₁₃z₂₃⟨{h} {e} {f}⟩": _Check(model.structure_constant(h, e, f, **run), 2 * level),
    }
    if estimator in ("conditional", "quadrature"):
        weight = model.primary_weight(0.5 if algebra == "su2" else (1, 0), **run)
        checks["weight of the fundamental"] = _Check(weight, (n**2 - 1) / (2 * n * (level + n)))
    panels = _stress_panels(c, partial(ws.WZW, algebra, level), run)
    headline = f"su({n}) at level {level:g} has central charge {c}"
    return _comparison("wzw", headline, settings, checks, panels)


@measurement
def string(kind: str, s: float | None, t: float | None, samples: int, seed: int) -> Comparison:
    """A string's amplitude, and the central charges that fix its dimension."""
    settings = {"kind": kind, "s": s, "t": t, "samples": samples, "seed": seed}
    _checks.choice("kind", kind, [*_STRINGS, "heterotic"])
    checks, notes = {}, []
    if kind == "heterotic":
        if s is not None or t is not None:
            raise InputError("No heterotic amplitude is built, so leave out s and t.")
        sheet = kind
    else:
        sheet, name, amplitude, usual = _STRINGS[kind]
        s, t = usual[0] if s is None else s, usual[1] if t is None else t
        found = amplitude(s, t, samples=samples, seed=seed)
        closed_form = float(found.exact.real)  # in Γ functions, with no use of the operators
        checks[f"{name} amplitude at ({s:.3g}, {t:.3g})"] = _Check(
            found, closed_form, amplitude=True
        )
        superghosts = ", and the superghost factor" if kind == "super" else ""
        notes.append(
            "Analytic inputs: conservation of momentum, the zero modes of the ghosts"
            f"{superghosts}. Couplings are left out. The "
            f"amplitude is compared with its closed form, allowing {_AMPLITUDE_ACCURACY:.1%} for "
            "the cutoffs."
        )
    theory = ws.String(sheet)
    run = EstimatorOptions(estimator="conditional", samples=samples // 4, seed=seed)
    ghosts, dimension = theory.ghosts.central_charge(**run), theory.critical_dimension(**run)
    checks["c of the ghosts"] = _Check(ghosts, -15 if sheet == "super" else -26)
    checks["critical dimension"] = _Check(dimension, 26 if sheet == "bosonic" else 10)
    checks[f"total c in {theory.dim} dimensions"] = _Check(theory.central_charge(**run), 0)
    if kind == "super":
        checks["c of matter, from ⟨GG⟩"] = _Check(theory.matter.super_central_charge(**run), 15)
        checks["Ramond weight"] = _Check(ws.ramond_weight(**run), 1 / 16)
    if kind == "heterotic":
        checks["total c of the other side"] = _Check(ws.String("super").central_charge(**run), 0)

    def draw(left: "Axes", right: "Axes") -> None:
        from nnft.plot.worldsheet import against

        few = max(samples // 16, 256)
        if s is None or t is None:
            dims = range(4, 17, 3)
            totals = [
                ws.String(sheet, dim, 1024).central_charge(
                    samples=few, seed=_seeds.offset(seed, dim)
                )
                for dim in dims
            ]
            against(left, dims, totals, "The anomaly", "dimension", "total c")
        else:
            room = {"open": -1 - s, "super": 1 - s, "closed": min(-4 - s, s + 12 + t)}[kind]
            values = s + np.linspace(-1, 1, 7) * min(room / 2, 0.75)  # within the convergent region
            curve = [
                amplitude(x, t, samples=few, seed=_seeds.offset(seed, i))
                for i, x in enumerate(values)
            ]
            against(left, values, curve, f"{name} amplitude at α′t = {t:.3g}", "α′s", "amplitude")
        _width_scan(
            right, lambda n, short: ws.String(sheet, 1, n, short).ghosts, _SCAN_NEURONS // 8, seed
        )
        right.set_ylabel("c of the ghosts")

    reading = "Each point has networks of its own. Narrow ones miss the ghosts' central charge."
    headline = f"The {kind} string is critical in {dimension} dimensions"
    panels = PendingFigure("The string and its ghosts", reading, draw)
    return _comparison("string", headline, settings, checks, panels, *notes)
