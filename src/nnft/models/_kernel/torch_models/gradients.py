"""Per-example gradients from a graph, in two ways.

`together` serves all inputs with one backward pass for each output, where every use of a parameter
has a rule. `alone` takes a pass for each input and output, and is exact for any graph.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from nnft.models._kernel.torch_models import ownership
from nnft.models._kernel.torch_models.graph import Graph, Use
from nnft.models._kernel.torch_models.rules import Group, operand_shape, result_shape
from nnft.models._kernel.torch_models.terms import (
    Gradients,
    Lookup,
    Outer,
    Term,
    Whole,
    matrix_shape,
    merged,
    multiplied_out,
    widened,
)

Shapes = Mapping[str, Sequence[int]]
"""Of the parameters, by name."""
_Named = tuple[str, Term]
_LOOKUPS = {"EmbeddingBackward0", "IndexBackward0", "IndexSelectBackward0"}


def together(graph: Graph, shared: set[Node], outputs: range, shapes: Shapes) -> Gradients | None:
    """The gradients of these outputs for all inputs, or None if the rules do not suffice."""
    found = [graph.use(*crossing) for crossing in graph.crossings(shared)]
    uses = [use for use in found if use]
    if len(uses) < len(found) or graph.output.grad_fn in shared:
        return None
    uses = list(filter(_has_places, uses))
    if (owners := ownership.owners(graph, uses)) is None:
        return None
    groups = [ownership.grouping(owner, len(graph.output)) for owner in owners]
    return _collected(graph, uses, groups, [], slice(None), outputs, shapes)


def alone(graph: Graph, row: int, outputs: range, shapes: Shapes) -> Gradients:
    """The gradients of these outputs for one input, which owns every place in the graph."""
    uses: list[Use] = []
    whole: set[str] = set()
    for node, slot in graph.crossings(graph.plain):
        use = graph.use(node, slot)
        if use and use.source and use.rule.factored and _is_small(use, len(graph.output)):
            uses.append(use)
        else:
            beneath = graph.beneath([node.next_functions[slot][0]])
            whole.update(graph.leaves[leaf] for leaf in beneath if leaf in graph.leaves)
    uses = [use for use in uses if use.source and use.source.name not in whole]
    uses = list(filter(_has_places, uses))
    leaves = [leaf for leaf, name in graph.leaves.items() if name in whole]
    groups: list[Group] = [lambda values: values[None]] * len(uses)
    return _collected(graph, uses, groups, leaves, slice(row, row + 1), outputs, shapes)


def _has_places(use: Use) -> bool:
    """An expert may get no rows."""
    return math.prod(result_shape(use.node)) > 0


def _is_small(use: Use, inputs: int) -> bool:
    """Whether the factors are worth taking in place of autograd's own gradient."""
    result, operand = result_shape(use.node), operand_shape(use.node, use.slot)
    return inputs == 1 or math.prod(result) < math.prod(operand)


def _collected(
    graph: Graph,
    uses: Sequence[Use],
    groups: Sequence[Group],
    leaves: Sequence[Node],
    rows: slice,
    outputs: range,
    shapes: Shapes,
) -> Gradients:
    contractions = [use.rule.contraction(group) for use, group in zip(uses, groups, strict=True)]
    destinations = [_destination(graph, use) for use in uses]

    def terms(output: int) -> Iterator[_Named]:
        cotangent = torch.zeros_like(graph.output)
        cotangent[rows, output] = 1
        gradients = ownership.gradients_at(graph, uses, cotangent, leaves)
        for n, g in enumerate(gradients[: len(uses)]):
            yield from destinations[n](contractions[n](groups[n](g)))
        for leaf, g in zip(leaves, gradients[len(uses) :], strict=True):
            yield graph.leaves[leaf], Whole(g.reshape(1, 1, *matrix_shape(g.shape)))

    by_name: Gradients = {}
    for name, term in _stacked(map(terms, outputs), len(outputs)):
        if isinstance(term, Whole):
            term = Whole(term.values.reshape(*term.values.shape[:2], *matrix_shape(shapes[name])))
        by_name.setdefault(name, []).append(term)
    return {name: merged(by_name.pop(name), shapes[name]) for name in list(by_name)}


