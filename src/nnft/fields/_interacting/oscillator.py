"""φ⁴ in one dimension is the anharmonic oscillator, which can also be solved exactly."""

import math
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from nnft import _checks, sampling
from nnft._display import Brief, Shown
from nnft._files import PathLike
from nnft.errors import NumericalError
from nnft.fields import _arguments as arguments
from nnft.fields._free.mode_net import ModeNet
from nnft.fields._interacting.perturbation import first_order
from nnft.fields._interacting.potential import Quartic
from nnft.fields._interacting.theory import MOST_SEPARATIONS, Interacting
from nnft.fields._shapes import Factors
from nnft.fields._spectra.quadrature import legendre
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate
from nnft.sampling._chains.chain_run import ChainRun
from nnft.sampling._options import ChainSettings, MomentOptions

_MOST_STATES = 2000
_COLD = 4.0  # the least β·gap at which thermal excitations shift the fitted gap by under 0.5%


@dataclass(frozen=True, eq=False, repr=False)
class EnergyLevels(Shown, Brief):
    """The oscillator solved by diagonalising its Hamiltonian."""

    energies: np.ndarray
    """In increasing order. The highest feel the end of the basis."""
    position: np.ndarray
    """The matrix of x between the eigenstates."""
    mass: float
    beta: float

    def __str__(self) -> str:
        return f"Energies {', '.join(f'{e:.8g}' for e in self.energies[:4])}, …; gap {self.gap:.8g}"

    @property
    def gap(self) -> float:
        """E₁ − E₀."""
        return float(self.energies[1] - self.energies[0])

    @property
    def log_partition_function(self) -> float:
        """ln Z(λ)/Z(0) = ln[2 sinh(βm/2) Σ_a exp(−βE_a)]."""
        free = self.beta * self.mass / 2 + math.log(-math.expm1(-self.beta * self.mass))
        return float(free + logsumexp(-self.beta * self.energies))

    def propagator(self, t: ArrayLike) -> np.ndarray:
        """⟨x(t)x(0)⟩ = Σ_ab exp(−(β − t)E_a − tE_b) |x_ab|²/Σ_a exp(−βE_a), on the circle."""
        t, excess = arguments.array("t", t)[..., None] % self.beta, self.energies - self.energies[0]
        terms = (np.exp((t - self.beta) * excess) @ self.position**2) * np.exp(-t * excess)
        return terms.sum(-1) / np.exp(-self.beta * excess).sum()


