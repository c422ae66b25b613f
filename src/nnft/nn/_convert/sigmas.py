"""Measured sigmas without their noise, for a verdict that turns on their last digits."""

import math

import numpy as np

from nnft._pytrees import replaced
from nnft.nn._layers.dense import is_dense
from nnft.nn._limit.tile import Shape
from nnft.nn._sequential import Sequential

_ERRORS = 4
_USUAL = 1.0, math.sqrt(2)
"""The σw of LeCun's initialisation and of He's, both of which are critical for some activation."""


def with_pooled_sigmas(net: Sequential, shape: Shape) -> Sequential:
    """The network, with one value for those sigmas of its Dense layers that agree within errors."""
    layers, shapes = list(net.layers), net.shapes(shape)
    dense = {index: layer for index, layer in enumerate(layers) if is_dense(layer)}
    if not dense:
        return net
    widths = np.array([layer.width for layer in dense.values()])
    weights = widths * np.array([shapes[index][-1] for index in dense])
    sigma_w = _pooled(np.array([layer.sigma_w for layer in dense.values()]), weights, _USUAL)
    sigma_b = _pooled(np.array([layer.sigma_b for layer in dense.values()]), widths, ())
    for (index, layer), w, b in zip(dense.items(), sigma_w, sigma_b, strict=True):
        layers[index] = replaced(layer, sigma_w=w, sigma_b=b)
    return replaced(net, layers=tuple(layers))


def _pooled(sigmas: np.ndarray, counts: np.ndarray, usual: tuple[float, ...]) -> np.ndarray:
    """The root mean square of n entries has the relative error 1/√(2n)."""
    pooled, left = sigmas.copy(), np.ones(len(sigmas), bool)
    while left.any():
        best = np.where(left, counts, 0).argmax()
        error = np.sqrt(0.5 / counts + 0.5 / counts[best]) * sigmas[best]
        alike = left & (np.abs(sigmas - sigmas[best]) <= _ERRORS * error)
        value = math.sqrt(np.average(sigmas[alike] ** 2, weights=counts[alike]))
        reach = _ERRORS * value / math.sqrt(2 * counts[alike].sum())
        pooled[alike] = next((each for each in usual if abs(each - value) <= reach), value)
        left &= ~alike
    return pooled
