"""Attention, from two products of signals with a softmax between them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnft.nn._convert.matching.formulas import Softmaxed
from nnft.nn._convert.matching.positions import ACROSS_INPUTS
from nnft.nn._convert.nodes import Biased, Built, Linear
from nnft.nn._convert.parameters import Entries, Supply
from nnft.nn._convert.values import HOLE, Mix, Node, Term, Unconvertible, constant_along, rounded
from nnft.nn._layers.attention import Attention

_MASKED = -5e3  # a logit with an offset below this has no weight
_NOT_PROJECTED = (
    "it multiplies two signals, and they are not the queries, keys or values of self-attention "
    "straight from their weights"
)
_NOT_ROTARY = "its queries and keys are turned or rescaled, but not as by rotary embeddings"


class Projection(NamedTuple):
    """The queries, the keys or the values."""

    layer: Linear
    channels: np.ndarray
    """Its channels for each head of the logits, with rotated pairs first and side by side."""
    frequencies: np.ndarray


@dataclass(eq=False, repr=False)
class Logits(Node):
    """Of shape (inputs, heads, left positions, right positions). Either side may be the queries."""

    left: Projection
    right: Projection
    padding: np.ndarray | None
    """The example's mask."""
    scale: float = 1.0
    visible: np.ndarray | None = None
    """None until masks and factors have been applied."""


@dataclass(eq=False, repr=False)
class Heads(Node):
    """The attended values, with the heads side by side in the channels."""

    query: Projection
    key: Projection
    value: Projection
    scale: float
    causal: bool
    window: int | None


class _Vectors(NamedTuple):
    """A value of shape (B, M, K), read as vectors of one head at one position."""

    layer: Linear
    rows: np.ndarray
    """input × positions + position, of shape (B, M)."""
    channels: np.ndarray
    frequencies: np.ndarray
    order: np.ndarray
    scale: float


