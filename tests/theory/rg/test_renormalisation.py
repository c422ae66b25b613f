"""Beta functions, and integrating out modes."""

import math

import numpy as np
import pytest
from matplotlib.figure import Figure

import nnft
from nnft import nn, plot, theory
from nnft.errors import InputError, NoTheoryError
from tests.support import assert_within_errors


def test_beta_functions_have_their_closed_forms():
    variance = theory.beta_function("tanh", 1.1, coupling="variance")
    assert (variance.y, variance.a, variance.kind) == (
        pytest.approx(0.21),
        pytest.approx(2.42),
        "relevant",
    )

    kinked = theory.beta_function(nn.LeakyRelu(0.2), (2 / 1.04) ** 0.5)
    assert (kinked.power, kinked.kind) == (1.5, "marginal")
    assert kinked.a == pytest.approx(2 * 2**0.5 * (0.64 / 1.04) / (3 * math.pi), rel=1e-4)

    smooth, point = theory.beta_function("sin", 1.1, 0.3), theory.fixed_point("sin", 1.1, 0.3)
    assert (smooth.power, smooth.kind) == (2, "irrelevant")
    assert smooth.a == pytest.approx(point.variance * (point.variance - 0.09) / 2, rel=1e-4)
    assert smooth(1e-3) == pytest.approx(smooth.step(np.array(1e-3)) - 1e-3, rel=1e-6)

    quartic = theory.beta_function("relu", 2**0.5, coupling="quartic", width=100)
    np.testing.assert_allclose(quartic.flow(0, 10), np.arange(11) * 0.05, atol=1e-12)
    with pytest.raises(NoTheoryError, match="flows to zero"):
        theory.beta_function("tanh", 0.9)


def test_fixed_points_of_beta_functions():
    point = theory.fixed_point("erf", 1.8, 0.3)
    trivial, chaotic = theory.beta_function("erf", 1.8, 0.3).fixed_points
    assert (trivial.coupling, trivial.kind, chaotic.kind) == (0, "relevant", "irrelevant")
    assert chaotic == pytest.approx((1 - point.correlation, -1 / point.depth_scale), rel=1e-6)
    variances = theory.beta_function("tanh", 1.2, coupling="variance").fixed_points
    assert [zero.coupling for zero in variances] == pytest.approx(
        [0, theory.fixed_point("tanh", 1.2).variance]
    )
    quartic = theory.beta_function("erf", 1.8, 0.3, coupling="quartic", width=100)
    assert quartic.fixed_points[0].coupling == pytest.approx(quartic.flow(0, 100)[-1])
    critical = theory.beta_function("gelu", 1.408211, 0.415839, coupling="variance")
    assert "marginal" in [zero.kind for zero in critical.fixed_points]


@pytest.mark.parametrize(
    ("setting", "coupling"),
    [
        (("erf", 1.3, 0.3), "decorrelation"),
        (("relu", 2**0.5, 0.0), "decorrelation"),
        (("erf", 0.8, 0.0), "variance"),
        (("erf", 1.3, 0.3), "variance"),
        (("erf", 1.3, 0.3), "quartic"),
    ],
)
def test_fitted_beta_functions_agree_with_derived_ones(setting, coupling):
    fitted = theory.measure_beta(*setting, coupling=coupling, samples=4000)
    derived = theory.beta_function(*setting, coupling=coupling, width=256)
    assert (fitted.kind, fitted.power) == (derived.kind, derived.power)
    assert fitted.y.error < 0.1
    for name in "y", "a", "source":
        expected = getattr(derived, name)
        assert_within_errors(getattr(fitted, name), expected, slack=0.01 * abs(expected) + 1e-6)


def test_integrating_out_modes_keeps_the_effective_ridge():
    whole = theory.renormalised_ridge(np.arange(1, 1001) ** -1.5, 100, 0.05)
    coarse = theory.renormalised_ridge(whole.eigenvalues[:50], 100, whole.running[50])
    assert coarse.effective == pytest.approx(whole.effective)
    assert whole.running[-2] - 0.05 == pytest.approx(whole.eigenvalues[-1], rel=0.01)
    assert theory.renormalised_ridge([1.0, 0.5, 0], 10, 0).learnability.tolist() == [1, 1, 0]
    with pytest.raises(InputError, match="negative"):
        theory.renormalised_ridge([1.0, -0.5], 10, 0.1)


RING = np.sqrt(2) * np.column_stack([f(np.arange(8) * np.pi / 4) for f in (np.cos, np.sin)])


