"""PyTorch models."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.autograd.graph import GradientEdge, disable_saved_tensors_hooks, get_gradient_edge

from nnft import _checks
from nnft.adapters.adapter import (
    MOMENTUM,
    NO_HOOKS,
    Adapter,
    AfterSteps,
    Backward,
    Hooks,
    Recording,
    Rescale,
    Settings,
    as_internal_error,
)
from nnft.adapters.batch import Batch, arguments, to_numpy
from nnft.adapters.objective import Targets, first_output, loss_among, random_direction
from nnft.adapters.operations import Operation, Pass, constant
from nnft.adapters.tape import Tape
from nnft.adapters.torch_models.cells import CellReader
from nnft.adapters.torch_models.global_state import on_copies, seeded, without_recomputation
from nnft.adapters.torch_models.reading import Reader
from nnft.adapters.torch_models.storages import value_of
from nnft.adapters.torch_models.taping import Reached, Watcher, tensors
from nnft.adapters.types import Call, Data, Tensor
from nnft.errors import InputError

_CHECKPOINTS = "The model uses activation checkpointing."
_RECIPE_CODE = """\
with torch.no_grad():
    for name, parameter in getattr(model, "_orig_mod", model).named_parameters():
        if name in RECIPE:
            parameter.copy_(torch.tensor(RECIPE[name](parameter.double().cpu().numpy())))"""


class _WatchedPass(NamedTuple):
    watcher: Watcher
    copies: dict[str, torch.Tensor]
    """The tensors that stood in for the parameters."""
    result: object


class _Objective(NamedTuple):
    value: torch.Tensor
    """The scalar to differentiate."""
    is_loss: bool
    logits: np.ndarray | None
    """The first output, unless a loss function hid it."""


class TorchAdapter(Adapter):
    framework = "PyTorch"

    def __init__(self, model: torch.nn.Module, batch: Batch, settings: Settings) -> None:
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
        """A tensor with the dtype and the device that inputs are given."""
        self._checkpoints = False

    @classmethod
    def pretrained(cls, model: torch.nn.Module) -> bool:
        # Only `from_pretrained` sets this. `name_or_path` also comes with a hub's config alone.
        return any("_weight_conversions" in vars(module) for module in model.modules())

    @classmethod
    def names(cls, model: torch.nn.Module, part: object) -> list[str]:
        parts = *_uncompiled(model).named_modules(), *_uncompiled(model).named_parameters()
        return [name for name, candidate in parts if candidate is part]

    @cached_property
    def tape(self) -> Tape:
        watcher, _, result = self._watched()
        numbers = (watcher.number(tensor) for tensor in tensors([result]))
        outputs = tuple(number for number in numbers if number is not None)
        frozen = frozenset(n for n, tensor in self._parameters.items() if not tensor.requires_grad)
        return Tape(watcher.ops, outputs, watcher.batch_norm, watcher.dropout, frozen)

    def run(
        self,
        keep: Collection[int],
        rescale: Rescale | None = None,
        hooks: Hooks = NO_HOOKS,
        tracked: str | None = None,
    ) -> Recording:
        recording, ops = _TorchRecording(), self.tape.ops

        def reached(number: int, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
            if number not in keep and number not in hooks:
                return tensor
            if tensor.shape != ops[number].shape:
                raise _not_repeatable()
            if number in keep:
                tensor = recording.keep(number, tensor, in_place)
                if rescale is not None and (factor := rescale(number, recording)) != 1:
                    tensor = recording.keep(number, tensor.mul_(factor), True)
            if number in hooks:
                hooks[number](to_numpy(tensor))
            return tensor

        watcher, copies, result = self._watched(reached)
        for tensor in tensors([result]):
            watcher.recognised(tensor)
        if watcher.count != len(ops):
            raise _not_repeatable()
        if tracked is not None:
            with _with_gradients():
                objective = _objective(result).value
            recording.tracked = objective, [copies[tracked], self._parameters[tracked]]
        return recording

    def backward(self, replaced: Mapping[str, np.ndarray] = {}, seed: int = 0) -> Backward:
        names = [name for name, tensor in self._parameters.items() if tensor.requires_grad]
        with self._running(seed) as copies, without_recomputation(), self.explaining_failure():
            for name, array in replaced.items():
                copies[name].detach().copy_(torch.tensor(array))
            result = self._called(self.batch.map(self._tensor), self.settings.loss)
            objective, is_loss, logits = _objective(result, self.settings.loss is not None)
            pairs = [[copies[name], self._parameters[name]] for name in names]
            gradients = dict(zip(names, _gradients(objective, pairs), strict=True))
        return Backward(objective.item() if is_loss else None, gradients, logits)

    def output(self) -> torch.Tensor:
        with self._running(), self.explaining_failure():
            return first_output(_floats(self._called(self.batch.map(self._tensor))))

    def operations(self, replaced: Mapping[str, np.ndarray], fixed: Collection[str]) -> Pass:
        model = _uncompiled(self.with_parameters(replaced))
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.requires_grad_()
        own = type(self)(
            model.float() if self._like.itemsize < 4 else model, self.batch, self.settings
        )
        return own._read(fixed)

    def _read(self, fixed: Collection[str]) -> Pass:
        reader, first = Reader(), self.batch.first

        def entered(array: Tensor) -> torch.Tensor:
            tensor = self._tensor(array)
            if array is first:
                reader.storages.fill(
                    tensor, Operation("input", "input", (), value_of(tensor)), False
                )
            return tensor

        with self._running(copies=False), as_internal_error("reading the model's operations"):
            for name, tensor in self._parameters.items():
                value = to_numpy(tensor)
                op = (
                    constant(value, name)
                    if name in fixed
                    else Operation("parameter", name, (), value)
                )
                reader.storages.fill(tensor, op, name not in fixed)
            data = self.batch.map(entered)
            with without_recomputation(), reader.following(self._module), CellReader(reader):
                result = self._called(data)
            output = reader.read(first_output(_floats(result)))
        return Pass(reader.branching or output, reader.resolution)

    def batch_axis(self, number: int) -> int | None:
        axes = self.axes_of_batch_size(number)
        if axes[:2] == [0, 1] and len(self.tape.ops[number].shape) == 3:
            modules = self._module.modules()
            time_first = any(vars(module).get("batch_first") is False for module in modules)
            return 1 if time_first else 0
        return axes[0] if axes else None

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._parameters.items()}

    @property
    def largest_number(self) -> float:
        return torch.finfo(self._like.dtype).max

    def read(self, name: str) -> np.ndarray:
        return to_numpy(self._parameters[name])

    def with_parameters(self, parameters: Mapping[str, np.ndarray]) -> torch.nn.Module:
        # Pruning and the older weight normalisation leave a weight in a graph, which has no copy.
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        in_graphs = (v for v in attributes if isinstance(v, torch.Tensor) and not v.is_leaf)
        model = copy.deepcopy(self.model, {id(v): v.detach().clone() for v in in_graphs})
        with torch.no_grad():
            for name, tensor in _uncompiled(model).named_parameters():
                if name in parameters:
                    tensor.copy_(torch.tensor(parameters[name]))
        return model

    def trainable_copy(self) -> torch.nn.Module:
        model = self.with_parameters({})
        return model.float() if self._like.dtype == torch.float16 else model

    def optimizer(self, name: str, rate: float, momentum: bool = False) -> torch.optim.Optimizer:
        if name == "adam":
            return torch.optim.Adam(self._parameters.values(), rate, foreach=True)
        return torch.optim.SGD(self._parameters.values(), rate, MOMENTUM if momentum else 0)

    def after_steps(
        self, optimizer: torch.optim.Optimizer, steps: int, targets: Targets | None = None
    ) -> AfterSteps:
        _checks.instance("optimizer(…)", optimizer, torch.optim.Optimizer, "a PyTorch optimiser")
        if callable(getattr(optimizer, "train", None)):  # schedule-free optimisers have modes
            optimizer.train()
        losses: dict[int, float] = {}

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            with _with_gradients(), self.explaining_failure():
                result = self._called(self.batch.map(self._tensor), self.settings.loss)
                if targets is None:
                    loss = _objective(result, self.settings.loss is not None).value
                else:
                    output = first_output(_floats(result))
                    loss = targets.loss(output, output.new_tensor, torch.log_softmax)
                loss.backward()
            losses.setdefault(step, loss.item())
            return loss

        with self._running(copies=False):
            for step in range(steps):  # noqa: B007
                optimizer.step(closure)
        return AfterSteps(self.model, np.array(list(losses.values())))

    def recipe_code(self, rows: bool) -> str:
        return "import torch\n\n" + _RECIPE_CODE

    def _tensor(self, array: Tensor) -> torch.Tensor:
        """A private copy on the model's device: an in-place layer may overwrite its input."""
        if not isinstance(array, torch.Tensor):
            array = torch.from_numpy(np.array(to_numpy(array)))
        dtype = self._like.dtype if array.is_floating_point() else None
        return array.detach().to(self._like.device, dtype, copy=True)

    @contextmanager
    def _running(self, seed: int = 0, copies: bool = True) -> Iterator[dict[str, torch.Tensor]]:
        """The model in its mode, on copies of its tensors, which are given by name."""
        with (
            _with_gradients(),
            on_copies(self._module, copies) as stand_ins,
            seeded(self.settings.seed + seed, self._like.device),
        ):
            self._module.train(self.settings.training)
            yield {name: stand_ins[id(tensor)] for name, tensor in self._parameters.items()}

    def _called(self, data: Data, call: Call | None = None) -> object:
        args, kwargs = arguments(data)
        if call := call or self.settings.call:
            return call(self._module, data)
        return self._module(*args, **kwargs)

    def _watched(self, reached: Reached | None = None) -> _WatchedPass:
        """One pass under a `Watcher`. If it fails, a plain pass says whose fault that is."""
        try:
            return self._watched_once(reached)
        except Exception as error:
            if _CHECKPOINTS in str(error) and not self._checkpoints:
                self._checkpoints = True
                return self._watched(reached)
            with self._running(), self.explaining_failure():
                self._called(self.batch.map(self._tensor))
            with as_internal_error("following the model's operations"):
                raise

    def _watched_once(self, reached: Reached | None) -> _WatchedPass:
        watcher = Watcher(reached)
        watcher.checkpoints = self._checkpoints
        # Keeping checkpointed values slows every operation, so it waits until it is needed.
        detecting = (
            nullcontext() if self._checkpoints else disable_saved_tensors_hooks(_CHECKPOINTS)
        )
        with self._running() as copies, without_recomputation(), detecting:
            for tensor in copies.values():  # frozen weights too, so that every value has a graph
                if not tensor.requires_grad and tensor.is_floating_point():
                    tensor.requires_grad_()
            watcher.declare([*self._parameters.items(), *copies.items()])
            first = self.batch.first_floats

            def entered(array: Tensor) -> torch.Tensor:
                tensor = self._tensor(array)
                return watcher.enter(tensor.requires_grad_().clone() if array is first else tensor)

            data = self.batch.map(entered)
            with watcher:
                return _WatchedPass(watcher, copies, self._called(data))


