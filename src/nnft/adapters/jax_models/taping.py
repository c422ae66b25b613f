"""The tape of a JAX function: its jaxpr, with calls inlined and scans unrolled."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import DebugInfo

from nnft.adapters.tape import Convolution, Kind, Op, Origin, Weight, opaque, sources_of
from nnft.tracing.program import Program, Step, scan_parts

CASTS = {"convert_element_type", "copy", "name", "sharding_constraint"}
_MOVES = CASTS | {"reshape", "transpose", "squeeze", "broadcast_in_dim"}


class Unrolled(Program):
    """A program whose scans are written out. Its arguments are the parameters, then the batch."""

    def append(
        self,
        name: str,
        function: Callable[..., list[jax.Array]],
        settings: Mapping[str, Any],
        inputs: Sequence[int],
        types: Sequence[ShapedArray],
    ) -> list[int]:
        if name == "custom_jvp_call" and _source(settings) == _relu_source():
            return super().append(name, _relu, {"name": "relu"}, inputs, types)
        if name != "scan" or not settings["length"]:
            return super().append(name, function, settings, inputs, types)
        body, order = settings["jaxpr"], -1 if settings["reverse"] else 1
        parts = scan_parts(body, [self.types[slot] for slot in inputs], types)
        fixed, carry, scanned = (list(inputs[part]) for part in parts)
        rows = []
        for index in range(settings["length"])[::order]:
            slices = [
                self.append("row", partial(_row, index), {"index": index}, [slot], [kind])[0]
                for slot, kind in zip(scanned, body.in_avals[parts[2]], strict=True)
            ]
            results = self.inline(body, fixed + carry + slices)
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        columns = zip(zip(*rows[::order], strict=True), types[len(carry) :], strict=True)
        return carry + [self.append("stack", _stack, {}, each, [kind])[0] for each, kind in columns]

    def stopped(self, names: Sequence[str]) -> frozenset[str]:
        """The parameters that are only read through `stop_gradient`, which is how JAX freezes."""
        readers: dict[int, set[str]] = {}
        for step in self.steps:
            for slot in step.inputs:
                readers.setdefault(slot, set()).add(step.name)
        return frozenset(
            n for slot, n in enumerate(names) if readers.get(slot) == {"stop_gradient"}
        )

    def describe(self, names: Sequence[str]) -> tuple[list[Op], list[int]]:
        """The tape, and the slot of each of its values. `names` are those of the parameters."""
        ops: list[Op] = []
        numbers: dict[int, int] = {}
        origins: dict[int, Origin] = {}

        def plain(name: str, kind: Kind, inputs: tuple[int, ...], slot: int) -> Op:
            numbers[slot], found = len(ops), self.types[slot]
            return Op(name, kind, inputs, found.shape, jnp.issubdtype(found.dtype, jnp.floating))

        for slot, name in enumerate(names):
            shape = self.types[slot].shape
            origins[slot] = Origin(name, shape, tuple(range(len(shape))), (name,))
        for slot in self.arguments[len(names) :]:
            ops.append(plain("input", "input", (), slot))
        for step in self.steps:
            inputs = tuple(numbers[slot] for slot in step.inputs if slot in numbers)
            used = [origins[slot] for slot in step.inputs if slot in origins]
            for slot in step.outputs:
                if inputs:
                    op = plain(_name(step), "other", inputs, slot)
                    ops.append(_classify(op, step, used, step.inputs[0] in origins))
                elif used:
                    origins[slot] = _derived(step, used)
        return ops, list(numbers)


def _name(step: Step) -> str:
    """A function with a derivative of its own, such as `relu6` or `_softmax`, keeps its name."""
    if "name" in step.settings:
        return str(step.settings["name"])
    if step.name == "custom_jvp_call":
        return str(debug_info(step.settings).func_name).lstrip("_")
    return step.name


def debug_info(settings: Mapping[str, Any]) -> DebugInfo:
    body = settings["call_jaxpr"]
    return getattr(body, "jaxpr", body).debug_info


def _source(settings: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The name, file and line of a function that has a custom derivative, and its steps."""
    steps = Program(settings["call_jaxpr"]).steps
    return debug_info(settings).func_src_info, [step.name for step in steps]


