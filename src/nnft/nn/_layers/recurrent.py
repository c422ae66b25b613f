"""Recurrent layers, which use the same weights at every step."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, PRNGKeyArray

from nnft import activations
from nnft._checks import flag, scalar
from nnft._pytrees import replaced
from nnft.activations import Activation
from nnft.activations._averages.for_layers import Summary
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.nn._inputs import Inputs, Mask
from nnft.nn._layer import ContextLayer, positions_of
from nnft.nn._layers.dense import Dense, projection
from nnft.nn._layers.parameters import (
    NEW_PARAMETERIZATION,
    NEW_RATE,
    Storage,
    check_bias,
    checked_parameterization,
    checked_rate,
)
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.fluctuation import ChannelT, general
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import gaussians
from nnft.nn._settings import Scalar, size


class CellProjections(NamedTuple):
    """The two Dense layers whose sum is one gate."""

    input: Dense
    """It carries the bias."""
    recurrent: Dense


class _Cell(ContextLayer):
    """Each gate sums σw·W state/√width, σu·U x/√channels and σb·b. Padded steps are skipped."""

    spatial: ClassVar[bool] = True
    gates: ClassVar[int] = 1

    width: int = eqx.field(static=True)
    sigma_w: Scalar
    sigma_u: Scalar
    sigma_b: Scalar
    bias: bool = eqx.field(static=True, metadata={"unrecorded": True})
    parameterization: str = eqx.field(static=True, metadata=NEW_PARAMETERIZATION)
    weight_rate: Scalar = eqx.field(metadata=NEW_RATE)
    bias_rate: Scalar = eqx.field(metadata=NEW_RATE)

    def __init__(
        self,
        width: int,
        sigma_w: Scalar = 1.0,
        sigma_u: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
        bias: bool = True,
        parameterization: str = "ntk",
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        self.width, self.sigma_w = size("width", width), scalar("sigma_w", sigma_w)
        self.sigma_u, self.sigma_b = scalar("sigma_u", sigma_u), scalar("sigma_b", sigma_b)
        self.bias = flag("bias", bias)
        check_bias(self.bias, self.sigma_b)
        self.parameterization = checked_parameterization(parameterization)
        self.weight_rate = checked_rate("weight_rate", weight_rate)
        self.bias_rate = checked_rate("bias_rate", bias_rate)

    @abc.abstractmethod
    def step(self, driven: Array, fed: Array, state: Array, cell: Array) -> tuple[Array, ...]:
        """The output, next state and next cell, from each gate's two parts (gates first)."""

    def output_shape(self, shape: Shape) -> Shape:
        return (*positions_of(shape, 1), self.width)

    def parameter_count(self, shape: Shape) -> int:
        return self.gates * self.width * (self.width + shape[-1] + (1 if self.bias else 0))

    def sample_size(self, points: int, shape: Shape) -> int:
        return max(self.parameter_count(shape), self.gates * points * shape[0] * self.width)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        units = self.gates, self.width
        shapes = {"recurrent": (*units, self.width), "input": (*units, shape[-1]), "bias": units}
        storage, draws = self._storage(shape[-1]), gaussians(key, shapes, dtype)
        return {name: kept.stored(draws[name]) for name, kept in storage.items()}

    def projections(self, channels: int) -> CellProjections:
        """The Dense layers of one gate, for an input with this many channels."""
        return CellProjections(
            projection(self, self.width, self.sigma_u, self.sigma_b if self.bias else None),
            projection(self, self.width, self.sigma_w, None),
        )

    def _storage(self, channels: int) -> dict[str, Storage]:
        dense = self.projections(channels)
        of_input, of_bias = dense.input.storage(channels)
        weights = {"recurrent": dense.recurrent.storage(self.width)[0], "input": of_input}
        return weights | {"bias": of_bias} if self.bias else weights

    def _sigmas(self, dtype: DTypeLike) -> list[Array]:
        return [jnp.asarray(sigma, dtype) for sigma in (self.sigma_w, self.sigma_u, self.sigma_b)]

    def forward(self, params: dict[str, Array], inputs: Inputs) -> Inputs:
        x = inputs.zeroed()
        values = {name: s.values(params[name]) for name, s in self._storage(x.shape[-1]).items()}
        driven = jnp.einsum("ptc,gwc->tgpw", x, values["input"], precision="highest")
        driven = driven + values["bias"][:, None] if self.bias else driven

        def step(memory: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            driven, real = now
            fed = jnp.einsum("pn,gwn->gpw", memory[0], values["recurrent"], precision="highest")
            output, *following = self.step(driven, fed, *memory)
            return jnp.where(real[:, None], jnp.stack(following), memory), output

        real = jnp.ones(x.shape[:2], bool) if inputs.mask is None else inputs.mask
        start = jnp.zeros((2, len(x), self.width), driven.dtype)
        return inputs.with_values(lax.scan(step, start, (driven, real.T))[1].swapaxes(0, 1))

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).recurred(self)


