"""Means that a few draws dominate are not called reliable, and the others keep their errors."""

import numpy as np
import pytest

from nnft import sampling
from nnft.sampling._statistics.dominance import widened_where_dominated

REPEATS = 2000


def means(draws):
    plain = sampling.of_means(draws)
    return plain, widened_where_dominated(plain, draws)


@pytest.mark.parametrize("count", [8, 32, 256])
def test_the_eighth_moment_of_a_gaussian_is_not_confidently_wrong(count):
    plain, guarded = means(np.random.default_rng(0).normal(size=(count, REPEATS)) ** 8)
    wrong_before, wrong = (np.abs(e.value - 105) > 4 * e.error for e in (plain, guarded))
    assert wrong_before.mean() > 0.1
    assert wrong.mean() < wrong_before.mean() / 3
    assert (wrong & guarded.reliable).mean() < 0.01
    np.testing.assert_array_equal(guarded.value, plain.value)


@pytest.mark.parametrize("count", [8, 32, 256])
def test_light_tails_keep_their_errors_beside_heavy_ones(count):
    rng = np.random.default_rng(1)
    columns = rng.chisquare(100, count), np.zeros(count), np.ones(count), np.eye(count)[0]
    plain, guarded = means(np.column_stack(columns))
    assert guarded.reliable.tolist() == [True, True, True, False]
    np.testing.assert_allclose(guarded.error[:3], plain.error[:3], rtol=1e-14)
    assert guarded.error[3] > 100 * plain.error[3]


def test_rare_draws_are_seen_on_top_of_a_constant():
    plain, guarded = means(1000 + np.random.default_rng(3).normal(size=(64, REPEATS)) ** 8)
    wrong_before, wrong = (np.abs(e.value - 1105) > 4 * e.error for e in (plain, guarded))
    assert wrong_before.mean() > 0.2
    assert (wrong & guarded.reliable).mean() < 0.05


def test_the_units_of_the_draws_do_not_matter():
    draws = np.random.default_rng(2).normal(size=(32, 1)) ** 4 * [1e-200, 1, 1e200]
    _, guarded = means(draws)
    relative = guarded.error / guarded.value
    assert not guarded.reliable.any()
    np.testing.assert_allclose(relative, relative[1])
