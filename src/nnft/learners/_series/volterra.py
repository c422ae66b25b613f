"""The whole Volterra series of a learner with few labels, as packed symmetric tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, _memory, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.algebra.combinatorics.symmetric_tensors import packed_layout
from nnft.algebra.series.monomials import Monomials, monomials
from nnft.errors import InputError, NumericalError, TooLargeError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, accept
from nnft.learners._series.rays import taylor_sum

_FEWER = "Use `restrict` for a subspace of the labels, `series` for one direction, or a lower order"
_WORST_CONDITION = 1e12


@dataclass(frozen=True, eq=False, repr=False)
class Volterra:
    """f(y) = Σ K_n·(y − base)ⁿ/n!, cut at `order`. Get one from `volterra` or `from_tensors`.

    Examples:
        With A = y + y² and B = u², the third derivative of B∘A is 12.

        >>> from nnft import learners
        >>> inner = learners.Volterra.from_tensors([0, 1, 2, 0])
        >>> outer = learners.Volterra.from_tensors([0, 0, 2, 0])
        >>> outer.after(inner).tensor(3).item()
        12.0
    """

    coefficients: Float[np.ndarray, "monomials M"]
    """K_α/α!, in the order of `basis.exponents`."""
    base: np.ndarray
    order: int

    def __post_init__(self) -> None:
        order, base = arguments.order(self.order, 0), arguments.vector("base", self.base)
        coefficients = _checks.array("coefficients", self.coefficients).copy()
        if coefficients.ndim != 2 or len(coefficients) != math.comb(len(base) + order, order):
            raise InputError(
                "`coefficients` needs a row for each monomial of `base` up to `order`. Use "
                "`Volterra.from_tensors`, or `volterra`."
            )
        for name, value in ("order", order), ("base", base), ("coefficients", coefficients):
            object.__setattr__(self, name, value)

    @classmethod
    def from_tensors(cls, tensors: Sequence[ArrayLike], base: ArrayLike = 0.0) -> "Volterra":
        """From K_0, K_1, …, each of shape (outputs, labels, …), or numbers for a single label."""
        found = [
            arguments.finite_copy("tensors", tensor)
            for tensor in arguments.listed("tensors", tensors)
        ]
        found = [k.reshape((1,) * (n + 1)) if k.ndim == 0 else k for n, k in enumerate(found)]
        shape = found[1].shape if len(found) > 1 else ()
        if len(shape) != 2 or any(
            k.shape != shape[:1] + shape[1:] * n for n, k in enumerate(found)
        ):
            raise InputError("`tensors` must be K_0, K_1, …, of shapes (M,), (M, N), (M, N, N), ….")
        basis = basis_for(shape[1], len(found) - 1, shape[0])
        coefficients = np.zeros((basis.size, shape[0]))
        coefficients[0] = found[0]
        for n, tensor in enumerate(found[1:], 1):
            places = basis.starts[n] + packed_layout(shape[1], n).ravel()
            np.add.at(coefficients, places, tensor.reshape(shape[0], -1).T / math.factorial(n))
        return cls(coefficients, arguments.vector("base", base, shape[1]), len(found) - 1)

    def __repr__(self) -> str:
        return f"Volterra(labels={self.labels}, outputs={self.outputs}, order={self.order})"

    @property
    def labels(self) -> int:
        """How many labels it takes."""
        return len(self.base)

    @property
    def outputs(self) -> int:
        """How many predictions it makes."""
        return self.coefficients.shape[1]

    @property
    def basis(self) -> Monomials:
        """The monomials that the rows of `coefficients` multiply."""
        return monomials(self.labels, self.order)

    def packed(self, n: int) -> np.ndarray:
        """K_α for |α| = n, shape (outputs, entries): one for each sorted tuple of labels."""
        here = self.basis.of_degree(_checks.integer("n", n, 0, self.order))
        return self.coefficients[here].T * self.basis.factorials[here]

    def tensor(self, n: int, memory: Memory = DEFAULT_MEMORY) -> np.ndarray:
        """The whole K_n, shape (outputs, labels, …)."""
        packed, n = self.packed(n), int(n)
        size = 8 * (self.outputs + 1) * self.labels**n
        _memory.within_budget(f"The whole tensor K_{n}", size, memory, "Use `packed`")
        return packed[:, packed_layout(self.labels, n)] if n else packed[:, 0]

    def unfolding(self, n: int) -> np.ndarray:
        """A packed matrix with the norm and singular values of K_n as outputs × labelsⁿ."""
        return self.packed(n) * np.sqrt(self.basis.multiplicities(int(n)))

    def norm(self, n: int) -> float:
        """The Frobenius norm of the whole K_n."""
        return float(np.linalg.norm(self.unfolding(n)))

    def along(self, direction: ArrayLike) -> np.ndarray:
        """c_0 … c_order, as from `series`."""
        powers = self.basis.values(arguments.vector("direction", direction, self.labels))
        return np.add.reduceat(powers[:, None] * self.coefficients, self.basis.starts[:-1])

    def __call__(self, y: ArrayLike) -> np.ndarray:
        """The sum as an approximation to the learner: refused beyond its radius of convergence."""
        return taylor_sum(self.along(arguments.vector("y", y, self.labels) - self.base))

    def polynomial(self, y: ArrayLike) -> np.ndarray:
        """The sum as a polynomial in its own right, at any labels."""
        return self.along(arguments.vector("y", y, self.labels) - self.base).sum(0)

    def truncated(self, order: int) -> "Volterra":
        """Without the terms above `order`."""
        order = _checks.integer("order", order, 0, self.order)
        return Volterra(self.coefficients[: self.basis.starts[order + 1]], self.base, order)

    def scaled(self, factors: ArrayLike) -> "Volterra":
        """With K_n multiplied by factors[n]."""
        factors = arguments.finite_copy("factors", factors)
        if factors.shape != (self.order + 1,):
            raise InputError(f"Give one number for each order from 0 to {self.order}.")
        return replace(self, coefficients=self.coefficients * factors[self.basis.degrees, None])

    def centred(self) -> "Volterra":
        """f(base + y) − f(base), which fixes zero."""
        return replace(self.scaled([0] + [1] * self.order), base=np.zeros(self.labels))

    def divergence(self) -> "Volterra":
        """The series of tr J. Its `tensor(m)[0]` is the capacity tensor C_m = Σ_i K_{i i j…}."""
        if self.labels != self.outputs or not self.order:
            raise InputError("A trace needs one prediction for each label, and order 1 at least.")
        basis = self.basis
        # The coefficient of y^α in ∂f_i/∂y_i is α_i + 1 times that of y^α·y_i in f_i.
        own = self.coefficients[basis.raised, np.arange(self.labels)]
        traced = (own * (basis.exponents[: len(own)] + 1.0)).sum(1, keepdims=True)
        return Volterra(traced, self.base, self.order - 1)

    def after(self, inner: "Volterra") -> "Volterra":
        """self ∘ inner (Faà di Bruno). This series must be expanded about inner's value."""
        if checked_series(inner, "inner").outputs != self.labels:
            raise InputError(f"{inner} cannot feed {self}: outputs and labels differ in number.")
        value = inner.coefficients[0]
        if not np.allclose(self.base, value, 1e-9, 1e-12):
            raise InputError(
                "The outer series must be expanded about the inner one's value, which is up to "
                f"{np.abs(self.base - value).max():.3g} from its base. Pass base=inner.tensor(0)."
            )
        order = min(self.order, inner.order)
        lifted = carleman(inner.truncated(order).centred())
        return Volterra(lifted.T @ self.truncated(order).coefficients, inner.base, order)

    def inverse(self) -> "Volterra":
        """The labels as a series in the predictions, about f(base)."""
        linear = self.tensor(1)
        if self.labels != self.outputs or not np.linalg.cond(linear) < _WORST_CONDITION:
            raise NumericalError("K_1 is not invertible, so the series has no inverse.")
        lifted = carleman(self.centred())  # F(g)F(f) = 1 for the inverse g
        coefficients = np.linalg.solve(lifted.T, np.eye(len(lifted), self.labels, -1))
        coefficients[0] = self.base
        return Volterra(coefficients, self.coefficients[0], self.order)

    def log(self) -> "Volterra":
        """log f for each output: what inverting the K_n over set partitions gives."""
        value = self.coefficients[0]
        if not np.all(value > 0):
            raise InputError("The logarithm needs predictions above zero at the base point.")
        orders = np.arange(1, self.order + 1)
        outer = np.append(0, -((-1.0) ** orders) / orders)  # log(1 + u) = u − u²/2 + …
        relative = (self.centred().coefficients / value).T
        coefficients = np.column_stack([self.basis.substituted(outer, c) for c in relative])
        coefficients[0] = np.log(value)
        return replace(self, coefficients=coefficients)


