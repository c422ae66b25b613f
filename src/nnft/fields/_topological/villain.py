"""The Villain model as a network with integer parameters, whose vortices are sampled."""

import math
from itertools import accumulate
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from nnft.algebra.waves import cos_turns
from nnft.fields._topological.planar import Links, Planar, Sites, curl, differences
from nnft.jobs.hardware import cpu_barrier
from nnft.sampling._random import next_key, normal, uniform_pairs

_NEGLIGIBLE_ACTION = 23.0  # exp(−23) = 1e-10
_SWEEPS, _JUMPS = 2, 4


class VillainState(NamedTuple):
    """Angles are in turns, which is θ/2π."""

    angles: Sites
    vortex_angles: Sites
    """−G(div n), the part of the angles that the integers fix."""
    links: Links
    """The integers n, held as floats."""


class Villain(Planar[VillainState]):
    """S = (K/2) Σ (θ(x + e) − θ(x) − 2πn)², with an integer n on each link.

    The network is θ = θ₀ + θ_sw − 2πG(div n), and its spin waves θ_sw are independent of n. A
    sweep draws every n given θ, then the windings, then θ_sw: all exactly, in O(L² log L). There
    is no fugacity to choose. A step is two sweeps, and four long jumps of single vortices.

    With the vortex charges m = curl n, the sums N_μ = Σₓ n_μ(x) and the lattice Green function G,

        P(n) ∝ exp(−2π²K [m·Gm + (N₁² + N₂²)/L²]).

    Integer parameters are the idea of Ferko, Halverson, Jejjala and Robinson (2026).

    Args:
        size: The side L of the torus.
        stiffness: K = 1/T, from 0.02 to 30.

    Examples:
        >>> from nnft import fields
        >>> run = fields.Villain(size=4, stiffness=0.752).run(atol=0.001)
        >>> print(f"{run.helicity.value:.1f}")
        0.7
    """

    reach: int = eqx.field(static=True)
    """How far an integer can lie from its likeliest value, to a probability of 1e-10."""

    method = "gibbs"

    def __init__(self, size: int, stiffness: float) -> None:
        super().__init__(size, stiffness)
        action = 2 * math.pi**2 * self.stiffness
        # The first integer left out costs at least action·reach·(reach + 1) more than the best.
        self.reach = math.ceil(math.sqrt(_NEGLIGIBLE_ACTION / action + 0.25) - 0.5)

    def start(self, rng: np.random.Generator, chains: int) -> VillainState:
        angles = self._spin_waves(rng, chains)
        links = np.zeros((chains, 2, self.length, self.length))
        return VillainState(*jax.device_put((angles, np.zeros_like(angles), links)))

    def _weights(self, offset: Array) -> list[Array]:
        """exp(−2π²K(j − offset)²) for j = −reach … reach, up to a factor, with |offset| ≤ ½."""
        action = 2 * math.pi**2 * self.stiffness
        up = jnp.exp(2 * action * offset)
        return [jnp.exp(-action * j * j) * up**j for j in range(-self.reach, self.reach + 1)]

    def _integers(self, centre: Array, uniform: Array) -> Array:
        """Integers n of weight exp(−2π²K(n − centre)²)."""
        nearest = jnp.floor(centre + 0.5)
        below = list(accumulate(self._weights(centre - nearest)))
        passed = sum(jnp.where(uniform * below[-1] > total, 1.0, 0.0) for total in below[:-1])
        return nearest - self.reach + passed

    def _solve(self, source: Array) -> Array:
        """G·source: the solution of Poisson's equation on the lattice."""
        return jnp.fft.irfft2(jnp.fft.rfft2(source) * self.green, source.shape)

    def _winding_weight(self, polarisation: Array) -> Array:
        """Σⱼ exp(−2π²K(polarisation + j)²)."""
        offset = jnp.floor(polarisation + 0.5) - polarisation
        return sum(self._weights(offset)) * jnp.exp(-2 * math.pi**2 * self.stiffness * offset**2)

    def _jumps(self, links: Array, uniform: Array) -> Array:
        """For each row of `uniform`, draw one vortex's place anew, given the other vortices.

        Wide pairs dominate the error of the helicity, and by short hops they take L² sweeps to
        come or go. The spin waves and windings are summed over, so both must be drawn next.
        """
        length, sites = self.length, np.arange(self.length)
        tiled = np.tile(np.fft.irfft2(self.green, (length,) * 2), (2, 2))

        def green_about(row: Array, column: Array) -> Array:
            return jax.lax.dynamic_slice(tiled, (length - row, length - column), (length,) * 2)

        def jump(carry: tuple[Array, Array], uniform: Array) -> tuple[tuple[Array, Array], None]:
            links, potential = carry
            charges = cpu_barrier(curl(links))
            # Choose a vortex of unit charge. If there is none, `charge` is 0 and nothing moves.
            row, column = _choose(jnp.where(jnp.abs(charges) == 1, 1.0, 0.0), uniform[:2])
            charge = jnp.where(jnp.abs(charges[row, column]) == 1, charges[row, column], 0)
            down, across = (sites - row) % length, (sites - column) % length
            # Its energy at each plaquette in the potential Gm of the others, and the change of
            # N₁ and N₂ along a path to there.
            potential -= charge * green_about(row, column)
            energy = 4 * math.pi**2 * self.stiffness * charge * (potential - potential[row, column])
            moved = links.sum((1, 2))[:, None] + charge * jnp.stack([across, -down])
            windings = self._winding_weight(moved / length)
            # Landing only on empty plaquettes keeps the number of vortices to choose from.
            empty = (charges == 0) | ((down == 0)[:, None] & (across == 0))
            weights = jnp.exp(jnp.minimum(-energy, 600)) * windings[1][:, None] * windings[0]
            new_row, new_column = _choose(jnp.where(empty, weights, 0), uniform[2:])
            # Carry it down its column and then along the new row, changing each link it crosses.
            in_column = ((down > 0) & (down <= down[new_row]))[:, None] & (across == 0)
            in_row = (sites == new_row)[:, None] & (across > 0) & (across <= across[new_column])
            links += jnp.stack([jnp.where(in_row, charge, 0), jnp.where(in_column, -charge, 0)])
            return (links, potential + charge * green_about(new_row, new_column)), None

        (links, _), _ = jax.lax.scan(jump, (links, self._solve(curl(links))), uniform)
        return links

    def step(self, key: PRNGKeyArray, state: VillainState) -> tuple[VillainState, dict[str, Array]]:
        length, shape, extra = self.length, (self.length,) * 2, 2 * _JUMPS + 1
        uniform = uniform_pairs(key, extra + _SWEEPS * (self.size + 1))
        for_jumps, phase = uniform[:, 1:extra].reshape(_JUMPS, 4), uniform[0, 0]
        noise = normal(next_key(key), (_SWEEPS // 2, self.size), float)
        spectrum = jnp.sqrt(self.green / self.stiffness) / (2 * math.pi)
        waves = jnp.fft.irfft2(jnp.fft.rfft2(noise.reshape(-1, *shape)) * spectrum, shape)
        cut = np.stack([np.indices(shape)[axis] == 0 for axis in (0, 1)])

        def sweep(
            carry: VillainState, inputs: tuple[Array, Array, Array]
        ) -> tuple[VillainState, None]:
            uniform, waves, number = inputs
            angles = carry.angles - jnp.floor(carry.angles)
            links = self._integers(differences(angles), uniform[:, 1:].reshape(2, *shape))
            last = number == _SWEEPS - 1
            links = jax.lax.cond(last, lambda n: self._jumps(n, for_jumps), lambda n: n, links)
            # Every other sweep only changes the sign of the spin waves, which needs no new numbers.
            fresh = number % 2 == 1
            # One more on all the links across a cut changes a winding, and no vortex.
            winding = self._integers(-links.sum((1, 2)) / length, uniform[:, 0])
            links += jnp.where(cut & fresh, winding[:, None, None], 0)
            inflow = jnp.roll(links[0], 1, 0) + jnp.roll(links[1], 1, 1) - links.sum(0)  # −div n
            vortex_angles = self._solve(inflow)
            spin_waves = jnp.where(fresh, waves, vortex_angles - angles)
            return VillainState(vortex_angles + spin_waves, vortex_angles, links), None

        uniform = uniform[:, extra:].reshape(2, _SWEEPS, -1).swapaxes(0, 1)
        inputs = uniform, jnp.repeat(waves, 2, 0) + phase, jnp.arange(_SWEEPS)
        return jax.lax.scan(sweep, state, inputs)[0], {}

    def observe(self, state: VillainState) -> dict[str, Array]:
        _, vortex_angles, links = state
        # Y = K − 2π²K²⟨N₁² + N₂²⟩/L². The sum over windings, and the spin waves, are done exactly.
        polarisation = links.sum((1, 2)) / self.length
        offset = jnp.floor(polarisation + 0.5) - polarisation
        weights = jnp.stack(self._weights(offset))
        values = np.arange(-self.reach, self.reach + 1)[:, None] - offset
        spread = jnp.sum(weights * values**2 / weights.sum(0))
        green = np.fft.irfft2(self.green, vortex_angles.shape)
        spins = jax.lax.complex(cos_turns(vortex_angles), cos_turns(vortex_angles - 0.25))
        return {
            "helicity": self.stiffness - 2 * math.pi**2 * self.stiffness**2 * spread,
            "vortex_density": jnp.abs(curl(links)).mean(),
            **self._spin_records(spins, jnp.exp((green - green[0, 0]) / self.stiffness)),
        }

    def configuration(self, state: VillainState) -> dict[str, Array]:
        angles, _, links = state
        return {"theta": 2 * math.pi * (angles % 1), "vortices": -curl(links).astype(jnp.int32)}


def _choose(weights: Array, uniform: Array) -> tuple[Array, Array]:
    """A row and a column, with probability in proportion to their weight."""

    def index(weights: Array, uniform: Array) -> Array:
        below = jnp.cumsum(weights)
        return jnp.sum(below < uniform * below[-1])

    row = index(weights.sum(1), uniform[0])
    return row, index(weights[row], uniform[1])
