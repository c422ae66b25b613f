"""Two-panel figures from results. Each takes two matplotlib axes, or makes a figure of its own."""

from importlib import import_module
from typing import TYPE_CHECKING

from nnft.plot._style import new_axes

if TYPE_CHECKING:
    from nnft.plot._criticality import criticality, overview, phase_diagram, propagation
    from nnft.plot._depth import depth_laws, depth_response, depth_signal
    from nnft.plot._flows import coupling_flows, running_coupling
    from nnft.plot._kernels import kernel_spectrum, layer_response, layer_signal, output_kernels
    from nnft.plot._sweep import swept
    from nnft.plot._training import training_couplings, training_drift, training_errors
    from nnft.plot._width import (
        architectures,
        fourth_cumulant,
        kernel_convergence,
        kernel_matrices,
        output_distribution,
        width_suppression,
    )

__all__ = [
    "architectures",
    "coupling_flows",
    "criticality",
    "depth_laws",
    "depth_response",
    "depth_signal",
    "fourth_cumulant",
    "kernel_convergence",
    "kernel_matrices",
    "kernel_spectrum",
    "layer_response",
    "layer_signal",
    "new_axes",
    "output_distribution",
    "output_kernels",
    "overview",
    "phase_diagram",
    "propagation",
    "running_coupling",
    "swept",
    "training_couplings",
    "training_drift",
    "training_errors",
    "width_suppression",
]


_FILES = ("_criticality", "_depth", "_flows", "_kernels", "_sweep", "_training", "_width")


def __getattr__(name: str) -> object:
    """Figures of networks load on first use, since the others need neither `nn` nor `theory`."""
    if name in __all__:
        for file in _FILES:
            module = import_module(f"nnft.plot.{file}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'nnft.plot' has no attribute {name!r}")
