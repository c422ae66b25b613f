import json

import jax
import numpy as np
import pytest
from scipy.signal import lfilter

from nnft import sampling
from nnft.errors import (
    ConvergenceWarning,
    InputError,
    NumericalError,
    PrecisionWarning,
    TooLargeError,
)
from tests.support import assert_within_errors


def autoregressive(rho, shape, seed=0):
    """Stationary chains of unit variance along axis 1."""
    noise = np.random.default_rng(seed).normal(size=shape)
    noise[:, 1:] *= (1 - rho**2) ** 0.5
    return lfilter([1], [1, -rho], noise, axis=1)


class Drift(sampling.Chain):
    rho: np.float64
    primary, method, size = "square", "autoregressive", 1

    def start(self, rng, chains):
        return 30 + rng.normal(size=chains)

    def step(self, key, state):
        return self.rho * state + (1 - self.rho**2) ** 0.5 * jax.random.normal(key), {}

    def observe(self, state):
        return {"square": state**2}

    def configuration(self, state):
        return {"x": state}


@pytest.mark.parametrize(
    ("rho", "chains", "steps"), [(0.0, 3, 700), (0.9, 4, 8000), (-0.5, 16, 400)]
)
def test_errors_allow_for_autocorrelation(rho, chains, steps):
    found = sampling.chain_mean(autoregressive(rho, (chains, steps, 300)))
    effective = chains * steps * (1 - rho) / (1 + rho)
    # Geyer's sum overstates it for anticorrelated chains. The error does not rest on it there.
    assert rho < 0 or np.median(found.effective_samples) == pytest.approx(effective, rel=0.15)
    assert np.std(found.value / found.error) == pytest.approx(1, abs=4 / 600**0.5)
    assert found.reliable.all()


def test_the_effective_size_agrees_with_blackjax(x64):
    from blackjax import diagnostics

    history = autoregressive(0.8, (4, 800)) + np.array([0, 0, 0.1, 0.2])[:, None]
    found, halves = sampling.chain_mean(history), history.reshape(8, 400)
    assert found.effective_samples == pytest.approx(
        float(jax.jit(diagnostics.effective_sample_size)(halves)), 0.02
    )


@pytest.mark.parametrize(
    ("change", "r_hat", "reliable"),
    [
        (lambda h: h, 1.0031896479, True),
        (np.round, 1.0025479929, True),
        (lambda h: h + np.c_[[0, 0, 0, 0.4]], 1.0319971095, False),
        (lambda h: h * np.c_[[1, 1, 1, 1.6]], 1.0402594170, False),
        (lambda h: h * np.c_[[1, 0, 0, 0]], 3.1608089698, False),
    ],
)
def test_diagnostics_agree_with_arviz(change, r_hat, reliable):
    """The values are those of ArviZ 0.23.4's `rhat`, and of its bulk and tail `ess`."""
    found = sampling.chain_mean(change(autoregressive(0.5, (4, 1001))))
    assert found.r_hat == pytest.approx(r_hat, abs=1e-9) and found.reliable == reliable


def test_the_layout_of_a_history_in_memory_changes_no_bit():
    history = autoregressive(0.5, (8, 500, 3))
    first, second = map(sampling.chain_mean, (history, np.asfortranarray(history)))
    np.testing.assert_array_equal(first.value, second.value)
    np.testing.assert_array_equal(first.deviations, second.deviations)


@pytest.mark.parametrize("draws", [4, 8, 16])
def test_four_errors_cover_the_mean_of_few_draws(draws):
    """With 64 draws, 3.4 of 20,000 lie further out. The bare error of 8 draws leaves 104."""
    found = sampling.of_means(np.random.default_rng(0).normal(size=(draws, 20_000)))
    assert np.sum(np.abs(found.value) > 4 * found.error) <= 3.4 + 4 * 3.4**0.5
    assert np.any(np.abs(found.value) > 2 * found.error)


@pytest.mark.parametrize(
    "history",
    [
        autoregressive(0.0, (4, 2000)) + np.array([0, 0, 0, 1])[:, None],
        autoregressive(0.0, (4, 2000)) + np.linspace(0, 1, 2000),
        autoregressive(0.99, (4, 2000)),
        np.arange(8000).reshape(4, -1) % 5000 == 7,
        np.repeat([[0.0], [1.0]], 100, 1),
        autoregressive(0.0, (4, 2000)) * np.array([1, 0, 0, 0])[:, None],
        autoregressive(0.0, (4, 2000)) * np.array([1, 1, 1, 2])[:, None],
        autoregressive(0.0, (4, 2000)) * np.exp(autoregressive(0.999, (4, 2000), 1)),
        autoregressive(0.0, (4, 80)),
    ],
    ids=[
        *("a stray chain", "a drift", "too slow", "rare events", "stuck"),
        *("three frozen", "a wider chain", "slow tails", "too short"),
    ],
)
def test_doubtful_histories_are_flagged(history):
    found = sampling.chain_mean(history)
    assert not found.reliable and "not converged" in repr(found)
    assert not (2 * found).reliable and (2 * found).r_hat == found.r_hat


def test_a_run_warms_up_and_reaches_its_precision():
    run = sampling.run_chains(Drift(np.float64(0.9)), rtol=0.01)
    assert_within_errors(run.square, 1)
    assert run.converged and run.square.error <= 0.01 * run.square.value
    assert sampling.run_chains(Drift(np.float64(0.99))).details["warmup"] > run.details["warmup"]
    with pytest.raises(AttributeError, match="it measured square"):
        _ = run.cube
    with pytest.warns(PrecisionWarning, match="Gave up"):
        sampling.run_chains(Drift(np.float64(0.5)), rtol=1e-4, max_steps=600)


def test_an_unconverged_run_warns_and_is_flagged():
    with pytest.warns(ConvergenceWarning, match="not converged"):
        run = sampling.run_chains(Drift(np.float64(0.999)), 200, warmup=20)
    assert not run.converged and not run.square.reliable and "NOT CONVERGED" in repr(run)


def test_observables_and_configurations_are_saved(tmp_path):
    options = {"observables": {"powers": lambda x: x ** np.arange(2)}, "keep": 4}
    run = sampling.run_chains(Drift(np.float64(0.5)), 400, 3, **options)
    assert_within_errors(run["powers"], [1, 0])
    np.testing.assert_array_equal(run.configurations["x"], run.history["powers"][:, 99::100, 1])
    again = sampling.run_chains(Drift(np.float64(0.5)), 800, 3, **options)
    np.testing.assert_array_equal(again.history["square"][:, :400], run.history["square"])
    run.save(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as saved:
        assert saved["version"] == 1 and json.loads(str(saved["details"]))["seed"] == 3
        np.testing.assert_array_equal(saved["configurations/x"], run.configurations["x"])
    with pytest.raises(InputError, match="cannot be written"):
        run.save(tmp_path / "missing" / "run.npz")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 5}, InputError, "steps"),
        ({"steps": 100, "rtol": 0.1}, InputError, "not both"),
        ({"keep": 3}, InputError, "needs `steps`"),
        ({"chains": 1}, InputError, "chains"),
        ({"steps": 10**9}, TooLargeError, "Recording"),
        ({"observables": {"square": abs}}, InputError, "named unlike"),
        ({"observables": {"root": lambda x: (-x) ** 0.5}}, NumericalError, "'root'"),
    ],
)
def test_bad_runs_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        sampling.run_chains(Drift(np.float64(0.5)), **options)
