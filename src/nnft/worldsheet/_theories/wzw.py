"""Wess–Zumino–Witten models of su(2) and su(3), in free fields, after Wakimoto (1986)."""

import cmath
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from nnft import _checks
from nnft._files import PathLike
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.sampling import long_job
from nnft.worldsheet._amplitudes.moduli import (
    SMALLEST_POWER,
    Integral,
    integrate,
    interval,
    short_length,
)
from nnft.worldsheet._coefficients import three_point, two_point
from nnft.worldsheet._correlator import correlator
from nnft.worldsheet._measurement import Measurement
from nnft.worldsheet._networks.neurons import Width
from nnft.worldsheet._operators.local import Insertion, Operator, checked, finite
from nnft.worldsheet._operators.ope import normal_product, ope
from nnft.worldsheet._options import EstimatorOptions, RunOptions
from nnft.worldsheet._theories.free import BetaGamma, FreeBoson, Theory

# The simple roots, one in each row, of squared length 2.
_ROOTS = {"su2": np.array([[2**0.5]]), "su3": np.array([[2**0.5, 0], [-(0.5**0.5), 1.5**0.5]])}
# For the number in a current's name, the entry of the matrix that its e fills.
_CORNERS = {"": (0, 1), "1": (0, 1), "2": (1, 2), "3": (0, 2)}
_NODES = 24  # on the circle round which a product is split


