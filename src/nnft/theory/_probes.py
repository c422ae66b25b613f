"""Small experiments on finite networks, which the scans put beside the theory."""

from collections.abc import Sequence

import numpy as np

from nnft import kernels, nn, sampling
from nnft.errors import InputError
from nnft.nn._mlp import HiddenLayer
from nnft.nn._sequential import as_network
from nnft.sampling import Estimate

WIDEST_MEASURED = 4096


def affordable(numbers: float, units: int, points: int, most: int = 50_000) -> int:
    """How many networks of `units` hidden units can be drawn with this many random numbers."""
    return int(np.clip(numbers // (units * points), 128, most))


def first_three(x: np.ndarray) -> np.ndarray:
    """Three rows, repeated if need be. The scans use three, and so share compiled code."""
    return x[np.arange(3) % len(x)]


def kernels_from(
    vectors: np.ndarray, hidden: Sequence[HiddenLayer], samples: int, seed: int
) -> np.ndarray:
    """Every layer's G, when the first layer's covariance is the Gram matrix of `vectors`."""
    net = build_mlp(nn.Dense(1, np.sqrt(vectors.shape[1])), hidden)
    return kernels.sample(net, vectors, samples, seed, every_layer=True, ntk=False).nngp


def readout_kernels(net: nn.Sequential, x: np.ndarray, samples: int, seed: int) -> np.ndarray:
    """Draws of G, for calls that need the output to be Gaussian given it."""
    if not as_network(net).conditionally_gaussian:
        raise InputError("The network must end in a Dense layer with Gaussian weights.")
    return kernels.sample(net, x, samples, seed, ntk=False).nngp


def relative_variance(draws: np.ndarray) -> Estimate:
    """u for each column of drawn variances."""
    spread = sampling.cumulants(draws, 2, at=[(i, i) for i in range(draws.shape[1])])
    mean = sampling.mean(draws)
    return sampling.derive(lambda v, m: v / np.where(m > 0, m, np.nan) ** 2, spread, mean)


def on_circle(variance: float, angles: Sequence[float]) -> np.ndarray:
    """Vectors of this squared length, whose correlations are the cosines of angle differences."""
    return np.sqrt(variance) * np.column_stack([np.cos(angles), np.sin(angles)])


def squared_distance(kernel: np.ndarray, a: int, b: int) -> np.ndarray:
    return kernel[..., a, a] + kernel[..., b, b] - 2 * kernel[..., a, b]


def measured_coupling(coupling: str, draws: np.ndarray) -> Estimate:
    """K, or else 1 − c, of the mean kernel between inputs 0 and 2."""
    total = sampling.mean(draws[..., 0, 0] + draws[..., 2, 2])
    if coupling == "variance":
        return total / 2
    return sampling.mean(squared_distance(draws, 0, 2)) / total


def build_mlp(first: nn.Dense, hidden: Sequence[HiddenLayer]) -> nn.Sequential:
    """The network with these hidden layers and one output. Only the sigmas of `first` are used."""
    widths = [layer.width for layer in hidden] + [1]
    layers: list[nn.Layer | nn.Activation] = [nn.Dense(widths[0], first.sigma_w, first.sigma_b)]
    for layer, width in zip(hidden, widths[1:], strict=True):
        layers += [layer.activation, nn.Dense(width, layer.sigma_w, layer.sigma_b)]
    return nn.Sequential(*layers)
