"""The phase, the flags and the first bad block. docs/models.md says how the limits were set."""

import math
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nnft.models._finding import Finding, Outlook, graded
from nnft.models._propagation.blocks import Stack
from nnft.models._propagation.profile import DepthProfile
from nnft.models._text import power_of_ten

GradientPhase = Literal["ordered", "critical", "chaotic", "undetermined"]

CRITICAL_DECADES = 2.0
"""A plain network is critical while G is within this many powers of ten of 1."""
STEEPEST_POWER = 3.0
"""Growth faster than this power of the depth counts as exponential in a residual network."""
VARIANCE_DECADES = 2.0
"""The variance explodes once it has grown by this many powers of ten."""
_STAGE_DECADES = 3.0
"""The most by which one layer between two stages of a normalised residual network may shrink G."""
_UNCERTAIN_DECADES = 0.15
"""An error of log₁₀ G above this, near the edge of the critical band, leaves the phase open."""
COLLAPSED = 0.95
"""The cosine above which inputs, or tokens, count as one."""


class _Limits(NamedTuple):
    """The size of a fault, in powers of ten, beyond which training is slow, and then fails."""

    adam: tuple[float, float]
    sgd: tuple[float, float]


# Measured by training. The size is that of G, of the growth of q, or of 1/(1 − c) for a collapse.
_LIMITS = {
    "ordered": _Limits(adam=(6.0, 9.0), sgd=(3.5, 5.0)),
    "chaotic": _Limits(adam=(3.0, 5.0), sgd=(3.0, 4.5)),
    "chaotic with skips": _Limits(adam=(4.0, 8.0), sgd=(2.0, 4.5)),
    "chaotic with skips and norms": _Limits(adam=(8.0, 12.0), sgd=(5.0, 9.0)),
    "exploding variance": _Limits(adam=(3.0, 8.0), sgd=(2.0, 3.5)),
    "input collapse": _Limits(adam=(4.5, 7.5), sgd=(2.0, 3.5)),
    "token collapse": _Limits(adam=(2.0, 4.0), sgd=(2.0, 4.0)),
}
_FEWEST_FOR_COLLAPSE = 10
"""Fewer blocks than this soon learn to part their inputs again."""
_MOST_BLAMED = 3


class Verdict(NamedTuple):
    phase: GradientPhase
    summary: str
    findings: list[Finding]


@np.errstate(all="ignore")
def judge(profile: DepthProfile, stack: Stack) -> Verdict:
    """The phase of a stack of blocks, and the faults that show in its profile."""
    findings = [_variance(profile, stack.residual)]
    if not stack.recurrent:  # there each step brings new inputs, which its weight has yet to see
        findings.append(_collapse("input", profile.correlation.value))
    if profile.token_correlation is not None:
        findings.append(_collapse("token", profile.token_correlation.value))
    phase, summary, fault = _phase(profile, stack)
    found = [_blamed(finding, profile, stack) for finding in (fault, *findings) if finding]
    return Verdict(phase, summary, found)


def _outlooks(kind: str, decades: float) -> tuple[Outlook, Outlook]:
    adam, sgd = _LIMITS[kind]
    return graded(decades, *adam), graded(decades, *sgd)


def _blamed(finding: Finding, profile: DepthProfile, stack: Stack) -> Finding:
    """With the weights of the first bad block and, for a phase, of those that pull it hardest."""
    if not finding.serious:
        return finding
    blocks = [finding.block - 1]
    if sign := {"ordered": 1, "chaotic": -1}.get(finding.name):
        pull = np.nan_to_num(sign * np.log10(profile.jacobian.value), nan=np.inf)
        hardest = np.argsort(pull, stable=True)[:_MOST_BLAMED].tolist()
        stands_out = pull[hardest[0]] < np.median(pull) - 1
        blocks = hardest[:1] + blocks + hardest[1:] if stands_out else blocks + hardest
    names = (layer.weight.name for block in blocks for layer in stack.blocks[block].layers[::-1])
    return finding._replace(parameters=tuple(dict.fromkeys(names)))


