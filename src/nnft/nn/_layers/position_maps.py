"""Fixed linear maps of positions. One method serves the finite signal and each side of a kernel."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._checks import flag
from nnft._pytrees import replaced
from nnft.errors import InputError
from nnft.nn._inputs import Inputs, Mask
from nnft.nn._layer import ContextLayer, positions_of
from nnft.nn._limit.tile import SelfKernel, Shape, Side, Signal, Tile
from nnft.nn._protocols.fluctuation import ChannelT, general
from nnft.nn._protocols.limit import InputSummary, Limit
from nnft.nn._settings import numbers, sizes

IndexItem = int | tuple[int | None, ...]
"""A position, or the (start, stop, step) of a slice."""


class PositionSummary(NamedTuple):
    """What a map of positions knows about each input."""

    mask: Mask | None
    per_input: InputSummary
    """As from `PositionMap.per_input`."""


class PositionMap(ContextLayer):
    """A linear map M that mixes positions, and treats all channels alike: K⁺ = M K Mᵀ."""

    spatial: ClassVar[bool] = True

    @abc.abstractmethod
    def act(self, array: Array, side: Side, per_input: InputSummary) -> Array:
        """Apply the map to the position axes of `side`. Padding has been set to zero."""

    def per_input(self, inputs: Inputs) -> InputSummary:
        """What `act` needs to know about each input."""
        return None

    def next_mask(self, mask: Mask) -> Mask | None:
        """Which positions of the output are real."""
        return mask

    @property
    def deterministic(self) -> bool:
        return True

    def forward(self, params: None, inputs: Inputs) -> Inputs:
        h = self.act(inputs.zeroed(), Side(0, 1, inputs.x.ndim - 2), self.per_input(inputs))
        mask = None if inputs.mask is None or h.ndim <= 2 else self.next_mask(inputs.mask)
        return replaced(inputs, x=h, mask=mask)

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return self, signal

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, PositionSummary]:
        summary = PositionSummary(own.inputs.mask, self.per_input(own.inputs))
        tile = self.kernel_map(own.tile, summary, summary)
        return SelfKernel(self.forward(None, own.inputs), tile), summary

    def kernel_map(self, tile: Tile, left: PositionSummary, right: PositionSummary) -> Tile:
        real = tile.weighted(left.mask, right.mask)
        return real.transformed(self.act, left.per_input, right.per_input)


class Trailing(PositionMap):
    """A map that leaves the first position axis alone, for inputs without masks."""

    inner: PositionMap

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self.inner.output_shape(shape[1:]))

    def act(self, array: Array, side: Side, per_input: None) -> Array:
        return self.inner.act(array, side._replace(first=side.first + 1, rank=side.rank - 1), None)


class Slice(PositionMap):
    """Index the position axes, as in `Slice(0)` or `Slice(np.s_[::2, 1:-1])`.

    In a spec, `index` lists a number or [start, stop, step] for each axis.
    """

    spec_type: ClassVar[str] = "slice"

    index: tuple[IndexItem, ...] = eqx.field(static=True)

    def __init__(self, index: int | slice | Sequence[object]) -> None:
        items = index if isinstance(index, list | tuple) else [index]
        self.index = tuple(map(_index, items))

    def _key(self, first: int) -> tuple[int | slice, ...]:
        items = (item if isinstance(item, int) else slice(*item) for item in self.index)
        return (*[slice(None)] * first, *items)

    def output_shape(self, shape: Shape) -> Shape:
        try:
            kept = np.broadcast_to(0, positions_of(shape))[self._key(0)].shape
        except IndexError as error:
            raise InputError(f"it does not fit the positions {shape[:-1]}: {error}.") from None
        if 0 in kept:
            raise InputError(f"it keeps none of the positions {shape[:-1]}.")
        return (*kept, shape[-1])

    def act(self, array: Array, side: Side, per_input: None) -> Array:
        return array[self._key(side.first)]

    def next_mask(self, mask: Array) -> Array:
        return mask[self._key(1)]

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return later

    def kernel_map(self, tile: Tile, left: PositionSummary, right: PositionSummary) -> Tile:
        if tile.full:
            return super().kernel_map(tile, left, right)
        return tile.weighted(left.mask, right.mask).map(lambda kernel: kernel[self._key(2)])


def _index(item: object) -> IndexItem:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else item
    if not isinstance(parts, list | tuple):
        return _checks.integer("index", item, -(10**9), 10**9)
    if len(parts) != 3 or parts[2] == 0:
        raise InputError(f"`index` needs a number or [start, stop, step], but got {item!r}.")
    return tuple(n if n is None else _checks.integer("index", n, -(10**9), 10**9) for n in parts)


class Resize(PositionMap):
    """Resample the positions to `size`, by a method of `jax.image.resize`."""

    spec_type: ClassVar[str] = "resize"

    size: Shape = eqx.field(static=True)
    method: str = eqx.field(static=True)
    antialias: bool = eqx.field(static=True)

    def __init__(
        self, size: int | Sequence[int], method: str = "linear", antialias: bool = True
    ) -> None:
        self.size, self.antialias = sizes("size", size), flag("antialias", antialias)
        methods = "nearest", "linear", "cubic", "lanczos3", "lanczos5"
        self.method = _checks.choice("method", method, methods)

    def output_shape(self, shape: Shape) -> Shape:
        positions_of(shape, len(self.size))
        return (*self.size, shape[-1])

    def act(self, array: Array, side: Side, per_input: None) -> Array:
        shape = (*array.shape[: side.first], *self.size, *array.shape[side.first + side.rank :])
        return jax.image.resize(array, shape, self.method, self.antialias)

    def next_mask(self, mask: Array) -> Array:
        return jax.image.resize(jnp.asarray(mask), (len(mask), *self.size), "nearest")


class LinearMap(PositionMap):
    """out[p] = Σ matrix[p, q]·h[q], along one position axis or over all positions, flattened."""

    spec_type: ClassVar[str] = "linear_map"

    matrix: Float[np.ndarray, "out in"]
    axis: int | None = eqx.field(static=True)

    def __init__(self, matrix: ArrayLike, axis: int | None = None) -> None:
        self.matrix = numbers("matrix", matrix)
        if self.matrix.ndim != 2 or not self.matrix.size:
            raise InputError(f"`matrix` must have two axes, but has shape {self.matrix.shape}.")
        self.axis = axis if axis is None else _checks.integer("axis", axis, 0, 8)

    def output_shape(self, shape: Shape) -> Shape:
        positions, axis, (rows, columns) = positions_of(shape), self.axis, self.matrix.shape
        mixed = positions if axis is None else positions[axis : axis + 1]
        if not mixed or math.prod(mixed) != columns:
            along = "" if axis is None else f" along axis {axis}"
            raise InputError(f"it takes {columns} positions{along}, but gets {positions}.")
        return (rows, shape[-1]) if axis is None else (*shape[:axis], rows, *shape[axis + 1 :])

    def act(self, array: Array, side: Side, per_input: None) -> Array:
        if self.axis is not None:
            side = side._replace(first=side.first + self.axis, rank=1)
        return side.multiply(jnp.asarray(self.matrix), array, (len(self.matrix),))

    def next_mask(self, mask: Array) -> Array:
        reach = replaced(self, matrix=abs(self.matrix))
        return reach.act(mask * 1.0, Side(0, 1, mask.ndim - 1), None) > 0


class Flatten(ContextLayer):
    """Make the positions part of the channels. Padding counts, as zeros."""

    spec_type: ClassVar[str] = "flatten"
    spatial: ClassVar[bool] = True

    @property
    def deterministic(self) -> bool:
        return True

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def forward(self, params: None, inputs: Inputs) -> Inputs:
        return replaced(inputs, x=inputs.zeroed().reshape(len(inputs), -1), mask=None)

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        # Units from different positions have different variances, and mix to no Gaussian.
        single = math.prod(signal.shape[:-1]) == 1
        return self, signal._replace(
            gaussian=signal.gaussian and single, alike=signal.alike and single
        )

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return False

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Mask | None]:
        mask, flat = own.inputs.mask, self.forward(None, own.inputs)
        tile = self.kernel_map(own.tile, mask, mask)
        return own.after(tile, flat.x.mean(-1)).with_mask(None), mask

    def kernel_map(self, tile: Tile, left: Mask | None, right: Mask | None) -> Tile:
        """Both kernels become their mean over equal positions."""
        return tile.weighted(left, right).map(lambda k: k.reshape(*k.shape[:2], -1).mean(-1))

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).flattened()
