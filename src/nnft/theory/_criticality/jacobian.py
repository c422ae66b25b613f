"""Partial Jacobian norms at infinite width (Doshi, He and Gromov 2023).

A small change of the signal has a mean square, which each operation multiplies by its own factor:

    Dense       σw²
    activation  ⟨φ′²⟩
    scale       factor²
    norm        1/(K + eps)

where K is the mean square of the signal. The mean squares of uncorrelated branches add.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, _memory, nn
from nnft.activations import Activation
from nnft.activations._averages.moments import moments, unresolved
from nnft.errors import NoTheoryError, NumericalError
from nnft.nn._inputs import check_rows
from nnft.nn._protocols.fluctuation import map_channel
from nnft.nn._sequential import as_network, suggesting
from nnft.theory._width.ancestry import Ancestry


def partial_jacobians(net: nn.Sequential, x: ArrayLike) -> Float[np.ndarray, "layers layers P"]:
    """𝒥[k, l, input] = E‖∂zˡ/∂zᵏ‖²/nₗ for k ≤ l, and zero for k > l.

    z counts the outputs of the layers that have parameters; a residual block is one layer.
    `kernels.sample(…).gradient_norms` measures the last column, times the gain of any
    layers that follow the last with parameters.

    Args:
        net: Dense layers, activations, scales, norms and sums of them.
        x: The P inputs, of shape (P, features).

    Examples:
        >>> from nnft import nn, theory
        >>> net = nn.mlp([64] * 2, "relu", sigma_w=2.0)
        >>> theory.partial_jacobians(net, [[1.0]])[0, :, 0].round(6).tolist()
        [1.0, 2.0, 4.0]
    """
    net, x = as_network(net), _checks.inputs("x", x)
    _checks.concrete("net", net)
    check_rows("x", x.shape)
    with suggesting("Measure the Jacobians with kernels.sample(…).gradient_norms."):
        gains = _gains(net, x)
    _memory.within_ram("The table of Jacobians", 8 * len(gains) ** 2 * len(x), "Use fewer inputs")
    table = np.zeros((len(gains), len(gains), len(x)))
    with np.errstate(over="ignore"):
        for k in range(len(gains)):
            table[k, k:] = np.cumprod([np.ones(len(x)), *gains[k + 1 :]], 0)
    return table


def _gains(net: nn.Sequential, x: np.ndarray) -> list[np.ndarray]:
    """𝒥[l − 1, l] for each layer l that has parameters."""
    ones, gains = np.ones(len(x)), []
    channel = _ChangeChannel((x * x).mean(1), ones, Ancestry(), count())
    for index, layer in enumerate(net.layers):
        upstream = channel.ancestry.upstream
        try:
            with np.errstate(over="ignore"):
                channel = map_channel(layer, channel)
        except NoTheoryError as error:
            raise net.blame(index, error) from None
        if channel.ancestry.upstream != upstream:
            gains.append(channel.gain)
            channel = channel._replace(gain=ones)
    return gains


class _ChangeChannel(NamedTuple):
    """A `Channel` that follows the mean squares of a signal and of a small change to it."""

    variance: Float[np.ndarray, " P"]
    gain: Float[np.ndarray, " P"]
    ancestry: Ancestry
    numbers: Iterator[int]
    """Gives each Dense layer a number of its own, across all branches."""

    def dense(self, layer: nn.Dense) -> "_ChangeChannel":
        weight, bias = float(layer.sigma_w) ** 2, float(layer.sigma_b) ** 2
        return self._replace(
            variance=bias + weight * self.variance,
            gain=weight * self.gain,
            ancestry=self.ancestry.after_dense(next(self.numbers)),
        )

    def activated(self, activation: Activation) -> "_ChangeChannel":
        self._check_gaussian()
        if np.isinf(self.variance).any():
            raise NumericalError("The variance overflows. Lower sigma_w or the depth.")
        averages = moments(activation, self.variance)
        if np.isnan(averages.square).any():
            raise unresolved(activation, self.variance.max())
        return self._replace(
            variance=averages.square,
            gain=averages.slope_square * self.gain,
            ancestry=self.ancestry.after_nonlinearity(),
        )

    def scaled(self, factor: float) -> "_ChangeChannel":
        return self._replace(variance=factor**2 * self.variance, gain=factor**2 * self.gain)

    def normalised(self, eps: float, *, centred: bool) -> "_ChangeChannel":
        if centred:  # which changes nothing, if the mean is zero
            self._check_gaussian()
        total = np.where(self.variance + eps > 0, self.variance + eps, 1)
        return self._replace(variance=self.variance / total, gain=self.gain / total)

    def plus(self, other: "_ChangeChannel") -> "_ChangeChannel":
        return self._replace(
            variance=self.variance + other.variance,
            gain=self.gain + other.gain,
            ancestry=self.ancestry.after_sum(other.ancestry),
        )

    def _check_gaussian(self) -> None:
        if not self.ancestry.gaussian:
            raise NoTheoryError("its input is not Gaussian")
