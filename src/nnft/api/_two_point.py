"""A network's two-point function: its kernel, and where it matters the shift of order 1/width."""

import numpy as np

from nnft import kernels, nn, sampling, theory
from nnft._memory import Memory
from nnft.errors import NoTheoryError, TooLargeError
from nnft.nn._channels.replicas import Effort
from nnft.nn._mlp import Mlp
from nnft.theory._channels.readout import Output
from nnft.theory._channels.tensors import SampledTensors
from nnft.theory._width.mlp import gaussian_mlp
from nnft.theory._width.recursion import output_correlation
from nnft.theory._width.validity import disproved_entry, extreme_rows, too_narrow

# Both are fractions of √(Kaa·Kbb).
NEGLIGIBLE_SHIFT, WORST_ERROR = 0.02, 0.05
_SMALLEST_KERNEL = 1e-280
_LARGEST_LOG_VARIANCE = 300
"""Beyond it, a product of two variances leaves the range of float64."""
_CHECK_WORK, _FEWEST_DRAWS, _MOST_DRAWS = 10**9, 64, 4096


class UnderflowError(NoTheoryError):
    """The kernel is too small for float64, whatever the method."""


def two_point(
    net: nn.Sequential, x: nn.Inputs, entries: np.ndarray | None, normalize: bool, memory: Memory
) -> np.ndarray:
    """E f(xa) f(xb), or `NoTheoryError` if the network is too narrow for it to be calculated."""
    if entries is not None:
        used, places = np.unique(entries, return_inverse=True)
        return two_point(net, x[used], None, normalize, memory)[*places.reshape(-1, 2).T]
    mlp = gaussian_mlp(net) if x.x.ndim == 2 else None
    std, correlation = _infinite_width(net, mlp, x, normalize, memory)
    correlation = correlation + _shift(net, mlp, x, memory)
    if normalize:
        variance = np.diagonal(correlation)
        std = np.where(variance > 0, variance, 1) ** -0.5
    return correlation * std * std[:, None]


