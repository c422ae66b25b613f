"""Runs of equal blocks become one `lax.scan`, so compile time does not grow with depth."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from nnft.nn._layer import Layer

_LONGEST_BLOCK = 6


class Run(NamedTuple):
    """Layers start … start + period·repeats − 1, which repeat with that period."""

    start: int
    period: int
    repeats: int


def find_runs(layers: Sequence[Layer], shapes: Sequence[Any] | None = None) -> list[Run]:
    """Cover the layers with runs. `shapes[i]` is the shape that enters layer i, if it matters."""
    shapes = shapes or [None] * (len(layers) + 1)
    kinds = [(_structure(layer), *shapes[i : i + 2]) for i, layer in enumerate(layers)]
    runs, start = [], 0
    while start < len(layers):
        best = Run(start, 1, 1)
        for period in range(1, _LONGEST_BLOCK + 1):
            block, repeats = kinds[start : start + period], 1
            while kinds[start + repeats * period : start + (repeats + 1) * period] == block:
                repeats += 1
            if repeats > 1 and period * repeats > best.period * best.repeats:
                best = Run(start, period, repeats)
        runs.append(best)
        start += best.period * best.repeats
    return runs


def _structure(layer: Layer) -> Any:
    leaves, tree = jax.tree.flatten(layer)
    return tree, [(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf for leaf in leaves]


def fold(
    step: Callable[[Any, Layer, Any], tuple[Any, Any]],
    state: Any,
    layers: Sequence[Layer],
    runs: Sequence[Run],
    extras: Sequence[Any],
) -> tuple[Any, list[Any]]:
    """Thread `state` through `step(state, layer, extra) -> (state, output)`.

    `extras` and the outputs have one item for each run: a tuple over its period, whose arrays have
    a first axis over its repeats.
    """
    outputs = []
    for (start, period, repeats), extra in zip(runs, extras, strict=True):
        blocks = [tuple(layers[start + r * period :][:period]) for r in range(repeats)]
        fixed = eqx.filter(blocks[0], eqx.is_array, inverse=True)
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *eqx.filter(blocks, eqx.is_array))

        def run_block(state: Any, inputs: Any, fixed: Any = fixed) -> tuple[Any, Any]:
            arrays, block_extras = inputs
            results = []
            for layer, item in zip(eqx.combine(arrays, fixed), block_extras, strict=True):
                state, result = step(state, layer, item)
                results.append(result)
            return state, tuple(results)

        if repeats > 1:
            state, output = lax.scan(run_block, state, (stacked, extra), length=repeats)
        else:
            state, output = run_block(state, jax.tree.map(lambda a: a[0], (stacked, extra)))
            output = jax.tree.map(lambda a: a[None], output)
        outputs.append(output)
    return state, outputs


def by_run(items: Any, runs: Sequence[Run]) -> list[Any]:
    """An array with one item for each layer, arranged as `fold` takes its extras."""
    return [
        tuple(items[start + i : start + period * repeats : period] for i in range(period))
        for start, period, repeats in runs
    ]


def by_layer(outputs: Sequence[Any]) -> jax.Array:
    """The outputs of `fold`, which are arrays of one shape or None, stacked in layer order."""
    kept = ([item for item in output if item is not None] for output in outputs)
    stacked = [jnp.stack(items, axis=1) for items in kept if items]
    return jnp.concatenate([block.reshape(-1, *block.shape[2:]) for block in stacked])
