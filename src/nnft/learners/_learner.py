"""A learner: the map from training labels to predictions, and its derivatives."""

import math
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft.errors import InputError, NumericalError, TracedError
from nnft.jobs.devices import full_precision
from nnft.jobs.edits import notice_edits
from nnft.learners import _agreement as agreement
from nnft.learners import _arguments as arguments
from nnft.learners import _compiled as compiled
from nnft.learners._types import LabelMap

Result = TypeVar("Result")

_RELATIVE_STEP = 1e-4  # of a central difference, beside the largest label
_one_at_a_time = threading.RLock()  # several devices, or a worker's threads, would share the code


def _not_finite(y: np.ndarray) -> str:
    return "The learner's predictions are not finite at these labels. Check its function."


@dataclass(frozen=True, eq=False)
class Learner:
    """A map from training labels to predictions, with the inputs and all randomness fixed.

    Call it on labels to get its predictions. For code that is not JAX, use `from_function`.

    Args:
        f: A JAX function from a vector of labels to an array of predictions. Arrays that it holds
            as a pytree, as `jax.tree_util.Partial` does, can change without compiling again.
        labels: How many labels it takes, where that is fixed.
        black_box: Whether only its values can be had.
        in_sample: Whether it predicts at the training inputs, as traces and spectra need.
        stages: Its checkpoints or settings, for `sure` to choose between.
        highest_order: The highest order to which its derivatives hold.
        explain: Says why the predictions at some labels are not finite.

    Examples:
        >>> from nnft import learners
        >>> shrink = learners.Learner(lambda y: (y + y.mean()) / 2)
        >>> shrink([1.0, 3.0])
        array([1.5, 2.5])
    """

    f: LabelMap
    labels: int | None = None
    _: KW_ONLY
    black_box: bool = False
    in_sample: bool = True
    stages: "Stages | None" = None
    highest_order: int = arguments.HIGHEST_ORDER
    explain: Callable[[np.ndarray], str] = _not_finite

    def __post_init__(self) -> None:
        _checks.function("f", self.f)
        _checks.function("explain", self.explain)
        _checks.flag("black_box", self.black_box)
        _checks.flag("in_sample", self.in_sample)
        _checks.instance("stages", self.stages, Stages | None, "a Stages or None")
        _checks.integer("highest_order", self.highest_order, 0, arguments.HIGHEST_ORDER)
        _checks.concrete("f", self.f, arguments.PURE_CALL)
        if not self.black_box:
            object.__setattr__(self, "f", _checks.frozen("f", self.f))
        if self.labels is not None:
            object.__setattr__(self, "labels", _checks.integer("labels", self.labels, 1, 10**9))

    def __repr__(self) -> str:
        return f"Learner(labels={self.labels}, black_box={self.black_box}, stages={self.stages})"

    def __call__(self, y: ArrayLike) -> Float[np.ndarray, " M"]:
        return self.predict(accept(self, "y", y)[None])[0]

    def predict(self, labels: ArrayLike) -> Float[np.ndarray, "rows M"]:
        """The predictions for each row of labels, shape (rows, outputs)."""
        rows = _checks.inputs("labels", labels)
        rows = rows.reshape(len(rows), accept(self, "labels[0]", np.zeros(rows[0].size)).size)
        job = _black_box_values if self.black_box else _values
        found = self.in_chunks(partial(job, self.f), rows)
        if not (fine := np.isfinite(found).all(1)).all():
            raise NumericalError(self.explain(rows[fine.argmin()]))
        return found

    def expand(
        self, base: Float[np.ndarray, " N"], directions: Float[np.ndarray, "rows N"], order: int
    ) -> Float[np.ndarray, "rows order+1 M"]:
        """c_0 … c_order along each direction, shape (directions, order + 1, outputs)."""
        _checks.concrete("base", (base, directions), arguments.PURE_CALL)
        order = _checks.integer("order", order, 0, self.highest_order)
        if self.black_box:
            raise InputError(
                "A black box has no Taylor series. Write the learner in JAX, or use `harmonics` "
                "and `dressed`, which need only its predictions."
            )
        found = self.in_chunks(partial(_terms, self.f, base, order), directions)
        if not np.isfinite(found[:, 0]).all():
            raise NumericalError(self.explain(base))
        if not (fine := np.isfinite(found).all((0, 2))).all():
            raise NumericalError(
                f"The derivative of order {fine.argmin()} is not finite at these labels: training "
                "is unstable there, the learner is not smooth, or poles that cancel have left only "
                "rounding. Choose another `base`. For training, lower the learning rate, or give "
                "Adam an `eps_root` above zero."
            )
        return found

    def push(
        self,
        y: Float[np.ndarray, " N"],
        directions: Float[np.ndarray, "rows N"],
        step: float | None = None,
    ) -> Float[np.ndarray, "rows M"]:
        """The Jacobian-vector product J(y)·v for each direction v.

        With `step`, and for black boxes, by central differences that move no label further.
        """
        if step is None and not self.black_box:
            return self.expand(y, directions, 1)[:, 1]
        _checks.concrete("y", (y, directions), arguments.PURE_CALL)
        step = _RELATIVE_STEP * (np.abs(y).max() or 1) if step is None else step
        largest = np.abs(directions).max(1, keepdims=True)
        scale = arguments.positive("step", step) / np.where(largest > 0, largest, 1)
        return self.half_differences(y, scale * directions) / scale

    def linearised(
        self,
        y: Float[np.ndarray, " N"],
        directions: Float[np.ndarray, "rows N"],
        step: float | None = None,
    ) -> tuple[Float[np.ndarray, " M"], Float[np.ndarray, "rows M"]]:
        """The predictions at y and the result of `push`, from one program where it can be."""
        if step is not None or self.black_box:
            return self(y), self.push(y, directions, step)
        found = self.expand(y, directions, 1)
        return found[0, 0], found[:, 1]

    def half_differences(self, y: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """(f(y + m) − f(y − m))/2 for each move m. `y` may have a row for each."""
        _checks.concrete("y", (y, moves), arguments.PURE_CALL)
        found = self.predict(np.stack([y + moves, y - moves], 1).reshape(2 * len(moves), -1))
        return (found[::2] - found[1::2]) / 2

    def may_jump(self, y: ArrayLike) -> bool:
        """False if no comparison or rounding in the learner depends on the labels."""
        with full_precision():
            return self.black_box or compiled.jumps(self.f, accept(self, "y", y))

    def check_in_sample(self, labels: int, outputs: int) -> None:
        """Refuse predictions that are not one for each label."""
        if not self.in_sample or labels != outputs:
            raise InputError(
                "Traces and spectra need one prediction for each label, at the training inputs. "
                f"This learner makes {outputs:,} from {labels:,} labels"
                + ("." if self.in_sample else ", at other inputs. Leave out `at`.")
            )

    def derived(self, f: LabelMap, **changes: Any) -> "Learner":
        """A learner of the same kind, built upon this one."""
        return replace(self, **{"f": f, "stages": None, "explain": _failed_within, **changes})

    def in_chunks(
        self, job: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, labels: int | None = None
    ) -> np.ndarray:
        """`job` of the rows, a few at a time, on the runner.

        Chunks are filled up to one size, so that one program serves any number of rows. Each
        row is a set of labels, unless their number is given as `labels`.
        """
        size, threaded = 1, False
        if len(rows) > 1:
            size, threaded = self._batching(labels or rows.shape[1])

        def padded_chunk(chunk: int) -> np.ndarray:
            return rows[np.minimum(chunk * size + np.arange(size), len(rows) - 1)]

        chunks, most = math.ceil(len(rows) / size), None if threaded else 1
        found = sampling.gather(job, chunks, "Training", item=padded_chunk, most_workers=most)
        if len({part.shape for part in found}) > 1:
            raise InputError("The learner's number of predictions must not depend on the labels.")
        return np.concatenate(found)[: len(rows)]

    def for_each(self, job: Callable[[np.ndarray], ArrayLike], draws: np.ndarray) -> np.ndarray:
        """`job` of each draw, on the runner. The draws' last axis runs over the labels."""
        most = None if self._batching(draws.shape[-1]).threaded else 1
        each = sampling.gather(job, len(draws), "Draws", item=draws.__getitem__, most_workers=most)
        return np.array(each)

    def _batching(self, labels: int) -> compiled.Batching:
        if self.black_box:  # users' code need not be safe on threads
            return compiled.Batching(1, threaded=False)
        with full_precision():
            return compiled.batching(self.f, np.zeros(labels))


@dataclass(frozen=True, eq=False)
class Stages:
    """The checkpoints of a training run, or the members of a `family`.

    Attributes:
        name: What varies, such as "step" or "penalty".
        values: Its value at each stage.
        together: Predicts for all stages in one run, stage after stage.
        member: Gives the learner that stops at the stage with this index.
    """

    name: str
    values: np.ndarray
    together: Learner
    member: Callable[[int], Learner]

    def __repr__(self) -> str:
        return f"<{len(self.values)}, {self.name} {self.values[0]:g} to {self.values[-1]:g}>"


def checked(learner: Learner, name: str = "learner") -> Learner:
    """The learner, refused if it is none. Compiled code is dropped if its function was edited."""
    what = "a Learner, as from Learner(f), from_training, from_sklearn or from_function"
    if not _checks.instance(name, learner, Learner, what).black_box:
        notice_edits(learner.f)
    return learner


def accept(learner: Learner, name: str, y: ArrayLike) -> np.ndarray:
    """`y` as a vector of this learner's labels."""
    return arguments.vector(name, y, checked(learner).labels)


def stages_of(learner: Learner) -> Stages:
    if (stages := checked(learner).stages) is None:
        raise InputError(
            "`learner` has no stages. Build it with `from_training`, `from_flow` or `family`."
        )
    return stages


def _failed_within(y: np.ndarray) -> str:
    return "The underlying learner failed or diverged at some of these labels."


def _values(f: LabelMap, rows: np.ndarray) -> np.ndarray:
    return np.asarray(_concrete(compiled.values, f, rows))


def _terms(f: LabelMap, base: np.ndarray, order: int, rows: np.ndarray) -> np.ndarray:
    """The series along each row. Those in doubt must agree with the learner's own predictions."""
    found, doubtful = map(np.asarray, _concrete(compiled.terms, f, base, rows, order))
    _, distinct = np.unique(rows[doubtful], axis=0, return_index=True)  # a chunk may be padded
    for row in np.flatnonzero(doubtful)[distinct]:
        if np.isfinite(found[row]).all():
            t = agreement.ladder(base, rows[row])
            beside = _values(f, base + t.reshape(-1, 1) * rows[row]).reshape(*t.shape, -1)
            if (wrong := agreement.first_wrong_order(found[row], t, beside)) is not None:
                raise NumericalError(_disagreement(wrong))
    return found


def _disagreement(order: int) -> str:
    if order == 0:
        return "The learner jumps at these labels, so it has no derivative. Choose another `base`."
    return (
        f"At these labels the derivative of order {order} disagrees with the learner's own "
        "predictions. The cause is a tie in a comparison, a `stop_gradient`, or a loop that runs "
        "to convergence, as in L-BFGS. Choose another `base`, use `from_optimum` for a minimum, or "
        "take differences, with `step=` or `from_function`."
    )


def _concrete(function: Callable[..., Result], *given: object) -> Result:
    """The function's result, unless the learner closes over a value that is being traced."""
    try:
        found = function(*given)
    except jax.errors.UnexpectedTracerError as error:  # as it shows on the runner's threads
        raise TracedError(
            "The learner reads a value that jax.grad, jit or vmap is tracing, but this call needs "
            f"plain numbers. Inside those, use {arguments.PURE_CALL}."
        ) from error
    _checks.concrete("learner", found, arguments.PURE_CALL)
    return found


def _black_box_values(f: LabelMap, rows: np.ndarray) -> np.ndarray:
    with _one_at_a_time, compiled.explaining(f"the learner on {rows.size:,} labels"):
        found = np.ravel(np.asarray(_concrete(f, rows[0].copy())))
    if found.dtype.kind not in "biuf" or not found.size:
        raise InputError("A learner must return at least one prediction, and real ones.")
    return found[None].astype(float)
