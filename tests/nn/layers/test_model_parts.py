"""Embeddings, gains, depthwise filters and the options of attention and recurrence."""

import json

import equinox as eqx
import jax
import numpy as np
import pytest

import nnft
from nnft import kernels, nn, theory
from nnft.errors import InputError, NoTheoryError
from nnft.nn._limit.tile import Tile
from tests.support import X, assert_within_errors

RANDOM = np.random.default_rng(0)
SEQUENCES, IMAGES = RANDOM.normal(size=(2, 4, 2)), RANDOM.normal(size=(2, 3, 2, 2))
IDS = np.array([[3, 1, 3, 0], [1, 1, 4, 3]])
HOLES = nn.Inputs(IDS[..., None] * 1.0, mask=[[1, 0, 1, 1], [1, 1, 1, 0]])
RATES = {"weight_rate": 2.5, "bias_rate": 0.3}
STANDARD = {"parameterization": "standard"}


def dense(n, **options):
    return nn.Dense(n, 1.3, 0.3, **options)


# Each stack is a function of the width.
STACKS = {
    "tokens": (HOLES, lambda n: [
        nn.Embedding(5, n, 0.8, 2.0, padding=0), nn.PositionalEmbedding(0.5, rate=0.0),
        nn.PositionalEmbedding(0.0, np.ones((4, 4)), 0.5, "standard"), nn.ClassToken(0.7, 3.0),
        "erf", nn.GlobalAvgPool(),
    ]),
    "patches": (IMAGES, lambda n: [
        nn.Conv(n, (2, 2), sigma_b=0.5, **RATES), "erf",
        nn.DepthwiseConv((3, 2), (2, 1), sigma_w=1.2, sigma_b=0.3, **STANDARD, **RATES),
        nn.FlattenPositions(), nn.Conv(n, 2), nn.ClassToken(0.0, **STANDARD), "erf", nn.Flatten(),
    ]),
    "gains": (X[:2], lambda n: [
        dense(n), nn.Gain(1.5, **RATES), "erf", dense(n), nn.Gain(0.7, weight_rate=3), "relu",
        nn.Residual(dense(n), nn.Gain(0.0, bias=False)), nn.Gain(-1.2),
    ]),
    "rotary": (HOLES, lambda n: [
        nn.Embedding(5, n),
        nn.Attention(n, 8, n, n // 8, sigma_q=1.3, sigma_b=0.2, sigma_qkv_b=0.6, rotary=3,
                     rotary_fraction=0.75, window=3, logit_scale=1.5, **RATES),
        nn.GlobalAvgPool(),
    ]),
    "grouped": (SEQUENCES, lambda n: [
        dense(n), "erf",
        nn.Attention(n, 16, 8, 8, "sqrt", "identity", sigma_k=0.8, sigma_qkv_b=0.4, rotary=3,
                     kv_heads=8, window=2, bias=False, logit_scale=0.7, **STANDARD, **RATES),
        nn.GlobalAvgPool(),
    ]),
    "recurrence": (SEQUENCES, lambda n: [
        nn.Recurrent(n, "erf", 1.2, 0.8, 0.3, **RATES), "erf",
        nn.Recurrent(n, "erf", bias=False, weight_rate=1 / n, **STANDARD), nn.Last(),
    ]),
}  # fmt: skip


def build(name, width=128):
    x, layers = STACKS[name]
    return nn.Sequential(*layers(width), dense(1, weight_rate=0.5, bias_rate=0.0)), x


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKS)
def test_wide_networks_have_the_kernel(name):
    net, x = build(name)
    exact, sampled = nnft.kernel(net, x), kernels.estimate(net, x, samples=1000)
    for expected, found in zip(exact, sampled, strict=True):
        assert found.error.max() < 0.02 * expected.max()
        assert_within_errors(found, expected, slack=0.01 * expected.max())


