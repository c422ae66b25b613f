"""Kinks and bends of a function that are too narrow, too close or too far away for a grid.

Such a feature lies where the function's program compares two numbers, or where a sum inside it
passes through zero. Those places are found by bisection, and the function is examined around each.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft.algebra.gaussian.quadrature import Landmarks
from nnft.tracing.program import Program

Evaluate = Callable[[np.ndarray], np.ndarray]
"""φ and φ′, stacked, on rows of `NODES`."""

NODES = np.cos(np.linspace(np.pi, 0, 17))
_LAST_COEFFICIENTS = np.linalg.inv(np.polynomial.chebyshev.chebvander(NODES, 16))[-3:]

_SIDE = (
    np.unique(np.append(np.geomspace(1e-13, 1e13, 1024), np.linspace(0.01, 32, 1024))) * np.pi / 3
)
_GRID = np.concatenate([-_SIDE[::-1], _SIDE])
_MOST_CROSSINGS = 16  # for each quantity, since it may oscillate
_HALVINGS = 2.0 ** -np.arange(44)
# Lengths in z: a grid misses a bend that is narrower, places that are closer, or one further out.
_STEEP, _NEARBY, _REMOTE = 0.25, 0.01, 30.0
_BISECTIONS = 56  # which take a cell of the grid down to rounding
_COMPARISONS = frozenset({"sub", "max", "min", "gt", "ge", "lt", "le", "eq", "ne"})


class _Feature(NamedTuple):
    place: float
    scale: float
    """The length over which the function is a polynomial on either side."""
    kink: bool
    jump: bool


def misfit(values: np.ndarray) -> np.ndarray:
    """How far values on `NODES` are from a polynomial."""
    return np.abs(values @ _LAST_COEFFICIENTS.T).max(-1)


def roundest(low: float, high: float) -> float:
    """The number with the fewest decimals in the interval, or just beside it."""
    middle = float(low + high) / 2
    rounded = (round(middle, n) + 0.0 for n in range(30))
    return next((r for r in rounded if abs(r - middle) <= 2 * (high - low)), middle)


def refined(
    coarse: Landmarks, function: Callable[[Array], Array], evaluate: Evaluate, *, oscillates: bool
) -> Landmarks:
    """The landmarks that a grid found, with what it missed or merged."""
    places = _special_places(function)
    gaps = np.diff(places, prepend=-np.inf, append=np.inf)
    examined = (_examine(evaluate, p, gaps[n : n + 2]) for n, p in enumerate(places))
    features = [feature for feature in examined if feature]
    sharp = [feature for feature in features if feature.kink or feature.scale < _STEEP]
    if oscillates and len(features) - len(sharp) > _MOST_CROSSINGS:
        features = sharp  # the others are its waves, where the program reduces their argument
    if all(_is_known(feature, coarse) for feature in features):
        return coarse

    def explained(point: float) -> bool:
        return any(
            abs(point - f.place) < (_NEARBY if f.kink else max(_NEARBY, 2 * f.scale))
            for f in features
        )

    # Zero is a landmark of every function, and so says nothing about kinks.
    others = [point for point in coarse.points if point and not explained(point)]
    alone = not others and (explained(0.0) or any(map(explained, filter(None, coarse.points))))
    scale = min(coarse.scale, *(feature.scale for feature in features))
    return Landmarks(
        points=tuple(sorted({0.0, *others, *(feature.place for feature in features)})),
        scale=scale,
        resolution=2 if scale < _NEARBY else 1,  # the nodes are spread over more decades
        smooth=(coarse.smooth or alone) and not any(feature.kink for feature in features),
        continuous=(coarse.continuous or alone) and not any(feature.jump for feature in features),
    )


def _is_known(feature: _Feature, coarse: Landmarks) -> bool:
    """Whether the grid has already found this feature, and as what it is."""
    distance = np.abs(np.subtract(coarse.points, feature.place)).min()
    if not feature.kink:
        return coarse.smooth and coarse.scale <= 4 * feature.scale and distance <= 2 * feature.scale
    same_kind = not coarse.smooth and coarse.continuous != feature.jump
    return same_kind and distance <= 1e-9 * abs(feature.place) and feature.scale >= _STEEP


def _special_places(function: Callable[[Array], Array]) -> np.ndarray:
    """Zero, and the zeros of the program's sums and differences, in order."""
    program = Program.of(function, _GRID)

    @jax.jit
    def signs(z: Array) -> Array:
        found = [each for each in _switches(program, {0: z}) if jnp.shape(each) == z.shape]
        return jnp.sign(jnp.stack([z, *found]))

    # The two edges of a narrow pulse share one cell of the grid, but surround a place it finds.
    centres = _zeros(signs, [_GRID])
    places = _zeros(signs, [_GRID, *(centre * (1 + 1e-14 * _GRID) for centre in centres if centre)])
    return places[np.diff(places, prepend=-np.inf) > 1e-13 * np.abs(places)]


