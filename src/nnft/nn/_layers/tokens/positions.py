"""Layers that mark, add or rearrange the positions of a sequence."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._checks import scalar
from nnft._pytrees import replaced
from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Inputs
from nnft.nn._layer import SAMPLE_INSTEAD, ContextLayer, Layer, positions_of
from nnft.nn._layers.parameters import (
    NEW_PARAMETERIZATION,
    NEW_RATE,
    Storage,
    checked_parameterization,
    checked_rate,
)
from nnft.nn._layers.position_maps import PositionMap, PositionSummary
from nnft.nn._limit.tile import SelfKernel, Shape, Side, Signal, Tile
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import gaussian
from nnft.nn._settings import Scalar, numbers


class PositionalEmbedding(Layer):
    """h + σ·e, with a trained Gaussian vector e for each position.

    Args:
        sigma: The standard deviation of the vectors' entries.
        covariance: Theirs, over the flattened positions; by default they are independent. With
            all ones, one vector is added everywhere, as for a token type.
        rate: A factor on the vectors' learning rate; 0 freezes them.
        parameterization: "ntk" or "standard", where vectors of σ = 0 still count in the NTK.
    """

    spec_type: ClassVar[str] = "positional_embedding"
    spatial: ClassVar[bool] = True

    sigma: Scalar
    covariance: Float[np.ndarray, "positions positions"] | None
    root: Float[np.ndarray, "positions positions"] | None
    rate: Scalar = eqx.field(metadata=NEW_RATE)
    parameterization: str = eqx.field(static=True, metadata=NEW_PARAMETERIZATION)

    def __init__(
        self,
        sigma: Scalar = 1.0,
        covariance: ArrayLike | None = None,
        rate: Scalar = 1.0,
        parameterization: str = "ntk",
    ) -> None:
        self.rate = checked_rate("rate", rate)
        self.parameterization = checked_parameterization(parameterization)
        self.sigma, self.covariance, self.root = scalar("sigma", sigma), None, None
        if covariance is not None:
            _checks.concrete("covariance", covariance, "a fixed matrix, and vary `sigma`")
            matrix = numbers("covariance", covariance)
            square = matrix.ndim == 2 and matrix.size and matrix.shape == matrix.T.shape
            values, vectors = np.linalg.eigh(matrix if square else [[-1]])
            if (
                values[0] < -1e-9 * values[-1]
                or values[-1] < 0
                or not np.allclose(matrix, matrix.T)
            ):
                raise InputError("`covariance` must be a symmetric, positive semidefinite matrix.")
            self.covariance, self.root = matrix, vectors * np.sqrt(values.clip(0))

    @property
    def _storage(self) -> Storage:
        return Storage(self.sigma, self.parameterization, self.rate)

    @property
    def pointwise(self) -> bool:
        return True

    def output_shape(self, shape: Shape) -> Shape:
        count = math.prod(positions_of(shape))
        if self.root is not None and len(self.root) != count:
            raise InputError(f"its covariance has {len(self.root)} positions, the input {count}.")
        return shape

    def parameter_count(self, shape: Shape) -> int:
        return math.prod(shape)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        draw = gaussian(key, (math.prod(shape[:-1]), shape[-1]), dtype)
        return {"vectors": self._storage.stored(draw)}

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        vectors = self._storage.values(params["vectors"])
        if self.root is not None:
            vectors = jnp.matmul(jnp.asarray(self.root, h.dtype), vectors, precision="highest")
        return h + vectors.reshape(h.shape[1:])

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return self, signal

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return SelfKernel(own.inputs, self.kernel_map(own.tile, None, None)), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        """K gains σ²·covariance(p, p′), and Θ the same with the NTK rate for σ²."""
        if self.covariance is None:
            covariance = tile.equal_positions()
        else:
            entries = self.covariance if tile.full else jnp.diagonal(self.covariance)
            covariance = jnp.reshape(entries, tile.nngp.shape[2:])
        nngp, ntk = (
            jnp.asarray(factor * covariance, tile.nngp.dtype)
            for factor in (self.sigma**2, self._storage.ntk_rate)
        )
        return tile.with_kernels(tile.nngp + nngp, tile.ntk + ntk)


class FlattenPositions(PositionMap):
    """Make one position axis of several, in row-major order: an image's patches as a sequence."""

    spec_type: ClassVar[str] = "flatten_positions"

    def output_shape(self, shape: Shape) -> Shape:
        return math.prod(positions_of(shape)), shape[-1]

    def act(self, array: Array, side: Side, per_input: None) -> Array:
        return side.reshaped(array, (math.prod(array.shape[axis] for axis in side.axes),))

    def next_mask(self, mask: Array) -> Array:
        return mask.reshape(len(mask), -1)

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return later

    def kernel_map(self, tile: Tile, left: PositionSummary, right: PositionSummary) -> Tile:
        return _as_sequence(tile)