class Oscillator(Interacting):
    """H = p²/2 + m²x²/2 + coupling·x⁴/24, on a circle of length `beta` in Euclidean time.

    Args:
        mass: m.
        coupling: λ, which must not be negative.
        beta: The inverse temperature.
        modes: The network keeps |n| ≤ `modes`. By default, at least 12 times its frequency.
        tail: Integrate out the other modes to first order. They shift the mass, and add their
            variance to `phi2`, `phi4`, `correlator` and to `measure` at order 2.

    Examples:
        >>> from nnft import fields
        >>> round(fields.Oscillator(mass=1.0, coupling=24.0).exact().gap, 6)
        1.934122
    """

    field: ModeNet
    potential: Quartic
    mass: float
    beta: float
    frequency: float
    """That of the best Gaussian ground state, which sets the scales of time."""
    tail: bool

    def __init__(
        self,
        mass: float = 1.0,
        coupling: float = 24.0,
        beta: float = 4.0,
        modes: int | None = None,
        tail: bool = True,
    ) -> None:
        self.mass, self.beta = arguments.positive("mass", mass), arguments.positive("beta", beta)
        coupling, self.tail = Quartic(coupling).coupling, _checks.flag("tail", tail)
        # The variational frequency solves ω³ − m²ω − λ/4 = 0.
        self.frequency = np.roots([1, 0, -(self.mass**2), -coupling / 4]).real.max()
        if modes is None:
            points = 4 * max(math.ceil(1.999 * self.beta * self.frequency), 8) + 1
            # Few sizes of grid, so that a new coupling seldom compiles.
            grid = min(size << math.ceil(math.log2(points / size)) for size in (8, 9, 12))
            modes = (grid - 1) // 4
        self.field = ModeNet(self.beta, modes, self.mass)
        # To first order, the dropped modes add λT(0)φ²/4 to the potential.
        shift = coupling * self._dropped_modes(np.zeros(1))[0] / 2
        super().__init__(self.field, Quartic(coupling, shift))

    @property
    def separations(self) -> np.ndarray:
        return np.linspace(0, min(self.beta / 2, 4 / self.frequency), MOST_SEPARATIONS)

    def free_propagator(self, t: ArrayLike) -> np.ndarray:
        """cosh(m(β/2 − t))/(2m sinh(mβ/2)), with every mode."""
        t, m = arguments.array("t", t) % self.beta, self.mass
        return (np.exp(-m * t) + np.exp(m * (t - self.beta))) / (-2 * m * np.expm1(-m * self.beta))

    def _dropped_modes(self, separations: np.ndarray) -> np.ndarray:
        """T(t): the free propagator, less that of the modes that the network keeps."""
        if not self.tail:
            return np.zeros(len(separations))
        return self.free_propagator(separations) - self.field.kernel(separations[:, None])

    def sample_moments(
        self,
        x: np.ndarray,
        factors: Factors,
        samples: int | None,
        seed: int,
        **options: Unpack[MomentOptions],
    ) -> Estimate:
        moments = super().sample_moments(x, factors, samples, seed, **options)
        if factors.shape[1] != 2:  # an independent Gaussian changes no other cumulant
            return moments
        is_pair = factors[:, 1] >= 0
        tail = np.where(is_pair, self._dropped_modes(np.diff(x[factors, 0])[:, 0]), 0)
        return moments + np.outer([1, 0], tail)

    @sampling.long_job("steps", "max_steps", "memory")
    def run(
        self,
        steps: int | None = None,
        seed: int = 0,
        *,
        clusters: bool | None = None,
        executor: Executor = None,
        checkpoint: PathLike | None = None,
        **options: Unpack[ChainSettings],
    ) -> ChainRun:
        """As `Interacting.run`, with the energy `gap` from the decay of the correlator.

        It is marked unreliable if β·gap < 4, where thermal excitations bias it by over 0.5%.
        """
        from scipy.optimize import brentq  # slow to import

        found = super().run(steps, seed, clusters=clusters, **options)
        near, far = np.searchsorted(self.separations, np.array([0.999, 1.999]) / self.frequency)
        far, near = min(far, MOST_SEPARATIONS - 1), min(near, MOST_SEPARATIONS // 2)
        to_middle = self.beta / 2 - self.separations[[near, far]]

        def decay(pair: np.ndarray) -> float:
            """The gap E at which G(t) ∝ cosh E(β/2 − t) has the ratio of this pair."""

            def mismatch(gap: float) -> float:
                first, second = np.logaddexp(gap * to_middle, -gap * to_middle)
                return first - second - math.log(pair[0] / pair[1])

            solvable = pair[0] > pair[1] > 0
            return brentq(mismatch, 0, 1e4 / np.ptp(to_middle)) if solvable else np.nan

        gap = sampling.derive(decay, found.correlator[[near, far]])
        gap = replace(gap, reliable=gap.reliable & (gap.value * self.beta >= _COLD))
        return replace(found, estimates=found.estimates | {"gap": gap})

    def _first_order(self, x: np.ndarray, entries: np.ndarray, potential: Quartic) -> np.ndarray:
        if not self.tail:
            return super()._first_order(x, entries, potential)

        def cumulants(where: np.ndarray, _: np.ndarray) -> np.ndarray:
            return self.free_propagator(where[:, 0, 0] - where[:, -1, 0])

        even = np.linspace(0, self.beta, math.ceil(self.beta * self.mass) + 1)
        nodes, weights = legendre(np.union1d(even, x % self.beta))
        rule = nodes[:, None], weights
        return first_order(
            cumulants, 1, Quartic(potential.coupling), x, entries, rule, gaussian=True
        )

    def exact(self) -> EnergyLevels:
        """Diagonalise H in a basis of harmonic states, with no network."""
        coupling, omega = self.potential.coupling, self.frequency
        states = 120 + math.ceil(80 / (self.beta * omega))
        if states > _MOST_STATES:
            raise NumericalError(
                f"beta = {self.beta} excites more than {_MOST_STATES:,} states. Use a larger one."
            )
        # Powers of x are formed in a larger basis, so that the rows that are kept are exact.
        x = np.diag(np.sqrt(np.arange(1, states + 4) / (2 * omega)), 1)
        x = x + x.T
        square = x @ x
        hamiltonian = np.diag(omega * (np.arange(states + 4) + 0.5))
        hamiltonian += (self.mass**2 - omega**2) / 2 * square + coupling / 24 * square @ square
        energies, vectors = np.linalg.eigh(hamiltonian[:states, :states])
        return EnergyLevels(
            energies, vectors.T @ x[:states, :states] @ vectors, self.mass, self.beta
        )
