"""The free fields: bosons, Majorana fermions and the two first-order systems."""

import textwrap
from collections.abc import Sequence
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError
from nnft.worldsheet._coefficients import two_point
from nnft.worldsheet._correlator import correlator
from nnft.worldsheet._measurement import Measurement, combine
from nnft.worldsheet._networks.neurons import Width
from nnft.worldsheet._networks.species import Species
from nnft.worldsheet._operators.elementary import Factor
from nnft.worldsheet._operators.local import Operator, checked, finite
from nnft.worldsheet._options import EstimatorOptions, RunOptions


class Theory:
    """A chiral theory, known by its stress tensor."""

    stress_tensor: Operator
    """T(z)."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(T = {textwrap.shorten(repr(self.stress_tensor), 200)})"

    def central_charge(
        self, estimator: str = "conditional", **run: Unpack[RunOptions]
    ) -> Measurement:
        """c, from ⟨T(z)T(0)⟩ = c/(2z⁴).

        Args:
            estimator: "conditional", "field", "plain" or "quadrature"; see `correlator`.
            run: `samples`, `seed`, `executor`, `checkpoint` and `directions`, as for `two_point`.
        """
        return central_charge(self.stress_tensor, estimator, **run)


def central_charge(
    stress: Operator, estimator: str = "conditional", **run: Unpack[RunOptions]
) -> Measurement:
    """The central charge of any stress tensor, such as a sum of those of several theories.

    `estimator` and `run` are the options of `two_point`.
    """
    scaled = 2**0.5 * checked("stress", stress)
    return two_point(scaled, scaled, 4, estimator=estimator, **run)


class _Multiplet(Theory):
    """Components that share hidden weights. A −1 in `signature` makes one a time direction."""

    _name: str

    def __init__(
        self,
        width: Width | None = None,
        uv: float | None = None,
        ir: float | None = None,
        *,
        design: str | None = None,
        signature: Sequence[int] = (1,),
    ) -> None:
        species = Species(width, uv, ir, design, signature)
        self.signature = species.signature
        self._factors = [Factor(species, self._name, i) for i in range(len(signature))]
        self.components = [Operator.of(factor) for factor in self._factors]
        # −½ ∂φ·∂φ, or −½ ψ·∂ψ
        slopes = [field.d() for field in self.components]
        left = slopes if self._name == "φ" else self.components
        self.stress_tensor = -0.5 * self.dot(left, slopes)

    def dot(self, first: Sequence[Operator], second: Sequence[Operator]) -> Operator:
        """Σ ±first·second over the components, with the signs of the `signature`."""
        for side in first, second:
            if not isinstance(side, Sequence) or len(side) != len(self.signature):
                raise InputError(f"`dot` takes two lists of {len(self.signature)} operator(s).")
        terms = zip(self.signature, first, second, strict=True)
        return sum((sign * a * b for sign, a, b in terms), Operator())


class FreeBoson(_Multiplet):
    """φ = Σ a √(2w) cos(θ + χ), with ⟨φφ⟩ → −ln r² + C between the lengths `uv` and `ir`.

    Args:
        width: The number of neurons or, for quadrature, (rings, directions).
        uv: The short length ε.
        ir: The long length R. Whichever of these three is left out is fitted to each correlator.
        design: "iid" or "stratified" frequencies. Quadrature always uses "ring".
        signature: +1 or, for a time direction, −1 for each component. They share hidden weights.

    Examples:
        >>> from nnft import worldsheet
        >>> print(f"{worldsheet.FreeBoson().central_charge('quadrature').value:.3f}")
        1.000
    """

    _name = "φ"

    @property
    def phi(self) -> Operator:
        """φ: the first of `components`."""
        return self.components[0]

    def vertex(self, charge: ArrayLike) -> Operator:
        """:exp(iα·φ):, of dimension α², with one entry of α for each component."""
        charges = np.atleast_1d(finite("`charge`", charge))
        if charges.shape != (len(self._factors),):
            raise InputError(
                f"`charge` needs {len(self._factors)} entries, one for each component, but has "
                f"shape {charges.shape}."
            )
        lowered = (np.real_if_close(charges) * self.signature).tolist()
        return Operator.of(charges=tuple(zip(self._factors, lowered, strict=True)))

    def vertex_dimension(
        self,
        charge: ArrayLike,
        distances: tuple[float, float] = (0.5, 2),
        **run: Unpack[EstimatorOptions],
    ) -> Measurement:
        """Δ, from the slope of ⟨V(r) V̄(0)⟩ ∝ r^(−2Δ) between two distances."""
        r = _checks.array("distances", distances, 1e-12, 1e12)
        if r.shape != (2,) or r[0] == r[1]:
            raise InputError("A slope needs two different `distances`.")
        pair = self.vertex(charge)(r), self.vertex(np.negative(charge))(0)
        found = correlator(*pair, **run)
        return combine(lambda g: np.log(g[0] / g[1]) / (2 * np.log(r[1] / r[0])), found)


class Majorana(_Multiplet):
    """ψ = Σ √(wW) (ξ sin θ + ξ′ cos θ), with Grassmann weights and ⟨ψψ⟩ → 1/z.

    The arguments are those of `FreeBoson`, and `components` lists the fields.
    """

    _name = "ψ"

    @property
    def psi(self) -> Operator:
        """ψ: the first of `components`."""
        return self.components[0]


class _FirstOrder(Theory):
    """A pair of fields of weights λ and 1 − λ."""

    _names: str
    _usual_weight: float

    def __init__(
        self,
        width: Width | None = None,
        uv: float | None = None,
        ir: float | None = None,
        *,
        design: str | None = None,
        weight: float | None = None,
    ) -> None:
        species = Species(width, uv, ir, design)
        self.weight = (
            self._usual_weight if weight is None else _checks.real("weight", weight, -1e6, 1e6)
        )
        b, c = self._fields = [Operator.of(Factor(species, name)) for name in self._names]
        # T = (1 − λ)(∂b)c − λ b∂c, and likewise for β and γ
        self.stress_tensor = (1 - self.weight) * b.d() * c - self.weight * b * c.d()


class BetaGamma(_FirstOrder):
    """Commuting fields with ⟨β(z)γ(0)⟩ → −1/z.

    `weight` is that of β, by default 1. The other arguments are those of `FreeBoson`.
    """

    _names, _usual_weight = "βγ", 1

    @property
    def beta(self) -> Operator:
        """β, of weight λ."""
        return self._fields[0]

    @property
    def gamma(self) -> Operator:
        """γ, of weight 1 − λ."""
        return self._fields[1]


class BC(_FirstOrder):
    """Anticommuting fields with ⟨b(z)c(0)⟩ → 1/z.

    `weight` is that of b, by default 2. The other arguments are those of `FreeBoson`.

    Examples:
        >>> from nnft import worldsheet
        >>> print(f"{worldsheet.BC(weight=2).central_charge('quadrature').value:.2f}")
        -26.00
    """

    _names, _usual_weight = "bc", 2

    @property
    def b(self) -> Operator:
        """b, of weight λ."""
        return self._fields[0]

    @property
    def c(self) -> Operator:
        """c, of weight 1 − λ."""
        return self._fields[1]
