"""The top-level calls. They only pick the code that fits the ensemble."""

from nnft.api._correlator import correlator
from nnft.api._kernel import kernel
from nnft.sampling import Estimate, measure, sample

__all__ = ["Estimate", "correlator", "kernel", "measure", "sample"]
