"""Independent populations, drawn until their mean is precise and their size leaves no bias.

A population of N channels is itself a network of width N, so what it gives is off by order 1/N.
Each of its halves is off by twice that, so the halves less the whole measure that bias, and taking
it away leaves order 1/N² (Quenouille 1956). It is usually far less noisy than the reading itself,
so only some of the populations are halved.
"""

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
from nnft._pytrees import replaced
from nnft.errors import HeavyTailWarning, NumericalError, TooLargeError
from nnft.jobs.devices import full_precision
from nnft.jobs.hardware import jit_with_cpu_options
from nnft.nn._channels.plan import Course, Plan
from nnft.nn._channels.readings import Reading
from nnft.sampling import Estimate
from nnft.sampling._measure import MIN_SAMPLES
from nnft.sampling._precision import Precision, needed_growth, warn_gave_up
from nnft.sampling._statistics.estimate import with_deviations
from nnft.sampling._statistics.jackknife import of_means

USUAL_RTOL, USUAL_SIZE = 0.01, 512
_USUAL_WORK, _MOST_WORK = 2e11, 1e14
"""In multiplications: some seconds, and about an hour, on one core."""
_WORK_PER_CALL, _WORK_PER_PASS = 5e8, 1e6
_LARGEST_SIZE, _MOST_REPLICAS, _MOST_KEPT = 2**16, 2**18, 2**24
_CHANNELS_PER_ROW, _MANY_CHANNELS, _FEWEST_PER_ROW = 16, 2048, 4
"""Derivatives by the channels' weights are biased by up to rows/size. Many rows are mostly alike,
and cost so much that the measured bias is left to ask for more."""
_FEWEST_HALVED, _LARGEST_BIAS, _NEGLIGIBLE = 16, 0.25, 1e-3
_FAR_OUT, _BYTES_PER_NUMBER = 3.5, 24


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
    strict: bool = True
    """Whether to warn of heavy tails, and refuse what depends on angles too small to be held.

    A profile over all layers has some such entries, and its readers step around them.
    """


