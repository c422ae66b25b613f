"""Two-panel figures from results. Each takes two matplotlib axes, or makes a figure of its own."""

from nnft.plot._depth import coupling_flows, criticality, overview, propagation
from nnft.plot._style import new_axes
from nnft.plot._width import (
    fourth_cumulant,
    kernel_convergence,
    kernel_matrices,
    output_distribution,
    width_suppression,
)

__all__ = [
    "coupling_flows",
    "criticality",
    "fourth_cumulant",
    "kernel_convergence",
    "kernel_matrices",
    "new_axes",
    "output_distribution",
    "overview",
    "propagation",
    "width_suppression",
]
