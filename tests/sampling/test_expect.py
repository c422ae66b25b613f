"""Means of pytrees of draws, and estimates as pytrees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import nn, sampling, worldsheet
from nnft.errors import CheckpointError, HeavyTailWarning, InputError, TracedError
from tests.support import assert_within_errors

LINE = nn.Sequential(nn.Dense(1, 1.0, 0.0))  # z(x) = w·x, with w a standard normal number
POINTS = np.array([[1.0], [2.0]])


class Moments(NamedTuple):
    second: jax.Array
    fourth: jax.Array


def tree_of_moments(z):
    z = z[:, 0]
    return {"moments": Moments(jnp.outer(z, z), z[0] ** 4), "ragged": (z > 0, z[0] ** 2)}


def test_each_leaf_has_its_gaussian_mean():
    found = sampling.expect(LINE, POINTS, tree_of_moments, 20_000)
    assert_within_errors(found["moments"].second, [[1, 2], [2, 4]])
    assert_within_errors(found["moments"].fourth, 3)
    assert_within_errors(found["ragged"][0], [0.5, 0.5])
    same = found["ragged"][1] - found["moments"].second[0, 0]  # one quantity, from the same draws
    assert abs(same.value) < 1e-12 and same.error < 1e-12


def test_a_deep_network_gives_its_kernel():
    net = nn.mlp([16, 16], "relu", 2**0.5, 0.0)  # at criticality the mean square stays 2x²
    assert_within_errors(sampling.expect(net, POINTS, lambda f: f.ravel() ** 2), [2, 8])


def test_a_list_of_equal_shapes_is_one_array():
    found = sampling.expect(LINE, POINTS, lambda z: [z[0, 0] ** 2, z[1, 0] ** 2], rtol=0.02)
    assert found.shape == (2,) and np.all(found.error <= 0.02 * found.value)
    assert_within_errors(found, [1, 4])


@pytest.mark.parametrize("observable", [lambda z: {}, lambda z: {"a": z, "b": 1j * z}])
def test_empty_and_complex_observables_are_refused(observable):
    with pytest.raises(InputError, match="real array"):
        sampling.expect(LINE, POINTS, observable)


def test_an_event_that_never_happened_has_no_error_bound():
    def events(z):
        return {"rare": 1 + 1e4 * (z[0, 0] > 6), "common": z[0, 0] > 0}

    with pytest.warns(HeavyTailWarning):
        found = sampling.expect(LINE, POINTS, events)
    assert found["rare"].error == np.inf and not found["rare"].reliable
    assert_within_errors(found["common"], 0.5)
    assert sampling.expect(LINE, POINTS, lambda z: z[1] - 2 * z[0] + 1).error < 1e-12


def test_a_mean_takes_no_option_of_correlators():
    with pytest.raises(InputError, match="`normalize` belongs to correlators"):
        sampling.expect(LINE, POINTS, jnp.square, normalize=True)


@pytest.fixture(scope="module")
def packed():
    """A symmetric tensor, whose entries share their deviations."""
    return nnft.measure(LINE, POINTS, 2, 1000, estimator="plain")


def test_leaves_can_be_indexed_and_stacked(packed):
    row = jax.tree.map(lambda leaf: leaf[1], packed)
    np.testing.assert_array_equal(row.covariance(), packed[1].covariance())
    both = jax.tree.map(lambda *leaves: np.stack(leaves), packed, 3 * packed)
    np.testing.assert_allclose(both.covariance(), sampling.stack([packed, 3 * packed]).covariance())
    assert np.all((both[1] - 3 * both[0]).error < 1e-12)


def test_an_estimate_passes_through_jit_and_vmap(packed, x64):
    np.testing.assert_allclose(jax.jit(lambda e: e)(packed).deviations, packed.deviations)
    pulls = jax.vmap(lambda e: e.value / e.error)(packed)
    np.testing.assert_allclose(pulls, packed.value / packed.error)
    assert jax.eval_shape(lambda e: e, packed).value.shape == (2, 2)
    for traced in (lambda e: 2 * e), (lambda e: e[0]):
        with pytest.raises(TracedError, match="`value` and `error`"):
            jax.jit(traced)(packed)


@pytest.mark.parametrize("spread", [1e-2, 1e-6])
def test_an_error_stays_honest_when_jit_rounds_to_float32(spread):
    precise = sampling.mean(1000.1 + spread * np.random.default_rng(0).normal(size=10_000))
    rounded = jax.jit(lambda e: e)(precise)
    assert rounded.value.dtype == np.float32
    assert rounded.error == pytest.approx(max(precise.error, 1000.1 * 2.0**-23))
    assert (2 * rounded).error == pytest.approx(2 * rounded.error)
    assert_within_errors(rounded - 1000, 0.1)


def test_an_estimate_beyond_the_range_of_float32_does_not_pass_for_exact():
    precise = sampling.mean(np.random.default_rng(0).normal(1, 1, (1000, 2)) * [1e-50, 1e50])
    with np.errstate(over="ignore"):
        rounded = jax.jit(lambda e: e)(precise)
    assert rounded.error[0] > precise.value[0]
    assert rounded.reliable.tolist() == [True, False]


def test_any_flat_stretch_can_hide_an_event_but_a_constant_is_exact():
    def observable(z):
        z = z[0, 0] / 100
        hidden = [z.astype(int), jnp.signbit(z + 1), jax.nn.sigmoid(1e4 * (z - 1))]
        return {"hidden": dict(enumerate(hidden)), "constant": 3.0}

    with pytest.warns(HeavyTailWarning):
        found = sampling.expect(LINE, POINTS, observable, 1000)
    assert all(each.error == np.inf for each in found["hidden"].values())
    assert (found["constant"].value, found["constant"].error) == (3, 0)


def test_a_checkpoint_names_a_changed_observable(tmp_path):
    path = tmp_path / "run.ckpt"
    sampling.expect(LINE, POINTS, jnp.square, 1000, checkpoint=path)
    longer = sampling.expect(LINE, POINTS, jnp.square, 2000, checkpoint=path)
    np.testing.assert_allclose(longer.value, sampling.expect(LINE, POINTS, jnp.square, 2000).value)
    with pytest.raises(CheckpointError, match="or what is averaged"):
        sampling.expect(LINE, POINTS, jnp.abs, 2000, checkpoint=path)


def test_a_subclass_keeps_its_own_fields():
    found = worldsheet.FreeBoson().central_charge(samples=256)
    again = jax.tree.map(lambda leaf: leaf, found)
    assert type(again) is type(found) and again.networks == found.networks
    assert (again.exact, str(again), str(again.imag)) == (found.exact, str(found), str(found.imag))


class Pair(sampling.Ensemble):
    def draw(self, key, x):
        z = jax.random.normal(key) * x[:, 0]
        return {"z": z, "square": z**2}


def test_draws_that_are_dictionaries_are_averaged_but_have_no_correlators():
    assert_within_errors(sampling.expect(Pair(), POINTS, lambda drawn: drawn)["square"], [1, 4])
    for call in nnft.sample, nnft.measure:
        with pytest.raises(InputError, match=r"Average its parts with sampling\.expect"):
            call(Pair(), POINTS)
