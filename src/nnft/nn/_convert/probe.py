"""The pass that is read: its batch, its parameters, and the ways to read its input as a signal."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nnft import _checks
from nnft.adapters.adapter import Adapter, Settings
from nnft.adapters.batch import Batch, is_array, to_numpy
from nnft.adapters.frameworks import adapt
from nnft.adapters.operations import Operation
from nnft.adapters.types import Data, Model, Tensor
from nnft.errors import InputError
from nnft.nn._convert.values import constant_along

_LARGEST_INPUT, _LARGE_INPUT = 10**7, 10**4
_ROWS, _ROWS_IF_LARGE = 7, 3
_PRODUCTS = ("mm", "bmm", "dot_general")


def running(model: Model, example: Data, settings: Settings) -> Adapter:
    """An adapter on a few inputs like the example: its own token ids, or else random numbers."""

    def on(data: Data) -> Adapter:
        adapter = adapt(model, Batch.of(data, name="example"), settings)
        _ = adapter.tape
        return adapter

    if example is None:
        weights = adapt(model, Batch.empty(), settings).parameter_shapes.values()
        for length in dict.fromkeys(n for shape in weights if len(shape) == 2 for n in shape):
            try:
                return on(_random((length,)))
            except InputError:
                continue
        raise InputError(
            "Give an `example`: a batch, of token ids if the model takes those, or the shape of "
            "one input such as (3, 32, 32)."
        )
    if isinstance(example, tuple) and all(isinstance(n, int) for n in example):
        return on(_random(example))
    if not isinstance(example, Mapping | tuple) and not is_array(example):
        example = _checks.array("example", example)
        example = example.astype(int) if np.all(example % 1 == 0) else example
    if is_array(example) and "float" in str(example.dtype):
        return on(_random(tuple(example.shape[1:])))
    batch = Batch.of(example, least=1, name="example")
    first = to_numpy(batch.first)
    shape = first.shape[1:]
    if first.dtype.kind in "iu" and math.prod(shape) <= _LARGEST_INPUT:
        try:
            adapter = on(_repeated(batch, _rows(shape), None))
            if any(op.kind == "lookup" for op in adapter.tape.ops):
                return adapter
        except InputError:
            try:  # whole numbers may be pixels too
                return on(_repeated(batch, _rows(shape), _random(shape)))
            except InputError:
                pass
            raise
    return on(_repeated(batch, _rows(shape), _random(shape)))


def _rows(shape: tuple[int, ...]) -> int:
    return _ROWS_IF_LARGE if math.prod(shape) > _LARGE_INPUT else _ROWS


def _random(shape: tuple[int, ...]) -> np.ndarray:
    if not shape or min(shape) < 1 or math.prod(shape) > _LARGEST_INPUT:
        raise InputError(
            f"`example` must be a batch, or the shape of one input of 1 to {_LARGEST_INPUT:,} "
            f"numbers such as (3, 32, 32), but gives the shape {shape}."
        )
    return np.random.default_rng(0).normal(size=(_rows(shape), *shape))


def _repeated(batch: Batch, count: int, first: np.ndarray | None) -> Data:
    """The batch with `count` rows, the most padded leading, and perhaps another first array."""
    order = np.arange(batch.size) if batch.mask is None else np.argsort(batch.mask.sum(1))

    def rows(array: Tensor) -> Tensor:
        if first is not None and array is batch.first:
            return first
        # A mask of shape (tokens, tokens) may happen to be as long as the batch.
        square = array is not batch.first and tuple(array.shape) == (batch.size,) * 2
        shared = square and batch.mask is None and to_numpy(array).dtype.kind in "fb"
        if shared or len(array) != batch.size:
            return array
        return to_numpy(array)[np.resize(order, count)]

    data = batch.map(rows)
    return {name: data[name] for name in batch.data} if isinstance(data, dict) else data


def varied(adapter: Adapter, fixed: frozenset[str]) -> dict[str, np.ndarray]:
    """Random values for parameters that start constant, whose zeros and ones would hide errors."""
    generator, found = np.random.default_rng(0), {}
    for name in adapter.parameter_shapes.keys() - fixed:
        values = adapter.read(name)
        if values.dtype.kind == "f" and values.size and not np.ptp(values):
            found[name] = values
    for name, values in sorted(found.items()):
        spread = 0.3 / math.sqrt(values.size / max(values.shape, default=1))
        found[name] = values + spread * generator.normal(size=values.shape).astype(values.dtype)
    return found


def arrangements(ops: Sequence[Operation], tokens: bool) -> Iterator[np.ndarray]:
    """The numbers of the input's entries, in each shape (inputs, positions…, channels) to try.

    The network starts after any reshaping with which the model begins.
    """
    op = next(op for op in ops if op.kind == "input")
    points = len(op.value)
    chain = [np.arange(op.value.size, dtype=np.int32).reshape(op.value.shape)]
    if tokens:
        yield chain[0].reshape(points, *(op.value.shape[1:] or (1,)), 1)
        return
    uses = Counter(each for op in ops for each in op.inputs)
    following = {op.inputs[0]: op for op in ops if op.kind == "move" and len(op.inputs) == 1}
    while uses[op] == 1 and op in following and following[op].name not in _PRODUCTS:
        op = following[op]
        chain.append(chain[-1].ravel()[op.settings["index"]])
    tried = set()
    for numbers in reversed(chain):
        if not np.array_equal(np.sort(numbers, None), chain[0].ravel()):
            continue
        point, axes = numbers // (numbers.size // points), range(numbers.ndim)
        for axis in axes:
            others = tuple(other for other in axes if other != axis)
            if others and numbers.shape[axis] == points and constant_along(point, others):
                for channels in -1, 1:
                    found = np.moveaxis(np.moveaxis(numbers, axis, 0), channels, -1)
                    if (key := (found.shape, found.tobytes())) not in tried:
                        tried.add(key)
                        yield found
