"""`models.check`: the audit of every parameter and the verdict on the blocks, put together."""

import numpy as np

from nnft import _checks
from nnft.adapters.adapter import Adapter, Settings
from nnft.adapters.batch import Batch
from nnft.adapters.frameworks import adapt
from nnft.adapters.graph import Graph, numbers_in
from nnft.adapters.tape import split_rows
from nnft.adapters.types import Call, Data, Loss, Model, Tensor
from nnft.errors import InputError
from nnft.models._audit.activity import ActivationMonitor
from nnft.models._audit.audited_model import AuditedModel
from nnft.models._audit.gradients import gradient_faults
from nnft.models._audit.loss import loss_faults
from nnft.models._audit.unseen import unseen_parts
from nnft.models._audit.values import non_finite, scale_faults, symmetry_faults
from nnft.models._check_result import Check
from nnft.models._finding import Finding
from nnft.models._propagation.blocks import Block, Parts, Stack, find_stack
from nnft.models._propagation.notes import notes
from nnft.models._propagation.profile import DepthProfile, measure_profile
from nnft.models._propagation.verdict import Verdict, judge
from nnft.models._text import shortened
from nnft.models._trained import is_trained

_ENOUGH_INPUTS = 32  # each input has its own probe, so with this many one round is enough
_SILENT_GAIN = 1e-3
"""The σw² below which a layer was meant to start at zero."""
_UNDERFLOW = -25.0
"""The log₁₀ G below which a real gradient may round to zero."""
_NOT_JUDGED = (
    "The limits for initialisations do not apply to trained weights: working models often look "
    "ordered or chaotic. If these weights are new, pass trained=False, or --fresh."
)


def check(
    model: Model,
    batch: Data,
    loss: Loss | None = None,
    *,
    blocks: Parts | None = None,
    trained: bool | None = None,
    mode: str | None = None,
    mask: Tensor | None = None,
    call: Call | None = None,
    probes: int | None = None,
    seed: int = 0,
) -> Check:
    """Say whether a model will train from its initialisation and, if not, which parameter is why.

    The model, its buffers, its mode and the global random state are left as they were.

    Args:
        model: A PyTorch, Flax NNX or Equinox module. Flax linen takes (module, variables) or a
            bound module, and Equinox with state (model, state).
        batch: Real inputs, one in each row: an array, a tuple of arguments or a dict of keywords.
            They are moved to the model's dtype and device. With `loss`, it also holds the labels.
        loss: `loss(model, batch)` gives a scalar. Without it, the model's own loss is used if it
            returns one, and otherwise a random direction of its outputs.
        blocks: The blocks to measure between, if not those that are found: modules, their names,
            a container, or a pattern such as "layers.*".
        trained: Describe without judging. Left out, it is read from the weights.
        mode: "train" or "eval". By default "train", unless the model is trained.
        mask: True at real tokens, of shape (inputs, tokens). A dict's `attention_mask` or
            `src_key_padding_mask` is used without it.
        call: `call(model, batch)` runs the model, if neither `model(batch)` nor `loss` does.
        probes: Random-sign backward probes for each input: 1, or 2 for under 32 inputs.
        seed: Of the probes and of dropout masks.

    Returns:
        The verdict and its measurements. Print it for a table.

    Examples:
        A bias far below zero switches a layer's rectifiers off:

        >>> import torch
        >>> from nnft import models
        >>> _ = torch.manual_seed(0)
        >>> model = torch.nn.Sequential(
        ...     torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)
        ... )
        >>> batch = torch.randn(32, 8)
        >>> models.check(model, batch).healthy
        True
        >>> model[0].bias.data -= 5
        >>> found = models.check(model, batch)
        >>> found.suspects[0], found.trainable
        ('0.bias', False)
    """
    adapter, trained = adapt_for_check(
        model, Batch.of(batch, mask), trained, mode, call, seed, loss
    )
    return examine(adapter, find_stack(adapter, blocks), trained, probes)


def adapt_for_check(
    model: Model,
    batch: Batch,
    trained: bool | None,
    mode: str | None,
    call: Call | None,
    seed: int,
    loss: Loss | None,
) -> tuple[Adapter, bool]:
    """The adapter for a user's arguments, and whether the model counts as trained."""
    if not batch.varies:
        raise InputError(
            "All inputs in `batch` are equal, so nothing can be said about how they differ later. "
            "Pass real inputs, or random ones."
        )
    settings = Settings.of(mode or "train", call, seed, loss)
    adapter = adapt(model, batch, settings)
    batch.check_below(adapter.largest_number)
    trained = is_trained(adapter) if trained is None else _checks.flag("trained", trained)
    if trained and mode is None:
        adapter = adapt(model, batch, settings._replace(training=False))
    return adapter, trained


