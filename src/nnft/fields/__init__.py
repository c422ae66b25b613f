"""Field theories built from networks: free, interacting, conformal and topological."""

from nnft.fields._anisotropic import Anisotropic
from nnft.fields._blocks import conformal_block, free_ope_coefficient
from nnft.fields._buscher import Background, buscher
from nnft.fields._complex import ComplexField
from nnft.fields._conformal import ConformalScalar, NodeProduct, NodeSum, cross_ratios, embed
from nnft.fields._continued import continued_four_point, continued_three_point, dbar
from nnft.fields._cos_net import CosNet, FreeScalar, PowerLawField
from nnft.fields._custom import NetworkField
from nnft.fields._defect import DefectNode
from nnft.fields._dirac import Dirac
from nnft.fields._duality import CompactBoson, Duality, Sectors, check_duality
from nnft.fields._expect import ComplexEstimate, expect
from nnft.fields._field import Field, Indexed, Network, NeuronSum
from nnft.fields._generating import generating_functional, measure_generating_functional
from nnft.fields._interacting import Interacting
from nnft.fields._lattice_phi4 import LatticePhi4
from nnft.fields._maxwell import FieldStrength, Maxwell
from nnft.fields._mixtures import Massive, PowerLaw
from nnft.fields._mode_net import LatticeNet, ModeNet
from nnft.fields._nodes import ConformalNode
from nnft.fields._oscillator import Levels, Oscillator
from nnft.fields._potential import Box, Quartic
from nnft.fields._radial import Radial
from nnft.fields._reweight import Reweighted
from nnft.fields._shallow import ShallowNet
from nnft.fields._spectrum import Modes, Spectrum
from nnft.fields._spinning import SpinningNode
from nnft.fields._symmetry import SymmetryTest, check_symmetry
from nnft.fields._transition import Transition, flow_invariant, locate_transition, winding_helicity
from nnft.fields._villain import Villain
from nnft.fields._xy import XY

__all__ = [
    "XY",
    "Anisotropic",
    "Background",
    "Box",
    "CompactBoson",
    "ComplexEstimate",
    "ComplexField",
    "ConformalNode",
    "ConformalScalar",
    "CosNet",
    "DefectNode",
    "Dirac",
    "Duality",
    "Field",
    "FieldStrength",
    "FreeScalar",
    "Indexed",
    "Interacting",
    "LatticeNet",
    "LatticePhi4",
    "Levels",
    "Massive",
    "Maxwell",
    "ModeNet",
    "Modes",
    "Network",
    "NetworkField",
    "NeuronSum",
    "NodeProduct",
    "NodeSum",
    "Oscillator",
    "PowerLaw",
    "PowerLawField",
    "Quartic",
    "Radial",
    "Reweighted",
    "Sectors",
    "ShallowNet",
    "Spectrum",
    "SpinningNode",
    "SymmetryTest",
    "Transition",
    "Villain",
    "buscher",
    "check_duality",
    "check_symmetry",
    "conformal_block",
    "continued_four_point",
    "continued_three_point",
    "cross_ratios",
    "dbar",
    "embed",
    "expect",
    "flow_invariant",
    "free_ope_coefficient",
    "generating_functional",
    "locate_transition",
    "measure_generating_functional",
    "winding_helicity",
]
