"""The built-in activations. In the formulas, c is the correlation and K the covariance."""

import abc
import math
from itertools import product
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnft import _checks
from nnft.activations._base import Activation, ClosedForm
from nnft.activations._kinds.analytic import Analytic, Pair
from nnft.algebra.elementary import arccos, arcsin, correlation, safe_sqrt
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.jobs.hardware import cpu_barrier

KINK_AT_ZERO = Landmarks(scale=math.inf, smooth=False)


class PiecewiseLinear(ClosedForm):
    """z for z > 0, and s·z otherwise. With θ = arccos c, as Cho and Saul (2009) give for ReLU,

    ⟨φ′φ′⟩ = (1 + s²)/2 − (1 − s)²·θ/2π,
    ⟨φφ⟩ = σ₁σ₂·(c·⟨φ′φ′⟩ + (1 − s)²·sin θ/2π).
    """

    @property
    @abc.abstractmethod
    def negative_slope(self) -> float | Array: ...

    def __call__(self, z: Array) -> Array:
        return jnp.where(z > 0, z, jnp.asarray(self.negative_slope, z.dtype) * z)

    @property
    def landmarks(self) -> Landmarks:
        return KINK_AT_ZERO

    def pair(self, std1: Array, std2: Array, covariance: Array) -> tuple[Array, Array]:
        # The barriers have shared terms worked out once.
        c = cpu_barrier(correlation(covariance, std1, std2))
        negative_slope = jnp.asarray(self.negative_slope, c.dtype)
        gain, even = (1 + negative_slope**2) / 2, (1 - negative_slope) ** 2 / (2 * math.pi)
        slope = cpu_barrier(gain - even * arccos(c))
        return std1 * std2 * (slope * c + even * safe_sqrt((1 - c) * (1 + c))), slope

    def mean(self, std: Array) -> Array:
        return (1 - jnp.asarray(self.negative_slope, std.dtype)) * std / math.sqrt(2 * math.pi)

    def squares(self, std: Array) -> Array:
        gain = (1 + jnp.asarray(self.negative_slope, std.dtype) ** 2) / 2
        return gain * jnp.stack([std * std, jnp.ones_like(std)])


class Relu(PiecewiseLinear):
    """max(z, 0)."""

    negative_slope: ClassVar[float] = 0.0


class Abs(PiecewiseLinear):
    """|z|."""

    negative_slope: ClassVar[float] = -1.0


class Linear(PiecewiseLinear):
    """z."""

    negative_slope: ClassVar[float] = 1.0


class LeakyRelu(PiecewiseLinear):
    """z for z > 0, and slope·z otherwise."""

    slope: float | Array

    def __init__(self, slope: float | Array = 0.01) -> None:
        self.slope = _checks.scalar("slope", slope, -1e100)

    @property
    def name(self) -> str:
        return "leaky_relu"

    @property
    def negative_slope(self) -> float | Array:
        return self.slope


class Sign(ClosedForm):
    """sign z, with ⟨φφ⟩ = (2/π)·arcsin c."""

    def __call__(self, z: Array) -> Array:
        return jnp.sign(z)

    @property
    def landmarks(self) -> Landmarks:
        return KINK_AT_ZERO._replace(continuous=False)

    @property
    def angle_sensitive(self) -> bool:
        return True

    def pair(self, std1: Array, std2: Array, covariance: Array) -> tuple[Array, Array]:
        return self.table(covariance, std1, std2)

    def table(
        self, covariance: Array, left: Array, right: Array, sine: Array | None = None
    ) -> tuple[Array, Array]:
        c = correlation(covariance, left, right)
        angle = arcsin(c)
        if sine is not None:
            known = (sine >= 0) & (sine < 0.5)
            angle = jnp.where(known, jnp.sign(c) * (math.pi / 2 - arcsin(sine)), angle)
        return 2 / math.pi * angle, jnp.zeros_like(angle)


class Erf(Analytic):
    """erf z, with ⟨φφ⟩ = (2/π)·arcsin(K₁₂/√((½+K₁₁)(½+K₂₂))), by Williams (1996).

    Its slope has ⟨φ′φ′⟩ = (2/π)/√det(½ + K).
    """

    def __call__(self, z: Array) -> Array:
        return lax.erf(z)

    @property
    def angle_sensitive(self) -> bool:
        return True

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        c = pair.covariance * lax.rsqrt(0.5 + pair.variance1) * lax.rsqrt(0.5 + pair.variance2)
        slope = pair.inverse_scale / jnp.sqrt(pair.shifted_determinant(0.5))
        return 2 / math.pi * arcsin(c), 2 / math.pi * slope


