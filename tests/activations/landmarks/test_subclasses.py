"""A subclass of `Activation` has its kinks and jumps found, as a plain function has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import nnft
from nnft import activations, nn, theory
from nnft.errors import InputError
from tests.support import assert_within_errors

X = [[1.0, 0.5], [0.2, 1.3]]


class Step(nn.Activation):
    threshold: float

    def __call__(self, z):
        return jnp.where(z > self.threshold, 1.0, 0.0).astype(z.dtype)


class Hinge(nn.Activation):
    threshold: float

    def __call__(self, z):
        return jnp.maximum(z - self.threshold, 0)


class Leaky(nn.Activation):
    slope: float

    def __call__(self, z):
        return jnp.where(z > 0, z, self.slope * z)


def mean_square(phi):
    """⟨φ²⟩ at unit variance."""
    return nnft.kernel(nn.Sequential(nn.Dense(8), phi, nn.Dense(1)), [[1.0]]).nngp.item()


def test_each_instance_has_its_own_jump():
    for threshold in (1.0, -0.3):
        assert mean_square(Step(threshold)) == pytest.approx(norm.sf(threshold), 1e-9)
    assert theory.fixed_point(Step(1.0), 2.0, 0.5).chi_perp == np.inf


def test_the_kernel_across_a_jump_against_draws():
    net = nn.mlp([64], Step(1.0), 1.0, 0.0)
    assert_within_errors(nnft.measure(net, X), nnft.kernel(net, X).nngp)


def test_a_kink_away_from_zero():
    expected = (1 + 0.7**2) * norm.sf(0.7) - 0.7 * norm.pdf(0.7)
    assert mean_square(Hinge(0.7)) == pytest.approx(expected, 1e-9)


def test_an_edit_that_removes_a_jump_is_followed():
    height = [1.0]

    class Raised(nn.Activation):
        def __call__(self, z):
            return jnp.where(z > 0, z + height[0], 0)

    assert theory.fixed_point(Raised(), 1.0).chi_perp == np.inf
    height[0] = 0.0
    assert theory.fixed_point(Raised(), 1.0).chi_perp == pytest.approx(0.5)


def test_a_traced_field_keeps_the_kinks_that_it_does_not_move(x64):
    def kernel(slope):
        return nn.Sequential(nn.Dense(8), Leaky(slope), nn.Dense(1)).kernel(jnp.ones((1, 1))).nngp

    assert jax.jacfwd(kernel)(0.3).item() == pytest.approx(0.3)  # of (1 + slope²)/2
    assert not Leaky(np.float64(0.3)).landmarks.smooth


def test_numpy_numbers_may_move_a_kink_or_a_jump():
    for kind in Step, Hinge:
        assert mean_square(kind(np.float64(0.7))) == pytest.approx(mean_square(kind(0.7)))


@pytest.mark.parametrize("kind", [Step, Hinge])
def test_features_that_an_array_or_a_tracer_moves_are_refused(kind):
    def kernel(threshold):
        net = nn.Sequential(nn.Dense(8), kind(threshold), nn.Dense(1))
        return net.kernel(jnp.ones((1, 2)), jnp.eye(2)).nngp.sum()

    for call in kernel, jax.jit(kernel), jax.grad(kernel):
        with pytest.raises(InputError, match="Python number"):
            call(jnp.array(0.7))


def test_such_features_do_not_stop_draws():
    net = nn.Sequential(nn.Dense(8), Step(jnp.array(1.0)), nn.Dense(1))
    assert_within_errors(nnft.measure(net, [[1.0]]), norm.sf(1.0))


def test_declared_landmarks_cannot_be_arrays():
    class Declared(Step):
        @property
        def landmarks(self):
            return activations.Landmarks((self.threshold,), smooth=False, continuous=False)

    assert mean_square(Declared(np.float64(1.0))) == pytest.approx(norm.sf(1.0))
    with pytest.raises(InputError, match="must be Python numbers"):
        mean_square(Declared(jnp.array(1.0)))


def test_a_pure_kernel_is_nan_wherever_its_averages_are_in_doubt(x64):
    class Steep(nn.Activation):
        centre: jax.Array

        def __call__(self, z):
            return jnp.tanh(100 * (z - self.centre))

    net = nn.Sequential(nn.Dense(8), Steep(jnp.array(1.0)), nn.Dense(1))
    assert np.isnan(net.kernel(jnp.ones((1, 2)), jnp.eye(2))).all()


@pytest.mark.parametrize("frequency", [1.0, 2.0, 5.0])
def test_waves_get_the_nodes_that_they_need(frequency):
    net = nn.Sequential(nn.Dense(8, 2.0), lambda z: z + jnp.sin(frequency * z), nn.Dense(1))
    damping = np.exp(-2 * frequency**2)
    expected = 4 + 8 * frequency * damping + (1 - damping**4) / 2
    assert nnft.kernel(net, [[1.0]]).nngp.item() == pytest.approx(expected, 1e-9)


def test_declared_landmarks_must_own_up_to_a_jump():
    class Declared(Step):
        @property
        def landmarks(self):
            return activations.Landmarks((self.threshold,), smooth=False)

    with pytest.raises(InputError, match="continuous=False"):
        mean_square(Declared(1.0))


def test_a_function_beyond_the_survey_is_refused_only_if_it_may_jump():
    class Siren(nn.Activation):
        def __call__(self, z):
            return jnp.sin(30 * z)

    class Staircase(nn.Activation):
        def __call__(self, z):
            return jnp.floor(4 * z)

    net = nn.Sequential(nn.Dense(8, 1 / 30), Siren(), nn.Dense(1))
    assert nnft.kernel(net, [[1.0]]).nngp.item() == pytest.approx((1 - np.exp(-2)) / 2)
    with pytest.raises(InputError, match="more than 6 kinks"):
        mean_square(Staircase())
