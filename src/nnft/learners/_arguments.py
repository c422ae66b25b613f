"""Checks of labels, matrices, noise levels and counts, and the seeded noise of the labels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, _memory, _seeds
from nnft.errors import InputError

HIGHEST_ORDER = 32
MOST_SAMPLES = 10**6
MOST_STEPS = 10**8
PURE_CALL = "`learner.f`, which is a pure function of the labels"
_NOISE_STREAM = 0x6E6E6674  # "nnft" in ASCII
LARGEST = 1e50  # so that fourth powers, as in the error of a variance, stay finite


def finite_copy(name: str, value: ArrayLike, largest: float = math.inf) -> np.ndarray:
    """A copy, which later edits of the caller's array do not reach."""
    _checks.concrete(name, value, PURE_CALL)
    array = _checks.snapshot(name, _checks.array(name, value, -largest, largest))
    if not array.size:
        raise InputError(f"`{name}` is empty. Give at least one number.")
    return array


def vector(name: str, value: ArrayLike, size: int | None = None) -> np.ndarray:
    """One number for each label. Several labels for each input are read row by row."""
    array = finite_copy(name, value, LARGEST)
    if size is not None and array.ndim == 0:
        return np.full(size, array)
    if size not in (None, array.size):
        raise InputError(f"`{name}` has {array.size:,} entries, but there are {size:,} labels.")
    return array.ravel()


def square(name: str, value: ArrayLike, size: int | None = None) -> Float[np.ndarray, "N N"]:
    """A square matrix, of this size if one is given."""
    array = finite_copy(name, value, LARGEST)
    if array.ndim != 2 or array.shape != (size or len(array),) * 2:
        wanted = f"{size} × {size}" if size else "square"
        raise InputError(f"`{name}` must be a {wanted} matrix, but has shape {array.shape}.")
    return array


def features(name: str, value: ArrayLike) -> np.ndarray:
    """Training inputs, one in each row."""
    return finite_copy(name, _checks.inputs(name, value), LARGEST)


def indices(name: str, value: ArrayLike, size: int) -> np.ndarray:
    """Positions among `size` things. A Boolean mask is refused: it would read as 0s and 1s."""
    array = np.atleast_1d(finite_copy(name, value))
    mask = np.asarray(value).dtype == bool
    if mask or (array % 1).any() or array.min() < 0 or array.max() >= size:
        raise InputError(f"`{name}` must list whole numbers from 0 to {size - 1:,}.")
    return array.astype(np.intp)


def listed(name: str, value: Any) -> list[Any]:
    """A list, tuple or array with something in it."""
    sized = isinstance(value, Sequence) or len(getattr(value, "shape", ())) > 0
    if isinstance(value, str) or not sized or not len(value):
        raise InputError(f"`{name}` must be a list with at least one entry.")
    return list(value)


def positive(name: str, value: object) -> float:
    return _checks.real(name, value, 1 / LARGEST, LARGEST)


def order(value: object, low: int = 1) -> int:
    return _checks.integer("order", value, low, HIGHEST_ORDER)


def count(value: object, numbers_each: int = 1, name: str = "samples", low: int = 2) -> int:
    """A number of draws, if they and their results fit in memory."""
    found = _checks.integer(name, value, low, MOST_SAMPLES)
    size = 32 * found * numbers_each
    _memory.within_ram(f"A run with {found:,} {name}", size, f"Use fewer `{name}`")
    return found


def normals(samples: int, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Shape (samples, *shape). More samples begin with the same ones, so a run can be extended."""
    # A stream of their own: labels made with default_rng(seed) would equal the first draw.
    random = _seeds.generator(seed, _NOISE_STREAM)
    return random.normal(size=(count(samples, math.prod(shape)), *shape))


def unit_vectors(positions: np.ndarray, size: int) -> Float[np.ndarray, "positions size"]:
    """These rows of the identity matrix, without the others."""
    return (positions[:, None] == np.arange(size)).astype(float)
