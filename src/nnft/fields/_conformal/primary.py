"""Conformal primaries that are polynomials in X·θ, with their products and sums.

The construction is that of Halverson, Naskar and Tian (2024).
"""

import abc
import math
from functools import cache
from typing import Unpack

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.special import poch

from nnft import _checks
from nnft.algebra.combinatorics.joint_cumulants import joint_cumulant
from nnft.algebra.combinatorics.partitions import set_partitions
from nnft.errors import InputError
from nnft.fields import _arguments as arguments
from nnft.fields._conformal.embedding import checked_ratios, separated
from nnft.fields._field import MAX_ORDER
from nnft.fields._from_moments import ComplexValued
from nnft.fields._shapes import ComponentTuples, Correlators, Points, PointTuples, Values
from nnft.sampling import Estimate
from nnft.sampling._ensemble import Cost
from nnft.sampling._options import MomentOptions
from nnft.sampling._random import normal

_SCALAR = "a scalar conformal field, such as a ConformalNode"


class Embedded(ComplexValued):
    """A homogeneous function of standard normal numbers, whose common length is integrated out."""

    delta: int = eqx.field(static=True)

    @property
    @abc.abstractmethod
    def normals(self) -> int:
        """How many standard normal numbers a draw takes."""

    @property
    @abc.abstractmethod
    def degree(self) -> int:
        """The power by which `value` scales with them."""

    @abc.abstractmethod
    def value(self, normals: Array, x: Points) -> Values:
        """The field of one draw."""

    @abc.abstractmethod
    def moments(self, points: PointTuples) -> Correlators:
        """E Π φ, exactly, for points of shape (entries, order, dim)."""

    def draw(self, key: PRNGKeyArray, x: Points) -> Values:
        return self.value(normal(key, (self.normals,), x.dtype), x)

    def draw_reduced(self, key: PRNGKeyArray, x: Points) -> Values:
        normals = normal(key, (self.normals,), x.dtype)
        return self.value(normals / jnp.sqrt(jnp.mean(normals**2)), x)

    def radial_moment(self, order: int) -> float:
        # For n normal numbers, E (|θ|²/n)^p = (n/2)_p/(n/2)^p, with the rising factorial.
        half, power = self.normals / 2, order * self.degree / 2
        return float(poch(half, power) / half**power)

    def cost(self, shape: tuple[int, ...]) -> Cost:
        return Cost(2 * self.normals * shape[0], 32 * self.normals * shape[0])

    def cumulants(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        return joint_cumulant(lambda block: self.moments(points[:, block]), points.shape[1])

    def moment(self, x: ArrayLike) -> complex:
        """The whole correlator E Π φ(xᵢ) over the rows of `x`, exactly."""
        x = self.checked(x)
        _checks.integer("len(x)", len(x), 1, MAX_ORDER)
        with np.errstate(over="ignore", invalid="ignore"):
            return arguments.finite_result(self.moments(x[None])[0])


class ConformalScalar(Embedded):
    """A scalar primary. `a * b` multiplies independent ones, and `a.sum(N)` adds copies."""

    def g(self, u: ArrayLike, v: ArrayLike) -> np.ndarray:
        """⟨1234⟩/(⟨12⟩⟨34⟩) as a function of the cross-ratios."""
        with np.errstate(over="ignore", invalid="ignore"):
            return arguments.finite_result(self._g(*checked_ratios(u, v)))

    @abc.abstractmethod
    def _g(self, u: np.ndarray, v: np.ndarray) -> np.ndarray: ...

    def measure_g(
        self,
        x: ArrayLike,
        samples: int | None = None,
        seed: int = 0,
        **options: Unpack[MomentOptions],
    ) -> Estimate:
        """The same at four points, with all three correlators sampled.

        `options` are those of `nnft.measure`, such as `executor` and `checkpoint`.
        """
        separated(x, 4)
        factors = np.array([[0, 1, 2, 3], [0, 1, -1, -1], [2, 3, -1, -1]])
        moments = self.sample_moments(self.checked(x), factors, samples, seed, **options)[0]
        return moments[0] / (moments[1] * moments[2])

    def __mul__(self, other: "ConformalScalar") -> "NodeProduct":
        return NodeProduct(self, other)

    def sum(self, width: float, weights: str = "signs") -> "NodeSum":
        """N^(−1/2) Σ wᵢφᵢ over independent copies, with w random "signs" or "gaussian".

        `width=math.inf` is the generalised free field, which can be calculated but not sampled.
        """
        return NodeSum(self, width, weights)


class NodeProduct(ConformalScalar):
    """The product of two independent fields: their dimensions add and their g multiply.

    Make one with `left * right`.
    """

    left: ConformalScalar
    right: ConformalScalar

    def __init__(self, left: ConformalScalar, right: ConformalScalar) -> None:
        self.left = _checks.instance("left", left, ConformalScalar, _SCALAR)
        self.right = _checks.instance("right", right, ConformalScalar, _SCALAR)
        if left.dim != right.dim:
            raise InputError("A conformal field can be multiplied only by one of the same `dim`.")
        self.dim, self.delta = left.dim, left.delta + right.delta

    @property
    def normals(self) -> int:
        return self.left.normals + self.right.normals

    @property
    def degree(self) -> int:
        return self.left.degree + self.right.degree

    def value(self, normals: Array, x: Points) -> Values:
        first = self.left.normals
        return self.left.value(normals[:first], x) * self.right.value(normals[first:], x)

    def moments(self, points: PointTuples) -> Correlators:
        return self.left.moments(points) * self.right.moments(points)

    def _g(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.left.g(u, v) * self.right.g(u, v)


class NodeSum(ConformalScalar):
    """Independent copies with random weights, which remove the odd correlators.

    Make one with `node.sum(width)`.
    """

    node: ConformalScalar
    width: float = eqx.field(static=True)
    gaussian: bool = eqx.field(static=True)

    def __init__(self, node: ConformalScalar, width: float, weights: str) -> None:
        self.node = _checks.instance("node", node, ConformalScalar, _SCALAR)
        infinite = isinstance(width, float) and width == math.inf
        self.width = width if infinite else arguments.width(width)
        self.dim, self.delta = node.dim, node.delta
        self.gaussian = _checks.choice("weights", weights, ("signs", "gaussian")) == "gaussian"

    @property
    def normals(self) -> int:
        if self.width == math.inf:
            raise InputError("An infinite sum of nodes cannot be sampled. Choose a finite width.")
        return int(self.width) * (self.node.normals + 1)

    @property
    def degree(self) -> int:
        return self.node.degree + 1 if self.gaussian else self.node.degree

    def value(self, normals: Array, x: Points) -> Values:
        rows = normals.reshape(int(self.width), -1)
        weights = rows[:, :1] if self.gaussian else jnp.sign(rows[:, :1])
        nodes = eqx.filter_vmap(lambda row: self.node.value(row, x))(rows[:, 1:])
        return (weights * nodes).sum(0) / self.width**0.5

    def cumulants(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        order = points.shape[1]
        if order % 2:
            return np.zeros(len(points))

        def term(block: tuple[int, ...]) -> np.ndarray:
            weight = math.prod(range(1, len(block), 2)) if self.gaussian else 1
            return weight * self.node.moments(points[:, block])

        return self.width ** (1 - order / 2) * joint_cumulant(term, order, even=True)

    def moments(self, points: PointTuples) -> Correlators:
        order, total = points.shape[1], np.zeros(len(points))
        connected = cache(lambda block: self.cumulants(points[:, block], np.zeros(0)))
        for blocks in set_partitions(order, tuple(range(2, order + 2, 2))):
            total += math.prod(map(connected, blocks))
        return total

    def _g(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        # g_N = (1 − 1/N) g_free + E w⁴ g/N, with g_free = 1 + u^Δ + (u/v)^Δ
        free = 1 + u**self.delta + (u / v) ** self.delta
        return free + ((3 if self.gaussian else 1) * self.node.g(u, v) - free) / self.width
