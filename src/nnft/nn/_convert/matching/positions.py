"""Steps that choose, join or pool units: slices, concatenations, class tokens and windows."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from nnft.adapters.operations import Geometry
from nnft.nn._convert.matching.formulas import named
from nnft.nn._convert.nodes import Join, Linear, Plain, Prepended, after, unscaled
from nnft.nn._convert.values import HOLE, WEIGHTS, Mix, Term, Unconvertible, constant_along
from nnft.nn._layers.branches import Concat
from nnft.nn._layers.pooling import AvgPool, MaxPool
from nnft.nn._layers.position_maps import LinearMap, Slice

OTHER_AXES = "it acts along other axes than the layers before it"
ACROSS_INPUTS = (
    "it runs across the inputs, which must lie along the first axis of the example. For "
    "batch_first=False, give call=lambda model, x: model(x.transpose(0, 1))"
)


def whole(term: Term) -> Term:
    """The same values, as a signal of which they hold every unit."""
    present = np.zeros(term.source.size, bool)
    present[term.index] = True
    if present.all():
        return term
    present = present.reshape(term.source.shape)
    axes = range(present.ndim)
    kept = [np.flatnonzero(present.any(tuple(a for a in axes if a != axis))) for axis in axes]
    if math.prod(map(len, kept)) != present.sum() or len(kept[0]) < len(present):
        raise Unconvertible("it keeps different units of different inputs or positions")
    term = named(term)
    node = term.source
    if len(kept[-1]) < present.shape[-1]:
        if not isinstance(node, Linear) or node.depthwise:
            raise Unconvertible("it keeps some channels only, and not straight after their weights")
        node = node.rows(kept[-1])
    if math.prod(map(len, kept[1:-1])) < math.prod(node.positions):
        node = after(node, Slice([*map(_item, kept[1:-1], node.positions)]))
    renumbered = np.cumsum(present.ravel(), dtype=np.int32) - 1
    return Term(node, renumbered[term.index], term.factor)


def check_order(output: Term) -> None:
    """Refuse an output whose inputs or positions are repeated or shuffled, which no layer did."""
    node = output.source
    places = np.argsort(output.index, None)
    if len(places) == node.size:
        rows = places.reshape(node.shape[0], -1, node.shape[-1]).min(2)
        if (np.diff(rows, axis=0) > 0).all() and (np.diff(rows, axis=1) > 0).all():
            return
    raise Unconvertible("it repeats or shuffles the positions of the output")


def _item(kept: np.ndarray, length: int) -> int | slice:
    """The last position is counted from the end, which suits inputs of other lengths too."""
    if len(kept) == 1:
        return -1 if 0 < kept[0] == length - 1 else int(kept[0])
    if np.ptp(steps := np.diff(kept)):
        raise Unconvertible("the positions that it keeps are not evenly spaced")
    stop = None if kept[-1] + steps[0] >= length else int(kept[-1]) + 1
    return slice(int(kept[0]) or None, stop, int(steps[0]))


def concatenated(mix: Mix) -> Term:
    """Signals side by side in their channels, or a trained vector before a signal's positions."""
    filled = [term.index != HOLE for term in mix.terms]
    if mix.offset.any() or np.any(sum(filled) != 1) or any(t.factor.ndim for t in mix.terms):
        raise Unconvertible("it joins signals with constants")
    axis = next((a for a in range(filled[0].ndim) if not constant_along(filled[0] * 1, a)), 0)
    others = tuple(a for a in range(filled[0].ndim) if a != axis)
    if not all(constant_along(each * 1, others) for each in filled):
        raise Unconvertible("it joins signals along several axes")
    pairs = sorted(zip(filled, mix.terms, strict=True), key=lambda pair: pair[0].argmax())
    places = [np.flatnonzero(each.any(others)) for each, _ in pairs]
    parts = [
        t._replace(index=t.index.take(p, axis)) for p, (_, t) in zip(places, pairs, strict=True)
    ]
    joined = (
        _with_class_token(parts, axis) if WEIGHTS in mix.sources else _side_by_side(parts, axis)
    )
    return joined._replace(index=joined.index.take(np.argsort(np.concatenate(places)), axis))


