"""Predictions of infinitely wide networks: Bayesian, or trained by gradient descent.

Let G be the training kernel with its noise and ridge, and G₊ the kernel between test and training
inputs. On the squared error, gradient flow for a time τ moves the outputs by (Lee et al. 2019)

    A (y − f₀),    A = G₊ G⁻¹ (1 − e^(−τG)).

The initial outputs f₀ are a Gaussian process with the NNGP K. So over initialisations

    mean = A y,    covariance = K₊₊ + A K Aᵀ − A K₊ᵀ − K₊ Aᵀ.

With G = K and τ = ∞ that is the Bayesian posterior (Rasmussen and Williams 2006).
"""

import copy
import inspect
import math
from collections.abc import Callable, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, _memory, nn
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.activations._kinds.builtin import Linear, PiecewiseLinear
from nnft.activations._kinds.families import Polynomial, RectifiedMonomial
from nnft.activations._lookup import activations_in
from nnft.errors import InputError
from nnft.kernels._analytic.assembly import kinds_of
from nnft.kernels._analytic.tiled import diagonal, kernel
from nnft.kernels._prediction.arguments import (
    PURE_CALLS,
    checked_kind,
    checked_noise,
    checked_spread,
    checked_steps,
    checked_targets,
    precision_of,
)
from nnft.kernels._prediction.prediction import Prediction
from nnft.kernels._prediction.solver import Solver, Stepping
from nnft.nn._sequential import as_network

Source = nn.Layer | Callable[..., ArrayLike | nn.Kernel] | str
"""Where kernels come from: a network, a function k(x1, x2), or "precomputed"."""

KernelInputs: TypeAlias = Any
"""What the source takes: an array or `nn.Inputs`, whatever the function does, or a kernel."""

_DIAGONAL_ROWS = 64


