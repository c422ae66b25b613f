"""Figures of the ordered and chaotic phases, and of the critical line between them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure

from nnft.plot._style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALE_BLUE,
    PALE_RED,
    PHASE_COLOURS,
    RED,
    Panels,
    checked,
    label,
    log_range,
    mark,
    measured,
    plain,
    two_panels,
    whole_numbers,
)
from nnft.theory._criticality.phases import PhaseDiagram
from nnft.theory._studies.diagnosis import Diagnosis
from nnft.theory._studies.flow_scan import FlowScan
from nnft.theory._studies.weight_scan import WeightScan

_PHASES = {"ordered": PALE_BLUE, "critical": "#7FCEB9", "chaotic": PALE_RED, "unstable": "#D9D9D9"}
_SIDES_OF_THE_EDGE = {"ordered": PALE_BLUE, "chaotic or unstable": PALE_RED}
_COLOURED_DEPTH_SCALES = (0.3, 300)  # in layers; the scale itself diverges at criticality


@checked
def phase_diagram(diagram: PhaseDiagram, axes: Panels = None) -> Figure:
    """The phases in the plane of σw and σb; and the correlation depth scale.

    Args:
        diagram: From `theory.phase_diagram`.
        axes: Two axes to draw on. Without them, it makes a new pyplot figure.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from nnft import plot, theory
        >>> diagram = theory.phase_diagram("relu", sigma_w=[1.0, 1.5, 2.0], sigma_b=[0.0, 0.5])
        >>> figure = plot.phase_diagram(diagram, plot.new_axes(Figure()))
        >>> figure.axes[0].get_title("left")
        'Phases of relu'
        >>> figure.savefig("phases.svg")
    """
    figure, left, right = two_panels(axes)
    grid = diagram.sigma_w, diagram.sigma_b
    codes = np.select([diagram.phase == name for name in _PHASES], list(range(len(_PHASES))))
    shades = ListedColormap(list(_PHASES.values()))
    left.pcolormesh(*grid, codes, cmap=shades, vmin=-0.5, vmax=3.5, rasterized=True)
    for name in np.unique(diagram.phase):
        left.fill_between([], [], color=_PHASES[name], label=name)
    if min(diagram.phase.shape) > 1 and diagram.chi_perp.min() < 1 < diagram.chi_perp.max():
        left.contour(*grid, diagram.chi_perp, [1], colors=INK, linewidths=1.2)
        left.plot([], [], color=INK, lw=1.2, label="χ⊥ = 1")
    label(left, f"Phases of {plain(diagram.activation)}", "σw", "σb", loc="upper left")
    scales = np.clip(diagram.depth_scale, *_COLOURED_DEPTH_SCALES)
    image = right.pcolormesh(*grid, scales, norm=LogNorm(*_COLOURED_DEPTH_SCALES), rasterized=True)
    right.figure.colorbar(image, ax=right, format="%g", extend="both", pad=0.03)
    label(right, "Depth scale ξc, in layers", "σw", "σb")
    return figure


@checked
def overview(found: Diagnosis, scan: WeightScan, axes: Panels = None) -> Figure:
    """The network in the (σw, σb) plane; and its interaction strength, layer by layer."""
    figure, left, right = two_panels(axes)
    bulk = found.bulk
    top = max(1.0, 1.5 * bulk.sigma_b)
    left.set(xlim=(0, 1.15 * scan.sigma_w[-1]), ylim=(0, top))
    heights, edges = scan.boundary_sigma_b, scan.boundary_sigma_w
    for (name, shade), limit in zip(_SIDES_OF_THE_EDGE.items(), left.get_xlim(), strict=True):
        left.fill_betweenx(heights, edges, limit, color=shade, lw=0, label=name)
    if scan.boundary_is_critical.any():
        critical = np.where(scan.boundary_is_critical, edges, np.nan)
        left.plot(critical, heights, color=GREEN, lw=2, label="critical, χ⊥ = 1")
    left.plot(
        bulk.sigma_w,
        bulk.sigma_b,
        "*",
        ms=14,
        color=INK,
        label="this network",
        clip_on=False,
        zorder=5,
    )
    label(left, "Phase diagram", "σw", "σb", loc="upper left")

    layers = np.arange(found.depth + 1)
    right.plot(layers, found.flow.u[:, 0], color=BLUE, lw=1.4, label="theory, leading order")
    if found.measured_u is not None:
        shown = np.unique(np.linspace(0, found.depth, 21).round().astype(int))
        measured(right, shown, found.measured_u[shown], BLUE, "measured")
    right.set_ylim(0, min(right.get_ylim()[1], 20 * found.flow.u[:, 0].max() or 1))
    whole_numbers(right)
    label(right, "Distance from Gaussian", "hidden layers passed", "u = V / K²", loc="best")
    return figure


@checked
def criticality(scan: WeightScan, axes: Panels = None) -> Figure:
    """The depth scales against σw; and the susceptibilities crossing 1.

    Args:
        scan: A report's `weights`, or the result of `theory.scan_weights`.
        axes: Two axes to draw on. Without them, it makes a new pyplot figure.

    Returns:
        The figure that holds the axes.

    Examples:
        >>> import numpy as np
        >>> from matplotlib.figure import Figure
        >>> from nnft import nn, plot, report
        >>> made = report.make(nn.mlp([32] * 2, "relu"), np.eye(2), effort=0.01)
        >>> figure = plot.criticality(made.weights, Figure().subplots(1, 2))
        >>> [ax.get_title("left") for ax in figure.axes]
        ['Depth scales', 'Susceptibilities']
    """
    figure, left, right = two_panels(axes)
    _depth_scales(left, scan)
    _susceptibilities(right, scan)
    return figure


def _depth_scales(ax: Axes, scan: WeightScan) -> None:
    shown = [1.0, 100.0]
    for quantity, colour, style, name in (
        ("depth_scale", RED, "-", "ξc, correlations"),
        ("variance_depth_scale", BLUE, "--", "ξ∥, variance"),
    ):
        finite = _theory_curve(ax, scan, quantity, colour, style, name)
        lengths = getattr(scan, quantity)
        resolved = lengths.error < lengths.value / 3
        measured(ax, scan.measured_sigma_w[resolved], lengths[resolved], colour)
        shown += list(np.clip(finite, 0.05, 1e3))
    log_range(ax, shown)
    _mark_sigmas(ax, scan)
    label(ax, "Depth scales", "σw", "layers", loc="best")


def _susceptibilities(ax: Axes, scan: WeightScan) -> None:
    for quantity, colour, style, name in (
        ("chi_perp", RED, "-", "χ⊥"),
        ("chi_parallel", BLUE, "--", "χ∥"),
    ):
        finite = _theory_curve(ax, scan, quantity, colour, style, name)
        if finite.size:
            measured(ax, scan.measured_sigma_w, getattr(scan, quantity), colour)
    ax.axhline(1, color=INK, lw=0.8)
    _mark_sigmas(ax, scan)
    label(ax, "Susceptibilities", "σw", "factor per layer", loc="upper left")


def _theory_curve(
    ax: Axes, scan: WeightScan, quantity: str, colour: str, style: str, name: str
) -> np.ndarray:
    """Draw an attribute of the fixed points against σw, and return its finite values."""
    curve = np.array([getattr(point, quantity) for point in scan.points])
    finite = np.isfinite(curve)
    if not finite.any():
        name += ": ∞"
    ax.plot(
        scan.sigma_w, np.where(finite, curve, np.nan), color=colour, lw=1.4, ls=style, label=name
    )
    return curve[finite]


def _mark_sigmas(ax: Axes, scan: WeightScan) -> None:
    if scan.edge:
        ax.axvline(scan.edge, color=GREEN, lw=1, label=f"edge of order, {scan.edge:.4g}")
    mark(ax, scan.own.sigma_w)


@checked
def propagation(scan: WeightScan, flows: FlowScan, axes: Panels = None) -> Figure:
    """The correlation map; and the distance between nearby inputs in three phases."""
    figure, left, right = two_panels(axes)
    left.plot([-1, 1], [-1, 1], color=GREY, lw=1, ls="--", label="no change")
    left.plot(scan.correlations, scan.correlation_map, color=BLUE, lw=1.4, label="theory")
    measured(left, scan.measured_correlations, scan.measured_map, BLUE, "measured")
    fixed = scan.own_point.correlation
    if 0 < scan.own_point.variance < np.inf and np.isfinite(fixed):
        left.plot(fixed, fixed, "*", ms=13, color=ORANGE, zorder=4, label=f"c* = {fixed:.3g}")
    left.set_xticks(np.linspace(-1, 1, 5))
    label(left, "Correlation map", "correlation c", "c after one layer", loc="lower right")

    for case, colour in zip(flows.cases, PHASE_COLOURS, strict=True):
        layers, name = np.arange(len(case.separation)), f"σw = {case.sigma_w:.3g}, {case.phase}"
        right.plot(layers, case.separation, color=colour, lw=1.4, label=name)
        measured(right, layers[::2], case.measured_separation[::2], colour)
    log_range(right, [[case.separation, case.measured_separation.value] for case in flows.cases])
    whole_numbers(right)
    label(right, "Two nearby inputs", "layers", "squared distance / its start", loc="best")
    return figure
