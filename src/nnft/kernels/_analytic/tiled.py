"""The NNGP and NTK of many inputs, in tiles that stay in the cache."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, _memory, activations, nn, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.activations._averages.moments import inseparable, unresolved
from nnft.activations._lookup import activations_in
from nnft.errors import NumericalError
from nnft.jobs import devices
from nnft.jobs.devices import device_memory, full_precision, on_cpu
from nnft.jobs.hardware import Hardware, cpu_barrier, hardware, jit_with_cpu_options
from nnft.jobs.runner import runs_here
from nnft.jobs.scope import Executor
from nnft.kernels._analytic.assembly import (
    Blocks,
    Matrix,
    as_kernel,
    assemble,
    kinds_of,
    padded_rows,
)
from nnft.nn import Inputs, Kernel
from nnft.nn._inputs import checked_inputs, matched
from nnft.nn._limit.plan import InfiniteSequential, NetworkSummary, signal_of
from nnft.nn._sequential import as_network

# On CPU, XLA drops optimisation barriers before it fuses, and then repeats shared work in every
# loop. Its own threads only get in the way of the runner's. It hands small loops to an older
# code generator, which fails on a barrier.
_DISABLED_PASSES = "cse_barrier_expander,cpu-parallel-task-assigner,small-while-loop-hoisting"
_CPU_OPTIONS = {"xla_disable_hlo_passes": _DISABLED_PASSES}
_compiled = jit_with_cpu_options(**_CPU_OPTIONS)


class _Summarised(NamedTuple):
    """One block of inputs, ready to be paired with another."""

    inputs: Inputs
    by_tile: NetworkSummary
    """Its arrays have a first axis over the tiles."""


class _Job(NamedTuple):
    """A matrix is cut into blocks, which workers take, and a block into tiles."""

    net: nn.Sequential
    limit: InfiniteSequential
    rows: Inputs
    columns: Inputs
    inner: tuple[int, ...]
    """The shape of one entry: empty, or the output's positions twice."""
    tile: int
    """Inputs along each side of a tile."""
    blocks: Blocks

    def summarise(self, of_rows: bool, start: int) -> _Summarised:
        block = padded_rows(self.rows if of_rows else self.columns, start, self.blocks.size)
        _, summaries, finite = _summarise(self.limit, block, self.tile, ())
        self._check(block, finite)
        assert summaries is not None
        return _Summarised(block, summaries)

    def diagonals(self, start: int) -> np.ndarray:
        """Both kernels of each input with itself, in the block of rows from `start` on."""
        block = padded_rows(self.rows, start, self.blocks.size)
        kernels, _, finite = _summarise(self.limit, block, self.tile, kinds_of("both"))
        self._check(block, finite)
        return np.asarray(kernels)

    def _check(self, block: Inputs, finite_tiles: Array) -> None:
        if not (finite := np.asarray(finite_tiles)).all():
            raise _explain(self, block[finite.argmin() * self.tile :][: self.tile])


