"""The Maxwell field: a massless cos-net whose output weights are vectors."""

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.algebra.combinatorics.partitions import pairings
from nnft.algebra.waves import cos_turns
from nnft.errors import InputError
from nnft.fields import _arguments as arguments
from nnft.fields._free.plane_waves import PlaneWaves, balanced_sums, turns
from nnft.fields._network import NeuronSum
from nnft.fields._shapes import ComponentTuples, Correlators, Points, PointTuples, Values
from nnft.fields._spectra.mixtures import Massive
from nnft.fields._spectra.quadrature import legendre
from nnft.sampling import Estimate
from nnft.sampling._ensemble import Cost
from nnft.sampling._expect import mean_of
from nnft.sampling._options import MeanOptions

_MOST_LOOP_NODES = 4000


class Maxwell(PlaneWaves):
    """A_μ with the propagator (δ_μν − (1 − ξ) k_μk_ν/k²) exp(−k²/Λ²)/k², in `dim` ≥ 3.

    Args:
        dim: The dimension of space, from 3 to 8.
        cutoff: Λ.
        width: The number of neurons.
        gauge: ξ. 1 is Feynman's, and at 0 every single network has ∂·A = 0.

    Examples:
        In Feynman's gauge and four dimensions, ⟨A₀(x)A₀(y)⟩ = 1/(4π²r²):

        >>> from nnft import fields
        >>> print(fields.Maxwell(dim=4).correlator([[0, 0, 0, 0], [0, 1, 0, 0]])[0, 1].round(5))
        0.02533
    """

    spectrum: Massive
    gauge: float

    def __init__(
        self, dim: int = 4, cutoff: float = 10.0, width: int = 1024, gauge: float = 1.0
    ) -> None:
        self.dim = arguments.dimension(dim, 3, 8)
        self.spectrum = Massive(self.dim, 0.0, cutoff)
        self.width, self.gauge = arguments.width(width), arguments.number("gauge", gauge, 0)

    @property
    def outputs(self) -> int:
        return self.dim

    @property
    def normals_per_weight(self) -> int:
        return self.dim

    def output_weights(self, normals: Array, k: Array) -> Array:
        # w = ζ + (√ξ − 1) k (k·ζ)/k², for a standard normal vector ζ
        k = k / jnp.abs(k).max(0)  # its square may underflow
        along = k * ((k * normals).sum(0) / (k * k).sum(0))
        return normals + (jnp.sqrt(self.gauge) - 1).astype(k.dtype) * along

    def neuron_moment(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        def covariance(k: np.ndarray, a: int, b: int) -> np.ndarray:
            # k² E w_a w_b = δ_ab k² − (1 − ξ) k_a k_b
            longitudinal = (1 - self.gauge) * k[:, a] * k[:, b]
            return (k * k).sum(1) - longitudinal if a == b else -longitudinal

        return _moment(self.spectrum, covariance, points, components, points.shape[1] // 2)

    def field_strength(self) -> "FieldStrength":
        """F = dA of the same networks. Its components are the pairs μ < ν, in order."""
        return FieldStrength(self)

    def flux_variance(self, corners: ArrayLike) -> float:
        """⟨(∮A)²⟩ round a polygon, exactly at every width and for every gauge.

        At infinite width the Wilson loop of charge e is exp(−e²⟨(∮A)²⟩/2).
        """
        start = self._loop(corners)
        sides = np.roll(start, -1, 0) - start
        panels = np.ceil(np.linalg.norm(sides, axis=1) * self.spectrum.cutoff / 8).clip(1)
        if 16 * panels.sum() > _MOST_LOOP_NODES:
            raise InputError("The loop is too long to resolve at this cutoff. Use a lower one.")
        rules = [legendre(np.linspace(0, 1, int(count) + 1)) for count in panels]
        nodes = np.vstack(
            [a + np.outer(t, b) for a, b, (t, _) in zip(start, sides, rules, strict=True)]
        )
        steps = np.vstack([np.outer(w, b) for b, (_, w) in zip(sides, rules, strict=True)])
        return float(np.vdot(steps @ steps.T, self.spectrum.kernel(nodes[:, None] - nodes)))

    def measure_wilson_loop(
        self,
        corners: ArrayLike,
        charge: float = 1.0,
        samples: int | None = None,
        seed: int = 0,
        **options: Unpack[MeanOptions],
    ) -> Estimate:
        """⟨cos(charge·∮A)⟩ round a polygon, with each neuron integrated exactly along each side."""
        corners = self._loop(corners)
        statistic = Partial(_wilson_loop, self, arguments.number("charge", charge))
        return mean_of(statistic, corners, self.cost(corners.shape), samples, seed, **options)

    def _loop(self, corners: ArrayLike) -> np.ndarray:
        corners = arguments.points("corners", corners, self.dim)
        _checks.integer("len(corners)", len(corners), 3)
        return corners


def _wilson_loop(net: Maxwell, charge: Array, key: PRNGKeyArray, corners: Array) -> Array:
    """cos(e∮A) of one network. Along a side s, cos(k·x + c) averages to sinc(k·s/2) times its
    value at the middle.
    """
    k, phases, weights = net.neurons(net.init(key, corners.dtype))
    sides = jnp.roll(corners, -1, 0) - corners
    half = turns(k, 0.0, sides / 2)
    short = jnp.abs(half) < 1e-4
    sinc = cos_turns(half - 0.25) / jnp.where(short, 1, 2 * math.pi * half)
    sinc = jnp.where(short, 1 - (2 * math.pi * half) ** 2 / 6, sinc)
    along = jnp.matmul(sides, weights, precision="highest")
    return jnp.cos(
        charge * jnp.sum(along * sinc * cos_turns(turns(k, phases, corners + sides / 2)))
    )


class FieldStrength(NeuronSum):
    """F_μν = ∂_μA_ν − ∂_νA_μ, by differentiating each network of a `Maxwell` field."""

    potential: Maxwell

    def __init__(self, potential: Maxwell) -> None:
        self.potential = _checks.instance("potential", potential, Maxwell, "a Maxwell field")
        self.dim, self.width = potential.dim, potential.width

    @property
    def planes(self) -> list[tuple[int, int]]:
        """(μ, ν) for each component."""
        return list(combinations(range(self.dim), 2))

    @property
    def outputs(self) -> int:
        return len(self.planes)

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return self.potential.parameter_shape

    def apply(self, params: Array, x: Points) -> Values:
        shifted = jax.jacfwd(lambda shift: self.potential.apply(params, x + shift))
        slopes, (mu, nu) = shifted(jnp.zeros(self.dim, x.dtype)), np.transpose(self.planes)
        return slopes[:, nu, mu] - slopes[:, mu, nu]

    def cost(self, shape: tuple[int, ...]) -> Cost:
        return self.potential.cost((shape[0] * self.dim, self.dim))

    def neuron_moment(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        delta = np.eye(self.dim)

        def covariance(k: np.ndarray, a: int, b: int) -> np.ndarray:
            (m, n), (r, s) = self.planes[a], self.planes[b]
            # E (k∧w)_mn (k∧w)_rs = k_m (k_r δ_ns − k_s δ_nr) − (m ↔ n), in every gauge
            first = k[:, m] * (k[:, r] * delta[n, s] - k[:, s] * delta[n, r])
            return first - k[:, n] * (k[:, r] * delta[m, s] - k[:, s] * delta[m, r])

        return _moment(self.potential.spectrum, covariance, points, components, 0)


def _moment(
    spectrum: Massive,
    covariance: Callable[[np.ndarray, int, int], np.ndarray],
    points: PointTuples,
    components: ComponentTuples,
    poles: int,
) -> Correlators:
    """For Gaussian output weights whose covariance is quadratic in k, over (k²)^poles in all."""
    order = points.shape[1]

    def wick(chosen: np.ndarray, k: np.ndarray) -> np.ndarray:
        return np.asarray(
            sum(
                math.prod(covariance(k, chosen[i], chosen[j]) for i, j in pairing)
                for pairing in pairings(order)
            )
        )

    separations, sums = balanced_sums(points), np.empty(len(points))
    kinds, places = np.unique(components, axis=0, return_inverse=True)
    for kind, chosen in enumerate(kinds):
        r = separations[places == kind]
        values = spectrum.transform(
            partial(wick, chosen), order, np.concatenate(r), poles, homogeneous=True
        )
        sums[places == kind] = values.real.reshape(r.shape[:2]).sum(1)
    return (spectrum.variance / 2) ** (order // 2 - 1) * sums
