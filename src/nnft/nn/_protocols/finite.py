"""The finite protocol: a layer as it runs, with parameters of a given width."""

import abc
import math
from typing import TypeAlias

import equinox as eqx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from nnft.nn._inputs import Inputs
from nnft.nn._limit.tile import Shape

Params: TypeAlias = PyTree[Array]
"""A layer's parameters, or None if it has none."""


class Finite(eqx.Module):
    """What running, sampling and measuring need. Only `apply` has no default."""

    @abc.abstractmethod
    def apply(self, params: Params, h: Float[Array, "P ..."]) -> Float[Array, "P ..."]:
        """The finite forward pass."""

    def forward(self, params: Params, inputs: Inputs) -> Inputs:
        """`apply`, with masks and graphs carried along."""
        return inputs.with_values(self.apply(params, inputs.x))

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> Params:
        """Random parameters for inputs of this shape."""
        return None

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one output. Raises `InputError` for an input shape that does not fit."""
        return shape

    @property
    def pointwise(self) -> bool:
        """True promises that each row of the output depends on that row of the input alone."""
        return False

    @property
    def deterministic(self) -> bool:
        """True promises that the layer has no parameters, and can be applied to any rows."""
        return False

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        """The output under fresh parameters. Any shortcut with the same distribution will do."""
        return self.forward(self.init(key, inputs.shape[1:], inputs.x.dtype), inputs)

    def sample_size(self, points: int, shape: Shape) -> int:
        """The size of the largest array in `sample`."""
        return max(self.parameter_count(shape), points * math.prod(self.output_shape(shape)))

    def parameter_count(self, shape: Shape) -> int:
        """The number of parameters, given the shape of one input."""
        return 0