def _zeros(signs: Callable[[np.ndarray], Array], grids: list[np.ndarray]) -> np.ndarray:
    """Where any row of `signs(z)` changes within a cell of a grid, by bisection of all at once."""
    brackets = []
    for grid in map(np.sort, grids):
        for row, sign in enumerate(np.asarray(signs(grid))):
            cells = np.flatnonzero(sign[1:] * sign[:-1] < 0)
            nearest = cells[np.argsort(np.abs(grid[cells]))[:_MOST_CROSSINGS]]
            brackets += [(row, sign[cell], grid[cell], grid[cell + 1]) for cell in nearest]
    which, at_low, low, high = map(np.array, zip(*brackets[: len(_GRID)], strict=True))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        at_middle = np.asarray(signs(np.resize(middle, len(_GRID))))[which, np.arange(len(which))]
        low, high = np.where(at_middle == at_low, [middle, high], [low, middle])
    return np.unique(
        [roundest(a, b) if abs(a) > _SIDE[0] else 0.0 for a, b in zip(low, high, strict=True)]
    )


def _switches(program: Program, arguments: Mapping[int, Array]) -> Iterator[Array]:
    """The quantities within a program at whose zeros the function may bend or jump."""
    values = program.run(arguments)
    for step in program.steps:
        operands = [values[n] for n in step.inputs]
        if "call_jaxpr" in step.settings:  # a function with a derivative of its own
            yield from _switches(Program(step.settings["call_jaxpr"]), dict(enumerate(operands)))
        elif not all(jnp.issubdtype(program.types[n].dtype, jnp.floating) for n in step.inputs):
            continue
        elif step.name == "add":
            yield values[step.outputs[0]]
        elif step.name in _COMPARISONS:
            yield operands[0] - operands[1]
        elif step.name == "clamp":
            yield from (operands[1] - bound for bound in operands[::2])
        elif step.name in ("floor", "ceil"):
            yield jnp.sin(np.pi * operands[0])
        elif step.name == "round":
            yield jnp.sin(np.pi * (operands[0] + 0.5))


def _examine(evaluate: Evaluate, place: float, gaps: np.ndarray) -> _Feature | None:
    """Shrink an interval on each side, short of the next place, until φ and φ′ are polynomials.

    None where there is nothing that a grid would miss.
    """
    reach = np.minimum(0.99 * gaps, max(1.0, abs(place) / 2))
    widths = reach[:, None] * _HALVINGS
    offsets = widths[..., None] * (0.5001 + NODES / 2) * np.array([-1, 1])[:, None, None]
    values = evaluate(place + offsets.reshape(-1, len(NODES))).reshape(2, *offsets.shape)
    if not np.isfinite(values).all():
        return None
    size, slope = np.abs(values).max((1, 2, 3))
    sizes = np.array([size, max(slope, 1e-3 * size / reach.min())])

    def is_polynomial(values: np.ndarray, width: float | np.ndarray, within: float) -> np.ndarray:
        # Far from zero, the nodes of a narrow interval are themselves rounded.
        tolerance = within + 1e-15 * abs(place) / width
        return (misfit(values) <= np.multiply.outer(sizes, tolerance)).all(0)

    too_narrow = widths < 1e-10 * abs(place)
    resolved = is_polynomial(values, widths, 1e-10) | too_narrow
    # A wide interval may fit only because its nodes miss the feature, so all narrower ones must.
    rungs = np.where(resolved.all(1), 0, resolved.shape[1] - resolved[:, ::-1].argmin(1))
    singular = ((rungs > 0) & (rungs >= (~too_narrow).sum(1) - 8)).any()
    lengths = reach * _HALVINGS[np.minimum(rungs, len(_HALVINGS) - 1)]
    scale = np.inf if singular else lengths[rungs > 0].min(initial=np.inf)
    remote = abs(place) > _REMOTE and rungs.max() > 2

    width, step = lengths.min() / 8, max(1e-9 * lengths.min(), 4 * np.spacing(abs(place)))
    across, beside = evaluate(place + np.array([width * (NODES + 0.3), step * NODES])).swapaxes(
        0, 1
    )
    (below, above), slopes = beside[:, [0, -1]]
    jump = abs(above - below) > 4 * step * np.abs(slopes).max() + 1e-7 * size
    kink = singular or jump or not is_polynomial(across, width, 1e-8)
    if not (kink or remote or scale < _STEEP):
        return None
    return _Feature(float(place), float(scale), bool(kink), bool(jump))
