"""What `nnft learner` says about a learner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnft import _checks
from nnft._display import Facts, Heading, Part, Table
from nnft.learners._study import Study
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, drawn, strict_json
from nnft.sampling import Estimate

_ROWS_SHOWN = 8
_METHODS = {
    "exact": "the trace of the Jacobian",
    "probes": "{} probes of the Jacobian's trace",
    "black_box": "refits along {} random changes of the labels, which count jumps",
}
_PROFILES = {
    "taylor": "the mean square of each Taylor order, for label noise of size σ",
    "harmonics": "the variance in each harmonic of the label noise",
}


@dataclass(repr=False)
class LearnerReport(Paged):
    """A `learners.study` as text, `to_dict()` and `html()`. The names go into its headline."""

    study: Study
    model: str
    source: str
    rows: int
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _checks.instance("study", self.study, Study, "the result of learners.study")
        _checks.integer("rows", self.rows)

    def _headline(self) -> str:
        found = self.study.degrees_of_freedom
        return f"{self.model} on {self.source}: {found} degrees of freedom"

    def _facts(self) -> list[tuple[str, str]]:
        study, facts = self.study, []
        if curve := study.curve:
            values, name = curve.stages.values, curve.stages.name
            text = f"{name} {curve.best:.4g}, of {values[0]:.4g} to {values[-1]:.4g}, by SURE."
            if curve.best_index in (0, len(values) - 1):
                text += " That is an end of the range, so a better one may lie beyond."
            facts.append(("Best stop", text))
        df, profile = study.degrees_of_freedom, study.profile
        method = _METHODS[df.method].format(df.samples)
        facts.append(("Capacity", f"{df} for {self.rows:,} rows, from {method}."))
        risk = (
            f"{study.risk} against noiseless targets, for noise σ = {study.sigma:.4g}. The "
            "error is the probes'; with other labels it would differ by about "
            f"{study.sigma**2 * (2 / self.rows) ** 0.5:.3g}."
        )
        if study.risk.value < 0:
            risk += " A value below zero suggests that σ is too high."
        facts.append(("Risk", risk))
        if profile.value[0] > 0:
            facts.append(("Nonlinear", f"the higher grades hold {_higher_grades(profile)}."))
        leading = ", ".join(f"{value:.3g}" for value in study.response.eigenvalues.real[:5])
        return [
            *facts,
            ("Spectrum", f"{leading}, …, from a sketch."),
            *(("Note", note) for note in self.notes),
        ]

    def _table(self) -> Table:
        response = self.study.response
        numbers = np.column_stack([response.leverage, response.residual, response.influence])
        rows = [
            [row + 1, *(f"{value:.3g}" for value in own)]
            for row, own in zip(response.rows[:_ROWS_SHOWN], numbers, strict=False)
        ]
        return Table(
            "Most influential rows", ["data row", "leverage", "residual", "influence"], rows
        )

    def _parts(self) -> list[Part]:
        table = self._table()
        return [self._headline(), Facts(self._facts()), Heading(table.title), table]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data."""
        study, curve, response = self.study, self.study.curve, self.study.response
        sure = curve and {
            "stage": curve.stages.name,
            "stages": curve.stages.values,
            "best": curve.best,
            "risk": curve.risk,
            "degrees_of_freedom": curve.degrees_of_freedom,
            "training_error": curve.training_error,
        }
        influential = {
            "data_row": response.rows + 1,
            "leverage": response.leverage,
            "residual": response.residual,
            "influence": response.influence,
        }
        return strict_json(
            {
                "version": RESULT_VERSION,
                "model": self.model,
                "source": self.source,
                "rows": self.rows,
                "notes": self.notes,
                "sigma": study.sigma,
                "degrees_of_freedom": study.degrees_of_freedom,
                "risk": study.risk,
                "sure": sure,
                "profile": {"kind": study.profile_kind, "grades": study.profile},
                "spectrum": {"real": response.eigenvalues.real, "imag": response.eigenvalues.imag},
                "influential": influential,
            }
        )

    def page(self) -> Page:
        from nnft.plot import learners as figures

        pictures = [Picture("When to stop", "This learner has no stages to choose between.")]
        if self.study.curve:
            reading = (
                "SURE is the training error, less σ², plus a charge for capacity. The bands are "
                "the probes' errors; other noise in the labels would move the whole curve."
            )
            image = drawn(figures.sure_curve, self.study.curve)
            pictures = [Picture("When to stop", reading, image)]
        reading = (
            f"Left: {_PROFILES[self.study.profile_kind]}; a linear learner has only the first. "
            "A hollow point rests on a few draws, and is probably too low. "
            "Right: a pattern of labels with eigenvalue 1 is copied, and one with 0 is ignored. "
            "They come from a sketch, and run low if the capacity exceeds their number."
        )
        image = drawn(figures.response, self.study)
        return Page(
            "nnft learner",
            self._headline(),
            facts=self._facts(),
            tables=[self._table()],
            legend="Rows count from 1, without the header. Leverage is how far a row's prediction "
            "follows its own label. Influence is how far all predictions would move if that label "
            "were replaced by its prediction.",
            pictures=[*pictures, Picture("The response to the labels", reading, image)],
        )


def _higher_grades(profile: Estimate) -> str:
    share = sum(profile[1:], 0 * profile[0]) / profile[0]
    if share.value < 1e-12:
        return "no more than rounding"
    if share.reliable:
        return f"{share} of the first"
    return f"roughly {share.value:.2g} of the first; {profile.samples} draws give no reliable error"
