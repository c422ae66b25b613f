"""Follows a model's operations, and says of each value which signal of which layers it is."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnft.adapters.operations import Operation
from nnft.nn._convert.matching import attention, formulas, positions, weighted
from nnft.nn._convert.matching.formulas import NO_LAYER, Formula, named, root_of
from nnft.nn._convert.matching.recurrent import recurred
from nnft.nn._convert.nodes import Join, Plain, unscaled
from nnft.nn._convert.parameters import Parameters
from nnft.nn._convert.values import (
    HOLE,
    WEIGHTS,
    Mix,
    Term,
    Unconvertible,
    compact,
    rearranged,
    rounded,
)
from nnft.nn._layers.branches import Product, Sum
from nnft.nn._layers.pointwise import Dropout

_FIXED_TABLE = (
    "it applies constants that differ from unit to unit, such as a fixed table of positions, a "
    "mask or a norm's running statistics"
)
_FROZEN = "it is frozen, and an NTK here trains every layer"
_LEAST_TELLING_MASK = 64


class Matcher:
    """Has a method for each kind of operation, which gives its value from those of its inputs."""

    def __init__(self, parameters: Parameters, padding: np.ndarray | None, trained: bool) -> None:
        self.parameters, self.padding, self.trained = parameters, padding, trained
        self.values: dict[Operation, Mix] = {}
        self._masks: set[bytes] = set()

    def output(self, ops: Sequence[Operation], start: Term) -> Term:
        """The last value, given the input as a signal. All before it that it needs are in `ops`."""
        last_use = {each: op for op in ops for each in op.inputs}
        op = ops[-1]
        try:
            for op in ops:
                if op.kind == "input":
                    self._note(op, start)
                elif not op.is_fixed:
                    self._note(op, getattr(self, f"_{op.kind}")(op))
                for each in op.inputs:
                    if last_use[each] is op:
                        self.values.pop(each, None)
            self._note(op, found := self._signal(op))
            positions.check_order(found)
            return found
        except Unconvertible as error:
            error.op = error.op or op
            raise

    def _note(self, op: Operation, value: Term | Mix) -> None:
        mix = self.values[op] = Mix.of(value) if isinstance(value, Term) else value
        term, node = mix.terms[0], mix.terms[0].source
        if (
            node.op is None
            and node is not WEIGHTS
            and term.index.size == node.size
            and mix.is_plain
        ):
            node.op, node.seen = op, term

    def _settled(self, mix: Mix) -> Term:
        """A value as all units of a signal or a formula, times one number."""
        term, node = mix.terms[0], mix.terms[0].source
        if node is WEIGHTS:
            raise self._reparametrised(mix)
        if isinstance(node, attention.Logits) and node.visible is None:
            return attention.masked(mix)
        if len(mix.terms) > 1 or term.index.min() == HOLE:
            raise Unconvertible("its input is padded or rotated, which only some layers undo")
        if term.factor.ndim and (pool := positions.without_padding_count(term)):
            term = pool
        if term.factor.ndim or mix.offset.ndim:
            raise Unconvertible(_FIXED_TABLE)
        term = positions.whole(term)
        return formulas.applied("add", [term, float(mix.offset)]) if mix.offset else term

    def _reparametrised(self, weights: Mix) -> Unconvertible:
        name = self.parameters.name(weights.terms[0].index.max(keepdims=True))
        return Unconvertible("it is masked or otherwise reparametrised", parameter=name)

    def _signal(self, op: Operation) -> Term:
        """A value as all units of the output of layers, times one number."""
        if op.is_fixed:
            raise Unconvertible("it does not depend on the input")
        return named(self._settled(self.values[op]))

    def _weights(self, op: Operation) -> Term:
        if op.is_fixed:
            raise Unconvertible(
                _FROZEN if op.frozen else "its weights are constants", None, op.frozen
            )
        if not self.values[op].is_weights:
            raise Unconvertible("its weights depend on the input")
        if not self.values[op].is_plain:
            raise self._reparametrised(self.values[op])
        return self.values[op].terms[0]

    def _is_weights(self, op: Operation) -> bool:
        return op in self.values and self.values[op].is_weights

    def _parameter(self, op: Operation) -> Term:
        return self.parameters.term(op)

    def _unknown(self, op: Operation) -> Term:
        mixes = [self.values[each] for each in op.inputs if not each.is_fixed]
        if "cause" not in op.settings and all(mix.is_weights for mix in mixes):
            raise self._reparametrised(mixes[0])
        raise Unconvertible(op.settings.get("cause", NO_LAYER))

    def _move(self, op: Operation) -> Term | Mix:
        if any(each.kind == "random" for each in op.inputs):
            raise Unconvertible("it joins the signal with noise", random=True)
        operands = [self.values.get(each) for each in op.inputs]
        if len({source for mix in operands if mix for source in mix.sources}) > 1:
            operands = [
                mix if mix is None or mix.is_weights or mix.is_plain else Mix.of(self._settled(mix))
                for mix in operands
            ]
        mix = rearranged(op, operands)
        return positions.concatenated(mix) if len(mix.sources) > 1 else mix

    def _reduce(self, op: Operation) -> Term:
        term = self._settled(self.values[op.inputs[0]])
        return formulas.reduced(op.settings["function"], term, op.settings["axes"], op.value.shape)

    def _softmax(self, op: Operation) -> Term:
        term = unscaled(self._signal(op.inputs[0]))
        axes = formulas.axes_along(term, (op.settings["axis"],))
        if len(axes) != 1:
            raise Unconvertible("it is a softmax over several axes, or a single unit")
        return term.on(formulas.softmaxed(term.source, axes[0]))

    def _pool(self, op: Operation) -> Term:
        function, geometry = op.settings["function"], op.settings["geometry"]
        return positions.pooled(function, self._signal(op.inputs[0]), geometry, op.value.shape)

    def _convolution(self, op: Operation) -> Term:
        x, weights = op.inputs[0], self._weights(op.inputs[1])
        mix = self.values[x] if x in self.values else Mix.of(self._signal(x))
        if mix.is_weights or mix.terms[0].index.min() != HOLE:
            mix = Mix.of(self._settled(mix))
        try:
            return weighted.convolved(mix, weights, op.settings["geometry"], op.settings["groups"])
        except Unconvertible as error:
            error.parameter = None if error.op else self.parameters.name(weights.index)
            raise

    def _lookup(self, op: Operation) -> Term:
        table, ids = self._weights(op.inputs[0]), self._settled(self.values[op.inputs[1]])
        return weighted.looked_up(table, ids, op.settings["padding"])

    def _recurrent(self, op: Operation) -> Term:
        weights = [self._weights(each) for each in op.inputs[1:]]
        return recurred(op.settings["cell"], self._signal(op.inputs[0]), weights)

    def _product(self, op: Operation) -> Term:
        """(B, M, K) times (B, K, N). With the signal on the right, it is found transposed."""
        left, right = op.inputs
        is_signal = [not (each.is_fixed or self._is_weights(each)) for each in op.inputs]
        if all(is_signal):
            return self._attention(left, right)
        if not any(is_signal):
            return self._unknown(op)
        flipped = is_signal[1]
        other, h = (left, self._signal(right)) if flipped else (right, self._signal(left))
        h = _swapped(h, flipped)
        if other.kind == "constant" and not other.frozen:
            matrices = other.value.mT if flipped else other.value
            if np.all(matrices == matrices[0]):
                return _swapped(positions.mapped(h, matrices[0]), flipped)
        weights = _swapped(self._weights(other), flipped)
        try:
            if len(weights.index) > 1 and np.any(weights.index != weights.index[0]):
                raise Unconvertible("it has other weights for each head, position or expert")
            return _swapped(weighted.dense(h, weights._replace(index=weights.index[0])), flipped)
        except Unconvertible as error:
            error.parameter = self.parameters.name(weights.index)
            raise

    def _attention(self, left: Operation, right: Operation) -> Term:
        for flipped, (first, second) in (False, (left, right)), (True, (right, left)):
            root = root_of(self.values[first].terms[0].source)
            if isinstance(root, attention.Logits) or attention.is_attention_weights(root):
                weights, values = self._signal(first), self.values[second]
                if not attention.is_attention_weights(weights.source):
                    raise Unconvertible("its attention weights are not the softmax of the logits")
                values = attention.transposed(values) if flipped else values
                return _swapped(attention.attended(_swapped(weights, flipped), values), flipped)
        return attention.logits(self.values[left], self.values[right], self.padding)

    def _elementwise(self, op: Operation) -> Term | Mix:
        function, shape = op.settings["function"], op.value.shape
        if random := [each for each in op.inputs if each.kind == "random"]:
            return self._dropout(op, random[0])
        operands = [
            each.value if each.is_fixed else self.values[each].broadcast(shape)
            for each in op.inputs
        ]
        if function == "stop_gradient":
            node = self.values[op.inputs[0]].terms[0].source
            while isinstance(node, Formula) and node.function == "maximum":
                node = node.parents[0]
            if isinstance(node, Formula) and node.function == "max":  # a softmax does not mind
                return self.values[op.inputs[0]]
            raise Unconvertible("it cuts the gradient off or replaces it, which changes the NTK")
        return self._combined(function, operands, op.name)

    def _combined(self, function: str, operands: list[Mix | np.ndarray], name: str) -> Term | Mix:
        if (linear := _with_constant(function, operands)) is not None:
            return linear
        mixes = [operand for operand in operands if isinstance(operand, Mix)]
        if function in ("add", "sub") and len(mixes) == 2:
            a, b = mixes[0], mixes[1].times(np.asarray(-1.0 if function == "sub" else 1.0))
            rotary = all(any(term.factor.ndim for term in mix.terms) for mix in mixes)
            if a.sources == b.sources and (a.is_weights or rotary):
                return Mix(a.terms + b.terms, a.offset).plus(b.offset)
            if a.is_weights or b.is_weights:
                return self._shifted(*((b, a) if a.is_weights else (a, b)))
            function, operands = "add", [a, b]
        if function == "mul" and mixes[0].is_weights != mixes[1].is_weights:
            h, gain = mixes[::-1] if mixes[0].is_weights else mixes
            return weighted.gained(named(self._settled(h)), gain, self.parameters, "prelu" in name)
        settled: list[Term | float] = []
        for operand in operands:
            if not isinstance(operand, Mix) and compact(operand).ndim:
                raise Unconvertible(_FIXED_TABLE)
            settled.append(
                self._settled(operand) if isinstance(operand, Mix) else float(compact(operand))
            )
        terms = [each for each in settled if isinstance(each, Term)]
        if len({root_of(term.source) for term in terms}) == 1:
            return formulas.applied(function, settled)
        if function not in ("add", "mul"):
            raise Unconvertible("it combines different signals, and is no sum or product")
        return _joined(Sum if function == "add" else Product, [*map(named, terms)])

    def _shifted(self, mix: Mix, added: Mix) -> Mix:
        def shifted(h: Term, term: Term) -> Term:
            return weighted.shifted(h, term, self.parameters, self.trained)

        return Mix.of(reduce(shifted, added.terms, named(self._settled(mix)))).plus(added.offset)

    def _dropout(self, op: Operation, random: Operation) -> Term:
        function, draw = op.settings["function"], random.settings["draw"]
        others = [each for each in op.inputs if each is not random]
        signal = next(each for each in others if not each.is_fixed)
        mask = np.broadcast_to(random.value, op.value.shape)
        if function == "where" and all(each is signal or not each.value.any() for each in others):
            mask = (mask != 0) == (signal is op.inputs[1])
        elif function != "mul" or draw is None:
            raise Unconvertible("it is noise other than dropout", random=True)
        if self._is_weights(signal):
            raise Unconvertible("it drops weights", random=True)
        h = self._signal(signal)
        if attention.is_attention_weights(h.source):
            raise Unconvertible("it is dropout of the attention weights", random=True)
        kept = mask != 0
        if draw is None or not draw.outcomes.size == mask.size == h.index.size == h.source.size:
            cause = "it drops whole channels, positions or branches, as in stochastic depth"
            raise Unconvertible(cause, random=True)
        if mask.size >= _LEAST_TELLING_MASK and 0.2 < kept.mean() < 0.95:
            if draw.outcomes.tobytes() in self._masks:
                raise Unconvertible("it uses the mask of another dropout again", random=True)
            self._masks.add(draw.outcomes.tobytes())
        keep = draw.probability if kept.sum() == draw.outcomes.sum() else 1 - draw.probability
        by_unit = np.zeros(h.source.shape, np.float32)
        by_unit.ravel()[h.index] = kept / keep
        node = Plain((h.source,), h.source.shape, Dropout(rounded(1 - keep)), by_unit)
        return h.on(node, h.scale * keep * (float(mask.max()) if kept.any() else 1 / keep))


def _with_constant(function: str, operands: list[Mix | np.ndarray]) -> Mix | None:
    """The result, if it is linear in its one operand that is no constant."""
    places = [place for place, operand in enumerate(operands) if isinstance(operand, Mix)]
    if len(places) > 1:
        return None
    mix, minus = operands[places[0]], np.asarray(-1.0)
    assert isinstance(mix, Mix)
    constants = [compact(operand) for operand in operands if not isinstance(operand, Mix)]
    match function, places[0]:
        case "neg", _:
            return mix.times(minus)
        case "add", _:
            return mix.plus(constants[0])
        case "sub", 0:
            return mix.plus(-constants[0])
        case "sub", 1:
            return mix.times(minus).plus(constants[0])
        case "mul", _:
            return mix.times(constants[0])
        case "div", 0 if constants[0].all():
            return mix.times(1 / constants[0])
        case "where", 1 | 2:
            kept = (constants[0] != 0) == (places[0] == 1)
            return mix.times(kept).plus(np.where(kept, 0, constants[1]))
    return None


def _joined(kind: type[Sum] | type[Product], terms: Sequence[Term]) -> Term:
    a, b = terms
    if a.source.shape != b.source.shape or not np.array_equal(a.index, b.index):
        raise Unconvertible("it combines signals of different shapes, or their units out of order")
    if kind is Product:
        return a.on(Join((a.source, b.source), a.source.shape, kind), a.scale * b.scale)
    return a.on(Join((unscaled(a).source, unscaled(b).source), a.source.shape, kind), 1.0)


def _swapped(term: Term, flipped: bool) -> Term:
    return term._replace(index=term.index.mT) if flipped else term
