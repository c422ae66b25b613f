"""Operator products against matrix algebras."""

import itertools

import numpy as np
import pytest

from nnft import worldsheet as ws


def nonzero(poles):
    return {n: operator for n, operator in poles.items() if operator != 0}


@pytest.mark.parametrize(("algebra", "level"), [("su2", 1), ("su2", 3), ("su2", -3.5), ("su3", 1)])
def test_currents_obey_the_algebra_of_their_matrices(algebra, level):
    model = ws.WZW(algebra, level)
    currents, matrices = model.currents.values(), np.array(list(model.matrices.values()))
    basis = np.linalg.pinv(matrices.reshape(len(matrices), -1).T)
    for (a, x), (b, y) in itertools.product(zip(currents, matrices, strict=True), repeat=2):
        bracket = np.round(basis @ (x @ y - y @ x).ravel())
        simple = sum(c * current for c, current in zip(bracket, currents, strict=True))
        assert ws.ope(a, b) == nonzero({2: level * np.trace(x @ y), 1: simple})
    stress, c = model.stress_tensor, len(matrices) * level / (level + matrices.shape[1])
    assert ws.ope(stress, stress) == {4: c / 2, 2: 2 * stress, 1: stress.d()}
    for current in currents:
        assert ws.ope(stress, current) == {2: current, 1: current.d()}


def test_sugawara_tensor_and_primaries():
    model = ws.WZW("su2", 3)
    phi, pair, field = model.bosons[0].phi, model.ghosts[0], model.primary(1.5)
    free = -(phi.d() ** 2) / 2 - 1j / 10**0.5 * phi.d(2) - pair.beta * pair.gamma.d()
    assert model.stress_tensor == free
    assert ws.ope(free, field) == {2: 1.5 * 2.5 / 5 * field, 1: field.d()}
    assert ws.ope(model.currents["h"], field) == {1: 3 * field}


@pytest.mark.parametrize(("sector", "c"), [("matter", 6), ("ghosts", -15)])
def test_super_virasoro(sector, c):
    part = getattr(ws.String("super", 4), sector)
    stress, current = part.stress_tensor, part.supercurrent
    assert ws.ope(stress, current) == {2: 1.5 * current, 1: current.d()}
    assert ws.ope(current, current) == {3: 2 * c / 3, 1: 2 * stress}


def test_fermions_anticommute_and_operators_print():
    pair = ws.BC()
    assert pair.b * pair.c == -pair.c * pair.b != 0
    assert pair.b * pair.b == 0
    assert repr(pair.stress_tensor) == "-1 ∂b c + -2 b ∂c"


def test_momenta_in_minkowski_space():
    p = np.array([[1, 2, 0], [1, -2, 0], [-1, 0, 2], [-1, 0, -2]]) / 4
    assert ws.mandelstam(p) == (0.25, -0.5, -0.5)
    boson, z = ws.FreeBoson(signature=(-1, 1, 1)), [0, 1, 3, 2j]
    found = ws.correlator(*(boson.vertex(k)(x) for k, x in zip(p, z, strict=True)), samples=100)
    products = p * [-1, 1, 1] @ p.T
    pairs = itertools.combinations(range(4), 2)
    wanted = np.prod([abs(z[i] - z[j]) ** (2 * products[i, j]) for i, j in pairs])
    assert abs(found.value - wanted) < 4 * found.error < wanted / 20
