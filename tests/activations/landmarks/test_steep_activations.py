"""Users' activations whose features are narrow, close together or far from zero."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf
from scipy import integrate, special, stats

import nnft
from nnft import nn, theory
from nnft.errors import InputError

X = np.array([[1.0, 1.0], [1.3, 0.2], [-1.0, -0.9]])


def kernels_of(function, x):
    return nnft.kernel(nn.mlp([8], function, 1.0, 0.0), x)


def test_a_steep_clip():
    ntk = kernels_of(lambda z: jnp.clip(1000 * z, -1, 1), X).ntk
    assert ntk[0, 0] == pytest.approx(798.88, abs=0.005)


@pytest.mark.parametrize(
    ("function", "knots", "heights", "size"),
    [
        (lambda z: jnp.clip(1000 * z, -1, 1), [-1e-3, 1e-3], [-1, 1], 1),
        (lambda z: jnp.clip(z, -100, 100), [-100, 100], [-100, 100], 80),
        (lambda z: jnp.maximum(0, 1 - 1e4 * abs(z - 0.7)), [0.6999, 0.7, 0.7001], [0, 1, 0], 1),
    ],
    ids=["steep", "remote", "spike"],
)
def test_broken_lines_against_adaptive_quadrature(function, knots, heights, size):
    x, slopes = size * X, np.diff(heights) / np.diff(knots)
    gram, found = x @ x.T / 2, kernels_of(function, x)
    for i, j in (0, 1), (0, 2):
        std, share = gram[i, i] ** 0.5, gram[i, j] / gram[i, i]
        spread = (gram[j, j] - share * gram[i, j]) ** 0.5

        def integrand(z):
            t = (share * z - np.array(knots)) / spread  # noqa: B023
            ramps = spread * (t * special.ndtr(t) + stats.norm.pdf(t))  # noqa: B023
            other = heights[0] - slopes @ np.diff(ramps), -slopes @ np.diff(special.ndtr(t))
            own = np.interp(z, knots, heights), np.r_[0, slopes, 0][np.searchsorted(knots, z)]
            return np.multiply(own, other) * stats.norm.pdf(z, 0, std)  # noqa: B023

        value, slope = integrate.quad_vec(integrand, -9 * std, 9 * std, points=knots, limit=40)[0]
        assert found.nngp[i, j] == pytest.approx(value, abs=1e-8 * found.nngp[i, i])
        expected = value + slope * gram[i, j]
        assert found.ntk[i, j] == pytest.approx(expected, abs=1e-8 * found.ntk[i, i])


def test_a_steep_smooth_step_equals_its_closed_form():
    expected = nnft.kernel(nn.Sequential(nn.Dense(8, 1e4), "erf", nn.Dense(1)), X)
    np.testing.assert_allclose(kernels_of(lambda z: erf(1e4 * z), X), expected, rtol=1e-6)


def test_a_steep_smooth_step_away_from_zero(optimised):
    gram, found = X @ X.T / 2, kernels_of(lambda z: (1 + erf(1e4 * (z - 0.7))) / 2, X)
    for i, j in (0, 0), (0, 1):
        # The step is P(z + noise > 0.7), and its slope the density of that.
        blurred = stats.multivariate_normal(cov=gram[np.ix_([i, j], [i, j])] + np.eye(2) / 2e8)
        slope = (found.ntk[i, j] - found.nngp[i, j]) / gram[i, j]
        assert slope == pytest.approx(blurred.pdf([0.7, 0.7]), rel=1e-6)


def test_narrow_bumps_are_found():
    density = stats.norm.pdf(0.7)
    pulse = kernels_of(lambda z: 1.0 * (abs(z - 0.7) < 1e-4), X[:1]).nngp[0, 0]
    bump = kernels_of(lambda z: jnp.exp(-1e8 * (z - 0.7) ** 2), X[:1]).nngp[0, 0]
    assert (pulse, bump) == pytest.approx((2e-4 * density, (np.pi / 2e8) ** 0.5 * density), 1e-6)


def test_several_kinks_at_nearly_parallel_inputs():
    angle = 1e-3
    x = 0.9 * 2**0.5 * np.array([[1, 0], [np.cos(angle), np.sin(angle)]])
    found = kernels_of(lambda z: jnp.clip(z, -1, 1), x)

    def both_inside(u):
        ends = (np.array([-1, 1]) / 0.9 - np.cos(angle) * u) / np.sin(angle)
        return 2 * stats.norm.pdf(u) * np.diff(special.ndtr(ends))[0]

    expected = integrate.quad(both_inside, 0, 1 / 0.9, points=[1.1])[0] * 0.81 * np.cos(angle)
    assert found.ntk[0, 1] - found.nngp[0, 1] == pytest.approx(expected, abs=3e-7)


def test_a_fine_staircase_is_refused():
    with pytest.raises(InputError, match="more than 6 kinks"):
        nn.Custom(lambda z: jnp.clip(jnp.round(1e4 * z), -20, 20))


@pytest.mark.parametrize("size", [5, 25])
def test_a_distant_kink_does_not_hide_a_bend_at_zero(size):
    far = 7.5 * size  # standard deviations, so that the clip changes nothing
    clipped = kernels_of(lambda z: jnp.tanh(z) + 0.01 * jnp.clip(z, -far, far), size * X)
    unclipped = kernels_of(lambda z: jnp.tanh(z) + 0.01 * z, size * X)
    np.testing.assert_allclose(clipped.nngp, unclipped.nngp, rtol=1e-8)
    np.testing.assert_allclose(clipped.ntk, unclipped.ntk, rtol=1e-8)


def test_nor_does_it_in_the_four_point_function():
    x = np.array([[1, 0, 0], [0.6, 0.8, 0], [0.99, 0.1, 0.05]])
    clipped, unclipped = (
        theory.four_point(nn.mlp([1000], function, 9.0, 0.1), x)
        for function in (
            lambda z: jnp.tanh(z) + 0.01 * jnp.clip(z, -36, 36),
            lambda z: jnp.tanh(z) + 0.01 * z,
        )
    )
    np.testing.assert_allclose(clipped, unclipped, atol=1e-5 * np.abs(unclipped).max())


def test_a_wave_that_reduces_its_argument_has_no_kinks():
    def wave(z):
        turns = jnp.round(z)
        return jnp.where(jnp.round(turns / 2) * 2 == turns, 1, -1) * jnp.sin(jnp.pi * (z - turns))

    net = nn.Sequential(nn.Dense(8, sigma_w=1.0), nn.Custom(wave), nn.Dense(1, sigma_w=1.0))
    # It is sin πz, and ⟨sin² πz⟩ = (1 − exp(−2π²K))/2.
    expected = (1 - np.exp(-2 * np.pi**2 * 0.3**2)) / 2
    assert nnft.kernel(net, [[0.3]]).nngp.item() == pytest.approx(expected, rel=1e-9)
