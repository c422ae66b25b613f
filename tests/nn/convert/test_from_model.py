import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn as tn

import nnft
from nnft import models, nn
from nnft.errors import InputError, NoTheoryError
from tests.models.torch_models import Residual, drawn, mlp
from tests.support import assert_within_errors

KEY = jax.random.key(0)


def kinds(net):
    return [getattr(layer, "activation", layer).__class__.__name__ for layer in net.layers]


def test_a_dense_stack_gets_its_sigmas_and_activations():
    class Net(tn.Module):
        def __init__(self):
            super().__init__()
            self.layers = tn.ModuleList(tn.Linear(64, 64) for _ in range(5))

        def forward(self, x):
            x = torch.tanh(self.layers[0](x))
            x = tn.functional.leaky_relu_(self.layers[1](x), 0.2)
            x = tn.functional.layer_norm(self.layers[2](x), (64,), eps=1e-3)
            x = tn.functional.dropout(self.layers[3](x).relu(), 0.25, self.training)
            return 3 * self.layers[4](tn.functional.gelu(x))

    model = drawn(Net(), 1.5, 0.3)
    net = nn.from_model(model)
    assert [kind for kind in kinds(net) if kind != "Dense"] == (
        ["Tanh", "LeakyRelu", "LayerNorm", "Relu", "Dropout", "Gelu", "Scale"]
    )
    layers = net.layers
    found = layers[3].activation.slope, layers[5].eps, layers[8].rate, layers[-1].factor
    assert found == (0.2, 1e-3, 0.25, 3)
    assert layers[0].sigma_w == pytest.approx(1.5, rel=4 / (2 * 64**2) ** 0.5)
    assert layers[0].sigma_b == pytest.approx(0.3, rel=4 / (2 * 64) ** 0.5)
    assert "Dropout" not in kinds(nn.from_model(model, mode="eval"))


def test_activations_are_told_apart_where_the_model_s_own_signal_is_tiny():
    assert set(kinds(nn.from_model(drawn(mlp(6, tn.Tanh), 0.01)))) == {"Dense", "Tanh"}


def test_a_converted_cnn_predicts_the_variance_of_the_real_one():
    def make():
        first = tn.Conv1d(2, 32, 3, padding=1, padding_mode="circular")
        second = tn.Conv1d(32, 32, 3, stride=2, padding=2)
        layers = first, tn.ReLU(), tn.AvgPool1d(2), second, tn.ReLU(), tn.Flatten()
        model = tn.Sequential(*layers, tn.Linear(96, 64, bias=False))
        for layer in first, second, model[-1]:  # fixed sigmas, so that one model shows them exactly
            layer.weight.data = layer.weight.data.sign() / layer.weight[0].numel() ** 0.5
        for layer in first, second:
            layer.bias.data = 0.2 * layer.bias.data.sign()
        return model

    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(2, 2, 8))
    net = nn.from_model(make(), x)
    assert kinds(net) == ["Conv", "Relu", "AvgPool", "Conv", "Relu", "Flatten", "Dense"]
    assert (net.layers[0].padding, net.layers[3].padding) == ("circular", ((2, 2),))
    draws = nnft.sample(models.Factory(make), x, 400)
    measured = nnft.sampling.mean(np.einsum("sau,sbu->sab", draws, draws) / 64)
    kernel = nnft.kernel(net, x.transpose(0, 2, 1)).nngp
    assert_within_errors(measured, kernel, slack=kernel / 32)  # the 1/width correction
    assert np.all(measured.error < 0.03 * kernel)


def test_flax_and_equinox_stacks():
    def pools(x):
        return linen.max_pool(x, (2, 2), (2, 2)).mean((1, 2))

    module = linen.Sequential([linen.Conv(4, (3, 2)), linen.relu, pools, linen.Dense(3)])
    net = nn.from_model(module, (4, 4, 2))
    assert kinds(net) == ["Conv", "Relu", "MaxPool", "GlobalAvgPool", "Dense"]
    assert net.layers[0].kernel == (3, 2)
    net = nn.from_model(eqx.nn.MLP(5, 3, 7, 1, jax.nn.silu, key=KEY))
    assert kinds(net) == ["Dense", "Silu", "Dense"]


