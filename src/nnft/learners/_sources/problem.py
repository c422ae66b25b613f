"""What is to be trained: a model, its inputs and its loss."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int, PyTree
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, nn
from nnft._pytrees import Numbers
from nnft.errors import InputError
from nnft.jobs.devices import full_precision
from nnft.jobs.edits import notice_edits
from nnft.kernels._empirical.kernel import Apply, Model
from nnft.learners import _arguments as arguments
from nnft.learners._compiled import explaining
from nnft.learners._learner import Learner
from nnft.learners._types import Loss, ModelInputs
from nnft.tracing.taylor.blind_spots import held

# Training has diverged when its loss ends above growth × the first loss + floor.
_LOSS_GROWTH, _LOSS_FLOOR = 10.0, 0.01
_POWER_ITERATIONS = 32


class LabelTargets(NamedTuple):
    """What the model's outputs are compared with."""

    labels: Float[Array, "rows outputs"]
    initial_output: Float[Array, "rows outputs"] | None
    """What centring subtracts from the outputs first."""


def half_squared_error(predictions: Array, labels: Array) -> Array:
    """The default loss, ½·mean (f − y)²."""
    return jnp.mean((predictions - labels) ** 2) / 2


def initialised(net: nn.Sequential, x: np.ndarray, *seeds: int) -> PyTree[Array]:
    """The network's parameters for these inputs."""
    with full_precision():
        return _init(net, _seeds.spawn(*seeds)[0], x.shape[1:])


@eqx.filter_jit
def _init(net: nn.Sequential, seed: Int[Array, ""], shape: tuple[int, ...]) -> PyTree[Array]:
    return net.init(jax.random.key(seed), shape)


def frozen_float64_copy(name: str, tree: PyTree) -> PyTree:
    """A frozen copy, whose floating-point arrays are finite and in float64."""

    def convert(leaf: Numbers) -> np.ndarray:
        return _checks.array(name, leaf if jnp.iscomplexobj(leaf) else np.asarray(leaf, float))

    _checks.concrete(name, tree, arguments.PURE_CALL)
    tree = jax.tree.map(lambda leaf: convert(leaf) if eqx.is_inexact_array(leaf) else leaf, tree)
    return _checks.frozen(name, tree)


class Problem(eqx.Module):
    """A model, its training inputs and loss, and the inputs at which it predicts."""

    model: Model
    x: ModelInputs
    at: ModelInputs | None
    loss: Loss
    centre: bool
    shape: tuple[int, ...] = eqx.field(static=True)
    """Of the labels: (rows, outputs)."""

    def __init__(
        self,
        apply: Apply,
        params: PyTree,
        x: ModelInputs,
        at: ModelInputs | None,
        loss: Loss,
        centre: bool,
    ) -> None:
        notice_edits(apply, params, loss)
        self.model = Model(apply, frozen_float64_copy("params", params))
        self.loss, self.centre = _checks.function("loss", loss), _checks.flag("centre", centre)
        at = _checks.same_columns("at", at, x)
        self.x, self.at = _inputs("X", x), None if at is None else _inputs("at", at)
        with full_precision():
            self.shape = _output_shape(self.model, self.x, "X")
            if at is not None:
                _output_shape(self.model, self.at, "at")

    def targets(self, y: Float[Array, " N"]) -> LabelTargets:
        initial = self.model(self.model.trained, self.x) if self.centre else None
        return LabelTargets(y.reshape(self.shape), initial)

    def objective(
        self, trained: PyTree, targets: LabelTargets, rows: Numbers | None = None
    ) -> Array:
        """The loss at the parameters `trained`, on all rows or on a batch."""
        x = self.x
        if rows is not None:
            x, targets = jax.tree.map(lambda whole: jnp.asarray(whole)[rows], (x, targets))
        output = self.model(trained, x)
        if targets.initial_output is not None:
            output = output - targets.initial_output
        return self.loss(output, targets.labels)

    def flat_gradient(
        self, y: Array
    ) -> tuple[Array, Callable[[Array], PyTree], Callable[..., Array]]:
        """The parameters as one vector, the way back to a tree, and the loss's gradient there."""
        (start, unravel), targets = ravel_pytree(self.model.trained), self.targets(y)
        return start, unravel, jax.grad(lambda theta: self.objective(unravel(theta), targets))

    def predictions(self, trained: PyTree) -> Float[Array, " M"]:
        x = self.x if self.at is None else self.at
        output = self.model(trained, x)
        if self.centre:
            output = output - self.model(self.model.trained, x)
        return output.ravel()

    def unless_diverged(self, trained: PyTree, y: Array, rows: Numbers | None = None) -> Array:
        """The predictions, or NaN if the loss has grown far past where it began."""
        fixed, targets = held((trained, self.targets(y)))
        first, last = (self.objective(p, targets, rows) for p in (self.model.trained, fixed))
        fine = last <= _LOSS_GROWTH * jnp.abs(first) + _LOSS_FLOOR
        return self.predictions(trained) * jnp.where(fine, 1, jnp.nan)

    def sharpness(self) -> float:
        """The largest curvature of the loss at the start, for zero labels, by power iteration."""
        with full_precision(), explaining("`loss`"):
            return float(_sharpness(self))

    def learner(self, f: Callable[[Array], Array], failure: str) -> Learner:
        """`f` as a learner of this problem's labels. `failure` explains predictions of NaN."""
        labels = self.shape[0] * self.shape[1]
        return Learner(f, labels, in_sample=self.at is None, explain=lambda _: failure)


@eqx.filter_jit
def _sharpness(problem: Problem) -> Array:
    start, _, gradient = problem.flat_gradient(jnp.zeros(problem.shape))

    def iterate(_: Array, v: Array) -> Array:
        return jax.jvp(gradient, (start,), (v / (jnp.linalg.norm(v) + 1e-300),))[1]

    irregular = jnp.cos(jnp.arange(len(start)) ** 2.0)  # overlaps every mode, and needs no seed
    return jnp.linalg.norm(lax.fori_loop(0, _POWER_ITERATIONS, iterate, irregular))


def _output_shape(model: Model, x: ModelInputs, name: str) -> tuple[int, ...]:
    with explaining(f"`apply` on `params` and `{name}`"):
        return jax.eval_shape(lambda: model(model.trained, x)).shape


def _inputs(name: str, x: ModelInputs) -> PyTree[np.ndarray]:
    """An array of features or tokens, or a tuple or dict of them."""

    def convert(part: ArrayLike) -> np.ndarray:
        table = hasattr(part, "columns")  # a data frame, whose columns may differ in type
        part = _checks.inputs(name, part) if table else part
        array = arguments.finite_copy(name, part, arguments.LARGEST)
        if not array.ndim:
            raise InputError(f"`{name}` must be an array with a row for each input.")
        given = np.asarray(part)
        return _checks.frozen(name, array if given.dtype.kind == "f" else given)

    if isinstance(x, tuple | dict) and x:
        return jax.tree.map(convert, x, is_leaf=lambda part: isinstance(part, list))
    return convert(x)
