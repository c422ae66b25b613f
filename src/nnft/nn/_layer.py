"""What a layer is: a finite forward pass, a kernel map and a sampling step."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray

from nnft.errors import NoTheoryError

Shape = tuple[int, ...]
"""The shape of one input, without the sample axis."""


class Kernel(NamedTuple):
    """The two kernels of one output unit."""

    nngp: Any
    """The covariance of the outputs over initialisations."""
    ntk: Any
    """The inner product of their gradients with respect to the standard normal parameters."""


class Layer(eqx.Module):
    """A layer. With `apply` alone it can be run and measured; two more methods give it kernels."""

    spec_type: ClassVar[str | None] = None
    """The "type" that names this class in a spec, where its fields are the other keys."""

    @abc.abstractmethod
    def apply(self, params: Any, h: Float[Array, "P ..."]) -> Float[Array, "P ..."]:
        """The finite forward pass."""

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> Any:
        """Random parameters for inputs of this shape."""
        return None

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    @property
    def pointwise(self) -> bool:
        """True promises that each row of the output depends on that row of the input alone."""
        return False

    def sample(self, key: PRNGKeyArray, h: Array) -> Array:
        """The output under fresh parameters. Override it with any shortcut of the same law."""
        return self.apply(self.init(key, h.shape[1:], h.dtype), h)

    def sample_size(self, points: int, shape: Shape) -> int:
        """How many random numbers `sample` draws, if that is not the number of parameters."""
        return self.parameter_count(shape)

    def parameter_count(self, shape: Shape) -> int:
        return 0

    def infinite(self, gaussian: bool) -> tuple["Layer", bool]:
        """This layer at infinite width, and whether its output is Gaussian, given if its input is.

        Dropping sizes that no longer matter lets unequal layers share compiled code.
        """
        return self, False

    def variance_map(self, variance: Float[Array, " P"]) -> tuple[Array, Any]:
        """The NNGP diagonal after this layer, and a summary of each input for `kernel_map`.

        The summary is a pytree of arrays whose last axis runs over the inputs.
        """
        raise self._no_kernel()

    def kernel_map(self, kernel: Kernel, left: Any, right: Any) -> Kernel:
        """The kernels after this layer, given the summaries of their rows and columns."""
        raise self._no_kernel()

    def _no_kernel(self) -> NoTheoryError:
        return NoTheoryError(
            f"{type(self).__name__} has no infinite-width kernel. Give it `variance_map` and "
            "`kernel_map`, or sample the network with nnft.measure."
        )
