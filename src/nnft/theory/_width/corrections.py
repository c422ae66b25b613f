"""The leading corrections in 1/width to a network's kernel and NTK."""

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


class Corrections:
    """Tensors at the output, with their powers of 1/width. Entry [a, b, c, d] is T[ab,cd].

    G is the empirical kernel, and Θᵢⱼ the empirical NTK between output units i and j. With `at`,
    each attribute has one number for each entry, and a matrix is read at the entry's first pair.
    A tensor that has no theory for this network raises `NoTheoryError` when it is asked for.
    """

    def __init__(
        self, net: nn.Sequential, x: np.ndarray, layout: PairLayout, found: Tensors, normalize: bool
    ) -> None:
        self._net, self._x, self._layout, self._found = net, x, layout, found
        self._normalize = normalize
        self._std = None if normalize else in_range(found.log_std, 4)
        self.error = found.error
        """An estimate of the worst integral's relative error; zero for closed forms."""

    def __repr__(self) -> str:
        known = (name for name in self._found.values if name != "kurtosis")
        return f"Corrections({', '.join(known)} at {len(self._x)} inputs)"

    def _read(self, name: str) -> np.ndarray:
        if name not in self._found.values:
            cause = self._found.missing.get(name)
            raise NoTheoryError(
                f"`{name}` has no theory here, because {cause}. Sample it with nnft.measure or "
                "kernels.sample."
                if cause
                else f"`{name}` was not calculated. Leave out ntk=False."
            )
        return self._layout.read(self._found.values[name], self._std)

    @cached_property
    def kernel(self) -> np.ndarray:
        """K, the NNGP kernel."""
        return self._read("kernel")

    @cached_property
    def ntk(self) -> np.ndarray:
        """Θ, the NTK at infinite width."""
        return self._read("ntk")

    @cached_property
    def kernel_shift(self) -> np.ndarray:
        """S = E G − K."""
        return self._read("kernel_shift")

    @cached_property
    def ntk_shift(self) -> np.ndarray:
        """Δ = E Θ₁₁ − Θ."""
        return self._read("ntk_shift")

    @cached_property
    def V(self) -> np.ndarray:
        """Cov(z₁a z₁b, z₂c z₂d), which is Cov(Gab, Gcd) unless the read-out is orthogonal."""
        return self._read("V")

    @cached_property
    def A(self) -> np.ndarray:
        """Cov(Θ₁₁(a,b), Θ₂₂(c,d))."""
        return self._read("A")

    @cached_property
    def B(self) -> np.ndarray:
        """E[Θ₁₂(a,b) Θ₁₂(c,d)]."""
        return self._read("B")

    @cached_property
    def D(self) -> np.ndarray:
        """Cov(z₁a z₁b, Θ₂₂(c,d))."""
        return self._read("D")

    @cached_property
    def F(self) -> np.ndarray:
        """E[z₁a z₂b Θ₁₂(c,d)]."""
        return self._read("F")

    @cached_property
    def U(self) -> np.ndarray:
        """The third cumulant of Gaa, for each input or each entry's first. κ₆ = 15·U."""
        entries = self._layout.entries
        x = self._x if entries is None else self._x[entries[:, 0]]
        return flow(self._net, x).output_cumulant(6, normalize=self._normalize) / 15

    @cached_property
    def four_point(self) -> np.ndarray:
        """κ₄ = V[ab,cd] + V[ac,bd] + V[ad,bc], plus the kurtosis of the read-out's weights."""
        vertex = self._found.values["V"]
        if (kurtosis := self._found.values.get("kurtosis")) is not None:
            vertex = vertex + kurtosis / 3
        return self._summed_over(vertex, _PAIRINGS)

    @cached_property
    def ntk_covariance(self) -> np.ndarray:
        """Cov(Θ₁₁(a,b), Θ₁₁(c,d)) = A[ab,cd] + B[ab,cd] + B[ab,dc], for a Gaussian read-out."""
        return (
            self.A + self.B + self._summed_over(self._found.values["B"], np.array([(0, 1, 3, 2)]))
        )

    def _summed_over(self, tensor: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """The sum of the tensor over these orders of its four indices."""
        return reduce(np.add, (self._layout.read(tensor, self._std, order) for order in orders))


def corrections(
    net: nn.Sequential,
    x: ArrayLike,
    *,
    at: Entries | None = None,
    ntk: bool = True,
    normalize: bool = False,
    tolerance: float = 1e-6,
    memory: Memory = DEFAULT_MEMORY,
) -> Corrections:
    """Calculate the leading corrections in 1/width at the output. See `Corrections`.

    Args:
        net: Dense layers, activations, scales, norms and sums of them, ending in a Dense layer.
        x: The P inputs, of shape (P, features).
        at: Chosen entries (a, b, c, d), in place of the whole tensors.
        ntk: Whether to calculate the NTK's tensors too, which takes a few times longer.
        normalize: Divide by the standard deviation √Kaa at each index.
        tolerance: The relative error to aim for in each Gaussian integral.
        memory: The budget for working memory.

    Examples:
        One hidden layer of n ReLU units has V = 5K²/n, and so κ₄ = 15K²/n.

        >>> from nnft import nn, theory
        >>> found = theory.corrections(nn.mlp([100], "relu"), [[1.0]], normalize=True)
        >>> round(found.V.item(), 6), round(found.four_point.item(), 6)
        (0.05, 0.15)
    """
    tolerance, ntk = _checks.real("tolerance", tolerance, 1e-10, 1e-2), _checks.flag("ntk", ntk)
    return _calculate(net, x, at, normalize, tolerance, memory, shift=True, ntk=ntk)


def vertex(
    net: nn.Sequential,
    x: ArrayLike,
    *,
    at: Entries | None = None,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
) -> np.ndarray:
    """V[ab,cd] = Cov(Gab, Gcd) to leading order: `corrections(…).V` alone, and faster.

    With one hidden layer it is exact.

    Args:
        net: A network, as from `nn.mlp`.
        x: The P inputs, of shape (P, features).
        at: Chosen entries (a, b, c, d), in place of the whole tensor.
        normalize: Divide by the standard deviation at each index.
        memory: The budget for working memory.

    Examples:
        Each critical ReLU layer of width n adds 5/n to V/K²:

        >>> from nnft import nn, theory
        >>> net = nn.mlp([100] * 3, "relu")
        >>> round(theory.vertex(net, [[1.0]], normalize=True).item(), 6)
        0.15
    """
    return vertex_only(net, x, at, normalize, memory).V


def four_point(
    net: nn.Sequential,
    x: ArrayLike,
    *,
    at: Entries | None = None,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
) -> np.ndarray:
    """The connected four-point function: `corrections(…).four_point` alone, and faster.

    Args:
        net: A network, as from `nn.mlp`.
        x: The P inputs, of shape (P, features).
        at: Chosen entries (a, b, c, d), in place of the whole tensor.
        normalize: Divide by the standard deviation at each index.
        memory: The budget for working memory.

    Examples:
        One hidden ReLU layer of width n has κ₄ = 15K²/n:

        >>> from nnft import nn, theory
        >>> net = nn.mlp([100], "relu", sigma_w=2**0.5, sigma_b=0.0)  # K = 2
        >>> round(theory.four_point(net, [[1.0]]).item(), 6)
        0.6
    """
    return vertex_only(net, x, at, normalize, memory).four_point


def vertex_only(
    net: nn.Sequential,
    x: ArrayLike,
    at: Entries | None,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
    tolerance: float = 1e-7,
) -> Corrections:
    """K, V and κ₄, without the second derivatives that the shifts need."""
    return _calculate(net, x, at, normalize, tolerance, memory, shift=False, ntk=False)


def _calculate(
    net: nn.Sequential,
    x: ArrayLike,
    at: Entries | None,
    normalize: bool,
    tolerance: float,
    memory: Memory,
    *,
    shift: bool,
    ntk: bool,
) -> Corrections:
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
    return Corrections(net, x, layout, found, normalize)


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
