"""A survey's faults, and the survey in plain words."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from nnft import nn
from nnft.nn._layers.pointwise import Pointwise
from nnft.report._networks import words
from nnft.sampling import Estimate
from nnft.theory._propagation.critical import CriticalScale
from nnft.theory._propagation.phase import TOLERATED_FACTOR, DepthStudy
from nnft.theory._propagation.trunk import coupling_layer, has, last_hidden, mixes_tokens
from nnft.theory._studies.diagnosis import STRONGLY_COUPLED
from nnft.theory._studies.survey import Survey

_COLLAPSED_INPUTS = 0.999
_OFF_CRITICAL = ("ordered", "chaotic", "unstable")
_SETTINGS = {
    "sigma_w": "sigma_w",
    "branch_scale": "the scale of the residual branches",
    "recurrent_sigma_w": "the recurrent sigma_w",
}
_PHASES = words.PHASES | {
    "critical": "Gradients change by at most a power of the depth, and not exponentially.",
    "nearly critical": "Gradients change too slowly from block to block to matter at this depth.",
}
_THROUGH_TIME = {
    "ordered": "Each step shrinks the gradients that pass back through it, so early inputs fade.",
    "chaotic": "Each step amplifies the gradients that pass back through it.",
    "critical": "Gradients change by at most a power of the number of steps.",
    "nearly critical": "Gradients change too slowly from step to step to matter at this length.",
}
_LAWS = {
    "gain_through_time": "Gain in time",
    "gain": "Gain's law",
    "variance": "Signal's law",
    "decorrelation": "1 − c, inputs",
    "token_decorrelation": "1 − c, tokens",
}


class BeforeReadOut(NamedTuple):
    """They are measured if they can be, and else calculated."""

    variance_growth: Estimate | float
    correlation: Estimate | float
    gradient_gain: Estimate | None
    u: Estimate | None


class Fault(NamedTuple):
    symptom: str
    remedy: str
    of_depth: bool = True
    """Whether a critical scale would cure it."""


def before_read_out(found: Survey) -> BeforeReadOut:
    layer, wide = last_hidden(found.net) - found.first, found.propagation
    profile = found.measured.profile if found.measured else found.calculated or wide
    assert profile is not None  # `survey` refuses a network for which it has none of them
    gain = u = None
    if found.measured:
        gain, u = found.measured.gain[layer], found.measured.u[layer]
    elif wide:
        gain, u = wide.gain[layer], None if wide.u is None else wide.u[-1]
    growth = profile.variance[layer] / (found.data_mean_square or math.nan)
    return BeforeReadOut(growth, profile.correlation[layer], gain, u)


def _value(number: Estimate | float) -> float:
    return float(number.value if isinstance(number, Estimate) else number)


def faults(found: Survey) -> list[Fault]:
    """Judged before the read-out and, since a norm or a pool may hide them, after the blocks."""
    signal, depth, data = before_read_out(found), found.depth, found.data_mean_square
    growth, tolerated = _value(signal.variance_growth), float(TOLERATED_FACTOR)
    variances, gains, least_gain = [growth * data], [], 1.0
    u = signal.u
    if signal.gradient_gain is not None:
        gains.append(_value(signal.gradient_gain) / max(growth, 1))
    if depth:
        wide = depth.propagation
        grown, least_gain = (np.exp(wide.change(name).value) for name in ("variance", "gain"))
        variances.append(wide.variance.value[wide.block_ends[-1] - found.first])
        gains.append(least_gain / max(grown, 1))
        tolerated *= max(wide.trunk.blocks, 1) if depth.phase == "critical" else 1
        if depth.through_time is not None:
            gains.append(np.exp(depth.through_time.value[-1] - depth.through_time.value[0]))
            least_gain = min(least_gain, gains[-1])
        if wide.u is not None and coupling_layer(found.net) == last_hidden(found.net):
            u = u if u is not None and u.reliable else wide.u[-1]
    shrink = "Lower sigma_w, scale residual branches by 1/√blocks, or add layer norms."
    enlarge = "Raise sigma_w, or add layer norms."
    separate = "Lower sigma_b, raise sigma_w, centre the data, or add residual connections."
    cosine = _value(signal.correlation)
    checks = (
        (max(variances) > tolerated * max(data, 1), Fault("the signal explodes", shrink)),
        (
            min(variances) < min(data, 1) / TOLERATED_FACTOR**2,
            Fault("the signal vanishes", enlarge),
        ),
        (max(gains, default=0) > tolerated, Fault("gradients explode", shrink)),
        (least_gain < 1 / tolerated, Fault("gradients vanish", enlarge)),
        (depth and depth.tokens_collapse, Fault("tokens collapse", "Scale the branches down.")),
        (cosine > _COLLAPSED_INPUTS, Fault("different inputs end up alike", separate, False)),
        (
            u is not None and u.value > STRONGLY_COUPLED,
            Fault("single networks differ widely", "Widen the layers, or use fewer.", False),
        ),
    )
    return [fault for present, fault in checks if present]


def phase(found: Survey) -> str:
    return found.depth.phase if found.depth else "undetermined"


def tone(found: Survey) -> str:
    if faults(found) or phase(found) in _OFF_CRITICAL:
        return "unstable"
    return "" if phase(found) == "undetermined" else "critical"


def headline(found: Survey) -> str:
    symptoms = [fault.symptom for fault in faults(found)]
    listed = " and ".join(filter(None, [", ".join(symptoms[:-1]), *symptoms[-1:]]))
    if phase(found) == "undetermined":
        return (
            f"{listed.capitalize() or 'The signal reaches the output'}. The phase is undetermined."
        )
    if phase(found) in _OFF_CRITICAL:
        return f"This network is {phase(found)}" + (f": {listed}." if listed else ".")
    return f"This network is {phase(found)}" + (f", but {listed}." if listed else ".")


def verdict(found: Survey) -> list[str]:
    if not (depth := found.depth) or depth.phase == "undetermined":
        return []
    if depth.through_time is not None:
        return [_THROUGH_TIME[depth.phase]]
    sentences, gain = [_PHASES[depth.phase]], depth.laws.get("gain")
    if depth.phase == "ordered" and mixes_tokens(found.net) and gain and gain.depth_scale > 10:
        sentences = ["Each block makes the tokens of an input more alike, by a constant factor."]
    if depth.tokens_collapse:
        first, last = 1 - np.exp(depth.propagation.by_block("token_decorrelation").value[[0, -1]])
        sentences.append(
            f"The mean cosine between tokens goes from {first:z.2f} to {last:.4f}, so later blocks "
            "can hardly tell them apart (rank collapse)."
        )
    return [" ".join(sentences)]


def _critical_words(scale: CriticalScale) -> str:
    setting = _SETTINGS[scale.setting]
    if scale.factor is None:
        low, high = map(words.number, scale.searched)
        return f"none: no factor from {low} to {high} on {setting} makes it critical"
    if scale.value is None or scale.current is None:
        return f"{scale.factor} times {setting}, in every layer"
    return f"{scale.value} for {setting}, which is now {words.number(scale.current)}"


def _towards_criticality(found: Survey, scale: CriticalScale) -> str:
    setting = _SETTINGS[scale.setting]
    if scale.factor is None:
        cause = ", since the norms undo it" if has(found.net, nn.LayerNorm, nn.BatchNorm) else ""
        remedy = {
            "sigma_w": "Put the blocks on residual branches, or use fewer of them.",
            "branch_scale": "Look at the layers on the stream itself, between the branches.",
            "recurrent_sigma_w": "Use a cell that keeps its state, or shorter sequences.",
        }
        return f"No change of {setting} makes it critical{cause}. {remedy[scale.setting]}"
    if scale.value is None:
        return f"Multiply {setting} by {float(scale.factor.value):.3g} in every layer."
    limit = " or less" if scale.setting == "branch_scale" else ""
    return f"Set {setting} to {float(scale.value.value):.3g}{limit}."


def advice(found: Survey) -> list[str]:
    present, scale = faults(found), found.depth and found.depth.critical
    harmed, steps = any(fault.of_depth for fault in present), []
    collapse = found.depth and found.depth.tokens_collapse
    if scale and (phase(found) in _OFF_CRITICAL or collapse):
        optional = "" if harmed else " At this depth that is optional."
        steps = [_towards_criticality(found, scale) + optional]
        present = [fault for fault in present if not fault.of_depth]
    return list(dict.fromkeys([*steps, *(fault.remedy for fault in present)]))


def layer_counts(net: nn.Sequential) -> str:
    """How many layers of each class there are, with activations under their own names."""
    layers = (layer.activation if isinstance(layer, Pointwise) else layer for layer in net.walk())
    counts = Counter(type(layer).__name__ for layer in layers if not isinstance(layer, nn.Scale))
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _shown(number: Estimate | float) -> str:
    """After a norm, the error is only that of rounding."""
    has_error = isinstance(number, Estimate) and not number.error < 1e-6 * abs(number.value)
    return str(number) if has_error else words.number(_value(number))


def _beside(calculated: Estimate | float | None, measured: Estimate | None, on: str) -> str:
    """`on` qualifies a calculation by sampled channels. Formulas take all the rows."""
    how = "calculated" + (on if isinstance(calculated, Estimate) else "")
    both = (calculated, how), (measured, "measured")
    return ", ".join(f"{_shown(number)} {how}" for number, how in both if number is not None)


def key_numbers(found: Survey, measured_u: Estimate | None) -> list[tuple[str, str]]:
    """Those before the read-out, and then those of the depth."""
    layer, data = last_hidden(found.net) - found.first, found.data_mean_square or math.nan
    sampled, wide = found.measured, found.propagation
    exact = found.calculated or wide
    whole = found.depth and found.depth.inputs.shape == (len(found.rows), *found.data_shape[1:])
    on = "" if whole else " on part of the inputs"
    normalised = coupling_layer(found.net) != last_hidden(found.net)
    where = ", before the last norm" if normalised else ""
    numbers: dict[str, tuple[Estimate | float | None, Estimate | None, str]] = {
        "Signal": (
            exact.variance[layer] / data if exact else None,
            sampled and sampled.profile.variance[layer] / data,
            "its mean square before the read-out, over the data's",
        ),
        "Cosine": (
            exact.correlation[layer] if exact else None,
            sampled and sampled.profile.correlation[layer],
            "between different inputs there",
        ),
        "Gradient gain": (
            wide.gain[layer] if wide else None,
            sampled and sampled.gain[layer],
            "the factor on squared gradients, from there to the inputs",
        ),
        "Interaction u": (
            wide.u[-1] if wide and wide.u is not None else None,
            measured_u,
            "the relative variance of the signal's size between networks" + where,
        ),
    }
    facts = [
        (name, f"{both}: {meaning}")
        for name, (calculated, measured, meaning) in numbers.items()
        if (both := _beside(calculated, measured, "" if name == "Interaction u" else on))
    ]
    return facts + (_depth_numbers(found, found.depth) if found.depth else [])


def _depth_numbers(found: Survey, depth: DepthStudy) -> list[tuple[str, str]]:
    wide, facts = depth.propagation, []
    tokens = wide.token_correlation[wide.block_ends[-1] - found.first]
    if mixes_tokens(found.net) and not np.isnan(tokens.value):
        facts.append(
            ("Tokens' cosine", f"{tokens} calculated: within an input, after the last block")
        )
    for name, title in _LAWS.items():
        if name in depth.laws and (name != "token_decorrelation" or mixes_tokens(found.net)):
            facts.append((title, depth.laws[name].words("step" if "time" in name else "block")))
    if depth.leading is not None:
        scale, unit = depth.laws[depth.leading].depth_scale, "blocks"
        length = wide.trunk.blocks
        if depth.through_time is not None:
            unit, length = "steps", len(depth.through_time)
        subject = "tokens" if depth.leading == "token_decorrelation" else "gradients"
        size = "infinite" if math.isinf(scale) else f"{words.number(scale)} {unit}"
        facts.append(("Depth scale", f"{size} for {subject}; the network has {length:,} {unit}"))
    if depth.critical:
        facts.append(("Critical scale", _critical_words(depth.critical)))
    return facts


def notes(found: Survey) -> list[str]:
    """What the calculation was really done on."""
    if not (depth := found.depth):
        return []
    said, (rows, *shape) = [], depth.inputs.shape
    cut = tuple(shape) != found.data_shape[1:]
    if cut or rows < len(found.rows):
        size = f", cut to shape {' × '.join(map(str, shape))}" if cut else ""
        said.append(
            f"To save time, the calculation by sampled channels takes the first {rows} of the "
            f"{len(found.rows)} rows{size}. More effort gives it more."
        )
    if has(found.net, nn.BatchNorm):
        said.append(f"Batch norms act as in training, on a batch of {rows} in the calculation.")
    if depth.continued_to:
        said.append(
            f"So few blocks do not show their laws, so these come from repeating the last one up "
            f"to {depth.continued_to} blocks."
        )
    return said


def left_out(found: Survey) -> dict[str, str]:
    titles = {
        "calculated": "Infinite-width theory" if found.depth is None else "Exact kernels",
        "measured": "Sampled networks",
        "depth": "Phase and critical values",
        "phase": "Phase and critical values",
        "continued": "The laws at a greater depth",
        "critical": "The critical scale",
        "u": "The calculated u",
    }
    missing = found.missing | (found.depth.missing if found.depth else {})
    return {titles[part]: reason for part, reason in missing.items()}
