"""How a kernel is cut up to fit its budget, from the sizes of a trial's gradients."""

import math
from typing import NamedTuple

import torch

from nnft import _memory
from nnft.adapters.batch import Batch
from nnft.errors import TooLargeError
from nnft.models._kernel.request import Request
from nnft.models._kernel.selection import CHOOSE_FEWER
from nnft.models._kernel.torch_models.features import Features
from nnft.models._kernel.torch_models.gram import Block, operations
from nnft.models._kernel.torch_models.graph import Graph
from nnft.models._kernel.torch_models.ownership import most_inputs
from nnft.models._kernel.torch_models.rules import result_shape
from nnft.models._kernel.torch_models.terms import Gradients, joined, size_in_bytes
from nnft.models._kernel.torch_models.trial import trial_batch

_LARGEST_TILE = 1024
_NUMBERS_AT_ONCE = {"cpu": 2**21}
_NUMBERS_AT_ONCE_ON_ACCELERATORS = 2**26
_OPERATIONS_PER_NODE = 1e6
"""As many as take the time that autograd spends on a node, however small."""
_PASSES_TO_BEGIN = 3
"""One forward, and two that find the owners of places."""
_UNCOUPLE = "The rows are coupled, so a batch goes through whole. Pass mode='eval' or fewer inputs"


class Plan(NamedTuple):
    inputs: int
    """Along each side of a block."""
    outputs: int
    """Whose gradients are held at once."""
    chunk: int
    """Inputs that go through the model at once."""
    kept: int
    """Tiles that stay in memory."""
    at_once: int
    """Numbers in a temporary array."""


class _Sizes(NamedTuple):
    """For one input or, where the rows are coupled, `in_flight` and `operations` for its batch."""

    fixed: float
    """Bytes that are kept, whatever the number of outputs."""
    each_output: float
    in_flight: float
    """Bytes in a forward and a backward pass."""
    operations: float
    """Of one backward pass."""
    chunk: int
    """The most inputs in one pass."""
    gradients: Gradients


