"""A grid of MLPs, each calculated, measured and perhaps trained, as one tidy table."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, activations, kernels, nn, sampling
from nnft.activations import ActivationLike
from nnft.errors import InputError, NoCriticalPointError, NumericalError
from nnft.sampling import Estimate
from nnft.theory._display import Tabular
from nnft.theory._fixed_point import fixed_point
from nnft.theory._flow import flow
from nnft.theory._stages import stages
from nnft.theory._training import train

SETTINGS = ("activation", "width", "depth", "sigma_w", "sigma_b", "learning_rate", "steps")
MOST_NETWORKS = 2500


class Row(NamedTuple):
    """One quantity at one setting. None stands for what does not apply or was not found."""

    activation: str
    width: int
    depth: int
    sigma_w: float
    sigma_b: float
    learning_rate: float | None
    steps: int | None
    quantity: str
    theory: float | None
    measured: float | None
    error: float | None
    reliable: bool | None
    samples: int | None


@dataclass(frozen=True, repr=False)
class Sweep(Tabular):
    """`pandas.DataFrame(sweep.rows)` is the table."""

    rows: list[Row]
    swept: list[str]
    """The settings that were given more than one value, the one with the most first."""
    notes: list[str]
    """The settings that gave no result, and why."""
    seed: int


def sweep(
    x: ArrayLike,
    y: ArrayLike | None = None,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    *,
    activation: ActivationLike | Sequence[ActivationLike] = "tanh",
    width: int | Sequence[int] = 256,
    depth: int | Sequence[int] = 4,
    sigma_w: float | Sequence[float] | None = None,
    sigma_b: float | Sequence[float] | None = None,
    learning_rate: float | Sequence[float] | None = None,
    steps: int | Sequence[int] = 256,
    optimizer: Any = None,
    parameterization: str = "ntk",
    networks: int | None = None,
    samples: int = 4000,
    seed: int = 0,
) -> Sweep:
    """Try every combination of the settings, each of which takes one value or a list.

    Each network is calculated at the input of median length, and measured there with `samples`
    draws (0 for none). With targets `y`, an ensemble is also trained, as in `train`.
    """
    x, seed = _checks.inputs("x", x), _checks.seed(seed)
    samples = samples and _checks.integer("samples", samples, 64)
    if y is None and (learning_rate is not None or optimizer is not None):
        raise InputError("A learning rate or an optimiser needs targets `y` to train on.")
    given = activation, width, depth, sigma_w, sigma_b, learning_rate, None if y is None else steps
    grid = {name: _listed(name, value) for name, value in zip(SETTINGS, given, strict=True)}
    count = math.prod(len(grid[name]) for name in SETTINGS[:-1])
    if count > MOST_NETWORKS:
        raise InputError(
            f"The sweep has {count:,} combinations, and the limit is {MOST_NETWORKS:,}. Use fewer "
            "values, or theory.phase_diagram for a fine grid of sigmas."
        )
    grid["activation"] = [activations.get(phi) for phi in grid["activation"]]
    grid["depth"] = [_checks.integer("depth", value, 1, 10_000) for value in grid["depth"]]
    grid["width"] = [_checks.integer("width", value) for value in grid["width"]]
    typical = x[np.argsort((x * x).sum(1))[len(x) // 2]][None]
    outputs = math.prod(np.asarray(y).shape[1:])

    rows, notes = [], []
    settings = list(product(*(grid[name] for name in SETTINGS[:5])))
    with sampling.progress_bar("Sweep", len(settings)) as advance:
        for number, (phi, units, layers, *sigmas) in enumerate(settings):
            where = f"{phi.name}, width {units}, depth {layers}"
            try:
                net = nn.mlp([units] * layers, phi, *sigmas, outputs=outputs)
            except NoCriticalPointError as error:
                notes.append(f"{where}: {error}")
                continue
            stage = stages(net)[1][0]
            head = phi.name, units, layers, stage.sigma_w, stage.sigma_b
            where += f", σw {stage.sigma_w:g}, σb {stage.sigma_b:g}"
            try:
                for found in _at_initialisation(net, typical, samples, seed + number):
                    rows.append(Row(*head, None, None, *_cells(*found)))
            except NumericalError as error:
                notes.append(f"{where}: {error}")
            for rate in grid["learning_rate"] if y is not None else ():
                try:
                    trained = train(
                        *(net, x, y, x_test, y_test),  # type: ignore[arg-type]
                        optimizer=optimizer,
                        learning_rate=rate,
                        steps=grid["steps"],
                        networks=networks,
                        parameterization=parameterization,
                        seed=seed + number,
                    )
                except NumericalError as error:
                    notes.append(f"{where}: {error}")
                    continue
                for name, (predicted, measured) in trained.quantities().items():
                    for i in np.flatnonzero(np.isin(trained.steps, grid["steps"])):
                        cells = _cells(
                            name, None if predicted is None else predicted[i], measured[i]
                        )
                        rows.append(
                            Row(*head, trained.learning_rate, int(trained.steps[i]), *cells)
                        )
            advance()
    if not rows:
        raise InputError(f"No setting gave a result. The first was {notes[0]}")
    swept = sorted((n for n in SETTINGS if len(grid[n]) > 1), key=lambda name: -len(grid[name]))
    return Sweep(rows, swept, notes, seed)


def _listed(name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not values:
        raise InputError(f"`{name}` is an empty list. Give it one value or more.")
    return values


def _at_initialisation(
    net: nn.Sequential, x: np.ndarray, samples: int, seed: int
) -> Iterator[tuple[str, float, Estimate | None]]:
    layers, (_, phi, sigma_w, sigma_b) = flow(net, x), stages(net)[1][0]
    point = fixed_point(phi, sigma_w, sigma_b, start=np.clip(layers.variance[0, 0], 1e-60, 1e100))
    yield "chi_perp", point.chi_perp, None
    yield "depth_scale", point.depth_scale, None
    draws = kernels.sample(net, x, samples, seed, ntk=False).nngp if samples else None
    yield "variance", layers.variance[-1, 0], None if draws is None else sampling.mean(draws)[0, 0]
    for name, order in ("kurtosis", 4), ("sixth_cumulant", 6):
        measured = None
        if draws is not None:
            measured = sampling.cumulants(draws, order, conditional=True, normalize=True)[
                (0,) * order
            ]
        yield name, layers.output_cumulant(order, normalize=True)[0], measured


def _cells(name: str, theory: float | None, measured: Estimate | None) -> tuple[Any, ...]:
    calculated = None if theory is None else float(theory)
    if measured is None:
        return name, calculated, None, None, None, None
    numbers = float(measured.value), float(measured.error), bool(measured.reliable)
    return name, calculated, *numbers, measured.samples
