"""What flows through a network at infinite width."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from nnft._pytrees import replaced
from nnft.jobs.hardware import cpu_barrier
from nnft.nn._inputs import Inputs, Mask
from nnft.nn._limit.separation import Separation

Shape = tuple[int, ...]
"""The shape of one input, without the sample axis: positions, then channels."""
T = TypeVar("T")
_NO_KERNEL: PyTree = None


class Signal(NamedTuple):
    """What is known of the signal between two layers, before any number is calculated.

    `Layer.infinite` receives that of its input, and returns that of its output, usually through
    `_replace` or `redrawn`. The last six fields serve the planning of memory and precision.
    """

    shape: Shape
    points: int
    """The number of inputs in the whole job."""
    masked: bool = False
    edges: int | None = None
    """The length of the inputs' lists of edges: 0 for dense graphs, and None without any."""
    fixed: bool = True
    """No parameter has acted yet, so the values themselves are known."""
    gaussian: bool = False
    """Every unit is a centred Gaussian with one covariance."""
    wide: bool = False
    """The number of channels goes to infinity, unlike that of the data."""
    alike: bool = False
    """All channels have one distribution, unlike those of the data or of a concatenation."""
    fresh: bool = False
    """New weights have mixed the channels since the enclosing branch began."""
    full: bool = False
    """The layers to come need every pair of positions, not only equal ones."""
    separating: bool = False
    """The inputs may be so large that tiles need a `Separation`."""
    most_entries: float = math.inf
    """Beyond this many for one pair of inputs, kernels are taken in slices where they can be."""
    largest: int = 1
    """The largest array so far, in numbers for each pair of inputs."""
    held: int = 0
    """The most that joins keep aside while one of their branches runs, in the same unit."""
    work: int = 0
    """The sum of all arrays' sizes."""

    @property
    def working(self) -> int:
        """The numbers that one pair of inputs needs at a time: about ten arrays are alive."""
        return 10 * self.largest + 2 * self.held

    def redrawn(self, gaussian: bool = True) -> "Signal":
        """The signal after a layer of new weights."""
        return self._replace(gaussian=gaussian, wide=True, alike=True, fresh=True)


class Side(NamedTuple):
    """The axes of an array that belong to one set of inputs."""

    batch: int
    """The axis over the inputs."""
    first: int
    """The first position axis."""
    rank: int
    """The number of position axes."""

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(self.first, self.first + self.rank))

    def spread(self, values: Array, ndim: int) -> Array:
        """Values of shape (…, P, positions…), ready to broadcast against `ndim` axes."""
        return _spread(values, [self.batch, *self.axes], ndim)

    def reshaped(self, array: Array, positions: Shape) -> Array:
        before, after = array.shape[: self.first], array.shape[self.first + self.rank :]
        return array.reshape(*before, *positions, *after)

    def multiply(self, matrix: Array, array: Array, positions: Shape) -> Array:
        """Mix the flattened positions by a matrix (out, in), or by one for each input."""
        flat = self.reshaped(array, (-1,))
        axes, new = list(range(flat.ndim)), flat.ndim
        matrix_axes = [new, self.first] if matrix.ndim == 2 else [self.batch, new, self.first]
        result = [new if axis == self.first else axis for axis in axes]
        mixed = jnp.einsum(
            matrix.astype(flat.dtype), matrix_axes, flat, axes, result, precision="highest"
        )
        return self._replace(rank=1).reshaped(mixed, positions)


