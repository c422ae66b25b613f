"""The compact boson on a torus, with sampled windings, and T-duality. α′ = 1."""

import cmath
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.special import ndtri

from nnft import _checks
from nnft._files import PathLike
from nnft._terminal import Brief, Shown
from nnft.algebra import cos_turns
from nnft.fields import _arguments as arguments
from nnft.fields._cos_net import turns
from nnft.fields._expect import average
from nnft.fields._field import Network
from nnft.sampling import Estimate, Executor, long_job

_NEGLIGIBLE_ACTION = 40
_FEWEST_WINDINGS = 1500
_FEWEST_SECTORS = 2**11


class Sectors(NamedTuple):
    """What sampled windings give."""

    partition_function: Estimate
    """Z."""
    winding_variance: Estimate
    """⟨w²⟩."""


class CompactBoson(Network):
    """X = x₀ + 2πR(wσ₁ + jσ₂) + oscillators, at the point σ₁ + τσ₂ of a torus, modulo 2πR.

    The windings are integer parameters, of weight exp(−πR²|j − wτ|²/τ₂).

    Args:
        radius: R, from 0.05 to 20, with α′ = 1.
        tau: The modulus τ₁ + iτ₂, with |τ₁| ≤ 10 and τ₂ from 0.1 to 10.
        modes: The oscillators are the modes |n| ≤ `modes` on each axis.
    """

    radius: float
    tau: complex
    modes: int = eqx.field(static=True)
    sectors: np.ndarray
    """Rows (w, j), padded so that a new radius seldom compiles."""
    thresholds: np.ndarray

    def __init__(self, radius: float, tau: complex = 1j, modes: int = 8) -> None:
        self.dim, self.radius = 2, arguments.number("radius", radius, 0.05, 20)
        real = _checks.real("The real part of tau", getattr(tau, "real", tau), -10, 10)
        self.tau = np.complex128(real, _checks.real("The imaginary part of tau", tau.imag, 0.1, 10))
        self.modes = _checks.integer("modes", modes, 0, 512)
        reach = math.sqrt(_NEGLIGIBLE_ACTION / math.pi) / self.radius
        w, j = (_up_to(reach * self.tau.imag**power + 1) for power in (-0.5, 0.5))
        sectors = np.stack(np.broadcast_arrays(w[:, None], j + np.round(w * real)[:, None]), -1)
        sectors = sectors.reshape(-1, 2)
        below = np.cumsum(np.exp(-self.action(*sectors.T)))
        padding = max(_FEWEST_SECTORS, 2 ** len(below).bit_length()) - len(below)
        self.sectors = np.pad(sectors, ((0, padding), (0, 0)))
        self.thresholds = ndtri(np.pad(below / below[-1], (0, padding), constant_values=1))

    def action(self, w: Any, j: Any) -> Any:
        square = (j - w * self.tau.real) ** 2 + (w * self.tau.imag) ** 2
        return math.pi * self.radius**2 * square / self.tau.imag

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return (2 + (2 * self.modes + 1) ** 2,)

    def windings(self, params: Array) -> Array:
        """(w, j) of one network."""
        return jnp.asarray(self.sectors, params.dtype)[jnp.searchsorted(self.thresholds, params[0])]

    def apply(self, params: Array, x: Array) -> Array:
        n = np.indices((2 * self.modes + 1,) * 2).reshape(2, -1) - self.modes
        square = (n[1] - self.tau.real * n[0]) ** 2 + (self.tau.imag * n[0]) ** 2
        moving = n.any(0)
        weights = params[2:] * moving * jnp.sqrt(self.tau.imag / (math.pi * (square + ~moving)))
        waves = (weights * cos_turns(turns(2 * math.pi * n, -math.pi / 4, x))).sum(1)  # type: ignore[arg-type]
        laps = (1.25 * params[1]) % 1 + (x * self.windings(params)).sum(1)
        return (2 * math.pi * self.radius * laps + waves).astype(x.dtype)

    @property
    def _oscillators(self) -> float:
        """|η(τ)|⁻²."""
        q = cmath.exp(2j * math.pi * self.tau)
        return float(abs(q) ** (-1 / 12) / np.prod(np.abs(1 - q ** np.arange(1, 80)) ** 2))

    def partition_function(self) -> float:
        """Z = |η|⁻² Σ exp(−2πτ₂Δ + 2πiτ₁nw), from the spectrum of momenta and windings."""
        reach = math.sqrt(_NEGLIGIBLE_ACTION / (math.pi * self.tau.imag))
        n, w = _up_to(reach * self.radius)[:, None], _up_to(reach / self.radius)
        terms = np.exp(-2 * np.pi * self.tau.imag * self.dimension(n, w))
        return float(self._oscillators * np.sum(terms * np.cos(2 * np.pi * self.tau.real * n * w)))

    def winding_variance(self) -> float:
        """⟨w²⟩, exactly."""
        w, j = np.unique(self.sectors, axis=0).T
        return float(np.average(w**2, weights=np.exp(-self.action(w, j))))

    def dimension(self, momentum: ArrayLike, winding: ArrayLike) -> Any:
        """Δ = ½(n²/R² + w²R²)."""
        return sum(self.conformal_weights(momentum, winding))

    def conformal_weights(self, momentum: ArrayLike, winding: ArrayLike) -> tuple[Any, Any]:
        """(h, h̄) = ¼(n/R ± wR)². At R = 1, n = ±w = ±1 gives the SU(2) currents."""
        n, w = arguments.together(
            momentum=arguments.array("momentum", momentum),
            winding=arguments.array("winding", winding),
        )
        n, w = n / self.radius, w * self.radius
        return (n + w) ** 2 / 4, (n - w) ** 2 / 4

    def measure_sectors(self, samples: int = 10**6, seed: int = 0, **options: Any) -> Sectors:
        """Z and ⟨w²⟩ from the windings of drawn networks.

        The trivial sector has weight 1, so its frequency gives the sum of all weights. Where
        windings are too rare to be seen, they are drawn at a smaller radius and reweighted.
        """
        action = max(math.log(_checks.integer("samples", samples, 1, 10**15) / _FEWEST_WINDINGS), 2)
        common = math.sqrt(action / (math.pi * max(self.tau.imag, 1 / self.tau.imag)))
        drawn = CompactBoson(min(self.radius, common), self.tau, 0)
        statistic = Partial(_sector_sums, drawn, (self.radius / drawn.radius) ** 2 - 1)
        cycles = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
        total, trivial, squares = average(
            statistic, cycles, (3,), drawn.cost((3, 2)), samples, seed, **options
        )
        prefactor = self._oscillators * self.radius / math.sqrt(self.tau.imag)
        return Sectors(prefactor * total / trivial, squares / total)


