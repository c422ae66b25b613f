"""Results for theories that need Markov chains: φ⁴, and the Villain and XY models."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from nnft import _checks, fields, sampling
from nnft.report._comparison import Comparison, Panels, Row, measurement
from nnft.sampling import ChainRun

_MODELS = {"villain": fields.Villain, "cosine": fields.XY}
_NAMES = {"villain": "Villain network", "cosine": "cosine XY model"}
_SIZES = {"villain": (8, 32), "cosine": (16, 48)}
_ACCEPTED = {"villain": 0.752, "cosine": 1.1199}  # values of K_c; they do not enter the search
_PAGE_STEPS = 512
_DOTS = "Orange dots are vortices and green ones antivortices."


def _run(theory: Any, seed: int, save: Path | None, **options: Any) -> ChainRun:
    run = theory.run(seed=seed, **options)
    if save:
        run.save(save)
    return run


def _account(run: ChainRun, name: str) -> str:
    details, main = run.details, run[name]
    text = (
        f"{details['chains']} chains ran {details['steps']:,} steps each, after "
        f"{details['warmup']:,} to warm up. The first row has {main.effective_samples:,.0f} "
        f"effective samples, and R̂ = {main.r_hat:.3f}."
    )
    if "acceptance" in details:
        text += f" Hybrid Monte Carlo accepted {details['acceptance']:.0%} of its moves"
        text += ", each followed by cluster reflections." if details["clusters"] else "."
    return text


def _phi4_panels(theory: fields.Interacting, run: ChainRun, lines: list[Any]) -> list[Panels]:
    def fields_and_propagator(left: Any, right: Any) -> None:
        from nnft.plot.fields import Series, curves, sample

        grid = theory.region.weights.shape
        values = run.configurations["phi"][0, -1].reshape(*grid, -1)[..., 0]
        sample(left, values, float(theory.region.weights.flat[0]), "One configuration")
        series = [
            *(Series(*line) for line in lines),
            Series("measured", theory.separations, run.correlator),
        ]
        curves(right, series, "Propagator", "r", "⟨φ(0)φ(r)⟩", log=True)

    def chains(left: Any, right: Any) -> None:
        from nnft.plot.fields import traces

        traces(left, run.history["phi2"], "φ²")
        traces(right, run.history["magnetization"], "|mean φ|")

    return [
        Panels("The field", "The propagator is averaged over translations.", fields_and_propagator),
        Panels("Convergence", "Three chains, which should overlap and show no drift.", chains),
    ]


@measurement
def lattice_phi4(
    shape: tuple[int, ...],
    mass2: float,
    coupling: float,
    components: int,
    seed: int,
    save: Path | None = None,
    **options: Any,
) -> Comparison:
    """Lattice φ⁴, with the identity ⟨φ ∂S/∂φ⟩ = 1 as its exact check."""
    settings = {"shape": shape, "mass2": mass2, "coupling": coupling, "components": components}
    theory = fields.LatticePhi4(shape, mass2, coupling, components)
    run = _run(theory, seed, save, observables={"virial": theory.virial}, **options)
    lines, free = [], None
    if mass2 > 0:
        points = np.outer(theory.separations, np.eye(len(shape))[0])
        free = fields.LatticeNet(shape, mass2).spectrum.kernel(points)
        lines.append(("without the interaction", theory.separations, free))
    solved = free is not None and coupling == 0
    rows = [
        Row("⟨φ²⟩", run.phi2, components * free[0] if solved else None),  # type: ignore[index]
        Row("⟨φ⁴⟩", run.phi4),
        Row("χ = ⟨(Σφ)²⟩/sites", run.chi, components / mass2 if solved else None),
        Row("⟨|mean φ|⟩", run.magnetization),
        Row("Binder cumulant", run.binder),
        Row("⟨φ ∂S/∂φ⟩", run.virial, 1.0),
    ]
    lattice = " × ".join(map(str, shape)) if len(shape) > 1 else f"{shape[0]}-site"
    return Comparison(
        "nnft field phi4",
        f"φ⁴ on a {lattice} lattice, with m² = {mass2:g} and λ = {coupling:g}",
        settings | options | {"seed": seed},
        rows,
        [_account(run, "phi2")],
        _phi4_panels(theory, run, lines),
        {"chains": run.details, "separations": theory.separations, "correlator": run.correlator},
    )


@measurement
def oscillator(
    mass: float, coupling: float, beta: float, seed: int, save: Path | None = None, **options: Any
) -> Comparison:
    """The anharmonic oscillator, beside its diagonalised Hamiltonian."""
    theory = fields.Oscillator(mass, coupling, beta)
    exact, t = theory.exact(), theory.separations
    run = _run(theory, seed, save, **options)
    rows = [
        Row(f"G({t[i]:.3g})", run.correlator[i], exact.propagator(t[i]).item())
        for i in (0, 4, 8, 16)
    ]
    notes = [_account(run, "phi2")]
    if run.gap.reliable or not run.converged:
        rows.append(Row("energy gap", run.gap, exact.gap))
    else:
        notes.append(
            f"The energy gap is left out: it needs a --beta of at least {4 / exact.gap:.2g}."
        )
    fine = np.linspace(0, t[-1], 80)
    lines = [
        ("exact", fine, exact.propagator(fine)),
        ("without the interaction", fine, theory.free_propagator(fine)),
    ]
    return Comparison(
        "nnft field phi4",
        f"The anharmonic oscillator with m = {mass:g} and λ = {coupling:g}, at β = {beta:g}",
        {"mass": mass, "coupling": coupling, "beta": beta, "seed": seed} | options,
        rows,
        notes,
        _phi4_panels(theory, run, lines),
        {"chains": run.details, "separations": t, "correlator": run.correlator},
    )


def _vortices(ax: Any, run: ChainRun, title: str) -> None:
    from nnft.plot.fields import angles

    theta, charges = (array[0, -1] for array in run.configurations.values())
    angles(ax, theta, title, charges)


def _spins(ax: Any, runs: list[tuple[Any, ChainRun]]) -> None:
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
    theory = _MODELS[_checks.choice("model", model, _MODELS)](size, stiffness)
    run = _run(theory, seed, save, **options)
    rows = [
        Row("helicity Y", run.helicity),
        Row("vortices per plaquette", run.vortex_density),
        Row("neighbours' ⟨cos⟩", run.correlator[1]),
        Row("χ", run.chi),
    ]

    def draw(left: Any, right: Any) -> None:
        _vortices(left, run, "One configuration")
        _spins(right, [(theory, run)])

    alone = (
        "Gaussian spin waves without vortices would give Y = "
        f"{fields.winding_helicity(stiffness):.4f} and ⟨cos⟩ = "
        f"{theory.spin_wave_correlator(1):.4f}."
    )
    return Comparison(
        "nnft field xy",
        f"The {_NAMES[model]} on {size} × {size} sites, at K = {stiffness:g}",
        {"model": model, "size": size, "stiffness": stiffness, "seed": seed} | options,
        rows,
        [alone, _account(run, "helicity")],
        [Panels("Vortices", _DOTS, draw)],
        {"chains": run.details, "separations": theory.separations, "correlator": run.correlator},
    )


@measurement
def transition(model: str, sizes: tuple[int, int] | None, atol: float, seed: int) -> Comparison:
    """The BKT transition of the "villain" or "cosine" model, located by finite-size scaling."""
    make = _MODELS[_checks.choice("model", model, _MODELS)]
    found = fields.locate_transition(make, sizes or _SIZES[model], seed, atol=atol)
    accepted, error, critical = _ACCEPTED[model], found.systematic, float(found.stiffness.value)
    rows = [
        Row("stiffness K_c", found.stiffness, accepted, error),
        Row("temperature 1/K_c", found.temperature, 1 / accepted, error / accepted**2),
    ]
    shares = np.array([0.6, 0.7, 0.82, 0.92, 1.15, 1.3])
    sides: list[tuple[Any, ChainRun]] = []

    def jump(left: Any, right: Any) -> None:
        from nnft.plot.fields import Series, curves

        k = critical * np.linspace(0.58, 1.32, 40)
        series = [
            Series("2/π, the jump at infinite size", k, np.full(len(k), 2 / math.pi)),
            Series("no vortices", k, [fields.winding_helicity(value) for value in k]),
        ]
        for column, size in enumerate(found.sizes):
            models = [make(size, critical * share) for share in shares]
            runs = [
                m.run(_PAGE_STEPS, seed + i, warmup=_PAGE_STEPS // 4) for i, m in enumerate(models)
            ]
            near = [found.helicity[i, column] for i in np.flatnonzero(found.fitted)]
            where = [*(critical * shares), *found.couplings[found.fitted]]
            series.append(
                Series(f"L = {size}", where, sampling.stack([*(r.helicity for r in runs), *near]))
            )
            sides[:] = [(models[i], runs[i]) for i in (1, -2)]
        curves(left, series, "Helicity modulus", "K", "Y")
        k = found.couplings[found.fitted]
        series = [
            Series("critical flow", [k.min(), k.max()], [0, 0]),
            Series("measured", k, found.flow[found.fitted]),
        ]
        curves(right, series, f"The zero is at K = {found.stiffness}", "K", "c(K)")

    def configurations(left: Any, right: Any) -> None:
        for ax, (theory, run), state in zip(
            (left, right), sides, ("free", "in pairs"), strict=True
        ):
            _vortices(ax, run, f"K = {theory.stiffness:.3g}: vortices {state}")

    def correlators(left: Any, right: Any) -> None:
        for ax, side in zip((left, right), sides, strict=True):
            _spins(ax, [side])

    return Comparison(
        "nnft field xy",
        f"Vortices of the {_NAMES[model]} unbind at K = {found.stiffness}",
        {"model": model, "sizes": found.sizes, "atol": atol, "seed": seed},
        rows,
        [
            f"The transition is where the helicity on lattices of {found.sizes[0]} and "
            f"{found.sizes[1]} sites a side follows the critical flow. The error is statistical. "
            f"The deviation also allows {error:.2g} in K for the finite sizes: that is the effect "
            "of the last term that the flow keeps."
        ],
        [
            Panels(
                "The helicity jump",
                "The step sharpens only as the logarithm of the size, so the transition is read "
                "from the zero of c(K), which compares the two sizes.",
                jump,
            ),
            Panels("Vortices", _DOTS, configurations),
            Panels(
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
