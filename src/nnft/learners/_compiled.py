"""The compiled programs of a learner written in JAX. Its arrays are data in all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jaxtyping import Bool, Float, Int, PyTree

from nnft._pytrees import Numbers
from nnft.adapters import adapter
from nnft.errors import InputError
from nnft.learners._types import LabelMap
from nnft.tracing.program import Program
from nnft.tracing.taylor.expansion import hazards_of, taylor

# Batched LAPACK calls can deadlock on several threads, and a callback runs the user's Python.
_LINEAR_ALGEBRA = {p.name for p in vars(lax.linalg).values() if isinstance(p, Primitive)}
_LARGEST_SMALL_ARRAY = 2**17  # entries; XLA spreads a larger one over the cores by itself
_BATCH_IF_LARGE, _BATCH_IF_LOOPING, _LARGEST_BATCH = 2, 8, 256


class Count(eqx.Module):
    """The length of a loop, as data: runs of any length share their compiled code."""

    value: Int[Numbers, ""]

    def __init__(self, value: int) -> None:
        self.value = np.asarray(value)


class LabelMapModule(eqx.Module):
    """A map from labels to predictions that holds arrays, and that `jax.jit` can still hash."""

    __hash__ = object.__hash__


class Batching(NamedTuple):
    """How to run a learner on many sets of labels."""

    at_once: int
    """How many sets go through one compiled call."""
    threaded: bool
    """Whether several such calls may run at a time."""


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn a failure in the user's code into an error that says what was being done."""
    with adapter.explaining(
        f"Running {what}", remedy=" Check it, and the shapes that it is given."
    ):
        try:
            yield
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise InputError(
                f"JAX cannot trace {what}. Use `learners.from_function` for NumPy or PyTorch code, "
                "and for Python branches on the labels."
            ) from error


@eqx.filter_jit  # so that the programs below share one trace
def _predictions(f: LabelMap, y: Array) -> Array:
    with explaining(f"the learner on {y.size:,} labels"):
        found = jnp.ravel(jnp.asarray(f(y)))
    if jnp.iscomplexobj(found) or not found.size:
        raise InputError("A learner must return at least one prediction, and real ones.")
    return found.astype(float)


def _mapped(function: Callable[..., PyTree], rows: Numbers) -> PyTree:
    """`jax.vmap`, except for a single row, which is faster without it."""
    if len(rows) == 1:
        return jax.tree.map(lambda result: result[None], function(rows[0]))
    return jax.vmap(function)(rows)


@eqx.filter_jit
def values(f: LabelMap, labels: Float[Numbers, "rows N"]) -> Float[Array, "rows M"]:
    """f(y) for each row y."""
    return _mapped(partial(_predictions, f), labels)


@eqx.filter_jit
def terms(
    f: LabelMap, base: Float[Numbers, " N"], directions: Float[Numbers, "rows N"], order: int
) -> tuple[Float[Array, "rows order+1 M"], Bool[Array, " rows"]]:
    """The c_n in f(base + t·v) = Σ c_n tⁿ for each direction v, and whether they are in doubt."""

    def along(direction: Array) -> tuple[Array, Array]:
        line = [jnp.asarray(base), direction] + [jnp.zeros_like(base)] * order
        found = taylor(partial(_predictions, f), line[: order + 1])
        return jnp.stack(found.terms), jnp.asarray(found.doubtful)

    return _mapped(along, directions)


@eqx.filter_jit
def jumps(f: LabelMap, y: Float[Numbers, " N"]) -> bool:
    """Whether f compares or rounds anything that depends on the labels."""
    return hazards_of(partial(_predictions, f), y).jumps


@eqx.filter_jit
def _hides_a_response(f: LabelMap, y: Float[Numbers, " N"]) -> bool:
    return hazards_of(partial(_predictions, f), y).hidden


@eqx.filter_jit
def batching(f: LabelMap, y: Float[Numbers, " N"]) -> Batching:
    """Small learners run in batches, on all cores. XLA spreads a large one by itself."""
    programs = list(Program.of(partial(_predictions, f), y).with_nested())
    names = {step.name for program in programs for step in program.steps}
    sizes = (p.types[n].size for p in programs for step in p.steps for n in step.outputs)
    largest = max(1, y.size, *sizes)
    if largest > _LARGEST_SMALL_ARRAY:
        return Batching(_BATCH_IF_LARGE, threaded=False)
    threaded = not any(name in _LINEAR_ALGEBRA or "callback" in name for name in names)
    if names & {"scan", "while"}:
        return Batching(_BATCH_IF_LOOPING, threaded)
    # Without a loop a call is over so soon that only a large batch repays its overhead.
    fitting = _LARGEST_SMALL_ARRAY // 4 // largest
    return Batching(int(np.clip(fitting, _BATCH_IF_LOOPING, _LARGEST_BATCH)), threaded)


def jacobian_rows(f: LabelMap, y: np.ndarray, outputs: np.ndarray) -> np.ndarray | None:
    """Rows of J(y) by reverse mode, or None where that fails.

    It fails in a `while_loop`, behind a `stop_gradient`, and at weights that Adam never moves.
    """
    if _hides_a_response(f, y):
        return None

    def is_count(node: object) -> bool:
        return isinstance(node, Count)

    def fixed(node: PyTree) -> PyTree:  # reverse mode needs to know the length of each loop
        return jax.tree.map(int, node) if is_count(node) else node

    try:
        rows = np.asarray(_pulled_back(jax.tree.map(fixed, f, is_leaf=is_count), y, outputs))
    except ValueError:
        return None
    return rows if np.isfinite(rows).all() else None


@eqx.filter_jit
def _pulled_back(f: LabelMap, y: Float[Numbers, " N"], outputs: Int[Numbers, " rows"]) -> Array:
    value, pull = jax.vjp(partial(_predictions, f), y)
    return lax.map(lambda row: pull(jnp.zeros_like(value).at[row].set(1))[0], outputs)
