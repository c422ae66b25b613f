"""Nested kernels, a model of depth: each level's hat matrix feeds the kernel of the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, kernels, nn
from nnft._display import brief_repr
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._types import ModelInputs
from nnft.nn._sequential import as_network

_MOST_INPUTS = 512
_RESOLVED = 1e-10  # the smallest eigenvalue of a scaled kernel that is more than rounding


class _Recursion(NamedTuple):
    capacities: Float[np.ndarray, "depth ..."]
    log_sensitivity: Float[np.ndarray, "*modes"]


class Levels:
    """A_m = κ_m + a_m·h_{m+1} + r_m·A_{m+1} and h_m = A_m/(A_m + λ_m), in a shared eigenbasis.

    The arguments broadcast to (depth, …modes), with the outermost level first.

    Args:
        kappa: κ, the eigenvalue of each level's own kernel.
        bridge: a, the gain with which the next level's capacity feeds it.
        ridge: λ, above zero.
        skip: r, from 0 to below 1.

    Examples:
        Without kernels of their own, levels keep the capacity 1 − λ/a, if that is positive.

        >>> from nnft import learners
        >>> levels = learners.Levels(kappa=0, bridge=[4.0] * 50, ridge=1)
        >>> float(levels.capacities()[0].round(9))
        0.75
    """

    def __init__(
        self, kappa: ArrayLike, bridge: ArrayLike, ridge: ArrayLike, skip: ArrayLike = 0.0
    ) -> None:
        given = {"kappa": kappa, "bridge": bridge, "ridge": ridge, "skip": skip}
        arrays = [
            np.atleast_1d(arguments.finite_copy(*item, arguments.LARGEST)) for item in given.items()
        ]
        try:
            self.kappa, self.bridge, self.ridge, self.skip = np.broadcast_arrays(*arrays)
        except ValueError:
            raise InputError("The arguments must broadcast to one shape, (depth, …).") from None
        if min(map(np.min, arrays)) < 0 or self.ridge.min() == 0 or self.skip.max() >= 1:
            raise InputError("Levels need kappa ≥ 0, bridge ≥ 0, ridge > 0 and 0 ≤ skip < 1.")

    def __repr__(self) -> str:
        return f"Levels(depth={len(self)}, modes={self.kappa.shape[1:]})"

    def __len__(self) -> int:
        return len(self.kappa)

    def _outwards(self, h: ArrayLike) -> _Recursion:
        """Run the recursion from the innermost input h, with its derivative (′) by that input:

        A′_m = a_m·h′_{m+1} + r_m·A′_{m+1},   h′_m = λ_m·A′_m/(A_m + λ_m)².

        Both are kept in units of the last A′, whose logarithm accumulates, so nothing underflows.
        """
        h = self._per_mode("h", h)
        if h.min() < 0 or h.max() > 1:
            raise InputError("`h` is an eigenvalue of a hat matrix, from 0 to 1.")
        kernel, h_slope, kernel_slope, log_unit, capacities = 0.0, 1.0, 0.0, 0.0, []
        for m in reversed(range(len(self))):
            kernel = self.kappa[m] + self.bridge[m] * h + self.skip[m] * kernel
            with np.errstate(divide="ignore"):
                log_unit = log_unit + np.log(self.bridge[m] * h_slope + self.skip[m] * kernel_slope)
            h = kernel / (kernel + self.ridge[m])
            h_slope, kernel_slope = self.ridge[m] / (kernel + self.ridge[m]) ** 2, 1.0
            capacities.append(h)
        return _Recursion(np.array(capacities[::-1]), log_unit + np.log(h_slope))

    def capacities(self, h: ArrayLike = 1.0) -> np.ndarray:
        """h_m at every level, for the innermost input h."""
        return self._outwards(h).capacities

    def sensitivity(self, h: ArrayLike = 1.0) -> np.ndarray:
        """∂h_0/∂h. Without skips it is Πτ; it is not the capacity."""
        return np.exp(self._outwards(h).log_sensitivity)

    def forgetting_rate(self, h: ArrayLike = 1.0) -> np.ndarray:
        """−log(sensitivity)/depth, safe from underflow."""
        return -self._outwards(h).log_sensitivity / len(self)

    def transmissions(self, h: ArrayLike = 1.0) -> np.ndarray:
        """τ_m = ∂h_m/∂h_{m+1}. It can exceed 1, but h_{m+1}·τ_m ≤ ¼."""
        self._without_skips()
        return self.bridge * (1 - self.capacities(h)) ** 2 / self.ridge

    def transfer(self) -> tuple[np.ndarray, np.ndarray]:
        """T_0 T_1 … for T = [[a, κ], [a, κ + λ]]: a matrix of norm 1, and the log of its scale."""
        self._without_skips()
        entries = self.bridge, self.kappa, self.bridge, self.kappa + self.ridge
        product, scale = np.eye(2), np.zeros(self.kappa.shape[1:])
        for matrix in np.stack(entries, -1).reshape(*self.kappa.shape, 2, 2):
            product = product @ matrix
            norm = np.linalg.norm(product, axis=(-2, -1))
            product, scale = product / norm[..., None, None], scale + np.log(norm)
        return product, scale

    def lyapunov(self) -> np.ndarray:
        """The top exponent Λ. The forgetting rate tends to 2Λ − mean log(aλ)."""
        return self.transfer()[1] / len(self)

    def growth(self) -> np.ndarray:
        """Mean log(a/λ + r). With κ = 0, capacity survives infinite depth only above zero."""
        inner = np.concatenate([self.ridge[1:], self.ridge[-1:]])
        with np.errstate(divide="ignore"):
            return np.log(self.bridge / inner + self.skip).mean(0)

    def fixed_point(self) -> np.ndarray:
        """The capacity that each level would reach if it were repeated for ever."""
        kept = self.ridge * (1 - self.skip)
        slope = self.bridge - self.kappa - kept  # a·h² − slope·h − κ = 0
        root = np.sqrt(slope**2 + 4 * self.bridge * self.kappa)
        above = np.where(slope > 0, slope + root, 2 * self.kappa)
        below = np.where(slope > 0, 2 * self.bridge, root - slope)
        return above / np.where(below > 0, below, 1)

    def depth_gain(self, signal: ArrayLike, sigma: float, h: ArrayLike = 1.0) -> np.ndarray:
        """How far the risk (1 − h)²s² + h²σ² is below that of the outermost level alone."""
        signal, sigma = self._per_mode("signal", signal), _checks.real("sigma", sigma, 0)
        both = self.kappa[0] / (self.kappa[0] + self.ridge[0]), self.capacities(h)[0]
        shallow, deep = ((1 - kept) ** 2 * signal**2 + kept**2 * sigma**2 for kept in both)
        return shallow - deep

    def _per_mode(self, name: str, value: ArrayLike) -> np.ndarray:
        array, modes = arguments.finite_copy(name, value, arguments.LARGEST), self.kappa.shape[1:]
        try:
            np.broadcast_shapes(array.shape, modes)
        except ValueError:
            raise InputError(f"`{name}` must broadcast to the modes, of shape {modes}.") from None
        return array

    def _without_skips(self) -> None:
        if self.skip.any():
            raise InputError(
                "With skips a level is no Möbius map. Use `sensitivity` or `forgetting_rate`."
            )


def nested_hats(
    kernels: Sequence[ArrayLike],
    bridges: Sequence[ArrayLike],
    ridge: ArrayLike,
    *,
    coupling: ArrayLike = 1.0,
    skip: ArrayLike = 0.0,
    innermost: ArrayLike | None = None,
) -> list[np.ndarray]:
    """H_m = A_m(A_m + λ_m)⁻¹ with A_m = P_m + ε_m B_m H_{m+1} B_mᵀ + r_m A_{m+1}, outermost first.

    The innermost input is the identity unless given.
    """
    own_kernels = [arguments.square("kernels", own) for own in arguments.listed("kernels", kernels)]
    links = [
        arguments.finite_copy("bridges", b, arguments.LARGEST)
        for b in arguments.listed("bridges", bridges)
    ]
    if len(own_kernels) != len(links) or any(link.ndim != 2 for link in links):
        raise InputError("`bridges` must hold one matrix for each of the `kernels`.")
    for name, value in {"coupling": coupling, "ridge": ridge, "skip": skip}.items():
        if arguments.finite_copy(name, value).shape not in ((), (len(own_kernels),)):
            raise InputError(f"`{name}` must be one number, or one for each level.")
    settings, last = Levels(np.zeros(len(own_kernels)), coupling, ridge, skip), links[-1].shape[1]
    hat = np.eye(last) if innermost is None else arguments.square("innermost", innermost, last)
    previous, found = None, []
    for m, (own, bridge) in reversed(list(enumerate(zip(own_kernels, links, strict=True)))):
        skipping = previous is not None and settings.skip[m] > 0
        if bridge.shape != (len(own), len(hat)) or (skipping and len(own) != len(hat)):
            raise InputError(
                f"Level {m} has {len(own)} rows and is fed {len(hat)}: check its shapes."
            )
        if not np.allclose(own, own.T) or np.linalg.eigvalsh(own)[0] < -1e-9 * np.abs(own).max():
            raise InputError(f"`kernels[{m}]` must be symmetric and positive semidefinite.")
        total = own + settings.bridge[m] * bridge @ hat @ bridge.T
        previous = total + settings.skip[m] * previous if skipping else total
        hat = np.linalg.solve(previous + settings.ridge[m] * np.eye(len(own)), previous)
        found.append(hat)
    return found[::-1]


@brief_repr
class FittedLevels(NamedTuple):
    """The result of `fit_levels`."""

    levels: Levels
    spectra: np.ndarray
    """The kernels in their shared basis, shape (depth + 1, modes), the outermost first."""
    misfit: float
    """The root mean square relative error with which the levels give the next spectrum."""

    @property
    def growth(self) -> float:
        """Per level. The boundary is at zero; below it, depth loses what the inputs carry."""
        return float(self.levels.growth())


def fit_levels(net: nn.Sequential, x: ModelInputs, ridge: float = 1e6) -> FittedLevels:
    """One level for each layer with weights or residual block, from the infinite-width kernels.

    Kernels are scaled to a mean diagonal of 1, centred, and read in the first one's eigenbasis.
    The skip is the share of the variance that a residual block passes on. Each level's κ and a
    are fitted across the modes. At the default λ every mode is weak, which is where the boundary
    is decided; a small λ cannot tell a·h from κ.
    """
    net, ridge = as_network(net), arguments.positive("ridge", ridge)
    inputs = len(x) if getattr(x, "shape", ()) else len(arguments.listed("x", x))
    _checks.integer("len(x)", inputs, 4, _MOST_INPUTS)
    after = kernels.by_layer(net, x)
    places = [i for i in after if not net.layers[i].deterministic and i < len(net.layers) - 1]
    if len(places) < 2:
        raise InputError("Levels need two layers with weights before the read-out.")
    plane = np.linalg.svd(np.ones((1, len(x))))[2][1:].T  # orthogonal to the constant mode
    modes = plane @ np.linalg.eigh(plane.T @ after[places[0]] @ plane)[1][:, ::-1]
    spectra = np.array(
        [(modes * (after[i] @ modes)).sum(0) / np.diag(after[i]).mean() for i in places]
    )
    if not np.all(spectra.max(1) > _RESOLVED):
        raise InputError(
            f"By layer {places[int(np.argmin(spectra.max(1) > _RESOLVED))]} the kernel no longer "
            "tells the inputs apart, so the network is far below the boundary. Fit fewer layers."
        )
    skips = np.array([_passed_on(net, after, i) for i in places[1:]])
    # outer − r·inner = κ + a·inner/(inner + λ), fitted in relative terms with κ, a ≥ 0
    found, squares = [], 0.0
    for inner, outer, skip in zip(spectra, spectra[1:], skips, strict=False):
        weights = 1 / (outer + 1e-3 * outer.max())
        design = np.column_stack([np.ones_like(inner), ridge * inner / (inner + ridge)])
        level, error = scipy.optimize.nnls(
            design * weights[:, None], (outer - skip * inner) * weights
        )
        found.append(level * [1, ridge])
        squares += error**2
    solved, misfit = np.array(found), (squares / spectra[1:].size) ** 0.5
    levels = Levels(solved[::-1, 0], solved[::-1, 1], ridge, skips[::-1])
    return FittedLevels(levels, spectra[::-1], misfit)


def _passed_on(net: nn.Sequential, after: dict[int, np.ndarray], index: int) -> float:
    """The share of a residual block's variance that came through its skip connection."""
    skipped = net.layers[index].identity_coefficient ** 2 * np.trace(after[index - 1])
    return min(skipped / np.trace(after[index]), 1 - 1e-12)
