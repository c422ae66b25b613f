"""Fixed points, phases, universality classes and Jacobians."""

import math

import numpy as np
import pytest

import nnft
from nnft import kernels, nn, theory
from tests.support import X, assert_within_errors


@pytest.mark.parametrize(
    ("activation", "sigma_w", "sigma_b", "phase"),
    [
        ("tanh", 0.8, 0, "ordered"),
        ("tanh", 1.0, 0, "critical"),
        ("tanh", 1.5, 0, "chaotic"),
        ("tanh", 1.3956, 0.3, "critical"),
        ("tanh", 100.0, 0.1, "chaotic"),
        ("relu", 1.0, 0.1, "ordered"),
        ("relu", 1.414, 0, "critical"),
        ("relu", 2**0.5, 0.3, "critical"),
        ("relu", 1.42, 0, "unstable"),
        ("relu", 3.0, 0.1, "unstable"),
        ("linear", 1.1, 0, "unstable"),
        ("gelu", 1.408211, 0.415839, "critical"),
        ("gelu", 2.0, 0, "unstable"),
        ("silu", 1.409966, 0.745079, "critical"),
        ("softplus", 1.0, 0, "ordered"),
        ("softplus", 1.5, 0, "unstable"),
        ("sigmoid", 1.0, 0, "ordered"),
        ("sigmoid", 15.0, 0, "chaotic"),
        ("sin", 30.0, 0, "chaotic"),
        ("sign", 0.1, 1.0, "chaotic"),
    ],
)
def test_phases(activation, sigma_w, sigma_b, phase):
    point = theory.fixed_point(activation, sigma_w, sigma_b)
    assert point.phase == phase
    assert not np.isnan([point.variance, point.chi_parallel, point.depth_scale]).any()
    assert np.isnan(point.correlation) == (activation == "linear")  # which keeps every correlation


def test_relu_fixed_points():
    point = theory.fixed_point("relu", 1.2, 0.3)
    assert (point.chi_perp, point.chi_parallel) == pytest.approx((0.72, 0.72))
    assert point.variance == pytest.approx(0.09 / 0.28)
    assert point.depth_scale == pytest.approx(-1 / math.log(0.72))
    for sigma_w in 1.0, 2**0.5, 2.0:  # without a bias, σw does not enter the correlation map
        point = theory.fixed_point("relu", sigma_w)
        assert (point.correlation, point.depth_scale) == (1, math.inf)


@pytest.mark.parametrize("setting", [("erf", 1.8, 0.3), ("sign", 1.0, 0.5), ("cos", 2.5, 0.0)])
def test_deep_kernels_settle_on_the_fixed_point_at_its_rate(setting):
    point = theory.fixed_point(*setting)

    def deep(depth):
        nngp = nnft.kernel(nn.mlp([1] * depth, *setting), X[:2]).nngp
        return nngp[0, 0], nngp[0, 1] / nngp[0, 0] - point.correlation

    assert deep(400) == pytest.approx((point.variance, 0), abs=1e-9)
    layers = round(10 * point.depth_scale)
    assert deep(layers + 1)[1] / deep(layers)[1] == pytest.approx(point.chi_correlation, rel=1e-3)


def test_the_start_chooses_between_fixed_points():
    assert theory.fixed_point("gelu", 1.5, start=0.1).phase == "ordered"
    assert theory.fixed_point("gelu", 1.5, start=10).phase == "unstable"


FIELDS = ("variance", "correlation", "chi_parallel", "chi_perp", "chi_correlation")


@pytest.mark.parametrize("activation", ["tanh", "relu", "erf", "gelu", "sign"])
def test_phase_diagram_equals_the_fixed_points(activation):
    sigma_w, sigma_b = [0.6, 1.2, 1.7, 3.0], [0.0, 0.4]
    diagram = theory.phase_diagram(activation, sigma_w, sigma_b)
    for i, j in np.ndindex(diagram.phase.shape):
        point = theory.fixed_point(activation, sigma_w[j], sigma_b[i])
        assert diagram.phase[i, j] == point.phase
        for name in *FIELDS, "depth_scale":
            expected = pytest.approx(getattr(point, name), rel=2e-5, abs=1e-7)
            assert getattr(diagram, name)[i, j] == expected, (name, i, j)


@pytest.mark.parametrize(
    ("activation", "sigma_b", "name"),
    [
        ("relu", None, "scale-invariant"),
        ("relu", 0.5, "scale-invariant"),
        ("tanh", None, "K*=0"),
        ("erf", 0.3, "critical line"),
        ("gelu", None, "half-stable"),
    ],
)
def test_power_laws_against_deep_flows(activation, sigma_b, name):
    found, depth = theory.universality(activation, sigma_b), 500
    assert found.name == name
    sigma_w, sigma_b, fixed = found.init[:3]
    start = fixed if 0 < fixed < math.inf else 1.0
    x = [[math.sqrt(start - sigma_b**2) / sigma_w]]
    flow = theory.flow(nn.mlp([1] * depth, activation, sigma_w, sigma_b), x)
    jacobian = np.cumprod(flow.chi_perp)
    for key, values in ("variance", flow.variance), ("quartic", flow.u), ("jacobian", jacobian):
        law, values = found.laws[key], values.ravel()
        assert math.log2(values[depth] / values[depth // 2]) == pytest.approx(
            law.exponent, abs=0.03
        )
        assert math.isnan(law.amplitude) or values[depth] == pytest.approx(law(depth), rel=0.03)


def test_decorrelation_laws():
    assert theory.universality("relu").laws["decorrelation"] == pytest.approx(
        (9 * math.pi**2 / 2, -2), rel=1e-3
    )

    def relu(v, k):
        return (math.sqrt(v * v - k * k) + k * math.acos(-k / v)) / (2 * math.pi)

    def erf(v, k):
        return 2 / math.pi * math.asin(k / (0.5 + v))

    for pair in relu, erf:
        found = theory.universality(pair.__name__, 0.5)
        variance, covariance = 1.0, 0.0
        for _ in range(20_000):
            means = pair(variance, covariance), pair(variance, variance)
            covariance, variance = (0.25 + found.init.sigma_w**2 * mean for mean in means)
        law = found.laws["decorrelation"]
        assert 1 - covariance / variance == pytest.approx(law(20_000), rel=0.02)
    assert theory.universality("softplus").name == "none"
    assert theory.universality("sigmoid").name == "critical line"


def test_suggested_width():
    assert theory.suggest_width("relu", 20) == 5 * 20 * 10
    width = theory.suggest_width("tanh", 30, coupling=0.02, start=1.0)
    couplings = [
        theory.flow(nn.mlp([n] * 30, "tanh"), [[1.0]]).u[-1, 0] for n in (width, width - 1)
    ]
    assert couplings[0] <= 0.02 < couplings[1]


def test_partial_jacobians_of_normalised_blocks_against_gradients():
    block = nn.Residual(nn.RmsNorm(), nn.Dense(48, 1.5), "relu", nn.Dense(48, 1.5), scale=0.8)
    net = nn.Sequential(nn.Dense(48), block, nn.Dense(1))
    expected = theory.partial_jacobians(net, X[:1])[:, -1]
    measured = nnft.sampling.mean(kernels.sample(net, X[:1], 500).gradient_norms)
    assert_within_errors(measured, expected, slack=0.06 * expected)
