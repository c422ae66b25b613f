"""The fluctuation protocol: what a layer does to one channel.

At finite width, the channels of a layer are independent copies of one random variable, given a few
averages over them. A layer's `channel_map` says how that variable changes, and knows nothing else.
Each theory is one implementation of `Channel`, which follows its own quantities through the same
calls: the recursions of an MLP, the fluctuations of residual blocks, Jacobian norms, or a sampled
population of channels. So two spellings of one network get one theory, and so does a layer that
nnft has never seen.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, Self, TypeVar, cast

import equinox as eqx
from jax import Array

from nnft.activations import Activation
from nnft.errors import NoTheoryError
from nnft.nn._inputs import Inputs

if TYPE_CHECKING:
    from nnft.nn._layer import Layer
    from nnft.nn._layers.attention import Attention
    from nnft.nn._layers.conv import Conv
    from nnft.nn._layers.dense import Dense
    from nnft.nn._layers.pooling import MaxPool
    from nnft.nn._layers.recurrent import _Cell
    from nnft.nn._layers.tokens.embedding import Embedding

ChannelMean = Callable[[Array], Array]
"""The mean over the last axis, which it keeps with length one."""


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
Result = TypeVar("Result")


class GeneralChannel(Protocol[Result]):
    """What a channel can do in a theory of all layers. The recursions have none of these."""

    def separately(self, layer: "Layer") -> Result:
        """The output of a layer that treats each channel alone, with parameters of its own."""

    def averaging(self, function: Callable[[Inputs, ChannelMean], Array]) -> Result:
        """function(inputs, mean), in which channels meet only through that mean."""

    def mapped(self, function: Callable[[Array, ChannelMean], Array]) -> Result:
        """The same for a user's function(h, mean), which is tested before it is used."""

    def combined(self, others: Sequence[Result], join: Callable[[list[Inputs]], Inputs]) -> Result:
        """A function of several signals, in which each channel meets only its own number."""

    def beside(self, others: Sequence[Result]) -> Result:
        """The signal that has the channels of all of them."""

    def flattened(self) -> Result:
        """The signal that has each channel's positions for channels."""

    def softmax(self) -> Result: ...

    def largest(self, layer: "MaxPool") -> Result: ...

    def convolved(self, layer: "Conv") -> Result: ...

    def attended(self, layer: "Attention") -> Result: ...

    def recurred(self, layer: "_Cell") -> Result: ...

    def looked_up(self, layer: "Embedding") -> Result: ...


def is_general(channel: Channel) -> bool:
    return getattr(channel, "covers_all_layers", False)


def general(channel: ChannelT) -> GeneralChannel[ChannelT]:
    """The same channel, or `NoTheoryError` if its theory is one of the recursions."""
    if not is_general(channel):
        raise NoTheoryError(
            "this call covers Dense layers, activations, scales, norms and sums, and layers of "
            "your own whose `channel_map` is made of those"
        )
    return cast(GeneralChannel[ChannelT], channel)


class Fluctuation(eqx.Module):
    """What corrections in 1/width, flows and Jacobians need."""

    def channel_map(self, channel: ChannelT) -> ChannelT:
        """What this layer does to one channel, written with the methods of `Channel`.

        The default suits a layer that treats each channel alone, and is tested before it is used.
        """
        return general(channel).separately(cast("Layer", self))


def map_channel(layer: Fluctuation, channel: ChannelT) -> ChannelT:
    """`layer.channel_map`, through the class: looking it up on a `Sequential` flattens that."""
    kind = type(layer)
    if kind.channel_map.__module__.startswith("nnft."):
        return kind.channel_map(layer, channel)
    from nnft.nn._protocols.checked_channel import checked_channel_map  # which needs Dense

    return checked_channel_map(layer, channel)
