import math
from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import nnft
from nnft import fields
from nnft.errors import InputError, NumericalError
from nnft.fields._topological.transition import winding_helicity
from tests.support import assert_within_errors, cases


def case(name):
    return cases("fields", name)[0]


def charges(theta):
    steps = [np.angle(np.exp(1j * (np.roll(theta, -1, axis) - theta))) for axis in (-2, -1)]
    around = steps[0] + np.roll(steps[1], -1, -2) - np.roll(steps[0], -1, -1) - steps[1]
    return np.round(around / (2 * np.pi))


@pytest.mark.parametrize("index", range(2))
def test_villain_matches_its_transfer_matrix(index):
    reference = case("villain_L4")
    run = fields.Villain(4, reference["setting"]["K"][index]).run(600)
    assert_within_errors(run.helicity, reference["value"][index][0])
    assert_within_errors(run.correlator[1], reference["value"][index][1])
    theta, vortices = run.configurations.values()
    assert not vortices.sum((2, 3)).any()
    # The parameters' vortices are mostly those that the angles show.
    assert index or np.sum(vortices * charges(theta)) > 0.4 * np.sum(vortices**2) > 0


def test_xy_matches_its_transfer_matrix():
    reference = case("xy_L4")
    run = fields.XY(4, reference["setting"]["K"]).run(2000)
    assert_within_errors(run.helicity, reference["value"][0], slack=1e-4)
    assert_within_errors(run.correlator[1], reference["value"][1], slack=1e-4)
    theta, vortices = fields.XY(4, 0.4).run().configurations.values()
    np.testing.assert_array_equal(vortices, charges(theta))
    assert vortices.any()
    with pytest.raises(InputError, match="even"):
        fields.XY(5, 1.0)


def test_spin_waves_alone_decay_as_a_power_at_every_stiffness():
    for stiffness in 0.2, 2.0:
        near, far = fields.Villain(512, stiffness).spin_wave_correlator([8, 16])
        assert math.log2(near / far) == pytest.approx(1 / (2 * np.pi * stiffness), 0.01)
    assert winding_helicity(2 / np.pi) == pytest.approx(case("helicity_jump")["value"], 1e-10)


@dataclass
class Kosterlitz:
    """A model that follows the flow dx/d ln L = −(x² + x³/2 + c) exactly, with c = 3(1.3 − K)."""

    size: int
    stiffness: float

    def run(self, steps, seed, warmup):
        x, c, span = 0.3 + self.stiffness - 1.3, 3 * (1.3 - self.stiffness), math.log(self.size / 8)
        for _ in range(2000):
            x = max(x - (x * x * (1 + x / 2) + c) * span / 2000, -2)
        noise = np.random.default_rng(seed).normal(size=(8, steps))
        return SimpleNamespace(history={"helicity": 0.6365082 + 0.3188995 * x + 0.1 * noise})


def test_the_search_finds_a_transition_that_it_was_not_told():
    found = fields.locate_transition(Kosterlitz, atol=4e-4)
    assert_within_errors(found.stiffness, 1.3)
    assert found.stiffness.error <= 4e-4 and found.stiffness.reliable
    assert_within_errors(found.temperature, 1 / 1.3)
    assert 4 * found.stiffness.error < found.systematic < 0.005  # the cubic term matters
    assert str(found.stiffness) in str(found)
    with pytest.raises(NumericalError, match="No transition"):
        fields.locate_transition(Kosterlitz, between=(1.5, 2.0))


def test_the_torus_partition_function_is_self_dual():
    exact = case("torus_partition")["value"]
    for radius in 1.7, 1 / 1.7:
        assert fields.CompactBoson(radius, 0.3 + 1.1j).partition_function() == pytest.approx(
            exact, 1e-12
        )
    found = fields.check_duality(1.7, 0.3 + 1.1j, 100_000)
    assert_within_errors(found.direct.partition_function, exact)
    assert_within_errors(found.dual.partition_function, exact)
    assert found.sum_rule is None
    assert fields.CompactBoson(1).conformal_weights(1, 1) == (1, 0)


def test_windings_sampled_at_both_radii_obey_the_sum_rule():
    exact = case("winding_variance")["value"]
    bosons = [fields.CompactBoson(square**0.5) for square in (2, 0.5)]
    np.testing.assert_allclose([boson.winding_variance() for boson in bosons], exact, 1e-10)
    found = fields.check_duality(2**0.5, samples=100_000)
    assert_within_errors(found.direct.winding_variance, exact[0])
    assert_within_errors(found.dual.winding_variance, exact[1])
    far = fields.check_duality(4.0, samples=100_000)
    assert_within_errors(far.direct.winding_variance, fields.CompactBoson(4.0).winding_variance())
    for result in found, far:
        assert_within_errors(result.sum_rule, 1 / (2 * np.pi))
        assert_within_errors(result.ratio, 1)


def test_the_compact_boson_has_the_torus_propagator():
    tau, x = 0.3 + 1.1j, np.array([[0, 0], [0.1, 0.2], [0.4, 0.3]])
    values = nnft.sample(fields.CompactBoson(20, tau, modes=12), x, 20_000)
    z, n = x[1:] @ [1, tau], np.arange(9)[:, None]
    theta = (
        (-1) ** n * np.exp(1j * np.pi * tau * (n + 0.5) ** 2) * np.sin((2 * n + 1) * np.pi * z)
    ).sum(0)
    green = -np.log(np.abs(theta)) + np.pi * z.imag**2 / tau.imag
    squares = (values[:, 1:] - values[:, :1]) ** 2
    found = nnft.sampling.mean(squares[:, 1] - squares[:, 0])
    assert_within_errors(found, 2 * (green[0] - green[1]), slack=0.02)


def test_the_buscher_rules():
    reference = case("buscher")

    def matrices(record):
        b = Fraction(record["B01"])
        return [[Fraction(g) for g in row] for row in record["G"]], [[0, b], [-b, 0]]

    dual = fields.buscher(*matrices(reference["setting"]))
    assert (dual.metric.tolist(), dual.b_field.tolist()) == matrices(reference["value"])
    root, b = np.random.default_rng(0).normal(size=(2, 3, 3))
    torus = fields.Background(root @ root.T, b - b.T)
    dual = fields.buscher(torus.metric, torus.b_field, 1)
    assert dual.dimension([1, -3, 2], [0, 2, 1]) == pytest.approx(
        torus.dimension([1, 2, 2], [0, -3, 1])
    )
    assert fields.buscher(*dual[:2], 1, dual.dilaton).dilaton == pytest.approx(0)
    with pytest.raises(InputError, match="antisymmetric"):
        fields.buscher(np.eye(2), np.eye(2))


@pytest.mark.parametrize("tau", [0.37 + 0.1j, 3j])
def test_the_oscillators_of_any_torus_are_measured(tau):
    boson = fields.CompactBoson(0.8, tau)
    found = boson.measure_sectors(100_000).partition_function
    assert_within_errors(found, boson.partition_function())
    assert found.error < 0.04 * found.value
    with pytest.raises(InputError, match="lacks oscillators"):
        fields.CompactBoson(0.8, tau, modes=1).measure_sectors()
