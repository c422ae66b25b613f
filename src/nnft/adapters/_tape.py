"""What a model did on one batch, in words that no framework owns."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Kind = Literal[
    "input",  # an array of the batch
    "matrix",  # a product with a weight: dense or convolutional
    "lookup",  # rows of a weight, chosen by integers
    "norm",  # a whole normalisation layer in one operation
    "root",  # a square root or its inverse, as in a normalisation that is written out
    "add",  # a sum of two values
    "shift",  # a value plus a parameter
    "gain",  # a value times a parameter
    "move",  # the same numbers in another shape or precision
    "other",
]


class Weight(NamedTuple):
    """A weight array, and the meaning of its axes if that is known."""

    name: str
    shape: tuple[int, ...]
    outputs: tuple[int, ...] = ()
    inputs: tuple[int, ...] = ()
    """The remaining axes are the taps of a convolution."""

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.shape)) if a not in self.outputs + self.inputs)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of outputs, inputs and taps."""
        groups = self.outputs, self.inputs, self.taps
        rows, columns, taps = (math.prod(self.shape[a] for a in axes) for axes in groups)
        return rows, columns, taps

    def stored(self, array: np.ndarray) -> np.ndarray:
        """An array of shape `sizes`, rearranged as the model stores this weight."""
        order = self.outputs + self.inputs + self.taps
        return array.reshape([self.shape[a] for a in order]).transpose(np.argsort(order))


class Origin(NamedTuple):
    """The parameter behind a value that does not depend on the batch."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None
    """The parameter's axis for each of the value's, if it is only transposed or cast."""

    @property
    def is_vector(self) -> bool:
        """Whether it can be a bias or a gain, unlike a table of positions."""
        return sum(length > 1 for length in self.shape) <= 1


class Convolution(NamedTuple):
    """The geometry of a convolution, for each spatial axis."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    plain: bool
    """False if it is grouped, dilated or transposed."""


class Op(NamedTuple):
    """One value that depends on the batch. Its place on the tape is its number."""

    name: str
    kind: Kind
    inputs: tuple[int, ...]
    shape: tuple[int, ...]
    floating: bool
    parameters: tuple[str, ...] = ()
    weights: tuple[Weight, ...] = ()
    """The matrices of a "matrix" operation. Fused attention has several; the last one is last."""
    gain: str | None = None
    bias: str | None = None
    convolution: Convolution | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Tape(NamedTuple):
    """The operations that a model ran on a batch, and which of their values it returned."""

    ops: Sequence[Op]
    outputs: tuple[int, ...]
    batch_norm: bool
    """Whether some layer normalises over the batch."""
    dropout: bool
    """Whether some layer draws random masks."""
