"""The σw, or the factor on residual branches, that makes a network critical."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

from nnft import nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft._pytrees import replaced
from nnft.errors import NoTheoryError, NumericalError
from nnft.jobs.scope import Executor
from nnft.nn._channels.replicas import Effort
from nnft.nn._layers.affine import Affine
from nnft.nn._layers.recurrent import _Cell
from nnft.sampling import Estimate
from nnft.sampling._measure import MIN_SAMPLES
from nnft.theory._propagation import channels
from nnft.theory._propagation.laws import FEWEST_BLOCKS, late_rate
from nnft.theory._propagation.profile import Propagation, calculated, checked_problem
from nnft.theory._propagation.trunk import find_trunk, has_skip, mixes_tokens

Setting = Literal["sigma_w", "branch_scale", "recurrent_sigma_w"]
_WIDEST = {"sigma_w": 64.0, "recurrent_sigma_w": 16.0, "branch_scale": 1000.0}
_SHORTEST_STEP, _REFINEMENTS, _NARROW_ENOUGH = 0.03, 4, 0.02


@dataclass(frozen=True, repr=False)
class CriticalScale(Brief):
    """The factor on one setting, in all the layers that have it, that makes a network critical."""

    setting: Setting
    factor: Estimate | None
    """None if no factor in the range `searched` does."""
    current: float | None
    """The setting's present value, if all the blocks share one."""
    searched: tuple[float, float]
    net: nn.Sequential | None
    """The network with that factor."""

    @property
    def value(self) -> Estimate | None:
        """The critical value of the setting, if there are both a `factor` and a `current` one."""
        return None if self.factor is None or self.current is None else self.factor * self.current


def follows_time(net: nn.Sequential, inputs: nn.Inputs) -> bool:
    """Whether the network has recurrent layers, and enough steps for them to have a depth."""
    recurrent, shapes = channels.recurrent_layers(net), net.shapes(inputs.shape[1:])
    return bool(recurrent) and shapes[recurrent[-1] + 1][0] > FEWEST_BLOCKS


def _setting_of(net: nn.Sequential, inputs: nn.Inputs) -> tuple[Setting, set[float]]:
    """What to change, and the values that it has in the blocks."""
    if follows_time(net, inputs):
        return "recurrent_sigma_w", {float(c.sigma_w) for c in net.walk() if isinstance(c, _Cell)}
    ends = find_trunk(net, inputs.shape[1:]).ends
    blocks = net.layers[ends[0] + 1 : ends[-1] + 1]
    inner = [layer for block in blocks for layer in nn.Sequential(block).walk()]
    if skips := list(filter(has_skip, inner)):
        return "branch_scale", {float(getattr(layer, "scale", 1.0)) for layer in skips}
    if len(ends) <= FEWEST_BLOCKS:
        raise NoTheoryError(
            f"Criticality is about depth, and this network has fewer than {FEWEST_BLOCKS} blocks "
            "after its first layer."
        )
    weighted = (layer for layer in inner if isinstance(layer, Affine | nn.DepthwiseConv))
    if not (sigmas := {float(layer.sigma_w) for layer in weighted}):
        raise NoTheoryError("The blocks have neither residual branches nor a sigma_w to change.")
    return "sigma_w", sigmas


def rescaled(net: nn.Sequential, setting: Setting, factor: float) -> nn.Sequential:
    def chosen(node: object) -> bool:
        if setting == "branch_scale":
            return has_skip(node)
        return isinstance(node, Affine if setting == "sigma_w" else _Cell)

    def scaled_branch(branch: nn.Sequential) -> nn.Sequential:
        if branch.deterministic:
            return branch
        *layers, last = branch.layers
        if isinstance(last, nn.Scale) and last.shift is None:
            return nn.Sequential(*layers, nn.Scale(factor * float(last.factor)))
        return nn.Sequential(branch, nn.Scale(factor))

    def changed(node: object) -> object:
        if isinstance(node, Affine | _Cell):
            return replaced(node, sigma_w=np.float64(factor * node.sigma_w))
        if isinstance(node, nn.Sum):
            return replaced(node, branches=tuple(map(scaled_branch, node.branches)))
        return node

    return jax.tree.map(changed, net, is_leaf=chosen)


def _excess(found: Propagation, setting: Setting, *, tokens: bool) -> Estimate:
    """Zero at criticality, and rising about as twice the logarithm of the factor."""
    if setting == "sigma_w":
        return late_rate(found.by_block("gain"))
    # A skip connection is strictly critical only without its branch. So the aim is that nothing
    # changes more than e-fold over all the blocks.
    names = ["gain", "variance", *(["token_decorrelation"] if tokens else [])]
    largest = max(map(found.change, names), key=lambda change: np.nan_to_num(abs(change.value)))
    return sampling.derive(lambda change: channels.logarithm(abs(change)), largest)


