"""As much of the inputs as a report can follow in some seconds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnft import nn
from nnft._memory import DEFAULT_MEMORY
from nnft.errors import InputError, TooLargeError
from nnft.nn._channels.replicas import Effort, least_work
from nnft.theory._propagation import channels
from nnft.theory._propagation.trunk import has

_USUAL_WORK, _MOST_WORK = 6e10, 2e11
"""In multiplications for one calculation: about three and ten seconds on one core."""
_PATIENCE = 0.06
_SMALLEST_SIZE, _FEW_ROWS, _SHORTEST_AXIS = 64, 4, 4


class Allowance(NamedTuple):
    inputs: nn.Inputs
    size: int
    """That of the populations."""


def effort_for(seed: int, effort: float) -> Effort:
    return Effort(None, None, seed, DEFAULT_MEMORY, _PATIENCE * effort)


def _halved(net: nn.Sequential, inputs: nn.Inputs) -> nn.Inputs | None:
    """The start of each sequence or the middle of each image, if the network takes that."""
    takes_ids = isinstance(net.layers[0], nn.Embedding) and inputs.x.ndim == 2
    positions = inputs.shape[1:] if takes_ids else inputs.shape[1:-1]
    if has(net, nn.Aggregate) or max(positions, default=0) < 2 * _SHORTEST_AXIS:
        return None
    window = [slice(None)]
    for length in positions:
        kept = length // 2 if length >= 2 * _SHORTEST_AXIS else length
        start = (length - kept) // 2 if len(positions) > 1 and inputs.mask is None else 0
        window.append(slice(start, start + kept))
    mask = None if inputs.mask is None else inputs.mask[*window]
    if mask is not None and not mask.reshape(len(mask), -1).any(1).all():
        return None
    try:
        return net.checked(nn.Inputs(inputs.x[*window], mask))
    except InputError:
        return None


def _allowances(net: nn.Sequential, inputs: nn.Inputs) -> Iterator[tuple[Allowance, float]]:
    """From the best on, each with the work that it may take. Cutting inputs short comes last."""
    usual, few, fewest = channels.usual_size(net), inputs[:_FEW_ROWS], inputs[:2]
    least = max(usual // 4, _SMALLEST_SIZE)
    if not net.keeps_rows_apart:  # a batch norm needs a batch, and a graph may belong to a row
        few = fewest = inputs if inputs.x.ndim == 2 or has(net, nn.Aggregate) else few
    for rows, size in (inputs, usual), (few, usual), (fewest, usual), (fewest, usual // 2):
        yield Allowance(rows, size), _USUAL_WORK
    part: nn.Inputs | None = fewest
    while part is not None:
        yield Allowance(part, least), _MOST_WORK
        last, part = part, _halved(net, part)
    yield Allowance(last, least), 2 * _MOST_WORK


def allowance(net: nn.Sequential, inputs: nn.Inputs, effort: float) -> Allowance:
    """The most rows, channels and positions whose profile is affordable."""
    work, extent = 0.0, 1
    for option, most in _allowances(net, inputs):
        most *= max(effort, 1)
        # Planning takes time too, and the work falls at most as the square of this.
        own_extent = option.inputs.x.size * option.size
        if work * (own_extent / extent) ** 2 <= most:
            work, extent = least_work(channels.profile_plan(net, *option)), own_extent
            if work <= most:
                return option
    raise TooLargeError(
        f"Even on a part of the inputs, it would take over {most:.0e} multiplications. Raise the "
        "effort, or use fewer layers or smaller inputs."
    )


def coupling_layers(
    net: nn.Sequential, inputs: nn.Inputs, layers: Sequence[int], effort: float
) -> Sequence[int]:
    """These layers, or the last alone. u falls with the number of positions, so none is cut."""
    size, most = channels.usual_size(net), _MOST_WORK * max(effort, 1)
    plan = channels.coupling_plan(net, inputs, layers, size)
    one_pass = least_work(plan)
    for chosen in layers, layers[-1:]:
        if (work := one_pass * (1 + 1.5 * len(chosen))) <= most:
            return chosen
    raise TooLargeError(
        f"With {plan.rows:,} inputs and positions it would take {work:.0e} multiplications, and "
        f"the limit is {most:.0e}. Raise the effort, or use smaller inputs."
    )
