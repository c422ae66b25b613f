"""The measurements that `nnft learner` shows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._capacity.influence import Response, leading_response
from nnft.learners._capacity.sure import Sure, degrees_of_freedom, stein_risk, sure
from nnft.learners._flows.grades import grade_profile, harmonics
from nnft.learners._learner import Learner, accept
from nnft.sampling import Estimate


@brief_repr
class Study(NamedTuple):
    """The result of `study`: a learner at its best stage, if it has stages."""

    sigma: float
    curve: Sure | None
    degrees_of_freedom: Estimate
    risk: Estimate
    profile: Estimate
    profile_kind: str
    """Either "taylor", for `grade_profile`, or "harmonics"."""
    response: Response


@sampling.long_job("probes", pure=arguments.PURE_CALL)
def study(
    learner: Learner,
    y: ArrayLike,
    sigma: float,
    seed: int = 0,
    *,
    probes: int = 16,
    rank: int = 16,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Study:
    """What `nnft learner` measures: the best stage by SURE, and the learner's response there.

    Args:
        learner: It must predict at its training inputs.
        y: The observed labels.
        sigma: The standard deviation of their noise; `noise_level` estimates it.
        seed: Of all probes.
        probes: For each trace.
        rank: How many eigenvalues and influential rows to find.
        executor: Where the trainings run: a `concurrent.futures` executor or a Dask client.
        checkpoint: A file that keeps them, so that a rerun continues.

    Returns:
        The SURE `.curve` if there are stages and, at the best one, the `.degrees_of_freedom`, the
        `.risk`, the grade `.profile` and the leading `.response`.

    Examples:
        >>> from nnft import learners
        >>> found = learners.study(learners.Learner(lambda y: y / 2), [1.0, 2.0, 4.0], sigma=1.0)
        >>> float(found.degrees_of_freedom.value), found.response.rows.tolist()
        (1.5, [2, 1, 0])
    """
    seed, rank = _checks.seed(seed), _checks.integer("rank", rank)
    y, sigma = accept(learner, "y", y), arguments.positive("sigma", sigma)
    curve = None
    if learner.stages is not None:
        curve = sure(learner, y, sigma, seed, probes=probes)
        learner = curve.learner
    # Fresh probes: those of the curve chose the stage, which biases their value there downwards.
    df = degrees_of_freedom(learner, y, sigma, _seeds.offset(seed, 1), probes=probes)
    error = curve.training_error[curve.best_index] if curve else np.mean((y - learner(y)) ** 2)
    risk = stein_risk(error, df, sigma, len(y))
    if df.method == "black_box":  # it may jump, or is chaotic, so derivatives say little
        kind, profile, step = "harmonics", harmonics(learner, y, sigma, samples=4, seed=seed), sigma
    else:
        order, step = min(4, learner.highest_order), None
        kind, profile = "taylor", grade_profile(learner, y, sigma, order, samples=8, seed=seed)
    response = leading_response(learner, y, rank, step=step, seed=seed)
    return Study(sigma, curve, df, risk, profile, kind, response)
