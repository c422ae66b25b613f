"""What Flax and Equinox models share: each is a pure function of parameters and a batch."""

import abc
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from nnft._optimizers import optax_updates
from nnft.adapters.adapter import (
    MOMENTUM,
    NO_HOOKS,
    Adapter,
    AfterSteps,
    Backward,
    Hooks,
    Recording,
    Rescale,
    as_internal_error,
    explaining,
)
from nnft.adapters.batch import Batch, arguments, is_array, to_numpy
from nnft.adapters.frameworks import as_key
from nnft.adapters.jax_models import reading
from nnft.adapters.jax_models.recording import JaxRecording, objective_of
from nnft.adapters.jax_models.taping import Unrolled
from nnft.adapters.objective import Targets, first_output, loss_among
from nnft.adapters.operations import Pass
from nnft.adapters.tape import Tape, split_rows
from nnft.adapters.types import Call, Data, Model, Tensor
from nnft.errors import InputError
from nnft.tracing.traced import Traced

if TYPE_CHECKING:
    import optax

_TRACES = ("_taped", "_shorter_shapes", "_plain")
"""The cached properties that do not depend on the parameters' values."""


class _Taped(NamedTuple):
    program: Unrolled
    slots: list[int]
    """For each value on the tape, its number in the program."""
    tape: Tape


