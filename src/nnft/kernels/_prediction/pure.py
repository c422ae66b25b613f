"""Predictions and the marginal likelihood as pure functions, for jit, grad and vmap.

They work in float64 whatever their inputs and JAX's setting, since kernels are ill-conditioned.
"""

import math
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.typing import ArrayLike

from nnft import _checks, nn
from nnft._pytrees import Numbers
from nnft.errors import InputError, NumericalError
from nnft.kernels._prediction.arguments import checked_kind, checked_spread, precision_of
from nnft.kernels._prediction.float64 import in_float64
from nnft.kernels._prediction.prediction import Prediction
from nnft.kernels._prediction.solver import EPS, fit_tolerance
from nnft.nn._sequential import as_network

Rows = ArrayLike | nn.Inputs
Result = TypeVar("Result")

_dot = partial(jnp.matmul, precision="highest")
_MOST_DOUBLINGS, _SERIES_REACH, _SERIES_TERMS = 64, 1 / 16, 9


class _Regression(NamedTuple):
    """Checked arguments."""

    net: nn.Sequential | None
    x: Numbers | nn.Inputs
    """The training inputs or, without a network, their kernel."""
    y: Numbers
    noise: Numbers
    ridge: Numbers

    def regularised(self, gram: Array) -> Array:
        if gram.shape != (len(self.y), len(self.y)):
            raise InputError(
                f"The kernel has shape {gram.shape}, but `y` has shape {self.y.shape}."
            )
        added = self.noise + self.ridge * jnp.diagonal(gram).mean()
        return gram + jnp.diag(jnp.broadcast_to(added, len(gram)))

    @property
    def targets(self) -> Array:
        return jnp.asarray(self.y).reshape(len(self.y), -1)


def log_marginal_likelihood(
    net: nn.Sequential | ArrayLike,
    x: Rows | None,
    y: ArrayLike,
    *,
    noise: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    kind: str = "nngp",
) -> Array:
    """ln p(y | x) under the network's Gaussian process, as a pure function for jit and grad.

    `net` may be a kernel matrix, with `x=None`. The other arguments are those of `Predictor`.
    Repeated inputs without noise give −∞. Where the kernel's rounding decides the value, it is
    `NumericalError`, or NaN while traced.
    """
    kind = checked_kind(kind)
    if isinstance(net, nn.Layer):
        problem, precision = _regression(as_network(net), _inputs("x", x), y, noise, ridge), EPS
    else:
        problem = _regression(None, _checked("net", net), y, noise, ridge)
        precision = precision_of(net)

    def evaluate(problem: _Regression) -> Array:
        """ln p(y) = −Σₒ (yₒᵀ G⁻¹ yₒ + ln det 2πG)/2, through G = L Lᵀ."""
        net, x = problem.net, problem.x
        gram = jnp.asarray(x if net is None else getattr(net.kernel(x), kind))
        matrix, y = problem.regularised(gram), problem.targets
        factor = jnp.linalg.cholesky(matrix)
        white, pivots = solve_triangular(factor, y, lower=True), jnp.diagonal(factor)
        value = -(white**2).sum() / 2 - y.shape[1] * jnp.log(math.sqrt(2 * math.pi) * pivots).sum()
        # A change δG moves the value by (αᵀ δG α − tr G⁻¹δG)/2, where α = G⁻¹y.
        weights, diagonal = solve_triangular(factor.T, white), jnp.diagonal(matrix)
        sensitivity = (diagonal * ((weights**2).sum(1) + y.shape[1] / pivots**2)).sum()
        trusted = precision * sensitivity <= 1e-2 * jnp.maximum(jnp.abs(value), y.size)
        return jnp.where(_has_repeats(matrix, gram), -jnp.inf, _nan_unless(trusted) * value)

    return _refusing_nan(in_float64(evaluate, problem))


