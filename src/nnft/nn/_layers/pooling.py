"""Pools over a window, or over all positions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from nnft._checks import flag
from nnft._pytrees import replaced
from nnft.nn._inputs import Inputs
from nnft.nn._layer import ContextLayer, positions_of
from nnft.nn._layers.conv import Sizes
from nnft.nn._layers.position_maps import PositionMap, Trailing
from nnft.nn._layers.window import AxisWindow, Padding, Window
from nnft.nn._limit.tile import Shape, Side
from nnft.nn._protocols.fluctuation import ChannelT, general
from nnft.nn._protocols.limit import Limit


class _Pool(ContextLayer):
    spatial: ClassVar[bool] = True

    geometry: Window = eqx.field(static=True)

    def __init__(
        self, window: Sizes = (2, 2), strides: Sizes | None = None, padding: Padding = "valid"
    ) -> None:
        strides = window if strides is None else strides
        self.geometry = Window.checked("window", window, strides, padding)

    @property
    def window(self) -> Shape:
        return self.geometry.setting("size")

    @property
    def strides(self) -> Shape:
        return self.geometry.setting("stride")

    @property
    def padding(self) -> Padding:
        return self.geometry.setting("padding")

    @property
    def deterministic(self) -> bool:
        return True

    def output_shape(self, shape: Shape) -> Shape:
        return (*self.geometry.positions(shape), shape[-1])


class MaxPool(_Pool):
    """The largest value in each window."""

    spec_type: ClassVar[str] = "max_pool"

    __init__ = _Pool.__init__

    def forward(self, params: None, inputs: Inputs) -> Inputs:
        return self.pooled(inputs, jnp.maximum)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).largest(self)

    def pooled(self, inputs: Inputs, maximum: Callable[[Array, Array], Array]) -> Inputs:
        h, mask = inputs.x, inputs.mask
        h = h if mask is None else jnp.where(mask[..., None], h, -jnp.inf)
        largest = reduce(maximum, self.geometry.taps(h, -math.inf))
        largest = jnp.where(largest == -jnp.inf, 0, largest)  # a window of nothing but padding
        return replaced(inputs, x=largest, mask=self.geometry.mask(mask))


class SumPool(_Pool, PositionMap):
    """The sum over each window. `strides` is the window's size unless it is given."""

    spec_type: ClassVar[str] = "sum_pool"

    __init__ = _Pool.__init__

    def act(self, array: Array, side: Side, per_input: Array | None) -> Array:
        return self.geometry.total(array, [[axis] for axis in side.axes])

    def split_off_trailing_axes(self) -> tuple[PositionMap | None, Limit]:
        first, *others = self.geometry.axis_windows
        single = [AxisWindow(1, 1, 1, "valid", False)] * len(others)
        trailing = Trailing(replaced(self, geometry=Window(tuple(others))))
        return trailing, replaced(self, geometry=Window((first, *single)))

    def next_mask(self, mask: Array) -> Array | None:
        return self.geometry.mask(mask)


class AvgPool(SumPool):
    """The mean over each window.

    Args:
        window: Its size along each position axis.
        strides: By default the window's size.
        padding: "same", "valid", "circular", or a pair (low, high) for each axis.
        count_padding: Whether padding counts, as zeros.
    """

    spec_type: ClassVar[str] = "avg_pool"

    count_padding: bool = eqx.field(static=True)

    def __init__(
        self,
        window: Sizes = (2, 2),
        strides: Sizes | None = None,
        padding: Padding = "valid",
        count_padding: bool = True,
    ) -> None:
        super().__init__(window, strides, padding)
        self.count_padding = flag("count_padding", count_padding)

    def split_off_trailing_axes(self) -> tuple[PositionMap | None, Limit]:
        return super().split_off_trailing_axes() if self.count_padding else (None, self)

    def per_input(self, inputs: Inputs) -> Array | None:
        if self.count_padding:
            return None
        real = _real(inputs)
        return 1 / jnp.maximum(super().act(real, Side(0, 1, real.ndim - 1), None), 1)

    def act(self, array: Array, side: Side, per_input: Array | None) -> Array:
        share = 1 / self.geometry.area if per_input is None else side.spread(per_input, array.ndim)
        return super().act(array, side, None) * share


class GlobalSumPool(PositionMap):
    """The sum over all real positions."""

    spec_type: ClassVar[str] = "global_sum_pool"

    def output_shape(self, shape: Shape) -> Shape:
        positions_of(shape)
        return shape[-1:]

    def act(self, array: Array, side: Side, per_input: Array | None) -> Array:
        weighted = array if per_input is None else array * side.spread(per_input, array.ndim)
        return weighted.sum(side.axes)

    def split_off_trailing_axes(self) -> tuple[PositionMap | None, Limit]:
        return Trailing(self), self


class GlobalAvgPool(GlobalSumPool):
    """The mean over all real positions."""

    spec_type: ClassVar[str] = "global_avg_pool"

    def per_input(self, inputs: Inputs) -> Array | None:
        if inputs.mask is None:
            return None
        real = _real(inputs)
        return 1 / jnp.maximum(real.sum(tuple(range(1, real.ndim)), keepdims=True), 1)

    def act(self, array: Array, side: Side, per_input: Array | None) -> Array:
        total = super().act(array, side, per_input)
        return total * (total.size / array.size) if per_input is None else total


class Last(GlobalSumPool):
    """The last real position of each sequence."""

    spec_type: ClassVar[str] = "last"

    def output_shape(self, shape: Shape) -> Shape:
        positions_of(shape, 1)
        return shape[-1:]

    def per_input(self, inputs: Inputs) -> Array:
        real = _real(inputs)
        return real * (jnp.cumsum(real, axis=1) == real.sum(1, keepdims=True))


def _real(inputs: Inputs) -> Array:
    """One at real positions, and zero at padding."""
    ones = jnp.ones(inputs.shape[:-1], inputs.x.dtype)
    return ones if inputs.mask is None else ones * inputs.mask
