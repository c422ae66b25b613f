"""The series along one direction of the labels: coefficients, radius, sum and resummation."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._display import brief_repr
from nnft.errors import InputError, NumericalError
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, accept, stages_of

_MOST_TERMS = 100
_ROUNDING = 1e-13  # the relative size of a coefficient that counts as zero
_CANCELLED = 1e-7  # the relative size of the numerator at a pole that is none


def series(
    learner: Learner, direction: ArrayLike, order: int = 6, *, base: ArrayLike = 0.0
) -> np.ndarray:
    """The Taylor coefficients of f(base + t·direction) in t, by Taylor mode.

    Args:
        learner: A learner written in JAX.
        direction: One number for each label, such as the real labels.
        order: The highest order, up to 32.
        base: The labels to expand about.

    Returns:
        c_0 … c_order, shape (order + 1, outputs), where c_n = K_n·directionⁿ/n!.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft import learners
        >>> learners.series(learners.Learner(jnp.exp), [1.0], order=3).ravel().round(4)
        array([1.    , 1.    , 0.5   , 0.1667])
    """
    direction = accept(learner, "direction", direction)
    return learner.expand(arguments.vector("base", base, len(direction)), direction[None], order)[0]


class Radius(NamedTuple):
    """Two estimates of the radius of convergence, in units of the direction."""

    pole: float
    """The distance to the nearest pole of a Padé approximant."""
    root_test: float
    """‖c_n‖^(−1/n) at the last order that does not vanish. It converges slowly."""


def _columns(coefficients: ArrayLike) -> np.ndarray:
    """The checked coefficients, shape (order + 1, outputs)."""
    found = np.atleast_1d(arguments.finite_copy("coefficients", coefficients, 1e150))
    if len(found) > _MOST_TERMS:
        raise InputError(
            f"`coefficients` has {len(found):,} orders along its first axis, and the limit is "
            f"{_MOST_TERMS}. Pass the result of `series`, of shape (order + 1, outputs)."
        )
    return found.reshape(len(found), -1)


def _approximant(c: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A Padé approximant P/Q: the numerators, one denominator of this degree, and its poles.

    With Q_0 = 1, the terms Σ_j Q_j·c_{n−j} of Q·c vanish above the degree of P, and are P_n up to
    it. All columns share Q, by least squares. A pole that a zero of the numerators cancels is an
    artefact of rounding, and is left out.
    """
    top = len(c) - 1 - degree
    padded = np.concatenate([np.zeros((degree, c.shape[1])), c])
    lagged = np.stack([padded[degree - j : len(padded) - j] for j in range(degree + 1)], -1)
    equations = lagged[top + 1 :].reshape(-1, degree + 1)
    solved = np.linalg.lstsq(equations[:, 1:], -equations[:, 0], rcond=_ROUNDING)[0]
    denominator = np.append(1.0, solved)
    numerators = lagged[: top + 1] @ denominator
    poles = polynomial.polyroots(polynomial.polytrim(denominator, _ROUNDING))
    residues = np.linalg.norm(polynomial.polyval(poles, numerators), axis=0)
    sizes = polynomial.polyval(np.abs(poles), np.linalg.norm(numerators, axis=1))
    return numerators, denominator, poles[residues > _CANCELLED * sizes]


def _balanced(c: np.ndarray) -> tuple[np.ndarray, float]:
    """The series in a unit of t that makes its terms alike in size, and that unit."""
    norms = np.linalg.norm(c, axis=1)
    orders = np.flatnonzero(norms[1:]) + 1
    if len(orders) < 2:
        return c, 1.0
    # Comparing two orders at each end passes over those that vanish by symmetry.
    first, last = (max(pair, key=lambda n: norms[n]) for pair in (orders[:2], orders[-2:]))
    if first == last:
        first, last = orders[0], orders[-1]
    unit = float((norms[first] / norms[last]) ** (1 / (last - first)))
    return c * unit ** np.arange(len(c))[:, None], unit


