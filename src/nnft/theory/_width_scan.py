"""The approach to the Gaussian limit: one network, measured at several widths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from nnft import _checks, kernels, sampling
from nnft.errors import NumericalError
from nnft.sampling import Estimate
from nnft.theory._diagnosis import Diagnosis
from nnft.theory._flow import flow_from
from nnft.theory._probes import WIDEST_MEASURED, affordable, build
from nnft.theory._vertex import kernel_and_vertex

ORDERS = (4, 6, 8)
_BIN_EDGES = np.linspace(-4.5, 4.5, 26)
_NORMAL_QUANTILES = np.linspace(-3, 3, 13)


@dataclass(frozen=True)
class WidthScan:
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
    """The root mean square of ‖G − K‖/‖K‖."""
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
        return z + self.couplings_theory[0] * self.width / width * (z**3 - 3 * z) / 24


def scan_widths(
    found: Diagnosis, widths: Sequence[int] | None = None, *, effort: float = 1.0
) -> WidthScan:
    """Measure the network at several widths. Time and sample counts grow with `effort`."""
    if not found.in_range:
        raise NumericalError(
            "The signal grows or shrinks by so many orders of magnitude that its correlators leave "
            "the range of float64. Move sigma_w towards criticality, or use fewer layers."
        )
    own = found.bulk.width
    chosen = _default_widths(own) if widths is None else widths
    scanned = np.array(sorted({_checks.integer("widths", width) for width in chosen}))
    effort = _checks.real("effort", effort, 0.01, 1e4)
    x = found.x if len(found.x) > 1 else found.x[[0, 0]]
    net = build(found.first, found.hidden)
    a, b = np.triu_indices(len(x))
    entries = np.vstack([np.column_stack([a, b, a, b]), [0, 0, 1, 1]])

    def job(chunk: int) -> tuple:
        if chunk == 0:
            return kernel_and_vertex(net, x, entries)
        return _draws(found, x, int(scanned[-chunk]), effort, found.seed + chunk)

    (kernel, vertex), *draws = sampling.run(job, len(scanned) + 1, "Widths")
    draws.reverse()
    spread = np.zeros_like(kernel)
    spread[a, b] = spread[b, a] = np.maximum(vertex[:-1], 0)
    norm, nearest = np.linalg.norm(kernel), int(np.abs(np.log(scanned / own)).argmin())
    columns = [
        _statistics(many, few, kernel, found.seed + i) for i, (many, few) in enumerate(draws)
    ]
    error, kappa4, couplings, density, quantiles = map(sampling.stack, zip(*columns, strict=True))
    deeper = found.hidden + [found.bulk] * max(3 * found.depth, 30)
    return WidthScan(
        width=own,
        widths=scanned,
        nearest=nearest,
        kernel=kernel,
        kernel_draw=draws[nearest][0][0],
        kernel_error=error,
        kernel_error_theory=float(np.sqrt(spread.sum()) / norm),
        two_input_kappa4=kappa4,
        two_input_kappa4_theory=(vertex[-1] + 2 * spread[0, 1])
        / (kernel[0, 0] * kernel[1, 1] or 1),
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


def _default_widths(own: int) -> list[int]:
    """Four widths a factor of four apart, with the network's own among them if it is affordable."""
    ladder = [min(own, WIDEST_MEASURED) * 4.0**power for power in range(-3, 4)]
    usable = [round(w) for w in ladder if min(own, 8) <= w <= WIDEST_MEASURED]
    return ([w for w in usable if w >= own / 16] if own <= 1024 else usable)[:4] or usable


def _draws(
    found: Diagnosis, x: np.ndarray, width: int, effort: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Kernels at all the rows, and many more at the first two."""
    scale = width / found.bulk.width
    hidden = [stage._replace(width=max(round(stage.width * scale), 1)) for stage in found.hidden]
    net, units = build(found.first, hidden), sum(stage.width for stage in hidden)
    few = affordable(1e7 * effort, units, len(x), most=round(1000 * effort) + 128)
    many = affordable(1e8 * effort, units, 2, most=round(50_000 * effort) + 128)
    return kernels.sample(net, x, few, seed).nngp, kernels.sample(net, x[:2], many, seed).nngp


def _statistics(
    kernels_at_all: np.ndarray, kernels_at_two: np.ndarray, kernel: np.ndarray, seed: int
) -> tuple[Estimate, ...]:
    squared_error = (((kernels_at_all - kernel) / np.linalg.norm(kernel)) ** 2).sum((1, 2))

    def coupling(entry: tuple[int, ...]) -> Estimate:
        options = {"conditional": True, "normalize": True}
        return sampling.cumulants(kernels_at_two, len(entry), at=[entry], **options)[0]  # type: ignore[arg-type]

    # Given G the read-out is Gaussian, so these are exact draws of the output.
    readout = np.random.default_rng(seed).standard_normal(len(kernels_at_two))
    outputs = np.sqrt(kernels_at_two[:, 0, 0] / (kernels_at_two[:, 0, 0].mean() or 1)) * readout
    counts = sampling.jackknife(outputs, lambda f: np.histogram(f, _BIN_EDGES)[0] / len(f))
    return (
        sampling.mean(squared_error) ** 0.5,
        coupling((0, 0, 1, 1)),
        sampling.stack([coupling((0,) * order) for order in ORDERS]),
        counts / np.diff(_BIN_EDGES),
        sampling.jackknife(outputs, lambda f: np.quantile(f, ndtr(_NORMAL_QUANTILES))),
    )
