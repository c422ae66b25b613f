"""Free Dirac fermions: plane-wave neurons whose Grassmann weights are integrated exactly."""

import math
from functools import cache
from itertools import combinations, permutations
from typing import Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from nnft.algebra.combinatorics.partitions import set_partitions
from nnft.algebra.waves import cos_turns
from nnft.errors import InputError, NoTheoryError
from nnft.fields import _arguments as arguments
from nnft.fields._field import Field
from nnft.fields._free.plane_waves import turns
from nnft.fields._products import ComplexEstimate, real_and_imaginary
from nnft.fields._shapes import ComponentTuples, Correlators, Points, PointTuples, Values
from nnft.fields._spectra.mixtures import Massive
from nnft.sampling._ensemble import Cost
from nnft.sampling._expect import mean_of
from nnft.sampling._options import MeanOptions
from nnft.sampling._random import normal

_PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
_MOST_PAIRS = 4


class Dirac(Field):
    """ψ and ψ̄ in 2 to 4 dimensions, with ⟨ψ(x)ψ̄(y)⟩ = (m − γ·∂)K(x − y) for the scalar's K.

    One network's propagator is (1/N) Σ A²(m − iγ·k) exp(ik·(x − y)), and its correlators are
    determinants of that. Grassmann numbers have no draws, so use this class's own methods.

    Args:
        dim: The dimension of space.
        mass: m.
        cutoff: The smooth cutoff Λ on frequencies.
        width: The number of neurons.

    Examples:
        >>> from nnft import fields
        >>> fields.Dirac(dim=4).propagator([[1.0, 0, 0, 0]]).shape
        (1, 4, 4)
    """

    spectrum: Massive
    width: int = eqx.field(static=True)

    def __init__(
        self, dim: int = 4, mass: float = 1.0, cutoff: float = 10.0, width: int = 1024
    ) -> None:
        self.dim = arguments.dimension(dim, 2, 4)
        self.spectrum = Massive(self.dim, mass, cutoff)
        self.width = arguments.width(width)

    @property
    def gammas(self) -> np.ndarray:
        """Hermitian matrices with {γ_μ, γ_ν} = 2δ_μν: Pauli's, or chiral ones for `dim` 4."""
        if self.dim < 4:
            return _PAULI[: self.dim]
        return np.array([*(np.kron(_PAULI[1], s) for s in _PAULI), np.kron(_PAULI[0], np.eye(2))])

    def draw(self, key: PRNGKeyArray, x: Points) -> Values:
        raise InputError(
            "Grassmann fields have no draws. Use `measure_propagator` or `measure_moment`."
        )

    def cumulants(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        raise NoTheoryError("Fermion correlators pair ψ with ψ̄. Use `propagator` or `moment`.")

    def _numerator(self, k: np.ndarray) -> np.ndarray:
        """m − iγ·k."""
        gammas = self.gammas
        return self.spectrum.mass * np.eye(gammas.shape[1]) - 1j * np.tensordot(k, gammas, 1)

    def propagator(self, r: ArrayLike) -> np.ndarray:
        """⟨ψ_a(r)ψ̄_b(0)⟩ at separations (P, dim), of shape (P, spinor, spinor), at every width."""
        return self.spectrum.transform(self._numerator, 1, arguments.points("r", r, self.dim))

    def draw_propagator(self, key: PRNGKeyArray, r: Array) -> Array:
        """The propagator of one network."""
        normals = normal(key, (self.dim + 1, self.width), r.dtype)
        k, amplitude = self.spectrum.frequencies(normals)
        angles = turns(k, 0.0, r)
        waves = jax.lax.complex(cos_turns(angles), cos_turns(angles - 0.25)) * amplitude**2
        slopes = (waves[:, None] * k).mean(-1)
        scalar = self.spectrum.mass * waves.mean(-1)[:, None, None] * np.eye(self.gammas.shape[1])
        return scalar - 1j * (slopes[..., None, None] * self.gammas).sum(1)

    def measure_propagator(
        self,
        r: ArrayLike,
        samples: int | None = None,
        seed: int = 0,
        **options: Unpack[MeanOptions],
    ) -> ComplexEstimate:
        """`propagator`, averaged over drawn networks."""
        r = arguments.points("r", r, self.dim)
        found = mean_of(Partial(_propagator, self), r, self._cost(r), samples, seed, **options)
        return ComplexEstimate(found[0], found[1])

    def _cost(self, r: np.ndarray) -> Cost:
        return Cost(self.width * (len(r) + self.dim), 32 * self.width * (len(r) + self.dim))

    def _pairs(self, psi: ArrayLike, bar: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The separation of every ψ from every ψ̄, and the spinor indices of each kind."""
        psi = arguments.points("psi", psi, self.dim + 1)
        bar = arguments.points("bar", bar, self.dim + 1)
        if len(psi) != len(bar) or len(psi) > _MOST_PAIRS:
            raise InputError(f"`psi` and `bar` must have as many rows, and at most {_MOST_PAIRS}.")
        what = "The last column of `psi` and `bar`"
        a, b = arguments.indices(what, [psi[:, -1], bar[:, -1]], self.gammas.shape[1])
        return psi[:, None, :-1] - bar[:, :-1], a, b

    def moment(self, psi: ArrayLike, bar: ArrayLike) -> complex:
        """⟨ψ₁ψ̄₁ψ₂ψ̄₂…⟩ exactly at this width. Each row holds a point and a spinor index.

        At infinite width it is the determinant of `propagator`.
        """
        r, a, b = self._pairs(psi, bar)

        @cache
        def one_neuron(links: tuple[tuple[int, int], ...]) -> complex:
            i, j = np.transpose(links)
            (found,) = self.spectrum.transform(
                lambda k: self._numerator(k)[:, a[i], b[j]].prod(1),
                len(links),
                r[i, j].sum(0)[None],
            )
            return complex(found) * self.spectrum.variance ** (len(links) - 1)

        # A determinant of sums over neurons: for each permutation, split its links into blocks
        # that share a neuron. N(N − 1)… choices of distinct neurons give each block's share.
        total = 0j
        for partners, sign in _signed_permutations(len(a)):
            for blocks in set_partitions(len(a)):
                share = math.perm(self.width, len(blocks)) / self.width ** len(a)
                links = [tuple((i, partners[i]) for i in block) for block in blocks]
                total += sign * share * math.prod(map(one_neuron, links))
        return total

    def measure_moment(
        self,
        psi: ArrayLike,
        bar: ArrayLike,
        samples: int | None = None,
        seed: int = 0,
        **options: Unpack[MeanOptions],
    ) -> ComplexEstimate:
        """`moment`, as the mean over networks of each one's determinant."""
        r, a, b = self._pairs(psi, bar)
        r = r.reshape(-1, self.dim)
        found = mean_of(
            Partial(_determinant, self, a, b), r, self._cost(r), samples, seed, **options
        )
        return ComplexEstimate(found[0], found[1])


def _signed_permutations(size: int) -> list[tuple[tuple[int, ...], int]]:
    orders = permutations(range(size))
    return [(order, (-1) ** sum(i > j for i, j in combinations(order, 2))) for order in orders]


def _propagator(field: Dirac, key: PRNGKeyArray, r: Array) -> Array:
    return real_and_imaginary(field.draw_propagator(key, r))


def _determinant(field: Dirac, a: Array, b: Array, key: PRNGKeyArray, r: Array) -> Array:
    size = len(a)
    matrix = field.draw_propagator(key, r)[np.arange(size**2).reshape(size, size), a[:, None], b]
    # Written out, because batched LAPACK calls can deadlock between threads.
    orders, signs = zip(*_signed_permutations(size), strict=True)
    return real_and_imaginary(
        jnp.sum(matrix[np.arange(size), np.array(orders)].prod(1) * np.array(signs))
    )
