"""Fields that are measured through their moments: complex ones, and those that need a chain."""

import abc
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Unpack

import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks, _memory, sampling
from nnft._checks import Entries
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.algebra.combinatorics.joint_cumulants import joint_cumulant
from nnft.algebra.combinatorics.symmetric_tensors import packed_size
from nnft.fields._field import MAX_ORDER, Field, Indexed, choose_entries, deviations, diagonal
from nnft.fields._products import (
    ComplexEstimate,
    first_component,
    multiply,
    padded,
    real_and_imaginary,
)
from nnft.fields._shapes import Correlators, Factors, Points, Values
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate, derive
from nnft.sampling._expect import mean_of
from nnft.sampling._measure import MIN_SAMPLES
from nnft.sampling._options import DrawOptions, MeanOptions, MomentOptions
from nnft.sampling._precision import Precision, sample_to_precision

_PILOT = 2**14  # the draws that first show how many a precision takes


class FromMoments(Field):
    """A field whose draws are not real and independent, so that it has a `measure` of its own."""

    @property
    def measures_itself(self) -> bool:
        return True

    @abc.abstractmethod
    def sample_moments(
        self,
        x: np.ndarray,
        factors: Factors,
        samples: int | None,
        seed: int,
        **options: Unpack[MomentOptions],
    ) -> Estimate:
        """Real and imaginary parts, shape (2, products), of the mean of each padded product."""

    @sampling.long_job("memory")
    def measure(
        self,
        x: ArrayLike,
        order: int = 2,
        samples: int | None = None,
        seed: int = 0,
        *,
        at: Entries | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        max_samples: int = 10**7,
        normalize: bool = False,
        part: str = "real",
        memory: Memory = DEFAULT_MEMORY,
        executor: Executor = None,
        checkpoint: PathLike | None = None,
        **options: Unpack[DrawOptions],
    ) -> Estimate:
        """What `nnft.measure` returns: the "real" or "imag" `part` of a connected correlator.

        It is built from sampled moments, which gives it a bias of order 1/samples.
        """
        x, part = self.checked(x), _checks.choice("part", part, ("real", "imag"))
        normalize = _checks.flag("normalize", normalize)
        if at is None:
            order = _checks.integer("order", order, 1, MAX_ORDER)
            size = 2048 * packed_size(len(x) + 1, order) + 1024 * len(x) ** order
            _memory.tensor_fits(order, len(x), size, memory)
        entries, layout = choose_entries(len(x), order, at, memory)
        table = _MomentTable()
        cumulants = table.add(entries)
        variances = table.add(diagonal(len(x))) if normalize else None
        factors = table.factors

        def combine(parts: Float[np.ndarray, "2 products"]) -> Correlators:
            moments = parts[0] + 1j * parts[1]
            values = cumulants(moments)
            if variances is not None:
                values = values / deviations(np.real_if_close(variances(moments)))[entries].prod(1)
            return values.real if part == "real" else values.imag

        def estimate(samples: int | None) -> Estimate:
            moments = self.sample_moments(x, factors, samples, seed, memory=memory, **options)
            return derive(combine, moments)[layout]

        precision = Precision.asked(rtol, atol, samples)
        if precision is None:
            return estimate(samples)
        max_samples = _checks.integer("max_samples", max_samples, MIN_SAMPLES)
        return sample_to_precision(estimate, precision, _PILOT, max_samples, restarts=True)


class _MomentTable:
    """The distinct products φ(xᵢ)φ(xⱼ)… whose means give some entries of connected correlators."""

    def __init__(self) -> None:
        self._columns: dict[tuple[int, ...], int] = {}

    @property
    def factors(self) -> Factors:
        return padded(self._columns)

    def add(self, entries: Int[np.ndarray, "entries order"]) -> Callable[[np.ndarray], Correlators]:
        """List the products that `entries` need. The result turns all means into cumulants."""
        order = entries.shape[1]
        columns = {
            block: self._columns_of(entries[:, block])
            for size in range(1, order + 1)
            for block in combinations(range(order), size)
        }
        return lambda moments: joint_cumulant(lambda block: moments[columns[block]], order)

    def _columns_of(self, products: Factors) -> Int[np.ndarray, " products"]:
        rows = map(tuple, np.sort(products).tolist())
        return np.array([self._columns.setdefault(row, len(self._columns)) for row in rows])


class ComplexValued(FromMoments):
    """A field with complex draws. Nothing is conjugated inside a correlator."""

    def draw_reduced(self, key: PRNGKeyArray, x: Points) -> Values:
        """A draw without an independent positive factor, whose moments `radial_moment` knows."""
        return self.draw(key, x)

    def radial_moment(self, order: int) -> float:
        """The mean of this power of the factor that `draw_reduced` leaves out."""
        return 1.0

    def sample_moments(
        self,
        x: np.ndarray,
        factors: Factors,
        samples: int | None,
        seed: int,
        *,
        estimator: str = "auto",
        method: str = "auto",
        **options: Unpack[MeanOptions],
    ) -> Estimate:
        estimator = _checks.choice("estimator", estimator, ("auto", "conditional", "plain"))
        method = _checks.choice("method", method, ("auto", "weights"))
        reduced = estimator != "plain" and method == "auto"
        statistic = Partial(_products, self.draw_reduced if reduced else self.draw, factors)
        moments = mean_of(statistic, x, self.cost(x.shape), samples, seed, **options)
        scale = np.array(
            [self.radial_moment(int(n)) if reduced else 1 for n in (factors >= 0).sum(1)]
        )
        return replace(moments * scale, estimator="conditional" if np.any(scale != 1) else "plain")

    def measure_moment(
        self,
        x: ArrayLike,
        samples: int | None = None,
        seed: int = 0,
        **options: Unpack[MomentOptions],
    ) -> ComplexEstimate:
        """The whole correlator E Π φ(xᵢ) over the rows of `x`, disconnected parts included.

        `options` are those of `nnft.measure`, such as `executor` and `checkpoint`.
        """
        x = self.checked(x)
        _checks.integer("len(x)", len(x), 1, 64)
        moments = self.sample_moments(x, np.arange(len(x))[None], samples, seed, **options)
        return ComplexEstimate(moments[0, 0], moments[1, 0])

    def indexed(self) -> Indexed:
        return _IndexedComplex(self)


class _IndexedComplex(Indexed, ComplexValued):
    """The components of a complex field, one for each row."""

    __init__ = Indexed.__init__


def _products(
    draw: Callable[[PRNGKeyArray, Points], Values], factors: Array, key: PRNGKeyArray, x: Points
) -> Float[Array, "2 products"]:
    return real_and_imaginary(multiply(first_component(draw(key, x)), factors))
