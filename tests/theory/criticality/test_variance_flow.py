"""`fixed_point`, `phase_diagram` and `susceptibilities` share one search, and must agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from nnft import nn, theory


def shifted_softplus(z):
    """Below z = 1e-16 this is all rounding."""
    return jax.nn.softplus(z) - np.log(2)


def three_ways(activation, sigma_w, sigma_b, start=1.0):
    """K*, χ∥ and χ⊥ by quadrature, from the table, and from the pure function."""
    found = (
        theory.fixed_point(activation, sigma_w, sigma_b, start=start),
        theory.phase_diagram(activation, [sigma_w, 0.5], [sigma_b], start=start),
        theory.susceptibilities(activation, sigma_w, sigma_b, start),
    )
    names = "variance", "chi_parallel", "chi_perp"
    return np.array([[np.ravel(getattr(each, name))[0] for name in names] for each in found])


@pytest.mark.parametrize(
    ("activation", "sigma_w", "sigma_b", "chi"),
    [
        ("relu", 1.2, 0.0, 0.72),
        ("relu", 1.2, 1e-8, 0.72),
        ("relu", 1.2, 0.3, 0.72),
        (jax.nn.relu6, 1.2, 0.0, 0.72),
        (shifted_softplus, 0.8, 0.0, 0.16),
        (shifted_softplus, 2**0.5, 0.0, 0.5),
    ],
)
def test_where_the_map_is_linear(activation, sigma_w, sigma_b, chi, x64):
    expected = [sigma_b**2 / (1 - chi), chi, chi]
    np.testing.assert_allclose(three_ways(activation, sigma_w, sigma_b), [expected] * 3, 1e-6)


@pytest.mark.parametrize("start", [0.01, 100.0])
def test_each_start_reaches_the_root_that_layers_reach(start, x64):
    """gelu at these sigmas has two stable fixed points."""
    sigma_w, sigma_b = 1.413, 0.38
    z = np.linspace(-10, 10, 2_001)
    weights, variance = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum(), start

    @jax.jit
    def layer(variance):
        values = jax.nn.gelu(jnp.sqrt(variance) * z, approximate=False)
        return sigma_b**2 + sigma_w**2 * weights @ values**2

    for _ in range(30_000):
        variance = layer(variance)
    np.testing.assert_allclose(three_ways("gelu", sigma_w, sigma_b, start)[:, 0], variance, 1e-4)


def test_derivatives_at_a_kink_without_biases(x64):
    """K* = σb²/(1 − σw²/2), and χ∥ = χ⊥ = σw²/2."""

    def fields(sigmas):
        return jnp.stack(theory.susceptibilities("relu", *sigmas))

    sigmas = jnp.array([1.2, 0.0])
    np.testing.assert_allclose(jax.jacfwd(fields)(sigmas)[:, 0], [0, 1.2, 1.2], atol=1e-12)
    second = jax.jacfwd(jax.jacfwd(fields))(sigmas)[:, 1, 1]
    np.testing.assert_allclose(second, [2 / 0.28, 0, 0], atol=1e-12)


def test_a_variance_that_overflows_has_infinite_slopes(x64):
    quadrature, table, pure = three_ways(nn.Exp(), 1.0, 0.5)
    assert (quadrature == np.inf).all()
    assert (table == np.inf).all()
    assert np.isnan(pure).all()


def softshrink(z):
    return z - jnp.clip(z, -0.5, 0.5)


@pytest.mark.parametrize("sigma_b", [0.0, 0.02, 0.06, 0.1, 0.3])
def test_a_dead_zone_at_any_variance(sigma_b, x64):
    variance = 1.0
    for _ in range(300):
        edge = 0.5 / np.sqrt(variance + 1e-30)
        tail = 2 * norm.sf(edge)
        square = (variance + 0.25) * tail - np.sqrt(variance) * norm.pdf(edge)
        variance = sigma_b**2 + max(square, 0)
    found = three_ways(softshrink, 1.0, sigma_b)
    np.testing.assert_allclose(found[:, 0], variance, 1e-6)
    np.testing.assert_allclose(found[:, 2], tail, atol=1e-6)
