"""The approach to the Gaussian limit: one network, measured at several widths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import ArrayLike

from nnft import _seeds, kernels, nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft.errors import NumericalError
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate
from nnft.theory._criticality.flow import flow_from
from nnft.theory._probes import WIDEST_MEASURED, affordable, build_mlp, first_three
from nnft.theory._studies.arguments import checked_effort, whole_numbers
from nnft.theory._studies.diagnosis import Diagnosis, checked_diagnosis
from nnft.theory._width.calculated import vertex_only

ORDERS = (4, 6, 8)
_BIN_EDGES = np.linspace(-4.5, 4.5, 26)
_NORMAL_QUANTILES = np.linspace(-4, 4, 17)
_MOST_DISTRIBUTIONS, _BLOCKS = 10_240, 64
_WIDEST_ASKED = 10**7
_MOST_UNITS = 320_000
"""In the widest network of the default scan, of which at least 128 are drawn."""


@dataclass(frozen=True, repr=False)
class WidthScan(Brief):
    """Measurements at each of `widths`, and the theory at the network's own `width`.

    All hidden widths are scaled together. Statistics at one input use the diagnosis's first row.
    """

    width: int
    widths: np.ndarray
    nearest: int
    """The index in `widths` of the one closest to `width`."""
    kernel: np.ndarray
    """K, the infinite-width kernel of the rows."""
    kernel_draw: np.ndarray
    """G of one network at widths[nearest]."""
    kernel_error: Estimate
    """The root mean square of ‖G − K‖/‖K‖ on the first three rows."""
    kernel_error_theory: float
    two_input_kappa4: Estimate
    """R₄[aabb] for the first two rows."""
    two_input_kappa4_theory: float
    couplings: Estimate
    """R₄, R₆ and R₈ at one input, shape (widths, 3). R₄ is the excess kurtosis."""
    couplings_theory: np.ndarray
    bin_edges: np.ndarray
    density: Estimate
    """The histogram of f/√K, shape (widths, bins)."""
    normal_quantiles: np.ndarray
    quantiles: Estimate
    """The matching quantiles of f/√K, shape (widths, quantiles)."""
    u_by_depth: np.ndarray
    """u at this width for 1, 2, … hidden layers, continued past the network's own depth."""
    depth: int

    @property
    def residual(self) -> np.ndarray:
        return self.kernel_draw - self.kernel

    def theory(self, at_own_width: ArrayLike, power: float, widths: np.ndarray) -> np.ndarray:
        """A leading-order quantity, which falls as width^(−power), at other widths."""
        return np.asarray(at_own_width) * (self.width / widths) ** power

    def edgeworth_density(self, z: np.ndarray, width: float) -> np.ndarray:
        """The density of f/√K to first order in the excess kurtosis."""
        kurtosis = self.couplings_theory[0] * self.width / width
        return np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * (1 + kurtosis * (z**4 - 6 * z**2 + 3) / 24)

    def edgeworth_quantiles(self, z: np.ndarray, width: float) -> np.ndarray:
        """z + γ(z³ − 3z)/24 at the normal quantiles z, where γ is the excess kurtosis."""
        return z + self.couplings_theory[0] * self.width / width * (z**3 - 3 * z) / 24


