"""Activations whose derivative rule is not their slope."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nnft
from nnft import kernels, nn, theory
from nnft.errors import InputError
from tests.support import assert_within_errors

X = np.array([[1.0, 0.0], [0.6, 0.8]])


def straight_through(z, function):
    return z + lax.stop_gradient(function(z) - z)


@jax.custom_jvp
def leaking_relu(z):
    return jnp.maximum(z, 0)


leaking_relu.defjvps(lambda tangent, _, z: jnp.where(z > 0, 1, 0.01) * tangent)


class StraightTanh(nn.Activation):
    def __call__(self, z):
        return straight_through(z, jnp.tanh)


def binary(z):
    return straight_through(z, jnp.sign)


@pytest.mark.parametrize("phi", [leaking_relu, StraightTanh()], ids=["rule", "subclass"])
def test_a_continuous_function_has_no_theory(phi):
    net = nn.mlp([64], phi, 0.8, 0.3)
    for call in (
        lambda: nnft.kernel(net, X),
        lambda: theory.vertex(net, X),
        lambda: theory.fixed_point(phi, 0.8, 0.3),
        lambda: theory.susceptibilities(phi, 0.8, 0.3),
    ):
        with pytest.raises(InputError, match="derivative rule is not its slope"):
            call()


def test_it_can_still_be_drawn():
    drawn = kernels.estimate(nn.mlp([64], leaking_relu, 0.8, 0.3), X)
    assert_within_errors(drawn.nngp, nnft.kernel(nn.mlp([64], "relu", 0.8, 0.3), X).nngp)


def test_one_that_jumps_has_the_kernels_of_backpropagation():
    found = nnft.kernel(nn.mlp([64], binary, 0.8, 0.3), X)
    first = 0.8**2 * X @ X.T / 2 + 0.3**2
    nngp = 0.3**2 + 0.8**2 * 2 / np.pi * np.arcsin(np.minimum(first / first[0, 0], 1))
    np.testing.assert_allclose(found.nngp, nngp, rtol=1e-6)
    np.testing.assert_allclose(found.ntk, nngp + 0.8**2 * first, rtol=1e-6)


def test_its_averages_are_not_differentiated():
    net = nn.mlp([64] * 2, binary, 0.8, 0.3)
    for call in (
        lambda: theory.fixed_point(binary, 0.8, 0.3),
        lambda: theory.vertex(net, X),
        lambda: jax.grad(lambda x: net.kernel(x).nngp[0, 1])(X),
    ):
        with pytest.raises(InputError, match="derivative rule is not its slope"):
            call()


@pytest.mark.parametrize(
    "phi",
    [jax.nn.elu, jax.nn.mish, jax.nn.hard_swish, jax.nn.relu6, jax.nn.log_sigmoid, jnp.sinc],
)
def test_true_rules_pass(phi):
    assert nn.Custom(phi).continuous


def test_a_true_slope_that_hides_its_curvature_has_kernels_but_no_gradient():
    def frozen_tanh(z):
        fixed = lax.stop_gradient(z)
        return jnp.tanh(fixed) + (1 - jnp.tanh(fixed) ** 2) * (z - fixed)

    net, plain = (nn.mlp([64], phi, 0.8, 0.3) for phi in (frozen_tanh, "tanh"))
    np.testing.assert_allclose(nnft.kernel(net, X).ntk, nnft.kernel(plain, X).ntk, rtol=1e-8)
    with pytest.raises(InputError, match="hides its curvature"):
        jax.grad(lambda x: net.kernel(x).ntk[0, 1])(X)
