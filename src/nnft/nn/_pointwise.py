"""An activation as a layer."""

from typing import Any

from jax import Array

from nnft import activations
from nnft.activations import Activation, ActivationLike
from nnft.errors import NoTheoryError
from nnft.nn._layer import Kernel, Layer


class Pointwise(Layer):
    """h = φ(z). `Sequential` wraps activations, their names and plain functions in this."""

    activation: Activation

    def __init__(self, activation: ActivationLike) -> None:
        self.activation = activations.get(activation)

    def __repr__(self) -> str:
        return repr(self.activation)

    def apply(self, params: None, h: Array) -> Array:
        return self.activation(h)

    @property
    def pointwise(self) -> bool:
        return True

    def infinite(self, gaussian: bool) -> tuple[Layer, bool]:
        linear = isinstance(self.activation, activations.Linear)
        if not (gaussian or linear):
            raise NoTheoryError(
                "its input is not Gaussian, so its kernel has no formula. Put a Dense layer before "
                "it, merge it with the activation before it, or sample with nnft.measure."
            )
        return self, gaussian and linear

    def variance_map(self, variance: Array) -> tuple[Array, Any]:
        return self.activation.summarise(variance)

    def kernel_map(self, kernel: Kernel, left: Any, right: Any) -> Kernel:
        value, slope = self.activation.table(kernel.nngp, left, right)
        return Kernel(value, slope * kernel.ntk)
