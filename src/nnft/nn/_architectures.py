"""Ready-made architectures."""

from collections.abc import Iterable

from jax import Array

from nnft import activations
from nnft.activations import ActivationLike
from nnft.errors import InputError
from nnft.nn._dense import Dense
from nnft.nn._pointwise import Pointwise
from nnft.nn._sequential import Sequential


def mlp(
    widths: Iterable[int],
    activation: ActivationLike = "relu",
    sigma_w: float | Array | None = None,
    sigma_b: float | Array | None = None,
    *,
    outputs: int = 1,
) -> Sequential:
    """Hidden layers of the given widths, then a linear read-out, all with the same sigmas.

    Sigmas left out take their critical values: both those of the critical point, or `sigma_w` that
    of the critical line at the given `sigma_b`. With `sigma_w` alone, `sigma_b` is that of the
    critical point, which is zero except for gelu, silu and their like, or zero if there is none.
    """
    if not isinstance(widths, Iterable) or isinstance(widths, str):
        raise InputError(f"`widths` must list the hidden widths, such as [{widths}] * depth.")
    phi = activations.get(activation)
    if sigma_w is None:
        sigma_w, sigma_b, *_ = activations.critical_init(phi, sigma_b)  # type: ignore[arg-type]
    elif sigma_b is None:
        sigma_b = activations.default_sigma_b(phi)
    hidden = [(Dense(width, sigma_w, sigma_b), Pointwise(phi)) for width in widths]
    readout = Dense(outputs, sigma_w, sigma_b)
    return Sequential(*(layer for pair in hidden for layer in pair), readout)
