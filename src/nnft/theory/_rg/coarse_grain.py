"""The running quartic coupling of a random function, as its fine modes are integrated out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _memory, nn, sampling
from nnft._display import Tabular
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError, NoTheoryError, NumericalError
from nnft.jobs.scope import Executor
from nnft.nn._sequential import suggesting
from nnft.sampling import Ensemble, Estimate
from nnft.sampling._draws import collect
from nnft.sampling._statistics import tails
from nnft.sampling._statistics.estimate import with_deviations
from nnft.theory._rg import modes as _modes
from nnft.theory._width.calculated import CalculatedTensors, vertex_only
from nnft.theory._width.gram_noise import reciprocal
from nnft.theory._width.validity import check_four_point

BASES = ("kernel", "fourier", "laplacian", "learned")
_LEAST_NEW_VARIANCE = 1e-7
"""A mode with less than this share of the largest variance to itself cannot be whitened."""
_WORST_RELATIVE_ERROR = 1e-3
_FEWEST_DRAWS = 128
_ROUNDING = 1e-7
"""A whitened variable whose draws differ by less is constant."""
_MOST_LEARNED = 2000


@dataclass(frozen=True, repr=False)
class CoarseGraining(Tabular):
    """What `coarse_grain` found: one item for each cutoff, from the coarsest."""

    basis: str
    kept: np.ndarray
    """k, the number of modes kept."""
    scale: np.ndarray
    """The last mode's eigenvalue or wave number; for "learned", the information kept, in nats."""
    coupling: np.ndarray | Estimate
    """g(k) = E|f|⁴ − k(k + 2), where f is the kept modes, whitened. An `Estimate` if measured."""
    modes: np.ndarray
    """Shape (P, modes). The first k columns take function values to the k coarse variables."""

    @property
    def per_mode(self) -> np.ndarray | Estimate:
        """g/(k(k + 2)). It is u at k = 1, and stays u if the kernel only changes in size."""
        return self.coupling / (self.kept * (self.kept + 2))

    def table(self) -> tuple[list[str], list[tuple[object, ...]]]:
        """The names of the columns that `print` shows, and their rows."""
        columns = self.kept, self.scale, self.coupling, self.per_mode
        return ["kept", "scale", "coupling", "per_mode"], list(zip(*columns, strict=True))


