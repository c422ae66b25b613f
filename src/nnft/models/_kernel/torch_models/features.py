"""The outputs and gradients of a tile of inputs, by the fastest way that is exact."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from nnft.adapters.batch import Batch
from nnft.models._kernel.request import check_same_outputs
from nnft.models._kernel.torch_models.forward import Forward
from nnft.models._kernel.torch_models.gradients import alone, together
from nnft.models._kernel.torch_models.graph import Graph
from nnft.models._kernel.torch_models.ownership import most_inputs, shared_nodes
from nnft.models._kernel.torch_models.terms import Gradients, joined, widened


class Chunk(NamedTuple):
    """What one forward pass gives."""

    outputs: Tensor
    gradients: Gradients


class Features:
    """Sends chunks of inputs through a model.

    Attributes:
        coupled: Whether an input's outputs depend on the others, so that a batch cannot be cut.
        outputs: How many each input has.
        batched: Whether one backward pass has so far served a whole chunk.
    """

    def __init__(self, forward: Forward, coupled: bool, outputs: int) -> None:
        self.forward, self.coupled, self.outputs = forward, coupled, outputs
        self.batched = not coupled
        self._shared_by_graph: dict[tuple[str, ...], list[int]] = {}

    def chunks(self, batch: Batch, rows: range, outputs: range, size: int) -> list[Chunk]:
        """The gradients of these outputs at these rows, of which `size` go through at once."""
        if self.coupled:
            graph = self._graph(batch)
            return [self._alone(graph, row, outputs) for row in rows]
        found: list[Chunk] = []
        for start in range(rows.start, rows.stop, size):
            part = batch[start : min(start + size, rows.stop)]
            if self.batched and part.size > 1 and (chunk := self._together(part, outputs)):
                found.append(chunk)
            else:
                singles = (self._graph(batch[n : n + 1]) for n in range(start, start + part.size))
                found += [self._alone(graph, 0, outputs) for graph in singles]
        return found

    def values(self, batch: Batch, rows: range, size: int) -> Tensor:
        """The outputs alone."""
        with torch.no_grad():
            if self.coupled:
                return widened(self.forward.outputs(batch)[rows.start : rows.stop].clone())
            starts = range(rows.start, rows.stop, size)
            parts = [self.forward.outputs(batch[n : min(n + size, rows.stop)]) for n in starts]
        check_same_outputs(sorted({self.outputs, *(part.shape[1] for part in parts)}))
        return widened(torch.cat(parts))

    def _graph(self, batch: Batch) -> Graph:
        graph = self.forward.graph(batch)
        check_same_outputs([self.outputs, graph.output.shape[1]])
        return graph

    def _alone(self, graph: Graph, row: int, outputs: range) -> Chunk:
        found = alone(graph, row, outputs, self.forward.shapes)
        return Chunk(graph.output.detach()[row : row + 1], found)

    def _together(self, batch: Batch, outputs: range) -> Chunk | None:
        graph, found = self._graph(batch), None
        if batch.size <= most_inputs(graph.output.dtype):
            found = together(graph, self._shared(graph), outputs, self.forward.shapes)
        self.batched = found is not None
        return None if found is None else Chunk(graph.output.detach(), found)

    def _shared(self, graph: Graph) -> set[Node]:
        """Measured once for each form of graph. A wrong set would cost time, but no accuracy."""
        form = tuple(node.name() for node in graph.nodes)
        if form not in self._shared_by_graph:
            shared = set(shared_nodes(graph))
            self._shared_by_graph[form] = [
                n for n, node in enumerate(graph.nodes) if node in shared
            ]
        return set(graph.beneath(graph.nodes[n] for n in self._shared_by_graph[form]))


class Tile:
    """Some rows of a batch. It keeps their outputs, and the latest gradients that it gave."""

    def __init__(self, features: Features, batch: Batch, rows: range, chunk: int) -> None:
        self.rows = rows
        self._features, self._batch, self._chunk = features, batch, chunk
        self._outputs: Tensor | None = None
        self._latest: dict[range, Gradients] = {}

    def gradients(self, outputs: range) -> Gradients:
        if outputs not in self._latest:
            self._latest.clear()
            chunks = self._features.chunks(self._batch, self.rows, outputs, self._chunk)
            self._outputs = widened(torch.cat([chunk.outputs for chunk in chunks]))
            sizes = [len(chunk.outputs) for chunk in chunks]
            self._latest[outputs] = joined([chunk.gradients for chunk in chunks], sizes)
        return self._latest[outputs]

    def outputs(self) -> Tensor:
        if self._outputs is None:
            self._outputs = self._features.values(self._batch, self.rows, self._chunk)
        return self._outputs
