"""The graph of a PyTorch model, from the aten operations that it dispatches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from nnft.adapters.batch import to_numpy
from nnft.adapters.operations import Draw, Geometry, Kind, Operation, constant, moved, operation
from nnft.adapters.torch_models.decompositions import DECOMPOSITIONS
from nnft.adapters.torch_models.storages import Storages, address, value_of
from nnft.adapters.torch_models.taping import tensors

_SAME_NAME = (
    "add sub mul div neg pow exp log log1p expm1 tanh erf erfc sigmoid sqrt rsqrt reciprocal abs "
    "sign sin cos maximum minimum where gt ge lt le eq ne logical_not logical_and logical_or"
)
_ELEMENTWISE = {name: name for name in _SAME_NAME.split()} | {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}
_COPIES = {"clone", "_to_copy", "lift_fresh_copy"}
_VIEWS_OR_COPIES = {"contiguous", "reshape", "flatten", "to"}
_MOVES = {"cat", "stack", "repeat", "flip", "roll", "index", "index_select", "gather", "im2col"}
_SHAPE_ONLY = {f"{name}_like" for name in ("empty", "zeros", "ones", "full")} | {
    f"new_{name}" for name in ("empty", "zeros", "ones", "full")
}


class Reader(TorchDispatchMode):
    """Runs each operation as it is, and notes what it computed."""

    def __init__(self) -> None:
        super().__init__()
        self.storages = Storages()
        self.modules = [""]
        self.fused: str | None = None
        """The operation that is being written out with simpler ones."""
        self.paused = False
        self.branching: Operation | None = None
        """A number that the model took out of its signal, as for an `if`."""
        self.resolution = 0.0

    @contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        """Read what runs, with attention written out. The model keeps hooks, so give a copy."""
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, path=path: self.modules.append(path))
                module.register_forward_hook(lambda *_: self.modules.__delitem__(-1))
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with sdpa_kernel(SDPBackend.MATH), self:
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)

    def read(self, operand: object) -> Operation:
        if not isinstance(operand, Tensor):
            return constant(operand)
        op = self.storages.read(operand, self.modules[-1])
        # Gradients are also off within an autograd.Function, whose own backward pass is unknown.
        followed = self.fused or (operand.requires_grad and torch.is_grad_enabled())
        cut_off = operand.is_floating_point() and not followed
        if cut_off and self.storages.is_trained(operand):
            return self.step("elementwise", "detach", [op], op.value, function="stop_gradient")
        return op

    def step(
        self,
        kind: Kind,
        name: str,
        inputs: Sequence[Operation],
        value: np.ndarray,
        **settings: object,
    ) -> Operation:
        return operation(kind, self.fused or name, inputs, value, self.modules[-1], **settings)

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in _VIEWS_OR_COPIES and not self.paused:
            with self:
                return func.decompose(*args, **kwargs)
        if self.paused or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        in_place = name.endswith("_") and not name.endswith("__")
        name, given = name.removesuffix("_"), tensors([args, kwargs])
        operands = {id(tensor): self.read(tensor) for tensor in given}
        trained = any(map(self.storages.is_trained, given))
        varies = not all(op.is_fixed for op in operands.values())
        written_out = None
        detached = any(op.name == "detach" for op in operands.values())
        if name in DECOMPOSITIONS and varies and not detached and "out" not in kwargs:
            written_out = self._written_out(name, args, kwargs)
        result = func(*args, **kwargs)
        if name in ("_local_scalar_dense", "is_nonzero") and varies and trained:
            self.branching = self.step("unknown", "item", [*operands.values()], np.asarray(result))
        for number, tensor in enumerate(tensors([result])):
            shared = any(address(tensor) == address(other) for other in given)
            if shared and not (in_place or "out" in kwargs):
                continue
            value = value_of(tensor)
            if tensor.is_floating_point() and varies:
                self.resolution = max(self.resolution, torch.finfo(tensor.dtype).eps)
            if torch.Tag.nondeterministic_seeded in func.tags:
                op = self._random(name, args, kwargs, operands, result, number)
            elif name in _SHAPE_ONLY:
                op, trained = constant(value), False
            elif number or "out" in kwargs:
                op = self.step("unknown", name, [*operands.values()], value)
            elif written_out is not None:
                op = moved(name, [written_out], np.asarray, value, self.modules[-1])
            else:
                op = self._described(name, func, args, kwargs, operands, value)
            store = self.storages.overwrite if shared else self.storages.fill
            store(tensor, op, trained and not op.is_fixed)
        return result

    def _written_out(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Operation | None:
        outer, self.fused = self.fused, self.fused or name.strip("_").removeprefix("native_")
        try:
            with self:
                result = DECOMPOSITIONS[name](*args, **kwargs)
            return None if result is None else self.read(result)
        finally:
            self.fused = outer

    def _random(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: dict[int, Operation],
        result: object,
        number: int,
    ) -> Operation:
        values = [value_of(tensor) for tensor in tensors([result])]

        def random(value: np.ndarray, draw: Draw | None) -> Operation:
            return Operation("random", name, (), value, self.modules[-1], {"draw": draw})

        if name == "native_dropout" and not number:
            keep = 1 - args[1]
            mask = random(values[1] / keep, Draw(values[1], keep))
            inputs = [operands[id(args[0])], mask]
            return self.step("elementwise", "dropout", inputs, values[0], function="mul")
        if name == "bernoulli":
            own = args[0] if result is not args[0] and len(args) == 1 else 0.5
            chance = kwargs.get("p", args[1] if len(args) > 1 else own)
            odds = operands[id(chance)] if isinstance(chance, Tensor) else constant(chance)
            if odds.kind == "constant" and np.ptp(odds.value) == 0:
                return random(values[0], Draw(values[0] != 0, float(odds.value.flat[0])))
        elif name.removesuffix("_like") in ("rand", "randn", "uniform", "normal"):
            return random(values[number], None)
        return self.step("unknown", name, [*operands.values()], values[number])

    def _described(
        self,
        name: str,
        func: Callable[..., Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: dict[int, Operation],
        value: np.ndarray,
    ) -> Operation:
        def of(operand: object) -> Operation:
            return operands[id(operand)] if isinstance(operand, Tensor) else constant(operand)

        def step(kind: Kind, inputs: Sequence[Operation], **settings: object) -> Operation:
            return self.step(kind, name.strip("_"), inputs, value, **settings)

        def move(inputs: Sequence[Operation], function: Callable[..., np.ndarray]) -> Operation:
            return moved(self.fused or name, inputs, function, value, self.modules[-1])

        everything = [*operands.values()]
        if name in _ELEMENTWISE and not kwargs.get("rounding_mode"):
            inputs = [of(operand) for operand in args]
            if (alpha := kwargs.get("alpha", 1)) != 1:
                scaled = [inputs[1], constant(alpha)], inputs[1].value * alpha
                inputs[1] = self.step("elementwise", name, *scaled, function="mul")
            return step("elementwise", inputs, function=_ELEMENTWISE[name])
        if all(op.is_fixed for op in everything):
            return step("unknown", everything)
        if name in _COPIES and (value.dtype.kind == "f" or not args[0].is_floating_point()):
            return move(everything, np.asarray)
        if name == "copy":
            return move([of(args[1])], lambda numbers: np.broadcast_to(numbers, value.shape))
        if name == "constant_pad_nd":
            fill = constant(args[2] if len(args) > 2 else 0)
            return move(
                [of(args[0]), fill], lambda x, fill: _on_numbers(func, x, args[1], int(fill))
            )
        if name in _MOVES and all(of(each).is_fixed for each in tensors([args[1:]])):
            if isinstance(args[0], Tensor):
                return move([of(args[0])], lambda x: _on_numbers(func, x, *args[1:], **kwargs))
            return move([*map(of, args[0])], lambda *xs: _on_numbers(func, xs, *args[1:], **kwargs))
        if name == "embedding" and of(args[1]).is_fixed:
            return move([of(args[0])], lambda table: table[to_numpy(args[1])])
        if name == "embedding" and not any(args[3:4]):  # gradients scaled by frequency
            padding = args[2] if len(args) > 2 and args[2] >= 0 else None
            return step("lookup", [of(args[0]), of(args[1])], padding=padding)
        if name in ("sum", "amax", "max") and not tensors([args[1:]]):
            given = args[1] if len(args) > 1 and args[1] not in (None, []) else range(args[0].ndim)
            axes = tuple(sorted(int(axis) % args[0].ndim for axis in np.atleast_1d(given)))
            return step("reduce", everything, function=name.removeprefix("a"), axes=axes)
        if name in ("_softmax", "_safe_softmax"):
            return step("softmax", everything, axis=args[1] % value.ndim)
        if name in ("mm", "bmm"):
            stacks = [moved(name, [of(x)], lambda x: x.reshape(-1, *x.shape[-2:])) for x in args]
            product = self.step("product", name, stacks, value.reshape(-1, *value.shape[-2:]))
            return move([product], lambda numbers: numbers.reshape(value.shape))
        if name == "convolution":
            return self._convolution(args, [of(x) for x in args[:3] if x is not None], value)
        if name.startswith(("avg_pool", "max_pool")):
            return self._pool(name, args, of(args[0]), value)
        return step("unknown", everything)

    def _convolution(
        self, args: tuple[Any, ...], inputs: list[Operation], value: np.ndarray
    ) -> Operation:
        strides, padding, dilation, transposed, _, groups = args[3:]
        if transposed:
            return self.step("unknown", "conv_transpose", inputs, value)
        rank, (x, weight, *bias) = value.ndim - 2, inputs
        margins = tuple((margin, margin) for margin in _each(padding, rank))
        size = weight.value.shape[2:]
        geometry = Geometry(size, _each(strides, rank), margins, _each(dilation, rank))
        biases = [moved("view", [b], lambda b: b.reshape(-1, *[1] * rank)) for b in bias]
        plain = value - biases[0].value if biases else value
        op = self.step("convolution", "conv", [x, weight], plain, geometry=geometry, groups=groups)
        return (
            self.step("elementwise", "conv", [op, *biases], value, function="add") if bias else op
        )

    def _pool(self, name: str, args: tuple[Any, ...], x: Operation, value: np.ndarray) -> Operation:
        rank, is_max = int(name[8]), name.startswith("max")
        given = dict(enumerate(args))
        size = _each(args[1], rank)
        strides, low = _each(given.get(2) or size, rank), _each(given.get(3, 0), rank)
        dilation = _each(given.get(4, 1) if is_max else 1, rank)
        # With `ceil_mode` the last window reaches further than the padding.
        each = zip(value.shape[-rank:], x.value.shape[-rank:], size, strides, low, strict=True)
        margins = tuple((a, max(a, (m - 1) * s + k - n - a)) for m, n, k, s, a in each)
        geometry = Geometry(size, strides, margins, dilation)
        if is_max:
            return self.step("pool", "max_pool", [x], value, function="max", geometry=geometry)
        # The means of ones over each window, beside their sums, give the divisors.
        ones, pool = torch.ones(1, 1, *x.value.shape[-rank:]), getattr(torch.ops.aten, name)
        counts = pool(ones, size, strides, low, given.get(4, False), True, 1)
        shares = constant(to_numpy(pool(ones, *args[1:]) / counts))
        total = value / shares.value
        op = self.step("pool", "avg_pool", [x], total, function="sum", geometry=geometry)
        return self.step("elementwise", "avg_pool", [op, shares], value, function="mul")


def _each(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(setting, rank).tolist())


def _on_numbers(
    func: Callable[..., Tensor],
    numbers: np.ndarray | Sequence[np.ndarray],
    *args: object,
    **kwargs: object,
) -> np.ndarray:
    """An operation applied to entries' numbers. Not every operation takes integers."""
    device = next((tensor.device for tensor in tensors([args])), None)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float64, device=device)

    data = tensor(numbers) if isinstance(numbers, np.ndarray) else [*map(tensor, numbers)]
    return to_numpy(func(data, *args, **kwargs)).astype(np.int32)
