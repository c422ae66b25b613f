"""Results in words, as JSON and as pages. `make` is the main job in one call."""

from nnft.report._page import Page, Picture, Table, as_image, strict_json, wrap
from nnft.report._report import RESULT_VERSION, Report, make
from nnft.report._sweep import SweepReport

__all__ = [
    "RESULT_VERSION",
    "Page",
    "Picture",
    "Report",
    "SweepReport",
    "Table",
    "as_image",
    "make",
    "strict_json",
    "wrap",
]
