"""The infinite-width kernels of any network, from sampled channels."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.jobs.scope import Executor
from nnft.kernels._analytic.assembly import as_kernel, kinds_of
from nnft.nn._channels.groups import Context, Mode
from nnft.nn._channels.plan import Probe, plan
from nnft.nn._channels.population import Population
from nnft.nn._channels.readings import Limit
from nnft.nn._channels.replicas import Effort, Question, answer
from nnft.nn._channels.signals import Signals
from nnft.nn._inputs import checked_inputs, matched
from nnft.nn._protocols.fluctuation import ChannelT
from nnft.nn._sequential import as_network
from nnft.sampling import Estimate
from nnft.sampling._statistics.estimate import BLOCKS, with_deviations

_USUAL_RTOL = 0.003


class _OverClasses(nn.Softmax):
    """A last softmax, whose classes do not grow with the width."""

    def channel_map(self, channel: ChannelT) -> ChannelT:
        assert isinstance(channel, Population)
        return channel.in_blocks(self)


class _Kernels(Probe):
    """The NNGP and, with a tangent, the NTK, between the first inputs and those from `split` on.

    A read-out's kernels follow from what it reads, which spares the noise of its own channels.
    """

    readout: nn.Dense | None
    split: int = eqx.field(static=True)

    def __call__(self, context: Context, signals: Signals) -> Array:
        stack = signals.stack.reshape(*signals.stack.shape[:2], -1, signals.stack.shape[-1])
        left, right = stack[:, : self.split or None], stack[:, self.split :]
        kernels = jnp.einsum("kipc,kjqc->kijpq", left * signals.weights(context), right)
        context.spend(kernels.size * stack.shape[-1], kernels.size + stack.size)
        if self.readout is None:
            return kernels
        weight_rate, bias_rate = self.readout.ntk_rates(signals.width)
        own = jnp.stack(
            [0 * kernels[0] + self.readout.sigma_b**2, weight_rate * kernels[0] + bias_rate]
        )
        return self.readout.sigma_w**2 * kernels + own[: len(kernels)]


@sampling.long_job("memory")
def limit(
    net: nn.Sequential,
    x1: ArrayLike | nn.Inputs,
    x2: ArrayLike | nn.Inputs | None = None,
    *,
    kind: str = "both",
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> nn.Kernel:
    """The infinite-width NNGP and NTK of any network, as `Estimate`s without a bias in 1/width.

    It serves layers that have no formula: max pools, batch norms, LSTMs and the usual attention.
    `x1` and `x2` go through as one batch. The shapes are those of `nnft.kernel`.

    Args:
        net: Any network.
        x1: Inputs of shape (P1, positions…, channels), or `nn.Inputs`.
        x2: Other inputs. Without them, the kernels are those of `x1` with itself.
        kind: "nngp" or "ntk" for that kernel alone. The NNGP alone is a few times faster.
        rtol: The error wanted, relative to the largest entry. By default 0.3%, or what some seconds
            of work give.
        samples: How many channels to draw, in place of `rtol`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file from which the same call continues.

    Examples:
        The larger of two independent units has a mean square of one:

        >>> from nnft import kernels, nn
        >>> net = nn.Sequential(nn.Dense(8), nn.MaxPool(2), nn.Flatten(), nn.Dense(1))
        >>> found = kernels.limit(net, [[[1.0, 1.0], [1.0, -1.0]]], kind="nngp", rtol=0.02).nngp
        >>> bool(abs(found.value - 1) < 4 * found.error)
        True
    """
    net, kinds = as_network(net), kinds_of(kind)
    effort = Effort.checked(rtol, samples, seed, memory)
    _checks.concrete("net", net)
    inputs = first = checked_inputs("x1", x1)
    if x2 is not None:
        x2 = _checks.same_columns("x2", x2, x1)
        inputs = nn.Inputs.joined(*matched(first, checked_inputs("x2", x2)))
    inputs = net.checked(inputs)
    if type(net.layers[-1]) is nn.Softmax:
        net = nn.Sequential(*net.layers[:-1], _OverClasses())
    split, tangents = 0 if x2 is None else len(first), int("ntk" in kinds)
    stop = len(net.layers) - (net.readout is not None)
    probes = {stop: _Kernels(net.readout, split)}
    question = Question(
        plan=lambda size: plan(net, inputs, Mode(size, "limit", tangents), probes, stop),
        reading=Limit,
        judged=lambda flat: flat.reshape(1 + tangents, -1)[-len(kinds) :],
        size=256,
        usual_rtol=_USUAL_RTOL,
    )
    found = answer(question, effort)
    positions = net.output_shape(inputs.shape[1:])[:-1]
    shape = 1 + tangents, len(first), len(inputs) - split, *positions, *positions
    places = np.arange(math.prod(shape)).reshape(shape)[-len(kinds) :]
    return as_kernel(kinds, [_allowing_for_rare_events(found[each]) for each in places])


def _allowing_for_rare_events(kernel: Estimate) -> Estimate:
    """An entry at which every channel was zero is as uncertain as one more channel could be."""
    unseen = (kernel.value == 0) & (kernel.error == 0)
    floor = (np.abs(kernel.value).max() or 1.0) / kernel.samples / BLOCKS**0.5
    return with_deviations(kernel, np.where(unseen, floor, kernel.deviations), kernel.reliable)
