"""The convolution that filters each channel on its own."""

from functools import reduce
from operator import attrgetter
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from nnft._pytrees import replaced
from nnft.errors import NoTheoryError
from nnft.nn._inputs import Inputs
from nnft.nn._layer import SAMPLE_INSTEAD, ContextLayer
from nnft.nn._layers.conv import Conv, Sizes
from nnft.nn._layers.window import Padding
from nnft.nn._limit.tile import Shape, Signal
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import draw_weights, gaussian
from nnft.nn._settings import Scalar


class DepthwiseConv(ContextLayer):
    """A convolution with one filter for each channel, which reads that channel alone.

    The arguments are those of `Conv`, and the fan-in is the number of taps. So few weights do not
    sum to a Gaussian, and an activation straight after this layer has no formula.
    """

    spec_type: ClassVar[str] = "depthwise_conv"
    spatial: ClassVar[bool] = True

    filter: Conv
    """What each channel passes through, with weights of its own."""

    def __init__(
        self,
        kernel: Sizes = (3, 3),
        strides: Sizes | None = None,
        padding: Padding = "same",
        sigma_w: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
        dilation: Sizes | None = None,
        parameterization: str = "ntk",
        weights: str = "gaussian",
        bias: bool = True,
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        options = parameterization, weights, bias, weight_rate, bias_rate
        self.filter = Conv(1, kernel, strides, padding, sigma_w, sigma_b, dilation, *options)

    kernel = property(attrgetter("filter.kernel"))
    strides = property(attrgetter("filter.strides"))
    padding = property(attrgetter("filter.padding"))
    sigma_w = property(attrgetter("filter.sigma_w"))
    sigma_b = property(attrgetter("filter.sigma_b"))
    dilation = property(attrgetter("filter.dilation"))
    parameterization = property(attrgetter("filter.parameterization"))
    weights = property(attrgetter("filter.weights"))
    bias = property(attrgetter("filter.bias"))
    weight_rate = property(attrgetter("filter.weight_rate"))
    bias_rate = property(attrgetter("filter.bias_rate"))

    def output_shape(self, shape: Shape) -> Shape:
        return (*self.filter.window.positions(shape), shape[-1])

    def parameter_count(self, shape: Shape) -> int:
        return shape[-1] * self.filter.parameter_count((*shape[:-1], 1))

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        taps, (weight_key, bias_key) = self.filter.window.area, jax.random.split(key)
        of_weight, of_bias = self.filter.storage(taps)
        filters = draw_weights(weight_key, self.weights, (shape[-1], 1, taps), dtype)
        params = {"weight": of_weight.stored(filters[:, 0].T)}
        if self.bias:
            params["bias"] = of_bias.stored(gaussian(bias_key, shape[-1:], dtype))
        return params

    def forward(self, params: dict[str, Array], inputs: Inputs) -> Inputs:
        window = self.filter.window
        of_weight, of_bias = self.filter.storage(window.area)
        weights = of_weight.values(params["weight"])
        z = reduce(jnp.add, map(jnp.multiply, window.taps(inputs.zeroed()), weights))
        z = z + of_bias.values(params["bias"]) if self.bias else z
        return replaced(inputs, x=z, mask=window.mask(inputs.mask))

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        """Averaged over channels, the kernels change as in a convolution of one channel."""
        if not signal.wide:
            raise NoTheoryError(
                "its few channels are those of the data, so its kernel stays random. Put a layer "
                f"that mixes channels before it. {SAMPLE_INSTEAD}"
            )
        limit, _ = self.filter.infinite(signal._replace(shape=(*signal.shape[:-1], 1)))
        return limit, signal._replace(gaussian=False)
