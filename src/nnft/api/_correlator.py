"""`nnft.correlator`: the choice of formula for each order."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _memory, nn, sampling, theory
from nnft._checks import Entries
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.activations._kinds.builtin import PiecewiseLinear
from nnft.api._two_point import UnderflowError, sampled_two_point, two_point
from nnft.errors import NnftWarning, NoTheoryError
from nnft.nn._channels.replicas import Effort
from nnft.nn._inputs import check_rows, checked_inputs
from nnft.nn._mlp import HiddenLayer
from nnft.nn._sequential import as_network
from nnft.sampling import Ensemble
from nnft.theory._channels.tensors import SampledTensors
from nnft.theory._width.corrections import Tensor, by_either_method
from nnft.theory._width.mlp import checked_mlp, gaussian_mlp
from nnft.theory._width.validity import (
    ERROR_PER_COUPLING,
    WORST_ERROR,
    check_four_point,
    disproved_entry,
    extreme_rows,
    refuse_if_poor,
    too_narrow,
)

_NARROW = {4: 16, 6: 64, 8: 128}  # hidden widths below which that estimate can fail
_CHECKING_DRAWS = 2**17


def correlator(
    ensemble: Ensemble,
    x: ArrayLike | nn.Inputs,
    order: int = 2,
    *,
    at: Entries | None = None,
    exact: bool = False,
    normalize: bool = False,
    rtol: float | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
) -> Tensor:
    """Calculate the connected correlator of one output, to leading order in 1/width.

    Orders 2 and 4 work at any inputs, and 6 and 8 at one input. Odd orders vanish. Where the
    leading order would be off by more than 2% at order 2, or 15% at higher ones, the next order or
    an exact formula is used. Without one, `NoTheoryError` points to `nnft.measure`.

    The result is an array where formulas or recursions apply. For other networks it is an
    `Estimate`, from sampled channels.

    Args:
        ensemble: A field theory, or a network. Order 4 needs one that ends in a Dense layer, and
            higher orders or `exact` a Gaussian MLP.
        x: The P inputs, as an array or as `nn.Inputs`.
        order: The result has shape (P,)*order.
        at: Chosen entries, as tuples of row numbers. The result then has shape (len(at),).
        exact: Give all orders in 1/width, or raise `NoTheoryError`. They are known up to order 64
            at one input for relu, leaky_relu, abs and linear, and at orders 2 and 4 for one hidden
            layer.
        normalize: Divide by the standard deviation at each index, as `measure` does.
        rtol: The error wanted of an `Estimate`, as in `theory.corrections`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.

    Examples:
        One hidden layer of n ReLU units has an excess kurtosis of 15/n.

        >>> import nnft
        >>> net = nnft.nn.mlp([100], "relu")
        >>> round(nnft.correlator(net, [[1.0]], order=4, normalize=True).item(), 6)
        0.15
    """
    exact, normalize = _checks.flag("exact", exact), _checks.flag("normalize", normalize)
    if hasattr(ensemble, "correlator"):  # a field theory knows its own, at all orders in 1/width
        return ensemble.correlator(x, order, at=at, normalize=normalize, memory=memory)
    net = as_network(ensemble)
    inputs, order = checked_inputs("x", x), _checks.integer("order", order, 1, 64)
    x = inputs.x
    entries = None if at is None else _checks.entries(at, order, len(x))
    effort, mlp = Effort.checked(rtol, None, seed, memory), gaussian_mlp(net)
    if not exact and order == 2:
        try:
            return two_point(net, inputs, entries, normalize, memory)
        except NoTheoryError as error:
            has_positions = len(net.output_shape(x.shape[1:])) > 1
            if mlp is not None or has_positions or isinstance(error, UnderflowError):
                raise
        return sampled_two_point(net, inputs, entries, normalize, effort)
    if not exact and order == 4 and mlp is None:
        return _four_point(net, inputs, entries, normalize, effort)
    hidden = (mlp or checked_mlp(net)).hidden
    check_rows("x", x.shape)
    if order % 2 or (not hidden and order > 2):
        if entries is None:
            _memory.tensor_fits(order, len(x), 8 * len(x) ** order, memory)
        return np.zeros((len(x),) * order if entries is None else len(entries))

    all_linear = all(isinstance(layer.activation, nn.Linear) for layer in hidden)
    leading_is_exact = (len(hidden) <= 1 and order <= 8) or (order == 2 and all_linear)
    if not (exact or leading_is_exact) and order in ERROR_PER_COUPLING:
        exact = _needs_exact_formula(net, hidden, x, entries, order)
    if order > 4 or (exact and not leading_is_exact):
        return _at_one_input(net, x, order, entries, exact and not leading_is_exact, normalize)
    if order == 4:
        return theory.four_point(net, x, at=at, normalize=normalize, memory=memory)
    return two_point(net, inputs, entries, normalize, memory)


def _four_point(
    net: nn.Sequential, x: nn.Inputs, entries: np.ndarray | None, normalize: bool, effort: Effort
) -> Tensor:
    """κ₄ of any network but a Gaussian MLP, if u is small enough for the leading order."""
    used = range(len(x)) if entries is None else np.unique(entries)
    diagonal, _ = by_either_method(net, x, [(i,) * 4 for i in used], True, "auto", effort)
    at = None if entries is None else entries.tolist()
    if diagonal is not None:
        check_four_point(net, diagonal.V.max())
        return theory.four_point(net, x, at=at, normalize=normalize, memory=effort.memory)
    sampled = SampledTensors(net, x, at, normalize, effort)
    found = sampled.read("four_point")
    if not sampled.is_exact:
        refuse_if_poor(ERROR_PER_COUPLING[4] * sampled.largest_u + 2 * sampled.shift_by_heads())
    return found


def _needs_exact_formula(
    net: nn.Sequential,
    hidden: list[HiddenLayer],
    x: np.ndarray,
    entries: np.ndarray | None,
    order: int,
) -> bool:
    """False if the leading order will do, and `NoTheoryError` if neither it nor a formula will."""
    rows = x if entries is None else x[np.unique(entries)]
    error = _leading_error(net, rows, order)
    piecewise = all(isinstance(layer.activation, PiecewiseLinear) for layer in hidden)
    if error > WORST_ERROR and piecewise and _one_input_each(x, entries):
        return True
    refuse_if_poor(error)
    if not piecewise and min(layer.width for layer in hidden[:-1]) < _NARROW[order]:
        _check_cumulant_by_draws(net, rows, order)
    return False


def _leading_error(net: nn.Sequential, x: np.ndarray, order: int) -> float:
    """An estimate of the leading order's relative error, at the worst input."""
    flow = theory.flow(net, x)
    u, u3 = flow.u[-1], flow.u3[-1]
    # A log-normal G has u₃ = 3u². Where one narrow layer skews it more, that sets the next order.
    coupling = np.maximum(u, np.abs(u3) / (3 * np.where(u > 0, u, np.inf)))
    return float((ERROR_PER_COUPLING[order] * coupling + np.abs(flow.shift[-1])).max())


