"""The `Channel` that covers all layers: many sampled channels at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from nnft._pytrees import replaced
from nnft.activations import Activation
from nnft.errors import NoTheoryError
from nnft.nn._channels import attention, recurrence, weights
from nnft.nn._channels.groups import Context
from nnft.nn._channels.separable import WithFixedMean
from nnft.nn._channels.signals import Part, Signals, with_tangents
from nnft.nn._channels.softening import activation_for, softened_maximum
from nnft.nn._inputs import Inputs, sharing_masks
from nnft.nn._layer import Layer
from nnft.nn._layers.affine import Affine
from nnft.nn._layers.attention import Attention
from nnft.nn._layers.norms import LayerNorm, RmsNorm
from nnft.nn._layers.pooling import MaxPool
from nnft.nn._layers.recurrent import _Cell
from nnft.nn._layers.tokens.embedding import Embedding
from nnft.nn._protocols.finite import Params
from nnft.nn._protocols.fluctuation import ChannelMean

_FEWEST_FOR_SOFTMAX = 100


@dataclass(frozen=True)
class Population:
    """A signal as `context.mode.size` independent channels, whatever its real width."""

    covers_all_layers: ClassVar[bool] = True

    context: Context
    signals: Signals

    def _with(self, signals: Signals) -> Self:
        return replace(self, signals=signals)

    def _applied(
        self, function: Callable[..., Inputs], *others: Self, params: Params = None
    ) -> Self:
        """function(params, inputs, other inputs…), with the tangents that follow."""
        every = [each.signals for each in (self, *others)]

        def run(params: Params, *values: Array) -> tuple[Array, Inputs]:
            given = (each.inputs.with_values(x) for each, x in zip(every, values, strict=True))
            output = function(params, *given)
            return output.x, output.with_values(None)

        x, tangents, like = with_tangents(
            run,
            [params, *(each.inputs.x for each in every)],
            [self.context.random_like(params), *(each.tangents for each in every)],
        )
        size = x.size + tangents.size
        self.context.spend(30 * size, size)
        return self._with(Signals(like.with_values(x), tangents, self.signals.parts))

    def _elementwise(self, function: Callable[[Array], Array]) -> Self:
        return self._applied(lambda _, inputs: inputs.with_values(function(inputs.x)))

    # Each channel alone

    def activated(self, activation: Activation) -> Self:
        if self.signals.is_data:
            return self._elementwise(activation)
        return self._elementwise(activation_for(self.context, activation))

    def scaled(self, factor: float) -> Self:
        return self._elementwise(lambda h: factor * h)

    def largest(self, layer: MaxPool) -> Self:
        mode = self.context.mode
        maximum = softened_maximum if mode.purpose == "influence" and mode.tangents else jnp.maximum
        return self._applied(lambda _, inputs: layer.pooled(inputs, maximum))

    def separately(self, layer: Layer) -> Self:
        context, shape, key = self.context, self.signals.real_shape, self.context.new_key()
        if not layer.is_built_in:
            context.ledger.untested.append((layer, shape))
            if any(
                layer.output_shape((*shape[:-1], n))[-1] != n for n in (shape[-1], shape[-1] + 1)
            ):
                raise NoTheoryError("it sets the number of channels, and has no `channel_map`")
        if not jax.tree.leaves(jax.eval_shape(lambda: layer.init(key, shape))):
            return self._applied(layer.forward)
        sampled = self._sampled()
        sampled.signals.count_parameters(context, layer.parameter_count(shape))
        params = layer.init(key, sampled.signals.inputs.shape[1:])
        return sampled._applied(layer.forward, params=params)

    def _sampled(self) -> Self:
        """With columns of the data dealt out evenly to a population, which can then be random."""
        context, signals = self.context, self.signals
        stacks, parts = signals.split(context.mode.size), list(signals.parts)
        for index, part in enumerate(parts):
            if part.group is None:
                width = part.width * part.copies
                stacks[index] = stacks[index][..., context.shared_by_pairs(width)]
                parts[index] = Part(context.new_group("data", width), width)
        return self._with(Signals.unstacked(jnp.concatenate(stacks, -1), signals.inputs, parts))

    # Averages over channels

    def averaging(self, function: Callable[[Inputs, ChannelMean], Array]) -> Self:
        weights = self.signals.weights(self.context)

        def mean(values: Array) -> Array:
            return (values @ weights)[..., None]

        return self._applied(lambda _, inputs: inputs.with_values(function(inputs, mean)))

    def mapped(self, function: Callable[[Array, ChannelMean], Array]) -> Self:
        self.context.ledger.untested.append((WithFixedMean(function), self.signals.real_shape))
        return self.averaging(lambda inputs, mean: function(inputs.x, mean))

    def normalised(self, eps: float, *, centred: bool) -> Self:
        return (LayerNorm if centred else RmsNorm)(eps).channel_map(self)

    def softmax(self) -> Self:
        if self.signals.width < _FEWEST_FOR_SOFTMAX and not self.signals.is_data:
            raise NoTheoryError(
                f"its {self.signals.width} channels are too few for their sum to be near its mean. "
                "kernels.estimate and nnft.measure sample such a network"
            )

        def softmax(inputs: Inputs, mean: ChannelMean) -> Array:
            raised = jnp.exp(inputs.x - jax.lax.stop_gradient(inputs.x.max(-1, keepdims=True)))
            return raised / (self.signals.width * mean(raised))

        return self.averaging(softmax)

    def in_blocks(self, layer: Layer) -> Self:
        """A layer over the output's units, whose number stays finite: a block for each network."""
        units = self.signals.width
        if len(self.signals.parts) > 1 or self.signals.parts[0].copies > 1:
            raise NoTheoryError("it needs units of one kind, so put a Dense layer before it")
        self.context.need_multiple(4 * units)

        def by_block(h: Array) -> Array:
            # A plan's first guess at the size may be no multiple.
            padded = jnp.pad(h, [(0, 0)] * (h.ndim - 1) + [(0, -h.shape[-1] % units)])
            blocks = layer.apply(None, padded.reshape(*h.shape[:-1], -1, units))
            return blocks.reshape(padded.shape)[..., : h.shape[-1]]

        return self._elementwise(by_block)

    # New weights

    def dense(self, layer: Affine) -> Self:
        return self._with(weights.affine(self.context, self.signals, layer))

    convolved = dense

    def looked_up(self, layer: Embedding) -> Self:
        if not self.signals.is_data:
            raise NoTheoryError("it must read the token ids themselves")
        return self._with(weights.embedding(self.context, self.signals, layer))

    def attended(self, layer: Attention) -> Self:
        real = self._applied(lambda _, inputs: inputs.with_values(inputs.zeroed()))
        placed = None if layer.embedding is None else real.separately(layer.embedding).signals
        return self._with(attention.attend(self.context, real.signals, placed, layer))

    def recurred(self, layer: _Cell) -> Self:
        real = self._applied(lambda _, inputs: inputs.with_values(inputs.zeroed()))
        return self._with(recurrence.recur(self.context, real.signals, layer))

    # Several signals

    def plus(self, other: Self) -> Self:
        return self.combined([other], lambda both: sharing_masks(both, both[0].x + both[1].x))

    def combined(self, others: Sequence[Self], join: Callable[[list[Inputs]], Inputs]) -> Self:
        every = [self, *others]
        if len(widths := {each.signals.width for each in every}) > 1:
            raise NoTheoryError(f"it joins signals of {min(widths)} and of {max(widths)} units")
        if not all(each.signals.is_data for each in every):
            every = [each._sampled() for each in every]
            model = max(every, key=lambda each: each.signals.inputs.shape[-1])
            every = [each._aligned(model.signals.parts) for each in every]
        return every[0]._applied(lambda _, *signals: join(list(signals)), *every[1:])

    def _aligned(self, parts: tuple[Part, ...]) -> Self:
        """The same signal, as one whose channels are those of `parts`."""
        ledger, own, size = self.context.ledger, self.signals.parts, self.context.mode.size
        if [part[1:] for part in own] == [part[1:] for part in parts]:
            ledger.joins += [(a.group, b.group) for a, b in zip(parts, own, strict=True)]  # type: ignore[misc]
            return self._with(replaced(self.signals, parts=parts))
        # Channels that nothing has averaged yet are interchangeable, so each part takes others.
        group, copies = own[0].group, sum(part.copies for part in parts)
        if len(own) > 1 or own[0].copies > 1 or group in ledger.read or not ledger.groups[group]:  # type: ignore[index]
            raise NoTheoryError(
                "it joins signals whose channels are split in different ways, as after Concat or "
                "Flatten. End all branches but one in a layer with weights"
            )
        ledger.joins.append((parts[0].group, group))  # type: ignore[arg-type]
        ledger.rows = max(ledger.rows, copies)
        quarters = self.signals.stack.reshape(*self.signals.stack.shape[:-1], 4, size // 4)
        stack = jnp.concatenate([jnp.roll(quarters, turn, -1) for turn in range(copies)], -2)
        stack = stack.reshape(*stack.shape[:-2], -1)
        return self._with(Signals.unstacked(stack, self.signals.inputs, parts))

    def beside(self, others: Sequence[Self]) -> Self:
        every = [each.signals for each in (self, *others)]
        stack = jnp.concatenate([each.stack for each in every], -1)
        like = sharing_masks([each.inputs for each in every], stack[0])
        parts = [part for each in every for part in each.parts]
        return self._with(Signals.unstacked(stack, like, parts))

    def flattened(self) -> Self:
        real = self._applied(lambda _, inputs: inputs.with_values(inputs.zeroed())).signals
        positions = real.inputs.x[0, ..., 0].size
        stacks = [part.reshape(*part.shape[:2], -1) for part in real.split(self.context.mode.size)]
        parts = [part._replace(copies=part.copies * positions) for part in real.parts]
        like = replaced(real.inputs, mask=None)
        return self._with(Signals.unstacked(jnp.concatenate(stacks, -1), like, parts))
