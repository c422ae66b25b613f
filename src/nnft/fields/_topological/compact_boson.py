"""The compact boson on a torus, with sampled windings, at α′ = 1."""

import cmath
import math
from dataclasses import replace
from typing import NamedTuple, TypeVar, Unpack

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.special import exp1, ndtri

from nnft import _checks, _seeds
from nnft.algebra.waves import cos_turns
from nnft.errors import InputError
from nnft.fields import _arguments as arguments
from nnft.fields._free.plane_waves import PHASE_TURNS, turns
from nnft.fields._network import Network
from nnft.fields._shapes import Points, Values
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate, derive
from nnft.sampling._expect import mean_of
from nnft.sampling._options import MeanOptions

_NEGLIGIBLE_ACTION = 40  # exp(−40) is below float64's rounding
_FEWEST_WINDINGS = 1500  # about so many of the draws should wind
_FEWEST_SECTORS = 2**11
# The determinant is regulated to exp(−exponent): the usual one, and the least allowed.
_USUAL_EXPONENT, _LEAST_EXPONENT = 12, 9
_FEWEST_MODES = 8
_OSCILLATORS_PER_SAMPLE, _FEWEST_OSCILLATOR_DRAWS = 8, 8192
Winding = TypeVar("Winding", Array, np.ndarray)


class Sectors(NamedTuple):
    """What sampled networks give."""

    partition_function: Estimate
    """Z."""
    winding_variance: Estimate
    """⟨w²⟩."""


