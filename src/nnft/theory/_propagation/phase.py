"""The phase of any network, from how its gain, its variance and its tokens go with depth."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from nnft import nn
from nnft._display import Brief
from nnft.errors import NoTheoryError, NumericalError, TooLargeError
from nnft.nn._channels.replicas import Effort
from nnft.nn._sequential import MAX_LAYERS
from nnft.sampling import Estimate
from nnft.theory._propagation import budget, channels, critical
from nnft.theory._propagation.laws import FEWEST_BLOCKS, DepthLaw, depth_law
from nnft.theory._propagation.profile import Propagation, calculated, spread_layers
from nnft.theory._propagation.trunk import Trunk, has, has_skip, mixes_tokens, pattern

Phase = Literal["ordered", "critical", "nearly critical", "chaotic", "unstable", "undetermined"]

# Conventions, which docs/propagation.md lists.
TOLERATED_FACTOR = 100
COLLAPSED_TOKENS = 0.95
_GENTLE_RATE, _GENTLE_WITH_SKIPS = 0.1, 1.5
_DEEP_ENOUGH, _CONTINUED_TO = 16, 32
_LAYERS_WITH_U = 4
_REFUSALS = NoTheoryError, NumericalError, TooLargeError


@dataclass(frozen=True, repr=False)
class DepthStudy(Brief):
    """What a network's depth does to its signals. A part that is None has a reason in `missing`."""

    inputs: nn.Inputs
    """The first of the survey's rows, cut short if they are large."""
    propagation: Propagation
    phase: Phase
    laws: dict[str, DepthLaw]
    continued_to: int | None
    """If the last block was repeated to find the laws, the number of blocks then."""
    through_time: Estimate | None
    """In a recurrent network, the logarithm of the gain from the first step to each step."""
    tokens_collapse: bool
    critical: critical.CriticalScale | None
    """None without a reason if it has skip connections, and is critical as it stands."""
    missing: dict[str, str]

    @property
    def leading(self) -> str | None:
        """The law that sets the depth scale: that of the gain, unless tokens merge sooner."""
        if "gain_through_time" in self.laws:
            return "gain_through_time"
        names = ["gain", *(["token_decorrelation"] if self.tokens_collapse else [])]
        known = [name for name in names if name in self.laws]
        return min(known, key=lambda name: self.laws[name].depth_scale, default=None)


def _phase(laws: dict[str, DepthLaw], depth: int, *, skips: bool, tokens: bool) -> Phase:
    def steep(name: str) -> float:
        """The rate of an exponential that matters at this depth, and otherwise zero."""
        if name not in laws or laws[name].kind not in ("exponential", "slow"):
            return 0.0
        rate = float(laws[name].rate.value)
        # Branches scaled by 1/√depth give a rate of 1/depth, which is as critical as they get.
        fast = abs(rate) > max(_GENTLE_RATE, _GENTLE_WITH_SKIPS / depth if skips else 0)
        return rate if fast or abs(rate) * depth > math.log(TOLERATED_FACTOR) else 0.0

    if "gain" not in laws:
        return "undetermined"
    if steep("gain") < 0:
        return "ordered"
    if steep("variance") > steep("gain") / 2:
        return "unstable"
    if steep("gain") > 0:
        return "chaotic"
    if tokens and steep("token_decorrelation") < 0:
        return "ordered"
    if laws["gain"].kind == "unresolved":
        return "undetermined"
    merging = laws.get("token_decorrelation") if tokens else None
    exact = laws["gain"].kind in ("constant", "power")
    return (
        "critical"
        if exact and not (merging and merging.kind == "exponential")
        else "nearly critical"
    )


def _in_doubt(net: nn.Sequential, found: Propagation) -> bool:
    """Whether so few blocks may show a transient in place of their law.

    A saturating activation makes an exponential look like a power at first. Normalised branches
    beside a free stream give powers, which at first look like exponentials.
    """
    if found.trunk.blocks >= _DEEP_ENOUGH:
        return False
    if (law := found.laws.get("gain")) is None or law.kind == "unresolved":
        return True
    norms = nn.LayerNorm, nn.BatchNorm
    if any(has_skip(layer) and has(nn.Sequential(layer), *norms) for layer in net.layers):
        return law.kind != "power"
    return law.kind == "power"


