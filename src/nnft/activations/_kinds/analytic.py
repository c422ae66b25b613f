"""Closed forms that are smooth in the pair's covariance matrix, also where that is singular."""

import abc
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from nnft.activations._base import ClosedForm
from nnft.algebra.elementary import correlation
from nnft.jobs.hardware import cpu_barrier


def tangent_only(value: Array) -> Array:
    """Zero, with the derivatives of `value`."""
    return value - lax.stop_gradient(value)


class Pair(NamedTuple):
    """A covariance matrix K, with two combinations of its entries that may cancel."""

    variance1: Array
    variance2: Array
    covariance: Array
    determinant: Array
    """det K/((1 + K₁₁)(1 + K₂₂)), which cannot overflow."""
    gap: Array
    """K₁₁ + K₂₂ − 2|K₁₂|: the variance of z₁ − z₂ or of z₁ + z₂, whichever is less."""

    @classmethod
    def of(cls, std1: Array, std2: Array, covariance: Array, sine: Array | None = None) -> Self:
        """Exact for parallel inputs, whose rounding would otherwise grow layer after layer.

        `sine` is √(1 − c²) where that is known better than c, and negative elsewhere.
        """
        c = cpu_barrier(correlation(covariance, std1, std2))  # worked out once for all its uses
        variance1, variance2 = std1 * std1, std2 * std2
        covariance = jnp.where(jnp.abs(c) == 1, c * std1 * std2, covariance)
        square, versine = (1 - c) * (1 + c), 1 - jnp.abs(c)
        if sine is not None:
            square = jnp.where(sine >= 0, sine * sine, square)
            versine = square / (1 + jnp.abs(c))
        share1, share2 = (variance * (1 / (1 + variance)) for variance in (variance1, variance2))
        determinant, gap = square * share1 * share2, (std1 - std2) ** 2 + 2 * std1 * std2 * versine
        return cls(variance1, variance2, covariance, determinant, gap)

    def with_derivatives_of(
        self, variance1: Array, variance2: Array, covariance: Array, determinant: Array | None
    ) -> Self:
        """The same numbers, with the derivatives of these entries, which no square root spoils.

        `determinant` is det K where that is known better than K, and negative elsewhere.
        """
        inverse1, inverse2 = 1 / (1 + variance1), 1 / (1 + variance2)
        scaled = (variance1 * inverse1) * (variance2 * inverse2)
        scaled -= (covariance * inverse1) * (covariance * inverse2)
        overlap = 2 * jnp.where(covariance < 0, -covariance, covariance)
        gap = variance1 + variance2 - overlap
        if determinant is not None:
            scaled = jnp.where(determinant >= 0, determinant * inverse1 * inverse2, scaled)
            total = variance1 + variance2 + overlap
            cancels = (determinant >= 0) & (total > 1)
            product = (variance1 - variance2) ** 2 + 4 * determinant  # gap·total
            gap = jnp.where(cancels, product / jnp.where(cancels, total, 1), gap)
        entries = variance1, variance2, covariance, scaled, gap
        both = zip(self, entries, strict=True)
        return type(self)(*(lax.stop_gradient(own) + tangent_only(new) for own, new in both))

    @property
    def inverses(self) -> tuple[Array, Array]:
        """1/(1 + K₁₁) and 1/(1 + K₂₂)."""
        return 1 / (1 + self.variance1), 1 / (1 + self.variance2)

    @property
    def inverse_scale(self) -> Array:
        """1/√((1 + K₁₁)(1 + K₂₂))."""
        return lax.rsqrt(1 + self.variance1) * lax.rsqrt(1 + self.variance2)

    def shifted_determinant(self, one: float, factor: float | Array = 1) -> Array:
        """det(one + factor·K), scaled like `determinant`. Its terms are all positive."""
        first, second = self.inverses
        trace = (self.variance1 * first) * second + (self.variance2 * second) * first
        return one**2 * first * second + one * factor * trace + factor**2 * self.determinant


class Analytic(ClosedForm):
    """An activation whose averages are analytic functions of the covariance matrix."""

    @abc.abstractmethod
    def formula(self, pair: Pair) -> tuple[Array, Array]:
        """⟨φ(z₁)φ(z₂)⟩ and ⟨φ′(z₁)φ′(z₂)⟩."""

    def pair(self, std1: Array, std2: Array, covariance: Array) -> tuple[Array, Array]:
        return self.formula(Pair.of(std1, std2, covariance))

    def table(
        self, covariance: Array, left: Array, right: Array, sine: Array | None = None
    ) -> tuple[Array, Array]:
        return self.formula(Pair.of(left, right, covariance, sine))
