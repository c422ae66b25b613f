"""Averages of four activations or their slopes: the noise that one layer adds to the kernels.

Each comes from a closed form or a Hermite series. Where the series is too slow, as for a sharp
activation at nearly parallel inputs, nested quadrature takes over.
"""

import math
from functools import partial
from itertools import product

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft import _memory
from nnft._batching import map_rows
from nnft.activations._averages.standardised import StandardisedActivation
from nnft.activations._base import Activation
from nnft.activations._kinds.builtin import Cos, PiecewiseLinear, Sign, Sin
from nnft.algebra.gaussian.hermite import TERMS, estimated_tail, mehler_error, power_table
from nnft.algebra.gaussian.orthants import wedge_products
from nnft.algebra.gaussian.quadrature import gaussian_product
from nnft.algebra.gaussian.quartet_series import SLOPE_PATTERNS, Tabulated, quartet_series
from nnft.algebra.gaussian.roots import pivoted_cholesky

WORST_ACCEPTED_ERROR = 1e-3
_WORTH_QUADRATURE = 10  # tolerances, by which a series of three or four inputs must miss
_MOST_POOR_REDONE = 4096  # of those beyond the worst accepted error
_PAIRS_AT_ONCE = 64
_BYTES_PER_LEVEL = 260
"""The measured factor on memory for each nested integral, at a resolution of one."""


def quartet_means(
    units: StandardisedActivation,
    correlation: np.ndarray,
    quartets: np.ndarray,
    *,
    slopes: bool,
    tolerance: float,
    most_by_quadrature: int,
) -> tuple[np.ndarray, float]:
    """⟨f f f f⟩ for each sorted row of `quartets`, and an estimate of the largest error.

    With `slopes` there is a column for each of `SLOPE_PATTERNS`, and otherwise one. `tolerance` is
    relative to the largest variance of f², and the error to that or the largest ⟨f′⁴⟩.
    """
    phi, patterns = units.phi, SLOPE_PATTERNS[: 8 if slopes else 1]
    if isinstance(phi, PiecewiseLinear | Sign):
        return _wedges(units, correlation, quartets)[:, : len(patterns)], 0.0

    functions = units.functions
    variances = ((functions.values[:, 0] ** 2 - 1) ** 2 * functions.weights).sum(1)  # of f²
    spread = float(np.clip(variances.max(), 1e-6, 1))
    means, errors = np.empty((len(quartets), len(patterns))), np.zeros(len(quartets))
    distinct = 1 + np.count_nonzero(np.diff(quartets), axis=1)
    # For small variances the closed form cancels, while the series all but ends.
    waves = isinstance(phi, Sin | Cos) & (units.std[quartets].min(1) > 0.1)
    two, more = ~waves & (distinct <= 2), ~waves & (distinct > 2)
    if waves.any():
        means[waves] = _waves(units, correlation, quartets[waves], patterns)
    if two.any():
        means[two], errors[two] = _two_inputs(functions, correlation, quartets[two], patterns)
    if more.any():
        means[more], errors[more] = quartet_series(
            functions, correlation, quartets[more], slopes, tolerance * spread
        )
    errors /= spread
    errors[~waves & ~units.resolved[quartets].all(1)] += 1

    redo = two & (errors > tolerance / 100)  # the shifts amplify these near c = 1
    worst = np.flatnonzero(more & (errors > _WORTH_QUADRATURE * tolerance))
    worst = worst[np.argsort(-errors[worst])]
    if slopes:
        errors /= max(means[:, -1].max() / spread, 1)  # a sharp slope's averages are large
    poor = min(np.count_nonzero(errors[worst] > WORST_ACCEPTED_ERROR), _MOST_POOR_REDONE)
    redo[worst[: max(most_by_quadrature, poor)]] = True
    if redo.any():
        means[redo], errors[redo] = _by_quadrature(units, correlation, quartets[redo], patterns), 0
    return means, float(errors.max())


def _wedges(
    units: StandardisedActivation, correlation: np.ndarray, quartets: np.ndarray
) -> np.ndarray:
    """The closed forms for f = αu + β|u|, and for sign u."""
    if isinstance(units.phi, PiecewiseLinear):
        slope = float(units.phi.negative_slope)
        odd, even = np.array([1 + slope, 1 - slope]) / np.sqrt(2 + 2 * slope**2)
        means = wedge_products(odd, even, correlation, quartets)
    else:
        means = wedge_products(0, 1, correlation, quartets)[:, -1:]
    return np.where((units.std > 0)[quartets].all(1, keepdims=True), means, 0)


