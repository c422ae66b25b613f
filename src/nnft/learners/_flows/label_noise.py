"""The heat, Polchinski and rescaled flows: a learner averaged over noise in its labels."""

import math
from typing import NamedTuple

import jax
import numpy as np
import scipy
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft._pytrees import Numbers
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._flows.dressing import gaussian_rule
from nnft.learners._learner import Learner, accept, checked
from nnft.learners._results import average
from nnft.learners._sources.combined import evaluator
from nnft.learners._types import FlatLabelMap
from nnft.sampling import Estimate


class _NoiseRule(NamedTuple):
    """What an average of a learner over standard normal noise needs."""

    z: Float[np.ndarray, "points N"]
    weights: Float[np.ndarray, " points"]
    on_rows: FlatLabelMap
    """The learner's predictions for each row of labels."""


def _noise_rule(learner: Learner, labels: int | None, samples: int | None, seed: int) -> _NoiseRule:
    """Gauss–Hermite quadrature or, with `samples`, draws in opposite pairs."""
    labels, random = checked(learner).labels or labels, _seeds.generator(seed)
    if labels is None:
        raise InputError("A flow needs `learner` to know its size: Learner(f, labels=N).")
    if samples is None:
        z, weights = gaussian_rule(labels)
    else:
        half = random.normal(size=(arguments.count(samples, labels) // 2, labels))
        z = np.concatenate([half, -half])
        weights = np.full(len(z), 1 / len(z))
    if learner.black_box:
        return _NoiseRule(z, weights, learner.predict)
    return _NoiseRule(z, weights, Partial(_on_rows, evaluator(learner, black_box=False)))


def _on_rows(f: FlatLabelMap, rows: Array) -> Numbers:
    return jax.vmap(f)(rows)


def _mean(
    on_rows: FlatLabelMap, weights: Numbers, shifts: Numbers, shrink: Numbers, y: Numbers
) -> Numbers:
    """Σ weight·f(shift + shrink·y)/shrink."""
    return weights @ on_rows(shifts + shrink * y) / shrink


def _free_energy(
    on_rows: FlatLabelMap, log_weights: Numbers, shifts: Numbers, y: Numbers
) -> Numbers:
    """−log Σ weight·exp(−f(y + shift))."""
    log_sum = scipy.special.logsumexp if isinstance(y, np.ndarray) else jax.nn.logsumexp
    return -log_sum(log_weights[:, None] - on_rows(y + shifts), axis=0)


def smoothed(
    learner: Learner, time: float, *, samples: int | None = None, seed: int = 0
) -> Learner:
    """The heat flow E f(y + √time·z): by quadrature, or over `samples` fixed draws of z."""
    z, weights, on_rows = _noise_rule(learner, None, samples, seed)
    shifts = math.sqrt(_checks.real("time", time, 0)) * z
    return learner.derived(Partial(_mean, on_rows, weights, shifts, np.float64(1)))


def polchinski(
    learner: Learner, time: float, *, samples: int | None = None, seed: int = 0
) -> Learner:
    """V = −log E exp(−f(y + √time·z)) for each output. It obeys ∂V/∂s = ½∇²V − ½|∇V|²."""
    z, weights, on_rows = _noise_rule(learner, None, samples, seed)
    shifts = math.sqrt(_checks.real("time", time, 0)) * z
    return learner.derived(Partial(_free_energy, on_rows, np.log(weights), shifts))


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
    mean, shrink = accept(learner, "mean", mean), np.exp(-_checks.real("length", length, 0, 30))
    z, weights, on_rows = _noise_rule(learner, len(mean), samples, seed)
    shifts = (1 - shrink) * mean + arguments.positive("sigma", sigma) * math.sqrt(1 - shrink**2) * z
    return learner.derived(Partial(_mean, on_rows, weights, shifts, shrink), labels=len(mean))


@brief_repr
class CapacityFlow(NamedTuple):
    """Degrees of freedom along the flows, at each fraction s/σ² = 1 − e^(−2ℓ)."""

    fractions: np.ndarray
    heat: Estimate
    """Of f_s for labels of variance σ² − s: conserved."""
    rescaled: Estimate
    """Of g_ℓ for labels of variance σ². A change of variables makes it `heat`, which it repeats."""
    fixed_noise: Estimate
    """Of f_s for labels of variance σ²: not conserved."""


@sampling.long_job(pure=arguments.PURE_CALL)
def capacity_flow(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    fractions: ArrayLike = (0.0, 0.25, 0.5, 0.75),
    *,
    samples: int = 64,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> CapacityFlow:
    """Capacity along the heat flow, for labels ~ N(mean, σ²).

    Each is measured as Σ Cov(f_i, y_i)/Var y, at the `fractions` s/σ² of the labels' variance.
    Shared draws make the changes more precise.
    """
    mean, sigma = accept(learner, "mean", mean), arguments.positive("sigma", sigma)
    fractions = _checks.array(
        "fractions", arguments.finite_copy("fractions", fractions), 0, 0.999
    ).ravel()
    x, z = arguments.normals(samples, (2, len(mean)), seed).swapaxes(0, 1)

    def capacities(fraction: float, relative_std: float) -> np.ndarray:
        """Draws of x·(f(b + hx) − f(b − hx))/2h, at b = mean + √s·z and h = σ·relative_std."""
        h = sigma * relative_std
        moved = learner.half_differences(mean + sigma * fraction**0.5 * z, h * x)
        learner.check_in_sample(len(mean), moved.shape[1])
        return (x * moved).sum(1) / h

    reduced = np.column_stack([capacities(s, (1 - s) ** 0.5) for s in fractions])
    whole = np.column_stack([capacities(s, 1.0) for s in fractions])
    heat, fixed_noise = average(reduced, "covariance", seed), average(whole, "covariance", seed)
    return CapacityFlow(fractions, heat, heat, fixed_noise)
