"""Where a program applies a parameter: as the weights of a product, or as a table of rows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from nnft.tracing.program import Program, Step

_REARRANGEMENTS = {"transpose", "reshape", "squeeze", "copy", "convert_element_type"}
_LOOKUPS = {"gather", "dynamic_slice", "slice"}


class Scaling(NamedTuple):
    """A scalar that multiplies a parameter's gradient on its way to a use."""

    value: int
    power: int = 1
    branch: int | None = None
    """If the value chooses between arrays, that of the parameter. The factor is then 1 or 0."""

    def factor(self, values: Mapping[int, Array]) -> Array:
        value = jnp.asarray(values[self.value])
        return value**self.power if self.branch is None else 1 * (value == self.branch)


class Use(NamedTuple):
    """A matrix product, a convolution or a lookup that reads a parameter."""

    step: Step
    side: int
    """Which operand the parameter is."""
    scalings: tuple[Scaling, ...]
    row_axis: int | None
    """The operand's axis that is the first of a matrix parameter, unless that was reshaped."""

    @property
    def is_lookup(self) -> bool:
        return self.step.name in _LOOKUPS

    @property
    def result(self) -> int:
        return self.step.outputs[0]


def factored_uses(program: Program, leaves: int) -> dict[int, list[Use]]:
    """All uses of each parameter whose gradient can stay in factors, by the parameter's number.

    That is one product, or else lookups, and perhaps one read-out with the same table.
    """
    readers: dict[int, list[tuple[Step, int]]] = defaultdict(list)
    for step in program.steps:
        for side, value in enumerate(step.inputs):
            readers[value].append((step, side))
    found: dict[int, list[Use]] = {}
    for leaf in range(leaves):
        uses = _uses(program, readers, leaf) or []
        products = [use for use in uses if not use.is_lookup]
        if len(uses) == 1 or (uses and len(products) <= 1 and all(map(_reads_out, products))):
            found[leaf] = uses
    return found


def _uses(
    program: Program, readers: Mapping[int, list[tuple[Step, int]]], leaf: int
) -> list[Use] | None:
    """None if the parameter is also read in some other way."""
    found: list[Use] = []
    pending: list[tuple[int, tuple[Scaling, ...], int | None]]
    pending = [(leaf, (), 0 if program.types[leaf].ndim == 2 else None)]
    while pending:
        value, scalings, row_axis = pending.pop()
        if value in program.results:
            return None
        for step, side in readers[value]:
            if not step.outputs or not _is_real(program, step.outputs[0]):
                return None
            whole_rows = row_axis == 0 and side == 0 and _takes_whole_rows(program, step)
            if whole_rows or _is_plain_product(step, side):
                found.append(Use(step, side, scalings, row_axis))
            elif scaling := _scaling(program, step, side):
                pending.append((step.outputs[0], (*scalings, scaling), row_axis))
            elif step.name in _REARRANGEMENTS:
                pending.append((step.outputs[0], scalings, _row_axis_after(step, row_axis)))
            elif step.name != "stop_gradient":
                return None
    return found


def _scaling(program: Program, step: Step, side: int) -> Scaling | None:
    if (step.name, side) in {("mul", 0), ("mul", 1), ("div", 0)}:
        scaling = Scaling(step.inputs[1 - side], 1 if step.name == "mul" else -1)
    elif step.name == "select_n":
        choice = step.inputs[0]
        spread = (s for s in program.steps if s.name == "broadcast_in_dim" and choice in s.outputs)
        scaling = Scaling(next((s.inputs[0] for s in spread), choice), branch=side - 1)
    else:
        return None
    return None if program.types[scaling.value].shape else scaling


def _is_real(program: Program, value: int) -> bool:
    return jnp.issubdtype(program.types[value].dtype, jnp.floating)


def _row_axis_after(step: Step, row_axis: int | None) -> int | None:
    if row_axis is None or step.name in ("reshape", "squeeze"):
        return None
    return step.settings["permutation"].index(row_axis) if step.name == "transpose" else row_axis


def _is_plain_product(step: Step, side: int) -> bool:
    settings = step.settings
    if step.name == "conv_general_dilated":
        ungrouped = settings["feature_group_count"] == settings["batch_group_count"] == 1
        either = zip(settings["window_strides"], settings["lhs_dilation"], strict=True)
        return side == 1 and ungrouped and all(1 in both for both in either)
    return step.name == "dot_general" and not settings["dimension_numbers"][1][0]


def _reads_out(use: Use) -> bool:
    """Whether a product has a unit for each row of the table."""
    if use.step.name != "dot_general" or use.row_axis is None:
        return False
    return tuple(use.step.settings["dimension_numbers"][0][use.side]) == (1 - use.row_axis,)


def _takes_whole_rows(program: Program, step: Step) -> bool:
    if step.name not in _LOOKUPS:
        return False
    columns = program.types[step.inputs[0]].shape[1]
    if step.name != "gather":
        return program.types[step.outputs[0]].shape[1] == columns
    layout = step.settings["dimension_numbers"]
    plain = not layout.operand_batching_dims and 1 not in layout.collapsed_slice_dims
    return plain and step.settings["slice_sizes"][1] == columns


def column_axis(lookup: Use) -> int:
    """The axis of a lookup's result that runs along the rows that it took."""
    step = lookup.step
    return step.settings["dimension_numbers"].offset_dims[-1] if step.name == "gather" else 1


def rows_looked_up(values: Mapping[int, Array], lookup: Use) -> Array:
    """The same lookup in a column of row numbers. It gives −1 where an index is out of bounds."""
    table, *indices = (values[n] for n in lookup.step.inputs)
    numbers, settings = jnp.arange(len(table), dtype=jnp.int32)[:, None], lookup.step.settings
    if lookup.step.name == "slice":
        stride = (settings["strides"] or (1,))[0]
        return numbers[settings["start_indices"][0] : settings["limit_indices"][0] : stride, 0]
    sizes = settings["slice_sizes"][0], 1
    if lookup.step.name == "dynamic_slice":
        return lax.dynamic_slice(numbers, indices, sizes).ravel()
    layout, mode = settings["dimension_numbers"], settings["mode"]
    return lax.gather(numbers, indices[0], layout, sizes, mode=mode, fill_value=-1).ravel()
