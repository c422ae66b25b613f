"""Diagnosis and repair of the initialisation of a PyTorch, Flax or Equinox model."""

from nnft.models._check import Check, check
from nnft.models._factory import Factory
from nnft.models._profile import Profile
from nnft.models._recipe import Recipe
from nnft.models._tune import Repair, tune
from nnft.models._verdict import COLLAPSED, CRITICAL_DECADES, Finding
from nnft.models._width import STAGES, WidthCheck, check_width

__all__ = [
    "COLLAPSED",
    "CRITICAL_DECADES",
    "STAGES",
    "Check",
    "Factory",
    "Finding",
    "Profile",
    "Recipe",
    "Repair",
    "WidthCheck",
    "check",
    "check_width",
    "tune",
]
