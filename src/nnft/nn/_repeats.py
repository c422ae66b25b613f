"""Runs of equal blocks become one `lax.scan`, so compile time does not grow with depth."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

State = TypeVar("State")
LayerT = TypeVar("LayerT", bound=eqx.Module)
"""Finite layers, or their limits."""
Stacked = tuple[PyTree, ...]
"""One item for each layer of a run's block, whose arrays have a first axis over the repeats."""

_LONGEST_BLOCK = 64
"""Longer periods are not looked for, since the search grows with their square."""


class Run(eqx.Module, Generic[LayerT]):
    """Layers from number `start` on, which repeat. Their arrays have an axis over the repeats."""

    block: tuple[LayerT, ...]
    start: int = eqx.field(static=True)
    repeats: int = eqx.field(static=True)


def find_runs(layers: Sequence[LayerT], shapes: Sequence[Hashable]) -> list[Run[LayerT]]:
    """Cover the layers with runs. `shapes[i]` describes what enters layer i."""
    codes: dict[Hashable, int] = {}
    kinds = [
        codes.setdefault((structure(layer), *shapes[i : i + 2]), len(codes))
        for i, layer in enumerate(layers)
    ]
    runs = []
    for start, period, repeats in periods(kinds):
        starts = range(start, start + period * repeats, period)
        blocks = [tuple(layers[first : first + period]) for first in starts]
        runs.append(Run(jax.tree.map(_stack, *blocks), start, repeats))
    return runs


def periods(items: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cover the items with blocks that repeat: each one's start, length and count."""
    start = 0
    while start < len(items):
        best_period, best_repeats = 1, 1
        for period in range(1, min(_LONGEST_BLOCK, (len(items) - start) // 2) + 1):
            block, repeats = items[start : start + period], 1
            while items[start + repeats * period : start + (repeats + 1) * period] == block:
                repeats += 1
            if repeats > 1 and period * repeats > best_period * best_repeats:
                best_period, best_repeats = period, repeats
        yield start, best_period, best_repeats
        start += best_period * best_repeats


def structure(layer: eqx.Module) -> Hashable:
    leaves, tree = jax.tree.flatten(layer)
    return tree, tuple((leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf for leaf in leaves)


def _stack(*leaves: PyTree) -> PyTree:
    if not eqx.is_array(leaves[0]):
        return leaves[0]
    on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    return np.stack(leaves) if on_host else jnp.stack(leaves)


def fold(
    step: Callable[[State, LayerT, PyTree], tuple[State, PyTree]],
    state: State,
    runs: Sequence[Run[LayerT]],
    extras: Sequence[Stacked] | None = None,
) -> tuple[State, list[Stacked]]:
    """Thread `state` through `step(state, layer, extra) -> (state, output)`.

    `extras` and the outputs have one item for each run.
    """
    outputs = []
    for index, run in enumerate(runs):
        extra = (None,) * len(run.block) if extras is None else extras[index]
        state, output = _fold_run(step, state, run, extra)
        outputs.append(output)
    return state, outputs


def _fold_run(
    step: Callable[[State, LayerT, PyTree], tuple[State, PyTree]],
    state: State,
    run: Run[LayerT],
    extra: Stacked,
) -> tuple[State, Stacked]:
    arrays, fixed = eqx.partition(run.block, eqx.is_array)

    def item(repeat: int | jax.Array) -> PyTree:
        return jax.tree.map(lambda array: jnp.asarray(array)[repeat], (arrays, extra))

    def run_block(state: State, item: PyTree) -> tuple[State, Stacked]:
        (settings, extras), results = item, []
        for layer, its_extra in zip(eqx.combine(settings, fixed), extras, strict=True):
            state, result = step(state, layer, its_extra)
            results.append(result)
        return state, tuple(results)

    if run.repeats == 1:
        state, output = run_block(state, item(0))
        return state, jax.tree.map(lambda array: jnp.asarray(array)[None], output)

    # Each item is fetched one turn early. XLA would otherwise fuse the fetch into the layer's
    # loops, which on CPU keeps them from being vectorised.
    def turn(
        carry: tuple[State, PyTree], following: jax.Array
    ) -> tuple[tuple[State, PyTree], Stacked]:
        state, output = run_block(*carry)
        return (state, item(following)), output

    following: PyTree = np.roll(np.arange(run.repeats), -1)
    (state, _), output = lax.scan(turn, (state, item(0)), following)
    return state, output


def unstacked(output: Stacked, run: Run) -> list[PyTree]:
    """One run's output of `fold`, as one item for each layer."""
    return [
        jax.tree.map(lambda array, repeat=repeat: array[repeat], item)
        for repeat in range(run.repeats)
        for item in output
    ]


def by_run(items: jax.Array, runs: Sequence[Run]) -> list[Stacked]:
    """An array with one item for each layer, arranged as `fold` takes its extras."""
    return [
        tuple(items[run.start + i :: len(run.block)][: run.repeats] for i in range(len(run.block)))
        for run in runs
    ]


def stack_by_layer(outputs: Sequence[Stacked]) -> jax.Array:
    """The outputs of `fold`, which are arrays of one shape or None, stacked in layer order."""
    kept = ([item for item in output if item is not None] for output in outputs)
    stacked = [jnp.stack(items, axis=1) for items in kept if items]
    return jnp.concatenate([block.reshape(-1, *block.shape[2:]) for block in stacked])
