"""From draws to block power sums and extremes, of constant size, and from those to estimates."""

from typing import NamedTuple, TypedDict

import numpy as np

from nnft import _checks
from nnft.algebra.combinatorics.partitions import pairings
from nnft.algebra.combinatorics.symmetric_tensors import unique_rows
from nnft.jobs.runner import run
from nnft.sampling._statistics import tails
from nnft.sampling._statistics.estimate import BLOCKS, Estimate, root_sum_square
from nnft.sampling._statistics.power_sums import PowerSums, jackknife_totals

_NUMBERS_AT_ONCE = 2**21


class Part(NamedTuple):
    """What one chunk of draws adds to a tally."""

    blocks: slice
    counts: np.ndarray
    sums: np.ndarray
    extremes: np.ndarray


class Totals(TypedDict):
    """The running state of a measurement."""

    counts: np.ndarray
    sums: np.ndarray
    """By block. The last columns hold the first and second powers of each diagonal variable."""
    extremes: np.ndarray


def add(totals: Totals, part: Part) -> None:
    totals["counts"][part.blocks] += part.counts
    totals["sums"][part.blocks] += part.sums
    totals["extremes"] = tails.extremes(np.hstack([totals["extremes"], part.extremes]))


class Tally:
    """Estimates connected correlators from draws that arrive in chunks.

    The plain estimator takes k-statistics of the function values. For the conditional one, a draw f
    is a centred Gaussian given its sampled kernel G. By Wick's theorem and the law of total
    cumulance, the cumulants of f are then those of G, summed over the pairings of the indices:

        κ(f₁, f₂, f₃, f₄) = κ(G₁₂, G₃₄) + κ(G₁₃, G₂₄) + κ(G₁₄, G₂₃).

    The variables are the function's values, or the entries of G. A point's diagonal variable is its
    value, or G at that point.
    """

    def __init__(self, entries: np.ndarray, conditional: bool) -> None:
        """`entries` has shape (count, order); the order is even if `conditional`."""
        self.entries, self.conditional = np.sort(entries, axis=1), conditional
        self.points = points = int(entries.max()) + 1
        order = entries.shape[1]
        if conditional:
            slots = np.array(pairings(order))
            pairs = self.entries[:, slots[..., 0]] * points + self.entries[:, slots[..., 1]]
            terms, diagonal = np.sort(pairs, axis=-1), np.arange(points) * (points + 1)
        else:
            terms, diagonal = self.entries[:, None], np.arange(points)
        self._variables = np.union1d(terms, diagonal)
        self._diagonal = np.searchsorted(self._variables, diagonal)
        cumulants, places = unique_rows(terms.reshape(-1, terms.shape[-1]))
        self._terms: np.ndarray = places.reshape(terms.shape[:2])
        self.powers = PowerSums(np.searchsorted(self._variables, cumulants))
        self.numbers_per_draw = 3 * self.powers.numbers_per_draw + (
            points**2 if conditional else points
        )

    def empty(self) -> Totals:
        sums = np.zeros((BLOCKS, self.powers.size + 2 * self.points))
        return Totals(counts=np.zeros(BLOCKS, int), sums=sums, extremes=np.empty((self.points, 0)))

    def calibrate(self, pilot: np.ndarray) -> None:
        """Choose an origin and units from a few draws. They affect nothing but rounding."""
        values, self._rounding = self._select(pilot), 100 * np.finfo(pilot.dtype).eps
        size = np.abs(values[:, self._diagonal]).max(axis=0) ** (0.5 if self.conditional else 1)
        self._unit = np.where(size > 0, size, size.max() or 1)
        self._origin = np.median(values, axis=0)
        if self.conditional:
            self._scale = np.prod(self._unit[np.array(divmod(self._variables, self.points))], 0)
        else:
            self._scale = self._unit

    def _select(self, draws: np.ndarray) -> np.ndarray:
        used = draws[:, : self.points, : self.points] if self.conditional else draws
        return used.reshape(len(draws), -1)[:, self._variables].astype(float, copy=False)

    def summarise(self, draws: np.ndarray, blocks: slice) -> Part:
        """Reduce draws that cycle through `blocks`. Safe to call from any thread."""
        width = blocks.stop - blocks.start
        values = np.zeros((-(-len(draws) // width) * width, len(self._variables)))
        values[: len(draws)] = (self._select(draws) - self._origin) / self._scale
        extremes = tails.extremes(values[: len(draws), self._diagonal].T)
        values = np.ascontiguousarray(values.reshape(-1, width, values.shape[1]).transpose(1, 2, 0))
        diagonal = values[:, self._diagonal]
        with np.errstate(over="ignore", invalid="ignore"):
            sums = np.hstack(
                [self.powers.of(values), diagonal.sum(-1), np.vecdot(diagonal, diagonal)]
            )
        counts = (len(draws) - np.arange(width) + width - 1) // width
        return Part(blocks, counts, sums, extremes)

    def estimate(
        self,
        totals: Totals,
        layout: np.ndarray,
        normalize: bool,
        may_vanish: np.ndarray,
        method: str,
        seed: int | None,
    ) -> Estimate:
        """The entries, arranged by `layout`. `may_vanish` marks points where zero is expected."""
        mean, variance = self._diagonal_moments(totals)
        index = self._tail_index(totals, mean[0], may_vanish)
        value, error = (np.empty(len(self.entries)) for _ in range(2))
        deviations: np.ndarray = np.empty((BLOCKS, len(self.entries)))
        # The jackknife of B blocks: error² = (1 − 1/B) Σ (replica − value)².
        spread = (1 - 1 / np.count_nonzero(totals["counts"])) ** 0.5
        step = _NUMBERS_AT_ONCE // (BLOCKS * self._terms.shape[1] * 2**self.powers.order) + 1

        def fill(chunk: int) -> None:
            rows = slice(chunk * step, (chunk + 1) * step)
            with np.errstate(all="ignore"):
                replicas = self._replicas(totals, rows, variance if normalize else None)
                shares = (replicas[0] - replicas[1:]) * spread
                deviations[:, rows] = tails.widened(shares, index[rows])
            value[rows], error[rows] = replicas[0], root_sum_square(deviations[:, rows])

        for _ in run(fill, -(-len(self.entries) // step), "Estimating", local=True):
            pass
        return Estimate(
            value[layout],
            error[layout],
            int(totals["counts"].sum()),
            "conditional" if self.conditional else "plain",
            method,
            seed,
            reliable=(index <= tails.TRUSTED_INDEX)[layout],
            _packed_deviations=deviations,
            _layout=layout,
        )

    def _replicas(self, totals: Totals, rows: slice, variance: np.ndarray | None) -> np.ndarray:
        """Some entries, as `jackknife_totals` arranges them; normalised if `variance` is given."""
        terms, entries = self._terms[rows], self.entries[rows]
        replicas = self.powers.cumulants(totals["sums"], totals["counts"], terms.ravel())
        replicas = replicas.reshape(-1, *terms.shape).sum(-1)
        if self.powers.order == 1:
            replicas += self._mean_offset(entries)
        if variance is not None:
            return replicas * np.where(variance > 0, variance**-0.5, 0)[:, entries].prod(-1)
        units = self._unit[entries].prod(-1)
        if not np.isfinite(replicas[0] * units).all() or np.any(units < np.finfo(float).tiny):
            raise _checks.out_of_range()
        return replicas * units

    def _diagonal_moments(self, totals: Totals) -> tuple[np.ndarray, np.ndarray]:
        """Each point's mean variable, and the variance of the function there, in our units."""
        n = jackknife_totals(totals["counts"])[:, None]
        shifted, squares = np.hsplit(jackknife_totals(totals["sums"][:, self.powers.size :]) / n, 2)
        mean = shifted + (self._origin / self._scale)[self._diagonal]
        return mean, mean if self.conditional else (squares - shifted**2) * n / np.maximum(n - 1, 1)

    def _mean_offset(self, entries: np.ndarray) -> np.ndarray:
        """The first cumulant is the only one that moves with the origin."""
        variable = (
            entries[:, 0] * self.points + entries[:, 1] if self.conditional else entries[:, 0]
        )
        return (self._origin / self._scale)[np.searchsorted(self._variables, variable)]

    def _tail_index(self, totals: Totals, mean: np.ndarray, may_vanish: np.ndarray) -> np.ndarray:
        """For each entry, a bound on the tail index of the product that it averages."""
        extremes = totals["extremes"] + (self._origin / self._scale)[self._diagonal, None]
        index = tails.tail_index(extremes, mean, int(totals["counts"].sum()), self._rounding)
        # A narrow, deep ReLU network is dead in every draw, yet its mean is not zero.
        index[~extremes.any(axis=1) & ~may_vanish] = np.inf
        return index[self.entries].mean(axis=1) * self.powers.order
