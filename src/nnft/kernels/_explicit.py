"""One network's outputs, kernels and gradients, from its explicit weights."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from nnft import nn
from nnft.kernels._backprop import Draw
from nnft.sampling import Cost


def differentiate(net: nn.Sequential, params: list[Any], x: nn.Inputs) -> Draw:
    """The `Draw` of the network with these parameters, as a pure function.

    `nngp` has one kernel for each Dense layer. Without a Dense read-out the last is f(x)f(x′).
    """

    def run(params: list[Any], nudges: dict[int, Array], h: nn.Inputs) -> tuple[Array, list[Array]]:
        values = [h.x]
        for index, (layer, own) in enumerate(zip(net.layers, params, strict=True)):
            h = layer.forward(own, h)
            h = h.holding(h.x + nudges.get(index, 0))
            values.append(h.x)
        return h.x.reshape(len(h), -1)[:, 0], values

    def gradients(h: nn.Inputs) -> Any:
        shapes = net.shapes(h.shape[1:])[1:]
        owners = [index for index, own in enumerate(params) if jax.tree.leaves(own)]
        nudges = {index: jnp.zeros((len(h), *shapes[index]), h.x.dtype) for index in owners}
        return jax.jacrev(lambda *moved: run(*moved, h)[0], (0, 1))(params, nudges)

    def overlaps(tree: Any) -> Array:
        rows = [leaf.reshape(len(x), -1) for leaf in jax.tree.leaves(tree)]
        products = (jnp.matmul(row, row.T, precision="highest") for row in rows)
        return sum(products, jnp.zeros((len(x), len(x)), x.x.dtype))

    separate = all(layer.pointwise for layer in net.layers)
    by_params, by_values = jax.vmap(gradients)(x[:, None]) if separate else gradients(x)
    outputs, values = run(params, {}, x)
    nngp = [
        layer.covariance(h)
        for layer, h in zip(net.layers, values, strict=False)
        if isinstance(layer, nn.Dense)
    ]
    if not isinstance(net.layers[-1], nn.Dense):
        nngp.append(jnp.outer(outputs, outputs))
    norms = [(by_values[i].reshape(len(x), -1) ** 2).sum(1) for i in sorted(by_values)]
    return Draw(jnp.array(nngp), overlaps(by_params), outputs, jnp.array(norms).reshape(-1, len(x)))


class ByAutodiff(eqx.Module):
    net: nn.Sequential

    def __call__(self, key: PRNGKeyArray, x: Array) -> Draw:
        params = self.net.init(key, x.shape[1:], x.dtype)
        return differentiate(self.net, params, self.net.attached(x))

    def cost(self, shape: tuple[int, ...]) -> Cost:
        """Each input has its own gradient, and eight arrays of the peak size are allowed for."""
        one = self.net.explicit().cost(shape)
        return Cost(max(one.peak, shape[0] * one.total // 2), shape[0] * one.total)
