"""How a layer stores its parameters, which decides their share of the NTK and nothing else."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from nnft import _checks
from nnft._pytrees import replaced
from nnft.errors import InputError
from nnft.nn._layer import Layer
from nnft.nn._settings import Scalar

LayerT = TypeVar("LayerT", bound=Layer)

NEW_RATE = {"unrecorded": 1.0}
"""The metadata of a rate that released layers lacked, so that their checkpoints stay valid."""
NEW_PARAMETERIZATION = {"unrecorded": "ntk"}


def checked_rate(name: str, value: object) -> Scalar:
    """A factor on the learning rate."""
    return _checks.scalar(name, value)


def checked_parameterization(name: object) -> str:
    return _checks.choice("parameterization", name, ("ntk", "standard"))


def reparameterised(layer: LayerT, name: str) -> LayerT:
    """The layer, with this parameterisation wherever it or a layer within it offers the choice."""

    def is_inner(part: object) -> bool:
        return part is not layer and isinstance(part, Layer)

    def converted(part: object) -> object:
        return reparameterised(part, name) if isinstance(part, Layer) else part

    layer = jax.tree.map(converted, layer, is_leaf=is_inner)
    offers = any(field.name == "parameterization" for field in dataclasses.fields(layer))
    return replaced(layer, parameterization=checked_parameterization(name)) if offers else layer


def check_bias(bias: bool, sigma_b: Scalar) -> None:
    if not bias and (_checks.is_traced(sigma_b) or sigma_b):
        raise InputError("A layer with bias=False has no `sigma_b`. Leave that out.")


class Storage(NamedTuple):
    """How the values σ·ξ, with ξ of variance one, are kept as parameters θ.

        "ntk":       θ = ξ/√rate
        "standard":  θ = σ·ξ/√rate

    A step of gradient descent then moves the values `rate` times as far. At rate zero, θ is as at
    rate one, and has no gradient.
    """

    sigma: Scalar
    parameterization: str
    rate: Scalar

    def stored(self, draw: Array) -> Array:
        """θ, from ξ."""
        if self.parameterization == "standard":
            draw = jnp.asarray(self.sigma, draw.dtype) * draw
        if not _checks.is_traced(self.rate):
            return draw if self.rate == 1 else draw / self._root(draw.dtype)
        # A fused division, even by one, changes how the generator rounds, and checkpoints know a
        # model by the bits of its parameters.
        return lax.cond(self.rate == 1, lambda: draw, lambda: draw / self._root(draw.dtype))

    def factor(self, dtype: DTypeLike) -> Array:
        """The values over θ."""
        if self.parameterization == "standard":
            return self._root(dtype)
        return jnp.asarray(self.sigma, dtype) * self._root(dtype)

    def trained(self, stored: Array) -> Array:
        """θ, without a gradient if it is frozen."""
        if not _checks.is_traced(self.rate) and self.rate > 0:
            return stored
        return jnp.where(self.rate > 0, stored, lax.stop_gradient(stored))

    def values(self, stored: Array) -> Array:
        return self.factor(stored.dtype) * self.trained(stored)

    @property
    def ntk_rate(self) -> Scalar:
        """The square of a value's derivative with respect to its parameter."""
        return self.rate if self.parameterization == "standard" else self.rate * self.sigma**2

    def _root(self, dtype: DTypeLike) -> Array:
        return jnp.sqrt(jnp.where(self.rate > 0, self.rate, 1)).astype(dtype)
