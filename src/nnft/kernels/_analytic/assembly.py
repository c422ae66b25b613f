"""A large matrix put together from blocks."""

import math
import threading
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from nnft import _checks, nn, sampling
from nnft._files import PathLike
from nnft.jobs.checkpoints.checkpoint import Section
from nnft.jobs.scope import section
from nnft.kernels._analytic.resident import ResidentMatrix, mirror_axes
from nnft.kernels._analytic.storage import InFile, InMemory, storage

KINDS = {"nngp": ("nngp",), "ntk": ("ntk",), "both": ("nngp", "ntk")}
Summarise = Callable[[bool, int], PyTree]
Combine = Callable[[PyTree, PyTree, tuple[int, int], bool], np.ndarray | jax.Array]
Place = tuple[slice, slice]


class Blocks(NamedTuple):
    """How a job is cut up."""

    size: int
    """Inputs along each side of a block."""
    workers: int
    kept: int
    """How many blocks of inputs may stay summarised at a time."""
    resident: bool = False
    """Whether the matrix is put together on an accelerator."""


def kinds_of(kind: str) -> tuple[str, ...]:
    return KINDS[_checks.choice("kind", kind, KINDS)]


def as_kernel(kinds: tuple[str, ...], matrices: Iterable[object]) -> nn.Kernel:
    return nn.Kernel(None, None)._replace(**dict(zip(kinds, matrices, strict=True)))


def padded_rows(inputs: PyTree, start: int, size: int) -> PyTree:
    """`size` rows of each array from `start` on, repeated as needed to make up that number."""

    def cut(array: np.ndarray) -> np.ndarray:
        part = array[start : start + size]
        return part if len(part) == size else np.resize(part, (size, *part.shape[1:]))

    return jax.tree.map(cut, inputs)


class Matrix(NamedTuple):
    """What is to be assembled."""

    shape: tuple[int, ...]
    """(kinds, P1, P2, axes of the first input…, axes of the second…)."""
    dtype: np.dtype
    symmetric: bool
    summarise: Summarise
    """`summarise(of_rows, start)` prepares a block of inputs."""
    combine: Combine
    """`combine(left, right, extent, diagonal)` gives at least `extent` entries of a block. On the
    diagonal only its upper triangle is read."""


class _Calculator:
    """Gives one block. Each process that it is sent to keeps its own recent summaries."""

    def __init__(self, matrix: Matrix, kept: int) -> None:
        self._matrix, self._kept = matrix, kept
        self._locks: dict[tuple[bool, int], threading.Lock] = {}
        self._cached = lru_cache(maxsize=kept)(matrix.summarise)

    def __reduce__(self) -> tuple[type, tuple[Matrix, int]]:
        return type(self), (self._matrix, self._kept)

    def _summary(self, of_rows: bool, start: int) -> PyTree:
        with self._locks.setdefault((of_rows, start), threading.Lock()):  # calculate it once
            return self._cached(of_rows, start)

    def __call__(self, place: Place | None) -> tuple[Place, np.ndarray] | None:
        if place is None:
            return None
        height, width = (side.stop - side.start for side in place)
        return place, np.asarray(self.padded_block(place))[:, :height, :width]

    def padded_block(self, place: Place) -> np.ndarray | jax.Array:
        (rows, columns), symmetric = place, self._matrix.symmetric
        right, left = self._summary(symmetric, columns.start), self._summary(True, rows.start)
        height, width = rows.stop - rows.start, columns.stop - columns.start
        return self._matrix.combine(left, right, (height, width), symmetric and rows == columns)


class _Order(NamedTuple):
    """The columns go in panels, whose summaries all stay in memory while the rows pass by."""

    matrix: Matrix
    size: int
    panel: int

    @property
    def chunks(self) -> int:
        down, across = (math.ceil(side / self.size) for side in self.matrix.shape[1:3])
        return math.ceil(across / self.panel) * down * self.panel

    def place(self, chunk: int) -> Place | None:
        """The block of a chunk, or None if it is beyond the edge, or a mirror image."""
        size, (rows, columns) = self.size, self.matrix.shape[1:3]
        strip, within_panel = divmod(chunk, self.panel)
        panel, row = divmod(strip, math.ceil(rows / size))
        i, j = row * size, (panel * self.panel + within_panel) * size
        if j >= columns or (self.matrix.symmetric and j < i):
            return None
        return slice(i, min(i + size, rows)), slice(j, min(j + size, columns))


