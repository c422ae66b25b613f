"""A stack of layers: an ordinary network, an ensemble and a kernel in one."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, PRNGKeyArray

from nnft.activations import ActivationLike
from nnft.errors import InputError, NoTheoryError
from nnft.nn._chain import as_chain
from nnft.nn._dense import Dense
from nnft.nn._layer import Kernel, Layer, Shape
from nnft.nn._pointwise import Pointwise
from nnft.nn._repeated_rows import RepeatedRows
from nnft.nn._repeats import by_layer, by_run, find_runs, fold
from nnft.sampling import Cost, Ensemble

MAX_LAYERS = 20_001


class Sequential(Layer, Ensemble):
    """Layers applied in order. Activations may be given as objects, names or functions."""

    layers: tuple[Layer, ...]
    all_weights: bool = eqx.field(static=True)

    def __init__(self, *layers: Layer | ActivationLike, all_weights: bool = False) -> None:
        flat: list[Layer] = []
        for layer in layers:
            if isinstance(layer, Sequential):
                flat.extend(layer.layers)
            elif isinstance(layer, list | tuple):
                raise InputError("Pass the layers one by one: Sequential(*layers).")
            else:
                flat.append(layer if isinstance(layer, Layer) else Pointwise(layer))
        if not 0 < len(flat) <= MAX_LAYERS:
            raise InputError(f"A network needs 1 to {MAX_LAYERS:,} layers, but got {len(flat):,}.")
        self.layers, self.all_weights = tuple(flat), all_weights

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self.layers))})"

    def describe(self, index: int) -> str:
        """How messages name a layer."""
        return f"Layer {index} ({self.layers[index]!r})"

    # The finite network

    def init(self, key: PRNGKeyArray, shape: int | Shape, dtype: DTypeLike = float) -> list[Any]:
        """Standard normal parameters, one item for each layer. `shape` is that of one input."""
        shapes = self._shapes((shape,) if isinstance(shape, int) else tuple(shape))
        keys = jax.random.split(key, len(self.layers))
        return [layer.init(keys[i], shapes[i], dtype) for i, layer in enumerate(self.layers)]

    def apply(self, params: list[Any], h: ArrayLike) -> Array:
        """The outputs, shape (P, outputs), of the network with these parameters."""
        h = _floating(h)
        for layer, own in zip(self.layers, params, strict=True):
            h = layer.apply(own, h)
        return h

    def output_shape(self, shape: Shape) -> Shape:
        return self._shapes(shape)[-1]

    def _shapes(self, shape: Shape) -> list[Shape]:
        return list(accumulate(self.layers, lambda s, layer: layer.output_shape(s), initial=shape))

    # The ensemble

    def draw(self, key: PRNGKeyArray, x: Array) -> Array:
        return self._propagate(key, x, len(self.layers))[0]

    def draw_kernel(self, key: PRNGKeyArray, x: Array) -> Array:
        readout = self.layers[-1]
        if not isinstance(readout, Dense):
            return super().draw_kernel(key, x)
        return readout.covariance(self._propagate(key, x, len(self.layers) - 1)[0])

    def draw_layer_kernels(self, key: PRNGKeyArray, x: Array) -> Float[Array, "dense P P"]:
        """The empirical kernel G of every Dense layer in one draw."""

        def observe(layer: Layer, h: Array) -> Array | None:
            return layer.covariance(h) if isinstance(layer, Dense) else None

        if not self.conditionally_gaussian:
            return super().draw_kernel(key, x)
        return by_layer(self._propagate(key, x, len(self.layers), observe)[1])

    def _propagate(
        self,
        key: PRNGKeyArray,
        x: Array,
        stop: int,
        observe: Callable[[Layer, Array], Any] = lambda layer, h: None,
    ) -> tuple[Array, list[Any]]:
        def step(h: Array, layer: Layer, key: PRNGKeyArray) -> tuple[Array, Any]:
            sample = Layer.sample if self.all_weights else type(layer).sample
            return sample(layer, key, h), observe(layer, h)

        layers = self.layers[:stop]
        runs = find_runs(layers, self._shapes(x.shape[1:]))
        return fold(step, x, layers, runs, by_run(jax.random.split(key, len(self.layers)), runs))

    @property
    def conditionally_gaussian(self) -> bool:
        return isinstance(self.layers[-1], Dense)

    @property
    def pointwise(self) -> bool:
        return all(layer.pointwise for layer in self.layers)

    @property
    def method(self) -> str:
        return "weights" if self.all_weights else "function space"

    def explicit(self) -> "Sequential":
        return Sequential(self, all_weights=True)

    def prepared(self, x: np.ndarray) -> tuple[Ensemble, np.ndarray]:
        check_rows("x", x.shape)
        if self.all_weights or not self.pointwise:
            return self, x
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault((row + 0.0).tobytes(), index) for index, row in enumerate(x)]
        if len(seen) == len(x):
            return as_chain(self.layers, x) or (self, x)
        kept, places = np.unique(firsts, return_inverse=True)
        distinct, x = self.prepared(x[kept])
        return RepeatedRows(distinct, places), x

    def cost(self, shape: tuple[int, ...]) -> Cost:
        points, shapes = shape[0], self._shapes(shape[1:])
        sizes = [
            max(
                layer.parameter_count(s) if self.all_weights else layer.sample_size(points, s),
                points * math.prod(out),
            )
            for layer, s, out in zip(self.layers, shapes, shapes[1:], strict=False)
        ]
        return Cost(max(sizes), sum(sizes) // 2 + 1)

    # The infinitely wide network

    def kernel(self, x1: ArrayLike, x2: ArrayLike | None = None) -> Kernel:
        """The NNGP and NTK, shape (P1, P2), as a pure function in the precision of `x1`.

        For jit, grad and vmap. `nnft.kernel` is faster on many inputs, and checks its result.
        """
        x1 = _floating(x1)
        x2 = x1 if x2 is None else _floating(x2).astype(x1.dtype)
        check_rows("x1", x1.shape)
        check_rows("x2", x2.shape, like=x1.shape)
        net = self.infinite(gaussian=False)[0]
        _, left = net.variance_map((x1 * x1).mean(-1))
        _, right = (None, left) if x2 is x1 else net.variance_map((x2 * x2).mean(-1))
        overlap = jnp.matmul(x1, x2.T, precision="highest") / x1.shape[-1]
        return net.kernel_map(Kernel(overlap, jnp.zeros_like(overlap)), left, right)

    def infinite(self, gaussian: bool) -> tuple["Sequential", bool]:
        layers = []
        for index, layer in enumerate(self.layers):
            try:
                layer, gaussian = layer.infinite(gaussian)
            except NoTheoryError as error:
                raise NoTheoryError(f"{self.describe(index)}: {error}") from None
            layers.append(layer)
        return Sequential(*layers), gaussian

    def variance_map(self, variance: Array) -> tuple[Array, list[Any]]:
        runs = find_runs(self.layers)
        nothing = [(None,) * run.period for run in runs]
        return fold(lambda v, layer, _: layer.variance_map(v), variance, self.layers, runs, nothing)

    def kernel_map(self, kernel: Kernel, left: list[Any], right: list[Any]) -> Kernel:
        def step(kernel: Kernel, layer: Layer, summaries: Any) -> tuple[Kernel, None]:
            return layer.kernel_map(kernel, *summaries), None

        summaries = [tuple(zip(*both, strict=True)) for both in zip(left, right, strict=True)]
        return fold(step, kernel, self.layers, find_runs(self.layers), summaries)[0]


def as_network(net: Any) -> Sequential:
    """`net` as a `Sequential`, or an error that says how to build one."""
    if not isinstance(net, Layer):
        raise InputError(
            f"Expected a network, but got {type(net).__name__}. Build one with nn.mlp, "
            "nn.Sequential or nn.from_spec."
        )
    return net if isinstance(net, Sequential) else Sequential(net)


def check_rows(name: str, shape: tuple[int, ...], like: tuple[int, ...] | None = None) -> None:
    if len(shape) != 2:
        raise InputError(
            f"`{name}` must have shape (inputs, features), but has shape {shape}. Flatten each "
            f"input with {name}.reshape(len({name}), -1)."
        )
    if like and shape[1:] != like[1:]:
        raise InputError(f"`{name}` has {shape[1]} features, but `x1` has {like[1]}.")


def _floating(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
