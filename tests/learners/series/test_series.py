"""Radii, sums and the algebra of series, against direct evaluation."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from nnft import learners
from nnft.algebra.combinatorics.cumulants import cumulants_from_moments
from nnft.errors import NumericalError, TooLargeError
from nnft.learners import Learner, Volterra
from nnft.learners._series.entropy import Entropy
from tests.learners.support import V, Y, random_series


def test_radii_and_poles():
    orders = np.arange(13)
    softplus = np.append(0, special.bernoulli(12)[1:] * (2.0 ** orders[1:] - 1) / orders[1:])
    softplus /= special.factorial(orders)
    assert learners.convergence_radius(softplus).pole == pytest.approx(np.pi, rel=0.1)
    assert learners.convergence_radius(4.0**orders).pole == pytest.approx(0.25)
    assert learners.convergence_radius([0, 1, 1, 0, 0]).pole == np.inf
    assert learners.pade(4.0**orders, -3) == pytest.approx(1 / 13)
    with pytest.raises(NumericalError, match="pole between"):
        learners.pade(4.0**orders, 1)
    both = np.column_stack([4.0**orders, (-4.0) ** orders])
    assert learners.pade(both, 1, poles="mask").tolist() == [None, pytest.approx(0.2)]
    with pytest.raises(NumericalError, match="converges only"):
        Volterra.from_tensors(special.factorial(orders))(1.5)


def test_oversized_requests_name_their_size():
    with pytest.raises(TooLargeError, match=r"order 4 in 1,000 labels has [\d,]+ entries"):
        learners.volterra(Learner(jnp.tanh), np.zeros(1000), 4)
    with pytest.raises(TooLargeError, match="80 GB"):
        learners.hat_matrices(Learner(jnp.tanh), np.zeros(100_000))


def test_composition_inversion_and_the_lift():
    a, b, c = (random_series(seed).centred() for seed in range(3))
    np.testing.assert_allclose(
        c.after(b).after(a).coefficients, c.after(b.after(a)).coefficients, atol=1e-10
    )
    y = 1e-3 * V[:2]
    np.testing.assert_allclose(b.after(a).polynomial(y), b.polynomial(a.polynomial(y)), atol=1e-13)
    identity = a.inverse().after(a).coefficients
    np.testing.assert_allclose(identity, np.eye(len(identity), 2, -1), atol=1e-8)
    lifts = [learners.carleman(series) for series in (b.after(a), b, a)]
    np.testing.assert_allclose(lifts[0], lifts[1] @ lifts[2], atol=1e-10)
    inner, outer = Volterra.from_tensors([0, 1, 2, 0]), Volterra.from_tensors([0, 0, 2, 0])
    assert outer.after(inner).tensor(3) == 12  # not 8
    with pytest.raises(NumericalError, match="not invertible"):
        outer.inverse()
    # The constant term is lost from F(g∘f) = F(g)F(f) by truncation, unless it is centred away.
    shift = learners.carleman(Volterra.from_tensors([1, 1, 0]))
    assert np.tril(shift, -1).any()
    moments = Volterra.from_tensors([1, 0.5, 2, 3])
    expected = cumulants_from_moments([0.5, 2, 3])
    assert [moments.log().tensor(n).item() for n in (1, 2, 3)] == pytest.approx(expected)


def test_tensors_norms_and_capacity_tensors():
    series = random_series(0, labels=3)
    whole = series.tensor(3)
    assert series.norm(3) == pytest.approx(np.linalg.norm(whole))
    np.testing.assert_allclose(series.divergence().tensor(2)[0], np.einsum("iijk->jk", whole))
    np.testing.assert_allclose(series.along(V)[3], whole @ V @ V @ V / 6)
    found = learners.entropy(series, 3, radius=2.0)
    axes = np.linalg.svd(whole.reshape(3, -1), compute_uv=False) * 8 / 6
    np.testing.assert_allclose(found.semi_axes, axes)
    assert np.linalg.norm(series.along(2 * V / np.linalg.norm(V))[3]) <= axes[0]
    low, high = Entropy(np.array([1.0]), 1).bounds(0.01)
    assert low <= math.log(100) <= high  # an interval of length 2 takes 100 balls
    assert found.rademacher < found.dudley


def test_fock_space():
    fock, series = learners.Fock(2, 4), random_series(1)
    up, down, below_top = fock.creation(0), fock.annihilation(0), fock.basis.degrees < 4
    commutator = (down @ up - up @ down).toarray()
    np.testing.assert_allclose(commutator[below_top], np.eye(15)[below_top], atol=1e-14)
    assert commutator[-1, -1] != 1
    state = fock.coherent(Y[:2])
    np.testing.assert_allclose((down @ state)[below_top], Y[0] * state[below_top])
    assert state @ fock.coherent([0.1, 0.1]) == pytest.approx(math.exp(-0.03))
    np.testing.assert_allclose(fock.bra(series) @ state, series.polynomial(Y[:2]))
