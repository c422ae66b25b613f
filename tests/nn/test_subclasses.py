"""A subclass that computes something else does not get its parent's formulas."""

import numpy as np
import pytest

import nnft
from nnft import kernels, nn, theory
from nnft.errors import InputError, NoTheoryError
from tests.support import assert_within_errors

X = [[1.0]]


class Twice(nn.Dense):
    def apply(self, params, h):
        return 2 * super().apply(params, h)


class Doubling(nn.Scale):
    def apply(self, params, h):
        return 2 * h

    def kernel_map(self, tile, left, right):
        return tile.map(lambda kernel: 4 * kernel)


class LargerWeights(nn.Dense):
    def init(self, key, shape, dtype=float):
        return {name: 2 * array for name, array in super().init(key, shape, dtype).items()}


@pytest.mark.parametrize(
    "net",
    [
        nn.Sequential(Twice(16), "relu", nn.Dense(1)),
        nn.Sequential(nn.Dense(16), "relu", Twice(1)),
        nn.Sequential(nn.Dense(16), nn.Residual("relu", LargerWeights(16), skip=0.0), nn.Dense(1)),
    ],
    ids=["hidden", "read-out", "in a branch"],
)
def test_an_altered_layer_is_drawn_as_written_and_has_no_formula(net):
    """The output's variance is 2²·⟨relu²⟩ = 2, where the parent class would give ½."""
    assert_within_errors(nnft.measure(net, X), 2)
    assert_within_errors(kernels.estimate(net, X, samples=2000, kind="nngp").nngp, 2)
    with pytest.raises(NoTheoryError, match="no formula"):
        kernels.kernel(net, X)
    with pytest.raises(NoTheoryError, match="`channel_map`"):
        nnft.kernel(net, X)


def test_an_altered_layer_may_bring_its_own_kernels():
    net = nn.Sequential(nn.Dense(16), "relu", Doubling(), nn.Dense(1))
    np.testing.assert_allclose(nnft.kernel(net, X).nngp, 2)


def test_an_altered_activation_is_refused():
    class Steeper(nn.Relu):
        def __call__(self, z):
            return 2 * super().__call__(z)

    with pytest.raises(InputError, match="overrides `__call__`"):
        Steeper()
    assert nn.mlp([4], "relu").layers[1].activation == nn.Relu()


def test_a_subclass_of_a_users_layer_does_not_keep_its_maps():
    class Tripling(Doubling):
        def apply(self, params, h):
            return 3 * h

    with pytest.raises(NoTheoryError, match="no formula"):
        kernels.kernel(nn.Sequential(nn.Dense(16), Tripling()), X)


def test_maps_that_serve_a_family_of_passes_are_inherited():
    class Gain(nn.Layer):
        def kernel_map(self, tile, left, right):
            return tile.map(lambda kernel: self.apply(None, 1.0) ** 2 * kernel)

    class Triple(Gain):
        def apply(self, params, h):
            return 3 * h

    np.testing.assert_allclose(nnft.kernel(nn.Sequential(nn.Dense(16), Triple()), X).nngp, 9)


@pytest.mark.parametrize("parent", [nn.Sequential, nn.LayerNorm, nn.Residual])
def test_an_apply_that_no_network_would_call_is_refused(parent):
    with pytest.raises(InputError, match="overrides `apply`"):
        type("Ignored", (parent,), {"apply": lambda self, params, h: 2 * h, "__module__": "mine"})


def test_a_sequential_with_another_pass_is_refused():
    class Louder(nn.Sequential):
        def forward(self, params, inputs):
            return inputs.with_values(2 * super().forward(params, inputs).x)

    with pytest.raises(InputError, match="changes the pass"):
        Louder(nn.Dense(1))


@pytest.mark.parametrize(
    ("channel_map", "message"),
    [
        (lambda channel: None, "must return a channel"),
        (lambda channel: channel + channel, "has only the methods"),
        (lambda channel: channel.dense(nn.Conv(16, 3)), "plain nn.Dense"),
        (lambda channel: channel.plus(channel.dense(nn.Dense(8))), "8 and of 16 units"),
    ],
)
def test_mistakes_in_a_channel_map_are_named(channel_map, message):
    class Careless(nn.Layer):
        def apply(self, params, h):
            return h

        def channel_map(self, channel):
            return channel_map(channel)

    with pytest.raises((InputError, NoTheoryError), match=message):
        theory.four_point(nn.Sequential(nn.Dense(16), Careless(), nn.Dense(1)), X)
