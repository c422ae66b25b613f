"""Learners that train a JAX model with an optax optimiser, in one phase or several."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float, Int, PyTree
from numpy.typing import ArrayLike

from nnft import _checks, _memory, _seeds
from nnft._optimizers import optax_updates
from nnft._pytrees import Numbers
from nnft.errors import InputError
from nnft.jobs.checkpoints.fingerprint import stored_as
from nnft.jobs.devices import full_precision
from nnft.kernels._empirical.kernel import Apply
from nnft.learners import _arguments as arguments
from nnft.learners._compiled import Count, LabelMapModule
from nnft.learners._learner import Learner, Stages
from nnft.learners._sources.problem import Problem, half_squared_error
from nnft.learners._types import Loss, ModelInputs
from nnft.tracing.traced import Traced

_USUAL_CHECKPOINTS = 80
_MOST_CHECKPOINTS = 10**5


class Phase(NamedTuple):
    """A stretch of training, for `from_phases`.

    Attributes:
        optimizer: An optax optimiser. Its state carries over while it is the same object.
        steps: How many steps it takes.
        rows: The rows to train on: all, one list, or a batch for each step, shape (steps, batch).
    """

    optimizer: optax.GradientTransformation
    steps: int
    rows: ArrayLike | None = None


class _TrainingState(NamedTuple):
    params: PyTree[Array]
    optimizer_state: optax.OptState


@stored_as("_Leg")
class _CheckedPhase(eqx.Module):
    """A `Phase` whose optimiser's settings and number of steps are data to the compiled code."""

    init: Callable[[PyTree], optax.OptState] | None
    """None goes on with the optimiser's state from the phase before."""
    update: Callable[..., tuple[PyTree, optax.OptState]]
    steps: Count
    rows: Int[Numbers, "*steps batch"] | None


@stored_as("Training")
class TrainingRun(LabelMapModule):
    """The map from labels to predictions: at the end or, with `every`, at each checkpoint."""

    problem: Problem
    phases: tuple[_CheckedPhase, ...] = eqx.field(metadata={"stored_as": "legs"})
    every: Count | None = None
    checkpoints: tuple[int, ...] = ()
    """How many each phase has."""

    def __call__(self, y: Float[Array, " N"]) -> Float[Array, "*checkpoints M"]:
        _, predictions = self.run(y)
        return predictions

    def run(self, y: Float[Array, " N"]) -> tuple[PyTree[Array], Float[Array, "*checkpoints M"]]:
        """The trained parameters, and the predictions."""
        state, by_phase = _TrainingState(self.problem.model.trained, None), []
        for index, phase in enumerate(self.phases):
            if phase.init is not None:
                state = _TrainingState(state.params, phase.init(state.params))
            state, predictions = self._run_phase(index, state, y)
            by_phase.append(predictions)
        return state.params, by_phase[-1] if self.every is None else jnp.concatenate(by_phase)

    def _run_phase(
        self, index: int, state: _TrainingState, y: Array
    ) -> tuple[_TrainingState, Array]:
        problem, targets, phase = self.problem, self.problem.targets(y), self.phases[index]
        batched = phase.rows is not None and phase.rows.ndim == 2

        def step(number: Array, state: _TrainingState) -> _TrainingState:
            rows = jnp.asarray(phase.rows)[number] if batched else phase.rows
            objective = partial(problem.objective, targets=targets, rows=rows)
            value, gradient = jax.value_and_grad(objective)(state.params)
            update = phase.update
            if not isinstance(update, Traced):  # a line search
                update = partial(update, objective=objective)
            params, optimizer_state = update(*state, gradient, value.astype(float))
            return _TrainingState(params, optimizer_state)

        def to_checkpoint(
            state: _TrainingState, span: tuple[Numbers | int, Numbers]
        ) -> tuple[_TrainingState, Array]:
            start, stop = span
            lean = jax.checkpoint(step, prevent_cse=False)  # reverse mode keeps only the states
            state = lax.fori_loop(start, stop, lean, state)
            return state, problem.unless_diverged(state.params, y, None if batched else phase.rows)

        if self.every is None:
            return to_checkpoint(state, (0, phase.steps.value))
        ends = jnp.arange(self.checkpoints[index] + 1) * self.every.value
        ends = jnp.minimum(ends, phase.steps.value)
        return lax.scan(to_checkpoint, state, (ends[:-1], ends[1:]))

    def stopped(self, steps: int) -> "TrainingRun":
        """The same run, ended after this many steps in all."""
        kept = []
        for phase in self.phases:
            length = int(phase.steps.value)
            if steps > 0:
                kept.append(replace(phase, steps=Count(min(steps, length))))
            steps -= length
        return TrainingRun(self.problem, tuple(kept))


