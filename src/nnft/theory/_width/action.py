"""The output's effective action, and the Bayesian posterior mean that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import ExpansionWarning, InputError, NoTheoryError, NumericalError
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate
from nnft.theory._probes import readout_kernels
from nnft.theory._width.calculated import CalculatedTensors, calculate
from nnft.theory._width.corrections import Tensor, corrections

_LARGEST_CONDITION = 1e10
_FEWEST_EFFECTIVE, _TOLERANCE = 200, 1e-6
_CHANGE_THAT_WARNS, _LARGEST_CHANGE = 0.35, 0.5
"""Of the kernel by the data, relative to its size. That is about the error of the correction."""


@dataclass(frozen=True, repr=False)
class Action(Brief):
    """−ln p(f) = ½ Γᵃᵇ fa fb + λᵃᵇᶜᵈ fa fb fc fd/24 + constant, to order 1/width.

    The quartic coupling is usually negative, so expand in it, and never sample from it. Both
    couplings are arrays where recursions give them, and otherwise `Estimate`s.
    """

    quadratic: Tensor
    """Γ, which is K⁻¹ at infinite width."""
    quartic: Tensor
    """λ, which is −3V/K⁴ at one input."""

    def __call__(self, f: ArrayLike) -> Tensor:
        """The action of function values of shape (…, P)."""
        f = _checks.array("f", f)
        if f.shape[-1:] != (len(self.quadratic),):
            raise InputError(f"`f` must have shape (…, {len(self.quadratic)}), but has {f.shape}.")
        squares = (f[..., None] * f[..., None, :]).reshape(*f.shape[:-1], -1)

        def action(quadratic: np.ndarray, quartic: np.ndarray) -> np.ndarray:
            coupled = squares @ quartic.reshape(quadratic.size, -1)
            return (squares * (quadratic.ravel() / 2 + coupled / 24)).sum(-1)

        return _of_tensors(action, self.quadratic, self.quartic)


def _of_tensors(function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
    sampled = any(isinstance(tensor, Estimate) for tensor in tensors)
    return sampling.derive(function, *tensors) if sampled else function(*tensors)


def _value(tensor: Tensor) -> np.ndarray:
    return tensor.value if isinstance(tensor, Estimate) else tensor


def effective_action(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    *,
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
) -> Action:
    """The quadratic and quartic couplings of the output's distribution, to order 1/width.

    Args:
        net: Any network that ends in a Dense layer.
        x: The P inputs, none of them repeated, proportional or zero.
        rtol: Where channels are sampled, the error wanted of K, S and κ₄, as in `corrections`.
        samples: How many channels to draw for each, in place of `rtol`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
    """
    found = corrections(
        net, x, ntk=False, tolerance=1e-9, rtol=rtol, samples=samples, seed=seed, memory=memory
    )
    kernel = found.kernel
    _check_invertible(_value(kernel), "Remove repeated, proportional or zero inputs")

    # With indices raised by K⁻¹, λ = −κ₄ and Γ = K⁻¹ − K⁻¹ S K⁻¹ + ½ κ₄ᵃᵇᶜᵈ Kcd (Yaida 2020).
    def quartic(kernel: np.ndarray, four_point: np.ndarray) -> np.ndarray:
        inverse, raised = np.linalg.inv(kernel), four_point
        for _ in range(4):
            raised = np.tensordot(raised, inverse, (0, 0))
        return -raised

    def quadratic(kernel: np.ndarray, shift: np.ndarray, quartic: np.ndarray) -> np.ndarray:
        inverse = np.linalg.inv(kernel)
        return inverse - inverse @ shift @ inverse - np.tensordot(quartic, kernel) / 2

    coupling = _of_tensors(quartic, kernel, found.four_point)
    action = Action(_of_tensors(quadratic, kernel, found.kernel_shift, coupling), coupling)
    change = np.abs(np.linalg.eigvals(_value(kernel) @ _value(action.quadratic)) - 1).max()
    if change > 1:
        raise NoTheoryError(
            f"The first order in 1/width changes the quadratic coupling by {change:.2g} times its "
            "own size, so the expansion fails. Use wider layers, or fewer inputs."
        )
    return action


@dataclass(frozen=True, repr=False)
class PosteriorMean(Brief):
    """The Bayesian prediction at each test input."""

    infinite_width: np.ndarray
    """The mean of the Gaussian process."""
    correction: np.ndarray
    """The term of order 1/width."""

    @property
    def mean(self) -> np.ndarray:
        """The sum of the two."""
        return self.infinite_width + self.correction


def posterior_mean(
    net: nn.Sequential,
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    *,
    noise: float,
    memory: Memory = DEFAULT_MEMORY,
) -> PosteriorMean:
    """The Bayesian prediction of one output, to order 1/width.

    The prior is the network's initialisation. Where the data would move the kernel too far for the
    first order to hold, `NoTheoryError` says what width they need.

    Args:
        net: A network, as from `nn.mlp`.
        x: The training inputs, of shape (P, features).
        y: One target for each row of `x`.
        x_test: The inputs at which to predict.
        noise: The variance of the Gaussian noise on `y`.
        memory: The budget for working memory.

    Examples:
        >>> from nnft import nn, theory
        >>> net = nn.mlp([1000], "erf", sigma_w=1.5, sigma_b=0.5)
        >>> found = theory.posterior_mean(net, [[-1.0], [1.0]], [-1.0, 1.0], [[0.5]], noise=0.01)
        >>> print(found.infinite_width.round(2), abs(found.correction) < 1e-3)
        [0.71] [ True]
    """
    x, y, x_test, noise = _problem(x, y, x_test, noise)
    train, test = slice(len(x)), slice(len(x), None)
    parts: list[list[np.ndarray]] = []
    # The cost is the fourth power of the inputs, so test points are best taken a third at a time.
    for chunk in np.array_split(x_test, -(-len(x_test) // max(len(x) // 3, 4))):
        both = np.vstack([x, chunk])
        found = calculate(net, both, None, False, _TOLERANCE, memory, shift=True, ntk=False)
        noisy = found.kernel[train, train] + noise * np.eye(len(x))
        _check_invertible(noisy, "Raise `noise`")
        precision = np.linalg.inv(noisy)
        weights, reach = precision @ y, found.kernel[test, train] @ precision
        if not parts:
            _check_first_order(found, precision, weights)
        # With Π = (K + noise)⁻¹ and w = Πy, the correction at t is Ft − Kta Πab Fb, where
        #     Fe = Sea wa + κ₄[eabc]·(wa wb − 3Πab)·wc/6
        pairs = np.outer(weights, weights) - 3 * precision
        force = np.tensordot(found.four_point[:, train, train, train], pairs) @ weights / 6
        force += found.kernel_shift[:, train] @ weights
        parts.append([reach @ y, force[test] - reach @ force[train]])
    return PosteriorMean(*np.concatenate(parts, axis=1))


def _check_first_order(
    found: CalculatedTensors, precision: np.ndarray, weights: np.ndarray
) -> None:
    """The expansion is in Π·δG, with Π = (K + noise)⁻¹. That can be large at any depth/width."""
    train = slice(len(weights))
    vertex, root = found.V[train, train, train, train], np.linalg.cholesky(precision)

    def against_kernel(matrix: np.ndarray) -> float:
        return np.abs(np.linalg.eigvalsh(root.T @ matrix @ root)).max()

    # The posterior mean of δG is S + ½ V:(wwᵀ − Π), and its mean square is ⟨δG Π δG⟩.
    pull = np.tensordot(vertex, np.outer(weights, weights) - precision) / 2
    change = against_kernel(pull + found.kernel_shift[train, train])
    change += against_kernel(np.einsum("abcd,bc->ad", vertex, precision)) / 2
    if change > _LARGEST_CHANGE:
        raise NoTheoryError(
            f"These {len(weights)} targets would change the network's kernel by {change:.2g} times "
            "its own size, so the first order in 1/width would be wrong. It needs layers at least "
            f"{change / _LARGEST_CHANGE:.2g} times as wide, or more `noise` or fewer rows. "
            "theory.measure_posterior_mean samples the posterior at any width."
        )
    if change > _CHANGE_THAT_WARNS:
        _checks.warn(
            f"The next order in 1/width may be about {change:.0%} of `.correction`.",
            ExpansionWarning,
        )


@sampling.long_job()
def measure_posterior_mean(
    net: nn.Sequential,
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    *,
    noise: float,
    samples: int = 10_000,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Estimate:
    """`posterior_mean` at any width: each drawn kernel's prediction, weighted by its evidence.

    Args:
        net: A network, as from `nn.mlp`.
        x: The training inputs, of shape (P, features).
        y: One target for each row of `x`.
        x_test: The inputs at which to predict.
        noise: The variance of the Gaussian noise on `y`.
        samples: How many networks to draw.
        seed: Equal seeds give equal draws.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.
    """
    x, y, x_test, noise = _problem(x, y, x_test, noise)
    draws = readout_kernels(net, np.vstack([x, x_test]), samples, seed)
    noisy = draws[:, : len(x), : len(x)] + noise * np.eye(len(x))
    _check_invertible(noisy, "Raise `noise`")
    weights = np.linalg.solve(noisy, y)
    # ln N(y; 0, G + noise), up to a constant
    log_evidence = -(weights @ y + np.linalg.slogdet(noisy)[1]) / 2
    evidence = np.exp(log_evidence - log_evidence.max())[:, None]
    if (effective := evidence.sum() ** 2 / (evidence**2).sum()) < _FEWEST_EFFECTIVE:
        raise NumericalError(
            f"The data favour so few of the drawn networks that only {effective:.0f} of "
            f"{samples:,} count. Use more samples, fewer training points or more `noise`."
        )
    predictions = np.vecdot(draws[:, len(x) :, : len(x)], weights[:, None])
    means = sampling.mean(np.hstack([evidence, evidence * predictions]))
    return means[1:] / means[0]


def _problem(
    x: ArrayLike, y: ArrayLike, x_test: ArrayLike, noise: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    x, x_test, y = _checks.inputs("x", x), _checks.inputs("x_test", x_test), _checks.array("y", y)
    if y.shape != (len(x),) or x.shape[1:] != x_test.shape[1:]:
        raise InputError(
            f"`y` needs one number for each row of `x`, and `x_test` the same features, but the "
            f"shapes of `x`, `y` and `x_test` are {x.shape}, {y.shape} and {x_test.shape}."
        )
    return x, y, x_test, _checks.real("noise", noise, 0)


def _check_invertible(kernel: np.ndarray, remedy: str) -> None:
    eigenvalues = np.linalg.eigvalsh(kernel)
    if not np.all(eigenvalues[..., 0] * _LARGEST_CONDITION > eigenvalues[..., -1]):
        raise NumericalError(f"The kernel at these inputs is singular. {remedy}.")