class Lstm(_Cell):
    """A long short-term memory, which gives its state at each step. See `Recurrent`."""

    spec_type: ClassVar[str] = "lstm"
    gates: ClassVar[int] = 4

    __init__ = _Cell.__init__

    def step(self, driven: Array, fed: Array, state: Array, cell: Array) -> tuple[Array, ...]:
        z = driven + fed
        admit, keep, show = jax.nn.sigmoid(z[:3])
        cell = keep * cell + admit * jnp.tanh(z[3])
        state = show * jnp.tanh(cell)
        return state, state, cell


class Gru(_Cell):
    """A gated recurrent unit, which gives its state at each step. See `Recurrent`."""

    spec_type: ClassVar[str] = "gru"
    gates: ClassVar[int] = 3

    __init__ = _Cell.__init__

    def step(self, driven: Array, fed: Array, state: Array, cell: Array) -> tuple[Array, ...]:
        reset, keep = jax.nn.sigmoid(driven[:2] + fed[:2])
        state = keep * state + (1 - keep) * jnp.tanh(driven[2] + reset * fed[2])
        return state, state, cell


class RecurrentSummary(NamedTuple):
    """What a recurrent layer knows about each input, at each step."""

    activation: Summary
    mask: Mask | None


class _LeftStep(NamedTuple):
    """What the scan of `Recurrent.kernel_map` reads at one step of the left input."""

    driven: Float[Array, "2 I J ..."]
    """The part of both kernels that comes from the input and the bias."""
    identical: Bool[Array, "I J ..."]
    left: RecurrentSummary
    right: RecurrentSummary | None
    """None where every step on the right is paired with this one."""


