"""The results behind `nnft field`. Each call measures one theory and gives a `Comparison`."""

from nnft.report._comparison import Comparison, Row
from nnft.report._field_chains import lattice_phi4, oscillator, planar, transition
from nnft.report._field_draws import cft, duality, scalar

__all__ = [
    "Comparison",
    "Row",
    "cft",
    "duality",
    "lattice_phi4",
    "oscillator",
    "planar",
    "scalar",
    "transition",
]
