"""The dense layer."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray

from nnft import _checks
from nnft.algebra import gram_root
from nnft.nn._layer import Kernel, Layer, Shape
from nnft.sampling import normal


class Dense(Layer):
    """z = σw·W h/√fan_in + σb·b, with W and b standard normal. The sigmas are not variances."""

    spec_type: ClassVar[str] = "dense"

    width: int = eqx.field(static=True)
    sigma_w: Any
    sigma_b: Any

    def __init__(
        self, width: int, sigma_w: float | Array = 1.0, sigma_b: float | Array = 0.0
    ) -> None:
        self.width = _checks.integer("width", width, 1, 10**12)
        self.sigma_w = _sigma("sigma_w", sigma_w)
        self.sigma_b = _sigma("sigma_b", sigma_b)

    def __repr__(self) -> str:
        return f"Dense({self.width}, sigma_w={self.sigma_w}, sigma_b={self.sigma_b})"

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        weight_key, bias_key = jax.random.split(key)
        return {
            "weight": jax.random.normal(weight_key, (self.width, shape[-1]), dtype),
            "bias": jax.random.normal(bias_key, (self.width,), dtype),
        }

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        gain, offset = self._scales(h)
        return (
            gain * jnp.matmul(h, params["weight"].T, precision="highest") + offset * params["bias"]
        )

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.width)

    @property
    def pointwise(self) -> bool:
        return True

    def parameter_count(self, shape: Shape) -> int:
        return self.width * (shape[-1] + 1)

    def covariance(self, h: Float[Array, "P n"]) -> Float[Array, "P P"]:
        """G = σb² + σw²·h hᵀ/n. Given h, the units of this layer are independent N(0, G)."""
        gain, offset = self._scales(h)
        return gain**2 * jnp.matmul(h, h.T, precision="highest") + offset**2

    def embed(self, x: np.ndarray) -> np.ndarray:
        """Rows, in float64, whose inner products are `covariance(x)`."""
        gain, bias = float(self.sigma_w) / math.sqrt(x.shape[1]), float(self.sigma_b)
        return np.column_stack([gain * x.astype(float), np.full(len(x), bias)])

    def sample(self, key: PRNGKeyArray, h: Array) -> Array:
        """Draw the units from N(0, G): P normal numbers for each, where weights take n + 1."""
        gain, offset = self._scales(h)
        rows = gain * h.reshape(-1, h.shape[-1])
        root = jnp.hstack([rows, jnp.full((len(rows), 1), offset)])
        root = gram_root(root) if self.factors(*rows.shape) else root
        noise = normal(key, (root.shape[1], self.width), h.dtype)
        return jnp.matmul(root, noise, precision="highest").reshape(self.output_shape(h.shape))

    def sample_size(self, points: int, shape: Shape) -> int:
        rows = points * math.prod(shape[:-1])
        return rows * self.width if self.factors(rows, shape[-1]) else self.parameter_count(shape)

    def factors(self, rows: int, fan_in: int) -> bool:
        """Whether factoring G costs less than the weights that it saves."""
        return rows**3 + 2 * rows**2 * fan_in < 8 * self.width * (fan_in - rows) * (4 + rows / 8)

    def infinite(self, gaussian: bool) -> tuple[Layer, bool]:
        return Dense(1, self.sigma_w, self.sigma_b), True

    def variance_map(self, variance: Array) -> tuple[Array, None]:
        weight, bias = self._variances(variance)
        return weight * variance + bias, None

    def kernel_map(self, kernel: Kernel, left: None, right: None) -> Kernel:
        weight, bias = self._variances(kernel.nngp)
        nngp = weight * kernel.nngp + bias
        return Kernel(nngp, nngp + weight * kernel.ntk)

    def _scales(self, h: Array) -> tuple[Array, Array]:
        gain = jnp.asarray(self.sigma_w, h.dtype) / math.sqrt(h.shape[-1])
        return gain, jnp.asarray(self.sigma_b, h.dtype)

    def _variances(self, like: Array) -> tuple[Array, Array]:
        return jnp.asarray(self.sigma_w, like.dtype) ** 2, jnp.asarray(
            self.sigma_b, like.dtype
        ) ** 2


def _sigma(name: str, value: float | Array) -> Any:
    """Stored as a NumPy scalar, which every JAX transformation treats as data."""
    return value if isinstance(value, jax.core.Tracer) else np.float64(_checks.real(name, value, 0))
