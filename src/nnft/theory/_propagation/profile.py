"""The signal, its correlations and its gradients after each layer: calculated, and measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling
from nnft._display import Tabular
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.nn._channels.replicas import Effort
from nnft.nn._inputs import checked_inputs
from nnft.nn._repeats import by_run, find_runs, fold, stack_by_layer
from nnft.nn._sequential import as_network
from nnft.sampling import Estimate
from nnft.sampling._draws import collect
from nnft.sampling._ensemble import Cost
from nnft.sampling._measure import MIN_SAMPLES
from nnft.theory._probes import relative_variance
from nnft.theory._propagation import channels
from nnft.theory._propagation.laws import FEWEST_BLOCKS, DepthLaw, depth_law
from nnft.theory._propagation.statistics import Statistics, mean_squares, statistics
from nnft.theory._propagation.trunk import (
    Trunk,
    before_norm,
    coupling_layer,
    find_trunk,
    first_random,
)

QUANTITIES = ("variance", "decorrelation", "token_decorrelation", "gain")
_RESOLVED_GAP = 1e-8
"""Smaller gaps 1 − c are lost in the rounding of a covariance's root."""


@dataclass(frozen=True, repr=False)
class Propagation(Tabular):
    """Estimates after each of `layers`, and how they go with the depth. Padding is left out."""

    layers: Int[np.ndarray, " layers"]
    """The network's layers from the first with parameters on."""
    logs: Estimate
    """Shape (4, layers): the logarithms of the variance, of both 1 − cosines, and of the gain."""
    u_layers: Int[np.ndarray, " chosen"]
    u: Estimate | None
    """After each of `u_layers`: Var/mean², over networks, of the first input's mean square."""
    trunk: Trunk

    @property
    def variance(self) -> Estimate:
        """The mean square of the units."""
        return sampling.derive(np.exp, self.logs[0])

    @property
    def correlation(self) -> Estimate:
        """The mean cosine between different inputs at one position. NaN for a single input."""
        return 1 - sampling.derive(np.exp, self.logs[1])

    @property
    def token_correlation(self) -> Estimate:
        """The mean cosine between different positions of one input. NaN without positions."""
        return 1 - sampling.derive(np.exp, self.logs[2])

    @property
    def gain(self) -> Estimate:
        """The factor on the mean square of a small random change of the inputs.

        Token ids cannot change a little, so their vectors do.
        """
        return sampling.derive(np.exp, self.logs[3])

    @property
    def block_ends(self) -> Int[np.ndarray, " 1+blocks"]:
        """The layer after which the first block starts, and then the last layer of each block."""
        return self.trunk.ends

    def by_block(self, quantity: str) -> Estimate:
        """The logarithm at each of `block_ends`. Variance and gain leave out what pools do."""
        logs = self.logs[QUANTITIES.index(quantity)]
        if quantity in ("variance", "gain"):
            return sampling.derive(self.trunk.without_pools, logs)
        return logs[self.trunk.ends - self.layers[0]]

    def change(self, quantity: str) -> Estimate:
        """That of its logarithm, over all the blocks."""
        logs = self.by_block(quantity)
        return logs[-1] - logs[0]

    @cached_property
    def laws(self) -> dict[str, DepthLaw]:
        """For "variance", "decorrelation" and "token_decorrelation" (1 − cosine), and "gain".

        It needs four blocks. A quantity that is missing or zero has no law.
        """
        laws = {}
        for name in QUANTITIES if self.trunk.blocks >= FEWEST_BLOCKS else ():
            logs = self.by_block(name)
            if name.endswith("decorrelation"):
                logs = logs[: np.cumprod(logs.value > np.log(_RESOLVED_GAP)).sum()]
            elif (zero := self.logs.value[QUANTITIES.index(name)] <= np.log(channels.TINY)).any():
                logs = logs[: (self.trunk.ends < self.layers[zero.argmax()]).sum()]
            if len(logs) > 1:
                laws[name] = depth_law(logs)
        return laws

    def table(self) -> tuple[Sequence[str], Sequence[Sequence[object]]]:
        u = dict(zip(self.u_layers, self.u or (), strict=True))
        columns = self.variance, self.correlation, self.token_correlation, self.gain
        rows = [
            [layer, *(None if np.isnan(cell.value) else cell for cell in cells), u.get(layer)]
            for layer, *cells in zip(self.layers, *columns, strict=True)
        ]
        return ("layer", "variance", "inputs' cosine", "tokens' cosine", "gain", "u"), rows


def checked_problem(
    net: nn.Sequential, x: ArrayLike | nn.Inputs
) -> tuple[nn.Sequential, nn.Inputs]:
    net = as_network(net)
    if net.deterministic:
        raise InputError("The network has no parameters, so there is nothing random to follow.")
    return net, net.checked(checked_inputs("x", x))


def spread_layers(net: nn.Sequential, trunk: Trunk, count: int) -> list[int]:
    """The ends of evenly spread blocks, and the layer before the read-out."""
    blocks = np.ceil(np.arange(1, count + 1) * trunk.blocks / count).astype(int)
    ends = (before_norm(net, end) for end in trunk.ends[blocks])
    return sorted({coupling_layer(net), *(min(end, coupling_layer(net)) for end in ends)})


