"""One input's gradients for any JAX function, left factored where a weight matrix allows it.

If z = a·W, the gradient with respect to W is the outer product of a and ∂f/∂z. Inner products of
such gradients are products of two small inner products, and the gradient itself is never formed:

    ∇W f(x) · ∇W f(x′) = Σₜ Σₜ′ (aₜ · a′ₜ′) (∂f/∂zₜ · ∂f/∂z′ₜ′)

Here t runs over the places where W is applied, such as the positions of a convolution. Novak,
Sohl-Dickstein and Schoenholz (2022) call this using structured derivatives. A lookup in a table
is the case of a one-hot aₜ, which is kept as the number of its row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PyTree

from nnft.kernels._empirical.uses import Use, column_axis, factored_uses, rows_looked_up
from nnft.nn._layers.window import convolution_patches
from nnft.tracing.program import Program

_LARGE_TABLE = 2**18
"""In numbers. A smaller table's gradient is formed if that is the faster way."""


class Factors(NamedTuple):
    """The gradient Σₜ inputs[t] ⊗ deltas[t, o] of each output o, with respect to one parameter."""

    inputs: Float[Array, "*P places fan_in"] | None
    """What the weights multiply. If None, the gradient is `deltas[0, o]` itself."""
    deltas: Float[Array, "*P places outputs units"]
    """∂f/∂z."""


class Lookups(NamedTuple):
    """The gradient with respect to a table: `deltas[t, o]` in the row `rows[t]`, for each t."""

    rows: Int[Array, "*P places"]
    deltas: Float[Array, "*P places outputs columns"]
    readout: Factors | None
    """What is added if the table also holds the weights of a product, with a unit for each row."""


class Features(NamedTuple):
    """All that the kernels need of each input."""

    outputs: Float[Array, "*P outputs"]
    gradients: list[Factors | Lookups]


def features(program: Program, leaves: Sequence[Array], data: Sequence[Array]) -> Features:
    """The outputs, and the gradient of each with respect to `leaves`, the first arguments."""
    outputs = program.types[program.results[0]].size
    by_leaf = {
        leaf: uses
        for leaf, uses in factored_uses(program, len(leaves)).items()
        if _worth_looking_up(program, uses, *leaves[leaf].shape)
    }
    whole = {n: leaf for n, leaf in enumerate(leaves) if n not in by_leaf}
    every_use = [use for uses in by_leaf.values() for use in uses]

    def run(whole: dict[int, Array], nudges: dict[int, Array]) -> tuple[Array, list[PyTree]]:
        values = program.run(dict(enumerate([*leaves, *data])) | whole, nudges)
        return values[program.results[0]].ravel(), [
            (rows_looked_up(values, use), _scale(values, use))
            if use.is_lookup
            else _multiplied(values, use)
            for use in every_use
        ]

    # A zero that is added to each product z has the gradient ∂f/∂z.
    types = {use.result: program.types[use.result] for use in every_use}
    nudges = {n: jnp.zeros(kind.shape, kind.dtype) for n, kind in types.items()}
    output, pull, read = jax.vjp(run, whole, nudges, has_aux=True)
    whole_gradients, nudge_gradients = jax.vmap(pull)(jnp.eye(outputs, dtype=output.dtype))
    gradients: list[Factors | Lookups] = [
        Factors(None, gradient.reshape(1, outputs, -1)) for gradient in whole_gradients.values()
    ]
    operands = iter(read)
    for uses in by_leaf.values():
        product, rows, deltas = None, [], []
        for use in uses:
            operand, gradient = next(operands), nudge_gradients[use.result]
            if use.is_lookup:
                rows.append(operand[0])
                gradient = jnp.moveaxis(_widened(gradient), 1 + column_axis(use), -1) * operand[1]
                gradient = gradient.reshape(outputs, len(rows[-1]), -1).swapaxes(0, 1)
                deltas.append(jnp.where(rows[-1][:, None, None] < 0, 0, gradient))
            else:
                product = Factors(operand, _deltas(gradient, use, len(operand)).swapaxes(0, 1))
        if rows:
            gradients.append(Lookups(jnp.concatenate(rows), jnp.concatenate(deltas), product))
        elif product is not None:
            gradients.append(_cheaper_form(product))
    return Features(output, gradients)


def numbers_in_flight(program: Program, leaves: int) -> int:
    """About how many numbers the forward and backward passes of one input hold."""
    shared = set(range(leaves))
    for step in program.steps:
        if all(n in shared or not program.types[n].shape for n in step.inputs):
            shared.update(step.outputs)
    own = sum(program.types[n].size for s in program.steps for n in s.outputs if n not in shared)
    return 1 + (1 + program.types[program.results[0]].size) * own


def _cheaper_form(factors: Factors) -> Factors:
    """The factors or the gradient, whichever takes fewer products for one pair of inputs."""
    inputs, deltas = factors
    assert inputs is not None
    (places, fan_in), units = inputs.shape, deltas[0].size
    if places**2 * (fan_in + units) < fan_in * units:
        return factors
    gradient = jnp.matmul(inputs.T, deltas.swapaxes(0, 1), precision="highest")
    return Factors(None, gradient.reshape(1, deltas.shape[1], -1))


