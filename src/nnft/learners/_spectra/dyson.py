"""The spectrum of J as a perturbation of K_1: Dyson's equation and the effective medium."""

import numbers
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from nnft import _checks, _memory, sampling
from nnft._display import brief, brief_repr
from nnft._files import PathLike
from nnft.errors import InputError, NumericalError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._capacity.hats import jacobian
from nnft.learners._learner import Learner, accept
from nnft.sampling import Estimate

_WORST_CONDITION = 1e12


def _point(z: complex) -> complex:
    _checks.concrete("z", z, arguments.PURE_CALL)
    if isinstance(z, bool) or not (isinstance(z, numbers.Complex) and abs(complex(z)) < 1e50):
        raise InputError("`z` must be a real or complex number, below 1e50 in size.")
    return z


def green(matrix: ArrayLike, z: complex) -> np.ndarray:
    """The resolvent (z − matrix)⁻¹."""
    matrix = arguments.square("matrix", matrix)
    shifted = _point(z) * np.eye(len(matrix)) - matrix
    if not np.linalg.cond(shifted) < _WORST_CONDITION:
        raise NumericalError(f"z = {z} is an eigenvalue. Move it, or give it an imaginary part.")
    return np.linalg.inv(shifted)


def spectral_density(matrix: ArrayLike, x: ArrayLike, width: float = 0.01) -> np.ndarray:
    """−Im tr G(x + i·width)/π. It is a density only if the spectrum is real on that scale."""
    values = np.linalg.eigvals(arguments.square("matrix", matrix))
    if (furthest := np.abs(values.imag).max()) >= arguments.positive("width", width):
        raise NumericalError(
            f"An eigenvalue lies {furthest:.3g} off the real axis, so there is no density at this "
            "`width`. Widen it, or look at the eigenvalues themselves."
        )
    distances = np.subtract.outer(
        arguments.finite_copy("x", x, arguments.LARGEST) + 1j * width, values
    )
    return -(1 / distances).imag.sum(-1) / np.pi


class Perturbation:
    """J = K_1 + Σ, with the self-energy Σ. Neither needs to be symmetric."""

    def __init__(self, linear: ArrayLike, self_energy: ArrayLike) -> None:
        self.linear = arguments.square("linear", linear)
        self.self_energy = arguments.square("self_energy", self_energy, len(self.linear))

    def __repr__(self) -> str:
        return brief(self, "linear", "self_energy")

    def eigenvalues(self) -> np.ndarray:
        """Those of J, by falling real part."""
        return _falling(np.linalg.eigvals(self.linear + self.self_energy))

    def green(self, z: complex) -> np.ndarray:
        """G, by solving Dyson's equation G = G₀ + G₀ΣG."""
        bare = green(self.linear, z)
        dressing = np.eye(len(bare)) - bare @ self.self_energy
        if not np.linalg.cond(dressing) < _WORST_CONDITION:
            raise NumericalError(f"z = {z} is an eigenvalue of J. Give it an imaginary part.")
        return np.linalg.solve(dressing, bare)

    def born_radius(self, z: complex) -> float:
        """The spectral radius of G₀Σ. The Born series converges if and only if it is below 1."""
        return float(np.abs(np.linalg.eigvals(green(self.linear, z) @ self.self_energy)).max())

    def born(self, z: complex, order: int) -> np.ndarray:
        """Σ_{k ≤ order} (G₀Σ)ᵏG₀."""
        if (radius := self.born_radius(z)) >= 1:
            raise NumericalError(
                f"The Born series diverges at z = {z}: G₀Σ has spectral radius {radius:.3g}. "
                "Use `green`, or move z away from the spectrum."
            )
        found = bare = green(self.linear, z)
        for _ in range(_checks.integer("order", order, 0, 10_000)):
            found = bare + bare @ self.self_energy @ found
        return found

    def shifted_eigenvalues(self, order: int = 2, *, cluster: float = 1e-8) -> np.ndarray:
        """The eigenvalues of J to first or second order in Σ, by falling real part.

        With the eigenvalues η of K_1, and S for Σ between its left and right eigenvectors,

            η_k(y) = η_k + S_kk + Σ_{l≠k} S_kl S_lk/(η_k − η_l) + O(Σ³).

        Eigenvalues of K_1 are treated together where their gap is within `cluster`, or within twice
        the entry of S that couples them, since the expansion in S/gap fails there.
        """
        order = _checks.integer("order", order, 0, 2)
        symmetric = np.allclose(self.linear, self.linear.T, 0, 1e-12 * np.abs(self.linear).max())
        values, right = (np.linalg.eigh if symmetric else np.linalg.eig)(self.linear)
        if not np.linalg.cond(right) < 1e7:
            raise NumericalError(
                "K_1 has no basis of eigenvectors, so its eigenvalues have no power series in Σ. "
                "Use `eigenvalues`."
            )
        s = np.linalg.solve(right, self.self_energy @ right) if order > 0 else np.zeros_like(right)
        gaps = np.subtract.outer(values, values)
        near = np.abs(gaps) <= np.maximum(_checks.real("cluster", cluster, 0), 2 * np.abs(s))
        count, groups = scipy.sparse.csgraph.connected_components(near)
        found = []
        for inside in groups == np.arange(count)[:, None]:
            effective = np.diag(values[inside]) + s[inside][:, inside]
            if order == 2:
                across = np.ix_(inside, ~inside)
                out, back, gap = s[across], s.T[across], gaps[across]
                effective = effective + (out / gap @ back.T + out @ (back / gap).T) / 2
            found.append(np.linalg.eigvals(effective))
        return _falling(np.concatenate(found))


