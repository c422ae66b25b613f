"""The NTK of a `Gain` that an activation follows at once.

With z = γ·h, the derivative of φ(z) by γ is h·φ′(z). Its two factors are not independent, so

    Θ⁺ gains weight_rate·⟨z φ′(z)·z′φ′(z′)⟩/γ²,

in place of weight_rate·K·⟨φ′φ′⟩. That is right only at γ = 0, where the slope is not random.
"""

from collections.abc import Sequence
from itertools import pairwise

import jax.numpy as jnp
from jax import Array

from nnft._pytrees import replaced
from nnft.activations import Activation
from nnft.activations._kinds.builtin import Linear, PiecewiseLinear
from nnft.activations._landmarks.surrogates import Surrogate
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.nn._layer import Layer
from nnft.nn._layers.per_channel.gain import Gain
from nnft.nn._layers.pointwise import Pointwise
from nnft.nn._limit.tile import SelfKernel, Signal, Tile
from nnft.nn._protocols.limit import InputSummary, Limit
from nnft.nn._settings import Scalar


def with_gained_activations(layers: Sequence[Layer]) -> list[Layer]:
    """The same layers, with the NTK of each γ moved into the activation after it, if any."""
    moved = list(layers)
    for index, (gain, after) in enumerate(pairwise(layers)):
        if type(gain) is Gain and type(after) is Pointwise and not gain.frozen:
            phi = after.activation
            differentiable = phi._surrogate == Surrogate.NONE and phi.continuous
            if differentiable and not isinstance(phi, Linear):
                moved[index] = _LeadingGain(gain.gain, gain.bias, gain.weight_rate, gain.bias_rate)
                moved[index + 1] = _GainedActivation(after, gain.gain, gain.weight_rate)
    return moved


class _LeadingGain(Gain):
    """A gain without the NTK of γ, unless γ is zero."""

    __init__ = Gain.__init__

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return replaced(self, weight_rate=self.weight_rate * (self.gain == 0)), signal


class _TimesSlope(Activation):
    """z·φ′(z)."""

    inner: Activation

    def __call__(self, z: Array) -> Array:
        return z * self.inner.with_slope(z)[1]

    @property
    def landmarks(self) -> Landmarks:
        marks = self.inner.landmarks
        return marks._replace(continuous=marks.smooth or set(marks.points) <= {0})


class _GainedActivation(Layer):
    values: Pointwise
    times_slope: Pointwise
    gain: Scalar
    rate: Scalar

    def __init__(self, layer: Pointwise, gain: Scalar, rate: Scalar) -> None:
        phi = layer.activation
        self.values, self.gain, self.rate = layer, gain, rate
        self.times_slope = Pointwise(phi if isinstance(phi, PiecewiseLinear) else _TimesSlope(phi))

    def apply(self, params: None, h: Array) -> Array:
        return self.values.apply(params, h)

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return self, self.values.infinite(signal)[1]

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, InputSummary]:
        (after, first), (term, second) = self.values.own_map(own), self.times_slope.own_map(own)
        return after._replace(tile=self._plus(after.tile, term.tile)), (first, second)

    def kernel_map(self, tile: Tile, left: InputSummary, right: InputSummary) -> Tile:
        each = zip((self.values, self.times_slope), left, right, strict=True)
        return self._plus(*(layer.kernel_map(tile, rows, columns) for layer, rows, columns in each))

    def _plus(self, tile: Tile, term: Tile) -> Tile:
        square = jnp.where(self.gain == 0, jnp.inf, self.gain**2)
        factor = (self.rate / square).astype(tile.ntk.dtype)
        return tile.with_kernels(tile.nngp, tile.ntk + factor * term.nngp)