def unpadded(inputs: nn.Inputs) -> nn.Inputs:
    """The longest sequences, without their padding."""
    if inputs.mask is None or inputs.mask.ndim != 2:
        return inputs
    lengths = inputs.mask.sum(1)
    longest = inputs[np.flatnonzero(lengths == lengths.max())]
    return nn.Inputs(longest.x[longest.mask].reshape(len(longest), -1, inputs.shape[-1]))


def _root(
    excess: Callable[[float], Estimate], widest: float
) -> tuple[Estimate | None, list[float]]:
    """The zero of a noisy function within ±`widest`, and the places where it was evaluated."""
    seen = {0.0: excess(0.0)}
    start = float(seen[0.0].value)

    def crosses(place: float) -> bool:
        seen[place] = excess(place)
        return seen[place].value * start <= 0

    def bracket(direction: float, step: float) -> tuple[float, float] | None:
        near = 0.0
        while abs(near) < widest:
            far = direction * min(abs(near) + step, widest)
            try:
                if crosses(far):
                    return near, far
            except NumericalError:  # the signal overflows, so nothing beyond is critical
                return None
            # Aim a little past where the secant crosses zero.
            gained = abs(seen[near].value) - abs(seen[far].value)
            ahead = abs(seen[far].value) / gained if gained > 0 else math.inf
            near, step = far, max(step * min(1.3 * ahead, 6), _SHORTEST_STEP)
        return None

    downhill = -1.0 if start > 0 else 1.0
    ends = bracket(downhill, min(0.55 * abs(start) + _SHORTEST_STEP, widest / 2))
    if (ends := ends or bracket(-downhill, widest / 2)) is None:
        return None, list(seen)

    def secant(near: float, far: float) -> Estimate:
        return seen[near] / (seen[near] - seen[far]) * (far - near) + near

    near, far = ends
    for _ in range(_REFINEMENTS):
        guess = secant(near, far)
        if min(abs(guess.value - near), abs(guess.value - far)) < _NARROW_ENOUGH / 4:
            break
        place = float(guess.value)
        near, far = (near, place) if crosses(place) else (place, far)
    return secant(near, far), list(seen)


def search(
    net: nn.Sequential,
    inputs: nn.Inputs,
    size: int,
    effort: Effort,
    start: Propagation | None = None,
) -> CriticalScale:
    """Every trial has the same draws, and those of `start`, the network as it stands."""
    setting, values = _setting_of(net, inputs)

    def excess(log_factor: float) -> Estimate:
        trial = rescaled(net, setting, math.exp(log_factor))
        if setting == "recurrent_sigma_w":
            return late_rate(channels.log_gain_through_time(trial, unpadded(inputs), size, effort))
        found = start if start and log_factor == 0 else calculated(trial, inputs, size, effort)
        return _excess(found, setting, tokens=mixes_tokens(net))

    root, places = _root(excess, math.log(_WIDEST[setting]))
    factor = None if root is None else sampling.derive(np.exp, root)
    return CriticalScale(
        setting,
        factor,
        current=values.pop() if len(values) == 1 else None,
        searched=(math.exp(min(places)), math.exp(max(places))),
        net=None if factor is None else rescaled(net, setting, float(factor.value)),
    )


@sampling.long_job("memory")
def critical_scale(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> CriticalScale:
    """The σw or the branch scale that makes a network critical, at its depth and on these inputs.

    Without skip connections, it is the σw at which the gain stays level over the second half of
    the blocks or, in a recurrent network, of the steps. With them, it is the branch scale at which
    the gain, the variance and the differences between tokens change at most e-fold over all blocks.

    Args:
        net: A network with skip connections, or four blocks or recurrent steps after the first.
        x: A few inputs, as an array or as `nn.Inputs`.
        samples: How many channels to draw for each trial; by default 8,192 or more.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file from which the same call continues.

    Examples:
        >>> from nnft import nn, theory
        >>> found = theory.critical_scale(nn.mlp([64] * 8, "relu", 1.0, 0.0), [[1.0, 0.5]])
        >>> found.setting, round(float(found.value.value), 1)
        ('sigma_w', 1.4)
    """
    net, inputs = checked_problem(net, x)
    size = channels.usual_size(net)
    samples = MIN_SAMPLES * size if samples is None else samples
    return search(net, inputs, size, Effort.checked(None, samples, seed, memory))
