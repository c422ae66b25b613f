"""Networks of one hidden layer with Gaussian parameters: Gauss, erf and ReLU nets."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from nnft import _checks, activations
from nnft.activations import Activation, ActivationLike
from nnft.algebra import map_rows, pivoted_cholesky
from nnft.errors import NoTheoryError
from nnft.fields import _arguments as arguments
from nnft.fields._field import NeuronSum


class ShallowNet(NeuronSum):
    """φ = b + Σᵢ wᵢ h(Wᵢ·x + bᵢ), with Var W = σw²/dim, Var w = σw²/N and both biases σb².

    `activation` is a name, an `Activation`, a JAX function, or "gauss" for h = exp(z − Var z),
    whose kernel depends on |x − y| alone. Correlators are exact to order 4, or 8 for "gauss".
    """

    activation: Activation | None
    sigma_w: float
    sigma_b: float

    def __init__(
        self,
        activation: ActivationLike,
        dim: int,
        width: int = 1024,
        sigma_w: float = 1.0,
        sigma_b: float = 0.0,
    ) -> None:
        is_gauss = isinstance(activation, str) and activation.lower() == "gauss"
        self.activation = None if is_gauss else activations.get(activation)
        self.dim, self.width = _checks.integer("dim", dim), _checks.integer("width", width)
        self.sigma_w = arguments.positive("sigma_w", sigma_w)
        self.sigma_b = arguments.number("sigma_b", sigma_b, 0)

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return self.dim + 3, self.width  # the last row's first entry is the output bias

    def _hidden(self, params: Array, x: Array) -> Array:
        rows = jnp.column_stack([x * self.sigma_w / self.dim**0.5, jnp.full(len(x), self.sigma_b)])
        z = jnp.matmul(rows.astype(x.dtype), params[: self.dim + 1], precision="highest")
        if self.activation is None:
            return jnp.exp(z - jnp.sum(rows**2, 1, keepdims=True).astype(x.dtype))
        return self.activation(z)

    def apply(self, params: Array, x: Array) -> Array:
        total = (self._hidden(params, x) * params[-2]).sum(1) / self.width**0.5
        return (self.sigma_w * total + self.sigma_b * params[-1, 0]).astype(x.dtype)

    @property
    def conditionally_gaussian(self) -> bool:
        return True

    def draw_kernel(self, key: PRNGKeyArray, x: Array) -> Array:
        hidden = self._hidden(self.init(key, x.dtype), x)
        gram = jnp.matmul(hidden, hidden.T, precision="highest") / self.width
        return (self.sigma_w**2 * gram + self.sigma_b**2).astype(x.dtype)

    def cumulants(self, points: np.ndarray, components: np.ndarray) -> np.ndarray:
        order = points.shape[1]
        if order in (6, 8) and self.activation is not None:
            raise NoTheoryError(
                f"Order {order} is known for the Gauss-net, but not for this activation. "
                "Use nnft.measure."
            )
        return super().cumulants(points, components) + (order == 2) * self.sigma_b**2

    def neuron_moment(self, points: np.ndarray, components: np.ndarray) -> np.ndarray:
        order = points.shape[1]
        covariance = self.sigma_b**2 + self.sigma_w**2 / self.dim * points @ points.mT
        variances = np.diagonal(covariance, 0, 1, 2)
        if self.activation is None:
            hidden = np.exp(covariance.sum((1, 2)) / 2 - variances.sum(1))
        elif order == 2:
            std = np.sqrt(variances.T)
            c = covariance[:, 0, 1] / np.maximum(std.prod(0), 1e-300)
            hidden = activations.pair_means(
                self.activation, std[0], std[1], np.clip(c, -1, 1)
            ).value
        else:
            hidden = map_rows(_quartet, self.activation, covariance)
        return math.prod(range(1, order, 2)) * self.sigma_w**order * hidden


def _quartet(activation: Activation, covariance: Array) -> Array:
    root, order = pivoted_cholesky(covariance)
    return activation.product(jnp.tril(root[order]), jnp.ones(4, int), jnp.ones(4))