class JaxAdapter(Adapter):
    """A subclass splits its model into `parameters` and the rest, and can `apply` it to data."""

    traceable = True

    @property
    @abc.abstractmethod
    def parameters(self) -> PyTree:
        """The pytree of trainable arrays, in the form that the framework's users optimise."""

    @abc.abstractmethod
    def rebuilt(self, parameters: PyTree) -> Model:
        """A new model with these parameters."""

    @abc.abstractmethod
    def apply(self, parameters: PyTree, data: Data, key: PRNGKeyArray, call: Call | None) -> PyTree:
        """The model's result, by `call` if there is one."""

    @property
    @abc.abstractmethod
    def has_batch_norm(self) -> bool: ...

    def mode_keywords(self, function: Callable[..., object], data: Data) -> dict[str, Data]:
        """The usual keywords that set the mode, if `function` takes them and the batch does not."""
        on = self.settings.training
        modes = dict.fromkeys(("train", "training", "is_training", "enable_dropout"), on)
        modes |= dict.fromkeys(("deterministic", "inference", "use_running_average"), not on)
        args, kwargs = arguments(data)
        free = list(inspect.signature(function).parameters)[len(args) :]
        return {name: modes[name] for name in free if name in modes} | kwargs

    @cached_property
    def key(self) -> jax.Array:
        seed, key = self.settings.seed, self.settings.key
        return as_key(seed) if key is None else key

    @cached_property
    def _named(self) -> dict[str, jax.Array]:
        leaves = jax.tree.leaves_with_path(self.parameters)
        return {self.leaf_name(path): leaf for path, leaf in leaves}

    def leaf_name(self, path: jax.tree_util.KeyPath) -> str:
        return jax.tree_util.keystr(path, simple=True, separator=".")

    def _data(self, batch: Batch) -> Data:
        floats = [leaf.dtype for leaf in self._named.values()]

        def converted(array: Tensor) -> jax.Array:
            array = array if isinstance(array, jax.Array) else to_numpy(array)
            cast = floats and jnp.issubdtype(array.dtype, jnp.floating)
            return jnp.asarray(array, floats[0] if cast else None)

        return batch.map(converted)

    def _program(self, batch: Batch, kind: type[Unrolled] = Unrolled) -> Unrolled:
        arrays, rest = eqx.partition(self._data(batch), is_array)

        key = self.key  # made outside the trace, because it is kept

        def function(parameters: PyTree, arrays: Data) -> list[jax.Array]:
            result = self.apply(parameters, eqx.combine(arrays, rest), key, self.settings.call)
            return _loss_first(result)

        with self.explaining_failure(), _without_tf32():
            return kind.of(function, self.parameters, arrays)

    @cached_property
    def _taped(self) -> _Taped:
        program = self._program(self.batch)
        ops, slots = program.describe(list(self._named))
        numbers = {slot: number for number, slot in enumerate(slots)}
        outputs = tuple(numbers[slot] for slot in program.results if slot in numbers)
        dropout = any(step.name == "random_bits" for step in program.steps)
        batch_norm = self.settings.training and self.has_batch_norm
        frozen = program.stopped(list(self._named))
        return _Taped(program, slots, Tape(ops, outputs, batch_norm, dropout, frozen))

    @property
    def tape(self) -> Tape:
        return self._taped.tape

    def with_model(self, model: Model) -> Adapter:
        other = super().with_model(model)
        # A trace does not depend on the parameters' values, and takes longer than a run.
        vars(other).update({name: vars(self)[name] for name in _TRACES if name in vars(self)})
        return other

    def on(self, batch: Batch) -> Adapter:
        return type(self)(self.rebuilt(self.parameters), batch, self.settings)

    def run(
        self,
        keep: Collection[int],
        rescale: Rescale | None = None,
        hooks: Hooks = NO_HOOKS,
        tracked: str | None = None,
    ) -> Recording:
        program, slots, _ = self._taped
        given = jax.tree.leaves((self.parameters, eqx.filter(self._data(self.batch), is_array)))
        recording = JaxRecording(slots, program.constants | dict(enumerate(given)))
        kept = {slots[number]: number for number in keep}
        shown = {slots[number]: hook for number, hook in hooks.items()}
        wanted = [*kept, *shown]
        if tracked is not None:
            recording.watch(list(self._named).index(tracked), program.results)
            wanted += program.results

        def reached(outputs: Sequence[int]) -> None:
            for slot in filter(kept.__contains__, outputs):
                recording.varying.add(slot)
                if rescale is not None and (factor := rescale(kept[slot], recording)) != 1:
                    recording.scale(slot, factor)
            for slot in filter(shown.__contains__, outputs):
                shown[slot](recording.at_slot(slot))

        reached(program.arguments)
        with as_internal_error("running the model step by step"):
            for step in program.needed(wanted):
                recording.take(step, [program.types[slot] for slot in step.outputs])
                reached(step.outputs)
        return recording

    @cached_property
    def _plain(self) -> Traced:
        """The model, or the user's loss, as a function of its parameters and a key."""
        data, call = self._data(self.batch), self.settings.loss or self.settings.call

        def function(parameters: PyTree, key: PRNGKeyArray) -> list[jax.Array]:
            return _loss_first(self.apply(parameters, data, key, call))

        with self.explaining_failure(), _without_tf32():
            return Traced(function, self.parameters, self.key)

    def backward(self, replaced: Mapping[str, np.ndarray] = {}, seed: int = 0) -> Backward:
        key = jax.random.fold_in(self.key, seed) if seed else self.key
        from_loss = self.settings.loss is not None
        is_loss = loss_among(None, self._plain.result, from_loss) is not None
        with self.explaining_failure():
            (value, outputs), found = _value_and_gradient(
                self._plain, self._replaced(replaced), key
            )
        leaves = dict(zip(self._named, jax.tree.leaves(found), strict=True))
        gradients: dict[str, np.ndarray | None] = {
            name: to_numpy(leaf) for name, leaf in leaves.items() if name not in self.tape.frozen
        }
        logits = next((to_numpy(output) for output in outputs if output.ndim), None)
        return Backward(float(value) if is_loss else None, gradients, None if from_loss else logits)

    def output(self) -> jax.Array:
        with self.explaining_failure():
            result = self.apply(
                self.parameters, self._data(self.batch), self.key, self.settings.call
            )
        return first_output(_loss_first(result))

    def operations(self, replaced: Mapping[str, np.ndarray], fixed: Collection[str]) -> Pass:
        program = self._program(self.batch, reading.WrittenOut)
        arrays = jax.tree.leaves(eqx.filter(self._data(self.batch), is_array))
        given = filter(is_array, jax.tree.leaves(self.batch.data))
        first = next(n for n, array in enumerate(given) if array is self.batch.first)
        arguments = [*jax.tree.leaves(self._replaced(replaced)), *arrays]
        with as_internal_error("reading the model's operations"):
            return reading.read(program, arguments, [*self._named], fixed, len(self._named) + first)

    def batch_axis(self, number: int) -> int | None:
        axes = self.axes_of_batch_size(number)
        # vmap leaves the batch anywhere. Between equal lengths, see which one follows the batch.
        if (
            self.tape.ops[number].kind != "input"
            and len(axes) > 1
            and len(self._shorter_shapes) == len(self.tape.ops)
        ):
            shorter = self._shorter_shapes[number]
            axes = [axis for axis in axes if shorter[axis] != self.batch.size] or axes
        return axes[0] if axes else None

    @cached_property
    def _shorter_shapes(self) -> list[tuple[int, ...]]:
        """The shapes on the tape of a batch with one input fewer."""
        try:
            program = self._program(self.batch[: self.batch.size - 1 or None])
        except InputError:  # the model insists on one batch size
            return []
        return [op.shape for op in program.describe(list(self._named))[0]]

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: leaf.shape for name, leaf in self._named.items()}

    @property
    def largest_number(self) -> float:
        first = next((leaf.dtype for leaf in self._named.values()), np.float64)
        return float(jnp.finfo(first).max)

    def read(self, name: str) -> np.ndarray:
        name, rows = split_rows(name)
        return to_numpy(self._named[name])[rows]

    def with_parameters(self, parameters: Mapping[str, np.ndarray]) -> Model:
        return self.rebuilt(self._replaced(parameters))

    def _replaced(self, parameters: Mapping[str, np.ndarray]) -> PyTree:
        """The pytree of parameters with these replaced, each in its old dtype and on its device."""
        changed: dict[str, np.ndarray] = {}
        for full_name, array in parameters.items():
            name, rows = split_rows(full_name)
            if name not in changed:
                changed[name] = np.array(self.read(name))
            changed[name][rows] = array
        leaves = [
            jax.device_put(changed[name].astype(leaf.dtype), getattr(leaf, "sharding", None))
            if name in changed
            else leaf
            for name, leaf in self._named.items()
        ]
        return jax.tree.unflatten(jax.tree.structure(self.parameters), leaves)

    def trainable_copy(self) -> Model:
        def widened(leaf: jax.Array) -> jax.Array:
            return leaf.astype(np.float32) if leaf.dtype == np.float16 else leaf

        return self.rebuilt(jax.tree.map(widened, self.parameters))

    def optimizer(
        self, name: str, rate: float, momentum: bool = False
    ) -> "optax.GradientTransformation":
        import optax

        return (
            optax.adam(rate) if name == "adam" else optax.sgd(rate, MOMENTUM if momentum else None)
        )

    def after_steps(
        self, optimizer: "optax.GradientTransformation", steps: int, targets: Targets | None = None
    ) -> AfterSteps:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise InputError("For a JAX model, `optimizer` must return an optax transformation.")
        parameters, losses = self.parameters, []
        with explaining("The optimiser"):
            state = _called(Traced(optimizer.init, parameters), parameters)
            stepped = partial(_stepped, optimizer, self._plain, targets)
            step = Traced(stepped, parameters, state, self.key)
        for number in range(steps):
            key = jax.random.fold_in(self.key, number)
            parameters, state, loss = _called(step, parameters, state, key)
            losses.append(loss)
        return AfterSteps(self.rebuilt(parameters), np.array(losses, float))

    def recipe_code(self, rows: bool) -> str:
        return _RECIPE_CODE.format(rows=_RECIPE_CODE_ROWS if rows else "", **self.recipe_code_parts)

    @property
    @abc.abstractmethod
    def recipe_code_parts(self) -> dict[str, str]:
        """For `recipe_code`: the `name` of a leaf at `path`, and the lines that `apply` it."""