def posterior(
    net: nn.Sequential,
    x: Rows,
    y: ArrayLike,
    x_test: Rows,
    *,
    noise: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    kind: str = "nngp",
    spread: str | None = "variance",
) -> Prediction:
    """`Predictor(net, x, y, …).posterior(x_test)` as a pure function, for jit, grad and vmap.

    A training kernel that is singular, or whose rounding decides the fit, is `NumericalError`, or
    gives NaN while traced.

    Examples:
        The slope of the posterior mean of a fit to sin x, where cos 0.5 = 0.88:

        >>> import jax, numpy as np
        >>> from nnft import kernels, nn
        >>> x = np.linspace(-2, 2, 20)[:, None]
        >>> net = nn.mlp([512], "erf", sigma_w=1.5, sigma_b=0.5)
        >>> def mean(point):
        ...     test = point.reshape(1, 1)
        ...     return kernels.posterior(net, x, np.sin(x[:, 0]), test, noise=1e-4).mean[0]
        >>> print(f"{jax.jit(jax.grad(mean))(np.array(0.5)):.1f}")
        0.9
    """
    problem = _regression(as_network(net), _inputs("x", x), y, noise, ridge)
    predict = partial(_predict, kind=checked_kind(kind), start=kind, spread=checked_spread(spread))
    return _refusing_nan(in_float64(predict, problem, _test_inputs(x_test, x), None))


def gradient_descent(
    net: nn.Sequential,
    x: Rows,
    y: ArrayLike,
    x_test: Rows,
    steps: ArrayLike | None = None,
    learning_rate: ArrayLike = 1.0,
    *,
    noise: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    kind: str = "ntk",
    spread: str | None = "variance",
) -> Prediction:
    """`Predictor(net, x, y, …).gradient_descent(x_test, …)` as a pure function, like `posterior`.

    `steps` is one number, or None for training to convergence. The rate is taken to be small.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft import kernels, nn
        >>> net, x, y = nn.mlp([512], "erf"), jnp.array([[-1.0], [1.0]]), jnp.array([-1.0, 1.0])
        >>> trained = kernels.gradient_descent(net, x, y, x, steps=1000)
        >>> print(trained.mean.round(3))
        [-1.  1.]
    """
    problem, time = _regression(as_network(net), _inputs("x", x), y, noise, ridge), None
    if _checks.is_traced(steps) or not (steps is None or np.array_equal(steps, math.inf)):
        time = _checks.scalar("steps", steps) * _checks.scalar("learning_rate", learning_rate)
        if jnp.ndim(time):
            raise InputError("`steps` and `learning_rate` must be numbers. Use jax.vmap for more.")
    predict = partial(
        _predict, kind=checked_kind(kind), start="nngp", spread=checked_spread(spread)
    )
    return _refusing_nan(in_float64(predict, problem, _test_inputs(x_test, x), time))


def _predict(
    problem: _Regression,
    x_test: Numbers | nn.Inputs,
    time: Array | None,
    *,
    kind: str,
    start: str,
    spread: str | None,
) -> Prediction:
    """Functions drawn from the `start` kernel, then moved to the data by that of `kind`.

    With A = G₊G⁻¹(1 − exp(−τG)), the mean is A y, and the covariance K₊₊ + A K Aᵀ − A K₊ᵀ − K₊Aᵀ.
    """
    net, y = problem.net, problem.targets
    assert net is not None
    train, cross = net.kernel(problem.x)._asdict(), net.kernel(x_test, problem.x)._asdict()
    matrix = problem.regularised(train[kind])
    if time is None:
        solve = partial(cho_solve, (jnp.linalg.cholesky(matrix), True))
    else:
        solve = partial(_dot, _flow(matrix, time / y.size))
    weights, diagonal = solve(y), jnp.diagonal(matrix)
    error = EPS * jnp.sqrt(jnp.median(diagonal) * _dot(diagonal, weights**2).max())
    valid = _nan_unless(error <= fit_tolerance(EPS) * jnp.abs(y).max())
    mean = valid * _dot(cross[kind], weights).reshape(-1, *problem.y.shape[1:])
    if spread is None:
        return Prediction(mean)

    response = solve(cross[kind].T).T
    # In the last layer alone, the ridge is part of the prior, as the labels' noise.
    prior = matrix if kind == start else train[start]
    half = _dot(response, prior) / 2 - cross[start]
    if spread == "variance":
        variance = getattr(net.kernel_diagonal(x_test), start) + 2 * (half * response).sum(1)
        return Prediction(mean, valid * jnp.where(variance < 0, 0, variance))
    change = _dot(half, response.T)
    covariance = valid * (getattr(net.kernel(x_test), start) + change + change.T)
    variance = jnp.diagonal(covariance)
    return Prediction(mean, jnp.where(variance < 0, 0, variance), covariance)


