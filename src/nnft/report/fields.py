"""The results behind `nnft field`. Each call measures one theory and gives a `Comparison`."""

from nnft.report._comparison import Comparison, Row
from nnft.report._field_draws import cft, duality, scalar
from nnft.report._field_phi4 import lattice_phi4, oscillator
from nnft.report._field_vortices import planar, transition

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
