"""`models.tune`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnft import _checks, _terminal, adapters
from nnft.adapters import Adapter, Batch, Call
from nnft.errors import InputError
from nnft.models import _text
from nnft.models._blocks import Stack, find_stack
from nnft.models._check import Check, examine, opened
from nnft.models._recipe import Recipe
from nnft.models._repairs import METHODS, has_odd_activations, repair
from nnft.models._verdict import power_of_ten

_DONE = {
    "rescale": "Each layer was rescaled, and its bias set to zero.",
    "orthogonal": "The weights were redrawn as orthogonal matrices and rescaled, with zero biases.",
    "mirrored": "The weights were redrawn as mirrored orthogonal matrices, with zero biases. Units "
    "come in opposite pairs, so a network of rectifiers starts out linear.",
    "branches": "Each residual branch was scaled down until all of them together add about as "
    "much variance as the trunk carries.",
}


@dataclass(frozen=True, repr=False)
class Repair:
    """A repaired copy of a model, with checks before and after. Print it for the recipe."""

    model: Any
    """The copy, in the form in which the model was given."""
    before: Check
    after: Check
    """Measured on inputs that the repair did not see. Without a change, it is `before`."""
    method: str | None
    """"rescale", "orthogonal", "mirrored", "branches", or None if nothing was changed."""
    recipe: Recipe
    summary: str

    @property
    def succeeded(self) -> bool:
        """Whether the copy is critical, with no fault."""
        return self.after.healthy and self.after.phase == "critical"

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Column names and rows of text that compare the two checks."""
        columns = ["", "phase", "G", "last q", "last input cos", "flags"]
        return columns, [
            [
                name,
                found.phase,
                power_of_ten(found.profile.log10_gain.value),
                _text.cell(found.profile.variance[-1]),
                _text.cell(found.profile.correlation[-1]),
                ", ".join(found.flags) or "none",
            ]
            for name, found in (("before", self.before), ("after", self.after))
        ]

    def __str__(self) -> str:
        if not self.recipe:
            return _terminal.wrap(self.summary)
        return _terminal.paragraphs(
            _terminal.wrap(self.summary), _terminal.table(*self.table()), f"Recipe\n{self.recipe}"
        )

    __repr__ = __str__

    def _repr_html_(self) -> str:
        if not self.recipe:
            return _text.html(None, [self.summary])
        return _text.html(None, [self.summary], self.table(), self.recipe.steps())


class _Attempt(NamedTuple):
    method: str
    recipe: Recipe
    model: Any
    check: Check


def tune(
    model: Any,
    batch: Any,
    *,
    method: str = "auto",
    holdout: Any = None,
    blocks: Any = None,
    trained: bool | None = None,
    mode: str | None = None,
    mask: Any = None,
    call: Call | None = None,
    probes: int | None = None,
    seed: int = 0,
) -> Repair:
    """Repair a copy of the model's initialisation, and remeasure it on other inputs.

    Args:
        model: As for `check`. It is left as it was.
        batch: As for `check`. Its first half sets the scales, and its second half tests them.
        method: "auto" chooses the repair, and leaves a healthy model alone. "rescale",
            "orthogonal", "mirrored" or "branches" applies that one in any case.
        holdout: Another batch to test on. All of `batch` then sets the scales.
        seed: Of the new weights, the probes and dropout masks.

    The other arguments are those of `check`. A trained model is never changed.
    """
    method = _checks.choice("method", method, ("auto", *METHODS))
    whole = Batch.of(batch, mask, least=4 if holdout is None else 2)
    fit, test = whole[: whole.size // 2], whole[whole.size // 2 :]
    if holdout is not None:
        if mask is not None:
            raise InputError(
                "`mask` describes `batch` alone. Join `holdout` to it, as its last half."
            )
        fit, test = whole, Batch.of(holdout, name="holdout")
    given, trained = opened(model, whole, trained, mode, call, seed)
    before = examine(given, find_stack(given, blocks), trained, probes)

    def unchanged(summary: str) -> Repair:
        return Repair(given.written({}), before, before, None, Recipe({}), summary)

    if trained:
        return unchanged("Nothing was changed: a repair would erase what this model has learnt.")
    if method == "auto" and before.healthy:
        return unchanged(f"Nothing was changed: the check found no fault. {before.reason}")

    adapter = given.on(fit)
    # Modules that were chosen as blocks belong to the original, so copies go by name.
    names = (
        None if blocks is None else [name.split(" #")[0].split("[")[0] for name in before.blocks]
    )
    stack = find_stack(adapter, names)
    if method == "auto" and stack.gated:
        return unchanged(
            "Nothing was changed. The memory of an LSTM or a GRU is set by its gates, so rescaling "
            "cannot help. To remember about T steps, set the bias of the forget gate (for a GRU, "
            "the update gate) to ln T."
        )
    if method == "branches" and not stack.graph.joins:
        raise InputError("method='branches' needs a residual network, but this one has no skips.")

    def measured(trial: Adapter) -> Check:
        return examine(trial, find_stack(trial, names), False, probes)

    attempts: list[_Attempt] = []
    for name in _candidates(adapter, stack) if method == "auto" else [method]:
        recipe, repaired = repair(adapter, stack, name)
        attempts.append(_Attempt(name, recipe, repaired, measured(adapter.with_model(repaired))))
        if attempts[-1].check.healthy:
            break
    best = min(attempts, key=lambda attempt: _badness(attempt.check))
    after = measured(adapters.adapt(best.model, test, given.settings))
    limit = _why_not_rescaling(adapter, stack, before)
    if method == "auto" and not after.healthy and _badness(after) >= _badness(before):
        return unchanged(f"Nothing was changed, because no repair helped. {before.reason}{limit}")
    outcome = f"On {test.size} other inputs, the copy is critical and has no fault."
    if after.phase == "undetermined":
        outcome = f"On {test.size} other inputs, the result is unclear. {after.reason}"
    elif not after.healthy:
        outcome = f"The repair was not enough. On {test.size} other inputs: {after.reason}"
    summary = f"{_DONE[best.method]} {outcome}{limit}"
    return Repair(best.model, before, after, best.method, best.recipe, summary)


def _candidates(adapter: Adapter, stack: Stack) -> list[str]:
    """The repairs to try, the most fitting first."""
    if stack.residual:
        return ["branches"]
    if not any(layer.weight.inputs for layer in stack.graph.layers):
        return ["rescale"]
    # With any but an odd activation, different inputs drift together even at J = 1.
    odd = has_odd_activations(adapter, stack)
    return ["orthogonal", "mirrored"] if odd else ["mirrored", "orthogonal"]


def _badness(found: Check) -> tuple[int, int, float]:
    """An order on checks: fatal faults, then all faults, then the decades of G."""
    decades = abs(float(found.profile.log10_gain.value))
    fatal = sum(finding.fatal for finding in found.findings)
    return fatal, len(found.findings), round(decades) if decades < math.inf else math.inf


def _why_not_rescaling(adapter: Adapter, stack: Stack, before: Check) -> str:
    graph = stack.graph
    trunk_norms = graph.norms & graph.cuts(stack.start, stack.blocks[-1].end)
    if stack.residual or before.phase == "critical" or 2 * len(trunk_norms) < len(stack.blocks):
        return ""
    kind = "batch norm" if adapter.tape.batch_norm else "normalisation"
    return (
        f" Rescaling cannot help here, because {kind} undoes the scale of every weight. The "
        "lasting cure is residual connections, or fewer normalised layers."
    )
