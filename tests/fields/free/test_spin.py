import jax
import numpy as np
import pytest

import nnft
from nnft import fields
from nnft.errors import InputError
from tests.support import assert_within_errors

X = np.array([[0, 0, 0], [0.3, 0, 0.1], [0, 0.4, 0.2], [0.5, 0.5, -0.2]])


def labelled(components, x=X):
    return np.column_stack([x, components])


def test_o_n_components_share_their_frequencies():
    field = fields.FreeScalar(3, cutoff=3.0, width=2, components=2).indexed()
    x = labelled([0, 0, 1, 1])
    for order in 2, 4:
        assert_within_errors(nnft.measure(field, x, order, 200_000), field.correlator(x, order))
    same = field.correlator(labelled([0, 1], X[[0, 0]]), 4)
    assert same[0, 0, 0, 0] == pytest.approx(3 * same[0, 0, 1, 1]) and same[0, 0, 1, 1] > 0
    with pytest.raises(InputError, match="from 0 to 1"):
        field.correlator(labelled([0, 1, 2, 0]))
    with pytest.raises(InputError, match="Gaussian"):
        fields.FreeScalar(3, amplitudes="fixed", components=2)


def test_a_complex_field_conserves_its_charge():
    real = fields.FreeScalar(3, cutoff=3.0, width=2, components=2)
    field, x = fields.ComplexField(real).indexed(), labelled([0, 0, 1, 1])
    two = field.correlator(x)
    np.testing.assert_allclose(
        two[:2], np.where([0, 0, 1, 1], real.correlator(X)[:2], 0), atol=1e-15
    )
    at = [(0, 1, 2, 3), (0, 0, 2, 2), (0, 1, 1, 2)]
    assert_within_errors(nnft.measure(field, x, 4, 200_000, at=at), field.correlator(x, 4, at=at))


@pytest.mark.parametrize("dim", [2, 3, 4])
def test_the_dirac_propagator_is_a_derivative_of_the_scalars(dim):
    field, r = fields.Dirac(dim, mass=0.8, cutoff=3.0), np.array([0.3, -0.2, 0.4, 0.1])[:dim]
    gammas, kernel, steps = field.gammas, field.spectrum.kernel, 1e-5 * np.eye(dim)
    one, products = np.eye(gammas.shape[1]), gammas[:, None] @ gammas
    np.testing.assert_allclose(
        products + products.swapaxes(0, 1), 2 * np.eye(dim)[..., None, None] * one
    )
    slope = (kernel(r + steps) - kernel(r - steps)) / 2e-5
    exact = 0.8 * kernel(r) * one - np.tensordot(slope, gammas, 1)
    np.testing.assert_allclose(field.propagator([r])[0], exact, atol=1e-9)


def test_dirac_correlators_are_determinants_network_by_network():
    field = fields.Dirac(3, mass=0.8, cutoff=3.0, width=2)
    found, exact = field.measure_propagator(X, 50_000), field.propagator(X)
    assert_within_errors(found.real, exact.real)
    assert_within_errors(found.imag, exact.imag)
    psi, bar = labelled([0, 1], X[:2]), labelled([1, 0], X[2:])
    found, exact = field.measure_moment(psi, bar, 200_000), field.moment(psi, bar)
    assert_within_errors(found.real, exact.real)
    assert_within_errors(found.imag, exact.imag)
    assert field.moment(psi[::-1], bar) == pytest.approx(-exact)
    s = field.propagator((X[:2, None] - X[2:]).reshape(4, 3))
    wick = s[0, 0, 1] * s[3, 1, 0] - s[1, 0, 0] * s[2, 1, 1]
    assert fields.Dirac(3, 0.8, 3.0, width=10**9).moment(psi, bar) == pytest.approx(wick, 1e-6)
    assert abs(exact - wick) > 10 * found.real.error
    with pytest.raises(InputError, match="Grassmann"):
        nnft.sample(field, X)


def test_the_photon_propagator_far_from_the_cutoff():
    r, gauge = np.array([0.6, 0, 0.8, 0]), 0.3
    x = np.column_stack([np.repeat([r, 0 * r], 4, 0), np.tile(range(4), 2)])
    found = fields.Maxwell(4, cutoff=1e4, gauge=gauge).indexed().correlator(x)[:4, 4:]
    exact = ((1 + gauge) / 2 * np.eye(4) + (1 - gauge) * np.outer(r, r)) / (4 * np.pi**2)
    np.testing.assert_allclose(found, exact, atol=1e-8)


def test_the_maxwell_field_in_two_gauges():
    x, at = labelled([0, 1, 0, 1]), [(0, 1, 2, 3), (0, 0, 2, 2)]
    loop = np.array([[0, 0, 0], [2, 0, 0], [2, 1, 0], [0, 1, 0]])
    strengths, loops = [], []
    for gauge in 0.0, 3.0:
        field = fields.Maxwell(3, cutoff=3.0, width=4, gauge=gauge)
        indexed, strength = field.indexed(), field.field_strength().indexed()
        assert_within_errors(nnft.measure(indexed, x, 2, 20_000), indexed.correlator(x))
        assert_within_errors(
            nnft.measure(indexed, x, 4, 100_000, at=at), indexed.correlator(x, 4, at=at)
        )
        strengths.append(nnft.measure(strength, x, 2, 20_000))
        assert_within_errors(strengths[-1], strength.correlator(x))
        loops.append(field.measure_wilson_loop(loop, 0.2, 20_000))
    np.testing.assert_allclose(strengths[0].value, strengths[1].value, atol=1e-10)
    assert loops[0].value == pytest.approx(loops[1].value, 1e-10)
    assert_within_errors(loops[0], np.exp(-0.02 * field.flux_variance(loop)), slack=3e-4)


def test_every_network_is_transverse_in_landau_gauge(x64):
    params = np.random.default_rng(0).normal(size=(8, 16))
    slopes = jax.jit(jax.jacfwd(lambda x, field: field.apply(params, x[None])[0]))
    landau, feynman = (slopes(X[3], fields.Maxwell(3, width=16, gauge=g)) for g in (0.0, 1.0))
    assert abs(np.trace(landau)) < 1e-12 < 0.01 < abs(np.trace(feynman))
