"""Taylor mode at and near removable singularities, against contour integrals around them."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from scipy import special

from nnft import learners
from nnft.errors import NumericalError
from nnft.tracing.taylor.expansion import taylor

ORDER = 4
PLACES = np.array([0, 1e-100, -1e-9, 1e-4, -0.02, 0.3])

pytestmark = pytest.mark.usefixtures("x64")


def expanded(function, order=ORDER):
    """Along the curve x + t + t²/4 from each place, shape (order + 1, places)."""
    curve = [np.ones_like(PLACES) * c for c in (1, 0.25, 0, 0)][:order]
    return np.array(jax.jit(lambda x: taylor(function, [x, *curve]).terms)(PLACES))


def contour(function, order=ORDER, radius=0.5):
    t = radius * np.exp(2j * np.pi * np.arange(128) / 128)[:, None]
    modes = np.fft.fft(function(PLACES + t + t**2 / 4), axis=0).real / 128
    return modes[: order + 1] / radius ** np.c_[: order + 1]


def guarded(x):
    return jnp.where(x == 0, 1, jnp.sin(x) / jnp.where(x == 0, 1, x))


CASES = {
    "whole powers": (
        lambda x: (x[:, None] ** jnp.array([1, 2, 3])).sum(1),
        lambda x: x + x**2 + x**3,
    ),
    "float powers": (lambda x: (x[:, None] ** jnp.arange(3.0)).sum(1), lambda x: 1 + x + x**2),
    "sinc": (jnp.sinc, np.sinc),
    "guarded": (guarded, lambda x: np.sin(x) / x),
    "a needless guard": (lambda x: jnp.where(x == 0, 1, jnp.exp(x)), np.exp),
    "a guard by inequality": (lambda x: jnp.where(x != 0, jnp.sin(x), 0), np.sin),
    "a branch": (
        lambda x: lax.map(lambda u: lax.cond(u == 0, jnp.cos, lambda u: jnp.sin(u) / u, u), x),
        lambda x: np.sin(x) / x,
    ),
    "piecewise": (lambda x: jnp.piecewise(x, [x == 0], [1.0, jnp.exp]), np.exp),
    "a mask": (lambda x: (x != 0) * jnp.sin(x), np.sin),
    "one of two tests": (lambda x: jnp.where((x == 0) | (x > 9), 1, jnp.exp(x)), np.exp),
    "two sides that move": (lambda x: jnp.where(x == 2 * x, 0, jnp.sin(x)), np.sin),
    "expm1": (lambda x: x / jnp.expm1(3 * x), lambda x: x / np.expm1(3 * x)),
    "double zero": (lambda x: (1 - jnp.cos(x)) / x**2, lambda x: (1 - np.cos(x)) / x**2),
    "zero at one": (lambda x: (lambda q: (1 - q**3) / (1 - q))(1 + x), lambda x: 3 + 3 * x + x**2),
    "squared norm": (
        lambda x: jnp.linalg.norm(jnp.stack([x, 2 * x]), axis=0) ** 2 + jnp.abs(1j * x) ** 2,
        lambda x: 6 * x**2,
    ),
    "roots": (lambda x: jnp.sqrt(x**4) + jnp.cbrt(x**3), lambda x: x**2 + x),
    "hypot at a tie": (lambda x: jnp.hypot(1 + x, 1), lambda x: np.sqrt(1 + (1 + x) ** 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_removable_singularities_are_removed(name):
    function, analytic = CASES[name]
    np.testing.assert_allclose(expanded(function), contour(analytic), atol=1e-11)


@pytest.mark.filterwarnings("ignore::nnft.errors.SlowSeriesWarning")
def test_a_bessel_function_near_zero():
    found = expanded(jax.scipy.special.i1, 3)
    np.testing.assert_allclose(found, contour(lambda x: special.iv(1, x), 3), atol=1e-11)


@pytest.mark.filterwarnings("ignore::nnft.errors.SlowSeriesWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda u: jnp.where(u == 0, 0, u * jnp.log(u)),
        lambda u: jnp.where(u == 0, 5, jnp.exp(u)),
        lambda u: lax.cond(u[0] == 0, lambda u: u + 5, jnp.exp, u),
        lambda u: jnp.sin(u) / (u + (u == 0)),
        lambda u: jnp.hypot(u, u),
        lambda u: jnp.where(u == 0, 0, jnp.sqrt(jnp.where(u == 0, 1, u))) ** 2,
        lambda u: jnp.where(u > 0, 1, jnp.where(u == 0, 0.5, 0)),
    ],
)
def test_a_value_at_one_point_is_not_taken_for_a_constant(function):
    learner = learners.Learner(function)
    assert np.isfinite(learners.series(learner, [1.0], 3, base=[0.5])).all()
    with pytest.raises(NumericalError, match="not smooth"):
        learners.series(learner, [1.0], 3, base=[0.0])


@pytest.mark.filterwarnings("ignore::nnft.errors.SlowSeriesWarning")
def test_a_guarded_derivative_is_right_or_refused():
    # JAX 0.10 gives I₀ no curvature at zero, and later versions the right one.
    learner = learners.Learner(jnp.i0)
    assert np.isfinite(learners.series(learner, [1.0], 3, base=[0.5])).all()
    if jax.grad(jax.grad(jnp.i0))(0.0) == 0:
        with pytest.raises(NumericalError, match="not smooth"):
            learners.series(learner, [1.0], 3)
    else:
        np.testing.assert_allclose(learners.series(learner, [1.0], 3).ravel(), [1, 0, 1 / 4, 0])


def test_a_guard_holds_for_an_entry_that_stays_at_its_point():
    def distances(y):
        squares = (y[:, None] - y) ** 2
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares))).sum(1)

    found = learners.series(learners.Learner(distances), [0.0, 3.0], 2, base=[0.0, 1.0])
    np.testing.assert_allclose(found, [[1, 1], [3, 3], [0, 0]], atol=1e-12)


def test_a_tie_at_a_kink_keeps_the_slope_that_jax_gives():
    slope = jax.grad(lambda x: (jnp.maximum(x, 0) ** 2).sum() + jnp.stack([x, -x]).max(0).sum())
    np.testing.assert_allclose(expanded(slope, 2)[:2], jax.jvp(slope, [PLACES], [1 + 0 * PLACES]))


def test_a_tie_that_is_written_as_two_comparisons_keeps_its_half_slope():
    def slope(x):
        above, tied = x > 0, x == 0
        one, half, zero = (jnp.full(x.shape, value) for value in (1.0, 0.5, 0.0))
        return jnp.maximum(x, 0) * lax.select(above, one, lax.select(tied, half, zero))

    np.testing.assert_allclose(expanded(slope, 2)[:2], jax.jvp(slope, [PLACES], [1 + 0 * PLACES]))


@pytest.mark.filterwarnings("ignore::nnft.errors.SlowSeriesWarning")
def test_a_singular_determinant_is_not_taken_for_zero():
    found = taylor(
        lambda u: jnp.linalg.det(jnp.diag(u + jnp.arange(4.0)[::-1])), list(jnp.array([0.0, 1, 0]))
    ).terms
    assert found[1] == pytest.approx(6)  # u(1 + u)(2 + u)(3 + u) = 6u + 11u² + …
    assert np.isnan(found[2])


def test_a_pole_stays_a_pole():
    found = expanded(lambda x: (1e-12 + jnp.sin(x)) / x, 1)
    assert not np.isfinite(found[0, 0])
    assert found[0, 2] == pytest.approx(1 - 1e-3)
    assert found[1, 2] == pytest.approx(-1e6, rel=1e-5)


def test_digits_that_are_lost_give_no_number():
    def divided_difference(x):
        a, b = jnp.stack([x, -x])
        return (jnp.exp(a) - jnp.exp(b)) / (a - b)

    found, expected = expanded(divided_difference), contour(lambda x: np.sinh(x) / x)
    kept = np.isfinite(found)
    assert kept[:, -2:].all() and not kept[-1, :4].any()
    np.testing.assert_allclose(found[1:][kept[1:]], expected[1:][kept[1:]], atol=1e-4)


CANCELLING = {
    "a reciprocal": (lambda u: jnp.sin(u) * (1 / u), lambda u: mpmath.sin(u) / u),
    "Langevin": (lambda u: 1 / jnp.tanh(u) - 1 / u, lambda u: mpmath.coth(u) - 1 / u),
    "compound interest": (lambda u: (1 + u) ** (1 / u), lambda u: (1 + u) ** (1 / u)),
    "a root": (lambda u: jnp.cos(jnp.sqrt(u)), lambda u: mpmath.cos(mpmath.sqrt(u))),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_poles_that_cancel_give_the_right_series_or_none(name):
    function, reference = CANCELLING[name]
    learner = learners.Learner(function)
    with mpmath.workdps(60):
        exact = np.array(mpmath.taylor(reference, mpmath.mpf(0.5), 6), float)
    found = learners.series(learner, [1.0], base=[0.5])
    np.testing.assert_allclose(found.ravel(), exact, atol=1e-11)
    for base in (1e-4, 1e-9, 1e-12):
        with pytest.raises(NumericalError, match="poles that cancel"):
            learners.series(learner, [1.0], base=[base])


@pytest.mark.parametrize(
    ("function", "pole"),
    [(lambda u: jnp.tan(u) * jnp.cos(u), np.pi / 2), (lambda u: u * jax.scipy.special.gamma(u), 0)],
)
def test_poles_within_a_primitive_are_no_different(function, pole):
    learner = learners.Learner(function)
    assert np.isfinite(learners.series(learner, [1.0], base=[pole + 0.7])).all()
    with pytest.raises(NumericalError, match="poles that cancel"):
        learners.series(learner, [1.0], base=[pole + 1e-3])


def test_a_gap_in_a_series_is_not_its_end():
    for function in (lambda y: 1 / (1 + y**4), lambda y: jnp.tanh(y**3)):
        with pytest.raises(NumericalError, match="converges only"):
            learners.taylor_sum(learners.series(learners.Learner(function), [2.0]))
    cubic = learners.series(learners.Learner(lambda y: y**3), [2.0], 9)
    assert learners.taylor_sum(cubic) == pytest.approx(8)
