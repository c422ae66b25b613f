"""A series under a distribution of labels: dressed kernels, Hermite grades and flows.

With the labels' cumulants κ_n, the dressed kernels are

    D_n = E ∂ⁿf = [exp(Σ_m κ_m·∂^m/m!) ∂ⁿf](0),

and f = Σ D_n·W_n(y)/n! in the Appell polynomials, Σ W_n·tⁿ/n! = exp(t·y)/E exp(t·y).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _memory, sampling
from nnft._display import brief
from nnft._files import PathLike
from nnft.algebra.combinatorics.symmetric_tensors import packed_entries
from nnft.algebra.series.monomials import Monomials
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, accept
from nnft.learners._series.volterra import Volterra, basis_for, checked_series

Cumulants = Sequence[ArrayLike]
"""κ_1, κ_2, …: numbers or vectors for independent labels, or whole tensors. The rest are zero."""

_MOST_NODES = 2_000_000
_REACH = 9.0  # standard deviations, beyond which the density is below rounding
_DEFAULT_NODES, _NODES_FOR_MORE = {1: 160, 2: 32}, 10  # for each label, by the number of labels


def _cumulant_series(basis: Monomials, cumulants: Cumulants) -> np.ndarray:
    """The coefficients of Σ κ_n·tⁿ/n!."""
    found, labels = np.zeros(basis.size), basis.variables
    for n, given in enumerate(cumulants[: basis.order], 1):
        kappa, here = arguments.finite_copy("cumulants", given), basis.of_degree(n)
        entries = packed_entries(labels, n)
        if kappa.shape == (labels,) * n:
            found[here] = kappa[tuple(entries.T)]
        else:
            own = arguments.vector(f"cumulants[{n - 1}]", kappa, labels)
            found[here] = np.where(entries[:, 0] == entries[:, -1], own[entries[:, 0]], 0)
    return found / basis.factorials


def _averaged(series: Volterra, cumulants: Cumulants, sign: int = 1) -> Volterra:
    """exp(± Σ κ_n·∂ⁿ/n!) applied to the series."""
    basis = series.basis
    moments = basis.exp(sign * _cumulant_series(basis, cumulants))
    factorials = basis.factorials[:, None]
    averaged = basis.times(moments).T @ (factorials * series.coefficients) / factorials
    return replace(series, coefficients=averaged)


@dataclass(frozen=True, eq=False)
class Dressed:
    """D_n = E ∂ⁿf under a distribution of labels, so that f = Σ D_n·W_n(y)/n!."""

    kernels: Volterra
    """The D_n, in place of the K_n."""
    cumulants: Cumulants

    def __repr__(self) -> str:
        return brief(self, "kernels", "mean")

    @property
    def mean(self) -> np.ndarray:
        """E f, the mean prediction."""
        return self.kernels.tensor(0)

    @property
    def degrees_of_freedom(self) -> float:
        """tr D_1, which for Gaussian labels is Σ Cov(f_i, y_i)/σ²."""
        return float(self.kernels.truncated(1).divergence().coefficients[0, 0])

    def covariance(self) -> np.ndarray:
        """Cov(f_i, y_j) = Σ D_n·κ_{n+1}/n!: Stein's lemma for any distribution."""
        kernels = self.kernels
        basis = basis_for(kernels.labels, kernels.order + 1, 1)
        cumulants = _cumulant_series(basis, self.cumulants) * basis.factorials
        return kernels.coefficients[1:].T @ cumulants[basis.raised[1:]]

    def appell(self, y: ArrayLike) -> np.ndarray:
        """W_α(y), from exp(t·y)/E exp(t·y). For Gaussian labels these are Wick products."""
        basis, y = self.kernels.basis, arguments.vector("y", y, self.kernels.labels)
        exponent = _cumulant_series(basis, [y]) - _cumulant_series(basis, self.cumulants)
        return basis.exp(exponent) * basis.factorials

    def projection(self, degree: int | None = None) -> Volterra:
        """Σ_{n ≤ degree} D_n·W_n/n!. For Gaussian labels it is the best such polynomial."""
        kept = self.kernels if degree is None else self.kernels.truncated(degree)
        return _averaged(kept, _about(self.cumulants, kept.base), -1)

    def beta(self, degree: int) -> Volterra:
        """The discrete beta function p·(P_{p+1} f − P_p f)."""
        degree = _checks.integer("degree", degree, 0, self.kernels.order - 1)
        orders = np.arange(self.kernels.order + 1)
        top = replace(self, kernels=self.kernels.scaled(np.where(orders == degree + 1, degree, 0)))
        return top.projection(degree + 1)

    def energies(self) -> np.ndarray:
        """σ^(2n)‖D_n‖²/n! for each grade. From grade 1 on, they add up to the variance of f."""
        variance = self._variance()
        each = range(self.kernels.order + 1)
        return np.array([variance**n * self.kernels.norm(n) ** 2 / math.factorial(n) for n in each])

    def shrunk(self, penalties: ArrayLike) -> "Dressed":
        """D_n/(1 + λ_n), which minimises squared error plus Σ λ_n × the energy of grade n."""
        if np.any((penalties := arguments.finite_copy("penalties", penalties)) < 0):
            raise InputError("`penalties` must not be negative.")
        return replace(self, kernels=self.kernels.scaled(1 / (1 + penalties)))

    def rescaled(self, length: float) -> "Dressed":
        """The rescaled flow, which multiplies grade n by e^((1−n)ℓ)."""
        self._variance()
        exponents = (1 - np.arange(self.kernels.order + 1)) * _checks.real("length", length, 0, 100)
        return replace(self, kernels=self.kernels.scaled(np.exp(exponents)))

    def _variance(self) -> float:
        if len(self.cumulants) != 2 or np.ndim(self.cumulants[1]):
            raise InputError("Grades need Gaussian labels of one variance: cumulants=[mean, σ²].")
        return float(np.asarray(self.cumulants[1]))


