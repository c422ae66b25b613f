"""Fixed points, finite-width corrections, flows and training, and measurements beside them."""

from nnft.activations._critical import critical_init, critical_line, critical_points
from nnft.theory._channels.shares import width_shares
from nnft.theory._criticality.fixed_point import correlation_map, fixed_point
from nnft.theory._criticality.flow import flow
from nnft.theory._criticality.jacobian import partial_jacobians
from nnft.theory._criticality.phases import phase_diagram
from nnft.theory._criticality.susceptibilities import susceptibilities
from nnft.theory._criticality.universality import suggest_width, universality
from nnft.theory._propagation.critical import critical_scale
from nnft.theory._propagation.profile import measure_propagation, propagation
from nnft.theory._rg.beta import beta_function
from nnft.theory._rg.beta_blocks import block_flow
from nnft.theory._rg.beta_fit import fit_beta, measure_beta
from nnft.theory._rg.coarse_grain import coarse_grain
from nnft.theory._rg.ridge import renormalised_ridge
from nnft.theory._studies.comparison import compare
from nnft.theory._studies.diagnosis import diagnose
from nnft.theory._studies.flow_scan import scan_flows
from nnft.theory._studies.gaussian_limit import gaussian_limit
from nnft.theory._studies.survey import survey
from nnft.theory._studies.sweep import sweep
from nnft.theory._studies.symmetry import symmetries
from nnft.theory._studies.weight_scan import scan_weights
from nnft.theory._studies.width_scan import scan_widths
from nnft.theory._training.train import train
from nnft.theory._width.action import effective_action, measure_posterior_mean, posterior_mean
from nnft.theory._width.corrections import corrections, four_point, vertex
from nnft.theory._width.exact import exact_cumulant

__all__ = [
    "beta_function",
    "block_flow",
    "coarse_grain",
    "compare",
    "corrections",
    "correlation_map",
    "critical_init",
    "critical_line",
    "critical_points",
    "critical_scale",
    "diagnose",
    "effective_action",
    "exact_cumulant",
    "fit_beta",
    "fixed_point",
    "flow",
    "four_point",
    "gaussian_limit",
    "measure_beta",
    "measure_posterior_mean",
    "measure_propagation",
    "partial_jacobians",
    "phase_diagram",
    "posterior_mean",
    "propagation",
    "renormalised_ridge",
    "scan_flows",
    "scan_weights",
    "scan_widths",
    "suggest_width",
    "survey",
    "susceptibilities",
    "sweep",
    "symmetries",
    "train",
    "universality",
    "vertex",
    "width_shares",
]
