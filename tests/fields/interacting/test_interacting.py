import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import coo_array, csgraph

import nnft
from nnft import fields
from nnft.errors import InputError, NoTheoryError, NumericalError
from nnft.fields._interacting.clusters import label_clusters
from tests.support import assert_within_errors, cases, name

ORIGIN = [[0.0]]


def case(name):
    return cases("fields", name)[0]


def circle(amplitudes, width, coupling):
    modes = fields.ModeNet(16, 32)
    if amplitudes is None:
        return fields.Interacting(modes, fields.Quartic(coupling))
    net = fields.CosNet(modes.spectrum, width, amplitudes)
    return fields.Interacting(net, fields.Quartic(coupling), fields.Box(16, 129, periodic=True))


@pytest.mark.parametrize("case", cases("fields", "oscillator_lambda"), ids=name)
def test_the_oscillator(case):
    oscillator = fields.Oscillator(1, case["setting"]["lambda"], 4, modes=16)
    exact = oscillator.exact()
    np.testing.assert_allclose(
        [exact.energies[0], exact.gap, *exact.propagator([0, 1, 2])], case["value"], 1e-10
    )
    run = oscillator.run(1000)
    assert_within_errors(run.correlator, exact.propagator(oscillator.separations))
    assert_within_errors(run.gap, exact.gap)
    assert run.phi2.error < 0.003 * run.phi2.value and run.gap.error < 0.02 * exact.gap


def test_dropped_modes_matter():
    run = fields.Oscillator(1, 24, 4, modes=16, tail=False).run(1000)
    assert_within_errors(run.phi2, case("oscillator_no_tail")["value"], slack=4e-4)
    assert run.phi2.value < 0.25733 - 10 * run.phi2.error


def test_first_order():
    oscillator = fields.Oscillator(1, 1, 4)
    for order, reference in zip((2, 4), cases("fields", "oscillator_first"), strict=True):
        assert oscillator.first_order(ORIGIN, order).item() == pytest.approx(
            reference["value"], 1e-6
        )
    weak, x = fields.Oscillator(1, 1e-5, 4), [[0.0], [1.3]]
    change = weak.exact().propagator(1.3) - weak.free_propagator(1.3)
    assert weak.first_order(x)[0, 1] == pytest.approx(change, 1e-4)
    theories = [("fixed", 8), ("fixed", 32), ("rayleigh", 8), ("rayleigh", 32), (None, None)]
    found = [circle(*theory, 1.0).first_order(ORIGIN).item() for theory in theories]
    np.testing.assert_allclose(found, case("finite_width_first")["value"], 1e-8)


def test_first_order_has_the_o_n_tadpole():
    scalar, triplet = (
        fields.LatticePhi4((4, 4), 0.5, 0.1, n).first_order([[0, 0]]) for n in (1, 3)
    )
    assert triplet == pytest.approx(scalar * 5 / 3)
    ordered = fields.LatticePhi4.normal_ordered((4, 4), 0.5, 0.1, 3)
    rest = fields.Quartic(0.1, ordered.mass2 - 0.5)
    change = fields.Interacting(fields.LatticeNet((4, 4), 0.5, 3), rest).first_order([[0, 0]])
    assert change == pytest.approx(0, abs=1e-14)


def test_reweighting_reports_its_effective_size_and_refuses_to_collapse():
    reference = case("reweighting_ess")
    for beta, share in zip(reference["setting"]["beta"], reference["value"], strict=True):
        once, twice = (
            fields.Oscillator(1, c, beta).exact().log_partition_function for c in (24, 48)
        )
        assert np.exp(2 * once - twice) == pytest.approx(share, 1e-6)
    oscillator = fields.Oscillator(1, 24, 4, modes=16)
    found = oscillator.reweight(50_000)
    assert found.effective_samples / 50_000 == pytest.approx(reference["value"][0], 0.1)
    assert_within_errors(found.phi2, oscillator.exact().propagator(0))
    with pytest.raises(NumericalError, match="collapsed"):
        fields.Oscillator(1, 24, 64, modes=16).reweight(20_000)


def test_random_frequencies_bias_the_theory():
    theory, expected = circle("rayleigh", 8, 2.4), case("finite_width_bias")["value"][2]
    assert_within_errors(theory.reweight(20_000).phi2, expected, slack=5e-4)