def _continued(net: nn.Sequential, inputs: nn.Inputs, trunk: Trunk) -> nn.Sequential | None:
    """The network with its last block repeated in place of its head, if that block does repeat."""
    ends, shapes = trunk.ends + 1, net.shapes(inputs.shape[1:])
    blocks = [net.layers[start:end] for start, end in pairwise(ends)]
    if len(blocks) < 2 or shapes[ends[-2]] != shapes[ends[-1]]:
        return None
    last = pattern(*blocks[-1])
    if last not in (pattern(*block) for block in blocks[:-1]):
        return None
    if len(last) * _CONTINUED_TO + len(pattern(net)) >= MAX_LAYERS:
        return None
    return nn.Sequential(*net.layers[: ends[-1]], *blocks[-1] * (_CONTINUED_TO - len(blocks)))


def _tokens_collapse(net: nn.Sequential, found: Propagation) -> bool:
    """Tokens that were alike to begin with are not the network's fault."""
    gaps = np.exp(found.by_block("token_decorrelation").value)
    return mixes_tokens(net) and bool(gaps[-1] < min(1 - COLLAPSED_TOKENS, gaps[0] / 4))


def _with_coupling(
    found: Propagation, net: nn.Sequential, inputs: nn.Inputs, work: Effort, effort: float
) -> Propagation:
    layers = spread_layers(net, found.trunk, _LAYERS_WITH_U)
    layers = list(budget.coupling_layers(net, inputs, layers, effort))
    u = channels.coupling(net, inputs, layers, channels.usual_size(net), work)
    return replace(found, u_layers=np.array(layers), u=u)


def study_depth(net: nn.Sequential, inputs: nn.Inputs, seed: int, effort: float) -> DepthStudy:
    work, part = budget.effort_for(seed, effort), budget.allowance(net, inputs, effort)
    found, missing = calculated(net, *part, work), {}
    try:
        found = _with_coupling(found, net, inputs, work, effort)
    except _REFUSALS as error:
        missing["u"] = str(error)

    laws, depth, through_time = dict(found.laws), found.trunk.blocks, None
    skips, continued_to = any(map(has_skip, net.walk())), None
    searched, start = (net, *part), found
    if critical.follows_time(net, part.inputs):
        steps = critical.unpadded(part.inputs)
        through_time = channels.log_gain_through_time(net, steps, part.size, work)
        laws["gain_through_time"] = law = depth_law(through_time)
        phase = _phase({"gain": law}, len(through_time) - 1, skips=False, tokens=False)
    else:
        if _in_doubt(net, found) and (deeper := _continued(net, part.inputs, found.trunk)):
            try:
                smaller = budget.allowance(deeper, part.inputs, effort)
                continued = calculated(deeper, *smaller, work)
                laws, continued_to = continued.laws, _CONTINUED_TO
                if not skips:  # a critical branch scale belongs to the real depth
                    searched, start = (deeper, *smaller), continued
            except _REFUSALS as error:
                missing["continued"] = str(error)
        phase = _phase(laws, depth, skips=skips, tokens=mixes_tokens(net))
        if found.logs.value[-1, found.block_ends[-1] - found.layers[0]] <= np.log(channels.TINY):
            phase = "ordered"  # no gradient gets through
    if phase == "undetermined":
        missing["phase"] = (
            "The errors hide whether the gain is a power of the depth or exponential in it. Raise "
            "the effort."
            if laws
            else f"It takes {FEWEST_BLOCKS} blocks after the first layer to show a trend, or two "
            f"that are alike. This network has {depth}."
        )

    collapse, scale = _tokens_collapse(net, found), None
    if laws and (collapse or not (skips and phase == "critical")):
        try:
            scale = critical.search(*searched, work._replace(samples=start.logs.samples), start)
        except _REFUSALS as error:
            missing["critical"] = str(error)
    return DepthStudy(
        part.inputs, found, phase, laws, continued_to, through_time, collapse, scale, missing
    )
