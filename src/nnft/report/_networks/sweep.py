"""A sweep as text, JSON, CSV and a page."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnft import _checks
from nnft._display import Code, Note, Part, Table
from nnft.report._networks.words import aligned, number
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, drawn, strict_json
from nnft.theory._studies.sweep import SETTINGS, Sweep, SweepRow

_MOST_SHOWN = 40
_CELLS = (
    "A cell is the measurement, then the theory in square brackets. A question mark means heavy "
    "tails: the measurement rests on a few extreme draws."
)
# Each has a title, one or two quantities, and how to read it.
_FIGURES = (
    (
        "Criticality",
        ("chi_perp", "depth_scale"),
        "χ⊥ scales squared gradients in each deep layer, and correlations between inputs fade "
        "over the depth scale. Infinite values are left out.",
    ),
    (
        "Interactions",
        ("kurtosis", "sixth_cumulant"),
        "The output's fourth and sixth cumulants over the matching power of its variance. Lines "
        "are the leading order in 1/width, and fall short once the kurtosis nears 1.",
    ),
    ("Size of the output", ("variance",), "The output's variance over initialisations."),
    (
        "Errors after training",
        ("train_error", "test_error"),
        "The mean squared error of one network. Lines are gradient descent in the kernel limit.",
    ),
    (
        "Inputs classified wrongly",
        ("train_misclassified", "test_misclassified"),
        "The share of inputs that one network gets wrong.",
    ),
    (
        "Departures from the kernel limit",
        ("ntk_drift", "output_kurtosis"),
        "The relative change of the NTK, and the trained outputs' excess kurtosis. Both vanish in "
        "the kernel limit.",
    ),
    (
        "The trained ensemble",
        ("output_variance", "correlation_depth"),
        "The variance of an output over networks, and the layers over which nearby inputs merge "
        "or part.",
    ),
)
_TABULATED_AT_INITIALISATION = ("chi_perp", "depth_scale", "variance", "kurtosis")
_TABULATED_AFTER_TRAINING = ("train_error", "test_error", "ntk_drift", "output_kurtosis")


@dataclass(frozen=True, repr=False)
class SweepReport(Paged):
    """The result of `theory.sweep` as text, JSON, CSV and a page, as `nnft sweep` gives it."""

    sweep: Sweep
    source: str = "given"
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _checks.instance("sweep", self.sweep, Sweep, "the result of theory.sweep")

    @property
    def _headline(self) -> str:
        names = [name.replace("_", " ") for name in self.sweep.swept]
        if not names:
            return "A sweep of one setting."
        *others, last = names
        listed = f"{', '.join(others)} and {last}" if others else last
        return f"A sweep over {listed}."

    @property
    def _fixed(self) -> str:
        """The settings that have one value throughout."""
        fixed = []
        for name in SETTINGS:
            values = {getattr(row, name) for row in self.sweep.rows} - {None}
            if len(values) == 1:
                fixed.append(f"{name} {_cell(values.pop())}")
        return ", ".join(fixed) or "none"

    @property
    def _all_notes(self) -> list[str]:
        return [*self.notes, *self.sweep.notes]

    def _tables(self) -> list[Table]:
        before, after = [], []
        for row in self.sweep.rows:
            if row.steps is None and row.quantity in _TABULATED_AT_INITIALISATION:
                before.append(row)
            elif row.steps is not None and row.quantity in _TABULATED_AFTER_TRAINING:
                after.append(row)
        stages = {"At initialisation": before, "After training": after}
        return [_wide_table(title, rows) for title, rows in stages.items() if rows]

    def _parts(self) -> list[Part]:
        return [
            f"{self._headline} Inputs: {self.source}. Fixed: {self._fixed}.",
            *(Code(aligned(table)) for table in self._tables()),
            _CELLS,
            *map(Note, self._all_notes),
        ]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which None stands for infinite or undefined."""
        return strict_json(
            {
                "version": RESULT_VERSION,
                "source": self.source,
                "seed": self.sweep.seed,
                "swept": self.sweep.swept,
                "rows": [row._asdict() for row in self.sweep.rows],
                "notes": self._all_notes,
            }
        )

    def csv(self) -> str:
        """One line for each setting and quantity. Cells that do not apply are empty."""
        text = io.StringIO()
        rows = (row._replace(activation=_inert(row.activation)) for row in self.sweep.rows)
        csv.writer(text, lineterminator="\n").writerows([SweepRow._fields, *rows])
        return text.getvalue()

    def page(self) -> Page:
        """The page, which a notebook shows."""
        from nnft import plot

        found, pictures = {row.quantity for row in self.sweep.rows}, []
        if not {"sigma_w", "sigma_b"} & set(self.sweep.swept):
            found -= {"chi_perp", "depth_scale"}  # width and depth leave them constant
        for title, quantities, reading in _FIGURES:
            if present := [quantity for quantity in quantities if quantity in found]:
                pictures.append(Picture(title, reading, drawn(plot.swept, self.sweep, present)))
        notes = [("Note", note) for note in self._all_notes]
        return Page(
            "nnft sweep",
            self._headline,
            facts=[("Inputs", self.source), ("Fixed", self._fixed), *notes],
            tables=self._tables(),
            legend=f"{_CELLS} In figures, "
            "lines are calculated and points are measured, with one standard error. A hollow point "
            "has heavy tails.",
            pictures=pictures,
            footer=[f"Seed {self.sweep.seed}."],
        )


def _wide_table(title: str, rows: list[SweepRow]) -> Table:
    """A line for each combination of the settings that vary, and a column for each quantity."""
    varied = [name for name in SETTINGS if len({getattr(row, name) for row in rows}) > 1]
    quantities = list(dict.fromkeys(row.quantity for row in rows))
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        settings = tuple(_cell(getattr(row, name)) for name in varied)
        lines.setdefault(settings, {})[row.quantity] = _result(row)
    if len(lines) > _MOST_SHOWN:
        title += f" (the first {_MOST_SHOWN} of {len(lines):,}; the CSV has all)"
    cells = [
        [*settings, *(results.get(quantity, "") for quantity in quantities)]
        for settings, results in lines.items()
    ]
    return Table(title, [*varied, *quantities], cells[:_MOST_SHOWN])


def _inert(name: str) -> str:
    """Text that no spreadsheet runs as a formula."""
    return name if name[:1].isalnum() or name[:1] == "_" else f"'{name}"


def _cell(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.6g}"


def _result(row: SweepRow) -> str:
    """A cell such as `0.31 ± 0.012 [0.3]`: the measurement, then the theory."""
    parts = []
    if row.measured is not None and row.error is not None:
        value, error = row.measured, row.error
        if 0 < error < math.inf:
            places = 1 - math.floor(math.log10(error))  # two digits of the error
            value, error = round(value, places), round(error, places)
        parts.append(f"{value:g} ± {error:g}{'' if row.reliable else '?'}")
    if row.theory is not None:
        parts.append(f"[{number(row.theory)}]")
    return " ".join(parts)
