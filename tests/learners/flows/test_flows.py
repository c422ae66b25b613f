"""Dressed kernels, grades and flows, against quadrature."""

import jax.numpy as jnp
import numpy as np
import pytest

from nnft import learners
from nnft.learners import Learner, Volterra
from tests.learners.support import V, Y, random_series
from tests.support import assert_within_errors


def test_dressing_agrees_with_quadrature():
    series, mean = random_series(2), Y[:2]
    learner = learners.from_function(series.polynomial, 2)
    found = learners.dress(series, [mean, 0.49])
    summed = learners.dressed(learner, mean, 0.7, nodes=8)
    np.testing.assert_allclose(found.kernels.coefficients, summed.kernels.coefficients, atol=1e-10)
    np.testing.assert_allclose(summed.projection().polynomial(V[:2]), series.polynomial(V[:2]))
    np.testing.assert_allclose(found.covariance(), 0.49 * found.kernels.tensor(1))
    heated = learners.heat_flow(series, 0.3).polynomial(mean)
    np.testing.assert_allclose(heated, learners.smoothed(learner, 0.3)(mean))
    for degree in 1, 2, 3:
        projected = learners.dress(found.projection(degree), found.cumulants)
        assert projected.degrees_of_freedom == pytest.approx(found.degrees_of_freedom)
    step = found.projection(3).polynomial(mean) - found.projection(2).polynomial(mean)
    np.testing.assert_allclose(found.beta(2).polynomial(mean), 2 * step, atol=1e-12)
    shrunk = found.shrunk([0, 0, 1, 3, 0]).energies() / found.energies()
    np.testing.assert_allclose(shrunk, [1, 1, 1 / 4, 1 / 16, 1])
    harmonics = learners.harmonics(learner, mean, 0.7, samples=200)
    assert_within_errors(sum(harmonics), found.energies()[1:].sum())
    assert harmonics.value[4:].max() < 1e-20


def test_tempting_forms_that_fail():
    cube = Volterra.from_tensors([0, 0, 0, 6])
    assert learners.dress(cube, [0, 1]).degrees_of_freedom == pytest.approx(3)
    assert learners.dress(cube.truncated(2), [0, 1]).degrees_of_freedom == 0
    assert learners.dress(Volterra.from_tensors([0, 1, 0]), [0.4, 9]).mean == pytest.approx(0.4)
    relu = learners.from_function(lambda y: np.maximum(y, 0))
    hats = learners.hat_matrices(relu, Y)
    assert np.abs(hats.nonlinearity).max() < 1e-9
    assert np.trace(hats.horner) == pytest.approx(2)  # above 1
    jump = learners.hat_matrices(Learner(lambda y: y * (y > 1)), [2.7], breaks=[1 / 2.7])
    assert jump.residual == pytest.approx(-1)
    sigmas = [0.5, 1, 2]
    energies = [learners.dressed(relu, [0], s, 2).energies()[1:] for s in sigmas]
    gamma = learners.anomalous_dimensions(sigmas, energies).gamma
    np.testing.assert_allclose(gamma, [[0, -1]] * 2, atol=1e-9)


def test_the_polchinski_equation():
    learner, h = learners.from_function(np.sin, 1), 1e-3
    v = [
        [learners.polchinski(learner, 0.5 + s)([0.3 + y])[0] for y in (-h, 0, h)]
        for s in (-h, 0, h)
    ]
    slope, curvature = (v[1][2] - v[1][0]) / (2 * h), np.diff(v[1], 2)[0] / h**2
    assert (v[2][1] - v[0][1]) / (2 * h) == pytest.approx((curvature - slope**2) / 2, abs=1e-6)


def test_sampled_grades_and_flows_agree_with_quadrature():
    learner, mean = Learner(lambda y: jnp.tanh(y + y[::-1] / 2)), Y[:2]
    exact = learners.dressed(learner, mean, 0.6, 3)
    assert_within_errors(
        learners.grade_energies(learner, mean, 0.6, samples=400), exact.energies()[1:]
    )
    flow = learners.capacity_flow(learner, mean, 0.6, [0, 0.8], samples=2000)
    assert_within_errors(flow.heat, exact.degrees_of_freedom)
    assert flow.rescaled is flow.heat
    assert exact.degrees_of_freedom - flow.fixed_noise.value[1] > 4 * flow.fixed_noise.error[1]
    profile = learners.grade_profile(learner, mean, 0.6, 3, samples=400)
    assert_within_errors(profile[0], 0.36 * (learners.jacobian(learner, mean) ** 2).sum())


def test_grades_that_rest_on_rare_draws_are_not_confidently_wrong():
    # For f = exp(w·y) with |w| = 1, cₙ = zⁿ/n! for a standard normal z.
    learner, exact = Learner(lambda y: jnp.exp(y.sum(keepdims=True) / 4)), [1, 3, 15, 105]
    exact = exact / np.array([1, 2, 6, 24]) ** 2
    runs = [learners.grade_profile(learner, np.zeros(16), 1.0, seed=seed) for seed in range(100)]
    wrong = np.array([np.abs(run.value - exact) > 4 * run.error for run in runs])
    assert (wrong & [run.reliable for run in runs]).mean(0).max() < 0.05
    assert wrong.mean(0).max() < 0.15
    assert not learners.harmonics(learner, np.zeros(16), 2.0).reliable.any()


def test_the_grades_of_a_linear_learner_of_many_labels_are_reliable():
    profile = learners.grade_profile(Learner(lambda y: y / 2), np.zeros(16), 1.0)
    assert profile.reliable.all() and profile.error[0] < 0.5
    assert_within_errors(profile, [4, 0, 0, 0])


def test_two_draws_give_wide_errors_and_no_nan():
    learner, sigmas = Learner(lambda y: jnp.tanh(y + y[::-1])), [0.2, 0.4]
    profiles = [learners.grade_profile(learner, Y, sigma, 2, samples=2) for sigma in sigmas]
    gamma = learners.anomalous_dimensions(sigmas, profiles).gamma
    assert np.isfinite(gamma.error).all()
    retained = learners.optimal_coordinates(learner, Y, 0.5, samples=4).retained
    assert np.isfinite(retained.error).all() and retained.value[-1] == 1
