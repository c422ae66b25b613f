"""What the Jacobian says of single labels: their influence and their leverage."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _memory, _seeds, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft.errors import NumericalError
from nnft.jobs.devices import full_precision
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._capacity.hats import jacobian
from nnft.learners._compiled import jacobian_rows
from nnft.learners._learner import Learner, accept


@sampling.long_job(pure=arguments.PURE_CALL)
def label_influence(
    learner: Learner,
    y: ArrayLike,
    outputs: ArrayLike | None = None,
    *,
    step: float | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> np.ndarray:
    """∂f(x)/∂y_j for the chosen outputs, shape (outputs, labels).

    Each chosen output costs one reverse pass, which keeps the state of every training step.
    """
    y = accept(learner, "y", y)
    if outputs is None:
        return jacobian(learner, y, step=step)
    outputs = arguments.indices("outputs", outputs, len(learner(y))).ravel()
    if not learner.black_box and step is None:
        with full_precision():
            if (rows := jacobian_rows(learner.f, y, outputs)) is not None:
                return rows
    return jacobian(learner, y, step=step)[outputs]


def label_interaction(learner: Learner, y: ArrayLike, first: int, second: int) -> np.ndarray:
    """∂²f/∂y_i∂y_j for every output: how one label changes the influence of another."""
    y = accept(learner, "y", y)
    first = _checks.integer("first", first, 0, len(y) - 1)
    second = _checks.integer("second", second, 0, len(y) - 1)
    a, b = arguments.unit_vectors(np.array([first, second]), len(y))
    # K_2[a, b] = (c_2(a + b) − c_2(a − b))/2
    together, opposed = learner.expand(y, np.array([a + b, a - b]), 2)[:, 2]
    return (together - opposed) / 2


def _columns(learner: Learner, y: np.ndarray, rows: np.ndarray, step: float | None) -> np.ndarray:
    """These columns of J, each as a row."""
    found = learner.push(y, arguments.unit_vectors(rows, len(y)), step)
    learner.check_in_sample(len(y), found.shape[1])
    return found


@sampling.long_job(pure=arguments.PURE_CALL)
def leverage(
    learner: Learner,
    y: ArrayLike,
    rows: ArrayLike | None = None,
    *,
    step: float | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> np.ndarray:
    """J_ii for all rows or the chosen ones, without holding J.

    Examples:
        >>> from nnft import learners
        >>> learners.leverage(learners.Learner(lambda y: (y + y.mean()) / 2), [1.0, 3.0])
        array([0.75, 0.75])
    """
    y = accept(learner, "y", y)
    rows = np.arange(len(y)) if rows is None else arguments.indices("rows", rows, len(y)).ravel()

    def own_entries(group: np.ndarray) -> np.ndarray:
        return _columns(learner, y, group, step)[np.arange(len(group)), group]

    return learner.in_chunks(own_entries, rows, len(y))


@sampling.long_job(pure=arguments.PURE_CALL)
def leave_one_out(
    learner: Learner,
    y: ArrayLike,
    *,
    step: float | None = None,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> np.ndarray:
    """Each row's residual had it been left out, (y − f)/(1 − J_ii). It is exact for ridge."""
    y = accept(learner, "y", y)
    slack = 1 - leverage(learner, y, step=step)
    if slack.min() < 1e-8:
        raise NumericalError(
            f"Row {slack.argmin()} has leverage {1 - slack.min():.3g}, so its residual says "
            "nothing about leaving it out. Regularise, or stop earlier."
        )
    return (y - learner(y)) / slack


@brief_repr
class Response(NamedTuple):
    """The leading part of J, and the rows that matter most, most influential first."""

    eigenvalues: np.ndarray
    """Complex in general, by falling real part. Ritz values, unless `rank` covers the labels."""
    rows: np.ndarray
    leverage: np.ndarray
    residual: np.ndarray
    influence: np.ndarray
    """How far all predictions move, to first order, if the row's label is set to its prediction."""


@sampling.long_job(pure=arguments.PURE_CALL)
def leading_response(
    learner: Learner,
    y: ArrayLike,
    rank: int = 32,
    *,
    step: float | None = None,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> Response:
    """The top eigenvalues of J and the most influential rows, from 3·rank products with J.

    The products with random signs span a subspace Q, within which QᵀJQ gives the eigenvalues.
    J·QQᵀ then picks `rank` rows, and their columns of J are measured exactly.
    """
    y = accept(learner, "y", y)
    rank, random = min(_checks.integer("rank", rank), len(y)), _seeds.generator(seed)
    _memory.within_ram(f"A sketch of rank {rank:,}", 64 * rank * len(y), "Lower `rank`")
    if rank == len(y):
        basis = np.eye(rank)
    else:
        sketch = learner.push(y, random.choice([-1.0, 1], (rank, len(y))), step)
        learner.check_in_sample(len(y), sketch.shape[1])
        basis = np.linalg.qr(sketch.T)[0]
    fitted, moved = learner.linearised(y, basis.T, step)
    image = moved.T
    learner.check_in_sample(len(y), len(image))
    eigenvalues, residual = np.linalg.eigvals(basis.T @ image), y - fitted
    # A row's influence is ‖J·e_i‖·|y_i − f_i|.
    column_norms = np.sqrt(np.abs((basis @ (image.T @ image) * basis).sum(1)))
    rows = np.argsort(-column_norms * np.abs(residual), kind="stable")[:rank]
    columns = image.T[rows] if rank == len(y) else _columns(learner, y, rows, step)
    influence = np.linalg.norm(columns, axis=1) * np.abs(residual[rows])
    order = np.argsort(-influence, kind="stable")
    return Response(
        eigenvalues=np.sort_complex(eigenvalues)[::-1],
        rows=rows[order],
        leverage=columns[order, rows[order]],
        residual=residual[rows[order]],
        influence=influence[order],
    )
