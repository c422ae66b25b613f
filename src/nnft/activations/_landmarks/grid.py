"""The landmarks of an elementwise function: the places where no polynomial fits it."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft.activations._landmarks.fine_features import NODES, Evaluate, misfit, refined, roundest
from nnft.activations._landmarks.snapshot import Snapshot, explaining
from nnft.activations._landmarks.surrogates import Surrogate, has_surrogate_slope
from nnft.algebra.elementary import derivatives
from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.errors import InputError
from nnft.jobs.devices import make_room_to_compile

_REACH = 32.0  # of the grid, on either side of zero
_MOST_KINKS = 6
_MOST_INTERVALS = 512
_KINK_WIDTH = 2e-3  # an interval that is still rough below this width holds a kink


class FoundLandmarks(NamedTuple):
    on_grid: Landmarks
    complete: Landmarks
    """With those that are too narrow, too close or too far away for the grid."""
    surrogate: Surrogate


@lru_cache(maxsize=128)
def find_landmarks(function: Snapshot) -> FoundLandmarks:
    make_room_to_compile()
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        evaluate = _evaluator(function)
        coarse = _on_grid(partial(_finite, evaluate))
        waves = _resolution_for_waves(evaluate)
        fine = refined(coarse, function, evaluate, oscillates=waves > 1)
        surrogate = _surrogate(function, evaluate)
    if len(fine.points) > _MOST_KINKS + 1:
        raise _too_rough()
    return FoundLandmarks(coarse, fine._replace(resolution=max(fine.resolution, waves)), surrogate)


@lru_cache(maxsize=128)
def is_bounded(function: Snapshot) -> bool:
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        sizes = np.abs(jax.jit(lambda z: function(z))(np.outer([1, 1e3, 1e7], NODES))).max(1)
    return bool(sizes[2] <= 10 * sizes[:2].max())


def _surrogate(function: Snapshot, evaluate: Evaluate) -> Surrogate:
    def slope(z: Array) -> Array:
        return derivatives(partial(_real, function), z, 1)[1]

    if has_surrogate_slope(evaluate):
        return Surrogate.SLOPE
    if function.stops_gradient and has_surrogate_slope(_evaluator(slope)):
        return Surrogate.CURVATURE
    return Surrogate.NONE


def _on_grid(evaluate: Evaluate) -> Landmarks:
    """Halve every interval on which φ or φ′ is no polynomial; kinks are what never settles."""
    # Irrational ends keep kinks at round numbers off the edges, where they would be missed.
    width, starts = 4.0, np.arange(-_REACH, _REACH, 4.0) - np.pi / 10
    kinks, sharpest = np.empty(0), (np.inf, 0.0)
    while len(starts) and width > 1e-12:
        values = evaluate(starts[:, None] + width * (1 + NODES) / 2)
        rough = starts[(misfit(values) > 1e-10 * (1 + np.abs(values).max(-1))).any(0)]
        if len(rough) > _MOST_INTERVALS // 2:
            raise _too_rough()
        if width < _KINK_WIDTH:
            superseded = np.abs(kinks[:, None] - rough).min(1, initial=np.inf) < 4 * _KINK_WIDTH
            distinct = rough[np.diff(rough, prepend=-np.inf) > 4 * _KINK_WIDTH]
            kinks = np.append(kinks[~superseded], [roundest(a, a + width) for a in distinct])
        elif len(rough):
            sharpest = width, rough.mean() + width / 2
        starts, width = np.sort(np.append(rough, rough + width / 2)), width / 2
    if len(kinks) > _MOST_KINKS:
        raise _too_rough()
    if not len(kinks):
        scale, centre = min(sharpest[0], 1.0), float(sharpest[1])
        points = (0.0, centre) if abs(centre) > 2 * scale else (0.0,)
        return Landmarks(points, scale)
    below, above = evaluate(kinks[:, None] + 1e-10 * np.sign(NODES))[0][:, [0, -1]].T
    continuous = bool(np.all(np.abs(above - below) < 1e-6))
    return Landmarks(tuple(sorted({0.0, *kinks.tolist()})), smooth=False, continuous=continuous)


def _resolution_for_waves(evaluate: Evaluate) -> int:
    """More nodes for a function that oscillates everywhere, by the width that a polynomial fits."""
    starts = np.array([-30.3, -23.1, -17.9, 17.2, 22.7, 29.4])
    for width, resolution in (8, 1), (4, 3), (2, 6), (1, 12):
        values = evaluate(starts[:, None] + width * NODES / 2)
        # Slopes that grow or die away from zero also need many terms, but keep their sign.
        rough = (misfit(values) > 1e-10 * (1 + np.abs(values).max(-1))).any(0)
        bends = np.diff(values[1])
        waving = (bends > 0).any(1) & (bends < 0).any(1)
        if not rough.all() or (width == 8 and not waving.all()):
            return resolution
    return 16


def _evaluator(function: Callable[[Array], Array]) -> Evaluate:
    """φ and φ′ on rows of nodes, after checking that `function` is fit to be an activation."""
    real = partial(_real, function)
    probe = jnp.linspace(-2.0, 3.0, 6)
    with explaining(function):
        together, apart = jax.jit(real)(probe), jax.vmap(real)(probe[:, None])
    if together.shape != probe.shape or not np.allclose(together, apart.ravel(), equal_nan=True):
        raise InputError(
            f"The activation {function!r} is not elementwise. Write a function that mixes units "
            "as a subclass of nn.Layer."
        )
    with_slope = jax.jit(lambda z: jnp.stack(derivatives(real, z, 1)))

    def evaluate(z: np.ndarray) -> np.ndarray:
        return np.asarray(with_slope(np.resize(z, (_MOST_INTERVALS, len(NODES)))))[:, : len(z)]

    return evaluate


def _real(function: Callable[[Array], Array], z: Array) -> Array:
    return jnp.asarray(function(z), z.dtype)


def _finite(evaluate: Evaluate, z: np.ndarray) -> np.ndarray:
    values = evaluate(z)
    if not np.isfinite(values).all():
        raise InputError(
            f"The activation or its slope is not finite at z = "
            f"{z[~np.isfinite(values).all(0)][0]:.4g}. It must be defined for every real z."
        )
    return values


def _too_rough() -> InputError:
    return InputError(
        f"The activation has more than {_MOST_KINKS} kinks, or oscillates too fast, for its "
        "Gaussian averages to be integrated. To sample it without theory, write it as a subclass "
        "of nn.Layer."
    )
