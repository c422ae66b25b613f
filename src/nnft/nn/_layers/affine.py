"""What dense layers and convolutions share: weights and a bias that act on the last axis."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from nnft import _checks
from nnft._checks import scalar
from nnft._pytrees import replaced
from nnft.algebra.gaussian.roots import gram_root
from nnft.nn._inputs import Inputs, Mask
from nnft.nn._layer import Layer
from nnft.nn._layers.parameters import (
    NEW_RATE,
    Storage,
    check_bias,
    checked_parameterization,
    checked_rate,
)
from nnft.nn._limit.tile import Shape, Signal, Tile
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import DISTRIBUTIONS, draw_weights, gaussian, gaussians, orthonormal
from nnft.nn._settings import Scalar, size
from nnft.sampling._random import normal

_OPERATIONS_PER_DRAW = 32
"""What one normal number costs, counted in multiplications."""


class Affine(Layer):
    """z = σw·W h/√fan_in + σb·b, where h is whatever a unit sees of the input."""

    width: int = eqx.field(static=True)
    sigma_w: Scalar
    sigma_b: Scalar
    parameterization: str = eqx.field(static=True)
    weights: str = eqx.field(static=True)
    bias: bool = eqx.field(static=True, metadata={"unrecorded": True})
    weight_rate: Scalar = eqx.field(metadata=NEW_RATE)
    bias_rate: Scalar = eqx.field(metadata=NEW_RATE)
    finite_fan_in: Scalar | None
    """Kept at infinite width for the standard parameterisation, whose NTK grows with it."""

    def __init__(
        self,
        width: int,
        sigma_w: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
        parameterization: str = "ntk",
        weights: str = "gaussian",
        bias: bool = True,
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        self.width = size("width", width)
        self.sigma_w, self.sigma_b = scalar("sigma_w", sigma_w), scalar("sigma_b", sigma_b)
        self.parameterization = checked_parameterization(parameterization)
        self.weight_rate = checked_rate("weight_rate", weight_rate)
        self.bias_rate = checked_rate("bias_rate", bias_rate)
        self.weights = _checks.choice("weights", weights, DISTRIBUTIONS)
        self.bias, self.finite_fan_in = _checks.flag("bias", bias), None
        check_bias(self.bias, self.sigma_b)

    @property
    def pointwise(self) -> bool:
        return True

    def fan_in(self, shape: Shape) -> int:
        return shape[-1]

    def parameter_count(self, shape: Shape) -> int:
        per_unit = self.fan_in(shape) + 1 if self.bias else self.fan_in(shape)
        return math.prod(self.own_positions(shape)) * self.width * per_unit

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        units = (*self.own_positions(shape), self.width)
        matrix = (*units, self.fan_in(shape))
        if self.weights == "gaussian":
            weight, bias = gaussians(key, {"weight": matrix, "bias": units}, dtype).values()
        else:
            weight_key, bias_key = jax.random.split(key)
            weight = draw_weights(weight_key, self.weights, matrix, dtype)
            bias = gaussian(bias_key, units, dtype)
        of_weight, of_bias = self.storage(matrix[-1])
        weight, bias = of_weight.stored(weight), of_bias.stored(bias)
        return {"weight": weight, "bias": bias} if self.bias else {"weight": weight}

    def own_positions(self, shape: Shape) -> Shape:
        """The positions that have weights of their own."""
        return ()

    def seen(self, inputs: Inputs) -> Inputs:
        """What the units at each position of the output see, along the last axis."""
        return inputs

    def seen_kernel(self, tile: Tile, left_mask: Mask | None, right_mask: Mask | None) -> Tile:
        """The kernels of what the units see."""
        return tile

    def storage(self, fan_in: int) -> tuple[Storage, Storage]:
        """How the weights are stored, and how the biases."""
        return (
            Storage(self.sigma_w / math.sqrt(fan_in), self.parameterization, self.weight_rate),
            Storage(self.sigma_b, self.parameterization, self.bias_rate),
        )

    def ntk_rates(self, fan_in: Scalar) -> tuple[Scalar, Scalar]:
        """a and b, where the layer's own parameters add a·h hᵀ/n + b to the NTK of its units."""
        if self.parameterization == "standard":
            return self.weight_rate * fan_in, self.bias_rate * (1 if self.bias else 0)
        return self.weight_rate * self.sigma_w**2, self.bias_rate * self.sigma_b**2

    def _scales(self, seen: Array) -> tuple[Array, Array]:
        """σw/√fan_in and σb."""
        gain = jnp.asarray(self.sigma_w, seen.dtype) / math.sqrt(seen.shape[-1])
        return gain, jnp.asarray(self.sigma_b, seen.dtype)

    def _units(self, params: dict[str, Array], seen: Array) -> Array:
        of_weight, of_bias = self.storage(seen.shape[-1])
        weight = of_weight.trained(params["weight"])
        z = jnp.einsum("...n,...wn->...w", seen, weight, precision="highest")
        z = of_weight.factor(seen.dtype) * z
        return z + of_bias.values(params["bias"]) if self.bias else z

    def _sample_units(self, key: PRNGKeyArray, seen: Array) -> Array:
        """Draw the units from N(0, G): P normal numbers for each, where weights take n + 1."""
        gain, offset = self._scales(seen)
        rows = gain * seen.reshape(-1, seen.shape[-1])
        if self.weights == "gaussian":
            root = jnp.hstack([rows, jnp.full((len(rows), 1), offset)])
            root = gram_root(root) if self.factors(*rows.shape) else root
            noise = normal(key, (root.shape[1], self.width), seen.dtype)
            units = jnp.matmul(root, noise, precision="highest")
        elif self.weights == "orthogonal" and len(rows) < min(rows.shape[1], self.width):
            # A random rotation takes the span of the rows to a random frame.
            long = max(rows.shape[1], self.width)
            noise = normal(key, (len(rows) + 1, long), seen.dtype)
            frame = math.sqrt(long) * orthonormal(noise[1:])[:, : self.width]
            units = jnp.matmul(gram_root(rows), frame, precision="highest")
            units += offset * noise[0, : self.width]
        else:
            weight_key, bias_key = jax.random.split(key)
            weight = draw_weights(weight_key, self.weights, (rows.shape[1], self.width), seen.dtype)
            units = jnp.matmul(rows, weight, precision="highest")
            units += offset * normal(bias_key, (self.width,), seen.dtype)
        return units.reshape(*seen.shape[:-1], self.width)

    def factors(self, rows: int, fan_in: int) -> bool:
        """Whether factoring G costs less than the weights that it saves."""
        factoring = rows**3 + 2 * rows**2 * fan_in
        saved_weights = self.width * (fan_in - rows)
        return factoring < saved_weights * (_OPERATIONS_PER_DRAW + rows)

    def sample_size(self, points: int, shape: Shape) -> int:
        rows, fan_in = points * math.prod(self.output_shape(shape)[:-1]), self.fan_in(shape)
        cheap = self.weights == "gaussian" and self.factors(rows, fan_in)
        return max(rows * max(self.width, fan_in), 0 if cheap else self.parameter_count(shape))

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        standard = self.parameterization == "standard"
        fan_in = np.float64(self.fan_in(signal.shape)) if standard else None
        # Independent weights of another distribution sum to a Gaussian only over many channels.
        summed = signal.wide or self.weights in ("gaussian", "orthogonal")
        wide = replaced(self, width=1, weights="gaussian", finite_fan_in=fan_in)
        return wide, signal.redrawn(summed)

    def _affine_map(self, seen: Tile) -> Tile:
        """The kernels of the units, from those of what they see (Jacot, Gabriel and Hongler 2018).

            K⁺ = σb² + σw²·K
            Θ⁺ = b + a·K + σw²·Θ

        a and b are the `ntk_rates`, which make the first two terms K⁺ by default.
        """
        dtype = seen.nngp.dtype
        weight, bias = jnp.asarray(self.sigma_w, dtype) ** 2, jnp.asarray(self.sigma_b, dtype) ** 2
        fan_in = 1.0 if self.finite_fan_in is None else self.finite_fan_in
        a, b = (jnp.asarray(rate, dtype) for rate in self.ntk_rates(fan_in))
        nngp, gradients = weight * seen.nngp + bias, a * seen.nngp + b
        separation = seen.separation and seen.separation.after_affine(weight, bias)
        return replaced(
            seen.with_kernels(nngp, gradients + weight * seen.ntk), separation=separation
        )
