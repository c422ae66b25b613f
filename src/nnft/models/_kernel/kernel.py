"""`models.kernel`: its arguments, and the choice between the frameworks."""

from importlib import import_module

from nnft import _checks, _memory, nn
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.adapters.adapter import Settings
from nnft.adapters.batch import Batch
from nnft.adapters.frameworks import adapt
from nnft.adapters.jax_models.adapter import JaxAdapter
from nnft.adapters.types import Call, Data, Model
from nnft.kernels._analytic.assembly import kinds_of
from nnft.models._kernel.jax_kernel import jax_kernel
from nnft.models._kernel.request import Request
from nnft.models._kernel.selection import Outputs, Selection


def kernel(
    model: Model,
    x1: Data,
    x2: Data | None = None,
    *,
    kind: str = "both",
    blocks: bool = False,
    outputs: Outputs | None = None,
    position: int | str | None = None,
    call: Call | None = None,
    mode: str | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    memory: Memory = DEFAULT_MEMORY,
    max_operations: float = 1e15,
) -> nn.Kernel:
    """f(x₁)·f(x₂) and ∇f(x₁)·∇f(x₂) of a model, averaged over its outputs: shape (P1, P2).

    The scale is that of `kernels.empirical`. Frozen parameters do not count. The model, its
    buffers, gradients and mode, and the global random state are left as they were.

    Args:
        model: A PyTorch, Hugging Face, Flax or Equinox model, as for `check`.
        x1: Inputs, one in each row: an array, a tuple of arguments or a dict of keywords. They are
            moved to the model's dtype and device.
        x2: The inputs of the columns, if not `x1` again.
        kind: "nngp", "ntk" or "both".
        blocks: Keep the outputs apart, in the shape (P1, P2, outputs, outputs).
        outputs: Indices along the last axis of the model's first output: classes, or token ids.
        position: For an output of shape (inputs, tokens, units), the index of one token, or
            "mean". Padding does not count, so -1 is each input's last real token.
        call: `call(model, batch)` gives the outputs, if `model(batch)` does not.
        mode: "train" or "eval". By default a PyTorch model's own, and "eval" for a JAX model.
        seed: Of the dropout masks, with `mode="train"`.
        out: A file for the result, as for `nnft.kernel`.
        memory: The budget for working memory, beside a copy of the parameters and one gradient.
        max_operations: A PyTorch job is refused if it would take more floating-point operations.
            The default is some hours of one core.

    Returns:
        NumPy arrays, in float64 for a float64 model and otherwise in float32.

    Examples:
        The gradient of w·x + b is (x, 1):

        >>> import torch
        >>> from nnft import models
        >>> x = torch.tensor([[1.0, 0.0], [1.0, 2.0]])
        >>> models.kernel(torch.nn.Linear(2, 3), x).ntk
        array([[2., 2.],
               [2., 6.]], dtype=float32)
    """
    _checks.concrete("kernel(…)", (model, x1, x2), "kernels.pure_empirical")
    kinds_of(kind)
    _memory.memory_bytes(memory)
    request = Request(
        rows=Batch.of(x1, least=1, name="x1"),
        columns=None if x2 is None else Batch.of(x2, least=1, name="x2"),
        selection=Selection.of(outputs, position),
        settings=Settings.of("eval" if mode is None else mode, call, seed),
        own_mode=mode is None,
        kind=kind,
        blocks=_checks.flag("blocks", blocks),
        out=out,
        memory=memory,
        max_operations=_checks.real("max_operations", max_operations, 0),
    )
    adapter = adapt(model, request.rows, request.settings)
    if isinstance(adapter, JaxAdapter):
        return jax_kernel(adapter, request)
    return import_module("nnft.models._kernel.torch_models.kernel").torch_kernel(model, request)
