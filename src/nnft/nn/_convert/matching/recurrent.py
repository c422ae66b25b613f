"""Recurrent layers, whose weights are laid out as in PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnft.nn._convert.matching.positions import ACROSS_INPUTS, OTHER_AXES
from nnft.nn._convert.matching.rewrites import RESET_BIAS
from nnft.nn._convert.nodes import Built, LayerNode, after, unscaled
from nnft.nn._convert.parameters import Supply
from nnft.nn._convert.values import Node, Term, Unconvertible, constant_along
from nnft.nn._layers.pointwise import Pointwise
from nnft.nn._layers.recurrent import Gru, Lstm, Recurrent

_GATES = {"lstm": [0, 1, 3, 2], "gru": [0, 1, 2], "rnn_tanh": [0], "rnn_relu": [0]}
"""The place in PyTorch's weights of each of a layer's gates."""


@dataclass(eq=False, repr=False)
class Recurred(LayerNode):
    cell: str
    weights: Sequence[np.ndarray]
    """Those of the input and of the state, then any biases of the two. Gates come first."""

    def build(self, supply: Supply) -> Built:
        of_input, of_state = map(supply.centred, self.weights[:2])
        sigma_u, sigma_w = (w.size * math.sqrt(w.probe.shape[2]) for w in (of_input, of_state))
        params = {"input": of_input.probe, "recurrent": of_state.probe}
        biases = [supply.bias(index, sigma_w) for index in self.weights[2:]]
        if len(biases) > 1 and self.cell == "gru":
            raise Unconvertible(RESET_BIAS, self.op)
        if biases:  # their sum is one bias, which learns at the sum of their rates
            params["bias"] = sum(bias.probe for bias in biases) / math.sqrt(len(biases))  # type: ignore[assignment]
        sigma_b = math.hypot(*(bias.size for bias in biases))
        options = sigma_w, sigma_u, sigma_b, bool(biases), supply.parameterization, 1.0
        rate = max(len(biases), 1) if supply.parameterization == "standard" else 1
        width = self.shape[-1]
        if self.cell.startswith("rnn_"):
            return Built(Recurrent(width, self.cell.removeprefix("rnn_"), *options, rate), params)
        return Built((Lstm if self.cell == "lstm" else Gru)(width, *options, rate), params)


def recurred(cell: str, x: Term, weights: Sequence[Term]) -> Term:
    """The states of a cell that reads (P, T, channels)."""
    x = unscaled(x)
    if not constant_along(x.coordinate(0), 1):
        raise Unconvertible(ACROSS_INPUTS)
    if not np.array_equal(x.index, x.source.numbers()):
        raise Unconvertible(OTHER_AXES)
    if any(term.scale != 1 for term in weights):
        raise Unconvertible("its weights are rescaled")
    gates, width = _GATES[cell], weights[1].index.shape[1]
    by_gate = [w.index.reshape(len(gates), width, *w.index.shape[1:])[gates] for w in weights]
    node: Node = Recurred((x.source,), (*x.source.shape[:2], width), cell, by_gate)
    if cell.startswith("rnn_"):
        node = after(node, Pointwise(cell.removeprefix("rnn_")))
    return Term(node, node.numbers())
