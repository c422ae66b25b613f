"""A diagnosis in plain words."""

import math

from nnft import _display
from nnft._display import Code, Table, wrap
from nnft.activations._critical import CriticalInit
from nnft.theory._studies.diagnosis import TARGET_COUPLING, Diagnosis
from nnft.theory._studies.survey import Survey

PHASES = {
    "ordered": (
        "Each layer pulls different inputs together and shrinks the gradients that pass through it."
    ),
    "critical": (
        "Differences between inputs and gradients neither shrink nor grow exponentially with depth."
    ),
    "chaotic": (
        "Each layer drives similar inputs apart and amplifies the gradients that pass through it."
    ),
    "unstable": "The size of the signal, and of the gradients, grows exponentially with depth.",
}
_REGIMES = {
    "near-Gaussian": "so the output at any one input is very nearly Gaussian",
    "perturbative": "so finite width matters, at about that relative size",
    "strongly coupled": "so infinite-width theory fails, and single networks differ widely",
}
_TOLERATED_DECADES = 2  # squared gradients may change a hundredfold across the network
_USUAL_MEAN_SQUARE = (0.01, 10)


def number(value: float, digits: int = 3) -> str:
    return "infinite" if math.isinf(value) else f"{value:.{digits}g}"


def aligned(table: Table) -> str:
    """A table for the terminal, under its title."""
    return f"{table.title}\n{_display.table(table.columns, table.rows)}"


def what_to_change(steps: list[str]) -> Code:
    """Advice for the terminal, as a list under its title."""
    return Code("\n".join(["What to change", *(wrap(step, "  - ") for step in steps)]))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}s" if count > 1 else f"{count:,} {noun}"


def _power_of_ten(exponent: float) -> str:
    if abs(exponent) < 4 or math.isinf(exponent):
        return number(10**exponent)
    return f"1e{exponent:+.0f}"


def network(found: Diagnosis) -> str:
    widths = {layer.width for layer in found.hidden}
    width = (
        f"width {min(widths):,}"
        if len(widths) == 1
        else f"widths {min(widths):,} to {max(widths):,}"
    )
    bulk = found.bulk
    settings = f"{bulk.activation.label}, σw = {bulk.sigma_w:.6g}, σb = {bulk.sigma_b:.6g}"
    if not found.uniform:
        settings = f"mixed, most often {settings}"
    return f"{_counted(found.depth, 'hidden layer')} of {width}; {settings}"


def inputs(found: Diagnosis) -> str:
    rows, features = found.data_shape
    size = f"{_counted(rows, 'row')} of {_counted(features, 'feature')}"
    if rows == len(found.x):
        return f"{size}, all used"
    return f"{size}; a subset of {len(found.x)} rows, chosen with seed {found.seed}, is used"


def headline(found: Diagnosis) -> str:
    return f"This network is {found.fixed_point.phase} and {found.regime}."


def verdict(found: Diagnosis) -> list[str]:
    """Two paragraphs: what the phase does to signals, and how much finite width matters."""
    point, gain = found.fixed_point, found.log10_gradient_gain
    phase = PHASES[point.phase]
    if not found.uniform:
        phase = f"The layers differ, so this is their average effect. {phase}"
    if math.isinf(gain):
        depth = "The activation jumps, so no useful gradient passes through it."
    else:
        effect = "a mild factor"
        if abs(gain) > _TOLERATED_DECADES and point.phase == "critical":
            effect = "which comes from the first layers or from a power law"
        elif abs(gain) > _TOLERATED_DECADES:
            effect = f"so expect gradients to {'explode' if gain > 0 else 'vanish'}"
        depth = (
            f"Between the output and the first layer, squared gradients are multiplied by "
            f"{_power_of_ten(gain)}, {effect}."
        )
    if math.isfinite(point.depth_scale) and point.phase != "critical":
        depth += (
            f" Correlations between inputs fade over about {number(point.depth_scale)} layers, "
            f"and the network has {found.depth:,}."
        )
    meaning = _REGIMES[found.regime]
    coupling = f"The interaction strength at the output is u = {number(found.u)}, {meaning}."
    if point.phase == "chaotic":
        coupling += " In this phase, correlations between inputs fluctuate more than u suggests."
    return [f"{phase} {depth}", coupling]


