"""Any elementwise JAX function as an activation. Its kinks are found by bisection."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from nnft import _checks
from nnft.activations._base import Activation
from nnft.activations._landmarks.grid import find_landmarks, is_bounded
from nnft.activations._landmarks.snapshot import Followed, Snapshot
from nnft.activations._landmarks.surrogates import Surrogate
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.errors import InputError

_FINEST = 32  # the most by which the nodes are multiplied


class Custom(Activation):
    """An elementwise function written with `jax.numpy`.

    Kinks, jumps and steep bends are located automatically. Raise `resolution` if an error
    says that the function oscillates or bends too fast for the default number of nodes.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft import nn
        >>> nn.Custom(lambda z: jnp.clip(z, 0, 6)).landmarks.points
        (0.0, 6.0)
    """

    function: Followed
    _landmarks: Landmarks = eqx.field(static=True, repr=False)
    """Those on a grid of the function as it was given, by which a checkpoint knows it."""

    def __init__(self, function: Callable[[Array], Array], *, resolution: int = 1) -> None:
        if not callable(function):
            raise InputError(
                f"`function` must be a function such as jax.nn.elu, but got "
                f"{type(function).__name__}."
            )
        self.function = Followed(Snapshot(function))
        resolution = _checks.integer("resolution", resolution, 1, 16)
        self._landmarks = find_landmarks(self.function.now()).on_grid._replace(
            resolution=resolution
        )

    def __call__(self, z: Array) -> Array:
        return jnp.asarray(self.function(z), z.dtype)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "custom").replace("<lambda>", "custom")

    @property
    def angle_sensitive(self) -> bool:
        return is_bounded(self.function.now())

    @property
    def _surrogate(self) -> Surrogate:
        return find_landmarks(self.function.now()).surrogate

    @property
    def resolution(self) -> int:
        return self._landmarks.resolution

    @property
    def landmarks(self) -> Landmarks:
        found = find_landmarks(self.function.now()).complete
        return found._replace(resolution=min(found.resolution * self.resolution, _FINEST))
