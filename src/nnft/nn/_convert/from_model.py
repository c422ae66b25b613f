"""A PyTorch, Flax or Equinox stack as a network with the same distribution at initialisation.

The model is run on test signals, and each of its steps is reproduced by a layer of nnft. So nothing
is guessed from class names, and functions that are called in `forward` count too.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnft import _checks
from nnft.adapters.adapter import Adapter, Recording, Settings
from nnft.adapters.batch import Batch
from nnft.adapters.frameworks import adapt
from nnft.adapters.graph import Graph
from nnft.adapters.types import Call
from nnft.errors import InputError, NoTheoryError
from nnft.nn._convert import lookalikes
from nnft.nn._convert.lookalikes import Signals
from nnft.nn._layer import Layer
from nnft.nn._layers.conv import Conv
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.pointwise import Pointwise
from nnft.nn._layers.position_maps import Flatten
from nnft.nn._layers.window import Padding
from nnft.nn._sequential import Sequential

_ROWS, _LARGEST_INPUT = 7, 10**7
_SIZES = (4.0, 0.01)  # large signals show saturation, and small ones a norm's eps
_FAR_SIZE = 300.0  # shows a clip that lies beyond the large signals
_NEGLIGIBLE_OFFSET = 0.005  # of sigma_w, which moves a kernel by about 1%


class _Unconvertible(Exception):
    """The operation with this number has no counterpart, for this cause."""

    def __init__(self, number: int, cause: str) -> None:
        self.number, self.cause = number, cause


def from_model(
    model: object,
    example: Any = None,
    *,
    mode: str = "train",
    parameterization: str = "standard",
    call: Call | None = None,
) -> Sequential:
    """The network of a plain dense or convolutional model, with each layer's measured sigmas.

    Like every network here, it takes its channels last. `NoTheoryError` names any part that has no
    counterpart.

    Args:
        model: As for `models.check`.
        example: A batch, or the shape of one input. A dense stack needs none.
        mode: "train" keeps dropout and batch norm, and "eval" does not.
        parameterization: That of the new layers. With "standard", their NTK is the model's.
        call: `call(model, x)` runs the model, if `model(x)` does not.

    Examples:
        >>> import equinox as eqx
        >>> import jax
        >>> import numpy as np
        >>> from nnft import nn
        >>> model = eqx.nn.MLP(8, 1, width_size=64, depth=2, key=jax.random.key(0))
        >>> nn.from_model(model, np.ones((4, 8))).shapes((8,))
        [(8,), (64,), (64,), (64,), (64,), (1,)]
    """
    settings = Settings(_checks.choice("mode", mode, ("train", "eval")) == "train", 0, call)
    adapter = _running(model, example, settings)
    graph = Graph(adapter.tape)
    if not graph.layers or not adapter.tape.outputs:
        raise NoTheoryError("The model applies no dense or convolutional weight to its input.")
    try:
        return Sequential(*_Conversion(adapter, graph, parameterization).layers())
    except _Unconvertible as error:
        op = graph.ops[error.number]
        earlier = [layer.weight.name for layer in graph.layers if layer.product < error.number]
        place = f"after {earlier[-1]}" if earlier else "before the first layer"
        part = f"`{op.parameters[0]}`" if op.parameters else f"`{op.name}` {place}"
        raise NoTheoryError(
            f"Cannot convert {part}: {error.cause}. Write the network with nnft.nn, or sample the "
            "model itself with models.Factory."
        ) from None


def _running(model: object, example: Any, settings: Settings) -> Adapter:
    """An adapter on random inputs of a shape that the model takes."""

    def on(shape: tuple[int, ...]) -> Adapter:
        x = np.random.default_rng(0).normal(size=(_ROWS, *shape))
        adapter = adapt(model, Batch.of(x), settings)
        _ = adapter.tape
        return adapter

    if example is not None:
        is_shape = isinstance(example, tuple) and all(isinstance(n, int) for n in example)
        if not (is_shape or hasattr(example, "shape")):
            example = _checks.array("example", example)
        shape = example if is_shape else tuple(example.shape[1:])
        if not shape or min(shape) < 1 or math.prod(shape) > _LARGEST_INPUT:
            raise InputError(
                f"`example` must be a batch, or the shape of one input of 1 to {_LARGEST_INPUT:,} "
                f"numbers such as (3, 32, 32), but gives the shape {shape}."
            )
        return on(shape)
    weights = adapt(model, Batch((), 0, None), settings).parameter_shapes.values()
    for length in dict.fromkeys(n for shape in weights if len(shape) == 2 for n in shape):
        try:
            return on((length,))
        except InputError:
            continue
    raise InputError("Give an `example`: a batch, or the shape of one input such as (3, 32, 32).")


class _Conversion:
    """Follows the values that every path from input to output passes through.

    Test signals are recorded at each of them, and layers are chosen that turn one into the next.
    """

    def __init__(self, adapter: Adapter, graph: Graph, parameterization: str) -> None:
        self.adapter, self.graph, self.parameterization = adapter, graph, parameterization
        self.weighted = {layer.product: layer for layer in graph.layers}
        self.path = sorted(graph.cuts(0, adapter.tape.outputs[0]))
        self._check_plain()
        while self.graph.ops[self.path[1]].kind == "move":  # the network starts after these
            del self.path[0]
        self.factors: list[dict[int, float]] = []
        self.recordings = [self._record(size) for size in _SIZES]
        self.far = self._record(_FAR_SIZE)
        self.factors.pop()

    def _check_plain(self) -> None:
        """Refuse a model that is not one chain of trained layers, each used once."""
        for join in self.graph.joins:
            raise _Unconvertible(join.output, "it is a residual sum, and the model no plain stack")
        frozen = self.adapter.tape.frozen
        held = [n for n in self.weighted if frozen.intersection(self._parameters_of(n))]
        if held and len(frozen) < len(self.adapter.parameter_shapes):
            raise _Unconvertible(held[0], "it is frozen, and an NTK here trains every layer")
        seen: set[str] = set()
        for number, op in enumerate(self.graph.ops):
            names = {weight.name for weight in op.weights}
            if names & seen:
                raise _Unconvertible(number, "it is applied more than once")
            seen |= names
        for number, layer in self.weighted.items():
            op = self.graph.ops[number]
            if number not in self.path:
                raise _Unconvertible(number, "other paths run beside it")
            if len(op.weights) > 1:
                raise _Unconvertible(number, "it is attention")
            if not layer.weight.inputs or (op.convolution and not op.convolution.plain):
                raise _Unconvertible(number, "it is grouped, dilated, transposed or reparametrised")

    def _parameters_of(self, product: int) -> list[str]:
        layer = self.weighted[product]
        return list(filter(None, (layer.weight.name, layer.bias)))

    def _record(self, size: float) -> Recording:
        """A pass in which the input and each layer's output are rescaled to this size."""
        rescaled, factors = {self.path[0], *(layer.output for layer in self.graph.layers)}, {}

        def visit(number: int, recording: Recording) -> float:
            if number in rescaled:
                factors[number] = size / (_root_mean_square(recording.value(number)) or size)
            return factors.get(number, 1.0)

        self.factors.append(factors)
        return self.adapter.run(set(self.path), visit)

    def _values(self, number: int) -> Signals:
        return np.array([recording.value(number) for recording in self.recordings], np.float32)

    def layers(self) -> list[Layer]:
        """Try each axis of the input as the channels, and keep the reading that works."""
        batch_axis = self.adapter.batch_axis(self.path[0]) or 0
        x = np.moveaxis(self._values(self.path[0]), 1 + batch_axis, 1)
        failures = []
        for axis in dict.fromkeys((x.ndim - 1, 2)):
            try:
                return list(self._follow(np.moveaxis(x, axis, -1)))
            except _Unconvertible as error:
                failures.append(error)
        raise max(failures, key=lambda error: error.number)

    def _follow(self, h: Signals) -> Iterator[Layer]:
        known = self.path[0]  # the last value that `h` reproduces
        for before, number in itertools.pairwise(self.path):
            if number in self.weighted:
                layers, h = self._weighted(number, h, known, before)
                known = self.weighted[number].output
                yield from layers
            elif number > known:
                found = lookalikes.explain(h, self._values(number))
                if found and self._holds_far_out(found[0], known, number):
                    (layers, h), known = found, number
                    yield from layers
        if known != self.path[-1]:
            raise self._unexplained(known)
        if h.ndim > 3 and len(self.graph.ops[known].shape) == 2:
            yield Flatten()

    def _holds_far_out(self, layers: list[Layer], start: int, end: int) -> bool:
        """Whether an activation, or none, also gives the step's values for huge signals."""
        before, after = (np.asarray(self.far.value(n), np.float32).ravel() for n in (start, end))
        if before.size != after.size or not all(isinstance(layer, Pointwise) for layer in layers):
            return True
        made = np.asarray(layers[0].apply(None, jnp.asarray(before))) if layers else before
        gap = np.linalg.norm(np.sort(made) - np.sort(after))  # sorted, as axes may have moved
        return not gap > lookalikes.TOLERANCE * np.linalg.norm(after)

    def _unexplained(self, known: int) -> _Unconvertible:
        number = self.path[self.path.index(known) + 1]
        return _Unconvertible(number, "no layer of nnft does the same")

    def _weighted(
        self, product: int, h: Signals, known: int, before: int
    ) -> tuple[list[Layer], Signals]:
        """The layers that reproduce one product with a weight, and their output."""
        layer, op = self.weighted[product], self.graph.ops[product]
        weight = layer.weight
        outputs, inputs, taps = weight.sizes
        order = weight.outputs + weight.taps + weight.inputs
        matrix = self.adapter.read(weight.name).transpose(order).reshape(outputs, -1)
        bias = self.adapter.read(layer.bias).ravel() if layer.bias else np.zeros(1, np.float32)
        sigma_w = _root_mean_square(matrix) * math.sqrt(inputs * taps)
        sigmas = {
            "sigma_w": sigma_w,
            "sigma_b": _root_mean_square(bias),
            "parameterization": self.parameterization,
            # With the sigmas outside, a bias of σb = 0 is as good as none.
            "bias": bool(layer.bias) or self.parameterization == "ntk",
        }
        if _has_mean(matrix):
            raise _Unconvertible(product, "its entries have a mean, so they are no centred draw")
        # The output's second moment is all that a mean in the last bias changes.
        offset = abs(bias.mean()) > _NEGLIGIBLE_OFFSET * sigma_w
        if offset and _has_mean(bias) and layer.output != self.path[-1]:
            cause = f"its bias has a mean of {bias.mean():.2g}, and biases here are centred"
            raise _Unconvertible(product, cause)

        options: list[tuple[list[Layer], Signals]] = []
        kernel = [weight.shape[axis] for axis in weight.taps]
        if op.convolution and h.shape[-1] == inputs and h.ndim == len(kernel) + 3:
            strides = op.convolution.strides
            for padding in self._paddings(op.convolution.padding, h, known, before):
                options.append(([Conv(outputs, kernel, strides, padding, **sigmas)], h))  # type: ignore[arg-type]
        elif not op.convolution:
            dense = Dense(outputs, **sigmas)
            if h.shape[-1] == inputs and h.ndim <= len(op.shape) + 1:
                options.append(([dense], h))
            elif math.prod(h.shape[2:]) == inputs:
                flat = [np.moveaxis(h, -1, axis).reshape(2, _ROWS, -1) for axis in (2, -1)]
                options += [([Flatten(), dense], signals) for signals in flat]
        wanted = self._values(layer.output)
        for layers, signals in options:
            factors = np.array([found[layer.output] for found in self.factors], np.float32)
            z = lookalikes.with_weights(layers[-1], matrix, bias, signals)
            if z is not None:
                error, aligned = lookalikes.align((z.T * factors).T, wanted)
                if error < lookalikes.TOLERANCE:
                    return layers, aligned
        if known != before:
            raise self._unexplained(known)
        raise _Unconvertible(product, "it acts along other axes than the layers before it")

    def _paddings(
        self, own: Sequence[Sequence[int]], h: Signals, known: int, before: int
    ) -> Iterator[Padding]:
        """The convolution's own padding or, if a step of its own added some, what that may be."""
        if known == before:
            yield own
            return
        yield "circular"
        yield "same"
        for margin in range(1, 8):
            grown = math.prod(n + 2 * margin for n in h.shape[2:-1]) * _ROWS * h.shape[-1]
            if grown == self.graph.ops[before].size:
                yield [(low + margin, high + margin) for low, high in own]


def _has_mean(array: np.ndarray) -> bool:
    """Whether the entries are one constant, or their mean is six errors from zero."""
    constant = array.size > 1 and array.any() and not np.ptp(array)
    return constant or abs(array.mean()) * math.sqrt(array.size) > 6 * _root_mean_square(array)


def _root_mean_square(array: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(array, dtype=float)))
