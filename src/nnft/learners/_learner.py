"""A learner: the map from training labels to predictions, and its derivatives."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, algebra, sampling
from nnft.errors import InputError, NumericalError
from nnft.learners import _arguments as arguments

_AT_ONCE = 16
_RELATIVE_STEP = 1e-4


def _not_finite(y: np.ndarray) -> str:
    return "The learner's predictions are not finite at these labels. Check its function."


@dataclass(frozen=True, eq=False)
class Learner:
    """`f` maps a vector of labels to predictions, with all else fixed. It is written in JAX.

    For any other function, use `from_function`.
    """

    f: Callable[[Any], Any]
    labels: int | None = None
    """How many labels it takes, where that is fixed."""
    _: KW_ONLY
    black_box: bool = False
    in_sample: bool = True
    """Whether it predicts at the training inputs, as traces and spectra need."""
    stages: "Stages | None" = None
    highest_order: int = arguments.HIGHEST_ORDER
    explain: Callable[[np.ndarray], str] = _not_finite
    """Says why the predictions at some labels are not finite."""

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise InputError(f"A learner needs a function of the labels, but got {self.f!r}.")

    def __repr__(self) -> str:
        return f"Learner(labels={self.labels}, black_box={self.black_box})"

    def __call__(self, y: ArrayLike) -> np.ndarray:
        return self.predict(self.accept("y", y)[None])[0]

    def accept(self, name: str, y: ArrayLike) -> np.ndarray:
        return arguments.vector(name, y, self.labels)

    def predict(self, labels: np.ndarray) -> np.ndarray:
        """The predictions for each row of labels, shape (rows, outputs)."""
        if self.black_box:
            found = _in_chunks(lambda y: np.ravel(self.f(y[0].copy()))[None], labels, 1)
        else:
            found = _in_chunks(lambda chunk: _values(self.f, chunk), labels)
        if not (fine := np.isfinite(found).all(1)).all():
            raise NumericalError(self.explain(labels[fine.argmin()]))
        return found

    def expand(self, base: np.ndarray, directions: np.ndarray, order: int) -> np.ndarray:
        """c_0 … c_order along each direction, shape (directions, order + 1, outputs)."""
        order = _checks.integer("order", order, 0, self.highest_order)
        if self.black_box:
            raise InputError(
                "A black box has no Taylor series. Write the learner in JAX, or use `harmonics` "
                "and `dressed`, which need only its predictions."
            )
        found = _in_chunks(lambda chunk: _terms(self.f, base, chunk, order), directions)
        if not np.isfinite(found[:, 0]).all():
            raise NumericalError(self.explain(base))
        if not (fine := np.isfinite(found).all((0, 2))).all():
            raise NumericalError(
                f"The derivative of order {fine.argmin()} is not finite at these labels: training "
                "is unstable there, or the learner is not smooth. Lower the learning rate, choose "
                "another `base`, or give Adam an `eps_root` above zero."
            )
        return found

    def push(self, y: np.ndarray, directions: np.ndarray, step: float | None = None) -> np.ndarray:
        """J(y)·v for each direction v, shape (directions, outputs).

        With `step`, and for black boxes, by central differences that move no label further.
        """
        if step is None and not self.black_box:
            return self.expand(y, directions, 1)[:, 1]
        step = _RELATIVE_STEP * (np.abs(y).max() or 1) if step is None else step
        largest = np.abs(directions).max(1, keepdims=True)
        scale = arguments.positive("step", step) / np.where(largest > 0, largest, 1)
        return self.half_differences(y, scale * directions) / scale

    def half_differences(self, y: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """(f(y + m) − f(y − m))/2 for each move m. `y` may have a row for each."""
        above, below = np.split(self.predict(np.concatenate([y + moves, y - moves])), 2)
        return (above - below) / 2

    def may_jump(self, y: np.ndarray) -> bool:
        """False if no comparison or rounding in the learner depends on the labels."""
        if self.black_box:
            return True
        if len(y) not in self._jumps:
            with jax.enable_x64():
                self._jumps[len(y)] = bool(algebra.discontinuities(_flat(self.f), y))
        return self._jumps[len(y)]

    @cached_property
    def _jumps(self) -> dict[int, bool]:
        return {}

    def check_in_sample(self, labels: int, outputs: int) -> None:
        if not self.in_sample or labels != outputs:
            raise InputError(
                "Traces and spectra need one prediction for each label, at the training inputs. "
                f"This learner makes {outputs:,} from {labels:,} labels"
                + ("." if self.in_sample else ", at other inputs. Leave out `at`.")
            )

    def derived(self, f: Callable[[Any], Any], **changes: Any) -> "Learner":
        """A learner of the same kind, built upon this one."""

        def explain(_: np.ndarray) -> str:
            return "The underlying learner failed or diverged at some of these labels."

        return replace(self, **{"f": f, "stages": None, "explain": explain, **changes})


@dataclass(frozen=True, eq=False)
class Stages:
    """The checkpoints of a training run, or the members of a family of learners."""

    name: str
    values: np.ndarray
    together: Learner
    """Predicts for all stages in one run, stage after stage."""
    member: Callable[[int], Learner]
    """The learner that stops at the stage with this index."""


def stages_of(learner: Learner) -> Stages:
    if learner.stages is None:
        raise InputError(
            "This learner has no stages. Build it with `from_training`, `from_flow` or `family`."
        )
    return learner.stages


def _in_chunks(job: Callable[[Any], Any], rows: np.ndarray, size: int = _AT_ONCE) -> np.ndarray:
    """Chunks of one size, so that one program serves them. Users' code runs on one thread."""
    chunks = -(-len(rows) // size)
    size = min(size, len(rows))
    padded = np.concatenate([rows, rows[: chunks * size - len(rows)]]).reshape(chunks, size, -1)
    found = sampling.run(
        lambda chunk: np.asarray(job(padded[chunk]), float), chunks, "Training", most_workers=1
    )
    return np.concatenate(list(found))[: len(rows)]


def _flat(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def predictions(y: Any) -> Any:
        try:
            return jnp.ravel(jnp.asarray(f(y), float))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise InputError(
                "JAX cannot trace this learner. Use `learners.from_function` for NumPy or PyTorch "
                "code, and for Python branches on the labels."
            ) from error

    return predictions


def _mapped(function: Callable[[Any], Any], rows: Any) -> Any:
    return function(rows[0])[None] if len(rows) == 1 else jax.vmap(function)(rows)


@eqx.filter_jit
def _values(f: Callable[[Any], Any], labels: Any) -> Any:
    return _mapped(_flat(f), labels)


@eqx.filter_jit
def _terms(f: Callable[[Any], Any], base: Any, directions: Any, order: int) -> Any:
    def along(direction: Any) -> Any:
        line = [base, direction, *[jnp.zeros_like(base)] * order][: order + 1]
        return jnp.stack(algebra.taylor(_flat(f), line))

    return _mapped(along, directions)


@eqx.filter_jit
def pulled_back(f: Callable[[Any], Any], y: Any, outputs: Any) -> Any:
    """The chosen rows of the Jacobian, in reverse mode."""
    value, pull = jax.vjp(_flat(f), y)
    return jax.lax.map(lambda row: pull(jnp.zeros_like(value).at[row].set(1))[0], outputs)