def calculated(net: nn.Sequential, inputs: nn.Inputs, size: int, effort: Effort) -> Propagation:
    """All but u."""
    layers = np.arange(first_random(net), len(net.layers))
    logs = channels.log_profile(net, inputs, size, effort)
    return Propagation(layers, logs, np.zeros(0, int), None, find_trunk(net, inputs.shape[1:]))


@sampling.long_job("memory")
def propagation(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    u_layers: Sequence[int] | None = None,
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Propagation:
    """The variance, the correlations and the gain after each layer at infinite width, and u.

    Args:
        net: Any network.
        x: A few inputs, as an array or as `nn.Inputs`. They are one batch for a batch norm.
        u_layers: The layers after which to give u. Each costs a backward pass, so by default they
            are the ends of four blocks and the layer before the read-out, each before its norm if
            it ends in one. `[]` leaves u out.
        rtol: The relative error wanted, and as much again for every 32 layers. By default 1%, or
            what some seconds of work give.
        samples: How many channels to draw, in place of `rtol`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file from which the same call continues.

    Examples:
        Each block doubles the variance, and the square of a small change:

        >>> from nnft import nn, theory
        >>> net = nn.Sequential(nn.Dense(64), nn.repeat(4, nn.Residual(nn.Dense(64))))
        >>> found = theory.propagation(net, [[1.0, 1.0]], u_layers=[])
        >>> found.laws["gain"].kind, round(float(found.variance.value[2]))
        ('exponential', 4)
    """
    (net, inputs), effort = checked_problem(net, x), Effort.checked(rtol, samples, seed, memory)
    trunk, size = find_trunk(net, inputs.shape[1:]), channels.usual_size(net)
    layers = np.arange(first_random(net), len(net.layers))
    if u_layers is None:
        chosen = spread_layers(net, trunk, 4)
    else:
        _checks.instance("u_layers", u_layers, Sequence | np.ndarray, "a list of layer numbers")
        chosen = [_checks.integer("u_layers", each, layers[0], layers[-1]) for each in u_layers]
    logs = channels.log_profile(net, inputs, size, effort)
    u = channels.coupling(net, inputs, chosen, size, effort) if chosen else None
    return Propagation(layers, logs, np.array(chosen, int), u, trunk)


def drawing_cost(net: nn.Sequential, shape: tuple[int, ...]) -> Cost:
    """That of one network with its weights and a small change. A table gives only the rows used."""
    if isinstance(table := net.layers[0], nn.Embedding):
        net = nn.Sequential(nn.Scale(), *net.layers[1:])
        shape = shape[0], *table.output_shape(shape[1:])
    cost = net.explicit().cost(shape)
    return cost._replace(peak=2 * cost.peak)


class _StatisticsDraw(eqx.Module):
    """After each layer of one network, its `Statistics` and the first input's mean square."""

    net: nn.Sequential

    def __call__(self, key: PRNGKeyArray, x: Array) -> Float[Array, "layers 7"]:
        def step(
            state: tuple[nn.Inputs, Array], layer: nn.Layer, key: PRNGKeyArray
        ) -> tuple[tuple[nn.Inputs, Array], Array]:
            inputs, change = state
            if isinstance(layer, nn.Embedding):
                key, other = jax.random.split(key)
                inputs = layer.sample(key, inputs)
                change = jax.random.rademacher(other, inputs.shape, x.dtype)
            else:
                params, before = layer.init(key, inputs.shape[1:], x.dtype), inputs

                def run(h: Array) -> tuple[Array, nn.Inputs]:
                    output = layer.forward(params, before.with_values(h))
                    return output.x, output

                _, change, inputs = jax.jvp(run, (inputs.x,), (change,), has_aux=True)
            weights = jnp.full(inputs.shape[-1], 1 / inputs.shape[-1])
            first = mean_squares(inputs.x, inputs, weights)[0]
            return (inputs, change), jnp.stack([*statistics(inputs, change, weights), first])

        keys = jax.random.split(key, len(self.net.layers) + 1)
        start = self.net.attached(x), jax.random.rademacher(keys[-1], x.shape, x.dtype)
        runs = find_runs(self.net.layers, self.net.shapes(x.shape[1:]))
        return stack_by_layer(fold(step, start, runs, by_run(keys, runs))[1])


@sampling.long_job("memory")
def measure_propagation(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    samples: int = 256,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Propagation:
    """What `propagation` calculates, as means over networks with all their weights.

    Args:
        net: Any network, which keeps its widths.
        x: A few inputs, as an array or as `nn.Inputs`.
        samples: How many networks to draw.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.
    """
    (net, inputs), seed = checked_problem(net, x), _checks.seed(seed)
    samples = _checks.integer("samples", samples, MIN_SAMPLES, 10**7)
    kept = (len(Statistics._fields) + 1) * len(net.layers)
    cost = drawing_cost(net, inputs.shape)._replace(kept=kept)
    attached, values = net.accept(inputs, "float64")
    draws = collect(
        _StatisticsDraw(attached), values, cost, samples=samples, seed=seed, memory=memory
    )
    layers = np.arange(first_random(net), len(net.layers))
    draws = draws[:, layers]
    missing = channels.missing_gaps(draws[..., :-1].mean(0))
    means = sampling.mean(draws[..., : len(QUANTITIES)].swapaxes(1, 2))
    logs = sampling.derive(lambda means: channels.logarithm(means) + missing, means)
    u = relative_variance(draws[..., -1])
    return Propagation(layers, logs, layers, u, find_trunk(net, inputs.shape[1:]))
