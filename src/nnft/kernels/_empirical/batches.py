"""A model's inputs: an array, or a pytree of arrays, with one input in each row."""

from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree, Shaped

from nnft import _checks
from nnft._pytrees import Numbers
from nnft.errors import InputError

Batch: TypeAlias = PyTree[Shaped[Numbers, "P ..."]]
BatchType: TypeAlias = PyTree[jax.ShapeDtypeStruct]


def as_batch(name: str, x: Batch) -> Batch:
    """`x` as an array, or a pytree of arrays with equally many rows. Traced values pass."""
    if isinstance(x, list):  # it may be ragged
        _checks.array(name, x)
    if isinstance(x, list) or (hasattr(x, "__array__") and not _checks.is_traced(x)):
        x = np.asarray(x)
    x = jax.tree.map(lambda leaf: leaf if _checks.is_traced(leaf) else np.asarray(leaf), x)
    arrays = jax.tree.leaves(x)
    if len({a.shape[:1] for a in arrays}) != 1 or not all(a.ndim and a.size for a in arrays):
        raise InputError(f"`{name}` must be an array, or arrays with equally many rows.")
    return x


def finite_batch(name: str, x: Batch, dtype: np.dtype) -> Batch:
    """`as_batch`, with finite floats in `dtype`. Whole numbers may be tokens, and stay whole."""

    def checked(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind in "biu":
            return array
        return _checks.inputs(name, array[..., None], dtype)[..., 0]

    return jax.tree.map(checked, as_batch(name, x))


def row_count(x: Batch) -> int:
    return jax.tree.leaves(x)[0].shape[0]


def take_rows(x: Batch, rows: slice | np.ndarray) -> Batch:
    return jax.tree.map(lambda array: array[rows], x)


def batch_type(x: Batch, rows: int | None = None) -> BatchType:
    """The shapes and dtypes of `x`, or of a batch like it with so many rows."""
    rows = rows or row_count(x)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)
