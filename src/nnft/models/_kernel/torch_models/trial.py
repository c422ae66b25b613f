"""What a few passes show about a model, before its kernel is planned."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nnft.adapters.batch import Batch
from nnft.errors import InputError
from nnft.models._kernel.torch_models.forward import Forward
from nnft.models._kernel.torch_models.ownership import random_cotangent
from nnft.models._kernel.torch_models.terms import widened

TRIAL_INPUTS = 3
_LARGE_READOUT = 2**16
_GRADIENT_SLACK = 30
"""Rounding may put a rectifier on its other side, which moves a gradient more than an output."""


class _Response(NamedTuple):
    """The outputs at one input, and the gradients of a random sum of them."""

    outputs: Tensor
    gradients: list[Tensor]

    def matches(self, other: "_Response") -> bool:
        tolerance = math.sqrt(torch.finfo(self.outputs.dtype).eps)
        return _close([self.outputs], [other.outputs], tolerance) and _close(
            self.gradients, other.gradients, min(_GRADIENT_SLACK * tolerance, 0.25)
        )


def _close(one: list[Tensor], other: list[Tensor], tolerance: float) -> bool:
    if [part.shape for part in one] != [part.shape for part in other]:
        return False
    gap = math.hypot(*(float(widened(a - b).norm()) for a, b in zip(one, other, strict=True)))
    return not gap > tolerance * math.hypot(*(float(widened(part).norm()) for part in one))


def _response(forward: Forward, batch: Batch) -> _Response:
    """That of the last input."""
    graph = forward.graph(batch)
    cotangent = torch.zeros_like(graph.output)
    cotangent[-1] = random_cotangent(graph.output[-1])
    leaves = sorted(graph.leaves, key=graph.leaves.__getitem__)
    found = graph.pull(cotangent, [GradientEdge(leaf, 0) for leaf in leaves])
    # Parameters that only the other inputs reach, such as experts, are left out.
    gradients = [g.to_dense() for g in found if g is not None and g.to_dense().any()]
    return _Response(graph.output[-1].detach(), gradients)


def narrow_readout(forward: Forward, batch: Batch) -> None:
    """Calculate only the chosen units of a large last layer, if that changes nothing."""
    weight = forward.last_weight
    if forward.request.selection.units is None or weight is None or weight.numel() < _LARGE_READOUT:
        return
    whole, forward.readout = _response(forward, batch), weight
    try:
        if _response(forward, batch).matches(whole):
            return
    except InputError:  # what follows the layer needs all its units
        pass
    forward.readout = None


def couples_rows(forward: Forward, batch: Batch) -> bool:
    """Whether an input's outputs or gradients differ when it comes alone."""
    if forward.uses_batch_statistics or forward.drew:
        return True
    few = batch[:TRIAL_INPUTS]
    try:
        return few.size > 1 and not _response(forward, few[-1:]).matches(_response(forward, few))
    except InputError:  # it takes whole batches only
        return True
