"""The networks of a sweep at initialisation, calculated and measured side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnft import _checks, _memory, _seeds, kernels, nn, sampling
from nnft.errors import NumericalError
from nnft.sampling import Estimate
from nnft.theory._criticality.fixed_point import fixed_point
from nnft.theory._criticality.flow import flow
from nnft.theory._criticality.variance_flow import VANISHING
from nnft.theory._width.mlp import checked_mlp

_QUANTITIES = ("chi_perp", "depth_scale", "variance", "kurtosis", "sixth_cumulant")
_ORDERS = (4, 6)
_DRAWS_AT_ONCE, _MOST_CHUNKS = 1024, 10**6


class NetworkSettings(NamedTuple):
    """The columns of a sweep's table that describe a network."""

    activation: str
    width: int
    depth: int
    sigma_w: float
    sigma_b: float


class Outcome(NamedTuple):
    """The other columns. None stands for what does not apply or was not found."""

    learning_rate: float | None
    steps: int | None
    quantity: str
    theory: float | None
    measured: float | None = None
    error: float | None = None
    reliable: bool | None = None
    samples: int | None = None


@dataclass(frozen=True)
class Point:
    """One network of a sweep."""

    settings: NetworkSettings
    net: nn.Sequential
    seed: int

    def __str__(self) -> str:
        return "{}, width {}, depth {}, σw {:g}, σb {:g}".format(*self.settings)


def at_initialisation(
    points: list[Point], x: np.ndarray, samples: int
) -> Iterator[tuple[Point, Outcome | str]]:
    """The rows of each network at the one input `x`, or the reason why it has none."""
    count = max(len(points), 1)
    samples = _checks.integer("samples", samples, 0, _MOST_CHUNKS // count * _DRAWS_AT_ONCE)
    _memory.within_ram("Keeping the draws", 16 * samples * count, "Use fewer `samples`")
    theory = sampling.gather(partial(_calculate, points, x), len(points), "Theory")
    starts = range(0, samples, _DRAWS_AT_ONCE)

    def chunk(number: int) -> tuple[int, int, int]:
        """All networks take turns, so that more samples only add chunks at the end."""
        start = starts[number // count]
        return number % count, start, min(samples - start, _DRAWS_AT_ONCE)

    drawn = sampling.gather(
        partial(_draw, points, x), len(starts) * len(points), "Sweep", item=chunk
    )
    for index, (point, values) in enumerate(zip(points, theory, strict=True)):
        parts = drawn[index::count]
        if failure := next((part for part in (values, *parts) if isinstance(part, str)), None):
            yield point, failure
        if not isinstance(values, str):
            measured = _measure(parts) if parts and not failure else [None] * 3
            each = zip(_QUANTITIES, values, [None, None, *measured], strict=True)
            for name, calculated, estimate in each:
                yield point, outcome(name, calculated, estimate)


def outcome(name: str, theory: float | None, measured: Estimate | None) -> Outcome:
    """One quantity, before any training."""
    found = Outcome(None, None, name, None if theory is None else float(theory))
    if measured is None:
        return found
    return found._replace(
        measured=float(measured.value),
        error=float(measured.error),
        reliable=bool(measured.reliable),
        samples=measured.samples,
    )


def _calculate(points: list[Point], x: np.ndarray, index: int) -> np.ndarray | str:
    net = points[index].net
    try:
        layers, first = flow(net, x), checked_mlp(net).hidden[0]
        start = np.clip(layers.variance[0, 0], VANISHING, 1e100)
        point = fixed_point(first.activation, first.sigma_w, first.sigma_b, start=start)
    except NumericalError as error:
        return str(error)
    couplings = (layers.output_cumulant(order, normalize=True)[0] for order in _ORDERS)
    return np.array([point.chi_perp, point.depth_scale, layers.variance[-1, 0], *couplings])


def _draw(points: list[Point], x: np.ndarray, chunk: tuple[int, int, int]) -> np.ndarray | str:
    index, start, count = chunk
    seed = int(_seeds.generator(points[index].seed, start).integers(2**63))
    try:
        return kernels.sample(points[index].net, x, count, seed, ntk=False).nngp
    except NumericalError as error:
        return str(error)


def _measure(parts: list[np.ndarray]) -> Sequence[Estimate | None]:
    draws = np.concatenate(parts)
    couplings = (
        sampling.cumulants(draws, order, conditional=True, normalize=True)[(0,) * order]
        for order in _ORDERS
    )
    return [sampling.mean(draws)[0, 0], *couplings]
