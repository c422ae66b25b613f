"""What the dropped coordinates of a linear recursion leave behind: a memory kernel."""

import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from nnft import _checks, kernels
from nnft.errors import InputError
from nnft.kernels._empirical.kernel import Apply
from nnft.learners import _arguments as arguments
from nnft.learners._sources.problem import Problem, half_squared_error
from nnft.learners._types import ModelInputs


class Memory:
    """The Mori–Zwanzig reduction of x ← F·x onto some of its coordinates.

    With P for the kept coordinates and Q for the dropped ones,

        x^P_{k+1} = F_PP x^P_k + Σ_{j<k} Γ_{k−1−j} x^P_j + F_PQ F_QQᵏ x^Q_0,

    where Γ_k = F_PQ F_QQᵏ F_QP is the memory kernel, and F_PP is `.markov`.

    Args:
        matrix: F, as from `linearised_step` or `carleman`.
        kept: The positions of the coordinates P.

    Examples:
        >>> from nnft import learners
        >>> learners.Memory([[0.0, 1.0], [1.0, 0.5]], kept=[0]).kernel(3).ravel()
        array([1.  , 0.5 , 0.25])
    """

    def __init__(self, matrix: ArrayLike, kept: ArrayLike) -> None:
        matrix = arguments.square("matrix", matrix)
        self.kept = arguments.indices("kept", kept, len(matrix)).ravel()
        if len(set(self.kept)) < len(self.kept):
            raise InputError("`kept` names a coordinate twice.")
        self.dropped = np.setdiff1d(np.arange(len(matrix)), self.kept)
        self.markov = matrix[np.ix_(self.kept, self.kept)]
        self._f_pq = matrix[np.ix_(self.kept, self.dropped)]
        self._f_qp = matrix[np.ix_(self.dropped, self.kept)]
        self._f_qq = matrix[np.ix_(self.dropped, self.dropped)]

    def __repr__(self) -> str:
        return f"Memory(kept={len(self.kept)}, dropped={len(self.dropped)})"

    def _through_dropped(self, dropped: np.ndarray, steps: int) -> np.ndarray:
        """F_PQ F_QQᵏ·dropped for k < steps."""
        found = []
        for _ in range(arguments.count(steps, len(self.kept) ** 2, "steps", 1)):
            found.append(self._f_pq @ dropped)
            dropped = self._f_qq @ dropped
        return np.array(found)

    def kernel(self, steps: int) -> Float[np.ndarray, "steps kept kept"]:
        """Γ_k = F_PQ F_QQᵏ F_QP for k < steps."""
        return self._through_dropped(self._f_qp, steps)

    def trajectory(
        self, start: ArrayLike, steps: int, memory: int | None = None
    ) -> Float[np.ndarray, "steps+1 kept"]:
        """The kept coordinates at steps 0 … steps: exact, unless `memory` cuts the kernel short."""
        start = arguments.vector("start", start, len(self.kept) + len(self.dropped))
        kernel, noise = self.kernel(steps), self._through_dropped(start[self.dropped], steps)
        steps = len(kernel)
        most_lags = steps if memory is None else _checks.integer("memory", memory, 0)
        path = np.zeros((steps + 1, len(self.kept)))
        path[0] = start[self.kept]
        for k in range(steps):
            lags = min(k, most_lags)
            recalled = np.einsum("lij,lj->i", kernel[:lags], path[k - lags : k][::-1])
            path[k + 1] = self.markov @ path[k] + recalled + noise[k]
        return path


def linearised_step(
    apply: Apply, params: PyTree, X: ModelInputs, learning_rate: float
) -> np.ndarray:
    """F = 1 − η·Θ/N: one step of gradient descent on the residuals, for a single output."""
    problem = Problem(apply, params, X, None, half_squared_error, centre=False)
    if problem.shape[1] != 1:
        raise InputError(f"`apply` must have a single output, but has {problem.shape[1]}.")
    ntk = np.asarray(kernels.empirical(apply, params, problem.x).ntk)
    return np.eye(len(ntk)) - arguments.positive("learning_rate", learning_rate) * ntk / len(ntk)