def advice(found: Diagnosis) -> list[str]:
    """What to change, in order: the inputs, the sigmas and the width."""
    steps = []
    mean_square = found.data_mean_square
    lowest, highest = _USUAL_MEAN_SQUARE
    if not (found.input_scale or lowest <= mean_square <= highest):
        steps.append(
            f"Standardise the inputs (--standardize). Their mean square is {number(mean_square)}, "
            "while the usual initialisations assume about 1."
        )
    if found.input_scale and found.critical:
        steps.append(
            f"Multiply the inputs by {found.input_scale:.3g}. These sigmas are critical at a "
            f"variance of {found.critical.variance:.3g}, which these inputs do not flow to."
        )
    elif found.fixed_point.phase != "critical":
        steps.append(_towards_criticality(found))
    if found.u > TARGET_COUPLING:
        width = float(f"{found.width_factor * found.bulk.width + 0.5:.2g}")
        steps.append(
            f"To bring u down to {TARGET_COUPLING:g}, widen the layers from {found.bulk.width:,} "
            f"to about {width:,.0f} units."
        )
    return steps or ["Nothing. The initialisation suits this depth and width."]


def _towards_criticality(found: Diagnosis) -> str:
    if not found.uniform:
        return f"Give the Dense layer after each activation its values: {_critical_values(found)}."
    if found.critical is None:
        return found.critical_note
    step = f"Use {_critical_values(found)} to make it critical."
    if found.critical_note:
        step += f" No σw is critical at σb = {found.bulk.sigma_b:g}."
    if abs(found.log10_gradient_gain) <= _TOLERATED_DECADES:
        step += " At this depth that is optional; it matters more as you add layers."
    if math.isinf(found.critical.variance):
        step += " With this bias the variance will grow linearly; σb = 0 keeps it constant."
    return step


def _critical_values(found: Diagnosis) -> str:
    if found.uniform:
        return _sigmas(found.critical)
    return "; ".join(
        f"{_sigmas(init)} for {name}" for name, init in found.critical_by_activation.items()
    )


def _sigmas(init: CriticalInit | None) -> str:
    return f"σw = {init.sigma_w:.6g}, σb = {init.sigma_b:.6g}" if init else "none"


def key_numbers(found: Diagnosis) -> list[tuple[str, str]]:
    point = found.fixed_point
    scale = f"{number(point.depth_scale)} layers"
    gradients = f"{number(point.gradient_depth_scale)} layers for gradients"
    if not found.uniform:
        scale = gradients
    elif math.isinf(point.depth_scale) and point.phase == "critical":
        scale = "infinite (a power law)"
    elif math.isinf(point.depth_scale):
        scale = f"{gradients}, infinite for correlations"
    coupling = f"{number(found.u)} at leading order"
    if found.measured_u is not None:
        measured = found.measured_u[-1]
        coupling += (
            f", {measured} measured" if measured.reliable else "; too heavy-tailed to measure"
        )
    return [
        ("Phase", point.phase),
        ("χ⊥", f"{number(point.chi_perp, 4)} per layer"),
        ("Depth scale", f"{scale}, against a depth of {found.depth:,}"),
        ("u = V/K²", coupling),
        ("Critical values", _critical_values(found)),
    ]


LEGEND = (
    "In every figure, lines are calculated and points are measured on sampled finite networks. "
    "Bars show one standard error, and are often smaller than the points. A hollow point rests on "
    "a few extreme draws: its bar is widened, or missing if the draws give no bound. A triangle is "
    "an upper limit, for a measurement within two errors of zero."
)
NOTATION = (
    "A layer is z = σw·W h/√fan_in + σb·b, with W and b standard normal. K is the output's "
    "variance at infinite width, G its variance given one network's hidden layers, and V the "
    "variance of G over networks. χ⊥ is the factor by which a deep layer scales squared gradients, "
    "and χ∥ the factor on a change of variance. 0.973(45) means 0.973 ± 0.045."
)


def rows_used(found: Diagnosis | Survey) -> str:
    return (
        f"Inputs 0, 1, … in the figures are data rows {', '.join(str(r + 1) for r in found.rows)}. "
        "The first has the median length, and is the one used wherever a single input is needed. "
        f"Seed {found.seed}."
    )
