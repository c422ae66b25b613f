"""A stack of layers: an ordinary network, an ensemble and a kernel in one."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, PRNGKeyArray

from nnft import _checks, _memory
from nnft._pytrees import replaced
from nnft.activations._landmarks.subclasses import refuse_moving_derivatives
from nnft.activations._lookup import ActivationLike, activations_in
from nnft.errors import InputError, NoTheoryError
from nnft.jobs.edits import notice_edits
from nnft.nn._inputs import Inputs, as_inputs, check_rows, checked_inputs, matched
from nnft.nn._layer import Kernel, Layer
from nnft.nn._layers.dense import Dense, is_dense
from nnft.nn._layers.pointwise import Dropout, Pointwise
from nnft.nn._limit.missing_derivatives import with_missing_derivatives
from nnft.nn._limit.plan import InfiniteSequential, pair_needs, plan, signal_of
from nnft.nn._limit.repeated_rows import RepeatedRows
from nnft.nn._limit.separation import may_cancel
from nnft.nn._limit.tile import Shape, Signal
from nnft.nn._protocols.finite import Params
from nnft.nn._protocols.fluctuation import ChannelT, map_channel
from nnft.nn._repeats import Stacked, by_run, find_runs, fold, periods, stack_by_layer, unstacked
from nnft.nn._samplers.kernel_chain import as_kernel_chain
from nnft.nn._settings import sizes
from nnft.sampling import Ensemble
from nnft.sampling._ensemble import Cost

MAX_LAYERS = 20_001
_DEEPEST_NESTING = 32
_LONGEST_NAME, _MOST_SHOWN = 70, 24


class Sequential(Layer, Ensemble):
    """Layers applied in order. Activations may be given as objects, names or functions.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from nnft import nn
        >>> net = nn.Sequential(nn.Dense(16, sigma_w=1.4), "relu", nn.Dense(1))
        >>> params = net.init(jax.random.key(0), 3)
        >>> net.apply(params, np.ones((5, 3))).shape
        (5, 1)
    """

    layers: tuple[Layer, ...]
    all_weights: bool = eqx.field(static=True)
    """Whether draws make every weight, in place of each layer's shortcut."""
    context: Inputs | None
    """The masks and graphs of the inputs at which it is being drawn."""

    channels: int | None = eqx.field(static=True, metadata={"derived": True})
    """The inputs' channels, if it comes from a model that had them along another axis."""

    __getattribute__ = eqx.Module.__getattribute__  # its methods do pass through jit as pytrees

    def __init__(self, *layers: Layer | ActivationLike) -> None:
        flat: list[Layer] = []
        for layer in layers:
            if isinstance(layer, Sequential):
                flat.extend(layer.layers)
            elif isinstance(layer, list | tuple):
                raise InputError("Pass the layers one by one: Sequential(*layers).")
            else:
                flat.append(layer if isinstance(layer, Layer) else Pointwise(layer))
            if len(flat) > MAX_LAYERS:
                break
        self.layers, self.all_weights, self.context = tuple(flat), False, None
        self.channels = None
        if not flat or any(count >= MAX_LAYERS for count, _ in enumerate(_walk(flat))):
            raise InputError(f"A network needs 1 to {MAX_LAYERS:,} layers, branches included.")

    def __check_init__(self) -> None:
        if self.overrides_pass:  # its samplers, kernels and theory all go straight to its layers
            raise InputError(
                f"{type(self).__name__} changes the pass of a Sequential. Put that change in a "
                "layer of its own."
            )

    def __repr__(self) -> str:
        names, parts = list(map(repr, self.layers)), []
        for start, period, repeats in periods(names):
            block = ", ".join(names[start : start + period])
            parts.append(block if repeats == 1 else f"repeat({repeats}, {block})")
        if len(parts) > _MOST_SHOWN:
            parts[_MOST_SHOWN - 4 : -4] = ["…"]
        return f"Sequential({', '.join(parts)})"

    def describe(self, index: int) -> str:
        """How messages name a layer."""
        name = repr(self.layers[index])
        if len(name) > _LONGEST_NAME:
            name = name[:_LONGEST_NAME] + "…)"
        return f"Layer {index} ({name})"

    @property
    def parts(self) -> tuple[Layer, ...]:
        return self.layers

    def walk(self) -> Iterator[Layer]:
        """Every layer, those inside branches too."""
        return _walk(self.layers)

    @property
    def readout(self) -> Dense | None:
        """The last layer, if that is a plain `Dense`."""
        return last if is_dense(last := self.layers[-1]) else None

    @property
    def identity_coefficient(self) -> float:
        return math.prod(layer.identity_coefficient for layer in self.layers)

    # The finite network

    def init(self, key: PRNGKeyArray, shape: int | Shape, dtype: DTypeLike = float) -> list[Params]:
        """Random parameters, one item for each layer. `shape` is that of one input."""
        shapes = self.shapes(sizes("shape", shape, most=10**12))
        _checks.instance("key", key, Array | np.ndarray, "a JAX key, as from jax.random.key(0)")
        size = self.parameter_count(shapes[0]) * jax.dtypes.canonicalize_dtype(dtype).itemsize
        _memory.within_ram("A network with all its weights", size, "Use less width or depth")
        keys = jax.random.split(key, len(self.layers))
        if not _checks.is_traced(keys):
            return [layer.init(keys[i], shapes[i], dtype) for i, layer in enumerate(self.layers)]

        # Each generator takes long to compile, so equal layers share one in a loop.
        def step(before: Array, layer: Layer, key: PRNGKeyArray) -> tuple[Array, Params]:
            shape = before.shape[1:]
            return jnp.zeros((0, *layer.output_shape(shape))), layer.init(key, shape, dtype)

        runs = find_runs(self.layers, shapes)
        _, outputs = fold(step, jnp.zeros((0, *shapes[0])), runs, by_run(keys, runs))
        each = zip(outputs, runs, strict=True)
        return [params for stacked, run in each for params in unstacked(stacked, run)]

    def apply(self, params: list[Params], h: ArrayLike | Inputs) -> Array:
        """The outputs, shape (P, outputs), of the network with these parameters."""
        if not isinstance(params, list | tuple) or len(params) != len(self.layers):
            raise InputError("`params` must be this network's parameters, as from its `init`.")
        inputs = as_inputs(h)
        self.shapes(inputs.shape[1:])
        return self.forward(params, inputs).x

    def forward(self, params: list[Params] | None, inputs: Inputs) -> Inputs:
        for layer, weights in zip(self.layers, params or [None] * len(self.layers), strict=True):
            inputs = layer.forward(weights, inputs)
        return inputs

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one output, given that of one input."""
        return self.shapes(shape)[-1]

    def shapes(self, shape: Shape) -> list[Shape]:
        """The shape of one input before each layer, and after the last."""
        shapes = [shape]
        for index, layer in enumerate(self.layers):
            try:
                shapes.append(layer.output_shape(shapes[-1]))
            except InputError as error:
                raise InputError(f"{self.describe(index)}: {error}") from None
        return shapes

    def parameter_count(self, shape: Shape) -> int:
        """The number of parameters, given the shape of one input."""
        each = zip(self.layers, self.shapes(shape), strict=False)
        return sum(layer.parameter_count(before) for layer, before in each)

    def check_shape(self, name: str, shape: Shape) -> None:
        """Refuse inputs of this shape, sample axis included, unless they fit."""
        # Images given to an MLP would otherwise pass, as so many separate pixels.
        if len(shape) < 2 or not any(layer.spatial for layer in self.walk()):
            check_rows(name, shape)
        if self.channels not in (None, shape[-1]):
            raise InputError(
                f"`{name}` has shape {shape}, but this network takes the model's {self.channels} "
                f"channels last. For PyTorch's images, pass np.moveaxis({name}, 1, -1)."
            )
        self.shapes(shape[1:])

    def checked(self, inputs: Inputs) -> Inputs:
        """The inputs, once their shape and values are known to fit."""
        self.check_shape("x", inputs.shape)
        self.check_data(inputs)
        self.check_job(signal_of(inputs, len(inputs)))
        return inputs

    def check_data(self, inputs: Inputs) -> None:
        self.layers[0].check_data(inputs)

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether an input's outputs have the same distribution in any batch."""
        leaves = (layer for layer in self.walk() if not layer.parts)
        return all(layer.pointwise or isinstance(layer, Dropout) for layer in leaves)

    @property
    def pointwise(self) -> bool:
        return self.context is None and all(layer.pointwise for layer in self.layers)

    @property
    def deterministic(self) -> bool:
        return all(layer.deterministic for layer in self.layers)

    # The ensemble

    def accept(
        self, x: npt.ArrayLike | Inputs, dtype: npt.DTypeLike
    ) -> tuple["Sequential", np.ndarray]:
        inputs = checked_inputs("x", x, dtype)
        self.check_shape("x", inputs.shape)
        self.check_data(inputs)
        bare = inputs.mask is None and inputs.graph is None
        return replaced(self, context=None if bare else inputs.with_values(None)), inputs.x

    def attached(self, x: Array) -> Inputs:
        """Values from `accept`, with their masks and graphs again."""
        return Inputs(x) if self.context is None else self.context.with_values(x)

    def draw(self, key: PRNGKeyArray, x: Array) -> Array:
        return self.sample(key, self.attached(x)).x

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        return self._propagate(key, inputs, len(self.layers))[0]

    def draw_kernel(self, key: PRNGKeyArray, x: Array) -> Array:
        if (readout := self.readout) is None:
            return super().draw_kernel(key, x)
        return readout.covariance(self._propagate(key, self.attached(x), len(self.layers) - 1)[0].x)

    def draw_layer_kernels(self, key: PRNGKeyArray, x: Array) -> Float[Array, "dense P P"]:
        """The empirical kernel G of every Dense layer outside branches, in one draw."""

        def observe(layer: Layer, h: Array) -> Array | None:
            return layer.covariance(h) if is_dense(layer) else None

        if self.readout is None:
            return super().draw_kernel(key, x)
        return stack_by_layer(self._propagate(key, self.attached(x), len(self.layers), observe)[1])

    def draw_profile(self, key: PRNGKeyArray, x: Array) -> Float[Array, "layers PP+1"]:
        """After each layer of one network, h·h′ for all pairs of inputs, then a change's square.

        Both are means over units and positions. The change starts random, with mean square one.
        """

        def step(
            state: tuple[Inputs, Array], layer: Layer, key: PRNGKeyArray
        ) -> tuple[tuple[Inputs, Array], Array]:
            inputs, change = state
            params = layer.init(key, inputs.shape[1:], x.dtype)

            def run(h: Array) -> tuple[Array, Inputs]:
                output = layer.forward(params, inputs.with_values(h))
                return output.x, output

            h, change, inputs = jax.jvp(run, (inputs.x,), (change,), has_aux=True)
            rows = h.reshape(len(h), -1)
            gram = jnp.matmul(rows, rows.T, precision="highest") / rows.shape[1]
            return (inputs, change), jnp.append(gram, (change**2).mean())

        keys = jax.random.split(key, len(self.layers) + 1)
        start = self.attached(x), jax.random.rademacher(keys[-1], x.shape, x.dtype)
        runs = find_runs(self.layers, self.shapes(x.shape[1:]))
        return stack_by_layer(fold(step, start, runs, by_run(keys, runs))[1])

    def _propagate(
        self,
        key: PRNGKeyArray,
        inputs: Inputs,
        stop: int,
        observe: Callable[[Layer, Array], Array | None] = lambda layer, h: None,
    ) -> tuple[Inputs, list[Stacked]]:
        """A draw of the layers before `stop`, and what `observe` makes of the input of each."""

        def step(inputs: Inputs, layer: Layer, key: PRNGKeyArray) -> tuple[Inputs, Array | None]:
            sample = Layer.sample if self.all_weights else type(layer).sample
            return sample(layer, key, inputs), observe(layer, inputs.x)

        runs = find_runs(self.layers[:stop], self.shapes(inputs.shape[1:]))
        return fold(step, inputs, runs, by_run(jax.random.split(key, len(self.layers)), runs))

    @property
    def conditionally_gaussian(self) -> bool:
        return self.readout is not None and self.readout.weights == "gaussian"

    @property
    def method(self) -> str:
        return "weights" if self.all_weights else "function space"

    def explicit(self) -> "Sequential":
        return replaced(self, all_weights=True)

    def prepared(self, x: np.ndarray) -> tuple[Ensemble, np.ndarray]:
        self.check_shape("x", x.shape)
        if self.all_weights or not self.pointwise:
            return self, x
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault((row + 0.0).tobytes(), index) for index, row in enumerate(x)]
        if len(seen) == len(x):
            return as_kernel_chain(self.layers, x) or (self, x)
        kept, places = np.unique(firsts, return_inverse=True)
        distinct, x = self.prepared(x[kept])
        return RepeatedRows(distinct, places), x

    def _sample_sizes(self, points: int, shape: Shape) -> list[int]:
        sizes = []
        for layer, before in zip(self.layers, self.shapes(shape), strict=False):
            weights = layer.parameter_count(before) if self.all_weights else 0
            sizes.append(max(layer.sample_size(points, before), weights))
        return sizes

    def sample_size(self, points: int, shape: Shape) -> int:
        return max(self._sample_sizes(points, shape))

    def cost(self, shape: tuple[int, ...]) -> Cost:
        sizes = self._sample_sizes(shape[0], shape[1:])
        return Cost(max(sizes), sum(sizes) // 2 + 1)

    # The infinitely wide network

    def kernel(self, x1: ArrayLike | Inputs, x2: ArrayLike | Inputs | None = None) -> Kernel:
        """The NNGP and NTK, shape (P1, P2), as a pure function in the precision of the inputs.

        Half-precision inputs give float32. For jit, grad and vmap. `nnft.kernel` is faster on many
        inputs, and checks its result.
        """
        first, second = self._kernel_inputs(x1, x2)
        sets = (first,) if x2 is None else (first, second)
        signal = signal_of(first, sum(map(len, sets)))
        limit, _ = self.infinite(signal._replace(separating=self.needs_separation(*sets)))
        summaries = [limit.summarise(inputs) for inputs in sets]
        tile = limit.between(summaries[0], summaries[-1])
        return with_missing_derivatives(Kernel(tile.nngp, tile.ntk), limit, sets)

    def kernel_diagonal(self, x: ArrayLike | Inputs) -> Kernel:
        """The diagonals of `kernel(x)`, shape (P,), without the rest."""
        inputs, _ = self._kernel_inputs(x, None)
        limit, _ = self.infinite(signal_of(inputs, len(inputs)))
        own, _ = limit.own_kernels(inputs)
        return Kernel(own.nngp[:, 0], own.ntk[:, 0])

    def needs_separation(self, *sets: Inputs) -> bool:
        """Whether these inputs may be so large that their kernel cannot tell them apart."""
        return may_cancel(activations_in(self), self, [inputs.x for inputs in sets])

    def _kernel_inputs(self, x1: object, x2: object) -> tuple[Inputs, Inputs]:
        for phi in activations_in(self):
            refuse_moving_derivatives(phi)
        first = as_inputs(x1)
        second = first if x2 is None else as_inputs(_checks.same_columns("x2", x2, x1))
        self.check_shape("x1", first.shape)
        # Sums of squares overflow half precision, and correlations need more digits than it has.
        dtype = jnp.result_type(first.x.dtype, second.x.dtype, jnp.float32)
        return matched(*(each.with_values(each.x.astype(dtype)) for each in (first, second)))

    def infinite(self, signal: Signal) -> tuple[InfiniteSequential, Signal]:
        return plan(self.layers, signal, self.describe)

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return pair_needs(self.layers, later, masked)[0]

    # Fluctuations

    def channel_map(self, channel: ChannelT) -> ChannelT:
        for index, layer in enumerate(self.layers):
            try:
                channel = map_channel(layer, channel)
            except NoTheoryError as error:
                raise self.blame(index, error) from None
        return channel

    def blame(self, index: int, error: NoTheoryError) -> NoTheoryError:
        """An error with the same reason, which names the layer that it is about."""
        if isinstance(error, _NamedObstacle):
            return _NamedObstacle(f"In the branch of layer {index}: {error}")
        return _NamedObstacle(f"{self.describe(index)} has no theory here: {error}.")


class _NamedObstacle(NoTheoryError):
    """One whose message already names a layer."""


@contextmanager
def suggesting(remedy: str) -> Iterator[None]:
    """End the message of a `NoTheoryError` with what to do instead."""
    try:
        yield
    except NoTheoryError as error:
        raise NoTheoryError(f"{error} {remedy}") from None


def _walk(layers: Iterable[Layer], depth: int = 0) -> Iterator[Layer]:
    # A function, since Equinox flattens a whole module whenever one of its methods is looked up.
    for layer in layers:
        if depth > 2 * _DEEPEST_NESTING:  # a join and its branch are a level each
            raise InputError(f"Branches may be nested at most {_DEEPEST_NESTING} deep.")
        if not isinstance(layer, Sequential):
            yield layer
        yield from _walk(layer.parts, depth + 1)


def repeat(times: int, *layers: Layer | ActivationLike) -> Sequential:
    """`layers` over and over, with new weights each time. Kernels and draws compile them once.

    Examples:
        >>> from nnft import nn
        >>> nn.Sequential(nn.repeat(50, nn.Dense(64), "relu"), nn.Dense(1))
        Sequential(repeat(50, Dense(64), Relu()), Dense(1))
    """
    return Sequential(*[Sequential(*layers)] * _checks.integer("times", times, 1, MAX_LAYERS))


def as_network(net: object) -> Sequential:
    """`net` as a `Sequential`, or an error that says how to build one."""
    if not isinstance(net, Layer):
        raise InputError(
            f"Expected a network, but got {type(net).__name__}. Build one with nn.mlp, "
            "nn.Sequential or nn.from_spec."
        )
    notice_edits(net)
    return net if isinstance(net, Sequential) else Sequential(net)
