"""Independent populations, drawn until their mean is precise and their size leaves no bias."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnft import _checks, _memory, _seeds, sampling
from nnft._memory import Memory
from nnft.errors import NumericalError, TooLargeError
from nnft.jobs.devices import full_precision
from nnft.jobs.hardware import jit_with_cpu_options
from nnft.nn._channels.plan import Course, Plan
from nnft.nn._channels.readings import Reading
from nnft.sampling import Estimate
from nnft.sampling._measure import MIN_SAMPLES
from nnft.sampling._precision import Precision, needed_growth, warn_gave_up
from nnft.sampling._statistics.estimate import with_deviations

USUAL_RTOL, USUAL_SIZE = 0.01, 512
_USUAL_WORK, _MOST_WORK = 2e11, 1e14
"""In multiplications: some seconds, and about an hour, on one core."""
_WORK_PER_CALL, _WORK_PER_PASS = 5e8, 1e6
_LARGEST_SIZE, _MOST_REPLICAS, _MOST_KEPT = 2**16, 2**18, 2**24
_CHANNELS_PER_ROW = 8
"""Derivatives by the channels' weights are biased by about rows/size."""
_LARGEST_BIAS = 0.25
_BYTES_PER_NUMBER = 24


class Effort(NamedTuple):
    """How much to sample. Without `rtol` or `samples`, for 1% or some seconds of work."""

    rtol: float | None
    """The error wanted, relative to the largest entry."""
    samples: int | None
    """The number of channels to draw, over all populations."""
    seed: int
    memory: Memory
    patience: float = 1.0
    """A factor on those seconds."""

    @classmethod
    def checked(
        cls, rtol: float | None, samples: int | None, seed: int, memory: Memory
    ) -> "Effort":
        Precision.asked(rtol, None, samples)
        samples = None if samples is None else _checks.integer("samples", samples, 1, 10**12)
        return cls(rtol, samples, _checks.seed(seed), memory)


class Question(NamedTuple):
    """What to ask of populations."""

    plan: Callable[[int], Plan]
    """For a population of this size."""
    reading: Callable[[Plan], Reading]
    judged: Callable[[np.ndarray], np.ndarray]
    """From the reading to rows of results, each of which is to be precise beside its largest."""
    size: int = USUAL_SIZE
    """The least population."""
    usual_rtol: float = USUAL_RTOL


class _Replicas(eqx.Module):
    """A job whose item is the seeds of some populations."""

    course: Course
    reading: Reading

    def __call__(self, seeds: np.ndarray) -> np.ndarray:
        return np.asarray(_read(self.course, self.reading, seeds))


@jit_with_cpu_options(xla_backend_optimization_level=1)
def _read(course: Course, reading: Reading, seeds: Array) -> Array:
    def read(words: Array) -> Array:
        return reading(course, jax.random.wrap_key_data(words, impl="threefry2x32"))

    return lax.map(read, jnp.asarray(seeds))


