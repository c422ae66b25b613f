"""Degrees of freedom, and the unbiased estimate of the risk (SURE) of Stein (1981)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft._files import PathLike
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._capacity.influence import leverage
from nnft.learners._capacity.traces import METHODS, TraceRequest, traces
from nnft.learners._learner import Learner, Stages, accept, stages_of
from nnft.learners._results import exact
from nnft.sampling import Estimate


@sampling.long_job("probes", pure=arguments.PURE_CALL)
def degrees_of_freedom(
    learner: Learner,
    y: ArrayLike,
    sigma: float | None = None,
    seed: int = 0,
    *,
    method: str = "auto",
    probes: int | None = None,
    step: float | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """Stein's estimate of the capacity Σ Cov(f_i, y_i)/σ², from one set of noisy labels.

    Args:
        learner: It must predict at its training inputs.
        y: The observed labels.
        sigma: The standard deviation of their noise. Only refits need it.
        seed: Of the probes.
        method: "exact" and "probes" give tr J, which misses jumps. "black_box" refits at moved
            labels, which counts them. "auto" takes it for any learner that may jump, and where
            training is chaotic.
        probes: By default 8, and up to 64 where J has a low rank; 32 for refits.
        step: Refit at y ± step·z, which measures the capacity at the variance σ² + step². For a
            trace, use central differences of this size.
        executor: Where the trainings run: a `concurrent.futures` executor or a Dask client.
        checkpoint: A file that keeps them, so that a rerun continues.

    Returns:
        The estimate. Its error is that of the probes, at these labels.

    Examples:
        A mean has one degree of freedom, however many labels it averages.

        >>> from nnft import learners
        >>> mean = learners.Learner(lambda y: 0 * y + y.mean())
        >>> float(learners.degrees_of_freedom(mean, [1.0, 2.0, 4.0, 8.0]).value)
        1.0
    """
    y = accept(learner, "y", y)
    sigma = None if sigma is None else arguments.positive("sigma", sigma)
    if _checks.choice("method", method, METHODS) == "exact":
        return exact(leverage(learner, y, step=step).sum())
    return traces(TraceRequest(learner, y, sigma, probes, step, seed), method).degrees_of_freedom[0]


@sampling.long_job(pure=arguments.PURE_CALL)
def capacity(
    learner: Learner,
    mean: ArrayLike,
    sigma: float,
    *,
    samples: int = 256,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """Σ Cov(f_i, y_i)/σ² for labels ~ N(mean, σ²), by refitting: for a known noiseless `mean`.

    Examples:
        A learner that halves each of eight labels has four degrees of freedom:

        >>> import numpy as np
        >>> from nnft import learners
        >>> found = learners.capacity(learners.Learner(lambda y: y / 2), np.zeros(8), sigma=1.0)
        >>> bool(abs(found.value - 4) <= 4 * found.error + 1e-9)
        True
    """
    mean = accept(learner, "mean", mean)
    samples, sigma = arguments.count(samples, len(mean)), arguments.positive("sigma", sigma)
    found = degrees_of_freedom(
        learner, mean, sigma, seed, method="black_box", probes=samples, step=sigma
    )
    return replace(found, method="covariance")


def noise_level(X: ArrayLike, y: ArrayLike) -> float:
    """σ from the residuals of least squares. It is too high where the signal is not linear."""
    X = arguments.features("X", X)
    y, X = arguments.vector("y", y, len(X)), X.reshape(len(X), -1)
    design = np.column_stack([np.ones(len(X)), (X - X.mean(0)) / (X.std(0) + 1e-300)])
    weights, _, rank, _ = np.linalg.lstsq(design, y)
    squares = np.sum((y - design @ weights) ** 2)
    if len(y) - rank < 2 or squares <= 1e-20 * np.sum(y**2):
        raise InputError(
            "Least squares fits these labels exactly, so it cannot tell their noise. Give sigma."
        )
    return float(np.sqrt(squares / (len(y) - rank)))


class Sure(NamedTuple):
    """The estimated error against noiseless targets at the training inputs, at each stage."""

    stages: Stages
    risk: Estimate
    """‖y − f‖²/N − σ² + 2σ²·df/N. Its error is the probes' alone, not the labels'."""
    degrees_of_freedom: Estimate
    training_error: np.ndarray

    def __repr__(self) -> str:
        risk, df = self.risk[self.best_index], self.degrees_of_freedom[self.best_index]
        return (
            f"Sure(stages={self.stages}, best={self.best:g}: risk {risk}, {df} degrees of freedom)"
        )

    @property
    def best_index(self) -> int:
        """The number of the stage with the lowest risk."""
        return int(np.argmin(self.risk.value))

    @property
    def best(self) -> float:
        """The step, time or setting with the lowest risk."""
        return self.stages.values[self.best_index].item()

    @property
    def learner(self) -> Learner:
        """The learner that stops there."""
        return self.stages.member(self.best_index)


@sampling.long_job("probes", pure=arguments.PURE_CALL)
def sure(
    learner: Learner,
    y: ArrayLike,
    sigma: float,
    seed: int = 0,
    *,
    method: str = "auto",
    probes: int | None = None,
    step: float | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Sure:
    """The SURE curve of a training run or a `family`. The noise must be independent and Gaussian.

    Every probe serves all stages. The arguments are those of `degrees_of_freedom`.

    Returns:
        The `.risk` and `.degrees_of_freedom` at each stage, the `.best` stage and its `.learner`.

    Examples:
        Labels hardly larger than their noise are best shrunk.

        >>> from nnft import learners
        >>> halved, kept = learners.Learner(lambda y: y / 2), learners.Learner(lambda y: y)
        >>> curve = learners.sure(learners.family([halved, kept], [0.5, 1.0]), [1.0, -1.0], 1.0)
        >>> curve.best, curve.risk.value.round(6).tolist()
        (0.5, [0.25, 1.0])
    """
    stages, y = stages_of(learner), accept(learner, "y", y)
    sigma = arguments.positive("sigma", sigma)
    request = TraceRequest(stages.together, y, sigma, probes, step, seed, len(stages.values))
    fitted, df = traces(request, method)
    error = np.mean((fitted - y) ** 2, axis=1)
    return Sure(stages, stein_risk(error, df, sigma, len(y)), df, error)


def stein_risk(training_error: np.ndarray, df: Estimate, sigma: float, labels: int) -> Estimate:
    """SURE = ‖y − f‖²/N − σ² + 2σ²·df/N."""
    return sampling.derive(lambda df: training_error - sigma**2 + 2 * sigma**2 * df / labels, df)