class Predictor:
    """Regression of `y` on `x` with the kernels of `net`, which are calculated once.

    Args:
        net: A network; a function `k(x1, x2)` that gives a matrix or a `Kernel`; or "precomputed".
            Then `x` is the training kernel, and test inputs are their kernel with the training
            inputs, shape (test, train), each as a matrix or a `Kernel`. A matrix is both kinds.
        x: The training inputs, which are copied. A DataFrame's columns are matched by name.
        y: Targets of shape (P,) or (P, outputs).
        ridge: Added to the training kernel's diagonal, relative to the mean of that diagonal.
        noise: Added to it as it is: a variance, or one for each training input.
        dtype: The precision of a network's kernels. They are calculated again in float64 if they
            prove too ill-conditioned for float32. Linear algebra is always in float64.
        memory: The budget for calculating kernels, as in `nnft.kernel`.

    Examples:
        >>> import numpy as np
        >>> from nnft import kernels, nn
        >>> x = np.linspace(-2, 2, 20)[:, None]
        >>> net = nn.mlp([512, 512], "erf", sigma_w=1.5, sigma_b=0.5)
        >>> predictor = kernels.Predictor(net, x, np.sin(x[:, 0]), noise=1e-4)
        >>> predictor.posterior([[0.5]]).mean.round(2)  # sin 0.5 = 0.479
        array([0.48])
    """

    def __init__(
        self,
        net: Source,
        x: KernelInputs,
        y: ArrayLike,
        *,
        ridge: float = 0.0,
        noise: ArrayLike = 0.0,
        dtype: DTypeLike = "float64",
        memory: Memory = DEFAULT_MEMORY,
    ) -> None:
        if not (isinstance(net, nn.Layer) or callable(net) or str(net) == "precomputed"):
            raise InputError("`net` must be a network, a function k(x1, x2) or 'precomputed'.")
        for name, value in {"net": net, "x": x, "y": y, "ridge": ridge, "noise": noise}.items():
            _checks.concrete(name, value, PURE_CALLS)
        self.dtype, self.memory = _checks.float_type(dtype), memory
        self.y, self._flat = checked_targets(y).copy(), np.ndim(y) == 1
        self.ridge, self.noise = _checks.real("ridge", ridge, 0), checked_noise(noise, len(self.y))
        self._grams: dict[str, np.ndarray] = {}
        self._solvers: dict[str, Solver] = {}
        _checks.instance("x", x, Sized, "an array with a row for each input")
        count = len(x) if not isinstance(x, nn.Kernel) else max(len(k) for k in x if k is not None)
        if count != len(self.y):
            raise InputError(f"`x` has {count} rows, but `y` has {len(self.y)}.")
        self.x = _checks.snapshot("x", x)
        # scikit-learn's kernels are changed in place, by `set_params`.
        self.net = copy.deepcopy(net) if hasattr(net, "get_params") else net
        self._precision = float(np.finfo(float).eps)

    def posterior(
        self,
        x: KernelInputs,
        *,
        kind: str = "nngp",
        spread: str | None = "variance",
        prior: ArrayLike | nn.Kernel | None = None,
    ) -> Prediction:
        """The Bayesian posterior at `x`, for the Gaussian process with this kind of kernel.

        `spread` is "variance", "covariance" or None. With precomputed kernels it needs `prior`: the
        kernel among the test inputs, or its diagonal.
        """
        kind, forever = checked_kind(kind), np.asarray(math.inf)
        return self._predict(x, kind, kind, forever, spread, prior, Stepping())

    def gradient_descent(
        self,
        x: KernelInputs,
        steps: ArrayLike = math.inf,
        learning_rate: float = 1.0,
        *,
        kind: str = "ntk",
        discrete: bool = False,
        momentum: float = 0.0,
        spread: str | None = "variance",
        prior: ArrayLike | nn.Kernel | None = None,
    ) -> Prediction:
        """The outputs at `x` over an ensemble of networks, after one or several numbers of `steps`.

        The loss is half the mean squared error over all targets. Unless `discrete`, the rate is
        taken to be small, so that only learning_rate·steps matters. `kind="nngp"` trains the last
        layer alone. `momentum` is that of `optax.sgd`.
        """
        _checks.concrete("learning_rate", learning_rate, PURE_CALLS)
        steps, discrete = checked_steps(steps), _checks.flag("discrete", discrete)
        momentum = _checks.real("momentum", momentum, 0, 1 - 1e-9)
        if momentum and not discrete:
            raise InputError("`momentum` acts on finite steps, so it needs discrete=True.")
        if discrete and (np.floor(steps) != steps).any():
            raise InputError("With discrete=True, `steps` must be whole numbers.")
        rate = _checks.real("learning_rate", learning_rate, 1e-300) / self.y.size
        return self._predict(
            x, checked_kind(kind), "nngp", steps, spread, prior, Stepping(rate, discrete, momentum)
        )

    def log_marginal_likelihood(self, kind: str = "nngp") -> float:
        """ln p(y) under the Gaussian process, with independent outputs."""
        return self.solver(kind).log_density(self.y)

    def solver(self, kind: str) -> Solver:
        """The regularised training kernel of this kind, which is factored once."""
        if checked_kind(kind) not in self._solvers:
            gram = self._train(kind)[kind]
            noise = self.noise + self._ridge_on(np.diagonal(gram))
            inputs = None if isinstance(self.net, str) else self.x
            solver = Solver(gram, noise, self._precision, self._may_have_low_rank(noise), inputs)
            in_float32 = isinstance(self.net, nn.Layer) and self.dtype == np.float32
            if in_float32 and not _float32_suffices(solver, kind):
                self.dtype, self._grams, self._solvers = np.dtype(float), {}, {}
                return self.solver(kind)
            self._solvers[kind] = solver
        return self._solvers[kind]

    def _may_have_low_rank(self, noise: np.ndarray) -> bool:
        """Whether eigenvalues at the level of rounding may be zero in exact arithmetic too."""
        if not isinstance(self.net, nn.Layer):
            return self._precision < 1e-10 or not noise.any()
        used = activations_in(self.net)
        if any(getattr(layer, "sigma_b", 0) for layer in as_network(self.net).walk()):
            return all(isinstance(phi, Linear | Polynomial) for phi in used)
        # Without biases, homogeneous activations see only the direction of an input.
        simple = Linear | Polynomial | PiecewiseLinear | RectifiedMonomial
        return all(isinstance(phi, simple) for phi in used)

    def _ridge_on(self, diagonal: np.ndarray) -> np.ndarray:
        return self.ridge * diagonal.mean()

    def _predict(
        self,
        x: KernelInputs,
        kind: str,
        start: str,
        times: np.ndarray,
        spread: str | None,
        prior: ArrayLike | nn.Kernel | None,
        stepping: Stepping,
    ) -> Prediction:
        """Functions drawn from the `start` kernel, then moved to the data by that of `kind`."""
        spread = checked_spread(spread)
        needed = "both" if spread and kind != start else kind
        _checks.concrete("x", x, PURE_CALLS)
        x = _checks.same_columns("x", x, self.x)
        self._train(needed)  # both kinds in one pass
        solver, full = self.solver(kind), spread == "covariance"
        grams, cross = self._train(needed), self._kernels(x, self.x, needed)
        before = self._prior(x, start, full, prior, len(cross[kind])) if spread else None

        def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return left.T @ right if full else np.einsum("ti,ti->i", left, right)

        def change(time: float) -> np.ndarray:
            """A K Aᵀ − A K₊ᵀ − K₊Aᵀ, which for G = K is −K₊K⁻¹(1 − e^(−2τK))K₊ᵀ."""
            if kind == start and not stepping.momentum:
                return -product(cross[kind].T, solver.solve(cross[kind].T, 2 * time, stepping))
            weights = solver.solve(cross[kind].T, time, stepping)
            mixed = product(weights, cross[start].T)
            return product(weights, grams[start] @ weights) - mixed - mixed.T

        fits = [solver.fit(self.y, time, stepping) for time in times.flat]
        mean = np.array([cross[kind] @ weights for weights, _ in fits])
        outputs = () if self._flat else self.y.shape[1:]
        mean = mean.reshape(*times.shape, -1, *outputs)
        if before is None:
            return Prediction(mean)
        after = np.reshape(
            [before + change(time) for time in times.flat], times.shape + before.shape
        )
        variance = np.diagonal(after, 0, -2, -1) if full else after
        # The spread is never less than what rounding may have done to the mean.
        rounding = np.reshape([error for _, error in fits], (*times.shape, 1))
        variance = np.maximum(variance, rounding**2)
        if not full:
            return Prediction(mean, variance)
        covariance, rows = (after + after.mT) / 2, np.arange(len(before))
        covariance[..., rows, rows] = variance
        return Prediction(mean, variance, covariance)

    def _train(self, kind: str) -> dict[str, np.ndarray]:
        """The training kernels so far, among which this kind then is."""
        if missing := [name for name in kinds_of(kind) if name not in self._grams]:
            # A solver needs a few more matrices of this size.
            what, remedy = f"Regression on {len(self.y):,} inputs", "Use fewer training inputs"
            _memory.within_ram(what, 8 * (len(missing) + 2) * len(self.y) ** 2, remedy)
            found = self._kernels(self.x, None, "both" if len(missing) > 1 else missing[0])
            for name, gram in found.items():
                given = not isinstance(self.net, nn.Layer)
                if given and not _is_symmetric(gram):
                    raise InputError("The training kernel is not symmetric.")
                self._grams[name] = gram
        return self._grams

    def _kernels(
        self, x1: KernelInputs, x2: KernelInputs | None, kind: str, train: bool = True
    ) -> dict[str, np.ndarray]:
        found: Any = x1
        if isinstance(self.net, nn.Layer):
            net = as_network(self.net)
            found = kernel(net, x1, x2, kind=kind, dtype=self.dtype, memory=self.memory)
        elif callable(self.net):
            found = self.net(x1, x2) if x2 is not None else _among(self.net, x1)
        given = {name: _matrix(found, name) for name in kinds_of(kind)}
        matrices = {name: _checks.inputs("kernel", matrix) for name, matrix in given.items()}
        if x1 is self.x:
            self._precision = max(map(precision_of, given.values()))
        for matrix in matrices.values():
            columns = len(self.y) if train else len(matrix)
            if matrix.shape[1:] != (columns,) or (x2 is None and len(matrix) != columns):
                raise InputError(
                    f"The kernel must be a matrix with {columns} columns, but has shape "
                    f"{matrix.shape}. A network must end without positions: pool or flatten them."
                )
        return matrices

    def _prior(
        self,
        x: KernelInputs,
        kind: str,
        full: bool,
        given: ArrayLike | nn.Kernel | None,
        count: int,
    ) -> np.ndarray:
        if given is not None:
            matrix = _checks.array("prior", getattr(given, kind, given))
            if matrix.shape != (count, count) and (full or matrix.shape != (count,)):
                raise InputError(f"`prior` must have shape {(count, count)}, not {matrix.shape}.")
            return matrix if full or matrix.ndim == 1 else np.diagonal(matrix)
        if isinstance(self.net, str):
            raise InputError(
                "With precomputed kernels a spread needs `prior`, the kernel among the test "
                "inputs. For the mean alone, pass spread=None."
            )
        if full:
            return self._kernels(x, None, kind, train=False)[kind]
        if isinstance(self.net, nn.Layer):
            net = as_network(self.net)
            return getattr(diagonal(net, x, dtype=self.dtype, memory=self.memory), kind)
        parts = (x[start : start + _DIAGONAL_ROWS] for start in range(0, count, _DIAGONAL_ROWS))
        return np.concatenate([self._kernels(p, None, kind, False)[kind].diagonal() for p in parts])


