"""Single conformal nodes (X·θ)ⁿ: scalar, beside a flat defect, and with spin."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import product
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.algebra._joint import gaussian_moments
from nnft.errors import InputError
from nnft.fields import _arguments as arguments
from nnft.fields._conformal import (
    ConformalScalar,
    Embedded,
    checked_ratios,
    embed,
    squared_distances,
)
from nnft.fields._field import MAX_ORDER

_HIGHEST_POWER = 16
_MOST_TERMS = 10**6


def _power(delta: Any) -> int:
    delta = _checks.real("delta", delta)
    if delta > 0:
        raise InputError(
            f"A node of dimension {delta:g} cannot be sampled: (X·θ)^(−Δ) has a pole or a cut "
            "among real θ, and its averages are not conformal. For Δ > 0 use fields.PowerLawField, "
            "or fields.continued_three_point and fields.continued_four_point."
        )
    if delta % 1:
        raise InputError(
            f"A node of dimension {delta:g} cannot be sampled: (X·θ)^(−Δ) has a branch cut among "
            "real θ, and its averages are not conformal. Choose a negative whole number."
        )
    return -_checks.integer("delta", delta, -_HIGHEST_POWER, -1)


def _wick(covariance: np.ndarray, powers: Sequence[int]) -> np.ndarray:
    if math.prod(power + 1 for power in powers) > _MOST_TERMS:
        raise InputError("This correlator has too many Wick contractions. Use a lower order.")
    return gaussian_moments(covariance)(powers)


def _dot(vectors: Array, theta: Array) -> Array:
    return (vectors * theta).sum(-1)


class ConformalNode(ConformalScalar):
    """φ = (X·θ)ⁿ, of dimension Δ = −n, with θ in R^(dim+2) "gaussian" or on the unit "sphere".

    Its correlators are covariant and crossing symmetric, but Δ < 0 is not unitary.
    """

    density: str = eqx.field(static=True)

    def __init__(self, dim: int, delta: int, density: str = "gaussian") -> None:
        self.dim, self.delta = arguments.dimension(dim), -_power(delta)
        self.density = _checks.choice("density", density, ("gaussian", "sphere"))

    @property
    def normals(self) -> int:
        return self.dim + 2

    @property
    def degree(self) -> int:
        return -self.delta if self.density == "gaussian" else 0

    def value(self, normals: Array, x: Array) -> Array:
        theta = normals if self.density == "gaussian" else normals / jnp.sqrt(jnp.sum(normals**2))
        return _dot(embed(x), theta) ** -self.delta

    def _mu(self, pairs: int) -> Fraction:
        """The factor on a Wick sum of this many pairs."""
        rising = math.prod(range(self.dim + 2, self.dim + 2 + 2 * pairs, 2))
        return Fraction(1, 1 if self.density == "gaussian" else rising)

    def moments(self, points: np.ndarray, powers: Sequence[int] = ()) -> np.ndarray:
        powers = powers or [-self.delta] * points.shape[1]
        return float(self._mu(sum(powers) // 2)) * _wick(-squared_distances(points) / 2, powers)

    def mixed_moment(self, x: ArrayLike, deltas: Sequence[int]) -> float:
        """E Π (Xᵢ·θ)^(−Δᵢ): nodes of several dimensions that share this node's θ."""
        x = self.checked(x)
        _checks.integer("len(x)", len(x), 1, MAX_ORDER)
        powers = [_power(delta) for delta in arguments.per_axis("deltas", deltas, len(x))]
        return float(self.moments(x[None], powers)[0])

    def g(self, u: ArrayLike, v: ArrayLike) -> Any:
        (u, v), n = checked_ratios(u, v), -self.delta
        total = sum(
            float(math.comb(n, b) * math.comb(n - b, c)) ** 2 * u ** (-b - c) * v**c
            for b in range(n + 1)
            for c in range(n - b + 1)
        )
        return float(self._mu(2 * n) / self._mu(n) ** 2) * total

    def ope_coefficients(self, exact: bool = False) -> Any:
        """P₀ … Pₙ in g = Σ Pⱼ G₋₂ⱼ, over scalar blocks: an array, or Fractions if `exact`."""
        n, found = -self.delta, []
        for j in range(n + 1):
            b, s = Fraction(self.dim, 2) + 1 + 2 * j, n - j
            ratio = math.prod((b + s + i) / (b + i) for i in range(s))
            count = math.comb(n, j) ** 2 * math.comb(2 * j, j)
            found.append(self._mu(2 * n) / self._mu(n) ** 2 * count * ratio)
        return found if exact else np.array(found, float)


