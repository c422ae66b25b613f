"""Degrees of freedom, and Stein's unbiased estimate of the risk."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._hats import leverage
from nnft.learners._learner import Learner, Stages, stages_of
from nnft.sampling import Estimate

_METHODS = "auto", "exact", "probes", "black_box"
_MOST_EXACT_LABELS = 32
_DEFAULT_PROBES = {"probes": 8, "black_box": 32}


def _traces(
    learner: Learner,
    y: np.ndarray,
    sigma: float | None,
    method: str,
    probes: int | None,
    step: float | None,
    seed: int,
    stages: int = 1,
) -> tuple[np.ndarray, Estimate]:
    """The predictions and the estimate of tr J, for each stage."""
    if _checks.choice("method", method, _METHODS) == "auto":
        smooth = "exact" if len(y) <= _MOST_EXACT_LABELS and probes is None else "probes"
        method = "black_box" if learner.may_jump(y) else smooth
    random = arguments.generator(seed)
    count = _checks.integer("probes", probes or _DEFAULT_PROBES.get(method, 2), 2)
    if method == "black_box":
        if step is None and sigma is None:
            raise InputError(
                "This learner may jump as its labels vary, so its capacity depends on their "
                "noise. Pass `sigma`, the noise's standard deviation."
            )
        step = arguments.positive("step", step if step is not None else (sigma or 0) / 2)
        z = random.normal(size=(count, len(y)))
        fitted, moved = learner(y), learner.half_differences(y, step * z) / step
    else:
        z = np.eye(len(y)) if method == "exact" else random.choice([-1.0, 1], (count, len(y)))
        if learner.black_box:
            fitted, moved = learner(y), learner.push(y, z, step)
        else:
            terms = learner.expand(y, z, 1)
            fitted, moved = terms[0, 0], terms[:, 1]
    learner.check_in_sample(len(y), len(fitted) // stages)
    draws = np.einsum("pi,psi->ps", z, moved.reshape(len(z), stages, -1))
    found = _exact(draws.sum(0)) if method == "exact" else arguments.average(draws, method, seed)
    return fitted.reshape(stages, -1), found


def _exact(value: np.ndarray) -> Estimate:
    return replace(arguments.average([value, value], "exact", 0), samples=0, seed=None)


def degrees_of_freedom(
    learner: Learner,
    y: ArrayLike,
    sigma: float | None = None,
    seed: int = 0,
    *,
    method: str = "auto",
    probes: int | None = None,
    step: float | None = None,
) -> Estimate:
    """Stein's estimate of Σ Cov(f_i, y_i)/σ² from the observed labels `y`, whose noise is σ.

    "exact" and "probes" give tr J, which misses jumps. "black_box" refits at y ± step·z, with
    step = σ/2, which counts them; it is the default for any learner that may jump. The error is
    that of the probes, at these labels.
    """
    y = learner.accept("y", y)
    sigma = None if sigma is None else arguments.positive("sigma", sigma)
    if method == "exact":
        return _exact(leverage(learner, y, step=step).sum())
    return _traces(learner, y, sigma, method, probes, step, seed)[1][0]


def capacity(
    learner: Learner, mean: ArrayLike, sigma: float, *, samples: int = 256, seed: int = 0
) -> Estimate:
    """Σ Cov(f_i, y_i)/σ² for labels ~ N(mean, σ²), by refitting: for a known noiseless `mean`."""
    found = degrees_of_freedom(
        learner, mean, sigma, seed, method="black_box", probes=samples, step=sigma
    )
    return replace(found, method="covariance")


def noise_level(X: ArrayLike, y: ArrayLike) -> float:
    """σ from the residuals of least squares. It is too high where the signal is not linear."""
    X = _checks.inputs("X", X)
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

    @property
    def best_index(self) -> int:
        return int(np.argmin(self.risk.value))

    @property
    def best(self) -> float:
        """The step, time or setting with the lowest risk."""
        return self.stages.values[self.best_index].item()

    @property
    def learner(self) -> Learner:
        """The learner that stops there."""
        return self.stages.member(self.best_index)


def sure(
    learner: Learner,
    y: ArrayLike,
    sigma: float,
    seed: int = 0,
    *,
    method: str = "auto",
    probes: int | None = None,
    step: float | None = None,
) -> Sure:
    """The SURE curve of a training run or a `family`. The noise must be independent and Gaussian.

    Every probe serves all stages. The keywords are those of `degrees_of_freedom`.
    """
    stages, y = stages_of(learner), learner.accept("y", y)
    sigma = arguments.positive("sigma", sigma)
    fitted, df = _traces(stages.together, y, sigma, method, probes, step, seed, len(stages.values))
    error = np.mean((fitted - y) ** 2, axis=1)
    risk = sampling.derive(lambda df: error - sigma**2 + 2 * sigma**2 * df / len(y), df)
    return Sure(stages, risk, df, error)