def logits(left: Mix, right: Mix, padding: np.ndarray | None) -> Term:
    """The product of (B, M, K) and (B, K, N)."""
    a, b = _vectors(left), _vectors(transposed(right))
    if a.layer.parents != b.layer.parents:
        raise Unconvertible("its queries and keys come from different signals")
    if not (np.array_equal(a.order, b.order) and _equal(a.frequencies, b.frequencies)):
        raise Unconvertible(_NOT_ROTARY)
    source = a.layer.parents[0]
    points, count = source.shape[0], math.prod(source.positions)
    point, place = np.divmod(a.rows[:, :, None], count)
    other_point, other_place = np.divmod(b.rows[:, None, :], count)
    if np.any(point != other_point):
        raise Unconvertible(ACROSS_INPUTS)
    (of_a, heads_a), (of_b, heads_b) = _heads(a), _heads(b)
    pairs = heads_a[:, :, None] * len(of_b) + heads_b[:, None, :]
    kinds, head = np.unique(pairs, return_inverse=True)
    shape = points, len(kinds), count, count
    if count < 2 or head.size != math.prod(shape):
        raise Unconvertible("it attends within parts of the input, or over a single position")
    node = Logits(
        (source,),
        shape,
        Projection(a.layer, of_a[kinds // len(of_b)], a.frequencies),
        Projection(b.layer, of_b[kinds % len(of_b)], b.frequencies),
        padding,
    )
    index = np.ravel_multi_index((point, head.reshape(pairs.shape), place, other_place), shape)
    return Term(node, index.astype(np.int32), np.asarray(a.scale * b.scale))


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, 1e-5, 0)


def transposed(mix: Mix) -> Mix:
    def swapped(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, mix.terms[0].index.shape).mT if array.ndim else array

    terms = (Term(term.source, term.index.mT, swapped(term.factor)) for term in mix.terms)
    return Mix(tuple(terms), swapped(mix.offset))


def _heads(vectors: _Vectors) -> tuple[np.ndarray, np.ndarray]:
    """The channels of each head, and the head of each vector."""
    channels = vectors.channels[..., vectors.order]
    flat = channels.reshape(-1, channels.shape[-1])
    _, firsts, heads = np.unique(flat[:, 0], return_index=True, return_inverse=True)
    if not np.array_equal(flat[firsts][heads], flat):
        raise Unconvertible(_NOT_PROJECTED)
    return flat[firsts], heads.reshape(channels.shape[:2])


def _vectors(mix: Mix) -> _Vectors:
    layer, *others = mix.sources
    if others or not isinstance(layer, Linear) or layer.geometry or mix.offset.any():
        raise Unconvertible(_NOT_PROJECTED)
    index = np.stack([term.index for term in mix.terms])
    factors = np.stack([np.where(term.index == HOLE, 0, term.factor) for term in mix.terms])
    rows, channels = np.divmod(index, layer.shape[-1])
    own_rows = rows.max((0, 3))
    if np.any((index != HOLE) & (rows != own_rows[..., None])):
        raise Unconvertible(_NOT_PROJECTED)
    # Nothing is turned at the first position, which shows each entry's own channel.
    places = own_rows % math.prod(layer.positions)
    at_start = factors[:, places == 0][:, 0]
    own, scale = np.argmax(abs(at_start), 0)[None, None, None], at_start.sum(0)[0]
    cos = np.take_along_axis(factors, own, 0)[0] / scale
    sin = factors.sum(0) / scale - cos
    own_channels = np.take_along_axis(channels, own, 0)[0]
    order, frequencies = np.arange(index.shape[-1]), np.zeros(0)
    if len(index) == 2 and places.any():
        partners = np.take_along_axis(channels, 1 - own, 0)[0]
        second = tuple(np.argwhere(places == 1)[0])
        angles = np.arctan2(sin[second], cos[second])
        order, frequencies = _pairs(angles, own_channels[second], partners[second])
    # Each pair (x, y) becomes (x·cos − y·sin, y·cos + x·sin).
    turns = np.zeros(len(order))
    turns[order[: 2 * len(frequencies)]] = np.outer(frequencies, [-1, 1]).ravel()
    if not np.allclose(cos + 1j * sin, np.exp(1j * places[..., None] * turns), 0, 1e-2):
        raise Unconvertible(_NOT_ROTARY)
    return _Vectors(layer, own_rows, own_channels, frequencies, order, scale)


def _pairs(angles: np.ndarray, own: np.ndarray, partners: np.ndarray) -> tuple[np.ndarray, ...]:
    """The order of a head's entries with pairs first, the fastest leading, and their angles."""
    firsts = np.argsort(angles)[: np.count_nonzero(angles < 0)]
    seconds = np.argmax(own == partners[firsts, None], 1)
    paired = np.column_stack([firsts, seconds]).ravel()
    if not np.array_equal(partners[seconds], own[firsts]):
        raise Unconvertible(_NOT_ROTARY)
    return np.concatenate([paired, np.setdiff1d(np.arange(len(own)), paired)]), -angles[firsts]


def masked(mix: Mix) -> Term:
    """Logits with their factor and their mask taken in."""
    term, *others = mix.terms
    node = term.source
    assert isinstance(node, Logits)
    shape = term.index.shape
    offset, factor = np.broadcast_to(mix.offset, shape), np.broadcast_to(term.factor, shape)
    seen = offset > _MASKED
    if others or not seen.any() or offset[seen].any() or np.ptp(factor[seen]):
        raise Unconvertible("its logits get a bias that is no mask, as with ALiBi")
    visible, scale = np.zeros(node.shape, bool), float(factor[seen][0])
    visible.ravel()[term.index] = seen
    key = scale, visible.tobytes()
    return term.on(node.child(key, lambda: replace(node, scale=scale, visible=visible)), 1.0)


def is_attention_weights(node: Node) -> bool:
    return isinstance(node, Softmaxed) and isinstance(node.parents[0], Logits)


def attended(weights: Term, values: Mix) -> Term:
    """The product of attention weights (B, M, keys) and values (B, keys, N)."""
    softmax, node = weights.source, weights.source.parents[0]
    assert isinstance(softmax, Softmaxed) and isinstance(node, Logits) and node.visible is not None
    v, source = values.terms[0], node.parents[0]
    layer = v.source
    if not values.is_plain or not isinstance(layer, Linear) or layer.geometry:
        raise Unconvertible(_NOT_PROJECTED)
    if layer.parents != node.parents:
        raise Unconvertible("its values come from another signal than its queries and keys")
    _, heads, count, _ = node.shape
    point, head, *places = (weights.coordinate(axis) for axis in range(4))
    query, key, visible = node.left, node.right, node.visible
    if softmax.axis == 2:
        query, key, visible, places = key, query, visible.mT, places[::-1]
    rows, channels = np.divmod(v.index, layer.shape[-1])
    table = np.zeros((heads, v.index.shape[2]), np.int32)
    table[head[..., 0]] = channels[:, :1]
    fits = softmax.axis >= 2 and constant_along(rows, 2) and constant_along(channels, 1)
    fits = fits and bool(np.all(table[head[..., 0]] == channels[:, :1]))
    if not fits or np.any(point * count + places[1] != rows[:, None, :, 0]):
        raise Unconvertible("it does not sum each head's values over the axis of the softmax")
    value = Projection(layer, table, np.zeros(0))
    shape = (*source.shape[:-1], table.size)
    result = Heads((source,), shape, query, key, value, node.scale, *_reach(visible, node.padding))
    starts = ((point * count + places[0]) * heads + head)[..., :1] * table.shape[1]
    index = starts + np.arange(table.shape[1], dtype=np.int32)
    return Term(result, index, np.asarray(weights.scale * v.scale))


def _reach(visible: np.ndarray, padding: np.ndarray | None) -> tuple[bool, int | None]:
    """Whether attention is causal, and its window."""
    count = visible.shape[-1]
    real = np.ones((1, count), bool) if padding is None or padding.shape[1] != count else padding
    distance = np.subtract.outer(np.arange(count), np.arange(count))
    counted = np.broadcast_to(real[:, None, :, None], visible.shape)
    reach = int(np.broadcast_to(distance, visible.shape)[visible & counted].max()) + 1
    for causal, window in (False, None), (True, None), (True, reach):
        allowed = (distance >= 0) & (distance < (window or count)) if causal else True
        if np.all((visible == (allowed & real[:, None, None, :]))[counted]):
            return causal, window
    raise Unconvertible("its mask is not causal, a causal window or the example's padding")


@dataclass(eq=False, repr=False)
class Attended(Biased):
    heads: Heads
    matrix: np.ndarray

    def build(self, supply: Supply) -> Built:
        heads, width = self.heads, self.shape[-1]
        count, key_dim = heads.query.channels.shape
        order = np.argsort(heads.key.channels[:, 0], kind="stable")  # groups of queries together
        kv_heads = len(np.unique(heads.key.channels[:, 0]))
        params: dict[str, object] = {"embedding": None}
        sigmas, biases = [], []
        for name in "query", "key", "value":
            layer, channels, _ = getattr(heads, name)
            channels = channels[order]
            if name != "query":
                groups = channels.reshape(kv_heads, -1, channels.shape[1])
                if not constant_along(groups, 1):
                    raise Unconvertible("its heads share keys and values unevenly", self.op)
                channels = groups[:, 0]
            weights = supply.centred(layer.matrix[channels])
            sigmas.append(weights.size * math.sqrt(layer.matrix.shape[1]))
            params[name] = weights.probe.transpose(2, 0, 1)
            if layer.bias is not None:
                biases.append(self._bias(supply, layer.bias, channels, sigmas[-1]))
                params[f"{name}_bias"] = biases[-1].probe
        if len(biases) not in (0, 3):
            raise Unconvertible("only some of its queries, keys and values have biases", self.op)
        output = supply.centred(self.matrix.T.reshape(count, -1, width)[order])
        sigmas.append(output.size * math.sqrt(self.matrix.shape[1]))
        params["output"], sigma_b = output.probe, 0.0
        if self.bias is not None:
            bias = self._bias(supply, self.bias, np.arange(width), sigmas[-1])
            params["bias"], sigma_b = bias.probe, bias.size
        pairs = len(heads.query.frequencies)
        layer = Attention(
            width,
            count,
            key_dim,
            heads.value.channels.shape[1],
            "sqrt",
            "softmax",
            sigma_q=sigmas[0],
            sigma_k=sigmas[1],
            sigma_v=sigmas[2],
            sigma_o=sigmas[3],
            sigma_b=sigma_b,
            causal=heads.causal,
            rotary=self._rotary_base(),
            rotary_fraction=2 * pairs / key_dim if pairs else 1.0,
            kv_heads=None if kv_heads == count else kv_heads,
            bias=self.bias is not None,
            sigma_qkv_b=math.sqrt(np.mean([b.size**2 for b in biases])) if biases else None,
            parameterization=supply.parameterization,
            window=heads.window,
            logit_scale=float(f"{heads.scale * math.sqrt(key_dim):.5g}"),
        )
        return Built(layer, params)

    def _bias(self, supply: Supply, bias: Term, channels: np.ndarray, sigma_w: float) -> Entries:
        entries = supply.bias(bias.index[channels], sigma_w)
        if rounded(bias.scale) != 1:
            raise Unconvertible("it is rescaled within attention", parameter=entries.name)
        return entries

    def _rotary_base(self) -> float | None:
        """The base b for which pair i of n turns by 1/b^(i/n)."""
        frequencies = self.heads.query.frequencies
        if not (pairs := len(frequencies)):
            return None
        base = float(f"{frequencies[-1] ** (pairs / (1 - pairs)):.5g}") if pairs > 1 else 1e4
        if not np.allclose(frequencies, base ** -(np.arange(pairs) / pairs), 1e-3, 0):
            raise Unconvertible("its rotary frequencies are rescaled for long contexts", self.op)
        return base


def projected(heads: Heads, matrix: np.ndarray) -> Attended:
    return Attended(heads.parents, (*heads.shape[:-1], len(matrix)), None, heads, matrix)
