"""Running Markov chains: warm-up with tuning, then records until they have converged."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnft import _checks, _memory
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import ConvergenceWarning, InputError
from nnft.jobs.entry import long_job
from nnft.jobs.hardware import hardware
from nnft.jobs.scope import Executor
from nnft.sampling._chains.chain import Chain, Observables
from nnft.sampling._chains.chain_run import ChainRun
from nnft.sampling._chains.walkers import Walkers, join
from nnft.sampling._precision import Precision, needed_growth, warn_gave_up
from nnft.sampling._statistics.autocorrelation import (
    MIN_STEPS,
    ChainMean,
    chain_diagnostics,
    diagnosed_mean,
)
from nnft.sampling._statistics.estimate import BLOCKS

_FIRST_STEPS = 512
_FIRST_WINDOWS = (MIN_STEPS, MIN_STEPS, 32, 32)
_MOST_WARMUP = 4096
_SETTLED_R_HAT = 1.1


@long_job("steps", "max_steps", "memory")
def run_chains(
    chain: Chain,
    steps: int | None = None,
    seed: int = 0,
    *,
    chains: int | None = None,
    warmup: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    observables: Observables | None = None,
    keep: int = 1,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> ChainRun:
    """Run independent chains and average over them. If they do not converge, it warns.

    Args:
        chain: The moves and the observables.
        steps: Records per chain. Left out, the run goes on until it has converged.
        seed: Equal seeds give equal runs, on any number of cores.
        chains: Left out, from 8 for large states to 64 for small ones.
        warmup: Steps that tune the moves and are then dropped. Left out, windows double until
            the chains agree within one, up to about 4,096 steps.
        rtol: Also go on until the main observable's error is at most `atol + rtol * abs(value)`.
        atol: See `rtol`.
        max_steps: Where a run without `steps` gives up: 16,384, or 10⁶ with a precision.
        observables: Names and JAX functions of one configuration, each returning a real array.
        keep: Configurations to keep from each chain, evenly spaced. More than one needs `steps`.
        memory: The budget for the records and the kept configurations.
        executor: As for `measure`. Many workers need many `chains`.
        checkpoint: As for `measure`. More `steps` extend the run.

    Examples:
        >>> from nnft import fields, sampling
        >>> run = sampling.run_chains(fields.XY(size=4, stiffness=2.0))
        >>> print(f"{run.helicity.value:.1f}")  # spin waves give about stiffness − ¼
        1.7
    """
    seed, keep = _checks.seed(seed), _checks.integer("keep", keep)
    precision = Precision.asked(rtol, atol, steps, "steps")
    _checks.instance("chain", chain, Chain, "a sampling.Chain")
    if chains is None:
        fitting = hardware().chain_numbers // (2 * chain.size)
        chains = 2 ** int(np.log2(np.clip(fitting, 8, BLOCKS)))
    chains = _checks.integer("chains", chains, 2, 2**16)
    fewest = max(MIN_STEPS, -(-BLOCKS // chains))
    limit = (10**6 if precision else 2**14) if max_steps is None else max_steps
    limit = _checks.integer("max_steps", limit, fewest)
    if steps is not None:
        limit = steps = _checks.integer("steps", steps, max(fewest, keep))
    elif keep > 1:
        raise InputError("`keep` spaces configurations evenly over the run, so it needs `steps`.")
    if warmup is not None:
        warmup = _checks.integer("warmup", warmup, MIN_STEPS, 10**7)
    what = f"Running {chains} chains of {chain.size:,} numbers and keeping {keep:,} of each"
    size = 8 * chains * chain.size * (32 + 3 * keep)
    _memory.within_budget(what, size, memory, "Use a smaller system, fewer `chains` or less `keep`")

    walkers = Walkers(chain, chains, seed, {} if observables is None else observables, warmup)
    record_bytes = 4 * 8 * chains * walkers.numbers_per_record  # the diagnosis makes copies
    target = steps or min(_FIRST_STEPS, limit)
    what, remedy = f"Recording {target:,} steps", "Use fewer `steps` or smaller observables"
    _memory.within_budget(what, record_bytes * target, memory, remedy)
    limit = min(limit, _memory.memory_bytes(memory) // record_bytes)
    warmup = _warm_up(walkers, warmup)
    parts, ends, done = [], [], 0
    while True:
        for stop in np.arange(1, keep + 1) * target // keep:
            parts.append(walkers.advance(int(stop) - done, "Running chains"))
            done = int(stop)
            ends.append(warmup + done)
        moves, history = (join(kind, 1) for kind in zip(*parts, strict=True))
        parts = [(moves, history)]
        shortfall = 0.0
        if precision:
            main = diagnosed_mean(history[chain.primary], chain.method, seed, ranked=False).estimate
            shortfall = precision.ratios(main).max()
        may_end = done >= limit or shortfall <= 1
        means = {n: diagnosed_mean(h, chain.method, seed, may_end) for n, h in history.items()}
        estimates = {name: mean.estimate for name, mean in means.items()}
        converged = all(np.all(estimate.reliable) for estimate in estimates.values())
        if done >= limit or (converged and shortfall <= 1):
            break
        growth = np.clip(needed_growth(shortfall), 1.15 if converged else 2, 8)
        target = min(math.ceil(done * growth), limit)

    details: dict[str, Any] = {"chains": chains, "steps": done, "warmup": warmup, "seed": seed}
    details |= dict(walkers.chain.settings()) | {name: float(m.mean()) for name, m in moves.items()}
    kept = walkers.configurations(ends[-keep:])
    estimates |= {n: e for n, e in walkers.chain.derived(estimates).items() if n not in estimates}
    if not converged:
        _warn_unconverged(means, done)
        # The observables share their chains, so a slow one puts all of them in doubt.
        if any(mean.slowness for mean in means.values()):
            doubted = {name: np.zeros(e.shape, bool)[()] for name, e in estimates.items()}
            estimates = {name: replace(e, reliable=doubted[name]) for name, e in estimates.items()}
    elif shortfall > 1:
        state = f"the error of {chain.primary} is still {shortfall:.3g} times the one requested"
        warn_gave_up(f"{done:,} steps", state, "Raise `max_steps`, `memory` or `rtol`.")
    return ChainRun(estimates, history, kept, details)


def _warm_up(walkers: Walkers, fixed: int | None) -> int:
    """Tune in growing windows, for `fixed` steps or until the chains agree. Gives the count."""
    done, window, windows = 0, 0, iter(_FIRST_WINDOWS)
    while True:
        window = next(windows, 2 * window)
        if fixed and done + 2 * window > fixed:
            window = fixed - done
        moves, records = walkers.advance(window, "Warming up")
        done += window
        columns = np.concatenate(
            [r.reshape(len(r), window, -1)[..., :1] for r in records.values()], 2
        )
        settled = (
            window > _FIRST_WINDOWS[-1] and chain_diagnostics(columns)[1].max() <= _SETTLED_R_HAT
        )
        last = done >= fixed if fixed else settled or done >= _MOST_WARMUP
        walkers.chain = walkers.chain.tuned(moves, records, bool(last))
        if last:
            return done


def _warn_unconverged(means: dict[str, ChainMean], steps: int) -> None:
    slow = [name for name, mean in means.items() if mean.slowness]
    if slow:
        name = max(slow, key=lambda name: np.asarray(means[name].estimate.r_hat).max())
        cause = f"{name} has {means[name].slowness}"
    else:
        name = next(name for name, mean in means.items() if not np.all(mean.estimate.reliable))
        cause = f"{name} rests on a few rare events"
    _checks.warn(
        f"The chains have not converged in {steps:,} steps: {cause}. The errors may be too small "
        "(see `.reliable`). Run more steps, or a longer warm-up.",
        ConvergenceWarning,
    )
