import copy

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn as tn
from torch.nn.utils.parametrizations import weight_norm

import nnft
from nnft import models, nn
from nnft.errors import InputError, NnftWarning, NoTheoryError
from nnft.nn._convert.matching import formulas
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


class Step(tn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, tn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.sign())
    backward = staticmethod(lambda context, gradient: gradient)


SHARED = tn.Linear(4, 4)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([tn.Linear(4, 4), tn.LogSoftmax(1)], "`log_softmax` after 0.weight, in the module `1`"),
        ([tn.Linear(4, 4), tn.GroupNorm(2, 4)], "`group_norm` after 0.weight.*group of channels"),
        ([tn.Linear(4, 4), Step(lambda h: h.detach()), tn.Linear(4, 1)], "cuts the gradient off"),
        ([tn.Linear(4, 4), Step(StraightThrough.apply)], "cuts the gradient off or replaces it"),
        ([tn.Linear(4, 4), Step(lambda h: h.repeat(1, 2))], "repeats or shuffles"),
        ([tn.Linear(4, 4), Step(lambda h: h if h.sum() > 0 else -h)], "`item`"),
        ([tn.Linear(4, 4), Step(lambda h: h + h.flip(1))], "different places or channels"),
        ([tn.Linear(4, 4), Step(lambda h: h - h.mean(0))], "no layer of nnft does the same"),
        ([tn.Linear(4, 4), Step(lambda h: h + torch.arange(4))], "constants that differ"),
        ([weight_norm(tn.Linear(4, 4))], "original.`: it is masked or otherwise reparametrised"),
        ([SHARED, tn.ReLU(), SHARED], "`0.weight`: it is applied more than once"),
        ([tn.Unflatten(1, (4, 1)), tn.Conv1d(4, 4, 1, groups=2)], "`1.weight`: it is grouped"),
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
    def model():
        return tn.Sequential(tn.Linear(8, 32), tn.ReLU(), tn.Linear(32, 32))

    offset, frozen = model(), model()
    copied = tn.Sequential(offset[2], tn.ReLU(), copy.deepcopy(offset[2]))
    tn.init.constant_(offset[0].bias, 0.1)
    frozen[2].requires_grad_(False)
    for unfit, cause in (offset, "mean of 0.1"), (frozen, "frozen"), (copied, "copy of `0.weight`"):
        with pytest.raises(NoTheoryError, match=cause):
            nn.from_model(unfit)
    assert len(nn.from_model(model().requires_grad_(False)).layers) == 3
    assert nn.from_model(offset, trained=True).layers[0].sigma_b == pytest.approx(0.1)


def test_an_activation_without_a_name_keeps_its_function():
    z = np.array([-30.0, -1.0, 0.5, 30.0])
    for module, expected in (tn.Hardtanh(0, 20), z.clip(0, 20)), (tn.Tanhshrink(), z - np.tanh(z)):
        net = nn.from_model(tn.Sequential(tn.Linear(4, 4), module))
        np.testing.assert_allclose(net.layers[1].activation(jax.numpy.asarray(z)), expected, 1e-5)


def test_a_plain_stack_keeps_its_gains_only_if_asked():
    model = tn.Sequential(tn.Linear(4, 8), tn.BatchNorm1d(8), tn.ReLU(), tn.Linear(8, 1))
    assert kinds(nn.from_model(model)) == ["Dense", "BatchNorm", "Relu", "Dense"]
    assert kinds(nn.from_model(model, mode="eval")) == ["Dense", "Relu", "Dense"]
    assert nn.from_model(model, gains=True).parameter_count((4,)) == 40 + 16 + 9


def test_adaptive_pools_and_a_norm_after_an_activation():
    layers = tn.Conv1d(2, 3, 1), tn.AdaptiveMaxPool1d(1), tn.Flatten(), tn.GELU(), tn.LayerNorm(3)
    net = nn.from_model(tn.Sequential(*layers, tn.Linear(3, 1)), (2, 4))
    assert kinds(net) == ["Conv", "MaxPool", "Gelu", "LayerNorm", "Flatten", "Dense"]
    assert net.layers[3].eps == 1e-5


def test_a_trained_slope_is_held_with_a_warning():
    with pytest.warns(NnftWarning, match=r"`1.weight`.*no share in the NTK"):
        net = nn.from_model(tn.Sequential(tn.Linear(4, 4), tn.PReLU(4)))
    assert net.layers[1].activation.slope == 0.25


def test_branches_gates_and_concatenations_are_nested():
    def forward(x, a, b, c, d):
        h = a(x)
        value, gate = b(h).chunk(2, -1)
        h = h + 0.5 * c(value * tn.functional.silu(gate))
        return torch.cat([h, d(h).relu()], -1)

    sizes = dict(a=(4, 8), b=(8, 12), c=(6, 8), d=(8, 3))
    net = nn.from_model(Step(forward, **{n: tn.Linear(*size) for n, size in sizes.items()}), (4,))
    assert kinds(net) == ["Dense", "Residual", "Concat"]
    assert (kinds(net.layers[1].branch), net.layers[1].scale) == (["Product", "Dense"], 0.5)


def test_paths_that_cross_are_refused():
    def forward(x, a, b, c):
        h = a(x)
        return c(x + h) + b(h)

    with pytest.raises(NoTheoryError, match="paths cross"):
        nn.from_model(Step(forward, **{name: tn.Linear(4, 4) for name in "abc"}), (4,))


def test_the_proof_refuses_a_layer_that_was_misread(monkeypatch):
    model = tn.Sequential(tn.Linear(4, 4), Residual(tn.Linear(4, 4), tn.LayerNorm(4, eps=0.1)))
    nn.from_model(model, (4,))
    monkeypatch.setattr(formulas, "_norm", lambda *_: (nn.LayerNorm(), 1.0))
    with pytest.raises(
        NoTheoryError, match=r"with the model's weights, Residual.* misses its value"
    ):
        nn.from_model(model, (4,))


def test_scaled_parameters_keep_their_share_of_the_ntk():
    def apply(params, x):
        return x @ params["weight"] / 4 + 0.1 * params["bias"]

    params = dict(weight=jax.random.normal(KEY, (3, 5)), bias=jax.numpy.zeros(5))
    x = np.random.default_rng(0).normal(size=(2, 3))
    ntk = nnft.kernel(nn.from_model((apply, params), x), x).ntk
    np.testing.assert_allclose(ntk, x @ x.T / 16 + 0.01, 1e-5)
