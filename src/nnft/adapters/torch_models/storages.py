"""What each block of PyTorch's memory holds, so that views and writes in place need no rules."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from nnft.adapters.batch import to_numpy
from nnft.adapters.operations import Operation, constant, operation

Layout = tuple[tuple[int, ...], tuple[int, ...], int]
"""A tensor's shape, strides and offset."""


@dataclass
class _Content:
    op: Operation
    tensor: Tensor
    """Laid out as the operation's value. It also keeps the memory from being used again."""
    layout: Layout
    trained: bool
    """Whether it depends on a trained parameter."""
    views: dict[Layout, Operation] = field(default_factory=dict)

    def numbers(self) -> np.ndarray:
        """For each place in memory, the number of the entry that lies there."""
        entries = np.arange(self.op.value.size, dtype=np.int32)
        if self.tensor.is_contiguous() and self.tensor.numel() == _length(self.tensor):
            return entries
        numbers = np.zeros(_length(self.tensor), np.int32)
        _viewed(numbers, self.layout)[...] = entries.reshape(self.layout[0])
        return numbers


class Storages:
    """The operation behind every tensor that has been written."""

    def __init__(self) -> None:
        self._contents: dict[int, _Content] = {}

    def is_trained(self, tensor: Tensor) -> bool:
        content = self._contents.get(address(tensor))
        return content is not None and content.trained

    def read(self, tensor: Tensor, module: str) -> Operation:
        content, layout = self._contents.get(address(tensor)), _layout(tensor)
        if content is None or not tensor.numel():
            return constant(value_of(tensor))
        if tensor.dtype != content.tensor.dtype:
            return operation("unknown", "view", [content.op], value_of(tensor), module)
        if layout == content.layout:
            return content.op
        if layout not in content.views:
            index = _viewed(content.numbers(), layout)
            is_weight = content.op.kind == "parameter"  # large, and never overwritten
            value = to_numpy(tensor) if is_weight else value_of(tensor)
            view = operation("move", "view", [content.op], value, module, index=index)
            content.views[layout] = view
        return content.views[layout]

    def fill(self, tensor: Tensor, op: Operation, trained: bool) -> None:
        """Note a tensor that has its memory to itself."""
        if tensor.numel():
            self._contents[address(tensor)] = _Content(
                op, tensor.detach(), _layout(tensor), trained
            )

    def overwrite(self, tensor: Tensor, op: Operation, trained: bool) -> None:
        """Note a write in place, which may be to a part of another tensor."""
        length, old = _length(tensor), self._contents.get(address(tensor))
        if tensor.numel() in (0, length):
            return self.fill(tensor, op, trained)
        whole = tensor.as_strided((length,), (1,), 0)
        before = constant(value_of(whole)) if old is None else old.op
        index = np.arange(length, dtype=np.int32) if old is None else old.numbers()
        written = before.value.size + np.arange(tensor.numel())
        _viewed(index, _layout(tensor))[...] = written.reshape(tensor.shape)
        both = operation("move", op.name, [before, op], value_of(whole), op.module, index=index)
        return self.fill(whole, both, trained or self.is_trained(tensor))


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def value_of(tensor: Tensor) -> np.ndarray:
    """A copy, since a later step may write in place."""
    return to_numpy(tensor.to_dense()).copy()


def _layout(tensor: Tensor) -> Layout:
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    return tuple(tensor.shape), strides, tensor.storage_offset()


def _length(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _viewed(memory: np.ndarray, layout: Layout) -> np.ndarray:
    shape, strides, offset = layout
    steps = [stride * memory.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(memory[offset:], shape, steps)
