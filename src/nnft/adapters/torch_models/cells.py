"""PyTorch's fused recurrent layers as operations of the graph, one for each layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnft.adapters.operations import Operation, moved
from nnft.adapters.torch_models.reading import Reader
from nnft.adapters.torch_models.storages import value_of
from nnft.adapters.torch_models.taping import tensors

_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class CellReader(TorchFunctionMode):
    """Catches the calls of `nn.LSTM`, `nn.GRU` and `nn.RNN`, before they become time steps."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if getattr(func, "__name__", "") not in _CELLS:
            return func(*args, **(kwargs or {}))
        if cause := self._obstacle(args):
            inputs = [self._read(tensor) for tensor in tensors([args])]
            results = self._unseen(func, *args)
            for tensor in results:
                value = self._unseen(value_of, tensor)
                op = self.reader.step("unknown", func.__name__, inputs, value, cause=cause)
                self._unseen(self.reader.storages.fill, tensor, op, True)
            return results
        h, start, weights, biased, layers, dropout, training, _, batch_first = args
        count, finals = len(weights) // layers, []
        for layer in range(layers):
            h = torch.nn.functional.dropout(h, dropout, training) if layer else h
            own = weights[layer * count :][:count]
            zeros = [part[layer : layer + 1] for part in tensors([start])]
            state = zeros if len(zeros) > 1 else zeros[0]
            inputs = [self._read(tensor) for tensor in (h, *own)]
            settings = biased, 1, 0.0, training, False, batch_first
            h, _, *cell = self._unseen(func, h, state, own, *settings)
            self._unseen(self._note, func.__name__, inputs, h, cell, batch_first)
            finals.append([h[:, -1][None] if batch_first else h[-1:], *cell])
        return h, *(torch.cat(parts) for parts in zip(*finals, strict=True))

    def _obstacle(self, args: tuple[Any, ...]) -> str | None:
        if not isinstance(args[3], bool):
            return "it takes packed sequences. Pad them, and give an `attention_mask`"
        if args[7] or len(args[2]) // args[4] % 2:
            return "it is bidirectional or has projections"
        starts = map(self._read, tensors([args[1]]))
        if any(op.kind != "constant" or op.value.any() for op in starts):
            return "it does not start from a state of zeros"
        return None

    def _read(self, tensor: Tensor) -> Operation:
        return self._unseen(self.reader.read, tensor)

    def _unseen(self, function: Callable[..., Any], *args: object) -> Any:
        self.reader.paused = True
        try:
            return function(*args)
        finally:
            self.reader.paused = False

    def _note(
        self, cell: str, inputs: list[Operation], h: Tensor, memory: list[Tensor], batch_first: bool
    ) -> None:
        def by_input(array: np.ndarray) -> np.ndarray:
            return array if batch_first else array.swapaxes(0, 1)

        x = moved(cell, inputs[:1], by_input)
        op = self.reader.step("recurrent", cell, [x, *inputs[1:]], by_input(value_of(h)), cell=cell)
        self.reader.storages.fill(h, moved(cell, [op], by_input), True)
        for tensor in memory:
            cause = "its memory cell is used, and nn.Lstm gives only the state"
            unknown = self.reader.step("unknown", cell, [op], value_of(tensor), cause=cause)
            self.reader.storages.fill(tensor, unknown, True)
