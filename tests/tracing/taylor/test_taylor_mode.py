"""Taylor mode against contour integrals: primitives, loops and custom derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from nnft import learners
from nnft.errors import InputError, NumericalError, SlowSeriesWarning
from nnft.learners import Learner
from nnft.tracing.taylor.expansion import taylor
from tests.learners.support import MATRIX, V, Y


def cauchy(f, order, radius=0.15):
    """Taylor coefficients from values on a circle in the complex plane."""
    values = np.array([f(Y + V * radius * np.exp(2j * np.pi * k / 32)) for k in range(32)])
    return np.fft.fft(values, axis=0).real[: order + 1] / 32 / radius ** np.c_[: order + 1]


def smooth(m, erf, y):
    positive = 2 + y
    parts = [m.exp(y), m.expm1(y), m.tanh(y), m.sin(y), m.cos(y), m.sinh(y), m.cosh(y), m.tan(y)]
    parts += [m.arctan(y), m.arcsin(y), m.log(positive), m.log1p(y), m.sqrt(positive), erf(y)]
    parts += [y**2.0, y**3, positive**-2, positive**0.3, positive**y, y / positive, m.cumsum(y)]
    return m.concatenate([*parts, m.outer(y, y) @ y, m.tile(y, 2), m.prod(y)[None]])


def test_smooth_primitives_match_contour_integrals():
    found = learners.series(Learner(lambda y: smooth(jnp, lax.erf, y)), V, 4, base=Y)
    expected = cauchy(lambda y: smooth(np, special.erf, y), 4)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_the_modulus_of_a_complex_series_is_no_kink():
    found = learners.series(Learner(lambda y: jnp.abs(1j + y)), V, 2, base=Y)
    np.testing.assert_allclose(found, cauchy(lambda y: np.sqrt(1 + y * y), 2), atol=1e-12)


def test_loops_branches_and_indexing():
    def f(y):
        scanned = lax.scan(lambda c, x: (c * x, c + x), 1.0, y)[1]
        looped = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * y), (0, y))[1]
        chosen = lax.cond(y[0] > 0, jax.nn.sigmoid, jnp.zeros_like, y)
        scattered = jax.grad(lambda y: (y[np.array([0, 0, 2])] ** 3).sum())(y)
        parts = jnp.sort(y), jax.checkpoint(jax.nn.softmax)(y), jax.nn.relu(y), lax.rsqrt(y + 2)
        return jnp.concatenate([scanned, looped, chosen, scattered, *parts])

    def by_hand(y):
        scanned = np.cumprod([1, *y[:2]]) + y
        parts = y[[1, 0, 2]], np.exp(y) / np.exp(y).sum(), y * (Y > 0), (y + 2) ** -0.5
        return np.concatenate([scanned, y**3, 1 / (1 + np.exp(-y)), y**2 * [6, 0, 3], *parts])

    found = learners.series(Learner(f), V, 3, base=Y)
    np.testing.assert_allclose(found, cauchy(by_hand, 3), atol=1e-10)


def test_memory_does_not_grow_with_the_steps(x64):
    def working_bytes(steps):
        def iterate(y):
            return lax.scan(lambda x, _: (jnp.tanh(x + y), None), y, length=steps)[0]

        expand = jax.jit(lambda *terms: taylor(iterate, terms).terms)
        return expand.lower(Y, V, V).compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(10) == working_bytes(100_000)


def test_custom_derivatives_are_honoured():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, dx: (rounded(*x), dx[0]))
    learner = Learner(lambda y: jnp.concatenate([jax.nn.relu(y), rounded(y + y**2), y**2.0]))
    assert learners.series(learner, [1.0], 2).tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 1]]


def test_the_fallback_names_its_primitive():
    learner = Learner(lambda y: jnp.linalg.solve(MATRIX + jnp.diag(y), y))
    with pytest.warns(SlowSeriesWarning, match="custom_linear_solve"):
        found = learners.series(learner, V, 2, base=Y)
    expected = cauchy(lambda y: np.linalg.solve(MATRIX + np.diag(y), y), 2)
    np.testing.assert_allclose(found, expected, atol=1e-11)


def test_a_missing_derivative_is_reported():
    with pytest.raises(NumericalError, match="order 1 is not finite"):
        learners.series(Learner(jnp.sqrt), [1.0], 1)
    with pytest.raises(InputError, match="from_function"):
        Learner(np.tanh)([1.0])
    with pytest.raises(InputError, match="black box"):
        learners.series(learners.from_function(np.tanh), [1.0])
