"""Per-example gradients of one parameter, as sums of terms that need not be multiplied out.

A parameter is read as a matrix: its first axis by all the others. Every array has the axes
(outputs, inputs, …), and one that is the same for all outputs has a first axis of length 1.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Whole(NamedTuple):
    """The gradient itself."""

    values: Tensor
    """(outputs, inputs, rows, columns)"""


class Outer(NamedTuple):
    """Σₜ left[t] ⊗ right[t], over the places t where the parameter is applied."""

    left: Tensor
    """(outputs, inputs, places, rows)"""
    right: Tensor
    """(outputs, inputs, places, columns)"""


class Lookup(NamedTuple):
    """An `Outer` whose left factors are one-hot: `right[t]` is added to the row `left[t]`."""

    left: Tensor
    """(1, inputs, places)"""
    right: Tensor


Term = Whole | Outer | Lookup
Gradients = dict[str, list[Term]]
"""By the name of the parameter. One that is missing has no gradient."""


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def widened(tensor: Tensor) -> Tensor:
    """Sums of products would overflow in half precision, or keep three digits."""
    return tensor if tensor.element_size() >= 4 else tensor.float()


def multiplied_out(terms: Iterable[Term], rows: slice | Tensor) -> Tensor:
    """These rows of the sum, as (outputs, inputs, rows, columns). A tensor of rows is sorted."""
    first, *others = (_rows_of(term, rows) for term in terms)
    return sum(others, first)


def _rows_of(term: Term, rows: slice | Tensor) -> Tensor:
    if isinstance(term, Whole):
        return term.values[:, :, rows]
    if isinstance(term, Outer):
        return term.left[..., rows].mT @ term.right
    indices = term.left[0].contiguous()
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=indices.device)
    inputs, places = torch.isin(indices, rows).nonzero(as_tuple=True)
    targets = inputs * len(rows) + torch.searchsorted(rows, indices[inputs, places])
    outputs, count, _, columns = term.right.shape
    found = term.right.new_zeros(outputs, count * len(rows), columns)
    return found.index_add_(1, targets, term.right[:, inputs, places]).unflatten(1, (count, -1))


def of_outputs(term: Term, outputs: slice) -> Term:
    return type(term)(*(part if len(part) == 1 else part[outputs] for part in term))


def of_inputs(term: Term, inputs: slice) -> Term:
    return type(term)(*(part[:, inputs] for part in term))


def merged(terms: Iterable[Term], shape: Sequence[int]) -> list[Term]:
    """The same sum in the fewest terms, multiplied out if that takes less memory."""
    alike: dict[tuple, list[Term]] = {}
    for term in terms:
        alike.setdefault(_form(term), []).append(term)
    found = [_sum_of_alike(group) for group in alike.values()]
    outputs, inputs = max(part.shape[:2] for term in found for part in term)
    whole = outputs * inputs * math.prod(shape)
    if whole <= sum(part.numel() for term in found for part in term):
        return [Whole(multiplied_out(found, slice(0, matrix_shape(shape)[0])))]
    return found


def _form(term: Term) -> tuple:
    return type(term), *(len(part) for part in term)


def _sum_of_alike(terms: list[Term]) -> Term:
    if len(terms) == 1:
        return terms[0]
    if isinstance(terms[0], Whole):
        return Whole(sum(term[0] for term in terms))
    return type(terms[0])(*(torch.cat(parts, 2) for parts in zip(*terms, strict=True)))


def joined(chunks: list[Gradients], sizes: Sequence[int]) -> Gradients:
    """The gradients of several chunks of inputs as one, padded with zeros. It empties `chunks`."""
    if len(chunks) == 1:
        return chunks[0]
    found: Gradients = {}
    for name in dict.fromkeys(name for chunk in chunks for name in chunk):
        alike: dict[tuple, dict[int, Term]] = {}
        for number, chunk in enumerate(chunks):
            for term in chunk.pop(name, ()):
                alike.setdefault(_form(term), {})[sum(sizes[:number])] = term
        found[name] = [_side_by_side(terms, sum(sizes)) for terms in alike.values()]
    return found


def _side_by_side(terms: dict[int, Term], inputs: int) -> Term:
    """Terms of one form, each by the number of its first input."""
    longest = max(terms.values(), key=lambda term: term[0].shape[2])
    parts = [part.new_zeros(len(part), inputs, *part.shape[2:]) for part in longest]
    for start, term in terms.items():
        for target, part in zip(parts, term, strict=True):
            target[:, start : start + part.shape[1], : part.shape[2]] = part
    return type(longest)(*parts)


def size_in_bytes(gradients: Gradients) -> int:
    return sum(part.nbytes for terms in gradients.values() for term in terms for part in term)
