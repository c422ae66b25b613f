"""The signals that layers give, each of which can build its layer."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnft.adapters.operations import Geometry
from nnft.nn._convert.parameters import Supply
from nnft.nn._convert.values import Node, Term, rounded
from nnft.nn._layer import Layer
from nnft.nn._layers.conv import Conv
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.per_channel.depthwise import DepthwiseConv
from nnft.nn._layers.per_channel.gain import Gain
from nnft.nn._layers.pointwise import Scale
from nnft.nn._layers.tokens.embedding import Embedding
from nnft.nn._layers.tokens.positions import ClassToken, PositionalEmbedding
from nnft.nn._protocols.finite import Params


class Built(NamedTuple):
    """A layer, and the parameters with which it computes what the model did."""

    layer: Layer
    params: Params = None


@dataclass(eq=False, repr=False)
class LayerNode(Node):
    def build(self, supply: Supply) -> Built:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Plain(LayerNode):
    """A layer with nothing to train. For dropout, `mask` holds what the model drew."""

    layer: Layer
    mask: np.ndarray | None = None

    def build(self, supply: Supply) -> Built:
        return Built(self.layer, self.mask)


def after(node: Node, layer: Layer) -> Plain:
    shape = (node.shape[0], *layer.output_shape(node.shape[1:]))
    return node.child(repr(layer), lambda: Plain((node,), shape, layer))


def unscaled(term: Term) -> Term:
    """The same values, with their factor made a layer."""
    factor = rounded(term.scale)
    return term.on(term.source if factor == 1 else after(term.source, Scale(factor)), 1.0)


@dataclass(eq=False, repr=False)
class Join(Node):
    """Its parents, as the branches of a `Sum`, `Product` or `Concat`."""

    kind: type[Layer]


@dataclass(eq=False, repr=False)
class Biased(LayerNode):
    """A layer that may take a vector which is added to it for its bias."""

    bias: Term | None

    def with_bias(self, bias: Term) -> "Biased":
        return replace(self, bias=bias)


@dataclass(eq=False, repr=False)
class Linear(Biased):
    """A dense layer or a convolution. `matrix` numbers its weights, with a row for each channel."""

    matrix: np.ndarray
    geometry: Geometry | None = None
    circular: bool = False
    depthwise: bool = False
    last: bool = False

    def rows(self, channels: np.ndarray) -> "Linear":
        """The layer of some of its channels."""
        bias = self.bias and self.bias._replace(index=self.bias.index[channels])
        shape = (*self.shape[:-1], len(channels))
        return self.child(
            channels.tobytes(),
            lambda: replace(self, shape=shape, bias=bias, matrix=self.matrix[channels]),
        )

    def build(self, supply: Supply) -> Built:
        weights = supply.centred(self.matrix)
        sigma_w = weights.size * math.sqrt(self.matrix.shape[1])
        params = {"weight": weights.probe.T if self.depthwise else weights.probe}
        sigma_b, rate = 0.0, 1.0
        if self.bias is not None:
            bias, factor = supply.bias(self.bias.index, sigma_w, self.last), self.bias.scale
            sigma_b, rate = abs(factor) * bias.size, rounded(factor**2)
            params["bias"] = math.copysign(1, factor) * bias.probe
        options = {
            "sigma_w": sigma_w,
            "sigma_b": sigma_b,
            "parameterization": supply.parameterization,
            # With the sigmas outside, a bias of σb = 0 is as good as none.
            "bias": self.bias is not None or supply.parameterization == "ntk",
            "bias_rate": rate,
        }
        if self.depthwise and weights.is_uniform:  # a few taps do not sum to a Gaussian
            options["weights"] = "uniform"
        return Built(self._layer(**options), params)

    def _layer(self, **options: object) -> Layer:
        if self.geometry is None:
            return Dense(self.shape[-1], **options)
        size, strides, padding, options["dilation"] = self.geometry
        window = size, strides, "circular" if self.circular else padding
        if self.depthwise:
            return DepthwiseConv(*window, **options)  # type: ignore[arg-type]
        return Conv(self.shape[-1], *window, **options)  # type: ignore[arg-type]


@dataclass(eq=False, repr=False)
class Gained(Biased):
    """(offset + gain)·h + bias, for each channel. Without a gain, the factor is one."""

    gain: Term | None
    offset: float = 0.0

    def build(self, supply: Supply) -> Built:
        start, weight_rate, bias_rate = 1.0, 0.0, 1.0
        params = {"gain": np.ones(self.shape[-1])}
        if self.gain is not None:
            gain, factor = supply.take(self.gain.index), self.gain.scale
            supply.require(gain.is_constant, gain, "its gains differ between channels")
            values = self.offset + factor * gain.actual
            start = rounded(values.flat[0] if gain.is_constant else np.mean(values**2) ** 0.5)
            weight_rate = rounded(factor**2)
            params["gain"] = (self.offset + factor * gain.probe) / abs(factor)
        if self.bias is not None:
            bias, factor = supply.take(self.bias.index), self.bias.scale
            supply.require(not bias.actual.any(), bias, "it is the shift of a gain, and not zero")
            bias_rate, params["bias"] = rounded(factor**2), math.copysign(1, factor) * bias.probe
        return Built(Gain(start, self.bias is not None, weight_rate, bias_rate), params)


@dataclass(eq=False, repr=False)
class LookedUp(LayerNode):
    table: np.ndarray
    padding: int | None

    def build(self, supply: Supply) -> Built:
        table = supply.centred(self.table)
        probe = table.probe
        if self.padding is not None:
            cause = "its padding row is not trained, and not zero either"
            supply.require(not table.actual[self.padding].any(), table, cause)
            table = table._replace(actual=np.delete(table.actual, self.padding, 0))
        rows, width = self.table.shape
        layer = Embedding(rows, width, table.size, 1.0, supply.parameterization, self.padding)
        return Built(layer, {"table": probe})


@dataclass(eq=False, repr=False)
class Placed(LayerNode):
    """h plus trained vectors, which have the shape (positions, channels)."""

    vectors: Term

    def build(self, supply: Supply) -> Built:
        index, factor = self.vectors.index, self.vectors.scale
        _, firsts, kinds = np.unique(index[:, 0], return_index=True, return_inverse=True)
        vectors = supply.centred(index[firsts])
        shared = None if len(firsts) == len(index) else np.equal.outer(kinds, kinds) * 1.0
        sigma, rate = abs(factor) * vectors.size, rounded(factor**2)
        layer = PositionalEmbedding(sigma, shared, rate, supply.parameterization)
        values = math.copysign(1, factor) * vectors.probe[kinds]
        if layer.root is not None:
            values = np.linalg.lstsq(layer.root, values, 1e-5)[0]
        return Built(layer, {"vectors": values})


@dataclass(eq=False, repr=False)
class Prepended(LayerNode):
    vector: Term

    def build(self, supply: Supply) -> Built:
        vector, factor = supply.centred(self.vector.index), self.vector.scale
        layer = ClassToken(abs(factor) * vector.size, rounded(factor**2), supply.parameterization)
        return Built(layer, {"vector": math.copysign(1, factor) * vector.probe})
