"""The values that a population of channels carries, with the small changes beside them."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from nnft.nn._channels.groups import Context, ParameterBlock
from nnft.nn._inputs import Inputs


class Part(NamedTuple):
    """A stretch of the channel axis. There are several after a concatenation."""

    group: int | None
    """None for columns of the data, which are all there, and not sampled."""
    width: int
    """The real number of channels in each copy."""
    copies: int = 1
    """How many values each channel has, as after flattening its positions."""

    def columns(self, size: int) -> int:
        return self.copies * (self.width if self.group is None else size)


class Signals(eqx.Module):
    """A signal between two layers, with sampled channels along the last axis."""

    inputs: Inputs
    tangents: Float[Array, "tangents P *positions columns"]
    """The signal's change under each small random change of the parameters or of the inputs."""
    parts: tuple[Part, ...] = eqx.field(static=True)

    @staticmethod
    def unstacked(stack: Array, like: Inputs, parts: Sequence[Part]) -> "Signals":
        return Signals(like.with_values(stack[0]), stack[1:], tuple(parts))

    @property
    def stack(self) -> Float[Array, "1+tangents P *positions columns"]:
        return jnp.concatenate([self.inputs.x[None], self.tangents])

    @property
    def is_data(self) -> bool:
        return all(part.group is None for part in self.parts)

    @property
    def width(self) -> int:
        return sum(part.width * part.copies for part in self.parts)

    @property
    def real_shape(self) -> tuple[int, ...]:
        """That of one input in the real network."""
        return (*self.inputs.shape[1:-1], self.width)

    def split(self, size: int) -> list[Array]:
        """The stack of each part."""
        ends = list(accumulate(part.columns(size) for part in self.parts))
        return jnp.split(self.stack, ends[:-1], -1)

    def weights(self, context: Context) -> Float[Array, " columns"]:
        """The weight of each column in a mean over channels."""
        each = (
            jnp.ones(part.width) if part.group is None else part.width * context.weights(part.group)
            for part in self.parts
        )
        tiled = [jnp.tile(one, part.copies) for one, part in zip(each, self.parts, strict=True)]
        return jnp.concatenate(tiled) / self.width

    def count_parameters(self, context: Context, count: float, *groups: int) -> None:
        """Record parameters whose number grows with this signal's width and those of `groups`."""
        for part in self.parts:
            own = () if part.group is None else (part.group,)
            share = part.width * part.copies / self.width
            context.ledger.parameters.append(ParameterBlock(count * share, (*own, *groups)))


def with_tangents(
    function: Callable[..., PyTree], values: Sequence[PyTree], tangents: Sequence[PyTree]
) -> tuple[PyTree, PyTree, PyTree]:
    """`function` gives (result, extra). This gives those, with the result's tangents between."""
    if not len(jax.tree.leaves(tangents)[0]):  # a function without a slope is fine then
        result, extra = function(*values)
        return result, jax.tree.map(lambda leaf: jnp.zeros((0, *leaf.shape)), result), extra

    def along(tangents: tuple[PyTree, ...]) -> tuple[PyTree, PyTree, PyTree]:
        return jax.jvp(function, tuple(values), tangents, has_aux=True)

    return jax.vmap(along, out_axes=(None, 0, None))(tuple(tangents))
