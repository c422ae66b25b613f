"""A measured number, with how it was made and what it should be."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Inexact

from nnft import _seeds, sampling
from nnft.errors import NumericalError
from nnft.sampling import Estimate
from nnft.sampling._measure import MIN_SAMPLES
from nnft.sampling._statistics.estimate import STATIC
from nnft.worldsheet._networks.neurons import Neurons
from nnft.worldsheet._operators.elementary import Number

Sampler = Callable[[np.random.Generator, int], Inexact[np.ndarray, "draws ..."]]
"""From a generator and a count to that many independent values, along the first axis."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measurement(Estimate):
    """An `Estimate` of a real part. `method` names the design, width and cutoffs in words.

    The calculated values stand beside the measurement, which never reads them.
    """

    imag: Estimate
    """The imaginary part."""
    networks: tuple[Neurons, ...] = field(metadata=STATIC)
    """The design, width and cutoffs of each kind of network."""
    exact: Number
    """The value without cutoffs, at infinite width."""
    regulated: Number
    """The value with these cutoffs, at infinite width."""
    finite_width: Number | None = None
    """The value with these cutoffs at this width, where a formula is known."""

    @property
    def target(self) -> np.ndarray | float:
        """`finite_width` if known, and otherwise `regulated`, which is off by order 1/width."""
        return (self.regulated if self.finite_width is None else self.finite_width).real

    @property
    def regulator_bias(self) -> Number:
        """`regulated` less `exact`. It is no part of the statistical error."""
        return self.regulated - self.exact

    def __getitem__(self, index: Any) -> "Measurement":
        names = "imag", "exact", "regulated", "finite_width"
        parts = {n: getattr(self, n)[index] for n in names if getattr(self, n) is not None}
        return replace(super().__getitem__(index), **parts)  # type: ignore[return-value]


def combine(function: Callable[..., np.ndarray], *found: Measurement) -> Measurement:
    """A function of real measurements, applied to their calculated values too."""
    real = replace(sampling.derive(function, *found), seed=found[0].seed)
    networks = (network for measurement in found for network in measurement.networks)
    at_width = [measurement.finite_width for measurement in found]
    return Measurement(
        **vars(real),
        imag=0 * real,
        networks=tuple(dict.fromkeys(networks)),
        exact=function(*(measurement.exact for measurement in found)),
        regulated=function(*(measurement.regulated for measurement in found)),
        finite_width=None if any(value is None for value in at_width) else function(*at_width),
    )


def summarise(
    values: Inexact[np.ndarray, "draws ..."],
    samples: int,
    estimator: str,
    networks: Iterable[Neurons],
    seed: int,
    *,
    exact: Number,
    regulated: Number,
    finite_width: Number | None = None,
) -> Measurement:
    """The mean of independent complex `values`, which took `samples` networks to make."""
    if not np.isfinite(values).all():
        raise NumericalError(
            "The correlator is outside the range of float64. Use smaller charges or powers."
        )
    networks = tuple(dict.fromkeys(networks))
    method = "; ".join(map(str, networks))
    if estimator == "quadrature":
        method += " (a randomised quadrature, not Monte Carlo)"
    real, imag = (
        replace(_mean(part), samples=samples, estimator=estimator, method=method, seed=seed)
        for part in (values.real, values.imag)
    )
    return Measurement(
        **vars(real),
        imag=imag,
        networks=networks,
        exact=_real_if_close(exact),
        regulated=_real_if_close(regulated),
        finite_width=None if finite_width is None else _real_if_close(finite_width),
    )


def _real_if_close(value: Number) -> Number:
    return np.real_if_close(value, tol=1e5)[()]


def _mean(values: np.ndarray) -> Estimate:
    """A quadrature has too few draws for `sampling.mean`, which also tests their tails."""
    if len(values) >= MIN_SAMPLES:
        return sampling.mean(values)
    return sampling.of_means(values)


def draw_in_chunks(
    draw: Sampler, total: int, per_chunk: int, seed: int, most_workers: int | None = None
) -> np.ndarray:
    """`total` values, from calls of `draw(generator, count)` that the runner spreads and keeps."""
    starts = range(0, total, per_chunk)

    def piece(chunk: int) -> tuple[int, int]:
        return chunk, min(per_chunk, total - starts[chunk])

    job, label = partial(_seeded, draw, seed), "Drawing networks"
    return np.concatenate(
        sampling.gather(job, len(starts), label, item=piece, most_workers=most_workers)
    )


def _seeded(draw: Sampler, seed: int, piece: tuple[int, int]) -> np.ndarray:
    """One chunk's values, from a generator that depends only on the seed and the chunk's number."""
    chunk, count = piece
    with np.errstate(over="ignore", invalid="ignore"):
        return draw(_seeds.chunk_generator(seed, chunk), count)
