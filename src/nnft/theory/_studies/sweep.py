"""A grid of MLPs, each calculated, measured and perhaps trained, as one tidy table."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, nn, sampling
from nnft._display import Tabular
from nnft._files import PathLike
from nnft.activations._lookup import ActivationLike, as_activation, distinct_labels
from nnft.errors import InputError, NoCriticalPointError
from nnft.jobs.scope import Executor
from nnft.nn._inputs import check_rows
from nnft.theory._studies.sweep_points import (
    NetworkSettings,
    Outcome,
    Point,
    at_initialisation,
    outcome,
)
from nnft.theory._training.setup import TrainingSetup, set_up_training
from nnft.theory._training.train import train_all
from nnft.theory._width.mlp import checked_mlp

if TYPE_CHECKING:
    import optax

SETTINGS = ("activation", "width", "depth", "sigma_w", "sigma_b", "learning_rate", "steps")
"""What a sweep can vary: the first columns of a `SweepRow`."""
MOST_NETWORKS = 2500
_SETUPS_AT_ONCE = 64


class SweepRow(NamedTuple):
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
    """What `sweep` found. `pandas.DataFrame(found.rows)` is the whole table."""

    rows: list[SweepRow]
    swept: list[str]
    """The settings that were given more than one value, the one with the most first."""
    notes: list[str]
    """The settings that gave no result, and why."""
    seed: int

    def table(self) -> tuple[Sequence[str], list[list[object]]]:
        """The names of the columns that `print` shows, and their rows."""
        columns = [*self.swept, "quantity", "theory", "measured", "error"]
        return columns, [[getattr(row, name) for name in columns] for row in self.rows]


@sampling.long_job("networks")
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
    optimizer: "optax.GradientTransformation | None" = None,
    parameterization: str = "ntk",
    networks: int | None = None,
    samples: int = 4000,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Sweep:
    """Calculate, measure and perhaps train MLPs at every combination of the settings.

    The seven settings from `activation` to `steps` each take one value or a list. A combination
    that diverges or has no critical point is left out, with a note.

    Args:
        x: The inputs, of shape (P, features). At initialisation, that of median length is used.
        y: Targets. With them an ensemble is also trained at each setting, as in `train`.
        x_test: Inputs that are not trained on.
        y_test: Their targets.
        activation: As in `nn.mlp`.
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        sigma_w: By default, critical.
        sigma_b: By default, critical.
        learning_rate: By default, as in `train`.
        steps: The training steps after which to record.
        optimizer: An optax optimiser. Left out, it is plain gradient descent.
        parameterization: "ntk", "standard" or "mup".
        networks: How many to train at each setting.
        samples: How many to draw at initialisation: at least 64, or 0 for theory alone.
        seed: Fixes all draws.
        executor: Where to run: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the work. More `samples` or `networks` extend it.

    Examples:
        >>> from nnft import theory
        >>> found = theory.sweep([[1.0, 1.0]], activation="relu", width=[30, 60], depth=1)
        >>> [round(row.theory, 6) for row in found.rows if "kurtosis" in row.quantity]  # 15/width
        [0.5, 0.25]
    """
    x, seed = _checks.inputs("x", x), _checks.seed(seed)
    check_rows("x", x.shape)
    if samples := _checks.integer("samples", samples, 0):
        _checks.integer("samples", samples, 64)
    if y is None and any(
        a is not None for a in (learning_rate, optimizer, networks, x_test, y_test)
    ):
        raise InputError("A learning rate, optimiser, `networks` or test data need targets `y`.")
    given = activation, width, depth, sigma_w, sigma_b, learning_rate, None if y is None else steps
    grid = {name: _listed(name, value) for name, value in zip(SETTINGS, given, strict=True)}
    outputs = 1 if y is None else math.prod(_checks.array("y", y).shape[1:])
    points, notes = _points(grid, outputs, seed)
    plan = partial(
        set_up_training,
        arrays=(x, y, x_test, y_test),
        optimizer=optimizer,
        steps=grid["steps"],
        parameterization=parameterization,
    )
    setups = [
        (point, plan(point.net, learning_rate=rate, seed=point.seed))
        for point in points
        for rate in (() if y is None else grid["learning_rate"])
    ]

    typical = x[np.argsort((x * x).sum(1))[len(x) // 2]][None]
    found = chain(
        at_initialisation(points, typical, samples),
        _after_training(setups, networks, grid["steps"]),
    )
    rows: dict[int, list[SweepRow]] = {point.seed: [] for point in points}
    for point, row in found:
        if isinstance(row, str):
            notes.append(f"{point}: {row}")
        else:
            rows[point.seed].append(SweepRow._make(point.settings + row))
    if not any(rows.values()):
        raise InputError(f"No setting gave a result. The first was {notes[0]}")
    swept = sorted((n for n in SETTINGS if len(grid[n]) > 1), key=lambda name: -len(grid[name]))
    return Sweep([*chain(*rows.values())], swept, notes, seed)


def _listed(name: str, value: Any) -> list[Any]:
    many = (
        isinstance(value, Iterable)
        and not isinstance(value, str)
        and getattr(value, "ndim", None) != 0
    )
    values = list(islice(value, MOST_NETWORKS + 1)) if many else [value]
    if not 0 < len(values) <= MOST_NETWORKS:
        raise InputError(f"`{name}` must have 1 to {MOST_NETWORKS:,} values.")
    return values


def _points(grid: dict[str, list[Any]], outputs: int, seed: int) -> tuple[list[Point], list[str]]:
    """The networks of the grid, and notes on those that cannot be built."""
    count = math.prod(len(grid[name]) for name in SETTINGS[:-1])
    if count > MOST_NETWORKS:
        raise InputError(
            f"The sweep has {count:,} combinations, and the limit is {MOST_NETWORKS:,}. Use fewer "
            "values, or theory.phase_diagram for a fine grid of sigmas."
        )
    phis = [as_activation(phi) for phi in grid["activation"]]
    axes = (
        zip(phis, distinct_labels(phis), strict=True),
        [_checks.integer("width", value) for value in grid["width"]],
        [_checks.integer("depth", value, 1, 10_000) for value in grid["depth"]],
        grid["sigma_w"],
        grid["sigma_b"],
    )
    points, notes = [], []
    for number, ((phi, name), width, depth, *sigmas) in enumerate(product(*axes)):
        try:
            net = nn.mlp([width] * depth, phi, *sigmas, outputs=outputs)
        except NoCriticalPointError as error:
            notes.append(f"{name}, width {width}, depth {depth}: {error}")
            continue
        first = checked_mlp(net).hidden[0]
        settings = NetworkSettings(name, width, depth, first.sigma_w, first.sigma_b)
        points.append(Point(settings, net, _seeds.offset(seed, number)))
    return points, notes


def _after_training(
    setups: list[tuple[Point, TrainingSetup]], networks: int | None, steps: list[int]
) -> Iterator[tuple[Point, Outcome | str]]:
    for start in range(0, len(setups), _SETUPS_AT_ONCE):
        points, batch = zip(*setups[start : start + _SETUPS_AT_ONCE], strict=True)
        for point, trained in zip(points, train_all(list(batch), networks), strict=True):
            if isinstance(trained, str):
                yield point, trained
                continue
            for name, (limit, measured) in trained.quantities().items():
                for i in np.flatnonzero(np.isin(trained.steps, steps)):
                    found = outcome(name, None if limit is None else limit[i], measured[i])
                    rate, step = trained.learning_rate, int(trained.steps[i])
                    yield point, found._replace(learning_rate=rate, steps=step)
