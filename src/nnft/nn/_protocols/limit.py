"""The limit protocol: a layer at infinite width, as a map of kernels in two passes."""

from typing import TYPE_CHECKING, TypeAlias

import equinox as eqx
from jax import Array
from jaxtyping import Float, PyTree

from nnft.nn._limit.tile import SelfKernel, Tile

if TYPE_CHECKING:
    from nnft.nn._layers.position_maps import PositionMap

InputSummary: TypeAlias = PyTree[Float[Array, "inputs ..."]]
"""What a layer's `kernel_map` needs to know about each input, or None if nothing."""


class Limit(eqx.Module):
    """What the NNGP and NTK need. Some steps of their calculation are limits of no layer."""

    # Equinox makes a pytree of every method that is looked up, which takes longer than planning.
    __getattribute__ = object.__getattribute__

    def kernel_map(self, tile: Tile, left: InputSummary, right: InputSummary) -> Tile:
        """The kernels after this layer, from those before it.

        Args:
            tile: Both kernels between I inputs on the left and J on the right.
            left: The summary that `own_map` made of the I inputs.
            right: That of the J inputs.
        """
        raise NotImplementedError

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, InputSummary]:
        """Each input's kernels with itself after this layer, and a summary for `kernel_map`.

        It runs once for each input, where `kernel_map` runs for each pair.
        """
        raise NotImplementedError

    @property
    def preserves_offsets(self) -> bool:
        """True promises that `kernel_map` never mixes offsets p′ − p along the first axis.

        It may then be given a tile with a single `offset`, which is much smaller than a full one.
        """
        return False

    def split_off_trailing_axes(self) -> tuple["PositionMap | None", "Limit"]:
        """This layer as two in a row, of which the first leaves the first position axis alone.

        That part can shrink a tile one offset at a time. It is None where there is no such part.
        """
        return None, self
