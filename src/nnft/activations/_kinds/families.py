"""Exponentials and polynomials, which grow or oscillate but have closed-form kernels."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnft import _checks
from nnft.activations._base import ClosedForm
from nnft.activations._kinds.analytic import Analytic, Pair
from nnft.activations._kinds.builtin import KINK_AT_ZERO
from nnft.algebra.elementary import arcsin, correlation, polynomial, safe_sqrt
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.errors import InputError

_HIGHEST_DEGREE = 16
_NO_BENDS = Landmarks(scale=math.inf)


class Exp(Analytic):
    """exp(rate·z), with ⟨φφ⟩ = exp(rate²(K₁₁ + K₂₂ + 2K₁₂)/2)."""

    rate: float | Array

    def __init__(self, rate: float | Array = 1.0) -> None:
        self.rate = _checks.scalar("rate", rate, -1e100)

    def __call__(self, z: Array) -> Array:
        return jnp.exp(jnp.asarray(self.rate, z.dtype) * z)

    @property
    def landmarks(self) -> Landmarks:
        return _NO_BENDS

    def mean(self, std: Array) -> Array:
        return self.pair(std, 0 * std, 0 * std)[0]

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        square = jnp.asarray(self.rate, pair.covariance.dtype) ** 2
        value = jnp.exp(square * ((pair.variance1 + pair.variance2) / 2 + pair.covariance))
        return value, square * value


class Gaussian(Analytic):
    """exp(−gamma·z²), with ⟨φφ⟩ = det(1 + 2·gamma·K)^(−1/2)."""

    gamma: float | Array

    def __init__(self, gamma: float | Array = 1.0) -> None:
        self.gamma = _checks.scalar("gamma", gamma)

    def __call__(self, z: Array) -> Array:
        return jnp.exp(-jnp.asarray(self.gamma, z.dtype) * z * z)

    def mean(self, std: Array) -> Array:
        return self.pair(std, 0 * std, 0 * std)[0]

    @property
    def angle_sensitive(self) -> bool:
        return True

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        twice = 2 * jnp.asarray(self.gamma, pair.covariance.dtype)
        value = pair.inverse_scale * lax.rsqrt(pair.shifted_determinant(1, twice))
        return value, twice**2 * (pair.covariance * value) * value**2


class Gabor(Analytic):
    """exp(−z²)·sin z. The envelope leaves a narrower Gaussian, over which the sines average.

    With D = det(1 + 2K),

        ⟨φφ⟩ = exp(−(K₁₁ + K₂₂ + 4·det K)/2D)·sinh(K₁₂/D)/√D,

    and ⟨φ′φ′⟩ is its derivative by K₁₂.
    """

    def __call__(self, z: Array) -> Array:
        return jnp.exp(-z * z) * jnp.sin(z)

    def mean(self, std: Array) -> Array:
        return jnp.zeros_like(std)

    @property
    def angle_sensitive(self) -> bool:
        return True

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        inverse_scale, trace = pair.inverse_scale, pair.variance1 + pair.variance2

        def value(step: Array) -> Array:
            """At the covariance K₁₂ + step/inverse_scale."""
            moved = pair._replace(
                determinant=pair.determinant - 2 * pair.covariance * inverse_scale * step
            )
            inverse = 1 / moved.shifted_determinant(1, 2)  # of det(1 + 2K), over shrink²
            exponent = (trace * inverse_scale * inverse_scale / 2 + 2 * moved.determinant) * inverse
            envelope = inverse_scale * jnp.sqrt(inverse) * jnp.exp(-exponent)
            return envelope * jnp.sinh(
                (pair.covariance * inverse_scale + step) * (inverse_scale * inverse)
            )

        zero = jnp.zeros_like(pair.determinant)
        return jax.jvp(value, (zero,), (zero + inverse_scale,))  # Price's theorem


class Rbf(Analytic):
    """√2·sin(√(2·gamma)·z + π/4), whose kernel is exp(−gamma·(K₁₁ + K₂₂ − 2K₁₂))."""

    gamma: float | Array

    def __init__(self, gamma: float | Array = 1.0) -> None:
        self.gamma = _checks.scalar("gamma", gamma)

    def __call__(self, z: Array) -> Array:
        return math.sqrt(2) * jnp.sin(
            jnp.sqrt(2 * jnp.asarray(self.gamma, z.dtype)) * z + math.pi / 4
        )

    @property
    def landmarks(self) -> Landmarks:
        return _NO_BENDS._replace(resolution=3)

    def mean(self, std: Array) -> Array:
        return self.pair(std, 0 * std, 0 * std)[0]

    @property
    def angle_sensitive(self) -> bool:
        return True

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        distance = pair.gap - 4 * jnp.where(pair.covariance < 0, pair.covariance, 0)
        gamma = jnp.asarray(self.gamma, distance.dtype)
        value = jnp.exp(-gamma * distance)
        return value, 2 * gamma * value


class Polynomial(Analytic):
    """Σ coefficients[n]·zⁿ, with ⟨φφ⟩ = Σ ⟨φ⁽ⁿ⁾⟩₁⟨φ⁽ⁿ⁾⟩₂·K₁₂ⁿ/n!."""

    coefficients: tuple[float | Array, ...]

    def __init__(self, coefficients: Sequence[float] | Array = (0.0, 0.0, 1.0)) -> None:
        if not (hasattr(coefficients, "__len__") and 2 <= len(coefficients) <= _HIGHEST_DEGREE + 1):
            raise InputError(f"`coefficients` must list 2 to {_HIGHEST_DEGREE + 1} numbers.")
        self.coefficients = tuple(_checks.scalar("coefficients", c, -1e100) for c in coefficients)

    def __call__(self, z: Array) -> Array:
        return polynomial([jnp.asarray(c, z.dtype) for c in self.coefficients], z)

    @property
    def landmarks(self) -> Landmarks:
        return _NO_BENDS

    def _taylor(self, variance: Array, n: int) -> Array:
        """⟨φ⁽ⁿ⁾⟩/n!."""
        terms = [
            jnp.asarray(c, variance.dtype)
            * float(math.comb(n + 2 * m, n) * math.prod(range(1, 2 * m, 2)))
            for m, c in enumerate(self.coefficients[n::2])
        ]
        return polynomial(terms, variance)

    def mean(self, std: Array) -> Array:
        return self._taylor(std * std, 0)

    def formula(self, pair: Pair) -> tuple[Array, Array]:
        variance1, variance2, covariance = pair.variance1, pair.variance2, pair.covariance
        value = slope = jnp.zeros_like(covariance)
        for n in reversed(range(len(self.coefficients))):
            term = (
                float(math.factorial(n)) * self._taylor(variance1, n) * self._taylor(variance2, n)
            )
            value, slope = value * covariance + term, slope * covariance + value
        return value, slope


class Hermite(Polynomial):
    """Heₙ(z)/√n!, whose kernel is cⁿ at unit variance."""

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int = 2) -> None:
        self.degree = _checks.integer("degree", degree, 1, _HIGHEST_DEGREE)
        basis = np.polynomial.hermite_e.herme2poly([0] * self.degree + [1])
        super().__init__(list(basis / math.sqrt(math.factorial(self.degree))))


class Monomial(Polynomial):
    """z to the power `degree`."""

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int = 2) -> None:
        self.degree = _checks.integer("degree", degree, 1, _HIGHEST_DEGREE)
        super().__init__([0] * self.degree + [1])


class RectifiedMonomial(ClosedForm):
    """zⁿ for z > 0, and zero otherwise. Degree 0 is a step.

    Its averages are the arc-cosine kernels of Cho and Saul (2009).
    """

    degree: int = eqx.field(static=True)

    def __init__(self, degree: int = 2) -> None:
        self.degree = _checks.integer("degree", degree, 0, _HIGHEST_DEGREE)

    def __call__(self, z: Array) -> Array:
        return jnp.where(z > 0, lax.integer_pow(z, self.degree), 0)

    @property
    def name(self) -> str:
        return "rectified_monomial"

    @property
    def landmarks(self) -> Landmarks:
        return KINK_AT_ZERO._replace(continuous=self.degree > 0)

    def mean(self, std: Array) -> Array:
        n = self.degree
        at_unit_variance = 2 ** (n / 2 - 1) * math.gamma((n + 1) / 2) / math.sqrt(math.pi)
        return jnp.where(std <= 0, 0, std**n * at_unit_variance)

    def pair(self, std1: Array, std2: Array, covariance: Array) -> tuple[Array, Array]:
        """With Jₙ = ⟨u₊ⁿv₊ⁿ⟩ at unit variance, Jₙ₊₁ = (2n + 1)·c·Jₙ + n²(1 − c²)·Jₙ₋₁."""
        c, scale = correlation(covariance, std1, std2), std1 * std2
        lower = jnp.where(scale > 0, 0.25 + arcsin(c) / (2 * math.pi), 0)
        if self.degree == 0:
            return lower, jnp.zeros_like(lower)
        gap = (1 - c) * (1 + c)
        upper = c * lower + safe_sqrt(gap) / (2 * math.pi)
        for n in range(1, self.degree):
            lower, upper = upper, (2 * n + 1) * c * upper + n * n * gap * lower
        return scale**self.degree * upper, self.degree**2 * scale ** (self.degree - 1) * lower
