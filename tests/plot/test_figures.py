"""Figures show the numbers that they are given, and users' names as text."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from nnft import learners, plot, sampling
from nnft.errors import InputError
from nnft.plot import _style
from nnft.plot import learners as figures


@pytest.fixture
def axes():
    return plot.new_axes(Figure())


def lines(ax):
    return {line.get_label(): line.get_xydata() for line in ax.lines}


def test_points_carry_their_errors_and_unreliable_ones_are_hollow(axes):
    draws = np.random.default_rng(0).normal(size=(1000, 2))
    draws[0, 1] = 1e6
    found = sampling.mean(draws)
    assert found.reliable.tolist() == [True, False]
    _style.measured(axes[0], [3, 4], found, "blue")
    (filled, _, (bar,)), (hollow, _, _) = axes[0].containers
    value, error = found.value[0], found.error[0]
    np.testing.assert_allclose(bar.get_segments(), [[[3, value - error], [3, value + error]]])
    np.testing.assert_allclose(hollow.get_xydata(), [[4, found.value[1]]])
    assert (filled.get_markerfacecolor(), hollow.get_markerfacecolor()) == ("blue", "white")


def test_a_name_is_not_read_as_a_formula(axes):
    figure = plot.kernel_spectrum(np.eye(2), r"costs $5 \or$ 6", axes)
    figure.savefig(io.BytesIO())  # which fails on the unknown symbol, if that is parsed
    assert axes[0].get_title("left") == r"costs \$5 \or\$ 6"


def test_the_wrong_result_is_named(axes):
    with pytest.raises(InputError, match=r"a learners\.Sure"):
        figures.sure_curve(np.ones(3), axes)


def test_the_risk_curve_marks_the_best_stage(axes):
    y, shares = np.array([1.0, -2.0, 0.5]), np.array([0.25, 0.5, 0.75])
    members = [learners.Learner(lambda y, share=share: share * y, labels=3) for share in shares]
    figures.sure_curve(learners.sure(learners.family(members, shares, "share"), y, sigma=1.0), axes)
    # For f = s·y and σ = 1, SURE is (1 − s)²·mean y² − 1 + 2s, which is least near s = 0.43.
    risk = (1 - shares) ** 2 * np.mean(y**2) - 1 + 2 * shares
    np.testing.assert_allclose(lines(axes[0])["SURE"], np.column_stack([shares, risk]))
    assert lines(axes[0])["best"][0, 0] == 0.5
    np.testing.assert_allclose(axes[1].lines[0].get_ydata(), 3 * shares)


def test_resummation_marks_the_radius_and_reaches_beyond_it(axes):
    coefficients = learners.series(learners.Learner(lambda y: y / (1 + jnp.sum(y) / 2)), [1.0], 8)
    t = np.array([1.0, 3.0])
    figures.resummation(coefficients, t, (t / (1 + t / 2))[:, None], axes)
    drawn = lines(axes[1])
    assert drawn["radius"][0, 0] == pytest.approx(2)
    np.testing.assert_allclose(drawn["Taylor"][:, 1], t * (t / 2) ** 8 / (1 + t / 2))
    assert drawn["Padé"][:, 1].max() < 1e-10