class WZW(Theory):
    """The currents of `algebra` at `level`, and the Sugawara tensor that is built from them.

    `currents` maps the names e, h, f, or e1 … f3 for su(3), to operators, and `matrices` to their
    matrices. Each measurement takes the options of `correlator`.

    Args:
        algebra: "su2" or "su3".
        level: k, any real number but the critical −2 or −3.
        width: The number of neurons or, for quadrature, (rings, directions).
        uv: The short length ε.
        ir: The long length R. Whichever of these three is left out is fitted to each correlator.
        design: "iid" or "stratified" frequencies. Quadrature always uses "ring".

    Examples:
        c = 3k/(k + 2) for su(2):

        >>> from nnft import worldsheet
        >>> print(f"{worldsheet.WZW('su2', level=3).central_charge('quadrature').value:.2f}")
        1.80
    """

    def __init__(
        self,
        algebra: str = "su2",
        level: float = 1,
        width: Width | None = None,
        uv: float | None = None,
        ir: float | None = None,
        *,
        design: str | None = None,
    ) -> None:
        self.algebra = _checks.choice("algebra", algebra, _ROOTS)
        self.level = _checks.real("level", level, -1e6, 1e6)
        self._roots = _ROOTS[algebra]
        rank = len(self._roots)
        self._kappa = self.level + rank + 1
        if abs(self._kappa) < 1e-6:
            raise InputError(
                f"Level −{rank + 1} is the critical level of {algebra}: the Sugawara tensor "
                f"divides by k + {rank + 1}, so it does not exist. Choose another level."
            )
        self.bosons = [FreeBoson(width, uv, ir, design=design) for _ in range(rank)]
        self.ghosts = [BetaGamma(width, uv, ir, design=design) for _ in range(2 * rank - 1)]
        # pᵢ = i√κ αᵢ·∂φ for each simple root αᵢ, where κ = k + N for su(N)
        slopes, scale = [boson.phi.d() for boson in self.bosons], 1j * cmath.sqrt(self._kappa)
        p = [
            sum((scale * a * slope for a, slope in zip(root, slopes, strict=True)), Operator())
            for root in self._roots
        ]
        self.currents = (_su2 if rank == 1 else _su3)(self.level, p, self.ghosts)
        self.matrices = {name: _matrix(name, rank + 1) for name in self.currents}
        # Sugawara: T = gᵃᵇ(J_a J_b)/2κ, where g_ab = tr(t_a t_b)
        matrices = np.array(list(self.matrices.values()))
        inverse = np.linalg.inv(np.einsum("aij,bji->ab", matrices, matrices))
        currents = list(self.currents.values())
        self._casimir = [
            (entry / (2 * self._kappa) * currents[a], currents[b])
            for (a, b), entry in np.ndenumerate(inverse)
            if abs(entry) > 1e-9
        ]
        self.stress_tensor = sum((normal_product(a, b) for a, b in self._casimir), Operator())

    def _current(self, name: str) -> Operator:
        return self.currents[_checks.choice("current", name, self.currents)]

    def measured_level(
        self, first: str = "e", second: str = "f", **run: Unpack[EstimatorOptions]
    ) -> Measurement:
        """k, from ⟨A(z)B(0)⟩ = k tr(AB)/z²."""
        a, b = self._current(first), self._current(second)
        trace = np.trace(self.matrices[first] @ self.matrices[second])
        if not trace:
            raise InputError(f"⟨{first} {second}⟩ is zero at every level. Pair e with f, or two h.")
        return two_point(a / trace, b, 2, **run)

    def structure_constant(
        self, first: str, second: str, third: str, **run: Unpack[EstimatorOptions]
    ) -> Measurement:
        """k tr([A, B]C), from ⟨A B C⟩ z₁₂z₁₃z₂₃. For h, e and f it is 2k."""
        a, b, c = map(self._current, (first, second, third))
        return three_point(a, b, c, (1, 1, 1), **run)

    def sugawara_central_charge(
        self, estimator: str = "quadrature", **run: Unpack[RunOptions]
    ) -> Measurement:
        """c from four-current correlators alone, with each T split around a unit circle."""
        return split_central_charge(self._casimir, estimator=estimator, **run)

    def primary(self, spin: ArrayLike) -> Operator:
        """The highest-weight field of this spin or, for su(3), of these two Dynkin labels."""
        labels = np.atleast_1d(finite("`spin`", spin)) * (2 if self.algebra == "su2" else 1)
        if labels.shape != (len(self._roots),):
            raise InputError(f"`spin` is a number for su2 and two labels for su3, not {spin!r}.")
        charges = np.linalg.solve(self._roots, labels) / cmath.sqrt(self._kappa)
        field = Operator.of()
        for boson, charge in zip(self.bosons, charges, strict=True):
            field *= boson.vertex(charge)
        return field

    def primary_weight(self, spin: ArrayLike, **run: Unpack[EstimatorOptions]) -> Measurement:
        """h, from ⟨T(z)V(0)⟩ = h/z². For su(2) it is j(j + 1)/(k + 2)."""
        return two_point(self.stress_tensor, self.primary(spin), 2, charge_at_infinity=True, **run)

    @long_job()
    def kz_block(
        self,
        x: float,
        *,
        width: int | None = None,
        samples: int = 2048,
        seed: int = 0,
        executor: Executor = None,
        checkpoint: PathLike | None = None,
    ) -> Measurement:
        """The Knizhnik–Zamolodchikov block of four spins ½ at (0, x, 1, ∞), screened on (0, x).

        It has networks of its own, because exponentials need a far shorter UV length.
        """
        x, kappa = _checks.real("x", x, 1e-3, 0.999), self._kappa
        if self.algebra != "su2" or kappa * (1 - SMALLEST_POWER) < 1:
            raise InputError(
                "The block is built for su2 from level −0.94 on: at −1 its integral diverges."
            )
        # ∫₀ˣ dt ⟨β(t)γ(1)⟩ Π|zᵢⱼ|^(2jᵢjⱼ/κ), with a screening current of spin −1 at t, is
        # x^(1 − 3/2κ) (1 − x)^(1/2κ) B(a, a) ₂F₁(2 − a, a; 2a; x), where a = 1 − 1/κ.
        a, spins = 1 - 1 / kappa, np.array([0.5, -1, 0.5, 0.5])
        exact = x ** (1 - 1.5 / kappa) * (1 - x) ** (0.5 / kappa) * special.beta(a, a)
        exact *= special.hyp2f1(2 - a, a, 2 * a, x)
        ghosts, one = BetaGamma((96, 48), min(0.12, (1 - x) / 4), 1000), Operator.of()
        integral = Integral(
            np.outer(spins, spins) / kappa,
            (0, x / 2, x, 1),
            interval(a, a, x),
            exact,
            (one, ghosts.beta, one, ghosts.gamma),
        )
        uv = short_length(1e-5, a, min(10 * x, 10 * (1 - x), 1))
        return integrate(integral, width, uv, 100, samples, seed, narrowest=8192)


