"""The result of `models.check`, and how it is shown."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnft import _checks
from nnft._display import Described, Facts, Heading, Note, Part, Table
from nnft.models import _text
from nnft.models._audit.audited_model import Parameter
from nnft.models._finding import FLAGS, Finding, Outlook, worst
from nnft.models._propagation.profile import DepthProfile
from nnft.models._propagation.verdict import GradientPhase

_ROWS_IN_A_TERMINAL, _MOST_SUSPECTS, _MOST_REASONS = 14, 8, 4
_FORECASTS = {
    "trains": "should train",
    "slow": "may train, but poorly",
    "fails": "is unlikely to train",
}


class Excerpt(NamedTuple):
    """Some rows of a table, as text."""

    columns: list[str]
    rows: list[list[str]]
    bad: list[int]
    """The places of the rows that show a fault."""
    left_out: int

    def shown(self, whole: str, title: str = "") -> Table:
        """As a part of a description. `whole` says where all rows are, as in "--json has"."""
        note = f"{self.left_out} rows are left out; {whole} all." if self.left_out else ""
        return Table(title, self.columns, self.rows, self.bad, note)


@dataclass(frozen=True, repr=False)
class Check(Described):
    """The measurements of one model on one batch, and what they mean. Print it for a table."""

    phase: GradientPhase
    """"undetermined" for a trained model, and where the measurements do not decide it."""
    summary: str
    """A sentence about the phase."""
    findings: list[Finding]
    """What is wrong, with causes before their effects."""
    blocks: list[str]
    """The names of the blocks between which it was measured."""
    profile: DepthProfile
    parameters: list[Parameter]
    """The size of every parameter and of its gradient, in the order of their use."""
    loss: float | None
    """The first loss, if one was given or the model returns its own."""
    residual: bool
    """Whether most layers lie in residual branches."""
    trained: bool
    """Whether the weights count as trained, and so are not judged."""
    framework: str
    mode: str
    inputs: int
    """The size of the batch."""
    notes: list[str]

    @property
    def suspects(self) -> list[str]:
        """The names of the parameters that are to blame, the worst first."""
        firsts = [name for finding in self.findings for name in finding.parameters[:2]]
        others = [name for finding in self.findings for name in finding.parameters]
        return list(dict.fromkeys(firsts + others))

    @property
    def flags(self) -> list[str]:
        """Among "exploding variance", "input collapse" and "token collapse"."""
        return [*dict.fromkeys(finding.name for finding in self.findings if finding.name in FLAGS)]

    @property
    def healthy(self) -> bool:
        """Whether all of the model was seen, and nothing was found."""
        return not self.findings

    @property
    def faulty(self) -> bool:
        """Whether a finding holds Adam back or stops SGD. The command then exits with 1."""
        return any(finding.serious for finding in self.findings)

    @property
    def outlook(self) -> dict[str, Outlook] | None:
        """What "adam" and "sgd" will do: "trains", "slow" or "fails". None without grounds."""
        unseen = any(finding.name == "unseen" for finding in self.findings)
        if (self.trained or unseen) and not self.faulty:
            return None
        return {
            "adam": worst(finding.adam for finding in self.findings),
            "sgd": worst(finding.sgd for finding in self.findings),
        }

    @property
    def trainable(self) -> bool | None:
        """False if training should fail even with Adam; None where there is no `outlook`."""
        return None if self.outlook is None else self.outlook["adam"] != "fails"

    @property
    def first_bad_block(self) -> str | None:
        """The name of the block at which a fault first shows. None if the cause is outside them."""
        if not (self.findings and self.findings[0].block):
            return None
        return self.blocks[min(finding.block for finding in self.findings if finding.block) - 1]

    @property
    def reason(self) -> str:
        """The verdict in plain words."""
        reasons = list(dict.fromkeys(finding.reason for finding in self.findings))
        shown, more = reasons[:_MOST_REASONS], len(reasons) - _MOST_REASONS
        rest = [f"There are {more} more findings, in `.findings`."] if more > 0 else []
        return " ".join(dict.fromkeys([*shown, *rest, self.summary]))

    @property
    def headline(self) -> str:
        """The verdict in one line."""
        if self.outlook is None:
            return "A trained model: described, not judged" if self.trained else "Undetermined"
        if self.healthy:
            return {
                "critical": "Critical: the initialisation is sound",
                "undetermined": "Undetermined",
            }.get(self.phase, f"Mildly {self.phase}: this model should train")
        first, adam, sgd = self.findings[0], self.outlook["adam"], self.outlook["sgd"]
        forecast = f"this model {_FORECASTS[adam]}"
        if adam != sgd:
            forecast += f" with Adam, and {_FORECASTS[sgd]} with SGD"
        if first.name in (self.phase, *FLAGS):
            state = " with ".join(filter(None, [self.phase, " and ".join(self.flags)]))
            place = f", from {first.parameters[0]} on" if first.parameters else ""
            return f"{state.capitalize()}{place}: {forecast}"
        place = f" in {first.parameters[0]}" if first.parameters else ""
        return f"{first.name.capitalize()}{place}: {forecast}"

    def facts(self) -> list[tuple[str, str]]:
        """The key results as (name, text) pairs."""
        profile, kind = self.profile, "residual" if self.residual else "plain"
        gain, relative = profile.log10_gain, profile.log10_relative_gain
        facts = [("Model", f"{self.framework}, in {self.mode} mode, on {self.inputs} inputs")]
        if outlook := self.outlook:
            facts.append(("With Adam", _FORECASTS[outlook["adam"]]))
            facts.append(("With SGD", _FORECASTS[outlook["sgd"]]))
        if self.loss is not None:
            facts.append(("First loss", f"{self.loss:.4g}"))
        facts += [
            ("Blocks", f"{len(self.blocks)}, {kind}: {_text.shortened(self.blocks)}"),
            ("Gain G", f"{_text.power_of_ten(gain.value)} (log₁₀ G = {gain})"),
            ("Relative gain", f"{_text.power_of_ten(relative.value)} (G·q_first/q_last)"),
            ("Late J", f"{profile.chi} (geometric mean over the second half)"),
        ]
        if (name := self.first_bad_block) is not None:
            facts.append(("First bad block", f"{name} (number {self.blocks.index(name) + 1})"))
        return facts

    def suspect_rows(self, most: int = _MOST_SUSPECTS) -> Excerpt:
        """The worst suspects, each with what was found in it."""
        by_name, rows = {parameter.name: parameter for parameter in self.parameters}, []
        for name in self.suspects[:most]:
            faults = dict.fromkeys(
                finding.name for finding in self.findings if name in finding.parameters
            )
            size, gradient = by_name[name].size, by_name[name].gradient
            rows.append([name, ", ".join(faults), f"{size:.2g}", f"{gradient:.2g}"])
        columns = ["suspect", "finding", "size", "gradient"]
        return Excerpt(columns, rows, [0] if rows else [], len(self.suspects) - len(rows))

    def block_rows(self, most: int | None = None) -> Excerpt:
        """All boundaries, or about `most` of them that include the first bad ones."""
        profile, count = self.profile, len(self.blocks) + 1
        most = count if most is None else min(_checks.integer("most", most), count)
        bad = sorted({finding.block for finding in self.findings} - {0})
        shown = sorted({*np.linspace(0, count - 1, most).round().astype(int), 1, *bad[:most]})
        rows = []
        for at in shown:
            cells = {
                "block": self.blocks[at - 1] if at else "(input)",
                "q": _text.cell(profile.variance[at]),
                "median q": f"{profile.median_variance[at]:.3g}",
                "input cos": _text.cell(profile.correlation[at]),
            }
            if profile.token_correlation is None:
                del cells["median q"]
            else:
                cells["token cos"] = _text.cell(profile.token_correlation[at])
            cells["J"] = _text.cell(profile.jacobian[at - 1]) if at else ""
            cells["log₁₀ G to end"] = (
                _text.cell(profile.log10_gradient[at]) if at < count - 1 else ""
            )
            rows.append(list(cells.values()))
        places = [place for place, at in enumerate(shown) if at in bad]
        return Excerpt(list(cells), rows, places, count - len(rows))

    def table(self, most: int | None = None) -> tuple[list[str], list[list[str]]]:
        """Column names and rows of text: all boundaries, or `most` that include the bad ones."""
        excerpt = self.block_rows(most)
        return excerpt.columns, excerpt.rows

    def _parts(self) -> list[Part]:
        parts: list[Part] = [Heading(self.headline), self.reason]
        if self.suspects:
            parts.append(self.suspect_rows().shown("`.suspects` and --json list"))
        blocks = self.block_rows(_ROWS_IN_A_TERMINAL).shown("`.table()` and --json have")
        return [*parts, Facts(self.facts()), blocks, *map(Note, self.notes)]
