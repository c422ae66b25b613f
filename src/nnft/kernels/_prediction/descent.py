"""Gradient descent in function space, step by step, with any loss."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._pytrees import Numbers
from nnft.errors import InputError, NumericalError
from nnft.jobs.edits import notice_edits
from nnft.kernels._empirical.recompiling import Current
from nnft.kernels._prediction.arguments import checked_steps

Loss = Callable[[Array, Array], Array]


class Trajectory(NamedTuple):
    """Outputs after training. With several numbers of steps, they are the first axis."""

    train: np.ndarray
    test: np.ndarray | None
    loss: np.ndarray


class _Momentum(NamedTuple):
    """With the loss's gradient g at each step: velocity → momentum·velocity + g."""

    total: Numbers
    """Σ rate·velocity over the steps so far. The outputs are start − ntk·total."""
    velocity: Numbers


def squared_error(outputs: Array, y: Array) -> Array:
    return ((outputs - y) ** 2).mean() / 2


def descend(
    ntk: ArrayLike,
    y: ArrayLike,
    steps: ArrayLike,
    learning_rate: float,
    *,
    loss: Loss = squared_error,
    momentum: float = 0.0,
    ntk_test: ArrayLike | None = None,
    start: ArrayLike | None = None,
    start_test: ArrayLike | None = None,
) -> Trajectory:
    """The outputs of a linearised network that `optax.sgd(learning_rate, momentum)` trains.

    Args:
        ntk: The training kernel: (P, P), or (P, P, outputs, outputs).
        y: The targets, as `loss` takes them.
        steps: A whole number, or a list of them.
        learning_rate: See `max_learning_rate`.
        loss: A JAX function of the outputs and `y` that gives one number.
        momentum: From 0 up to 1.
        ntk_test: The kernel between test and training inputs, for the outputs at the former.
        start: The outputs before training; zeros in the shape of `y` if left out.
        start_test: The same at the test inputs.
    """
    _checks.array("y", y)  # class numbers stay whole
    y, counts, loss = np.asarray(y), checked_steps(steps), _checks.function("loss", loss)
    notice_edits(loss)
    whole = [_checks.integer("steps", n, 0, 10**9) for n in counts.ravel().tolist()]
    first = np.zeros(y.shape) if start is None else _checks.array("start", start)
    if first.ndim not in (1, 2) or first.shape[:1] != y.shape[:1]:
        raise InputError("`y` and `start` must have shape (P,) or (P, outputs), with the same P.")
    if loss is squared_error and first.shape != y.shape:
        raise InputError(f"`start` must have the shape of `y`, {y.shape}, not {first.shape}.")
    ntk = _kernel("ntk", ntk, first.shape, len(first))
    rate = np.float64(_checks.real("learning_rate", learning_rate, 0))
    momentum = np.float64(_checks.real("momentum", momentum, 0, 1 - 1e-9))
    state, done = _Momentum(np.zeros_like(first), np.zeros_like(first)), 0
    totals, outputs, losses = {}, {}, {}
    with jax.enable_x64():
        arrays: tuple[Array, Array, Array] = jax.device_put((ntk, y, first))
        current = Current(loss)
        for stop in sorted({0, *whole}):
            more, done = np.asarray(stop - done), stop
            state, *found = _advance(current, *arrays, state, more, rate, momentum)
            totals[stop], outputs[stop], losses[stop] = map(np.asarray, (state.total, *found))
            # A loss far above its start is divergence, even while it is still finite.
            limit = 1e3 * (np.abs(losses[0]) + 1e-300)
            if not (np.isfinite(outputs[stop]).all() and losses[stop] <= limit):
                raise NumericalError(
                    f"Training diverged within {stop:,} steps. Lower `learning_rate`; for the "
                    "squared error, kernels.max_learning_rate gives the limit."
                )
        total, train, values = (
            np.array([by_step[stop] for stop in whole]) for by_step in (totals, outputs, losses)
        )
        test = None
        if ntk_test is not None:
            cross = _kernel("ntk_test", ntk_test, first.shape, None)
            moved = np.asarray(jax.vmap(_times, (None, 0))(cross, total))
            before = np.zeros(()) if start_test is None else _checks.array("start_test", start_test)
            if before.shape not in ((), moved.shape[1:]):
                raise InputError(f"`start_test` must have shape {moved.shape[1:]}.")
            test = before - moved
    chosen = slice(None) if counts.ndim else 0
    return Trajectory(train[chosen], None if test is None else test[chosen], values[chosen])


def max_learning_rate(ntk: ArrayLike, outputs: int = 1, momentum: float = 0.0) -> float:
    """The rate 2(1 + momentum)·P·outputs/λ beyond which half the mean squared error diverges.

    λ is the largest eigenvalue of the NTK, which is (P, P) or (P, P, outputs, outputs).
    """
    ntk = _checks.inputs("ntk", ntk)
    outputs = ntk.shape[-1] if ntk.ndim == 4 else _checks.integer("outputs", outputs)
    count, matrix = len(ntk) * outputs, _kernel("ntk", ntk, (len(ntk), outputs), len(ntk))
    matrix = matrix.swapaxes(1, 2).reshape(count, count) if ntk.ndim == 4 else matrix
    if not matrix.any():
        return float("inf")
    if len(matrix) < 64:
        largest = np.linalg.eigvalsh(matrix)[-1]
    else:
        guess = np.random.default_rng(0).normal(size=len(matrix))
        largest = scipy.sparse.linalg.eigsh(
            matrix, 1, which="LA", v0=guess, return_eigenvectors=False
        )[0]
    return float(2 * (1 + _checks.real("momentum", momentum, 0, 1)) * count / largest)


def _kernel(name: str, kernel: ArrayLike, outputs: tuple[int, ...], rows: int | None) -> np.ndarray:
    kernel = _checks.inputs(name, kernel)
    plain = (rows or len(kernel), outputs[0])
    if kernel.shape not in (plain, plain + (outputs[1:] or (1,)) * 2):
        raise InputError(f"`{name}` must have shape {plain}, or that and two axes over outputs.")
    return kernel


def _times(kernel: Numbers, weights: Numbers) -> Array:
    if kernel.ndim == 2:
        return jnp.matmul(kernel, weights, precision="highest")
    columns = weights.reshape(len(weights), -1)
    product = jnp.einsum("ijoq,jq->io", kernel, columns, precision="highest")
    return product.reshape(-1, *weights.shape[1:])


@eqx.filter_jit
def _advance(
    loss: Loss,
    ntk: Array,
    y: Array,
    start: Array,
    state: _Momentum,
    steps: np.ndarray,
    rate: np.float64,
    momentum: np.float64,
) -> tuple[_Momentum, Array, Array]:
    """The state after so many more steps, with its outputs and their loss."""

    def step(_: Array, state: _Momentum) -> _Momentum:
        velocity = momentum * state.velocity + jax.grad(loss)(start - _times(ntk, state.total), y)
        return _Momentum(state.total + rate * velocity, velocity)

    state = lax.fori_loop(0, steps, step, state)
    outputs = start - _times(ntk, state.total)
    return state, outputs, loss(outputs, y)
