"""The channel that a user's own `channel_map` receives, which names the mistakes made with it."""

from dataclasses import dataclass
from typing import Generic

from nnft import _checks
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError, NnftError
from nnft.nn._layers.dense import Dense, is_dense
from nnft.nn._protocols.fluctuation import ChannelT, Fluctuation


@dataclass(frozen=True)
class CheckedChannel(Generic[ChannelT]):
    inner: ChannelT

    def dense(self, layer: Dense) -> "CheckedChannel[ChannelT]":
        if not is_dense(layer):
            raise TypeError(f"`dense` takes a plain nn.Dense, not {layer!r}")
        return CheckedChannel(self.inner.dense(layer))

    def activated(self, activation: ActivationLike) -> "CheckedChannel[ChannelT]":
        return CheckedChannel(self.inner.activated(as_activation(activation)))

    def scaled(self, factor: float) -> "CheckedChannel[ChannelT]":
        return CheckedChannel(self.inner.scaled(_checks.real("factor", factor)))

    def normalised(self, eps: float, *, centred: bool) -> "CheckedChannel[ChannelT]":
        return CheckedChannel(self.inner.normalised(_checks.real("eps", eps, 0), centred=centred))

    def plus(self, other: "CheckedChannel[ChannelT]") -> "CheckedChannel[ChannelT]":
        return CheckedChannel(self.inner.plus(_unwrapped("`plus` takes", other)))


def checked_channel_map(layer: Fluctuation, channel: ChannelT) -> ChannelT:
    try:
        return _unwrapped("it must return", layer.channel_map(CheckedChannel(channel)))
    except NnftError:
        raise
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"The `channel_map` of {type(layer).__name__} failed: {error}. A channel has only the "
            "methods dense, activated, scaled, normalised and plus."
        ) from error


def _unwrapped(demand: str, channel: CheckedChannel[ChannelT]) -> ChannelT:
    if not isinstance(channel, CheckedChannel):
        raise TypeError(f"{demand} a channel, not {type(channel).__name__}")
    return channel.inner
