"""Default networks give the continuum's values, at any distance and charge."""

import numpy as np
import pytest
from scipy import special

from nnft import worldsheet as ws
from nnft.errors import InputError
from nnft.worldsheet._networks.neurons import Neurons
from tests.support import assert_within_errors

BOSON, PSI = ws.FreeBoson(), ws.Majorana().psi
V, T, PHI = BOSON.vertex, BOSON.stress_tensor, ws.FreeBoson(ir=100).phi
CASES = {
    "large charges": (V(2)(2) * V(-2)(0), 2.0**-8),
    "close charges": (V(1)(0.1) * V(-1)(0), 100),
    "distant charges": (V(1)(60) * V(-1)(0), 60.0**-2),
    "four charges": (V(1)(0) * V(-1)(1) * V(1)(3j) * V(-1)(4), 9 * 9 / (16 * 10 * 25)),
    "close stress tensors": (T(0.1) * T(0), 1e4 / 2),
    "distant fermions": (PSI(80) * PSI(0), 1 / 80),
    "close bosons": (PHI(0.1) * PHI(0), np.log(1e6) - np.euler_gamma),
}


@pytest.mark.parametrize("name", CASES)
def test_correlators_have_their_continuum_values(name):
    product, expected = CASES[name]
    found = ws.correlator(product)
    assert_within_errors(found, expected)
    assert found.reliable and found.error < 0.03 * expected
    assert ws.correlator(product, estimator="quadrature").value == pytest.approx(expected, 1e-4)


def test_high_derivatives_and_split_points_by_quadrature():
    third = BOSON.phi.d(3)
    found = ws.correlator(third(1), third(0), estimator="quadrature")
    assert found.value == pytest.approx(-120, 2e-4)
    assert ws.WZW("su2", 3).sugawara_central_charge(samples=4).value == pytest.approx(1.8, 1e-3)


def test_a_network_that_is_given_in_full_is_left_alone():
    narrow = ws.FreeBoson(4096, 0.3, 100)
    found = ws.correlator(narrow.vertex(2)(2), narrow.vertex(-2)(0))
    assert found.networks == (Neurons("iid", 4096, 0.3, 100),)
    assert found.value * 2**8 > 1.1


def test_the_cutoffs_of_amplitudes_follow_their_points():
    found = ws.veneziano(-3, -3, last_point=10, samples=256)
    assert found.regulated == pytest.approx(special.beta(2, 2), 1e-3)
    block = ws.WZW("su2", 1).kz_block(0.001, samples=256)
    assert block.regulated == pytest.approx(block.exact, 2e-3)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: ws.correlator(V(9)(1), V(-9)(0)), "finite-width bias"),
        (lambda: ws.correlator(BOSON.phi(50), BOSON.phi(0)), "`ir` of 1000"),
        (lambda: ws.correlator(T([1e-3, 10]), T(0), estimator="quadrature"), "too many rings"),
        (lambda: ws.veneziano(-1.1, -2), "below the shortest cutoff"),
    ],
)
def test_what_no_default_reaches_is_refused(call, reason):
    with pytest.raises(InputError, match=reason):
        call()
