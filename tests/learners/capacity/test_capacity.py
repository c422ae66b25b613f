"""Degrees of freedom under default settings, where derivatives or wide refits alone would fail."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.linear_model import Lasso

from nnft import learners
from nnft.errors import InputError
from tests.support import assert_within_errors


def apply(params, x):
    return jnp.tanh(x @ params[0]) @ params[1] / 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 4])
def test_sure_survives_chaotic_training(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(20, 3))
    y = np.sin(x[:, 0]) + 0.3 * random.normal(size=20)
    params = random.normal(size=(3, 16)), random.normal(size=16)
    learner = learners.from_training(apply, params, x, optax.adam(0.03), steps=2000)
    traces = learners.sure(learner, y, 0.3, method="exact").degrees_of_freedom
    assert traces.value.min() < 0
    found = learners.sure(learner, y, 0.3)
    # Late in training the network copies its 20 labels.
    assert found.training_error[40:].max() < 0.02
    assert_within_errors(found.degrees_of_freedom[40:], 20, slack=1)
    assert found.degrees_of_freedom.value[0] == traces.value[0] and found.best <= 100


def test_only_chaos_takes_a_trace_to_refits():
    y = np.random.default_rng(0).normal(size=20)
    steep = learners.degrees_of_freedom(learners.Learner(lambda y: y**3), y, 0.3)
    assert (steep.value, steep.error) == (pytest.approx(3 * y @ y), 0)
    rough = learners.Learner(lambda y: y / 2 + 1e-3 * jnp.sin(1e6 * y))
    assert_within_errors(learners.degrees_of_freedom(rough, y, 0.3), 10)
    with pytest.raises(InputError, match="chaotic"):
        learners.degrees_of_freedom(rough, y)


def test_the_lasso_has_its_active_set():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 200))
    learner, excesses = learners.from_sklearn(Lasso(0.2), x), []
    for seed in range(6):
        y = x[:, :5].sum(1) + random.normal(size=100)
        active = np.count_nonzero(Lasso(0.2).fit(x, y).coef_)
        excesses.append(learners.degrees_of_freedom(learner, y, 1.0, seed) - active - 1)
    excess = sum(excesses) / len(excesses)
    assert_within_errors(excess, 0)
    assert excess.error < 0.5


def test_jumps_are_counted_at_the_noise_of_the_labels():
    """Plain refits at y ± z/2 give 0.362, the capacity at a variance of 5/4."""
    y = np.random.default_rng(0).normal(size=100_000)
    hard = learners.from_function(lambda y: y * (np.abs(y) > 2))
    found = learners.degrees_of_freedom(hard, y, 1.0, probes=8).value / len(y)
    spread = 1.2 / len(y) ** 0.5  # of the labels and the probes together
    assert found == pytest.approx(2 * (stats.norm.sf(2) + 2 * stats.norm.pdf(2)), abs=4 * spread)


@pytest.mark.parametrize(
    ("function", "per_label"),
    [
        (lambda y: y / jnp.abs(y), np.sqrt(2 / np.pi)),
        (lambda y: jnp.tanh(1e4 * y), np.sqrt(2 / np.pi)),
        (lambda y: jax.lax.stop_gradient(y) / 2, 0.5),
    ],
)
def test_a_response_that_the_derivative_misses_is_counted(function, per_label):
    y = stats.norm.ppf((np.arange(400) + 0.5) / 400)  # typical labels, without their scatter
    found = learners.degrees_of_freedom(learners.Learner(function), y, 1.0)
    assert abs(found.value - 400 * per_label) < 4 * found.error < 0.3 * 400 * per_label


def test_probes_of_a_rank_one_learner_cover_the_truth():
    learner = learners.Learner(lambda y: jnp.full_like(y, y.mean()))
    found = [learners.degrees_of_freedom(learner, np.zeros(200), 1.0, seed) for seed in range(200)]
    assert sum(abs(one.value - 1) > 4 * one.error for one in found) <= 1
