"""The model's parameters: their sizes go into the layers, and their values into the proof."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnft.adapters.operations import Operation
from nnft.nn._convert.structure import structure_in, typical_sizes
from nnft.nn._convert.values import WEIGHTS, Term, Unconvertible

_NEGLIGIBLE_OFFSET = 0.005  # of sigma_w, which moves a kernel by about 1%
_TELLING_ENTRIES, _ENOUGH_FOR_TAILS = 16, 144
_COPIED = (
    "it is a copy of {}, and layers here are drawn independently. Initialise each layer on its "
    "own, which torch.nn.TransformerEncoder does not"
)
_KEEP_SCALE = "If the model is trained, trained=True keeps only the size of each parameter"


class Entries(NamedTuple):
    """Some entries of the parameters, as one layer uses them."""

    name: str
    actual: np.ndarray
    probe: np.ndarray
    """Their values in the pass that was read, where no parameter is constant."""

    @property
    def size(self) -> float:
        """The root mean square."""
        flat = self.actual.ravel("K")
        return math.sqrt(np.einsum("i,i", flat, flat, dtype=float) / flat.size)

    @property
    def is_constant(self) -> bool:
        return not np.ptp(self.actual)

    @property
    def is_uniform(self) -> bool:
        """Whether none is beyond 2σ, as 5% of Gaussian draws are. Uniform ones end at √3·σ."""
        return self.actual.size >= _ENOUGH_FOR_TAILS and abs(self.actual).max() < 2 * self.size

    @property
    def has_mean(self) -> bool:
        """Whether they are one number other than zero, or their mean is six errors from zero."""
        count = self.actual.size
        if count > 1 and self.is_constant:
            return bool(self.actual.any())
        return bool(abs(self.actual.mean(dtype=float)) * math.sqrt(count) > 6 * self.size)


class Parameters:
    """All entries of all parameters, numbered in one sequence."""

    def __init__(self, ops: Sequence[Operation], read: Callable[[str], np.ndarray]) -> None:
        self._ops, self._read = list(ops), read
        self._starts = np.cumsum([0, *(op.value.size for op in ops)])

    def term(self, op: Operation) -> Term:
        start = self._starts[self._ops.index(op)]
        numbers = np.arange(start, start + op.value.size, dtype=np.int32)
        return Term(WEIGHTS, numbers.reshape(op.value.shape))

    def name(self, index: np.ndarray) -> str:
        return self._ops[self._owner(index.flat[0])].name

    def entries(self, index: np.ndarray) -> Entries:
        actual, probe = np.empty((2, *index.shape), np.result_type(self._ops[0].value, np.float32))
        for op, where, local in self.parts(index):
            actual[where], probe[where] = (
                self._read(op.name).ravel()[local],
                op.value.ravel()[local],
            )
        return Entries(self.name(index), actual, probe)

    def parts(self, index: np.ndarray) -> Iterator[tuple[Operation, object, np.ndarray]]:
        """Each parameter among these entries, where it lies in `index`, and its own numbers."""
        first, last = self._owner(index.min()), self._owner(index.max())
        for number in range(first, last + 1):
            start, stop = self._starts[number : number + 2].tolist()
            where = ... if first == last else (start <= index) & (index < stop)
            yield self._ops[number], where, index[where] - start

    def _owner(self, entry: int) -> int:
        return int(np.searchsorted(self._starts, entry, "right")) - 1


class Supply:
    """Hands each entry to one layer only, since all layers draw their weights independently."""

    def __init__(self, parameters: Parameters, parameterization: str, trained: bool) -> None:
        self.parameters, self.parameterization, self.trained = parameters, parameterization, trained
        self._taken: dict[Operation, np.ndarray] = {}
        self._names: dict[bytes, str] = {}

    def take(self, index: np.ndarray) -> Entries:
        for op, _, local in self.parameters.parts(index):
            taken = self._taken.setdefault(op, np.zeros(op.value.size, bool))
            before = np.count_nonzero(taken)
            taken[local] = True
            if np.count_nonzero(taken) != before + local.size:
                raise Unconvertible("it is applied more than once", parameter=op.name)
        return self.parameters.entries(index)

    def centred(self, index: np.ndarray) -> Entries:
        """Entries that are to be drawn from a Gaussian about zero."""
        entries = self.take(index)
        self.require(
            not entries.has_mean, entries, "its entries have a mean, so they are no centred draw"
        )
        if self.trained or entries.actual.size < _TELLING_ENTRIES or entries.is_constant:
            return entries
        if entries.actual.ndim > 1 and (cause := structure_in(entries.actual)):
            self.require(False, entries, f"{cause}, and layers here have independent entries")
        # The first entries tell a copy at any precision, and the sizes one that is transposed.
        for mark in entries.actual.flat[:_TELLING_ENTRIES], typical_sizes(entries.actual):
            if len(np.unique(mark)) > _TELLING_ENTRIES / 2:
                twin = self._names.get(mark.tobytes())
                other = "another part of itself" if twin == entries.name else f"`{twin}`"
                self.require(twin is None, entries, _COPIED.format(other))
                self._names[mark.tobytes()] = entries.name
        return entries

    def bias(self, index: np.ndarray, sigma_w: float, last: bool = False) -> Entries:
        """The same for a bias. In the `last` layer, a mean changes only the second moment."""
        entries = self.take(index)
        mean = entries.actual.mean()
        offset = abs(mean) > _NEGLIGIBLE_OFFSET * sigma_w and entries.has_mean
        cause = f"it has a mean of {mean:.2g}, and biases here are centred"
        self.require(last or not offset, entries, cause)
        return entries

    def require(self, as_drawn: bool, entries: Entries, cause: str) -> None:
        if not (as_drawn or self.trained):
            raise Unconvertible(f"{cause}. {_KEEP_SCALE}", parameter=entries.name)