def _check_cumulant_by_draws(net: nn.Sequential, x: np.ndarray, order: int) -> None:
    """A narrow layer's rare small variances can dominate after a curved activation."""
    rows = x[np.unique(extreme_rows(x))]
    leading = theory.flow(net, rows).output_cumulant(order, normalize=True)
    at = [(row,) * order for row in range(len(rows))]
    with warnings.catch_warnings(action="ignore", category=NnftWarning):
        drawn = sampling.measure(net, rows, order, _CHECKING_DRAWS, at=at, normalize=True)
    # Heavy tails are those rare variances, so they count against the leading order.
    worst = disproved_entry(drawn - leading, WORST_ERROR * np.abs(drawn.value), drawn.reliable)
    if worst is not None:
        raise too_narrow(
            f"normalised, the leading order is {leading[worst]:.3g}, and {_CHECKING_DRAWS:,} "
            f"drawn networks give {drawn[worst]}"
        )


def _one_input_each(x: np.ndarray, entries: np.ndarray | None) -> bool:
    return len(x) == 1 if entries is None else not np.ptp(entries, axis=1).any()


def _at_one_input(
    net: nn.Sequential,
    x: np.ndarray,
    order: int,
    entries: np.ndarray | None,
    exact: bool,
    normalize: bool,
) -> np.ndarray:
    if not _one_input_each(x, entries):
        raise NoTheoryError(
            f"{'The exact correlator' if exact else f'Order {order}'} is known at one input only. "
            f"Choose such entries with at=[{(0,) * order}], or use nnft.measure."
        )
    rows = x if entries is None else x[entries[:, 0]]
    if exact:
        values = [theory.exact_cumulant(net, row[None], order, normalize=normalize) for row in rows]
    elif order <= 8:
        values = theory.flow(net, rows).output_cumulant(order, normalize=normalize).tolist()
    else:
        raise NoTheoryError(
            f"Order {order} has no leading-order formula here. For relu, leaky_relu, abs and "
            "linear networks, pass exact=True."
        )
    return np.reshape(values, (1,) * order if entries is None else -1)