def _worth_looking_up(program: Program, uses: list[Use], *shape: int) -> bool:
    """False for a table that is small beside the rows that are taken from it."""
    if not any(use.is_lookup for use in uses):
        return True
    rows, columns = shape
    places = sum(program.types[use.result].size for use in uses if use.is_lookup) // columns
    return 0 < places < rows and (places**2 <= rows or rows * columns >= _LARGE_TABLE)


def _scale(values: dict[int, Array], use: Use) -> Array | int:
    return math.prod(scaling.factor(values) for scaling in use.scalings)


def _multiplied(values: dict[int, Array], use: Use) -> Array:
    """What the weights multiply, as (places, fan-in), times their scalar factors."""
    inputs, layout = values[use.step.inputs[1 - use.side]], use.step.settings["dimension_numbers"]
    inputs = _widened(inputs.astype(values[use.step.outputs[0]].dtype))
    if use.step.name == "dot_general":
        axes = layout[0][1 - use.side]
        fan_in = math.prod(inputs.shape[axis] for axis in axes)
        inputs = jnp.moveaxis(inputs, axes, range(-len(axes), 0))
    else:
        kernel = [values[use.step.inputs[1]].shape[axis] for axis in layout.rhs_spec[2:]]
        names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
        inputs = jnp.moveaxis(inputs.transpose(layout.lhs_spec), 1, -1)
        inputs = convolution_patches(inputs, kernel, *(use.step.settings[name] for name in names))
        fan_in = inputs.shape[-1]
    return inputs.reshape(-1, fan_in) * _scale(values, use)


def _widened(array: Array) -> Array:
    """Sums of products would overflow in half precision, or keep three digits."""
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def _deltas(gradient: Array, use: Use, places: int) -> Array:
    """The gradients with respect to a use's result, as (outputs, places, units)."""
    if use.step.name != "dot_general":
        batch, channel, *positions = use.step.settings["dimension_numbers"].out_spec
        gradient = gradient.transpose(0, *(axis + 1 for axis in (batch, *positions, channel)))
    elif use.side == 0:  # a product's result has its left operand's axes first
        return gradient.reshape(len(gradient), -1, places).mT
    return gradient.reshape(len(gradient), places, -1)


def numbers_per_pair(gradients: Sequence[Factors | Lookups]) -> int:
    """About how many numbers `gram` holds for the lookups of two inputs."""
    found = [0]
    for table in gradients:
        if isinstance(table, Lookups):
            places, outputs, _ = table.deltas.shape[-3:]
            read_out = 0 if table.readout is None else table.readout.deltas.shape[-3]
            found.append(2 * (places + read_out) ** 2 + 4 * places * read_out * outputs)
    return max(found)


def gram(
    left: Sequence[Factors | Lookups], right: Sequence[Factors | Lookups], blocks: bool
) -> Array:
    """Inner products of two batches of gradients: (P1, P2), or (P1, P2, outputs, outputs)."""

    def products(one: Array, other: Array, axes: int) -> Array:
        """Over the last axes. As plain matrices, which XLA multiplies without copying them."""
        rows, columns = (_widened(a).reshape(-1, math.prod(a.shape[-axes:])) for a in (one, other))
        found = lax.dot_general(rows, columns, (((1,), (1,)), ((), ())), precision="highest")
        return found.reshape(*one.shape[:-axes], *other.shape[:-axes])

    def summed(one: Array, other: Array, overlaps: Array | None) -> Array:
        """The axes of `found` are (P1, places, P2, places), and with `blocks` both outputs."""
        if blocks:
            found = products(one, other, 1).transpose(0, 1, 3, 4, 2, 5)
        else:
            found = products(one, other, 2)
        if overlaps is not None:
            found *= overlaps[..., None, None] if blocks else overlaps
        return found.sum((1, 3))

    def tied(table: Lookups, readout: Factors) -> Array:
        """Σₜ Σₛ (δₜ · aₛ) δₛ[rowₜ], between the lookups t and the read-out's places s."""
        assert readout.inputs is not None
        overlaps = products(table.deltas, readout.inputs, 1)
        layout = "itojs,jspit->ijop" if blocks else "itojs,jsoit->ij"
        return jnp.einsum(layout, overlaps, readout.deltas[..., table.rows], precision="highest")

    def inner(one: Factors | Lookups, other: Factors | Lookups) -> Array:
        if isinstance(one, Factors) and isinstance(other, Factors):
            if one.inputs is None or other.inputs is None:
                return summed(one.deltas, other.deltas, None)
            return summed(one.deltas, other.deltas, products(one.inputs, other.inputs, 1))
        assert isinstance(one, Lookups) and isinstance(other, Lookups)
        found = summed(one.deltas, other.deltas, one.rows[..., None, None] == other.rows)
        if one.readout is None or other.readout is None:
            return found
        mirrored = tied(other, one.readout).transpose((1, 0, 3, 2)[: found.ndim])
        return found + inner(one.readout, other.readout) + tied(one, other.readout) + mirrored

    total = jnp.stack(list(map(inner, left, right))).sum(0)
    return total if blocks else total / left[0].deltas.shape[2]
