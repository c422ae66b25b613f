"""What a random function must offer in order to be sampled and measured."""

import abc
import math
from typing import NamedTuple, Self, TypeVar

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks
from nnft.errors import InputError


class Cost(NamedTuple):
    """The size of one draw, in floating-point numbers. It sets batch sizes, never results."""

    peak: int
    """The largest array that is alive at one time."""
    total: int
    """All the arrays that are computed."""
    kept: int = 1
    """The array that is returned. Callers fill it in."""


class Ensemble(eqx.Module):
    """A random function. Subclass it and write `draw`; the rest is optional.

    Examples:
        A wave of random phase, whose two-point function is cos(x − y)/2:

        >>> import jax, jax.numpy as jnp
        >>> import nnft
        >>> class Wave(nnft.sampling.Ensemble):
        ...     def draw(self, key, x):
        ...         return jnp.cos(x[:, 0] + jax.random.uniform(key, maxval=2 * jnp.pi))
        >>> nnft.measure(Wave(), [[0.0], [1.0]]).value.round(1)
        array([[0.5, 0.3],
               [0.3, 0.5]])
    """

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, x: Float[Array, "P ..."]) -> Float[Array, "P ..."]:
        """One random function, evaluated in JAX at every row of `x`: (P,) or (P, outputs)."""

    @property
    def conditionally_gaussian(self) -> bool:
        """Whether a draw is a centred Gaussian given the covariance from `draw_kernel`."""
        return False

    def draw_kernel(self, key: PRNGKeyArray, x: Float[Array, "P ..."]) -> Float[Array, "P P"]:
        """The covariance of a draw given everything but its Gaussian read-out."""
        raise InputError(
            f"This {type(self).__name__} does not end in a Gaussian read-out, so it has no "
            "sampled kernel. End the network with a Dense layer, or use estimator='plain'."
        )

    def draw_layer_kernels(self, key: PRNGKeyArray, x: Array) -> Float[Array, "layers P P"]:
        """The same for each layer that has one, ending with the read-out's or with padding."""
        return self.draw_kernel(key, x)[None]

    @property
    def pointwise(self) -> bool:
        """Whether the law at some inputs is unaffected by which others are evaluated."""
        return True

    @property
    def method(self) -> str:
        """How `draw` works, for the record in an `Estimate`."""
        return "weights"

    @property
    def on_host(self) -> bool:
        """Whether JAX cannot trace `draw`. It then gets an integer seed and NumPy inputs."""
        return False

    @property
    def has_events(self) -> np.ndarray | bool:
        """Whether each value, if it is the same in all draws, may still differ in a rare one."""
        return False

    def explicit(self) -> Self:
        """The same ensemble, drawn with all of its parameters and no shortcut."""
        return self

    def accept(self, x: ArrayLike, dtype: DTypeLike) -> tuple["Ensemble", np.ndarray]:
        """A user's inputs as a checked array, and the ensemble that takes that array.

        A subclass may take inputs of its own kind, such as `nn.Inputs` with their masks.
        """
        return self, _checks.inputs("x", x, dtype)

    def prepared(self, x: np.ndarray) -> tuple["Ensemble", np.ndarray]:
        """An ensemble and inputs of the same law that are faster to draw, found once per run."""
        return self, x

    def cost(self, shape: tuple[int, ...]) -> Cost:
        """The cost of one draw at inputs of this shape."""
        return Cost(256 * math.prod(shape), 256 * math.prod(shape))


E = TypeVar("E", bound=Ensemble)


def with_method(ensemble: E, method: str) -> E:
    """The ensemble that draws by `method`: "auto" (the fastest exact way) or "weights"."""
    if not isinstance(ensemble, Ensemble):
        raise InputError(
            f"Expected a network or another Ensemble, but got {type(ensemble).__name__}. "
            "Build one with nn.mlp or nn.Sequential, or subclass sampling.Ensemble."
        )
    explicit = _checks.choice("method", method, ("auto", "weights")) == "weights"
    return ensemble.explicit() if explicit else ensemble
