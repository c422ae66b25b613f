"""Figures of what depth does in any network: calculated as lines, and measured as points."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnft.plot._style import (
    BLUE,
    GREEN,
    ORANGE,
    RED,
    Panels,
    checked,
    label,
    log_axis,
    log_range,
    measured,
    two_panels,
    whole_numbers,
)
from nnft.sampling import Estimate
from nnft.theory._propagation.phase import DepthStudy
from nnft.theory._propagation.profile import Propagation

_MOST_POINTS = 32
_SMALLEST_U = 1e-9
_CURVES = {
    "gain": ("gain", BLUE),
    "variance": ("variance", GREEN),
    "decorrelation": ("1 − inputs' cosine", ORANGE),
    "token_decorrelation": ("1 − tokens' cosine", RED),
}


def _shown(found: Propagation) -> np.ndarray:
    """Places among its layers. Within a block, norms and activations would only make a zigzag."""
    if found.trunk.blocks < 3:
        return np.arange(len(found.layers))
    return found.block_ends - found.layers[0]


def _line(ax: Axes, x: np.ndarray, y: Estimate, colour: str, name: str, style: str = "-") -> None:
    """With a band of one error, where that is reliable."""
    error = np.where(y.reliable, y.error, np.nan)
    ax.plot(x, y.value, style, color=colour, label=name)
    ax.fill_between(x, y.value - error, y.value + error, color=colour, alpha=0.2, lw=0)


def _both(
    ax: Axes,
    quantity: str,
    found: Propagation,
    sampled: Propagation | None,
    colour: str = BLUE,
    name: str = "calculated",
) -> np.ndarray:
    """Draw the line and the points, and return the values that the axis should show."""
    places = _shown(found)
    line = getattr(found, quantity)[places]
    if np.isnan(line.value).all():
        return np.zeros(0)
    _line(ax, found.layers[places], line, colour, name)
    whole_numbers(ax)
    if sampled is None:
        return line.value
    places = places[:: -(-len(places) // _MOST_POINTS)]
    points = getattr(sampled, quantity)[places]
    measured(ax, found.layers[places], points, colour, "measured" if name == "calculated" else None)
    return np.append(line.value, points.value)


@checked
def depth_signal(
    found: Propagation, sampled: Propagation | None = None, axes: Panels = None
) -> Figure:
    """The signal's size after each block; and the cosines between inputs and between tokens."""
    figure, left, right = two_panels(axes)
    log_range(left, _both(left, "variance", found, sampled))
    _both(right, "correlation", found, sampled, BLUE, "between inputs")
    _both(right, "token_correlation", found, sampled, RED, "between positions")
    right.set_ylim(min(right.get_ylim()[0], 0), 1.02)
    label(left, "Size of the signal", "layer", "mean square")
    label(right, "Likeness of inputs, and of positions", "layer", "mean cosine")
    return figure


@checked
def depth_response(
    found: Propagation, sampled: Propagation | None = None, axes: Panels = None
) -> Figure:
    """The gain after each block; and u, at the layers where it was calculated."""
    figure, left, right = two_panels(axes)
    log_range(left, _both(left, "gain", found, sampled))
    layers = found.layers[_shown(found)] if found.u is None else found.u_layers
    if found.u is not None:
        _line(right, layers, found.u, BLUE, "calculated", "x-")
    if sampled is not None and sampled.u is not None:
        u = sampled.u[layers - sampled.layers[0]]
        measured(right, layers[u.value > _SMALLEST_U], u[u.value > _SMALLEST_U], BLUE, "measured")
    right.set_ylim(bottom=0)
    whole_numbers(right)
    label(left, "Response to the inputs", "layer", "factor on a small change, squared")
    label(right, "Spread between networks", "layer", "u = Var(mean square) / mean²")
    return figure


@checked
def depth_laws(found: DepthStudy, axes: Panels = None) -> Figure:
    """The gain, the variance and both 1 − cosines against depth; and against its logarithm."""
    figure, left, right = two_panels(axes)
    step, curves = "step", {"gain": found.through_time}
    if found.through_time is None:
        wide = found.propagation
        step, curves = "block", {name: wide.by_block(name) for name in wide.laws}
    for ax, title in (left, f"Against the {step}s"), (right, "Against their logarithm"):
        shown = []
        for name, logs in curves.items():
            assert logs is not None
            shown.append(np.exp(logs.value - logs.value[0]))
            steps, (text, colour) = np.arange(len(logs)), _CURVES[name]
            start = 1 if ax is right else 0
            ax.plot(steps[start:], shown[-1][start:], color=colour, label=text)
        log_range(ax, shown)
        label(ax, title, f"{step}s", "factor since the start")
    whole_numbers(left)
    log_axis(right, "x", 2 ** np.arange(int(np.log2(steps[-1])) + 1))
    return figure
