"""What the Villain and XY models share: angles on a square torus, and their vortices."""

from typing import TypeVar, Unpack

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft._files import PathLike
from nnft.fields import _arguments as arguments
from nnft.fields._free.mode_net import laplacian
from nnft.jobs.scope import Executor
from nnft.sampling._chains.chain_run import ChainRun
from nnft.sampling._options import ChainSettings

State = TypeVar("State")
Sites = Float[Array, "L L"]
"""A number at each site, or on each plaquette."""
Links = Float[Array, "2 L L"]
"""A number on the link from each site along each axis."""


class Planar(sampling.Chain[State]):
    """Angles on an L × L torus. `stiffness` is K = 1/T."""

    length: int = eqx.field(static=True)
    stiffness: float

    primary = "helicity"

    def __init__(self, size: int, stiffness: float) -> None:
        self.length = _checks.integer("size", size, 2, 4096)
        self.stiffness = arguments.number("stiffness", stiffness, 0.02, 30)

    @property
    def size(self) -> int:
        return self.length**2

    @property
    def green(self) -> np.ndarray:
        """1/k̂² without its zero mode, in the layout of a real FFT."""
        numbers = np.moveaxis(np.indices((self.length, self.length // 2 + 1)), 0, -1)
        squared = laplacian(2 * np.pi * numbers / self.length)
        return np.divide(1, squared, out=np.zeros(squared.shape), where=squared > 0)

    @property
    def separations(self) -> np.ndarray:
        """The distances along an axis at which a run measures `correlator`."""
        half = self.length // 2
        return np.unique([0, *np.geomspace(1, half, 8).round().astype(int)])

    def spin_wave_correlator(self, r: ArrayLike) -> np.ndarray:
        """⟨cos(θ(0) − θ(r))⟩ along an axis without vortices, which decays as r^(−1/2πK)."""
        green = np.fft.irfft2(self.green, (self.length,) * 2)
        sites = arguments.indices("`r`", arguments.array("r", r) % self.length, self.length)
        return np.exp((green[sites, 0] - green[0, 0]) / self.stiffness)  # exp((G(r) − G(0))/K)

    def _spin_waves(self, rng: np.random.Generator, chains: int) -> np.ndarray:
        """Angles, in turns, from the network without vortices."""
        noise = np.fft.rfft2(rng.normal(size=(chains, self.length, self.length)))
        waves = np.fft.irfft2(noise * np.sqrt(self.green / self.stiffness), (self.length,) * 2)
        return waves / (2 * np.pi) + rng.random((chains, 1, 1))

    def _spin_records(
        self, spins: Complex[Array, "L L"], factor: Sites | float
    ) -> dict[str, Array]:
        """The correlator of complex unit `spins`, times a `factor` at each displacement."""
        waves = jnp.fft.fft2(spins)
        power = _even(waves.real**2 + waves.imag**2)
        pairs = jnp.fft.irfft2(power, spins.shape) * factor / self.size
        r = self.separations
        return {"chi": pairs.sum(), "correlator": (pairs[r, 0] + pairs[0, r]) / 2}

    @sampling.long_job("steps", "max_steps", "memory")
    def run(
        self,
        steps: int | None = None,
        seed: int = 0,
        *,
        executor: Executor = None,
        checkpoint: PathLike | None = None,
        **options: Unpack[ChainSettings],
    ) -> ChainRun:
        """Measure `helicity` (the modulus over T), `vortex_density`, `chi` and `correlator`.

        `options` are those of `sampling.run_chains`, and a precision applies to `helicity`.
        Observables are functions of the angles θ and the vortex charges, each of shape (L, L).
        `executor` and `checkpoint` are as for `nnft.measure`, and more `steps` extend a run.
        """
        return sampling.run_chains(self, steps, seed, **options)


def _even(power: Array) -> Array:
    """The part of a spectrum that is even in k, in the layout of a real FFT."""
    return ((power + jnp.roll(power[::-1, ::-1], (1, 1), (0, 1))) / 2)[:, : len(power) // 2 + 1]


def differences(angles: Sites) -> Links:
    """θ(x + e) − θ(x) on every link."""
    return jnp.stack([jnp.roll(angles, -1, axis) - angles for axis in (0, 1)])


def curl(links: Links) -> Sites:
    """The sum of a link field round each plaquette."""
    return links[0] + jnp.roll(links[1], -1, 0) - jnp.roll(links[0], -1, 1) - links[1]
