"""Draws of the empirical kernels of finite networks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.jobs.scope import Executor
from nnft.kernels._sampled.backprop import NetworkDraw, as_backprop
from nnft.kernels._sampled.explicit import ByAutodiff
from nnft.nn._layers.dense import is_dense
from nnft.nn._sequential import as_network
from nnft.sampling._draws import collect
from nnft.sampling._ensemble import with_method


@dataclass(frozen=True, repr=False)
class KernelDraws(Brief):
    """The first output of each sampled network. `sampling.mean` averages a field, with errors.

    The fields belong to the same networks. With `ntk=False`, all but `nngp` are None.
    """

    nngp: np.ndarray
    """G, the covariance of an output given the hidden layers, shape (samples, P, P)."""
    ntk: Any = None
    """The inner product of the output's gradients by the parameters, shape (samples, P, P)."""
    outputs: Any = None
    """The output itself, shape (samples, P)."""
    gradient_norms: Any = None
    """|∂f/∂z|² at the output z of each layer that has parameters, shape (samples, layers, P)."""


class _Packed(eqx.Module):
    """A draw as the one flat array that the runner collects."""

    draw: Callable[[PRNGKeyArray, Array], NetworkDraw]
    every_layer: bool = eqx.field(static=True)

    def parts(self, key: PRNGKeyArray, x: Array) -> NetworkDraw:
        draw = self.draw(key, x)
        return draw if self.every_layer else draw._replace(nngp=draw.nngp[-1])

    def __call__(self, key: PRNGKeyArray, x: Array) -> Array:
        return jnp.concatenate([part.ravel() for part in self.parts(key, x)])


@sampling.long_job("memory")
def sample(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    samples: int = 1000,
    seed: int = 0,
    *,
    ntk: bool = True,
    every_layer: bool = False,
    blocks: bool = False,
    method: str = "auto",
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> KernelDraws:
    """The empirical kernels of independent networks, which tend to the NNGP and NTK with width.

    A Gaussian MLP at few inputs is drawn exactly without its weights; any other network, or any
    with `method="weights"`, by explicit weights and automatic differentiation.

    Args:
        net: Any network.
        x: The P inputs, as an array or as `nn.Inputs`.
        samples: How many networks to draw.
        seed: Equal seeds give equal draws.
        ntk: False skips the backward pass. The networks are then those that `nnft.sample` and
            `nnft.measure` draw for the same seed and inputs.
        every_layer: Give `nngp` the shape (samples, Dense layers, P, P).
        blocks: Give `ntk` the shape (samples, P, P, outputs, outputs), and keep all `outputs`.
        method: "auto" or "weights".
        dtype: "float64" or "float32".
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.

    Examples:
        >>> from nnft import kernels, nn
        >>> kernels.sample(nn.mlp([32], "relu"), [[1.0], [2.0]], samples=10, ntk=False).nngp.shape
        (10, 2, 2)
    """
    net, x = with_method(as_network(net), method).accept(x, dtype)
    options: dict[str, Any] = {"samples": samples, "seed": seed, "memory": memory}
    points, ntk, blocks = len(x), _checks.flag("ntk", ntk), _checks.flag("blocks", blocks)
    every_layer = _checks.flag("every_layer", every_layer)
    dense = sum(is_dense(layer) for layer in net.layers) if every_layer else 1
    if not ntk:
        ensemble, prepared = net.prepared(x)
        draw = ensemble.draw_layer_kernels if every_layer else ensemble.draw_kernel
        cost = ensemble.cost(prepared.shape)._replace(kept=dense * points**2)
        draws = collect(draw, prepared, cost, **options)
        return KernelDraws(draws[:, :dense] if every_layer else draws)

    places = np.arange(points)
    if net.pointwise and method == "auto":  # chaos would amplify the rounding between equal inputs
        x, places = np.unique(x + 0.0, axis=0, return_inverse=True)
    count = math.prod(net.output_shape(x.shape[1:])) if blocks else 1
    fast = as_backprop(net.layers, x, count) if method == "auto" else None
    sampler, prepared = fast or (ByAutodiff(net, count), x)
    size, axes = len(x), (count,) if blocks else ()
    # Without a Dense read-out, f(x)·f(x′) stands in for the last kernel.
    kernels = dense + 1 if net.readout is None else dense
    layers = (kernels,) if every_layer else ()
    shapes = [(*layers, size, size), (size, size, *axes, *axes), (size, *axes), (-1, size)]
    ends = np.cumsum([math.prod(shape) for shape in shapes[:-1]])
    cost = sampler.cost(x)._replace(kept=int(ends[-1]) + len(net.layers) * size)
    draws = collect(_Packed(sampler, every_layer), prepared, cost, **options)
    nngp, tangent, outputs, norms = (
        part.reshape(len(draws), *shape)
        for part, shape in zip(np.split(draws, ends, 1), shapes, strict=True)
    )
    rows = places[:, None]
    return KernelDraws(
        nngp[..., rows, places], tangent[:, rows, places], outputs[:, places], norms[..., places]
    )
