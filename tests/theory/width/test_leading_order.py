"""Correlators to leading order in 1/width, against exact results and sampled networks."""

import math
from fractions import Fraction

import numpy as np
import pytest

import nnft
from nnft import kernels, nn, sampling, theory
from nnft.activations._kinds.builtin import Tanh
from nnft.algebra.combinatorics.cumulants import cumulants_from_moments, moments_from_cumulants
from nnft.errors import InputError, NoTheoryError, NumericalError
from tests.support import X, assert_within_errors


@pytest.mark.parametrize("order", [4, 6, 8])
def test_leading_order_is_the_wide_limit_of_the_exact_result(order):
    net = nn.mlp([10**7, 3 * 10**7, 2 * 10**7], nn.LeakyRelu(-0.3), 1.2, 0.4)
    exact = nnft.correlator(net, X[:1], order, exact=True)
    np.testing.assert_allclose(nnft.correlator(net, X[:1], order), exact, rtol=1e-5)


def test_leading_orders_of_a_curved_activation_against_exact_integration():
    """With φ = z² every moment of G is a polynomial in the G before it, at any width."""
    width, bias = 10**9, Fraction(1, 4)
    unit = [Fraction(math.prod(range(1, 4 * k, 2))) for k in range(1, 33)]
    cumulants = cumulants_from_moments(unit)
    mean = [
        1,
        *moments_from_cumulants([c / width**j for j, c in enumerate(cumulants)]),
    ]
    moments = [(bias + Fraction(1, 16)) ** k for k in range(33)]
    for _ in range(3):
        moments = [
            sum(
                math.comb(k, j) * moments[2 * j] * mean[j] / 4**j * bias ** (k - j)
                for j in range(k + 1)
            )
            for k in range(len(moments) // 2 + 1)
        ]
    exact = cumulants_from_moments(moments[1:])
    net = nn.mlp([width] * 3, lambda z: z * z, 0.5, 0.5)
    for order, pairings in (4, 3), (6, 15), (8, 105):
        expected = pairings * float(exact[order // 2 - 1])
        assert nnft.correlator(net, [[0.5]], order).item() == pytest.approx(
            expected, rel=1e-5, abs=0
        )


def test_exact_cumulants_of_one_relu_layer():
    net = nn.mlp([50], "relu")
    assert theory.exact_cumulant(net, X[:1], 4, normalize=True) == pytest.approx(15 / 50)
    assert theory.exact_cumulant(net, X[:1], 6, normalize=True) == pytest.approx(660 / 50**2)
    found = nnft.correlator(nn.mlp([50], "linear"), [[1.0]], 20, exact=True).item()
    assert found == pytest.approx(math.prod(range(1, 20, 2)) * math.factorial(9) / 25**9)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "tanh", "sign", "sin", "sigmoid"])
def test_four_point_function_of_one_hidden_layer_is_exact(activation):
    net, x = nn.mlp([32], activation, 1.5, 0.3), X * [[1], [0.3], [2], [1]]
    measured = nnft.measure(net, x, 4, samples=300_000)
    assert_within_errors(measured, nnft.correlator(net, x, 4, exact=True), slack=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu", "sign", "cos"])
def test_four_point_function_of_a_deep_network(activation):
    net = nn.mlp([512, 768, 512], activation, 1.3, 0.3)
    expected = nnft.correlator(net, X[:3], 4)
    measured = nnft.measure(net, X[:3], 4, samples=30_000)
    assert_within_errors(measured, expected, slack=0.01 * np.abs(expected).max())


@pytest.mark.slow
def test_the_gap_to_the_leading_order_closes_as_one_over_width():
    widths, gaps = [16, 32, 64], []
    for width in widths:
        net = nn.mlp([width] * 3, "silu", 1.4, 0.2)
        leading = 3 * theory.vertex(net, X[:1], normalize=True).item()
        gaps.append(
            nnft.measure(net, X[:1], 4, samples=10**6, seed=width, normalize=True)[0, 0, 0, 0]
            / leading
            - 1
        )
    assert_within_errors(
        sampling.fit_power_law(widths, sampling.stack(gaps)).exponent, -1, slack=0.1
    )


def test_kernel_shift():
    net = nn.mlp([64] * 3, "tanh", 1.4, 0.3)
    flow = theory.flow(net, X[:1])
    ratio = (
        sampling.mean(kernels.sample(net, X[:1], 300_000, ntk=False).nngp)[0, 0]
        / flow.variance[-1, 0]
    )
    assert_within_errors(ratio - 1, flow.shift[-1, 0], slack=0.03 * abs(flow.shift[-1, 0]))


def test_linear_vertex_at_singular_and_zero_inputs():
    """Each linear layer adds (K⊗K)/n to V."""
    x = np.array([[1.0, 0], [2, 0], [0, 0], [0.3, 1], [-1, 2]])
    covariance = x @ x.T / 2
    wick = np.einsum("ac,bd->abcd", covariance, covariance)
    expected = (1 / 100 + 1 / 50) * (wick + wick.transpose(0, 1, 3, 2))
    found = theory.vertex(nn.Sequential(nn.Dense(100), nn.Dense(50), "linear", nn.Dense(1)), x)
    np.testing.assert_allclose(found, expected, atol=1e-6 * expected.max())


def test_a_jump_at_nearly_parallel_inputs():
    """For four inputs in a plane, the product of signs is −1 on two wedges of known angle."""
    angles = np.array([0, 0.004, 0.011, 0.013])
    x = np.column_stack([np.cos(angles), np.sin(angles), 1e-7 * np.eye(4)])
    first, second = 2 / np.pi * np.diff(angles)[::2]
    found = theory.vertex(nn.mlp([1], "sign", 1.0), x, at=[(0, 1, 2, 3), (0, 1, 0, 2)])
    expected = [-first * second, first * (2 - 2 / np.pi * angles[2])]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_couplings_survive_a_variance_beyond_float64():
    net = nn.mlp([10**5] * 300, "relu", 30.0)
    assert theory.flow(net, X[:1]).u[-1, 0] == pytest.approx(300 * 5e-5)
    assert nnft.correlator(net, X[:2], 4, normalize=True)[1, 1, 1, 1] == pytest.approx(900 * 5e-5)
    with pytest.raises(NumericalError, match="normalize=True"):
        nnft.correlator(net, X[:1], 4)


def test_correlator_shapes_and_limits():
    net = nn.mlp([256] * 2, "tanh")
    np.testing.assert_allclose(
        nnft.correlator(net, X, 2, at=[(3, 1)]), nnft.kernel(net, X).nngp[3, 1]
    )
    np.testing.assert_array_equal(nnft.correlator(net, X, 3), np.zeros((4, 4, 4)))
    assert nnft.correlator(net, X, 6, at=[(1,) * 6, (2,) * 6]).shape == (2,)
    with pytest.raises(NoTheoryError, match="one input only"):
        nnft.correlator(net, X, 6)
    with pytest.raises(NoTheoryError, match="not for tanh"):
        nnft.correlator(net, X[:1], 4, exact=True)
    with pytest.raises(NoTheoryError, match="exact=True"):
        nnft.correlator(net, X[:1], 10)
    with pytest.raises(InputError, match="`sigma_w`"):
        theory.fixed_point(Tanh(), -1.0)
