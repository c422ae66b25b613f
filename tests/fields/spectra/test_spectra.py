"""The kernels of spectra, against closed forms and against their own draws."""

import math

import numpy as np
import pytest
from scipy import special

import nnft
from nnft import fields
from nnft.errors import InputError
from tests.support import assert_within_errors, cases, name

SQUARE = np.array([[0, 0], [0.3, 0], [0, 0.4], [0.5, 0.5]])


def case(name):
    return cases("fields", name)[0]


def on_axis(dim, distances):
    return np.outer(distances, np.eye(dim)[0])


@pytest.mark.parametrize("case", cases("fields", "kernel_smooth"), ids=name)
def test_the_massive_kernel(case):
    dim = case["setting"]["d"]
    field = fields.FreeScalar(dim, 1.0, 10.0)
    np.testing.assert_allclose(
        nnft.correlator(field, on_axis(dim, [0, 1]))[0], case["value"], 1e-10
    )
    bessel = (2 * np.pi) ** (-dim / 2) * 30 ** (1 - dim / 2) * special.kv(dim / 2 - 1, 30)
    assert field.spectrum.kernel(on_axis(dim, [30])) == pytest.approx(bessel, 1e-8, 0)
    radial = fields.Radial(dim, lambda k: np.exp(-(k**2 + 1) / 100) / (k**2 + 1))
    np.testing.assert_allclose(radial.kernel(on_axis(dim, [0, 1])), case["value"], 1e-9)


def test_a_sharp_cutoff_rings():
    ringing = case("kernel_sharp")
    spectra = [
        fields.FreeScalar(4, 1.0, cutoff, regulator="sharp").spectrum
        for cutoff in ringing["setting"]["Lambda"]
    ]
    found = [spectrum.kernel(on_axis(4, [1]))[0] for spectrum in spectra]
    np.testing.assert_allclose(found, ringing["value"], 1e-6)
    assert spectra[0].variance == pytest.approx((100 - math.log(101)) / (16 * np.pi**2), 1e-10)


def test_a_slow_tail_needs_no_cutoff():
    r = np.array([0, 1e-3, 0.3, 2, 9])
    spectrum = fields.Radial(1, lambda k: 1 / (k**2 + 1))
    np.testing.assert_allclose(spectrum.kernel(r[:, None]), np.exp(-r) / 2, atol=1e-9)


def test_the_power_law_kernel():
    field = fields.PowerLawField(3, delta=1.3, epsilon=0.2)
    assert nnft.correlator(field, on_axis(3, [0, 0.7]))[0, 1] == pytest.approx(
        case("kernel_power")["value"], 1e-10
    )
    assert field.spectrum.variance == pytest.approx(0.2**-2.6 / math.gamma(2.3))


def tilted(k):
    return np.e ** (-(k[..., 0] ** 2 + k[..., 0] * k[..., 1] + k[..., 1] ** 2) / 8)


@pytest.mark.parametrize(
    "spectrum",
    [
        lambda: fields.PowerLaw(2, 0.4, 0.5),
        lambda: fields.Radial(2, lambda k: (k > 2) * (k < 5) / k),
        lambda: fields.Radial(2, lambda k: 1 / (k**2 + 1), 10, "uniform"),
        lambda: fields.Anisotropic(2, tilted, 25),
    ],
    ids=["power law", "shell", "uniform", "anisotropic"],
)
def test_any_spectrum_is_sampled_as_calculated(spectrum):
    field = fields.CosNet(spectrum(), width=4)
    for order, at in (2, None), (4, [(0, 1, 2, 3), (0, 0, 1, 1)]):
        found = nnft.measure(field, SQUARE, order, 200_000, at=at)
        assert_within_errors(found, nnft.correlator(field, SQUARE, order, at=at))


def test_an_anisotropic_gaussian_has_its_closed_form():
    covariance = np.linalg.inv([[1 / 4, 1 / 8], [1 / 8, 1 / 4]])
    exact = (
        np.linalg.det(covariance) ** 0.5
        / (2 * np.pi)
        * np.exp(-(SQUARE @ covariance * SQUARE).sum(1) / 2)
    )
    np.testing.assert_allclose(fields.Anisotropic(2, tilted, 25).kernel(SQUARE), exact, 1e-7)


def test_uniform_frequencies_inflate_the_amplitudes():
    spectrum = fields.Radial(2, lambda k: 1 / (k**2 + 1), 10, "uniform")
    ratio = spectrum.moment(np.zeros(2), 2) / spectrum.variance**2
    assert ratio == pytest.approx(case("uniform_frequency")["value"], 1e-8)


def test_many_distances_are_interpolated_accurately():
    r = np.outer(np.linspace(0, 8, 9000), [0.6, 0.8])
    for regulator in "smooth", "sharp":
        kernel = fields.FreeScalar(2, regulator=regulator).spectrum.kernel
        np.testing.assert_allclose(kernel(r)[::500], kernel(r[::500]), rtol=0, atol=1e-9)


@pytest.mark.parametrize("proposal", ["spectrum", "uniform"])
def test_a_spectrum_that_has_changed_since_its_table_is_refused(proposal):
    mass = 1.0
    spectrum = fields.Radial(1, lambda k: 1 / (k**2 + mass**2), 10, proposal)
    assert spectrum.variance == pytest.approx(np.arctan(10) / np.pi)
    mass = 2.0
    with pytest.raises(InputError, match="has changed"):
        spectrum.kernel([0.0])
