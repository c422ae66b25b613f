"""A trained factor and shift for each channel."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from nnft import _checks
from nnft._pytrees import replaced
from nnft.nn._layer import Layer
from nnft.nn._layers.parameters import Storage, checked_rate
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.limit import Limit
from nnft.nn._settings import Scalar


class Gain(Layer):
    """γ·h + β, with γ and β trained for each channel: the gain of a norm, or a layer scale.

    Args:
        gain: Where γ starts, which may be 0. β starts at 0.
        bias: Whether there is a β.
        weight_rate: A factor on the learning rate of γ; 0 freezes it.
        bias_rate: The same for β.

    Examples:
        >>> import nnft
        >>> from nnft import nn
        >>> kernel = nnft.kernel(nn.Sequential(nn.Dense(64), nn.Gain(0.0)), [[2.0]])
        >>> kernel.nngp.tolist(), kernel.ntk.tolist()
        ([[0.0]], [[5.0]])
    """

    spec_type: ClassVar[str] = "gain"

    gain: Scalar
    bias: bool = eqx.field(static=True)
    weight_rate: Scalar
    bias_rate: Scalar

    def __init__(
        self,
        gain: Scalar = 1.0,
        bias: bool = True,
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        self.gain, self.bias = _checks.scalar("gain", gain, -1e100), _checks.flag("bias", bias)
        self.weight_rate = checked_rate("weight_rate", weight_rate)
        self.bias_rate = checked_rate("bias_rate", bias_rate)

    @property
    def _storage(self) -> dict[str, Storage]:
        gain = {"gain": Storage(self.gain, "standard", self.weight_rate)}
        return gain | {"bias": Storage(0.0, "standard", self.bias_rate)} if self.bias else gain

    @property
    def frozen(self) -> bool:
        """Whether γ is known not to train."""
        return not _checks.is_traced(self.weight_rate) and bool(self.weight_rate == 0)

    @property
    def pointwise(self) -> bool:
        return True

    @property
    def identity_coefficient(self) -> float:
        return float(self.gain)

    def parameter_count(self, shape: Shape) -> int:
        return len(self._storage) * shape[-1]

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        ones = jnp.ones(shape[-1], dtype)
        return {name: storage.stored(ones) for name, storage in self._storage.items()}

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        values = {name: storage.values(params[name]) for name, storage in self._storage.items()}
        return values["gain"] * h + values["bias"] if self.bias else values["gain"] * h

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        # γ gives each unit the NTK h·h′, which is correlated with the slope of a later activation.
        # `with_gained_activations` has the formula for one that follows at once.
        return self, signal._replace(gaussian=signal.gaussian and self.frozen)

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        mean = jnp.asarray(self.gain, own.mean.dtype) * own.mean
        return own.after(self.kernel_map(own.tile, None, None), mean), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        """K⁺ = gain²·K and Θ⁺ = gain²·Θ + weight_rate·K + bias_rate."""
        factors = self.gain**2, self.weight_rate, self.bias_rate if self.bias else 0
        square, a, b = (jnp.asarray(factor, tile.nngp.dtype) for factor in factors)
        separation = tile.separation and tile.separation.after_affine(square, 0)
        tile = tile.with_kernels(square * tile.nngp, square * tile.ntk + a * tile.nngp + b)
        return replaced(tile, separation=separation)
