"""Gradient flow as a learner, by the classical Runge–Kutta method."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from nnft import _checks
from nnft.kernels._empirical import Apply
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, Stages
from nnft.learners._training import Loss, Problem, half_squared_error

_CHECKPOINTS = 64
_FEWEST_STEPS = 256
_STEPS_PER_DECAY_TIME = 4
_TOLERANCE = 1e-5
# For each stage: how far it looks ahead along the previous slope, and its weight.
_TABLEAU = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])


class Flow(eqx.Module):
    problem: Problem
    time: np.ndarray
    steps: int
    """Between checkpoints; even."""
    checkpoints: int
    whole_path: bool = False

    def __call__(self, y: Array) -> Array:
        fine = self._path(y, self.steps)
        fixed, coarse = lax.stop_gradient(fine), self._path(lax.stop_gradient(y), self.steps // 2)
        # The method is of fourth order, so the error is a fifteenth of the difference.
        scale = jnp.abs(fixed).max() + jnp.abs(lax.stop_gradient(y)).max()
        resolved = jnp.abs(fixed - coarse).max(1) / 15 <= _TOLERANCE * scale
        checked = fine * jnp.where(resolved, 1, jnp.nan)[:, None]
        return checked if self.whole_path else checked[-1]

    def _path(self, y: Array, steps: int) -> Array:
        start, unravel = ravel_pytree(self.problem.model.trained)
        targets, h = self.problem.targets(y), self.time / (steps * self.checkpoints)
        gradient = jax.grad(lambda theta: self.problem.objective(unravel(theta), targets))

        def step(theta: Array, _: None) -> tuple[Array, None]:
            def stage(state: tuple[Array, Array], row: Any) -> tuple[tuple[Array, Array], None]:
                slope = gradient(theta - h * row[0] * state[0])
                return (slope, state[1] - h * row[1] * slope), None

            return lax.scan(stage, (jnp.zeros_like(theta), theta), _TABLEAU)[0][1], None

        def stretch(theta: Array, _: None) -> tuple[Array, Array]:
            theta = lax.scan(jax.checkpoint(step, prevent_cse=False), theta, length=steps)[0]
            return theta, self.problem.predictions(unravel(theta))

        return lax.scan(stretch, start, length=self.checkpoints)[1]


@eqx.filter_jit
def _sharpness(problem: Problem) -> Array:
    start, unravel = ravel_pytree(problem.model.trained)
    targets = problem.targets(jnp.zeros(problem.shape))
    gradient = jax.grad(lambda theta: problem.objective(unravel(theta), targets))

    def iterate(_: Any, v: Array) -> Array:
        return jax.jvp(gradient, (start,), (v / (jnp.linalg.norm(v) + 1e-300),))[1]

    return jnp.linalg.norm(lax.fori_loop(0, 32, iterate, jnp.cos(jnp.arange(len(start)) ** 2.0)))


def sharpness(problem: Problem) -> float:
    """The largest curvature of the loss at the start, for zero labels, by power iteration."""
    with jax.enable_x64():
        return float(_sharpness(problem))


def from_flow(
    apply: Apply,
    params: Any,
    X: Any,
    time: float,
    *,
    steps: int | None = None,
    at: Any = None,
    loss: Loss = half_squared_error,
    centre: bool = False,
) -> Learner:
    """dθ/dt = −∇ loss until `time`, with 64 checkpoints. Other arguments as in `from_training`.

    The number of steps follows from the initial curvature, and is rounded up to a multiple of 128.
    Every run is checked against one with half as many.
    """
    problem, time = Problem(apply, params, X, at, loss, centre), arguments.positive("time", time)
    if steps is None:
        steps = max(_FEWEST_STEPS, math.ceil(_STEPS_PER_DECAY_TIME * time * sharpness(problem)))
    each = 2 * math.ceil(_checks.integer("steps", steps, 1, 10**8) / (2 * _CHECKPOINTS))
    times = np.arange(1, _CHECKPOINTS + 1) * time / _CHECKPOINTS
    learner = problem.learner(
        Flow(problem, np.asarray(time), each, _CHECKPOINTS),
        f"The gradient flow diverged, or {each * _CHECKPOINTS:,} steps do not resolve it at these "
        "labels. Raise `steps`.",
    )
    together = replace(learner, f=Flow(problem, np.asarray(time), each, _CHECKPOINTS, True))

    def member(index: int) -> Learner:
        count = range(1, _CHECKPOINTS + 1)[index]
        return replace(learner, f=Flow(problem, np.asarray(times[index]), each, count))

    return replace(learner, stages=Stages("time", times, together, member))
