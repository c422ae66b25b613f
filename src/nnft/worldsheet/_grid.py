"""The field average: whole networks on a periodic grid, with no use of Wick's theorem."""

import itertools
import math
from typing import Any

import numpy as np
from scipy import fft

from nnft.errors import InputError
from nnft.worldsheet._neurons import polar
from nnft.worldsheet._operators import Operator
from nnft.worldsheet._sampled import Networks
from nnft.worldsheet._species import Factor
from nnft.worldsheet._wick import Expansion

SPACING, SIZE = 0.25, 512
_STEP = math.pi / (SPACING * SIZE)
_REACH, _FEWEST_NEURONS, _PIECE = 4, 2**14, 2**16


class FieldAverage:
    """Averages a product of operators over every position of one network on a torus.

    Frequencies are rounded to the torus's lattice, so that a field is a Fourier transform.
    """

    def __init__(self, expansion: Expansion, networks: Networks) -> None:
        self.expansion, self.networks = expansion, networks
        if any(factor.name == "φ" and not factor.order for factor in expansion.factors):
            raise InputError(
                "The field average subtracts nothing, so it cannot take φ itself or a vertex "
                "operator. Use ∂φ, or estimator='conditional'."
            )
        if min(neurons.count for neurons in networks.values()) < _FEWEST_NEURONS:
            raise InputError(
                f"The field average needs a width of at least {_FEWEST_NEURONS:,}, where normal "
                "ordering has no effect. For narrow networks use estimator='conditional'."
            )
        steps = [np.broadcast_to(z, expansion.shape) / SPACING for z in expansion.points]
        span = max(np.abs(a - b).max() for a, b in itertools.product(steps, steps)) * SPACING
        if span > _REACH or not all(np.allclose(z, np.round(z), 0, 1e-9) for z in steps):
            raise InputError(
                f"The field average needs points on its grid of spacing {SPACING}, within "
                f"{_REACH} of each other. Move them, or use estimator='conditional'."
            )
        self._offsets = [np.stack([z.real, z.imag]).round().astype(int) for z in steps]
        index = fft.fftfreq(SIZE, 1 / SIZE)
        lattice = (_STEP * (index[:, None] - 1j * index)).astype(np.complex64)
        self._modes = {factor: factor.modes(lattice) for factor in expansion.factors}

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        fields = {}
        for _, own in itertools.groupby(self.expansion.factors, lambda factor: factor.species):
            fields.update(self._fields(rng, list(own)))
        maps: dict[int, np.ndarray] = {}
        total: Any = 0
        for coefficient, placed in self.expansion.products:
            for _, operator in placed:
                if id(operator) not in maps:
                    maps[id(operator)] = _pointwise(operator, fields)
            offsets = [self._offsets[slot] for slot, _ in placed]
            total += coefficient * self._average([maps[id(op)] for _, op in placed], offsets)
        return total

    def _average(self, maps: list[np.ndarray], offsets: list[np.ndarray]) -> Any:
        if len(maps) == 2:
            first = fft.fft2(maps[0])
            second = first if maps[0] is maps[1] else fft.fft2(maps[1])
            table = fft.ifft2(first * _reflected(second), overwrite_x=True)
            return table[tuple(offsets[0] - offsets[1])] / SIZE**2
        means = np.empty(self.expansion.shape, complex)
        for at in np.ndindex(means.shape):
            moved = (np.roll(m, -o[:, *at], (0, 1)) for m, o in zip(maps, offsets, strict=True))
            means[at] = np.mean(math.prod(moved))
        return means

    def _fields(self, rng: np.random.Generator, factors: list[Factor]) -> dict[Factor, np.ndarray]:
        """The fields of one species. Neurons beyond the grid's frequencies are added singly."""
        neurons = self.networks[factors[0].species]
        owners = {factor.component: factor for factor in factors}
        tables = {component: np.zeros(SIZE**2, np.complex64) for component in owners}
        spectra = {factor: np.zeros((SIZE, SIZE), np.complex64) for factor in factors}
        for start in range(0, neurons.count, _PIECE):  # pieces that fit in the cache
            hidden = neurons.draw(rng, 1, min(_PIECE, neurons.count - start))
            frequency = hidden.frequency[0]
            m, n = np.rint(frequency.real / _STEP), np.rint(frequency.imag / -_STEP)
            far = np.flatnonzero(np.maximum(np.abs(m), np.abs(n)) >= SIZE // 2)
            beyond = _STEP * (m[far] - 1j * n[far])
            m, n = m.astype(int) & (SIZE - 1), n.astype(int) & (SIZE - 1)
            for component, owner in owners.items():
                amplitude = owner.output_weights(rng, m.shape) * hidden.weight**0.5
                if owner.name == "φ":  # a circular weight needs no further phase
                    amplitude = polar(amplitude, hidden.phase[0])
                for factor in (f for f in factors if f.component == component):
                    plus, minus = factor.modes(beyond)
                    if plus is not None:
                        np.add.at(spectra[factor], (m[far], n[far]), plus * amplitude[far])
                    if minus is not None:
                        np.add.at(
                            spectra[factor], (-m[far], -n[far]), minus * amplitude[far].conj()
                        )
                amplitude[far] = 0
                np.add.at(tables[component], m * SIZE + n, amplitude)
        for factor, spectrum in spectra.items():
            table, (plus, minus) = tables[factor.component].reshape(SIZE, -1), self._modes[factor]
            if plus is not None:
                spectrum += plus * table
            if minus is not None:
                spectrum += _reflected(minus * table.conj())
        return {f: fft.ifft2(s, norm="forward", overwrite_x=True) for f, s in spectra.items()}


def _pointwise(operator: Operator, fields: dict[Factor, np.ndarray]) -> np.ndarray:
    total = np.zeros((SIZE, SIZE), np.complex64)
    for monomial, coefficient in operator.terms.items():
        total += math.prod((fields[f] for f in monomial.factors), start=complex(coefficient))
    return total


def _reflected(spectrum: np.ndarray) -> np.ndarray:
    """The entry of −k, at k."""
    return np.roll(spectrum[::-1, ::-1], 1, (0, 1))
