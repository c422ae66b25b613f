"""The kernels of any network, averaged over sampled finite ones."""

import math
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, nn, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.jobs.checkpoints.fingerprint import stored_as
from nnft.jobs.scope import Executor
from nnft.kernels._analytic.assembly import as_kernel, kinds_of
from nnft.kernels._empirical.gradients import gram
from nnft.kernels._empirical.kernel import Model
from nnft.nn._inputs import checked_inputs, matched
from nnft.nn._sequential import as_network
from nnft.sampling._draws import collect
from nnft.sampling._ensemble import Cost
from nnft.sampling._measure import MIN_SAMPLES


def tangent_kernel(net: nn.Sequential, model: Model, x: nn.Inputs) -> Array:
    """The NTK of `model`, which runs `net`, with two last axes over its outputs."""
    pointwise = all(layer.pointwise for layer in net.layers)
    _, gradients = model.features(x) if pointwise else model.coupled_features(x, jnp.arange(len(x)))
    return gram(gradients, gradients, blocks=True)


def _draw_kernels(net: nn.Sequential, key: PRNGKeyArray, x: Array, kinds: tuple[str, ...]) -> Array:
    """The kernels of one random network, shape (kinds, P, P, positions…, positions…), in JAX.

    `net` and `x` are as `net.accept` gives them. The NTK is that of the first output. The NNGP is
    its covariance given the hidden layers or, without a Dense read-out, a mean over the outputs.
    """
    inputs = net.attached(x)
    if (last := net.readout) is not None and len(net.layers) > 1:
        body, readout = nn.Sequential(*net.layers[:-1]), last
    else:
        body, readout = net, nn.Dense(1)
    if "ntk" in kinds:
        params = net.init(key, x.shape[1:], x.dtype)
        h = body.forward(params[: len(body.layers)], inputs).x
    else:
        h = body.sample(key, inputs).x
    positions, rows = h.shape[1:-1], h.reshape(-1, h.shape[-1])

    def nngp() -> Array:
        flat = readout.covariance(rows)
        return flat.reshape(len(x), -1, len(x), len(rows) // len(x)).swapaxes(1, 2)

    def ntk() -> Array:
        model = Model(lambda params, inputs: net.forward(params, inputs).x[..., 0], params)
        return tangent_kernel(net, model, inputs)

    found = [{"nngp": nngp, "ntk": ntk}[kind]() for kind in kinds]
    return jnp.stack(found).reshape(len(kinds), len(x), len(x), *positions, *positions)


@stored_as("_Draw")
class _KernelDraw(eqx.Module):
    """One network's kernels between the inputs before `first_column` and those from it on."""

    net: nn.Sequential
    kinds: tuple[str, ...] = eqx.field(static=True)
    first_column: int = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray, x: Array) -> Array:
        kernels = _draw_kernels(self.net, key, x, self.kinds)
        return kernels[:, : self.first_column or None, self.first_column :]


@sampling.long_job("memory")
def estimate(
    net: nn.Sequential,
    x1: ArrayLike | nn.Inputs,
    x2: ArrayLike | nn.Inputs | None = None,
    samples: int = 256,
    seed: int = 0,
    *,
    kind: str = "both",
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> nn.Kernel:
    """The NNGP and NTK as `Estimate`s: means over `samples` networks of the widths in `net`.

    It serves layers that have no formula. The errors are statistical; the means also differ from
    their infinite-width values, by order 1/width. `x1` and `x2` go through as one batch.

    Args:
        net: Any network.
        x1: Inputs of shape (P1, positions…, channels), or `nn.Inputs`.
        x2: Other inputs. Without them, the kernels are those of `x1` with itself.
        samples: How many networks to draw.
        seed: Equal seeds give equal draws.
        kind: "nngp" or "ntk" for that kernel alone, which is faster. The other is then None.
        dtype: "float64" or "float32".
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.

    Examples:
        >>> from nnft import kernels, nn
        >>> net = nn.Sequential(nn.Dense(64), "relu", nn.Dense(1))
        >>> found = kernels.estimate(net, [[1.0]], kind="nngp").nngp  # of ⟨relu²⟩ = ½
        >>> bool(abs(found.value - 0.5) < 4 * found.error)
        True
    """
    net, kinds = as_network(net), kinds_of(kind)
    samples = _checks.integer("samples", samples, MIN_SAMPLES)
    inputs = first = checked_inputs("x1", x1, dtype)
    if x2 is not None:
        x2 = _checks.same_columns("x2", x2, x1)
        inputs = nn.Inputs.joined(*matched(first, checked_inputs("x2", x2, dtype)))
    net, x = net.accept(inputs, dtype)
    draw = _KernelDraw(net, kinds, 0 if x2 is None else len(first))
    draws = collect(draw, x, draw_cost(net, x, kinds), samples=samples, seed=seed, memory=memory)
    method = "weights" if "ntk" in kinds else net.method
    means = (sampling.mean(draws[:, i]) for i in range(len(kinds)))
    return as_kernel(kinds, [replace(mean, method=method, seed=seed) for mean in means])


def draw_cost(net: nn.Sequential, x: np.ndarray, kinds: tuple[str, ...]) -> Cost:
    rows = len(x) * math.prod(net.output_shape(x.shape[1:])[:-1])
    cost = (net.explicit() if "ntk" in kinds else net).cost(x.shape)
    if "ntk" in kinds:
        # Dense layers alone keep their gradients factored; others may need them whole.
        factored = x.ndim == 2 and net.pointwise
        gradients = net.parameter_count(x.shape[1:]) * (1 if factored else rows)
        cost = Cost(max(cost.peak, (gradients + cost.total) // 3), 4 * cost.total + gradients)
    return cost._replace(kept=len(kinds) * rows**2)