def _flow(matrix: Array, time: Array) -> Array:
    """F(t) = G⁻¹(1 − exp(−tG)), from its series at a short time and F(2t) = 2F − F G F.

    Unlike eigenvectors, this has derivatives where eigenvalues are equal.
    """
    reach = lax.stop_gradient(time * jnp.abs(matrix).sum(1).max())
    doublings = jnp.ceil(jnp.log2(jnp.maximum(reach / _SERIES_REACH, 1)))
    short, identity = time * 2.0**-doublings, jnp.eye(len(matrix), dtype=matrix.dtype)
    series = identity
    for n in range(_SERIES_TERMS, 1, -1):
        series = identity - short / n * _dot(matrix, series)

    def double(both: tuple[Array, Array]) -> tuple[Array, Array]:
        flow, learnt = both  # F and G F
        return 2 * flow - _dot(flow, learnt), 2 * learnt - _dot(learnt, learnt)

    def step(both: tuple[Array, Array], count: Array) -> tuple[tuple[Array, Array], None]:
        return lax.cond(count < doublings, double, lambda same: same, both), None

    first = short * series, short * _dot(matrix, series)
    (flow, _), _ = lax.scan(jax.checkpoint(step), first, jnp.arange(_MOST_DOUBLINGS))
    return flow * _nan_unless(doublings <= _MOST_DOUBLINGS)


def _has_repeats(matrix: Array, gram: Array) -> Array:
    """Whether an input without noise has no variance, or repeats another."""
    diagonal = jnp.diagonal(matrix)
    sums = diagonal[:, None] + diagonal
    repeats = jnp.triu(sums - 2 * matrix <= 16 * EPS * sums, 1).any(1) | (diagonal == 0)
    return (repeats & (diagonal == jnp.diagonal(gram))).any()


def _nan_unless(condition: Array) -> Array:
    """A factor, so that derivatives are NaN with the value."""
    return jnp.where(condition, 1.0, jnp.nan)


def _refusing_nan(result: Result) -> Result:
    leaves = jax.tree.leaves(result)
    if not any(map(_checks.is_traced, leaves)) and any(np.isnan(leaf).any() for leaf in leaves):
        raise NumericalError(
            "The training kernel is singular, overflows, or is so ill-conditioned that its "
            "rounding decides the result. Set or raise `noise` or `ridge`, standardise the inputs, "
            "or give a precomputed kernel in float64."
        )
    return result


def _regression(
    net: nn.Sequential | None,
    x: Numbers | nn.Inputs,
    y: ArrayLike,
    noise: ArrayLike,
    ridge: ArrayLike,
) -> _Regression:
    y, noise, ridge = _checked("y", y), _checked("noise", noise, 0), _checked("ridge", ridge, 0)
    if y.ndim not in (1, 2):
        raise InputError(f"`y` must have shape (inputs,) or (inputs, outputs), not {y.shape}.")
    if noise.shape not in ((), y.shape[:1]) or ridge.shape:
        raise InputError("`ridge` must be a number, and `noise` one or one for each input.")
    return _Regression(net, x, y, noise, ridge)


def _test_inputs(x_test: Rows, x: Rows) -> Numbers | nn.Inputs:
    return _inputs("x_test", _checks.same_columns("x_test", x_test, x))


def _inputs(name: str, x: Rows | None) -> Numbers | nn.Inputs:
    return x if isinstance(x, nn.Inputs) else _checked(name, x)


def _checked(name: str, value: ArrayLike | None, low: float = -math.inf) -> Numbers:
    """Floats, which stay in NumPy and float64 unless they are being traced."""
    if any(map(_checks.is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value) * 1.0
    return _checks.array(name, value, low)