SHARED = tn.Linear(4, 4)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([tn.Linear(4, 4), tn.Tanhshrink(), tn.Linear(4, 1)], "`tanhshrink` after 0.weight"),
        ([tn.Linear(4, 4), tn.LogSoftmax(1)], "`log_softmax` after 0.weight"),
        ([Residual(tn.Linear(4, 4))], "residual sum"),
        ([SHARED, tn.ReLU(), SHARED], "`0.weight`: it is applied more than once"),
        ([tn.Unflatten(1, (2, 2)), tn.Conv1d(2, 2, 1, groups=2)], "`1.weight`: it is grouped"),
    ],
)
def test_a_part_that_cannot_be_converted_is_named(layers, message):
    with pytest.raises(NoTheoryError, match=message):
        nn.from_model(tn.Sequential(*layers), (4,))


def test_a_convolution_needs_an_example():
    with pytest.raises(InputError, match="Give an `example`"):
        nn.from_model(tn.Conv2d(3, 4, 3))


def torch_ntk(model, x):
    outputs, parameters = model(torch.tensor(x, dtype=torch.float32))[:, 0], [*model.parameters()]
    rows = [torch.autograd.grad(output, parameters, retain_graph=True) for output in outputs]
    jacobian = torch.stack([torch.cat([part.ravel() for part in row]) for row in rows])
    return (jacobian @ jacobian.T).numpy()


@pytest.mark.parametrize("framework", ["torch", "linen", "equinox"])
@pytest.mark.parametrize("bias", [True, False])
def test_the_ntk_is_that_of_the_model(framework, bias):
    # Small inputs, so that the biases' share is large wherever they exist.
    x, width = np.random.default_rng(0).normal(size=(3, 8)) / 30, 4096
    if framework == "torch":
        torch.manual_seed(0)
        model = tn.Sequential(tn.Linear(8, width, bias), tn.Tanh(), tn.Linear(width, 1, bias))
        expected = torch_ntk(model, x)
    elif framework == "linen":
        model = linen.Sequential([linen.Dense(width, bias), linen.tanh, linen.Dense(1, bias)])
        expected = nnft.kernels.empirical(model.apply, model.init(KEY, x), x).ntk
    else:
        model = eqx.nn.MLP(8, 1, width, 1, jax.nn.tanh, use_bias=bias, use_final_bias=bias, key=KEY)
        expected = nnft.kernels.empirical(lambda model, x: jax.vmap(model)(x), model, x).ntk
    net = nn.from_model(model, x)
    tolerance = 4 * (2 / width) ** 0.5 * expected.max()
    np.testing.assert_allclose(nnft.kernel(net, x).ntk, expected, atol=tolerance)
    assert nn.from_spec(nn.to_spec(net)).parameter_count((8,)) == 9 * width + bias * (width + 1)


def test_without_biases_the_ntk_parameterisation_has_the_layers_that_checkpoints_know():
    model = eqx.nn.MLP(8, 1, 64, 1, jax.nn.tanh, use_bias=False, use_final_bias=False, key=KEY)
    net = nn.from_model(model, np.ones((3, 8)), parameterization="ntk")
    assert [(layer.bias, layer.sigma_b) for layer in net.layers[::2]] == [(True, 0)] * 2


def test_what_would_give_another_kernel_is_refused():
    def model(activation=tn.ReLU):
        return tn.Sequential(tn.Linear(8, 32), activation(), tn.Linear(32, 4))

    offset, frozen = model(), model()
    tn.init.constant_(offset[0].bias, 0.1)
    frozen[2].requires_grad_(False)
    clipped = model(lambda: tn.Hardtanh(0, 20))
    for unfit, cause in (offset, "mean of 0.1"), (frozen, "frozen"), (clipped, "hardtanh"):
        with pytest.raises(NoTheoryError, match=cause):
            nn.from_model(unfit)
    assert len(nn.from_model(model().requires_grad_(False)).layers) == 3
