"""A report: the results behind it, and its three forms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling, theory
from nnft._terminal import facts, wrap
from nnft.errors import NnftError, NoTheoryError, NumericalError, TooLargeError
from nnft.report import _training, _words
from nnft.report._page import RESULT_VERSION, Page, Picture, strict_json
from nnft.report._survey import SurveyReport


@dataclass
class Report:
    """The diagnosis of one network. The scans behind the figures run on first use."""

    diagnosis: theory.Diagnosis
    source: str = "given"
    notes: Sequence[str] = field(default_factory=list)
    effort: float = 1.0
    training: theory.Training | None = None

    @cached_property
    def widths(self) -> theory.WidthScan:
        return theory.scan_widths(self.diagnosis, effort=self.effort)

    @cached_property
    def weights(self) -> theory.WeightScan:
        return theory.scan_weights(self.diagnosis, effort=self.effort)

    @cached_property
    def flows(self) -> theory.FlowScan:
        return theory.scan_flows(self.diagnosis, effort=self.effort)

    def __str__(self) -> str:
        found = self.diagnosis
        table = [*self._subject(), *_words.key_numbers(found)]
        return "\n\n".join(
            [
                _words.headline(found),
                facts(table),
                *(wrap(paragraph) for paragraph in _words.verdict(found)),
                "What to change\n" + "\n".join(wrap(step, "  - ") for step in _words.advice(found)),
                *_training.text(self.training),
                *(wrap(note, "Note: ") for note in self.notes),
            ]
        )

    def _subject(self) -> list[tuple[str, str]]:
        found = self.diagnosis
        return [
            ("Network", _words.network(found)),
            ("Inputs", f"{self.source}: {_words.inputs(found)}"),
        ]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which None stands for infinite or undefined."""
        found = self.diagnosis
        point, critical, measured = found.fixed_point, found.critical, found.measured_u
        return strict_json(
            {
                "version": RESULT_VERSION,
                "phase": point.phase,
                "chi_perp": point.chi_perp,
                "chi_parallel": point.chi_parallel,
                "variance": point.variance,
                "correlation": point.correlation,
                "depth_scale": point.depth_scale,
                "gradient_depth_scale": point.gradient_depth_scale,
                "depth": found.depth,
                "log10_gradient_gain": found.log10_gradient_gain,
                "u": found.u,
                "u_measured": None
                if measured is None
                else strict_json(measured[-1]) | {"seed": found.seed},
                "regime": found.regime,
                "critical": critical and {"sigma_w": critical.sigma_w, "sigma_b": critical.sigma_b},
                "network": {
                    "activation": found.bulk.activation.name,
                    "width": found.bulk.width,
                    "sigma_w": found.bulk.sigma_w,
                    "sigma_b": found.bulk.sigma_b,
                    "uniform": found.uniform,
                },
                "data": {
                    "source": self.source,
                    "rows": found.data_shape[0],
                    "features": found.data_shape[1],
                    "mean_square": found.data_mean_square,
                    "rows_used": found.rows.tolist(),
                },
                "verdict": [_words.headline(found), *_words.verdict(found)],
                "advice": _words.advice(found),
                "notes": list(self.notes),
                "training": self.training and _training.record(self.training),
            }
        )

    def html(self) -> str:
        """One self-contained page. A figure that cannot be calculated gives way to the reason."""
        from nnft.report import _figures  # matplotlib loads only for a page

        found, entries = self.diagnosis, (_figures.OVERVIEW, *_figures.FIGURES)
        scans = ("widths", "weights", "flows")
        results: dict[str, Any] = {"diagnosis": found}
        pictures = []
        with sampling.progress_bar("Report", len(scans) + len(entries)) as advance:
            for name in scans:
                results[name] = _attempt(self, name)
                advance()
            for number, entry in enumerate(entries):
                title = f"{number}. {entry.title}" if number else entry.title
                needed = [results[name] for name in entry.needs]
                if failure := next((str(r) for r in needed if isinstance(r, NnftError)), None):
                    pictures.append(Picture(title, failure))
                else:
                    pictures.append(Picture(title, entry.reading, _figures.drawn(entry, needed)))
                advance()
        trained = [] if self.training is None else [self.training]
        pictures += [picture for own in trained for picture in _training.pictures(own)]
        mixed = " The phase diagram and figures 5 to 7 repeat the commonest layer."
        return Page(
            "nnft report",
            _words.headline(found),
            [*_words.verdict(found), *map(_training.paragraph, trained)],
            _words.advice(found),
            [*self._subject(), *_words.key_numbers(found), *(("Note", n) for n in self.notes)],
            tables=[_training.table(own) for own in trained],
            legend=_words.LEGEND + ("" if found.uniform else mixed),
            pictures=pictures,
            footer=[_words.NOTATION, _words.rows_used(found)],
            tone=found.fixed_point.phase,
        ).html()


def make(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    rows: int = 12,
    seed: int = 0,
    effort: float = 1.0,
    source: str = "given",
    notes: Sequence[str] = (),
    training: theory.Training | None = None,
) -> Report | SurveyReport:
    """Diagnose `net` on `rows` rows of `x`. Print the result, or save its `.html()`.

    `effort` scales the number of networks behind the figures. `source` names the data.
    `training`, from `theory.train`, adds a section on that ensemble. A network that is no MLP gets
    a survey of its layers, without a phase.
    """
    effort = _checks.real("effort", effort, 0.01, 1e4)
    if not theory.is_dense(net):
        found = theory.survey(net, x, rows=rows, seed=seed, effort=effort)
        return SurveyReport(found, source, notes, training)
    x = nn.checked_inputs("x", x).x
    return Report(theory.diagnose(net, x, rows=rows, seed=seed), source, notes, effort, training)


def _attempt(report: Report, scan: str) -> Any:
    try:
        return getattr(report, scan)
    except (NumericalError, NoTheoryError, TooLargeError) as error:
        return error
