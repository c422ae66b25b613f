"""Averages over Markov chains: effective sample size, R̂ and errors that allow for memory.

This is NumPy because a run is diagnosed at many lengths, and JAX would compile for each of them.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError
from nnft.sampling._estimate import BLOCKS, Estimate, from_deviations

MIN_STEPS = 16
LARGEST_R_HAT = 1.05
FEWEST_EFFECTIVE = 4 * BLOCKS
_FEWEST_EVENTS = 4
_MOST_BINS = 512


def chain_mean(history: ArrayLike, *, method: str = "given", seed: int | None = None) -> Estimate:
    """The mean of a history of shape (chains, steps, …), with its effective sample size and R̂.

    The jackknife blocks are 64 unbroken stretches. Their scatter is scaled up by what neighbouring
    stretches share. An entry is reliable if R̂ ≤ 1.05 and it has 256 effective samples.
    """
    history = _checks.array("history", history)
    if history.ndim < 2 or history.shape[1] < MIN_STEPS or history[..., :1].size == 0:
        raise InputError(
            f"`history` must have shape (chains, steps, …), with at least {MIN_STEPS} steps, but "
            f"has shape {history.shape}."
        )
    chains, steps, *shape = history.shape
    count = chains * steps
    if count < BLOCKS:
        raise InputError(f"`history` must hold at least {BLOCKS} records.")
    value = history.mean((0, 1))
    centred = (history - value).reshape(chains, steps, -1)
    size = np.abs(centred).max((0, 1))
    constant = size <= 1e-12 * np.abs(value).ravel()
    centred /= np.where(constant, np.inf, size)
    effective, r_hat = diagnose(centred)

    flat = centred.reshape(count, -1)
    sums = np.add.reduceat(flat, np.arange(BLOCKS) * count // BLOCKS)
    overlap = BLOCKS / effective
    widening = (1 + overlap + overlap**2) ** 0.25 * (1 - 1 / BLOCKS) ** -0.5
    squares = np.square(flat, out=flat)
    # A handful of rare events, such as vortices in the cold, says little about their rate.
    eventful = squares.sum(0) ** 2 >= _FEWEST_EVENTS * np.einsum("ij,ij->j", squares, squares)
    reliable = constant | ((r_hat <= LARGEST_R_HAT) & (effective >= FEWEST_EFFECTIVE) & eventful)
    deviations = (sums * (size * widening / count)).reshape(BLOCKS, *shape)
    return replace(
        from_deviations(
            np.asarray(value), deviations, reliable.reshape(shape), count, "chain", method, seed
        ),
        effective_samples=effective.reshape(shape)[()],
        r_hat=r_hat.reshape(shape)[()],
    )


def diagnose(history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The effective sample size and R̂ for each column of (chains, steps, columns).

    Each chain is cut in two, so that a drift counts as disagreement. The autocorrelation is summed
    over Geyer's initial monotone sequence, after binning long chains.
    """
    chains, steps, columns = history.shape
    width = -(-steps // (2 * _MOST_BINS))
    bins = steps // (2 * width)
    halves = history[:, -2 * bins * width :].reshape(2 * chains, bins * width, columns)
    binned = halves.reshape(2 * chains, bins, width, columns).mean(2)
    means = binned.mean(1, keepdims=True)
    within, between = halves.var(1, ddof=1).mean(0), means[:, 0].var(0, ddof=1)
    variance = within * (1 - 1 / (bins * width)) + between

    power = (np.abs(np.fft.rfft(binned - means, 2 * bins, axis=1)) ** 2).mean(0)
    covariance = np.fft.irfft(power, axis=0)[: bins - bins % 2] / bins
    total = covariance[0] + between
    lagged = covariance + between - covariance[0] / (bins - 1)
    lagged[0] = total
    pairs = np.minimum.accumulate(np.maximum(lagged[::2] + lagged[1::2], 0))
    # The floor limits what anticorrelated chains may claim.
    spread = np.maximum(2 * pairs.sum(0) - total, total / np.log10(2 * chains * bins))
    with np.errstate(divide="ignore", invalid="ignore"):
        effective = np.where(spread > 0, 2 * chains * bins * variance / spread, chains * steps)
        return effective, np.where(variance > 0, np.sqrt(variance / within), 1)
