"""`nnft.correlator`: the choice of formula for each order."""

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, kernels, nn, theory
from nnft._checks import DEFAULT_MEMORY, Entries, Memory
from nnft.errors import ExpansionWarning, NoTheoryError
from nnft.sampling import Ensemble

_POOR_COUPLING = 0.25


def correlator(
    net: Ensemble,
    x: ArrayLike,
    order: int = 2,
    *,
    at: Entries | None = None,
    exact: bool = False,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
) -> np.ndarray:
    """Calculate the connected correlator of one output, to leading order in 1/width.

    Orders 2 and 4 work at any inputs, and 6 and 8 at one input. Odd orders vanish. The relative
    error is about u = V/K², and an `ExpansionWarning` says when that is large.

    Args:
        net: A field theory, or a network. Order 2 needs one with a kernel, order 4 one that
            `theory.corrections` covers, and other orders or `exact` a Gaussian MLP.
        x: The P inputs, of shape (P, features).
        order: The result has shape (P,)*order.
        at: Chosen entries, as tuples of row numbers. The result then has shape (len(at),).
        exact: Give all orders in 1/width, or raise `NoTheoryError`. They are known up to order 64
            at one input for relu, leaky_relu, abs and linear, and at orders 2 and 4 for one hidden
            layer.
        normalize: Divide by the standard deviation at each index, as `measure` does.
        memory: The budget for working memory.
    """
    exact, normalize = _checks.flag("exact", exact), _checks.flag("normalize", normalize)
    if hasattr(net, "correlator"):  # a field theory knows its own, at all orders in 1/width
        return net.correlator(x, order, at=at, normalize=normalize, memory=memory)
    net = nn.as_network(net)
    inputs, order = nn.checked_inputs("x", x), _checks.integer("order", order, 1, 64)
    x = inputs.x
    entries = None if at is None else _checks.entries(at, order, len(x))
    if not exact and order in (2, 4) and not theory.is_dense(net):
        if order == 2:
            return _two_point(net, inputs, entries, normalize, memory)
        used = range(len(x)) if entries is None else np.unique(entries)
        own = theory.four_point(net, x, at=[(i,) * 4 for i in used], normalize=True, memory=memory)
        _warn_if_poor(own.max() / 3, order)
        return theory.four_point(net, x, at=at, normalize=normalize, memory=memory)
    _, hidden = theory.stages(net)
    nn.check_rows("x", x.shape)
    if order % 2 or (not hidden and order > 2):
        if entries is None:
            _checks.tensor_fits(order, len(x), 8 * len(x) ** order, memory)
        return np.zeros((len(x),) * order if entries is None else len(entries))

    all_linear = all(isinstance(stage.activation, nn.Linear) for stage in hidden)
    leading_is_exact = (len(hidden) <= 1 and order <= 8) or (order == 2 and all_linear)
    if order > 4 or (exact and not leading_is_exact):
        result = _at_one_input(net, x, order, entries, exact and not leading_is_exact, normalize)
    elif order == 4:
        result = theory.four_point(net, x, at=at, normalize=normalize, memory=memory)
    else:
        result = _two_point(net, inputs, entries, normalize, memory)
    if not (exact or leading_is_exact):
        rows = x if entries is None else x[np.unique(entries)]
        norms = np.abs(rows).sum(1)
        _warn_if_poor(theory.flow(net, rows[[norms.argmin(), norms.argmax()]]).u[-1].max(), order)
    return result


def _two_point(
    net: nn.Sequential, x: nn.Inputs, entries: np.ndarray | None, normalize: bool, memory: Memory
) -> np.ndarray:
    if entries is not None:
        used, places = np.unique(entries, return_inverse=True)
        return _two_point(net, x[used], None, normalize, memory)[*places.reshape(-1, 2).T]
    nngp = kernels.kernel(net, x, memory=memory).nngp
    if not normalize:
        return nngp
    std = np.sqrt(np.where(np.diagonal(nngp) > 0, np.diagonal(nngp), 1))
    return nngp / std / std[:, None]


def _at_one_input(
    net: nn.Sequential,
    x: np.ndarray,
    order: int,
    entries: np.ndarray | None,
    exact: bool,
    normalize: bool,
) -> np.ndarray:
    if len(x) > 1 if entries is None else np.ptp(entries, axis=1).any():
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


def _warn_if_poor(coupling: float, order: int) -> None:
    if coupling > (1 if order == 2 else _POOR_COUPLING):
        _checks.warn(
            f"The interaction u = V/K² is {coupling:.2g} at the output, so the leading order in "
            "1/width may be off by about that fraction or more. Use nnft.measure, exact=True where "
            "it is known, or a wider network.",
            ExpansionWarning,
        )
