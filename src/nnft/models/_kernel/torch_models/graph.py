"""Autograd's graph of one forward pass, and the nodes where the parameters meet the inputs.

The graph holds every use of a parameter, whichever module or function made it.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from nnft.models._kernel.torch_models.rules import Rule, operand_shape, result_shape, rule_for
from nnft.models._kernel.torch_models.terms import matrix_shape

_KEEPING_ORDER = {
    f"{name}Backward0"
    for name in ("Alias", "Clone", "ReshapeAlias", "ToCopy", "UnsafeView", "Unsqueeze", "View")
} | {f"SqueezeBackward{n}" for n in range(3)}

_TAKING_PARTS = {
    f"{name}Backward0"
    for name in ("Permute", "Select", "Slice", "Split", "SplitWithSizes", "Transpose", "Unbind")
}


class Source(NamedTuple):
    """The parameter that a value is, up to its type and its shape."""

    name: str
    transposed: bool
    """As a matrix."""


class Use(NamedTuple):
    """An operand that all inputs share, of a node."""

    node: Node
    slot: int
    rule: Rule
    source: Source | None
    """None if the operand is calculated from parameters."""

    @property
    def operand(self) -> GradientEdge:
        return GradientEdge(*self.node.next_functions[self.slot])


class Graph:
    """The nodes between a model's `output`, of shape (inputs, outputs), and its parameters.

    Attributes:
        nodes: Each after those of its operands.
        leaves: The names of the parameters, by their nodes.
        plain: The nodes that only rearrange a parameter, and the leaves.
    """

    def __init__(self, output: Tensor, names: Mapping[int, str]) -> None:
        """`names` holds the parameters that train, by the `id` of their tensors."""
        self.output = output
        self.leaves: dict[Node, str] = {}
        self.plain: set[Node] = set()
        self._operands: dict[Node, list[tuple[int, Node]]] = {}
        for node in _in_order(output.grad_fn):
            found = enumerate(node.next_functions)
            operands = [(slot, other) for slot, (other, _) in found if other in self._operands]
            if (name := names.get(id(getattr(node, "variable", None)))) is not None:
                self.leaves[node] = name
            elif not operands:
                continue
            self._operands[node] = operands
            if node in self.leaves or (_rearranges(node) and operands[0][1] in self.plain):
                self.plain.add(node)
        self.nodes = list(self._operands)

    def beneath(self, nodes: Iterable[Node], stops: Collection[Node] = ()) -> list[Node]:
        """These nodes and all that they are calculated from, going no further than `stops`."""
        found = dict.fromkeys(nodes)
        pending = list(found)
        while pending:
            if (node := pending.pop()) not in stops:
                new = {other: None for _, other in self._operands[node] if other not in found}
                found |= new
                pending += new
        return list(found)

    def parts_of_parameters(self) -> set[Node]:
        """The `plain` nodes, and the slices and permutations of those."""
        found = set(self.plain)
        for node, operands in self._operands.items():
            if (node.name() in _TAKING_PARTS or _rearranges(node)) and operands[0][1] in found:
                found.add(node)
        return found

    def crossings(self, shared: Collection[Node]) -> list[tuple[Node, int]]:
        """Each (node, slot) where a node that is not `shared` has an operand that is."""
        return [
            (node, slot)
            for node, operands in self._operands.items()
            for slot, operand in operands
            if node not in shared and operand in shared
        ]

    def use(self, node: Node, slot: int) -> Use | None:
        rule = rule_for(node, slot)
        return rule and Use(node, slot, rule, self._source(node, slot, rule.factored))

    def _source(self, node: Node, slot: int, as_matrix: bool) -> Source | None:
        operand, transposed = node.next_functions[slot][0], False
        if operand not in self.plain:
            return None
        shapes = {matrix_shape(operand_shape(node, slot))}
        while operand not in self.leaves:
            shapes.add(matrix_shape(result_shape(operand)))
            if operand.name() == "TBackward0" and len(result_shape(operand)) == 2:
                shapes, transposed, as_matrix = {s[::-1] for s in shapes}, not transposed, True
            operand = operand.next_functions[0][0]
        if as_matrix and shapes != {matrix_shape(result_shape(operand))}:
            return None
        return Source(self.leaves[operand], transposed)

    def pull(self, cotangent: Tensor, edges: Sequence[GradientEdge]) -> Sequence[Tensor | None]:
        """One backward pass to these edges. Autograd skips the gradients that they do not need."""
        if not edges:
            return []
        cotangent = cotangent.to(self.output)
        return torch.autograd.grad(
            self.output, edges, cotangent, retain_graph=True, allow_unused=True
        )

    def results(self) -> list[GradientEdge]:
        """All values that are more than a parameter."""
        nodes = (node for node in self.nodes if node not in self.plain)
        return [GradientEdge(node, n) for node in nodes for n in range(len(node._input_metadata))]

    def numbers_held(self) -> int:
        """About how many numbers the values hold."""
        edges = (edge for edge in self.results() if not _rearranges(edge.node))
        return sum(math.prod(result_shape(edge.node, edge.output_nr)) for edge in edges)


def _rearranges(node: Node) -> bool:
    return node.name() in _KEEPING_ORDER or node.name() == "TBackward0"


def _in_order(last: Node | None) -> list[Node]:
    """Depth first, without recursion: a recurrent network is thousands of nodes deep."""
    order, seen, pending = [], set(), [(last, False)]
    while pending:
        node, finished = pending.pop()
        if finished:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(operand, False) for operand, _ in node.next_functions]
    return order
