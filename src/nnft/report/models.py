"""The results of `models.check`, `tune` and `check_width` as JSON and as pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnft import _checks
from nnft._display import Heading, Note, Part, Table
from nnft.models import Check, Repair
from nnft.models._width.result import WidthCheck
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, drawn, strict_json

_MOST_BLOCKS = 40
_VERDICT_KEYS = (
    "phase",
    "flags",
    "healthy",
    "trainable",
    "trained",
    "first_bad_block",
    "reason",
    "framework",
    "mode",
    "inputs",
    "faulty",
    "outlook",
    "suspects",
    "loss",
)
_LEGEND = (
    "q is the mean squared activation. J is a block's squared Jacobian norm per output unit, and G "
    "the same from a boundary to the last one. 0.973(45) means 0.973 ± 0.045. The errors cover the "
    "choice of inputs and probes, not another draw of the weights."
)


@dataclass(frozen=True, repr=False)
class ModelReport(Paged):
    """A check or a repair, with `to_dict()` and `html()`. `source` names the model and its data."""

    result: Check | Repair
    source: str = ""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _checks.instance("result", self.result, Check | Repair, "from models.check or models.tune")

    @property
    def _check_and_repair(self) -> tuple[Check, Repair | None]:
        if isinstance(self.result, Repair):
            return self.result.before, self.result
        return self.result, None

    def _parts(self) -> list[Part]:
        found, repair = self._check_and_repair
        parts = [*found._parts(), *map(Note, self.notes)]
        return [*parts, Heading("Repair"), *repair._parts()] if repair else parts

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in which None stands for infinite or undefined."""
        found, repair = self._check_and_repair
        data = {"version": RESULT_VERSION, "source": self.source, **_record(found)}
        data["notes"] = [*found.notes, *self.notes]
        if repair:
            data["repair"] = {
                "method": repair.method,
                "succeeded": repair.succeeded,
                "summary": repair.summary,
                "recipe": repair.recipe.steps(),
                "code": repair.recipe.code,
                "losses": repair.losses,
                "after": _record(repair.after),
            }
        return strict_json(data)

    def page(self) -> Page:
        from nnft.plot import models as plots  # matplotlib loads only for a page

        found, repair = self._check_and_repair
        after = repair.after if repair and repair.recipe else None
        paragraphs, advice = [found.reason], []
        tables = [found.block_rows(_MOST_BLOCKS).shown("--json has", "Blocks")]
        if repair:
            paragraphs.append(repair.summary)
            advice = repair.recipe.steps()
            tables = [Table("Before and after", *repair.table()), *tables] if after else tables
        elif found.faulty:
            advice = ["Run nnft check --tune, or models.tune, for a repair and its recipe."]
        overview = Picture(
            "Every parameter",
            "In the order in which the model uses them. Look for one that stands apart from its "
            "kind, or for gradients that fade towards the start. Zeros lie on the lower edge, and "
            "values that are not finite on the upper one. The worst suspects are ringed.",
            drawn(plots.parameters, found),
        )
        suspects = [found.suspect_rows().shown("--json has", "Suspects")] if found.suspects else []
        notes = [("Note", note) for note in (*found.notes, *self.notes)]
        return Page(
            "nnft check",
            found.headline,
            paragraphs,
            advice,
            _source_fact(self.source) + found.facts() + notes,
            tables,
            _LEGEND,
            [
                Picture(
                    "On the way forward",
                    "The signal should keep its size, or grow slowly in a residual network. Where "
                    "a cosine reaches 1, later blocks cannot tell the inputs, or tokens, apart.",
                    drawn(plots.signals, found, after),
                ),
                Picture(
                    "On the way back",
                    "A straight, sloping line on the right means that gradients shrink or grow "
                    "exponentially. In a residual network J exceeds 1, and should fall towards it.",
                    drawn(plots.gradients, found, after),
                ),
            ],
            lead=[*suspects, overview],
            code=repair.recipe.code if repair and repair.recipe else "",
            tone=_tone(found),
        )


@dataclass(frozen=True, repr=False)
class WidthReport(Paged):
    """A width-scaling check, with `to_dict()` and `html()`."""

    result: WidthCheck
    source: str = ""
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        _checks.instance("result", self.result, WidthCheck, "from models.check_width")

    def _parts(self) -> list[Part]:
        return [*self.result._parts(), *map(Note, self.notes)]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data."""
        found = self.result
        header = {"version": RESULT_VERSION, "source": self.source, "verdict": found.verdict}
        return strict_json(header | vars(found) | {"notes": self.notes})

    def page(self) -> Page:
        from nnft.plot import models as plots

        found = self.result
        reading = "Flat lines on the left, and exponents inside the band on the right, pass."
        return Page(
            "nnft check",
            found.headline,
            [found.reason, found.method],
            facts=_source_fact(self.source) + [("Note", note) for note in self.notes],
            tables=[Table("Exponents", *found.table())],
            pictures=[Picture("Scaling with width", reading, drawn(plots.width_scaling, found))],
            tone={"pass": "critical", "fail": "chaotic"}.get(found.verdict, ""),
        )


def _tone(found: Check) -> str:
    if found.faulty:
        return "chaotic"
    return "critical" if found.trainable else ""


def _source_fact(source: str) -> list[tuple[str, str]]:
    return [("Source", source)] if source else []


def _record(found: Check) -> dict[str, object]:
    return {
        **{name: getattr(found, name) for name in _VERDICT_KEYS},
        "findings": [
            {name: value for name, value in finding._asdict().items() if name != "fixes"}
            for finding in found.findings
        ],
        "parameters": [parameter._asdict() for parameter in found.parameters],
        "residual": found.residual,
        "blocks": found.blocks,
        "log10_gain": found.profile.log10_gain,
        "profile": vars(found.profile),
    }