def _about(cumulants: Cumulants, base: np.ndarray) -> Cumulants:
    """The cumulants of y − base."""
    return [arguments.vector("cumulants[0]", cumulants[0], len(base)) - base, *cumulants[1:]]


def dress(series: Volterra, cumulants: Cumulants) -> Dressed:
    """The dressed kernels of a series as a polynomial. For the learner itself, see `dressed`.

    Args:
        series: The polynomial.
        cumulants: The labels' mean, variance and so on; the rest are zero. Each is a number or a
            vector for independent labels, or a whole tensor.

    Examples:
        For y³ and standard normal labels, D_1 = E 3y² = 3.

        >>> from nnft import learners
        >>> cube = learners.Volterra.from_tensors([0, 0, 0, 6])
        >>> round(learners.dress(cube, [0.0, 1.0]).degrees_of_freedom, 9)
        3.0
    """
    given = [
        arguments.finite_copy("cumulants", k, arguments.LARGEST)
        for k in arguments.listed("cumulants", cumulants)
    ]
    return Dressed(_averaged(series, _about(given, checked_series(series).base)), given)


def heat_flow(series: Volterra, time: float) -> Volterra:
    """E f(y + √time·z) of the polynomial: dK_n/ds is half the trace of K_{n+2}."""
    return _averaged(checked_series(series), [0.0, _checks.real("time", time, 0, 1e18)])


def gaussian_rule(
    labels: int, nodes: int | None = None, breaks: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Points, shape (points, labels), and weights for standard normal labels.

    Gauss–Hermite, or Gauss–Legendre on panels that end at `breaks`.
    """
    nodes = _checks.integer(
        "nodes", _DEFAULT_NODES.get(labels, _NODES_FOR_MORE) if nodes is None else nodes, 2, 300
    )
    if breaks is None:
        z, weights = np.polynomial.hermite_e.hermegauss(nodes)
        z, weights = z[np.abs(z) < _REACH], weights[np.abs(z) < _REACH]
    else:
        inside = np.clip(np.ravel(breaks), -_REACH, _REACH)
        edges = np.union1d(np.linspace(-_REACH, _REACH, 10), inside)
        u, weights = np.polynomial.legendre.leggauss(max(nodes // 9, 8))
        z = (edges[:-1, None] + np.outer(np.diff(edges), (u + 1) / 2)).ravel()
        weights = np.outer(np.diff(edges), weights).ravel() * np.exp(-z * z / 2)
    if len(z) ** min(labels, 64) > _MOST_NODES:
        raise InputError(
            f"Quadrature in {labels:,} labels takes {len(z)}^{labels} trainings. Use `restrict` "
            "for two or three labels, or the sampled `grade_energies` and `capacity_flow`."
        )
    grid = np.indices((len(z),) * labels).reshape(labels, -1).T
    return z[grid], (weights / weights.sum())[grid].prod(1)


@sampling.long_job(pure=arguments.PURE_CALL)
def dressed(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    order: int = 4,
    *,
    nodes: int | None = None,
    breaks: ArrayLike | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Dressed:
    """D_0 … D_order of a learner with a few labels ~ N(mean, σ²), by quadrature of its values.

    Kinks and jumps count in full. List their label values in `breaks` to keep the accuracy.
    """
    mean, sigma = accept(learner, "mean", mean), arguments.positive("sigma", sigma)
    if breaks is not None:
        breaks = np.subtract.outer(arguments.finite_copy("breaks", breaks), mean) / sigma
    z, weights = gaussian_rule(len(mean), nodes, breaks)
    basis = basis_for(len(mean), order, 1)
    _memory.within_ram("The table of polynomials", 24 * basis.size * len(z), "Use fewer `nodes`")
    # Σ w f(z) z^α/α! is the series of E f e^(t·z), and Hermite polynomials divide it by e^(t²/2).
    raw = basis.values(z.T) * weights @ learner.predict(mean + sigma * z)
    unwick = basis.times(basis.exp(-_cumulant_series(basis, [0.0, 1.0])))
    coefficients = unwick @ (raw / basis.factorials[:, None]) / sigma ** basis.degrees[:, None]
    return Dressed(Volterra(coefficients, mean, basis.order), [mean, sigma**2])