class _Replicas(eqx.Module):
    """A job whose item is the seeds of some populations, and which half of them to read."""

    course: Course
    reading: Reading

    def __call__(self, item: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return np.asarray(_read(self.course, self.reading, *item))


@jit_with_cpu_options(xla_backend_optimization_level=1)
def _read(course: Course, reading: Reading, seeds: Array, half: Array) -> Array:
    def read(words: Array) -> Array:
        return reading(course, jax.random.wrap_key_data(words, impl="threefry2x32"), half)

    return lax.map(read, jnp.asarray(seeds))


def fitting_size(plan: Plan) -> int:
    """The least population that suits these layers and inputs, from the plan's size on."""
    size = plan.course.mode.size
    if plan.course.mode.purpose != "limit":
        ample = min(_CHANNELS_PER_ROW * plan.rows, _MANY_CHANNELS)
        size = max(size, 2 ** math.ceil(math.log2(max(ample, _FEWEST_PER_ROW * plan.rows))))
    return math.ceil(size / plan.multiple) * plan.multiple


def least_work(plan: Plan) -> float:
    """That of one pass of the fewest populations, with the halves that give their bias."""
    populations = MIN_SAMPLES + 2 * _FEWEST_HALVED
    return populations * plan.work * fitting_size(plan) / plan.course.mode.size


def _mean(draws: np.ndarray) -> Estimate:
    """The mean over populations, whose error is widened only where one of them stands out.

    Each is already a mean over many channels. The usual test of tails has only five extremes
    among so few draws, and would take one entry in a hundred for heavy.
    """
    plain = of_means(draws)
    if len(draws) < MIN_SAMPLES:
        return plain
    spread = draws.std(0)
    far_out = np.abs(draws - plain.value).max(0) > _FAR_OUT * spread
    skewed = (draws >= 0).all(0) & (2 * spread > plain.value)
    tested, doubtful = sampling.mean(draws), far_out | skewed
    deviations = np.where(doubtful, tested.deviations, plain.deviations)
    return with_deviations(plain, deviations, tested.reliable | ~doubtful)


class _Trial:
    """Populations of one size, and all that they have given so far."""

    def __init__(self, question: Question, size: int, effort: Effort) -> None:
        self.size = fitting_size(question.plan(size))
        self.plan, self.effort, self.judged = question.plan(self.size), effort, question.judged
        self.reading = question.reading(self.plan)
        self.work = (self.plan.work + _WORK_PER_PASS) * self.reading.passes
        self.bytes = _BYTES_PER_NUMBER * (self.plan.numbers + self.reading.numbers(self.size))
        # A power of two, so that few programs are compiled.
        self.per_call = 2 ** int(np.clip(math.log2(_WORK_PER_CALL / self.work), 0, 4))
        self.chunks: dict[float, list[np.ndarray]] = {0.0: [], 1.0: [], -1.0: []}
        self.halved_share = 0.0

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

    def _draws(self, counts: dict[float, int]) -> list[np.ndarray]:
        """At least so many readings of each half, where zero stands for the whole."""
        step = self.per_call
        wanted = [
            (half, chunk)
            for half, count in counts.items()
            for chunk in range(len(self.chunks[half]), math.ceil(count / step))
        ]
        words = 2 * step * math.ceil(counts[0.0] / step)
        seeds = _seeds.spawn(self.effort.seed, count=words).reshape(-1, step, 2)
        found = sampling.gather(
            _Replicas(self.plan.course, self.reading),
            len(wanted),
            "Sampling channels",
            item=lambda index: (seeds[wanted[index][1]], np.asarray(wanted[index][0])),
            most_workers=max(int(_memory.memory_bytes(self.effort.memory) // self.bytes), 1),
        )
        for (half, _), chunk in zip(wanted, found, strict=True):
            if not np.isfinite(chunk).all():
                raise NumericalError(
                    "A signal or its gradient overflows on its way through the network, or a "
                    "function of yours is not defined there. Lower sigma_w, the depth or the size "
                    "of the inputs."
                )
            self.chunks[half].append(chunk)
        return [np.concatenate(self.chunks[half]) for half in counts]

    def draw_up_to(self, count: int) -> None:
        halved = max(math.ceil(self.halved_share * count), _FEWEST_HALVED)
        counts = {0.0: count} | ({1.0: halved, -1.0: halved} if self.reading.halves else {})
        whole, *halves = self._draws(counts)
        self.count, self.mean, self.bias = len(whole), _mean(whole), 0.0
        plain = results = sampling.derive(self.judged, self.mean)
        largest = np.abs(plain.value).max(-1, keepdims=True)
        largest = np.where(largest > 0, largest, np.inf)
        if halves:
            excess = (halves[0] + halves[1]) / 2 - whole[: len(halves[0])]
            bias = _mean(excess)
            self.mean -= bias
            results = sampling.derive(self.judged, self.mean)
            removed = plain - results
            self.bias = float(((np.abs(removed.value) - 3 * removed.error).clip(0) / largest).max())
            # The least work for an error has counts in the ratio of deviation/√cost.
            own, other = ((each.error / largest).max() for each in (plain, removed))
            ratio = other / own * math.sqrt(len(excess) / self.count / 2) if 0 < own < np.inf else 1
            self.halved_share = min(ratio, 1.0)
        self.error = float((results.error / largest).max())
        self.heavy_tails = bool((~results.reliable & (results.error > largest / 10)).any())

    def check_angles(self) -> None:
        """The truth lies between parallel rows and jittered ones, so those two must agree."""
        job = _Replicas(replaced(self.plan.course, coarse=np.True_), self.reading)
        seeds = _seeds.spawn(self.effort.seed, count=2 * self.per_call).reshape(-1, 2)
        item = seeds, np.asarray(0.0)
        (coarse,) = sampling.gather(job, 1, "Checking angles", item=lambda _: item)
        usual, coarse = (self.judged(draws.mean(0)) for draws in (self.chunks[0.0][0], coarse))
        allowed = max(self.error, _NEGLIGIBLE) * np.abs(usual).max(-1, keepdims=True)
        if (np.abs(coarse - usual) > allowed).any():
            raise NumericalError(
                "Two inputs or positions are nearly parallel, and the network amplifies the angle "
                "between them, which is too small for sampled channels to hold. Leave one out, or "
                "sample whole networks with kernels.estimate or nnft.measure."
            )

    def most(self, work: float) -> int:
        """How many populations fit in this much work."""
        affordable = work / self.work / (1 + 2 * self.halved_share)
        return max(MIN_SAMPLES, int(min(affordable, _MOST_REPLICAS, _MOST_KEPT / len(self.mean))))

    @property
    def leftover(self) -> float:
        """The relative bias of order 1/N², if the orders fall off geometrically."""
        return 2 * self.bias**2


def answer(question: Question, effort: Effort) -> Estimate:
    """The reading at infinite width, over as many populations as `effort` asks for."""
    with full_precision():
        trial = _converged(question, effort)
        if question.strict:
            trial.check_angles()
    if trial.bias > _LARGEST_BIAS:
        raise NumericalError(
            f"The network amplifies small differences so much that even {trial.size:,} channels "
            "are far from infinite width. Use fewer layers or more `memory`, or sample networks of "
            "their real widths with nnft.measure or kernels.estimate."
        )
    found = trial.mean
    if trial.leftover > trial.error / 2 > 0:  # more populations could not have lowered this
        wider = math.hypot(1, trial.leftover / trial.error)
        found = with_deviations(found, wider * found.deviations, found.reliable)
    if trial.heavy_tails and question.strict:
        _checks.warn(
            "A few channels dominate this result, so it may be far larger than its error says.",
            HeavyTailWarning,
        )
    elif effort.rtol is not None and (error := max(trial.error, trial.leftover)) > effort.rtol:
        place = f"{trial.count * trial.size:,} channels"
        warn_gave_up(place, f"the relative error is still {error:.2g}", "Raise `rtol`.")
    samples = trial.count * trial.size
    return replace(found, samples=samples, estimator="mean", method="channels", seed=effort.seed)


def _converged(question: Question, effort: Effort) -> _Trial:
    """More populations lower the error, and may then show a bias, which takes larger ones."""
    rtol = effort.rtol or question.usual_rtol
    work = _USUAL_WORK * effort.patience if effort.rtol is None else _MOST_WORK
    trial, count = _Trial(question, question.size, effort), MIN_SAMPLES
    trial.check_size()
    while True:
        trial.draw_up_to(count)
        if effort.samples is None:
            growth = needed_growth(trial.error / rtol) if trial.error > rtol else 1
            last = math.ceil(min(trial.count * growth, trial.most(work)))
            count = min(last, 16 * trial.count)
        else:
            last = count = min(effort.samples // trial.size, trial.most(_MOST_WORK))
        final_error = trial.error * math.sqrt(trial.count / max(last, trial.count))
        final_error = final_error if effort.samples else max(final_error, rtol)
        if (larger := _larger(trial, question, final_error, work)) is not None:
            trial, count = larger, MIN_SAMPLES
        elif count <= trial.count:
            return trial


def _larger(trial: _Trial, question: Question, error: float, work: float) -> _Trial | None:
    """A size whose bias will stay below half this error, if one is needed and fits."""
    allowed = max(min(error, _LARGEST_BIAS**2) / 2, 1e-12)
    if trial.leftover <= allowed or trial.size >= _LARGEST_SIZE:
        return None
    growth = min(2 ** math.ceil(math.log2(1.2 * math.sqrt(trial.leftover / allowed))), 8)
    larger = _Trial(question, min(trial.size * growth, _LARGEST_SIZE), trial.effort)
    try:
        larger.check_size()
    except TooLargeError:
        return None
    too_long = MIN_SAMPLES * larger.work > 10 * work and trial.bias <= _LARGEST_BIAS
    return None if too_long else larger
