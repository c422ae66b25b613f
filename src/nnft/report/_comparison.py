"""Measured values beside exact ones, as text, as JSON and as a page."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnft._display import Brief, Part, Table
from nnft.errors import NnftWarning
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, as_image, strict_json
from nnft.sampling import Estimate, long_job
from nnft.sampling._statistics import significance

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Row(NamedTuple):
    """One measured quantity, with its exact value if that is known."""

    name: str
    measured: Estimate
    exact: float | None = None
    exact_error: float = 0.0
    """An uncertainty of the comparison beyond the statistical error."""

    @property
    def deviation(self) -> float | None:
        """In standard errors. Differences within rounding count as none."""
        if self.exact is None:
            return None
        error = np.hypot(self.measured.error, self.exact_error)
        return float(significance.pull(self.measured.value, error, self.exact))

    @property
    def agrees(self) -> bool:
        return bool(self.measured.reliable) and abs(self.deviation or 0) <= significance.SIGMAS

    def cells(self) -> list[str]:
        shown = str(self.measured) + ("" if self.measured.reliable else " ?")
        if self.exact is None:
            return [self.name, shown, "", ""]
        exact = self.exact + 0.0  # turns −0 into 0
        return [self.name, shown, f"{exact:.7g}", f"{self.deviation:+.1f}σ"]


class PendingFigure(NamedTuple):
    """A figure of two panels that is yet to be drawn, and how to read it."""

    title: str
    reading: str
    draw: Callable[["Axes", "Axes"], None]
    """Fills two axes. It runs only for a page, and may sample what it needs."""


@dataclass(frozen=True, repr=False)
class Comparison(Brief, Paged):
    """A table of measurements, with the exact value wherever one is known."""

    command: str
    headline: str
    settings: dict[str, Any]
    rows: Sequence[Row]
    notes: Sequence[str] = ()
    panels: Sequence[PendingFigure] = ()
    data: dict[str, Any] = field(default_factory=dict)
    """Further results, for JSON."""
    doubts: Sequence[str] = ()
    """The warnings that the measurement gave."""
    reference: str = "exact"
    """What the values that measurements are compared with are called."""

    @property
    def passed(self) -> bool:
        """Whether every error is reliable, and every value within 4σ of its exact one."""
        return all(row.agrees for row in self.rows)

    @property
    def verdict(self) -> str:
        if not all(row.measured.reliable for row in self.rows):
            return "Do not trust the values marked ?: their errors may be too small."
        deviations = [abs(row.deviation) for row in self.rows if row.deviation is not None]
        if not deviations:
            return "Every error is reliable."
        state = "agree" if self.passed else "DISAGREE"
        return (
            f"Measured and {self.reference} values {state}: at most {max(deviations):.1f}σ apart."
        )

    def _table(self) -> Table:
        columns = ["", "measured", self.reference, "deviation"]
        return Table("Measurements", columns, [row.cells() for row in self.rows])

    def _parts(self) -> list[Part]:
        return [self.headline, self._table(), self.verdict, *self.doubts, *self.notes]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which None stands for infinite or undefined."""
        rows = [
            {
                "name": row.name,
                "measured": row.measured,
                self.reference: row.exact,
                "deviation": row.deviation,
            }
            for row in self.rows
        ]
        head = {"version": RESULT_VERSION, "command": self.command, "settings": self.settings}
        return strict_json(
            head | {"passed": self.passed, "rows": rows, "warnings": list(self.doubts)} | self.data
        )

    def page(self) -> Page:
        from matplotlib.figure import Figure

        from nnft.plot import new_axes

        pictures = []
        for panels in self.panels:
            figure = Figure()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NnftWarning)  # doubtful points are drawn hollow
                panels.draw(*new_axes(figure))
            pictures.append(Picture(panels.title, panels.reading, as_image(figure)))
        settings = ", ".join(
            f"{name} = {value}" for name, value in self.settings.items() if value is not None
        )
        return Page(
            self.command,
            self.headline,
            [self.verdict, *self.doubts, *self.notes],
            tables=[self._table()],
            legend="Lines are calculated. Points are measured, with one standard error; hollow "
            "ones have unreliable errors.",
            pictures=pictures,
            footer=[f"Settings: {settings}."],
            tone="" if self.passed else "unstable",
        )


def measurement(make: Callable[..., Comparison]) -> Callable[..., Comparison]:
    """Give a measurement `executor` and `checkpoint`, and put its warnings into its result."""

    @long_job("steps", "save")
    @wraps(make)
    def recording(*args: object, **kwargs: object) -> Comparison:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", NnftWarning)
            result = make(*args, **kwargs)
        messages = (str(warning.message) for warning in caught)
        return replace(result, doubts=list(dict.fromkeys(messages)))

    return recording