@sampling.long_job("effort")
def scan_widths(
    found: Diagnosis,
    widths: Sequence[int] | None = None,
    *,
    effort: float = 1.0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> WidthScan:
    """Measure the network at several widths, beside the theory.

    Args:
        found: The result of `diagnose`.
        widths: By default up to six, a factor of two apart, around the network's own.
        effort: Scales the number of networks drawn, from 0.01 to 10,000.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `effort` extends it.
    """
    found, effort = checked_diagnosis(found), checked_effort(effort)
    if not found.in_range:
        raise NumericalError(
            "The signal grows or shrinks by so many orders of magnitude that its correlators leave "
            "the range of float64. Move sigma_w towards criticality, or use fewer layers."
        )
    own_width = found.bulk.width
    chosen = _default_widths(found, effort) if widths is None else widths
    scanned = whole_numbers("widths", chosen, _WIDEST_ASKED)
    x = found.x if len(found.x) >= 3 else first_three(found.x)
    net = build_mlp(found.first, found.hidden)
    few = first_three(x)
    entries = np.array([(0, 0, 1, 1), *(pair * 2 for pair in np.ndindex(len(few), len(few)))])
    nearest = int(np.abs(np.log(scanned / own_width)).argmin())

    def draws_at(index: int) -> np.ndarray:
        scaled, units = _at_width(found, scanned[index])
        samples = affordable(3e7 * effort, units, len(few), most=round(50_000 * effort) + 128)
        return kernels.sample(
            scaled, few, samples, _seeds.offset(found.seed, index), ntk=False
        ).nngp

    kernel, vertex = _kernel_and_vertex(net, x, entries)
    one = kernels.sample(_at_width(found, scanned[nearest])[0], x, 1, found.seed, ntk=False)
    corner, spread = kernel[: len(few), : len(few)], vertex[1:].reshape(len(few), -1)
    columns = [_statistics(draws_at(index), corner) for index in range(len(scanned))]
    error, kappa4, couplings, density, quantiles = map(sampling.stack, zip(*columns, strict=True))
    deeper = found.hidden + [found.bulk] * max(3 * found.depth, 30)
    return WidthScan(
        width=own_width,
        widths=scanned,
        nearest=nearest,
        kernel=kernel,
        kernel_draw=one.nngp[0],
        kernel_error=error,
        kernel_error_theory=float(np.sqrt(abs(spread.sum())) / np.linalg.norm(corner)),
        two_input_kappa4=kappa4,
        two_input_kappa4_theory=(vertex[0] + 2 * spread[0, 1]) / (kernel[0, 0] * kernel[1, 1] or 1),
        couplings=couplings,
        couplings_theory=np.array(
            [found.flow.output_cumulant(m, normalize=True)[0] for m in ORDERS]
        ),
        bin_edges=_BIN_EDGES,
        density=density,
        normal_quantiles=_NORMAL_QUANTILES,
        quantiles=quantiles,
        u_by_depth=flow_from(found.flow.variance[0, :1], deeper).u[1:, 0],
        depth=found.depth,
    )


def _kernel_and_vertex(
    net: nn.Sequential, x: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """K and V[entries] from one pass."""
    pairs = np.tile(np.array(list(np.ndindex(len(x), len(x)))), 2)
    found = vertex_only(net, x, np.vstack([pairs, entries]).tolist())
    return found.kernel[: len(pairs)].reshape(len(x), -1), found.V[len(pairs) :]


def _default_widths(found: Diagnosis, effort: float) -> list[int]:
    """Widths a factor of two apart around the network's own, affordable and weakly coupled."""
    own_width = found.bulk.width
    widest = np.clip(max(effort, 1) * _MOST_UNITS / found.depth, 32, WIDEST_MEASURED)
    centre = own_width if own_width <= widest else 2 ** int(np.log2(widest))
    narrowest = min(max(8, own_width * found.u / 2), centre, widest / 8)
    ladder = [round(centre * 2.0**power) for power in range(-4, 6)]
    return [width for width in ladder if narrowest <= width <= widest][:6]


def _at_width(found: Diagnosis, width: int) -> tuple[nn.Sequential, int]:
    """The network with its widths scaled, and its number of hidden units."""
    scale = width / found.bulk.width
    hidden = [layer._replace(width=max(round(layer.width * scale), 1)) for layer in found.hidden]
    return build_mlp(found.first, hidden), sum(layer.width for layer in hidden)


def _statistics(draws: np.ndarray, kernel: np.ndarray) -> tuple[Estimate, ...]:
    """The measured fields of `WidthScan` at one width, from draws of G."""
    squared_error = (((draws - kernel) / np.linalg.norm(kernel)) ** 2).sum((1, 2))

    def coupling(entry: tuple[int, ...]) -> Estimate:
        found = sampling.cumulants(draws, len(entry), at=[entry], conditional=True, normalize=True)
        return found[0]

    return (
        sampling.mean(squared_error) ** 0.5,
        coupling((0, 0, 1, 1)),
        sampling.stack([coupling((0,) * order) for order in ORDERS]),
        *_distribution(draws[:, 0, 0]),
    )


def _distribution(variances: np.ndarray) -> tuple[Estimate, Estimate]:
    """The histogram and quantiles of the standardised output.

    Given G the output is Gaussian, so each network contributes its whole distribution function.
    """
    ndtr, ndtri = scipy.special.ndtr, scipy.special.ndtri
    variances = np.maximum(variances[:_MOST_DISTRIBUTIONS] / (variances.mean() or 1), 1e-300)
    grid = np.geomspace(1e-3, 40, 80)
    columns = np.column_stack([variances, ndtr(-grid / np.sqrt(variances)[:, None])])

    def standardise(kept: np.ndarray) -> np.ndarray:
        variance, *tail = kept.mean(0)
        # Against the Gaussian quantile the curve is nearly straight, so it interpolates well.
        z, scores = grid / np.sqrt(variance), -ndtri(np.maximum(tail, 1e-300))
        below = ndtr(np.sign(_BIN_EDGES) * np.interp(np.abs(_BIN_EDGES), z, scores))
        quantiles = np.sign(_NORMAL_QUANTILES) * np.interp(np.abs(_NORMAL_QUANTILES), scores, z)
        return np.append(np.diff(below) / np.diff(_BIN_EDGES), quantiles)

    blocks = columns[: len(columns) // _BLOCKS * _BLOCKS].reshape(-1, _BLOCKS, columns.shape[1])
    both = replace(sampling.jackknife(blocks.mean(0), standardise), samples=len(columns))
    # The standardisation needs the mean of G, so it inherits any doubt about that mean.
    mean = sampling.mean(variances)
    error = np.where(np.isfinite(mean.error), both.error, np.inf)
    both = replace(both, error=error, reliable=both.reliable & mean.reliable)
    return both[: len(_BIN_EDGES) - 1], both[len(_BIN_EDGES) - 1 :]
