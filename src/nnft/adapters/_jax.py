"""What Flax and Equinox models share: each is a pure function of parameters and a batch."""

import abc
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from nnft.adapters._adapter import Adapter, LossGradient, Recording, Visit
from nnft.adapters._batch import Batch, arguments, is_array, to_numpy
from nnft.adapters._jax_recording import JaxRecording
from nnft.adapters._jaxpr import Unrolled
from nnft.adapters._tape import Tape
from nnft.algebra import Traced
from nnft.errors import InputError


class JaxAdapter(Adapter):
    traceable = True

    @property
    @abc.abstractmethod
    def parameters(self) -> Any:
        """The pytree of trainable arrays, in the form that the framework's users optimise."""

    @abc.abstractmethod
    def rebuilt(self, parameters: Any) -> Any:
        """A new model with these parameters."""

    @abc.abstractmethod
    def apply(self, parameters: Any, data: Any, key: jax.Array) -> Any: ...

    @property
    @abc.abstractmethod
    def has_batch_norm(self) -> bool: ...

    def mode_keywords(self, function: Callable[..., Any], data: Any) -> dict[str, Any]:
        """The usual keywords that set the mode, if `function` takes them and the batch does not."""
        on = self.settings.training
        modes = dict.fromkeys(("train", "training", "is_training", "enable_dropout"), on)
        modes |= dict.fromkeys(("deterministic", "inference", "use_running_average"), not on)
        args, kwargs = arguments(data)
        free = list(inspect.signature(function).parameters)[len(args) :]
        return {name: modes[name] for name in free if name in modes} | kwargs

    @cached_property
    def key(self) -> jax.Array:
        seed = self.settings.seed
        return jax.random.key(seed % 2**32) if isinstance(seed, int) else seed

    @cached_property
    def _named(self) -> dict[str, jax.Array]:
        leaves = jax.tree.leaves_with_path(self.parameters)
        return {self.leaf_name(path): leaf for path, leaf in leaves}

    def leaf_name(self, path: Any) -> str:
        return jax.tree_util.keystr(path, simple=True, separator=".")

    def _data(self, batch: Batch) -> Any:
        floats = [leaf.dtype for leaf in self._named.values()]

        def converted(array: Any) -> jax.Array:
            array = array if isinstance(array, jax.Array) else to_numpy(array)
            cast = floats and jnp.issubdtype(array.dtype, jnp.floating)
            return jnp.asarray(array, floats[0] if cast else None)

        return batch.map(converted)

    def _program(self, batch: Batch) -> Unrolled:
        arrays, rest = eqx.partition(self._data(batch), is_array)

        key = self.key  # made outside the trace, because it is kept

        def function(parameters: Any, arrays: Any) -> Any:
            result = self.apply(parameters, eqx.combine(arrays, rest), key)
            return eqx.filter(result, eqx.is_array)

        with self.explaining_failure():
            return Unrolled.of(function, self.parameters, arrays)

    @cached_property
    def _traced(self) -> tuple[Unrolled, list[int], Tape]:
        program = self._program(self.batch)
        ops, slots = program.describe(list(self._named))
        numbers = {slot: number for number, slot in enumerate(slots)}
        outputs = tuple(numbers[slot] for slot in program.results if slot in numbers)
        dropout = any(step.name == "random_bits" for step in program.steps)
        batch_norm = self.settings.training and self.has_batch_norm
        return program, slots, Tape(ops, outputs, batch_norm, dropout)

    @property
    def tape(self) -> Tape:
        return self._traced[2]

    def with_model(self, model: Any) -> Adapter:
        other = super().with_model(model)
        # A trace does not depend on the parameters' values, and takes longer than a run.
        vars(other).update(
            {n: v for n, v in vars(self).items() if n in ("_traced", "_shorter_shapes")}
        )
        return other

    def on(self, batch: Batch) -> Adapter:
        return type(self)(self.rebuilt(self.parameters), batch, self.settings)

    def run(self, keep: Collection[int], visit: Visit | None = None) -> Recording:
        program, slots, _ = self._traced
        given = jax.tree.leaves((self.parameters, eqx.filter(self._data(self.batch), is_array)))
        recording = JaxRecording(slots, program.constants | dict(enumerate(given)))
        kept = {slots[number]: number for number in keep}

        def reached(outputs: Sequence[int]) -> None:
            for slot in filter(kept.__contains__, outputs):
                recording.varying.add(slot)
                if visit is not None and (factor := visit(kept[slot], recording)) != 1:
                    recording.scale(slot, factor)

        reached(program.arguments)
        with self.explaining_failure():
            for step in program.needed(kept):
                recording.take(step, [program.types[slot] for slot in step.outputs])
                reached(step.outputs)
        return recording

    def first_output(self, parameters: Any, key: jax.Array) -> jax.Array:
        with self.explaining_failure():
            result = self.apply(parameters, self._data(self.batch), key)
        for leaf in jax.tree.leaves(result):
            if eqx.is_inexact_array(leaf) and leaf.ndim:
                return leaf
        raise InputError("The model returns no floating-point array. Choose one with `call`.")

    def output(self) -> Any:
        return self.first_output(self.parameters, self.key)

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
        name, rows = _split_rows(name)
        return to_numpy(self._named[name])[rows]

    def written(self, parameters: Mapping[str, np.ndarray]) -> Any:
        changed: dict[str, np.ndarray] = {}
        for full_name, array in parameters.items():
            name, rows = _split_rows(full_name)
            if name not in changed:
                changed[name] = np.array(self.read(name))
            changed[name][rows] = array
        leaves = [
            jax.device_put(changed[name].astype(leaf.dtype), getattr(leaf, "sharding", None))
            if name in changed
            else leaf
            for name, leaf in self._named.items()
        ]
        return self.rebuilt(jax.tree.unflatten(jax.tree.structure(self.parameters), leaves))

    def optimizer(self, name: str, rate: float) -> Any:
        import optax

        return {"adam": optax.adam, "sgd": optax.sgd}[name](rate)

    def after_steps(self, optimizer: Any, loss_gradient: LossGradient, steps: int) -> Any:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise InputError("For a JAX model, `optimizer` must return an optax transformation.")
        parameters = self.parameters
        state = _called(Traced(optimizer.init, parameters), parameters)
        step = Traced(partial(_stepped, optimizer), parameters, state, parameters)
        for _ in range(steps):
            output, pullback = jax.vjp(partial(self.first_output, key=self.key), parameters)
            (gradients,) = pullback(jnp.asarray(loss_gradient(to_numpy(output)), output.dtype))
            parameters, state = _called(step, parameters, state, gradients)
        return self.rebuilt(parameters)


@jax.jit
def _called(function: Traced, *arguments: Any) -> Any:
    """One program for all models of a shape, though each brings an optimiser of its own."""
    return function(*arguments)


def _stepped(optimizer: Any, parameters: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
    updates, state = optimizer.update(gradients, state, parameters)
    return jax.tree.map(lambda p, u: (p + u).astype(p.dtype), parameters, updates), state


def _split_rows(name: str) -> tuple[str, tuple[int, ...]]:
    """ "kernel[3]" is row 3 of weights that are stacked for a scan."""
    name, *rows = name.split("[")
    return name, tuple(int(row.rstrip("]")) for row in rows)