@contextmanager
def _with_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _floats(result: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors([result]) if tensor.is_floating_point()]


def _objective(result: object, from_loss: bool = False) -> _Objective:
    """The loss in a result, or else a random direction of its outputs."""
    outputs = _floats(result)
    logits = next((to_numpy(output) for output in outputs if output.ndim), None)
    if (loss := loss_among(result, outputs, from_loss)) is not None:
        return _Objective(loss, True, None if from_loss else logits)
    direction = random_direction(outputs, lambda signs, like: like.new_tensor(signs))
    return _Objective(direction, False, logits)


def _gradients(objective: torch.Tensor, pairs: list[list[torch.Tensor]]) -> list[np.ndarray | None]:
    """The gradient of each [copy, original] of a parameter, whichever of them the model used.

    A model that also holds its parameters in a plain list runs on the originals.
    """
    wanted = [tensor for pair in pairs for tensor in pair if tensor.requires_grad]
    if not (wanted and objective.requires_grad):
        return [None] * len(pairs)
    found = torch.autograd.grad(objective, wanted, allow_unused=True, retain_graph=True)
    by_tensor = {id(t): g for t, g in zip(wanted, found, strict=True) if g is not None}
    gradients = (by_tensor.get(id(copy), by_tensor.get(id(original))) for copy, original in pairs)
    return [None if gradient is None else to_numpy(gradient.to_dense()) for gradient in gradients]