class Tile(eqx.Module):
    """Both kernels between I inputs on the left and J on the right.

    The shape is (I, J, positions…, positions…) if `full`, and otherwise (I, J, positions…), for
    equal positions only. If `own`, each input meets only itself, and J is 1. With an
    `offset` it is one slice of a full tile, at p′ = (p + offset) mod length along the first axis,
    which then appears once.
    """

    nngp: Float[Array, "I J *positions"]
    ntk: Float[Array, "I J *positions"]
    same: Bool[Array, "I J"]
    """Where the two inputs are one and the same row."""
    own: bool = eqx.field(static=True)
    """Whether each input is paired only with itself, as in `own_map`."""
    full: bool = eqx.field(static=True, default=False)
    """Whether it holds all pairs of positions, or only equal ones."""
    offset: Int[Array, ""] | None = None
    separation: Separation | None = None
    """Kept by the layers that know how to. After any other it is unknown."""

    @staticmethod
    def blank(same: Array, *, own: bool, separation: Separation | None = None) -> "Tile":
        """The tile before the first weights, where the values are known and there is no kernel."""
        return Tile(_NO_KERNEL, _NO_KERNEL, same, own=own, separation=separation)

    @property
    def is_blank(self) -> bool:
        return self.nngp is _NO_KERNEL

    @property
    def determinant(self) -> Array | None:
        """That of the `separation`, ready to broadcast against the kernels."""
        return self.separation and self._over_positions(self.separation.determinant)

    @property
    def identical(self) -> Array:
        """True where both sides are one row at one position."""
        return self._over_positions(self.same) & self.equal_positions()

    def _over_positions(self, by_pair: Array) -> Array:
        return by_pair[..., *[None] * (self.nngp.ndim - 2)]

    @property
    def rank(self) -> int:
        """The number of position axes of one input."""
        return (self.nngp.ndim - 1) // 2 if self.full else self.nngp.ndim - 2

    @property
    def positions(self) -> Shape:
        return self.nngp.shape[2 : 2 + self.rank]

    @property
    def sides(self) -> tuple[Side, Side]:
        """The axes of the left inputs, and those of the right."""
        right_batch = 0 if self.own else 1
        return Side(0, 2, self.rank), Side(right_batch, self.nngp.ndim - self.rank, self.rank)

    @property
    def axis_pairs(self) -> list[tuple[int, int]]:
        """Where each position axis of the left input is, and where that of the right."""
        pairs = list(zip(*(side.axes for side in self.sides), strict=True))
        return pairs if self.offset is None else [(2, 2), *pairs[1:]]

    def spread(self, left: T, right: T) -> tuple[T, T]:
        """Pytrees of arrays (…, inputs, positions…), ready to broadcast against the kernels."""
        (first, second), ndim = self.sides, self.nngp.ndim
        if (offset := self.offset) is not None:
            rolled = jax.tree.map(lambda values: jnp.roll(values, -offset, -self.rank), right)
            right = cpu_barrier(rolled)
        axes = [pair[1] for pair in self.axis_pairs]
        return (
            jax.tree.map(lambda values: first.spread(values, ndim), left),
            jax.tree.map(lambda values: _spread(values, [second.batch, *axes], ndim), right),
        )

    def outer(self, left: Array, right: Array) -> Array:
        """The product of a number for each input and position on either side."""
        return jnp.multiply(*self.spread(left, right))

    def with_kernels(self, nngp: Array, ntk: Array, full: bool | None = None) -> "Tile":
        """The same pairs of inputs, with other kernels."""
        full = self.full if full is None else full
        unknown = self.separation and Separation.unknown(self.same.shape, nngp.dtype)
        return replaced(self, nngp=nngp, ntk=ntk, full=full and nngp.ndim > 2, separation=unknown)

    def map(self, function: Callable[[Array], Array], full: bool | None = None) -> "Tile":
        """The same function applied to both kernels, as a linear layer does."""
        return self.with_kernels(function(self.nngp), function(self.ntk), full)

    def weighted(self, left: Array | None, right: Array | None) -> "Tile":
        """The kernels of the signal times a weight for each input and position, if given."""
        if left is None or right is None:
            return self
        weights = self.outer(left.astype(self.nngp.dtype), right.astype(self.nngp.dtype))
        return self.map(lambda kernel: kernel * weights)

    def transformed(self, act: Callable[[Array, Side, T], Array], left: T, right: T) -> "Tile":
        """The kernels of a full tile after a linear map of positions, which `act` applies."""
        first, second = self.sides

        def both(kernel: Array) -> Array:
            kernel = act(kernel, first, left)
            return act(kernel, second._replace(first=kernel.ndim - second.rank), right)

        return self.map(both)

    def equal_positions(self) -> Array | bool:
        """True where p = p′."""
        if self.offset is not None:
            return _identity(self.positions[1:]) & (self.offset == 0)
        return _identity(self.positions) if self.full else True

    def at_offset(self, offset: Array) -> "Tile":
        """One slice of a full tile, or of one that is still blank."""
        if self.is_blank:
            return replaced(self, offset=offset)
        first = jnp.arange(self.positions[0])

        def cut(kernel: Array) -> Array:
            both = jnp.moveaxis(kernel, self.axis_pairs[0], (0, 1))
            return jnp.moveaxis(both[first, (first + offset) % len(first)], 0, 2)

        return replaced(self.map(cut), offset=offset)

    def diagonal(self) -> "Tile":
        """The entries at equal positions."""
        if not self.full:
            return self
        pairs, count = self.nngp.shape[:2], math.prod(self.positions)
        return self.map(
            lambda k: k.reshape(*pairs, -1)[..., :: count + 1].reshape(*pairs, *self.positions),
            full=False,
        )

    def padded_out(self) -> "Tile":
        """The inverse of `diagonal`, with zeros at unequal positions."""
        equal = _identity(self.positions)
        return self.map(lambda k: jnp.where(equal, k[..., *[None] * self.rank], 0), full=True)


def _spread(values: Array, axes: list[int], ndim: int) -> Array:
    return jnp.expand_dims(values, [axis - ndim for axis in range(ndim) if axis not in axes])


def _identity(positions: Shape) -> Array:
    return jnp.eye(math.prod(positions), dtype=bool).reshape(positions * 2)


class SelfKernel(NamedTuple):
    """Each input's kernels with itself, which is all that a layer may know about it."""

    inputs: Inputs
    """The values while they are fixed; after that their mean over channels, as one channel."""
    tile: Tile

    @property
    def variance(self) -> Float[Array, "inputs ..."]:
        """The mean square of the channels."""
        return self.tile.diagonal().nngp[:, 0]

    @property
    def mean(self) -> Float[Array, "inputs ..."]:
        """The mean of the channels."""
        return self.inputs.x[..., 0]

    def after(self, tile: Tile, mean: Float[Array, "inputs ..."] | float) -> "SelfKernel":
        """With the next kernels and the next mean of the channels, which norms and joins read."""
        if isinstance(mean, int | float):
            mean = jnp.full((len(tile.nngp), *tile.positions), mean, tile.nngp.dtype)
        return SelfKernel(self.inputs.with_values(mean[..., None]), tile)

    def with_mask(self, mask: Mask | None) -> "SelfKernel":
        return SelfKernel(replaced(self.inputs, mask=mask), self.tile)
