"""The leading corrections in 1/width to a network's kernel and NTK, by whichever method applies."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, nn
from nnft._checks import Entries
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import NoTheoryError
from nnft.nn._channels.replicas import Effort
from nnft.nn._inputs import checked_inputs
from nnft.nn._sequential import as_network
from nnft.theory._channels.tensors import SampledTensors
from nnft.theory._width.calculated import CalculatedTensors, calculate
from nnft.theory._width.recursion import NTK_TENSORS

Tensor = Any
"""An array where a recursion gives it, and otherwise an `Estimate`."""

_VERTEX_TOLERANCE = 1e-7


class Corrections:
    """Tensors at the output, with their powers of 1/width. Entry [a, b, c, d] is T[ab,cd].

    G is the empirical kernel, and Θᵢⱼ the empirical NTK between output units i and j. With `at`,
    each attribute has one number for each entry, and a matrix is read at the entry's first pair.

    A tensor is an array where a recursion gives it. Otherwise it is an `Estimate`, for which
    channels are sampled when it is first asked for. One that has no theory raises `NoTheoryError`.
    """

    def __init__(
        self, calculated: CalculatedTensors | None, sampled: SampledTensors | None, ntk: bool
    ) -> None:
        self._calculated, self._sampled, self._with_ntk = calculated, sampled, ntk
        self.error = 0.0 if calculated is None else calculated.error
        """An estimate of the recursions' worst relative error in an integral; zero for formulas."""

    def __repr__(self) -> str:
        if self._calculated is None:
            return "Corrections(sampled on demand)"
        return (
            f"Corrections({', '.join(self._calculated.names)} at {self._calculated.points} inputs)"
        )

    def _read(self, name: str) -> Tensor:
        if not self._with_ntk and name in (*NTK_TENSORS, "ntk_covariance"):
            raise NoTheoryError(f"`{name}` was not calculated. Leave out ntk=False.")
        if self._sampled is None or (self._calculated is not None and self._calculated.has(name)):
            return getattr(self._calculated, name)
        return self._sampled.read(name)

    @cached_property
    def kernel(self) -> Tensor:
        """K, the NNGP kernel."""
        return self._read("kernel")

    @cached_property
    def ntk(self) -> Tensor:
        """Θ, the NTK at infinite width."""
        return self._read("ntk")

    @cached_property
    def kernel_shift(self) -> Tensor:
        """S = E G − K."""
        return self._read("kernel_shift")

    @cached_property
    def ntk_shift(self) -> Tensor:
        """Δ = E Θ₁₁ − Θ."""
        return self._read("ntk_shift")

    @cached_property
    def V(self) -> Tensor:
        """Cov(z₁a z₁b, z₂c z₂d), which is Cov(Gab, Gcd) unless the read-out is orthogonal."""
        return self._read("V")

    @cached_property
    def A(self) -> Tensor:
        """Cov(Θ₁₁(a,b), Θ₂₂(c,d))."""
        return self._read("A")

    @cached_property
    def B(self) -> Tensor:
        """E[Θ₁₂(a,b) Θ₁₂(c,d)]."""
        return self._read("B")

    @cached_property
    def D(self) -> Tensor:
        """Cov(z₁a z₁b, Θ₂₂(c,d))."""
        return self._read("D")

    @cached_property
    def F(self) -> Tensor:
        """E[z₁a z₂b Θ₁₂(c,d)]."""
        return self._read("F")

    @cached_property
    def four_point(self) -> Tensor:
        """κ₄ = V[ab,cd] + V[ac,bd] + V[ad,bc], plus the kurtosis of the read-out's weights."""
        return self._read("four_point")

    @cached_property
    def ntk_covariance(self) -> Tensor:
        """Cov(Θ₁₁(a,b), Θ₁₁(c,d)) = A[ab,cd] + B[ab,cd] + B[ab,dc], for a Gaussian read-out."""
        return self._read("ntk_covariance")

    @cached_property
    def U(self) -> np.ndarray:
        """The third cumulant of Gaa, for each input or each entry's first. κ₆ = 15·U."""
        if self._calculated is None:
            raise NoTheoryError("`U` is known for MLPs only. Sample it with nnft.measure.")
        return self._calculated.U