def _waves(
    units: StandardisedActivation,
    correlation: np.ndarray,
    quartets: np.ndarray,
    patterns: np.ndarray,
) -> np.ndarray:
    """A product of cosines is a sum of cosines, and a derivative is a quarter turn."""
    std, total = units.std[quartets], np.zeros((len(quartets), len(patterns)))
    turns = (1 if isinstance(units.phi, Sin) else 0) - patterns
    for rest in product((1, -1), repeat=3):
        signed = std * (1, *rest)
        variance = sum(
            signed[:, i] * signed[:, j] * correlation[quartets[:, i], quartets[:, j]]
            for i, j in np.ndindex(4, 4)
        )
        total += np.outer(np.exp(-variance / 2), np.cos(turns @ (1, *rest) * np.pi / 2).round()) / 8
    return total * (std[:, None] ** patterns / units.rms[quartets][:, None]).prod(-1)


def _two_inputs(
    functions: Tabulated, correlation: np.ndarray, quartets: np.ndarray, patterns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Mehler's series for the products at the two inputs; one input needs only its mean."""
    value, slope = functions.values.swapaxes(0, 1)
    # Each kind of product has `size` factors at one input, of which k are slopes.
    slopes = len(patterns) > 1
    kinds = [(size, k) for size in range(5) for k in range(size + 1 if slopes else 1)]
    place = np.zeros((5, 5), int)
    place[*np.transpose(kinds)] = range(len(kinds))
    products = np.ones((len(value), len(kinds), value.shape[1]))
    for size, k in kinds[1:]:
        fewer = products[:, place[size - 1, max(k - 1, 0)]]
        np.multiply(fewer, slope if k else value, out=products[:, place[size, k]])
    # No factor and four factors only ever meet each other, so their means are enough.
    series, inner = np.zeros((*products.shape[:2], TERMS)), slice(1, place[4, 0])
    series[:, inner] = functions.expand(products[:, inner])
    series[..., 0] = np.vecdot(products, functions.weights[:, None])
    series[:, 0, 0] = 1
    tails = estimated_tail(series)

    first, a, b = quartets == quartets[:, :1], quartets[:, :1], quartets[:, 3:]
    left, right = (place[own.sum(1)[:, None], own @ patterns.T] for own in (first, ~first))
    means = np.empty(left.shape)
    c = np.where(a == b, 0, correlation[a, b])
    for own in np.array_split(np.argsort(np.abs(c[:, 0])), math.ceil(len(c) / _PAIRS_AT_ONCE)):
        # Enough terms for cⁿ to fall to e⁻⁴⁰.
        terms = min(int(40 / -np.log(np.clip(abs(c[own[-1], 0]), 1e-9, 0.99))) + 1, TERMS)
        scaled = series[a[own], left[own], :terms] * power_table(c[own], terms)
        means[own] = np.vecdot(scaled, series[b[own], right[own], :terms])
    errors = mehler_error(c, TERMS, tails[a, left], tails[b, right])
    return means, errors.max(1)


def _by_quadrature(
    units: StandardisedActivation,
    correlation: np.ndarray,
    quartets: np.ndarray,
    patterns: np.ndarray,
) -> np.ndarray:
    """Nested quadrature, in as many dimensions as a quartet has distinct inputs."""
    is_new = np.diff(quartets, axis=1, prepend=-1) > 0
    is_new[~is_new[:, 1:].any(1), 2] = True  # one input counts as two equal ones
    means = np.empty((len(quartets), len(patterns)))
    for size in np.unique(is_new.sum(1)):
        needed = float(_BYTES_PER_LEVEL * units.phi.landmarks.resolution) ** (size - 1)
        what = f"Integrating {units.phi.name}, which varies fast, over {size} inputs at once"
        _memory.within_ram(what, needed, "Lower sigma_w, or use nnft.measure")
        chosen = is_new.sum(1) == size
        points = quartets[chosen][is_new[chosen]].reshape(-1, size)
        owns = np.cumsum(is_new[chosen], 1)[:, None] - 1 == np.arange(size)[:, None]
        among = correlation[points[:, :, None], points[:, None]]
        counts = owns @ (1 - patterns.T), owns @ patterns.T
        means[chosen] = map_rows(
            _products, units.phi, among, units.std[points], units.rms[points], *counts
        )
    return means


def _products(
    phi: Activation, correlation: Array, std: Array, rms: Array, values: Array, slopes: Array
) -> Array:
    """`values` and `slopes` count the factors of each kind, by input and pattern."""
    root, order = pivoted_cholesky(correlation)
    root = jnp.tril((std[:, None] * root)[order])
    if values.shape[1] == 1:
        return phi.product(root, values[order, 0], rms[order])[None]

    def power(x: Array, counts: Array) -> Array:
        return jnp.stack([jnp.ones_like(x), x, x * x, x * x * x])[counts]

    def factor(i: Array, z: Array) -> Array:
        value, slope = phi.with_slope(z) / rms[i]
        return power(value, values[i]) * power(slope * std[i], slopes[i])

    marks = phi.landmarks._replace(continuous=phi.landmarks.smooth)  # a kink makes the slope jump
    return gaussian_product([partial(factor, i) for i in order], root, marks)
