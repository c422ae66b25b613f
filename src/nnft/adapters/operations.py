"""One forward pass as a graph of a few kinds of operation, which all frameworks share.

The `Tape` sorts a model's steps for statistics. This graph says exactly what each step computes:

| kind | result | settings |
|---|---|---|
| input, parameter, constant | a value that is given | |
| random | a value that depends on random draws, and on nothing else | `draw` |
| move | entries of the inputs, flattened and joined, in a new arrangement | `index` |
| elementwise | a function of the broadcast inputs | `function` |
| reduce | the "sum" or "max" over axes, which are dropped or kept | `function`, `axes` |
| softmax | the softmax over one axis | `axis` |
| product | (B, M, K) times (B, K, N) | |
| convolution | (P, channels, positions…) with (out, in, taps…) | `geometry`, `groups` |
| pool | the "sum" or "max" over windows along the last axes | `function`, `geometry` |
| lookup | the rows of a table (rows, width) at ids | `padding` |
| recurrent | a cell's states (P, T, width), from its input and weights as in PyTorch | `cell` |
| unknown | anything else | `cause` |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal[
    "input",
    "parameter",
    "constant",
    "random",
    "move",
    "elementwise",
    "reduce",
    "softmax",
    "product",
    "convolution",
    "pool",
    "lookup",
    "recurrent",
    "unknown",
]

_COMPARISONS = {"lt": True, "le": True, "gt": False, "ge": False}


class Geometry(NamedTuple):
    """A window, with one item for each position axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]


class Draw(NamedTuple):
    """Independent random truth values."""

    outcomes: np.ndarray
    probability: float


@dataclass(eq=False, repr=False)
class Operation:
    """A step of the pass, with the value that it had."""

    kind: Kind
    name: str
    """What the framework calls it, or a parameter's name."""
    inputs: tuple["Operation", ...]
    value: np.ndarray
    module: str = ""
    """The path of the module that ran it, where the framework tells."""
    settings: dict[str, Any] = field(default_factory=dict)
    frozen: str | None = None
    """For a constant, the frozen parameter that it comes from."""
    serial: int = field(default_factory=count().__next__)
    """It grows in the order in which steps ran."""

    @property
    def is_fixed(self) -> bool:
        """Whether it depends on neither the input nor a trained parameter."""
        return self.kind in ("constant", "random")


class Pass(NamedTuple):
    """What an adapter reads from a model."""

    output: Operation
    resolution: float
    """The spacing near one of the coarsest floating-point type that the model calculates in."""


def constant(value: object, frozen: str | None = None) -> Operation:
    return Operation("constant", "constant", (), np.asarray(value), frozen=frozen)


def operation(
    kind: Kind,
    name: str,
    inputs: Sequence[Operation],
    value: np.ndarray,
    module: str = "",
    **settings: object,
) -> Operation:
    """A step. If all its inputs are fixed, only its value is kept."""
    if not all(each.is_fixed for each in inputs):
        return Operation(kind, name, tuple(inputs), value, module, settings)
    random = [each for each in inputs if each.kind == "random"]
    if not random:
        return constant(value, next((each.frozen for each in inputs if each.frozen), None))
    draw = random[0].settings["draw"] if len(random) == 1 else None
    function = str(settings.get("function"))
    if draw is None and function in _COMPARISONS and inputs[1].kind == "constant":
        uniform, limit = inputs[0].value, inputs[1].value
        if np.ptp(limit) == 0 and 0 <= uniform.min() <= uniform.max() <= 1:
            below = float(limit.flat[0])
            draw = Draw(value, below if _COMPARISONS[function] else 1 - below)
    return Operation("random", name, (), value, module, {"draw": draw})


def moved(
    name: str,
    inputs: Sequence[Operation],
    move: Callable[..., np.ndarray],
    value: np.ndarray | None = None,
    module: str = "",
) -> Operation:
    """A step that only rearranges entries. Where each goes is found by moving their numbers."""
    value = move(*(each.value for each in inputs)) if value is None else value
    if all(each.is_fixed for each in inputs):
        return operation("move", name, inputs, value, module)
    starts = np.cumsum([0, *(each.value.size for each in inputs)])
    numbers = [
        np.arange(start, start + each.value.size, dtype=np.int32).reshape(each.value.shape)
        for start, each in zip(starts, inputs, strict=False)
    ]
    return operation("move", name, inputs, value, module, index=np.asarray(move(*numbers)))


def in_order(output: Operation) -> list[Operation]:
    """All that an operation depends on, each after its inputs. It comes last itself."""
    done: dict[Operation, None] = {}
    stack = [(output, iter(output.inputs))]
    while stack:
        current, remaining = stack[-1]
        if (following := next((each for each in remaining if each not in done), None)) is None:
            done[current] = None
            stack.pop()
        else:
            stack.append((following, iter(following.inputs)))
    return list(done)