def _up_to(reach: float) -> np.ndarray:
    return np.arange(-math.ceil(reach), math.ceil(reach) + 1.0)


def _sector_sums(boson: CompactBoson, excess: Array, key: PRNGKeyArray, cycles: Array) -> Array:
    values = boson.draw(key, cycles)
    w, j = jnp.round((values[1:] - values[0]) / (2 * math.pi * boson.radius))
    weight = jnp.exp(-excess * boson.action(w, j))
    return jnp.stack([weight, (w == 0) & (j == 0), weight * w * w])


@dataclass(frozen=True, repr=False)
class Duality(Shown, Brief):
    """Independent samples at the radii R and 1/R."""

    direct: Sectors
    """At R."""
    dual: Sectors
    """At 1/R."""
    ratio: Estimate
    """Z(R)/Z(1/R), which duality sets to 1."""
    sum_rule: Estimate | None
    """At τ = i: R²⟨w²⟩ at R plus R⁻²⟨w²⟩ at 1/R, which duality sets to 1/2π."""

    def __str__(self) -> str:
        rule = "" if self.sum_rule is None else f", and the sum rule gives {self.sum_rule}"
        return f"Z(R)/Z(1/R) = {self.ratio}{rule}"


@long_job()
def check_duality(
    radius: float,
    tau: complex = 1j,
    samples: int = 10**6,
    seed: int = 0,
    *,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Duality:
    """Test T-duality without relabelling anything: each radius draws its own windings.

    `radius` and `tau` are those of `CompactBoson`, and the rest those of `nnft.measure`.
    """
    seeds = np.random.default_rng(_checks.seed(seed)).integers(2**62, size=2).tolist()
    direct = CompactBoson(radius, tau).measure_sectors(samples, seeds[0])
    dual = CompactBoson(1 / radius, tau).measure_sectors(samples, seeds[1])
    rule = radius**2 * direct.winding_variance + dual.winding_variance / radius**2
    ratio = direct.partition_function / dual.partition_function
    return Duality(direct, dual, ratio, rule if tau == 1j else None)
