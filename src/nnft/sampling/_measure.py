"""Sampling an ensemble and measuring its connected correlators."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, _memory
from nnft._checks import Entries
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.algebra.combinatorics.symmetric_tensors import packed_entries, packed_layout, packed_size
from nnft.errors import HeavyTailWarning, InputError
from nnft.jobs.checkpoints.checkpoint import Section
from nnft.jobs.entry import long_job
from nnft.jobs.scope import Executor, section
from nnft.sampling._accumulate import Accumulator
from nnft.sampling._draws import Drawer, collect
from nnft.sampling._ensemble import Ensemble, with_method
from nnft.sampling._precision import Precision, sample_to_precision
from nnft.sampling._statistics.estimate import BLOCKS, Estimate, unbounded_where_constant
from nnft.sampling._statistics.tally import Tally

MAX_ORDER = 8
MIN_SAMPLES = 32
_DEFAULT_SAMPLES = 10_000
_FIRST_ROUND = 32 * BLOCKS


@long_job("memory")
def sample(
    ensemble: Ensemble,
    x: ArrayLike,
    samples: int = 1000,
    seed: int = 0,
    *,
    method: str = "auto",
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> np.ndarray:
    """Function values of independent draws: shape (samples, P), or (samples, P, outputs).

    A longer run with the same seed starts with the same draws. `method="weights"` draws every
    weight instead of sampling in function space; the law is the same. The other options are those
    of `measure`.

    Examples:
        >>> import nnft
        >>> nnft.sample(nnft.nn.mlp([50], "relu"), [[1.0, 2.0], [0.0, 1.0]], samples=100).shape
        (100, 2)
    """
    ensemble, x = with_method(ensemble, method).accept(x, dtype)
    ensemble, prepared = ensemble.prepared(x)
    cost = ensemble.cost(prepared.shape)._replace(kept=len(x))
    draws = collect(ensemble.draw, prepared, cost, samples=samples, seed=seed, memory=memory)
    return draws[..., 0] if draws.shape[2:] == (1,) else draws


@long_job("memory")
def measure(
    ensemble: Ensemble,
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
    estimator: str = "auto",
    method: str = "auto",
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """Measure the connected correlator of the first output, without bias and with its error.

    Args:
        ensemble: A network or another `Ensemble`.
        x: The P inputs, of shape (P, features).
        order: From 1 to 8. The result has shape (P,)*order.
        samples: The number of draws; 10,000 unless a precision is given instead.
        seed: Equal seeds give equal draws.
        at: Chosen entries, as tuples of row numbers. The result then has shape (len(at),).
        rtol: Sample until every error is at most `atol + rtol * abs(value)`.
        atol: See `rtol`. Needed when some entries are zero.
        max_samples: Where a run to a precision gives up, with a `PrecisionWarning`.
        normalize: Divide by the measured standard deviation at each index. At order 4 and one
            input that is the excess kurtosis. Such a ratio has a bias of order 1/samples.
        estimator: "conditional" integrates a Gaussian read-out exactly, and "plain" uses function
            values. "auto" takes the first wherever it is valid.
        method: "auto" for the fastest exact sampler, or "weights" for explicit weights.
        dtype: The precision of the draws. Statistics are always kept in float64.
        memory: The budget for working memory, which does not grow with `samples`.
        executor: A `concurrent.futures` executor or a Dask `Client`. The result is the same.
        checkpoint: A file that keeps the work. The same call continues it, and more `samples` or
            a finer precision extend it.

    Returns:
        The cumulant κ(f(x₁), …, f(xₙ)) over draws f, for every choice of `order` rows of `x`.

    Examples:
        One hidden ReLU layer of width n has the excess kurtosis 15/n:

        >>> import nnft
        >>> net = nnft.nn.mlp([50], "relu", sigma_w=1.4, sigma_b=0.0)
        >>> found = nnft.measure(net, [[1.0, 2.0]], order=4, normalize=True, rtol=0.01)
        >>> print(f"{found.value.item():.1f}")
        0.3
    """
    if getattr(ensemble, "measures_itself", False):  # its draws are complex, or need a chain
        return ensemble.measure(  # type: ignore[attr-defined]
            x,
            order,
            samples,
            seed,
            at=at,
            rtol=rtol,
            atol=atol,
            max_samples=max_samples,
            normalize=normalize,
            estimator=estimator,
            method=method,
            dtype=dtype,
            memory=memory,
        )
    ensemble, x = with_method(ensemble, method).accept(x, dtype)
    order = _checks.integer("order", order, 1, MAX_ORDER)
    normalize = _checks.flag("normalize", normalize)
    estimator = _checks.choice("estimator", estimator, ("auto", "conditional", "plain"))
    if estimator == "conditional" and order % 2:
        raise InputError(
            f"The conditional estimator covers even orders, but `order` is {order}. Odd orders "
            "vanish for a Gaussian read-out; use estimator='plain' to see that in the draws."
        )
    conditional = estimator == "conditional" or (
        estimator == "auto" and ensemble.conditionally_gaussian and order % 2 == 0
    )
    precision = Precision.asked(rtol, atol, samples)
    max_samples = _checks.integer("max_samples", max_samples, MIN_SAMPLES)
    samples = _checks.integer(
        "samples", _DEFAULT_SAMPLES if samples is None else samples, MIN_SAMPLES
    )

    entries, layout = _choose_entries(len(x), order, at, conditional, memory)
    if ensemble.pointwise:
        used, places = np.unique(entries, return_inverse=True)
        x, entries = x[used], places.reshape(entries.shape)
    points = len(x)
    zero_input = np.count_nonzero(x.reshape(points, -1)[: entries.max() + 1], axis=1) == 0
    ensemble, x = ensemble.prepared(x)
    draw = ensemble.draw_kernel if conditional else ensemble.draw
    cost = ensemble.cost(x.shape)._replace(kept=points**2 if conditional else points)
    drawer = Drawer(draw, x, cost, seed, memory)

    draws = drawer if conditional else partial(_first_output, drawer, points)
    record, tally = section("measure", draw, x, seed, entries), Tally(entries, conditional)
    pilot_size = min(max(drawer.batch, 4), MIN_SAMPLES)
    accumulator = Accumulator(tally, draws, drawer.per_call, pilot_size, record)

    def estimate_from(count: int) -> Estimate:
        totals = accumulator.extend(count, drawer.workers, in_rounds=precision is not None)
        found = tally.estimate(totals, layout, normalize, zero_input, ensemble.method, seed)
        events = ensemble.has_events
        return unbounded_where_constant(found, events) if np.any(events) else found

    if precision is None:
        result = estimate_from(samples)
    else:
        first = max(_FIRST_ROUND, accumulator.round_under_way)
        result = sample_to_precision(estimate_from, precision, first, max_samples)
    if not np.all(result.reliable):
        _warn_heavy_tails(result)
    return result


def _first_output(drawer: Drawer, points: int, numbers: np.ndarray) -> np.ndarray:
    return drawer(numbers).reshape(len(numbers), points, -1)[..., 0]


def cumulants(
    draws: ArrayLike,
    order: int,
    *,
    at: Entries | None = None,
    conditional: bool = False,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
) -> Estimate:
    """As `measure`, from independent draws that you already have. Check `.reliable` yourself.

    `draws` holds function values of shape (samples, P) or, if `conditional`, sampled kernels of
    shape (samples, P, P).
    """
    draws = _checks.inputs("draws", draws)
    order = _checks.integer("order", order, 1, MAX_ORDER)
    conditional = _checks.flag("conditional", conditional)
    normalize, points = _checks.flag("normalize", normalize), draws.shape[1]
    if draws.shape[1:] != ((points, points) if conditional else (points,)) or (
        conditional and order % 2
    ):
        raise InputError(
            f"Got draws of shape {draws.shape} for order {order}. Pass shape (samples, P), or "
            "shape (samples, P, P) with conditional=True and an even order."
        )
    _checks.integer("len(draws)", len(draws), MIN_SAMPLES)
    entries, layout = _choose_entries(points, order, at, conditional, memory)
    tally = Tally(entries, conditional)
    pilot_size = min(len(draws), _FIRST_ROUND)
    accumulator = Accumulator(tally, draws.__getitem__, len(draws), pilot_size, Section())
    totals, anywhere = accumulator.extend(len(draws), 1, local=True), np.ones(tally.points, bool)
    return tally.estimate(totals, layout, normalize, anywhere, method="given", seed=None)


def mean(draws: ArrayLike) -> Estimate:
    """The mean over the first axis of independent draws, of any shape.

    Examples:
        >>> import numpy as np
        >>> from nnft import sampling
        >>> print(sampling.mean(np.random.default_rng(0).normal(2.0, 1.0, size=10_000)))
        2.0063(92)
    """
    draws = np.atleast_1d(_checks.array("draws", draws))
    _checks.integer("len(draws)", len(draws), MIN_SAMPLES)
    flat = cumulants(draws.reshape(len(draws), -1), 1)
    return replace(flat[np.arange(len(flat)).reshape(draws.shape[1:])], estimator="mean")


def _choose_entries(
    points: int, order: int, at: Entries | None, conditional: bool, memory: Memory
) -> tuple[np.ndarray, np.ndarray]:
    """The entries to estimate, and the layout that arranges them into the result."""
    degree = order // 2 if conditional else order
    # A conditional entry is a sum over its (order − 1)!! pairings.
    terms = math.prod(range(1, order, 2)) if conditional else 1
    bytes_per_entry = 8 * (BLOCKS + 4 * terms * (order + 2**degree))
    variables = packed_size(points, 2) if conditional else points
    all_sums = packed_size(variables + 1, degree)
    if at is None:
        size = 8 * BLOCKS * all_sums + bytes_per_entry * packed_size(points, order)
        _memory.tensor_fits(order, points, size + 25 * points**order, memory)
        return packed_entries(points, order), packed_layout(points, order)
    entries = _checks.entries(at, order, points)
    sums = min(all_sums, len(entries) * terms * 2**degree)
    size = 8 * BLOCKS * sums + bytes_per_entry * len(entries)
    _memory.within_budget(f"Measuring {len(entries):,} entries", size, memory, "Shorten `at`")
    return entries, np.arange(len(entries))


def _warn_heavy_tails(result: Estimate) -> None:
    _checks.warn(
        f"Heavy tails: a few of the {result.samples:,} draws dominate "
        f"{np.count_nonzero(~result.reliable)} of {result.reliable.size} entries, so their errors "
        "are widened, to infinity where the draws give no bound (see `.reliable`). This happens "
        "at high orders and when depth nears width. Use more samples, a lower order or more width.",
        HeavyTailWarning,
    )
