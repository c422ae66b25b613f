"""The kernels of a PyTorch model, block by block.

With n outputs fₒ and the parameters θ that train, as in `kernels.empirical`:

    NNGP(x₁, x₂) = Σₒ fₒ(x₁) fₒ(x₂) / n        NTK(x₁, x₂) = Σₒ ∇θ fₒ(x₁) · ∇θ fₒ(x₂) / n
"""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from nnft import _memory, nn
from nnft.errors import InputError, NumericalError
from nnft.jobs.devices import devices
from nnft.jobs.scope import Scope, current, entered
from nnft.kernels._analytic.assembly import Blocks, Matrix, as_kernel, assemble, kinds_of
from nnft.models._kernel.request import Request, check_same_outputs
from nnft.models._kernel.selection import check_output_count
from nnft.models._kernel.torch_models.features import Features, Tile
from nnft.models._kernel.torch_models.forward import Forward
from nnft.models._kernel.torch_models.gram import Block, add_products
from nnft.models._kernel.torch_models.plan import Plan, plan_for
from nnft.models._kernel.torch_models.terms import widened
from nnft.models._kernel.torch_models.trial import (
    TRIAL_INPUTS,
    couples_rows,
    couples_values,
    narrow_readout,
    trial_batch,
)


def torch_kernel(model: torch.nn.Module, request: Request) -> nn.Kernel:
    forward, kinds = Forward(model, request), kinds_of(request.kind)
    # PyTorch's modes and generators belong to this thread, whatever job or devices JAX has.
    here = Scope(nested=current().nested or len(devices()) > 1)
    with forward.running(), torch.set_grad_enabled("ntk" in kinds), entered(here):
        like = widened(_first_outputs(forward, request))
        features = Features(forward, _is_coupled(forward, request), like.shape[1])
        if not features.coupled:
            narrow_readout(forward, request.rows[:TRIAL_INPUTS])
            room = _memory.memory_bytes(request.memory)
            if any(couples_values(forward, batch, room) for batch in request.batches):
                features = Features(forward, True, like.shape[1])
        plan = plan_for(features, request, like.element_size())
        return as_kernel(kinds, _assembled(features, plan, request, like))


def _first_outputs(forward: Forward, request: Request) -> Tensor:
    """The outputs at a few inputs, which are refused if they have no kernel."""
    found = [forward.outputs(trial_batch(forward, batch)) for batch in request.batches]
    check_same_outputs([output.shape[1] for output in found])
    if torch.is_grad_enabled():
        check_output_count(found[0].shape[1])
        if not found[0].requires_grad:
            raise InputError(
                "The outputs depend on no parameter that requires a gradient. Unfreeze one, or "
                "pass kind='nngp'."
            )
    if forward.drew and request.own_mode:
        raise InputError(
            "The model draws random numbers, as dropout does in training mode. Pass mode='eval' "
            "to switch that off, or mode='train' for the kernel of one draw."
        )
    return found[0].detach()


def _is_coupled(forward: Forward, request: Request) -> bool:
    if forward.uses_batch_statistics or forward.drew or forward.whole_batches_only:
        return True
    return any(couples_rows(forward, batch) for batch in request.batches)


def _assembled(features: Features, plan: Plan, request: Request, like: Tensor) -> np.ndarray:
    kinds, count, dtype = kinds_of(request.kind), features.outputs, like.numpy(force=True).dtype
    rows, columns = request.rows, request.batches[-1]
    groups = [range(count)[start : start + plan.outputs] for start in range(0, count, plan.outputs)]

    def summarise(of_rows: bool, start: int) -> Tile:
        batch = rows if of_rows else columns
        return Tile(features, batch, range(batch.size)[start : start + plan.inputs], plan.chunk)

    def ntk(left: Tile, right: Tile) -> Tensor:
        apart, inputs = request.blocks, (len(left.rows), len(right.rows))
        side = count if apart else 1
        total = like.new_zeros(side, inputs[0], side, inputs[1])
        for mine, theirs in product(groups, groups) if apart else zip(groups, groups, strict=True):
            one, other = left.gradients(mine), right.gradients(theirs)
            block = Block(inputs, (len(mine), len(theirs)), apart, one is other, plan.at_once)
            target = (
                total[mine.start : mine.stop, :, theirs.start : theirs.stop] if apart else total
            )
            part = like.new_zeros(target.shape)
            for name in filter(other.__contains__, one):
                add_products(part, one[name], other[name], features.forward.shapes[name], block)
            target += part
            del one, other  # before the next ones are made
        return total.permute(1, 3, 0, 2) if apart else total[0, :, 0] / count

    def nngp(left: Tile, right: Tile) -> Tensor:
        if request.blocks:
            return torch.einsum("io,jp->ijop", left.outputs(), right.outputs())
        return left.outputs() @ right.outputs().T / count

    def combine(left: Tile, right: Tile, extent: tuple[int, int], diagonal: bool) -> np.ndarray:
        # The NTK goes first: its passes give the outputs too.
        found = [ntk(left, right)] if "ntk" in kinds else []
        if "nngp" in kinds:
            found.insert(0, nngp(left, right))
        block = torch.stack(found).numpy(force=True)
        if not np.isfinite(block).all():
            raise NumericalError(
                "The outputs or their gradients are not finite in the model's dtype. "
                "models.check says where that begins."
            )
        return block

    shape = len(kinds), rows.size, columns.size, *((count, count) if request.blocks else ())
    matrix = Matrix(shape, dtype, request.columns is None, summarise, combine)
    return assemble(matrix, Blocks(plan.inputs, 1, plan.kept), request.out, None)
