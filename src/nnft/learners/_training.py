"""Learners that train a JAX model with an optax optimiser, in one phase or several."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError
from nnft.kernels._empirical import Apply, Model
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, Stages

Loss = Callable[[Array, Array], Array]

_MOST_CHECKPOINTS = 80
_MOST_STEPS = 10**8
# Training has diverged when its loss ends above growth × the first loss + floor.
_LOSS_GROWTH, _LOSS_FLOOR = 10.0, 0.01


def half_squared_error(predictions: Array, labels: Array) -> Array:
    return jnp.mean((predictions - labels) ** 2) / 2


def in_float64(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return np.asarray(leaf, np.float64) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(convert, tree)


class Problem(eqx.Module):
    """A model, its training inputs and loss, and the inputs at which it predicts."""

    model: Model
    x: Any
    at: Any
    loss: Loss
    centre: bool
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, apply: Apply, params: Any, x: Any, at: Any, loss: Loss, centre: bool):  # noqa: ANN204
        self.model, self.loss, self.centre = Model(apply, in_float64(params)), loss, centre
        self.x, self.at = _inputs("X", x), None if at is None else _inputs("at", at)
        with jax.enable_x64():
            self.shape = jax.eval_shape(lambda: self.model(self.model.trained, self.x)).shape

    def start(self, x: Any) -> Any:
        return self.model(self.model.trained, x) if self.centre else None

    def targets(self, y: Array) -> tuple[Array, Any]:
        """The labels by row, and the output that centring subtracts."""
        return y.reshape(self.shape), self.start(self.x)

    def objective(self, trained: Any, targets: tuple[Array, Any], rows: Any = None) -> Array:
        data = self.x, *targets
        x, labels, start = (
            data if rows is None else jax.tree.map(lambda a: jnp.asarray(a)[rows], data)
        )
        output = self.model(trained, x)
        return self.loss(output if start is None else output - start, labels)

    def predictions(self, trained: Any) -> Array:
        x = self.x if self.at is None else self.at
        output = self.model(trained, x)
        return (output - self.start(x) if self.centre else output).ravel()

    def unless_diverged(self, trained: Any, y: Array, rows: Any = None) -> Array:
        """The predictions, or NaN if the loss has grown far past where it began."""
        fixed, targets = lax.stop_gradient((trained, self.targets(y)))
        first, last = (self.objective(p, targets, rows) for p in (self.model.trained, fixed))
        fine = last <= _LOSS_GROWTH * jnp.abs(first) + _LOSS_FLOOR
        return self.predictions(trained) * jnp.where(fine, 1, jnp.nan)

    def learner(self, f: Callable[[Array], Array], failure: str) -> Learner:
        labels = self.shape[0] * self.shape[1]
        return Learner(f, labels, in_sample=self.at is None, explain=lambda _: failure)


def _inputs(name: str, x: Any) -> Any:
    if isinstance(x, list) or hasattr(x, "__array__"):
        tokens = np.asarray(x).dtype.kind in "iu"
        return np.asarray(x) if tokens else arguments.finite(name, x)
    return in_float64(x)


class Phase(NamedTuple):
    """A stretch of training. The optimiser's state carries over while it is the same object."""

    optimizer: Any
    steps: int
    rows: ArrayLike | None = None
    """The rows to train on: all, one list, or a batch for each step, of shape (steps, batch)."""


class Training(eqx.Module):
    """The map from labels to predictions: at the end or, with `every`, at each checkpoint."""

    problem: Problem
    phases: tuple[Phase, ...]
    restarts: tuple[bool, ...]
    every: int | None = None

    def __call__(self, y: Array) -> Array:
        return self.run(y)[1]

    def run(self, y: Array) -> tuple[Any, Array]:
        """The trained parameters, and the predictions."""
        state, seen = (self.problem.model.trained, None), []
        for phase, restart in zip(self.phases, self.restarts, strict=True):
            if restart:
                state = state[0], phase.optimizer.init(state[0])
            state, predictions = self._run_phase(phase, state, y)
            seen.append(predictions)
        return state[0], jnp.concatenate(seen) if self.every else seen[-1]

    def _run_phase(self, phase: Phase, state: Any, y: Array) -> tuple[Any, Array]:
        problem, targets = self.problem, self.problem.targets(y)
        update = optax.with_extra_args_support(phase.optimizer).update
        given: Any = None if phase.rows is None else jnp.asarray(phase.rows)
        rows, batches = (None, given) if np.ndim(given) == 2 else (given, None)

        def step(state: Any, batch: Any) -> tuple[Any, None]:
            def objective(trained: Any) -> Array:
                return problem.objective(trained, targets, rows if batch is None else batch)

            value, grad = jax.value_and_grad(objective)(state[0])
            updates, memory = update(
                grad, state[1], state[0], value=value, grad=grad, value_fn=objective
            )
            return (optax.apply_updates(state[0], updates), memory), None

        def stretch(state: Any, batches: Any) -> tuple[Any, Array]:
            lean = jax.checkpoint(step, prevent_cse=False)  # reverse mode keeps only the states
            state = lax.scan(lean, state, batches, self.every or phase.steps)[0]
            return state, problem.unless_diverged(state[0], y, rows)

        if not self.every:
            return stretch(state, batches)
        count = phase.steps // self.every
        grouped = None if batches is None else batches.reshape(count, self.every, -1)
        return lax.scan(stretch, state, grouped, count)

    def stopped(self, steps: int) -> "Training":
        kept = []
        for phase in self.phases:
            if steps > 0:
                rows: Any = phase.rows
                rows = rows[:steps] if np.ndim(rows) == 2 else rows
                kept.append(Phase(phase.optimizer, min(steps, phase.steps), rows))
            steps -= phase.steps
        return Training(self.problem, tuple(kept), self.restarts[: len(kept)])


