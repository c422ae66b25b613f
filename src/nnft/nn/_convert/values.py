"""What the converter knows about a value of the model: which unit of which layer each entry is.

A `Node` is the output of a layer, with the shape (inputs, positions…, channels). A value of the
model is a `Mix` of such units, with fixed coefficients. Reshaping, transposing, slicing and padding
only change the units' numbers, so they need no rules, and each layer checks what it is given.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np

from nnft.adapters.operations import Operation
from nnft.nn._limit.tile import Shape

NodeT = TypeVar("NodeT", bound="Node")
HOLE = -1


class Unconvertible(Exception):
    """A step has no counterpart among the layers, for this cause.

    Attributes:
        op: The step, once it is known.
        parameter: The parameter to blame, if there is one.
        holdable: Whether the step would convert if that parameter were a constant.
        random: Whether the step would vanish in eval mode.
    """

    def __init__(
        self,
        cause: str,
        op: Operation | None = None,
        parameter: str | None = None,
        holdable: bool = False,
        random: bool = False,
    ) -> None:
        self.cause, self.op, self.parameter = cause, op, parameter
        self.holdable, self.random = holdable, random


@dataclass(eq=False, repr=False)
class Node:
    """A signal. Its units are numbered in row-major order."""

    parents: tuple["Node", ...]
    shape: Shape
    op: Operation | None = field(init=False, default=None)
    """A step of the model whose value is this signal, as `seen` says."""
    seen: "Term | None" = field(init=False, default=None)
    _children: dict[Hashable, "Node"] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.dominator: Node | None = reduce(meeting, self.parents) if self.parents else None
        """The last signal that every path to this one passes through."""
        self.depth: int = self.dominator.depth + 1 if self.dominator else 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def positions(self) -> Shape:
        return self.shape[1:-1]

    def numbers(self) -> np.ndarray:
        return np.arange(self.size, dtype=np.int32).reshape(self.shape)

    def known(self, key: Hashable) -> "Node | None":
        return self._children.get(key)

    def child(self, key: Hashable, make: Callable[[], NodeT]) -> NodeT:
        """The same node each time that one step is applied, so that branches share their start."""
        if key not in self._children:
            self._children[key] = make()
        return self._children[key]  # type: ignore[return-value]


def meeting(a: Node, b: Node) -> Node:
    """The last signal that every path to either passes through, or one of the two."""
    while a is not b:
        a, b = (a, b) if a.depth >= b.depth else (b, a)
        assert a.dominator is not None
        a = a.dominator
    return a


WEIGHTS = Node((), ())
"""The source of all entries of all parameters, which `Parameters` numbers."""


class Term(NamedTuple):
    """factor·source[index]. Where the index is `HOLE`, it is zero."""

    source: Node
    index: np.ndarray  # type: ignore[assignment]
    factor: np.ndarray = np.ones(())
    """One number, or one for each entry."""

    @property
    def scale(self) -> float:
        return float(self.factor)

    def on(self, source: Node, factor: float | None = None) -> "Term":
        """The same units of another signal."""
        return Term(source, self.index, self.factor if factor is None else np.asarray(factor))

    def broadcast(self, shape: Shape) -> "Term":
        factor = np.broadcast_to(self.factor, shape) if self.factor.ndim else self.factor
        return Term(self.source, np.broadcast_to(self.index, shape), factor)

    def coordinate(self, axis: int) -> np.ndarray:
        """Each entry's place along one axis of the source."""
        shape = self.source.shape
        return self.index // math.prod(shape[axis % len(shape) + 1 :]) % shape[axis]


class Mix(NamedTuple):
    """A sum of terms and a constant."""

    terms: tuple[Term, ...]
    offset: np.ndarray = np.zeros(())

    @classmethod
    def of(cls, term: Term) -> "Mix":
        return cls((term,))

    @property
    def sources(self) -> list[Node]:
        return list(dict.fromkeys(term.source for term in self.terms))

    @property
    def is_weights(self) -> bool:
        return self.sources == [WEIGHTS]

    @property
    def is_plain(self) -> bool:
        """Whether it is one number times units of one source."""
        term, *others = self.terms
        simple = not (others or self.offset.any() or term.factor.ndim)
        return simple and bool(term.index.min() != HOLE)

    def broadcast(self, shape: Shape) -> "Mix":
        return Mix(tuple(term.broadcast(shape) for term in self.terms), self.offset)

    def times(self, factor: np.ndarray) -> "Mix":
        factor = compact(factor)
        terms = (term._replace(factor=compact(term.factor * factor)) for term in self.terms)
        offset = compact(self.offset * factor) if self.offset.any() else self.offset
        shape = np.broadcast_shapes(self.terms[0].index.shape, factor.shape)
        return Mix(tuple(terms), offset).broadcast(shape)

    def plus(self, offset: np.ndarray) -> "Mix":
        return self._replace(offset=compact(self.offset + compact(offset)))


def compact(array: np.ndarray) -> np.ndarray:
    """Finite floats, and a single one if all are equal. Masks use −∞, which would spread NaN."""
    array = np.asarray(array)
    array = array.flat[0] if (array == array.flat[0]).all() else array
    return np.asarray(np.clip(np.asarray(array, float), -1e30, 1e30))


def rearranged(op: Operation, operands: Sequence[Mix | None]) -> Mix:
    """The result of a move. Operands that are constant are None."""

    def gathered(parts: Sequence[np.ndarray | float]) -> np.ndarray:
        each = zip(parts, op.inputs, strict=True)
        flat = [np.broadcast_to(part, given.value.shape).ravel() for part, given in each]
        return (flat[0] if len(flat) == 1 else np.concatenate(flat))[op.settings["index"]]

    # Terms of one source in different operands never overlap, so they become one.
    columns: dict[tuple[Node, int], dict[int, Term]] = {}
    for number, mix in enumerate(operands):
        for source in mix.sources if mix else ():
            own = (term for term in mix.terms if term.source is source)  # type: ignore[union-attr]
            for slot, term in enumerate(own):
                columns.setdefault((source, slot), {})[number] = term
    terms = []
    for (source, _), column in columns.items():
        parts = [column.get(number) for number in range(len(operands))]
        index = gathered([np.int32(HOLE) if term is None else term.index for term in parts])  # type: ignore[misc]
        factors = [term.factor for term in column.values()]
        if index.size and index.max() != HOLE:
            factor = factors[0]
            if any(each.ndim or each != factor for each in factors):
                factor = gathered([0.0 if term is None else term.factor for term in parts])
                factor = (
                    compact(factor)
                    if np.ptp(factor[index != HOLE])
                    else compact(factor[index != HOLE])
                )
            terms.append(Term(source, index, factor))
    if not terms:
        raise Unconvertible("it keeps nothing of the signal")
    each = zip(operands, op.inputs, strict=True)
    offsets = [given.value if mix is None else mix.offset for mix, given in each]
    offset = compact(gathered(offsets)) if any(map(np.any, offsets)) else np.zeros(())
    return Mix(tuple(terms), offset)


def constant_along(array: np.ndarray, axis: int | tuple[int, ...]) -> bool:
    return not np.ptp(array, axis).any()


def rounded(number: float) -> float:
    """Without the last digits of single precision."""
    return float(f"{number:.6g}")