def assemble(matrix: Matrix, blocks: Blocks, out: PathLike | None, work: object) -> np.ndarray:
    """The whole matrix. `work` holds the values that define it, for a checkpoint."""
    record, across = section("kernel", work), math.ceil(matrix.shape[2] / blocks.size)
    panel = min(across, max(1, blocks.kept - 2 * blocks.workers + 1))
    if blocks.resident and max(matrix.shape[1:3]) > blocks.size:
        return _assemble_on_device(matrix, blocks, _Order(matrix, blocks.size, panel))
    state = {"size": blocks.size, "panel": panel, "chunks": 0, "seal": 0}
    with storage(matrix.shape, matrix.dtype, out, record) as store:
        if record.kept:
            state = _resumed(matrix, store, record, state)
        order, first = _Order(matrix, state["size"], state["panel"]), state["chunks"]

        def put(found: tuple[Place, np.ndarray] | None) -> int:
            if found is None:
                return 0
            _write(result := store.view(), *found, matrix.symmetric)
            return _checksum(result, found[0], matrix.symmetric) if record.kept else 0

        checksums = sampling.run(
            _Calculator(matrix, blocks.kept),
            order.chunks - first,
            "Kernel",
            item=lambda chunk: order.place(first + chunk),
            then=put,
            most_workers=blocks.workers,
        )
        for checksum in checksums:
            state = state | {"chunks": state["chunks"] + 1, "seal": state["seal"] + checksum}
            with record.changing(save=state["chunks"] == order.chunks):
                record.state.update(state)
        return store.finish()


def _assemble_on_device(matrix: Matrix, blocks: Blocks, order: _Order) -> np.ndarray:
    result = InMemory(matrix.shape, matrix.dtype).view()
    resident = ResidentMatrix(matrix.shape, matrix.dtype, blocks.size)
    places = [place for place in map(order.place, range(order.chunks)) if place is not None]
    found = sampling.run(
        _Calculator(matrix, blocks.kept).padded_block,
        len(places),
        "Kernel",
        item=places.__getitem__,
        most_workers=blocks.workers,
    )
    for (rows, columns), block in zip(places, found, strict=True):
        resident.write(block, rows.start, columns.start, matrix.symmetric)
    resident.fetch_into(result)
    return result


def _write(result: np.ndarray, place: Place, block: np.ndarray, symmetric: bool) -> None:
    (rows, columns), inner = place, result.ndim - 3
    if symmetric:
        result[:, columns, rows] = block.transpose(mirror_axes(result.ndim))
    upper = np.array(True)
    if symmetric and rows == columns:
        upper = ~np.tri(block.shape[1], k=-1, dtype=bool)[..., *[None] * inner]
    np.copyto(result[:, rows, columns], block, where=upper)


def _checksum(result: np.ndarray, place: Place | None, symmetric: bool) -> int:
    """A checksum of what one chunk wrote. Checkpoints keep the sum of these, as "seal"."""
    if place is None:
        return 0
    checksum = place[0].start
    for rows, columns in [place, place[::-1]] if symmetric else [place]:
        checksum = zlib.crc32(np.ascontiguousarray(result[:, rows, columns]).data, checksum)
    return checksum


def _resumed(
    matrix: Matrix, file: InFile, record: Section, fresh: dict[str, Any]
) -> dict[str, Any]:
    """The state to go on from, once the blocks in the file have been checked against it."""
    state = record.state or fresh
    if state["size"] > fresh["size"]:  # a smaller block is the corner of one of this size
        cause = "has blocks for another kind of device, or another `memory`"
        raise record.refusal(cause, "Continue it as it was begun")
    order = _Order(matrix, state["size"], state["panel"])
    if (
        state["chunks"] == order.chunks
        and file.out
        and file.out.exists()
        and not file.path.exists()
    ):
        file.path = file.out
    if not (state["chunks"] and file.path.exists()):
        with record.changing(save=bool(record.state)):
            record.state.clear()
        file.create()
        return fresh | {"tag": file.tag}

    def checksum(chunk: int) -> int:
        return _checksum(file.view("r"), order.place(chunk), matrix.symmetric)

    checksums = sampling.run(checksum, state["chunks"], "Checking blocks", local=True)
    if not file.is_whole() or sum(checksums) != state["seal"]:
        cause = f"does not match its matrix in {file.path}, which is damaged or was changed"
        raise record.refusal(cause, "Delete that matrix to start again")
    return dict(state)
