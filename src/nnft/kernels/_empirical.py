"""The kernels of one finite network, for any JAX function of parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import DTypeLike

from nnft import _checks, nn, sampling
from nnft._checks import DEFAULT_MEMORY, Memory
from nnft._files import PathLike
from nnft.algebra import Program
from nnft.errors import InputError, NumericalError
from nnft.kernels._assembly import Blocks, Matrix, as_kernel, assemble, kinds_of, padded_rows
from nnft.kernels._gradients import Factors, Features, features, gram, passing_numbers

Apply = Callable[[Any, Any], Array]

_NUMBERS_AT_ONCE = 2**24
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 1024
_PROBED_ROWS = 4


class Model(eqx.Module):
    """`apply` and its parameters, split into the arrays that train and the rest."""

    apply: Apply
    trained: Any
    rest: Any

    def __init__(self, apply: Apply, params: Any) -> None:
        wanted = jax.tree.map(eqx.is_inexact_array, params)
        if isinstance(params, Mapping) and "params" in params:  # Flax keeps statistics beside them
            wanted = jax.tree.map_with_path(lambda at, real: real and at[0].key == "params", wanted)
        self.apply, (self.trained, self.rest) = apply, eqx.partition(params, wanted)
        if not (callable(apply) and jax.tree.leaves(self.trained)):
            raise InputError(
                "Pass a function `apply(params, x)`, then `params` with floating-point arrays."
            )

    def raw(self, trained: Any, x: Any) -> Array:
        try:
            return self.apply(eqx.combine(trained, self.rest), x)
        except (TypeError, ValueError) as error:
            shapes = jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), x)
            raise InputError(
                f"`apply(params, x)` fails on inputs like {shapes}: {error} Check that `params` "
                "and the inputs fit it, and that JAX can trace it."
            ) from error

    def __call__(self, trained: Any, x: Any) -> Array:
        """The outputs, shape (P, outputs)."""
        output, rows = self.raw(trained, x), len(jax.tree.leaves(x)[0])
        if not eqx.is_inexact_array(output) or output.shape[:1] != (rows,):
            found = jax.tree.map(jnp.shape, output)
            raise InputError(
                f"`apply` must give one floating-point array with a row for each of the {rows} "
                f"inputs, but gave {found}. Use jax.vmap on a function of one input."
            )
        return output.reshape(rows, -1)

    def program(self, x: Any) -> Program:
        """The function at a single input like those of `x`."""
        (leaves, tree), (data, data_tree) = jax.tree.flatten(self.trained), jax.tree.flatten(x)

        def flat(*arrays: Array) -> Array:
            return self(
                jax.tree.unflatten(tree, arrays[: len(leaves)]),
                jax.tree.unflatten(data_tree, arrays[len(leaves) :]),
            )

        return Program.of(flat, *leaves, *(array[:1] for array in data))

    def features(self, x: Any, at_once: int | None = None) -> Features:
        """For a function that treats each row of `x` alone, in batches of `at_once` rows."""
        program, leaves = self.program(x), jax.tree.leaves(self.trained)

        def one(row: list[Array]) -> Features:
            return features(program, leaves, [array[None] for array in row])

        rows = jax.tree.leaves(x)
        return (
            lax.map(one, rows, batch_size=at_once)
            if at_once and at_once < len(rows[0])
            else jax.vmap(one)(rows)
        )

    def coupled_features(self, x: Any, rows: Array) -> Features:
        """For any function: those of the chosen rows, each by its own passes through all of `x`."""
        output, pull = jax.vjp(lambda trained: self(trained, x), self.trained)

        def one(entry: Array) -> Any:
            return pull(jnp.zeros(output.size, output.dtype).at[entry].set(1).reshape(output.shape))

        entries = rows[:, None] * output.shape[1] + jnp.arange(output.shape[1])
        found = jax.tree.leaves(lax.map(one, entries.ravel()))
        return output[rows], [
            Factors(None, leaf.reshape(len(rows), 1, output.shape[1], -1)) for leaf in found
        ]


@sampling.long_job()
def empirical(
    apply: Apply,
    params: Any,
    x1: Any,
    x2: Any = None,
    *,
    kind: str = "both",
    blocks: bool = False,
    out: PathLike | None = None,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: sampling.Executor = None,
    checkpoint: PathLike | None = None,
) -> nn.Kernel:
    """f(x₁)·f(x₂) and ∇f(x₁)·∇f(x₂) of one network, averaged over its outputs: shape (P1, P2).

    `apply(params, x)` gives the outputs at a batch `x`, which is an array or a pytree of them.
    Every floating-point array in `params` is a parameter; of Flax variables, only "params" are.
    With `blocks` the shape is (P1, P2, outputs, outputs), without the average. The other options
    are those of `nnft.kernel`.
    """
    kinds, dtype, blocks = kinds_of(kind), _checks.float_type(dtype), _checks.flag("blocks", blocks)
    sets = [_data("x1", x1, dtype)] * 2
    sets[0] = sets[0] if x2 is None else _data("x2", x2, dtype)
    columns, rows = (len(jax.tree.leaves(x)[0]) for x in sets)
    with sampling.full_precision():
        cast = jax.tree.map(
            lambda a: jnp.asarray(a, dtype) if eqx.is_inexact_array(a) else a, params
        )
        model = Model(apply, cast)
        coupled = not _rows_are_independent(model, sets[1])
        outputs, kept, passing = _sizes(model, sets[1] if coupled else _head(sets[1], 1), coupled)
    inner = (outputs, outputs) * blocks
    plan, at_once = _plan(max(rows, columns), kept, passing, math.prod(inner), dtype, memory)

    def summarise(of_rows: bool, start: int) -> Any:
        x, wanted, count = sets[of_rows], "ntk" in kinds, rows if of_rows else columns
        size = min(plan.size, _rounded_up(count))
        chosen = padded_rows(np.arange(count), start, size)
        batch = max(n for n in range(1, min(at_once, size) + 1) if size % n == 0)
        if coupled:
            return _features(model, x, chosen, batch, wanted)
        return _features(model, jax.tree.map(lambda a: a[chosen], x), None, batch, wanted)

    def combine(left: Any, right: Any, extent: tuple[int, int], diagonal: bool) -> np.ndarray:
        block = np.asarray(_kernels(left, right, kinds, blocks))
        if not np.isfinite(block).all():
            raise NumericalError(f"The outputs or their gradients are not finite in {dtype}.")
        return block

    matrix = Matrix((len(kinds), rows, columns, *inner), dtype, x2 is None, summarise, combine)
    return as_kernel(kinds, assemble(matrix, plan, out, (model, sets, kinds, blocks)))


def _data(name: str, x: Any, dtype: np.dtype) -> Any:
    """Floats in `dtype`. Whole numbers, which may be tokens, stay as they are."""
    if isinstance(x, list):  # it may be ragged; arrays are checked below
        _checks.array(name, x)
    if isinstance(x, list) or hasattr(x, "__array__"):
        x = np.asarray(x)
    leaves, tree = jax.tree.flatten(x)
    arrays = [np.asarray(leaf) for leaf in leaves]
    if len({a.shape[:1] for a in arrays}) != 1 or not all(a.ndim and a.size for a in arrays):
        raise InputError(f"`{name}` must be an array, or arrays with equally many rows.")
    checked = (
        a if a.dtype.kind in "biu" else _checks.inputs(name, a[..., None], dtype)[..., 0]
        for a in arrays
    )
    return jax.tree.unflatten(tree, checked)


def _head(x: Any, rows: int) -> Any:
    return jax.tree.map(lambda array: array[:rows], x)


def _rows_are_independent(model: Model, x: Any) -> bool:
    """Batch norm and dropout give a row other outputs when it comes alone."""
    rows = np.unique(np.linspace(0, len(jax.tree.leaves(x)[0]) - 1, _PROBED_ROWS).astype(int))
    try:
        together, alone = _together_and_alone(
            model, jax.tree.map(lambda a: a[np.resize(rows, _PROBED_ROWS)], x)
        )
    except (TypeError, ValueError):  # it takes the whole batch only, or else fails there too
        return False
    tolerance = np.finfo(together.dtype).eps ** 0.6 * np.abs(together).max()
    return bool(np.abs(np.asarray(together) - np.asarray(alone)).max() <= tolerance)


def _rounded_up(count: int) -> int:
    """To four significant bits, so that few sizes are compiled and all of them divide well."""
    step = 2 ** max(count.bit_length() - 4, 0)
    return -(-count // step) * step


def _plan(
    points: int, kept: int, passing: int, entry: int, dtype: np.dtype, memory: Memory
) -> tuple[Blocks, int]:
    """The blocks, and how many inputs go through the network at once."""
    # The other half is for what the allocator has freed, but not yet reused.
    budget = _checks.memory_bytes(memory) // 2 // dtype.itemsize
    at_once = max(1, min(_NUMBERS_AT_ONCE, budget // 8) // passing)

    def working(size: int) -> int:
        return 4 * size * kept + min(at_once, size) * (passing + kept) + 8 * size**2 * entry

    size = min(points, max(at_once, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    while size > 1 and (working(_rounded_up(size)) > budget or size**2 * entry > _NUMBERS_AT_ONCE):
        size = math.ceil(size / 2)
    size = _rounded_up(math.ceil(points / math.ceil(points / size)))
    remedy = "Use fewer outputs or dtype='float32'"
    _checks.within_budget("One input's gradients", working(size) * dtype.itemsize, memory, remedy)
    # XLA spreads these large products over all cores by itself.
    return Blocks(size, 1, 2 + max(budget - working(size), 0) // (size * kept)), at_once


@eqx.filter_jit  # only to remember the answer: nothing is computed
def _sizes(model: Model, x: Any, coupled: bool) -> tuple[int, int, int]:
    """The number of outputs, and the numbers kept for each input and needed on the way."""
    outputs = model(model.trained, x).shape[1]
    if coupled:
        parameters = sum(leaf.size for leaf in jax.tree.leaves(model.trained))
        return outputs, outputs * parameters, parameters
    kept = sum(leaf.size for leaf in jax.tree.leaves(model.features(x)))
    return outputs, kept, passing_numbers(model.program(x), len(jax.tree.leaves(model.trained)))


@eqx.filter_jit
def _together_and_alone(model: Model, x: Any) -> tuple[Array, Array]:
    alone = jax.vmap(lambda row: model(model.trained, jax.tree.map(lambda a: a[None], row))[0])
    return model(model.trained, x), alone(x)


@eqx.filter_jit
def _features(model: Model, x: Any, coupled_rows: Any, at_once: int, gradients: bool) -> Any:
    found = (
        model.features(x, at_once)
        if coupled_rows is None
        else model.coupled_features(x, coupled_rows)
    )
    return found if gradients else found[:1]


@eqx.filter_jit
def _kernels(left: Any, right: Any, kinds: tuple[str, ...], blocks: bool) -> Array:
    def one(kind: str) -> Array:
        if kind == "ntk":
            return gram(left[1], right[1], blocks)
        rows, columns = ([Factors(None, side[0][:, None, :, None])] for side in (left, right))
        return gram(rows, columns, blocks)

    return jnp.stack([one(kind) for kind in kinds])
