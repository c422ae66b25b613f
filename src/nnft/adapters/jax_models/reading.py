"""The graph of a JAX model, from the steps of its jaxpr."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from nnft.adapters.batch import to_numpy
from nnft.adapters.jax_models.taping import CASTS, Unrolled, debug_info
from nnft.adapters.operations import Geometry, Kind, Operation, Pass, constant, moved, operation
from nnft.tracing.program import Step

_SAME_NAME = (
    "add sub mul div neg pow exp log log1p expm1 tanh erf erfc sqrt rsqrt abs sign sin cos square "
    "gt ge lt le eq ne stop_gradient"
)
_ELEMENTWISE = {name: name for name in _SAME_NAME.split()} | {
    "add_any": "add",
    "logistic": "sigmoid",
    "max": "maximum",
    "min": "minimum",
    **{name: f"logical_{name}" for name in ("not", "and", "or")},
}
_MOVES = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "rev", "pad", "tile"}
_MOVES |= {"concatenate", "stack", "split", "unstack", "row"}
_INDEXED_MOVES = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
"""How many operands are data. The others say where to take it from."""


class WrittenOut(Unrolled):
    """A program in which JAX's own functions with custom derivatives are written out too."""

    def append(
        self,
        name: str,
        function: Callable[..., list[jax.Array]],
        settings: Mapping[str, Any],
        inputs: Sequence[int],
        types: Sequence[ShapedArray],
    ) -> list[int]:
        if name == "custom_jvp_call" and jax.__path__[0] in debug_info(settings).func_src_info:
            return self.inline(settings["call_jaxpr"], inputs)
        return super().append(name, function, settings, inputs, types)


def read(
    program: Unrolled,
    arguments: Sequence[jax.Array],
    names: Sequence[str],
    fixed: Collection[str],
    first: int,
) -> Pass:
    """The arguments are the parameters, with these `names`, then the batch, with input `first`."""
    output = next(slot for slot in program.results if program.types[slot].ndim)
    steps = program.needed([output])
    slots = [slot for step in steps for slot in step.outputs]

    def numeric(value: jax.Array) -> jax.Array:
        is_key = jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key)
        return jnp.zeros(value.shape) if is_key else value

    @jax.jit  # one compilation, where running step by step takes one for each
    def all_values(*arguments: jax.Array) -> list[jax.Array]:
        values = program.run(dict(enumerate(arguments)))
        return [numeric(values[slot]) for slot in slots]

    values = dict(zip(slots, map(to_numpy, all_values(*arguments)), strict=True))
    ops = {slot: constant(to_numpy(numeric(value))) for slot, value in program.constants.items()}
    for slot, value in enumerate(map(to_numpy, arguments)):
        name = names[slot] if slot < len(names) else None
        if name is not None and name not in fixed:
            ops[slot] = Operation("parameter", name, (), value)
        else:
            ops[slot] = (
                Operation("input", "input", (), value) if slot == first else constant(value, name)
            )
    for step in steps:
        inputs = [ops[slot] for slot in step.inputs]
        for number, slot in enumerate(step.outputs):
            ops[slot] = _described(step, inputs, values[slot], number)
    dtypes = {program.types[slot].dtype for slot in slots if not ops[slot].is_fixed}
    spacings = [jnp.finfo(kind).eps for kind in dtypes if jnp.issubdtype(kind, jnp.floating)]
    return Pass(ops[output], float(max(spacings, default=0)))


def _described(step: Step, inputs: list[Operation], value: np.ndarray, number: int) -> Operation:
    name, settings = step.name, step.settings

    def plain(kind: Kind, inputs: Sequence[Operation], **settings: object) -> Operation:
        return operation(kind, name, inputs, value, "", **settings)

    if name == "random_bits":
        return Operation("random", name, (), value, settings={"draw": None})
    if name in _ELEMENTWISE:
        return plain("elementwise", inputs, function=_ELEMENTWISE[name])
    if all(op.is_fixed for op in inputs):
        return plain("unknown", inputs)
    if name == "integer_pow":
        return plain("elementwise", [*inputs, constant(settings["y"])], function="pow")
    if name == "select_n" and len(inputs) == 3:
        if _wraps_negative_ids(*inputs):
            return inputs[1]
        return plain("elementwise", [inputs[0], inputs[2], inputs[1]], function="where")
    if name in CASTS and (value.dtype.kind == "f" or inputs[0].value.dtype.kind != "f"):
        return moved(name, inputs, np.asarray, value)
    data = _INDEXED_MOVES.get(name, len(inputs))
    if (name in _MOVES or name in _INDEXED_MOVES) and all(op.is_fixed for op in inputs[data:]):
        where = [op.value for op in inputs[data:]]
        return moved(name, inputs[:data], lambda *xs: _move(step, [*xs, *where], number), value)
    if name in ("reduce_sum", "reduce_max"):
        return plain("reduce", inputs, function=name[-3:], axes=tuple(sorted(settings["axes"])))
    if name == "psum" and all(isinstance(axis, int) for axis in settings["axes"]):  # under vmap
        axes = tuple(sorted(settings["axes"]))
        return plain("reduce", [inputs[number]], function="sum", axes=axes)
    if name == "dot_general":
        return _product(inputs, settings["dimension_numbers"], value)
    if name == "conv_general_dilated":
        return _convolution(inputs, settings, value)
    if name in ("reduce_window_sum", "reduce_window_max"):
        return _pool(name, inputs[0], settings, value)
    if name == "gather" and _takes_rows(inputs, settings, value):
        ids = moved(name, inputs[1:], lambda ids: ids[..., 0])
        rows = operation(
            "lookup", name, [inputs[0], ids], value.reshape(*ids.value.shape, -1), padding=None
        )
        return moved(name, [rows], lambda rows: rows.reshape(value.shape))
    return plain("unknown", inputs)


