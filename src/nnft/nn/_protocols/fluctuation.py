"""The fluctuation protocol: what a layer does to one channel.

At finite width, the channels of a layer are independent copies of one random variable, given a few
averages over them. A layer's `channel_map` says how that variable changes, and knows nothing else.
Each theory is one implementation of `Channel`, which follows its own quantities through the same
calls: the recursions of an MLP, the fluctuations of residual blocks, or Jacobian norms. So two
spellings of one network get one theory, and so does a layer that nnft has never seen.
"""

from typing import TYPE_CHECKING, Protocol, Self, TypeVar

import equinox as eqx

from nnft.activations import Activation
from nnft.errors import NoTheoryError

if TYPE_CHECKING:
    from nnft.nn._layers.dense import Dense


class Channel(Protocol):
    """One channel h of a signal, at all inputs together, as a theory sees it.

    Each method returns a new channel, or raises `NoTheoryError` if that theory does not cover it.
    """

    def dense(self, layer: "Dense") -> Self:
        """σw·W h/√fan_in + σb·b, with new weights of the width and distribution of `layer`."""

    def activated(self, activation: Activation) -> Self:
        """φ(h)."""

    def scaled(self, factor: float) -> Self:
        """factor·h."""

    def normalised(self, eps: float, *, centred: bool) -> Self:
        """h/√(mean of h² over channels + eps), after subtracting the mean if `centred`."""

    def plus(self, other: Self) -> Self:
        """The sum of two channels that came from the same input."""


ChannelT = TypeVar("ChannelT", bound=Channel)


class Fluctuation(eqx.Module):
    """What corrections in 1/width, flows and Jacobians need."""

    def channel_map(self, channel: ChannelT) -> ChannelT:
        """What this layer does to one channel, written with the methods of `Channel`."""
        raise NoTheoryError(
            "the theory covers Dense layers, activations, scales, norms and sums, and layers of "
            "your own that have a `channel_map`"
        )


def map_channel(layer: Fluctuation, channel: ChannelT) -> ChannelT:
    """`layer.channel_map`, through the class: looking it up on a `Sequential` flattens that."""
    kind = type(layer)
    if kind.channel_map.__module__.startswith("nnft."):
        return kind.channel_map(layer, channel)
    from nnft.nn._protocols.checked_channel import checked_channel_map  # which needs Dense

    return checked_channel_map(layer, channel)
