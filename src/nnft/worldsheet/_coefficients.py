"""The coefficients of two- and three-point functions."""

from typing import Unpack

import numpy as np

from nnft import _checks
from nnft.errors import InputError
from nnft.worldsheet._correlator import correlator
from nnft.worldsheet._measurement import Measurement
from nnft.worldsheet._networks.species import DEFAULTS
from nnft.worldsheet._networks.torus import SPACING
from nnft.worldsheet._operators.local import Operator, checked
from nnft.worldsheet._options import RunOptions


def two_point(
    first: Operator,
    second: Operator,
    power: int,
    *,
    estimator: str = "conditional",
    directions: int = 8,
    charge_at_infinity: bool = False,
    **run: Unpack[RunOptions],
) -> Measurement:
    """The coefficient of z⁻ᵖ in ⟨first(z) second(0)⟩, averaged over directions at |z| = 1.

    The field average takes every grid point with 1 < |z| < 2, in a smooth window.

    Args:
        first: The operator at z.
        second: The operator at 0.
        power: p.
        estimator: As for `correlator`.
        directions: How many points of the half circle to average.
        charge_at_infinity: As for `correlator`.
        run: `samples`, `seed`, `executor` and `checkpoint`, as for `correlator`.

    Examples:
        >>> from nnft import worldsheet
        >>> psi = worldsheet.Majorana().psi  # ⟨ψ(z)ψ(0)⟩ = 1/z
        >>> print(f"{worldsheet.two_point(psi, psi, 1, estimator='quadrature').value:.3f}")
        1.000
    """
    power = _checks.integer("power", power, 0, 16)
    first, second = checked("first", first), checked("second", second)
    if _checks.choice("estimator", estimator, DEFAULTS) == "field":
        axis = np.arange(-2, 2, SPACING)
        z = (axis[:, None] + 1j * axis).ravel()
        z = z[(np.abs(z) > 1) & (np.abs(z) < 2)]
        window = np.sin(np.pi * (np.abs(z) - 1)) ** 2 / np.abs(z) ** (2 * power)
    else:
        count = _checks.integer("directions", directions, 1, 4096)
        z, window = np.exp(1j * np.pi * np.arange(count) / count), np.ones(count)
    # The coefficient is Σ g zᵖ ⟨first(z) second(0)⟩/Σ g, for the window g.
    weights = z**power * window / window.sum()
    return correlator(
        first(z),
        second(0),
        estimator=estimator,
        weights=weights,
        charge_at_infinity=charge_at_infinity,
        **run,
    )


def three_point(
    first: Operator,
    second: Operator,
    third: Operator,
    powers: tuple[int, int, int],
    *,
    estimator: str = "conditional",
    charge_at_infinity: bool = False,
    **run: Unpack[RunOptions],
) -> Measurement:
    """The coefficient of 1/(z₁₂ᵃ z₁₃ᵇ z₂₃ᶜ), on a unit triangle or on eight that fit the grid.

    `powers` is (a, b, c). The other options are those of `correlator`.
    """
    first, second, third = map(checked, ("first", "second", "third"), (first, second, third))
    if _checks.array("powers", powers).shape != (3,):
        raise InputError("`powers` must list three whole numbers, for z₁₂, z₁₃ and z₂₃.")
    a, b, c = (_checks.integer("powers", power, -16, 16) for power in powers)
    z1, z3 = np.array(1.0), np.exp(1j * np.pi / 3)
    if _checks.choice("estimator", estimator, DEFAULTS) == "field":
        turns = np.array([[1], [1j], [-1], [-1j]])
        z1, z3 = 1.5 * turns, turns * np.array([0.75 + 1.25j, 0.75 - 1.25j])
    weights = z1**a * (z1 - z3) ** b * (-z3) ** c / z3.size
    return correlator(
        first(z1),
        second(0),
        third(z3),
        estimator=estimator,
        weights=weights,
        charge_at_infinity=charge_at_infinity,
        **run,
    )
