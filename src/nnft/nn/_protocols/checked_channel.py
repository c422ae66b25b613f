"""The channel that a user's own `channel_map` receives, which names the mistakes made with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from jax import Array

from nnft import _checks
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError, NnftError
from nnft.nn._inputs import Inputs, sharing_masks
from nnft.nn._layer import Layer
from nnft.nn._layers.dense import Dense, is_dense
from nnft.nn._protocols.fluctuation import (
    ChannelMean,
    ChannelT,
    Fluctuation,
    GeneralChannel,
    general,
    is_general,
    map_channel,
)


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
        return CheckedChannel(self.inner.scaled(_setting("factor", factor)))

    def normalised(self, eps: float, *, centred: bool) -> "CheckedChannel[ChannelT]":
        return CheckedChannel(self.inner.normalised(_setting("eps", eps, 0), centred=centred))

    def plus(self, other: "CheckedChannel[ChannelT]") -> "CheckedChannel[ChannelT]":
        return CheckedChannel(self.inner.plus(_unwrapped("`plus` takes", other)))

    def times(self, other: "CheckedChannel[ChannelT]") -> "CheckedChannel[ChannelT]":
        def product(both: list[Inputs]) -> Inputs:
            return sharing_masks(both, both[0].x * both[1].x)

        return CheckedChannel(
            general(self.inner).combined([_unwrapped("`times` takes", other)], product)
        )

    def through(self, *layers: Layer) -> "CheckedChannel[ChannelT]":
        channel = self.inner
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(f"`through` takes layers, not {layer!r}")
            channel = map_channel(layer, channel)
        return CheckedChannel(channel)

    def mapped(self, function: Callable[[Array, ChannelMean], Array]) -> "CheckedChannel[ChannelT]":
        return CheckedChannel(general(self.inner).mapped(function))

    @property
    def covers_all_layers(self) -> bool:
        return is_general(self.inner)

    def __getattr__(self, name: str) -> Callable[..., "CheckedChannel[ChannelT]"]:
        """The calls that nnft's own layers make, when a user's layer hands them this channel."""
        if name.startswith("_") or name not in vars(GeneralChannel):
            raise AttributeError(f"a channel has no `{name}`")

        def call(*arguments: object) -> "CheckedChannel[ChannelT]":
            bare = [[c.inner for c in a] if isinstance(a, Sequence) else a for a in arguments]
            return CheckedChannel(getattr(general(self.inner), name)(*bare))

        return call


def _setting(name: str, value: float, *bounds: float) -> float:
    return value if _checks.is_traced(value) else _checks.real(name, value, *bounds)


def checked_channel_map(layer: Fluctuation, channel: ChannelT) -> ChannelT:
    try:
        return _unwrapped("it must return", layer.channel_map(CheckedChannel(channel)))
    except NnftError:
        raise
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"The `channel_map` of {type(layer).__name__} failed: {error}. A channel has only the "
            "methods dense, activated, scaled, normalised, plus, times, through and mapped."
        ) from error


def _unwrapped(demand: str, channel: CheckedChannel[ChannelT]) -> ChannelT:
    if not isinstance(channel, CheckedChannel):
        raise TypeError(f"{demand} a channel, not {type(channel).__name__}")
    return channel.inner
