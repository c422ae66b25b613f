"""The landmarks of a user's subclass of `Activation`, found as those of a plain function are.

Landmarks shape the compiled code, so they cannot depend on a field that is an array or is traced.
Such a class is surveyed at two arbitrary settings, and keeps the kinks that both have.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTreeDef

from nnft import _seeds
from nnft.activations._landmarks.grid import find_landmarks, is_bounded
from nnft.activations._landmarks.snapshot import Snapshot
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.errors import InputError
from nnft.jobs.edits import edits_noticed
from nnft.tracing.program import Program

Function = Callable[[Array], Array]

_SWITCHES = frozenset(
    {"gt", "ge", "lt", "le", "max", "min", "abs", "sign", "floor", "ceil", "round", "clamp", "rem"}
)


class Findings(NamedTuple):
    landmarks: Landmarks
    bounded: bool = False
    obstacle: str = ""
    """Why the landmarks will not do, if the class must declare its own."""


def findings(phi: Function) -> Findings:
    leaves, structure = jax.tree.flatten(phi)
    settings = tuple(
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf
        for leaf in leaves
    )
    return _findings(structure, settings, edits_noticed())


@lru_cache(maxsize=256)
def _findings(structure: PyTreeDef, settings: tuple[Hashable, ...], edits: int) -> Findings:
    has_arrays = any(isinstance(setting, jax.ShapeDtypeStruct) for setting in settings)
    examples = [_example(structure, settings, seed) for seed in range(2 if has_arrays else 1)]
    try:
        snapshots = [Snapshot(example) for example in examples]
        found = [find_landmarks(snapshot).complete for snapshot in snapshots]
    except InputError as error:
        # A smooth function may oscillate or overflow far out, and still serve at small variances.
        return Findings(Landmarks(), obstacle=str(error) if _switches(examples[0]) else "")
    bounded = all(map(is_bounded, snapshots))
    if not has_arrays:
        return Findings(found[0], bounded)

    first, second = found
    fixed = tuple(point for point in first.points if point in second.points)
    smooth, continuous = first.smooth and second.smooth, first.continuous and second.continuous
    landmarks = Landmarks(fixed, smooth=smooth, continuous=continuous)
    # A kink that the landmarks lack makes `Activation.squares` NaN. A jump may pass unnoticed.
    obstacle = "It jumps in a way that may depend on a field which is an array, or is traced."
    return Findings(landmarks, bounded, "" if continuous else obstacle)


def _example(structure: PyTreeDef, settings: tuple[Hashable, ...], seed: int) -> Function:
    """An instance whose arrays hold arbitrary numbers from 1 to 2."""
    generator = _seeds.generator(seed)

    def filled(setting: Hashable) -> object:
        if not isinstance(setting, jax.ShapeDtypeStruct):
            return setting
        return generator.uniform(1, 2, setting.shape).astype(setting.dtype)

    return jax.tree.unflatten(structure, map(filled, settings))


def _switches(function: Function) -> bool:
    """Whether its program has a step that can make a kink or a jump."""
    with jax.enable_x64():
        program = Program.of(lambda z: function(z), np.ones(1))
    return any(step.name in _SWITCHES for inner in program.with_nested() for step in inner.steps)