class Recurrent(_Cell):
    """zₜ = σw·W φ(zₜ₋₁)/√width + σu·U xₜ/√channels + σb·b, with no σw term at the first step.

    It gives z at every step, so an activation usually follows.

    Args:
        width: The number of units.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in.
        sigma_u: The input weights' standard deviation, times √channels.
        sigma_b: The biases' standard deviation.
        bias: Whether there are biases. Those of σb = 0 still count in the standard NTK.
        parameterization: "ntk" or "standard", which changes the NTK only.
        weight_rate: A factor on the weights' learning rate; 0 freezes them.
        bias_rate: The same for the biases.
    """

    spec_type: ClassVar[str] = "recurrent"

    activation: Activation
    ntk_rates: tuple[Scalar, Scalar, Scalar] | None = eqx.field(metadata={"unrecorded": None})
    """Those of W, U and b, kept at infinite width since standard ones grow with the fan-in."""

    def __init__(
        self,
        width: int,
        activation: ActivationLike = "tanh",
        sigma_w: Scalar = 1.0,
        sigma_u: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
        bias: bool = True,
        parameterization: str = "ntk",
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        rates = weight_rate, bias_rate
        super().__init__(width, sigma_w, sigma_u, sigma_b, bias, parameterization, *rates)
        self.activation, self.ntk_rates = as_activation(activation), None

    def step(self, driven: Array, fed: Array, state: Array, cell: Array) -> tuple[Array, ...]:
        z = driven[0] + fed[0]
        return z, self.activation(z), cell

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        channels = signal.shape[-1]
        dense = self.projections(channels)
        rates = dense.recurrent.ntk_rates(self.width)[0], *dense.input.ntk_rates(channels)
        return replaced(self, width=1, ntk_rates=rates), signal.redrawn()

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return later or masked  # two inputs may have skipped different steps

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, RecurrentSummary]:
        sigma_w, sigma_u, sigma_b = self._sigmas(own.variance.dtype)
        mask = own.inputs.mask

        def step(fed: Array, now: tuple[Array, Array | None]) -> tuple[Array, Array]:
            driven, real = now
            variance = driven + sigma_w**2 * fed
            square = activations.diagonal_averages(self.activation, variance).squares[0]
            return square if real is None else jnp.where(real, square, fed), variance

        driven = (sigma_u**2 * own.variance + sigma_b**2).T
        _, variances = lax.scan(step, 0 * driven[0], (driven, None if mask is None else mask.T))
        averages = activations.diagonal_averages(self.activation, variances.T, mask)
        summary = RecurrentSummary(averages.summary, mask)
        return own.after(self.kernel_map(own.tile, summary, summary), mean=0.0), summary

    def kernel_map(self, tile: Tile, left: RecurrentSummary, right: RecurrentSummary) -> Tile:
        """The kernels between steps t and t′, from those of the input, Kx and Θx.

            K(t,t′) = σb² + σu²·Kx(t,t′) + σw²⟨φφ⟩(t−1,t′−1)
            Θ(t,t′) = b + u·Kx(t,t′) + σu²·Θx(t,t′) + [w⟨φφ⟩ + σw²⟨φ′φ′⟩·Θ](t−1,t′−1)

        w, u and b are the `ntk_rates`: σw², σu² and σb² by default. The terms at t − 1, which is
        the last real step before t, are absent if either step is the first. The scan is over t.
        """
        sigma_w, sigma_u, sigma_b = self._sigmas(tile.nngp.dtype)
        assert self.ntk_rates is not None
        w, u, b = (jnp.asarray(rate, tile.nngp.dtype) for rate in self.ntk_rates)
        driven = sigma_u**2 * tile.nngp + sigma_b**2
        rows, columns = tile.spread(left, right)
        both_driven = jnp.stack([driven, b + u * tile.nngp + sigma_u**2 * tile.ntk])
        steps = _LeftStep(
            both_driven, jnp.broadcast_to(tile.identical, driven.shape), rows, columns
        )
        time_axis = -2 if tile.full else -1
        steps = jax.tree.map(lambda array: jnp.moveaxis(array, time_axis, 0), steps)
        all_columns = jax.tree.map(lambda array: array[0], steps.right)
        if tile.full:
            steps = steps._replace(right=None)

        def step(fed: Array, now: _LeftStep) -> tuple[Array, Array]:
            """`fed` stacks ⟨φφ⟩ and ⟨φ′φ′⟩·Θ of the steps before."""
            row, column = now.left, now.right or all_columns
            nngp = now.driven[0] + sigma_w**2 * fed[0]
            ntk = now.driven[1] + w * fed[0] + sigma_w**2 * fed[1]
            value, slope = activations.pair_averages(
                self.activation, nngp, row.activation, column.activation, now.identical
            )
            following = jnp.stack([value, slope * ntk])
            if tile.full:
                following = _from_previous(following, column.mask)
            if row.mask is not None:
                following = jnp.where(row.mask, following, fed)
            return following, jnp.stack([nngp, ntk])

        _, kernels = lax.scan(step, jnp.zeros_like(steps.driven[0]), steps)
        nngp, ntk = jnp.moveaxis(kernels, 0, time_axis)
        return tile.with_kernels(nngp, ntk)


def _from_previous(values: Array, real: Array | None) -> Array:
    """At each step of the last axis, the value at the last real step before it, or zero."""
    padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)])
    if real is None:
        return padded[..., :-1]
    counted = jnp.where(real, jnp.arange(1, real.shape[-1] + 1), 0)
    previous = jnp.roll(lax.cummax(counted, real.ndim - 1), 1, -1).at[..., 0].set(0)
    return jnp.take_along_axis(padded, previous[None], -1)
