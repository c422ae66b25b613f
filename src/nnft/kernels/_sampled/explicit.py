"""One network's outputs, kernels and gradients, from its explicit weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from nnft import nn
from nnft.kernels._empirical.kernel import Model
from nnft.kernels._sampled.average import draw_cost, tangent_kernel
from nnft.kernels._sampled.backprop import NetworkDraw
from nnft.nn._layers.dense import is_dense
from nnft.nn._protocols.finite import Params
from nnft.sampling._ensemble import Cost


def differentiate(
    net: nn.Sequential, params: list[Params], x: nn.Inputs, count: int = 1
) -> NetworkDraw:
    """The `NetworkDraw` of the first `count` outputs of the network, as a pure function.

    `nngp` has one kernel for each Dense layer. Without a Dense read-out the last is f(x)f(x′).
    """

    def run(
        params: list[Params], nudges: dict[int, Array], h: nn.Inputs
    ) -> tuple[Array, list[Array]]:
        values = [h.x]
        for index, (layer, weights) in enumerate(zip(net.layers, params, strict=True)):
            h = layer.forward(weights, h)
            h = h.with_values(h.x + nudges.get(index, 0))
            values.append(h.x)
        return h.x.reshape(len(h), -1)[:, :count], values

    shapes = net.shapes(x.shape[1:])[1:]
    # The derivative by a zero that is added to a layer's output is that by the output.
    owners = [index for index, weights in enumerate(params) if jax.tree.leaves(weights)]
    nudges = {index: jnp.zeros((len(x), *shapes[index]), x.x.dtype) for index in owners}
    outputs, pull, values = jax.vjp(lambda moved: run(params, moved, x), nudges, has_aux=True)
    first = jnp.eye(1, count, dtype=outputs.dtype)
    model = Model(lambda params, h: run(params, {}, h)[0], params)
    if all(layer.pointwise for layer in net.layers):
        (by_values,) = pull(jnp.tile(first, (len(x), 1)))
    else:
        (by_values,) = jax.vmap(pull)(jnp.eye(len(x), dtype=outputs.dtype)[..., None] * first)
    ntk = tangent_kernel(net, model, x).reshape(len(x), len(x), count, count)
    nngp = [
        layer.covariance(h) for layer, h in zip(net.layers, values, strict=False) if is_dense(layer)
    ]
    if net.readout is None:
        nngp.append(jnp.outer(outputs[:, 0], outputs[:, 0]))
    norms = [(by_values[i].reshape(len(x), -1) ** 2).sum(1) for i in sorted(by_values)]
    return NetworkDraw(jnp.array(nngp), ntk, outputs, jnp.array(norms).reshape(-1, len(x)))


class ByAutodiff(eqx.Module):
    net: nn.Sequential
    outputs: int = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray, x: Array) -> NetworkDraw:
        params = self.net.init(key, x.shape[1:], x.dtype)
        return differentiate(self.net, params, self.net.attached(x), self.outputs)

    def cost(self, x: np.ndarray) -> Cost:
        one = draw_cost(self.net, x, ("ntk",))
        return Cost(self.outputs * one.peak, self.outputs * one.total)