class DefectNode(Embedded):
    """(X·θ)ⁿ beside a flat defect along the first `defect_dim` axes.

    θ is Gaussian, with variance `transverse` on the other axes and `parallel` on the rest. Equal
    variances remove the defect.
    """

    defect_dim: int = eqx.field(static=True)
    parallel: float
    transverse: float

    def __init__(
        self, dim: int, defect_dim: int, delta: int, parallel: float = 1.0, transverse: float = 2.0
    ) -> None:
        self.dim, self.delta = arguments.dimension(dim), -_power(delta)
        self.defect_dim = _checks.integer("defect_dim", defect_dim, 0, self.dim - 1)
        self.parallel = arguments.number("parallel", parallel, 0)
        self.transverse = arguments.number("transverse", transverse, 0)

    @property
    def normals(self) -> int:
        return self.dim + 2

    @property
    def degree(self) -> int:
        return -self.delta

    def value(self, normals: Array, x: Array) -> Array:
        along = np.arange(self.normals) < self.defect_dim + 2
        std = jnp.sqrt(jnp.where(along, self.parallel, self.transverse)).astype(x.dtype)
        return _dot(embed(x), std * normals) ** -self.delta

    def moments(self, points: np.ndarray) -> np.ndarray:
        y = points[..., self.defect_dim :]
        covariance = (self.transverse - self.parallel) * y @ y.mT
        covariance -= self.parallel * squared_distances(points) / 2
        return _wick(covariance, [-self.delta] * points.shape[1])

    def expansion(self) -> dict[tuple[int, int], float]:
        """The coefficient of each (defect dimension, transverse spin) in ⟨φφ⟩/(|y₁||y₂|)ⁿ."""
        n, a, b = -self.delta, self.parallel, self.transverse
        along, across = (
            _harmonics(self.defect_dim + 2, n)[1],
            _harmonics(self.dim - self.defect_dim, n)[1],
        )
        terms: dict[tuple[int, int], float] = defaultdict(float)
        for links in range(n % 2, n + 1, 2):
            one_point = math.prod(range(1, n - links, 2)) * (b - a) ** ((n - links) // 2)
            weight = math.comb(n, links) ** 2 * math.factorial(links) * one_point**2
            # Each link is −a·χ/2 + b·c.
            for m in range(links + 1):
                table = np.outer(along[m], across[links - m])
                for level, spin in zip(*np.nonzero(table), strict=True):
                    share = math.comb(links, m) * (-a) ** m * b ** (links - m) * table[level, spin]
                    terms[-int(level), int(spin)] += float(weight * share / 2**level)
        return dict(sorted(terms.items()))

    def block(self, dimension: int, spin: int, x: ArrayLike) -> float:
        """A defect block at two points. It begins with χ^(−dimension) c^spin.

        Here χ = (|x∥₁ − x∥₂|² + y₁² + y₂²)/(|y₁||y₂|), and c is the cosine between y₁ and y₂.
        """
        level = -_checks.integer("dimension", dimension, -_HIGHEST_POWER, 0)
        spin, x = _checks.integer("spin", spin, 0, _HIGHEST_POWER), self.checked(x)
        y = x[:, self.defect_dim :]
        size = np.linalg.norm(y, axis=1).prod()
        if len(x) != 2 or size == 0:
            raise InputError("`x` must hold two points, both off the defect.")
        c = y[0] @ y[1] / size
        half_chi = c + squared_distances(x)[0, 1] / (2 * size)
        along = _harmonics(self.defect_dim + 2, level)[0][level]
        across = _harmonics(self.dim - self.defect_dim, spin)[0][spin]
        return float(2**level * np.polyval(along[::-1], half_chi) * np.polyval(across[::-1], c))


def _harmonics(dim: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """The monic zonal polynomials of the sphere in R^dim, in powers; and the powers in them."""
    polynomials, powers = np.zeros((2, degree + 1, degree + 1))
    polynomials[0, 0] = powers[0, 0] = 1
    # t·Pₗ = Pₗ₊₁ + βₗ·Pₗ₋₁
    beta = [0, 1 / dim] + [
        n * (n + dim - 3) / ((2 * n + dim - 2) * (2 * n + dim - 4)) for n in range(2, degree + 1)
    ]
    for n in range(degree):
        polynomials[n + 1] = np.roll(polynomials[n], 1) - beta[n] * polynomials[n - 1]
        powers[n + 1] = np.roll(powers[n], 1) + np.roll(powers[n] * beta[: degree + 1], -1)
    if dim == 1:  # the sphere is two points, on which every higher polynomial vanishes
        powers[:, 2:] = 0
    return polynomials, powers


class SpinningNode(Embedded):
    """[(X·θ)(Z·η) − (Z·θ)(X·η)]^spin, of dimension −spin, with independent Gaussian θ and η.

    Each input row holds a point and a complex null polarisation z; `inputs` builds them.
    """

    spin: int = eqx.field(static=True)

    def __init__(self, dim: int, spin: int) -> None:
        self.dim, self.spin = arguments.dimension(dim, 2), _checks.integer("spin", spin, 1, 8)
        self.delta = -self.spin

    @property
    def normals(self) -> int:
        return 2 * (self.dim + 2)

    @property
    def degree(self) -> int:
        return 2 * self.spin

    def inputs(self, x: ArrayLike, polarisations: ArrayLike) -> np.ndarray:
        """Rows (x, Re z, Im z), from points and polarisations of shape (P, dim)."""
        x, z = arguments.points("x", x, self.dim), np.asarray(polarisations, complex)
        if z.shape != x.shape:
            raise InputError(f"`polarisations` must have the shape of `x`, {x.shape}.")
        return self.checked(np.hstack([x, z.real, z.imag]))

    def checked(self, x: ArrayLike) -> np.ndarray:
        x = arguments.points("x", x, 3 * self.dim)
        z = x[:, self.dim : 2 * self.dim] + 1j * x[:, 2 * self.dim :]
        if np.any(np.abs((z * z).sum(1)) > 1e-6 * (np.abs(z) ** 2).sum(1)):
            raise InputError("A polarisation must be null, z·z = 0, as (1, 1j, 0) is.")
        return x

    def vectors(self, rows: Any) -> tuple[Any, Any]:
        """X and Z for each row, with X·X = X·Z = Z·Z = 0."""
        xp, d = rows.__array_namespace__(), self.dim
        x, z = rows[..., :d], rows[..., d : 2 * d] + 1j * rows[..., 2 * d :]
        along = xp.sum(x * z, axis=-1, keepdims=True)
        return embed(x), xp.concat([1j * along, -along, z], axis=-1)

    def from_vectors(self, normals: Array, point: Array, polarisation: Array) -> Array:
        """The node in embedding space. Adding a multiple of X to Z does not change it."""
        theta, eta = normals.reshape(2, -1)
        wedge = _dot(point, theta) * _dot(polarisation, eta) - _dot(polarisation, theta) * _dot(
            point, eta
        )
        return wedge**self.spin

    def value(self, normals: Array, x: Array) -> Array:
        return self.from_vectors(normals, *self.vectors(x))

    def moments(self, points: np.ndarray) -> np.ndarray:
        order, spin = points.shape[1], self.spin
        if (spin + 1) ** (2 * order) > _MOST_TERMS:
            raise InputError("This correlator has too many Wick contractions. Use a lower order.")
        vectors = np.concatenate(self.vectors(points), 1)
        wick, total = gaussian_moments(vectors @ vectors.mT), np.zeros(len(points), complex)
        for swaps in product(range(spin + 1), repeat=order):
            rest = tuple(spin - n for n in swaps)
            weight = math.prod((-1) ** n * math.comb(spin, n) for n in swaps)
            total += weight * wick(rest + swaps) * wick(swaps + rest)
        return total
