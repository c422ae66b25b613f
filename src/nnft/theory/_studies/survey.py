"""Any network on one data set, layer by layer: calculated, and measured."""

from dataclasses import dataclass
from itertools import combinations
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks, _memory, kernels, nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft._pytrees import replaced
from nnft.errors import InputError, NoTheoryError, NumericalError, TooLargeError
from nnft.jobs.checkpoints.fingerprint import stored_as
from nnft.jobs.scope import Executor
from nnft.nn._inputs import checked_inputs
from nnft.nn._limit.plan import signal_of
from nnft.nn._sequential import as_network
from nnft.sampling import Estimate
from nnft.sampling._draws import collect
from nnft.sampling._measure import MIN_SAMPLES
from nnft.theory._probes import relative_variance
from nnft.theory._propagation.phase import DepthStudy, study_depth
from nnft.theory._propagation.profile import Propagation, drawing_cost
from nnft.theory._propagation.trunk import first_random
from nnft.theory._studies.arguments import checked_effort
from nnft.theory._studies.diagnosis import choose_rows

_MOST_ENTRIES, _ROOM_FOR_ALL = 1e10, 5e8
_NUMBERS_DRAWN = 1.5e8
_MOST_NUMBERS_PER_NETWORK = 3e7


Values = TypeVar("Values", np.ndarray, Estimate)


class LayerProfile(NamedTuple, Generic[Values]):
    """Two numbers after each layer, averaged over positions."""

    variance: Values
    """The mean square of the units, averaged over the inputs."""
    correlation: Values
    """The mean cosine between different inputs."""


class Measured(NamedTuple):
    """What sampled networks gave."""

    profile: LayerProfile[Estimate]
    u: Estimate
    """At each layer, the relative variance over networks of the first input's mean square."""
    gain: Estimate
    """At each layer, the factor on the mean square of a small change to the inputs."""
    kernel: Estimate
    """The last layer's, shape (P, P)."""


@dataclass(frozen=True, repr=False)
class Survey(Brief):
    """What `survey` found. A part that is None has its reason in `missing`."""

    net: nn.Sequential
    rows: np.ndarray
    data_shape: tuple[int, ...]
    data_mean_square: float
    """For token ids, that of their vectors."""
    first: int
    """The index of the first layer with parameters, where the profiles start."""
    calculated: LayerProfile[np.ndarray] | None
    """From the kernels' formulas, and so exact."""
    kernel: np.ndarray | None
    measured: Measured | None
    missing: dict[str, str]
    seed: int
    depth: DepthStudy | None
    """The gain, the tokens, u, the phase and the critical scale, from sampled channels."""

    @property
    def propagation(self) -> Propagation | None:
        return None if self.depth is None else self.depth.propagation


@stored_as("_Draw")
class _ProfileDraw(eqx.Module):
    net: nn.Sequential

    def __call__(self, key: PRNGKeyArray, x: Array) -> Array:
        table, *rest = self.net.layers
        if not isinstance(table, nn.Embedding):
            return self.net.draw_profile(key, x)
        key, other = jax.random.split(key)  # ids cannot change a little, so their vectors do
        vectors = table.sample(other, self.net.attached(x)).x
        return replaced(self.net, layers=(nn.Scale(), *rest)).draw_profile(key, vectors)


