"""The infinite-width kernels of sampled channels."""

import jax
import numpy as np
import pytest

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, NoTheoryError, NumericalError, TooLargeError
from nnft.nn import Conv, Dense, Sequential
from tests.support import X, assert_within_errors

RNG = np.random.default_rng(0)
SEQUENCES = RNG.normal(size=(2, 4, 3)) + 0.3
PADDED = nn.Inputs(SEQUENCES, mask=[[1, 1, 1, 1], [1, 1, 1, 0]])
LARGER_OF_TWO = Sequential(Dense(8), nn.MaxPool(2), nn.Flatten(), Dense(1))
ORTHOGONAL = np.array([[[1.0, 1.0], [1.0, -1.0]]])

WITH_FORMULAS = {
    "convolutions": (
        Sequential(Conv(8, 2), "relu", nn.ConvTranspose(8, 2, 2, sigma_b=0.3), nn.AvgPool(3)),
        PADDED,
    ),
    "local and standard": (
        Sequential(nn.ConvLocal(8, 2, sigma_b=0.5, parameterization="standard"), "erf", Dense(1)),
        SEQUENCES,
    ),
    "recurrence": (nn.rnn([8], "erf", 1.5, 0.2), PADDED),
    "transformer": (nn.transformer([16], heads=2, rotary=10.0, causal=True), SEQUENCES),
    "random heads": (
        Sequential(Dense(8), nn.Attention(8, 2, scaling="sqrt", mechanism="identity", rotary=9.0)),
        SEQUENCES,
    ),
    "tokens": (
        Sequential(nn.Embedding(5, 8, rate=2.0, padding=0), nn.ClassToken(), nn.Gain(0.7), "erf"),
        np.array([[3, 1, 3], [0, 1, 2]]),
    ),
    "many rows": (nn.mlp([8, 8], "relu", sigma_b=0.2), RNG.normal(size=(100, 3))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_FORMULAS)
def test_they_are_the_formulas_where_there_are_some(name):
    net, x = WITH_FORMULAS[name]
    x1, x2 = (x[:2], x[2:]) if name == "many rows" else (x, None)
    exact, found = kernels.kernel(net, x1, x2), kernels.limit(net, x1, x2, samples=2**15)
    for estimate, expected in zip(found, exact, strict=True):
        assert estimate.shape == expected.shape
        assert_within_errors(estimate, expected, slack=1e-8)


def test_the_larger_of_two_units_has_its_closed_form():
    # max(a, b)² has the mean one, and only the larger unit passes a gradient.
    found = nnft.kernel(LARGER_OF_TWO, np.vstack([ORTHOGONAL, -ORTHOGONAL]))
    assert_within_errors(found.nngp[0], [1.0, 0.0])  # max(a, b)·max(−a, −b) = −ab
    assert_within_errors(found.ntk[0, 0], 2.0)
    assert found.ntk.error.max() < 0.01


@pytest.mark.slow
def test_batch_norm_has_no_bias_where_wide_networks_have():
    """Normalised over two inputs, units are ±1. So after a ReLU the two have no unit in common."""
    net = Sequential(nn.repeat(3, Dense(4), nn.BatchNorm(0.0), "relu"), Dense(1))
    assert_within_errors(kernels.limit(net, X[:2], kind="nngp").nngp, np.eye(2) / 2, slack=1e-9)


@pytest.mark.slow
def test_softmax_attention_has_gaussian_logits():
    x = SEQUENCES[:1]
    gram = x[0] @ x[0].T / 3
    root = np.linalg.cholesky(gram + 1e-12 * np.eye(4))
    logits = 2 * root @ np.random.default_rng(1).normal(size=(400_000, 4, 4)) @ root.T
    weights = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = nnft.sampling.mean(weights @ gram @ weights.mT)
    layer = nn.Attention(8, 2, scaling="sqrt", sigma_q=2.0)
    assert_within_errors(kernels.limit(layer, x, kind="nngp").nngp[0, 0] - expected, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_gated_cells_are_the_limit_of_their_networks(cell):
    narrow, wide = (
        kernels.estimate(nn.rnn([n], cell=cell, sigma_w=2.0), PADDED, samples=1000, seed=n)
        for n in (16, 48)
    )
    found = kernels.limit(nn.rnn([4], cell=cell, sigma_w=2.0), PADDED, rtol=0.005)
    for ours, a, b in zip(found, narrow, wide, strict=True):
        assert_within_errors(ours - (1.5 * b - 0.5 * a), 0.0)


@pytest.mark.slow
def test_a_last_softmax_keeps_its_classes():
    u, weights = np.polynomial.hermite_e.hermegauss(80)
    p = 1 / (1 + np.exp(-u * np.sqrt(2 * np.mean(X[0] ** 2))))
    found = kernels.limit(Sequential(Dense(2), nn.Softmax()), X[:1], kind="nngp")
    assert_within_errors(found.nngp, weights @ p**2 / weights.sum())
    with pytest.raises(NoTheoryError, match="too few"):
        kernels.limit(Sequential(Dense(2), nn.Softmax(), Dense(1)), X)


@pytest.mark.slow
@pytest.mark.parametrize("net", [nn.cnn([8] * 6, "sign", 1.0, kernel=2), nn.rnn([8], "sign", 2.0)])
def test_parallel_inputs_stay_parallel_in_chaos(net):
    x = np.array([SEQUENCES[0], SEQUENCES[1], SEQUENCES[0], -SEQUENCES[0]])
    found = kernels.limit(net, x, kind="nngp", samples=1).nngp.value
    np.testing.assert_allclose(found[0, 2:], [found[0, 0], -found[0, 0]], rtol=1e-9)


@pytest.mark.slow
def test_an_angle_that_chaos_amplifies_is_right_or_refused():
    net = nn.mlp([64] * 25, "erf", 4.0, 0.0)
    with pytest.raises(NumericalError, match="nearly parallel"):
        kernels.limit(net, [X[0], X[0] + 1e-6 * X[1]], kind="nngp", samples=1)
    x = [X[0], X[0] + 1e-4 * X[1]]
    found = kernels.limit(net, x, kind="nngp", samples=2**15).nngp
    assert_within_errors(found, kernels.kernel(net, x).nngp)


@pytest.mark.slow
def test_a_rare_event_is_no_exact_zero():
    net = Sequential(Dense(64), lambda z: jax.nn.relu(z - 5), Dense(1))
    found = kernels.limit(net, [[1.0], [20.0]], kind="nngp", samples=1).nngp
    assert found.value[0, 0] == 0
    assert_within_errors(found[0, 0], 1.93e-8)


def test_a_checkpoint_continues_and_blocks_are_diagonal(tmp_path):
    x, path = np.vstack([ORTHOGONAL, -ORTHOGONAL]), tmp_path / "limit.ckpt"
    first = nnft.kernel(LARGER_OF_TWO, x, checkpoint=path)
    assert (nnft.kernel(LARGER_OF_TWO, x, checkpoint=path).ntk.value == first.ntk.value).all()
    blocks = nnft.kernel(LARGER_OF_TWO, x, blocks=True).ntk
    np.testing.assert_array_equal(blocks.value[..., 0, 0], first.ntk.value)


def test_bad_requests_are_refused():
    with pytest.raises(InputError, match="not both"):
        kernels.limit(LARGER_OF_TWO, ORTHOGONAL, rtol=0.1, samples=100)
    with pytest.raises(InputError, match="Token ids"):
        kernels.limit(nn.Embedding(5, 8), [[1, 7]])
    with pytest.raises(TooLargeError, match="fewer or smaller inputs"):
        kernels.limit(LARGER_OF_TWO, np.ones((500, 100, 2)), memory="10MB")
