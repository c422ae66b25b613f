"""The test that a user's layer treats each channel alone, and how smooth it is."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft.errors import NnftError, NoTheoryError
from nnft.nn._inputs import Inputs
from nnft.nn._layer import Layer
from nnft.nn._limit.tile import Shape
from nnft.nn._protocols.finite import Params
from nnft.nn._protocols.fluctuation import ChannelMean

_NUMBERS, _FEWEST_CHANNELS = 2**16, 16
_SIZES = np.array([0.05, 1.0, 3.0, 20.0])
"""Of the trial inputs, so that a kink or jump is met wherever it is."""
_WRITE_A_MAP = "Give it a `channel_map`, in which channels meet only through `dense` or a `mean`"


class WithFixedMean(Layer):
    """A function(h, mean) whose means are constants, so that its channels must not meet at all."""

    function: Callable[[Array, ChannelMean], Array]

    def apply(self, params: None, h: Array) -> Array:
        return self.function(h, lambda values: jnp.full((*values.shape[:-1], 1), 0.7))


def check_separable(layer: Layer, shape: Shape) -> bool:
    """Whether the layer is smooth. Raises `NoTheoryError` if it mixes channels, or jumps.

    Its output at some channels must follow from its input and parameters at those alone, in any
    order and at any width. The parameters must have their channel axis last.
    """
    count = max(_NUMBERS // (len(_SIZES) * int(np.prod(shape[:-1]))), _FEWEST_CHANNELS) + 1
    rng, key = np.random.default_rng(0), jax.random.key(0)
    x = jnp.asarray((rng.normal(size=(len(_SIZES), *shape[:-1], count)).T * _SIZES).T)
    kept = rng.permutation(count)[: count // 3]

    def run(params: Params, x: Array) -> Array:
        return layer.forward(params, Inputs(x)).x

    try:
        params, narrow = (layer.init(key, (*shape[:-1], n)) for n in (count, len(kept)))
        alone = _alike(params, narrow, count, len(kept))
        some = jax.tree.map(lambda leaf: leaf[..., kept], params) if alone else None
        whole = run(params, x)
        alone = alone and whole.shape[-1] == count
        alone = alone and np.allclose(whole[..., kept], run(some, x[..., kept]), 1e-9, 1e-12, True)
    except NnftError:
        raise
    except (TypeError, ValueError, IndexError):  # it was written for one width only
        alone = False
    if not alone:
        raise NoTheoryError(
            "it mixes its channels, or treats them unequally or by their number, or has parameters "
            f"whose last axis is not over the channels. {_WRITE_A_MAP}"
        )
    order = _remainder_order(lambda x: run(params, x), x, jnp.asarray(rng.normal(size=x.shape)))
    if order < 2.4:
        raise NoTheoryError(
            "it jumps, or its slope is not that of its values. Write that part as an activation"
        )
    return order > 3.5


def _alike(wide: Params, narrow: Params, many: int, few: int) -> bool:
    """Whether there are parameters for each channel, whose size does not depend on the width."""
    for one, other in zip(jax.tree.leaves(wide), jax.tree.leaves(narrow), strict=True):
        if one.shape[-1:] != (many,) or other.shape != (*one.shape[:-1], few):
            return False
        a, b = (np.asarray(leaf, float).ravel() ** 2 for leaf in (one, other))
        if abs(a.mean() - b.mean()) > 6 * np.sqrt(a.var() / a.size + b.var() / b.size) + 1e-12:
            return False
    return True


def _remainder_order(function: Callable[[Array], Array], x: Array, direction: Array) -> float:
    """The power of the step δ in the mean square of f(x + δv) − f(x) − δ·f′v.

    It is 4 for a smooth function, 3 with a kink, 2 with a wrong slope and 1 with a jump.
    """
    value, slope = jax.jvp(function, (x,), (direction,))
    coarse, fine = (
        float(jnp.nanmean((function(x + step * direction) - value - step * slope) ** 2))
        for step in (0.03, 0.003)
    )
    linear = coarse <= 1e-24 * float(jnp.nanmean(value**2))
    return 4.0 if linear or fine == 0 else float(np.log10(coarse / fine))
