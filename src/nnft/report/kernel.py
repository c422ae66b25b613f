"""What `nnft kernel` says about its result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnft import nn
from nnft._display import Facts, Part
from nnft.report._page import RESULT_VERSION, Page, Paged, Picture, drawn, strict_json
from nnft.sampling import Estimate

_MOST_ROWS_LISTED, _MOST_ROWS_DRAWN = 100, 1000
_SLAB_ENTRIES = 2**18  # 2 MB, which stays in the cache while it is read three times


class _Extent(NamedTuple):
    """The range and the mean of a kernel's entries."""

    min: float
    mean: float
    max: float


def _extent(matrix: np.ndarray) -> _Extent:
    """In one pass, since the matrix may be a file larger than RAM."""
    slabs = np.array_split(matrix, min(len(matrix), 1 + matrix.size // _SLAB_ENTRIES))
    lows, sums, highs = np.transpose(
        [(slab.min(), slab.sum(dtype=float), slab.max()) for slab in slabs]
    )
    return _Extent(lows.min(), sums.sum() / matrix.size, highs.max())


def _values(kernel: np.ndarray | Estimate) -> np.ndarray:
    return kernel.value if isinstance(kernel, Estimate) else kernel


def _corner(kernel: np.ndarray) -> np.ndarray:
    """The part that a figure shows: the first inputs, at the output's first position."""
    corner = np.asarray(kernel[:_MOST_ROWS_DRAWN, :_MOST_ROWS_DRAWN])
    while corner.ndim > 2:
        corner = corner[..., 0]
    return corner


@dataclass(repr=False)
class KernelReport(Paged):
    """Kernels as arrays or as `Estimate`s, and the files that hold them."""

    kernel: nn.Kernel
    source: str
    files: Sequence[str] = ()
    notes: Sequence[str] = field(default_factory=list)

    @cached_property
    def _kinds(self) -> dict[str, np.ndarray | Estimate]:
        """The kernels that were asked for, by the names "nngp" and "ntk"."""
        return {kind: found for kind, found in self.kernel._asdict().items() if found is not None}

    @cached_property
    def _extents(self) -> dict[str, _Extent]:
        return {kind: _extent(_values(found)) for kind, found in self._kinds.items()}

    @property
    def _shape(self) -> tuple[int, ...]:
        return next(iter(self._kinds.values())).shape

    def _headline(self) -> str:
        sampled = any(isinstance(found, Estimate) for found in self._kinds.values())
        names = " and ".join(map(str.upper, self._kinds))
        shape = " × ".join(map(str, self._shape))
        return f"{'Sampled' if sampled else 'Infinite-width'} {names} of {self.source}, {shape}"

    def _in_words(self, kind: str) -> str:
        found, extent = self._kinds[kind], self._extents[kind]
        text = f"from {extent.min:.6g} to {extent.max:.6g}, mean {extent.mean:.6g}"
        if isinstance(found, Estimate):
            text += f"; errors up to {found.error.max():.2g}, from {found.samples:,} networks"
        return text

    def _record(self, kind: str) -> dict[str, object]:
        found, record = self._kinds[kind], self._extents[kind]._asdict()
        if isinstance(found, Estimate):
            record |= {"largest_error": found.error.max(), "samples": found.samples}
        small = np.prod(self._shape) <= _MOST_ROWS_LISTED**2
        return record | {"matrix": found if small else None}

    def _facts(self) -> list[tuple[str, str]]:
        return [
            *((kind.upper(), self._in_words(kind)) for kind in self._kinds),
            ("Saved", ", ".join(self.files) or "nowhere; add --save K.npy"),
            *(("Note", note) for note in self.notes),
        ]

    def _parts(self) -> list[Part]:
        return [self._headline(), Facts(self._facts())]

    def to_dict(self) -> dict[str, Any]:
        """The entries themselves are included up to 10,000 of them."""
        return strict_json(
            {
                "version": RESULT_VERSION,
                **{kind: self._record(kind) for kind in self._kinds},
                "shape": self._shape,
                "source": self.source,
                "files": self.files,
                "notes": self.notes,
            }
        )

    def page(self) -> Page:
        from nnft import plot

        reading = "Left: the entries. Right: gradient descent learns the leading directions first."
        if max(self._shape[:2]) > _MOST_ROWS_DRAWN:
            reading += f" Both use the first {_MOST_ROWS_DRAWN:,} inputs."
        if len(self._shape) > 2:
            reading += " Both use the output's first position."
        pictures = []
        for kind, found in self._kinds.items():
            matrix = _corner(_values(found))
            image = drawn(plot.kernel_spectrum, matrix, kind.upper())
            pictures.append(Picture(f"The {kind.upper()}", reading, image))
        return Page("nnft kernel", self._headline(), facts=self._facts(), pictures=pictures)
