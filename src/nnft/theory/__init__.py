"""Fixed points, finite-width corrections and flows with depth, and measurements beside them."""

from nnft.activations import CriticalInit, critical_init, critical_line, critical_points
from nnft.theory._beta import BetaFunction, beta_function
from nnft.theory._corrections import Corrections, corrections, four_point, vertex
from nnft.theory._diagnosis import (
    NEAR_GAUSSIAN,
    STRONGLY_COUPLED,
    TARGET_COUPLING,
    Diagnosis,
    diagnose,
)
from nnft.theory._exact import exact_cumulant
from nnft.theory._fixed_point import FixedPoint, correlation_map, fixed_point
from nnft.theory._flow import Flow, flow
from nnft.theory._flow_scan import FlowScan, scan_flows
from nnft.theory._stages import Stage, stages
from nnft.theory._weight_scan import WeightScan, scan_weights
from nnft.theory._width_scan import WidthScan, scan_widths

__all__ = [
    "NEAR_GAUSSIAN",
    "STRONGLY_COUPLED",
    "TARGET_COUPLING",
    "BetaFunction",
    "Corrections",
    "CriticalInit",
    "Diagnosis",
    "FixedPoint",
    "Flow",
    "FlowScan",
    "Stage",
    "WeightScan",
    "WidthScan",
    "beta_function",
    "corrections",
    "correlation_map",
    "critical_init",
    "critical_line",
    "critical_points",
    "diagnose",
    "exact_cumulant",
    "fixed_point",
    "flow",
    "four_point",
    "scan_flows",
    "scan_weights",
    "scan_widths",
    "stages",
    "vertex",
]
