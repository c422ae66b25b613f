"""Results in words, as JSON and as pages. `make` is the main job in one call."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nnft.report._page import RESULT_VERSION, Page, Picture, Table, as_image, strict_json

if TYPE_CHECKING:
    from nnft.report._report import Report, make
    from nnft.report._survey import SurveyReport
    from nnft.report._sweep import SweepReport

_ON_NETWORKS = {
    "Report": "_report",
    "make": "_report",
    "SurveyReport": "_survey",
    "SweepReport": "_sweep",
}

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
]


def __getattr__(name: str) -> Any:
    if name in _ON_NETWORKS:  # reports on other things need neither `nn` nor `theory`
        return getattr(import_module(f"nnft.report.{_ON_NETWORKS[name]}"), name)
    raise AttributeError(f"module 'nnft.report' has no attribute {name!r}")