def test_running_coupling_calculated_and_measured_in_every_basis():
    x = RING + 0.2 * np.random.default_rng(0).normal(size=RING.shape)
    net, flows = nn.mlp([64], "relu", 1.4, 0.3), {}
    kappa, kernel = nnft.correlator(net, x, 4), theory.corrections(net, x, ntk=False).kernel
    for basis in "kernel", "fourier", "laplacian", "learned":
        flows[basis] = theory.coarse_grain(net, x, basis, neighbours=2)
        measured = theory.coarse_grain(net, x, basis, neighbours=2, samples=1024)
        for found in flows[basis], measured:
            coarse = [found.modes[:, :k] for k in found.kept]
            projectors = [m @ np.linalg.solve(m.T @ kernel @ m, m.T) for m in coarse]
            expected = np.array([np.tensordot(np.tensordot(kappa, p), p) for p in projectors])
            if found is measured:
                assert_within_errors(found.coupling, expected)
            else:
                np.testing.assert_allclose(found.coupling, expected, rtol=1e-4)
    assert flows["fourier"].kept.tolist() == [1, 3, 5, 7, 8]
    assert plot.running_coupling(flows | {"measured": measured}, plot.new_axes(Figure())).axes


@pytest.mark.parametrize(
    ("name", "function"), [("relu", lambda z: np.maximum(z, 0)), ("tanh", np.tanh)]
)
def test_a_calculated_flow_ends_before_faint_modes_spoil_it(name, function):
    angles = np.array([0, 0.1, 0.25, 0.3, 0.5, 0.9])
    x = 2**0.5 * np.column_stack([np.cos(angles), np.sin(angles)])
    flow = theory.coarse_grain(nn.mlp([128], name, 1.0, 0.0), x)
    # One hidden unit in polar coordinates: g = (3⟨|h|⁴⟩ − k(k + 2))/width, for whitened h.
    nodes, weights = np.polynomial.legendre.leggauss(60)
    radii, turns = 4.5 * (1 + nodes), np.arange(20_000) * 2 * np.pi / 20_000
    weights = np.repeat(4.5 * weights * radii * np.exp(-(radii**2) / 2), len(turns)) / len(turns)
    h = function(np.multiply.outer(radii, np.cos(turns[:, None] - angles)).reshape(-1, 6))
    white = np.linalg.qr(h @ flow.modes * np.sqrt(weights)[:, None]).Q
    k = flow.kept
    expected = (3 * (np.cumsum(white**2, 1) ** 2 / weights[:, None]).sum(0) - k * (k + 2)) / 128
    assert len(k) >= 3
    np.testing.assert_allclose(flow.coupling, expected, rtol=1e-3)


def test_a_flow_is_not_calculated_beyond_the_leading_order():
    with pytest.raises(NoTheoryError, match=r"too narrow.*Pass `samples`"):
        theory.coarse_grain(nn.mlp([16] * 6, "relu"), RING)


def test_running_coupling_of_given_draws():
    """A Gaussian times a random size has g = k(k + 2)·Var(size²)/E(size²)² in any basis."""
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(20_000, 8)).cumsum(1) * np.sqrt(rng.uniform(0, 2, (20_000, 1)))
    assert_within_errors(theory.coarse_grain(draws, RING, "learned").per_mode, 1 / 3)
    flat = theory.coarse_grain(nn.mlp([10], "linear"), RING)
    assert flat.per_mode == pytest.approx([0.2] * len(flat.kept)) and flat.kept[-1] == 2


def test_learned_maps_keep_nearly_as_much_information_as_eigenmodes():
    x = np.random.default_rng(0).normal(size=(10, 3))
    net = nn.mlp([64], "relu")
    learned, kernel = theory.coarse_grain(net, x, "learned"), theory.corrections(net, x).kernel
    signal = kernel / (0.1 * np.trace(kernel) / 10)

    def information(modes):
        return np.linalg.slogdet(np.eye(modes.shape[1]) + modes.T @ signal @ modes)[1] / 2

    kept = [information(learned.modes[:, :k]) for k in learned.kept]
    np.testing.assert_allclose(learned.scale, kept)
    best = np.cumsum(np.log1p(np.linalg.eigvalsh(signal)[::-1])) / 2
    assert np.all(kept <= best + 1e-9) and np.all(kept > 0.9 * best)
    assert kept[2] > information(np.eye(10)[:, :3])


def test_mistakes():
    net = nn.mlp([8], "relu")
    with pytest.raises(InputError, match="needs 9 inputs"):
        theory.coarse_grain(net, RING, "fourier", shape=(3, 3))
    with pytest.raises(InputError, match="sigma_w"):
        theory.phase_diagram("tanh", [0.0, 1.0], [0.1])
    with pytest.raises(NoTheoryError, match="variance"):
        theory.measure_beta("erf", 0.5)


@pytest.mark.parametrize("of_values", [False, True])
@pytest.mark.parametrize(("width", "depth", "reliable"), [(256, 1, True), (16, 16, False)])
def test_a_measured_coupling_knows_its_heavy_tails(width, depth, reliable, of_values):
    net, x = nn.mlp([width] * depth, "relu", 2**0.5, 0.0), RING[:1]
    if of_values:
        found = theory.coarse_grain(nnft.sample(net, x, 20_000).reshape(-1, 1), x).coupling
    else:
        found = theory.coarse_grain(net, x, samples=4000).coupling
    assert found.reliable.item() == reliable
    assert abs(found.value - 3 * ((1 + 5 / width) ** depth - 1)) < 4 * found.error
