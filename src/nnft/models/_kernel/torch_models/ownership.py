"""Which input each part of a value belongs to, measured by backward passes.

No layout is assumed: the inputs may lie along any axis, be packed, or be routed to experts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from nnft.models._kernel.torch_models.graph import Graph, Use
from nnft.models._kernel.torch_models.rules import Group
from nnft.models._kernel.torch_models.terms import widened

_EXPONENT_TOLERANCE = 1e-5


def most_inputs(dtype: torch.dtype) -> int:
    """How many inputs `owners` can tell apart: each takes a power of two of the type's range."""
    return 1 if dtype == torch.float16 else 64


def random_cotangent(output: Tensor) -> Tensor:
    """A direction of the outputs in which no gradient vanishes by symmetry."""
    generator = torch.Generator().manual_seed(0)
    return 1 + torch.rand(output.shape, generator=generator, device="cpu").to(output)


def shared_nodes(graph: Graph) -> list[Node]:
    """The nodes with an entry that both even and odd inputs depend on, and all beneath them."""
    edges, cotangent = graph.results(), random_cotangent(graph.output)
    parity = torch.arange(len(cotangent), device=cotangent.device)[:, None] % 2
    even, odd = (
        [None if g is None else g.to_dense() != 0 for g in graph.pull(cotangent * half, edges)]
        for half in (1 - parity, parity)
    )
    both = zip(edges, even, odd, strict=True)
    found = [edge.node for edge, a, b in both if a is not None and b is not None and (a & b).any()]
    return graph.beneath([*found, *graph.parts_of_parameters()])


def owners(graph: Graph, uses: Sequence[Use]) -> list[Tensor] | None:
    """For each use, the input that owns each place, or −1. None if some place has several.

    The backward pass is linear, and rounds alike when it is scaled by a power of two. So if the
    cotangent of input i is multiplied by 2ⁱ, so is the gradient at its places, to the last bit.
    """
    cotangent = random_cotangent(graph.output)
    inputs = len(cotangent)
    scales = cotangent.new_tensor([2.0**n for n in range(inputs)])[:, None]
    found = []
    for plain, scaled in zip(
        _sizes(graph, uses, cotangent), _sizes(graph, uses, cotangent * scales), strict=True
    ):
        limits = torch.finfo(plain.dtype)
        unused = plain < limits.tiny / limits.eps  # beneath this, rounding is not alike
        ratio = torch.where(unused, 1, scaled / plain)
        owner = ratio.log2().round()
        exact = (ratio / owner.exp2() - 1).abs() < _EXPONENT_TOLERANCE
        if not (exact & (owner >= 0) & (owner < inputs)).all():
            return None
        found.append(torch.where(unused, -1, owner.long()))
    return found


def _sizes(graph: Graph, uses: Sequence[Use], cotangent: Tensor) -> list[Tensor]:
    """For each use, the 1-norm of the gradient at each place."""
    gradients = gradients_at(graph, uses, cotangent)
    return [g.abs().reshape(len(g), -1).sum(1) for g in gradients]


def gradients_at(
    graph: Graph, uses: Sequence[Use], cotangent: Tensor, leaves: Sequence[Node] = ()
) -> list[Tensor]:
    """The gradients by each use's result, with the places first, and then those by `leaves`."""
    nodes = list(dict.fromkeys([*(use.node for use in uses), *leaves]))
    pulled = graph.pull(cotangent, [GradientEdge(node, 0) for node in nodes])
    found = {
        node: widened(_zeros(node, graph.output) if g is None else g.to_dense())
        for node, g in zip(nodes, pulled, strict=True)
    }
    return [use.rule.places(found[use.node]) for use in uses] + [found[leaf] for leaf in leaves]


def _zeros(node: Node, like: Tensor) -> Tensor:
    return like.new_zeros(node._input_metadata[0].shape)


def grouping(owner: Tensor, inputs: int) -> Group:
    """Sorts places by their owners, and drops those that have none."""
    counts = torch.bincount(owner + 1, minlength=inputs + 1)
    unused, counts, most = int(counts[0]), counts[1:], max(1, int(counts[1:].max()))
    order = owner.argsort(stable=True)
    if not unused and (counts == most).all() and (order.diff() == 1).all():
        return lambda values: values.unflatten(0, (inputs, most))
    padding = torch.arange(most, device=owner.device) >= counts[:, None]
    chosen = torch.zeros_like(padding, dtype=torch.long).masked_scatter_(~padding, order[unused:])
    padded = padding.nonzero(as_tuple=True)

    def group(values: Tensor) -> Tensor:
        found = values.index_select(0, chosen.flatten()).unflatten(0, chosen.shape)
        found[padded] = 0
        return found

    return group
