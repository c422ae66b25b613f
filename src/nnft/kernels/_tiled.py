"""The NNGP and NTK of many inputs, in tiles that stay in the cache."""

import math
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, activations, nn, sampling
from nnft._checks import DEFAULT_MEMORY, Memory
from nnft.errors import NumericalError
from nnft.nn import Kernel

# A tile goes through every layer at once; a block is the square of tiles in one compiled call.
_TILE_AND_BLOCK = {"cpu": (64, 512), "accelerator": (4096, 4096)}
_SMALLEST_BLOCK = 8
_LIVE_BLOCKS = 12


def kernel(
    net: nn.Sequential,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
) -> Kernel:
    """The infinite-width NNGP and NTK of one output, as NumPy arrays of shape (P1, P2).

    Without `x2` the result is exactly symmetric, and only half of it is calculated. `memory`
    bounds the working memory beyond the result.
    """
    net, symmetric = nn.as_network(net), x2 is None
    rows = _checks.inputs("x1", x1, dtype)
    columns = rows if x2 is None else _checks.inputs("x2", x2, dtype)
    nn.check_rows("x1", rows.shape)
    nn.check_rows("x2", columns.shape, like=rows.shape)
    _checks.within_ram(
        f"Holding two {len(rows):,} × {len(columns):,} kernels",
        2 * len(rows) * len(columns) * rows.itemsize,
        "Pass fewer inputs at a time as `x1` and `x2`, or use dtype='float32'",
    )
    wide = net.infinite(gaussian=False)[0]
    with jax.enable_x64():
        row_bytes = _numbers_per_summary(wide) * rows.itemsize + rows[0].nbytes
    size, tile, workers, kept = _plan(
        max(len(rows), len(columns)), row_bytes, rows.itemsize, memory
    )

    @lru_cache(maxsize=kept)
    def summary(of_rows: bool, start: int) -> tuple[Array, Any]:
        x = (rows if of_rows else columns)[start : start + size]
        variance, prepared = _summarise(wide, np.resize(x, (size, x.shape[1])))
        if not np.isfinite(variance).all():
            raise _explain(net, x)
        return prepared

    result = np.empty((2, len(rows), len(columns)), rows.dtype)
    corners = [
        (i, j) for i in range(0, len(rows), size) for j in range(i * symmetric, len(columns), size)
    ]

    def job(chunk: int) -> None:
        i, j = corners[chunk]
        height, width = min(size, len(rows) - i), min(size, len(columns) - j)
        on_diagonal = symmetric and i == j
        places = np.argwhere(np.ones((math.ceil(height / tile), math.ceil(width / tile)), bool))
        places = places[places[:, 0] <= places[:, 1]] if on_diagonal else places
        padded = np.resize(places * tile, ((size // tile) ** 2, 2))
        left, right = summary(True, i), summary(symmetric, j)
        block = np.asarray(_block(wide, left, right, padded, np.asarray(len(places)), tile))
        block = block[:, :height, :width]
        if not np.isfinite(block).all():
            raise _explain(net, rows[i : i + size])
        if on_diagonal:
            block = np.where(np.tri(height, dtype=bool), block.mT, block)
        elif symmetric:
            result[:, j : j + width, i : i + height] = block.mT
        result[:, i : i + height, j : j + width] = block

    for _ in sampling.run(job, len(corners), "Kernel", most_workers=workers):
        pass
    return Kernel(*result)


def _plan(points: int, row_bytes: int, itemsize: int, memory: Memory) -> tuple[int, int, int, int]:
    """The block size, tile size, number of threads and number of summaries kept."""
    tile, size = _TILE_AND_BLOCK[sampling.device_kind()]

    def working(size: int) -> int:
        return _LIVE_BLOCKS * size * size * itemsize + 4 * size * row_bytes

    budget = _checks.memory_bytes(memory)
    while size > _SMALLEST_BLOCK and (size >= 8 * points or 2 * working(size) > budget):
        size //= 8 if size >= 8 * points and size >= 8 * _SMALLEST_BLOCK else 2
    _checks.within_budget("The smallest tile", working(size), memory, "Use fewer layers")
    workers = max(1, budget // (2 * working(size)))
    return size, min(tile, size), workers, budget // (2 * size * row_bytes)


@eqx.filter_jit
def _summarise(net: nn.Sequential, x: Any) -> tuple[Array, tuple[Array, Any]]:
    variance, summaries = net.variance_map((x * x).mean(-1))
    return variance, (x, summaries)


@eqx.filter_jit  # only to remember the answer: nothing is computed
def _numbers_per_summary(net: nn.Sequential) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(net.variance_map(jnp.zeros(1))))


@eqx.filter_jit
def _block(net: nn.Sequential, left: Any, right: Any, corners: Any, count: Any, tile: int) -> Array:
    """Both kernels on the first `count` tiles, stacked; zero elsewhere."""
    (x1, left), (x2, right) = left, right
    overlap = jnp.matmul(x1, x2.T, precision="highest") / x1.shape[1]

    def cut(summaries: Any, start: Array) -> Any:
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, tile, -1), summaries)

    def fill(index: Array, block: Array) -> Array:
        i, j = corners[index]
        nngp = lax.dynamic_slice(overlap, (i, j), (tile, tile))
        done = net.kernel_map(Kernel(nngp, jnp.zeros_like(nngp)), cut(left, i), cut(right, j))
        return lax.dynamic_update_slice(block, jnp.stack(done), (0 * i, i, j))

    return lax.fori_loop(0, count, fill, jnp.zeros((2, *overlap.shape), overlap.dtype))


def _explain(net: nn.Sequential, x: np.ndarray) -> NumericalError:
    """Find the first layer that fails, by following the variances."""
    with np.errstate(over="ignore"):
        variance = (x * x).mean(-1)
    culprit = "The kernel"
    for index, layer in enumerate(net.layers if np.isfinite(variance).all() else ()):
        before = variance.max()
        variance = np.asarray(_variance_after(layer.infinite(gaussian=True)[0], variance))
        if not np.isfinite(variance).all():
            culprit = f"{net.describe(index)}: the kernel"
            if isinstance(layer, nn.Pointwise) and before < np.finfo(x.dtype).max ** 0.25:
                return activations.unresolved(layer.activation, before, net.describe(index))
            break
    return NumericalError(
        f"{culprit} overflows {x.dtype}. Lower sigma_w, the depth or the size of the inputs."
    )


@eqx.filter_jit
def _variance_after(layer: nn.Layer, variance: Array) -> Array:
    return layer.variance_map(variance)[0]
