"""Estimates and k-statistics, on draws from NumPy."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import stats

from nnft import sampling
from nnft.errors import InputError
from nnft.sampling import _random
from nnft.sampling._random import normal
from tests.support import assert_within_errors


@pytest.mark.parametrize("samples", [32, 100, 5001])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_k_statistics_match_scipy(order, samples):
    draws = np.random.default_rng(0).gamma(3, size=(samples, 1))
    found = sampling.cumulants(draws + 1e6, order).value.item() - 1e6 * (order == 1)
    assert found == pytest.approx(stats.kstat(draws, order), rel=1e-7)


def test_joint_cumulants_are_multilinear():
    rng = np.random.default_rng(0)
    draws, weights = rng.gamma(3, size=(500, 3)), rng.normal(size=3)
    tensor = sampling.cumulants(draws, 4).value
    assert tensor @ weights @ weights @ weights @ weights == pytest.approx(
        stats.kstat(draws @ weights, 4)
    )
    at = [(2, 0, 1, 0), (1, 1, 1, 1)]
    np.testing.assert_allclose(sampling.cumulants(draws, 4, at=at).value, [tensor[i] for i in at])


@pytest.mark.parametrize("order", range(5, 9))
def test_high_cumulants_of_the_uniform_distribution(order):
    found = sampling.cumulants(np.random.default_rng(order).uniform(size=(200_000, 1)), order)
    assert_within_errors(found, {6: 1 / 252, 8: -1 / 240}.get(order, 0))
    assert found.error.item() < 1e-4


def test_error_of_a_mean():
    draws = np.random.default_rng(0).normal(size=(1000, 400))
    ratio = sampling.mean(draws).error * math.sqrt(1000)
    assert np.mean(ratio**2) == pytest.approx(1, abs=4 * math.sqrt(2 / 63 / 400))


def test_derived_values_keep_their_correlations():
    a, b = np.random.default_rng(0).normal(5, size=(2, 4000))
    both = sampling.mean(np.column_stack([a, a + 0.01 * b]))
    assert (both[1] - both[0]).error == pytest.approx(sampling.mean(0.01 * b).error)
    assert (sampling.mean(a) / sampling.mean(a)).error == 0
    assert (np.array(3.0) * both[0]).error == pytest.approx(3 * both.error[0])
    assert sampling.derive(np.log, both[0]).error == pytest.approx(
        both.error[0] / both.value[0], rel=1e-3
    )
    np.testing.assert_allclose(np.diag(both.covariance()), both.error**2)
    assert sampling.jackknife(a, np.mean).error == pytest.approx(both.error[0], rel=1e-3)


def test_doubt_spreads_only_to_what_it_feeds():
    rng = np.random.default_rng(0)
    both = sampling.mean(np.column_stack([rng.normal(size=2000), rng.pareto(0.4, 2000)]))
    assert (2 * both).reliable.tolist() == [True, False]
    assert (both[0] + both[1]).error == np.inf


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.9731, 0.0452, "0.973(45)"),
        (-12.345, 1.26, "-12.3(1.3)"),
        (1234.5, 21.0, "1234(21)"),
        (0.5, 0.0996, "0.50(10)"),
        (1.2345e-7, 2.1e-9, "1.235(21)e-07"),
        (12345.0, 670.0, "1.234(67)e+04"),
        (0.001, 0.35, "0.00(35)"),
        (2.0, 0.0, "2(0)"),
        (3.14, np.inf, "3.1(∞)"),
    ],
)
def test_printing(value, error, text):
    estimate = replace(sampling.mean(np.arange(64.0)), value=np.array(value), error=np.array(error))
    assert str(estimate) == text


def test_power_law_fit_is_calibrated():
    rng, x = np.random.default_rng(0), np.array([4.0, 16, 64, 256])
    pulls = []
    for _ in range(200):
        noise = rng.normal(size=(256, 4)) * [0.1, 0.2, 0.1, 0.4] + 0.3 * rng.normal(size=(256, 1))
        fit = sampling.fit_power_law(x, sampling.mean(3 / x * (1 + noise)))
        pulls.append((fit.exponent.value + 1) / fit.exponent.error)
    assert_within_errors(fit.amplitude, 3)
    assert np.std(pulls) == pytest.approx(1, abs=4 / math.sqrt(400))
    with pytest.raises(InputError, match="one sign"):
        sampling.fit_power_law([1, 2], sampling.mean(rng.normal([5, -5], size=(64, 2))))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_fast_normal_numbers(dtype, x64):
    z = np.asarray(jax.jit(normal, static_argnums=(1, 2))(jax.random.key(0), (10**6, 3), dtype))
    assert z.dtype == dtype
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-4
    assert_within_errors(sampling.cumulants(z, 2), np.eye(3))
    assert_within_errors(sampling.cumulants(z, 4), 0)
    expected = 2 * z.size * stats.norm.sf(4)
    assert abs(np.sum(np.abs(z) > 4) - expected) < 4 * math.sqrt(expected)


def test_fast_normal_numbers_are_box_muller_on_the_same_bits(x64):
    key = jax.random.key(1)
    words = np.asarray(jax.random.bits(key, (100_000,), "uint64"))
    first, second = ((half + 0.5) / 2**32 for half in (words >> 32, words & 0xFFFFFFFF))
    radius, angle = np.sqrt(-2 * np.log(first)), 2 * np.pi * (second - 0.5)
    expected = np.concatenate([radius * np.sin(angle), radius * np.cos(angle)])
    np.testing.assert_allclose(normal(key, (200_000,), "float64"), expected, atol=2e-10)


def test_runner_keeps_order_and_passes_errors_on():
    assert list(sampling.run(lambda i: i * i, 50, "Squares")) == [i * i for i in range(50)]
    with pytest.raises(ZeroDivisionError):
        list(sampling.run(lambda i: 1 / (i - 7), 50, "Ratios"))


def test_the_fused_generator_gives_jax_s_bits(x64):
    key = jax.random.key(2**40 + 7)
    expected = jax.random.bits(key, (3, 5), "uint64")
    np.testing.assert_array_equal(jax.jit(_random._words, static_argnums=1)(key, (3, 5)), expected)
