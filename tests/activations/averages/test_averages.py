"""Gaussian averages against SciPy's adaptive quadrature and against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import nnft
from nnft import nn, theory
from nnft.activations._averages.moments import moments
from nnft.activations._lookup import as_activation, named_activations
from nnft.errors import InputError, NoCriticalPointError, NumericalError

NUMPY = {
    "relu": lambda z: np.maximum(z, 0),
    "leaky_relu": lambda z: np.maximum(z, 0.01 * z),
    "abs": np.abs,
    "sign": np.sign,
    "erf": special.erf,
    "gelu": lambda z: z * special.ndtr(z),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "softplus": lambda z: np.logaddexp(0, z),
    "silu": lambda z: z * special.expit(z),
    "linear": lambda z: z,
    "gaussian": lambda z: np.exp(-z * z),
    "rectified_monomial": lambda z: np.maximum(z, 0) ** 2,
}
# These grow or oscillate too fast for the quadrature below at large variances.
AT_SMALL_VARIANCE = {
    "exp": np.exp,
    "gabor": lambda z: np.exp(-z * z) * np.sin(z),
    "rbf": lambda z: np.sin(2**0.5 * z) + np.cos(2**0.5 * z),
    "polynomial": np.square,
    "monomial": np.square,
    "hermite": lambda z: (z * z - 1) / 2**0.5,
}
# Unequal lengths; nearly parallel, equal, opposite and zero rows; a variance of several hundred.
HARD_ROWS = np.array(
    [[1, 0.5], [2, 1.001], [1, 0.5], [-1, -0.5], [0, 0], [0.01, -0.02], [30, 5], [28, 7], [-1, 2]]
)


def average(f, std, kinks=(0,)):
    points = [k / std for k in kinks if abs(k / std) < 12]
    integrand = lambda u: f(std * u) * np.exp(-u * u / 2) / (2 * np.pi) ** 0.5  # noqa: E731
    return integrate.quad(integrand, -12, 12, points=points, epsabs=1e-14, limit=200)[0]


def pair_average(f, std1, std2, c, kinks=(0,)):
    """Gauss–Legendre on many short panels, with an edge at every kink."""
    nodes, weights = np.polynomial.legendre.leggauss(12)

    def rule(cuts):
        edges = np.sort(np.append(np.linspace(-9, 9, 73), np.clip(cuts, -9, 9)))
        half = np.diff(edges)[:, None] / 2
        u = (edges[:-1, None] + half * (1 + nodes)).ravel()
        return u, (half * weights).ravel() * np.exp(-u * u / 2) / np.sqrt(2 * np.pi)

    total, s, kinks = 0.0, np.sqrt(1 - c * c), np.array(kinks)
    for u, weight in zip(*rule(kinks / std1), strict=True):
        v, inner = rule((kinks / std2 - c * u) / s)
        total += weight * f(std1 * u) * (inner @ f(std2 * (c * u + s * v)))
    return total


def one_layer(activation):
    return nn.Sequential(nn.Dense(8), activation, nn.Dense(1))


def two_rows(std1, std2, c):
    return np.sqrt(2) * np.array([[std1, 0], [std2 * c, std2 * np.sqrt(1 - c * c)]])


def test_every_named_activation_exists():
    built_in = {n for n, k in named_activations().items() if "nnft" in k.__module__}
    assert {*NUMPY, *AT_SMALL_VARIANCE} == built_in


@pytest.mark.parametrize("name", AT_SMALL_VARIANCE)
def test_closed_forms_at_small_variances(name, x64):
    f, phi = AT_SMALL_VARIANCE[name], as_activation(name)
    value, slope = jax.jit(lambda: phi.pair(*jnp.array([0.7, 0.9, -0.252])))()
    assert float(value) == pytest.approx(pair_average(f, 0.7, 0.9, -0.4), rel=1e-9)
    expected = pair_average(lambda z: f(z + 1e-30j).imag * 1e30, 0.7, 0.9, -0.4)
    assert float(slope) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", NUMPY)
def test_moments_at_one_input(name):
    f, variances = NUMPY[name], np.array([0.02, 1.3, 25.0, 400.0])
    found = moments(as_activation(name), variances)
    for i, std in enumerate(np.sqrt(variances)):
        square = average(lambda z: f(z) ** 2, std)
        assert found.square[i] == pytest.approx(square, rel=1e-9)
        fourth = average(lambda z: f(z) ** 4, std)
        assert found.response[i, 1, 0] == pytest.approx(fourth / square**2 - 1, abs=1e-8)
        up, down = (average(lambda z: f(z) ** 2, std * np.exp(t)) for t in (1e-4, -1e-4))
        assert found.growth[i] == pytest.approx(np.log(up / down) / 4e-4, abs=1e-6)


@pytest.mark.parametrize("name", NUMPY)
def test_kernel_of_one_layer(name):
    for setting in (0.7, 1.6, -0.4), (3.0, 2.5, 0.97):
        found = nnft.kernel(one_layer(name), two_rows(*setting)).nngp[0, 1]
        assert found == pytest.approx(pair_average(NUMPY[name], *setting), rel=1e-9)


@pytest.mark.parametrize(
    ("function", "closed_form"),
    [
        (jax.scipy.special.erf, "erf"),
        (lambda z: jax.nn.gelu(z, approximate=False), "gelu"),
        (jax.nn.relu, "relu"),
        (jnp.sign, "sign"),
    ],
)
def test_own_function_matches_its_closed_form(function, closed_form):
    numeric, exact = (nnft.kernel(one_layer(phi), HARD_ROWS) for phi in (function, closed_form))
    for found, expected in zip(numeric, exact, strict=True):
        scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        assert np.all(np.abs(found - expected) <= 1e-8 * scale)


def test_own_function_with_kinks_away_from_zero():
    net = one_layer(lambda z: jnp.clip(z, -0.5, 2.0))
    assert net.layers[1].activation.landmarks.points == (-0.5, 0.0, 2.0)
    for setting in (0.7, 1.6, -0.4), (3.0, 2.5, 0.99):
        kernel = nnft.kernel(net, two_rows(*setting))
        value = pair_average(lambda z: np.clip(z, -0.5, 2), *setting, kinks=(-0.5, 2))
        slope = pair_average(lambda z: 1.0 * (z > -0.5) * (z < 2), *setting, kinks=(-0.5, 2))
        assert kernel.nngp[0, 1] == pytest.approx(value, rel=1e-8)
        assert kernel.ntk[0, 1] == pytest.approx(value + slope * np.prod(setting), rel=1e-8)


def test_too_fast_an_oscillation_is_refused_and_the_remedy_works():
    x = two_rows(40.0, 40.0, 0.999)
    with pytest.raises(NumericalError, match=r"Layer 1 .*resolution="):
        nnft.kernel(one_layer(jnp.sin), x)
    found = nnft.kernel(one_layer(nn.Custom(jnp.sin, resolution=4)), x).nngp
    np.testing.assert_allclose(found, nnft.kernel(one_layer("sin"), x).nngp, rtol=1e-6)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (np.tanh, "jax.numpy"),
        (jax.nn.softmax, "not elementwise"),
        (jnp.log, "not finite"),
        (jnp.floor, "kinks"),
        ("rellu", "Choose one of .*relu"),
        (nn.Relu, r"write Relu\("),
        (3, "Unknown activation"),
    ],
)
def test_unusable_activations(activation, message):
    with pytest.raises(InputError, match=message):
        as_activation(activation)


def test_critical_values_of_scale_invariant_activations():
    assert theory.critical_init("relu")[:2] == pytest.approx((2**0.5, 0))
    assert theory.critical_init(nn.LeakyRelu(0.2)).sigma_w == pytest.approx((2 / 1.04) ** 0.5)
    assert theory.critical_init(jax.nn.relu).sigma_w == pytest.approx(2**0.5)
    assert theory.critical_init("relu", sigma_b=0.3).variance == np.inf


@pytest.mark.parametrize("sigma_b", [0, 1e-12, 1e-8, 1e-4, 0.05, 3.0])
def test_the_critical_line_is_critical(sigma_b):
    init = theory.critical_init("tanh", sigma_b)
    assert theory.fixed_point("tanh", init.sigma_w, sigma_b).chi_perp == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("activation", "sigma_b", "message"),
    [
        ("sigmoid", None, r"critical line.*sigma_w=10\.149"),
        ("softplus", None, "no critical point and no critical line"),
        ("sign", 0.1, "it jumps"),
        ("gelu", 0.0, r"sigma_w=1\.40821, sigma_b=0\.415839"),
    ],
)
def test_no_critical_point_says_what_to_do(activation, sigma_b, message):
    with pytest.raises(NoCriticalPointError, match=message):
        theory.critical_init(activation, sigma_b)