@sampling.long_job("effort")
def survey(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    rows: int = 12,
    seed: int = 0,
    effort: float = 1.0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Survey:
    """Follow the data through any network's layers, at infinite width and in sampled networks.

    It also finds the network's phase, and the σw or branch scale that makes it critical.

    Args:
        net: Any network.
        x: The inputs, as an array or as `nn.Inputs`.
        rows: How many rows of `x` to use, from 2 to 64: a typical one, and a seeded choice.
        seed: Equal seeds give equal draws.
        effort: Scales the number of networks and channels drawn, from 0.01 to 10,000.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `effort` extends it.
    """
    net, inputs, seed = as_network(net), checked_inputs("x", x), _checks.seed(seed)
    net.check_shape("x", inputs.shape)
    effort = checked_effort(effort)
    if net.deterministic or len(inputs) < 2:
        raise InputError("A survey needs a network with parameters, and at least two inputs.")
    own_graphs = any(
        isinstance(layer, nn.Aggregate) and not layer.pointwise for layer in net.walk()
    )
    flat = inputs.x.reshape(len(inputs), -1)
    chosen = choose_rows(flat, _checks.integer("rows", rows, 2, 64), seed)
    chosen = np.arange(len(inputs)) if own_graphs else chosen
    first = first_random(net)
    calculated, kernel, measured, depth, missing = None, None, None, None, {}
    try:
        nngp = _layer_kernels(net, inputs[chosen], effort, in_pairs=not own_graphs)
        if not np.isfinite(nngp).all():
            kernels.kernel(net, inputs[chosen])  # raises the error that names the layer
        calculated, kernel = _profile(nngp), nngp[-1]
    except (NoTheoryError, NumericalError, TooLargeError) as error:
        missing["calculated"] = str(error)
    try:
        depth = study_depth(net, net.checked(inputs[chosen]), seed, effort)
    except (NoTheoryError, NumericalError, TooLargeError) as error:
        missing["depth"] = str(error)
    try:
        measured = _measure(*net.accept(inputs[chosen], "float64"), first, seed, effort)
    except (NumericalError, TooLargeError) as error:
        if calculated is None and depth is None:
            raise
        missing["measured"] = str(error)
    mean_square = float(np.vdot(flat, flat) / flat.size)
    if isinstance(table := net.layers[0], nn.Embedding):
        mean_square = float(table.sigma) ** 2
    parts = calculated, kernel, measured, missing
    return Survey(net, chosen, inputs.shape, mean_square, first, *parts, seed, depth)


def _layer_kernels(net: nn.Sequential, x: nn.Inputs, effort: float, in_pairs: bool) -> np.ndarray:
    """Shape (layers, P, P). Large inputs go through two at a time."""
    _, signal = net.infinite(signal_of(x, len(x))._replace(full=False))
    pair_bytes = 8 * signal.working
    if len(x) ** 2 * signal.work > _MOST_ENTRIES * max(effort, 1):
        raise TooLargeError(
            f"The kernels of these inputs have {len(x) ** 2 * signal.work:.0e} entries over all "
            "layers. Raise the effort, or use fewer rows or smaller inputs."
        )
    groups = [np.arange(len(x))]
    if in_pairs and len(x) ** 2 * pair_bytes > _ROOM_FOR_ALL:
        groups = list(np.array(list(combinations(range(len(x)), 2))))
    size = len(groups[0]) ** 2 * pair_bytes
    _memory.within_budget(
        "Following the kernels", size, _memory.DEFAULT_MEMORY, "Use smaller inputs"
    )
    parts = sampling.gather(
        lambda rows: np.array(list(kernels.by_layer(net, x[rows]).values())),
        len(groups),
        "Kernels",
        item=groups.__getitem__,
        most_workers=_memory.memory_bytes(_memory.DEFAULT_MEMORY) // size,
    )
    whole = np.empty((len(parts[0]), len(x), len(x)))
    for rows, part in zip(groups, parts, strict=True):
        whole[:, rows[:, None], rows] = part
    return whole


def _profile(grams: np.ndarray) -> LayerProfile[np.ndarray]:
    variances = np.diagonal(grams, 0, -2, -1)
    std = np.sqrt(np.where(variances > 0, variances, np.inf))
    cosines = grams / std[..., None] / std[..., None, :]
    return LayerProfile(
        variances.mean(-1), cosines[..., *np.triu_indices(grams.shape[-1], 1)].mean(-1)
    )


def affordable_networks(net: nn.Sequential, shape: tuple[int, ...], effort: float) -> int:
    """How many networks to draw with all their weights, at inputs of this shape."""
    cost = drawing_cost(net, shape)
    if cost.total > _MOST_NUMBERS_PER_NETWORK * effort:
        raise TooLargeError(
            f"One network of this size takes {cost.total:.0e} numbers to sample. Raise the effort, "
            "or use fewer rows."
        )
    return int(np.clip(effort * _NUMBERS_DRAWN / cost.total, MIN_SAMPLES, 2000 * max(effort, 1)))


def _measure(net: nn.Sequential, x: np.ndarray, first: int, seed: int, effort: float) -> Measured:
    samples = affordable_networks(net, x.shape, effort)
    cost = drawing_cost(net, x.shape)._replace(kept=len(net.layers) * (len(x) ** 2 + 1))
    draws = collect(
        _ProfileDraw(net), x, cost, samples=samples, seed=seed, memory=_memory.DEFAULT_MEMORY
    )
    if (readout := net.readout) is not None and len(net.layers) > 1:
        # Its few units would only add noise to what the layer before it gives exactly.
        draws[:, -1] = readout.sigma_w**2 * draws[:, -2]
        draws[:, -1, :-1] += readout.sigma_b**2
    draws = draws[:, first:]
    grams = draws[..., :-1].reshape(samples, -1, len(x), len(x))
    u = relative_variance(grams[..., 0, 0])
    means = sampling.mean(grams)
    profile = LayerProfile(
        sampling.derive(lambda grams: _profile(grams).variance, means),
        sampling.derive(lambda grams: _profile(grams).correlation, means),
    )
    return Measured(profile, u, sampling.mean(draws[..., -1]), means[-1])