def test_a_small_lattice_matches_its_transfer_matrix():
    lattice = fields.LatticePhi4((3, 3), -0.5, 6)

    run = lattice.run(4500, observables={"virial": lattice.virial}, clusters=True, keep=3)
    for found, exact in zip(
        (run.phi2, run.chi, run.virial), [*case("phi4_2d_L3")["value"], 1], strict=True
    ):
        assert_within_errors(found, exact)
    assert run.configurations["phi"].shape == (64, 3, 3, 3)


def test_an_o_n_lattice_in_four_dimensions_with_any_potential():
    def potential(phi):
        return jnp.cosh(jnp.sqrt(1e-9 + (phi**2).sum(-1))) / 4

    theory = fields.Interacting(fields.LatticeNet((2, 1, 3, 2), 1.0, components=2), potential)
    x = np.array([[0, 0, 0, 0], [1, 0, 1, 0]])
    chain = nnft.measure(theory, x, 2, 40_000)
    assert_within_errors(chain - nnft.measure(theory, x, 2, 40_000, seed=1, method="reweight"), 0)
    assert theory.field.correlator(x)[0, 0] - chain.value[0, 0] > 10 * chain.error[0, 0]


def test_a_users_network_and_density_under_a_potential():
    def init(key):
        return {"a": 2 + 0.5 * jax.random.logistic(key)}

    def density(p):
        return -2 * jnp.logaddexp(p["a"] - 2, 2 - p["a"])

    def apply(p, x):
        return p["a"] * x[0]

    theory = fields.Interacting(
        fields.NetworkField(apply, init, 1, log_density=density),
        fields.Quartic(12.0),
        fields.Box(1, 3),
    )
    a = np.linspace(-10, 10, 2001)
    exact = np.average(a**2 / 3, weights=np.exp(-(a**4) / 10) / np.cosh(a - 2) ** 2)
    assert_within_errors(theory.run(500).phi2, exact)
    with pytest.raises(InputError, match="log_density"):
        fields.Interacting(
            fields.NetworkField(apply, init, 1), theory.potential, theory.region
        ).run()


def test_clusters_are_the_connected_components():
    bonds = np.random.default_rng(0).random((2, 24, 17)) < 0.5
    sites = np.arange(24 * 17).reshape(24, 17)
    ends = np.hstack([[sites[b], np.roll(sites, -1, axis)[b]] for axis, b in enumerate(bonds)])
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (sites.size,) * 2)
    expected, found = (
        csgraph.connected_components(graph, False)[1],
        np.array(jax.jit(label_clusters)(bonds)),
    )
    np.testing.assert_array_equal(found[:, None] == found, expected[:, None] == expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fields.LatticePhi4((4, 4), 1.0, -0.1), "unbounded below"),
        (lambda: fields.Oscillator(coupling=-1), "unbounded below"),
        (lambda: fields.LatticePhi4((4, 4), -0.1, 0), "unbounded below"),
        (lambda: fields.LatticePhi4((4, 4), 0, 0), "flat"),
        (lambda: fields.Interacting(fields.ModeNet(4, 2), lambda phi: 1e-3 * phi**3), "unbounded"),
        (lambda: fields.Interacting(fields.ModeNet(4, 2), lambda phi: -np.exp(phi)), "unbounded"),
        (lambda: fields.Interacting(fields.ModeNet(4, 2), np.sqrt), "NaN"),
        (lambda: fields.Interacting(fields.ModeNet(4, 2), np.sum), "each point"),
        (lambda: fields.Interacting(fields.FreeScalar(1), np.cos), "finite region"),
        (lambda: fields.Interacting(fields.FreeScalar(2), np.cos, fields.Box(1, 4)), "2 side"),
        (lambda: fields.Oscillator().run(clusters=True), "need a lattice"),
        (lambda: nnft.sample(fields.Oscillator(), ORIGIN), "no independent draws"),
    ],
)
def test_theories_that_do_not_exist_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_there_is_no_exact_interacting_correlator():
    with pytest.raises(NoTheoryError, match="first_order"):
        fields.Oscillator().correlator(ORIGIN)


def test_free_o_n_has_no_binder_cumulant_and_chi_sums_its_correlator():
    run = fields.LatticePhi4(4, 0.5, 0.0, components=3).run()
    assert_within_errors(run.binder, 0)
    assert_within_errors(run.chi, 1 / 0.5)
    assert run.binder.error < 0.02
    assert run.chi.value == pytest.approx(run.correlator.value @ [1, 2, 1])
    assert run.chi.value == pytest.approx(run.history["chi"].mean())
