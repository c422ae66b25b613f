"""Elementary functions that vectorise on CPU and keep finite gradients at their edges."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft.errors import InputError

Output = TypeVar("Output")


def economised(taylor: Sequence[float], reach: float, degree: int) -> list[float]:
    """The polynomial of low degree that best follows a power series on [0, reach]."""
    series = np.polynomial.Polynomial(taylor).convert((0, reach), np.polynomial.Chebyshev)
    return [
        float(c) for c in np.real(series.cutdeg(degree).convert(kind=np.polynomial.Polynomial).coef)
    ]


# arcsin(s)/s in powers of s², to float64 rounding for s² ≤ 1/4, and for s² ≤ 1/2.
_TAYLOR = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(50)]
_ARCSIN, _ARCSIN_FAR = economised(_TAYLOR[:30], 0.25, 12), economised(_TAYLOR, 0.5, 19)


@jax.jit  # traced once for each shape, where a sampler would trace its steps many times
def polynomial(coefficients: Sequence[float | Array], x: Array) -> Array:
    """Σ coefficients[n]·xⁿ, unrolled so that it fuses with its neighbours."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def safe_sqrt(x: Array) -> Array:
    """√x, with value and gradient zero for x ≤ 0. NaN stays NaN."""
    vanishes = x <= 0
    return jnp.where(vanishes, 0, jnp.sqrt(jnp.where(vanishes, 1, x)))


def arcsin(x: Array) -> Array:
    """arcsin on [−1, 1]. XLA's own calls a scalar routine for every float64 element."""
    size = jnp.abs(x)
    small = size <= 0.5
    half_gap = (1 - size) / 2
    ratio = polynomial(_ARCSIN, jnp.where(small, x * x, half_gap))
    reflected = math.pi / 2 - 2 * safe_sqrt(half_gap) * ratio
    return jnp.where(small, x * ratio, jnp.where(x < 0, -reflected, reflected))


def arccos(x: Array) -> Array:
    """arccos on [−1, 1]. With one branch fewer it is faster than `arcsin`."""
    half_gap = (1 - jnp.abs(x)) / 2
    square = half_gap * half_gap
    fourth = square * square
    a, b, c, d = (polynomial(_ARCSIN_FAR[i::4], fourth) for i in range(4))  # four chains overlap
    angle = 2 * safe_sqrt(half_gap) * (a + half_gap * b + square * (c + half_gap * d))
    return jnp.where(x < 0, math.pi - angle, angle)


def correlation(covariance: Array, std1: Array, std2: Array) -> Array:
    """The correlation, zero where a variance is, and exactly ±1 within rounding of ±1.

    Kinked activations have a square-root singularity at ±1, which would turn rounding on the
    diagonal and at duplicate inputs into an error in the eighth digit.
    """
    inverse1, inverse2 = (1 / jnp.where(std > 0, std, 1) for std in (std1, std2))
    c = covariance * inverse1 * inverse2
    edge = 1 - 16 * float(jnp.finfo(c.dtype).eps)
    return jnp.where(c > edge, 1, jnp.where(c < -edge, -1, c))


def derivatives(function: Callable[[Array], Output], x: Array, highest: int) -> list[Output]:
    """f(x), f′(x), … by nested `jax.jvp`, for a function of a number or an elementwise one."""
    if highest == 0:
        return [function(x)]
    lower = partial(derivatives, function, highest=highest - 1)
    values, slopes = jax.jvp(lower, (x,), (jnp.ones_like(x),))
    return [*values, slopes[-1]]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def refusing_derivatives(reason: str, value: Output) -> Output:
    """The value itself, but a derivative through it raises an `InputError` with this reason."""
    return value


@refusing_derivatives.defjvp
def _refusal(reason: str, *_: object) -> NoReturn:
    raise InputError(reason)
