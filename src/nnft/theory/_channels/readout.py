"""What the output's correlators need of the last hidden layer."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from nnft import nn
from nnft.nn._channels.groups import Context, Mode
from nnft.nn._channels.plan import Plan, Probe, plan
from nnft.nn._channels.signals import Signals
from nnft.nn._channels.weights import gram_matrix, orthogonal_change, root_of_gram


def _first_position(signals: Signals) -> Float[Array, "1+tangents P columns"]:
    stack = signals.stack
    return stack.reshape(*stack.shape[:2], -1, stack.shape[-1])[:, :, 0]


class OutputCovariance(Probe):
    """The covariance of one output f and its tangents ḟ, given the hidden layers.

    Row s·P + a is f(xa) for s = 0, and tangent s after that. Their block with f is G, and that of
    a tangent with itself has the mean Θ.
    """

    readout: nn.Dense

    def __call__(self, context: Context, signals: Signals) -> Array:
        layer, stack = self.readout, _first_position(signals)
        signals.count_parameters(context, layer.width * signals.width)
        gram = seen = gram_matrix(context, stack, signals.weights(context))
        if layer.weights == "orthogonal" and context.mode.purpose != "limit":
            root = root_of_gram(context, gram).rows.reshape(gram.shape)
            family = signals.parts[0].group
            seen += (
                root @ orthogonal_change(context, len(gram), layer, signals.width, family) @ root.T
            )
        copies, points = stack.shape[:2]
        weight_rate, bias_rate = layer.ntk_rates(signals.width)
        is_value = np.arange(copies) == 0
        own = weight_rate * gram[:points, :points] + bias_rate
        return (
            layer.sigma_w**2 * seen
            + layer.sigma_b**2 * np.kron(np.diag(is_value), np.ones((points, points)))
            + jnp.kron(np.diag(~is_value) * 1.0, own)
        )


class OutputKurtosis(Probe):
    """κ·σw⁴·⟨h h h h⟩/n, which weights of excess kurtosis κ add to the fourth cumulant."""

    readout: nn.Dense
    rows: Int[np.ndarray, "entries 4"]

    def __call__(self, context: Context, signals: Signals) -> Array:
        stack, layer = _first_position(signals), self.readout
        factors = stack.reshape(-1, stack.shape[-1])[self.rows]
        context.spend(factors.size, factors.size)
        moments = factors.prod(1) @ signals.weights(context)
        return layer.excess_kurtosis * layer.sigma_w**4 * moments / signals.width


class Output(NamedTuple):
    """A network at some inputs, up to its read-out."""

    net: nn.Sequential
    inputs: nn.Inputs

    @property
    def readout(self) -> nn.Dense:
        """Without one of its own, the network gets one that reads all its last channels."""
        return self.net.readout or nn.Dense(1)

    def plan(self, mode: Mode, probe: Probe | None = None) -> Plan:
        stop = len(self.net.layers) - (self.net.readout is not None)
        probes = {stop: probe or OutputCovariance(self.readout)}
        return plan(self.net, self.inputs, mode, probes, stop)

    def only(self, rows: np.ndarray) -> tuple["Output", np.ndarray]:
        """Without the inputs that these rows do not need, and their new numbers."""
        if not self.net.keeps_rows_apart:
            return self, rows
        used, places = np.unique(rows, return_inverse=True)
        return Output(self.net, self.inputs[used]), places.reshape(rows.shape)
