"""One compiled program for any number of small, independent jobs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from nnft import _checks


def map_rows(
    function: Callable[..., Array], shared: PyTree, *arrays: np.ndarray, per_call: int = 128
) -> np.ndarray:
    """`function(shared, *row)` in float64 for each row of the arrays, which must not be empty.

    `function` should be defined at module level, since its identity keys the compiled code.
    Each call allocates `per_call` results, so lower that if they are large.
    """
    _checks.concrete("activation", shared)  # the results are NumPy arrays
    parts = []
    for start in range(0, len(arrays[0]), per_call):
        count = min(len(arrays[0]) - start, per_call)
        padded = [a[np.minimum(start + np.arange(per_call), len(a) - 1)] for a in arrays]
        with _outside_jit(), jax.enable_x64():
            parts.append(
                np.asarray(_first_rows(function, shared, padded, np.asarray(count)))[:count]
            )
    return np.concatenate(parts)


def _outside_jit() -> AbstractContextManager:
    """Leave a caller's trace, if there is one. Leaving compiles each constant step on its own."""
    return jax.ensure_compile_time_eval() if isinstance(_zero(), jax.core.Tracer) else nullcontext()


@jax.jit
def _zero() -> Array:
    return jnp.zeros((), bool)


@eqx.filter_jit
def _first_rows(
    function: Callable[..., Array], shared: PyTree, arrays: list[np.ndarray], count: np.ndarray
) -> Array:
    def one(row: Array) -> Array:
        return function(shared, *(array[row] for array in arrays))

    return fill_rows(one, jnp.asarray(count), len(arrays[0]))


def fill_rows(one: Callable[[Array], Array], count: Array, capacity: int) -> Array:
    """one(0) … one(count − 1), then zeros up to `capacity` rows. `count` may be traced."""
    one = jax.jit(one)  # traced once for both the shape and the loop
    like = jax.eval_shape(one, count)

    def fill(row: Array, rows: Array) -> Array:
        return lax.dynamic_update_index_in_dim(rows, one(row), row, 0)

    start = jnp.zeros_like(count)  # a weakly typed 0 would make the loop trace `one` again
    return lax.fori_loop(start, count, fill, jnp.zeros((capacity, *like.shape), like.dtype))


def replaced_where(
    chosen: Bool[Array, "*shape"],
    function: Callable[..., Float[Array, " results"]],
    arguments: Sequence[Array],
    otherwise: Float[Array, "results ..."],
    at_once: int,
) -> Float[Array, "results ..."]:
    """`function` of the arguments' entries where `chosen`, at the cost of those entries alone.

    They run in groups of `at_once`, and groups with none are skipped. The last is filled up with
    ones, at which `function` should be finite. The arguments broadcast against `chosen`.
    """
    groups, results = math.ceil(chosen.size / at_once), len(otherwise)
    places = jnp.flatnonzero(chosen, size=groups * at_once, fill_value=chosen.size)
    flat = jnp.stack([jnp.broadcast_to(argument, chosen.shape).ravel() for argument in arguments])
    entries = flat.take(places, 1, mode="fill", fill_value=1).reshape(len(flat), groups, at_once)

    @jax.checkpoint
    def group(work: tuple[Array, Array]) -> Array:
        first_place, entries = work
        return lax.cond(
            first_place < chosen.size,
            lambda: jax.vmap(function)(*entries),
            lambda: jnp.zeros((at_once, results), otherwise.dtype),
        )

    found = lax.map(group, (places[::at_once], entries.swapaxes(0, 1))).reshape(-1, results).T
    replaced = otherwise.reshape(results, -1).at[:, places].set(found, mode="drop")
    return replaced.reshape(otherwise.shape)
