"""The jobs of `kernel_speed.py`, as plain data and plain JAX that both libraries can run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

SIGMAS = {"sigma_w": 1.4, "sigma_b": 0.1}
DENSE, CONV = {"type": "dense", "width": 64, **SIGMAS}, {"type": "conv", "channels": 64, **SIGMAS}
RELU, POOL, MEAN = {"type": "relu"}, {"type": "avg_pool"}, {"type": "global_avg_pool"}
NORM, READOUT = {"type": "layer_norm"}, DENSE | {"width": 1}
BLOCK = [
    {"type": "residual", "layers": [NORM, {"type": "attention", "width": 64}]},
    {"type": "residual", "layers": [NORM, DENSE, RELU, DENSE]},
]


class Job(NamedTuple):
    shape: tuple[int, ...]
    target: float
    batches: tuple[Any, ...]
    """The peer's batch sizes, or implementations and sizes, among which its best is sought."""
    layers: list[dict[str, Any]] | None = None
    model: Callable[[], tuple[Callable[..., Any], Any]] | None = None


def _mlp() -> tuple[Callable[..., Any], Any]:
    def apply(params: Any, h: Any) -> Any:
        for weight, bias in params[:-1]:
            h = jax.nn.relu(h @ weight + bias)
        return h @ params[-1][0] + params[-1][1]

    return apply, _weights([(784, 1024), (1024, 1024), (1024, 10)])


def _cnn() -> tuple[Callable[..., Any], Any]:
    def apply(params: Any, h: Any) -> Any:
        for weight, bias in params[:-1]:
            z = jax.lax.conv_general_dilated(
                h, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            h = jax.nn.relu(z + bias)
        return h.mean((1, 2)) @ params[-1][0] + params[-1][1]

    return apply, _weights([(3, 3, 3, 64), *[(3, 3, 64, 64)] * 3, (64, 10)])


def _weights(shapes: list[tuple[int, ...]]) -> list[tuple[np.ndarray, np.ndarray]]:
    normal = np.random.default_rng(1).normal
    return [(normal(0, (2 / np.prod(s[:-1])) ** 0.5, s), normal(0, 0.1, s[-1])) for s in shapes]


_DEEP = [DENSE, RELU] * 10 + [READOUT]
_MYRTLE = [CONV, RELU, CONV, RELU, POOL, CONV, RELU, POOL, CONV, RELU, MEAN, READOUT]
_GRAPH = [{"type": "aggregate"}, DENSE, RELU] * 4 + [MEAN, READOUT]
# Larger batches of whole Jacobians, or of vector products, exceed memory or take minutes.
_STRUCTURED, _JACOBIANS = "structured_derivatives", "jacobian_contraction"
_FOR_MLP = (_STRUCTURED, 64), (_STRUCTURED, 256), (_JACOBIANS, 8), ("ntk_vector_products", 8)
_FOR_CNN = (_STRUCTURED, 32), (_JACOBIANS, 2), ("ntk_vector_products", 1)
JOBS = {
    "relu": Job((2048, 64), 15, (64, 128, 256, 512, 2048), _DEEP),
    "relu-large": Job((8192, 64), 15, (128, 256, 512, 2048), _DEEP),
    "tanh": Job((1024, 64), 50, (16, 32, 64), [DENSE, {"type": "tanh"}] * 5 + [READOUT]),
    "myrtle": Job((12, 32, 32, 3), 10, (1, 2, 3, 4, 6), _MYRTLE),
    "cnn": Job(
        (128, 32, 32, 3), 3, (8, 16, 32, 64), [CONV, RELU] * 10 + [{"type": "flatten"}, READOUT]
    ),
    "graph": Job((64, 50, 16), 3, (2, 4, 8, 16, 64), _GRAPH),
    "attention": Job((64, 64, 16), 3, (2, 4, 8, 16, 64), [DENSE, *BLOCK, MEAN, READOUT]),
    "empirical-mlp": Job((256, 784), 2, _FOR_MLP, model=_mlp),
    "empirical-cnn": Job((32, 16, 16, 3), 2, _FOR_CNN, model=_cnn),
}
ON_ACCELERATOR = {
    "relu-large": Job((16384, 64), 4, (2048, 4096, 16384), _DEEP),
    "tanh": JOBS["tanh"]._replace(batches=(256, 1024)),
    "myrtle": Job((64, 32, 32, 3), 5, (8, 16), _MYRTLE),
    "cnn": JOBS["cnn"]._replace(shape=(1024, 32, 32, 3), batches=(128, 512)),
    "graph": JOBS["graph"]._replace(shape=(512, 50, 16), batches=(64, 256)),
    "attention": JOBS["attention"]._replace(shape=(512, 64, 16), batches=(64, 256)),
    "empirical-mlp": JOBS["empirical-mlp"],
    "empirical-cnn": JOBS["empirical-cnn"],
}


def jobs() -> dict[str, Job]:
    return JOBS if jax.default_backend() == "cpu" else ON_ACCELERATOR


def data(name: str, scale: float = 1) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs and, for the graph network, their graphs. `scale` multiplies their number."""
    points, *shape = jobs()[name].shape
    random, points = np.random.default_rng(0), round(points * scale)
    x = random.normal(size=(points, *shape))
    if name != "graph":
        return x, None
    edges = (random.uniform(size=(points, shape[0], shape[0])) < 0.1) + np.eye(shape[0])
    return x, edges / edges.sum(1, keepdims=True)
