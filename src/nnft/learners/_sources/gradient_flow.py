"""Gradient flow as a learner, by the classical Runge–Kutta method.

Not by Diffrax: its default adjoint has no forward derivative, which Taylor mode needs, its
`ForwardMode` no reverse one, and `DirectAdjoint` took 40 times as long for a series to order 4.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PyTree

from nnft import _checks
from nnft._pytrees import Numbers
from nnft.errors import InputError
from nnft.jobs.checkpoints.fingerprint import stored_as
from nnft.kernels._empirical.kernel import Apply
from nnft.learners import _arguments as arguments
from nnft.learners._compiled import Count, LabelMapModule
from nnft.learners._learner import Learner, Stages
from nnft.learners._sources.problem import Problem, half_squared_error
from nnft.learners._types import Loss, ModelInputs
from nnft.tracing.taylor.blind_spots import held

_CHECKPOINTS = 64
_FEWEST_STEPS = 256
_STEPS_PER_DECAY_TIME = 4  # of the stiffest mode at the start
_TOLERANCE = 1e-5  # of the predictions, relative to them and the labels
# For each stage i: a_i, how far it looks ahead along the previous slope, and its weight b_i.
_TABLEAU = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])


@stored_as("Flow")
class GradientFlow(LabelMapModule):
    """The map from labels to the predictions of dθ/dt = −∇L(θ), at evenly spaced checkpoints."""

    problem: Problem
    time: np.ndarray
    steps: Count
    """Between checkpoints; even."""
    checkpoints: int = 1

    def __call__(self, y: Float[Array, " N"]) -> Float[Array, "checkpoints M"]:
        """The predictions, or NaN where a run with half the steps disagrees."""
        steps = self.steps.value
        fine = self._path(y, steps)
        fixed, coarse = held(fine), self._path(held(y), steps // 2)
        # The error goes as h⁴, so it is 1/(2⁴ − 1) of the difference.
        scale = jnp.abs(fixed).max() + jnp.abs(held(y)).max()
        resolved = jnp.abs(fixed - coarse).max(1) / 15 <= _TOLERANCE * scale
        return fine * jnp.where(resolved, 1, jnp.nan)[:, None]

    def _path(self, y: Array, steps: Int[Numbers, ""]) -> Float[Array, "checkpoints M"]:
        start, unravel, gradient = self.problem.flat_gradient(y)
        h = self.time / (steps * self.checkpoints)

        # k_i = ∇L(θ − h·a_i·k_{i−1}),   θ ← θ − h·Σ b_i·k_i
        def step(_: Array, theta: Array) -> Array:
            def stage(state: tuple[Array, Array], row: Numbers) -> tuple[tuple[Array, Array], None]:
                (previous_k, new_theta), (a, b) = state, row
                k = gradient(theta - h * a * previous_k)
                return (k, new_theta - h * b * k), None

            _, new_theta = lax.scan(stage, (jnp.zeros_like(theta), theta), _TABLEAU)[0]
            return new_theta

        def to_checkpoint(theta: Array, _: None) -> tuple[Array, Array]:
            theta = lax.fori_loop(0, steps, jax.checkpoint(step, prevent_cse=False), theta)
            return theta, self.problem.predictions(unravel(theta))

        return lax.scan(to_checkpoint, start, length=self.checkpoints)[1]


def from_flow(
    apply: Apply,
    params: PyTree,
    X: ModelInputs,
    time: float,
    *,
    steps: int | None = None,
    at: ModelInputs | None = None,
    loss: Loss = half_squared_error,
    centre: bool = False,
) -> Learner:
    """Gradient flow, dθ/dt = −∇ loss, with 64 checkpoints.

    Every run is checked against one with half as many steps.

    Args:
        time: How long it flows. Gradient descent covers rate × steps.
        steps: Of the Runge–Kutta method, rounded up to a multiple of 128. By default they follow
            from the initial curvature.

    The other arguments are those of `from_training`.

    Examples:
        One weight under the loss ½(w − y)² reaches (1 − e⁻ᵗ)·y.

        >>> import numpy as np
        >>> from nnft import learners
        >>> flow = learners.from_flow(lambda w, x: x @ w, np.zeros(1), [[1.0]], time=1.0)
        >>> flow([1.0]).round(4)
        array([0.6321])
    """
    problem, time = Problem(apply, params, X, at, loss, centre), arguments.positive("time", time)
    if steps is None:
        needed = _STEPS_PER_DECAY_TIME * time * problem.sharpness()
        if not needed <= arguments.MOST_STEPS:
            raise InputError(
                f"Flowing for this `time` takes {needed:.2g} steps, and the limit is "
                f"{arguments.MOST_STEPS:,}. Shorten it, or scale the inputs down."
            )
        steps = max(_FEWEST_STEPS, math.ceil(needed))
    steps = _checks.integer("steps", steps, 1, arguments.MOST_STEPS)
    each = 2 * math.ceil(steps / (2 * _CHECKPOINTS))
    times = np.arange(1, _CHECKPOINTS + 1) * time / _CHECKPOINTS
    learner = problem.learner(
        GradientFlow(problem, np.asarray(time), Count(each * _CHECKPOINTS)),
        f"The gradient flow diverged, or {each * _CHECKPOINTS:,} steps do not resolve it at these "
        "labels. Raise `steps`.",
    )
    together = replace(
        learner, f=GradientFlow(problem, np.asarray(time), Count(each), _CHECKPOINTS)
    )

    def member(index: int) -> Learner:
        count = range(1, _CHECKPOINTS + 1)[index]
        return replace(
            learner, f=GradientFlow(problem, np.asarray(times[index]), Count(each * count))
        )

    return replace(learner, stages=Stages("time", times, together, member))