def checked_series(series: Volterra, name: str = "series") -> Volterra:
    return _checks.instance(name, series, Volterra, "a Volterra, as from learners.volterra")


def basis_for(labels: int, order: int, outputs: int, memory: Memory = DEFAULT_MEMORY) -> Monomials:
    """The monomials of such a series, unless it would exceed the memory."""
    order = arguments.order(order)
    entries = math.comb(labels + order, order)
    size = 16 * entries * (outputs * (order + 1) + labels)
    if entries > 10**30:
        raise TooLargeError(f"`order` {order} in {labels:,} labels is beyond any memory. {_FEWER}.")
    what = (
        f"The series to order {order} in {labels:,} labels has {entries * outputs:,} entries "
        f"({_memory.format_bytes(8 * entries * outputs)}), and working it out"
    )
    size += Monomials.bytes_needed(labels, order)
    _memory.within_budget(what, size, memory, _FEWER)
    return monomials(labels, order)


@sampling.long_job(pure=arguments.PURE_CALL)
def volterra(
    learner: Learner,
    base: ArrayLike,
    order: int = 3,
    *,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Volterra:
    """The tensors K_0 … K_order, from one Taylor run for each packed entry.

    For multi-indices α and β, polarisation gives K_α = Σ_{β≤α} (−1)^(|α|−|β|) binom(α, β) c_|α|(β),
    where c_n(β) is the nth coefficient along the direction β.

    Args:
        learner: A learner written in JAX, with a few labels. `restrict` makes one.
        base: The labels to expand about.
        order: The highest order.
        memory: The budget for the tensors.
        executor: Where the trainings run: a `concurrent.futures` executor or a Dask client.
        checkpoint: A file that keeps them, so that a rerun continues.

    Examples:
        >>> from nnft import learners
        >>> product = learners.Learner(lambda y: y[0] * y[1])
        >>> learners.volterra(product, [0.0, 0.0], order=2).tensor(2)[0].tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    base = accept(learner, "base", base)
    order = basis_for(len(base), order, 1, memory).order
    basis = basis_for(len(base), order, len(learner(base)), memory)
    terms = learner.expand(base, basis.exponents.astype(float), order)
    beta, rest, alpha = basis.pairs
    weights = (-1.0) ** basis.degrees[rest] / (basis.factorials[beta] * basis.factorials[rest])
    places = alpha, beta * (order + 1) + basis.degrees[alpha]
    polarise = scipy.sparse.csr_array(
        (weights, places), shape=(basis.size, basis.size * (order + 1))
    )
    return Volterra(polarise @ terms.reshape(-1, terms.shape[2]), base, order)


def carleman(series: Volterra, memory: Memory = DEFAULT_MEMORY) -> np.ndarray:
    """F[α, β], the coefficient of (y − base)^β in f(y)^α.

    For `centred()` series it is block upper triangular, and F(g∘f) = F(g)F(f).
    """
    rows = math.comb(checked_series(series).outputs + series.order, series.order)
    what = f"The Carleman matrix, {rows:,} × {series.basis.size:,},"
    _memory.within_budget(what, 24 * rows * series.basis.size, memory, _FEWER)
    return series.basis.powers(series.coefficients)
