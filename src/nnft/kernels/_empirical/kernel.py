"""The kernels of one finite network, for any JAX function of parameters.

With n outputs fₒ and the parameters θ (Jacot, Gabriel and Hongler 2018):

    NNGP(x₁, x₂) = Σₒ fₒ(x₁) fₒ(x₂) / n        NTK(x₁, x₂) = Σₒ ∇θ fₒ(x₁) · ∇θ fₒ(x₂) / n
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree
from numpy.typing import DTypeLike

from nnft import _checks, _memory, nn, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft._pytrees import replaced
from nnft.errors import InputError, NumericalError
from nnft.jobs.devices import full_precision
from nnft.jobs.scope import Executor
from nnft.kernels._analytic.assembly import (
    Blocks,
    Matrix,
    as_kernel,
    assemble,
    kinds_of,
    padded_rows,
)
from nnft.kernels._empirical.batches import (
    Batch,
    BatchType,
    as_batch,
    batch_type,
    finite_batch,
    row_count,
    take_rows,
)
from nnft.kernels._empirical.gradients import (
    Factors,
    Features,
    Lookups,
    gram,
    numbers_in_flight,
    numbers_per_pair,
)
from nnft.kernels._empirical.model import Apply, Model, is_real_array, with_array_leaves
from nnft.kernels._empirical.recompiling import Current

_NUMBERS_AT_ONCE = 2**24
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 1024
_PURE_CALLS = "kernels.pure_empirical or kernels.ntk_vector_product"


class _Sides(NamedTuple):
    """The inputs along the two axes of a kernel."""

    columns: Batch
    rows: Batch


class _Sizes(NamedTuple):
    """Counts of numbers, for one input."""

    outputs: int
    kept: int
    """In its outputs and factored gradients."""
    in_flight: int
    """In its forward and backward passes."""
    per_pair: int = 0
    """In the products of its lookups with those of another input, for one pair of outputs."""


@sampling.long_job(pure=_PURE_CALLS)
def empirical(
    apply: Apply,
    params: PyTree,
    x1: Batch,
    x2: Batch | None = None,
    *,
    kind: str = "both",
    blocks: bool = False,
    out: PathLike | None = None,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> nn.Kernel:
    """f(x₁)·f(x₂) and ∇f(x₁)·∇f(x₂) of one network, averaged over its outputs: shape (P1, P2).

    Args:
        apply: `apply(params, x)` gives the outputs at a batch `x`, with a row for each input.
        params: Every float, or array of them, is a parameter. Of Flax variables, only "params" are.
        x1: An array with a row for each input, or a pytree of such arrays.
        x2: The inputs of the columns, if not `x1` again.
        kind: "nngp", "ntk" or "both".
        blocks: Keep the outputs apart, in the shape (P1, P2, outputs, outputs).
        out: As for `nnft.kernel`, like all that follow.
        dtype: The precision. A float32 model that takes no other type keeps its own.
        memory: The budget for working memory.
        executor: Where to calculate.
        checkpoint: A file that keeps the work.

    Examples:
        The gradient of x·w is x, so its NTK is the inputs' Gram matrix:

        >>> import numpy as np
        >>> from nnft import kernels
        >>> x = np.array([[1.0, 0.0], [1.0, 2.0]])
        >>> kernels.empirical(lambda w, x: x @ w, np.ones(2), x).ntk
        array([[1., 1.],
               [1., 5.]])
    """
    kinds, dtype, blocks = kinds_of(kind), _checks.float_type(dtype), _checks.flag("blocks", blocks)
    with full_precision():
        try:
            given, sides = _in_type(dtype, apply, params, x1, x2)
        except InputError:
            # Many float32 models keep a state or a filter in that type, and take no other.
            if any(is_real_array(a) and a.dtype.itemsize > 4 for a in jax.tree.leaves(params)):
                raise
            dtype = np.dtype(np.float32)
            given, sides = _in_type(dtype, apply, params, x1, x2)
        model = replaced(given, apply=Current(apply))
        coupled = any(_couples_rows(model, batch_type(x)) for x in sides)
        sizes = _sizes(model, sides.rows if coupled else take_rows(sides.rows, slice(1)), coupled)
    shape = row_count(sides.rows), row_count(sides.columns)
    entry_shape = (sizes.outputs, sizes.outputs) if blocks else ()
    plan, at_once = _plan(max(shape), sizes, math.prod(entry_shape), dtype, memory)

    def summarise(of_rows: bool, start: int) -> Features:
        x = sides.rows if of_rows else sides.columns
        size = min(plan.size, _rounded_up(row_count(x)))
        chosen = padded_rows(np.arange(row_count(x)), start, size)
        batch = max(n for n in range(1, min(at_once, size) + 1) if size % n == 0)
        if coupled:
            return _features(model, x, chosen, batch, "ntk" in kinds)
        return _features(model, take_rows(x, chosen), None, batch, "ntk" in kinds)

    def combine(
        left: Features, right: Features, extent: tuple[int, int], diagonal: bool
    ) -> np.ndarray:
        block = np.asarray(_kernels(left, right, kinds, blocks))
        if not np.isfinite(block).all():
            raise NumericalError(f"The outputs or their gradients are not finite in {dtype}.")
        return block

    matrix = Matrix((len(kinds), *shape, *entry_shape), dtype, x2 is None, summarise, combine)
    return as_kernel(kinds, assemble(matrix, plan, out, (given, sides, kinds, blocks)))


def pure_empirical(
    apply: Apply,
    params: PyTree,
    x1: Batch,
    x2: Batch | None = None,
    *,
    kind: str = "both",
    blocks: bool = False,
) -> nn.Kernel:
    """`empirical` as a pure function for jit, grad and vmap, in the precision of its arguments.

    It does not tile, so the gradients of all inputs are held at once.
    """
    kinds, blocks, model = kinds_of(kind), _checks.flag("blocks", blocks), Model(apply, params)
    model.check_real()
    batches = [as_batch("x1", x1)]
    if x2 is not None:
        batches.append(as_batch("x2", _checks.same_columns("x2", x2, x1)))
    if any(map(model.couples_rows, batches)):
        found = [model.coupled_features(x, jnp.arange(row_count(x))) for x in batches]
    else:
        found = [model.features(x) for x in batches]
    return as_kernel(kinds, _kernels(found[0], found[-1], kinds, blocks))


def _in_type(
    dtype: np.dtype, apply: Apply, params: PyTree, x1: Batch, x2: Batch | None
) -> tuple[Model, _Sides]:
    """The model and its inputs in this precision. Raises `InputError` if it does not run so."""
    rows = columns = finite_batch("x1", x1, dtype)
    if x2 is not None:
        columns = finite_batch("x2", _checks.same_columns("x2", x2, x1), dtype)
    cast = jax.tree.map(
        lambda a: jnp.asarray(a, dtype) if is_real_array(a) else a, with_array_leaves(params)
    )
    model = Model(apply, cast)
    model.check_real()
    _couples_rows(replaced(model, apply=Current(apply)), batch_type(rows))  # which traces it
    return model, _Sides(columns, rows)


def _rounded_up(count: int) -> int:
    """To four significant bits, so that few sizes are compiled and all of them divide well."""
    step = 2 ** max(count.bit_length() - 4, 0)
    return math.ceil(count / step) * step


def _plan(
    points: int, sizes: _Sizes, entry: int, dtype: np.dtype, memory: Memory
) -> tuple[Blocks, int]:
    """The blocks, and how many inputs go through the network at once.

    `entry` is the count of numbers in one entry of the kernel.
    """
    # The other half is for what the allocator has freed, but not yet reused.
    budget = _memory.memory_bytes(memory) // 2 // dtype.itemsize
    at_once = max(1, min(_NUMBERS_AT_ONCE, budget // 8) // sizes.in_flight)

    def working(size: int) -> int:
        """Both sides' features and their copies, the passes under way, and the block's products."""
        passes = min(at_once, size) * (sizes.in_flight + sizes.kept)
        return 4 * size * sizes.kept + passes + (8 + sizes.per_pair) * size**2 * entry

    size = min(points, max(at_once, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    while size > 1 and (working(_rounded_up(size)) > budget or size**2 * entry > _NUMBERS_AT_ONCE):
        size = math.ceil(size / 2)
    size = _rounded_up(math.ceil(points / math.ceil(points / size)))
    remedy = "Use fewer outputs or dtype='float32'"
    _memory.within_budget("One input's gradients", working(size) * dtype.itemsize, memory, remedy)
    sides_kept = 2 + max(budget - working(size), 0) // (size * sizes.kept)
    # One worker, since XLA spreads these large products over all cores by itself.
    return Blocks(size, 1, sides_kept), at_once


@eqx.filter_jit  # only to remember the answer: nothing is computed
def _sizes(model: Model, x: Batch, coupled: bool) -> _Sizes:
    outputs, parameters = model(model.trained, x).shape[1], jax.tree.leaves(model.trained)
    if coupled:
        count = sum(leaf.size for leaf in parameters)
        return _Sizes(outputs, outputs * count, count)
    found = model.features(x)
    kept = sum(leaf.size for leaf in jax.tree.leaves(found))
    in_flight = numbers_in_flight(model.program(x), len(parameters))
    return _Sizes(outputs, kept, in_flight, numbers_per_pair(found.gradients))


@eqx.filter_jit  # likewise
def _couples_rows(model: Model, x: BatchType) -> bool:
    return model.couples_rows(x)


@eqx.filter_jit
def _features(
    model: Model, x: Batch, coupled_rows: np.ndarray | None, at_once: int, gradients: bool
) -> Features:
    if coupled_rows is None:
        found = model.features(x, at_once)
    else:
        found = model.coupled_features(x, jnp.asarray(coupled_rows))
    return found if gradients else found._replace(gradients=[])


@eqx.filter_jit
def _kernels(
    left: Features, right: Features, kinds: tuple[str, ...], blocks: bool
) -> Float[Array, "kinds P1 P2 ..."]:
    def factors(side: Features, kind: str) -> list[Factors | Lookups]:
        if kind == "ntk":
            return side.gradients
        # The NNGP is the NTK of one more parameter, which multiplies all the outputs.
        return [Factors(None, side.outputs[:, None, :, None])]

    return jnp.stack([gram(factors(left, kind), factors(right, kind), blocks) for kind in kinds])
