"""The hat matrices: the Jacobian J(y) and its mean along a segment, the Horner matrix H(y)."""

from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, _memory, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, accept
from nnft.learners._results import average
from nnft.sampling import Estimate

_MATRIX_REMEDY = "Use `degrees_of_freedom`, `leading_response` or `restrict`, which need no matrix"


@sampling.long_job(pure=arguments.PURE_CALL)
def jacobian(
    learner: Learner,
    y: ArrayLike,
    *,
    step: float | None = None,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> np.ndarray:
    """The Jacobian J(y) = ∂f/∂y.

    Args:
        learner: Any learner. A black box is differentiated by central differences.
        y: The labels.
        step: Use central differences of this size.
        memory: The budget for the matrix.
        executor: Where the trainings run: a `concurrent.futures` executor or a Dask client.
        checkpoint: A file that keeps them, so that a rerun continues.

    Returns:
        A matrix with a row for each prediction, and a column for each label.

    Examples:
        >>> from nnft import learners
        >>> learners.jacobian(learners.Learner(lambda y: y * y[0]), [2.0, 3.0])
        array([[4., 0.],
               [3., 2.]])
    """
    y = accept(learner, "y", y)
    return learner.push(y, _unit_vectors(len(y), memory), step).T


def _unit_vectors(labels: int, memory: Memory) -> np.ndarray:
    what = f"The Jacobian in {labels:,} labels ({_memory.format_bytes(8 * labels**2)})"
    _memory.within_budget(f"{what}, with its workings,", 64 * labels**2, memory, _MATRIX_REMEDY)
    return np.eye(labels)


@brief_repr
class HatMatrices(NamedTuple):
    """The result of `hat_matrices`. The matrices have shape (outputs, labels)."""

    jacobian: Float[np.ndarray, "M N"]
    """J(y)."""
    horner: Float[np.ndarray, "M N"]
    """H(y), the mean of J along the segment from the base point to y."""
    residual: Float[np.ndarray, " M"]
    """H·(y − base) − f(y) + f(base): the error of the quadrature, and any jumps on the way."""

    @property
    def nonlinearity(self) -> np.ndarray:
        """Δ = J − H. It can vanish for a nonlinear learner, such as ReLU."""
        return self.jacobian - self.horner


@sampling.long_job(pure=arguments.PURE_CALL)
def hat_matrices(
    learner: Learner,
    y: ArrayLike,
    *,
    base: ArrayLike = 0.0,
    nodes: int = 16,
    breaks: ArrayLike = (),
    panels: int = 8,
    rtol: float = 1e-9,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> HatMatrices:
    """The Jacobian J(y), and the Horner matrix H, for which H·(y − base) = f(y) − f(base).

    H comes from Gauss–Legendre quadrature of J on the segment. The worst stretch is halved until
    the residual is small enough.

    Args:
        learner: Any learner. A black box is differentiated by central differences.
        y: The labels.
        base: The labels at which the segment starts.
        nodes: Jacobians in each stretch.
        breaks: Fractions of the segment at which the learner has a kink or a jump.
        panels: The most stretches.
        rtol: The residual to reach, relative to ‖f(y) − f(base)‖.
        memory: The budget for the matrices.
        executor: Where the trainings run: a `concurrent.futures` executor or a Dask client.
        checkpoint: A file that keeps them, so that a rerun continues.

    Examples:
        >>> from nnft import learners
        >>> hats = learners.hat_matrices(learners.Learner(lambda y: y**3), [2.0], nodes=2)
        >>> print(hats.jacobian, hats.horner.round(9))
        [[12.]] [[4.]]
    """
    y = accept(learner, "y", y)
    base = arguments.vector("base", base, len(y))
    u, weights = np.polynomial.legendre.leggauss(_checks.integer("nodes", nodes, 1, 1000))
    panels, rtol = _checks.integer("panels", panels, 1, 1000), _checks.real("rtol", rtol, 0)
    edges = np.union1d([0.0, 1.0], _checks.array("breaks", breaks, 0, 1))
    units, move = _unit_vectors(len(y), memory), y - base
    fitted, at_y = learner.linearised(y, units)

    @cache
    def value(t: float) -> np.ndarray:
        return fitted if t == 1 else learner(base + t * move)

    # H = ∫₀¹ J(base + t·move) dt, and over any stretch H·move should be the change of f.
    def panel(low: float, high: float) -> _Panel:
        places = base + np.outer(low + (high - low) * (u + 1) / 2, move)
        job = partial(_summed_push, learner, places, (high - low) * weights / 2)
        integral = learner.in_chunks(job, units).T
        residual = np.linalg.norm(integral @ move - value(high) + value(low))
        return _Panel(low, high, integral, float(residual))

    parts, change = list(map(panel, edges[:-1], edges[1:])), fitted - value(0.0)
    allowed = rtol * np.linalg.norm(change)
    while len(parts) < panels:
        parts.sort(key=lambda part: (part.residual, -part.low))
        if parts[-1].residual <= allowed:
            break
        worst = parts.pop()
        middle = (worst.low + worst.high) / 2
        parts += [panel(worst.low, middle), panel(middle, worst.high)]
    horner = np.sum([part.integral for part in parts], 0)
    return HatMatrices(at_y.T, horner, horner @ move - change)


class _Panel(NamedTuple):
    """A stretch of the segment, the integral of J over it, and the error of that."""

    low: float
    high: float
    integral: Float[np.ndarray, "M N"]
    residual: float


def _summed_push(
    learner: Learner, places: np.ndarray, weights: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Σ weight·J(place)·v for each direction v."""
    pushed = (w * learner.push(y, directions) for w, y in zip(weights, places, strict=True))
    return reduce(np.add, pushed)


@sampling.long_job(pure=arguments.PURE_CALL)
def mean_nonlinearity(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    *,
    samples: int = 16,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """E‖Δ‖_F over labels ~ N(mean, σ²), with H taken from zero labels."""
    mean, sigma = accept(learner, "mean", mean), arguments.positive("sigma", sigma)
    labels = mean + sigma * arguments.normals(samples, mean.shape, seed)
    norms = learner.for_each(
        lambda y: np.linalg.norm(hat_matrices(learner, y).nonlinearity), labels
    )
    return average(norms, "jacobians", seed)
