"""Hat matrices, and what they say of single labels: leverage and influence."""

import heapq
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._checks import DEFAULT_MEMORY, Memory
from nnft.errors import NumericalError
from nnft.learners import _arguments as arguments
from nnft.learners._learner import Learner, pulled_back
from nnft.sampling import Estimate

_MATRIX_REMEDY = "Use `degrees_of_freedom`, `leading_response` or `restrict`, which need no matrix"


def jacobian(
    learner: Learner, y: ArrayLike, *, step: float | None = None, memory: Memory = DEFAULT_MEMORY
) -> np.ndarray:
    """∂f/∂y, shape (outputs, labels). With `step`, and for black boxes, by central differences."""
    y = learner.accept("y", y)
    what = f"The Jacobian in {len(y):,} labels ({_checks.format_bytes(8 * len(y) ** 2)})"
    _checks.within_budget(f"{what}, with its workings,", 64 * len(y) ** 2, memory, _MATRIX_REMEDY)
    return learner.push(y, np.eye(len(y)), step).T


class HatMatrices(NamedTuple):
    jacobian: np.ndarray
    """J(y)."""
    horner: np.ndarray
    """H(y), the mean of J along the segment from the base point to y."""
    residual: np.ndarray
    """H·(y − base) − f(y) + f(base): the error of the quadrature, and any jumps on the way."""

    @property
    def nonlinearity(self) -> np.ndarray:
        """Δ = J − H. It can vanish for a nonlinear learner, such as ReLU."""
        return self.jacobian - self.horner


def hat_matrices(
    learner: Learner,
    y: ArrayLike,
    *,
    base: ArrayLike = 0.0,
    nodes: int = 16,
    breaks: ArrayLike = (),
    panels: int = 8,
    rtol: float = 1e-9,
    memory: Memory = DEFAULT_MEMORY,
) -> HatMatrices:
    """H comes from Gauss–Legendre quadrature on the segment, split at the fractions `breaks`.

    The worst stretch is halved until the residual is within `rtol`, or there are `panels` of them.
    """
    y = learner.accept("y", y)
    base = arguments.vector("base", base, len(y))
    at_y, move = jacobian(learner, y, memory=memory), y - base
    u, weights = np.polynomial.legendre.leggauss(_checks.integer("nodes", nodes, 1, 1000))

    def panel(low: float, high: float) -> tuple[float, float, float, np.ndarray]:
        places = base + np.outer(low + (high - low) * (u + 1) / 2, move)
        each = zip((high - low) * weights / 2, places, strict=True)
        part = np.asarray(sum(w * jacobian(learner, place, memory=memory) for w, place in each))
        missed = part @ move - learner(base + high * move) + learner(base + low * move)
        return -float(np.linalg.norm(missed)), low, high, part

    edges = np.union1d([0.0, 1.0], [_checks.real("breaks", t, 0, 1) for t in np.ravel(breaks)])
    parts, change = sorted(map(panel, edges[:-1], edges[1:])), learner(y) - learner(base)
    allowed = _checks.real("rtol", rtol, 0) * np.linalg.norm(change)
    while len(parts) < _checks.integer("panels", panels) and -parts[0][0] > allowed:
        _, low, high, _ = heapq.heappop(parts)
        for ends in (low, (low + high) / 2), ((low + high) / 2, high):
            heapq.heappush(parts, panel(*ends))
    horner = np.sum([part[3] for part in parts], 0)
    return HatMatrices(at_y, horner, horner @ move - change)


def mean_nonlinearity(
    learner: Learner, mean: ArrayLike, sigma: float, *, samples: int = 16, seed: int = 0
) -> Estimate:
    """E‖Δ‖_F over labels ~ N(mean, σ²), with H taken from zero labels."""
    mean, sigma = learner.accept("mean", mean), arguments.positive("sigma", sigma)
    z = arguments.generator(seed).normal(size=(_checks.integer("samples", samples, 2), len(mean)))
    norms = [np.linalg.norm(hat_matrices(learner, y).nonlinearity) for y in mean + sigma * z]
    return arguments.average(norms, "jacobians", seed)