class ClassToken(ContextLayer):
    """Put one trained Gaussian vector in front of the positions, which become one axis.

    Args:
        sigma: The standard deviation of its entries.
        rate: A factor on its learning rate; 0 freezes it.
        parameterization: "ntk" or "standard", where a vector of σ = 0 still counts in the NTK.
    """

    spec_type: ClassVar[str] = "class_token"
    spatial: ClassVar[bool] = True

    sigma: Scalar
    rate: Scalar
    parameterization: str = eqx.field(static=True)

    def __init__(
        self, sigma: Scalar = 1.0, rate: Scalar = 1.0, parameterization: str = "ntk"
    ) -> None:
        self.sigma, self.rate = scalar("sigma", sigma), checked_rate("rate", rate)
        self.parameterization = checked_parameterization(parameterization)

    @property
    def _storage(self) -> Storage:
        return Storage(self.sigma, self.parameterization, self.rate)

    def output_shape(self, shape: Shape) -> Shape:
        return 1 + math.prod(positions_of(shape)), shape[-1]

    def parameter_count(self, shape: Shape) -> int:
        return shape[-1]

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        return {"vector": self._storage.stored(gaussian(key, shape[-1:], dtype))}

    def forward(self, params: dict[str, Array], inputs: Inputs) -> Inputs:
        return _prepended(self._storage.values(params["vector"]), inputs)

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        if not signal.wide:
            raise NoTheoryError(
                "its few channels are those of the data, so its kernel stays random. Put a layer "
                f"with weights before it. {SAMPLE_INSTEAD}"
            )
        return self, signal

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        mean = _prepended(jnp.zeros(1, own.mean.dtype), own.inputs)
        return SelfKernel(mean, self.kernel_map(own.tile, None, None)), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        """The new position has K = σ² with itself in any input, and zero with all others."""
        tile = _as_sequence(tile)
        axes = tile.nngp.ndim - 2

        def extended(kernel: Array, corner: Scalar) -> Array:
            padded = jnp.pad(kernel, [(0, 0)] * 2 + [(1, 0)] * axes)
            return padded.at[:, :, *[0] * axes].set(jnp.asarray(corner, kernel.dtype))

        return tile.with_kernels(
            extended(tile.nngp, self.sigma**2), extended(tile.ntk, self._storage.ntk_rate)
        )


def _as_sequence(tile: Tile) -> Tile:
    positions = [math.prod(tile.positions)] * (2 if tile.full else 1)
    return tile.map(lambda kernel: kernel.reshape(*kernel.shape[:2], *positions))


def _prepended(vector: Array, inputs: Inputs) -> Inputs:
    points, *positions, channels = inputs.shape
    rest = inputs.x.reshape(points, math.prod(positions), channels)
    x = jnp.concatenate([jnp.broadcast_to(vector, (points, 1, channels)), rest], 1)
    if inputs.mask is None:
        return inputs.with_values(x)
    mask = jnp.pad(inputs.mask.reshape(points, -1), ((0, 0), (1, 0)), constant_values=True)
    return replaced(inputs, x=x, mask=mask)
