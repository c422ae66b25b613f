"""Sampled channels beside networks with explicit weights, extrapolated in 1/width."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import kernels, nn, sampling, theory
from nnft.errors import NoTheoryError
from nnft.nn import Conv, Dense, Sequential
from tests.support import X, assert_within_errors

RNG = np.random.default_rng(0)
SEQUENCES, IMAGES = RNG.normal(size=(2, 4, 3)) + 0.3, RNG.normal(size=(2, 4, 4, 2))
GAPPED = nn.Inputs(SEQUENCES, mask=[[1, 1, 1, 1], [1, 0, 1, 0]])
TOKENS = np.array([[3, 1, 3], [0, 1, 2]])
PATH = np.eye(4) / 2 + 0.4 * np.eye(4, k=1) + 0.1
AT = [(0, 0, 0, 0), (0, 1, 0, 1), (0, 0, 1, 1)]


class RandomThreshold(nn.Layer):
    """A layer with nothing but a finite pass."""

    def init(self, key, shape, dtype=float):
        return jax.random.normal(key, shape[-1:], dtype)

    def apply(self, params, h):
        return jnp.tanh(h - params) * jnp.cumsum(h, axis=1)


class MeanAbsNorm(nn.Layer):
    def apply(self, params, h):
        return h / jnp.abs(h).mean(-1, keepdims=True)

    def channel_map(self, channel):
        return channel.mapped(lambda h, mean: h / mean(jnp.abs(h)))


class RigidNorm(MeanAbsNorm):
    """The wrong rule: a norm whose average does not fluctuate with the channels."""

    def channel_map(self, channel):
        return channel.mapped(lambda h, mean: h / jax.lax.stop_gradient(mean(jnp.abs(h))))


class SelfGated(nn.Layer):
    gate: nn.Dense

    def init(self, key, shape, dtype=float):
        return self.gate.init(key, shape, dtype)

    def apply(self, params, h):
        return h * jnp.tanh(self.gate.apply(params, h))

    def channel_map(self, channel):
        return channel.times(channel.through(self.gate).activated("tanh"))


def pooled(n):
    layers = Conv(n, (2, 2)), "relu", nn.MaxPool(), Conv(2 * n, (2, 2), padding="valid"), "tanh"
    return Sequential(*layers, nn.Flatten(), Dense(1))


def branched(n):
    both = nn.Concat([Dense(n), "tanh"], [Dense(n), "relu"])
    return Sequential(Dense(n), nn.Sum(both, Dense(2 * n)), nn.LayerNorm(), "gelu", Dense(1))


def grouped_heads(n):
    options = {"key_dim": 16, "value_dim": 4, "kv_heads": n // 4, "rotary": 100.0}
    attention = nn.Attention(n, n // 2, scaling="sqrt", sigma_q=1.5, **options)
    return Sequential(Dense(n), attention, "tanh", nn.Last(), Dense(1))


def convnext(n):
    block = nn.DepthwiseConv(3), nn.LayerNorm(), nn.Gain(), Dense(2 * n), "gelu", Dense(n)
    return Sequential(nn.Embedding(4, n), nn.Residual(*block), nn.GlobalAvgPool(), Dense(1))


ARCHITECTURES = {
    "cnn": (lambda n: nn.cnn([n] * 2, "relu", kernel=3), SEQUENCES),
    "max pool": (pooled, IMAGES),
    "batch norm": (
        lambda n: Sequential(nn.repeat(2, Dense(n), nn.BatchNorm(), "relu"), Dense(1)),
        X,
    ),
    "stream": (
        lambda n: Sequential(
            Dense(n), nn.repeat(2, nn.Residual("erf", Dense(n)), "tanh"), Dense(1)
        ),
        X[:2],
    ),
    "graph": (lambda n: nn.gnn([n, n], "erf", 1.4, 0.1, graph=PATH), SEQUENCES),
    "lstm": (lambda n: nn.rnn([n], cell="lstm", sigma_w=2.0, sigma_u=2.0), SEQUENCES),
    "masked gru": (lambda n: nn.rnn([n], cell="gru", sigma_w=2.0, sigma_u=2.0), GAPPED),
    "gate and dropout": (
        lambda n: Sequential(Dense(n), nn.RmsNorm(), nn.GatedLinear(n), nn.Dropout(0.2), Dense(1)),
        X[:2],
    ),
    "branches": (branched, X[:2]),
    "transformer": (lambda n: nn.transformer([n], heads=1, causal=True), SEQUENCES),
    "grouped heads": (grouped_heads, SEQUENCES),
    "tokens and depthwise": (convnext, TOKENS),
    "own layers": (
        lambda n: Sequential(
            Dense(n), RandomThreshold(), MeanAbsNorm(), SelfGated(Dense(n)), nn.Last(), Dense(1)
        ),
        SEQUENCES,
    ),
}


def extrapolated(statistic, build, x, samples, ntk=False):
    """The limit of a statistic of networks, from widths 16 and 48."""
    narrow, wide = (
        statistic(kernels.sample(build(n), x, samples, n, ntk=ntk, method="weights"), n)
        for n in (16, 48)
    )
    return 1.5 * wide - 0.5 * narrow


def scaled_covariance(draws, n):
    change = draws - draws.mean(0)
    return sampling.mean(np.stack([n * change[:, a, b] * change[:, c, d] for a, b, c, d in AT], 1))


def gap(build, x):
    """n·V calculated, less that of explicit networks, and how large it is."""
    found = 64 * theory.vertex(build(64), x, at=AT, method="channels", samples=2**17, seed=1)
    drawn = extrapolated(lambda draws, n: scaled_covariance(draws.nngp, n), build, x, 8000)
    return found - drawn, np.abs(found.value).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_vertex_is_that_of_explicit_networks(name):
    difference, size = gap(*ARCHITECTURES[name])
    assert_within_errors(difference, 0.0)
    assert difference.error.max() < 0.07 * size


@pytest.mark.slow
def test_a_wrong_rule_fails_that_test():
    difference, _ = gap(lambda n: Sequential(Dense(n), RigidNorm(), "tanh", Dense(1)), X[:2])
    assert np.abs(difference.value / difference.error).max() > 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["max pool", "stream"])
def test_the_ntk_covariance_is_that_of_explicit_networks(name):
    build, x = ARCHITECTURES[name]
    found = 64 * theory.corrections(build(64), x, at=AT, samples=2**17).ntk_covariance
    drawn = extrapolated(lambda draws, n: scaled_covariance(draws.ntk, n), build, x, 4000, ntk=True)
    assert_within_errors(found - drawn, 0.0)
    assert (found - drawn).error.max() < 0.1 * found.value.max()


@pytest.mark.slow
def test_the_two_point_function_has_the_shift_of_few_heads():
    attention = nn.Attention(256, 4, scaling="sqrt", sigma_q=3.0, sigma_v=1.5)
    net = Sequential(attention, nn.Last(), "erf", Dense(1))
    found, limit = nnft.correlator(net, SEQUENCES), nnft.kernel(net, SEQUENCES, kind="nngp").nngp
    drawn = nnft.measure(net, SEQUENCES, 2, 10_000, seed=1)
    assert_within_errors(found - drawn, 0.0)
    assert np.abs((limit - drawn).value / (limit - drawn).error).max() > 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nnft.errors.HeavyTailWarning")
def test_small_keys_are_too_narrow_for_the_leading_order():
    net = Sequential(Dense(512), nn.Attention(512, 128, sigma_q=2.0), nn.Last(), Dense(1))
    with pytest.raises(NoTheoryError, match="too narrow"):
        nnft.correlator(net, SEQUENCES, 4, at=AT)


class Centred(nn.Layer):
    def apply(self, params, h):
        return h - h.mean(-1, keepdims=True)


class Shrunk(nn.Layer):
    def apply(self, params, h):
        return h / h.shape[-1]


class Shuffled(nn.Layer):
    def apply(self, params, h):
        return h * h[..., ::-1]


class SharedGain(nn.Layer):
    def init(self, key, shape, dtype=float):
        return jax.random.normal(key, (), dtype)

    def apply(self, params, h):
        return params * h


class Rounded(nn.Layer):
    def apply(self, params, h):
        return jnp.round(h)


class Careless(MeanAbsNorm):
    def channel_map(self, channel):
        return channel.mapped(lambda h, mean: h / jnp.abs(h).mean(-1, keepdims=True))


@pytest.mark.parametrize("layer", [Centred, Shrunk, Shuffled, SharedGain, Rounded, Careless])
def test_a_layer_that_does_not_treat_each_channel_alone_is_refused(layer):
    with pytest.raises(NoTheoryError, match=rf"Layer 1 \({layer.__name__}.*(mixes|jumps)"):
        theory.vertex(Sequential(Dense(64), layer(), Dense(1)), X[:1])