@sampling.long_job()
def kernel(
    net: nn.Sequential,
    x1: ArrayLike | Inputs,
    x2: ArrayLike | Inputs | None = None,
    *,
    kind: str = "both",
    blocks: bool = False,
    out: PathLike | None = None,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Kernel:
    """The infinite-width NNGP and NTK of one output, as NumPy arrays of shape (P1, P2).

    Args:
        net: A network. If its output has positions, the shape is (P1, P2, positions…, positions…).
        x1: Inputs of shape (P1, positions…, channels), or `nn.Inputs`.
        x2: Other inputs. Without them the result is symmetric, and half of it is calculated.
        kind: "nngp" or "ntk" for that kernel alone, which is faster. The other is then None.
        blocks: Add two last axes over the outputs, which are independent at infinite width.
        out: A .npy file that receives the result and is mapped read-only, for kernels beyond RAM.
            With both kinds, its first axis is (NNGP, NTK).
        dtype: "float64" or "float32".
        memory: The budget for working memory beyond the inputs and the result.
        executor: A `concurrent.futures` executor or a Dask `Client`, which gets the blocks.
        checkpoint: A file from which the same call continues. The blocks lie in a file beside it,
            or beside `out`.

    Examples:
        >>> import nnft
        >>> found = nnft.kernel(nnft.nn.mlp([512], "relu"), [[1.0, 0.0], [0.0, 1.0]])
        >>> found.nngp.round(4).tolist()  # 1/π between orthogonal inputs
        [[1.0, 0.3183], [0.3183, 1.0]]
    """
    kinds, blocks = kinds_of(kind), _checks.flag("blocks", blocks)
    job = _job(net, x1, x2, dtype, memory, in_memory=out is None)
    rows, columns, tile, size = job.rows, job.columns, job.tile, job.blocks.size

    def combine(
        left: _Summarised, right: _Summarised, extent: tuple[int, int], diagonal: bool
    ) -> Array:
        places = np.argwhere(np.ones([math.ceil(n / tile) for n in extent], bool))
        places = places[places[:, 0] <= places[:, 1]] if diagonal else places
        padded, count = np.resize(places, ((size // tile) ** 2, 2)), np.asarray(len(places))
        block, finite = _block(job.limit, left.by_tile, right.by_tile, padded, count, kinds)
        if not finite:
            i, j = np.argwhere(~np.isfinite(block))[0, 1:3]
            raise _explain(job, left.inputs[[i]].joined(right.inputs[[j]]))
        return block

    shape = len(kinds), len(rows), len(columns), *job.inner
    matrix = Matrix(shape, rows.x.dtype, x2 is None, job.summarise, combine)
    result = assemble(matrix, job.blocks, out, (job.net, (columns, rows), kinds))
    if blocks:
        identity = np.eye(job.net.output_shape(rows.shape[1:])[-1], dtype=result.dtype)
        _memory.within_ram("All blocks", result.nbytes * identity.size, "Leave out `blocks`")
        result = np.multiply.outer(result, identity)
    return as_kernel(kinds, result)


def diagonal(
    net: nn.Sequential,
    x: ArrayLike | Inputs,
    *,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
) -> Kernel:
    """The diagonals of `kernel(net, x)`, shape (P,), without the rest."""
    _checks.concrete("net or x", (net, x), "net.kernel_diagonal")
    job = _job(net, x, None, dtype, memory)
    size, count = job.blocks.size, len(job.rows)

    def part(chunk: int) -> np.ndarray:
        return job.diagonals(chunk * size)

    parts = sampling.run(part, math.ceil(count / size), "Kernel", most_workers=job.blocks.workers)
    return Kernel(*np.concatenate(list(parts), axis=1)[:, :count])


def by_layer(net: nn.Sequential, x: ArrayLike | Inputs) -> dict[int, np.ndarray]:
    """The NNGP of a few inputs after each layer, by its index, from the first with parameters.

    Where a layer has positions, it is the mean over equal ones.
    """
    _checks.concrete("net", net)
    net, inputs = as_network(net), checked_inputs("x", x)
    net.check_shape("x", inputs.shape)
    return _by_layer(net, matched(inputs, inputs)[0], len(inputs))


def _by_layer(net: nn.Sequential, inputs: Inputs, points: int) -> dict[int, np.ndarray]:
    signal = signal_of(inputs, points)._replace(full=False, separating=net.needs_separation(inputs))
    limit, signal = net.infinite(signal)
    if net.deterministic:
        return {}
    size = len(inputs) ** 2 * 8 * (signal.working + len(net.layers))
    _memory.within_ram(f"Every layer's kernel of {len(inputs):,} inputs", size, "Use fewer of them")
    with full_precision():
        kernels = np.asarray(_layer_kernels(limit, inputs))
    return dict(enumerate(kernels, len(net.layers) - len(kernels)))


def _job(
    net: nn.Sequential,
    x1: ArrayLike | Inputs,
    x2: ArrayLike | Inputs | None,
    dtype: DTypeLike,
    memory: Memory,
    in_memory: bool = False,
) -> _Job:
    net, rows = as_network(net), checked_inputs("x1", x1, dtype)
    net.check_shape("x1", rows.shape)
    x2 = _checks.same_columns("x2", x2, x1)
    rows, columns = matched(rows, rows if x2 is None else checked_inputs("x2", x2, dtype))
    net.check_data(rows)
    net.check_data(columns)
    signal = signal_of(rows, len(rows) if x2 is None else len(rows) + len(columns))
    signal = signal._replace(separating=net.needs_separation(rows, columns))
    device = hardware()
    whole = min(4 * device.tile_numbers, _memory.memory_bytes(memory) / 400)
    limit, signal = net.infinite(signal._replace(most_entries=whole))
    with full_precision():
        row_bytes = _bytes_per_summary(limit, rows[:1])
    inner, itemsize = signal.shape[:-1] * 2, rows.x.itemsize
    result_bytes = 2 * len(rows) * len(columns) * math.prod(inner) * itemsize
    resident = in_memory and _may_be_resident(device, result_bytes)
    if resident:
        side, room = device.resident_block, device_memory() // 2
        device = device._replace(largest_tile=side, largest_block=side)
        memory = min(_memory.memory_bytes(memory), room)
        with full_precision():
            arrays, rest = eqx.partition(limit, eqx.is_array)
            limit = eqx.combine(jax.device_put(arrays), rest)
    tile, blocks = _sizes(device, signal, max(len(rows), len(columns)), row_bytes, itemsize, memory)
    columns = rows if x2 is None else columns
    return _Job(net, limit, rows, columns, inner, tile, blocks._replace(resident=resident))


def _may_be_resident(hardware: Hardware, result_bytes: int) -> bool:
    """Whether the matrix can be put together on the device, with room left for the work."""
    if not hardware.resident_block or not runs_here():
        return False
    return 4 * result_bytes <= device_memory()


def _sizes(
    hardware: Hardware,
    signal: nn.Signal,
    points: int,
    row_bytes: int,
    itemsize: int,
    memory: Memory,
) -> tuple[int, Blocks]:
    """The side of a tile, and the blocks. Sides are powers of two, so few programs are compiled."""
    pair_bytes = signal.working * itemsize
    entry_bytes = 4 * math.prod(signal.shape[:-1]) ** 2 * itemsize
    tile = _side(hardware.tile_numbers / signal.largest, hardware.largest_tile)
    size = max(tile, _side(hardware.block_numbers / signal.work, hardware.largest_block))
    # Few inputs get a small block. Where pairs are cheap, fewer sizes save more than padding costs.
    step = 8 if signal.largest == 1 else 2
    while size >= step * max(points, step):
        size //= step

    def working() -> int:
        return min(tile, size) ** 2 * pair_bytes + size**2 * entry_bytes + 4 * size * row_bytes

    budget = _memory.memory_bytes(memory)
    while size > 1 and 2 * working() > budget:
        if tile > 1 and 2 * tile**2 * pair_bytes > working():  # the tile takes most of it
            tile //= 2
        else:
            size //= 2
    _memory.within_budget("One pair of inputs", working(), memory, "Use smaller inputs")
    workers = min(max(1, 3 * budget // (4 * working())), devices.workers())
    kept = 2 * workers + (budget - workers * working()) // (2 * size * row_bytes)
    return min(tile, size), Blocks(size, workers, kept)


def _side(area: float, longest: int) -> int:
    """The largest power of two whose square fits in `area`, up to `longest`."""
    exponent = max(int(area), 1).bit_length() - 1
    return min(2 ** (exponent // 2), longest)


@eqx.filter_jit  # only to remember the answer: nothing is computed
def _bytes_per_summary(limit: InfiniteSequential, row: Inputs) -> int:
    leaves = jax.tree.leaves((row, limit.summarise(row)))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


@_compiled
def _summarise(
    limit: InfiniteSequential, inputs: Inputs, tile: int, kinds: tuple[str, ...]
) -> tuple[Array | None, NetworkSummary | None, Array]:
    """The inputs' own kernels of these kinds, their summaries by tile, and which are finite."""

    def one_tile(inputs: Inputs) -> tuple[list[Array], NetworkSummary | None, Array]:
        own, summary = limit.own_kernels(inputs)
        wanted = [getattr(own, kind)[:, 0] for kind in kinds]
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((wanted, summary))]
        return wanted, None if kinds else summary, jnp.stack(finite).all()

    tiles = jax.tree.map(lambda array: array.reshape(-1, tile, *array.shape[1:]), inputs)
    own, summaries, finite = lax.map(one_tile, tiles)
    return jnp.stack([jnp.concatenate(part) for part in own]) if own else None, summaries, finite


@_compiled
def _block(
    limit: InfiniteSequential,
    left: NetworkSummary,
    right: NetworkSummary,
    places: Int[Array, "tiles 2"],
    count: Int[Array, ""],
    kinds: tuple[str, ...],
) -> tuple[Array, Array]:
    """The kernels on the first `count` tiles, stacked and zero elsewhere, and if all are finite."""

    @jax.jit  # traced once for both the shape and the loop
    def one_tile(i: Array, j: Array) -> Array:
        rows = jax.tree.map(lambda array: array[i], left)
        columns = jax.tree.map(lambda array: array[j], right)
        done = limit.between(*cpu_barrier((rows, columns)))
        return jnp.stack([getattr(done, kind) for kind in kinds])

    tiles, tile = left.rows.shape
    if tiles == 1 and not on_cpu():  # it would wait for the host at each turn of the loop
        block = one_tile(*places[0])
        return block, jnp.isfinite(block).all()
    like = jax.eval_shape(one_tile, *places[0])

    def fill(index: Array, block: Array) -> Array:
        i, j = places[index]
        corner = 0 * i, i * tile, j * tile, *[0 * i] * (like.ndim - 3)
        return lax.dynamic_update_slice(block, cpu_barrier(one_tile(i, j)), corner)

    # Rows a power of two apart would collide in the cache, and be slow to transpose.
    side = tiles * tile
    empty = jnp.zeros((len(kinds), side, side + side // 64, *like.shape[3:]), like.dtype)
    block = lax.fori_loop(jnp.zeros_like(count), count, fill, empty)
    return block, jnp.isfinite(block).all()


@eqx.filter_jit
def _layer_kernels(limit: InfiniteSequential, inputs: Inputs) -> Array:
    return limit.by_layer(limit.summarise(inputs))


def _explain(job: _Job, inputs: Inputs) -> NumericalError:
    """Find the first layer that fails on these inputs."""
    culprit, before, dtype = "The kernel", np.inf, inputs.x.dtype
    for index, nngp in _by_layer(job.net, inputs, int(job.columns.rows[-1]) + 1).items():
        if not np.isfinite(nngp).all():
            layer, place = job.net.layers[index], job.net.describe(index)
            culprit = f"{place}: the kernel"
            phi = None if layer.parts else next(iter(activations_in(layer)), None)
            if phi is not None and phi.angle_sensitive and np.isfinite(np.diagonal(nngp)).all():
                return inseparable(phi, before, place, dtype)
            in_range = before < np.finfo(dtype).max ** 0.25
            if phi is not None and in_range and not isinstance(phi, activations.ClosedForm):
                return unresolved(phi, before, place)
            break
        before = nngp.max()
    return NumericalError(
        f"{culprit} overflows {dtype}. Lower sigma_w, the depth or the size of the inputs."
    )