def _phase(profile: DepthProfile, stack: Stack) -> tuple[GradientPhase, str, Finding | None]:
    """The phase, a sentence about it, and a finding if it holds training back."""
    logs, depth, residual = profile.log10_gradient.value, len(stack.blocks), stack.residual
    if not (logs < np.inf).all():
        broken = ~np.isfinite(profile.variance.value[1:] + profile.jacobian.value)
        reason = "Activations or gradients overflow: they are infinite or NaN."
        return "chaotic", reason, Finding("chaotic", reason, "fails", "fails", _first(broken))
    if logs[0] == -np.inf:
        reason = "No gradient gets through: a block's output does not depend on its input."
        block = _first(profile.jacobian.value == 0)
        return "ordered", reason, Finding("ordered", reason, "fails", "fails", block)

    first_sets_scale = depth > 1 and (stack.starts_with_norm or stack.recurrent)
    first = 1 if first_sets_scale else 0  # such a block only sets the scale of the inputs
    boundary = first if residual else _worst_boundary(profile, first)
    decades, error = logs[boundary], profile.log10_gradient.error[boundary]
    factor = power_of_ten(decades)
    if residual and stack.graph.norms and decades < -CRITICAL_DECADES:
        # A layer between two stages may change the scale once, which the next norm undoes.
        steps = -np.diff(logs)[[not block.joins for block in stack.blocks]]
        if decades - steps[(steps < 0) & (steps > -_STAGE_DECADES)].sum() >= -CRITICAL_DECADES:
            return "critical", f"Gradients shrink only between stages (G = {factor}).", None
    if residual and decades > CRITICAL_DECADES and not _exponential(logs[depth // 2], depth):
        return "critical", f"Gradients grow by only a power of the depth (G = {factor}).", None
    if abs(abs(decades) - CRITICAL_DECADES) < 2 * error and error > _UNCERTAIN_DECADES:
        return "undetermined", f"G = {factor} is too uncertain here. Use a larger batch.", None
    if abs(decades) <= CRITICAL_DECADES:
        return "critical", f"Gradients keep their size (G = {power_of_ten(logs[first])}).", None
    return _off_critical(profile, stack, boundary)


def _worst_boundary(profile: DepthProfile, first: int) -> int:
    """Where G is furthest from 1. Judged there, opposite faults of a plain net do not cancel."""
    distances = abs(profile.log10_gradient.value)
    counts = profile.on_trunk.copy()
    counts[:first], counts[first] = False, True
    return int(np.where(counts, distances, -1).argmax())


def _off_critical(
    profile: DepthProfile, stack: Stack, boundary: int
) -> tuple[GradientPhase, str, Finding | None]:
    """As `_phase`, where G from this boundary to the end lies outside the critical band."""
    decades = profile.log10_gradient.value[boundary]
    phase: GradientPhase = "ordered" if decades < 0 else "chaotic"
    factor = power_of_ten(abs(decades))
    adam: Outlook
    sgd: Outlook
    if phase == "ordered" and stack.recurrent:  # it can still learn from the last steps
        effect = f"shrink by a factor of {factor} back through time, so early inputs are forgotten"
        adam, sgd = "trains", "slow"
    elif phase == "ordered":
        effect = f"shrink by a factor of {factor} on the way back, so the early layers barely learn"
        adam, sgd = _outlooks("ordered", -decades)
    else:
        effect = f"grow by a factor of {factor} on the way back, so a small step changes everything"
        kind = "chaotic"
        if stack.residual or not profile.on_trunk.all():
            kind += " with skips and norms" if stack.graph.norms else " with skips"
        adam, sgd = _outlooks(kind, decades)
    if sgd == "trains":
        change = "shrink" if phase == "ordered" else "grow"
        return phase, f"Squared gradients {change} by {factor}, which training overcomes.", None
    reason = f"Squared gradients {effect}."
    return phase, reason, Finding(phase, reason, adam, sgd, _leaves_band(profile, boundary))


def _leaves_band(profile: DepthProfile, boundary: int) -> int:
    """The number of the block by which the gain from this boundary has left the critical band."""
    logs = profile.log10_gradient.value
    next_gain = profile.jacobian.value[boundary : boundary + 1].prod()
    if not 10**-CRITICAL_DECADES < next_gain < 10**CRITICAL_DECADES:
        return boundary + 1
    gathered = (logs[boundary] - logs) * np.sign(logs[boundary])
    gathered[: boundary + 1] = 0
    gathered[~profile.on_trunk] = 0
    return _first(gathered[1:] > CRITICAL_DECADES)


def _exponential(second_half_decades: float, depth: int) -> bool:
    """Whether growth over the second half of the blocks beats every gentle power of the depth.

    Growth as lᵖ gives p log₁₀ 2 decades from l = L/2 to L, at any depth L.
    """
    return second_half_decades > STEEPEST_POWER * math.log10(depth / max(depth // 2, 0.5))


def _variance(profile: DepthProfile, residual: bool) -> Finding | None:
    """A finding if the median q explodes. In a residual network it may grow as the depth does."""
    logs = np.log10(profile.median_variance)
    if not (logs < np.inf).all():
        reason = "Activations overflow on the way forward."
        return Finding("exploding variance", reason, "fails", "fails", _first(~(logs[1:] < np.inf)))
    # Small inputs, such as embeddings, may grow to order 1 without harm.
    excess, depth = logs[1:] - max(logs[0], 0), len(logs) - 1
    steady = residual and not _exponential(logs[-1] - logs[depth // 2], depth)
    if excess.max() <= VARIANCE_DECADES + (math.log10(depth) if steady else 0):
        return None
    reason = (
        f"The mean squared activation grows from {power_of_ten(logs[0])} to "
        f"{power_of_ten(logs[1:].max())}."
    )
    adam, sgd = _outlooks("exploding variance", min(excess.max(), 3.0 if steady else math.inf))
    return Finding("exploding variance", reason, adam, sgd, _first(excess > VARIANCE_DECADES))


def _collapse(what: str, cosines: Float[np.ndarray, " boundaries"]) -> Finding | None:
    """A finding if the mean cosine between inputs, or between tokens, comes close to 1."""
    start, end = cosines[0], cosines[~np.isnan(cosines)][-1:].sum()
    # Inputs that were alike to begin with are not the initialisation's fault.
    if end < COLLAPSED or 1 - end > (1 - start) / 4:
        return None
    subject = "Different inputs" if what == "input" else "The tokens of a sequence"
    reason = f"{subject} become alike: their mean cosine goes from {start:z.3f} to {end:.4f}."
    adam, sgd = _outlooks(f"{what} collapse", -math.log10(max(1 - end, 1e-16)))
    if sgd != "fails" and len(cosines) <= _FEWEST_FOR_COLLAPSE:
        return None
    return Finding(f"{what} collapse", reason, adam, sgd, _first(cosines[1:] >= COLLAPSED))


def _first(bad: Bool[np.ndarray, " blocks"]) -> int:
    """The number of the first bad block, or of the last block if none stands out."""
    return int(bad.argmax()) + 1 if bad.any() else len(bad)