def _infinite_width(
    net: nn.Sequential, mlp: Mlp | None, x: nn.Inputs, normalize: bool, memory: Memory
) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviations, unless `normalize` makes them needless, and the correlations."""
    if mlp is not None:
        log_variance = theory.flow(net, _probes(x).x).log_variance
        if np.abs(log_variance[np.isfinite(log_variance)]).max(initial=0) > _LARGEST_LOG_VARIANCE:
            return output_correlation(net, x.x, with_std=not normalize)
    nngp = kernels.kernel(net, x, kind="nngp", memory=memory).nngp
    if nngp.ndim > 2:
        raise NoTheoryError("The network's output has positions. Use nnft.kernel, or pool them.")
    variance = np.diagonal(nngp)
    if (faint := variance < _SMALLEST_KERNEL).any():
        for kernel in kernels.by_layer(net, _probes(x[np.flatnonzero(faint)])).values():
            if ((np.diagonal(kernel) > 0) & (np.diagonal(kernel) < _SMALLEST_KERNEL)).any():
                raise UnderflowError(
                    "The kernel shrinks below the range of float64 on its way through the "
                    "layers. Move sigma_w towards criticality, or use fewer layers."
                )
    std = np.sqrt(np.where(variance > 0, variance, 1))
    return std, nngp / std / std[:, None]


def _probe_rows(x: nn.Inputs) -> np.ndarray:
    """The smallest and the largest input, and the first two."""
    return np.unique([*extreme_rows(x.x), 0, min(1, len(x) - 1)])


def _probes(x: nn.Inputs) -> nn.Inputs:
    return x[_probe_rows(x)]


def _shift(net: nn.Sequential, mlp: Mlp | None, x: nn.Inputs, memory: Memory) -> np.ndarray:
    """S/√(Kaa·Kbb), or zero where that is negligible."""
    rows, nothing = _probe_rows(x), np.zeros(())
    if mlp is not None:
        hidden = mlp.hidden
        if len(hidden) <= 1 or all(isinstance(layer.activation, nn.Linear) for layer in hidden):
            return nothing
        flow = theory.flow(net, x.x[rows])
        if (np.abs(flow.shift[-1]) + flow.u.max(0) / 4).max() <= NEGLIGIBLE_SHIFT:
            return nothing
    try:
        shift, coupling = _first_order(net, x.x[rows], memory)
    except NoTheoryError:
        _check_kernel_by_draws(net, x[rows], None)
        return nothing
    if np.abs(shift).max() <= NEGLIGIBLE_SHIFT:
        return nothing
    if len(rows) < len(x):
        shift, coupling = _first_order(net, x.x, memory)
    _check_next_order(np.abs(shift).max(), coupling)
    return shift


def _check_next_order(shift: float, coupling: float) -> None:
    """It has the square of the relative shift, and the shift times u = V/K²."""
    if shift * (shift + min(coupling, 1) / 4) > WORST_ERROR:
        raise too_narrow(f"its first correction is already {shift:.0%} of the kernel")


def sampled_two_point(
    net: nn.Sequential, x: nn.Inputs, entries: np.ndarray | None, normalize: bool, effort: Effort
) -> sampling.Estimate:
    """K + S from sampled channels. Without a theory of S, drawn networks must confirm K alone."""
    x = net.checked(x)
    if entries is not None:
        (_, x), entries = Output(net, x).only(entries)
    tensors = SampledTensors(net, x, None, False, effort)
    total = kernel = tensors.read("kernel")
    variance = np.diagonal(kernel.value)
    unit = np.sqrt(np.outer(*[np.where(variance > 0, variance, 1)] * 2))
    try:
        shift = tensors.read("kernel_shift")
    except (NoTheoryError, TooLargeError):
        rows = _probe_rows(x) if net.keeps_rows_apart else np.arange(len(x))
        _check_kernel_by_draws(net, x[rows], kernel[np.ix_(rows, rows)])
    else:
        _check_next_order(np.abs(shift.value / unit).max(), tensors.rough_u)
        total = kernel + shift

    def arranged(total: np.ndarray) -> np.ndarray:
        if normalize:
            std = np.sqrt(np.where(variance > 0, np.diagonal(total), 1))
            total = total / np.outer(std, std)
        return total if entries is None else total[*entries.T]

    return sampling.derive(arranged, total)


def _first_order(net: nn.Sequential, x: np.ndarray, memory: Memory) -> tuple[np.ndarray, float]:
    """The normalised kernel shift, and the largest u."""
    if x.ndim > 2:
        raise NoTheoryError("Inputs with positions have no finite-width theory.")
    a, b = np.triu_indices(len(x))
    at = np.column_stack([a, b, a, b]).tolist()
    found = theory.corrections(
        net, x, at=at, ntk=False, normalize=True, method="recursion", memory=memory
    )
    shift = np.zeros((len(x), len(x)))
    shift[a, b] = shift[b, a] = found.kernel_shift
    return shift, float(found.V[a == b].max())


def _check_kernel_by_draws(
    net: nn.Sequential, x: nn.Inputs, sampled: sampling.Estimate | None
) -> None:
    """Without a theory of the shift, finite networks say whether the kernel describes them."""
    draws = min(_CHECK_WORK // net.cost(x.shape).total, _MOST_DRAWS)
    if draws < _FEWEST_DRAWS:  # so large a network is wide
        return
    kernel = kernels.kernel(net, x, kind="nngp").nngp if sampled is None else sampled
    variance = np.diagonal(kernel.value if isinstance(kernel, sampling.Estimate) else kernel)
    std = np.sqrt(np.where(variance > 0, variance, 1))
    kernel_draws = kernels.sample(net, x, draws, ntk=False).nngp
    gap = sampling.mean(kernel_draws / np.outer(std, std)) - kernel / np.outer(std, std)
    if (worst := disproved_entry(gap, WORST_ERROR)) is not None:
        off = np.abs(gap.value).flat[worst]
        raise too_narrow(f"{draws:,} drawn networks differ from its kernel by {off:.0%}")
    if not np.all(gap.reliable):
        raise too_narrow("a few of its drawn networks dominate the average")
