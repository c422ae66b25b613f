"""Derivatives of `net.kernel` at equal, opposite and zero rows, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import fields, nn
from nnft.activations._averages.moments import moments
from nnft.errors import TracedError

ROW = np.array([0.8, -0.5])
# Every pair of these is singular: equal, opposite, parallel, or with one or two zeros.
ROWS = np.array([ROW, ROW, -ROW, 2 * ROW, 0 * ROW, 0 * ROW])
SMOOTH = ["erf", "gelu", "tanh", "sin", "gabor", "rbf"]


def along_a_line(build, x, sigma_b, seed, moving=(1, 1)):
    """Both kernels at a step t in a random direction of the inputs and the sigmas."""
    random = np.random.default_rng(seed)
    by_input, by_sigma = moving[0] * random.normal(size=x.shape), moving[1] * random.normal(size=2)

    def kernels(t):
        net = build(1.3 + t * by_sigma[0], sigma_b + t * by_sigma[1])
        return jnp.stack(net.kernel(x + t * by_input if moving[0] else x))

    return kernels


def derivatives(function, step=1e-3):
    """The first two by JAX, and by differences that are extrapolated to a step of zero."""

    def slope(t):
        return jax.jvp(function, (t,), (1.0,))[1]

    found = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    value = jax.jit(function)

    def differences(h):
        up, down = value(h), value(-h)
        return np.array([(up - down) / (2 * h), (up + down - 2 * value(0.0)) / h**2])

    # Beside a kink the error is of first order in the step.
    expected = (8 * differences(step / 4) - 6 * differences(step / 2) + differences(step)) / 3
    return np.array(found), expected


def mlp(activation):
    return lambda sigma_w, sigma_b: nn.mlp([8], activation, sigma_w, sigma_b)


def test_the_mixed_derivative_of_erf_at_the_origin(x64):
    net = nn.mlp([64], "erf", 1.5, 0.05)
    found = jax.grad(jax.grad(lambda a, b: net.kernel(a[None, None], b[None, None]).nngp[0, 0]), 1)
    assert jax.jit(found)(0.0, 0.0) == pytest.approx(6.413786, abs=1e-6)


@pytest.mark.parametrize("activation", SMOOTH)
def test_smooth_activations(activation, x64):
    found, expected = derivatives(along_a_line(mlp(activation), ROWS, 0.0, seed=0))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", ["relu", jax.nn.elu])
def test_kinked_activations(activation, x64):
    line = along_a_line(mlp(activation), ROWS[:4], 0.0, seed=1)
    found, expected = derivatives(line, step=0.04)  # a finer one shows the quadrature's error
    known = np.isfinite(found)
    np.testing.assert_allclose(found[known], expected[known], rtol=2e-3, atol=2e-3)
    # Only a jump in the slope takes a derivative away: the second of the NTK, off the diagonal.
    jumps = activation == "relu"
    assert known[0].all() and known[1, 0].all() and np.diagonal(known[1, 1]).all()
    assert known[1, 1, 0, 1] != jumps


def test_sigmas_have_derivatives_where_inputs_do_not(x64):
    line = along_a_line(mlp("relu"), ROWS, 0.3, seed=2, moving=(0, 1))
    np.testing.assert_allclose(*derivatives(line), rtol=1e-5, atol=1e-5)


def test_a_silent_row_has_the_gradient_of_backpropagation_under_relu(x64):
    net, x = nn.mlp([8] * 2, "relu", 1.3, 0.0), np.array([ROW, [0.3, 0.4], 0 * ROW])
    found = jax.jit(jax.grad(lambda x: net.kernel(x).nngp.sum()))(x)
    assert not found[2].any()  # as in a finite network, where ReLU's slope at zero is zero
    step = np.zeros((3, 2))
    step[0, 0] = 1e-6
    up, down = (nnft.kernel(net, x + d).nngp.sum() for d in (step, -step))
    assert found[0, 0] == pytest.approx((up - down) / 2e-6)


def test_reverse_mode_at_equal_rows(x64):
    net = nn.mlp([8], "relu", 1.5, 0.05)

    def mixed(kind):
        return jax.jit(jax.jacrev(jax.grad(lambda a, b: net.kernel(a, b)[kind][0, 0]), 1))

    # ⟨∂f ∂f⟩ is the product of every layer's σw²⟨φ′²⟩, and σw²/features of the first.
    found = mixed(0)(ROW[None], ROW[None])[0, :, 0]
    np.testing.assert_allclose(found, 1.5**4 / 2**2 * np.eye(2), atol=1e-12)
    assert np.isnan(mixed(1)(ROW[None], ROW[None])).all()


LAYERS = {
    "norm": lambda w, b: [nn.Flatten(), nn.Dense(8, w, b), nn.LayerNorm(0.3), "erf"],
    "conv": lambda w, b: [nn.Conv(8, (2,), sigma_w=w, sigma_b=b), "gelu", nn.GlobalAvgPool()],
    "recurrent": lambda w, b: [nn.Recurrent(8, "erf", w, 1.0, b), nn.Last()],
    "shifted": lambda w, b: [nn.Flatten(), nn.Dense(8, w, b), "cos", nn.Scale(2.0, 1.0)],
    "attention": lambda w, b: [nn.Dense(8, w, b), nn.Attention(8), nn.Flatten()],
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers(name, x64):
    def build(sigma_w, sigma_b):
        return nn.Sequential(*LAYERS[name](sigma_w, sigma_b), nn.Dense(1))

    found, expected = derivatives(along_a_line(build, ROWS[..., None], 0.0, seed=3))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: nnft.kernels.diagonal(nn.mlp([8], "relu", s), ROWS),
        lambda s: nnft.kernels.by_layer(nn.mlp([8], "relu", s), ROWS),
        lambda s: nnft.kernels.descend(np.eye(2), ROW, s, 0.1),
        lambda s: moments(nn.LeakyRelu(s), 1.0),
        lambda s: nn.to_spec(nn.mlp([8], "relu", s)),
        lambda s: nn.PositionalEmbedding(1.0, s * jnp.eye(2)),
    ],
)
def test_calls_that_need_plain_numbers_refuse_tracers(call):
    with pytest.raises(TracedError):
        jax.grad(call)(2.0)


def test_draws_need_no_x64():
    x, keys = np.array([[1.0, 1.0], [0.5, -1.0]]), jax.random.split(jax.random.key(0), 4000)
    for ensemble in nn.mlp([16], "relu", 1.4, 0.1), fields.FreeScalar(dim=2, mass=1.0, cutoff=4.0):
        squares = np.square(jax.jit(jax.vmap(ensemble.draw, (0, None)))(keys, x)).reshape(4000, 2)
        expected = np.diagonal(nnft.correlator(ensemble, x, 2))
        assert (np.abs(squares.mean(0) - expected) < 4 * squares.std(0) / 4000**0.5).all()
