"""The layer without weights that turns one signal into another, found by trying the candidates."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from nnft._pytrees import replaced
from nnft.activations._kinds.builtin import LeakyRelu
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError
from nnft.nn._layer import Layer
from nnft.nn._layers.norms import BatchNorm, LayerNorm, RmsNorm, Softmax
from nnft.nn._layers.pointwise import Dropout, Pointwise, Scale
from nnft.nn._layers.pooling import AvgPool, GlobalAvgPool, MaxPool
from nnft.nn._layers.window import MOST_TAPS, Padding
from nnft.nn._protocols.finite import Params

Signals = np.ndarray
"""A large and a small test signal: shape (2, inputs, …)."""

TOLERANCE = 6e-3
"""A relative error that bfloat16 meets."""

_BUILT_IN = ("relu", "tanh", "gelu", "silu", "sigmoid", "softplus", "erf", "abs", "sin", "cos")
_FROM_JAX = ("gelu", "elu", "selu", "mish", "relu6", "hard_tanh", "hard_silu", "soft_sign")
_JAX_ACTIVATIONS = tuple(getattr(jax.nn, name) for name in _FROM_JAX)
_LARGEST_WINDOW = 8
_CHUNK = 4096


def explain(h: Signals, wanted: Signals) -> tuple[list[Layer], Signals] | None:
    """The layers (none or one) that give `wanted` from `h`, and `wanted` with its channels last."""
    error, aligned = align(h, wanted)
    if error < TOLERANCE / 10:
        return [], aligned
    families = (_activations, _scales_and_dropouts, _norms) if h.size == wanted.size else (_pools,)
    for family in families:
        least_error, best = TOLERANCE, None
        for candidate, result in family(h, wanted):
            error, ordered = align(result, wanted)
            if error < least_error:
                least_error, best, aligned = error, candidate, ordered
                if family is _pools:  # there are many, and each takes a compilation
                    break
        if best is not None:
            return [best if isinstance(best, Layer) else Pointwise(best)], aligned
    return None


def align(h: Signals, wanted: Signals) -> tuple[float, Signals]:
    """The least relative error over all orders of the axes, and `wanted` in the order of `h`."""
    best = math.inf, h
    if h.size == wanted.size:
        sizes = np.linalg.norm(wanted.reshape(2, -1), axis=1) + 1e-30
        for ordered in _orders(h, wanted):
            error = (np.linalg.norm((h - ordered).reshape(2, -1), axis=1) / sizes).max()
            best = min(best, (error, ordered), key=lambda pair: pair[0])
    return best


def _orders(h: Signals, wanted: Signals) -> Iterator[Signals]:
    """`wanted` in the shape of `h`, for each place where its inputs and channels may lie."""
    positions = list(range(2, h.ndim - 1))
    for channels, inputs in itertools.product(range(h.ndim - 2), range(h.ndim - 1)):
        order = positions.copy()
        order.insert(channels, h.ndim - 1)
        order.insert(inputs, 1)
        yield wanted.reshape(2, *(h.shape[a] for a in order)).transpose(np.argsort([0, *order]))


@eqx.filter_jit
def _apply(layer: Layer, params: Params, h: Signals) -> Array:
    return jax.vmap(lambda one: layer.apply(params, one))(h)


def with_weights(layer: Layer, matrix: np.ndarray, bias: np.ndarray, h: Signals) -> Signals | None:
    """The output of a dense or convolutional layer with these weights, if `h` fits it."""
    try:
        layer.output_shape(h.shape[2:])
    except InputError:
        return None
    sigma_w = np.float64(math.sqrt(matrix.shape[1]))
    unit = replaced(layer, sigma_w=sigma_w, sigma_b=np.float64(1), parameterization="ntk")
    params = {"weight": matrix, "bias": np.broadcast_to(bias, len(matrix))}
    return np.asarray(_apply(unit, params, h))


@jax.jit
def _every_activation(z: Array) -> Array:
    return jax.numpy.stack([phi(z) for phi in (*map(as_activation, _BUILT_IN), *_JAX_ACTIVATIONS)])


def _activations(h: Signals, wanted: Signals) -> Iterator[tuple[ActivationLike, Signals]]:
    chunks = np.resize(h, (-(-h.size // _CHUNK), _CHUNK))  # one program serves every shape
    results = np.hstack([_every_activation(chunk) for chunk in chunks])[:, : h.size]
    yield from zip((*_BUILT_IN, *_JAX_ACTIVATIONS), results.reshape(-1, *h.shape), strict=True)
    if h[0].min() < 0 and (slope := _rounded(wanted[0].min() / h[0].min())) > 0:
        yield LeakyRelu(slope), np.where(h > 0, h, slope * h)


def _scales_and_dropouts(h: Signals, wanted: Signals) -> Iterator[tuple[Layer, Signals]]:
    for ordered in _orders(h, wanted):
        kept = (ordered != 0) & (h != 0)
        if not kept[0].any():
            continue
        factor = float(np.median(ordered[0][kept[0]] / h[0][kept[0]]))
        yield Scale(_rounded(factor)), factor * h
        # One mask entry for each unit: dropping whole channels is another distribution.
        dropped = (ordered == 0) & (h != 0)
        mixed = (dropped.any(a) & kept.any(a) for a in range(1, h.ndim) if h.shape[a] > 1)
        if 1 < factor < 1000 and all(lines.any() for lines in mixed):
            rate, count = 1 - 1 / factor, np.count_nonzero(h[0])
            if abs(dropped[0].sum() - rate * count) < 6 * math.sqrt(rate * count):
                yield Dropout(_rounded(rate)), np.where(kept, factor * h, 0)


def _norms(h: Signals, wanted: Signals) -> Iterator[tuple[Layer, Signals]]:
    channels, within, across = (-1,), tuple(range(2, h.ndim)), tuple(range(1, h.ndim - 1))
    kinds: list[tuple[Any, tuple[int, ...], dict[str, bool]]] = [(BatchNorm, across, {})]
    for kind in LayerNorm, RmsNorm:
        kinds.append((kind, channels, {}))
        if h.ndim > 3:
            kinds.append((kind, within, {"positions": True}))
    for kind, axes, options in kinds:
        variances = h.var(axes, dtype=float) if kind.centred else np.mean(h**2.0, axes, float)
        eps = _eps(variances[1], float(np.mean(np.square(wanted[1], dtype=float))))
        layer = kind(eps, **options)
        yield layer, np.asarray(_apply(layer, None, h))
    yield Softmax(), np.asarray(_apply(Softmax(), None, h))


def _eps(variances: np.ndarray, mean_square: float) -> float:
    """The eps at which a norm's output has this mean square, among round numbers."""
    candidates = np.outer(10.0 ** np.arange(-12, 0), [1, 2, 5]).ravel()
    misses = [abs(np.mean(variances / (variances + eps)) - mean_square) for eps in candidates]
    return _rounded(candidates[np.argmax(misses <= np.min(misses) + 1e-6)])


def _pools(h: Signals, wanted: Signals) -> Iterator[tuple[Layer, Signals]]:
    rank = h.ndim - 3
    layers: list[Layer] = [GlobalAvgPool()] if rank else []
    if rank and math.prod(h.shape[2:-1]) <= MOST_TAPS:
        layers.append(MaxPool(h.shape[2:-1]))
    for size in range(2, _LARGEST_WINDOW + 1) if rank else ():
        paddings: list[Padding] = ["valid", "same", [(size // 2, size // 2)] * rank]
        for stride, padding in itertools.product(range(size, 0, -1), paddings):
            window, strides = (size,) * rank, (stride,) * rank
            layers += [AvgPool(window, strides, padding), MaxPool(window, strides, padding)]
            if padding != "valid":
                layers.append(AvgPool(window, strides, padding, count_padding=False))
    for layer in layers:
        try:
            fits = math.prod((*h.shape[:2], *layer.output_shape(h.shape[2:]))) == wanted.size
        except InputError:
            continue
        if fits:
            yield layer, np.asarray(_apply(layer, None, h))


def _rounded(number: float) -> float:
    return float(f"{number:.5g}")
