"""Steps that only the infinitely wide network takes."""

from functools import reduce
from typing import TYPE_CHECKING

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from nnft._pytrees import replaced
from nnft.jobs.hardware import cpu_barrier
from nnft.nn._limit.separation import Separation
from nnft.nn._limit.tile import SelfKernel, Tile
from nnft.nn._protocols.finite import Finite
from nnft.nn._protocols.limit import InputSummary, Limit

if TYPE_CHECKING:
    from nnft.nn._layers.position_maps import PositionMap

FEW_CHANNELS = 8
"""Up to this many, a sum of products is faster than a matrix product."""


class KernelStep(Limit):
    """A step that has a kernel map, and no counterpart in the finite network."""


class Fixed(KernelStep):
    """A layer before the first parameters, which acts on the values themselves."""

    layer: Finite

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return SelfKernel(self.layer.forward(None, own.inputs), own.tile), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        return tile


class AsSequence(KernelStep):
    """Give plain rows of token ids their axis of one channel."""

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return own._replace(inputs=own.inputs.with_values(own.inputs.x[..., None])), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        return tile


class Overlap(KernelStep):
    """From values to kernels: K = x·x′/channels, and no NTK yet."""

    full: bool = eqx.field(static=True)

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Array]:
        x = own.inputs.x
        return own.after(self.kernel_map(own.tile, x, x), x.mean(-1)), x

    def kernel_map(self, tile: Tile, left: Array, right: Array) -> Tile:
        positions, channels = left.shape[1:-1], left.shape[-1]
        if tile.offset is not None:
            right_positions = positions[1:]
        else:
            right_positions = positions if self.full else ()
        zeros = jnp.zeros((*tile.same.shape, *positions, *right_positions), left.dtype)
        tile = tile.with_kernels(zeros, zeros, self.full or tile.offset is not None)
        if positions and channels <= FEW_CHANNELS:
            sides = cpu_barrier([jnp.moveaxis(x, -1, 0) for x in (left, right)])
            overlap = reduce(jnp.add, map(jnp.multiply, *tile.spread(*sides)))
        else:
            # Inputs i and j, positions p and q, channels c. An index that repeats appears once.
            j = "i" if tile.own else "j"
            q = "q" if self.full else "p"
            result = "".join(dict.fromkeys(f"i{j}p{q}"))
            flat = (x.reshape(len(x), -1, channels) for x in (left, right))
            overlap = jnp.einsum(f"ipc,{j}{q}c->{result}", *flat, precision="highest")
        tile = tile.with_kernels(overlap.reshape(zeros.shape) * (1 / channels), zeros)
        if tile.separation is None or positions:
            return tile
        return replaced(tile, separation=Separation.of(left, right, tile.nngp, tile.same))


class Diagonal(KernelStep):
    """Forget unequal positions, once no later layer needs them."""

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return own._replace(tile=own.tile.diagonal()), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        return tile.diagonal()


class Sliced(KernelStep):
    """Layers that never mix offsets p′ − p along the first axis, run one offset at a time.

    Each slice then stays in the cache, where all pairs of an image's pixels would not. `pool`
    shrinks a slice along the other axes before the slices are put together.
    """

    inner: Limit
    pool: "PositionMap | None"
    length: int = eqx.field(static=True)

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, InputSummary]:
        start = own if own.tile.is_blank else own._replace(tile=own.tile.diagonal())
        end, summary = self.inner.own_map(start)
        mean = self.pool.forward(None, end.inputs) if self.pool else end.inputs
        return SelfKernel(mean, self.kernel_map(own.tile, summary, summary)), summary

    def kernel_map(self, tile: Tile, left: InputSummary, right: InputSummary) -> Tile:
        def one_slice(offset: Array) -> tuple[Array, Array]:
            done = self.inner.kernel_map(tile.at_offset(offset), left, right)
            done = done.transformed(self.pool.act, None, None) if self.pool else done
            return cpu_barrier((done.nngp, done.ntk))

        first = jnp.arange(self.length)
        offsets = (first - first[:, None]) % self.length

        def whole(slices: Array) -> Array:
            rank = slices.ndim // 2 - 1
            return jnp.moveaxis(slices[offsets, :, :, first[:, None]], (0, 1), (2, 2 + rank))

        nngp, ntk = lax.map(one_slice, first)
        return tile.with_kernels(whole(nngp), whole(ntk), full=True)
