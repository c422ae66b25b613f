"""Diagnosis and repair of the initialisation of a PyTorch, Flax or Equinox model."""

from nnft.models._audit import Parameter
from nnft.models._check import check
from nnft.models._checked import Check
from nnft.models._factory import Factory
from nnft.models._finding import Finding
from nnft.models._profile import Profile
from nnft.models._recipe import Recipe
from nnft.models._repaired import Repair
from nnft.models._tune import tune
from nnft.models._verdict import COLLAPSED, CRITICAL_DECADES
from nnft.models._width import STAGES, WidthCheck, check_width

__all__ = [
    "COLLAPSED",
    "CRITICAL_DECADES",
    "STAGES",
    "Check",
    "Factory",
    "Finding",
    "Parameter",
    "Profile",
    "Recipe",
    "Repair",
    "WidthCheck",
    "check",
    "check_width",
    "tune",
]
