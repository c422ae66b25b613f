"""Unbiased joint cumulants (k-statistics) from power sums, which merge by addition.

With S_B the sum over n draws of the product of the variables in B, the k-statistic is

    k(x₁, …, xᵣ) = Σ_π w(π, n) Π_{B ∈ π} S_B,

where π runs over the set partitions of the variables, and w depends on the sizes of its blocks.
"""

from itertools import combinations

import numpy as np

from nnft.algebra.combinatorics.cumulants import k_statistic_weight
from nnft.algebra.combinatorics.partitions import set_partitions
from nnft.algebra.combinatorics.symmetric_tensors import unique_rows

# One matrix product of all half-monomials beats separate products up to this much waste.
_TOLERATED_WASTE = 32


def jackknife_totals(sums: np.ndarray) -> np.ndarray:
    """From each block's sums: row 0 has all the blocks, and row b + 1 all but block b."""
    totals = np.empty((len(sums) + 1, *sums.shape[1:]), sums.dtype)
    totals[0] = sums.sum(axis=0)
    np.subtract(totals[0], sums, out=totals[1:])
    return totals


class PowerSums:
    """The power sums that given joint cumulants need, and the cumulants from those sums."""

    def __init__(self, cumulants: np.ndarray) -> None:
        """`cumulants` has shape (count, order); each sorted row names the variables of one."""
        self.order = cumulants.shape[1]
        self._halves: list[_Halves] = []
        self._columns: dict[tuple[int, ...], np.ndarray] = {}
        self.size = 0
        for degree in range(1, self.order + 1):
            blocks = list(combinations(range(self.order), degree))
            monomials, places = unique_rows(cumulants[:, blocks].reshape(-1, degree))
            for block, column in zip(blocks, places.reshape(-1, len(blocks)).T, strict=True):
                self._columns[block] = column + self.size
            self._halves.append(_Halves(monomials))
            self.size += len(monomials)
        self.numbers_per_draw = max(halves.numbers_per_draw for halves in self._halves)

    def of(self, values: np.ndarray) -> np.ndarray:
        """Sums of shape (blocks, size) from values of shape (blocks, variables, draws)."""
        return np.concatenate([halves.sums(values) for halves in self._halves], axis=1)

    def cumulants(self, sums: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The cumulants numbered `rows`, from the blocks' sums and sizes, as `jackknife_totals`."""
        counts = jackknife_totals(counts)
        factors = {
            block: jackknife_totals(sums.take(columns[rows], axis=1))
            for block, columns in self._columns.items()
        }
        by_shape: dict[tuple[int, ...], np.ndarray] = {}
        for partition in set_partitions(self.order):
            product = factors[partition[0]]
            for block in partition[1:]:
                product = product * factors[block]
            shape = tuple(sorted(map(len, partition)))
            by_shape[shape] = by_shape.get(shape, 0) + product
        total = np.zeros((len(counts), len(rows)))
        for shape, products in by_shape.items():
            weights = {n: k_statistic_weight(shape, n) for n in set(counts.tolist())}
            total += np.array([weights[n] for n in counts.tolist()])[:, None] * products
        return total


class _Halves:
    """Monomials of one degree, each split into two halves so that its sum is a dot product."""

    def __init__(self, monomials: np.ndarray) -> None:
        middle = monomials.shape[1] // 2
        self.left, self.left_place = unique_rows(monomials[:, :middle])
        self.right, self.right_place = unique_rows(monomials[:, middle:])
        self.dense = len(self.left) * len(self.right) <= _TOLERATED_WASTE * len(monomials)
        self.numbers_per_draw = len(self.left) + len(self.right) if self.dense else len(monomials)

    def sums(self, values: np.ndarray) -> np.ndarray:
        left, right = (values[:, half].prod(axis=2) for half in (self.left, self.right))
        if self.dense:
            return (left @ right.mT)[:, self.left_place, self.right_place]
        return np.vecdot(left[:, self.left_place], right[:, self.right_place])
