"""`models.check`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnft import _checks, _terminal, adapters
from nnft.adapters import Adapter, Batch, Call, Settings
from nnft.errors import InputError
from nnft.models import _text
from nnft.models._blocks import Stack, find_stack
from nnft.models._notes import notes
from nnft.models._profile import Profile, measure_profile
from nnft.models._verdict import Finding, Phase, judge, power_of_ten

_ENOUGH_INPUTS = 32  # each input has its own probe, so with this many one round is enough


@dataclass(frozen=True, repr=False)
class Check:
    """The measurements of one model on one batch, and what they mean. Print it for a table."""

    phase: Phase
    """"undetermined" for a trained model, and where the batch is too small to tell."""
    summary: str
    findings: list[Finding]
    """What is wrong: the phase unless it is critical, and the flags."""
    blocks: list[str]
    """The names of the blocks between which it was measured."""
    profile: Profile
    residual: bool
    trained: bool
    framework: str
    mode: str
    inputs: int
    notes: list[str]

    @property
    def flags(self) -> list[str]:
        """Among "exploding variance", "input collapse" and "token collapse"."""
        return [finding.name for finding in self.findings if finding.name != self.phase]

    @property
    def healthy(self) -> bool:
        """Whether nothing was found to repair."""
        return not self.findings

    @property
    def trainable(self) -> bool | None:
        """False if a fault is so severe that training should fail; None for a trained model."""
        return None if self.trained else not any(finding.fatal for finding in self.findings)

    @property
    def first_bad_block(self) -> str | None:
        """The name of the block at which a fault first shows."""
        first = min((finding.block for finding in self.findings), default=None)
        return None if first is None else self.blocks[first - 1]

    @property
    def reason(self) -> str:
        """The verdict in plain words."""
        return " ".join(dict.fromkeys([self.summary, *(f.reason for f in self.findings)]))

    @property
    def headline(self) -> str:
        """The verdict in one line."""
        if self.trained:
            return "A trained model: described, not judged"
        state = " with ".join(filter(None, [self.phase.capitalize(), " and ".join(self.flags)]))
        if self.healthy:
            return state + (": the initialisation is sound" if self.phase == "critical" else "")
        outlook = "may train, but poorly" if self.trainable else "is unlikely to train"
        return f"{state}: this model {outlook}"

    def facts(self) -> list[tuple[str, str]]:
        """The key results as (name, text) pairs."""
        profile, kind = self.profile, "residual" if self.residual else "plain"
        gain, relative = profile.log10_gain, profile.log10_relative_gain
        facts = [
            ("Model", f"{self.framework}, in {self.mode} mode, on {self.inputs} inputs"),
            ("Blocks", f"{len(self.blocks)}, {kind}: {_text.shortened(self.blocks)}"),
            ("Gain G", f"{power_of_ten(gain.value)} (log₁₀ G = {gain})"),
            ("Relative gain", f"{power_of_ten(relative.value)} (G·q_first/q_last)"),
            ("Late J", f"{profile.chi} (geometric mean over the second half)"),
        ]
        if (name := self.first_bad_block) is not None:
            facts.append(("First bad block", f"{name} (number {self.blocks.index(name) + 1})"))
        return facts

    def table(self, most: int | None = None) -> tuple[list[str], list[list[str]]]:
        """Column names and rows of text: all boundaries, or `most` that include the bad ones."""
        profile, count = self.profile, len(self.blocks) + 1
        most = count if most is None else min(_checks.integer("most", most), count)
        shown = set(np.linspace(0, count - 1, most).round().astype(int))
        rows = []
        for at in sorted(shown | {1} | {finding.block for finding in self.findings}):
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
        return list(cells), rows

    def __str__(self) -> str:
        return _terminal.paragraphs(
            self.headline,
            _terminal.facts(self.facts()),
            _terminal.wrap(self.reason),
            _terminal.table(*self.table(most=14)),
            *(_terminal.wrap(note, "Note: ") for note in self.notes),
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        facts = [f"{name}: {text}" for name, text in self.facts()]
        return _text.html(self.headline, [self.reason], self.table(most=14), facts + self.notes)


def check(
    model: Any,
    batch: Any,
    *,
    blocks: Any = None,
    trained: bool | None = None,
    mode: str | None = None,
    mask: Any = None,
    call: Call | None = None,
    probes: int | None = None,
    seed: int = 0,
) -> Check:
    """Say whether signals and gradients survive a model's depth, and where they stop doing so.

    The model, its buffers, its mode and the global random state are left as they were.

    Args:
        model: A PyTorch, Flax NNX or Equinox module. Flax linen takes (module, variables) or a
            bound module, and Equinox with state (model, state).
        batch: Real inputs, one in each row: an array, a tuple of arguments or a dict of keywords.
            They are moved to the model's dtype and device.
        blocks: The blocks to measure between, if not those that are found: modules, their names,
            a container, or a pattern such as "layers.*".
        trained: Describe without judging. Implied by Hugging Face's `from_pretrained`.
        mode: "train" or "eval". By default "train", unless the model is trained.
        mask: True at real tokens, of shape (inputs, tokens). A dict's `attention_mask` or
            `src_key_padding_mask` is used without it.
        call: `call(model, batch)` runs the model, if `model(batch)` does not.
        probes: Random-sign backward probes for each input: 1, or 2 for under 32 inputs.
        seed: Of the probes and of dropout masks.
    """
    adapter, trained = opened(model, Batch.of(batch, mask), trained, mode, call, seed)
    return examine(adapter, find_stack(adapter, blocks), trained, probes)


def opened(
    model: Any, batch: Batch, trained: bool | None, mode: str | None, call: Call | None, seed: int
) -> tuple[Adapter, bool]:
    """The adapter for a user's arguments, and whether the model counts as trained."""
    if not batch.varies:
        raise InputError(
            "All inputs in `batch` are equal, so nothing can be said about how they differ later. "
            "Pass real inputs, or random ones."
        )
    if trained is None:
        trained = adapters.adapter_type(model).pretrained(model)
    trained = _checks.flag("trained", trained)
    mode = ("eval" if trained else "train") if mode is None else mode
    adapter = adapters.adapt(model, batch, Settings.of(mode, call, seed))
    batch.check_below(adapter.largest_number)
    return adapter, trained


def examine(adapter: Adapter, stack: Stack, trained: bool, probes: int | None) -> Check:
    if probes is None:
        probes = 1 if adapter.batch.size >= _ENOUGH_INPUTS else 2
    probes = _checks.integer("probes", probes, 1, 10_000)
    profile = measure_profile(adapter, stack, probes, adapter.settings.seed)
    phase, summary, findings = judge(profile, stack)
    if trained:
        phase, findings = "undetermined", []
        summary = (
            "The limits for initialisations do not apply to trained weights: working models "
            "often look ordered or chaotic."
        )
    return Check(
        phase,
        summary,
        findings,
        [block.name for block in stack.blocks],
        profile,
        stack.residual,
        trained,
        adapter.framework,
        "train" if adapter.settings.training else "eval",
        adapter.batch.size,
        notes(adapter, stack, profile),
    )