class CompactBoson(Network):
    """X = x₀ + 2πR(wσ₁ + jσ₂) + oscillators, at the point σ₁ + τσ₂ of a torus, modulo 2πR.

    The windings are integer parameters, of weight exp(−πR²|j − wτ|²/τ₂). Such parameters are
    the idea of Ferko, Halverson, Jejjala and Robinson (2026).

    Args:
        radius: R, from 0.05 to 20, with α′ = 1.
        tau: The modulus τ₁ + iτ₂, with |τ₁| ≤ 10 and τ₂ from 0.1 to 10.
        modes: The oscillators are the modes |n| ≤ `modes` on each axis. By default 8, or as many
            as the partition function of a long torus needs.

    Examples:
        >>> from nnft import fields
        >>> [round(fields.CompactBoson(radius).partition_function(), 4) for radius in (2.0, 0.5)]
        [3.3889, 3.3889]
    """

    radius: float
    tau: complex
    modes: int = eqx.field(static=True)
    sectors: np.ndarray
    """Rows (w, j), padded so that a new radius seldom compiles."""
    thresholds: np.ndarray
    """The value of a standard normal number up to which each sector is chosen."""

    def __init__(self, radius: float, tau: complex = 1j, modes: int | None = None) -> None:
        self.dim, self.radius = 2, arguments.number("radius", radius, 0.05, 20)
        real = _checks.real("The real part of tau", getattr(tau, "real", tau), -10, 10)
        self.tau = np.complex128(real, _checks.real("The imaginary part of tau", tau.imag, 0.1, 10))
        if modes is None:
            modes = max(_modes_for(_USUAL_EXPONENT, self.tau), _FEWEST_MODES)
        self.modes = _checks.integer("modes", modes, 0, 512)
        # List every sector whose weight counts: for each w, the j near wτ₁.
        reach = math.sqrt(_NEGLIGIBLE_ACTION / math.pi) / self.radius
        w = _up_to(reach * self.tau.imag**-0.5 + 1)
        j = _up_to(reach * self.tau.imag**0.5 + 1)
        sectors = np.stack(np.broadcast_arrays(w[:, None], j + np.round(w * real)[:, None]), -1)
        sectors = sectors.reshape(-1, 2)
        below = np.cumsum(np.exp(-self.action(*sectors.T)))
        padding = max(_FEWEST_SECTORS, 2 ** len(below).bit_length()) - len(below)
        self.sectors = np.pad(sectors, ((0, padding), (0, 0)))
        self.thresholds = ndtri(np.pad(below / below[-1], (0, padding), constant_values=1))

    def action(self, w: Winding, j: Winding) -> Winding:
        """πR²|j − wτ|²/τ₂, the action of a sector."""
        square = (j - w * self.tau.real) ** 2 + (w * self.tau.imag) ** 2
        return math.pi * self.radius**2 * square / self.tau.imag

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return (2 + (2 * self.modes + 1) ** 2,)  # the sector, x₀, and then the oscillators

    def windings(self, params: Array) -> Array:
        """(w, j) of one network."""
        chosen = jnp.searchsorted(jnp.asarray(self.thresholds, float), params[0])
        return jnp.asarray(self.sectors, params.dtype)[chosen]

    @property
    def _numbers(self) -> np.ndarray:
        """The mode numbers of the oscillators, shape (2, oscillators)."""
        return np.indices((2 * self.modes + 1,) * 2).reshape(2, -1) - self.modes

    def _squared_frequencies(self) -> np.ndarray:
        """|n₂ − τn₁|². The Laplacian's eigenvalues are 4π²/τ₂² times these."""
        n = self._numbers
        return (n[1] - self.tau.real * n[0]) ** 2 + (self.tau.imag * n[0]) ** 2

    def amplitudes(self, params: Array) -> Array:
        """Each oscillator's output weight in one network. Its variance is τ₂/(π|n₂ − τn₁|²)."""
        moving = self._numbers.any(0)  # all but the constant mode
        variances = self.tau.imag / (math.pi * jnp.where(moving, self._squared_frequencies(), 1))
        return params[2:] * jnp.where(moving, jnp.sqrt(variances), 0)

    def apply(self, params: Array, x: Points) -> Values:
        angles = turns(2 * math.pi * self._numbers, -math.pi / 4, x)
        waves = (self.amplitudes(params) * cos_turns(angles)).sum(1)
        laps = (PHASE_TURNS * params[1]) % 1 + (x * self.windings(params)).sum(1)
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

    def dimension(self, momentum: ArrayLike, winding: ArrayLike) -> np.ndarray:
        """Δ = h + h̄ = ½(n²/R² + w²R²)."""
        left, right = self.conformal_weights(momentum, winding)
        return left + right

    def conformal_weights(
        self, momentum: ArrayLike, winding: ArrayLike
    ) -> tuple[np.ndarray, np.ndarray]:
        """(h, h̄) = ¼(n/R ± wR)². At R = 1, n = ±w = ±1 gives the SU(2) currents."""
        n, w = arguments.together(
            momentum=arguments.array("momentum", momentum),
            winding=arguments.array("winding", winding),
        )
        n, w = n / self.radius, w * self.radius
        return (n + w) ** 2 / 4, (n - w) ** 2 / 4

    def measure_sectors(
        self, samples: int = 10**6, seed: int = 0, **options: Unpack[MeanOptions]
    ) -> Sectors:
        """Z and ⟨w²⟩ from the windings and the oscillators of drawn networks.

        The trivial sector has weight 1, so its frequency gives the sum of all weights. Where
        windings are too rare to be seen, they are drawn at a smaller radius and reweighted. The
        oscillators' variances give their determinant. The zero mode's factor R, and the term in
        the area that renormalises the determinant, are analytic inputs.
        """
        oscillators = self._measure_oscillators(samples, seed, options.get("executor"))
        return self._measure_windings(oscillators, samples, seed, **options)

    def _measure_oscillators(self, samples: int, seed: int, executor: Executor = None) -> Estimate:
        """√(A/det′∇²), for the area A, with each eigenvalue λ = 4π/(A⟨a²⟩) from an amplitude a.

        ln det′ = −Σ E₁(ελ) + A/4πε + ln ε + γ, up to exp(−1/4ε) and the modes that are left out.
        The modes are counted along the torus's two shortest cycles, where the fewest suffice.
        """
        tau = _reduced(self.tau)
        if self.modes < _modes_for(_LEAST_EXPONENT, tau):
            raise InputError(
                f"With modes={self.modes} the network lacks oscillators that this torus's "
                f"partition function needs. Use at least {_modes_for(_LEAST_EXPONENT, tau)}."
            )
        modes = min(self.modes, _modes_for(_USUAL_EXPONENT, tau))  # further ones only add noise
        net = CompactBoson(1.0, complex(tau.real, min(tau.imag, 10)), modes)
        area, exponent = net.tau.imag, math.pi * (modes + 1) / abs(tau)
        epsilon = 1 / (4 * exponent)
        squares = net._squared_frequencies()
        slow = np.flatnonzero((squares > 0) & (squares <= (1.1 * exponent * area / math.pi) ** 2))
        samples = _checks.integer("samples", samples, 1, 10**15)
        draws = max(samples * _OSCILLATORS_PER_SAMPLE // len(squares), _FEWEST_OSCILLATOR_DRAWS)
        own_seed = int(_seeds.generator(seed, 1).integers(2**62))
        statistic, x = Partial(_squared_amplitudes, net, slow), np.zeros((1, 2))
        variances = mean_of(statistic, x, net.cost(x.shape), draws, own_seed, executor=executor)

        def factor(variances: np.ndarray) -> np.ndarray:
            local = area / (4 * math.pi * epsilon) + math.log(epsilon) + np.euler_gamma
            log_determinant = local - exp1(epsilon * 4 * math.pi / (area * variances)).sum()
            return np.sqrt(area) * np.exp(-log_determinant / 2)

        return derive(factor, variances)

    def _measure_windings(
        self, oscillators: Estimate, samples: int, seed: int, **options: Unpack[MeanOptions]
    ) -> Sectors:
        # Z = R·√(A/det′∇²)·Σ weights. Draw at a radius at which the cheapest winding is common.
        action = max(math.log(_checks.integer("samples", samples, 1, 10**15) / _FEWEST_WINDINGS), 2)
        common = math.sqrt(action / (math.pi * max(self.tau.imag, 1 / self.tau.imag)))
        drawn = CompactBoson(min(self.radius, common), self.tau, 0)
        statistic = Partial(_sector_sums, drawn, (self.radius / drawn.radius) ** 2 - 1)
        cycles = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
        cost = drawn.cost(cycles.shape)
        total, trivial, squares = mean_of(statistic, cycles, cost, samples, seed, **options)
        partition_function = self.radius * oscillators * total / trivial
        labelled = replace(partition_function, samples=total.samples, seed=total.seed)
        return Sectors(labelled, squares / total)


def _reduced(tau: complex) -> complex:
    """The same torus, with its shortest cycle as the unit: |τ| ≥ 1 and |τ₁| ≤ ½."""
    while abs(tau := tau - round(tau.real)) < 1 - 1e-12:
        tau = -1 / tau
    return tau


def _modes_for(exponent: float, tau: complex) -> int:
    """The modes on each axis that regulate the determinant to exp(−exponent)."""
    return math.ceil(exponent * abs(_reduced(tau)) / math.pi) - 1


def _squared_amplitudes(boson: CompactBoson, chosen: Array, key: PRNGKeyArray, x: Array) -> Array:
    return boson.amplitudes(boson.init(key, x.dtype))[chosen] ** 2


def _up_to(reach: float) -> np.ndarray:
    """The whole numbers from −reach to reach, rounded outwards."""
    return np.arange(-math.ceil(reach), math.ceil(reach) + 1.0)


def _sector_sums(boson: CompactBoson, excess: Array, key: PRNGKeyArray, cycles: Array) -> Array:
    """One draw's weight, whether its sector is trivial, and its weighted w².

    The windings are read off the field, as its change round each cycle.
    """
    values = boson.draw(key, cycles)
    w, j = jnp.round((values[1:] - values[0]) / (2 * math.pi * boson.radius))
    weight = jnp.exp(-excess * boson.action(w, j))
    trivial = jnp.where((w == 0) & (j == 0), 1, 0)
    return jnp.stack([weight, trivial, weight * w * w])
