"""The gradient by an operand of one autograd node, split by the inputs that it is due to.

Each rule sees the node's result as a list of places, such as the rows of a matrix product. The
gradient by a weight is a sum over places, and an input's share is the sum over those that it owns.
Nodes show what they have saved for the backward pass as `_saved_…`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import functional

from nnft.models._kernel.torch_models.terms import Lookup, Outer, Term, Whole, matrix_shape, widened

Group = Callable[[Tensor], Tensor]
"""From (places, …) to (inputs, the places of each, …), padded with zeros."""
Contraction = Callable[[Tensor], Term]
"""From the grouped gradient by the result, for one output, to the term of the operand."""


class Rule(NamedTuple):
    places: Callable[[Tensor], Tensor]
    """Rearranges the gradient by the result so that its first axis runs over the places."""
    contraction: Callable[[Group], Contraction]
    """Does the work that all outputs share."""
    factored: bool = False
    """Whether its terms may be smaller than the gradient."""


def rule_for(node: Node, slot: int) -> Rule | None:
    """The rule for the operand `node.next_functions[slot]`, if there is one."""
    make = _RULES.get((node.name(), slot))
    return make(node, slot) if make else None


def result_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def operand_shape(node: Node, slot: int) -> tuple[int, ...]:
    return result_shape(*node.next_functions[slot])


def _saved(node: Node, name: str) -> Tensor:
    return widened(getattr(node, f"_saved_{name}").detach())


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _product(other: str, on_the_right: bool, node: Node, slot: int) -> Rule | None:
    """z = a W has ∇W = Σₜ aₜ ⊗ gₜ, and z = W a likewise."""
    if getattr(node, "_saved_alpha", 1) != 1:
        return None

    def contraction(group: Group) -> Contraction:
        if on_the_right:
            a = group(_saved(node, other))[None]
            return lambda g: Outer(a, g[None])
        a = group(_saved(node, other).T)[None]
        return lambda g: Outer(g[None], a)

    return Rule(_unchanged if on_the_right else torch.t, contraction, factored=True)


def _convolution(node: Node, slot: int) -> Rule:
    """A matrix product with patches: of the input or, if it is transposed, of the gradient."""
    shape, groups = operand_shape(node, slot), node._saved_groups
    geometry = shape[2:], node._saved_stride, node._saved_padding, node._saved_dilation

    def contraction(group: Group) -> Contraction:
        x = group(_saved(node, "input"))
        if node._saved_transposed:
            pixels = _pixels(x)
            return lambda g: term(pixels, _patches(g, x.shape[3:], *geometry))
        patches = _patches(x, result_shape(node)[2:], *geometry)
        return lambda g: term(_pixels(g), patches)

    def term(left: Tensor, right: Tensor) -> Term:
        if groups == 1:
            return Outer(left, right)
        left, right = (part.unflatten(3, (groups, -1)) for part in (left, right))
        return Whole(torch.einsum("obtgr,obtgc->obgrc", left, right).flatten(2, 3))

    return Rule(_unchanged, contraction, factored=groups == 1)


def _pixels(images: Tensor) -> Tensor:
    """From (inputs, images, channels, *positions) to (1, inputs, places, channels)."""
    return images.movedim(2, -1).flatten(1, -2)[None]


def _patches(
    images: Tensor,
    positions: Sequence[int],
    kernel: Sequence[int],
    *settings: Sequence[int],
) -> Tensor:
    """Like `_pixels`, with all that the kernel covers at each of so many `positions`."""
    rank = len(kernel)
    stride, padding, dilation = (tuple(each) * (rank // len(each)) for each in settings)
    windows = functional.pad(images, [side for side in padding[::-1] for _ in range(2)])
    for axis in range(rank):
        span = dilation[axis] * (kernel[axis] - 1) + 1
        windows = windows.unfold(3 + axis, span, stride[axis])[..., :: dilation[axis]]
        windows = windows.narrow(3 + axis, 0, positions[axis])
    return windows.movedim(2, 2 + rank).flatten(2 + rank).flatten(1, -2)[None]


def _lookup(indices: Tensor, node: Node, slot: int, skipped: int | None = None) -> Rule:
    """z = W[i] adds gₜ to the row iₜ."""
    rows, columns = matrix_shape(operand_shape(node, slot))

    def contraction(group: Group) -> Contraction:
        looked_up = group(indices.flatten().long() % rows)[None]
        if skipped is None:
            return lambda g: Lookup(looked_up, g[None])
        return lambda g: Lookup(looked_up, g * (looked_up != skipped)[..., None])

    return Rule(lambda g: g.reshape(-1, columns), contraction, factored=True)


def _embedding(node: Node, slot: int) -> Rule | None:
    if node._saved_scale_grad_by_freq:
        return None
    padding, rows = node._saved_padding_idx, operand_shape(node, slot)[0]
    return _lookup(node._saved_indices, node, slot, padding if 0 <= padding < rows else None)


def _index(node: Node, slot: int) -> Rule | None:
    indices, *others = node._saved_indices
    if others or indices is None or indices.dtype not in (torch.int32, torch.int64):
        return None
    return _lookup(indices, node, slot)


def _index_select(node: Node, slot: int) -> Rule | None:
    return _lookup(node._saved_index, node, slot) if node._saved_dim == 0 else None


def _broadcast(
    node: Node, slot: int, factor: Callable[[], Tensor | float] | None = None
) -> Rule | None:
    """z = factor·w + …, with w repeated along some axes, has ∇w = Σₜ factorₜ gₜ over those."""
    result, shape = result_shape(node), operand_shape(node, slot)
    aligned = (1,) * (len(result) - len(shape)) + shape
    if any(length not in (1, full) for length, full in zip(aligned, result, strict=True)):
        return None
    repeated = [axis for axis, length in enumerate(aligned) if length == 1]

    def places(tensor: Tensor) -> Tensor:
        return tensor.movedim(repeated, list(range(len(repeated)))).reshape(-1, math.prod(shape))

    def contraction(group: Group) -> Contraction:
        scale = factor() if factor else 1
        if isinstance(scale, Tensor):
            scale = group(places(scale.expand(result)))
            return lambda g: _whole((g * scale).sum(1), shape)
        return lambda g: _whole(scale * g.sum(1), shape)

    return Rule(places, contraction)


def _whole(values: Tensor, shape: Sequence[int]) -> Whole:
    return Whole(values.reshape(1, len(values), *matrix_shape(shape)))


def _per_channel(node: Node, slot: int, factor: Callable[[], Tensor] | None = None) -> Rule:
    """`_broadcast` of one number for each channel, with a whole image as one place."""
    shape = operand_shape(node, slot)

    def summed(images: Tensor) -> Whole:
        return _whole(images.sum([1, *range(3, images.ndim)]), shape)

    def contraction(group: Group) -> Contraction:
        if factor is None:
            return summed
        scale = group(factor())
        return lambda g: summed(g * scale)

    return Rule(_unchanged, contraction)


def _layer_norm_gain(node: Node, slot: int) -> Rule | None:
    def normalised() -> Tensor:
        return (_saved(node, "input") - _saved(node, "result1")) * _saved(node, "result2")

    return _broadcast(node, slot, normalised)


def _group_norm_gain(node: Node, slot: int) -> Rule:
    def normalised() -> Tensor:
        return functional.group_norm(_saved(node, "input"), node._saved_group, eps=node._saved_eps)

    return _per_channel(node, slot, normalised)


def _batch_norm_gain(node: Node, slot: int) -> Rule | None:
    def normalised() -> Tensor:
        statistics = _saved(node, "running_mean"), _saved(node, "running_var")
        eps = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
        return functional.batch_norm(_saved(node, "input"), *statistics, eps=eps)

    return None if node._saved_training else _per_channel(node, slot, normalised)


_RULES: dict[tuple[str, int], Callable[[Node, int], Rule | None]] = {
    ("MmBackward0", 0): partial(_product, "mat2", False),
    ("MmBackward0", 1): partial(_product, "self", True),
    ("AddmmBackward0", 0): lambda node, slot: _broadcast(node, slot, lambda: node._saved_beta),
    ("AddmmBackward0", 1): partial(_product, "mat2", False),
    ("AddmmBackward0", 2): partial(_product, "mat1", True),
    ("ConvolutionBackward0", 1): _convolution,
    ("ConvolutionBackward0", 2): _per_channel,
    ("EmbeddingBackward0", 0): _embedding,
    ("IndexBackward0", 0): _index,
    ("IndexSelectBackward0", 0): _index_select,
    ("NativeLayerNormBackward0", 1): _layer_norm_gain,
    ("NativeLayerNormBackward0", 2): _broadcast,
    ("NativeGroupNormBackward0", 1): _group_norm_gain,
    ("NativeGroupNormBackward0", 2): _per_channel,
    ("NativeBatchNormBackward0", 1): _batch_norm_gain,
    ("NativeBatchNormBackward0", 2): _per_channel,
    ("CudnnBatchNormBackward0", 1): _batch_norm_gain,
    ("CudnnBatchNormBackward0", 2): _per_channel,
    ("AddBackward0", 0): _broadcast,
    ("AddBackward0", 1): lambda node, slot: _broadcast(node, slot, lambda: node._saved_alpha),
    ("SubBackward0", 0): _broadcast,
    ("SubBackward0", 1): lambda node, slot: _broadcast(node, slot, lambda: -node._saved_alpha),
    ("MulBackward0", 0): lambda node, slot: _broadcast(node, slot, partial(_saved, node, "other")),
    ("MulBackward0", 1): lambda node, slot: _broadcast(node, slot, partial(_saved, node, "self")),
    ("WhereBackward0", 0): lambda node, slot: _broadcast(node, slot, lambda: node._saved_condition),
    ("WhereBackward0", 1): lambda node, slot: _broadcast(
        node, slot, lambda: ~node._saved_condition
    ),
    ("ExpandBackward0", 0): _broadcast,
    ("RepeatBackward0", 0): _broadcast,
}
