"""The batch of a user's model: rows of a file, or random inputs."""

import math

import numpy as np

from nnft import _memory, _seeds
from nnft.errors import InputError
from nnft.tables.reading import Dataset

_RANDOM = "The inputs are random. Real ones, from --data, can give another verdict."


def real_batch(rows: Dataset | None, count: int, shape: tuple[int, ...], seed: int) -> Dataset:
    generator = _seeds.generator(seed)
    if rows is None:
        _check_size(count, shape)
        return Dataset(generator.standard_normal((count, *shape)), "random inputs", [_RANDOM])
    return rows._replace(x=_chosen(rows, count, generator))


def token_batch(rows: Dataset | None, count: int, length: int, limit: int, seed: int) -> Dataset:
    generator = _seeds.generator(seed)
    if rows is None:
        _check_size(count, (length,))
        return Dataset(generator.integers(limit, size=(count, length)), "random tokens", [_RANDOM])
    x = checked_tokens(rows._replace(x=_chosen(rows, count, generator)), length, limit)
    return Dataset(x, rows.name, rows.notes)


def checked_tokens(rows: Dataset, length: int, limit: int) -> np.ndarray:
    """The start of each row, as token numbers."""
    x = rows.x[:, :length]
    if (bad := x[(x % 1 != 0) | (x < 0) | (x >= limit)]).size:
        raise InputError(f"{rows.name} holds {bad[0]:g}, but tokens go from 0 to {limit - 1}.")
    return x.astype(np.int64)


def _chosen(rows: Dataset, count: int, generator: np.random.Generator) -> np.ndarray:
    """Random rows, since files are often sorted by class."""
    return rows.x[generator.permutation(len(rows.x))[:count]]


def _check_size(count: int, shape: tuple[int, ...]) -> None:
    size = 8 * count * math.prod(shape)
    _memory.within_ram(f"A batch of shape {(count, *shape)}", size, "Lower --batch-size")
