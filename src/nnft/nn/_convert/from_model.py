"""A PyTorch, Flax or Equinox model as a network with the same distribution at initialisation.

An adapter reads one forward pass as a graph of operations. The `Matcher` turns that into a graph
of layers, the `Assembly` nests these, and `prove` runs them with the model's own weights.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnft import _checks, _memory
from nnft._pytrees import replaced
from nnft.adapters.adapter import Adapter, Settings
from nnft.adapters.batch import to_numpy
from nnft.adapters.operations import Operation
from nnft.adapters.types import Call, Data, Model
from nnft.errors import InputError, NnftWarning, NoTheoryError
from nnft.nn._convert import probe
from nnft.nn._convert.assembly import Assembly, prove
from nnft.nn._convert.matching.matcher import Matcher
from nnft.nn._convert.matching.rewrites import rewritten
from nnft.nn._convert.nodes import Linear, LookedUp, after, unscaled
from nnft.nn._convert.parameters import Parameters, Supply
from nnft.nn._convert.values import Node, Term, Unconvertible
from nnft.nn._inputs import Inputs
from nnft.nn._layer import Layer
from nnft.nn._layers.attention import Attention
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.parameters import checked_parameterization
from nnft.nn._layers.per_channel.gain import Gain
from nnft.nn._layers.pointwise import Scale
from nnft.nn._layers.position_maps import Flatten
from nnft.nn._layers.tokens.positions import FlattenPositions
from nnft.nn._sequential import Sequential

_BYTES_PER_PARAMETER = 28  # copies of its value, and its number as it is moved
_MOST_PARAMETERS = 2**31 - 1
_UNIT_TOLERANCE = 6e-4


class Conversion(NamedTuple):
    """A network, with what a caller needs to know beside it."""

    net: Sequential
    arrangement: np.ndarray
    """For each entry of one input of the network, its number in one input of the model."""
    notes: list[str]

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """A batch of the model, as the network takes it."""
        return x.reshape(len(x), -1)[:, self.arrangement]


class _Options(NamedTuple):
    parameterization: str
    trained: bool
    gains: bool


def from_model(
    model: Model,
    example: Data = None,
    *,
    mode: str | None = None,
    parameterization: str = "standard",
    call: Call | None = None,
    trained: bool = False,
    gains: bool = False,
) -> Sequential:
    """The network that a model's operations spell, with the sigmas of the model's own weights.

    Like every network here, it takes its channels last. It is returned only if it gives the model's
    values when it is given the model's weights. `NoTheoryError` names any part that has no
    counterpart.

    Args:
        model: As for `models.check`, or a JAX function with its parameters, `(apply, params)`.
        example: A batch, of token ids if the model takes those, or the shape of one input. A dense
            stack needs none.
        mode: "train" keeps dropout and batch norm, and "eval" does not. By default it is "train",
            unless the model has noise that no layer has, such as stochastic depth, and no batch
            norm. A warning then says so.
        parameterization: That of the new layers. With "standard", their NTK is the model's.
        call: `call(model, x)` runs the model, if `model(x)` does not.
        trained: Accept weights that are no centred draws, and keep only their size.
        gains: Whether a plain stack keeps the trained gains of its norms, which the recursions of
            `nnft.theory` do not take. Models with branches or attention always keep them.

    Examples:
        >>> import equinox as eqx
        >>> import jax
        >>> import numpy as np
        >>> from nnft import nn
        >>> model = eqx.nn.MLP(8, 1, width_size=64, depth=2, key=jax.random.key(0))
        >>> nn.from_model(model, np.ones((4, 8))).shapes((8,))
        [(8,), (64,), (64,), (64,), (64,), (1,)]
    """
    found = convert(model, example, mode, parameterization, call, trained, gains)
    for note in found.notes:
        warnings.warn(note, NnftWarning, stacklevel=2)
    return found.net


def convert(
    model: Model,
    example: Data = None,
    mode: str | None = None,
    parameterization: str = "standard",
    call: Call | None = None,
    trained: bool = False,
    gains: bool = False,
) -> Conversion:
    """`from_model`, with its warnings as notes."""
    options = _Options(
        checked_parameterization(parameterization),
        _checks.flag("trained", trained),
        _checks.flag("gains", gains),
    )
    adapter = probe.running(model, example, Settings.of("train" if mode is None else mode, call, 0))
    _check_size(adapter.parameter_count)
    frozen = adapter.tape.frozen
    fixed = frozenset() if len(frozen) == len(adapter.parameter_shapes) else frozen
    notes: list[str] = []
    while True:
        whole_pass = adapter.operations(probe.varied(adapter, fixed), fixed)
        ops = rewritten(whole_pass.output)
        try:
            found = _converted(adapter, ops, whole_pass.resolution, options)
            return found._replace(notes=notes + found.notes)
        except Unconvertible as error:
            said = f"{_place(error, ops)}: {error.cause}"
            if error.holdable and error.parameter and error.parameter not in fixed:
                fixed |= {error.parameter}
                notes.append(f"{said}. It is held at its value, and has no share in the NTK.")
            elif error.random and mode is None and not adapter.tape.batch_norm:
                mode, notes = "eval", [*notes, f"Converted in eval mode, because of {said}."]
                adapter = type(adapter)(
                    model, adapter.batch, adapter.settings._replace(training=False)
                )
            else:
                remedy = "Write the network with nnft.nn, or sample the model with models.Factory."
                if error.random and adapter.settings.training:
                    remedy = 'Turn that off in the model, or pass mode="eval".'
                raise NoTheoryError(f"Cannot convert {said}. {remedy}") from None


def _check_size(count: int) -> None:
    remedy = "Build the model with fewer or narrower layers"
    _memory.within_ram("Converting this model", count * _BYTES_PER_PARAMETER, remedy)
    if count > _MOST_PARAMETERS:
        raise InputError(f"A model may have at most {_MOST_PARAMETERS:,} parameters. {remedy}.")


def _place(error: Unconvertible, ops: Sequence[Operation]) -> str:
    """A parameter's name, or an operation with its module and the weights before it."""
    op = error.op
    if error.parameter or op is None:
        return f"`{error.parameter}`" if error.parameter else "the model"
    earlier = [
        each.name
        for each in ops[: ops.index(op)]
        if each.kind == "parameter" and each.value.ndim > 1
    ]
    place = f"after {earlier[-1]}" if earlier else "before the first layer"
    return f"`{op.name}` {place}" + (f", in the module `{op.module}`" if op.module else "")


