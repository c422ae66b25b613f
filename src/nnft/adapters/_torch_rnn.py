"""PyTorch's fused recurrent layers, written out so that each time step shows on the tape.

The arguments are those that `nn.RNN`, `nn.GRU`, `nn.LSTM` and their cells pass to the fused
functions. None means that a form is not covered, and the fused function runs instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]


def _elman(activation: Callable[[Tensor], Tensor]) -> Step:
    return lambda driven, fed_back, state: (activation(driven + fed_back),)


def _gru(driven: Tensor, fed_back: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = driven.chunk(3, -1), fed_back.chunk(3, -1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return (torch.lerp(new, state[0], torch.sigmoid(x_keep + h_keep)),)


def _lstm(driven: Tensor, fed_back: Tensor, state: State) -> State:
    write, keep, new, show = (driven + fed_back).chunk(4, -1)
    cell = torch.addcmul(torch.sigmoid(keep) * state[1], torch.sigmoid(write), torch.tanh(new))
    return torch.sigmoid(show) * torch.tanh(cell), cell


def _advance(step: Step, x: Tensor, state: State, weights: Sequence[Tensor | None]) -> State:
    from_input, from_state, input_bias, state_bias = (*weights, None, None)[:4]
    driven = functional.linear(x, from_input, input_bias)
    return step(driven, functional.linear(state[0], from_state, state_bias), state)


def _cell(step: Step, x: Tensor, hidden: Any, *weights: Tensor | None) -> Any:
    state = _advance(step, x, (hidden,) if isinstance(hidden, Tensor) else (*hidden,), weights)
    return state[0] if len(state) == 1 else state


def _layers(step: Step, x: Tensor, hidden: Any, weights: Any, biased: Any, *options: Any) -> Any:
    if not isinstance(biased, bool):  # a packed sequence
        return None
    layers, dropout, training, both_ways, batch_first = options
    initial = (hidden,) if isinstance(hidden, Tensor) else hidden
    directions, each = 1 + both_ways, 4 if biased else 2
    if len(weights) != layers * directions * each:  # an LSTM with projections
        return None
    sequence, finals = x.unbind(int(batch_first)), []
    for layer in range(layers):
        if layer and dropout:
            sequence = [functional.dropout(h, dropout, training) for h in sequence]
        passes = []
        for direction in range(directions):
            index, order = layer * directions + direction, -1 if direction else 1
            state, outputs = tuple(part[index] for part in initial), []
            for h in sequence[::order]:
                state = _advance(step, h, state, weights[index * each :][:each])
                outputs.append(state[0])
            passes.append(outputs[::order])
            finals.append(state)
        sequence = [torch.cat(h, -1) if both_ways else h[0] for h in zip(*passes, strict=True)]
    output = torch.stack(sequence, int(batch_first))
    return output, *(torch.stack(parts) for parts in zip(*finals, strict=True))


_STEPS = {
    "rnn_tanh": _elman(torch.tanh),
    "rnn_relu": _elman(torch.relu),
    "gru": _gru,
    "lstm": _lstm,
}
UNROLLED: dict[str, Callable[..., Any]] = {
    **{name: partial(_layers, step) for name, step in _STEPS.items()},
    **{f"{name}_cell": partial(_cell, step) for name, step in _STEPS.items()},
}
