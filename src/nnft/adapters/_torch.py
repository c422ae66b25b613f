"""PyTorch models."""

import copy
import random
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import disable_saved_tensors_hooks, get_gradient_edge

from nnft import _checks
from nnft.adapters._adapter import Adapter, LossGradient, Recording, Settings, Visit
from nnft.adapters._batch import Batch, arguments, to_numpy
from nnft.adapters._tape import Tape
from nnft.adapters._torch_tape import Watcher, tensors
from nnft.errors import InputError

_GLOBAL_GENERATORS = threading.RLock()
_NO_GRAPH = (
    "A block runs under gradient checkpointing, torch.no_grad or a custom autograd function, where "
    "its gradients cannot be followed. Turn that off for the check, or choose other `blocks`."
)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python, and put them back afterwards."""
    if device is None and torch.cuda.is_initialized():
        device = torch.device("cuda")
    devices = [] if device is None or device.type == "cpu" else [device]
    kind = devices[0].type if devices else "cpu"
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices, device_type=kind):
        states = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            for used in devices:
                state = torch.Generator(used).manual_seed(seed).get_state()
                torch.get_device_module(kind).set_rng_state(state, used)
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


class TorchAdapter(Adapter):
    framework = "PyTorch"

    def __init__(self, model: Any, batch: Batch, settings: Settings) -> None:
        super().__init__(model, batch, settings)
        self._module = _uncompiled(model)
        self._parameters = dict(self._module.named_parameters())
        if any(torch.nn.parameter.is_lazy(p) or p.is_meta for p in self._parameters.values()):
            raise InputError(
                "The model has lazy or meta parameters, which hold no values yet. Run it once, or "
                "move it to a real device, and then check it."
            )
        floats = (p for p in self._parameters.values() if p.is_floating_point())
        self._like = next(floats, torch.empty(0))

    @classmethod
    def pretrained(cls, model: Any) -> bool:
        # Only `from_pretrained` sets this. `name_or_path` also comes with a hub's config alone.
        return any("_weight_conversions" in vars(module) for module in model.modules())

    @classmethod
    def names(cls, model: Any, part: Any) -> list[str]:
        return [name for name, module in _uncompiled(model).named_modules() if module is part]

    @cached_property
    def tape(self) -> Tape:
        watcher = Watcher(self._parameters)
        with torch.no_grad(), self.explaining_failure():
            numbers = [watcher.number(tensor) for tensor in tensors([self._watched(watcher)])]
        outputs = tuple(number for number in numbers if number is not None)
        return Tape(watcher.ops, outputs, watcher.batch_norm, watcher.dropout)

    def run(self, keep: Collection[int], visit: Visit | None = None) -> Recording:
        recording, ops = _TorchRecording(), self.tape.ops

        def reached(number: int, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
            if number not in keep:
                return tensor
            if tensor.shape != ops[number].shape:
                raise _not_repeatable()
            if not torch.is_grad_enabled():
                raise InputError(_NO_GRAPH)
            tensor = recording.keep(number, tensor, in_place)
            if visit is not None and (factor := visit(number, recording)) != 1:
                tensor = recording.keep(number, tensor.mul_(factor), True)
            return tensor

        watcher = Watcher(self._parameters, reached)
        with (
            self.explaining_failure(),
            torch.inference_mode(False),
            torch.enable_grad(),
            disable_saved_tensors_hooks(_NO_GRAPH),  # a recomputation would touch the real buffers
        ):
            self._watched(watcher)
        if watcher.count != len(ops):
            raise _not_repeatable()
        return recording

    def output(self) -> Any:
        with self.explaining_failure():
            result = self._call(self.batch.map(self._tensor))
        for tensor in tensors([result]):
            if tensor.is_floating_point() and tensor.ndim:
                return tensor
        raise InputError("The model returns no floating-point array. Choose one with `call`.")

    def batch_axis(self, number: int) -> int | None:
        axes = self.axes_of_batch_size(number)
        if axes[:2] == [0, 1] and len(self.tape.ops[number].shape) == 3:
            return int(any(vars(m).get("batch_first") is False for m in self._module.modules()))
        return axes[0] if axes else None

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._parameters.items()}

    @property
    def largest_number(self) -> float:
        return torch.finfo(self._like.dtype).max

    def read(self, name: str) -> np.ndarray:
        return to_numpy(self._parameters[name])

    def written(self, parameters: Mapping[str, np.ndarray]) -> Any:
        model = copy.deepcopy(self.model)
        with torch.no_grad():
            for name, tensor in _uncompiled(model).named_parameters():
                if name in parameters:
                    tensor.copy_(torch.tensor(parameters[name]))
        return model

    def optimizer(self, name: str, rate: float) -> Any:
        kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name]
        return kind(self._parameters.values(), lr=rate)

    def after_steps(self, optimizer: Any, loss_gradient: LossGradient, steps: int) -> Any:
        _checks.instance("optimizer(…)", optimizer, torch.optim.Optimizer, "a PyTorch optimiser")
        with torch.enable_grad():
            for _ in range(steps):
                optimizer.zero_grad()
                output = self.output()
                output.backward(torch.tensor(loss_gradient(to_numpy(output))).to(output))
                optimizer.step()
        return self.model

    def _tensor(self, array: Any) -> torch.Tensor:
        """A private copy on the model's device: an in-place layer may overwrite its input."""
        if not isinstance(array, torch.Tensor):
            array = torch.from_numpy(np.array(to_numpy(array)))
        dtype = self._like.dtype if array.is_floating_point() else None
        return array.detach().to(self._like.device, dtype, copy=True)

    def _watched(self, watcher: Watcher) -> Any:
        return self._call(self.batch.map(lambda array: watcher.enter(self._tensor(array))), watcher)

    def _call(self, data: Any, watcher: Watcher | None = None) -> Any:
        args, kwargs = arguments(data)
        call = self.settings.call or (lambda model, _: model(*args, **kwargs))
        with _restoring(self._module), seeded(self.settings.seed, self._like.device):
            self._module.train(self.settings.training)
            if watcher is None:
                return call(self._module, data)
            with watcher:
                return call(self._module, data)


