"""Diagnosis and repair of the initialisation of a PyTorch, Flax or Equinox model."""

from nnft.models._check import check
from nnft.models._check_result import Check
from nnft.models._factory import Factory
from nnft.models._kernel.kernel import kernel
from nnft.models._repair.recipe import Recipe
from nnft.models._repair.result import Repair
from nnft.models._repair.tune import tune
from nnft.models._width.measure import check_width

__all__ = [
    "Check",
    "Factory",
    "Recipe",
    "Repair",
    "check",
    "check_width",
    "kernel",
    "tune",
]
