"""Derivatives of the averages of activations that jump, where quadrature panels have no width."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import nnft
from nnft import activations, nn, theory
from nnft.errors import InputError, NoCriticalPointError


def jump_relu(z):
    return z * (z > 1)


def softshrink(z):
    return jnp.sign(z) * jnp.maximum(jnp.abs(z) - 0.5, 0)


class Threshold(nn.Activation):
    threshold: float

    def __call__(self, z):
        return z * (z > self.threshold)

    @property
    def landmarks(self):
        return activations.Landmarks((1.0,), smooth=False, continuous=False)


@pytest.mark.parametrize("variance", [1.0, 1e12])
def test_the_correlation_map_has_its_slope_at_orthogonal_inputs(variance):
    c = np.array([0, 1e-9, 0.5])
    _, slope = theory.correlation_map(lambda z: z + jnp.sign(z), 1.0, 0.0, variance, c)
    # ⟨φφ⟩ = (K + 2√(2K/π))·c + (2/π)·arcsin c
    linear = variance + 2 * np.sqrt(2 * variance / np.pi)
    expected = (linear + 2 / np.pi / np.sqrt(1 - c**2)) / (linear + 1)
    np.testing.assert_allclose(slope, expected, rtol=1e-5)


def test_a_kernel_has_its_gradient_where_the_covariance_equals_a_variance(x64):
    net, x = nn.mlp([8], jump_relu, 1.3, 0.2), np.array([[1.0, 0.0], [1.0, 0.5]])
    step = np.array([[1e-5, 0], [0, 0]])
    _, slopes = jax.jvp(net.kernel, (x,), (step,))
    ahead, behind = nnft.kernel(net, x + step), nnft.kernel(net, x - step)
    for slope, high, low in zip(slopes, ahead, behind, strict=True):
        assert slope[0, 1] == pytest.approx((high - low)[0, 1] / 2, rel=1e-5)


def test_a_moving_jump_has_no_derivative_but_the_sigmas_keep_theirs(x64):
    def variance(threshold, sigma_w):
        net = nn.Sequential(nn.Dense(8, sigma_w), Threshold(threshold), nn.Dense(1))
        return net.kernel_diagonal(jnp.ones((1, 1))).nngp[0]

    one = jnp.array(1.0)
    with pytest.raises(InputError, match="no derivative by its fields"):
        jax.grad(variance)(one, one)
    with pytest.raises(InputError, match="no derivative by its fields"):
        jax.grad(lambda t: theory.susceptibilities(Threshold(t), 0.5, 1.0).variance)(one)
    # ⟨φ²⟩ = σ·pdf(1/σ) + σ²·sf(1/σ)
    slope = jax.jit(jax.grad(variance, 1))(one, one)
    assert slope == pytest.approx(3 * norm.pdf(1) + 2 * norm.sf(1))


def test_an_average_that_fails_its_check_has_no_gradient_either(x64):
    def variance(sigma_w):
        net = nn.Sequential(nn.Dense(8, sigma_w), lambda z: z * jnp.cos(z), nn.Dense(1))
        return net.kernel_diagonal(jnp.ones((1, 1))).nngp[0]

    assert np.isnan(jax.value_and_grad(variance)(200.0)).all()


def test_correlations_where_the_variance_explodes():
    assert theory.fixed_point(jump_relu, 2.2).correlation == pytest.approx(1, abs=1e-5)  # as ReLU
    for frozen in theory.fixed_point(softshrink, 2.2), theory.fixed_point("linear", 0.9):
        assert np.isnan(frozen.correlation) and frozen.depth_scale == np.inf
    assert theory.fixed_point("linear", 1.0, 0.5).correlation == 1  # the biases add up


def test_a_critical_line_that_needs_a_bias_is_pointed_out():
    with pytest.raises(NoCriticalPointError, match="has a critical line") as refusal:
        theory.critical_init(softshrink)
    sigma_b = float(str(refusal.value).split()[-1].rstrip("."))
    found = theory.critical_init(softshrink, sigma_b)
    point = theory.fixed_point(softshrink, found.sigma_w, sigma_b, start=found.variance)
    assert point.chi_perp == pytest.approx(1)


def test_a_jump_counts_for_nothing_at_an_infinite_variance():
    found, relu = theory.fixed_point(jump_relu, 2.0, 0.2), theory.fixed_point("relu", 2.0, 0.2)
    assert (found.correlation, found.depth_scale) == (relu.correlation, relu.depth_scale)
    assert found.depth_scale == np.inf