def corrections(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    at: Entries | None = None,
    ntk: bool = True,
    normalize: bool = False,
    tolerance: float = 1e-6,
    method: str = "auto",
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
) -> Corrections:
    """Calculate the leading corrections in 1/width at the output. See `Corrections`.

    Args:
        net: Any network that ends in a Dense layer. An output with positions is read at the first.
        x: The P inputs, as an array or as `nn.Inputs`.
        at: Chosen entries (a, b, c, d), in place of the whole tensors.
        ntk: Whether the recursions calculate the NTK's tensors too, which takes a few times longer.
        normalize: Divide by the standard deviation √Kaa at each index.
        tolerance: The relative error to aim for in each Gaussian integral of the recursions.
        method: "recursion" or "channels" for that method alone. "auto" prefers the first.
        rtol: The error wanted of a sampled tensor, relative to its largest entry. By default 1%, or
            2% for a shift, or what some seconds of work give.
        samples: How many channels to draw for each tensor, in place of `rtol`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.

    Examples:
        One hidden layer of n ReLU units has V = 5K²/n, and so κ₄ = 15K²/n.

        >>> from nnft import nn, theory
        >>> found = theory.corrections(nn.mlp([100], "relu"), [[1.0]], normalize=True)
        >>> round(found.V.item(), 6), round(found.four_point.item(), 6)
        (0.05, 0.15)
    """
    tolerance, ntk = _checks.real("tolerance", tolerance, 1e-10, 1e-2), _checks.flag("ntk", ntk)
    effort = Effort.checked(rtol, samples, seed, memory)
    both = by_either_method(net, x, at, normalize, method, effort, tolerance, shift=True, ntk=ntk)
    return Corrections(*both, ntk)


def vertex(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    at: Entries | None = None,
    normalize: bool = False,
    method: str = "auto",
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
) -> Tensor:
    """V[ab,cd] = Cov(Gab, Gcd) to leading order: `corrections(…).V` alone, and faster.

    With one hidden layer it is exact. The arguments are those of `corrections`.

    Examples:
        Each critical ReLU layer of width n adds 5/n to V/K²:

        >>> from nnft import nn, theory
        >>> net = nn.mlp([100] * 3, "relu")
        >>> round(theory.vertex(net, [[1.0]], normalize=True).item(), 6)
        0.15
    """
    effort = Effort.checked(rtol, samples, seed, memory)
    return Corrections(*by_either_method(net, x, at, normalize, method, effort), False).V


def four_point(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    at: Entries | None = None,
    normalize: bool = False,
    method: str = "auto",
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
) -> Tensor:
    """The connected four-point function: `corrections(…).four_point` alone, and faster.

    The arguments are those of `corrections`.

    Examples:
        One hidden ReLU layer of width n has κ₄ = 15K²/n:

        >>> from nnft import nn, theory
        >>> net = nn.mlp([100], "relu", sigma_w=2**0.5, sigma_b=0.0)  # K = 2
        >>> round(theory.four_point(net, [[1.0]]).item(), 6)
        0.6
    """
    effort = Effort.checked(rtol, samples, seed, memory)
    return Corrections(*by_either_method(net, x, at, normalize, method, effort), False).four_point


def by_either_method(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    at: Entries | None,
    normalize: bool,
    method: str,
    effort: Effort,
    tolerance: float = _VERTEX_TOLERANCE,
    *,
    shift: bool = False,
    ntk: bool = False,
) -> tuple[CalculatedTensors | None, SampledTensors | None]:
    """What the recursions give, if they apply, and the sampler for all else, if it is allowed."""
    net, normalize = as_network(net), _checks.flag("normalize", normalize)
    method = _checks.choice("method", method, ("auto", "recursion", "channels"))
    _checks.concrete("net", net)
    inputs, calculated = net.checked(checked_inputs("x", x)), None
    if method == "recursion" or (method == "auto" and inputs.x.ndim == 2):
        try:
            calculated = calculate(
                net, inputs.x, at, normalize, tolerance, effort.memory, shift=shift, ntk=ntk
            )
        except NoTheoryError:
            if method == "recursion":
                raise
    if method == "recursion":
        return calculated, None
    sampled = SampledTensors(net, inputs.with_values(inputs.x.copy()), at, normalize, effort)
    if calculated is None:
        sampled.check()
    return calculated, sampled
