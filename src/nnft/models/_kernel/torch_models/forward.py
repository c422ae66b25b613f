"""Forward passes of a PyTorch model: the same function each time, and only the chosen outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nnft.adapters.batch import Batch
from nnft.adapters.objective import first_output
from nnft.adapters.torch_models.adapter import TorchAdapter
from nnft.adapters.torch_models.fused_rnn import UNROLLED
from nnft.adapters.torch_models.global_state import seeded, without_recomputation
from nnft.adapters.torch_models.taping import tensors
from nnft.errors import InputError
from nnft.models._kernel.request import Request
from nnft.models._kernel.torch_models.graph import Graph


class _Rewriting(TorchFunctionMode):
    """Writes recurrent layers out as matrix products, and cuts the read-out down to some units."""

    def __init__(self, readout: Tensor | None, units: Tensor | None) -> None:
        super().__init__()
        self.readout, self.units = readout, units
        self.last_weight: Tensor | None = None
        self.largest = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: tuple[type, ...],
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        if (name := getattr(func, "__name__", "")) in UNROLLED:
            return UNROLLED[name](*args)
        if func is functional.linear and len(args) > 1 and not kwargs:
            self.last_weight = args[1]
            if self.units is not None and self.last_weight is self.readout:
                rows = self.units % len(args[1])
                args = args[0], *(w if w is None else w[rows] for w in args[1:])
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result._base is None:
            self.largest = max(self.largest, result.numel())
        return result


class Forward(TorchAdapter):
    """A model's chosen outputs, within `running`.

    Attributes:
        readout: The weights of a last linear layer, of which only the chosen units are calculated.
        last_weight: Those of the last linear layer in the latest pass.
        drew: Whether any pass has drawn random numbers.
        largest: The most numbers in any new tensor of the latest pass.
        whole_batches_only: Whether the model has failed on a part of a batch.
    """

    def __init__(self, model: torch.nn.Module, request: Request) -> None:
        super().__init__(model, request.rows, request.settings)
        self.request = request
        self.trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        if any(p.is_complex() for p in self.trained.values()):
            raise InputError(
                "The model has complex parameters, whose gradients have no real inner product. "
                "Keep their real and imaginary parts as two parameters."
            )
        self.shapes = {name: tuple(p.shape) for name, p in self.trained.items()}
        self.device = self._like.device
        self.readout: Tensor | None = None
        self.last_weight: Tensor | None = None
        self.drew = self.whole_batches_only = False
        self.largest = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._module.modules()]
        with self._running() as copies, without_recomputation():
            if self.request.own_mode:
                for module, training in modes:
                    module.training = training
            # A model that also holds its parameters in a plain list runs on the originals.
            self._names = {id(t): n for n, p in self.trained.items() for t in (p, copies[n])}
            self._buffers = [
                (module._buffers, name, buffer)
                for module, _ in modes
                for name, buffer in module._buffers.items()
                if module.training and buffer is not None
            ]
            yield

    @property
    def uses_batch_statistics(self) -> bool:
        norms = (
            m
            for m in self._module.modules()
            if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)
        )
        return any(norm.training or norm.running_mean is None for norm in norms)

    def graph(self, batch: Batch) -> Graph:
        return Graph(self.outputs(batch), self._names)

    def outputs(self, batch: Batch) -> Tensor:
        """Of shape (inputs, outputs)."""
        for table, name, buffer in self._buffers:  # a pass may update them, as spectral norm does
            table[name] = buffer.clone()
        selection = self.request.selection
        units = selection.units and torch.tensor(selection.units, device=self.device)
        rewriting = _Rewriting(self.readout, units)
        self.batch = batch  # for the message, should the model fail
        with seeded(self.settings.seed, self.device), self.explaining_failure():
            before = self._random_state()
            with rewriting:
                result = self._called(batch.map(self._tensor))
            self.drew |= not torch.equal(before, self._random_state())
        self.last_weight, self.largest = rewriting.last_weight, rewriting.largest
        output = first_output([t for t in tensors([result]) if t.is_floating_point()])
        if len(output) != batch.size or not output.numel():
            raise InputError(
                f"The model's output must have a row for each of the {batch.size} inputs, but has "
                f"shape {tuple(output.shape)}. Rearrange it with `call`."
            )
        if self.readout is not None:
            selection = selection._replace(units=None)
        weights = selection.token_weights(batch)
        chosen = selection(output, None if weights is None else output.new_tensor(weights))
        # The copy gives every graph a last node that is more than a parameter.
        return 1 * chosen.reshape(batch.size, -1)

    def _random_state(self) -> Tensor:
        if self.device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self.device.type).get_rng_state(self.device)