def _converted(
    adapter: Adapter, ops: Sequence[Operation], resolution: float, options: _Options
) -> Conversion:
    weights = [op for op in ops if op.kind == "parameter"]
    if not weights or not any(op.kind == "input" for op in ops):
        raise NoTheoryError("The model applies no dense or convolutional weight to its input.")
    parameters = Parameters(weights, adapter.read)
    x = to_numpy(adapter.batch.first)
    output, arrangement = _matched(ops, parameters, adapter.batch.mask, x, options.trained)
    node, notes = _without_tied_head(output, parameters)
    if isinstance(node, Linear):
        node.last = True
    if node.positions and not notes and len(node.shape) > output.index.ndim >= 2:
        node = after(node, Flatten() if output.index.ndim == 2 else FlattenPositions())

    stages = Assembly(node, Supply(parameters, "standard", options.trained)).stack(None, node)
    given = next(op for op in ops if op.kind == "input").value
    values = given.ravel()[arrangement].astype(np.result_type(weights[0].value, np.float32))
    mask = adapter.batch.mask
    prove(
        stages,
        Inputs(values, mask if mask is not None and mask.shape == values.shape[:-1] else None),
        resolution,
    )
    if options.parameterization != "standard":
        supply = Supply(parameters, options.parameterization, options.trained)
        stages = Assembly(node, supply).stack(None, node)
    layers = [stage.built.layer for stage in stages]
    if isinstance(layers[-1], Flatten) and node.parents[0].shape[-1] == node.shape[-1]:
        layers = _flattened_early(layers)
    is_stack = not any(layer.parts or isinstance(layer, Attention) for layer in layers)
    if is_stack and not options.gains:
        layers = [layer for layer in layers if not _is_unit_factor(layer)] or layers
    net = Sequential(*layers)
    if np.any(np.diff(arrangement.ravel()) < 0):  # the model's own batch would be misread
        net = replaced(net, channels=arrangement.shape[-1])
    return Conversion(net, arrangement[0], notes)


def _matched(
    ops: Sequence[Operation],
    parameters: Parameters,
    mask: np.ndarray | None,
    x: np.ndarray,
    trained: bool,
) -> tuple[Term, np.ndarray]:
    """The output as a signal, for the first arrangement of the input that the layers fit."""
    failures = []
    for arrangement in probe.arrangements(ops, tokens=x.dtype.kind != "f"):
        index = np.argsort(arrangement, None).astype(np.int32).reshape(x.shape)
        start = Term(Node((), arrangement.shape), index)
        try:
            with np.errstate(all="ignore"):
                return unscaled(Matcher(parameters, mask, trained).output(ops, start)), arrangement
        except Unconvertible as error:
            failures.append(error)
    raise max(failures, key=lambda error: ops.index(error.op) if error.op else 0)


def _without_tied_head(output: Term, parameters: Parameters) -> tuple[Node, list[str]]:
    head = first = output.source
    while first.depth > 1:
        first = first.dominator  # type: ignore[assignment]
    if not (isinstance(head, Linear) and isinstance(first, LookedUp)):
        return head, []
    if (name := parameters.name(head.matrix)) != parameters.name(first.table):
        return head, []
    return head.parents[0], [
        f"The output head is tied to `{name}`, so it is not independent of the embedding. The "
        "network ends before it, at the last hidden state."
    ]


def _flattened_early(layers: list[Layer]) -> list[Layer]:
    """A single position is flattened before the dense layers, so that a readout comes last."""
    place = last = len(layers) - 1
    for index in reversed(range(last)):
        if any(part.spatial for part in Sequential(layers[index]).walk()):
            break
        place = index if isinstance(layers[index], Dense) else place
    return [*layers[:place], layers[last], *layers[place:last]]


def _is_unit_factor(layer: Layer) -> bool:
    """Whether it starts as the identity, up to the eps of a batch norm in eval mode.

    The share of such a gain in the NTK does not grow with the width, as that of weights does.
    """
    if isinstance(layer, Scale) and layer.shift is None:
        return abs(float(layer.factor) - 1) < _UNIT_TOLERANCE
    return isinstance(layer, Gain) and abs(float(layer.gain) - 1) < _UNIT_TOLERANCE
