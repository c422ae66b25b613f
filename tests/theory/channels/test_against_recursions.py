"""Sampled channels beside the exact recursions, which share no code with them."""

import numpy as np
import pytest

import nnft
from nnft import nn, theory
from nnft.errors import InputError
from tests.support import X, assert_within_errors

PAIR = X[:2]
AT = [(0, 0, 0, 0), (0, 1, 0, 1), (0, 0, 1, 1)]
RELU = nn.mlp([100, 60], "relu", 1.4, 0.2)


def assert_agrees(net, name, samples=2**18, **options):
    exact = getattr(theory.corrections(net, PAIR, method="recursion", **options), name)
    found = theory.corrections(net, PAIR, method="channels", samples=samples, **options)
    assert_within_errors(getattr(found, name), exact, slack=1e-9)
    assert getattr(found, name).error.max() < 0.2 * np.abs(exact).max()


def test_the_vertex_of_an_mlp():
    assert_agrees(RELU, "V", samples=2**16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kernel", "four_point", "ntk", "A", "B", "D", "F"])
def test_every_tensor_of_a_kinked_mlp(name):
    layers = nn.Dense(90, 1.4, 0.2), "tanh", nn.Dense(60, 1.4, 0.2, weights="orthogonal"), "relu"
    net = nn.Sequential(*layers, nn.Dense(1, 1.4, 0.2, weights="orthogonal"))
    assert_agrees(net, name, at=AT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "name"),
    [
        (nn.mlp([100, 60], "tanh", 1.5, 0.2, weights="orthogonal"), "kernel_shift"),
        (nn.mlp([50, 5000], "erf", 4.0, 0.1), "ntk_shift"),
        (nn.mlp([100, 60], "erf", 2.0, 0.2), "ntk_covariance"),
    ],
)
def test_shifts_and_the_covariance_of_one_ntk(net, name):
    assert_agrees(net, name, at=AT, samples=2**22 if name == "ntk_shift" else 2**19)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "name"),
    [
        (nn.mlp([80, 50], "sign", 1.0, 0.3), "V"),
        (nn.resnet([64] * 3, "relu", norm=True), "four_point"),
        (nn.resnet([64] * 2, "gelu", norm=True), "kernel_shift"),
        (nn.Sequential(nn.Residual(nn.Dense(40), "relu", nn.Dense(4)), nn.Dense(1)), "V"),
        (nn.Sequential(nn.Dense(50), "relu", nn.Dense(1, weights="rademacher")), "four_point"),
    ],
    ids=["jump", "norms", "their shift", "skip on the data", "kurtosis"],
)
def test_other_networks_with_recursions(net, name):
    assert_agrees(net, name, samples=2**19, normalize=True)


@pytest.mark.slow
def test_a_deep_network_gets_a_population_without_bias():
    found = theory.vertex(nn.mlp([4096] * 40, "relu"), X[:1], normalize=True, method="channels")
    assert_within_errors(found, 5 * 40 / 4096)


@pytest.mark.slow
def test_the_action_of_a_convolution_that_is_an_mlp():
    conv = nn.cnn([200, 200], "erf", 1.5, 0.3, kernel=1, readout="flatten")
    found = theory.effective_action(conv, PAIR[:, None], samples=2**18)
    exact = theory.effective_action(nn.mlp([200, 200], "erf", 1.5, 0.3), PAIR)
    assert_within_errors(found.quadratic, exact.quadratic)
    assert_within_errors(found.quartic, exact.quartic)
    assert_within_errors(found([0.3, -0.2]), exact([0.3, -0.2]))


def test_each_relu_layer_has_the_share_five_over_its_width():
    found = theory.width_shares(nn.mlp([50, 500], "relu"), [[1.0], [0.0]], rtol=0.03)
    assert_within_errors(found.shares, [5 / 50, 5 / 500])
    # n₁ + n₁n₂ + n₂ weights and n₁ + n₂ + 1 biases treat both layers alike.
    np.testing.assert_allclose(found.best_widths, 159, rtol=0.1)
    assert 0.98 * found.parameters < found.best_parameters <= found.parameters
    assert found.best_parameters == nn.mlp(found.best_widths, "relu").parameter_count((1,))
    assert_within_errors(found.best_u, (5 / found.best_widths).sum())
    with pytest.raises(InputError, match="`budget` is too small"):
        theory.width_shares(nn.mlp([50, 500], "relu"), [[1.0], [0.0]], rtol=0.03, budget=100)


@pytest.mark.slow
def test_the_best_widths_of_a_residual_network_beat_their_neighbours():
    def build(stream, first, second):
        blocks = (nn.Residual(nn.Dense(n), "relu", nn.Dense(stream)) for n in (first, second))
        return nn.Sequential(nn.Dense(stream), *blocks, nn.Dense(1))

    def cost(widths):  # u·√parameters hardly depends on the budget
        net = build(*widths)
        return theory.vertex(net, X[:1], normalize=True).item() * net.parameter_count((4,)) ** 0.5

    found = theory.width_shares(build(256, 1024, 64), X[:1])
    assert found.layers == [[0, 1, 2], [1], [2]]
    best = found.best_widths
    assert build(*best).parameter_count((4,)) == found.best_parameters
    assert_within_errors(found.best_u, theory.vertex(build(*best), X[:1], normalize=True).item())
    for step in np.vstack([1 + np.eye(3) / 2, 1 - np.eye(3) / 3]):
        assert cost(best) < cost((best * step).astype(int))


def test_the_correlator_is_an_array_only_where_recursions_apply():
    assert isinstance(nnft.correlator(nn.resnet([256] * 2), PAIR, 4), np.ndarray)
    conv = nn.cnn([100], "relu", kernel=1, readout="flatten")
    found = nnft.correlator(conv, PAIR[:, None], 4, at=[(0, 0, 1, 1)], rtol=0.05)
    assert_within_errors(found, nnft.correlator(nn.mlp([100]), PAIR, 4, at=[(0, 0, 1, 1)]))
