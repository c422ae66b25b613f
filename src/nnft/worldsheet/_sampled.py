"""A batch of networks at a correlator's points: its kernels, and the values of its fields."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from nnft.worldsheet._neurons import FEW_NEURONS, Hidden, Neurons
from nnft.worldsheet._operators import Monomial
from nnft.worldsheet._species import Species, contraction
from nnft.worldsheet._wick import Expansion, Leg, Pair, diagrams, shift, source_pairs, sources_of

Networks = Mapping[Species, Neurons]


class SampledKernels:
    """The covariances of the fields given the hidden weights, of shape (draws, *configurations).

    `points` has an array for each slot, whose first axis is 1 or the number of draws.
    """

    def __init__(
        self, networks: Networks, hidden: Mapping[Species, Hidden], points: Sequence[np.ndarray]
    ) -> None:
        self.networks, self.hidden, self.points = networks, hidden, points
        self._waves: dict[tuple[Species, int], np.ndarray] = {}
        self._grams: dict[tuple[Species, int, int, int], np.ndarray] = {}
        self._kernels: dict[Hashable, np.ndarray] = {}

    def constant(self, species: Species) -> float:
        return self.networks[species].constant

    def product(self, pairs: Sequence[Pair]) -> Any:
        kernels = [self._kernel(pair) for pair in pairs]
        return math.prod(kernels[1:], start=kernels[0]) if kernels else 1

    def waves(self, species: Species, slot: int) -> np.ndarray:
        if (species, slot) not in self._waves:
            z = self.points[slot]
            self._waves[species, slot] = self.hidden[species].waves(z.reshape(len(z), -1))
        return self._waves[species, slot]

    def _kernel(self, pair: Pair) -> np.ndarray:
        (i, a), (j, b) = pair
        key = i, j, a.species, a.name, a.order, b.name, b.order, a.metric  # components share it
        if key not in self._kernels:
            matrix, power = contraction(a, b)
            if self.hidden[a.species].paired:  # the opposite neuron swaps cos and sin
                matrix = matrix + (-1) ** power * matrix[::-1, ::-1]
            if self.points[i].size < self.points[j].size:
                i, j, matrix = j, i, matrix.T
            gram = self._gram(a.species, i, j, power)
            entries = zip(*matrix.nonzero(), strict=True)
            table: Any = sum(matrix[s, t] * gram[:, :, s, :, t] for s, t in entries)
            self._kernels[key] = table[:, self._places(i), self._places(j)]
        return self._kernels[key]

    def _places(self, slot: int) -> np.ndarray:
        z = self.points[slot][0]
        return np.arange(z.size).reshape(z.shape)

    def _gram(self, species: Species, i: int, j: int, power: int) -> np.ndarray:
        """Σ w Wᵖ X(z) X(z′), of shape (draws, points, 2, points, 2)."""
        key = species, i, j, power
        if key not in self._grams:
            hidden, left, right = self.hidden[species], *(self.waves(species, s) for s in (i, j))
            unit = self.networks[species].uv  # which keeps powers of W within float32
            varying = [hidden.frequency * unit] * power + [hidden.weight] * bool(
                np.ndim(hidden.weight)
            )
            if varying:
                weight = math.prod(varying[1:], start=varying[0])[:, None, None]
                gram = _inner(left, right * weight.real) + 1j * _inner(left, right * weight.imag)
            else:
                gram = _inner(left, right)
            gram *= unit**-power * (1 if np.ndim(hidden.weight) else hidden.weight)
            self._grams[key] = gram
        return self._grams[key]


def _inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    draws, count = len(left), left.shape[-1]
    if count < FEW_NEURONS:
        return np.einsum("dpsn,dqtn->dpsqt", left, right, order="F").astype(float)
    table = left.reshape(draws, -1, count) @ right.reshape(draws, -1, count).mT
    return table.reshape(*left.shape[:3], *right.shape[1:3]).astype(float)


def plain(expansion: Expansion, kernels: SampledKernels, rng: np.random.Generator) -> Any:
    """Draw the output weights, and multiply the operators. Kernels only normal-order them."""
    owners = {(f.species, f.component): f for f in expansion.factors}
    outputs = {
        key: factor.output_weights(rng, kernels.hidden[factor.species].frequency.shape)
        for key, factor in owners.items()
    }

    @cache
    def field(leg: Leg) -> np.ndarray:
        species, hidden = leg.factor.species, kernels.hidden[leg.factor.species]
        amplitude = outputs[species, leg.factor.component] * hidden.weight**0.5
        plus, minus = leg.factor.modes(hidden.frequency)
        up = 0 if plus is None else plus * amplitude
        down = 0 if minus is None else minus * amplitude.conj()
        coefficients = np.stack([up + down, 1j * (up - down)], axis=1)
        values = np.einsum("dpsn,dsn->dp", kernels.waves(species, leg.slot), coefficients)
        return values.reshape(-1, *kernels.points[leg.slot].shape[1:])

    @cache
    def ordered(slot: int, monomial: Monomial) -> Any:
        sources, total = sources_of(slot, monomial), 0
        legs = [Leg(slot, factor) for factor in monomial.factors]
        for _, pairs, singles in diagrams(legs, partial=True, allowed=lambda a, b: True):
            values = [field(leg) - shift(kernels, leg, sources) for leg in singles]
            total += (-1) ** len(pairs) * kernels.product(pairs) * math.prod(values)
        exponent = sum(
            1j * a * (field(leg) - shift(kernels, leg, sources) / 2) for leg, a in sources
        )
        return total * np.exp(exponent)

    def value(term: Sequence[tuple[int, Monomial, complex]]) -> Any:
        sources = tuple(source for slot, m, _ in term for source in sources_of(slot, m))
        constant = sum(
            strength * leg.factor.metric * kernels.constant(leg.factor.species)
            for (leg, _), strength in source_pairs(sources)
        )
        return math.prod((c * ordered(slot, m) for slot, m, c in term), start=np.exp(constant))

    return sum(
        coefficient * value(term)
        for coefficient, placed in expansion.products
        for term in itertools.product(*([(s, *t) for t in op.terms.items()] for s, op in placed))
    )
