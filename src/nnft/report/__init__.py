"""Results in words, as JSON and as pages. `make` is the main job in one call."""

from nnft._terminal import wrap
from nnft.report._page import RESULT_VERSION, Page, Picture, Table, as_image, strict_json
from nnft.report._report import Report, make
from nnft.report._survey import SurveyReport
from nnft.report._sweep import SweepReport

__all__ = [
    "RESULT_VERSION",
    "Page",
    "Picture",
    "Report",
    "SurveyReport",
    "SweepReport",
    "Table",
    "as_image",
    "make",
    "strict_json",
    "wrap",
]
