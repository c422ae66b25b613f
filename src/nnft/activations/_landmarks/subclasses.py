"""The landmarks of a user's subclass of `Activation`, found as those of a plain function are.

Landmarks shape the compiled code, so they cannot depend on a field that is an array or is traced.
Such a class is examined at two arbitrary settings, which must have the same kinks and jumps.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTreeDef

from nnft import _checks, _seeds
from nnft.activations._landmarks.grid import find_landmarks, is_bounded
from nnft.activations._landmarks.snapshot import Snapshot
from nnft.activations._landmarks.surrogates import Surrogate
from nnft.algebra.elementary import refusing_derivatives
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.errors import InputError
from nnft.jobs.edits import edits_noticed
from nnft.tracing.program import Program

Function = Callable[[Array], Array]

_MOVING = (
    "Its kinks or jumps move with a field that is an array or is traced. Use a Python number, "
    "and close over the network or use eqx.filter_jit, since jax.jit traces its arguments' numbers."
)
_NO_DERIVATIVE = (
    "An activation's averages have no derivative by its fields, if these move its kinks or "
    "jumps. Take differences between activations whose fields are Python numbers."
)
_DECLARE = (
    "Return them from its property `landmarks`, as "
    "activations.Landmarks(points, smooth=False, continuous=False)."
)


class Findings(NamedTuple):
    landmarks: Landmarks
    bounded: bool = False
    obstacle: str = ""
    """Why the landmarks will not do, if the class must declare its own."""
    moving: bool = False
    """Whether kinks or jumps move with a field that is an array."""
    surrogate: Surrogate = Surrogate.NONE


def findings(phi: Function) -> Findings:
    leaves, structure = jax.tree.flatten(phi)
    settings = tuple(
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf
        for leaf in leaves
    )
    return _findings(structure, settings, edits_noticed())


def refuse_moving_derivatives(phi: Function) -> None:
    """Raise once a derivative is taken by fields that move a kink away from its landmark."""
    traced = list(filter(_checks.is_traced, jax.tree.leaves(phi)))
    if traced and not type(phi).__call__.__module__.startswith("nnft.") and findings(phi).moving:
        refusing_derivatives(_NO_DERIVATIVE, traced)


@lru_cache(maxsize=256)
def _findings(structure: PyTreeDef, settings: tuple[Hashable, ...], edits: int) -> Findings:
    has_arrays = any(isinstance(setting, jax.ShapeDtypeStruct) for setting in settings)
    examples = [_example(structure, settings, seed) for seed in range(2 if has_arrays else 1)]
    try:
        snapshots = [Snapshot(example) for example in examples]
        surveys = [find_landmarks(snapshot) for snapshot in snapshots]
    except InputError as error:
        # A smooth function may oscillate or overflow far out, and still serve at small variances.
        return Findings(
            Landmarks(), obstacle=f"{error} {_DECLARE}" if _switches(examples[0]) else ""
        )
    bounded = all(map(is_bounded, snapshots))
    found = [survey.complete for survey in surveys]
    merged = _merged(found[0], found[1], bounded) if has_arrays else Findings(found[0], bounded)
    return merged._replace(surrogate=max(survey.surrogate for survey in surveys))


def _merged(first: Landmarks, second: Landmarks, bounded: bool) -> Findings:
    """What holds for any value of the array fields, given the landmarks at two."""
    smooth, continuous = first.smooth and second.smooth, first.continuous and second.continuous
    if smooth:  # where a bend is too steep or too far out for these, `Activation.squares` is NaN
        return Findings(Landmarks(resolution=max(first.resolution, second.resolution)), bounded)
    landmarks = Landmarks(first.points, smooth=False, continuous=continuous)
    if first.points != second.points:
        fixed = tuple(point for point in first.points if point in second.points)
        return Findings(landmarks._replace(points=fixed), bounded, _MOVING, moving=True)
    # The real fields may close the gap, and a jump makes χ⊥ infinite.
    unsure = f"Whether it jumps may depend on a field that is an array or is traced. {_DECLARE}"
    return Findings(landmarks, bounded, "" if continuous else unsure)


def _example(structure: PyTreeDef, settings: tuple[Hashable, ...], seed: int) -> Function:
    """An instance whose arrays hold arbitrary numbers from 1 to 2."""
    generator = _seeds.generator(seed)

    def filled(setting: Hashable) -> object:
        if not isinstance(setting, jax.ShapeDtypeStruct):
            return setting
        return generator.uniform(1, 2, setting.shape).astype(setting.dtype)

    return jax.tree.unflatten(structure, map(filled, settings))


def _switches(function: Function) -> bool:
    with jax.enable_x64():
        return Program.of(lambda z: function(z), np.ones(1)).switches
