"""The diagnosis, the measurements behind the figures, and the page."""

import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure

from nnft import nn, plot, report, theory
from nnft.errors import InputError, NoTheoryError
from tests.support import X, assert_within_errors


@pytest.fixture(scope="module", params=["erf", "relu"])
def made(request):
    return report.make(nn.mlp([256] * 4, request.param, 1.5, 0.1), X, effort=0.25)


@pytest.mark.slow
def test_width_scan_agrees_with_its_theory(made):
    scan, own = made.widths, made.widths.nearest
    assert scan.widths[own] == 256
    pairs = [
        (scan.kernel_error[own], scan.kernel_error_theory),
        (scan.two_input_kappa4[own], scan.two_input_kappa4_theory),
        (scan.couplings[own, 0], scan.couplings_theory[0]),
        (made.diagnosis.measured_u[-1], made.diagnosis.u),
    ]
    next_order = made.diagnosis.u + 4 / 256
    for measured, expected in pairs:
        assert_within_errors(measured, expected, slack=next_order * abs(expected))
    expected = scan.edgeworth_quantiles(scan.normal_quantiles, 256)
    assert_within_errors(
        scan.quantiles[own], expected, slack=0.25 * np.abs(expected - scan.normal_quantiles).max()
    )
    assert scan.density.value[own] @ np.diff(scan.bin_edges) == pytest.approx(1, abs=1e-3)


def test_weight_scan_agrees_with_its_theory(made):
    scan = made.weights
    points = [scan.points[i] for i in np.searchsorted(scan.sigma_w, scan.measured_sigma_w)]
    for name in "chi_perp", "chi_parallel":
        assert_within_errors(
            getattr(scan, name), np.array([getattr(p, name) for p in points]), 1e-4
        )
    curve = np.interp(scan.measured_correlations, scan.correlations, scan.correlation_map)
    assert_within_errors(scan.measured_map, curve, slack=2e-3)
    for sigma_b, sigma_w in zip(
        scan.boundary_sigma_b[::20], scan.boundary_sigma_w[::20], strict=True
    ):
        assert sigma_w == pytest.approx(
            theory.critical_init(scan.own.activation, sigma_b).sigma_w, rel=1e-3
        )
    assert scan.boundary_is_critical.all()


def test_flow_scan_shows_the_three_kinds_and_agrees_with_its_theory(made):
    assert [case.beta.kind for case in made.flows.cases] == ["irrelevant", "marginal", "relevant"]
    for case in made.flows.cases:
        finite_width = 20 / 256
        assert_within_errors(case.measured_coupling, case.coupling, finite_width * case.coupling)
        assert_within_errors(
            case.measured_separation, case.separation, finite_width * case.separation
        )
        assert_within_errors(case.measured_beta, case.beta.step(case.probed) - case.probed)


def test_page_is_self_contained_with_the_verdict_first(made):
    page = made.html()
    assert page.count('src="data:image/svg+xml') == 9
    assert "Left out" not in page
    assert not re.search(r"https?:|<script|<link", page)
    assert page.index(f"<h1>This network is {made.diagnosis.fixed_point.phase}") < page.index(
        "<img"
    )


def test_a_notebook_shows_the_verdict_and_keeps_names_as_text(made):
    shown = report.Report(made.diagnosis, source="<b>x</b>.csv")._repr_html_()
    assert f"This network is {made.diagnosis.fixed_point.phase}" in shown
    assert "<b>x" not in shown and "&lt;b&gt;x" in shown


def test_figures_draw_on_given_axes(made):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert plot.fourth_cumulant(made.widths, (left, right)) is figure
    drawn = dict(point for bars in right.containers for point in bars[0].get_xydata())
    assert drawn == dict(zip(made.widths.widths, made.widths.couplings.value[:, 0], strict=True))
    with pytest.raises(InputError, match="two matplotlib axes"):
        plot.criticality(made.weights, left)


def test_following_the_advice_gives_a_critical_network():
    before = report.make(nn.mlp([256] * 30, "erf", 0.6, 0.2), X).to_dict()
    assert before["phase"] == "ordered" and before["log10_gradient_gain"] < -5
    after = report.make(nn.mlp([256] * 30, "erf", **before["critical"]), X).to_dict()
    assert after["phase"] == "critical" and abs(after["log10_gradient_gain"]) < 1


def test_a_half_stable_point_asks_for_inputs_on_its_stable_side():
    net = nn.mlp([256] * 4, "gelu")
    found = theory.diagnose(net, X)
    assert found.fixed_point.phase == "critical"
    assert "Multiply the inputs" in str(report.Report(found))
    mended = theory.diagnose(net, X * found.input_scale * 1.001)
    assert mended.input_scale is None
    assert mended.fixed_point.chi_perp == pytest.approx(1, abs=1e-5)


def test_unequal_layers_are_judged_by_their_average():
    layers = [
        nn.Dense(8),
        "relu",
        nn.Dense(8, 1.0),
        "abs",
        nn.Dense(8, 2**0.5),
        "relu",
        nn.Dense(1),
    ]
    found = theory.diagnose(nn.Sequential(*layers), X)
    assert not found.uniform
    assert (found.fixed_point.phase, found.fixed_point.chi_perp) == ("critical", pytest.approx(1))


def test_a_network_that_overflows_still_gets_its_verdict_and_says_what_is_left_out():
    made = report.make(nn.mlp([256] * 300, "relu", 30.0), X, effort=0.1, source="<b>x</b>.csv")
    result = json.loads(json.dumps(made.to_dict(), allow_nan=False))
    assert (result["phase"], result["variance"], result["u_measured"]) == ("unstable", None, None)
    page = made.html()
    assert "Left out. The signal grows" in page
    assert "<b>x" not in page and "&lt;b&gt;x" in page


def test_large_data_is_a_seeded_subset():
    net, x = nn.mlp([256] * 4, "relu"), np.random.default_rng(0).normal(size=(500, 4))
    rows = [theory.diagnose(net, x, seed=seed).rows.tolist() for seed in (0, 0, 1)]
    assert rows[0] == rows[1] != rows[2]
    assert len(set(rows[0])) == 12
    assert "a subset of 12 rows" in str(report.make(net, x))


def test_networks_and_data_without_a_signal():
    with pytest.raises(NoTheoryError, match="no hidden layer"):
        theory.diagnose(nn.Dense(1), X)
    with pytest.raises(InputError, match="Every input is zero"):
        theory.diagnose(nn.mlp([8], "relu"), 0 * X)
