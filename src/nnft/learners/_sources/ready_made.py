"""Ready-made learners for a table of data."""

from functools import partial

import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, nn
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner
from nnft.learners._sources.black_boxes import from_function
from nnft.learners._sources.combined import family
from nnft.learners._sources.problem import Problem, half_squared_error, initialised
from nnft.learners._sources.training import from_training
from nnft.nn._sequential import as_network

_TREES = 20


def network_learner(
    net: nn.Sequential,
    X: ArrayLike,
    steps: int = 1000,
    learning_rate: float | None = None,
    seed: int = 0,
) -> Learner:
    """Gradient descent on a network less its initial output, for labels of order one.

    Args:
        net: A network from `nnft.nn`.
        X: The training inputs, one in each row.
        steps: How many steps to train for.
        learning_rate: By default a quarter of the largest stable one at the start.
        seed: Of the initial weights.
    """
    x = arguments.features("X", X)
    net = as_network(net)
    params = initialised(net, x, _checks.seed(seed))
    if learning_rate is None:
        problem = Problem(net.apply, params, x, None, half_squared_error, True)
        learning_rate = 0.5 / max(problem.sharpness(), 1e-12)  # descent is stable below 2/sharpness
    optimizer = optax.sgd(arguments.positive("learning_rate", learning_rate))
    return from_training(net.apply, params, x, optimizer, steps, centre=True)


def ridge_path(X: ArrayLike) -> Learner:
    """Ridge regression with an intercept, over penalties that span the spectrum of XᵀX."""
    x = _centred(X)
    axes, values, _ = np.linalg.svd(x, full_matrices=False)
    squares = values[values > 1e-10 * values[0]] ** 2
    penalties = np.geomspace(30 * squares[0], squares[-1] / 30, 40)

    axes = _checks.frozen("X", axes[:, : len(squares)])  # one copy for all members
    shares = squares / (squares + penalties[:, None])
    members = [Learner(Partial(_ridge, axes, kept), len(x)) for kept in shares]
    together = Learner(Partial(_ridge, axes, shares), len(x))
    return family(members, penalties, "penalty", together=together)


def _ridge(axes: Float[Array, "N modes"], kept: Float[Array, "... modes"], y: Array) -> Array:
    """Each principal axis keeps the share μ/(μ + λ) of the labels, for its eigenvalue μ."""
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

    members = [from_function(partial(fit, penalties=p[None]), len(x)) for p in penalties]
    together = from_function(partial(fit, penalties=penalties), len(x))
    return family(members, penalties, "penalty", together=together)


def forest_path(X: ArrayLike, seed: int = 0) -> Learner:
    """Random forests of 20 trees, with ever smaller leaves."""
    from sklearn.ensemble import RandomForestRegressor

    x, seed = (
        arguments.finite_copy("X", arguments.features("X", X), 1e38),
        _checks.seed(seed) % 2**32,
    )
    x = x.reshape(len(x), -1).astype(np.float32)  # as the trees want it
    sizes = np.unique(np.geomspace(1, max(len(x) / 6, 2), 6).round().astype(int))[::-1]
    forest = RandomForestRegressor(_TREES, max_features=0.5, random_state=seed)
    forest.fit(x, np.zeros(len(x)))
    seeds = [tree.random_state for tree in forest.estimators_]
    counts = [
        np.bincount(rows, minlength=len(x)).astype(float) for rows in forest.estimators_samples_
    ]
    members = [from_function(partial(_forest, x, seeds, counts, n), len(x)) for n in sizes]
    return family(members, sizes, "leaf size")


def _forest(
    x: np.ndarray, seeds: list[int], counts: list[np.ndarray], leaf: int, y: np.ndarray
) -> np.ndarray:
    """Refit a forest's trees to new labels. The forest itself spends half its time on checks."""
    import sklearn
    from sklearn.tree import DecisionTreeRegressor

    random, total = np.random.RandomState(), np.zeros(len(x))
    tree = DecisionTreeRegressor(min_samples_leaf=leaf, max_features=0.5, random_state=random)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        for seed, weights in zip(seeds, counts, strict=True):
            random.seed(seed)
            total += tree.fit(x, y, weights, check_input=False).predict(x, check_input=False)
    return total / len(seeds)


def _centred(X: ArrayLike) -> np.ndarray:
    x = arguments.features("X", X)
    if not np.ptp(x, axis=0).any():
        raise InputError("Every feature is constant, so there is nothing to fit.")
    return (x - x.mean(0)).reshape(len(x), -1)
