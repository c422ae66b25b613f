"""Draws of the empirical kernel of finite networks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, nn, sampling
from nnft._checks import DEFAULT_MEMORY, Memory


@dataclass(frozen=True)
class KernelDraws:
    """One kernel for each sampled network. `sampling.mean` averages them, with errors."""

    nngp: np.ndarray
    """G, the covariance of an output given the hidden layers, shape (samples, P, P)."""


def sample(
    net: nn.Sequential,
    x: ArrayLike,
    samples: int = 1000,
    seed: int = 0,
    *,
    every_layer: bool = False,
    method: str = "auto",
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
) -> KernelDraws:
    """The empirical kernels of independent networks, which tend to the NNGP with width.

    With `every_layer` the shape is (samples, Dense layers, P, P). For one seed, these are the
    networks that `nnft.sample` and `nnft.measure` draw at the same inputs.
    """
    net, x = nn.as_network(net), _checks.inputs("x", x, dtype)
    ensemble, prepared = sampling.with_method(net, method).prepared(x)
    draw = ensemble.draw_layer_kernels if every_layer else ensemble.draw_kernel
    dense = sum(isinstance(layer, nn.Dense) for layer in net.layers) if every_layer else 1
    cost = ensemble.cost(prepared.shape)._replace(kept=dense * len(x) ** 2)
    draws = sampling.collect(draw, prepared, cost, samples=samples, seed=seed, memory=memory)
    return KernelDraws(draws[:, :dense] if every_layer else draws)
