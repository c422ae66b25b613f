"""The geometry that convolutions and pools share, one position axis at a time."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nnft import _checks
from nnft.errors import InputError
from nnft.nn._layer import positions_of
from nnft.nn._settings import sizes
from nnft.nn._tile import Shape

Padding = str | Sequence[Sequence[int]]
MOST_TAPS = 4096


class Sweep(NamedTuple):
    """A window along one axis: tap d of output p reads input stride·p + dilation·d − low."""

    size: int
    stride: int
    dilation: int
    padding: Any
    transposed: bool
    """The stride spreads the input out, with zeros between, instead of skipping outputs."""

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def margins(self, length: int) -> tuple[int, int]:
        span, stride = self.span, self.stride
        if not isinstance(self.padding, str):
            return self.padding
        if not self.transposed:
            total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
            return (0, 0) if self.padding == "valid" else (total // 2, total - total // 2)
        total = span + stride - 2 + (self.padding == "valid") * max(span - stride, 0)
        low = span - 1 if self.padding == "valid" or stride >= span else math.ceil(total / 2)
        return low, total - low

    def outputs(self, length: int) -> int:
        gap, step = (self.stride, 1) if self.transposed else (1, self.stride)
        return ((length - 1) * gap + 1 + sum(self.margins(length)) - self.span) // step + 1

    def taps(self, array: Array, axes: Sequence[int], fill: float = 0) -> list[Array]:
        """What each tap reads, with the window moving along all of `axes` together."""
        length = array.shape[axes[0]]
        (low, high), count = self.margins(length), self.outputs(length)
        gap, step = (self.stride, 1) if self.transposed else (1, self.stride)

        def pad(array: Array, *widths: int) -> Array:
            config = [widths if axis in axes else (0, 0, 0) for axis in range(array.ndim)]
            return lax.pad(array, jnp.asarray(fill, array.dtype), config)  # type: ignore[arg-type]

        if self.padding == "circular":
            widths = [(low, high) if axis in axes else (0, 0) for axis in range(array.ndim)]
            array = jnp.pad(pad(array, 0, gap - 1, gap - 1), widths, mode="wrap")
        else:
            array = pad(array, low, high, gap - 1)
        taps = []
        for start in range(0, self.span, self.dilation):
            tap = array
            for axis in axes:
                tap = lax.slice_in_dim(tap, start, start + (count - 1) * step + 1, step, axis)
            taps.append(tap)
        return taps

    def total(self, array: Array, axes: Sequence[int]) -> Array:
        return reduce(jnp.add, self.taps(array, axes))

    def mask(self, mask: Array, axis: int) -> Array:
        """The outputs that an input of just its real length would have."""
        length = mask.shape[axis]
        # `last` ends the shortest input that has each output; `first` serves padding in front.
        outputs = np.arange(self.outputs(length))
        last = np.searchsorted([self.outputs(n + 1) for n in range(length)], outputs, "right")
        first = outputs // self.stride if self.transposed else outputs * self.stride
        ends = (jnp.take(mask, index, axis) for index in (np.minimum(first, last), last))
        return jnp.logical_and(*ends)


class Window(NamedTuple):
    """One `Sweep` for each position axis."""

    sweeps: tuple[Sweep, ...]

    @classmethod
    def checked(
        cls,
        name: str,
        size: Any,
        strides: Any,
        padding: Padding,
        dilation: Any = 1,
        transposed: bool = False,
    ) -> "Window":
        extent = sizes(name, size)
        if math.prod(extent) > MOST_TAPS:
            raise InputError(f"`{name}` may cover at most {MOST_TAPS:,} positions.")
        rank = len(extent)
        settings = sizes("strides", strides, rank), sizes("dilation", dilation, rank)
        each = zip(extent, *settings, _paddings(padding, rank), strict=True)
        return cls(tuple(Sweep(*values, transposed) for values in each))

    def setting(self, name: str) -> Any:
        values = tuple(getattr(sweep, name) for sweep in self.sweeps)
        return values[0] if isinstance(values[0], str) else values

    @property
    def area(self) -> int:
        return math.prod(self.setting("size"))

    def positions(self, shape: Shape) -> Shape:
        given = positions_of(shape, len(self.sweeps))
        found = tuple(sweep.outputs(n) for sweep, n in zip(self.sweeps, given, strict=True))
        if min(found) < 1:
            raise InputError(
                f"its window {self.setting('span')} is larger than its input {given}. Use larger "
                "inputs, fewer pools or padding='same'."
            )
        return found

    def taps(self, h: Array, fill: float = 0) -> list[Array]:
        """What each tap reads of a signal (P, positions…, channels), in row-major order."""
        taps = [h]
        for axis, sweep in enumerate(self.sweeps, 1):
            taps = [tap for whole in taps for tap in sweep.taps(whole, [axis], fill)]
        return taps

    def mask(self, mask: Array | None) -> Array | None:
        for axis, sweep in enumerate(self.sweeps, 1):
            mask = None if mask is None else sweep.mask(mask, axis)
        return mask


def _paddings(padding: Any, rank: int) -> list[Any]:
    if isinstance(padding, str) or not isinstance(padding, Iterable):
        name = padding.lower() if isinstance(padding, str) else padding
        return [_checks.choice("padding", name, ("same", "valid", "circular"))] * rank
    pairs = list(padding)
    if len(pairs) != rank or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise InputError("`padding` must be a name, or a pair (low, high) for each position axis.")
    return [tuple(_checks.integer("padding", n, 0, 10**6) for n in pair) for pair in pairs]
