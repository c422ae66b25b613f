"""Integrals over the position of one vertex operator, with a network for each position."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nnft import _checks
from nnft.errors import InputError
from nnft.worldsheet._measurement import Measurement, draw_in_chunks, summarise
from nnft.worldsheet._networks.neurons import HiddenLayers, Neurons
from nnft.worldsheet._networks.sampled import Networks, SampledKernels
from nnft.worldsheet._operators.elementary import Number
from nnft.worldsheet._operators.local import Insertion, Operator
from nnft.worldsheet._operators.wick import Expansion
from nnft.worldsheet._targets import MeanKernels
from nnft.worldsheet._theories.free import FreeBoson

SMALLEST_POWER = 0.05
"""An endpoint that behaves as r^0.05 loses a quarter of itself below the shortest length."""
_LARGEST_BATCH, _FEWEST_BATCHES = 64, 16  # errors come from the scatter between batches
_USUAL_LOSS, _LARGEST_LOSS = 1e-3, 5e-3  # the share of an integral below the short length
_SHORTEST_LENGTH = 1e-12
_GOLDEN = (5**0.5 - 1) / 2
_NODES = 3 * 2**13  # of the rule that calculates the regulated value
_NEURONS_AT_ONCE = 2**17
_USUAL_SPREAD, _LARGEST_SPREAD = 0.07, 0.15  # the variance of the Koba–Nielsen factor's logarithm
_WIDEST = 2**19

Chart = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From two uniform numbers to a position and its weight."""


class Integral(NamedTuple):
    """∫ Π|zᵢⱼ|^(2Eᵢⱼ) ⟨Π operators⟩, over the second of the points."""

    exponents: Float[np.ndarray, "points points"]
    """Eᵢⱼ."""
    points: Sequence[complex]
    """Distinct points. The second only holds the place of the one that moves."""
    chart: Chart
    exact: float
    operators: Sequence[Operator] = ()


