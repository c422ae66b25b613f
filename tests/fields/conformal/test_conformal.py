import math
import operator
from fractions import Fraction

import jax
import numpy as np
import pytest

import nnft
from nnft import fields
from nnft.algebra.combinatorics.joint_cumulants import gaussian_moments
from nnft.algebra.combinatorics.partitions import pairings
from nnft.errors import InputError, NoTheoryError, NumericalError
from tests.support import assert_within_errors, cases, name

X = np.array([[0, 0, 0], [1, 0, 0], [0, 0.8, 0.3], [-0.6, 0.2, 0.9]])
U, V = fields.cross_ratios(X)


def case(name):
    return cases("fields", name)[0]


def assert_measures(field, x, exact, samples=100_000, **options):
    found = field.measure_moment(x, samples, **options)
    assert_within_errors(found.real, np.real(exact))
    assert_within_errors(found.imag, np.imag(exact))
    assert found.real.error < 0.15 * abs(exact)


def test_gaussian_moments_are_wick_sums():
    root = np.random.default_rng(0).normal(size=(3, 3))
    covariance, factors = root @ root.T, [0, 0, 0, 1, 2, 2, 2, 2]
    wick = sum(math.prod(covariance[factors[i], factors[j]] for i, j in p) for p in pairings(8))
    assert gaussian_moments(covariance)((3, 1, 4)) == pytest.approx(wick)