def from_training(
    apply: Apply,
    params: Any,
    X: Any,
    optimizer: Any,
    steps: int = 2000,
    *,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    at: Any = None,
    loss: Loss = half_squared_error,
    centre: bool = False,
    every: int | None = None,
) -> Learner:
    """Train `apply(params, X)` from `params`, and predict at X or at the inputs `at`.

    With `batch_size` it is SGD on batches fixed by `seed`: reshuffled in each epoch, or with
    `shuffle=False` drawn independently. `centre` subtracts the initial output from the model.
    Checkpoints are `every` steps apart; by default there are up to 80.
    """
    problem = Problem(apply, params, X, at, loss, centre)
    rows, steps = None, _checks.integer("steps", steps, 1, _MOST_STEPS)
    if batch_size is not None:
        rows = draw_batches(problem.shape[0], batch_size, steps, shuffle, seed)
    return _trained(problem, [Phase(optimizer, steps, rows)], every)


def from_phases(
    apply: Apply,
    params: Any,
    X: Any,
    phases: Sequence[Phase],
    *,
    at: Any = None,
    loss: Loss = half_squared_error,
    centre: bool = False,
    every: int | None = None,
) -> Learner:
    """A curriculum, or pre-training and fine-tuning: each phase goes on from the one before."""
    return _trained(Problem(apply, params, X, at, loss, centre), phases, every)


def draw_batches(rows: int, size: int, steps: int, shuffle: bool, seed: int) -> np.ndarray:
    size, random = _checks.integer("batch_size", size, 1, rows), arguments.generator(seed)
    _checks.within_ram("The order of the batches", 16 * steps * size, "Use fewer `steps`")
    if not shuffle:
        return random.integers(rows, size=(steps, size))
    epochs = np.tile(np.arange(rows), (-(-steps * size // rows), 1))
    return random.permuted(epochs, axis=1).ravel()[: steps * size].reshape(steps, size)


def checkpoint_spacing(steps: Sequence[int], every: int | None) -> int:
    common = int(np.gcd.reduce(steps))
    if every is None:
        least = min(-(-sum(steps) // _MOST_CHECKPOINTS), common)
        return next(size for size in range(least, common + 1) if common % size == 0)
    if common % _checks.integer("every", every):
        raise InputError(f"`every` must divide the number of steps, but {every} does not.")
    return int(every)


def _checked(phase: Phase, count: int) -> Phase:
    if not hasattr(phase.optimizer, "update"):
        raise InputError("`optimizer` must be an optax optimiser, such as optax.sgd(0.1).")
    steps = _checks.integer("steps", phase.steps, 1, _MOST_STEPS)
    rows = None if phase.rows is None else arguments.indices("rows", phase.rows, count)
    if rows is not None and rows.shape[:-1] not in ((), (steps,)):
        raise InputError(f"`rows` must be one list, or a list for each of the {steps} steps.")
    return Phase(phase.optimizer, steps, rows)


def _trained(problem: Problem, phases: Sequence[Phase], every: int | None) -> Learner:
    if not phases:
        raise InputError("`phases` must hold at least one Phase.")
    phases = tuple(_checked(phase, problem.shape[0]) for phase in phases)
    optimizers = [None, *(phase.optimizer for phase in phases)]
    restarts = tuple(old is not new for old, new in zip(optimizers, optimizers[1:], strict=False))  # noqa: RUF007
    lengths = [phase.steps for phase in phases]
    every = checkpoint_spacing(lengths, every)
    training, steps = Training(problem, phases, restarts), np.arange(every, sum(lengths) + 1, every)
    learner = problem.learner(
        training,
        "Training diverged: its loss grew more than tenfold. Lower the learning rate, or scale "
        "the inputs and labels.",
    )
    together = replace(learner, f=Training(problem, phases, restarts, every))

    def member(index: int) -> Learner:
        return replace(learner, f=training.stopped(int(steps[index])))

    return replace(learner, stages=Stages("step", steps, together, member))