@pytest.mark.parametrize("name", STACKS)
def test_specs_and_counts_hold_every_option(name):
    net, x = build(name, 16)
    assert eqx.tree_equal(nn.from_spec(json.loads(json.dumps(nn.to_spec(net)))), net)
    assert repr(eval(repr(net.layers[0]), vars(nn))) == repr(net.layers[0])
    params = jax.eval_shape(lambda key: net.init(key, x.shape[1:]), jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == net.parameter_count(x.shape[1:])


def test_an_embedding_gives_a_delta_of_tokens():
    layer = nn.Embedding(5, 8, 0.5, 3.0, "standard", padding=0)
    counts = np.array([np.bincount(row, minlength=5)[1:] for row in IDS])
    for ids in IDS, IDS[..., None]:
        found = nnft.kernel(nn.Sequential(layer, nn.GlobalSumPool()), ids)
        np.testing.assert_allclose(found, [0.25 * counts @ counts.T, 3 * counts @ counts.T])


def test_a_draw_costs_only_the_rows_looked_up():
    net = nn.Sequential(nn.Embedding(10**7, 10**4, 2.0, padding=0))
    rows = np.asarray(net.draw(jax.random.key(0), jax.numpy.array([[9e6, 7, 9e6, 0, 8]])))[0]
    expected = 4 * np.array(
        [[1, 0, 1, 0, 0], [0, 1, 0, 0, 0], [1, 0, 1, 0, 0], [0] * 5, np.eye(5)[4]]
    )
    np.testing.assert_allclose(rows @ rows.T / 10**4, expected, atol=4 * 4 * (2 / 10**4) ** 0.5)


@pytest.mark.parametrize("wrong", [1.5, -1, 5])
def test_wrong_ids_are_refused(wrong):
    net = nn.Sequential(nn.Embedding(5, 4), nn.GlobalAvgPool(), nn.Dense(1))
    params, x = (
        [{"table": np.ones((5, 4))}, None, {"weight": np.ones((1, 4)), "bias": 0}],
        [[0, wrong]],
    )
    for call in lambda: net.apply(params, x), lambda: theory.train(net, x, [1.0]):
        with pytest.raises(InputError, match=f"whole numbers from 0 to 4.*holds {wrong}"):
            call()
    assert np.isnan(jax.jit(net.layers[0].apply)(params[0], np.array(x, float))[0, 1]).all()


@pytest.mark.parametrize("activation", ["relu", "sin"])
def test_a_gain_before_an_activation_has_the_ntk_of_its_slope(activation):
    def ntk(rate):
        gain = nn.Gain(0.5, bias=False, weight_rate=rate)
        return nnft.kernel(nn.Sequential(nn.Dense(8), gain, activation), [[2.0]]).ntk.item()

    # ⟨h²·φ′(h/2)²⟩ for h ~ N(0, 4). For sin, ⟨u²cos²u⟩ = (1 − 3/e²)/2 with u = h/2.
    expected = 2.0 if activation == "relu" else 2 * (1 - 3 * np.exp(-2))
    assert ntk(1.0) - ntk(0.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Dense(4), nn.DepthwiseConv(3), "relu"],
        [nn.Dense(4), nn.Residual(nn.Dense(4), nn.Gain()), "relu", nn.Last()],
        [nn.DepthwiseConv(3)],
        [nn.ClassToken()],
    ],
)
def test_networks_without_a_formula_are_refused(layers):
    with pytest.raises(NoTheoryError, match="Layer"):
        nn.Sequential(*layers, nn.Dense(1)).kernel(SEQUENCES)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Attention(8, 4, kv_heads=2), "needs scaling='sqrt'"),
        (lambda: nn.Attention(8, 4, scaling="sqrt", kv_heads=3), "must divide"),
        (lambda: nn.Attention(6, 2, rotary=100), "must be even"),
        (lambda: nn.Attention(8, rotary_fraction=0.5), "needs `rotary`"),
        (lambda: nn.Attention(8, bias=False, sigma_b=1), "bias=False"),
        (lambda: nn.Gru(8, bias=False, sigma_b=1), "bias=False"),
        (lambda: nn.Dense(8, weight_rate=-1), "weight_rate"),
        (lambda: nn.Embedding(5, 8, padding=5), "padding"),
        (lambda: nn.Embedding(5, 8).output_shape((4, 2)), "token ids"),
        (lambda: nn.Sequential(nn.Dense(1), nn.Embedding(5, 8)).kernel(SEQUENCES), "before it"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_locally_connected_unit_sees_only_its_own_position():
    tile = Tile(*np.ones((2, 1, 1, 3, 3), "float32"), np.ones((1, 1), bool), own=True, full=True)
    seen = nn.ConvLocal(4, 3).seen_kernel(tile, None, None)
    np.testing.assert_allclose(seen.nngp[0, 0], np.diag([2 / 3, 1, 2 / 3]), rtol=1e-6)


def test_a_transformer_passes_its_options_on():
    net = nn.transformer([16], heads=4, scaling="sqrt", kv_heads=2, rotary=100, branch_scale=0.5)
    attention = next(layer for layer in net.walk() if isinstance(layer, nn.Attention))
    assert (attention.kv_heads, attention.rotary) == (2, 100)
    assert [layer.scale for layer in net.layers if isinstance(layer, nn.Residual)] == [0.5, 0.5]


@pytest.mark.slow
def test_attention_and_depthwise_filters_match_pytorch(x64):
    torch = pytest.importorskip("torch")
    options = {"rotary": 50, "rotary_fraction": 0.5, "window": 2, "logit_scale": 0.6}
    layer = nn.Attention(3, 4, 8, 5, "sqrt", kv_heads=2, sigma_qkv_b=1, **options, **STANDARD)
    params = layer.init(jax.random.key(0), (4, 2))
    q, k, v = (
        torch.tensor(
            np.einsum("pnc,chd->phnd", SEQUENCES, params[name])
            + np.array(params[f"{name}_bias"])[:, None]
        )
        for name in ("query", "key", "value")
    )
    turns = torch.tensor(np.exp(1j * np.outer(range(4), [1, 50**-0.5, 0, 0])))
    q, k = (
        torch.view_as_real(torch.view_as_complex(z.unflatten(-1, (4, 2)).contiguous()) * turns)
        for z in (q, k)
    )
    seen = torch.tensor(np.eye(4) + np.eye(4, k=-1)).bool()
    k, v = k.flatten(-2).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    attend = torch.nn.functional.scaled_dot_product_attention
    heads = attend(q.flatten(-2), k, v, seen, scale=0.6 / 8**0.5)
    expected = np.einsum("phnd,hdw->pnw", heads, params["output"])
    np.testing.assert_allclose(jax.jit(layer.apply)(params, SEQUENCES), expected)

    layer = nn.DepthwiseConv((3, 2), (2, 1), ((1, 1), (0, 0)), sigma_b=1, **STANDARD)
    params = jax.tree.map(np.array, layer.init(jax.random.key(0), IMAGES.shape[1:]))
    arrays = IMAGES.transpose(0, 3, 1, 2), params["weight"].T.reshape(2, 1, 3, 2), params["bias"]
    expected = torch.nn.functional.conv2d(*map(torch.tensor, arrays), (2, 1), (1, 0), groups=2)
    np.testing.assert_allclose(layer.apply(params, IMAGES), expected.permute(0, 2, 3, 1))