def convergence_radius(coefficients: ArrayLike) -> Radius:
    """How far the result of `series` converges. It is infinite if the series has ended.

    That is taken to be so after a longer run of zeros than any within it, and of two at least.
    """
    c = _columns(coefficients)
    order = len(c) - 1
    if order < 2:
        raise InputError("A radius needs the series to order 2 at least; 10 is a good choice.")
    norms = np.linalg.norm(c, axis=1)
    reach = max(norms[2] / norms[1] if norms[1] else 1.0, 1e-2) ** np.arange(order + 1)
    present = np.flatnonzero(norms > _ROUNDING * norms[1] * np.minimum(reach, 1))
    present = present[present > 0]
    if not len(present) or (present[-1] == 1 and order == 2):
        return Radius(np.inf, np.inf)
    # An odd function of tⁿ has 2n orders between its first two terms.
    gap = 2 * present[0] if len(present) == 1 else np.diff(present, prepend=0).max()
    if order - present[-1] >= max(gap, 2):
        return Radius(np.inf, np.inf)
    root_test = float(norms[present[-1]] ** (-1 / present[-1]))
    if order - present[-1] >= 2:  # it stops within a gap, where Padé sees a polynomial
        return Radius(root_test, root_test)
    balanced, unit = _balanced(c)
    _, _, poles = _approximant(balanced[1:], (order + 1) // 2)
    nearest = unit * np.abs(poles).min(initial=np.inf)
    return Radius(float(nearest), root_test)


def taylor_sum(coefficients: ArrayLike, t: float = 1.0) -> np.ndarray:
    """Σ c_n tⁿ, refused beyond the estimated radius of convergence."""
    c, t = _columns(coefficients), _checks.real("t", t, -1e6, 1e6)
    if len(c) > 2 and abs(t) >= (radius := convergence_radius(c).pole):
        raise NumericalError(
            f"The series converges only to about t = {radius:.3g} along this direction, so its sum "
            f"at t = {t:g} means nothing. Use `pade`, or expand about a nearer `base`. If the "
            "series is a polynomial, a higher order shows that."
        )
    return polynomial.polyval(t, c)


def pade(coefficients: ArrayLike, t: float = 1.0, *, poles: str = "raise") -> np.ndarray:
    """Each output's diagonal Padé approximant at t, which often holds beyond the radius.

    A pole on the way from 0 to t is an error or, with poles="mask", a masked entry.

    Examples:
        1 − t + t² − … diverges at t = 3, but its approximant is 1/(1 + t).

        >>> from nnft import learners
        >>> learners.pade([1, -1, 1], t=3).round(9)
        array([0.25])
    """
    c, t = _columns(coefficients), _checks.real("t", t, -1e6, 1e6)
    _checks.choice("poles", poles, ("raise", "mask"))
    values, blocked = np.zeros(c.shape[1]), np.zeros(c.shape[1], bool)
    for output in range(c.shape[1]):
        balanced, unit = _balanced(c[:, [output]])
        numerator, denominator, roots = _approximant(balanced, (len(c) - 1) // 2)
        real = unit * roots.real[np.abs(roots.imag) < 1e-6 * np.abs(roots)]
        blocked[output] = np.any((real * t > 0) & (np.abs(real) <= abs(t) * (1 + 1e-9)))
        if not blocked[output]:
            above, below = (polynomial.polyval(t / unit, p) for p in (numerator[:, 0], denominator))
            values[output] = above / below
    if poles == "mask":
        return np.ma.masked_array(values, blocked)
    if blocked.any():
        raise NumericalError(
            f"The Padé approximant of output {blocked.argmax()} has a pole between 0 and {t:g}. "
            'Try another order, or pass poles="mask" to keep the other outputs.'
        )
    return values


@brief_repr
class Crossover(NamedTuple):
    """The result of `crossover_times`."""

    stages: np.ndarray
    """The step or time of each checkpoint."""
    norms: np.ndarray
    """‖c_n‖ at each stage, shape (stages, order + 1)."""
    times: dict[int, float]
    """The first stage at which ‖c_n‖ ≥ threshold·‖c_1‖, by order. Infinite means never."""


def crossover_times(
    learner: Learner, y: ArrayLike, order: int = 4, threshold: float = 0.1, *, base: ArrayLike = 0.0
) -> Crossover:
    """When each order starts to matter in training, from one run."""
    stages, order = stages_of(learner), arguments.order(order, 2)
    y, threshold = accept(learner, "y", y), arguments.positive("threshold", threshold)
    c = series(stages.together, y, order, base=base).reshape(order + 1, len(stages.values), -1)
    norms = np.linalg.norm(c, axis=2)
    reached = (norms >= threshold * norms[1]) & (norms > 0)
    first = np.where(reached.any(1), stages.values[reached.argmax(1)], np.inf)
    return Crossover(stages.values, norms.T, {n: float(first[n]) for n in range(2, order + 1)})