_RECIPE_CODE = """\
import jax


def repaired(path, leaf):
    name = {name}{rows}
    if name not in RECIPE:
        return leaf
    return jax.numpy.asarray(RECIPE[name](np.asarray(leaf, float)), leaf.dtype)


{apply}"""
_RECIPE_CODE_ROWS = """
    for key in RECIPE:  # rows of weights that are stacked for a scan
        if key.startswith(name + "["):
            row = tuple(int(index) for index in key[len(name) + 1 : -1].split("]["))
            leaf = jax.numpy.asarray(leaf).at[row].set(RECIPE[key](np.asarray(leaf[row], float)))"""


def _without_tf32() -> AbstractContextManager[None]:
    """A GPU would round the factors of float32 products to 10 bits. A trace keeps this setting."""
    return jax.default_matmul_precision("highest")


def _loss_first(result: PyTree) -> list[jax.Array]:
    """A result's floating-point arrays, beginning with the one that it calls its loss."""
    outputs = [leaf for leaf in jax.tree.leaves(result) if eqx.is_inexact_array(leaf)]
    loss = loss_among(result, outputs)
    return sorted(outputs, key=lambda output: output is not loss)


@jax.jit
def _value_and_gradient(
    function: Traced, parameters: PyTree, key: PRNGKeyArray
) -> tuple[tuple[jax.Array, list[jax.Array]], PyTree]:
    def objective(parameters: PyTree) -> tuple[jax.Array, list[jax.Array]]:
        outputs = function(parameters, key)
        return objective_of(outputs), outputs

    return jax.value_and_grad(objective, has_aux=True)(parameters)


@jax.jit
def _called(function: Traced, *arguments: PyTree) -> PyTree:
    """One program for all models of a shape, though each brings an optimiser of its own."""
    return function(*arguments)


def _stepped(
    optimizer: "optax.GradientTransformation",
    model: Traced,
    targets: Targets | None,
    parameters: PyTree,
    state: "optax.OptState",
    key: PRNGKeyArray,
) -> tuple[PyTree, "optax.OptState", jax.Array]:
    import optax

    def loss(parameters: PyTree) -> jax.Array:
        outputs = model(parameters, key)
        if targets is None:
            return objective_of(outputs)
        output = first_output(outputs)
        return targets.loss(output, partial(jnp.asarray, dtype=output.dtype), jax.nn.log_softmax)

    value, gradients = jax.value_and_grad(loss)(parameters)
    updates, state = optax_updates(optimizer, state, parameters, gradients, value, loss)
    return optax.apply_updates(parameters, updates), state, value
