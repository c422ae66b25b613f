"""Neural networks as field theories.

`correlator` calculates an ensemble's connected correlators and `measure` samples them.
Subpackages load on first use, so importing nnft imports no JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnft import (
        activations,
        adapters,
        algebra,
        errors,
        fields,
        kernels,
        learners,
        models,
        nn,
        plot,
        report,
        sampling,
        theory,
        worldsheet,
    )
    from nnft.api import Estimate, correlator, kernel, measure, sample

_API = {"Estimate", "correlator", "kernel", "measure", "sample"}

__all__ = [
    "Estimate",
    "activations",
    "adapters",
    "algebra",
    "correlator",
    "errors",
    "fields",
    "kernel",
    "kernels",
    "learners",
    "measure",
    "models",
    "nn",
    "plot",
    "report",
    "sample",
    "sampling",
    "theory",
    "worldsheet",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("nnft")
    if name in _API:
        return getattr(import_module("nnft.api"), name)
    if name in __all__:
        return import_module(f"nnft.{name}")
    raise AttributeError(f"module 'nnft' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
