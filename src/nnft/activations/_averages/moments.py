"""The law of φ(z)² at one input, and how it moves with the variance of z."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._batching import map_rows
from nnft.activations._base import Activation
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError, NumericalError


class Moments(NamedTuple):
    """Averages over z ~ N(0, K). They are NaN where the quadrature cannot be trusted."""

    square: np.ndarray
    """⟨φ²⟩."""
    slope_square: np.ndarray
    """⟨φ′²⟩, infinite if φ jumps."""
    response: np.ndarray
    """[…, p − 1, j] is Kʲ ∂ʲ⟨yᵖ⟩/∂Kʲ (p ≤ 4, j ≤ 3), with y = φ²/square − 1 at fixed square."""

    @property
    def growth(self) -> np.ndarray:
        """d ln⟨φ²⟩/d ln K."""
        return self.response[..., 0, 1]


def moments(activation: ActivationLike, variance: ArrayLike) -> Moments:
    """The Gaussian averages of an activation, at each of an array of variances."""
    activation, variance = as_activation(activation), _checks.array("variance", variance, 0)
    if not variance.size:
        raise InputError("`variance` is empty. Give one value or more.")
    table = map_rows(_moments, activation, variance.ravel()).reshape(*variance.shape, -1)
    slope_square = table[..., 1] + (0 if activation.continuous else np.inf)
    return Moments(table[..., 0], slope_square, table[..., 2:].reshape(*variance.shape, 4, 4))


def unresolved(activation: Activation, variance: float, where: str = "") -> NumericalError:
    """The error to raise where an average came out as NaN."""
    prefix = f"{where}: " if where else ""
    return NumericalError(
        f"{prefix}{activation.name} grows, bends or oscillates too fast to be "
        f"averaged accurately at variance {variance:.3g}. Scale the inputs or sigma_w down or, for "
        "your own function, use nn.Custom(function, resolution=…), up to 16. Sampling still works."
    )


def inseparable(
    activation: Activation, variance: float, where: str, dtype: np.dtype
) -> NumericalError:
    """The error to raise where rounding hides the angle between two large inputs."""
    remedy = "Lower sigma_w" if dtype == np.float64 else "Use float64, lower sigma_w"
    return NumericalError(
        f"{where}: two inputs are parallel to within rounding, and at variance {variance:.3g} "
        f"{activation.name} depends on the angle that is lost. {remedy}, or standardise the inputs."
    )


def _moments(activation: Activation, variance: Array) -> Array:
    squares = activation.squares(jnp.sqrt(variance))
    std = jnp.minimum(jnp.sqrt(variance), activation.settled_std)
    u, weights = activation.rule(std, 80, 11.0)
    y = jnp.where(squares[0] == 0, 0, activation(std * u) ** 2 / squares[0] - 1)
    # Differentiating the Gaussian, not φ, keeps the delta functions that kinks contribute.
    # For its density p, (Kʲ ∂ʲp/∂Kʲ)/p = He₂ⱼ(u)/2ʲ.
    t = u * u
    derivatives = [t**0, (t - 1) / 2, ((t - 6) * t + 3) / 4, (((t - 15) * t + 45) * t - 15) / 8]
    response = (jnp.stack([y, y**2, y**3, y**4]) * weights) @ jnp.stack(derivatives, -1)
    return jnp.concatenate([squares, response.ravel()])
