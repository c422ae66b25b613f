"""Layers that act on each unit alone: activations, scaling and dropout."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from nnft import activations
from nnft._checks import scalar
from nnft._pytrees import replaced
from nnft.activations import Activation
from nnft.activations._averages.for_layers import Summary
from nnft.activations._kinds.builtin import Linear
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import NoTheoryError
from nnft.nn._layer import SAMPLE_INSTEAD, Layer
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.fluctuation import ChannelT, general, is_general
from nnft.nn._protocols.limit import Limit
from nnft.nn._settings import Scalar, as_call


class Pointwise(Layer):
    """h = φ(z). `Sequential` wraps activations, their names and plain functions in this."""

    activation: Activation

    def __init__(self, activation: ActivationLike) -> None:
        self.activation = as_activation(activation)

    def __repr__(self) -> str:
        return as_call(self.activation)

    def apply(self, params: None, h: Array) -> Array:
        return self.activation(h)

    @property
    def pointwise(self) -> bool:
        return True

    @property
    def deterministic(self) -> bool:
        return True

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        if isinstance(self.activation, Linear):
            return Scale(), signal
        if not signal.gaussian:
            raise NoTheoryError(
                "its input is not Gaussian, so its kernel has no formula. Put it straight after a "
                f"layer with weights, or merge it with the activation before it. {SAMPLE_INSTEAD}"
            )
        return self, signal._replace(gaussian=False)

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Summary]:
        found = activations.diagonal_averages(self.activation, own.variance, own.inputs.mask)
        tile, (square, slope_square) = own.tile, found.squares
        if tile.full:
            tile = self.kernel_map(tile, found.summary, found.summary)
        else:
            tile = tile.with_kernels(square[:, None], slope_square[:, None] * tile.ntk)
        return own.after(tile, found.mean), found.summary

    def kernel_map(self, tile: Tile, left: Summary, right: Summary) -> Tile:
        """K⁺ = ⟨φ φ⟩ and Θ⁺ = ⟨φ′φ′⟩·Θ, over z ~ N(0, K) (Jacot, Gabriel and Hongler 2018)."""
        value, slope = activations.pair_averages(
            self.activation, tile.nngp, *tile.spread(left, right), tile.identical, tile.determinant
        )
        return tile.with_kernels(value, slope * tile.ntk)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        if isinstance(self.activation, Linear):
            return channel
        return channel.activated(self.activation)


class Scale(Layer):
    """factor·h + shift, with nothing to train."""

    spec_type: ClassVar[str] = "scale"

    factor: Scalar
    shift: Scalar | None

    def __init__(self, factor: Scalar = 1.0, shift: Scalar | None = None) -> None:
        self.factor = scalar("factor", factor, -1e100)
        self.shift = None if shift is None else scalar("shift", shift, -1e100)

    def apply(self, params: None, h: Array) -> Array:
        h = jnp.asarray(self.factor, h.dtype) * h
        return h if self.shift is None else h + jnp.asarray(self.shift, h.dtype)

    @property
    def pointwise(self) -> bool:
        return True

    @property
    def deterministic(self) -> bool:
        return True

    @property
    def identity_coefficient(self) -> float:
        return float(self.factor)

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return self, signal._replace(gaussian=signal.gaussian and self.shift is None)

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Array | None]:
        mean = None if self.shift is None else own.mean
        return own.after(self.kernel_map(own.tile, mean, mean), self.apply(None, own.mean)), mean

    def kernel_map(self, tile: Tile, left: Array | None, right: Array | None) -> Tile:
        """K⁺ = factor²·K + factor·shift·(μ + μ′) + shift², with the means μ as summaries."""
        factor = jnp.asarray(self.factor, tile.nngp.dtype)
        separation = tile.separation and tile.separation.after_affine(factor**2, 0)
        tile = tile.map(lambda kernel: factor**2 * kernel)
        if self.shift is None or left is None or right is None:
            return replaced(tile, separation=separation)
        shift = jnp.asarray(self.shift, factor.dtype)
        means = jnp.add(*tile.spread(left, right))
        return tile.with_kernels(tile.nngp + shift * (factor * means + shift), tile.ntk)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        if is_general(channel):
            return general(channel).separately(self)
        if self.shift:
            raise NoTheoryError("it shifts the units, whose mean the theory takes to be zero")
        return channel.scaled(float(self.factor))


class Dropout(Layer):
    """Drop each unit with probability `rate` and scale the rest by 1/(1 − rate), as in training.

    Every row has its own mask. The parameters hold the masks' seed, which has no gradient.
    """

    spec_type: ClassVar[str] = "dropout"

    rate: Scalar

    def __init__(self, rate: Scalar) -> None:
        self.rate = scalar("rate", rate, 0, 0.999)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        # Whole numbers as floats, so that `jax.grad` and optimisers accept all parameters.
        return {"seed": jax.random.randint(key, (2,), 0, 2**24).astype(dtype)}

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        words = lax.stop_gradient(params["seed"]).astype(jnp.uint32)
        key, keep = jax.random.wrap_key_data(words, impl="threefry2x32"), 1 - self.rate
        kept = jax.random.uniform(key, h.shape, jnp.float32) < keep
        return jnp.where(kept, h / jnp.asarray(keep, h.dtype), 0)

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return SelfKernel(own.inputs, self.kernel_map(own.tile, None, None)), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        """Both kernels grow by 1/(1 − rate) where a row meets itself at one position."""
        gain = jnp.where(tile.identical, 1 / jnp.asarray(1 - self.rate, tile.nngp.dtype), 1)
        return tile.map(lambda kernel: gain * kernel)
