"""Inner products of per-example gradients, in whichever of two ways takes fewer operations.

With gradients G = Σₜ uₜ ⊗ vₜ (Novak, Sohl-Dickstein and Schoenholz 2022):

    factored         ⟨G, G′⟩ = Σₜ Σₜ′ ⟨uₜ, u′ₜ′⟩ ⟨vₜ, v′ₜ′⟩
    multiplied out   ⟨G, G′⟩ = Σᵣ ⟨Gᵣ, G′ᵣ⟩, a few rows r at a time, which stay in the cache
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from nnft.models._kernel.torch_models.terms import (
    Lookup,
    Outer,
    Term,
    Whole,
    matrix_shape,
    multiplied_out,
    of_inputs,
    of_outputs,
)

_ELEMENTWISE_COST = 24
"""Of touching one number, in multiplications within a matrix product."""
_STRIPS = 8
"""With so many strips, the upper triangle of a symmetric block takes 9/16 of the work."""
_LEAST_STRIP = 128
"""In places. Thinner matrices multiply slowly."""
_LEAST_FOR_ONEDNN = 2**24
"""Multiplications that repay its setting up for a new shape."""


class Block(NamedTuple):
    """What is asked of two sets of gradients."""

    inputs: tuple[int, int]
    outputs: tuple[int, int]
    apart: bool
    """Whether each pair of outputs is wanted, or the sum over equal ones."""
    symmetric: bool
    """Whether the sets are the same. Only the upper triangle is then filled."""
    at_once: int
    """How many numbers a temporary array may hold."""

    @property
    def output_pairs(self) -> int:
        return math.prod(self.outputs) if self.apart else self.outputs[0]


def add_products(
    total: Tensor, left: list[Term], right: list[Term], shape: Sequence[int], block: Block
) -> None:
    """Add one parameter's share to `total`: (outputs, P1, outputs, P2), or (1, P1, 1, P2)."""
    if _factored_cost(left, right, block) < _multiplied_cost(left, right, shape, block):
        for one, other in product(left, right):
            _add_factored(total, one, other, block)
    else:
        _add_multiplied(total, left, right, shape, block)


def operations(left: list[Term], right: list[Term], shape: Sequence[int], block: Block) -> float:
    """About how many floating-point operations `add_products` takes."""
    return 2 * min(_factored_cost(left, right, block), _multiplied_cost(left, right, shape, block))


def _factored_cost(left: list[Term], right: list[Term], block: Block) -> float:
    if any(isinstance(term, Whole) for term in (*left, *right)):
        return math.inf
    cost = 0
    for one, other in product(left, right):
        each_pair = _ELEMENTWISE_COST * block.output_pairs
        for mine, theirs in zip(one, other, strict=True):
            length = mine.shape[-1] if mine.ndim == theirs.ndim == 4 else _ELEMENTWISE_COST
            each_pair += length * (1 if len(mine) == len(theirs) == 1 else block.output_pairs)
        cost += each_pair * one[0].shape[2] * other[0].shape[2]
    return cost * math.prod(block.inputs) * (0.6 if block.symmetric else 1)


def _multiplied_cost(
    left: list[Term], right: list[Term], shape: Sequence[int], block: Block
) -> float:
    rows, columns = matrix_shape(shape)
    each_entry = math.prod(block.inputs) * block.output_pairs
    for side, terms in enumerate([left] if block.symmetric else [left, right]):
        places = sum(term.left.shape[2] for term in terms if isinstance(term, Outer))
        each_entry += (places + _ELEMENTWISE_COST) * block.inputs[side] * block.outputs[side]
    common = _common_rows(left, right)
    return each_entry * columns * (rows if common is None else len(common))


def _common_rows(left: list[Term], right: list[Term]) -> Tensor | None:
    """The rows where both gradients may be other than zero, sorted, or None for all rows."""
    used = [
        torch.cat([term[0].flatten() for term in terms]).unique()
        for terms in (left, right)
        if all(isinstance(term, Lookup) for term in terms)
    ]
    return used[0][torch.isin(used[0], used[-1])] if used else None


def _add_multiplied(
    total: Tensor, left: list[Term], right: list[Term], shape: Sequence[int], block: Block
) -> None:
    (count, columns), common = matrix_shape(shape), _common_rows(left, right)
    count = count if common is None else len(common)
    each_row = columns * max(block.inputs) * (max(block.outputs) if block.apart else 1)
    step = max(1, block.at_once // each_row)
    flat = total.view(math.prod(total.shape[:2]), -1)
    for outputs in _output_slices(block):
        one, other = ([of_outputs(term, outputs) for term in terms] for terms in (left, right))
        for start in range(0, count, step):
            span = slice(start, min(start + step, count))
            rows = span if common is None else common[span]
            mine = multiplied_out(one, rows).reshape(flat.shape[0], -1)
            theirs = mine if block.symmetric else multiplied_out(other, rows)
            flat += _row_products(mine, theirs.reshape(flat.shape[1], -1))


def _output_slices(block: Block) -> list[slice]:
    return [slice(None)] if block.apart else [slice(n, n + 1) for n in range(block.outputs[0])]


def _add_factored(total: Tensor, left: Term, right: Term, block: Block) -> None:
    (height, width), places = block.inputs, left[0].shape[2]
    each_pair = places * right[0].shape[2] * (block.output_pairs if block.apart else 1)
    step = max(1, math.isqrt(block.at_once // each_pair))
    if block.symmetric:
        step = min(step, max(height // _STRIPS, math.ceil(_LEAST_STRIP / places)))
    across = max(1, block.at_once // (each_pair * step))
    for top in range(0, height, step):
        for start in range(top if block.symmetric else 0, width, across):
            rows, columns = slice(top, top + step), slice(start, start + across)
            found = _factored(of_inputs(left, rows), of_inputs(right, columns), block)
            total[:, rows, :, columns] += found


def _factored(left: Term, right: Term, block: Block) -> Tensor:
    """A factor that no output changes, such as a layer's input, is multiplied only once."""
    pairs = list(zip(left, right, strict=True))
    fixed = [_overlaps(*pair) if len(pair[0]) == len(pair[1]) == 1 else None for pair in pairs]
    found = None
    for outputs in _output_slices(block):
        parts = zip(fixed, of_outputs(left, outputs), of_outputs(right, outputs), strict=True)
        u, v = (_overlaps(one, other) if known is None else known for known, one, other in parts)
        found = u * v if found is None else found.addcmul_(u, v)
    assert found is not None
    return found.sum(5).sum(2)


def _overlaps(one: Tensor, other: Tensor) -> Tensor:
    """⟨uₜ, u′ₜ′⟩, with (outputs, inputs, places) of each side. Three axes hold one-hot indices."""
    if one.ndim == other.ndim == 3:
        return one[..., None, None, None] == other
    if other.ndim == 3:
        return one[..., other]
    if one.ndim == 3:
        return other[..., one].permute(3, 4, 5, 0, 1, 2)
    found = _row_products(one.flatten(0, 2), other.flatten(0, 2))
    return found.view(*one.shape[:3], *other.shape[:3])


def _row_products(one: Tensor, other: Tensor) -> Tensor:
    """one·otherᵀ. On AMD's processors oneDNN takes it over twice as fast as the usual MKL."""
    large = one.numel() * len(other) >= _LEAST_FOR_ONEDNN
    if large and one.is_cpu and one.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        operands = one.contiguous(), other.contiguous()
        return torch.ops.mkldnn._linear_pointwise(*operands, None, "none", [], "")
    return one @ other.T