class _Trial:
    """Populations of one size, and all that they have given so far."""

    def __init__(self, question: Question, size: int, effort: Effort) -> None:
        plan = question.plan(size)
        if plan.course.mode.purpose != "limit":
            size = max(size, 2 ** math.ceil(math.log2(_CHANNELS_PER_ROW * plan.rows)))
        self.size = math.ceil(size / plan.multiple) * plan.multiple
        self.plan, self.effort, self.judged = question.plan(self.size), effort, question.judged
        self.reading = question.reading(self.plan)
        self.work = (self.plan.work + _WORK_PER_PASS) * self.reading.passes
        self.bytes = _BYTES_PER_NUMBER * (self.plan.numbers + self.reading.numbers(self.size))
        # A power of two, so that few programs are compiled.
        self.per_call = 2 ** int(np.clip(math.log2(_WORK_PER_CALL / self.work), 0, 4))
        self.draws: list[np.ndarray] = []

    def check_size(self) -> None:
        what = f"A population of {self.size:,} channels"
        what += f" at {self.plan.rows:,} inputs and positions" if self.plan.rows > 1 else ""
        remedy = "Use fewer or smaller inputs"
        _memory.within_budget(what, self.bytes, self.effort.memory, remedy)
        if MIN_SAMPLES * self.work > _MOST_WORK:
            raise TooLargeError(
                f"{what} would take {MIN_SAMPLES * self.work:.0e} multiplications, and the limit "
                f"is {_MOST_WORK:.0e}. {remedy}."
            )

    def draw_up_to(self, count: int) -> None:
        start, step = len(self.draws), self.per_call
        chunks = math.ceil(count / step)
        seeds = _seeds.spawn(self.effort.seed, count=2 * chunks * step).reshape(chunks, step, 2)
        self.draws += sampling.gather(
            _Replicas(self.plan.course, self.reading),
            chunks - start,
            "Sampling channels",
            item=lambda chunk: seeds[start + chunk],
            most_workers=max(int(_memory.memory_bytes(self.effort.memory) // self.bytes), 1),
        )
        draws = np.concatenate(self.draws)
        if not np.isfinite(draws).all():
            raise NumericalError(
                "A signal or its gradient overflows on its way through the network, or a function "
                "of yours is not defined there. Lower sigma_w, the depth or the size of the inputs."
            )
        self.count, self.both = len(draws), sampling.mean(draws)
        results = sampling.derive(lambda both: self.judged(both[0]), self.both)
        removed = sampling.derive(lambda b: self.judged(b[0] + b[1]) - self.judged(b[0]), self.both)
        largest = np.abs(results.value).max(-1, keepdims=True)
        largest = np.where(largest > 0, largest, np.inf)
        self.error = float((results.error / largest).max())
        self.bias = float(((np.abs(removed.value) - 3 * removed.error).clip(0) / largest).max())

    def most(self, work: float) -> int:
        """How many populations fit in this much work."""
        kept = _MOST_KEPT // self.draws[0][0].size
        return max(MIN_SAMPLES, int(min(work / self.work, _MOST_REPLICAS, kept)))

    @property
    def leftover(self) -> float:
        """The relative bias of order 1/N², if the orders fall off geometrically."""
        return 2 * self.bias**2


def answer(question: Question, effort: Effort) -> Estimate:
    """The mean of the reading's first row, over as many populations as `effort` asks for."""
    with full_precision():
        rtol = effort.rtol or question.usual_rtol
        work = _USUAL_WORK * effort.patience if effort.rtol is None else _MOST_WORK
        trial = _large_enough(question, effort, rtol, work)
        if effort.samples is not None:
            trial.draw_up_to(max(MIN_SAMPLES, min(effort.samples // trial.size, trial.most(work))))
        while effort.samples is None and trial.error > rtol and trial.count < trial.most(work):
            growth = min(needed_growth(trial.error / rtol), 16)
            trial.draw_up_to(min(math.ceil(trial.count * growth), trial.most(work)))
    if trial.bias > _LARGEST_BIAS:
        raise NumericalError(
            f"The network amplifies small differences so much that even {trial.size:,} channels "
            "are far from infinite width. Use fewer layers or more `memory`, or sample networks of "
            "their real widths with nnft.measure or kernels.estimate."
        )
    found = trial.both[0]
    if trial.leftover > trial.error / 2 > 0:  # more populations could not have lowered this
        wider = math.hypot(1, trial.leftover / trial.error)
        found = with_deviations(found, wider * found.deviations, found.reliable)
    if effort.rtol is not None and (error := max(trial.error, trial.leftover)) > effort.rtol:
        place = f"{trial.count * trial.size:,} channels"
        warn_gave_up(place, f"the relative error is still {error:.2g}", "Raise `rtol`.")
    return replace(found, samples=trial.count * trial.size, method="channels", seed=effort.seed)


def _large_enough(question: Question, effort: Effort, rtol: float, work: float) -> _Trial:
    """The first draws at a size whose bias will stay below the error, if such a size fits."""
    trial = _Trial(question, question.size, effort)
    trial.check_size()
    while True:
        trial.draw_up_to(MIN_SAMPLES)
        count = trial.most(work) if effort.samples is None else effort.samples / trial.size
        final = trial.error * math.sqrt(min(MIN_SAMPLES / count, 1))
        allowed = (final if effort.samples else max(final, rtol)) / 2
        if trial.leftover <= allowed or trial.size >= _LARGEST_SIZE:
            return trial
        growth = 2 ** math.ceil(math.log2(1.2 * math.sqrt(trial.leftover / max(allowed, 1e-12))))
        larger = _Trial(question, min(trial.size * min(growth, 8), _LARGEST_SIZE), effort)
        try:
            larger.check_size()
        except TooLargeError:
            return trial
        if MIN_SAMPLES * larger.work > 10 * work and trial.bias <= _LARGEST_BIAS:
            return trial
        trial = larger