def interval(a: float, b: float, length: float = 1, scale: float = 1) -> Chart:
    """A map onto (0, length) that flattens y^(a−1) and (length − y)^(b−1) where they diverge."""
    p, q = max(1 / a, 1), max(1 / b, 1)

    def chart(u: np.ndarray, _: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # y = uᵖ/(uᵖ + (1 − u)^q), with dy/du = y(1 − y)·(p/u + q/(1 − u))
        y = u**p / (u**p + (1 - u) ** q)
        return length * y, scale * length * y * (1 - y) * (p / u + q / (1 - u))

    return chart


def plane(centres: Sequence[complex], powers: Sequence[float], reach: float) -> Chart:
    """An equal mixture of densities that diverge as r^(2a−2) at the centres, kept within reach."""
    at, a = np.array(centres), np.array(powers)

    def chart(u: np.ndarray, turn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        which, u = (u * len(at)).astype(int), u * len(at) % 1
        # About a centre, r^(2a) = u/(1 − u) has the density a r^(2a−2)/(π(1 + r^(2a))²).
        radius = np.clip(u / (1 - u), 1e-14 ** (2 * a[which]), (2 * reach) ** (2 * a[which]))
        z = at[which] + radius ** (0.5 / a[which]) * np.exp(2j * np.pi * turn)
        r = np.abs(z[:, None] - at)
        density = np.mean(a * r ** (2 * a - 2) / (1 + r ** (2 * a)) ** 2, axis=1) / np.pi
        return z, np.where(np.abs(z) < reach, 1 / density, 0)

    return chart


def integrate(
    integral: Integral,
    width: int | None,
    uv: float,
    ir: float,
    samples: int,
    seed: int,
    narrowest: int = 2**15,
) -> Measurement:
    """Stratify the positions in batches, and remove the 1/width bias with the two half networks."""
    seed, samples = _checks.seed(seed), _checks.integer("samples", samples, 256, 10**9)
    batch = min(samples // _FEWEST_BATCHES, _LARGEST_BATCH)
    batches = -(-samples // batch)
    neurons = _wide_enough(integral.exponents, width, uv, ir, narrowest)
    vertices = _expansion(_vertices(integral.exponents, neurons), integral.points)
    others = _expansion(integral.operators, integral.points)
    bosons = dict.fromkeys(vertices.species, neurons)
    rings = {species: species.neurons("quadrature") for species in others.species}

    draw = _Batches(integral, vertices, others, bosons, rings, batch)
    values = draw_in_chunks(draw, batches, 1, seed)
    z, weight = integral.chart(*_lattice(_NODES, 0.5, 0.5))
    means = MeanKernels(bosons | rings, draw.placed(z))
    regulated = np.mean(weight * vertices.contract(means) * others.contract(means)).real.item()
    networks = neurons, *rings.values()
    samples, exact = batches * batch, integral.exact
    return summarise(
        values, samples, "conditional", networks, seed, exact=exact, regulated=regulated
    )


@dataclass(frozen=True)
class _Batches:
    """Estimates of an integral, each from `size` positions with networks of their own."""

    integral: Integral
    vertices: Expansion
    others: Expansion
    bosons: Networks
    rings: Networks
    size: int

    def __call__(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.array([self._batch(rng) for _ in range(count)])

    def placed(self, z: np.ndarray) -> list[np.ndarray]:
        """The points of the operators, with the second at `z`."""
        return [z if i == 1 else np.array([point]) for i, point in enumerate(self.integral.points)]

    def _batch(self, rng: np.random.Generator) -> Number:
        z, weight = self.integral.chart(*_lattice(self.size, *rng.random(2)))
        width = max((neurons.count for neurons in self.bosons.values()), default=1)
        pieces = np.array_split(z, min(-(-self.size * width // (2 * _NEURONS_AT_ONCE)), self.size))
        return np.mean(weight * np.concatenate([self._integrand(rng, piece) for piece in pieces]))

    def _integrand(self, rng: np.random.Generator, z: np.ndarray) -> Number:
        halves = {species: _halves(net.draw(rng, len(z))) for species, net in self.bosons.items()}
        kernels = SampledKernels(self.bosons, halves, self.placed(np.repeat(z, 2)))
        factor = self.vertices.contract(kernels).real
        even, odd = np.broadcast_to(factor, 2 * len(z)).reshape(-1, 2).T
        hidden = {species: ring.draw(rng, len(z)) for species, ring in self.rings.items()}
        prefactor = self.others.contract(SampledKernels(self.rings, hidden, self.placed(z)))
        # 2·whole − mean of the halves has no bias of order 1/width. The whole network's kernel is
        # the mean of its halves' kernels, so its exponential is their geometric mean.
        return prefactor * (2 * np.sqrt(even * odd) - (even + odd) / 2)


def _lattice(count: int, first: float, second: float) -> tuple[np.ndarray, np.ndarray]:
    """Points spread evenly over the unit square by the golden ratio, at these offsets."""
    steps = np.arange(count)
    return (steps + first) / count, (steps * _GOLDEN + second) % 1


def _expansion(operators: Sequence[Operator], points: Sequence[complex]) -> Expansion:
    pairs = zip(operators, map(np.asarray, points), strict=False)
    return Expansion(Insertion([(np.ones(()), tuple(pairs))]))


def _vertices(exponents: np.ndarray, neurons: Neurons) -> list[Operator]:
    """Vertex operators with αᵢ·αⱼ = Eᵢⱼ, in a target space of whatever signature that takes."""
    values, vectors = np.linalg.eigh(exponents)
    signature = np.where(values < 0, -1, 1).tolist()
    boson = FreeBoson(neurons.width, neurons.uv, neurons.ir, signature=signature)
    return [boson.vertex(charge) for charge in vectors * np.abs(values) ** 0.5]


def _halves(hidden: HiddenLayers) -> HiddenLayers:
    """The even and the odd strata of each network, as two networks of half the width."""

    def split(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, 2).swapaxes(1, 2).reshape(2 * len(array), -1)

    return HiddenLayers(split(hidden.frequency), 2 * hidden.weight, split(hidden.phase), True)


def _wide_enough(
    exponents: np.ndarray, width: int | None, uv: float, ir: float, narrowest: int
) -> Neurons:
    """The exponent has a variance v ∝ 1/width, and the halves leave a relative bias near v²/4."""
    log_range = Neurons("stratified", 4, uv, ir).log_range
    spread = np.sum(np.triu(exponents, 1) ** 2) * log_range * max(-2 * math.log(uv), 1)
    if width is None:
        width = min(2 ** math.ceil(math.log2(max(spread / _USUAL_SPREAD, narrowest))), _WIDEST)
    width = _checks.integer("width", width, 4, _WIDEST)
    if width % 4:
        raise InputError(f"`width` must be a multiple of 4, for two paired halves, not {width}.")
    if spread / width > _LARGEST_SPREAD:
        raise InputError(
            f"At these momenta and cutoffs, width {width:,} leaves a bias above 0.5%. It takes "
            f"{spread / _LARGEST_SPREAD:,.0f} neurons, and the limit is {_WIDEST:,}. Raise "
            "`width`, or lower the momenta."
        )
    return Neurons("stratified", width, uv, ir)


def short_length(usual: float, power: float, extent: float = 1.0) -> float:
    """A UV length at which an endpoint that behaves as (r/extent)^power loses about 0.1%."""
    length = max(extent * min(usual, _USUAL_LOSS ** (1 / power)), _SHORTEST_LENGTH)
    if (loss := (length / extent) ** power) > _LARGEST_LOSS:
        raise InputError(
            f"The integral so nearly diverges that about {loss:.1%} of it lies below the shortest "
            f"cutoff, {_SHORTEST_LENGTH:g}. Move further from where it diverges."
        )
    return length
