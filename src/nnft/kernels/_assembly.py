"""A large matrix put together from blocks, in memory or in a file."""

import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from nnft import _checks, nn, sampling
from nnft.errors import InputError, TooLargeError

KINDS = {"nngp": ("nngp",), "ntk": ("ntk",), "both": ("nngp", "ntk")}
PathLike = str | os.PathLike[str]


class Blocks(NamedTuple):
    """How a job is cut up."""

    size: int
    """Inputs along each side of a block."""
    workers: int
    kept: int
    """How many blocks of inputs may stay summarised at a time."""


def kinds_of(kind: str) -> tuple[str, ...]:
    return KINDS[_checks.choice("kind", kind, KINDS)]


def as_kernel(kinds: tuple[str, ...], matrices: Any) -> nn.Kernel:
    return nn.Kernel(None, None)._replace(**dict(zip(kinds, matrices, strict=True)))


def padded_rows(inputs: Any, start: int, size: int) -> Any:
    """`size` rows of each array from `start` on, repeated as needed to make up that number."""

    def cut(array: np.ndarray) -> np.ndarray:
        part = array[start : start + size]
        return part if len(part) == size else np.resize(part, (size, *part.shape[1:]))

    return jax.tree.map(cut, inputs)


@contextmanager
def storage(shape: tuple[int, ...], dtype: np.dtype, out: PathLike | None) -> Iterator[np.ndarray]:
    """An array of this shape, whose first axis is over kinds. A file appears only when whole."""
    size = math.prod(shape) * dtype.itemsize
    what = f"A result of shape {shape[shape[0] == 1 :]}"
    if out is None:
        remedy = "Write it to a file with out='K.npy', ask for one `kind`, or use fewer inputs"
        _checks.within_ram(what, size, remedy)
        yield np.empty(shape, dtype)
        return
    path = Path(out)
    if path.suffix != ".npy":
        raise InputError(f"The kernel is saved for NumPy, so {path.name!r} must end in .npy.")
    partial = path.with_name(f".nnft-{os.getpid()}-{threading.get_ident()}.part")
    try:
        # A full disk would otherwise kill the process, at a write to the mapped file.
        if size > (free := shutil.disk_usage(path.parent).free):
            raise TooLargeError(
                f"{what} needs {_checks.format_bytes(size)}, but the disk of {path} has "
                f"{_checks.format_bytes(free)} free."
            )
        mapped = np.lib.format.open_memmap(partial, "w+", dtype, shape[shape[0] == 1 :])
        yield mapped.reshape(shape)
        mapped.flush()
        partial.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def assemble(
    result: np.ndarray,
    blocks: Blocks,
    symmetric: bool,
    summarise: Callable[[bool, int], Any],
    combine: Callable[[Any, Any, tuple[int, int], bool], np.ndarray],
) -> None:
    """Fill `result`, of shape (kinds, P1, P2, axes of the first input…, axes of the second…).

    `summarise(of_rows, start)` prepares a block of inputs. `combine(left, right, extent, diagonal)`
    gives at least `extent` entries of a block; on the diagonal only its upper triangle is read.
    """
    size, (_, rows, columns, *inner) = blocks.size, result.shape
    down, across = math.ceil(rows / size), math.ceil(columns / size)
    inner_axes = np.roll(np.arange(3, result.ndim), len(inner) // 2)
    summary = _shared(summarise, blocks.kept)
    # The columns go in panels whose summaries all stay in memory while the rows pass by.
    panel = min(across, max(1, blocks.kept - 2 * blocks.workers + 1))

    def job(chunk: int) -> None:
        (first, i), offset = divmod(chunk // panel, down), chunk % panel
        i, j = i * size, (first * panel + offset) * size
        if j >= columns or (symmetric and j < i):
            return
        height, width, diagonal = min(size, rows - i), min(size, columns - j), symmetric and i == j
        right, left = summary(symmetric, j), summary(True, i)
        block = combine(left, right, (height, width), diagonal)[:, :height, :width]
        mirror = block.transpose(0, 2, 1, *inner_axes)
        if symmetric:
            result[:, j : j + width, i : i + height] = mirror
        upper = ~np.tri(height, k=-1, dtype=bool)[..., *[None] * len(inner)] if diagonal else True
        np.copyto(result[:, i : i + height, j : j + width], block, where=upper)

    chunks = math.ceil(across / panel) * down * panel
    for _ in sampling.run(job, chunks, "Kernel", most_workers=blocks.workers):
        pass


def _shared(summarise: Callable[[bool, int], Any], kept: int) -> Callable[[bool, int], Any]:
    """`summarise` with a cache, in which one thread waits for what another is calculating."""
    locks: dict[tuple[bool, int], threading.Lock] = {}
    cached = lru_cache(maxsize=kept)(summarise)

    def summary(of_rows: bool, start: int) -> Any:
        with locks.setdefault((of_rows, start), threading.Lock()):
            return cached(of_rows, start)

    return summary
