"""Expansions in 1/width give the right number, or refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import nnft
from nnft import nn, sampling, theory
from nnft.errors import NoTheoryError, NumericalError, TracedError
from tests import explicit
from tests.support import X, assert_within_errors


def test_a_narrow_deep_network_has_no_calculated_two_point_function():
    with pytest.raises(NoTheoryError, match=r"too narrow.*nnft\.measure"):
        nnft.correlator(nn.mlp([8] * 10, "tanh"), X, 2)


def test_the_two_point_function_has_its_shift_where_that_matters():
    net = nn.mlp([16] * 8, "tanh")
    drawn = sampling.mean(explicit.mlp(X[:3], [16] * 8, "tanh", 1.0, 0.0, 6400, 0)[0])
    slack = 0.01 * drawn.value.max()
    assert_within_errors(drawn, nnft.correlator(net, X[:3], 2), slack)
    assert (nnft.kernel(net, X[:3]).nngp / drawn.value)[0, 0] > 1.08


@pytest.mark.slow
def test_a_network_without_a_recursion_for_the_shift_is_checked_against_draws():
    def net(channels):
        return nn.Sequential(*[nn.Conv(channels, (1,)), "tanh"] * 8, nn.Flatten(), nn.Dense(1))

    with pytest.raises(NoTheoryError, match="first correction is already"):
        nnft.correlator(net(4), X[:2, None], 2)
    wide = nnft.correlator(net(128), X[:2, None], 2)
    np.testing.assert_allclose(wide, nnft.kernel(nn.mlp([128] * 8, "tanh"), X[:2]).nngp)


def test_a_poor_leading_order_gives_way_to_the_exact_formula_or_is_refused():
    net = nn.mlp([128] * 10, "relu")
    found = nnft.correlator(net, X[:1], 4, normalize=True).item()
    assert found == pytest.approx(3 * ((1 + 5 / 128) ** 10 - 1))
    for other, x, order in (net, X[:2], 4), (nn.mlp([128] * 5, "gelu"), X[:1], 8):
        with pytest.raises(NoTheoryError, match="would be off by about"):
            nnft.correlator(other, x, order)


@pytest.mark.parametrize(("sigma_w", "depth"), [(1.0, 1200), (100.0, 100)])
def test_the_normalised_correlator_survives_a_variance_beyond_float64(sigma_w, depth):
    c = X[0] @ X[1] / np.linalg.norm(X[0]) / np.linalg.norm(X[1])
    for _ in range(depth):
        c = (np.sqrt(1 - c * c) + (np.pi - np.arccos(c)) * c) / np.pi
    net = nn.mlp([10**6] * depth, "relu", sigma_w)
    found = nnft.correlator(net, X[:2], 2, normalize=True)
    np.testing.assert_allclose(1 - found, [[0, 1 - c], [1 - c, 0]], rtol=1e-6, atol=1e-14)
    with pytest.raises(NumericalError, match="normalize=True"):
        nnft.correlator(net, X[:2], 2)


def test_a_kernel_that_underflows_is_not_called_zero():
    net = nn.Sequential(*[nn.Conv(8, (1,), sigma_w=1e-10), "relu"] * 20, nn.Flatten(), nn.Dense(1))
    with pytest.raises(NoTheoryError, match="below the range of float64"):
        nnft.correlator(net, X[:2, None], 2, normalize=True)


def test_a_posterior_that_the_data_pull_too_far_is_refused():
    x, digit = load_digits(return_X_y=True)
    net, y = nn.mlp([40] * 2, "relu"), 2.0 * (digit[:20] % 2) - 1
    with pytest.raises(NoTheoryError, match=r"times as wide.*measure_posterior_mean"):
        theory.posterior_mean(net, x[:20] / 16, y, x[20:22] / 16, noise=0.01)


def test_an_action_whose_correction_outweighs_it_is_refused():
    with pytest.raises(NoTheoryError, match="expansion fails"):
        theory.effective_action(nn.mlp([8] * 3, "relu"), X)


@pytest.mark.parametrize(("activation", "sigma_w"), [("tanh", 1.2), ("relu", 1.2)])
def test_susceptibilities_and_their_derivatives_against_differences(activation, sigma_w, x64):
    def fields(sigma_w):
        point = theory.fixed_point(activation, sigma_w, 0.1)
        return np.array([point.variance, point.chi_parallel, point.chi_perp])

    def pure(sigma_w):
        return jnp.stack(theory.susceptibilities(activation, sigma_w, 0.1))

    value, slope = jax.jit(lambda s: jax.jvp(pure, (s,), (1.0,)))(sigma_w)
    np.testing.assert_allclose(value, fields(sigma_w), rtol=1e-7)
    differences = (fields(sigma_w + 1e-4) - fields(sigma_w - 1e-4)) / 2e-4
    np.testing.assert_allclose(slope, differences, rtol=1e-5)


def test_susceptibilities_at_a_vanishing_and_at_an_unbounded_variance():
    slope = jax.jit(jax.grad(lambda s: theory.susceptibilities("erf", s).chi_perp))(0.8)
    assert slope == pytest.approx(1.6 * 4 / np.pi, rel=1e-5)
    assert np.isnan(theory.susceptibilities("relu", 1.5, 0.1).variance)


TRACED_CALLS = {
    "critical_init": lambda s: theory.critical_init("tanh", s),
    "correlation_map": lambda s: theory.correlation_map("tanh", s, 0.1, 1.0, 0.5),
    "beta_function": lambda s: theory.beta_function("tanh", s, 0.1),
    "phase_diagram": lambda s: theory.phase_diagram("tanh", s * jnp.ones(2), [0.1, 0.2]),
    "renormalised_ridge": lambda s: theory.renormalised_ridge([1.0, 0.5], 3, s),
    "flow": lambda s: theory.flow(nn.mlp([8], "tanh", s, 0.1), X),
    "flow at x": lambda s: theory.flow(nn.mlp([8], "tanh"), s * X),
    "corrections": lambda s: theory.corrections(nn.mlp([8], "tanh", s, 0.1), X),
    "blocks": lambda s: theory.vertex(
        nn.Sequential(nn.Dense(8, s), nn.LayerNorm(), nn.Dense(1)), X
    ),
    "partial_jacobians": lambda s: theory.partial_jacobians(nn.mlp([8], "tanh", s, 0.1), X),
    "train": lambda s: theory.train(nn.mlp([8], "tanh", s, 0.1), X, X[:, 0]),
    "correlator": lambda s: nnft.correlator(nn.mlp([8], "tanh", s, 0.1), X),
    "kernel": lambda s: nnft.kernel(nn.mlp([8], "tanh", s, 0.1), X),
    "measure": lambda s: nnft.measure(nn.mlp([8], "tanh", s, 0.1), X),
    "sample": lambda s: nnft.sample(nn.mlp([8], "tanh", s, 0.1), X),
}


@pytest.mark.parametrize("call", TRACED_CALLS.values(), ids=TRACED_CALLS)
def test_a_call_that_needs_numbers_refuses_a_tracer(call):
    with pytest.raises(TracedError, match="Inside those, use"):
        jax.grad(call)(1.2)


def test_a_traced_fixed_point_names_its_pure_form():
    with pytest.raises(TracedError, match=r"theory\.susceptibilities"):
        jax.grad(lambda sigma_w: theory.fixed_point("tanh", sigma_w, 0.1).chi_perp)(1.2)


@pytest.mark.parametrize(
    ("widths", "activation", "sigma_w", "order"),
    [([3, 100], "tanh", 3, 4), ([2, 64, 64], "erf", 5, 6)],
)
def test_one_narrow_early_layer_is_refused(widths, activation, sigma_w, order):
    """Explicit draws give 0.82 and −6.8, where the leading order is 0.55 and −2.6."""
    with pytest.raises(NoTheoryError, match="drawn networks give"):
        nnft.correlator(nn.mlp(widths, activation, sigma_w, 0), np.ones((1, 4)), order)


def test_susceptibilities_have_second_derivatives_at_zero_variance(x64):
    """χ⊥ = σw²(1 − 2K + …) for tanh, and K = σb²/(1 − σw²) + …."""
    curvature = jax.jacfwd(jax.jacfwd(lambda b: theory.susceptibilities("tanh", 0.8, b).chi_perp))
    assert curvature(0.0) == pytest.approx(-4 * 0.64 / 0.36, 1e-6)
