"""Critical values, fixed points, cumulants and vertices against independent reference values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_matches, cases, name

import nnft
from nnft import activations, nn, theory
from nnft.algebra import pivoted_cholesky
from nnft.errors import NoCriticalPointError


def network(setting):
    widths = setting["hidden_widths"]
    if isinstance(widths, dict):
        widths = [widths["width"]] * widths["count"]
    return nn.mlp(widths, setting["activation"], setting["sigma_w"], setting["sigma_b"])


def input_with_variance(setting):
    return [[math.sqrt(setting["K1"] - setting["sigma_b"] ** 2) / setting["sigma_w"]]]


@pytest.mark.parametrize("case", cases("width", "critical_line"), ids=name)
def test_critical_line(case):
    init = theory.critical_init(case["setting"]["activation"], case["setting"]["sigma_b"])
    found = {"sigma_w": init.sigma_w, "K_star": init.variance, "chi_par": init.chi_parallel}
    assert_matches(found, case)


@pytest.mark.parametrize("case", cases("width", "critical_point"), ids=name)
def test_critical_point(case):
    activation = case["setting"]["activation"]
    init = theory.critical_init(activation)
    beta = theory.beta_function(activation, *init[:2], coupling="quartic", width=1)
    found = {"K_star": init.variance, "sigma_w": init.sigma_w, "sigma_b": init.sigma_b}
    assert_matches(found | {"s": beta.source}, case)


@pytest.mark.parametrize("case", cases("width", "no_critical_point"), ids=name)
def test_no_critical_point(case):
    names = case["setting"]["activations"]
    assert_matches({"number_of_points": [len(theory.critical_points(n)) for n in names]}, case)
    for activation in names:
        with pytest.raises(NoCriticalPointError, match=f"{activation} has no critical point"):
            theory.critical_init(activation)


@pytest.mark.parametrize("case", cases("width", "zero_fixed_point"), ids=name)
def test_points_at_zero_variance(case):
    points = [theory.critical_points(activation)[0] for activation in case["setting"]["order"]]
    assert [point.variance for point in points] == [0] * 5
    found = {"sigma_w": [p.sigma_w for p in points], "a1": [p.curvature for p in points]}
    assert_matches(found, case)


@pytest.mark.parametrize("case", cases("width", "fixed_point"), ids=name)
def test_fixed_point(case):
    point = theory.fixed_point(**case["setting"])
    found = {
        "K_star": point.variance,
        "chi_par": point.chi_parallel,
        "chi_perp": point.chi_perp,
        "c_star": point.correlation,
        "chi_c": point.chi_correlation,
        "xi_par": point.variance_depth_scale,
        "xi_c": point.depth_scale,
    }
    assert_matches(found, case)
    assert point.phase == ("ordered" if case["value"]["chi_perp"] < 1 else "chaotic")


@pytest.mark.parametrize("case", cases("width", "critical_decay"), ids=name)
def test_critical_decay(case):
    setting = case["setting"]
    beta = theory.beta_function(nn.LeakyRelu(setting["negative_slope"]), setting["sigma_w"])
    gaps = beta.flow(1 - setting["c0"], 1000)
    for steps, expected in case["value"]["one_minus_c_after_steps"].items():
        np.testing.assert_allclose(gaps[int(steps)], expected, **case["tolerance"])


@pytest.mark.parametrize("case", cases("width", "exact_cumulants"), ids=name)
def test_exact_cumulants(case):
    net, x = network(case["setting"]), [[0.3, -1.1, 0.7]]
    variance = nnft.correlator(net, x, 2, exact=True).item()
    found = {
        f"k{m}_over_K{m // 2}": nnft.correlator(net, x, m, exact=True).item() / variance ** (m // 2)
        for m in (4, 6, 8)
    }
    assert_matches(found, case)


@pytest.mark.parametrize("case", cases("width", "single_input"), ids=name)
def test_single_input(case):
    net, x = network(case["setting"]), input_with_variance(case["setting"])
    variance = nnft.correlator(net, x, 2).item()
    found = {
        "K": variance,
        "V": nnft.correlator(net, x, 4).item() / 3,
        "U": nnft.correlator(net, x, 6).item() / 15,
        "S": theory.flow(net, x).shift[-1, 0] * variance,
    }
    assert_matches(found, case)


@pytest.mark.parametrize("case", cases("width", "zero_class"), ids=name)
def test_asymptotes_of_the_zero_class(case):
    setting, width = case["setting"], 100
    depth = setting["depth"]
    net = network(setting | {"hidden_widths": [width] * depth})
    flow = theory.flow(net, input_with_variance(setting))
    found = {
        "K_times_L": flow.variance[-1, 0] * depth,
        "V_n_over_K2_L": flow.u[-1, 0] * width / depth,
        "U_n2_over_K3_L2": flow.u3[-1, 0] * (width / depth) ** 2,
    }
    assert_matches(found, case)


@pytest.mark.parametrize("case", cases("width", "relu_four_point"), ids=name)
def test_product_of_four_relus(case, x64):
    root, order = pivoted_cholesky(jnp.array(case["setting"]["K"]))
    found = jax.jit(activations.Relu().product)(
        jnp.tril(root[order]), jnp.ones(4, int), jnp.ones(4)
    )
    np.testing.assert_allclose(found, case["value"], **case["tolerance"])


@pytest.mark.parametrize("case", cases("width", "tensors", "vertex"), ids=name)
def test_vertex(case):
    net, x, expected = network(case["setting"]), case["setting"]["inputs"], case["value"]
    at = [tuple(map(int, key.split(","))) for key in expected["V"]]
    for found in theory.vertex(net, x)[*np.transpose(at)], theory.vertex(net, x, at=at):
        np.testing.assert_allclose(found, list(expected["V"].values()), **case["tolerance"])
    for key, matrix in zip(("K", "Theta"), nnft.kernel(net, x), strict=True):
        if key in expected:
            np.testing.assert_allclose(matrix, expected[key], **case["tolerance"])
