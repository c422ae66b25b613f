"""Each layer's kernel against wide finite networks, and its finite form against other code."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import sparse

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, NoTheoryError
from tests.support import X, assert_within_errors

RANDOM = np.random.default_rng(0)
SEQUENCES, IMAGES = RANDOM.normal(size=(2, 4, 2)), RANDOM.normal(size=(2, 4, 3, 2))
GRAPHS = RANDOM.uniform(size=(2, 4, 4)) * (RANDOM.uniform(size=(2, 4, 4)) < 0.6)
HOLES = nn.Inputs(SEQUENCES, mask=[[1, 0, 1, 1], [0, 1, 1, 0]])
NEARBY = np.exp(-np.abs(np.subtract.outer(range(4), range(4))))


def dense(n, **options):
    return nn.Dense(n, 1.3, 0.3, **options)


def conv(n, *arguments, kind=nn.Conv, **options):
    return kind(n, *arguments, sigma_w=1.3, sigma_b=0.3, **options)


def attention(n, **options):
    return nn.Attention(n, 8, n, n // 8, sigma_q=1.2, sigma_v=0.9, sigma_b=0.2, **options)


# Each stack is a function of the width. Together they hold every layer that has a formula.
STACKS = {
    "strides and pools": (IMAGES, lambda n: [
        conv(n, (2, 3), (1, 2)), "relu", nn.AvgPool((2, 2), 1, "same", count_padding=False),
        conv(n, (2, 1), padding="circular", dilation=(2, 1)), "erf", nn.SumPool((2, 1)),
        nn.GlobalSumPool(),
    ]),
    "transposed and local": (SEQUENCES, lambda n: [
        conv(n, 3, 2, kind=nn.ConvTranspose), "relu", conv(n, 3, 2, "valid", kind=nn.ConvLocal),
        "gelu", nn.GlobalAvgPool(),
    ]),
    "three dimensions": (IMAGES.reshape(2, 2, 3, 2, 2), lambda n: [
        conv(n, (2, 2, 2), padding=((1, 0), (0, 0), (0, 1))), "abs", nn.Flatten(),
    ]),
    "fixed maps": (IMAGES, lambda n: [
        dense(n), nn.Resize((3, 5)), "relu", nn.Slice(np.s_[1:, ::2]), nn.LayerNorm(positions=True),
        nn.LinearMap([[1, -2, 0.5], [0, 1, 1]], axis=1), nn.Slice(-1), nn.Flatten(),
    ]),
    "norms and dropout": (X[:2], lambda n: [
        dense(n), "relu", nn.LayerNorm(), nn.Dropout(0.3), dense(n), nn.RmsNorm(), "cos",
        nn.Scale(-1.5, 0.7), nn.RmsNorm(0.1),
    ]),
    "joins": (X[:2], lambda n: [
        dense(n), "relu", nn.Residual(dense(n), "relu", skip=0.8, scale=0.5),
        nn.Concat([], [dense(2 * n), "gelu"]), nn.LayerNorm(), nn.GatedLinear(n, "erf", 1.2, 0.5),
        nn.Sum(dense(n), dense(n)), "relu",
    ]),
    "joined positions": (SEQUENCES, lambda n: [
        nn.Concat([conv(n, 2, 2), "relu"], [dense(n), "abs"], axis=0), conv(n, 3), "relu",
        nn.GlobalAvgPool(),
    ]),
    "graphs": (nn.Inputs(SEQUENCES, graph=GRAPHS), lambda n: [
        nn.Aggregate(), dense(n), "relu", nn.Aggregate(sparse.coo_array(GRAPHS[0].T)), dense(n),
        nn.Aggregate(), "erf", nn.GlobalAvgPool(),
    ]),
    "attention": (HOLES, lambda n: [
        dense(n), nn.PositionalEmbedding(0.7, NEARBY), "erf",
        attention(n, causal=True, embedding=nn.PositionalEmbedding(0.5)), nn.GlobalAvgPool(),
    ]),
    "attention without softmax": (SEQUENCES, lambda n: [
        dense(n), "erf", attention(n, scaling="sqrt", mechanism="identity", causal=True,
                                   embedding=nn.PositionalEmbedding(0.5)), nn.Last(),
    ]),
    "recurrence with holes": (HOLES, lambda n: [
        nn.Recurrent(n, "erf", 1.4, 0.8, 0.3), "relu", nn.Recurrent(n, "relu", 1.2, 1.0, 0.1),
        nn.GlobalAvgPool(),
    ]),
    "other weights": (X[:2], lambda n: [
        dense(n, weights="orthogonal"), "relu", dense(n, weights="uniform"), "relu",
        dense(n, weights="rademacher", parameterization="standard"), "erf",
    ]),
    "activations": (X[:2], lambda n: [
        nn.Concat(*([nn.Dense(n, 0.8, 0.3), phi] for phi in (
            nn.Gaussian(0.7), nn.Exp(0.5), nn.Gabor(), nn.Rbf(0.6), nn.Hermite(3),
            nn.Polynomial([0.5, -1, 0.3]), nn.RectifiedMonomial(2),
        ))), nn.LayerNorm(),
    ]),
}  # fmt: skip


def build(name):
    x, layers = STACKS[name]
    width = 256 if name == "norms and dropout" else 64  # each norm adds a bias of about 2/width
    return nn.Sequential(*layers(width), dense(1)), x


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKS)
def test_wide_networks_have_the_kernel(name):
    net, x = build(name)
    exact, sampled = nnft.kernel(net, x), kernels.estimate(net, x, samples=1500)
    for expected, found in zip(exact, sampled, strict=True):
        assert found.error.max() < 0.02 * expected.max()
        assert_within_errors(found, expected, slack=0.02 * expected.max())


@pytest.mark.slow
def test_the_gap_to_the_kernel_falls_as_one_over_width():
    def gap(width):
        hidden = conv(width, 3), "relu", conv(width, 3), nn.Gaussian()
        net = nn.Sequential(*hidden, nn.GlobalAvgPool(), dense(1))
        measured = nnft.measure(net, SEQUENCES[:1], 2, samples=40_000)[0, 0]
        return (measured - nnft.kernel(net, SEQUENCES[:1]).nngp[0, 0]) * width

    narrow, wide = gap(12), gap(36)
    assert abs(narrow.value) > 10 * narrow.error
    assert abs(wide.value - narrow.value) < 4 * wide.error + abs(narrow.value) / 4


@pytest.mark.parametrize("name", STACKS)
def test_specs_hold_every_layer(name):
    net = build(name)[0]
    assert eqx.tree_equal(nn.from_spec(json.loads(json.dumps(nn.to_spec(net)))), net)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("kernel", "strides"), [((3, 2), (1, 2)), ((2, 3), (3, 2))])
def test_finite_windows_match_jax(kernel, strides, padding, x64):
    layers = [kind(5, kernel, strides, padding) for kind in (nn.Conv, nn.ConvTranspose)]
    weight = RANDOM.normal(size=(*kernel, 2, 5))
    params = {"weight": weight.reshape(-1, 5).T * weight[..., 0].size ** 0.5, "bias": np.zeros(5)}
    options = {"padding": padding.upper(), "dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    @jax.jit
    def pairs(x):
        window = (1, *kernel, 1), (1, *strides, 1), padding
        return [
            (layers[0].apply(params, x), lax.conv_general_dilated(x, weight, strides, **options)),
            (layers[1].apply(params, x), lax.conv_transpose(x, weight, strides, **options)),
            (
                nn.MaxPool(kernel, strides, padding).apply(None, x),
                lax.reduce_window(x, -np.inf, lax.max, *window),
            ),
            (
                nn.SumPool(kernel, strides, padding).apply(None, x),
                lax.reduce_window(x, 0.0, lax.add, *window),
            ),
        ]

    for ours, theirs in pairs(IMAGES):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_gated_cells_norms_and_attention_match_pytorch(x64):
    torch = pytest.importorskip("torch")
    x = torch.tensor(SEQUENCES)
    for ours, theirs, order in (
        (nn.Lstm(3), torch.nn.LSTM, [0, 1, 3, 2]),
        (nn.Gru(3), torch.nn.GRU, [0, 1, 2]),
    ):
        shapes = {
            "recurrent": (len(order), 3, 3),
            "input": (len(order), 3, 2),
            "bias": (len(order), 3),
        }
        params = {name: RANDOM.normal(size=shape) for name, shape in shapes.items()}
        cell = theirs(2, 3, bias=False, batch_first=True).double()
        cell.weight_ih_l0.data = torch.tensor(params["input"][order].reshape(-1, 2) / 2**0.5)
        cell.weight_hh_l0.data = torch.tensor(params["recurrent"][order].reshape(-1, 3) / 3**0.5)
        np.testing.assert_allclose(jax.jit(ours.apply)(params, SEQUENCES), cell(x)[0].detach())

    normalised = torch.nn.functional.batch_norm(x.mT, None, None, training=True).mT
    np.testing.assert_allclose(jax.jit(nn.BatchNorm().apply)(None, SEQUENCES), normalised)

    params = {name: RANDOM.normal(size=(2, 1, 3)) for name in ("query", "key", "value")}
    heads = (x @ torch.tensor(weights[:, 0]) / 2**0.5 for weights in params.values())
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    params |= {"output": 3**0.5 * np.eye(3)[None], "bias": np.zeros(3)}
    layer = nn.Attention(3, 1, scaling="sqrt", causal=True)
    np.testing.assert_allclose(jax.jit(layer.apply)(params, SEQUENCES), attended)


@pytest.mark.slow
@pytest.mark.parametrize("width", [3, 12])
def test_orthogonal_weights_are_drawn_alike_both_ways(width):
    net, x = nn.Sequential(nn.Dense(width, weights="orthogonal")), RANDOM.normal(size=(2, 6))
    long = max(width, 6)  # a unit is one coordinate of a random point on a sphere
    for method in "auto", "weights":
        draws = nnft.sample(net, x, 20_000, method=method)[..., 0]
        assert_within_errors(nnft.sampling.cumulants(draws, 2), x @ x.T / 6)
        kurtosis = nnft.sampling.cumulants(draws[:, :1], 4, normalize=True)
        assert_within_errors(kurtosis, -6 / (long + 2))


def test_max_pooling_is_sampled_with_error_bars():
    net = nn.Sequential(nn.Dense(32), nn.MaxPool(2), nn.Flatten(), nn.Dense(1))
    x = np.array([[[1.0, 1.0], [1.0, -1.0]]])  # two independent standard normals, u and v
    with pytest.raises(NoTheoryError, match=r"Layer 1 \(MaxPool.*kernels\.limit"):
        kernels.kernel(net, x)
    found = kernels.estimate(net, x)
    assert_within_errors(found.nngp, 1.0)  # max(u, v)² and min(u, v)² share u² + v²
    assert_within_errors(found.ntk, 2.0)


def test_softmax_and_batch_norm_are_sampled_with_error_bars():
    softmax, batch = (
        nn.Sequential(nn.Dense(2), nn.Softmax()),
        nn.Sequential(nn.Dense(8), nn.BatchNorm(0.0), nn.Dense(1)),
    )
    for net in softmax, batch:
        with pytest.raises(NoTheoryError, match=r"Layer 1 .*kernels\.limit"):
            kernels.kernel(net, X)
    u, weights = np.polynomial.hermite_e.hermegauss(80)
    p, weights = 1 / (1 + np.exp(-u * np.sqrt(2 * np.mean(X[0] ** 2)))), weights / weights.sum()
    found = kernels.estimate(softmax, X[:1], samples=2000)
    assert_within_errors(found.nngp, weights @ p**2)
    assert_within_errors(found.ntk, 2 * np.mean(X[0] ** 2) * weights @ (p * (1 - p)) ** 2)
    found = kernels.estimate(batch, X[:1], X[1:2])  # a batch of two is always ±1
    np.testing.assert_allclose([found.nngp.value, found.ntk.value], -1, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "net",
    [
        nn.transformer([8], scaling="sqrt"),
        nn.rnn([8], cell="lstm"),
        nn.rnn([8], cell="gru", readout="mean"),
    ],
    ids=["softmax attention", "lstm", "gru"],
)
def test_layers_without_a_formula_are_estimated_and_measured(net):
    with pytest.raises(NoTheoryError, match=r"Layer \d.*kernels\.limit"):
        kernels.kernel(net, SEQUENCES)
    found = kernels.estimate(net, SEQUENCES, samples=1000)
    plain = nnft.measure(net, SEQUENCES, 2, samples=4000, seed=1, estimator="plain")
    assert_within_errors(plain, found.nngp.value, slack=4 * found.nngp.error)
    assert np.all(np.diag(found.ntk.value) > np.diag(found.nngp.value))


@pytest.mark.parametrize(
    ("layers", "x", "error", "message"),
    [
        ([nn.Conv(4)], SEQUENCES, InputError, r"Layer 0 \(Conv\(4\)\).*height, width"),
        ([nn.Conv(4), nn.AvgPool((5, 5))], IMAGES, InputError, "Layer 1 .*larger than its input"),
        ([nn.Dense(4), nn.Residual(nn.Dense(5))], X, InputError, r"Layer 1 .*\(4,\), \(5,\)"),
        (
            [nn.Residual(nn.Conv(2, 3), nn.Lstm(2))],
            IMAGES,
            InputError,
            "Layer 0 .*Layer 0 .*length",
        ),
        ([nn.Dense(4), nn.Residual("relu")], X, NoTheoryError, "Layer 1 .*no weights of their own"),
        ([nn.Product(*[[nn.Conv(4), nn.Flatten()]] * 2)], IMAGES, NoTheoryError, "several kinds"),
        ([nn.Conv(4), nn.Flatten(), "relu"], IMAGES, NoTheoryError, "Layer 2 .*not Gaussian"),
        ([nn.Dense(4, weights="uniform"), "relu"], X, NoTheoryError, "Layer 1 .*not Gaussian"),
        ([nn.Dense(4), nn.Aggregate()], SEQUENCES, InputError, "Layer 1 .*needs a graph"),
        ([nn.Aggregate(np.eye(3))], SEQUENCES, InputError, "Layer 0 .*3 nodes"),
        ([nn.Aggregate(np.ones((3, 4, 4)))], SEQUENCES, InputError, "Layer 0 .*3 graphs"),
        ([nn.Aggregate(nn.Edges([[0, 4]]))], SEQUENCES, InputError, "Layer 0 .*node 4"),
        ([nn.Slice(7)], SEQUENCES, InputError, "Layer 0 .*does not fit"),
        ([nn.LinearMap(np.eye(3))], SEQUENCES, InputError, "Layer 0 .*takes 3 positions"),
        ([nn.Concat(nn.Conv(2, 2, 2), [])], SEQUENCES, InputError, "Layer 0 .*do not join"),
    ],
)
def test_misfits_name_the_layer(layers, x, error, message):
    with pytest.raises(error, match=message):
        kernels.kernel(nn.Sequential(*layers, nn.Dense(1)), x)


def test_dropout_is_unbiased_and_differentiable():
    net = nn.Sequential(nn.Dropout(0.25))
    params = net.init(jax.random.key(0), 4000)
    output = np.asarray(jax.jit(net.apply)(params, jnp.ones((2, 4000))))
    assert abs((output == 0).mean() - 0.25) < 4 * (0.25 * 0.75 / 8000) ** 0.5
    assert not np.array_equal(*output)
    assert not jax.jit(jax.grad(lambda p: net.apply(p, X).sum()))(params)[0]["seed"].any()
