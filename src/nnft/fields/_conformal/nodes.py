"""The scalar conformal node (X·θ)ⁿ."""

import math
from collections.abc import Sequence
from fractions import Fraction

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.algebra.combinatorics.joint_cumulants import gaussian_moments
from nnft.errors import InputError
from nnft.fields import _arguments as arguments
from nnft.fields._conformal.embedding import embed, squared_distances
from nnft.fields._conformal.primary import ConformalScalar
from nnft.fields._field import MAX_ORDER
from nnft.fields._shapes import Correlators, Points, PointTuples, Values

HIGHEST_POWER = 16
MOST_TERMS = 10**6


def node_power(dimension: object) -> int:
    """n = −Δ, if a node of that dimension can be sampled."""
    delta = _checks.real("delta", dimension)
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
    return -_checks.integer("delta", delta, -HIGHEST_POWER, -1)


def wick_sum(covariance: np.ndarray, powers: Sequence[int]) -> np.ndarray:
    """E Π zᵢ^(powersᵢ), for centred Gaussian z with the `covariance` of each entry."""
    if math.prod(power + 1 for power in powers) > MOST_TERMS:
        raise InputError("This correlator has too many Wick contractions. Use a lower order.")
    return gaussian_moments(covariance)(powers)


def dot(vectors: Array, theta: Array) -> Array:
    """X·θ, with no complex conjugation."""
    return (vectors * theta).sum(-1)


class ConformalNode(ConformalScalar):
    """φ = (X·θ)ⁿ. Its correlators are covariant and crossing symmetric, but not unitary.

    X is the null vector that embeds x. See Halverson, Naskar and Tian (2024).

    Args:
        dim: The dimension of space.
        delta: Δ = −n, from −1 to −16. Other dimensions cannot be sampled.
        density: The law of θ in R^(dim+2): "gaussian", or uniform on the unit "sphere".

    Examples:
        >>> from nnft import fields
        >>> node = fields.ConformalNode(dim=4, delta=-1)
        >>> print(node.moment([[0, 0, 0, 0], [2, 0, 0, 0]]))  # X·Y = −|x − y|²/2
        -2.0
        >>> node.ope_coefficients(exact=True)
        [Fraction(4, 3), Fraction(2, 1)]
    """

    density: str = eqx.field(static=True)

    def __init__(self, dim: int, delta: int, density: str = "gaussian") -> None:
        self.dim, self.delta = arguments.dimension(dim), -node_power(delta)
        self.density = _checks.choice("density", density, ("gaussian", "sphere"))

    @property
    def normals(self) -> int:
        return self.dim + 2

    @property
    def degree(self) -> int:
        return -self.delta if self.density == "gaussian" else 0

    def value(self, normals: Array, x: Points) -> Values:
        theta = normals if self.density == "gaussian" else normals / jnp.sqrt(jnp.sum(normals**2))
        return dot(embed(x), theta) ** -self.delta

    def _mu(self, pairs: int) -> Fraction:
        """μ_p = E|θ|^(2p)/((D + 2)(D + 4)…(D + 2p)): the factor on a Wick sum of p pairs."""
        rising = math.prod(range(self.dim + 2, self.dim + 2 + 2 * pairs, 2))
        return Fraction(1, 1 if self.density == "gaussian" else rising)

    def moments(self, points: PointTuples, powers: Sequence[int] = ()) -> Correlators:
        powers = powers or [-self.delta] * points.shape[1]
        return float(self._mu(sum(powers) // 2)) * wick_sum(-squared_distances(points) / 2, powers)

    def mixed_moment(self, x: ArrayLike, deltas: Sequence[int]) -> float:
        """E Π (Xᵢ·θ)^(−Δᵢ): nodes of several dimensions that share this node's θ."""
        x = self.checked(x)
        _checks.integer("len(x)", len(x), 1, MAX_ORDER)
        powers = [node_power(delta) for delta in arguments.per_axis("deltas", deltas, len(x))]
        return float(arguments.finite_result(self.moments(x[None], powers)[0]))

    def _g(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        # g = (μ_2n/μ_n²) Σ_{a+b+c=n} (n!/(a! b! c!))² u^(−b−c) v^c
        n = -self.delta
        total = sum(
            float(math.comb(n, b) * math.comb(n - b, c)) ** 2 * u ** (-b - c) * v**c
            for b in range(n + 1)
            for c in range(n - b + 1)
        )
        return float(self._mu(2 * n) / self._mu(n) ** 2) * np.asarray(total)

    def ope_coefficients(self, exact: bool = False) -> np.ndarray | list[Fraction]:
        """P₀ … Pₙ in g = Σ Pⱼ G₋₂ⱼ, over scalar blocks: an array, or Fractions if `exact`."""
        # Pⱼ = (μ_2n/μ_n²) C(n, j)² C(2j, j) (b)_2s/(b)_s², with s = n − j and b = D/2 + 1 + 2j
        n, found = -self.delta, []
        for j in range(n + 1):
            b, s = Fraction(self.dim, 2) + 1 + 2 * j, n - j
            ratio = math.prod((b + s + i) / (b + i) for i in range(s))
            count = math.comb(n, j) ** 2 * math.comb(2 * j, j)
            found.append(self._mu(2 * n) / self._mu(n) ** 2 * count * ratio)
        return found if _checks.flag("exact", exact) else np.array(found, float)