def _falling(values: np.ndarray) -> np.ndarray:
    return np.real_if_close(np.sort_complex(values)[::-1])


def _square_jacobian(learner: Learner, y: np.ndarray) -> np.ndarray:
    found = jacobian(learner, y)
    learner.check_in_sample(len(y), len(found))
    return found


@sampling.long_job(pure=arguments.PURE_CALL)
def perturbation(
    learner: Learner,
    y: ArrayLike,
    *,
    base: ArrayLike = 0.0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Perturbation:
    """The Jacobian as its value K_1 at `base`, plus the self-energy Σ = J(y) − K_1.

    Examples:
        >>> from nnft import learners
        >>> found = learners.perturbation(learners.Learner(lambda y: y + y**2), [0.25])
        >>> print(found.linear, found.self_energy)
        [[1.]] [[0.5]]
    """
    y = accept(learner, "y", y)
    linear = _square_jacobian(learner, arguments.vector("base", base, len(y)))
    return Perturbation(linear, jacobian(learner, y) - linear)


@brief_repr
class Medium(NamedTuple):
    """Averages over the labels at one z. For complex z, a first axis holds (real, imaginary)."""

    green: Estimate
    """Ḡ = E G."""
    self_energy: Estimate
    """Σ̄ = G₀⁻¹ − Ḡ⁻¹."""
    mean_field: Estimate
    """EΣ."""
    second_order: Estimate
    """EΣ + E[δΣ G₀ δΣ], which approximates Σ̄."""

    def shift(self, other: "Medium") -> Estimate:
        """Ḡ·δΣ̄·Ḡ: the change of Ḡ, to first order, under the other distribution of labels."""
        _checks.instance("other", other, Medium, "a Medium, as from effective_medium")
        if self.green.shape != other.green.shape:
            raise InputError("Both media must come from one learner, `base` and z.")

        def change(g: np.ndarray, delta: np.ndarray) -> np.ndarray:
            g, delta = (a[0] + 1j * a[1] if a.ndim == 3 else a for a in (g, delta))
            return _real_parts(g @ delta @ g, np.iscomplexobj(g))

        return sampling.derive(change, self.green, other.self_energy - self.self_energy)


def _real_parts(matrix: np.ndarray, both: bool) -> np.ndarray:
    """The real part or, with `both`, the real and imaginary parts stacked."""
    return np.stack([matrix.real, matrix.imag]) if both else matrix.real


@sampling.long_job(pure=arguments.PURE_CALL)
def effective_medium(
    learner: Learner,
    labels: ArrayLike,
    z: complex,
    *,
    base: ArrayLike = 0.0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Medium:
    """The resolvent at z, averaged over labels of any distribution, and its self-energy.

    `labels` holds independent draws, shape (draws, labels). K_1 is the Jacobian at `base`.
    """
    labels, z = arguments.features("labels", labels), _point(z)
    _checks.integer("len(labels)", len(labels), 2)
    size = accept(learner, "labels[0]", labels[0]).size
    _memory.within_ram("The medium", 64 * (len(labels) + 128) * size**2, "Use `restrict`")
    linear = _square_jacobian(learner, arguments.vector("base", base, size))
    bare, inverse = green(linear, z), z * np.eye(size) - linear
    shifts = learner.for_each(partial(jacobian, learner), labels.reshape(-1, size)) - linear
    # Each draw holds G, Σ and ΣG₀Σ.
    draws = np.array([[green(linear + s, z), s, s @ bare @ s] for s in shifts], complex)

    def averages(kept: np.ndarray) -> np.ndarray:
        mean_green, mean_field, twice = kept.mean(0).view(complex)
        # E[δΣ G₀ δΣ], with Bessel's correction
        spread = (twice - mean_field @ bare @ mean_field) * len(kept) / max(len(kept) - 1, 1)
        found = mean_green, inverse - np.linalg.inv(mean_green), mean_field, mean_field + spread
        return np.array([_real_parts(matrix, np.iscomplexobj(z)) for matrix in found])

    return Medium(*sampling.jackknife(draws.view(float), averages))