class Gelu(Analytic):
    """z·Φ(z), with the exact normal distribution function Φ.

    With S = 1/√((1 + K₁₁)(1 + K₂₂)), r = S·K₁₂ and the orthant probability O = ¼ + arcsin(r)/2π,

        ⟨φφ⟩ = K₁₂·O + S·(r² + K₁₁K₂₂(1 − r²))/(2π√(1 − r²)),

    and ⟨φ′φ′⟩ is its derivative by K₁₂.
    """

    def __call__(self, z: Array) -> Array:
        return jax.nn.gelu(z, approximate=False)

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        (inverse1, inverse2), inverse_scale = pair.inverses, pair.inverse_scale
        r = pair.covariance * inverse_scale
        determinant = pair.shifted_determinant(1)  # det(1 + K)·S², which is 1 − r²
        orthant = 0.25 + arcsin(r) / (2 * math.pi)
        density = 1 / (2 * math.pi * jnp.sqrt(determinant))
        rest = r * r * inverse_scale + pair.variance1 * inverse_scale * pair.variance2 * determinant
        slope = orthant + density * r * (
            inverse1 + inverse2 + inverse_scale * inverse_scale / determinant
        )
        return pair.covariance * orthant + density * rest, slope


class _Sinusoid(Analytic):
    """cos(z − phase). Products of cosines are sums of cosines, whose averages are Gaussian."""

    quarter_turns: ClassVar[int]

    @property
    def landmarks(self) -> Landmarks:
        return Landmarks(scale=math.inf, resolution=3)

    @property
    def settled_std(self) -> float:
        return 5.0

    def mean(self, std: Array) -> Array:
        return (1 - self.quarter_turns) * jnp.exp(-std * std / 2)

    @property
    def angle_sensitive(self) -> bool:
        return True

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        # exp(−(K₁₁ + K₂₂)/2) times sinh K₁₂ and cosh K₁₂, with no factor that can overflow
        sign = jnp.where(pair.covariance < 0, -1, 1)
        size, larger = sign * pair.covariance, jnp.exp(-pair.gap / 2) / 2
        gap = larger * jnp.expm1(-2 * size)
        sines, cosines = -sign * gap, 2 * larger + gap
        return (sines, cosines) if self.quarter_turns else (cosines, sines)

    def product(self, root: Array, powers: Array, units: Array) -> Array:
        owner = (jnp.arange(4)[:, None] >= jnp.cumsum(powers)).sum(1)
        signs = np.array(list(product((1, -1), repeat=4)))
        phases = np.cos(signs.sum(1) * self.quarter_turns * math.pi / 2)
        waves = jnp.exp(-((signs @ root[owner]) ** 2).sum(1) / 2)
        exact = (phases * waves).mean() / units[owner].prod()
        # For small variances the sum cancels, while the integrand is all but a polynomial.
        gentle = jnp.abs(root).max() < 0.3
        return lax.cond(gentle, lambda: _Gentle(self).product(root, powers, units), lambda: exact)


class _Gentle(Activation):
    """A sinusoid within a fraction of its period, where the default rule is enough."""

    wave: _Sinusoid

    def __call__(self, z: Array) -> Array:
        return self.wave(z)


class Sin(_Sinusoid):
    """sin z, with ⟨φφ⟩ = exp(−(K₁₁+K₂₂)/2)·sinh K₁₂."""

    quarter_turns: ClassVar[int] = 1

    def __call__(self, z: Array) -> Array:
        return jnp.sin(z)


class Cos(_Sinusoid):
    """cos z, with ⟨φφ⟩ = exp(−(K₁₁+K₂₂)/2)·cosh K₁₂."""

    quarter_turns: ClassVar[int] = 0

    def __call__(self, z: Array) -> Array:
        return jnp.cos(z)


class Tanh(Activation):
    """tanh z."""

    def __call__(self, z: Array) -> Array:
        return jnp.tanh(z)

    @property
    def angle_sensitive(self) -> bool:
        return True


class Sigmoid(Activation):
    """1/(1 + e⁻ᶻ)."""

    def __call__(self, z: Array) -> Array:
        return jax.nn.sigmoid(z)

    @property
    def angle_sensitive(self) -> bool:
        return True


class Softplus(Activation):
    """ln(1 + eᶻ)."""

    def __call__(self, z: Array) -> Array:
        return jax.nn.softplus(z)


class Silu(Activation):
    """z/(1 + e⁻ᶻ)."""

    def __call__(self, z: Array) -> Array:
        return jax.nn.silu(z)
