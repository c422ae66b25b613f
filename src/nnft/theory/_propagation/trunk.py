"""The blocks that give a network its depth, between its first layer and its head."""

from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from nnft import nn
from nnft.nn._layers.affine import Affine
from nnft.nn._layers.recurrent import _Cell
from nnft.nn._limit.tile import Shape
from nnft.nn._repeats import periods

_WEIGHTED = Affine, nn.Attention, nn.DepthwiseConv, nn.Embedding, _Cell
_REPEATING_SHARE = 0.8
"""A pattern that covers this share of the weight layers is the network's block."""


class Trunk(NamedTuple):
    ends: Int[np.ndarray, " 1+blocks"]
    """The layer after which the first block starts, and then the last layer of each block."""
    pools: Bool[np.ndarray, " layers"]
    """Layers without weights that change the positions. Their one-off factor is no flow."""

    @property
    def blocks(self) -> int:
        return len(self.ends) - 1

    def without_pools(self, logs: Float[np.ndarray, " layers"]) -> Float[np.ndarray, " 1+blocks"]:
        """From a logarithm by layer, up to the last, to that at `ends` less the pools' steps."""
        first = len(self.pools) - len(logs)
        steps = np.where(self.pools[first:], np.diff(logs, prepend=0), 0)
        return (logs - np.cumsum(steps))[self.ends - first]


def first_random(net: nn.Sequential) -> int:
    return next(index for index, layer in enumerate(net.layers) if not layer.deterministic)


def last_hidden(net: nn.Sequential) -> int:
    """The layer before the read-out, or else the last."""
    last = len(net.layers) - 1
    return last - 1 if net.readout is not None and last > first_random(net) else last


def before_norm(net: nn.Sequential, index: int) -> int:
    """This layer or, if it ends a norm, which leaves no u, the last before that."""
    while index > first_random(net) and isinstance(net.layers[index], nn.LayerNorm | nn.Gain):
        index -= 1
    return int(index)


def coupling_layer(net: nn.Sequential) -> int:
    """The last hidden layer or, if a norm follows the last weights, the layer before that."""
    for index in range(last_hidden(net), first_random(net), -1):
        if isinstance(net.layers[index], nn.LayerNorm):
            return before_norm(net, index)
        if has(nn.Sequential(net.layers[index]), *_WEIGHTED):
            break
    return last_hidden(net)


def has(net: nn.Sequential, *kinds: type) -> bool:
    return any(isinstance(layer, kinds) for layer in net.walk())


def has_skip(layer: object) -> bool:
    return isinstance(layer, nn.Sum) and not layer.deterministic and layer.identity_coefficient != 0


def pattern(*layers: nn.Layer) -> tuple[type, ...]:
    """What equal blocks share, whatever their widths and sigmas."""
    return tuple(map(type, nn.Sequential(*layers).walk()))


def mixes_tokens(net: nn.Sequential) -> bool:
    """Whether it averages over positions in a way that can make them all alike."""
    return has(net, nn.Attention, nn.Aggregate)


def find_trunk(net: nn.Sequential, shape: Shape) -> Trunk:
    """A block starts at each layer with weights or, if these repeat a pattern, at each repeat."""
    shapes, layers = net.shapes(shape), net.layers[: last_hidden(net) + 1]
    weighted = [has(nn.Sequential(layer), *_WEIGHTED) for layer in net.layers]
    moves = [before[:-1] != after[:-1] for before, after in pairwise(shapes)]
    pools = np.array(moves) & ~np.array(weighted)
    every = [index for index in range(len(layers)) if weighted[index]]
    starts = every[1:]
    with_positions = [index for index in starts if len(shapes[index]) > 1]
    if 2 * len(with_positions) >= len(starts):  # the others are a classifier's head
        starts = with_positions
    if not starts:
        return Trunk(np.array([len(layers) - 1]), pools)

    patterns = [pattern(layers[index]) for index in starts]
    at, period, repeats = max(periods(patterns), key=lambda run: run[1] * run[2])
    if period > 1 and period * repeats >= _REPEATING_SHARE * len(starts):
        starts = starts[at : at + period * repeats]
    else:
        period = 1
    # The last block ends as the one before it does, and so without a final norm or pool.
    before = every[max(every.index(starts[-1]) - period, 0)]
    tails = zip(layers[before + 1 : starts[-period]], layers[starts[-1] + 1 :], strict=False)
    tail = len(list(takewhile(lambda both: type(both[0]) is type(both[1]), tails)))
    return Trunk(np.array([*(start - 1 for start in starts[::period]), starts[-1] + tail]), pools)
