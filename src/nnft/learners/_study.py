"""Ready-made learners for a table of data, and the measurements that `nnft learner` shows."""

from typing import Any, NamedTuple

import numpy as np
import optax
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling
from nnft._files import PathLike
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._capacity import Sure, degrees_of_freedom, sure
from nnft.learners._display import summary
from nnft.learners._experiments import initialised
from nnft.learners._flows import grade_profile, harmonics
from nnft.learners._hats import Response, leading_response
from nnft.learners._learner import Learner, accept
from nnft.learners._problem import Problem, half_squared_error
from nnft.learners._sources import family, from_function, from_sklearn
from nnft.learners._training import from_training
from nnft.sampling import Estimate, Executor

_TREES = 20


def network_learner(
    net: nn.Sequential, X: ArrayLike, steps: int = 1000, rate: float | None = None, seed: int = 0
) -> Learner:
    """Gradient descent on the network less its initial output, for labels of order one.

    The rate is a quarter of the largest stable one at the start, unless it is given.
    """
    x = arguments.features("X", X)
    net = nn.as_network(net)
    params = initialised(net, x, _checks.seed(seed))
    if rate is None:
        problem = Problem(net.apply, params, x, None, half_squared_error, True)
        rate = 0.5 / max(problem.sharpness(), 1e-12)
    optimizer = optax.sgd(arguments.positive("rate", rate))
    return from_training(net.apply, params, x, optimizer, steps, centre=True)


def ridge_path(X: ArrayLike) -> Learner:
    """Ridge regression with an intercept, over penalties that span the spectrum of XᵀX."""
    x = _centred(X)
    axes, values, _ = np.linalg.svd(x, full_matrices=False)
    squares = values[values > 1e-10 * values[0]] ** 2
    penalties = np.geomspace(30 * squares[0], squares[-1] / 30, 40)

    axes = axes[:, : len(squares)]
    shares = squares / (squares + penalties[:, None])
    *members, together = (Learner(Partial(_ridge, axes, s), len(x)) for s in (*shares, shares))
    return family(members, penalties, "penalty", together=together)


def _ridge(axes: Any, kept: Any, y: Any) -> Any:
    return y.mean() + (kept * (y @ axes)) @ axes.T


def lasso_path(X: ArrayLike, y: ArrayLike) -> Learner:
    """The lasso with an intercept, from the penalty that keeps no feature of `y` downwards."""
    from sklearn import linear_model

    x = _centred(X)
    largest = np.abs(arguments.vector("y", y, len(x)) @ x).max() / len(x)
    penalties = (largest or 1.0) * np.geomspace(1, 1e-3, 24)

    def fit(y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        settings = {"alphas": penalties, "tol": 1e-8, "max_iter": 100_000}
        return y.mean() + (x @ linear_model.lasso_path(x, y - y.mean(), **settings)[1]).T

    members = [from_function(lambda y, p=p: fit(y, p[None]), len(x)) for p in penalties]  # type: ignore[misc]
    together = from_function(lambda y: fit(y, penalties), len(x))
    return family(members, penalties, "penalty", together=together)


def forest_path(X: ArrayLike, seed: int = 0) -> Learner:
    """Random forests of 20 trees, with ever smaller leaves."""
    from sklearn.ensemble import RandomForestRegressor

    x = arguments.features("X", X)
    sizes = np.unique(np.geomspace(1, max(len(x) / 6, 2), 6).round().astype(int))[::-1]
    forests = (RandomForestRegressor(_TREES, min_samples_leaf=n, max_features=0.5) for n in sizes)
    members = [from_sklearn(forest, x, seed=_checks.seed(seed) % 2**32) for forest in forests]
    return family(members, sizes, "leaf size")


def _centred(X: ArrayLike) -> np.ndarray:
    x = arguments.features("X", X)
    if not np.ptp(x, axis=0).any():
        raise InputError("Every feature is constant, so there is nothing to fit.")
    return (x - x.mean(0)).reshape(len(x), -1)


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

    def __repr__(self) -> str:
        return summary(self)


@sampling.long_job("probes")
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
    """
    seed, rank = _checks.seed(seed), _checks.integer("rank", rank)
    y, sigma = accept(learner, "y", y), arguments.positive("sigma", sigma)
    curve = None
    if learner.stages is not None:
        curve = sure(learner, y, sigma, seed, probes=probes)
        learner = curve.learner
    # Fresh probes: those of the curve chose the stage, which biases their value there downwards.
    df = degrees_of_freedom(learner, y, sigma, (seed + 1) % 2**63, probes=probes)
    error = curve.training_error[curve.best_index] if curve else np.mean((y - learner(y)) ** 2)
    risk = df * (2 * sigma**2 / len(y)) + (error - sigma**2)
    if learner.may_jump(y):
        kind, profile, step = "harmonics", harmonics(learner, y, sigma, samples=4, seed=seed), sigma
    else:
        order, step = min(4, learner.highest_order), None
        kind, profile = "taylor", grade_profile(learner, y, sigma, order, samples=8, seed=seed)
    response = leading_response(learner, y, rank, step=step, seed=seed)
    return Study(sigma, curve, df, risk, profile, kind, response)
