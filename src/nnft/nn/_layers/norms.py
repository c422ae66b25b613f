"""Normalisations, none of which has a gain or a bias."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from nnft._checks import flag, scalar
from nnft.nn._inputs import Inputs, Mask
from nnft.nn._layer import ContextLayer, Layer
from nnft.nn._limit.tile import SelfKernel, Signal, Tile
from nnft.nn._protocols.fluctuation import ChannelMean, ChannelT, general, is_general
from nnft.nn._protocols.limit import Limit
from nnft.nn._settings import Scalar


class _Centring(NamedTuple):
    centre: Float[Array, "inputs ..."]
    """What the norm subtracts."""
    remaining_mean: Float[Array, "inputs ..."]
    """The mean over channels after that. It is zero unless the norm is over positions too."""


class NormSummary(NamedTuple):
    """What a norm does to each input at infinite width."""

    inverse_std: Float[Array, "inputs ..."]
    centring: _Centring | None


class _Norm(ContextLayer):
    """(h − mean)/√(variance + eps) over the axes that a subclass names."""

    centred: ClassVar[bool] = True

    eps: Scalar

    def _axes(self, ndim: int) -> tuple[int, ...]:
        return (ndim - 1,)

    def _mean(self, values: Array, mask: Mask | None) -> Array:
        """The mean over this norm's axes, without padding."""
        axes = self._axes(values.ndim)
        if mask is None or axes == (values.ndim - 1,):
            return values.mean(axes, keepdims=True)
        real = jnp.broadcast_to(mask[..., None], values.shape)
        count = jnp.maximum(real.sum(axes, keepdims=True, dtype=values.dtype), 1)
        return jnp.where(real, values, 0).sum(axes, keepdims=True) / count

    def _inverse_std(self, variance: Array) -> Array:
        total = jnp.where(variance < 0, 0, variance) + jnp.asarray(self.eps, variance.dtype)
        return lax.rsqrt(jnp.where(total == 0, 1, total))

    def forward(self, params: None, inputs: Inputs) -> Inputs:
        return inputs.with_values(self._normalised(inputs, lambda values: values))

    def _normalised(self, inputs: Inputs, first_mean: ChannelMean) -> Array:
        h, mask = inputs.x, inputs.mask
        h = h - self._mean(first_mean(h), mask) if self.centred else h
        return h * self._inverse_std(self._mean(first_mean(h * h), mask))


class LayerNorm(_Norm):
    """(h − mean)/√(variance + eps) over channels or, with `positions`, over positions too."""

    spec_type: ClassVar[str] = "layer_norm"

    positions: bool = eqx.field(static=True)

    def __init__(self, eps: Scalar = 1e-12, positions: bool = False) -> None:
        self.eps, self.positions = scalar("eps", eps), flag("positions", positions)

    def _axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1 if self.positions else ndim - 1, ndim))

    @property
    def deterministic(self) -> bool:
        return True

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return self, signal

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, NormSummary]:
        def averaged(values: Array) -> Array:
            return self._mean(values[..., None], own.inputs.mask)[..., 0]

        if self.centred:
            centre = averaged(own.mean)
            remaining_mean = own.mean - centre
            inverse_std = self._inverse_std(averaged(own.variance) - centre**2)
            summary = NormSummary(inverse_std, _Centring(centre, remaining_mean))
        else:
            remaining_mean, inverse_std = own.mean, self._inverse_std(averaged(own.variance))
            summary = NormSummary(inverse_std, None)
        tile = self.kernel_map(own.tile, summary, summary)
        return own.after(tile, remaining_mean * inverse_std), summary

    def kernel_map(self, tile: Tile, left: NormSummary, right: NormSummary) -> Tile:
        """K⁺ = (K − c·μ′ − (μ − c)·c′)/(s·s′) and Θ⁺ = Θ/(s·s′).

        μ is the mean over channels, c what is subtracted, and s the divisor. At infinite width
        none of them is random.
        """
        if left.centring is not None and right.centring is not None:
            (centre1, rest1), (centre2, rest2) = tile.spread(left.centring, right.centring)
            centred = tile.nngp - centre1 * (centre2 + rest2) - rest1 * centre2
            tile = tile.with_kernels(centred, tile.ntk)
        return tile.weighted(left.inverse_std, right.inverse_std)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        if is_general(channel):
            return general(channel).averaging(self._normalised)
        return channel.normalised(float(self.eps), centred=self.centred)


class RmsNorm(LayerNorm):
    """h/√(mean square + eps) over channels or, with `positions`, over positions too."""

    spec_type: ClassVar[str] = "rms_norm"
    centred: ClassVar[bool] = False

    __init__ = LayerNorm.__init__


class BatchNorm(_Norm):
    """Each channel normalised over all inputs and positions, as in training."""

    spec_type: ClassVar[str] = "batch_norm"

    def __init__(self, eps: Scalar = 1e-5) -> None:
        self.eps = scalar("eps", eps)

    def _axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(ndim - 1))

    @property
    def pointwise(self) -> bool:
        return False


class Softmax(Layer):
    """The softmax over channels."""

    spec_type: ClassVar[str] = "softmax"

    def apply(self, params: None, h: Array) -> Array:
        return jax.nn.softmax(h)

    @property
    def pointwise(self) -> bool:
        return True

    @property
    def deterministic(self) -> bool:
        return True

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).softmax()
