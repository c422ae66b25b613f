"""The profile by layer, and the flows of blocks, against closed forms and real networks."""

import math
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from nnft import nn, sampling, theory
from nnft.errors import InputError
from nnft.jobs.devices import full_precision
from nnft.models._propagation.token_view import TokenView
from nnft.theory._propagation.laws import depth_law
from nnft.theory._propagation.statistics import statistics
from nnft.theory._propagation.trunk import find_trunk
from tests.support import assert_within_errors

PAIR = np.array([[1.0, 1.0], [1.0, -1.0]])
DEPTHS = np.arange(33.0)


def test_the_cosines_are_those_of_the_model_check():
    values = np.random.default_rng(0).normal(0.5, size=(4, 5, 6))
    mask = np.arange(5) < np.array([[5], [3], [1], [4]])
    values[0, 2] = 0
    adapter = SimpleNamespace(
        tape=SimpleNamespace(ops=[values]),
        batch=SimpleNamespace(size=4, mask=mask),
        batch_axis=lambda number: 0,
    )
    with np.errstate(all="ignore"):
        checked = TokenView(adapter, 0).summary(values)
    with full_precision():
        found = statistics(nn.Inputs(values, mask), jnp.ones(values.shape), jnp.full(6, 1 / 6))
        found = np.array(found[:3])
    cosines = checked.correlation.mean(), checked.token_correlation.mean()
    np.testing.assert_allclose(found, [checked.variance.mean(), *(1 - np.array(cosines))])


@pytest.mark.parametrize(
    ("logs", "noise", "kind", "exponent"),
    [
        (-2 * np.log(DEPTHS + 7), 1e-3, "power", -2),
        (np.log(DEPTHS + 1), 0.1, "power", 1),
        (0.1 * DEPTHS, 0.1, "exponential", None),
        (-0.2 * DEPTHS + np.exp(-DEPTHS), 1e-3, "exponential", None),
        (DEPTHS / 32, 1e-3, "slow", None),
        (np.exp(-DEPTHS / 4), 1e-3, "constant", None),
        (0.1 * DEPTHS, 6.0, "unresolved", None),
    ],
)
def test_laws_are_told_apart(logs, noise, kind, exponent):
    draws = np.random.default_rng(0).normal(size=(256, len(logs)))
    law = depth_law(sampling.mean(logs + noise * (draws - draws.mean(0))))
    assert law.kind == kind
    if exponent:
        assert law.exponent.value == pytest.approx(exponent, abs=1e-3)


@pytest.mark.parametrize(
    ("net", "shape", "ends"),
    [
        (nn.mlp([4] * 3), (2,), [1, 3, 5]),
        (nn.transformer([4] * 2), (3, 2), [1, 3, 5]),  # without the final norm
        (nn.transformer([4] * 2, norm="post"), (3, 2), [1, 5, 9]),
        (nn.myrtle(5, 4), (8, 8, 1), [1, 4, 7, 9]),
        (nn.Sequential(nn.cnn([4] * 4, outputs=4), "relu", nn.Dense(1)), (3, 3, 1), [1, 3, 5, 7]),
    ],
)
def test_blocks_are_found(net, shape, ends):
    assert find_trunk(net, shape).ends.tolist() == ends


def test_an_mlp_follows_its_recursions():
    net, x = nn.mlp([50] * 4, "erf", 1.6, 0.3, outputs=50), np.tile(PAIR, 200)
    found = theory.propagation(net, x, u_layers=[8], samples=2**15)
    flow, kernel = theory.flow(net, x), np.asarray(net.kernel(x).nngp)
    assert_within_errors(found.variance[-1], kernel[0, 0])
    assert_within_errors(found.correlation[-1], kernel[0, 1] / kernel[0, 0])
    assert np.isnan(found.token_correlation.value).all()
    # The read-out's own 50 units add 2/50 to the u of their covariance.
    assert_within_errors(found.u[0], 2 / 50 + flow.u[-1, 0])
    # One part in 400 of the random change lies along the input, and follows χ∥ in place of χ⊥.
    expected = 1.6**2 * theory.partial_jacobians(net, x)[0, :, 0]
    assert_within_errors(found.gain[::2], expected, slack=expected / 400)


@pytest.mark.slow
def test_relu_residual_blocks_have_their_closed_forms():
    """K⁺ = (1 + s²)·K, the gain likewise, and u is that of the residual recursions."""
    width, square = 100, 0.25
    block = nn.Residual(nn.Relu(), nn.Dense(width, math.sqrt(2)), scale=math.sqrt(square))
    flow = theory.block_flow(block, PAIR, depth=16, samples=2**15)
    for name in "variance", "gain":
        assert flow[name].law.kind == "exponential"
        assert_within_errors(flow[name].law.rate, math.log(1 + square))
    assert_within_errors(flow["variance"].beta[:4], square * (1 + square) ** np.arange(4))
    net = nn.Sequential(nn.Dense(width), nn.repeat(16, block), nn.Dense(1))
    exact = np.ravel(theory.four_point(net, PAIR[:1]))[0] / 3 / (1 + square) ** 32
    assert_within_errors(flow["quartic"].values[-1], exact)
    assert "token_decorrelation" not in flow.couplings


@pytest.mark.slow
def test_pre_norm_blocks_add_a_constant_variance():
    block = nn.Residual(nn.LayerNorm(), nn.Relu(), nn.Dense(64, math.sqrt(2)))
    flow = theory.block_flow(block, PAIR, depth=16, quartic=False, samples=2**15)
    assert_within_errors(flow["variance"].values[::4], 1 + DEPTHS[:17:4])
    for name in "variance", "gain":
        assert flow[name].law.kind == "power"
        assert_within_errors(flow[name].law.exponent, 1.0)


@pytest.mark.slow
def test_masked_tokens_are_those_of_real_networks():
    ids = np.array([[3, 1, 4, 1], [5, 9, 3, 0]])[..., None]
    x = nn.Inputs(ids, np.arange(4) < np.array([[4], [3]]))
    attention = nn.Attention(256, 32, scaling="sqrt", causal=True)
    net = nn.Sequential(nn.Embedding(10**6, 256, 0.5), nn.Residual(nn.LayerNorm(), attention))
    wide = theory.propagation(net, x, u_layers=[], samples=2**15)
    real = theory.measure_propagation(net, x, samples=64, seed=1)
    assert_within_errors(wide.token_correlation[0], 1 / 12)  # one of six pairs, in one input of two
    assert_within_errors(wide.logs - real.logs, 0, slack=0.01)  # the order 1/width


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.propagation(nn.Sequential("relu"), PAIR), "no parameters"),
        (lambda: theory.propagation(nn.mlp([4]), PAIR, u_layers=[3]), "`u_layers`"),
        (lambda: theory.block_flow(nn.Relu(), PAIR), "`stem`"),
        (lambda: theory.block_flow(nn.Dense(4), PAIR, depth=2), "`depth`"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