@pytest.mark.parametrize("index", range(4))
def test_four_point_functions(index):
    node = fields.ConformalNode(3, -1 - index // 2, ["gaussian", "sphere"][index % 2])
    exact = case("cft_four_point")["value"][index]
    assert node.moment(X) == pytest.approx(exact, 1e-8)
    assert node.g(U, V) == pytest.approx(exact / node.moment(X[:2]) / node.moment(X[2:]))
    if index in (1, 2):
        assert_measures(node, X, exact)


def test_connected_correlators_are_measured_as_calculated():
    node = fields.ConformalNode(3, -2)
    np.testing.assert_allclose(
        [node.moment(X[:2]), node.moment(X[:3])], case("cft_two_three")["value"]
    )
    assert_within_errors(nnft.measure(node, X, 3, 50_000), nnft.correlator(node, X, 3))
    assert_within_errors(node.measure(X, 3, 50_000, part="imag"), 0)
    found = nnft.measure(node, X, 2, at=[(0, 1)], rtol=0.01, estimator="plain")
    assert_within_errors(found, 0.5)
    assert found.error <= 0.01 * found.value and found.estimator == "plain"
    assert node.mixed_moment(X[:2], [-1, -3]) == 0


def test_crossing():
    for field in (node := fields.ConformalNode(4, -3)), node * node, node.sum(5, "gaussian"):
        assert field.g(0.3, 0.6) == pytest.approx(field.g(0.5, 1 / 0.6))
        assert field.g(0.3, 0.6) == pytest.approx(0.5**field.delta * field.g(0.6, 0.3))


@pytest.mark.parametrize("case", cases("fields", "cft_ope"), ids=name)
def test_ope_coefficients_rebuild_the_correlator(case):
    dim, n = case["setting"]["D"], case["setting"]["n"]
    assert fields.ConformalNode(dim, -n).ope_coefficients(exact=True) == list(
        map(Fraction, case["value"])
    )
    for density in "gaussian", "sphere":
        node = fields.ConformalNode(dim, -n, density)
        blocks = [fields.conformal_block(dim, -2 * j, U, V) for j in range(n + 1)]
        assert node.ope_coefficients() @ blocks == pytest.approx(node.g(U, V))
    assert node.ope_coefficients()[0] == 1


def test_sums_and_products():
    one, two = fields.ConformalNode(3, -1), fields.ConformalNode(3, -2)
    for field, reference in (two.sum(4), "cft_sum"), (one * one, "cft_product"):
        assert field.g(U, V) == pytest.approx(case(reference)["value"], 1e-8)
        assert field.moment(X) == pytest.approx(
            field.g(U, V) * field.moment(X[:2]) * field.moment(X[2:])
        )
    for field in one.sum(3, "gaussian"), one * one:
        assert_within_errors(field.measure_g(X, 200_000), field.g(U, V))
    free = two.sum(math.inf)
    assert free.g(U, V) == pytest.approx(1 + U**-2 + (V / U) ** 2)
    assert not free.correlator(X, 4).any()
    with pytest.raises(InputError, match="cannot be sampled"):
        free.measure(X)


@pytest.mark.parametrize("dim", [2, 4])
def test_the_large_width_limit_is_a_sum_of_blocks(dim):
    u, v = np.array([0.02, 0.04, 0.03]), np.array([0.9, 0.64, 0.6875])
    total = sum(
        fields.free_ope_coefficient(dim, 1.3, n, spin)
        * fields.conformal_block(dim, 2.6 + 2 * n + spin, u, v, spin)
        for n in range(8)
        for spin in range(0, 16, 2)
    )
    np.testing.assert_allclose(total, u**1.3 + (u / v) ** 1.3, 1e-8)


def test_free_ope_coefficients_are_exact():
    reference = case("gff_ope")
    found = [fields.free_ope_coefficient(4, 2, n, spin) for n, spin in reference["setting"]["n_l"]]
    assert found == list(map(Fraction, reference["value"]))


def test_the_scalar_series_solves_the_casimir_equation():
    dim, delta, z, bar, h = 3, 1.4, 0.2, 0.45, 1e-4
    steps = h * np.array([-1, 0, 1])
    a, b = z + steps[:, None], bar + steps
    g = fields.conformal_block(dim, delta, a * b, (1 - a) * (1 - b))
    casimir = 0
    for x, other, line in (z, bar, g[:, 1]), (bar, z, g[1]):
        slope, bend = (line[2] - line[0]) / (2 * h), np.diff(line, 2)[0] / h**2
        casimir += (
            x**2 * ((1 - x) * bend - slope) + (dim - 2) * z * bar / (x - other) * (1 - x) * slope
        )
    assert casimir == pytest.approx(delta * (delta - dim) / 2 * g[1, 1], 1e-5)
    with pytest.raises(NumericalError, match="converge"):
        fields.conformal_block(3, 1.4, 9.0, 1.0)
    with pytest.raises(NoTheoryError):
        fields.conformal_block(3, 4.0, 0.1, 0.9, spin=2)


def test_analytic_continuation():
    reference = case("dbar")
    found = [fields.dbar(*row) for row in reference["setting"]["Delta_u_v"]]
    np.testing.assert_allclose(found, reference["value"], 1e-9)
    assert fields.dbar(0.3, 0.2, 0.7) == pytest.approx(0.2**-0.3 * fields.dbar(0.3, 5, 3.5), 1e-8)
    assert fields.continued_four_point(1.2, X) == pytest.approx(
        fields.continued_four_point(1.2, X[[2, 1, 0, 3]])
    )
    near = fields.continued_three_point([-2 + 1e-7] * 3, X[:3])
    # Each node's constant is 2, because X·Y is −|x − y|²/2.
    assert near / 2**3 == pytest.approx(4 * fields.ConformalNode(3, -2).moment(X[:3]), 1e-5)


@pytest.mark.parametrize(
    ("delta", "reason"), [(1, "PowerLawField"), (-0.5, "branch cut"), (0, "delta")]
)
def test_other_dimensions_are_refused_with_the_reason(delta, reason):
    with pytest.raises(InputError, match=reason):
        fields.ConformalNode(3, delta)


def test_a_defect():
    reference = case("defect")
    x = np.array(reference["setting"]["points"])
    two, three = (fields.DefectNode(3, 1, delta, 1.0, 2.0) for delta in (-2, -3))
    np.testing.assert_allclose(
        [two.moment(x[:1]), two.moment(x), three.moment(x)], reference["value"]
    )
    assert_within_errors(nnft.measure(two, x, 2, 100_000), nnft.correlator(two, x, 2))
    assert fields.DefectNode(3, 1, -2, 1, 1).moment(X) == pytest.approx(
        fields.ConformalNode(3, -2).moment(X)
    )
    expected = {(-2, 0): 0.5, (-1, 1): -4, (0, 2): 8, (0, 0): 1 + 2 / 3 + 4}
    assert two.expansion() == pytest.approx(expected)


@pytest.mark.parametrize(("defect_dim", "delta"), [(0, -3), (1, -5), (2, -4)])
def test_the_defect_expansion_rebuilds_the_correlator(defect_dim, delta):
    node, x = fields.DefectNode(3, defect_dim, delta, 0.7, 1.9), X[2:]
    total = sum(weight * node.block(*term, x) for term, weight in node.expansion().items())
    size = np.linalg.norm(x[:, defect_dim:], axis=1).prod()
    assert total * size**-delta == pytest.approx(node.moment(x))


@pytest.mark.parametrize("spin", [1, 2, 3])
def test_spinning_nodes(spin):
    node = fields.SpinningNode(3, spin)
    z = np.array([[1, 1j, 0], [0.6, 1j, 0.8], [0, 1, -1j], [1j, 0, 1]])
    rows, r = node.inputs(X, z), X[1] - X[2]
    structure = -(r @ r) / 2 * (z[1] @ z[2]) + (r @ z[1]) * (r @ z[2])
    exact = math.factorial(spin) * math.factorial(spin + 1) * structure**spin
    assert node.moment(rows[1:3]) == pytest.approx(exact)
    point, polarisation = node.vectors(rows)
    normals = np.random.default_rng(0).normal(size=10)
    moved = node.from_vectors(normals, point, polarisation + 0.7 * point)
    np.testing.assert_allclose(moved, node.value(normals, rows))
    if spin == 1:
        assert_measures(node, rows, node.moment(rows))
        with pytest.raises(InputError, match="null"):
            node.inputs(X, np.ones((4, 3)))


def test_sampled_nodes_are_covariant_under_inversion():
    x = X[2:]
    squares = (x**2).sum(1)
    node, invert = fields.ConformalNode(3, -1), lambda x: x / squares[:, None]
    for factor, holds in (squares, True), (np.ones(2), False):
        act = jax.tree_util.Partial(operator.mul, factor)
        assert fields.check_symmetry(node, x, invert, act, order=2).holds is holds
