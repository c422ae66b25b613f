"""The dense layer."""

import math
from typing import ClassVar, Protocol, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from nnft._pytrees import replaced
from nnft.nn._inputs import Inputs
from nnft.nn._layer import Layer
from nnft.nn._layers.affine import Affine
from nnft.nn._limit.tile import SelfKernel, Shape, Tile
from nnft.nn._protocols.fluctuation import ChannelT
from nnft.nn._samplers.weights import EXCESS_KURTOSIS
from nnft.nn._settings import Scalar


class Dense(Affine):
    """z = σw·W h/√fan_in + σb·b at each position, with W and b of variance one.

    Args:
        width: The number of units.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_b: The biases' standard deviation.
        parameterization: "ntk" takes W and b for the parameters, and "standard" takes σw·W/√fan_in
            and σb·b. That changes the NTK only.
        weights: "gaussian", "orthogonal", "uniform" or "rademacher".
        bias: Whether there are biases. Those of σb = 0 still count in the standard NTK.
        weight_rate: A factor on the weights' learning rate; 0 freezes them.
        bias_rate: The same for the biases.

    Examples:
        >>> import nnft
        >>> from nnft import nn
        >>> layer = nn.Dense(64, sigma_w=2.0, sigma_b=0.5)
        >>> nnft.kernel(layer, [[1.0, -1.0]]).nngp.round(6).tolist()
        [[4.25]]
    """

    spec_type: ClassVar[str] = "dense"

    __init__ = Affine.__init__  # or type checkers would derive one from the fields

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        return self._units(params, h)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.width)

    def covariance(self, h: Float[Array, "P ... n"]) -> Float[Array, "P P"]:
        """G = σb² + σw²·h hᵀ/n at the first position. Given h, Gaussian units are N(0, G)."""
        h = h.reshape(len(h), -1, h.shape[-1])[:, 0]
        gain, offset = self._scales(h)
        return gain**2 * jnp.matmul(h, h.T, precision="highest") + offset**2

    def embed(self, x: np.ndarray) -> np.ndarray:
        """Rows, in float64, whose inner products are `covariance(x)`."""
        gain, bias = float(self.sigma_w) / math.sqrt(x.shape[1]), float(self.sigma_b)
        return np.column_stack([gain * x.astype(float), np.full(len(x), bias)])

    def covariance_root(self, x: np.ndarray) -> Float[np.ndarray, "P P"]:
        """A lower triangular R with R Rᵀ = `covariance(x)`, which may be singular."""
        triangle = np.asarray(np.linalg.qr(self.embed(x).T, mode="r"))
        return np.pad(triangle.T, ((0, 0), (0, len(x) - len(triangle))))

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        return inputs.with_values(self._sample_units(key, inputs.x))

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return own.after(self._affine_map(own.tile), mean=0.0), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        return self._affine_map(tile)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return channel.dense(self)

    @property
    def excess_kurtosis(self) -> float:
        """That of one weight, if the weights are independent, and otherwise zero."""
        return EXCESS_KURTOSIS.get(self.weights, 0.0)


def is_dense(layer: Layer) -> TypeGuard[Dense]:
    """Whether the layer computes what `Dense` does, so that its `covariance` holds."""
    return isinstance(layer, Dense) and not layer.overrides_pass


class _Trained(Protocol):
    @property
    def parameterization(self) -> str: ...
    @property
    def weight_rate(self) -> Scalar: ...
    @property
    def bias_rate(self) -> Scalar: ...


def projection(owner: _Trained, width: int, sigma_w: Scalar, sigma_b: Scalar | None) -> Dense:
    """A Dense layer within a larger one, trained as that is. None for `sigma_b` means no bias."""
    dense = Dense(width, parameterization=owner.parameterization, bias=sigma_b is not None)
    return replaced(
        dense,
        sigma_w=sigma_w,
        sigma_b=dense.sigma_b if sigma_b is None else sigma_b,
        weight_rate=owner.weight_rate,
        bias_rate=owner.bias_rate,
    )