def _stacked(passes: Iterator[Iterable[_Named]], count: int) -> list[_Named]:
    """The terms of all outputs. A factor that each pass gives as the same object is kept once."""
    found = list(next(passes))
    for output, terms in enumerate(passes, 1):
        for n, (name, term) in enumerate(terms):
            parts = []
            for kept, new in zip(found[n][1], term, strict=True):
                if new is not kept and not (isinstance(term, Lookup) and new is term.left):
                    if output == 1:
                        first, kept = kept, kept.new_empty(count, *kept.shape[1:])
                        kept[0] = first[0]
                    kept[output] = new[0]
                parts.append(kept)
            found[n] = name, type(term)(*parts)
    return found


def _destination(graph: Graph, use: Use) -> Callable[[Term], list[_Named]]:
    """From the term of a use's operand to those of the parameters."""
    shape, source = operand_shape(use.node, use.slot), use.source

    def whole(term: Term) -> Tensor:
        return multiplied_out([term], slice(0, matrix_shape(shape)[0]))

    def direct(term: Term) -> list[_Named]:
        assert source is not None
        if source.transposed:
            term = (
                Outer(term.right, term.left) if isinstance(term, Outer) else Whole(whole(term).mT)
            )
        return [(source.name, term)]

    if source is not None:
        return direct
    lookups, leaves = _ends(graph, use.operand.node)
    edges = [GradientEdge(node, 0) for node in (*(lookup.node for lookup in lookups), *leaves)]

    def pulled(term: Term) -> list[_Named]:
        by_operand = whole(term)[0]
        inputs = len(by_operand)
        gradients = _pull_each(use.operand, by_operand.reshape(inputs, *shape), edges)
        found: list[_Named] = []
        for lookup, g in zip(lookups, gradients, strict=False):
            assert lookup.source is not None
            contract = lookup.rule.contraction(lambda values: values.expand(inputs, *values.shape))
            found.append((lookup.source.name, contract(torch.vmap(lookup.rule.places)(g))))
        for leaf, g in zip(leaves, gradients[len(lookups) :], strict=True):
            found.append((graph.leaves[leaf], Whole(g.reshape(1, inputs, -1, 1))))
        return found

    return pulled


def _ends(graph: Graph, operand: Node) -> tuple[list[Use], list[Node]]:
    """Where the gradient of a shared value goes: to rows of tables, and to whole parameters."""
    found = (graph.use(node, 0) for node in graph.beneath([operand]) if node.name() in _LOOKUPS)
    lookups = [use for use in found if use and use.source and not use.source.transposed]
    stops = [lookup.node for lookup in lookups]
    leaves = [node for node in graph.beneath([operand], stops) if node in graph.leaves]
    if set(leaves) & set(graph.beneath(stops)):  # a table's own gradient would count its rows again
        return [], [node for node in graph.beneath([operand]) if node in graph.leaves]
    return lookups, leaves


def _pull_each(start: GradientEdge, cotangents: Tensor, edges: list[GradientEdge]) -> list[Tensor]:
    """The gradients at `edges` for each of the cotangents at `start`."""
    if edges == [start]:
        return [cotangents]

    def pull(cotangent: Tensor) -> list[Tensor]:
        found = torch.autograd.grad([start], edges, [cotangent], retain_graph=True)
        return [widened(g.to_dense()) for g in found]

    cotangents = cotangents.to(start.node._input_metadata[start.output_nr].dtype)
    # Not every backward function can go through vmap, and these graphs are small.
    return [torch.stack(each) for each in zip(*map(pull, cotangents), strict=True)]
