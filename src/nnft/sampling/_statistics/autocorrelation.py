"""Averages over Markov chains: effective sample size, R̂ and errors that allow for memory.

This is NumPy because a run is diagnosed at many lengths, and JAX would compile for each of them.
The tests of convergence are those of Vehtari et al. (2021), as ArviZ applies them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError
from nnft.sampling._statistics.estimate import BLOCKS, Estimate, from_deviations

MIN_STEPS = 16
LARGEST_R_HAT = 1.01
FEWEST_EFFECTIVE = 4 * BLOCKS
_FEWEST_PER_CHAIN, _FEWEST_CHAINS = 100, 4
_TAIL_QUANTILES = 0.05, 0.95
_FEWEST_EVENTS = 4
_MOST_BINS = 512
_NUMBERS_AT_ONCE = 2**18


class ChainMean(NamedTuple):
    """An average over chains, and why its error may not hold."""

    estimate: Estimate
    slowness: str | None
    """How its worst entry shows that the chains have not mixed, if one does."""


def chain_mean(history: ArrayLike, *, method: str = "given", seed: int | None = None) -> Estimate:
    """The mean of a history of shape (chains, steps, …), with its effective sample size and R̂.

    The jackknife blocks are 64 unbroken stretches. Their scatter is scaled up by what neighbouring
    stretches share. R̂ is the larger of the rank-normalised and the folded one. An entry is reliable
    if R̂ ≤ 1.01, and its bulk and both tails have 100 effective samples per chain and 400 in all.
    """
    return diagnosed_mean(history, method, seed).estimate


def diagnosed_mean(
    history: ArrayLike, method: str, seed: int | None, ranked: bool = True
) -> ChainMean:
    """Without the slower `ranked` tests, it can only tell that a run must go on."""
    # NumPy's sums follow the layout in memory, which must not reach the last digits.
    history = np.asarray(_checks.array("history", history), order="C")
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
    effective = chain_diagnostics(centred)[0]
    r_hat, ranked_effective = np.ones(len(size)), np.full(len(size), np.inf)
    varying, columns = np.flatnonzero(~constant), history.reshape(chains, steps, -1)
    if ranked and len(varying):
        scores = _normal_scores(2 * chains * (steps // 2))
        at_once = max(_NUMBERS_AT_ONCE // count, 1)
        for chosen in np.split(varying, range(at_once, len(varying), at_once)):
            by_column = np.array([columns[..., column] for column in chosen])
            r_hat[chosen], ranked_effective[chosen] = _rank_diagnostics(by_column, scores)
    needed = _FEWEST_PER_CHAIN * max(chains, _FEWEST_CHAINS)
    mixed = (r_hat <= LARGEST_R_HAT) & (ranked_effective >= needed)
    mixed &= constant | (effective >= FEWEST_EFFECTIVE)

    flat = centred.reshape(count, -1)
    sums = np.add.reduceat(flat, np.arange(BLOCKS) * count // BLOCKS)
    overlap = BLOCKS / effective
    widening = (1 + overlap + overlap**2) ** 0.25 * (1 - 1 / BLOCKS) ** -0.5
    squares = np.square(flat, out=flat)
    # A handful of rare events, such as vortices in the cold, says little about their rate.
    eventful = squares.sum(0) ** 2 >= _FEWEST_EVENTS * np.einsum("ij,ij->j", squares, squares)
    reliable = mixed & eventful
    deviations = (sums * (size * widening / count)).reshape(BLOCKS, *shape)
    estimate = replace(
        from_deviations(
            np.asarray(value), deviations, reliable.reshape(shape), count, "chain", method, seed
        ),
        effective_samples=effective.reshape(shape)[()],
        r_hat=r_hat.reshape(shape)[()],
    )
    if mixed.all():
        return ChainMean(estimate, None)
    fewest = np.minimum(ranked_effective, effective)[~mixed].min()
    return ChainMean(
        estimate,
        f"R̂ = {r_hat.max():.3f} and {fewest:.0f} effective samples, where at most {LARGEST_R_HAT} "
        f"and at least {needed} are needed",
    )


def _normal_scores(count: int) -> np.ndarray:
    """Φ⁻¹((rank − 3/8)/(count + 1/4)) for the ranks 1, 1½, 2, … count."""
    lower = scipy.special.ndtri((np.arange(2, count + 2) / 2 - 3 / 8) / (count + 1 / 4))
    return np.concatenate([lower, -lower[-2::-1]])


def _rank_diagnostics(history: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R̂, and the smallest effective size of the bulk and the tails, for (columns, chains, steps).

    Ranks see through heavy tails. Those of the distance from the median see chains that share a
    centre but not a spread, such as frozen ones.
    """
    columns, chains, steps = history.shape
    half = steps // 2
    if steps % 2:
        history = np.delete(history, half, 2)
    draws = history.reshape(columns, -1)
    order = np.argsort(draws, axis=1)
    rising = np.take_along_axis(draws, order, 1)
    count = draws.shape[1]
    bulk, folded = np.empty((2, columns, count))
    for column, (places, values) in enumerate(zip(order, rising, strict=True)):
        bulk[column, places] = _scored(values, scores)
        distances = np.abs(values - (values[count // 2 - 1] + values[count // 2]) / 2)
        outwards = np.argsort(distances, kind="stable")  # two runs, which it merges
        folded[column, places[outwards]] = _scored(distances[outwards], scores)
    tails = [draws <= rising[:, [int(share * (count - 1))]] for share in _TAIL_QUANTILES]
    sizes = [
        chain_diagnostics(np.moveaxis(series.reshape(columns, chains, -1), 0, 2))[0]
        for series in (bulk, *tails)
    ]
    r_hats = [_r_hat(series.reshape(columns, 2 * chains, half)) for series in (bulk, folded)]
    return np.max(r_hats, 0), np.min(sizes, 0)


def _scored(rising: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The normal scores of sorted values. Equal values share their mean rank."""
    edges = np.flatnonzero(np.concatenate([[True], rising[1:] != rising[:-1], [True]]))
    return np.repeat(scores[edges[:-1] + edges[1:] - 1], np.diff(edges))


def _r_hat(halves: np.ndarray) -> np.ndarray:
    """R̂² = (n − 1)/n + Var(means)/mean(variances), for (columns, half chains, n)."""
    within, between = halves.var(2, ddof=1).mean(1), halves.mean(2).var(1, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = np.sqrt(1 - 1 / halves.shape[2] + between / within)
    return np.where(np.ptp(halves, axis=(1, 2)) > 0, r_hat, 1)


def chain_diagnostics(history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The effective sample size and R̂ for each column of (chains, steps, columns).

    Each chain is cut in two, so that a drift counts as disagreement. The autocorrelation is summed
    over the initial monotone sequence of Geyer (1992), after binning long chains:

        effective = draws / (1 + 2 Σₜ ρₜ),    R̂² = pooled variance / variance within chains.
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
    first_dropped = np.take_along_axis(lagged[::2], pairs.argmin(0)[None], 0)[0]
    last_lag = np.where(pairs[-1] > 0, 0, np.maximum(first_dropped, 0))
    # The floor limits what anticorrelated chains may claim.
    spread = np.maximum(2 * pairs.sum(0) - total + last_lag, total / np.log10(2 * chains * bins))
    with np.errstate(divide="ignore", invalid="ignore"):
        effective = np.where(spread > 0, 2 * chains * bins * variance / spread, chains * steps)
        return effective, np.where(variance > 0, np.sqrt(variance / within), 1)
