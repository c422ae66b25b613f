"""The tape of a JAX function: its jaxpr, with calls inlined and scans unrolled."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from nnft.adapters._tape import Convolution, Kind, Op, Origin, Weight

_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint"}
_CASTS = {"convert_element_type", "copy", "name", "sharding_constraint"}
_MOVES = _CASTS | {"reshape", "transpose", "squeeze", "broadcast_in_dim"}


@dataclass(frozen=True)
class Primitive:
    """A step's function that equals every other one which computes the same."""

    signature: Hashable
    function: Callable[..., Sequence[Any]] = field(compare=False)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return self.function(*inputs)


class Step(NamedTuple):
    """One primitive, from numbered slots to numbered slots."""

    name: str
    function: Callable[..., Sequence[Any]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any]


class Program:
    """A flat list of steps. The first slots hold the parameters, and the next ones the batch."""

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.steps: list[Step] = []
        self.arguments = [self._slot(variable.aval) for variable in closed.jaxpr.invars]
        self.results = self._inline(closed, self.arguments)

    def _slot(self, kind: Any) -> int:
        self.types.append(kind)
        return len(self.types) - 1

    def _constant(self, value: Any, kind: Any) -> int:
        self.constants[slot := self._slot(kind)] = value
        return slot

    def _add(
        self, name: str, function: Any, inputs: Sequence[int], kinds: Sequence[Any], **options: Any
    ) -> list[int]:
        outputs = [self._slot(kind) for kind in kinds]
        self.steps.append(Step(name, function, tuple(inputs), tuple(outputs), options))
        return outputs

    def _inline(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            slots[variable] = self._constant(value, variable.aval)

        def slot(atom: Any) -> int:
            literal = isinstance(atom, core.Literal)
            return self._constant(atom.val, atom.aval) if literal else slots[atom]

        for equation in jaxpr.eqns:
            name, options = equation.primitive.name, equation.params
            if name in _CALLS:
                body = options.get("jaxpr") or options["call_jaxpr"]
                outputs = self._inline(body, [slot(atom) for atom in equation.invars])
            elif name == "scan" and options["length"] and "num_carry" in options:
                outputs = self._unroll(equation, [slot(atom) for atom in equation.invars])
            else:
                function, variables = _isolated(jaxpr, equation)
                kinds = [variable.aval for variable in equation.outvars]
                outputs = self._add(name, function, [slots[v] for v in variables], kinds)
                self.steps[-1].options.update(options)
            slots.update(zip(equation.outvars, outputs, strict=True))
        return [slot(atom) for atom in jaxpr.outvars]

    def _unroll(self, equation: Any, inputs: list[int]) -> list[int]:
        options, body = equation.params, equation.params["jaxpr"]
        first, carried = options["num_consts"], options["num_carry"]
        fixed, carry, scanned = inputs[:first], inputs[first:][:carried], inputs[first + carried :]
        order = -1 if options["reverse"] else 1
        rows = []
        for index in range(options["length"])[::order]:
            slices = [
                self._add("row", partial(_row, index), [slot], [kind], index=index)[0]
                for slot, kind in zip(scanned, body.in_avals[first + carried :], strict=True)
            ]
            results = self._inline(body, fixed + carry + slices)
            carry = results[:carried]
            rows.append(results[carried:])
        columns = zip(zip(*rows[::order], strict=True), equation.outvars[carried:], strict=True)
        return carry + [self._add("stack", _stack, parts, [v.aval])[0] for parts, v in columns]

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
            origins[slot] = Origin(name, shape, tuple(range(len(shape))))
        for slot in self.arguments[len(names) :]:
            ops.append(plain("input", "input", (), slot))
        for step in self.steps:
            inputs = tuple(numbers[slot] for slot in step.inputs if slot in numbers)
            used = [origins[slot] for slot in step.inputs if slot in origins]
            for slot in step.outputs:
                if inputs:
                    op = plain(step.options.get("name", step.name), "other", inputs, slot)
                    ops.append(_classify(op, step, used, step.inputs[0] in origins))
                elif used:
                    origins[slot] = _derived(step, used)
        return ops, list(numbers)


def _isolated(jaxpr: Any, equation: Any) -> tuple[Callable[..., Sequence[Any]], list[Any]]:
    """One equation as a function, and the variables that it takes."""
    variables = list(dict.fromkeys(a for a in equation.invars if not isinstance(a, core.Literal)))
    alone = jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
    function = core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))
    if any(True for _ in core.jaxprs_in_params(equation.params)):  # these never compare equal
        return function, variables
    operands = tuple(
        (np.asarray(a.val).tobytes(), a.aval) if isinstance(a, core.Literal) else variables.index(a)
        for a in equation.invars
    )
    return Primitive((equation.primitive, *equation.params.items(), operands), function), variables


def _row(index: int, array: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(array, index, keepdims=False)]


def _stack(*rows: jax.Array) -> list[jax.Array]:
    return [jnp.stack(rows)]


def _derived(step: Step, used: list[Origin]) -> Origin:
    origin = max(used, key=lambda origin: len(origin.shape))
    if origin.axes is None or step.name in _CASTS:
        return origin
    if step.name == "transpose":
        return origin._replace(axes=tuple(origin.axes[a] for a in step.options["permutation"]))
    if step.name == "row" and origin.axes == tuple(range(len(origin.shape))):
        name = f"{origin.name}[{step.options['index']}]"
        return Origin(name, origin.shape[1:], origin.axes[:-1])
    return origin._replace(axes=None)


def _classify(op: Op, step: Step, used: list[Origin], parameter_first: bool) -> Op:
    op = op._replace(parameters=tuple(origin.name for origin in used))
    if not used:
        if step.name in ("add", "add_any") and len(op.inputs) == 2:
            return op._replace(kind="add")
        root = step.name in ("sqrt", "rsqrt")
        return op._replace(kind="root" if root else "move" if step.name in _MOVES else "other")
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
    contracted, batched = (pair[not on_the_left] for pair in step.options["dimension_numbers"])
    weight = Weight(origin.name, origin.shape)
    if origin.axes is not None and not batched:
        outputs = tuple(axis for i, axis in enumerate(origin.axes) if i not in contracted)
        weight = weight._replace(outputs=outputs, inputs=tuple(origin.axes[i] for i in contracted))
    return op._replace(kind="matrix", weights=(weight,))


def _convolution(op: Op, step: Step, origin: Origin) -> Op:
    options, layout = step.options, step.options["dimension_numbers"]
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
