"""What a few passes show about a model, before its kernel is planned."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from nnft.adapters.batch import Batch
from nnft.errors import InputError
from nnft.models._kernel.torch_models.forward import Forward
from nnft.models._kernel.torch_models.ownership import random_cotangent
from nnft.models._kernel.torch_models.terms import matrix_shape, widened

TRIAL_INPUTS = 3
_LARGE_READOUT, _LIVE_TENSORS = 2**16, 8
_GRADIENT_SLACK = 30
"""Rounding may put a rectifier on its other side, which moves a gradient more than an output."""


class _Response(NamedTuple):
    """The outputs at one input, and a sketch of the gradient of a random sum of them."""

    outputs: Tensor
    scale: float
    """The largest norm of any input's outputs, which sets the size of rounding errors."""
    sketch: dict[str, Tensor]

    def matches(self, other: "_Response") -> bool:
        tolerance = math.sqrt(torch.finfo(self.outputs.dtype).eps)
        if self.outputs.shape != other.outputs.shape:
            return False
        if _norm([self.outputs - other.outputs]) > tolerance * max(self.scale, other.scale):
            return False
        # A parameter is missing where no input of the batch reaches it, as an expert may be.
        gaps = (self.sketch.get(n, 0) - other.sketch.get(n, 0) for n in self.sketch | other.sketch)
        allowed = min(_GRADIENT_SLACK * tolerance, 0.25) * _norm(self.sketch.values())
        return not _norm(gaps) > allowed


def _norm(parts: Iterable[Tensor]) -> float:
    return math.hypot(*(float(widened(part).norm()) for part in parts))


def _responses(forward: Forward, batch: Batch, rows: Iterable[int] = (0,)) -> list[_Response]:
    graph = forward.graph(batch)
    outputs, edges = graph.output.detach(), [GradientEdge(leaf, 0) for leaf in graph.leaves]
    scale = float(widened(outputs).norm(dim=1).max())

    def response(row: int) -> _Response:
        cotangent = torch.zeros_like(outputs)
        cotangent[row] = random_cotangent(outputs[row])
        pulled = zip(graph.leaves.values(), graph.pull(cotangent, edges), strict=True)
        sketch = {name: _sketch(g) for name, g in pulled if g is not None}
        return _Response(outputs[row], scale, sketch)

    return list(map(response, rows))


def _sketch(gradient: Tensor) -> Tensor:
    """A random sum of its columns, so that only one whole gradient is held at a time."""
    matrix = widened(gradient.to_dense()).reshape(matrix_shape(gradient.shape))
    return matrix @ (random_cotangent(matrix[0]) - 1.5)


def trial_batch(forward: Forward, batch: Batch) -> Batch:
    """A few inputs, with the one that has the least padding, or all if the model takes no fewer."""
    if batch.size <= TRIAL_INPUTS or forward.whole_batches_only:
        return batch
    longest = 0 if batch.mask is None else int(batch.mask.sum(1).argmax())
    few = batch[min(longest, batch.size - TRIAL_INPUTS) :][:TRIAL_INPUTS]
    try:
        with torch.no_grad():
            forward.outputs(few)
    except InputError:
        forward.whole_batches_only = True
        return batch
    return few


def narrow_readout(forward: Forward, batch: Batch) -> None:
    """Calculate only the chosen units of a large last layer, if that changes nothing."""
    weight = forward.last_weight
    if forward.request.selection.units is None or weight is None or weight.numel() < _LARGE_READOUT:
        return
    if forward.settings.call or (isinstance(batch.data, dict) and "labels" in batch.data):
        return  # these may index the units, and on a GPU an index out of range is fatal
    (whole,), forward.readout = _responses(forward, batch), weight
    try:
        if _responses(forward, batch)[0].matches(whole):
            return
    except InputError:  # what follows the layer needs all its units
        pass
    forward.readout = None


def couples_rows(forward: Forward, batch: Batch) -> bool:
    """Whether the first or the last of a few inputs has other outputs or gradients alone."""
    if (part := batch[:TRIAL_INPUTS]).size == 1:
        return False
    rows = 0, part.size - 1
    try:
        return not all(
            among_others.matches(_responses(forward, batch[row : row + 1])[0])
            for row, among_others in zip(rows, _responses(forward, part, rows), strict=True)
        )
    except InputError:  # it takes whole batches only
        return True


def couples_values(forward: Forward, batch: Batch, room: int) -> bool:
    """Whether inputs have other outputs alone than among as many as fit in `room` bytes.

    A coupling may show only with one unusual input, so every input is in some such batch.
    """
    with torch.no_grad():
        try:
            itemsize = forward.outputs(batch[:1]).element_size()
            size = max(room // (_LIVE_TENSORS * itemsize * forward.largest + 1), TRIAL_INPUTS)
            for start in range(0, batch.size, size):
                together = forward.outputs(part := batch[start : start + size])
                scale = float(widened(together).norm(dim=1).max())
                for row in {0, part.size // 2, part.size - 1}:
                    alone = _Response(forward.outputs(part[row : row + 1])[0], scale, {})
                    if not alone.matches(_Response(together[row], scale, {})):
                        return True
        except InputError:  # it takes whole batches only
            return True
    return False
