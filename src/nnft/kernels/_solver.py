"""Functions of a regularised training kernel."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from nnft.errors import InputError, NumericalError

_EPS = np.finfo(float).eps


class Pace(NamedTuple):
    """How gradient descent moves. The rate multiplies the kernel as it is."""

    rate: float = 1.0
    discrete: bool = False
    momentum: float = 0.0


class Solver:
    """G + diag(noise), factored on first use.

    Where that is singular to working precision, as with repeated inputs and no ridge, its
    pseudo-inverse stands for its inverse. Gradient descent converges to just that solution.
    """

    def __init__(self, gram: np.ndarray, noise: np.ndarray, precision: float = _EPS) -> None:
        self.gram, self.noise, self.precision = gram, noise, precision

    def _matrix(self) -> np.ndarray:
        matrix = np.array(self.gram, float, order="F")
        matrix[np.diag_indices(len(matrix))] += self.noise
        return matrix

    @cached_property
    def cholesky(self) -> np.ndarray | None:
        """The lower factor, or None for a singular matrix."""
        matrix = self._matrix()
        norm = scipy.linalg.lapack.dlange("1", matrix)
        factor, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True, overwrite_a=True)
        if failed or scipy.linalg.lapack.dpocon(factor, norm, "L")[0] < 4 * self.precision:
            return None
        return factor

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues that stand out from rounding, and their vectors."""
        values, vectors = scipy.linalg.eigh(self._matrix(), overwrite_a=True, check_finite=False)
        if values[0] < -1e-5 * abs(values[-1]):
            raise InputError(
                f"The training kernel has the eigenvalue {values[0]:.3g}, so it is no covariance. "
                "Pass a positive semidefinite kernel, or raise `ridge`."
            )
        kept = values > max(4 * len(values) ** 0.5 * self.precision * values[-1], -2 * values[0])
        return values[kept], vectors[:, kept]

    def solve(
        self, right: np.ndarray, steps: float = np.inf, pace: Pace | None = None
    ) -> np.ndarray:
        """G⁻¹(1 − e)·right, where e is exp(−steps·rate·G), or if discrete (1 − rate·G)^steps."""
        rate, discrete, momentum = pace or Pace()
        if steps == np.inf and not discrete and self.cholesky is not None:
            return scipy.linalg.cho_solve((self.cholesky, True), right, check_finite=False)
        values, vectors = self.spectrum
        pulls = rate * values
        if not discrete:
            learnt = -np.expm1(-steps * pulls)
        elif (excess := pulls.max(initial=0) / (2 + 2 * momentum)) >= 1:
            raise NumericalError(
                f"Gradient descent diverges: `learning_rate` is {excess:.3g} times the largest "
                "stable one. See kernels.max_learning_rate."
            )
        elif steps == np.inf:
            learnt = np.ones_like(pulls)
        elif momentum:  # a step is linear in each mode's residual and velocity
            step = np.multiply.outer(pulls, [[-1, 0], [1, 0]]) + [[1, -momentum], [0, momentum]]  # noqa: RUF005
            learnt = 1 - np.linalg.matrix_power(step, int(steps))[:, 0, 0]
        else:
            gentle = -np.expm1(steps * np.log1p(-np.minimum(pulls, 0.5)))
            learnt = np.where(pulls < 0.5, gentle, 1 - (1 - pulls) ** steps)
        return vectors @ ((learnt / values)[:, None] * (vectors.T @ right))
