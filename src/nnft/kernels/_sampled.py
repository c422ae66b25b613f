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
    net = sampling.with_method(net, method)
    draw = net.draw_layer_kernels if every_layer else net.draw_kernel
    cost = net.cost(x.shape).keeping(len(x) ** 2 * (len(net.layers) // 2 + 1 if every_layer else 1))
    return KernelDraws(sampling.collect(draw, x, cost, samples=samples, seed=seed, memory=memory))
