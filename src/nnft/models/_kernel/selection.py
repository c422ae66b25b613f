"""Which of a model's outputs a kernel is taken of. The formulas serve arrays of any framework."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from nnft import _checks
from nnft.adapters.batch import Batch, is_array, to_numpy
from nnft.adapters.types import Tensor
from nnft.errors import InputError, TooLargeError

Outputs = int | Sequence[int] | Tensor
"""Indices along the last axis of a model's output."""

CHOOSE_FEWER = "Choose fewer outputs, with outputs=[…], position=-1 or `call`"
_MOST_OUTPUTS = 20_000


class Selection(NamedTuple):
    """The user's `outputs` and `position`."""

    units: tuple[int, ...] | None
    position: int | str | None

    @classmethod
    def of(cls, outputs: Outputs | None, position: int | str | None) -> Self:
        if isinstance(position, str):
            _checks.choice("position", position, ("mean",))
        elif position is not None:
            position = _checks.integer("position", position, -(2**31))
        if outputs is None:
            return cls(None, position)
        units = np.atleast_1d(to_numpy(outputs) if is_array(outputs) else outputs)
        if units.dtype.kind not in "iu" or units.ndim != 1 or not units.size:
            raise InputError(
                "`outputs` must be whole numbers that index the last axis of the model's output, "
                "such as [3, 7] or range(10). For any other choice, give `call`."
            )
        return cls(tuple(units.tolist()), position)

    def token_weights(self, batch: Batch) -> Float[np.ndarray, "P tokens"] | None:
        """Each token's weight in the chosen position, if there is padding to be left out."""
        if self.position is None or (mask := _output_mask(batch)) is None:
            return None
        lengths = mask.sum(1, keepdims=True)
        if isinstance(self.position, str):
            return mask / lengths
        _check_index("position", self.position, int(lengths.min()), "tokens of the shortest input")
        return 1.0 * (mask & (mask.cumsum(1) - 1 == self.position % lengths))

    def __call__(self, output: Tensor, token_weights: Tensor | None) -> Tensor:
        shape = tuple(output.shape)
        if self.units is not None:
            if len(shape) < 2:
                raise InputError(f"The output has shape {shape}: no axis for `outputs` to index.")
            for unit in min(self.units), max(self.units):
                _check_index("outputs", unit, shape[-1], "entries of the output's last axis")
            output = output[..., np.array(self.units) % shape[-1]]
        if self.position is None:
            return output
        if len(shape) != 3 or (token_weights is not None and token_weights.shape != shape[:2]):
            raise InputError(
                f"`position` needs an output of shape (inputs, tokens, units), with the tokens of "
                f"the mask if there is one, but the output has shape {shape}."
            )
        if token_weights is not None:
            return (output * token_weights[..., None]).sum(1)
        if isinstance(self.position, str):
            return output.mean(1)
        _check_index("position", self.position, shape[1], "tokens")
        return output[:, self.position]


def _output_mask(batch: Batch) -> np.ndarray | None:
    """That of the output's tokens, which in an encoder–decoder are the decoder's."""
    data = batch.data if isinstance(batch.data, Mapping) else {}
    if not any(str(name).startswith("decoder_") for name in data):
        return batch.mask
    mask = data.get("decoder_attention_mask")
    return None if mask is None else to_numpy(mask) != 0


def check_output_count(count: int) -> None:
    """Refuse an NTK of so many outputs for each input."""
    if count > _MOST_OUTPUTS:
        raise TooLargeError(
            f"The model has {count:,} outputs for each input, and the NTK takes a backward pass "
            f"for each, up to {_MOST_OUTPUTS:,}. {CHOOSE_FEWER}, or pass kind='nngp'."
        )


def _check_index(name: str, index: int, length: int, what: str) -> None:
    if not -length <= index < length:
        raise InputError(f"`{name}` asks for index {index}, beyond the {length:,} {what}.")