def label_influence(
    learner: Learner, y: ArrayLike, outputs: ArrayLike | None = None, *, step: float | None = None
) -> np.ndarray:
    """∂f(x)/∂y_j for the chosen outputs, shape (outputs, labels).

    Each chosen output costs one reverse pass, which keeps the state of every training step.
    """
    y = learner.accept("y", y)
    if outputs is None:
        return jacobian(learner, y, step=step)
    outputs = arguments.indices("outputs", outputs, len(learner(y)))
    if not learner.black_box and step is None:
        with jax.enable_x64():
            rows = np.asarray(pulled_back(learner.f, y, outputs))
        if np.isfinite(rows).all():  # reverse mode fails on a weight that Adam never moves
            return rows
    return jacobian(learner, y, step=step)[outputs]


def label_interaction(learner: Learner, y: ArrayLike, first: int, second: int) -> np.ndarray:
    """∂²f/∂y_i∂y_j for every output: how one label changes the influence of another."""
    y = learner.accept("y", y)
    a, b = 1.0 * (arguments.indices("labels", [first, second], len(y))[:, None] == range(len(y)))
    together, opposed = learner.expand(y, np.array([a + b, a - b]), 2)[:, 2]
    return (together - opposed) / 2


def _columns(learner: Learner, y: np.ndarray, rows: np.ndarray, step: float | None) -> np.ndarray:
    found = learner.push(y, 1.0 * (rows[:, None] == np.arange(len(y))), step)
    learner.check_in_sample(len(y), found.shape[1])
    return found


def leverage(
    learner: Learner, y: ArrayLike, rows: ArrayLike | None = None, *, step: float | None = None
) -> np.ndarray:
    """J_ii for all rows or the chosen ones, without holding J."""
    y = learner.accept("y", y)
    rows = np.arange(len(y)) if rows is None else arguments.indices("rows", rows, len(y))
    groups = np.split(rows, range(64, len(rows), 64))
    return np.concatenate([_columns(learner, y, g, step)[np.arange(len(g)), g] for g in groups])


def leave_one_out(learner: Learner, y: ArrayLike, *, step: float | None = None) -> np.ndarray:
    """Each row's residual had it been left out, (y − f)/(1 − J_ii). It is exact for ridge."""
    y = learner.accept("y", y)
    slack = 1 - leverage(learner, y, step=step)
    if slack.min() < 1e-8:
        raise NumericalError(
            f"Row {slack.argmin()} has leverage {1 - slack.min():.3g}, so its residual says "
            "nothing about leaving it out. Regularise, or stop earlier."
        )
    return (y - learner(y)) / slack


class Response(NamedTuple):
    """The leading part of J, and the rows that matter most, most influential first."""

    eigenvalues: np.ndarray
    """Complex in general, by falling real part. Ritz values, unless `rank` covers the labels."""
    rows: np.ndarray
    leverage: np.ndarray
    residual: np.ndarray
    influence: np.ndarray
    """How far all predictions move, to first order, if the row's label is set to its prediction."""


def leading_response(
    learner: Learner, y: ArrayLike, rank: int = 32, *, step: float | None = None, seed: int = 0
) -> Response:
    """From 3·rank products with J. A sketch picks `rank` rows, whose columns are then measured."""
    y = learner.accept("y", y)
    rank = min(_checks.integer("rank", rank), len(y))
    if rank == len(y):
        basis = np.eye(rank)
    else:
        sketch = learner.push(y, arguments.generator(seed).choice([-1.0, 1], (rank, len(y))), step)
        learner.check_in_sample(len(y), sketch.shape[1])
        basis = np.linalg.qr(sketch.T)[0]
    image = learner.push(y, basis.T, step).T
    learner.check_in_sample(len(y), len(image))
    eigenvalues, residual = np.linalg.eigvals(basis.T @ image), y - learner(y)
    reach = np.sqrt(np.abs((basis @ (image.T @ image) * basis).sum(1)))
    rows = np.argsort(-reach * np.abs(residual), kind="stable")[:rank]
    columns = image.T[rows] if rank == len(y) else _columns(learner, y, rows, step)
    influence = np.linalg.norm(columns, axis=1) * np.abs(residual[rows])
    order = np.argsort(-influence, kind="stable")
    ranked = rows, columns[np.arange(rank), rows], residual[rows], influence
    return Response(np.sort_complex(eigenvalues)[::-1], *(part[order] for part in ranked))
