"""Sampling until the errors are as small as was asked."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from nnft import _checks
from nnft.errors import InputError, PrecisionWarning
from nnft.sampling._statistics.estimate import BLOCKS, Estimate


class Precision(NamedTuple):
    """Every error shall be at most atol + rtol·|value|."""

    rtol: float
    atol: float

    @classmethod
    def asked(
        cls, rtol: float | None, atol: float | None, count: int | None, name: str = "samples"
    ) -> Self | None:
        """From a user's arguments, or None if they ask for a fixed `count`, or for nothing."""
        if rtol is None and atol is None:
            return None
        if count is not None:
            raise InputError(
                f"Give `{name}` or a precision, not both. `max_{name}` caps the latter."
            )
        precision = cls(
            0.0 if rtol is None else _checks.real("rtol", rtol, 0),
            0.0 if atol is None else _checks.real("atol", atol, 0),
        )
        if not any(precision):
            raise InputError("`rtol` or `atol` must be positive: no run reaches an error of zero.")
        return precision

    def ratios(self, estimate: Estimate) -> np.ndarray:
        """Each error over the error wanted."""
        wanted = self.atol + self.rtol * abs(estimate.value)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(estimate.error > 0, estimate.error / wanted, 0)

    def shortfall(self, estimate: Estimate) -> float:
        """The largest of the `ratios`. An unreliable error never suffices, and counts as 2."""
        return float(np.maximum(self.ratios(estimate), np.where(estimate.reliable, 0, 2)).max())


def sample_to_precision(
    estimate_from: Callable[[int], Estimate],
    precision: Precision,
    first: int,
    max_samples: int,
    restarts: bool = False,
) -> Estimate:
    """Call `estimate_from(samples)` with ever more samples. It warns if `max_samples` are few.

    `restarts` says that each call draws afresh, so that a round too many costs more.
    """
    samples = min(first, max_samples)
    while True:
        estimate = estimate_from(samples)
        shortfall = precision.shortfall(estimate)
        if shortfall <= 1:
            return estimate
        if samples == max_samples:
            _warn_imprecise(estimate, shortfall)
            return estimate
        samples = min(_next_count(samples, shortfall, restarts), max_samples)


def needed_growth(shortfall: float) -> float:
    """The factor on a count that removes a shortfall, with a margin: errors fall as 1/√count."""
    return 1.1 * shortfall**2


def warn_gave_up(place: str, state: str, remedy: str) -> None:
    _checks.warn(f"Gave up at {place}: {state}. {remedy}", PrecisionWarning)


def _next_count(samples: int, shortfall: float, restarts: bool) -> int:
    """The caps keep a rough first error from asking too much.

    A checkpoint holds the rounds, and is refused if a rerun asks for fewer draws in one of them.
    """
    if restarts:
        return math.ceil(samples * max(1.3 * min(shortfall, 7) ** 2, 2))
    return BLOCKS * math.ceil(samples * min(needed_growth(min(shortfall, 10)), 16) / BLOCKS)


def _warn_imprecise(estimate: Estimate, shortfall: float) -> None:
    state = "the draws have heavy tails"
    if np.all(estimate.reliable):
        state = f"the worst error is still {shortfall:.3g} times the one requested"
    remedy = (
        "Raise `max_samples` or `rtol`. For entries near zero, set `atol` or leave them out with "
        "`at`."
    )
    warn_gave_up(f"max_samples={estimate.samples:,}", state, remedy)
