"""The questions about depth that are put to populations of channels."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft import nn, sampling
from nnft._pytrees import replaced
from nnft.nn._channels.groups import Context, Mode
from nnft.nn._channels.plan import Plan, Probe, plan
from nnft.nn._channels.readings import Covariance, Limit
from nnft.nn._channels.replicas import Effort, Question, answer
from nnft.nn._channels.signals import Signals
from nnft.nn._layers.recurrent import _Cell
from nnft.sampling import Estimate
from nnft.theory._propagation.statistics import Statistics, mean_squares, statistics
from nnft.theory._propagation.trunk import first_random, has

TINY = 1e-300
ZERO_COUPLING = 1e-9
_SMALLEST_GAP = 1e-14
_LAYERS_PER_TOLERANCE = 32
"""Errors add up over the layers, so each so many of them are allowed the `rtol` again."""
_GAIN = Statistics._fields.index("gain")


def logarithm(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, TINY))


def usual_size(net: nn.Sequential) -> int:
    """A population whose own u, which grows with the depth, stays below one."""
    return max(256, 2 ** math.ceil(math.log2(4 * len(net.layers))))


class _Profile(Probe):
    """Factors that multiply from layer to layer are nearly Gaussian as logarithms.

    The gain is not read so. It also depends on the random change of the data, which no number of
    channels averages out.
    """

    def __call__(self, context: Context, signals: Signals) -> Array:
        context.spend(20 * signals.inputs.x.size, 2 * signals.inputs.x.size)
        found = statistics(signals.inputs, signals.tangents[0], signals.weights(context))
        logs = found._replace(
            variance=jnp.log(jnp.maximum(found.variance, TINY)),
            input_gap=jnp.log(jnp.maximum(found.input_gap, _SMALLEST_GAP)),
            token_gap=jnp.log(jnp.maximum(found.token_gap, _SMALLEST_GAP)),
        )
        return jnp.stack(logs)


def profile_plan(net: nn.Sequential, inputs: nn.Inputs, size: int) -> Plan:
    probes: dict[int, Probe] = dict.fromkeys(
        range(first_random(net) + 1, len(net.layers) + 1), _Profile()
    )
    return plan(net, inputs, Mode(size, "limit", 1, "inputs"), probes)


def log_profile(net: nn.Sequential, inputs: nn.Inputs, size: int, effort: Effort) -> Estimate:
    """Shape (4, layers): the logarithms of the variance, the two gaps and the gain, or NaN."""

    def logs_of(flat: np.ndarray) -> np.ndarray:
        table = flat.reshape(-1, len(Statistics._fields)).T
        return np.vstack([table[:_GAIN], logarithm(table[_GAIN])])

    found = _limit(lambda size: profile_plan(net, inputs, size), logs_of, net, size, effort)
    return sampling.derive(lambda flat: logs_of(flat) + missing_gaps(found.value), found)


def missing_gaps(flat: np.ndarray) -> np.ndarray:
    """Shape (4, layers): NaN where a gap has no pair to be taken over, and otherwise zero."""
    table = Statistics(*flat.reshape(-1, len(Statistics._fields)).T)
    always = np.ones_like(table.gain)
    return np.where(np.array([always, *table[_GAIN + 1 :], always]) > 0.5, 0, np.nan)


def _limit(
    plan_of: Callable[[int], Plan],
    logs_of: Callable[[np.ndarray], np.ndarray],
    net: nn.Sequential,
    size: int,
    effort: Effort,
) -> Estimate:
    tolerances = 1 + len(net.layers) / _LAYERS_PER_TOLERANCE

    def judged(flat: np.ndarray) -> np.ndarray:
        return np.exp(logs_of(flat) / tolerances).reshape(-1, 1)

    return answer(Question(plan_of, Limit, judged, size, strict=False), effort)


class _FirstInput(Probe):
    """The logarithm of the first input's mean square, whose variance over networks is u."""

    def __call__(self, context: Context, signals: Signals) -> Array:
        squares = mean_squares(signals.inputs.x, signals.inputs, signals.weights(context))
        return jnp.log(squares[0] + TINY)


def coupling_plan(net: nn.Sequential, inputs: nn.Inputs, layers: Sequence[int], size: int) -> Plan:
    inputs = inputs[:1] if net.keeps_rows_apart else inputs
    # A probe after every layer keeps equal blocks equal, and so in one compiled loop.
    probes: dict[int, Probe] = dict.fromkeys(range(1, max(layers) + 2), _FirstInput())
    return plan(net, inputs, Mode(size, "influence"), probes, max(layers) + 1)


def coupling(
    net: nn.Sequential, inputs: nn.Inputs, layers: Sequence[int], size: int, effort: Effort
) -> Estimate:
    """u after each of these layers, at leading order in 1/width."""

    def u_of(flat: np.ndarray) -> np.ndarray:
        return flat[max(layers) + 1 :].reshape(-1, len(layers)).sum(0)

    question = Question(
        plan=lambda size: coupling_plan(net, inputs, layers, size),
        reading=lambda plan: Covariance(plan, np.array(layers), by_group=True),
        # After a norm u is zero, and no error is small beside that.
        judged=lambda flat: np.append(u_of(flat), ZERO_COUPLING)[None],
        size=size,
        usual_rtol=0.02,
        strict=False,
    )
    return sampling.derive(u_of, answer(question, effort))


class _ChangedAtFirstStep(nn.Layer):
    """The signal as it is, but with its small change at the first position alone."""

    def apply(self, params: None, h: Array) -> Array:
        return jax.lax.stop_gradient(h).at[:, 0].set(h[:, 0])


class _GainByStep(Probe):
    def __call__(self, context: Context, signals: Signals) -> Array:
        return (signals.tangents[0] ** 2 @ signals.weights(context)).mean(0)


def recurrent_layers(net: nn.Sequential) -> list[int]:
    return [index for index, layer in enumerate(net.layers) if has(nn.Sequential(layer), _Cell)]


def log_gain_through_time(
    net: nn.Sequential, inputs: nn.Inputs, size: int, effort: Effort
) -> Estimate:
    """By step, the last recurrent layer's response to a change at the first step of the first."""
    first, *_, last = 2 * recurrent_layers(net)
    layers = *net.layers[:first], _ChangedAtFirstStep(), *net.layers[first : last + 1]
    net = replaced(net, layers=layers)

    def plan_of(size: int) -> Plan:
        return plan(net, inputs, Mode(size, "limit", 1, "inputs"), {len(layers): _GainByStep()})

    return sampling.derive(logarithm, _limit(plan_of, logarithm, net, size, effort))
