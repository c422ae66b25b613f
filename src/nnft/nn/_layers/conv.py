"""Convolutions in any number of dimensions: dense layers that see a patch of positions."""

from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
from jax import Array
from jaxtyping import PRNGKeyArray

from nnft._pytrees import replaced
from nnft.nn._inputs import Inputs, Mask
from nnft.nn._layer import Layer
from nnft.nn._layers.affine import Affine
from nnft.nn._layers.window import Padding, Window
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.fluctuation import ChannelT, general
from nnft.nn._protocols.limit import InputSummary, Limit
from nnft.nn._settings import Scalar, size

Sizes = int | Sequence[int]


class Conv(Affine):
    """A convolution, in cross-correlation order, over as many axes as `kernel` has numbers.

    The fan-in counts every tap, also at the border.

    Args:
        channels: The number of filters.
        kernel: The filter's size along each position axis.
        strides: The step along each axis.
        padding: "same", "valid", "circular", or a pair (low, high) for each axis.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        dilation: The distance between taps along each axis.
        parameterization: "ntk" or "standard", which changes the NTK only.
        weights: "gaussian", "orthogonal", "uniform" or "rademacher".
        bias: Whether there are biases. Those of σb = 0 still count in the standard NTK.
        weight_rate: A factor on the weights' learning rate; 0 freezes them.
        bias_rate: The same for the biases.
    """

    spec_type: ClassVar[str] = "conv"
    spatial: ClassVar[bool] = True
    transposed: ClassVar[bool] = False

    window: Window = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        kernel: Sizes = (3, 3),
        strides: Sizes | None = None,
        padding: Padding = "same",
        sigma_w: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
        dilation: Sizes | None = None,
        parameterization: str = "ntk",
        weights: str = "gaussian",
        bias: bool = True,
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        width, rates = size("channels", channels), (weight_rate, bias_rate)
        super().__init__(width, sigma_w, sigma_b, parameterization, weights, bias, *rates)
        strides, dilation = (1 if value is None else value for value in (strides, dilation))
        self.window = Window.checked("kernel", kernel, strides, padding, dilation, self.transposed)

    @property
    def channels(self) -> int:
        return self.width

    @property
    def kernel(self) -> Shape:
        return self.window.setting("size")

    @property
    def strides(self) -> Shape | None:
        return _unless_ones(self.window.setting("stride"))

    @property
    def dilation(self) -> Shape | None:
        return _unless_ones(self.window.setting("dilation"))

    @property
    def padding(self) -> Padding:
        return self.window.setting("padding")

    def fan_in(self, shape: Shape) -> int:
        return self.window.area * shape[-1]

    def output_shape(self, shape: Shape) -> Shape:
        return (*self.window.positions(shape), self.width)

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        return self._units(params, self.window.patches(h))

    def forward(self, params: dict[str, Array], inputs: Inputs) -> Inputs:
        z = self.apply(params, inputs.zeroed())
        return replaced(inputs, x=z, mask=self.window.mask(inputs.mask))

    def seen(self, inputs: Inputs) -> Inputs:
        patches = self.window.patches(inputs.zeroed())
        return replaced(inputs, x=patches, mask=self.window.mask(inputs.mask))

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        seen = self.seen(inputs)
        return seen.with_values(self._sample_units(key, seen.x))

    @property
    def preserves_offsets(self) -> bool:
        return self.window.axis_windows[0].keeps_length

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Mask | None]:
        mask = own.inputs.mask
        tile = self.kernel_map(own.tile, mask, mask)
        return own.after(tile, mean=0.0).with_mask(self.window.mask(mask)), mask

    def seen_kernel(self, tile: Tile, left_mask: Mask | None, right_mask: Mask | None) -> Tile:
        """The mean over taps d of K(p + d, p′ + d), and of Θ likewise."""

        def mean_over_taps(kernel: Array) -> Array:
            return self.window.total(kernel, tile.axis_pairs, tile.offset) * (1 / self.window.area)

        return tile.weighted(left_mask, right_mask).map(mean_over_taps)

    def kernel_map(self, tile: Tile, left: Mask | None, right: Mask | None) -> Tile:
        return self._affine_map(self.seen_kernel(tile, left, right))

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).convolved(self)


class ConvTranspose(Conv):
    """A convolution whose strides enlarge the output, as in `jax.lax.conv_transpose`."""

    spec_type: ClassVar[str] = "conv_transpose"
    transposed: ClassVar[bool] = True

    __init__ = Conv.__init__


class ConvLocal(Conv):
    """A locally connected layer: a convolution with other weights and biases at each position."""

    spec_type: ClassVar[str] = "conv_local"

    __init__ = Conv.__init__

    def own_positions(self, shape: Shape) -> Shape:
        return self.window.positions(shape)

    def seen_kernel(self, tile: Tile, left_mask: Mask | None, right_mask: Mask | None) -> Tile:
        seen = super().seen_kernel(tile.diagonal(), left_mask, right_mask)
        return seen.padded_out() if tile.full else seen

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        return Layer.sample(self, key, inputs)

    def sample_size(self, points: int, shape: Shape) -> int:
        return max(super().sample_size(points, shape), self.parameter_count(shape))

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return False

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        wide, after = super().infinite(signal)
        return (_Unrelated(wide) if signal.full else wide), after


class _Unrelated(Limit):
    """A layer whose outputs at unequal positions are independent, with those zeros written out."""

    layer: Limit

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, InputSummary]:
        own, summary = self.layer.own_map(own)
        return own._replace(tile=own.tile.padded_out()), summary

    def kernel_map(self, tile: Tile, left: InputSummary, right: InputSummary) -> Tile:
        return self.layer.kernel_map(tile, left, right).padded_out()


def _unless_ones(values: Shape) -> Shape | None:
    return None if set(values) == {1} else values