@cache
def _relu_source() -> tuple[str, list[str]]:
    return _source(
        Program.of(jax.nn.relu, jax.ShapeDtypeStruct((1,), jnp.float32)).steps[0].settings
    )


def _relu(x: jax.Array) -> list[jax.Array]:
    """No two custom derivatives compare equal, so the commonest gets a function that does."""
    return [jax.nn.relu(x)]


def _row(index: int, array: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(array, index, keepdims=False)]


def _stack(*rows: jax.Array) -> list[jax.Array]:
    return [jnp.stack(rows)]


def _derived(step: Step, used: list[Origin]) -> Origin:
    """The origin of a step's result, if the step reads parameters and nothing of the batch."""
    origin = max(used, key=lambda origin: len(origin.shape))._replace(sources=sources_of(used))
    if origin.axes is None or step.name in CASTS:
        return origin
    if step.name == "transpose":
        return origin._replace(axes=tuple(origin.axes[a] for a in step.settings["permutation"]))
    if step.name == "row" and origin.axes == tuple(range(len(origin.shape))):
        name = f"{origin.name}[{step.settings['index']}]"
        return Origin(name, origin.shape[1:], origin.axes[:-1], (name,))
    return origin._replace(axes=None)


def _classify(op: Op, step: Step, used: list[Origin], parameter_first: bool) -> Op:
    """`op` with its kind, and with the parameters behind its `used` operands."""
    op = op._replace(parameters=tuple(origin.name for origin in used), sources=sources_of(used))
    if not used:
        if step.name in ("add", "add_any") and len(op.inputs) == 2:
            return op._replace(kind="add")
        if step.name in ("sqrt", "rsqrt"):
            return op._replace(kind="root")
        return op._replace(kind="move" if step.name in _MOVES else "other")
    if step.nested:
        return opaque(op, used)
    if step.name == "dot_general":
        return _dense(op, step, used[0], parameter_first)
    if step.name == "conv_general_dilated":
        return _convolution(op, step, used[0])
    if step.name == "mul" and used[0].is_vector:
        return op._replace(kind="gain", gain=used[0].name)
    if step.name == "add" and used[0].is_vector:
        return op._replace(kind="shift", bias=used[0].name)
    return op._replace(kind="lookup" if step.name in ("gather", "dynamic_slice") else "other")


def _dense(op: Op, step: Step, origin: Origin, on_the_left: bool) -> Op:
    side = 0 if on_the_left else 1
    contracted, batched = (pair[side] for pair in step.settings["dimension_numbers"])
    weight = Weight(origin.name, origin.shape)
    if origin.axes is not None and not batched:
        outputs = tuple(axis for i, axis in enumerate(origin.axes) if i not in contracted)
        weight = weight._replace(outputs=outputs, inputs=tuple(origin.axes[i] for i in contracted))
    return op._replace(kind="matrix", weights=(weight,))


def _convolution(op: Op, step: Step, origin: Origin) -> Op:
    options, layout = step.settings, step.settings["dimension_numbers"]
    weight, grouped = Weight(origin.name, origin.shape), options["feature_group_count"] > 1
    if origin.axes is not None and not grouped:
        outputs, inputs = (origin.axes[axis] for axis in layout.rhs_spec[:2])
        weight = weight._replace(outputs=(outputs,), inputs=(inputs,))
    plain = not grouped and {*options["lhs_dilation"], *options["rhs_dilation"]} <= {1}
    padding = tuple((int(low), int(high)) for low, high in options["padding"])
    return op._replace(
        kind="matrix",
        weights=(weight,),
        convolution=Convolution(tuple(options["window_strides"]), padding, plain),
    )
