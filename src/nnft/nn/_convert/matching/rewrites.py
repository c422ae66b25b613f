"""Changes to the graph of operations that keep its values, and spare the matcher special cases."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnft.adapters.operations import Operation, in_order, moved, operation

_CELLS = {4: "lstm", 3: "gru"}
_ELMAN = {"tanh": "rnn_tanh", "maximum": "rnn_relu"}
_OTHER_CELL = "it is a recurrent cell other than those of nn.Lstm, nn.Gru and nn.Recurrent"
RESET_BIAS = "it is a GRU whose reset gate multiplies a bias, and nn.Gru has no such bias"


def rewritten(output: Operation) -> list[Operation]:
    """All operations behind an output, in order, after the changes."""
    _put_gains_last(in_order(output))
    ops = sorted(in_order(output), key=lambda op: op.serial)
    signals = _behind(ops, "input")
    weights = _behind(ops, "parameter") - signals - _behind(ops, "product")
    repeated: dict[bytes, list[_Use]] = {}
    for op in ops:
        if op.kind == "product" and len(op.value) == 1:
            for flipped, side in (False, op.inputs[1]), (True, op.inputs[0]):
                if side in weights:
                    repeated.setdefault(_name_of(side), []).append(_Use(op, flipped))
    by_first = {uses[0].product: uses for uses in repeated.values() if len(uses) > 1}
    for product, uses in by_first.items():
        if product.kind == "product" and uses[0].starts_at_zero:
            _roll_up(ops, uses, by_first, weights)
    return in_order(output)


def _behind(ops: Sequence[Operation], kind: str) -> set[Operation]:
    """The operations of a kind, and all that depend on one."""
    found: set[Operation] = set()
    for op in ops:
        if op.kind == kind or not found.isdisjoint(op.inputs):
            found.add(op)
    return found


def _name_of(weights: Operation) -> bytes:
    """Enough of a matrix to tell it from others."""
    return repr(weights.value.shape).encode() + weights.value.flat[:32].tobytes()


def _put_gains_last(ops: Sequence[Operation]) -> None:
    """Turn x·(r·gain) into (x·r)·gain, since Flax puts a norm's gain into its divisor r."""
    signals = _behind(ops, "input")
    for op in ops:
        if op.settings.get("function") == "mul" and signals.issuperset(op.inputs):
            x, inner = op.inputs
            if inner.settings.get("function") == "mul":
                r, gain = inner.inputs
                if not (gain in signals or gain.is_fixed) and r.value.size < x.value.size:
                    op.inputs = replace(op, inputs=(x, r), value=x.value * r.value), gain


class _Use(NamedTuple):
    """One product of a signal with weights, which are on the left if it is `flipped`."""

    product: Operation
    flipped: bool

    def _side(self, number: int) -> Operation:
        side = self.product.inputs[1 - number if self.flipped else number]
        return moved("cell", [side], lambda x: x[0].T if self.flipped else x[0])

    @property
    def rows(self) -> Operation:
        return self._side(0)

    @property
    def matrix(self) -> Operation:
        return self._side(1)

    @property
    def starts_at_zero(self) -> bool:
        return self.rows.kind == "constant" and not self.rows.value.any()


def _roll_up(
    ops: Sequence[Operation],
    steps: list[_Use],
    by_first: dict[Operation, list[_Use]],
    weights: set[Operation],
) -> None:
    """Make one operation of a cell that a loop or a scan runs, if it has the shape of a known one.

    Gates are taken in the order of PyTorch, Flax and Equinox. The proof refuses any other.
    """
    states = [_origin(use.rows) for use in steps[1:]]
    products, biases = _first_step(states[0][0], weights)
    groups = [by_first.get(product, []) for product in products]
    fed = [uses for uses in groups if uses and uses[0].starts_at_zero]
    driven = [uses for uses in groups if uses and not uses[0].starts_at_zero]
    width = steps[0].rows.value.shape[1]
    units, others = (sum(uses[0].matrix.value.shape[1] for uses in side) for side in (fed, driven))
    function = states[0][0].settings.get("function", "")
    cell = _ELMAN.get(function) if units == width else _CELLS.get(units // width)
    bias_size = sum(bias.value.size for bias in biases)
    last = _last_state(ops, steps, *states[-1])
    within = [op for op in ops if last and products[0].serial <= op.serial <= last.serial]
    fits = cell and last and units == others and {len(uses) for uses in groups} == {len(steps)}
    if not (fits and bias_size in (0, units, 2 * units)) or any(map(_is_more_than_a_cell, within)):
        cause = RESET_BIAS if fits and cell == "gru" and bias_size > units else _OTHER_CELL
        for uses in fed or [steps]:
            uses[0].product.kind, uses[0].product.settings = "unknown", {"cause": cause}
        return
    assert last is not None
    states.append((last, states[-1][1]))
    x = moved("cell", [use.rows for use in driven[0]], lambda *rows: np.stack(rows, 1))
    matrices = [
        moved("cell", [uses[0].matrix for uses in side], lambda *each: np.hstack(each).T)
        for side in (driven, fed)
    ]
    vectors = [
        moved("cell", biases, lambda *each, n=n: np.concatenate(each, None)[n : n + units])
        for n in range(0, bias_size, units)
    ]
    values = np.stack([state.value.ravel()[numbers] for state, numbers in states], 1)
    inputs = [x, *matrices, *vectors]
    whole = operation("recurrent", str(cell), inputs, values, last.module, cell=cell)
    places = np.arange(values.size, dtype=np.int32).reshape(values.shape)
    for time, (state, numbers) in enumerate(states):
        index = np.empty(state.value.shape, np.int32)
        index.ravel()[numbers] = places[:, time]
        state.kind, state.inputs, state.settings = "move", (whole,), {"index": index}
    for uses in fed:
        uses[0].product.kind = "unknown"  # done, and no longer behind the output


def _is_more_than_a_cell(op: Operation) -> bool:
    return op.kind == "random" or op.settings.get("function") == "stop_gradient"


def _origin(rows: Operation) -> tuple[Operation, np.ndarray]:
    """The operation whose value has been moved here, and the numbers of these entries in it."""
    numbers = np.arange(rows.value.size).reshape(rows.value.shape)
    while rows.kind == "move" and len(rows.inputs) == 1:
        rows, numbers = rows.inputs[0], rows.settings["index"].ravel()[numbers]
    return rows, numbers


def _first_step(state: Operation, weights: set[Operation]) -> tuple[list[Operation], ...]:
    """The products that the first state is made of, and the biases added to them."""
    found, pending = {state}, [state]
    while pending:
        op = pending.pop()
        if op.kind != "product" and op not in weights:
            pending += [each for each in op.inputs if each not in found]
            found.update(op.inputs)
    ordered = sorted(found, key=lambda op: op.serial)
    sums = [op for op in ordered if op.settings.get("function") == "add" and op not in weights]
    biases = [each for op in sums for each in op.inputs if each in weights]
    return [op for op in ordered if op.kind == "product"], biases


def _last_state(
    ops: Sequence[Operation], steps: list[_Use], before: Operation, numbers: np.ndarray
) -> Operation | None:
    """No product reads it. It stands as far into the last step as `before` does into its own."""
    earlier, last = (
        [op for op in ops if op.kind == "elementwise" and op.serial > use.product.serial]
        for use in steps[-2:]
    )
    if before not in earlier or numbers.size != before.value.size:
        return None
    place = earlier.index(before)
    found = last[place] if place < len(last) else None
    return found if found and found.value.shape == before.value.shape else None