def plan_for(features: Features, request: Request, itemsize: int) -> Plan:
    """Of the tiles that fit the budget, those that take the fewest passes through the model."""
    device, count = features.forward.device, features.outputs
    measured = [_measured(features, batch, itemsize) for batch in request.batches]
    sizes = max(measured, key=lambda each: each.fixed + each.each_output)
    sizes = sizes._replace(in_flight=max(each.in_flight for each in measured))
    budget = _budget(request, device)
    at_once = _NUMBERS_AT_ONCE.get(device.type, _NUMBERS_AT_ONCE_ON_ACCELERATORS)
    at_once = max(1, min(at_once, budget // (64 * itemsize)))
    points = max(batch.size for batch in request.batches)
    chunk = max(1, min(sizes.chunk, points, int(0.4 * budget / sizes.in_flight)))
    entry = 6 * itemsize * (count**2 if request.blocks else 1)

    def tile(inputs: int, outputs: int) -> float:
        return inputs * (sizes.fixed + outputs * sizes.each_output)

    def working(inputs: int, outputs: int) -> float:
        """The tiles and a part of one that is being joined, a chunk's passes, and the block."""
        whole = request.columns is None and inputs == points
        tiles = 1.5 if whole and (outputs == count or not request.blocks) else 2.5
        passes = min(chunk, inputs) * sizes.in_flight
        return tiles * tile(inputs, outputs) + passes + entry * inputs**2 + 6 * itemsize * at_once

    remedy = CHOOSE_FEWER if request.blocks else "Use shorter or smaller inputs"
    if features.coupled:
        remedy = _UNCOUPLE
    _memory.within_budget("One input's gradients", working(1, 1), request.memory, remedy)

    def fitting(outputs: int) -> int:
        inputs = min(points, _LARGEST_TILE)
        while inputs > 1 and working(inputs, outputs) > budget:
            inputs = min(inputs - 1, math.ceil(0.8 * inputs))
        return math.ceil(points / math.ceil(points / inputs))

    def passes(outputs: int) -> float:
        """For each input. A tile that holds only some outputs is made again for every block."""
        tiles, groups = math.ceil(points / fitting(outputs)), math.ceil(count / outputs)
        rounds = (tiles + 1) / 2 if groups == 1 else tiles * (groups if request.blocks else 1)
        return rounds * (count + _PASSES_TO_BEGIN * groups)

    shares = {math.ceil(count / math.ceil(1.25**n)) for n in range(int(math.log(count, 1.25)) + 2)}
    outputs = min((n for n in shares if n == 1 or working(1, n) <= budget), key=passes)
    inputs = fitting(outputs)
    kept = 2 + int(max(budget - working(inputs, outputs), 0) / tile(inputs, outputs))
    plan = Plan(inputs, outputs, chunk, kept, at_once)
    _check_operations(features, request, sizes, plan)
    return plan


def _budget(request: Request, device: torch.device) -> int:
    budget = _memory.memory_bytes(request.memory)
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        budget = min(budget, torch.cuda.mem_get_info(device)[0] + unused)
    return budget * 3 // 4  # the rest is for what the allocator has freed, but not yet reused


def _measured(features: Features, batch: Batch, itemsize: int) -> _Sizes:
    forward, count = features.forward, features.outputs
    few = trial_batch(forward, batch)
    graph = forward.graph(few)
    # Frozen layers keep no values, but hold a few while they run.
    in_flight = (2 * graph.numbers_held() + 4 * forward.largest) * itemsize / few.size
    chunk, operations = most_inputs(graph.output.dtype), _operations(graph, few.size)
    if features.coupled:
        few, in_flight, operations = (
            batch,
            batch.size * in_flight,
            _operations(graph, few.size / batch.size),
        )
        _memory.within_budget(
            "A pass through the batch", in_flight, forward.request.memory, _UNCOUPLE
        )
    del graph
    if not torch.is_grad_enabled():
        return _Sizes(
            count * itemsize, 0, in_flight, 0, 1 if features.coupled else _LARGEST_TILE, {}
        )
    rows = range(1 if features.coupled else few.size)
    chunks = features.chunks(few, rows, range(min(2, count)), few.size)
    gradients = joined([c.gradients for c in chunks], [len(c.outputs) for c in chunks])
    parts = [part for terms in gradients.values() for term in terms for part in term]
    each_output = sum(part[0].nbytes for part in parts if len(part) > 1 or count == 1) / len(rows)
    fixed = size_in_bytes(gradients) / len(rows) - min(2, count) * each_output + count * itemsize
    in_flight += fixed + each_output
    chunk = chunk if features.batched else 1
    return _Sizes(fixed, each_output, in_flight, operations, chunk, gradients)


def _operations(graph: Graph, inputs: float) -> float:
    """Of a backward pass, for one of so many inputs. Only the products with weights are counted."""
    total = 0
    for node, slot in graph.crossings(graph.plain):
        weight, result = result_shape(*node.next_functions[slot]), math.prod(result_shape(node))
        if node.name() == "ConvolutionBackward0":
            total += 2 * result * math.prod(weight[1:])
        elif node.name() in ("MmBackward0", "AddmmBackward0") and len(weight) == 2:
            total += 2 * result * weight[0]
    return (total + _OPERATIONS_PER_NODE * len(graph.nodes)) / inputs


def _check_operations(features: Features, request: Request, sizes: _Sizes, plan: Plan) -> None:
    count, symmetric = features.outputs, request.columns is None
    shape = request.rows.size, request.batches[-1].size
    tiles = [math.ceil(side / plan.inputs) for side in shape]
    rounds = math.ceil(tiles[1] / max(1, plan.kept - 1))
    if plan.outputs < count:
        rounds = tiles[1] * (math.ceil(count / plan.outputs) if request.blocks else 1)
    passes = count * (shape[0] * rounds + (0 if symmetric else shape[1]))
    block = Block(shape, (count, count), request.blocks, symmetric, plan.at_once)
    total = passes * sizes.operations + sum(
        operations(terms, terms, features.forward.shapes[name], block)
        for name, terms in sizes.gradients.items()
    )
    if total > request.max_operations:
        cause = ", each through the whole batch, whose rows are coupled" if features.coupled else ""
        raise TooLargeError(
            f"This NTK takes about {total:.0e} operations, in {passes:,} backward passes{cause}. "
            f"{CHOOSE_FEWER}, use fewer inputs, or raise max_operations={request.max_operations:g}."
        )