class _TorchRecording(Recording):
    def __init__(self) -> None:
        self._values: dict[int, torch.Tensor] = {}
        self._edges: dict[int, GradientEdge] = {}
        self.tracked: tuple[torch.Tensor, list[torch.Tensor]]

    def keep(self, number: int, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        """Record a value, and return the tensor to go on with, which later layers may overwrite."""
        if torch.is_grad_enabled():
            if not tensor.requires_grad:
                zero = tensor.new_zeros((), requires_grad=True)
                tensor = tensor.add_(zero) if in_place else tensor + zero
            self._edges[number] = get_gradient_edge(tensor)
        self._values[number] = tensor.detach().clone() if in_place else tensor.detach()
        return tensor if in_place else tensor.clone()

    def value(self, number: int) -> np.ndarray:
        return to_numpy(self._values[number])

    def pull(self, end: int, cotangent: np.ndarray, starts: Sequence[int]) -> list[np.ndarray]:
        if not all(map(self.follows, [end, *starts])):
            return [np.full_like(self.value(start), np.nan) for start in starts]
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

    def follows(self, number: int) -> bool:
        return number in self._edges

    def tracked_gradient(self) -> np.ndarray:
        objective, pair = self.tracked
        (gradient,) = _gradients(objective, [pair])
        return np.zeros(()) if gradient is None else gradient


def _uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def _not_repeatable() -> InputError:
    return InputError(
        "The model ran different operations in two passes over the same batch, with the same "
        "seeds, so its blocks cannot be followed. Remove the randomness or state that decides them."
    )