def _point_split(
    pairs: list[tuple[Operator, Operator]], centre: complex, circle: np.ndarray
) -> Insertion:
    """Σ A(centre + circle) B(centre). Its mean over a circle is Σ (AB)(centre)."""
    return sum((a(centre + circle) * b(centre) for a, b in pairs), Insertion([]))


def split_central_charge(
    pairs: list[tuple[Operator, Operator]], **run: Unpack[EstimatorOptions]
) -> Measurement:
    """The central charge of T = Σ (AB), with the products taken numerically, at 3 and at 0.

    `pairs` lists the operators (A, B), and `run` holds the options of `correlator`.
    """
    if not isinstance(pairs, list) or not all(isinstance(p, tuple) and len(p) == 2 for p in pairs):
        raise InputError("`pairs` must be a list of pairs of operators, such as [(e, f), (f, e)].")
    pairs = [(checked("pairs", a), checked("pairs", b)) for a, b in pairs]
    circle = np.exp(2j * np.pi * np.arange(_NODES) / _NODES)
    tensors = _point_split(pairs, 3, circle[:, None]), _point_split(pairs, 0, circle)
    return correlator(*tensors, weights=2 * 3**4 / _NODES**2, **run)


def _matrix(name: str, size: int) -> np.ndarray:
    """A current's matrix in the fundamental representation."""
    matrix, (i, j) = np.zeros((size, size)), _CORNERS[name[1:]]
    if name[0] == "h":
        matrix[i, i], matrix[j, j] = 1, -1
    else:
        matrix[(i, j) if name[0] == "e" else (j, i)] = 1
    return matrix


def _su2(k: float, p: list[Operator], ghosts: list[BetaGamma]) -> dict[str, Operator]:
    """e = β,  h = p + 2γβ,  f = −γp − k∂γ − βγ²."""
    beta, gamma = ghosts[0].beta, ghosts[0].gamma
    return {
        "e": beta,
        "h": p[0] + 2 * gamma * beta,
        "f": -gamma * p[0] - k * gamma.d() - beta * gamma**2,
    }


def _su3(k: float, p: list[Operator], ghosts: list[BetaGamma]) -> dict[str, Operator]:
    """With bᵢ for βᵢ and gᵢ for γᵢ. e₃ and f₃ are the simple poles of e₁e₂ and f₂f₁."""
    (b1, b2, b3), (g1, g2, g3) = [x.beta for x in ghosts], [x.gamma for x in ghosts]
    e1, e2 = b1, b2 + g1 * b3
    f1 = -(g1**2) * b1 + g1 * g2 * b2 - g1 * g3 * b3 - g3 * b2 - k * g1.d() - g1 * p[0]
    f2 = -(g2**2) * b2 + g3 * b1 - (k + 1) * g2.d() - g2 * p[1]
    return {
        "e1": e1,
        "e2": e2,
        "e3": ope(e1, e2)[1],
        "h1": 2 * g1 * b1 - g2 * b2 + g3 * b3 + p[0],
        "h2": -g1 * b1 + 2 * g2 * b2 + g3 * b3 + p[1],
        "f1": f1,
        "f2": f2,
        "f3": ope(f2, f1)[1],
    }
