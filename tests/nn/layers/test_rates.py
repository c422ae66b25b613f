"""Learning-rate factors change the NTK and training, on every path, and nothing else."""

import equinox as eqx
import jax
import numpy as np
import pytest

import nnft
from nnft import kernels, nn, theory
from nnft.nn._layers.parameters import reparameterised
from tests.support import X, assert_within_errors

SEQUENCES = np.random.default_rng(0).normal(size=(2, 3, 2))


def mlp(width, parameterization="ntk", rates=((3.0, 0.0), (0.0, 2.0), (0.5, 4.0))):
    first, second, last = (
        nn.Dense(n, 1.3, 0.4, parameterization, weight_rate=a, bias_rate=b)
        for n, (a, b) in zip((width, width, 1), rates, strict=True)
    )
    return nn.Sequential(first, "erf", second, "erf", last)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda **rates: nn.ConvLocal(3, 2, sigma_b=0.5, parameterization="standard", **rates),
        lambda **rates: nn.Attention(4, 2, scaling="sqrt", sigma_b=0.5, sigma_qkv_b=0.3, **rates),
        lambda **rates: nn.Lstm(3, sigma_b=0.5, parameterization="standard", **rates),
    ],
)
def test_a_step_moves_the_same_network_by_its_rates(make, x64):
    @jax.jit
    def output_and_steps(layer):
        params = layer.init(jax.random.key(0), SEQUENCES.shape[1:])
        output, slopes = jax.value_and_grad(lambda p: layer.apply(p, SEQUENCES).sum())(params)
        return output, {name: (s**2).sum() for name, s in slopes.items() if s is not None}

    plain, steps = output_and_steps(make())
    for weight_rate, bias_rate in (4.0, 0.0), (0.0, 0.25):
        output, found = output_and_steps(make(weight_rate=weight_rate, bias_rate=bias_rate))
        assert output == pytest.approx(plain)
        for name, step in steps.items():
            rate = bias_rate if "bias" in name else weight_rate
            assert found[name] == pytest.approx(rate * step)


def test_rates_are_data():
    assert jax.tree.structure(mlp(4)) == jax.tree.structure(mlp(4, rates=[(1, 1)] * 3))

    def ntk(rate):
        return nn.Sequential(nn.Dense(1, 2.0, weight_rate=rate)).kernel([[3.0]]).ntk[0, 0]

    assert jax.jit(jax.grad(ntk))(0.0) == pytest.approx(36)


@pytest.mark.slow
@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
def test_recursions_and_samplers_agree(parameterization):
    net, x = mlp(32, parameterization), X[:2]
    found = theory.corrections(net, x)
    np.testing.assert_allclose(found.ntk, nnft.kernel(net, x).ntk, rtol=1e-6)
    backprop = kernels.sample(net, x, 4000).ntk.reshape(4000, 2, 2)
    autodiff = kernels.estimate(net.explicit(), x, samples=4000).ntk
    expected = found.ntk + found.ntk_shift
    for mean in nnft.sampling.mean(backprop), autodiff:
        assert_within_errors(mean, expected, slack=expected.max() / 32**2)


@pytest.mark.slow
def test_training_takes_the_rates_for_its_step():
    def outputs(rate, learning_rate):
        net = mlp(8, rates=[(rate, rate)] * 3)
        return theory.train(net, X, X[:, 0], learning_rate=learning_rate, steps=[5], **few).outputs

    few = {"networks": 8, "dtype": "float64"}
    np.testing.assert_allclose(outputs(4.0, 0.05), outputs(1.0, 0.2))


def test_every_layer_takes_the_parameterisation_of_training():
    def network(name):
        chosen = {"parameterization": name}
        return nn.Sequential(
            nn.Embedding(5, 4, **chosen),
            nn.Residual(nn.DepthwiseConv(3, **chosen), nn.Gru(4, **chosen)),
            nn.Attention(4, embedding=nn.PositionalEmbedding(**chosen), **chosen),
        )

    assert eqx.tree_equal(reparameterised(network("ntk"), "standard"), network("standard"))
