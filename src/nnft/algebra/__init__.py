"""Combinatorics, cumulants, symmetric tensors and Gaussian integrals. No networks here."""

from nnft.algebra._cumulants import (
    cumulants_from_moments,
    k_statistic_weight,
    moments_from_cumulants,
)
from nnft.algebra._elementary import arccos, arcsin, correlation, economised, polynomial, safe_sqrt
from nnft.algebra._hermite import TERMS, hermite_rule, hermite_table, mehler_sums, power_table
from nnft.algebra._joint import gaussian_moments, joint_cumulant
from nnft.algebra._monomials import Monomials, monomials
from nnft.algebra._orthants import wedge_products
from nnft.algebra._partitions import pairings, set_partitions
from nnft.algebra._program import Program, Step, scan_parts
from nnft.algebra._quadrature import Landmarks, gaussian_product, line_rule
from nnft.algebra._quartet_series import SLOPE_PATTERNS, Tabulated, pattern_index, quartet_series
from nnft.algebra._roots import MOST_UNROLLED_ROWS, gram_root, pivoted_cholesky, row_basis
from nnft.algebra._rows import fill_rows, map_rows
from nnft.algebra._symmetric import (
    packed_entries,
    packed_layout,
    packed_position,
    packed_size,
    unique_rows,
)
from nnft.algebra._taylor import SlowSeriesWarning, discontinuities, taylor
from nnft.algebra._traced import Traced
from nnft.algebra._waves import cos_turns, fine_shape, waves_on_grid, window_width

__all__ = [
    "MOST_UNROLLED_ROWS",
    "SLOPE_PATTERNS",
    "TERMS",
    "Landmarks",
    "Monomials",
    "Program",
    "SlowSeriesWarning",
    "Step",
    "Tabulated",
    "Traced",
    "arccos",
    "arcsin",
    "correlation",
    "cos_turns",
    "cumulants_from_moments",
    "discontinuities",
    "economised",
    "fill_rows",
    "fine_shape",
    "gaussian_moments",
    "gaussian_product",
    "gram_root",
    "hermite_rule",
    "hermite_table",
    "joint_cumulant",
    "k_statistic_weight",
    "line_rule",
    "map_rows",
    "mehler_sums",
    "moments_from_cumulants",
    "monomials",
    "packed_entries",
    "packed_layout",
    "packed_position",
    "packed_size",
    "pairings",
    "pattern_index",
    "pivoted_cholesky",
    "polynomial",
    "power_table",
    "quartet_series",
    "row_basis",
    "safe_sqrt",
    "scan_parts",
    "set_partitions",
    "taylor",
    "unique_rows",
    "waves_on_grid",
    "wedge_products",
    "window_width",
]
