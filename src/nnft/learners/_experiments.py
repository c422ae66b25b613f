"""Experiments on trained networks: coordinates, width, memory, feature learning and SGD."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, kernels, nn, sampling
from nnft.errors import InputError
from nnft.learners import _arguments as arguments
from nnft.learners._hats import jacobian
from nnft.learners._learner import Learner
from nnft.learners._rays import series
from nnft.learners._training import from_training
from nnft.sampling import Estimate


class Coordinates(NamedTuple):
    basis: np.ndarray
    """Orthonormal columns, by falling energy: `restrict` takes the first few."""
    energies: np.ndarray
    """The eigenvalues of the sampled σ²E[JᵀJ]."""
    retained: Estimate
    """The share of the energy within each rank, measured on draws that did not choose the basis."""


def optimal_coordinates(
    learner: Learner, mean: ArrayLike, sigma: float, *, samples: int = 16, seed: int = 0
) -> Coordinates:
    """The directions of the labels that carry the most response, over all orders at once."""
    mean, sigma = learner.accept("mean", mean), arguments.positive("sigma", sigma)
    shape = 2, _checks.integer("samples", samples, 4) // 2, len(mean)
    choosing, testing = mean + sigma * arguments.generator(seed).normal(size=shape)
    gram = sum(j.T @ j for j in (jacobian(learner, y) for y in choosing))
    energies, basis = np.linalg.eigh(sigma**2 * np.asarray(gram) / len(choosing))
    if energies[-1] <= 0:
        raise InputError("The learner's Jacobian vanishes, so no direction is preferred.")
    basis = basis[:, ::-1]
    kept = [((jacobian(learner, y) @ basis) ** 2).sum(0).cumsum() for y in testing]
    retained = sampling.derive(lambda e: e / e[-1], arguments.average(kept, "jacobians", seed))
    return Coordinates(basis, np.maximum(energies[::-1], 0), retained)


def initialised(net: nn.Sequential, x: np.ndarray, *seeds: int) -> Any:
    with jax.enable_x64():
        return _init(net, np.random.SeedSequence(seeds).generate_state(1)[0], x.shape[1:])


@eqx.filter_jit
def _init(net: nn.Sequential, seed: Any, shape: tuple[int, ...]) -> Any:
    return net.init(jax.random.key(seed), shape)


class OrderScaling(NamedTuple):
    widths: np.ndarray
    depths: np.ndarray
    sizes: Estimate
    """RMS‖c_n‖ over initialisations, shape (depths, widths, orders), from order 1."""
    exponents: Estimate
    """Of the width, shape (depths, orders)."""


def order_scaling(
    make: Callable[[int, int], nn.Sequential],
    X: ArrayLike,
    y: ArrayLike,
    optimizer: Any,
    steps: int = 100,
    *,
    widths: Sequence[int] = (32, 128, 512),
    depths: Sequence[int] = (1,),
    order: int = 5,
    samples: int = 8,
    seed: int = 0,
) -> OrderScaling:
    """How each order falls with width, for `make(width, depth)` less its initial output."""
    x, samples = _checks.inputs("X", X), _checks.integer("samples", samples, 2)

    def squares(width: int, depth: int) -> list[np.ndarray]:
        net, found = make(width, depth), []
        for draw in range(samples):
            params = initialised(net, x, _checks.seed(seed), width, depth, draw)
            learner = from_training(net.apply, params, x, optimizer, steps, centre=True)
            found.append((series(learner, y, order)[1:] ** 2).sum(1))
        return found

    draws = np.array([[squares(w, d) for w in widths] for d in depths]).transpose(2, 0, 1, 3)
    sizes = sampling.derive(np.sqrt, arguments.average(draws, "initialisations", seed))
    fits = [
        sampling.stack([sampling.fit_power_law(widths, row[:, n]).exponent for n in range(order)])
        for row in sizes
    ]
    return OrderScaling(np.array(widths), np.array(depths), sizes, sampling.stack(fits))


@eqx.filter_jit
def _trained_parameters(training: Any, y: Any) -> Any:
    return training.run(y)[0]


class FeatureLearning(NamedTuple):
    widths: np.ndarray
    second_order: Estimate
    """‖c_2‖/‖c_1‖ along the labels, at each width."""
    third_order: Estimate
    ntk_change: Estimate
    """‖Θ_trained − Θ_0‖/‖Θ_0‖."""


def feature_learning(
    make: Callable[[int], nn.Sequential],
    X: ArrayLike,
    y: ArrayLike,
    optimizer: Any,
    steps: int = 100,
    *,
    widths: Sequence[int] = (32, 128, 512),
    samples: int = 8,
    seed: int = 0,
) -> FeatureLearning:
    """K₂ and K₃ beside the change of the NTK in training, for `make(width)`, centred."""
    x, draws = _checks.inputs("X", X), []
    for width in widths:
        net = make(width)
        for draw in range(_checks.integer("samples", samples, 2)):
            params = initialised(net, x, _checks.seed(seed), width, draw)
            learner = from_training(net.apply, params, x, optimizer, steps, centre=True)
            norms = np.linalg.norm(series(learner, y, 3), axis=1)
            learner(y)  # reports divergence at the real labels
            with jax.enable_x64():
                trained = _trained_parameters(learner.f, learner.accept("y", y))
            before, after = (
                np.asarray(kernels.empirical(net.apply, p, x).ntk) for p in (params, trained)
            )
            change = np.linalg.norm(after - before) / np.linalg.norm(before)
            draws.append([norms[2] / norms[1], norms[3] / norms[1], change])
    by_draw = np.reshape(draws, (len(widths), samples, 3)).transpose(1, 2, 0)
    return FeatureLearning(np.array(widths), *arguments.average(by_draw, "initialisations", seed))


class Memory:
    """The Mori–Zwanzig reduction of x ← F·x onto the coordinates `kept`."""

    def __init__(self, matrix: ArrayLike, kept: ArrayLike) -> None:
        matrix = arguments.square("matrix", matrix)
        self.kept = arguments.indices("kept", kept, len(matrix))
        if len(set(self.kept)) < len(self.kept):
            raise InputError("`kept` names a coordinate twice.")
        self.dropped = np.setdiff1d(np.arange(len(matrix)), self.kept)
        parts = self.kept, self.dropped
        self.markov, self._out, self._in, self._hidden = (
            matrix[np.ix_(a, b)] for a in parts for b in parts
        )

    def _returning(self, hidden: np.ndarray, steps: int) -> np.ndarray:
        found = []
        for _ in range(_checks.integer("steps", steps)):
            found.append(self._out @ hidden)
            hidden = self._hidden @ hidden
        return np.array(found)

    def kernel(self, steps: int) -> np.ndarray:
        """Γ_k = F_PQ F_QQᵏ F_QP for k < steps."""
        return self._returning(self._in, steps)

    def trajectory(self, start: ArrayLike, steps: int, memory: int | None = None) -> np.ndarray:
        """The kept coordinates at steps 0 … steps: exact, unless `memory` cuts the kernel short."""
        start = arguments.vector("start", start, len(self.kept) + len(self.dropped))
        kernel, noise = self.kernel(steps), self._returning(start[self.dropped], steps)
        reach = steps if memory is None else _checks.integer("memory", memory, 0)
        path = np.zeros((steps + 1, len(self.kept)))
        path[0] = start[self.kept]
        for k in range(steps):
            lags = min(k, reach)
            recalled = np.einsum("lij,lj->i", kernel[:lags], path[k - lags : k][::-1])
            path[k + 1] = self.markov @ path[k] + recalled + noise[k]
        return path


def linearised_step(
    apply: Callable[[Any, Any], Any], params: Any, X: Any, rate: float
) -> np.ndarray:
    """F = 1 − rate·Θ/N: one step of gradient descent on the residuals, for a single output."""
    ntk = np.asarray(kernels.empirical(apply, params, X).ntk)
    return np.eye(len(ntk)) - arguments.positive("rate", rate) * ntk / len(ntk)


class BatchNoise(NamedTuple):
    full_batch: np.ndarray
    """c_0 … c_order for gradient descent, shape (order + 1, outputs)."""
    difference: Estimate
    """The mean for SGD over the order of batches, less that."""


def sgd_against_gd(
    apply: Callable[[Any, Any], Any],
    params: Any,
    X: Any,
    optimizer: Any,
    steps: int,
    direction: ArrayLike,
    *,
    batch_size: int,
    shuffle: bool = False,
    centre: bool = False,
    order: int = 3,
    samples: int = 64,
    seed: int = 0,
) -> BatchNoise:
    """At which orders SGD differs from gradient descent on average."""

    def expanded(**settings: Any) -> np.ndarray:
        learner = from_training(apply, params, X, optimizer, steps, centre=centre, **settings)
        return series(learner, direction, order)

    seeds = arguments.generator(seed).integers(2**62, size=_checks.integer("samples", samples, 2))
    full = expanded()
    draws = [expanded(batch_size=batch_size, shuffle=shuffle, seed=s) - full for s in seeds]
    return BatchNoise(full, arguments.average(draws, "batches", seed))