def _side_by_side(parts: Sequence[Term], axis: int) -> Term:
    parts = [unscaled(named(whole(part))) for part in parts]
    rows = [part.index // part.source.shape[-1] for part in parts]
    same_rows = all(np.array_equal(each.take(0, axis), rows[0].take(0, axis)) for each in rows)
    same_shape = len({part.source.shape[:-1] for part in parts}) == 1
    if not (same_rows and same_shape and all(constant_along(each, axis) for each in rows)):
        raise Unconvertible("it joins signals along another axis than their channels")
    nodes = tuple(part.source for part in parts)
    starts = np.cumsum([0, *(node.shape[-1] for node in nodes)]).tolist()
    shape = (*nodes[0].shape[:-1], starts[-1])
    # A dense block joins all earlier features again, which extends its last concatenation.
    earlier = nodes[0].known((Concat, nodes[:-1]))
    parents = nodes if earlier is None else (earlier, nodes[-1])
    node = nodes[0].child((Concat, nodes), lambda: Join(parents, shape, Concat))
    each = zip(parts, rows, starts, strict=False)
    indices = [row * starts[-1] + start + part.coordinate(-1) for part, row, start in each]
    return Term(node, np.concatenate(indices, axis))


def _with_class_token(parts: Sequence[Term], axis: int) -> Term:
    if len(parts) != 2 or parts[0].source is not WEIGHTS or parts[0].index.shape[axis] != 1:
        raise Unconvertible("it joins trained vectors other than one class token at the front")
    token, h = parts[0], named(whole(parts[1]))
    points, count, channels = h.source.shape[0], math.prod(h.source.positions), h.source.shape[-1]
    point, rest = np.divmod(h.index, count * channels)
    first_point, channel = point.take([0], axis), rest.take([0], axis) % channels
    vector = np.zeros(channels, np.int32)
    vector[channel] = token.index
    if not (constant_along(point, axis) and np.array_equal(vector[channel], token.index)):
        raise Unconvertible(OTHER_AXES)
    entries = Term(WEIGHTS, vector, token.factor / h.factor)
    node = Prepended((h.source,), (points, count + 1, channels), entries)
    per_input = (count + 1) * channels
    indices = first_point * per_input + channel, point * per_input + channels + rest
    return Term(node, np.concatenate(indices, axis), h.factor)


def pooled(function: str, term: Term, geometry: Geometry, out: tuple[int, ...]) -> Term:
    """The "sum" or "max" over windows along the last axes of a value."""
    term = unscaled(term) if function == "max" else term
    node, axes = term.source, _signal_axes(term)
    windows: list[tuple[object, ...]] = [(1, 1, (0, 0))] * len(node.shape)
    for axis, (*window, dilation) in enumerate(zip(*geometry, strict=True), -len(geometry.size)):
        own = axes[axis]
        if dilation > 1 or (own is None and out[axis] > 1):
            raise Unconvertible("its window is dilated, or mostly padding")
        if own is not None:
            windows[own] = tuple(window)
    if not windows[0] == windows[-1] == (1, 1, (0, 0)):
        raise Unconvertible(OTHER_AXES)
    if len(windows) == 2:
        return term
    size, strides, padding = zip(*windows[1:-1], strict=True)
    kind = MaxPool if function == "max" else AvgPool
    node = after(node, kind(size, strides, padding if np.any(padding) else "valid"))
    order = [axis for axis in axes if axis is not None]
    order += [axis for axis in range(len(node.shape)) if axis not in order]
    factor = term.factor * (1 if function == "max" else math.prod(size))
    return Term(node, node.numbers().transpose(order).reshape(out), np.asarray(factor))


def without_padding_count(term: Term) -> Term | None:
    """A mean over windows whose factors are those of leaving the padding out, if it is one."""
    node = term.source
    if not (isinstance(node, Plain) and isinstance(pool := node.layer, AvgPool)):
        return None
    shares = np.asarray(pool.apply(None, jnp.ones((1, *node.parents[0].positions, 1))))
    factors = term.factor * np.broadcast_to(shares, node.shape).ravel()[term.index]
    if np.ptp(factors) > 1e-5 * factors.max():
        return None
    layer = AvgPool(pool.window, pool.strides, pool.padding, count_padding=False)
    return term.on(after(node.parents[0], layer), factors.max())


def _signal_axes(term: Term) -> list[int | None]:
    """The axis of a transposed signal that each axis of the value is, unless of length one."""
    numbers, index = term.source.numbers(), term.index
    steps = {math.prod(numbers.shape[a + 1 :]): a for a, n in enumerate(numbers.shape) if n > 1}
    axes = [
        steps.get(int(index.take(1, axis).flat[0] - index.flat[0])) if length > 1 else None
        for axis, length in enumerate(index.shape)
    ]
    order = [axis for axis in axes if axis is not None]
    if sorted(order) == sorted(steps.values()):
        singles = [axis for axis in range(numbers.ndim) if axis not in order]
        if np.array_equal(numbers.transpose(order + singles).squeeze(), index.squeeze()):
            return axes
    raise Unconvertible(OTHER_AXES)


def mapped(term: Term, matrix: np.ndarray) -> Term:
    """Rows (…, K) of a signal times a fixed matrix (K, N), along one axis of positions."""
    node = term.source
    moving = [a for a in range(len(node.shape)) if not constant_along(term.coordinate(a), -1)]
    if not moving and term.index.shape[-1] == 1:  # any axis of length one will do, the first first
        moving = [a for a in range(1, len(node.shape) - 1) if node.shape[a] == 1][:1]
    if len(moving) != 1 or moving[0] in (0, len(node.shape) - 1):
        raise Unconvertible("it mixes channels or inputs with a matrix that is not trained")
    axis, length = moving[0], len(matrix)
    if node.shape[axis] != length or np.any(term.coordinate(axis) != np.arange(length)):
        raise Unconvertible(OTHER_AXES)
    layer = LinearMap(matrix.T, axis - 1)
    shape = (node.shape[0], *layer.output_shape(node.shape[1:]))
    inner = math.prod(shape[axis + 1 :])
    outer, within = np.divmod(term.index[..., :1], length * inner)
    index = (outer * shape[axis] + np.arange(shape[axis], dtype=np.int32)) * inner + within
    return Term(Plain((node,), shape, layer), index, term.factor)
