"""Steps that apply parameters: products, convolutions, lookups, gains and added vectors."""

import numpy as np

from nnft.adapters.operations import Geometry
from nnft.nn._convert.matching.attention import Heads, projected
from nnft.nn._convert.matching.formulas import named
from nnft.nn._convert.matching.positions import OTHER_AXES, whole
from nnft.nn._convert.nodes import Biased, Gained, Linear, LookedUp, Placed, after, unscaled
from nnft.nn._convert.parameters import Parameters
from nnft.nn._convert.values import HOLE, WEIGHTS, Mix, Node, Term, Unconvertible, constant_along
from nnft.nn._layers.position_maps import Flatten


def dense(h: Term, weights: Term) -> Term:
    """Rows (…, K) of a signal times weights (K, N)."""
    fan_in, width = weights.index.shape
    factor = weights.factor
    if isinstance(h.source, Heads):
        factor = factor * h.factor
    else:
        h = unscaled(h)
        if fan_in != h.source.shape[-1] and fan_in * h.source.shape[0] == h.source.size:
            h = h.on(after(h.source, Flatten()))
    source = h.source
    rows, channels = np.divmod(h.index, source.shape[-1])
    order = channels.reshape(-1, fan_in)[0]
    is_permutation = np.array_equal(np.sort(order), np.arange(source.shape[-1]))
    if not (is_permutation and constant_along(rows, -1) and np.all(channels == order)):
        raise Unconvertible(OTHER_AXES)
    matrix = weights.index.T if np.all(np.diff(order) > 0) else weights.index[np.argsort(order)].T
    node: Node = Linear((source,), (*source.shape[:-1], width), None, matrix)
    if isinstance(source, Heads):
        node = projected(source, matrix)
    return Term(node, rows[..., :1] * width + np.arange(width, dtype=np.int32), factor)


def convolved(x: Mix, weights: Term, geometry: Geometry, groups: int) -> Term:
    """A convolution of (P, channels, positions…), which a step of its own may have padded."""
    h, *others = x.terms
    if others or x.offset.any() or h.factor.ndim:
        raise Unconvertible("its input is padded with other values than zero, or rescaled in parts")
    real = h.index != HOLE
    h = named(whole(h._replace(index=np.where(real, h.index, h.index.max()))))
    width, fan_in = weights.index.shape[:2]
    is_dense = set(geometry.size + geometry.strides) == {1} and not np.any(geometry.padding)
    if is_dense and groups == 1 and real.all() and len(h.source.shape) != h.index.ndim:
        rows = h._replace(index=np.moveaxis(h.index, 1, -1))
        found = dense(rows, weights._replace(index=weights.index.reshape(width, -1).T))
        return found._replace(index=np.moveaxis(found.index, -1, 1))
    depthwise = groups > 1
    if depthwise and not (fan_in == 1 and width == groups):
        raise Unconvertible("it is grouped, and has other than one filter for each channel")
    h = unscaled(h)
    geometry, circular = _with_padding(np.where(real, h.index, HOLE), h.source, geometry)
    each = zip(h.source.positions, *geometry, strict=True)
    positions = [(n + sum(pad) - (k - 1) * d - 1) // stride + 1 for n, k, stride, pad, d in each]
    matrix = np.moveaxis(weights.index, 1, -1).reshape(width, -1)
    shape = (h.source.shape[0], *positions, width)
    node = Linear((h.source,), shape, None, matrix, geometry, circular, depthwise)
    return Term(node, np.moveaxis(node.numbers(), -1, 1), weights.factor)


def _with_padding(index: np.ndarray, node: Node, geometry: Geometry) -> tuple[Geometry, bool]:
    """The geometry with the margins that the input was given, and whether they wrap around."""
    numbers = np.moveaxis(node.numbers(), -1, 1)
    if numbers.ndim != index.ndim or np.any(np.less(index.shape, numbers.shape)):
        raise Unconvertible(OTHER_AXES)
    extra = np.subtract(index.shape, numbers.shape)
    circular = bool(extra.any() and index.min() != HOLE)
    low = extra // 2 if circular else np.unravel_index(np.argmax(index == 0), index.shape)
    margins = np.column_stack([low, extra - low]).clip(0)
    if circular:
        expected = np.pad(numbers, margins, "wrap")
    else:
        expected = np.pad(numbers, margins, constant_values=HOLE)
    if margins[:2].any() or not np.array_equal(expected, index):
        raise Unconvertible(
            "its padding is neither zero nor circular" if extra[2:].any() else OTHER_AXES
        )
    padding = (margins[2:] + geometry.padding).tolist()
    return geometry._replace(padding=tuple(map(tuple, padding))), circular


def looked_up(table: Term, ids: Term, padding: int | None) -> Term:
    source, width = ids.source, table.index.shape[1]
    if source.parents or ids.scale != 1 or source.shape[-1] != 1:
        raise Unconvertible("its ids are calculated from the input, and are not the input itself")
    node = LookedUp((source,), (*source.shape[:-1], width), table.index, padding)
    return Term(node, ids.index[..., None] * width + np.arange(width, dtype=np.int32), table.factor)


def gained(h: Term, gain: Mix, parameters: Parameters, is_slope: bool) -> Term:
    """h times a parameter, or one plus a parameter."""
    term = gain.terms[0]
    vector = _by_unit(h, term, h.source.shape[-1])
    simple = len(gain.terms) == 1 and not (term.factor.ndim or gain.offset.ndim)
    if is_slope or vector is None or not simple or len(np.unique(vector)) < len(vector):
        entries = parameters.entries(term.index)
        holdable = entries.is_constant and bool(entries.actual.any())
        cause = "it is a trained factor, and not one for each channel"
        raise Unconvertible(cause, parameter=entries.name, holdable=holdable)
    h = unscaled(h)
    node = Gained(
        (h.source,), h.source.shape, None, term._replace(index=vector), float(gain.offset)
    )
    return h.on(node)


def shifted(h: Term, added: Term, parameters: Parameters, trained: bool) -> Term:
    """h plus a parameter: a bias, or a vector for each position."""
    node, channels = h.source, h.source.shape[-1]
    name, factor = parameters.name(added.index), added.factor / h.factor
    if added.factor.ndim or added.index.min() == HOLE:
        raise Unconvertible("it is added to a part of the signal", parameter=name)
    if (vector := _by_unit(h, added, channels)) is not None:
        bias, is_shift = Term(WEIGHTS, vector, factor), not parameters.entries(vector).actual.any()
        is_token_type = isinstance(node, Gained) and node.positions and not (is_shift or trained)
        if isinstance(node, Biased) and node.bias is None and not is_token_type:
            return h.on(node.with_bias(bias))
        if is_shift or not node.positions:
            return h.on(Gained((node,), node.shape, bias, None))
    vectors = _by_unit(h, added, node.size // node.shape[0])
    if vectors is None:
        cause = "it adds other vectors to other inputs, as token types that differ would"
        raise Unconvertible(cause, parameter=name)
    vectors = vectors.reshape(-1, channels)
    if len(np.unique(vectors)) != len(np.unique(vectors[:, 0])) * channels:
        raise Unconvertible("its entries are shared between channels", parameter=name)
    h = unscaled(h)
    return h.on(Placed((h.source,), node.shape, added._replace(index=vectors)))


def _by_unit(h: Term, entries: Term, period: int) -> np.ndarray | None:
    """The entry that meets each of the last `period` units, if all others repeat those."""
    units, table = h.index % period, np.zeros(period, np.int32)
    table[units] = entries.index
    return table if np.array_equal(table[units], entries.index) else None
