"""A graph of signals as nested stacks and joins, and the proof that it computes the model."""

from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft.nn._convert.matching.attention import Heads, Logits
from nnft.nn._convert.matching.formulas import Softmaxed
from nnft.nn._convert.nodes import Built, Join, LayerNode, Plain
from nnft.nn._convert.parameters import Supply
from nnft.nn._convert.values import Node, Unconvertible, meeting
from nnft.nn._inputs import Inputs
from nnft.nn._layer import Layer
from nnft.nn._layers.branches import Residual, Sum
from nnft.nn._layers.norms import Softmax
from nnft.nn._layers.pointwise import Dropout, Scale
from nnft.nn._protocols.finite import Params

_TOLERANCE = 2e-3


class Stage(NamedTuple):
    """A layer of a stack, and the signal that it gives."""

    node: Node
    built: Built


class Assembly:
    """Builds each layer once. Paths that cross would need one twice, which the supply refuses."""

    def __init__(self, output: Node, supply: Supply) -> None:
        self.supply = supply
        self.uses, pending = Counter([output]), [output]
        while pending:
            for parent in pending.pop().parents:
                self.uses[parent] += 1
                pending += [parent] if self.uses[parent] == 1 else []
        self._open: set[Node] = set()

    def stack(self, start: Node | None, end: Node) -> list[Stage]:
        """The layers between two signals. Without a `start`, they begin at the input."""
        nodes = []
        while end is not start and end.dominator is not None:
            nodes.append(end)
            end = end.dominator
        return [Stage(node, self._built(node)) for node in reversed(nodes)]

    def _built(self, node: Node) -> Built:
        if node in self._open and not (isinstance(node, Plain) and node.mask is None):
            cause = "paths cross after it, so the model is no nesting of stacks and branches"
            raise Unconvertible(cause, node.op)
        self._open.add(node)
        if isinstance(node, LayerNode):
            return node.build(self.supply)
        if isinstance(node, Join):
            assert node.dominator is not None
            return self._join(node.kind, node.dominator, self._ends(node))
        if isinstance(node, Softmaxed) and node.axis == len(node.shape) - 1:
            return Built(Softmax())
        if isinstance(node, Heads | Logits):
            raise Unconvertible("it is attention without weights for its output", node.op)
        raise Unconvertible("it is a softmax over other than the channels", node.op)

    def _ends(self, join: Join) -> list[Node]:
        """Its parents. (a + b) + c counts as one sum, since b and c may share their start."""
        ends: list[Node] = []
        for parent in join.parents:
            inner = isinstance(parent, Join) and parent.kind is join.kind is Sum
            if inner and self.uses[parent] == 1 and parent.dominator is join.dominator:
                ends += self._ends(parent)  # type: ignore[arg-type]
            else:
                ends.append(parent)
        return ends

    def _join(self, kind: type[Layer], start: Node, ends: Sequence[Node]) -> Built:
        groups: list[list[Node]] = []
        for end in ends:
            shared = (g for g in groups if kind is Sum and meeting(g[0], end) is not start)
            if (group := next(shared, None)) is None:
                groups.append([end])
            else:
                group.append(end)
        branches = [self._branch(start, group) for group in groups]
        if kind is Sum and len(branches) == 2:
            skip, branch = sorted(branches, key=lambda b: _factor(b) is None)
            if (factor := _factor(skip)) is not None and _factor(branch) is None:
                scale = _factor(branch[-1:])
                branch = branch if scale is None else branch[:-1]
                layers, params = zip(*branch, strict=True)
                residual = Residual(*layers, skip=factor, scale=1.0 if scale is None else scale)
                return Built(residual, [[None], [*params, None]])
        layer = kind(*([built.layer for built in branch] for branch in branches))
        return Built(layer, [[built.params for built in branch] or [None] for branch in branches])

    def _branch(self, start: Node, ends: Sequence[Node]) -> list[Built]:
        fork = reduce(meeting, ends)
        shared = [stage.built for stage in self.stack(start, fork)]
        return shared if len(ends) == 1 else [*shared, self._join(Sum, fork, ends)]


def _factor(branch: Sequence[Built]) -> float | None:
    """The number by which a branch multiplies, if that is all it does."""
    if not branch:
        return 1.0
    layer = branch[0].layer
    is_factor = len(branch) == 1 and isinstance(layer, Scale) and layer.shift is None
    return float(layer.factor) if is_factor else None  # type: ignore[attr-defined]


class _Replay(Layer):
    """Dropout with the mask that the model drew, as its parameter."""

    def apply(self, params: Array, h: Array) -> Array:
        return params * h


def prove(stages: Sequence[Stage], inputs: Inputs, resolution: float) -> None:
    """Run the layers with the model's own weights, and require the model's own values.

    Each layer starts from the model's value, so that rounding cannot grow with depth.
    """
    tolerance, floor = max(_TOLERANCE, 8 * resolution), max(1e-5, 4 * resolution)
    for node, (layer, params) in stages:
        replaying = jax.tree.map(
            lambda part: _Replay() if isinstance(part, Dropout) else part,
            layer,
            is_leaf=lambda part: isinstance(part, Dropout),
        )
        before = np.asarray(inputs.x)
        params = jax.tree.map(partial(np.asarray, dtype=before.dtype), params)
        inputs = _forward(replaying, params, inputs)
        if node.op is None or node.seen is None or not node.seen.scale:
            continue
        wanted = np.array(inputs.x)
        wanted.ravel()[node.seen.index] = node.op.value / node.seen.scale
        real = np.asarray(True if inputs.mask is None else inputs.mask)[..., None]
        error, size = _norm(inputs.x - wanted, real), _norm(wanted, real)
        # A small branch would hide behind its skip connection.
        change = _norm(wanted - layer.skip * before, real) if isinstance(layer, Residual) else size
        if np.isfinite(size) and not error <= tolerance * change + floor * size + 1e-30:
            cause = (
                f"with the model's weights, {layer!r:.60} misses its value by "
                f"{error / max(size, 1e-30):.2g} of that value's size"
            )
            raise Unconvertible(cause, node.op)
        inputs = inputs.with_values(jnp.asarray(wanted))


@eqx.filter_jit
def _forward(layer: Layer, params: Params, inputs: Inputs) -> Inputs:
    return layer.forward(params, inputs)


def _norm(values: np.ndarray | Array, real: np.ndarray) -> float:
    return float(np.linalg.norm(np.where(real, np.asarray(values, float), 0)))