def from_training(
    apply: Apply,
    params: PyTree,
    X: ModelInputs,
    optimizer: optax.GradientTransformation,
    steps: int = 2000,
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    at: ModelInputs | None = None,
    loss: Loss = half_squared_error,
    centre: bool = False,
    every: int | None = None,
) -> Learner:
    """The learner that trains a JAX model on its labels, in float64.

    Args:
        apply: `apply(params, X)` gives one row of outputs for each input.
        params: The parameters to start from, as any pytree: arrays, Flax variables or an Equinox
            model.
        X: The training inputs, one in each row, or a tuple or dict of such arrays.
        optimizer: An optax optimiser.
        steps: How many steps to train for.
        batch_size: Makes it SGD. By default each step takes all rows.
        shuffle: Reshuffle in each epoch, or else draw each batch independently.
        seed: Fixes the batches.
        at: The inputs to predict at, if not `X`.
        loss: `loss(predictions, labels)`, both of shape (rows, outputs).
        centre: Subtract the model's initial output.
        every: The steps between checkpoints, which are its stages. By default there are up to 80.

    Examples:
        Each step at the rate ½ halves this model's residual, so three fit 7/8 of the label.

        >>> import numpy as np, optax
        >>> from nnft import learners
        >>> def line(weights, x):
        ...     return x @ weights
        >>> learner = learners.from_training(line, np.zeros(1), [[1.0]], optax.sgd(0.5), steps=3)
        >>> learner([8.0])
        array([7.])
    """
    problem = Problem(apply, params, X, at, loss, centre)
    steps, random = _steps(steps), _seeds.generator(seed)
    rows, shuffle = None, _checks.flag("shuffle", shuffle)
    if batch_size is not None:
        rows = _batches(problem.shape[0], batch_size, steps, shuffle, random)
    return _trained(problem, [Phase(optimizer, steps, rows)], every)


def from_phases(
    apply: Apply,
    params: PyTree,
    X: ModelInputs,
    phases: Sequence[Phase],
    *,
    at: ModelInputs | None = None,
    loss: Loss = half_squared_error,
    centre: bool = False,
    every: int | None = None,
) -> Learner:
    """A curriculum, or pre-training and fine-tuning: each `Phase` goes on from the one before.

    The other arguments are those of `from_training`. Each phase ends on a checkpoint.
    """
    phases = arguments.listed("phases", phases)
    for phase in phases:
        _checks.instance("phases", phase, Phase, "a list of Phase(optimizer, steps, rows)")
    return _trained(Problem(apply, params, X, at, loss, centre), phases, every)


def _steps(value: int) -> int:
    return _checks.integer("steps", value, 1, arguments.MOST_STEPS)


def _batches(
    rows: int, size: int, steps: int, shuffle: bool, random: np.random.Generator
) -> np.ndarray:
    """The rows of each step's batch, shape (steps, size)."""
    size = _checks.integer("batch_size", size, 1, rows)
    _memory.within_ram("The order of the batches", 48 * steps * size, "Use fewer `steps`")
    if not shuffle:
        return random.integers(rows, size=(steps, size))
    epochs = np.tile(np.arange(rows), (math.ceil(steps * size / rows), 1))
    return random.permuted(epochs, axis=1).ravel()[: steps * size].reshape(steps, size)


def _spacing(steps: Sequence[int], every: int | None) -> int:
    """The steps between checkpoints. By default they divide every phase, if enough are left."""
    if every is not None:
        return _checks.integer("every", every, math.ceil(sum(steps) / _MOST_CHECKPOINTS), 10**12)
    least, common = math.ceil(sum(steps) / _USUAL_CHECKPOINTS), int(np.gcd.reduce(steps))
    return next((size for size in range(least, 2 * least + 1) if common % size == 0), least)


def _update(
    optimizer: optax.GradientTransformation,
    params: PyTree[Array],
    state: optax.OptState,
    gradient: PyTree[Array],
    value: Float[Array, ""],
    objective: Callable[[PyTree], Array] | None = None,
) -> tuple[PyTree[Array], optax.OptState]:
    updates, state = optax_updates(optimizer, state, params, gradient, value, objective)
    return optax.apply_updates(params, updates), state


def _checked_phase(problem: Problem, phase: Phase, restart: bool) -> _CheckedPhase:
    optimizer, params = phase.optimizer, problem.model.trained
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError("`optimizer` must be an optax optimiser, such as optax.sgd(0.1).")
    steps, count = _steps(phase.steps), problem.shape[0]
    rows = None if phase.rows is None else arguments.indices("rows", phase.rows, count)
    if rows is not None and rows.shape[:-1] not in ((), (steps,)):
        raise InputError(f"`rows` must be one list, or a list for each of the {steps} steps.")
    update: Callable[..., tuple[PyTree, optax.OptState]] = jax.tree_util.Partial(_update, optimizer)
    with full_precision():
        init = Traced(optimizer.init, params)
        with suppress(TypeError):  # a line search needs the objective itself
            update = Traced(update, params, init.result, params, np.float64(0))
    checked = _CheckedPhase(init if restart else None, update, Count(steps), rows)
    _checks.concrete("optimizer", checked, arguments.PURE_CALL)
    return _checks.frozen("optimizer", checked)


def _trained(problem: Problem, phases: Sequence[Phase], every: int | None) -> Learner:
    """The learner at the end of the last phase, with the checkpoints as its stages."""
    restarts = [True, *(old.optimizer is not new.optimizer for old, new in pairwise(phases))]
    checked = tuple(
        _checked_phase(problem, phase, restart)
        for phase, restart in zip(phases, restarts, strict=True)
    )
    lengths = [int(phase.steps.value) for phase in checked]
    every = _spacing(lengths, every)
    within_phase = [np.append(np.arange(every, length, every), length) for length in lengths]
    steps = np.concatenate([ends + sum(lengths[:index]) for index, ends in enumerate(within_phase)])
    training = TrainingRun(problem, checked)
    learner = problem.learner(
        training,
        "Training diverged: its loss grew more than tenfold. Lower the learning rate, or scale "
        "the inputs and labels.",
    )
    checkpoints = tuple(map(len, within_phase))
    together = replace(learner, f=TrainingRun(problem, checked, Count(every), checkpoints))

    def member(index: int) -> Learner:
        return replace(learner, f=training.stopped(int(steps[index])))

    return replace(learner, stages=Stages("step", steps, together, member))
