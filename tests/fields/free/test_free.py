import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import fields
from nnft.algebra.waves import cos_turns
from nnft.errors import InputError, NoTheoryError, TooLargeError
from tests.support import assert_within_errors, cases, name

SQUARE = np.array([[0, 0], [0.3, 0], [0, 0.4], [0.5, 0.5]])
ALL = [(0, 1, 2, 3)]


def case(name):
    return cases("fields", name)[0]


def scalar(amplitudes=None, width=4):
    return fields.FreeScalar(2, 1.0, 4.0, width, amplitudes)


def test_the_polynomial_cosine(x64):
    turns = np.linspace(-3, 3, 1001)
    np.testing.assert_allclose(jax.jit(cos_turns)(turns), np.cos(2 * np.pi * turns), atol=3e-14)


@pytest.mark.parametrize("index", range(3))
def test_cos_nets_at_finite_width(index):
    field = scalar(["fixed", "rayleigh", "gaussian"][index])
    assert nnft.correlator(field, SQUARE, 4, at=ALL)[0] == pytest.approx(
        case("cosnet_G4c")["value"][index], 1e-8
    )
    for order, at in (2, None), (4, [*ALL, (0, 0, 1, 1)]):
        found = nnft.measure(field, SQUARE, order, 200_000, at=at)
        assert_within_errors(found, nnft.correlator(field, SQUARE, order, at=at))


def test_higher_orders_scale_with_width():
    at = [(0, 0, 0, 1, 2, 3)]
    six = scalar().correlator(SQUARE, 6, at=at)
    found = nnft.measure(scalar(), SQUARE, 6, 10**6, at=at)
    assert_within_errors(found, six)
    assert found.error < 0.2 * abs(six)
    assert scalar(width=12).correlator(SQUARE, 6, at=at) == pytest.approx(six / 9)
    assert scalar().correlator(SQUARE[:1], 4, normalize=True) == pytest.approx(-1.5 / 4)
    assert not scalar().correlator(SQUARE, 3).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fields.Radial(2, lambda k: np.cos(k) * np.exp(-k)), "negative at k"),
        (lambda: fields.Radial(2, lambda k: 1 / (k**2 + 1)), "not integrable at large k"),
        (lambda: fields.Radial(2, lambda k: 1 / k**2, 10), "not integrable at k = 0"),
        (lambda: fields.Radial(1, lambda k: 1 / (k - 1.3) ** 2, 10), "not integrable"),
        (lambda: fields.Radial(1, np.exp), "not integrable"),
        (lambda: fields.Radial(1, lambda k: 0 * k), "zero"),
        (lambda: fields.Radial(1, lambda k: np.sqrt(1 - k)), "NaN"),
        (lambda: fields.Modes([[1.0], [2.0]], [1, -1]), "negative"),
        (lambda: fields.FreeScalar(2, mass=0), "not integrable"),
        (lambda: fields.ModeNet(4, 3, mass=0), "infinite at a mode"),
        (lambda: fields.ModeNet(4, 3, spectrum=lambda k: np.exp(k[:, 0])), "even"),
        (lambda: fields.PowerLawField(2, delta=-1), "delta"),
        (lambda: fields.CosNet(np.exp), "Radial"),
        (lambda: nnft.measure(scalar(), np.zeros((2, 3))), r"\(points, 2\)"),
        (lambda: fields.LatticeNet(4).correlator([[0.5]]), "whole numbers"),
    ],
)
def test_bad_fields_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("case", cases("fields", "gauss_net", "erf_net", "relu_net"), ids=name)
def test_shallow_nets(case):
    net = fields.ShallowNet(case["name"].removesuffix("_net"), 2, 3, sigma_w=1.0, sigma_b=0.5)
    x = case["setting"]["points"]
    two, four = case["value"]
    assert nnft.correlator(net, x)[0, 1] == pytest.approx(two, abs=1e-9)
    assert_within_errors(nnft.measure(net, x, 4, 200_000, at=ALL), four)
    rough = case["name"] == "relu_net"  # its reference is rounded
    assert nnft.correlator(net, x, 4, at=ALL)[0] == pytest.approx(four, abs=1e-4 if rough else 1e-6)
    if rough:
        assert_within_errors(nnft.measure(net, x, 2, 50_000, estimator="plain")[0, 1], two)
        with pytest.raises(NoTheoryError):
            nnft.correlator(net, x, 6)


def test_a_users_own_network():
    def init(key):
        k, c = jax.random.split(key)
        return {"k": jax.random.normal(k, (2,)), "c": jax.random.uniform(c, maxval=2 * jnp.pi)}

    field = fields.NetworkField(
        lambda p, x: 2**0.5 * jnp.cos(p["k"] @ x + p["c"]), init, 2, width=3
    )
    squares = ((SQUARE[:, None] - SQUARE) ** 2).sum(-1)
    assert_within_errors(nnft.measure(field, SQUARE, 2, 20_000), np.exp(-squares / 2))
    assert_within_errors(nnft.measure(field, SQUARE, 4, 20_000)[0, 0, 0, 0], -1.5 / 3)
    with pytest.raises(NoTheoryError, match="measure"):
        nnft.correlator(field, SQUARE)
    with pytest.raises(InputError, match="real number"):
        fields.NetworkField(lambda p, x: jnp.outer(x, x), init, 2)


def test_the_generating_functional():
    reference = case("cosnet_Z")
    source = reference["setting"]["source_weights"]
    exact = fields.generating_functional(scalar(), SQUARE, source)
    assert exact == pytest.approx(reference["value"], abs=reference["tolerance"]["abs"])
    assert fields.generating_functional(scalar(width=10**9), SQUARE, source) == pytest.approx(
        1.311675, 1e-6
    )
    assert_within_errors(fields.measure_generating_functional(scalar(), SQUARE, source), exact)
    gaussian = scalar("gaussian")
    found = fields.measure_generating_functional(gaussian, SQUARE, source, estimator="plain")
    assert_within_errors(found, fields.generating_functional(gaussian, SQUARE, source))


@pytest.mark.parametrize("shape", [(9, 1, 6)])
def test_the_grid_path_draws_the_same_networks(shape):
    dim = len(shape)
    field = fields.FreeScalar(dim, width=16, components=2)
    spacing, origin = [0.3, 0.05, 2.0][:dim], [1.0, -2.0, 0.5][:dim]
    x = origin + spacing * np.indices(shape).reshape(dim, -1).T
    grid = field.on_grid(shape, spacing, 3, seed=5, origin=origin)
    direct = nnft.sample(field, x, 3, seed=5)
    np.testing.assert_allclose(grid.reshape(direct.shape), direct, rtol=0, atol=1e-8)
    with pytest.raises(TooLargeError):
        field.on_grid(round(2e7 ** (1 / dim)), memory="100MB")


def test_a_symmetry_is_confirmed_or_refuted():
    def turn(x):
        return x @ [[0.6, 0.8], [-0.8, 0.6]] + 0.4

    kept = fields.check_symmetry(scalar(), SQUARE[:3], turn, samples=20_000)
    broken = fields.check_symmetry(scalar(), SQUARE[:3], lambda x: 1.3 * x, samples=20_000)
    assert (kept.holds, broken.holds) == (True, False)
    assert "Broken" in str(broken) and broken.deviation > broken.threshold > 4
