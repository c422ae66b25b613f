"""Fixed points, finite-width corrections, flows and training, and measurements beside them."""

from nnft.activations import CriticalInit, critical_init, critical_line, critical_points
from nnft.theory._action import (
    Action,
    PosteriorMean,
    effective_action,
    measure_posterior_mean,
    posterior_mean,
)
from nnft.theory._beta import BetaFunction, Zero, beta_function
from nnft.theory._beta_fit import FittedBeta, fit_beta, measure_beta
from nnft.theory._coarse_grain import CoarseGraining, coarse_grain
from nnft.theory._comparison import Comparison, compare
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
from nnft.theory._gaussian_limit import GaussianLimit, gaussian_limit
from nnft.theory._jacobian import partial_jacobians
from nnft.theory._phases import PhaseDiagram, phase_diagram
from nnft.theory._recursion import output_correlation
from nnft.theory._ridge import RenormalisedRidge, renormalised_ridge
from nnft.theory._stages import Stage, is_dense, stages
from nnft.theory._survey import Survey, survey
from nnft.theory._susceptibilities import Susceptibilities, susceptibilities
from nnft.theory._sweep import SETTINGS, Row, Sweep, sweep
from nnft.theory._symmetry import Symmetry, symmetries
from nnft.theory._trained import KernelLimit, Training
from nnft.theory._training import train
from nnft.theory._universality import Law, Universality, suggest_width, universality
from nnft.theory._weight_scan import WeightScan, scan_weights
from nnft.theory._width_scan import WidthScan, scan_widths

__all__ = [
    "NEAR_GAUSSIAN",
    "SETTINGS",
    "STRONGLY_COUPLED",
    "TARGET_COUPLING",
    "Action",
    "BetaFunction",
    "CoarseGraining",
    "Comparison",
    "Corrections",
    "CriticalInit",
    "Diagnosis",
    "FittedBeta",
    "FixedPoint",
    "Flow",
    "FlowScan",
    "GaussianLimit",
    "KernelLimit",
    "Law",
    "PhaseDiagram",
    "PosteriorMean",
    "RenormalisedRidge",
    "Row",
    "Stage",
    "Survey",
    "Susceptibilities",
    "Sweep",
    "Symmetry",
    "Training",
    "Universality",
    "WeightScan",
    "WidthScan",
    "Zero",
    "beta_function",
    "coarse_grain",
    "compare",
    "corrections",
    "correlation_map",
    "critical_init",
    "critical_line",
    "critical_points",
    "diagnose",
    "effective_action",
    "exact_cumulant",
    "fit_beta",
    "fixed_point",
    "flow",
    "four_point",
    "gaussian_limit",
    "is_dense",
    "measure_beta",
    "measure_posterior_mean",
    "output_correlation",
    "partial_jacobians",
    "phase_diagram",
    "posterior_mean",
    "renormalised_ridge",
    "scan_flows",
    "scan_weights",
    "scan_widths",
    "stages",
    "suggest_width",
    "survey",
    "susceptibilities",
    "sweep",
    "symmetries",
    "train",
    "universality",
    "vertex",
]
