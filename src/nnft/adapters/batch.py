"""A batch: an array, a tuple of arguments or a dict of keywords, with one input in each row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jaxtyping import Bool

from nnft import _checks
from nnft.adapters.types import Data, Tensor
from nnft.errors import InputError

# The usual names of padding masks, and whether a true entry marks a real token.
_MASKS = {
    "attention_mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
}


@dataclass(frozen=True)
class Batch:
    """A model's inputs, checked by `Batch.of`."""

    data: Data
    size: int
    mask: Bool[np.ndarray, "size tokens"] | None
    """True at real tokens, and false at padding."""

    @classmethod
    def of(
        cls, data: Data, mask: Tensor | None = None, least: int = 2, name: str = "batch"
    ) -> Self:
        """From a user's arguments. `name` is what errors call the data."""
        if isinstance(data, Mapping):
            data = dict(data)
        elif isinstance(data, list):
            data = tuple(data) if any(map(is_array, data)) else _from_rows(name, data)
        elif hasattr(data, "to_numpy"):
            data = _from_rows(name, data)
        arrays = _arrays(data)
        if not arrays:
            raise InputError(
                f"`{name}` must be an array, or a tuple or dict of arrays, but got "
                f"{type(data).__name__}. From a data loader, take next(iter(loader))."
            )
        size = len(arrays[0])
        if size < least:
            raise InputError(
                f"`{name}` has shape {tuple(arrays[0].shape)}, but at least {least} inputs are "
                "needed, along the first axis."
            )
        if 0 in arrays[0].shape:
            raise InputError(f"`{name}` has shape {tuple(arrays[0].shape)}: its inputs are empty.")
        _check_numbers(name, to_numpy(arrays[0]))
        if mask is None:
            return cls(data, size, _padding(data, size))
        return cls(data, size, _mask(mask, size, marks_real=True))

    @classmethod
    def empty(cls) -> Self:
        """No inputs, for an adapter that only reads and writes parameters."""
        return cls((), 0, None)

    @property
    def varies(self) -> bool:
        """Whether any two inputs differ."""
        arrays = map(to_numpy, _arrays(self.data))
        return any((array != array[:1]).any() for array in arrays)

    @property
    def first(self) -> Tensor:
        """The first array: the inputs proper."""
        return _arrays(self.data)[0]

    @property
    def first_floats(self) -> Tensor | None:
        """The first array, if it holds floats: the inputs proper, and neither masks nor labels."""
        return self.first if "float" in str(self.first.dtype) else None

    def check_below(self, limit: float) -> None:
        """Refuse inputs that would overflow before the model has done anything."""
        first = to_numpy(self.first)
        if first.dtype.kind == "f" and (largest := float(np.abs(first).max())) > limit:
            raise InputError(
                f"`batch` holds {largest:.3g}, but the model's dtype ends at {limit:.3g}. Scale it."
            )

    def map(self, function: Callable[[Tensor], object]) -> Data:
        """The data, with `function` applied to each array."""
        return jax.tree.map(lambda leaf: function(leaf) if is_array(leaf) else leaf, self.data)

    def __getitem__(self, rows: slice) -> "Batch":
        data = self.map(lambda array: array[rows] if len(array) == self.size else array)
        mask = None if self.mask is None else self.mask[rows]
        return Batch(data, len(range(self.size)[rows]), mask)


def is_array(leaf: object) -> bool:
    return len(getattr(leaf, "shape", ())) > 0


def arguments(data: Data) -> tuple[tuple[Data, ...], dict[str, Data]]:
    """The arguments and keywords with which a model is called on `data`."""
    if isinstance(data, dict):
        return (), data
    return (data if isinstance(data, tuple) else (data,)), {}


def to_numpy(array: Tensor) -> np.ndarray:
    """An array of any framework or device. Half precision becomes float32."""
    if hasattr(array, "detach"):
        half = array.is_floating_point() and array.element_size() < 4
        return (array.float() if half else array).numpy(force=True)
    array = np.asarray(array)
    half = jax.dtypes.issubdtype(array.dtype, np.floating) and array.itemsize < 4
    return array.astype(np.float32) if half else array


def _arrays(data: Data) -> list[Tensor]:
    """The arrays in the order in which they were given. JAX alone would sort a dict's keys."""
    parts = list(data.values()) if isinstance(data, dict) else data
    return [leaf for leaf in jax.tree.leaves(parts) if is_array(leaf)]


def _from_rows(name: str, rows: object) -> np.ndarray:
    try:
        return np.asarray(rows)
    except ValueError:
        raise InputError(f"The rows of `{name}` differ in length. Pad them to one.") from None


def _check_numbers(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"`{name}` must hold real numbers, not {array.dtype}. Tokenise text first."
        )
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise InputError(f"Input {row} of `{name}` holds NaN or infinity. Remove or replace it.")


def _padding(data: Data, size: int) -> np.ndarray | None:
    for name, marks_real in _MASKS.items():
        if isinstance(data, dict) and len(getattr(data.get(name), "shape", ())) == 2:
            return _mask(data[name], size, marks_real)
    return None


def _mask(given: Tensor, size: int, marks_real: bool) -> np.ndarray:
    given = _checks.array("mask", to_numpy(given) if is_array(given) else given)
    mask = (given != 0) == marks_real
    if mask.ndim != 2 or len(mask) != size:
        raise InputError(f"`mask` must have shape ({size}, tokens), but has shape {mask.shape}.")
    if not mask.any(1).all():
        raise InputError(f"Input {mask.any(1).argmin()} of the batch is all padding. Remove it.")
    return mask