class _TorchRecording(Recording):
    def __init__(self) -> None:
        self._values: dict[int, torch.Tensor] = {}
        self._edges: dict[int, Any] = {}

    def keep(self, number: int, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        """Record a value, and return the tensor to go on with, which later layers may overwrite."""
        if not tensor.requires_grad:  # integer inputs and frozen weights start no graph
            zero = tensor.new_zeros((), requires_grad=True)
            tensor = tensor.add_(zero) if in_place else tensor + zero
        self._edges[number] = get_gradient_edge(tensor)
        self._values[number] = tensor.detach().clone() if in_place else tensor.detach()
        return tensor if in_place else tensor.clone()

    def value(self, number: int) -> np.ndarray:
        return to_numpy(self._values[number])

    def pull(self, end: int, cotangent: np.ndarray, starts: Sequence[int]) -> list[np.ndarray]:
        gradients = torch.autograd.grad(
            [self._edges[end]],
            [self._edges[start] for start in starts],
            [torch.from_numpy(cotangent).to(self._values[end])],
            retain_graph=True,
            allow_unused=True,
        )
        return [
            np.zeros_like(self.value(start)) if gradient is None else to_numpy(gradient)
            for start, gradient in zip(starts, gradients, strict=True)
        ]


@contextmanager
def _restoring(model: Any) -> Iterator[None]:
    """Run on copies of the buffers; afterwards each module has its old attributes and mode."""
    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for attributes, _ in saved:
            if attributes.get("gradient_checkpointing") is True:  # Hugging Face's switch
                attributes["gradient_checkpointing"] = False
            attributes["_buffers"] = {
                name: None if buffer is None else buffer.clone()
                for name, buffer in attributes["_buffers"].items()
            }
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _not_repeatable() -> InputError:
    return InputError(
        "The model ran different operations in two passes over the same batch, with the same "
        "seeds, so its blocks cannot be followed. Remove the randomness or state that decides them."
    )
