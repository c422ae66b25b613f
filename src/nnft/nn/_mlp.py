"""Recognising a multilayer perceptron, however it is spelt."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from nnft._pytrees import replaced
from nnft.activations import Activation
from nnft.activations._kinds.builtin import Linear
from nnft.errors import NoTheoryError
from nnft.nn._layer import Layer
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.pointwise import Pointwise
from nnft.nn._protocols.fluctuation import map_channel

_NOT_AN_MLP = (
    "this call needs Dense layers first and last, with at most one activation between any two"
)


class HiddenLayer(NamedTuple):
    """One hidden layer: `width` units pass through `activation` into a Dense with these sigmas."""

    width: int
    activation: Activation
    sigma_w: float
    sigma_b: float


class Mlp(NamedTuple):
    """Dense layers with one activation between any two. Scales are folded into their sigmas."""

    dense: list[Dense]
    hidden: list[HiddenLayer]
    """Item i lies between `dense[i]` and `dense[i + 1]`."""
    rescaled: bool
    """Whether a scale was folded in, so that some sigmas differ from those written."""

    @property
    def first(self) -> Dense:
        return self.dense[0]

    @property
    def gaussian(self) -> bool:
        """Whether all weights are Gaussian."""
        return all(layer.weights == "gaussian" for layer in self.dense)

    @property
    def widths(self) -> np.ndarray:
        return np.array([layer.width for layer in self.hidden])

    @property
    def gains(self) -> np.ndarray:
        """σw/√width of the Dense layer that each hidden layer feeds."""
        return np.array([layer.sigma_w for layer in self.hidden]) / np.sqrt(self.widths)

    @property
    def offsets(self) -> np.ndarray:
        """σb of the Dense layer that each hidden layer feeds."""
        return np.array([layer.sigma_b for layer in self.hidden])


class MlpChannel(NamedTuple):
    """A `Channel` that records its Dense layers, and refuses whatever no MLP does."""

    last: Dense | None = None
    """The latest Dense layer, or None at the data."""
    before: "MlpChannel | None" = None
    """The channel that `last` read."""
    activation: Activation | None = None
    """The one applied since `last`."""
    factor: float = 1.0
    """The scale since that activation or the data, which the next Dense layer takes up."""
    rescaled: bool = False

    def dense(self, layer: Dense) -> "MlpChannel":
        if self.factor != 1:
            layer = replaced(layer, sigma_w=self.factor * layer.sigma_w)
        return MlpChannel(layer, self, rescaled=self.rescaled)

    def activated(self, activation: Activation) -> "MlpChannel":
        if self.last is None or self.activation is not None:
            raise NoTheoryError(_NOT_AN_MLP)
        return MlpChannel(self.last, self.before, activation, rescaled=self.rescaled)

    def scaled(self, factor: float) -> "MlpChannel":
        factor = abs(float(factor))  # weights and biases are symmetric, so they absorb a sign
        if factor == 1:
            return self
        if self.last is None or self.activation is not None:
            return self._replace(factor=self.factor * factor, rescaled=True)
        sigma_w, sigma_b = factor * self.last.sigma_w, factor * self.last.sigma_b
        last = replaced(self.last, sigma_w=sigma_w, sigma_b=sigma_b)
        return self._replace(last=last, rescaled=True)

    def normalised(self, eps: float, *, centred: bool) -> "MlpChannel":
        raise NoTheoryError(_NOT_AN_MLP)

    def plus(self, other: "MlpChannel") -> "MlpChannel":
        raise NoTheoryError(_NOT_AN_MLP)

    def as_mlp(self) -> Mlp:
        """The network whose output this is."""
        if self.last is None or self.activation is not None:
            raise NoTheoryError(_NOT_AN_MLP)
        dense, hidden, linear = [self.last], [], Linear()
        read = self.before
        while read is not None and read.last is not None:
            sigma_w, sigma_b = float(dense[-1].sigma_w), float(dense[-1].sigma_b)
            hidden.append(HiddenLayer(read.last.width, read.activation or linear, sigma_w, sigma_b))
            dense.append(read.last)
            read = read.before
        return Mlp(dense[::-1], hidden[::-1], self.rescaled)


def as_mlp(layers: Sequence[Layer]) -> Mlp | None:
    """The MLP that these layers amount to, if any."""
    try:
        return reduce(lambda h, layer: map_channel(layer, h), layers, MlpChannel()).as_mlp()
    except NoTheoryError:
        return None


def as_plain_mlp(layers: Sequence[Layer]) -> Mlp | None:
    """The same, only for Gaussian Dense layers and activations in turn, with a hidden layer.

    The fast samplers ask this much, since they stand in for each layer's own `sample`.
    """
    if [type(layer) for layer in layers] != [Dense, Pointwise] * (len(layers) // 2) + [Dense]:
        return None
    mlp = as_mlp(layers)
    return mlp if mlp is not None and mlp.hidden and mlp.gaussian else None