@sampling.long_job("modes")
def coarse_grain(
    source: Ensemble | ArrayLike,
    x: ArrayLike,
    basis: str = "kernel",
    *,
    modes: int = 32,
    samples: int | None = None,
    seed: int = 0,
    shape: tuple[int, ...] | None = None,
    neighbours: int = 5,
    noise: float = 0.1,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> CoarseGraining:
    """Integrate out all but the coarsest k modes, for each k up to `modes`.

    Args:
        source: A network, another ensemble, or independent draws of shape (samples, P).
        x: The P inputs.
        basis: "kernel" (its eigenmodes), "fourier" (shells on a periodic grid), "laplacian" (of
            the inputs' neighbour graph), or "learned" (merges that keep the most information).
        modes: The most modes to keep. Those that the coarser ones determine are passed over.
        samples: Measure with this many draws. Left out, the coupling is calculated, to leading
            order in 1/width.
        seed: The seed of the draws.
        shape: For "fourier", the grid that the rows of `x` run over; by default a ring.
        neighbours: For "laplacian", how many neighbours each input is joined to.
        noise: For "learned", the noise on each variable, relative to the mean variance.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.
    """
    x, basis = _checks.inputs("x", x), _checks.choice("basis", basis, BASES)
    most, draws = _checks.integer("modes", modes, 1, 10**9), None
    if basis == "learned" and len(x) > _MOST_LEARNED:
        raise InputError(
            f"The learned basis takes at most {_MOST_LEARNED:,} rows of `x`, since its time grows "
            "as their cube. Use fewer, or basis='kernel'."
        )
    what = f"Finding the modes of {len(x):,} inputs"
    _memory.within_budget(what, 48 * len(x) ** 2, memory, "Use fewer rows of `x`")
    if samples is None and isinstance(source, Ensemble):
        if not isinstance(source, nn.Sequential):
            raise NoTheoryError("Only networks can be calculated. Pass `samples` to measure this.")
        found = vertex_only(source, x, None, memory=memory)
        _check_leading_order(source, found)
        finer = vertex_only(source, x[::-1], None, memory=memory, tolerance=1e-9)
        covariance = found.kernel
    else:
        draws = _draws(source, x, samples, seed, memory)
        # Modes chosen from the same draws that measure them would bias the coupling.
        pilot, draws = np.split(draws, [len(draws) // 4 if basis in ("kernel", "learned") else 0])
        covariance = _covariance(pilot if len(pilot) else draws)
    if not covariance.any():
        raise InputError("The function is the same in every draw, so it has no modes.")

    if basis == "kernel":
        vectors, scales = _modes.kernel_modes(covariance)
    elif basis == "fourier":
        sides = _checks.array("shape", len(x) if shape is None else shape)
        grid = tuple(_checks.integer("shape", side) for side in sides.ravel().tolist())
        vectors, scales = _modes.fourier_modes(len(x), grid)
    elif basis == "laplacian":
        vectors, scales = _modes.laplacian_modes(x, _checks.integer("neighbours", neighbours))
    else:
        vectors, scales = _modes.learned_modes(covariance, _checks.real("noise", noise, 1e-9, 1e6))
    chosen = _independent(vectors, covariance, most + 1)
    # A cutoff must fall between two shells, since the modes of one shell have no order.
    ends = np.append(~np.isclose(scales[chosen[1:]], scales[chosen[:-1]], 1e-9, 0), True)[:most]
    chosen, last = chosen[:most], np.flatnonzero(ends)
    if not len(last):
        raise InputError(f"The coarsest shell has more than {most} modes. Raise `modes`.")
    vectors = vectors[:, chosen]
    if draws is None:
        coupling: np.ndarray | Estimate = _resolved(found, finer, vectors)
        last = last[last < len(coupling)]
        if not len(last):
            raise NumericalError(
                "The coarsest modes have too little variance to be whitened accurately. Use "
                "basis='kernel', or pass `samples`."
            )
        vectors = vectors[:, : len(coupling)]
    else:
        projected = draws @ vectors if draws.ndim == 2 else vectors.T @ draws @ vectors
        coupling = _widened_for_tails(sampling.jackknife(projected, _measured), projected)
    return CoarseGraining(basis, last + 1, scales[chosen[last]], coupling[last], vectors)


def _check_leading_order(net: nn.Sequential, found: CalculatedTensors) -> None:
    variance = np.diagonal(found.kernel)
    u = np.einsum("aaaa->a", found.V) * reciprocal(variance) ** 2
    with suggesting("Pass `samples` to measure this flow."):
        check_four_point(net, u.max())


def _draws(
    source: Ensemble | ArrayLike, x: np.ndarray, samples: int | None, seed: int, memory: Memory
) -> np.ndarray:
    """Kernels, shape (samples, P, P), if the function is Gaussian given them; else its values."""
    if not isinstance(source, Ensemble):
        draws = _checks.inputs("source", source)
        if draws.shape[1:] != (len(x),) or len(draws) < _FEWEST_DRAWS:
            raise InputError(
                f"Draws must have shape (samples, {len(x)}), with {_FEWEST_DRAWS} samples or more, "
                f"but have shape {draws.shape}."
            )
        return draws
    samples = _checks.integer("samples", samples, _FEWEST_DRAWS)
    if not source.conditionally_gaussian:
        values = sampling.sample(source, x, samples, seed, memory=memory)
        return values.reshape(samples, len(x), -1)[..., 0]
    ensemble, prepared = source.prepared(x)
    cost = ensemble.cost(prepared.shape)._replace(kept=len(x) ** 2)
    return collect(ensemble.draw_kernel, prepared, cost, samples=samples, seed=seed, memory=memory)


def _covariance(draws: np.ndarray) -> np.ndarray:
    return draws.mean(0) if draws.ndim == 3 else np.atleast_2d(np.cov(draws.T, ddof=0))


def _independent(vectors: np.ndarray, covariance: np.ndarray, most: int) -> np.ndarray:
    """The first modes that keep some variance once those before them are known."""
    left = vectors.T @ covariance @ vectors
    chosen: list[int] = []
    floor = _LEAST_NEW_VARIANCE * np.diagonal(left).max()
    for index in range(len(left)):
        if left[index, index] > floor and len(chosen) < most:
            chosen.append(index)
            left = left - np.outer(left[index], left[index] / left[index, index])
    return np.array(chosen)


def _whitener(covariance: np.ndarray) -> np.ndarray:
    """Triangular, so that the first k whitened variables depend on the first k modes alone."""
    return np.linalg.inv(np.linalg.cholesky(covariance)).T


def _nested_sums(matrix: np.ndarray) -> np.ndarray:
    """Item k − 1 is the sum over the leading k × k block."""
    return np.diagonal(matrix.cumsum(0).cumsum(1))


def _resolved(found: CalculatedTensors, finer: CalculatedTensors, modes: np.ndarray) -> np.ndarray:
    """g(k), as far as it can be trusted.

    Whitening a mode of variance λ multiplies the errors of κ₄ by up to 1/λ². So κ₄ is calculated
    twice, and the flow ends where the two disagree. The `finer` one has longer series, and the
    inputs in reverse order, which changes its rounding.
    """
    first = _calculated(found.four_point, found.kernel, modes)
    second = _calculated(finer.four_point, finer.kernel, modes[::-1])
    size = np.maximum.accumulate(np.abs(second))
    agree = np.abs(first - second) <= _WORST_RELATIVE_ERROR * size + 1e-12
    return second[np.logical_and.accumulate(agree)]


def _calculated(four_point: np.ndarray, covariance: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """g(k) = Σ κ₄[iijj] over the whitened modes i, j ≤ k."""
    white = modes @ _whitener(modes.T @ covariance @ modes)
    squares = (white[:, None] * white).reshape(-1, white.shape[1])
    return _nested_sums(squares.T @ four_point.reshape(len(squares), -1) @ squares)


def _widened_for_tails(coupling: Estimate, draws: np.ndarray) -> Estimate:
    """The errors widened as `measure` widens those of κ₄, by the mean tail of the modes kept."""
    white = _whitener(_covariance(draws))
    if draws.ndim == 3:
        variables, degree = np.einsum("sai,ai->is", draws @ white, white), 2
    else:
        variables, degree = (draws @ white).T, 4
    by_mode = tails.tail_index(tails.extremes(variables), variables.mean(1), len(draws), _ROUNDING)
    index = degree * by_mode.cumsum() / np.arange(1, len(white) + 1)
    deviations = tails.widened(coupling.deviations, index)
    return with_deviations(coupling, deviations, index <= tails.TRUSTED_INDEX)


def _measured(draws: np.ndarray) -> np.ndarray:
    """g(k) from draws of f or, as Σ Cov(Gii, Gjj) + 2·Var(Gij), from draws of G."""
    count, white = len(draws), _whitener(_covariance(draws))
    if draws.ndim == 3:
        size = len(white)
        half = (draws.reshape(-1, size) @ white).reshape(draws.shape)
        errors = (half.mT.reshape(-1, size) @ white).reshape(draws.shape) - np.eye(size)
        diagonals = np.diagonal(errors, axis1=1, axis2=2)
        products = diagonals.T @ diagonals + 2 * np.einsum("sij,sij->ij", errors, errors)
        return _nested_sums(products) / (count - 1)
    squares = ((draws - draws.mean(0)) @ white) ** 2
    k = np.arange(1, len(white) + 1)
    # Mardia's kurtosis, less its exact mean for a Gaussian sample of this size.
    return _nested_sums(squares.T @ squares) / count * (count + 1) / (count - 1) - k * (k + 2)
