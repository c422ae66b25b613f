"""The main job in one call: a verdict in words, a JSON result and a page."""

from nnft.report._report import RESULT_VERSION, Report, make

__all__ = ["RESULT_VERSION", "Report", "make"]