def _matrix(found: ArrayLike | nn.Kernel, kind: str) -> ArrayLike:
    """One kernel from a `Kernel`, an `Estimate` or a matrix."""
    matrix = getattr(found, kind, found)
    if matrix is None:
        raise InputError(f"This needs the {kind.upper()}, which the given kernel lacks.")
    return getattr(matrix, "value", matrix)


def _among(function: Callable[..., Any], x: KernelInputs) -> Any:
    """The kernel of inputs with themselves.

    A function whose second argument is optional is called without it. White noise and dropout add
    to the diagonal only then, since two sets of inputs are independent even where they are equal.
    """
    try:
        defaults = [each.default for each in inspect.signature(function).parameters.values()]
    except ValueError:  # compiled functions may have no signature
        defaults = []
    return function(x) if len(defaults) > 1 and defaults[1] is None else function(x, x)


def _is_symmetric(gram: np.ndarray) -> bool:
    size = np.sqrt(np.abs(np.diagonal(gram)))
    return bool((np.abs(gram - gram.T) <= 1e-4 * np.outer(size, size) + 1e-300).all())


def _float32_suffices(solver: Solver, kind: str) -> bool:
    """Whether a bound on the effect of the kernel's rounding is below 1% of the solution."""
    error = solver.precision
    if kind == "ntk":  # a kink amplifies the rounding of nearly parallel inputs
        size = np.sqrt(np.diagonal(solver.gram)).clip(1e-150)
        correlations = np.abs(np.triu(solver.gram / size / size[:, None], 1))
        error /= max(1 - correlations.max(), error**0.5)
    return error * len(solver.gram) ** 0.5 < 1e-2 * solver.smallest_eigenvalue