def _move(step: Step, arrays: list[np.ndarray], number: int) -> np.ndarray:
    """The commonest moves are left to NumPy, which compiles nothing."""
    x, settings = arrays[0], step.settings
    if step.name == "transpose":
        return x.transpose(settings["permutation"])
    if step.name == "squeeze":
        return x.squeeze(settings["dimensions"])
    if step.name == "reshape" and settings["dimensions"] is None:
        return x.reshape(settings["new_sizes"])
    if step.name == "broadcast_in_dim":
        new = set(range(len(settings["shape"]))) - set(settings["broadcast_dimensions"])
        return np.broadcast_to(np.expand_dims(x, tuple(new)), settings["shape"])
    return np.asarray(step.function(*arrays)[number])


def _wraps_negative_ids(test: Operation, ids: Operation, wrapped: Operation) -> bool:
    """Whether it is where(ids < 0, ids + rows, ids), with which JAX starts to index."""
    if test.is_fixed:
        return False
    below_zero = test.name == "lt" and test.inputs[0] is ids and not test.inputs[1].value.any()
    return ids.value.dtype.kind in "iu" and below_zero and wrapped.name == "add"


def _takes_rows(inputs: list[Operation], settings: Mapping[str, Any], value: np.ndarray) -> bool:
    table, layout = inputs[0].value, settings["dimension_numbers"]
    whole_rows = table.ndim == 2 and tuple(settings["slice_sizes"]) == (1, table.shape[1])
    last = layout.offset_dims[-1:] == (value.ndim - 1,)
    return whole_rows and last and layout.start_index_map[0] == 0


def _product(inputs: list[Operation], axes: Any, value: np.ndarray) -> Operation:
    contracted, batched = axes

    def stack(side: int) -> Operation:
        shape, shared, summed = inputs[side].value.shape, batched[side], contracted[side]
        free = [axis for axis in range(len(shape)) if axis not in (*shared, *summed)]
        groups = (shared, summed, free) if side else (shared, free, summed)
        order = [axis for group in groups for axis in group]
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        return moved("dot_general", [inputs[side]], lambda x: x.transpose(order).reshape(sizes))

    left, right = stack(0), stack(1)
    stacked = value.reshape(*left.value.shape[:2], -1)
    product = operation("product", "dot_general", [left, right], stacked)
    return moved("dot_general", [product], lambda x: x.reshape(value.shape))


def _convolution(
    inputs: list[Operation], settings: Mapping[str, Any], value: np.ndarray
) -> Operation:
    if max(settings["lhs_dilation"]) > 1 or settings["batch_group_count"] > 1:
        return operation("unknown", "conv_transpose", inputs, value)
    layout = settings["dimension_numbers"]
    x, weight = _transposed(inputs[0], layout.lhs_spec), _transposed(inputs[1], layout.rhs_spec)
    geometry = Geometry(
        weight.value.shape[2:],
        tuple(settings["window_strides"]),
        tuple((int(low), int(high)) for low, high in settings["padding"]),
        tuple(settings["rhs_dilation"]),
    )
    groups, ordered = settings["feature_group_count"], value.transpose(layout.out_spec)
    op = operation("convolution", "conv", [x, weight], ordered, geometry=geometry, groups=groups)
    return _transposed(op, np.argsort(layout.out_spec).tolist())


def _pool(name: str, x: Operation, settings: Mapping[str, Any], value: np.ndarray) -> Operation:
    if max(settings["base_dilation"]) > 1:
        return operation("unknown", name, [x], value)
    geometry = Geometry(
        tuple(settings["window_dimensions"]),
        tuple(settings["window_strides"]),
        tuple((int(low), int(high)) for low, high in settings["padding"]),
        tuple(settings["window_dilation"]),
    )
    return operation("pool", name, [x], value, function=name[-3:], geometry=geometry)


def _transposed(op: Operation, order: Sequence[int]) -> Operation:
    return moved("transpose", [op], lambda x: x.transpose(order))
