"""One network on one data set: its phase, its distance from Gaussian, and the remedies."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, kernels, nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft.activations._critical import CriticalInit, attractive_points, critical_init
from nnft.activations._lookup import distinct_activations, distinct_labels
from nnft.errors import InputError, NoCriticalPointError, NoTheoryError
from nnft.jobs.scope import Executor
from nnft.nn._inputs import check_rows
from nnft.nn._mlp import HiddenLayer
from nnft.sampling import Estimate
from nnft.theory._criticality.fixed_point import FixedPoint, fixed_point, phase_of
from nnft.theory._criticality.flow import Flow, flow
from nnft.theory._criticality.mean_field import CRITICAL_BAND, HALF_STABLE_BAND
from nnft.theory._criticality.variance_flow import VANISHING
from nnft.theory._probes import affordable, build_mlp, relative_variance
from nnft.theory._width.mlp import checked_mlp

NEAR_GAUSSIAN = 0.01
"""By convention, a network with a smaller u is called near-Gaussian."""
STRONGLY_COUPLED = 1.0
"""By convention, a network with a larger u is called strongly coupled."""
TARGET_COUPLING = 0.1
"""The u that advice on width aims for."""

_MOST_UNITS_MEASURED = 2**21
_NUMBERS_DRAWN = 6e7
_MOST_KINDS = 32
_LOG_VARIANCE_MEASURED = 130.0


@dataclass(frozen=True, repr=False)
class Diagnosis(Brief):
    """What `diagnose` found."""

    first: nn.Dense
    hidden: list[HiddenLayer]
    bulk: HiddenLayer
    """The commonest hidden layer, which the scans over σw vary."""
    uniform: bool
    """Whether all layers before the read-out repeat `bulk`, widths aside."""
    x: np.ndarray
    """The rows used. The first has the median length of all the data's non-zero rows."""
    rows: np.ndarray
    """Their numbers in the data."""
    data_shape: tuple[int, int]
    data_mean_square: float
    fixed_point: FixedPoint
    """Of `bulk` if `uniform`; otherwise only the phase and χ⊥, from the mean over the layers."""
    flow: Flow
    critical: CriticalInit | None
    """The critical σw at this σb, or else the critical point, if there is one."""
    critical_note: str
    """Why there is no critical σw at this σb; empty if there is."""
    input_scale: float | None
    """If the sigmas are critical but the inputs miss that fixed point, the factor that mends it."""
    measured_u: Estimate | None
    """u at each Dense layer for the first row; None for a network too large or out of range."""
    seed: int

    @property
    def depth(self) -> int:
        """The number of hidden layers."""
        return len(self.hidden)

    @property
    def u(self) -> float:
        """V/K² at the output for the first row, to leading order."""
        return float(self.flow.u[-1, 0])

    @property
    def regime(self) -> str:
        """ "near-Gaussian", "perturbative" or "strongly coupled"."""
        if self.u < NEAR_GAUSSIAN:
            return "near-Gaussian"
        return "perturbative" if self.u <= STRONGLY_COUPLED else "strongly coupled"

    @property
    def log10_gradient_gain(self) -> float:
        """log₁₀ of the factor on squared gradients between the output and the first layer."""
        with np.errstate(divide="ignore"):
            return float(np.log10(self.flow.chi_perp[:, 0]).sum())

    @property
    def width_factor(self) -> float:
        """The factor on every width that would bring u to `TARGET_COUPLING`."""
        return self.u / TARGET_COUPLING

    @cached_property
    def critical_by_activation(self) -> dict[str, CriticalInit | None]:
        """The critical values for each activation, and for each of its σb if it has several."""
        distinct, places = distinct_activations(layer.activation for layer in self.hidden)
        names = distinct_labels(distinct)
        kinds = {(places[i], layer.sigma_b): layer for i, layer in enumerate(self.hidden)}
        counts = Counter(place for place, _ in kinds)
        found = {}
        for (place, bias), layer in islice(kinds.items(), _MOST_KINDS):
            name = f"{names[place]} at σb = {bias:g}" if counts[place] > 1 else names[place]
            found[name], _ = critical_values(layer)
        return found

    @property
    def in_range(self) -> bool:
        """Whether the variances stay where their fourth powers are float64 numbers."""
        log_variance = self.flow.log_variance
        return bool(np.abs(log_variance[np.isfinite(log_variance)]).max() < _LOG_VARIANCE_MEASURED)


