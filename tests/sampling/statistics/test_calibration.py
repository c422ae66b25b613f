"""Error bars mean what they say: coverage over many seeds, and no false confidence."""

import warnings

import numpy as np
import pytest

import nnft
from nnft import nn
from nnft.errors import HeavyTailWarning, PrecisionWarning
from tests.support import X

pytestmark = pytest.mark.slow

ONE_SIGMA = 0.6827


def over_seeds(net, order, seeds, **options):
    """Each seed's deviation from the exact value in errors, and whether it was called reliable."""
    exact = nnft.correlator(net, X[:1], order, exact=True, normalize="normalize" in options).item()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", HeavyTailWarning)
        runs = [nnft.measure(net, X[:1], order, seed=seed, **options) for seed in range(seeds)]
    pulls = np.array([(run.value.item() - exact) / run.error.item() for run in runs])
    return pulls, np.array([run.reliable.item() for run in runs])


@pytest.mark.parametrize(
    ("widths", "order", "options"),
    [
        ([32, 32], 2, {"samples": 1000}),
        ([32, 32], 2, {"samples": 1000, "estimator": "plain"}),
        ([64, 64], 4, {"samples": 4000}),
        ([64, 64], 4, {"samples": 4000, "normalize": True}),
        ([64, 64], 4, {"rtol": 0.04}),
        ([32], 4, {"samples": 10_000, "estimator": "plain"}),
        ([64], 6, {"samples": 20_000}),
        ([16], 4, {"samples": 4000, "method": "weights"}),
    ],
    ids=str,
)
def test_one_sigma_intervals_hold_the_exact_value_68_times_in_100(widths, order, options):
    seeds = 400
    pulls, reliable = over_seeds(nn.mlp(widths, "relu", 1.4, 0.2), order, seeds, **options)
    binomial = np.sqrt(ONE_SIGMA * (1 - ONE_SIGMA) / seeds)
    assert np.mean(np.abs(pulls) < 1) == pytest.approx(ONE_SIGMA, abs=4 * binomial)
    assert np.mean(reliable) > 0.75


@pytest.mark.parametrize(("width", "depth"), [(16, 16), (32, 24), (8, 30)])
@pytest.mark.parametrize("estimator", ["conditional", "plain"])
def test_depth_near_width_is_detected(width, depth, estimator):
    net = nn.mlp([width] * depth, "relu")
    pulls, reliable = over_seeds(net, 4, 40, samples=4000, estimator=estimator)
    assert not reliable.any()
    assert np.mean(np.abs(pulls) > 4) <= 0.05
    with pytest.warns(HeavyTailWarning, match="depth nears width"):
        nnft.measure(net, X[:1], 4, samples=4000, estimator=estimator)


@pytest.mark.parametrize("depth", [3, 6, 10])
def test_no_confident_miss_on_the_way_to_heavy_tails(depth):
    pulls, _ = over_seeds(nn.mlp([32] * depth, "relu"), 4, 200, samples=4000)
    assert np.mean(np.abs(pulls) > 4) <= 0.02


def test_networks_that_all_died_do_not_give_zero_plus_or_minus_zero():
    net = nn.mlp([2] * 100, "relu")
    with pytest.warns(HeavyTailWarning):
        found = nnft.measure(net, X[:1], 2, samples=1000)
    assert (found.value.item(), found.error.item()) == (0, np.inf)


def test_results_without_noise_have_no_error():
    found = nnft.measure(nn.mlp([32] * 2, "relu"), [[0.0, 0.0], [1.0, 2.0]], 2)
    assert (found.value[0] == 0).all() and (found.error[0] == 0).all()
    found = nnft.measure(nn.mlp([32] * 2, "sign", 1.3, 0.1), X[:1], 2)
    assert found.value.item() == pytest.approx(1.7) and found.error.item() < 1e-14


def test_a_run_to_a_precision_does_not_stop_on_an_unreliable_error():
    with pytest.warns(HeavyTailWarning), pytest.warns(PrecisionWarning, match="heavy tails"):
        found = nnft.measure(nn.mlp([16] * 16, "relu"), X[:1], 4, rtol=10, max_samples=20_000)
    assert found.samples == 20_000
