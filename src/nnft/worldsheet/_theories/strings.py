"""String worldsheets: matter, ghosts, supercurrents, and the dimension at which they balance."""

from typing import Unpack

import numpy as np

from nnft import _checks
from nnft.errors import InputError
from nnft.sampling import long_job
from nnft.worldsheet._coefficients import two_point
from nnft.worldsheet._correlator import correlator
from nnft.worldsheet._measurement import Measurement, combine
from nnft.worldsheet._networks.neurons import Width
from nnft.worldsheet._operators.local import Operator, checked
from nnft.worldsheet._options import CountOptions, EstimatorOptions, RunOptions
from nnft.worldsheet._theories.free import (
    BC,
    BetaGamma,
    FreeBoson,
    Majorana,
    Theory,
    central_charge,
)

_DIMENSIONS = {"bosonic": 26, "super": 10, "heterotic": 10}
_GAUGE_FERMIONS = 32
_NODES = 24  # on the circle round which a product is split


class Sector(Theory):
    """Matter or ghosts, with their supercurrent if they have one."""

    def __init__(self, stress_tensor: Operator, supercurrent: Operator | None = None) -> None:
        self.stress_tensor = checked("stress_tensor", stress_tensor)
        self.supercurrent = None if supercurrent is None else checked("supercurrent", supercurrent)

    def super_central_charge(
        self, estimator: str = "conditional", **run: Unpack[RunOptions]
    ) -> Measurement:
        """c, from ⟨G(z)G(0)⟩ = 2c/(3z³)."""
        if self.supercurrent is None:
            raise InputError("Only String('super') has a supercurrent. Use `central_charge`.")
        return two_point(1.5 * self.supercurrent, self.supercurrent, 3, estimator=estimator, **run)


class String(Theory):
    """One chirality of a string in `dim` flat dimensions, of which the first is time.

    Its `matter` and `ghosts` are each a `Sector`.

    Args:
        kind: "bosonic", "super", or "heterotic" for the side that has 32 gauge fermions. Type II
            strings are "super" on both sides, and heterotic strings on the other one.
        dim: Up to 64. By default, the critical one.
        width: The number of neurons or, for quadrature, (rings, directions).
        uv: The short length ε.
        ir: The long length R. Whichever of these three is left out is fitted to each correlator.

    Examples:
        >>> from nnft import worldsheet
        >>> print(f"{worldsheet.String('bosonic').critical_dimension('quadrature').value:.2f}")
        26.00
    """

    def __init__(
        self,
        kind: str = "bosonic",
        dim: int | None = None,
        width: Width | None = None,
        uv: float | None = None,
        ir: float | None = None,
    ) -> None:
        self.kind = _checks.choice("kind", kind, _DIMENSIONS)
        self.dim = _DIMENSIONS[kind] if dim is None else _checks.integer("dim", dim, 1, 64)
        network, signature = (width, uv, ir), [-1] + [1] * (self.dim - 1)
        self.bosons, bc = FreeBoson(*network, signature=signature), BC(*network)
        self.matter, self.ghosts = Sector(self.bosons.stress_tensor), Sector(bc.stress_tensor)
        self.internal = Operator()
        if kind == "heterotic":
            self.internal = Majorana(*network, signature=[1] * _GAUGE_FERMIONS).stress_tensor
        if kind == "super":
            fermions = Majorana(*network, signature=signature)
            slopes = [field.d() for field in self.bosons.components]
            # G = iψ·∂φ for matter, and (∂β)c + (3/2)β∂c − 2bγ for the ghosts
            self.matter = Sector(
                self.bosons.stress_tensor + fermions.stress_tensor,
                1j * fermions.dot(fermions.components, slopes),
            )
            partner = BetaGamma(*network, weight=1.5)
            beta, gamma = partner.beta, partner.gamma
            self.ghosts = Sector(
                bc.stress_tensor + partner.stress_tensor,
                beta.d() * bc.c + 1.5 * beta * bc.c.d() - 2 * bc.b * gamma,
            )
        self.stress_tensor = self.matter.stress_tensor + self.internal + self.ghosts.stress_tensor

    @long_job()
    def critical_dimension(
        self, estimator: str = "conditional", *, seed: int = 0, **run: Unpack[CountOptions]
    ) -> Measurement:
        """The dimension at which c vanishes: −c of all else, over c of matter per dimension."""
        rest = self.ghosts.stress_tensor + self.internal
        top = central_charge(rest, estimator, seed=seed, **run)
        bottom = self.matter.central_charge(estimator, seed=seed ^ 1, **run)
        return combine(lambda others, matter: -self.dim * others / matter, top, bottom)


def ramond_weight(
    width: Width | None = None,
    uv: float | None = None,
    ir: float | None = None,
    **run: Unpack[EstimatorOptions],
) -> Measurement:
    """1/16, the weight of the Ramond ground state, as z²⟨T(z)⟩ with T split around a circle.

    ψ = (√z b + c/√z)/√2 has the Ramond propagator. Its square roots are analytic inputs.
    """
    pair, w = BC(width, uv, ir, weight=0.5), 3.0
    b, c, z = pair.b, pair.c, w + np.exp(2j * np.pi * np.arange(_NODES) / _NODES)
    psi = (z**0.5 * b(z) + z**-0.5 * c(z)) / 2**0.5
    slope = (w**0.5 * (b.d() + b / (2 * w)) + w**-0.5 * (c.d() - c / (2 * w))) / 2**0.5
    return correlator(psi, slope(w), weights=-0.5 * w**2 / _NODES, **run)
