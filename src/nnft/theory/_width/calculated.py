"""The corrections that recursions give exactly: for dense layers, norms and sums."""

from functools import cached_property, reduce

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, nn
from nnft._checks import Entries
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.activations._averages.quartets import WORST_ACCEPTED_ERROR
from nnft.algebra.combinatorics.partitions import pairings
from nnft.errors import NoTheoryError, NumericalError
from nnft.jobs.devices import one_blas_thread
from nnft.nn._mlp import as_mlp
from nnft.nn._sequential import as_network
from nnft.theory._criticality.flow import flow, in_range
from nnft.theory._width.layout import PairLayout, arrange
from nnft.theory._width.recursion import NTK_TENSORS, Tensors, mlp_tensors
from nnft.theory._width.residual_blocks import block_tensors, count_noises

_PAIRINGS = np.array(pairings(4)).reshape(-1, 4)
_LARGEST_FIRST_KURTOSIS = 0.1
_TENSORS, _TENSORS_WITH_NTK, _TENSORS_PER_NOISE = 7, 20, 0.3
"""The working memory, counted in whole tensors of P⁴ numbers."""


class CalculatedTensors:
    """The attributes of `Corrections` as arrays, where a recursion has given them."""

    def __init__(
        self, net: nn.Sequential, x: np.ndarray, layout: PairLayout, found: Tensors, normalize: bool
    ) -> None:
        self._net, self._x, self._layout, self._found = net, x, layout, found
        self._normalize, self.points = normalize, len(x)
        self._std = None if normalize else in_range(found.log_std, 4)
        self.error = found.error
        """An estimate of the worst integral's relative error; zero for closed forms."""

    @property
    def names(self) -> list[str]:
        return [name for name in self._found.values if name != "kurtosis"]

    def has(self, name: str) -> bool:
        return {"four_point": "V", "ntk_covariance": "A"}.get(name, name) in self._found.values

    def _read(self, name: str) -> np.ndarray:
        if name not in self._found.values:
            cause = self._found.missing[name]
            raise NoTheoryError(
                f"`{name}` has no theory here, because {cause}. Sample it with nnft.measure or "
                "kernels.sample."
            )
        return self._layout.read(self._found.values[name], self._std)

    @cached_property
    def kernel(self) -> np.ndarray:
        return self._read("kernel")

    @cached_property
    def ntk(self) -> np.ndarray:
        return self._read("ntk")

    @cached_property
    def kernel_shift(self) -> np.ndarray:
        return self._read("kernel_shift")

    @cached_property
    def ntk_shift(self) -> np.ndarray:
        return self._read("ntk_shift")

    @cached_property
    def V(self) -> np.ndarray:
        return self._read("V")

    @cached_property
    def A(self) -> np.ndarray:
        return self._read("A")

    @cached_property
    def B(self) -> np.ndarray:
        return self._read("B")

    @cached_property
    def D(self) -> np.ndarray:
        return self._read("D")

    @cached_property
    def F(self) -> np.ndarray:
        return self._read("F")

    @cached_property
    def U(self) -> np.ndarray:
        entries = self._layout.entries
        x = self._x if entries is None else self._x[entries[:, 0]]
        return flow(self._net, x).output_cumulant(6, normalize=self._normalize) / 15

    @cached_property
    def four_point(self) -> np.ndarray:
        vertex = self._found.values["V"]
        if (kurtosis := self._found.values.get("kurtosis")) is not None:
            vertex = vertex + kurtosis / 3
        return self._summed_over(vertex, _PAIRINGS)

    @cached_property
    def ntk_covariance(self) -> np.ndarray:
        return (
            self.A + self.B + self._summed_over(self._found.values["B"], np.array([(0, 1, 3, 2)]))
        )

    def _summed_over(self, tensor: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """The sum of the tensor over these orders of its four indices."""
        return reduce(np.add, (self._layout.read(tensor, self._std, order) for order in orders))


def vertex_only(
    net: nn.Sequential,
    x: ArrayLike,
    at: Entries | None,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
    tolerance: float = 1e-7,
) -> CalculatedTensors:
    """K, V and κ₄, without the second derivatives that the shifts need."""
    return calculate(net, x, at, normalize, tolerance, memory, shift=False, ntk=False)


def calculate(
    net: nn.Sequential,
    x: ArrayLike,
    at: Entries | None,
    normalize: bool,
    tolerance: float,
    memory: Memory,
    *,
    shift: bool,
    ntk: bool,
) -> CalculatedTensors:
    net, normalize = as_network(net), _checks.flag("normalize", normalize)
    _checks.concrete("net", net)
    # The matrices are small and layers already run in parallel, so BLAS threads would only wait.
    with np.errstate(over="ignore", invalid="ignore"), one_blas_thread():
        if mlp := as_mlp(net.layers):
            x, layout = arrange(x, at, _TENSORS_WITH_NTK if ntk else _TENSORS, memory)
            found = mlp_tensors(mlp, x, layout, tolerance, shift=shift, ntk=ntk)
        else:
            tensors = _TENSORS + _TENSORS_PER_NOISE * count_noises(net).total
            x, layout = arrange(x, at, tensors, memory)
            net.check_shape("x", x.shape)
            found = block_tensors(net, x, layout, tolerance, shift=shift)
            found.missing |= dict.fromkeys(NTK_TENSORS, "the network has norms or skips")
    for name, values in found.values.items():
        if not np.isfinite(values).all():
            raise NumericalError(
                f"{name} is outside the range of float64, because the signal or its gradients grow "
                "so much with depth. Move sigma_w towards criticality, or use fewer layers."
            )
    _check_accuracy(found, tolerance)
    return CalculatedTensors(net, x, layout, found, normalize)


def _check_accuracy(found: Tensors, tolerance: float) -> None:
    if found.error > max(WORST_ACCEPTED_ERROR, 10 * tolerance):
        raise NumericalError(
            f"The activation is so sharp at these inputs that some integrals would be off by "
            f"{found.error:.1g} of the largest. Take up to 16 inputs at a time, or choose entries "
            "with `at`: those are integrated more accurately."
        )
    if found.first_kurtosis > _LARGEST_FIRST_KURTOSIS:
        raise NoTheoryError(
            f"With so few input features, the first layer's weights give its units an excess "
            f"kurtosis of up to {found.first_kurtosis:.2g} in size, which no width removes, and "
            "the theory is only first order in it. Give the first layer Gaussian weights, or use "
            "nnft.measure."
        )
