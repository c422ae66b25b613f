"""The theory follows layers through `channel_map`, so it does not depend on their spelling."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import kernels, nn, sampling, theory
from nnft.errors import NoTheoryError
from tests.support import X, assert_within_errors

N = 64
PAIR = X[:2]
TENSORS = ("kernel", "kernel_shift", "V", "four_point", "ntk", "ntk_shift", "A", "B", "D", "F", "U")


class NamedDense(nn.Dense):
    def __init__(self, width, sigma_w, sigma_b):
        super().__init__(width, sigma_w, sigma_b)


class Halved(nn.Layer):
    def apply(self, params, h):
        return h / 2

    def channel_map(self, channel):
        return channel.scaled(0.5)


class ReluBlock(nn.Layer):
    """h + W relu(h)/√n, written without any of nnft's layers in the finite pass."""

    def init(self, key, shape, dtype=float):
        return nn.Dense(N).init(key, shape, dtype)["weight"]

    def apply(self, params, h):
        return h + jnp.maximum(h, 0) @ params.T / N**0.5

    def channel_map(self, channel):
        return channel.plus(channel.activated(nn.Relu()).dense(nn.Dense(N)))


def dense(width=N, sigma_w=1.2, sigma_b=0.3):
    return nn.Dense(width, sigma_w, sigma_b)


def around(*layers):
    return nn.Sequential(dense(), *layers, dense(1))


MLP = nn.mlp([N] * 3, "erf", 1.2, 0.3)
# In each, the outputs of the Dense layers are those of MLP.
MLPS = {
    "nested": around(nn.Sequential("erf", nn.Sequential(dense(), "erf")), dense(), "erf"),
    "repeat": nn.Sequential(nn.repeat(3, dense(), "erf"), dense(1)),
    "subclass": around("erf", NamedDense(N, 1.2, 0.3), "erf", dense(), "erf"),
    "scale before": around("erf", nn.Scale(-3.0), dense(N, 0.4), "erf", dense(), "erf"),
    "scaled data": nn.Sequential(nn.Scale(2.0), dense(N, 0.6), *MLP.layers[1:]),
    "own layer": around("erf", Halved(), dense(N, 2.4), "linear", "erf", dense(), "erf"),
}
SCALED_AFTER = around("erf", dense(N, 0.6, 0.15), nn.Scale(2.0), "erf", dense(), "erf")
RESIDUAL = nn.Residual(nn.Relu(), nn.Dense(N))
BLOCKS = {
    "sum": nn.Sum([], [nn.Relu(), nn.Dense(N)]),
    "reversed": nn.Sum([nn.Relu(), nn.Dense(N)], []),
    "scale": nn.Residual(nn.Relu(), nn.Dense(N, 4.0), scale=0.25),
    "scales within": nn.Sum([Halved(), nn.Scale(2.0)], ["relu", nn.Scale(0.5), nn.Dense(N, 2.0)]),
    "own layer": ReluBlock(),
}


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("net", [*MLPS.values(), SCALED_AFTER], ids=[*MLPS, "scale after"])
def test_spellings_of_an_mlp_share_its_tensors_and_flow(net):
    found, expected = theory.corrections(net, PAIR), theory.corrections(MLP, PAIR)
    for name in TENSORS:
        assert_same(getattr(found, name), getattr(expected, name))
    for name in "log_variance", "chi_perp", "shift", "u", "u3", "u4":
        assert_same(getattr(theory.flow(net, PAIR), name), getattr(theory.flow(MLP, PAIR), name))
    assert_same(nnft.correlator(net, PAIR, 4), nnft.correlator(MLP, PAIR, 4))


@pytest.mark.parametrize("name", MLPS)
def test_spellings_of_an_mlp_share_its_jacobians(name):
    assert_same(theory.partial_jacobians(MLPS[name], PAIR), theory.partial_jacobians(MLP, PAIR))


@pytest.mark.parametrize("name", BLOCKS)
def test_spellings_of_a_residual_block_share_its_theory(name):
    net, usual = (around(nn.repeat(2, block)) for block in (BLOCKS[name], RESIDUAL))
    assert_same(theory.four_point(net, PAIR), theory.four_point(usual, PAIR))
    assert_same(theory.partial_jacobians(net, PAIR), theory.partial_jacobians(usual, PAIR))
    with pytest.raises(NoTheoryError, match=r"Layer 1 .*Dense layers first and last"):
        theory.flow(net, PAIR)


def test_a_scale_after_the_readout_of_a_residual_network_scales_its_tensors():
    plain = theory.corrections(around(RESIDUAL), PAIR)
    scaled = theory.corrections(nn.Sequential(around(RESIDUAL), nn.Scale(3.0)), PAIR)
    assert_same(scaled.kernel, 9 * plain.kernel)
    assert_same(scaled.V, 81 * plain.V)


SAMPLED = {
    "own layer": around(ReluBlock(), ReluBlock()),
    "three branches": around(nn.Sum(["relu", dense()], [], [nn.Scale(-0.5), "relu", dense()])),
    "no skip": around(nn.Sum(["relu"], [nn.RmsNorm(), dense()])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLED)
def test_sums_against_sampled_networks(name):
    net = SAMPLED[name]
    draws = kernels.sample(net, PAIR, 8000, ntk=False).nngp
    errors = draws - draws.mean(0)
    measured = sampling.mean(errors[:, :, :, None, None] * errors[:, None, None])
    expected = theory.vertex(net, PAIR)
    assert_within_errors(measured, expected, slack=0.05 * np.abs(expected).max())


def test_jacobians_of_a_sum_against_sampled_gradients():
    net = SAMPLED["three branches"]
    measured = sampling.mean(kernels.sample(net, PAIR, 1000).gradient_norms)
    assert_within_errors(measured[:-1], theory.partial_jacobians(net, PAIR)[:-1, -1])


class Clipped(nn.Dense):
    def apply(self, params, h):
        return jnp.clip(super().apply(params, h), -1, 1)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (around(nn.Sum([], ["relu"])), "must end in a Dense layer of its own"),
        (around(nn.Sum([], [])), "must end in a Dense layer of its own"),
        (around(nn.Scale(1.0, shift=0.5), "relu"), "shifts the units"),
        (around("relu", Clipped(N), "relu"), r"Clipped.*`channel_map`"),
        (around(nn.Product([dense()], [dense()])), "`channel_map`"),
    ],
)
def test_what_the_operations_do_not_describe_is_refused(net, message):
    for call in partial(theory.four_point, method="recursion"), theory.partial_jacobians:
        with pytest.raises(NoTheoryError, match=message):
            call(net, PAIR)


def test_a_stream_added_to_a_signal_with_a_mean_is_refused():
    net = around("relu", nn.Residual(nn.Dense(N), RESIDUAL))
    with pytest.raises(NoTheoryError, match="not Gaussian"):
        theory.four_point(net, PAIR, method="recursion")


def test_a_scale_is_no_change_of_sigma_in_the_standard_ntk():
    standard = nn.Dense(N, parameterization="standard")
    net = nn.Sequential(standard, "relu", nn.Scale(2.0), standard)
    found = theory.corrections(net, PAIR, method="recursion")
    assert_same(found.V, 16 * theory.vertex(nn.Sequential(standard, "relu", standard), PAIR))
    with pytest.raises(NoTheoryError, match="standard parameterisation"):
        _ = found.ntk
