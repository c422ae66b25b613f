"""Flows of the learner itself under label noise, and its Hermite grades by sampling."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from nnft import _checks, sampling
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._dressing import gaussian_rule
from nnft.learners._learner import Learner
from nnft.sampling import Estimate

_ANGLES = 12


def _noise_average(
    learner: Learner, labels: int | None, samples: int | None, seed: int
) -> tuple[np.ndarray, np.ndarray, Callable[[Any], Any]]:
    """Standard normal points, their weights, and the learner on many rows of labels."""
    labels = labels or learner.labels
    if labels is None:
        raise InputError("A flow needs the number of labels: Learner(f, labels=N).")
    if samples is None:
        z, weights = gaussian_rule(labels)
    else:
        half = (_checks.integer("samples", samples, 2) // 2, labels)
        z = np.kron([[1], [-1]], arguments.generator(seed).normal(size=half))
        weights = np.full(len(z), 1 / len(z))
    many = learner.predict if learner.black_box else jax.vmap(lambda y: jnp.ravel(learner.f(y)))
    return z, weights, many


def smoothed(
    learner: Learner, time: float, *, samples: int | None = None, seed: int = 0
) -> Learner:
    """The heat flow E f(y + √time·z): by quadrature, or over `samples` fixed draws of z."""
    z, weights, many = _noise_average(learner, None, samples, seed)
    noise = math.sqrt(_checks.real("time", time, 0)) * z
    return learner.derived(lambda y: weights @ many(y + noise))


def polchinski(
    learner: Learner, time: float, *, samples: int | None = None, seed: int = 0
) -> Learner:
    """V = −log E exp(−f(y + √time·z)) for each output. It obeys ∂V/∂s = ½∇²V − ½|∇V|²."""
    z, weights, many = _noise_average(learner, None, samples, seed)
    noise = math.sqrt(_checks.real("time", time, 0)) * z
    log_sum = special.logsumexp if learner.black_box else jax.nn.logsumexp
    return learner.derived(lambda y: -log_sum(np.log(weights)[:, None] - many(y + noise), axis=0))


def rescaled(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    length: float,
    *,
    samples: int | None = None,
    seed: int = 0,
) -> Learner:
    """e^ℓ E f(μ + e^(−ℓ)(y − μ) + σ√(1 − e^(−2ℓ))·z), which tends to the best linear learner."""
    mean, shrink = learner.accept("mean", mean), math.exp(-_checks.real("length", length, 0, 30))
    z, weights, many = _noise_average(learner, len(mean), samples, seed)
    centres = mean + arguments.positive("sigma", sigma) * math.sqrt(1 - shrink**2) * z
    return learner.derived(lambda y: weights @ many(centres + shrink * (y - mean)) / shrink)


class CapacityFlow(NamedTuple):
    """Degrees of freedom along the flows, at each fraction s/σ² = 1 − e^(−2ℓ)."""

    fractions: np.ndarray
    heat: Estimate
    """Of f_s for labels of variance σ² − s: conserved."""
    rescaled: Estimate
    """Of g_ℓ for labels of variance σ²: conserved."""
    fixed_noise: Estimate
    """Of f_s for labels of variance σ²: not conserved."""


def capacity_flow(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    fractions: ArrayLike = (0.0, 0.25, 0.5, 0.75),
    *,
    samples: int = 64,
    seed: int = 0,
) -> CapacityFlow:
    """Each is measured as Σ Cov(f_i, y_i)/Var y. Shared draws make the changes more precise."""
    mean, sigma = learner.accept("mean", mean), arguments.positive("sigma", sigma)
    fractions = np.array([_checks.real("fractions", s, 0, 0.999) for s in np.ravel(fractions)])
    random, shape = arguments.generator(seed), (_checks.integer("samples", samples, 2), len(mean))

    def measure(fraction: float, signal: float, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        moved = learner.half_differences(mean + sigma * fraction**0.5 * z, sigma * signal * x)
        learner.check_in_sample(len(mean), moved.shape[1])
        return (x * moved).sum(1) / (sigma * signal)

    # In the learner's own labels the rescaled flow takes the heat flow's form, so it is given other
    # draws, and is a second measurement of the same identity.
    shared, other = random.normal(size=(2, 2, *shape))
    draws = [
        np.column_stack([measure(s, (1 - moved * s) ** 0.5, *noise) for s in fractions])
        for moved, noise in ((1, shared), (1, other), (0, shared))
    ]
    return CapacityFlow(fractions, *(arguments.average(d, "covariance", seed) for d in draws))


def grade_profile(
    learner: Learner,
    base: ArrayLike,
    sigma: float,
    order: int = 4,
    *,
    samples: int = 32,
    seed: int = 0,
) -> Estimate:
    """E‖c_n(σz)‖² about `base`, for n = 1 … order."""
    base, sigma = learner.accept("base", base), arguments.positive("sigma", sigma)
    z = arguments.generator(seed).normal(size=(_checks.integer("samples", samples, 2), len(base)))
    terms = learner.expand(base, sigma * z, _checks.integer("order", order))
    return arguments.average((terms[:, 1:] ** 2).sum(2), "taylor", seed)


def grade_energies(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    order: int = 3,
    *,
    samples: int = 32,
    seed: int = 0,
) -> Estimate:
    """σ^(2n)‖D_n‖²/n! for n = 1 … order, without bias, for a smooth learner with many labels.

    For a circular complex direction v and independent labels y and y′, the mean of
    c_n(y; v)·c_n(y′; v̄) is ‖D_n‖²/n!. Real directions on a half circle give the complex one.
    """
    mean, sigma = learner.accept("mean", mean), arguments.positive("sigma", sigma)
    if learner.may_jump(mean):
        raise InputError(
            "This learner may have kinks or jumps, which derivatives miss. Use `harmonics`, or "
            "`dressed` on a few labels."
        )
    orders = np.arange(1, _checks.integer("order", order) + 1)
    angles = np.pi * np.arange(order + 1) / (order + 1)
    modes = np.exp(1j * np.outer(angles, orders)) * 2 ** (orders / 2) / (order + 1)
    random, draws = arguments.generator(seed), []
    for _ in range(_checks.integer("samples", samples, 2)):
        a, b, *noises = sigma * random.normal(size=(4, len(mean)))
        directions = np.outer(np.cos(angles), a) + np.outer(np.sin(angles), b)
        one, other = (
            np.einsum("an,anm->nm", modes, learner.expand(mean + noise, directions, order)[:, 1:])
            for noise in noises
        )
        draws.append((one * other.conj()).real.sum(1))
    return arguments.average(draws, "taylor", seed)


def harmonics(
    learner: Learner, mean: ArrayLike, sigma: float, *, samples: int = 8, seed: int = 0
) -> Estimate:
    """The variance of any learner's predictions, split over harmonics k = 1 … 6 of the noise.

    The noise goes round a circle, σ(a cos θ + b sin θ). Grade n feeds harmonics n, n − 2, …, so a
    linear learner has only the first. Harmonics above 6 fold back onto lower ones.
    """
    mean, sigma = learner.accept("mean", mean), arguments.positive("sigma", sigma)
    angles = 2 * np.pi * np.arange(_ANGLES) / _ANGLES
    shape = _checks.integer("samples", samples, 2), 2, len(mean)
    noise = np.column_stack([np.cos(angles), np.sin(angles)]) @ arguments.generator(seed).normal(
        size=shape
    )
    values = learner.predict(mean + sigma * noise.reshape(-1, len(mean)))
    waves = np.fft.rfft(values.reshape(samples, _ANGLES, -1), axis=1)[:, 1:] / _ANGLES
    power = (np.abs(waves) ** 2).sum(2) * [*[2] * (_ANGLES // 2 - 1), 1]
    return arguments.average(power, "values", seed)


class AnomalousDimensions(NamedTuple):
    sigmas: np.ndarray
    """The geometric means of neighbouring noise levels."""
    gamma: Any
    """d log‖D_n‖/d log σ for n = 1, 2, …, shape (sigmas, orders). An `Estimate` if sampled."""


def anomalous_dimensions(sigmas: ArrayLike, energies: Any) -> AnomalousDimensions:
    """From the energies of grades 1, 2, … at each σ: `grade_energies` or `Dressed.energies()[1:]`.

    With one seed for all σ, most of the sampling error cancels.
    """
    sigmas = np.array([arguments.positive("sigmas", sigma) for sigma in np.ravel(sigmas)])
    sampled = isinstance(energies[0], Estimate)
    table = sampling.stack(list(energies)) if sampled else arguments.finite("energies", energies)
    if len(table) != len(sigmas) or len(sigmas) < 2 or np.any(np.diff(sigmas) <= 0):
        raise InputError("Give two or more rising `sigmas`, and a row of `energies` for each.")
    if np.any(np.asarray(getattr(table, "value", table)) <= 0):
        raise InputError(
            "A grade has no positive energy, so it has no dimension. Use a lower order, or more "
            "`samples`."
        )

    def slopes(values: np.ndarray) -> np.ndarray:
        steepness = np.diff(np.log(values), axis=0) / np.diff(np.log(sigmas))[:, None]
        return steepness / 2 - np.arange(1, values.shape[1] + 1)

    gamma = sampling.derive(slopes, table) if isinstance(table, Estimate) else slopes(table)
    return AnomalousDimensions(np.sqrt(sigmas[1:] * sigmas[:-1]), gamma)