@sampling.long_job()
def diagnose(
    net: nn.Sequential,
    x: ArrayLike,
    *,
    rows: int = 12,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Diagnosis:
    """Calculate an MLP's phase and interaction strength, and measure the latter.

    `report.make` puts the result in words.

    Args:
        net: A network, as from `nn.mlp`.
        x: The P inputs, of shape (P, features).
        rows: How many rows of `x` to use, from 2 to 64: a typical one, and a seeded choice.
        seed: Equal seeds give equal draws.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws.

    Examples:
        >>> from nnft import nn, theory
        >>> net = nn.mlp([256] * 10, "erf", sigma_w=2.0, sigma_b=0.1)
        >>> theory.diagnose(net, [[1.0, 1.0], [1.0, -1.0]]).fixed_point.phase
        'chaotic'
    """
    mlp = checked_mlp(net)
    first, hidden = mlp.first, mlp.hidden
    x, seed = _checks.inputs("x", x), _checks.seed(seed)
    check_rows("x", x.shape)
    if not hidden:
        raise NoTheoryError(
            "The network has no hidden layer, so it is exactly Gaussian and has no phase. "
            "Add an activation and a second Dense layer."
        )
    if first.sigma_w == 0 or not all(layer.sigma_w for layer in hidden):
        raise InputError("A layer has sigma_w = 0, so the output ignores the input. Raise it.")
    chosen = choose_rows(x, _checks.integer("rows", rows, 2, 64), seed)
    used = x[chosen]
    layers = flow(net, used)
    bulk, uniform = _commonest(hidden)
    critical, note = critical_values(bulk)
    if uniform:
        point, input_scale = _settled(first, bulk, float(layers.variance[0, 0]), critical)
    else:
        point, input_scale = _average(layers, hidden), None
    found = Diagnosis(
        first=first,
        hidden=hidden,
        bulk=bulk,
        uniform=uniform,
        x=used,
        rows=chosen,
        data_shape=(x.shape[0], x.shape[1]),
        data_mean_square=float(np.vdot(x, x) / x.size),
        fixed_point=point,
        flow=layers,
        critical=critical,
        critical_note=note,
        input_scale=input_scale,
        measured_u=None,
        seed=seed,
    )
    units = sum(layer.width for layer in hidden)
    if units > _MOST_UNITS_MEASURED or not found.in_range:
        return found
    samples = affordable(_NUMBERS_DRAWN, units, 3, most=20_000)
    draws = kernels.sample(
        build_mlp(first, hidden), used[:1], samples, seed, every_layer=True, ntk=False
    ).nngp
    return replace(found, measured_u=relative_variance(draws[:, :, 0, 0]))


def checked_diagnosis(found: Diagnosis) -> Diagnosis:
    return _checks.instance("found", found, Diagnosis, "the result of theory.diagnose")


def choose_rows(x: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The numbers of `count` rows: one of median length, then a seeded choice of the others."""
    lengths = np.einsum("ij,ij->i", x, x)
    alive = np.flatnonzero(lengths)
    if not len(alive):
        raise InputError("Every input is zero, so there is no signal to follow.")
    median = np.quantile(lengths[alive], 0.5, method="higher")
    typical = np.isclose(lengths, median, rtol=1e-9, atol=0).argmax()
    others = np.delete(np.arange(len(x)), typical)
    others = _seeds.generator(seed).choice(others, min(count, len(x)) - 1, replace=False)
    return np.append(typical, np.sort(others))


def _commonest(hidden: list[HiddenLayer]) -> tuple[HiddenLayer, bool]:
    """The commonest hidden layer, at the median width, and whether all are like it.

    The read-out's sigmas only scale the output, so they do not count unless they are alone.
    """
    inner = hidden[:-1] or hidden
    distinct, places = distinct_activations(layer.activation for layer in hidden)
    kinds = [(places[i], layer.sigma_w, layer.sigma_b) for i, layer in enumerate(inner)]
    counts = Counter(kinds)
    bulk = inner[kinds.index(counts.most_common(1)[0][0])]
    width = int(np.median([layer.width for layer in hidden]))
    return bulk._replace(width=width), len(counts) == len(distinct) == 1


def _settled(
    first: nn.Dense, bulk: HiddenLayer, start: float, critical: CriticalInit | None
) -> tuple[FixedPoint, float | None]:
    """The fixed point that the data reaches, and any rescaling that the critical one needs.

    A half-stable critical point attracts from one side only. From the other the variance stops at
    a neighbour whose χ⊥ is within 1% of one, which still counts as critical.
    """
    start = float(np.clip(start, VANISHING, 1e100))
    point = fixed_point(bulk.activation, bulk.sigma_w, bulk.sigma_b, start=start)
    tuned = critical and np.allclose(critical[:2], (bulk.sigma_w, bulk.sigma_b), rtol=1e-5)
    if point.phase == "critical" or not (critical and tuned):
        return point, None
    floor = float(first.sigma_b) ** 2
    scale = math.sqrt(max(critical.variance - floor, 0) / max(start - floor, VANISHING)) or None
    if abs(point.chi_perp - 1) < HALF_STABLE_BAND:
        point = replace(point, phase="critical")
    return point, scale


def _average(layers: Flow, hidden: list[HiddenLayer]) -> FixedPoint:
    """Unequal layers have no fixed point, so judge them by their mean effect."""
    inner = max(len(hidden) - 1, 1)
    with np.errstate(divide="ignore"):
        chi = float(np.exp(np.log(layers.chi_perp[1 : inner + 1, 0]).mean()))
    late = layers.log_variance[inner // 2 : inner + 1, 0]
    growth = float(np.diff(late).mean())
    # Chaos stretches distances at a steady variance; instability stretches both alike.
    exploding = growth > max(CRITICAL_BAND, math.log(chi) / 2) if chi > 1 else False
    return FixedPoint(phase_of(chi, exploding), math.nan, math.nan, math.nan, chi, math.nan)


def critical_values(bulk: HiddenLayer) -> tuple[CriticalInit | None, str]:
    """The critical σw at this σb; or else the critical point, if any, and the reason."""
    try:
        return critical_init(bulk.activation, bulk.sigma_b), ""
    except NoCriticalPointError as error:
        return next(iter(attractive_points(bulk.activation)), None), str(error)