@np.errstate(all="ignore")
def examine(adapter: Adapter, stack: Stack, trained: bool, probes: int | None) -> Check:
    """Audit the parameters, and measure and judge the blocks, from two passes over the batch."""
    if probes is None:
        probes = 1 if adapter.batch.size >= _ENOUGH_INPUTS else 2
    probes = _checks.integer("probes", probes, 1, 10_000)
    model = AuditedModel(adapter, stack.graph, adapter.backward())
    activity = ActivationMonitor(model)
    stacks = (stack, *stack.towers)
    boundaries = [number for each in stacks for number in each.boundaries]
    tracked = _weight_to_track(model, stack)
    recording = adapter.run(set(boundaries), hooks=activity.hooks, tracked=tracked)
    profiles = [measure_profile(adapter, each, recording, probes) for each in stacks]
    unseen = unseen_parts(model, recording, boundaries, tracked)
    del recording  # the audit may run further passes

    faults = _faults(model, activity, profiles[0], trained)
    remarks = notes(adapter, stack, profiles[0])
    if trained:
        verdict = Verdict("undetermined", _NOT_JUDGED, [])
        remarks += unseen
    else:
        verdict = _verdict(model, stacks, profiles, faults, unseen)
    return Check(
        phase=verdict.phase,
        summary=verdict.summary,
        findings=_in_order([_placed(fault, stack) for fault in faults], verdict.findings),
        blocks=[block.name for block in stack.blocks],
        profile=profiles[0],
        parameters=model.parameters(),
        loss=model.backward.loss,
        residual=stack.residual,
        trained=trained,
        framework=adapter.framework,
        mode="train" if adapter.settings.training else "eval",
        inputs=adapter.batch.size,
        notes=remarks,
    )


def _weight_to_track(model: AuditedModel, stack: Stack) -> str | None:
    """An early weight, whose gradient has come through all the blocks."""
    names = (layer.weight.name for block in stack.blocks for layer in block.layers)
    moving = (name for name in names if model.gradient_sizes[name] > 0)
    return next((split_rows(name)[0] for name in moving), None)


def _faults(
    model: AuditedModel, activity: ActivationMonitor, profile: DepthProfile, trained: bool
) -> list[Finding]:
    """The audit's findings, with causes before their effects."""
    if faults := list(non_finite(model)):
        return faults
    underflows = -np.inf < float(profile.log10_gain.value) < _UNDERFLOW
    if trained:
        # Training leaves no matrix constant or zero, so those are new parts, such as a head.
        constants = [
            fault for fault in symmetry_faults(model) if fault.name in ("constant", "zero")
        ]
        zeros = [fault for fault in gradient_faults(model, underflows) if fault.fixes]
        return constants + scale_faults(model, trained) + zeros
    faults = [
        *symmetry_faults(model),
        *scale_faults(model, trained),
        *activity.faults(),
        *loss_faults(model, activity.head_rms),
    ]
    if not any(fault.name.endswith("not finite") for fault in faults):
        faults += gradient_faults(model, underflows)
    return faults


def _verdict(
    model: AuditedModel,
    stacks: tuple[Stack, ...],
    profiles: list[DepthProfile],
    faults: list[Finding],
    unseen: list[str],
) -> Verdict:
    """The judgement of the blocks, as far as their measurements are their own."""
    main, *towers = map(judge, profiles, stacks)
    for fault in faults:
        number = model.tensors[fault.parameters[0]].number if fault.parameters else None
        spoils = fault.name == "not finite" and not np.isfinite(profiles[0].variance.value).all()
        starves = fault.name in ("zero", "dead activation") and number in model.trunk
        if spoils or (starves and number is not None and number <= stacks[0].start):
            summary = f"The blocks cannot be judged until {fault.parameters[0]} is mended."
            return Verdict("undetermined", summary, [])
    if main.phase == "ordered" and (name := _zero_initialized_branch(model, stacks[0])):
        summary = (
            f"{name} starts near zero on a path that others bypass, as in a coupling flow, so the "
            "gain through it says nothing."
        )
        return Verdict("undetermined", summary, [])
    # Whatever happens in an unseen part, gradients that vanish on the way through it do vanish.
    if unseen and not (main.phase == "ordered" and main.findings and main.findings[0].fatal):
        parts = [Finding("unseen", sentence, "trains", "trains") for sentence in unseen]
        return Verdict("undetermined", "What was not seen is not judged.", parts)
    findings = list(main.findings)
    for stack, tower in zip(stacks[1:], towers, strict=True):
        lead = f"In the tower {shortened([block.name for block in stack.blocks])}: "
        findings += [
            finding._replace(name=f"{finding.name} tower", reason=lead + finding.reason, block=0)
            for finding in tower.findings
            if finding.serious
        ]
    return main._replace(findings=findings)


def _zero_initialized_branch(model: AuditedModel, stack: Stack) -> str | None:
    """A weight that starts near zero and will learn, on a branch that ends in no residual sum."""
    plain = (layer for block in stack.blocks if not block.joins for layer in block.layers)
    for tensor in (model.tensors[layer.weight.name] for layer in plain):
        learns = model.gradient_sizes[tensor.name] > 0
        if tensor.gain < _SILENT_GAIN and learns and stack.graph.is_bypassed(tensor.number):
            return tensor.name
    return None


def _placed(fault: Finding, stack: Stack) -> Finding:
    """With the number of the block that holds its first suspect."""
    for number, block in enumerate(stack.blocks, 1):
        if fault.parameters and fault.parameters[0] in _parameters_of(block, stack.graph):
            return fault._replace(block=number)
    return fault


def _parameters_of(block: Block, graph: Graph) -> set[str]:
    values = [number for layer in block.layers for number in (layer.product, layer.output)]
    values += [number for join in block.joins for number in numbers_in(join.inside)]
    return {name for number in (*values, block.end) for name in graph.ops[number].sources}


def _in_order(faults: list[Finding], findings: list[Finding]) -> list[Finding]:
    """A parameter at fault explains a phase. But a growing signal explains what it overwhelms."""
    effects = ("initial loss", "saturated activation", "output not finite", "loss not finite")
    grows = any(
        finding.serious and finding.name in ("chaotic", "exploding variance")
        for finding in findings
    )
    late = [fault for fault in faults if not fault.serious or (grows and fault.name in effects)]
    return [fault for fault in faults if fault not in late] + findings + late
