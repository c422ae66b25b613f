"""Steps without weights that all start from one signal: activations, norms, softmax and means.

They are collected into a formula, whatever way the model spells them. The formula is then named by
evaluating it in double precision, and an elementwise one that has no name becomes an activation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array

from nnft.activations._kinds.builtin import LeakyRelu
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import NnftError
from nnft.nn._convert.nodes import Plain, after, unscaled
from nnft.nn._convert.values import Node, Term, Unconvertible, rounded
from nnft.nn._layer import Layer
from nnft.nn._layers.norms import BatchNorm, LayerNorm, RmsNorm
from nnft.nn._layers.pointwise import Pointwise, Scale
from nnft.nn._layers.pooling import AvgPool, GlobalAvgPool, MaxPool

_BUILT_IN = ("relu", "tanh", "gelu", "silu", "sigmoid", "softplus", "erf", "abs", "sin", "cos")
_FROM_JAX = ("gelu", "elu", "selu", "mish", "relu6", "hard_tanh", "hard_silu", "soft_sign")
_SIZES = np.geomspace(1e-3, 1e3, 96)
_GRID = np.concatenate([-_SIZES, _SIZES]).astype(np.float32)
_NORM_SIZES = (0.01, 1.0, 300.0)
_NORM_TOLERANCE = 2e-3  # admits an eps that is added outside the root
_LARGEST_EPS = 1e6  # centring alone would pass for a norm with a huge one
NO_LAYER = "no layer of nnft does the same"


class Step(NamedTuple):
    function: str
    operands: tuple[tuple[int | None, float], ...]
    """Each is a factor times the value of that number, or with None the factor alone."""
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Expression:
    """A function of one array, which is value 0. Step i gives value i + 1."""

    steps: tuple[Step, ...]
    __name__ = "converted"

    def __call__(self, z: Array) -> Array:
        return self.evaluated(z, _functions(jnp, jax.scipy.special))

    def on(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.evaluated(z.astype(float), _functions(np, scipy.special))

    def evaluated(self, z: Any, functions: dict[str, Callable[..., Any]]) -> Any:
        values = [z]
        for function, operands, axes in self.steps:
            given = [factor if n is None else factor * values[n] for n, factor in operands]
            options = {"axis": axes, "keepdims": True} if axes else {}
            values.append(functions[function](*given, **options).astype(z.dtype))
        return values[-1]


@cache
def _functions(xp: ModuleType, special: ModuleType) -> dict[str, Callable[..., Any]]:
    same = "add exp log log1p expm1 tanh sqrt reciprocal abs sign sin cos square maximum minimum "
    same += "logical_not logical_and logical_or mean max"
    renamed = {"sub": "subtract", "mul": "multiply", "div": "divide", "eq": "equal"}
    renamed |= {"gt": "greater", "ge": "greater_equal", "lt": "less", "le": "less_equal"}
    return {
        **{name: getattr(xp, name) for name in same.split()},
        **{name: getattr(xp, own) for name, own in (renamed | {"ne": "not_equal"}).items()},
        "erf": special.erf,
        "erfc": special.erfc,
        "sigmoid": special.expit,
        "rsqrt": lambda z: 1 / xp.sqrt(z),
        "pow": lambda z, p: xp.power(z, int(p) if isinstance(p, float) and p % 1 == 0 else p),
        "where": lambda test, a, b: xp.where(test != 0, a, b),
    }


@dataclass(eq=False, repr=False)
class Formula(Node):
    """A step of a formula. Axes that it has reduced stay, with the length one."""

    function: str
    operands: tuple[tuple[Node | None, float], ...]
    axes: tuple[int, ...] = ()
    layers: tuple[Node, float] | None = field(init=False, default=None)
    """The signal that it equals and a factor, once it has been named."""


@dataclass(eq=False, repr=False)
class Softmaxed(Node):
    axis: int


def root_of(node: Node) -> Node:
    while isinstance(node, Formula):
        node = node.parents[0]
    return node


def applied(function: str, operands: Sequence[Term | float]) -> Term:
    """An elementwise function of numbers and of values with one root, broadcast to one shape."""
    terms = [operand for operand in operands if isinstance(operand, Term)]
    widest = max(terms, key=lambda term: term.source.size)
    shape = widest.source.shape
    for term in terms:
        if term is not widest and not np.array_equal(_projected(widest, term.source), term.index):
            raise Unconvertible("it combines units of different places or channels")
    described = tuple((o.source, o.scale) if isinstance(o, Term) else (None, o) for o in operands)
    parents = tuple(dict.fromkeys(term.source for term in terms))
    node = parents[0].child(
        (function, described), lambda: Formula(parents, shape, function, described)
    )
    return Term(node, widest.index)


def _projected(term: Term, smaller: Node) -> np.ndarray:
    """The units of a reduced signal that broadcasting pairs with these."""
    if smaller.shape == term.source.shape:
        return term.index
    if np.any(np.remainder(term.source.shape, smaller.shape)):
        raise Unconvertible("it combines means over different axes")
    return np.broadcast_to(smaller.numbers(), term.source.shape).ravel()[term.index]


def axes_along(term: Term, along: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of the signal that these axes of the value run over, once and in full."""
    shape = term.source.shape
    axes = tuple(a for a in range(len(shape)) if np.ptp(term.coordinate(a), along).any())
    lines = np.moveaxis(term.index, along, range(len(along)))
    first = lines.reshape(math.prod(lines.shape[: len(along)]), -1)[:, 0]
    if not len(first) == len(np.unique(first)) == math.prod(shape[axis] for axis in axes):
        raise Unconvertible("it runs over a group of channels or a part of the positions")
    return axes


def reduced(function: str, term: Term, along: tuple[int, ...], out: tuple[int, ...]) -> Term:
    """The "sum" or "max" over axes of a value, in the shape `out`."""
    source, axes = term.source, axes_along(term, along)
    corner = term.index[tuple(slice(1 if a in along else None) for a in range(term.index.ndim))]
    corners = term._replace(index=corner.reshape(out))
    if not axes:
        return corners
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
    name, operands = "mean" if function == "sum" else "max", ((source, term.scale),)
    node = source.child(
        (name, operands, axes), lambda: Formula((source,), shape, name, operands, axes)
    )
    count = source.size // node.size if function == "sum" else 1
    return Term(node, _projected(corners, node), np.asarray(float(count)))


def named(term: Term) -> Term:
    """The same values, as the output of layers."""
    if not isinstance(term.source, Formula):
        return term
    chain: list[Node] = [term.source]
    while isinstance(last := chain[-1], Formula) and last.layers is None:
        chain.append(last.dominator)  # type: ignore[arg-type]
    start = chain.pop()
    node, factor = start.layers if isinstance(start, Formula) else (start, 1.0)  # type: ignore[misc]
    while chain:
        # The longest stretch first, since a norm's centring has no layer of its own.
        for place, end in enumerate(chain):
            assert isinstance(end, Formula)
            if found := _explained(start, end, Term(node, term.index, np.asarray(factor))):
                node, factor = end.layers = found.source, found.scale
                if end.op and end.seen and node.op is None:
                    node.op, node.seen = end.op, end.seen.on(node, end.seen.scale * factor)
                start, chain = end, chain[:place]
                break
        else:
            raise Unconvertible(NO_LAYER, next((each.op for each in chain[::-1] if each.op), None))
    return term.on(node, term.scale * factor)


def _expression(start: Node, end: Formula) -> Expression:
    numbers: dict[Node, int] = {start: 0}
    steps: list[Step] = []

    def number(node: Node) -> int:
        if node not in numbers:
            assert isinstance(node, Formula)
            operands = tuple((n and number(n), factor) for n, factor in node.operands)
            steps.append(Step(node.function, operands, node.axes))  # type: ignore[arg-type]
            numbers[node] = len(steps)
        return numbers[node]

    number(end)
    return Expression(tuple(steps))


def _explained(start: Node, end: Formula, h: Term) -> Term | None:
    """The layers that give `end`, applied to the signal `h` that `start` equals."""
    expression = _expression(start, end)
    reductions = {step.axes for step in expression.steps if step.axes}
    if not reductions:
        before, layer, factor = _activation(expression)
        if layer is None:
            return h.on(h.source, h.scale * factor)
        node = unscaled(h.on(h.source, h.scale * before)).source
        return h.on(node.child(layer, lambda: Plain((node,), node.shape, layer.layer)), factor)
    if len(reductions) > 1:
        return None
    (axes,), first = reductions, expression.steps[0]
    if end.shape != start.shape:
        if len(expression.steps) > 1:
            return None
        return _pooled(first.function, axes, h.on(h.source, h.scale * first.operands[0][1]), start)
    z = np.random.default_rng(0).normal(0.5, 1, [min(n, 5) for n in start.shape])
    # A sum is a mean times the signal's own count, which `z` may not share.
    softmax = scipy.special.softmax(z, axes) * z.shape[axes[0]] / start.shape[axes[0]]
    if len(axes) == 1 and np.allclose(expression.on(z), softmax, 1e-6):
        return h.on(softmaxed(unscaled(h).source, axes[0] - len(start.shape)), 1.0)
    if norm := _norm(lambda z: expression.on(h.scale * z), z, axes):
        return h.on(after(h.source, norm[0]), norm[1])
    return None


def softmaxed(node: Node, axis: int) -> Softmaxed:
    axis %= len(node.shape)
    return node.child(("softmax", axis), lambda: Softmaxed((node,), node.shape, axis))


def _pooled(function: str, axes: tuple[int, ...], h: Term, start: Node) -> Term | None:
    if {0, len(start.shape) - 1} & set(axes):
        return None
    window = [n if axis in axes else 1 for axis, n in enumerate(start.shape)][1:-1]
    if function == "max":
        return h.on(after(unscaled(h).source, MaxPool(window)), 1.0)
    whole = math.prod(window) == math.prod(start.positions)
    return h.on(after(h.source, GlobalAvgPool() if whole else AvgPool(window)))


def _norm(
    f: Callable[[np.ndarray], np.ndarray], z: np.ndarray, axes: tuple[int, ...]
) -> tuple[Layer, float] | None:
    """The norm and the factor a in f = a·c/√(⟨c²⟩ + eps), where c is z or z − ⟨z⟩."""

    def over(wanted: range) -> bool:
        return axes == tuple(axis for axis in wanted if z.shape[axis] > 1)

    for kind in LayerNorm, RmsNorm:
        c = z - z.mean(axes, keepdims=True) if kind.centred else z
        square = np.mean(c**2, axes, keepdims=True)
        with np.errstate(all="ignore"):
            factor = float(np.median(f(1e8 * z) * np.sqrt(square) / c))
            eps = float(np.median((factor * 1e-12 * c / f(1e-12 * z)) ** 2 - 1e-24 * square))
        eps = rounded(eps) if eps > 1e-28 else 0.0
        wanted = [factor * s * c / np.sqrt(s**2 * square + eps) for s in _NORM_SIZES]
        found = [f(s * z) for s in _NORM_SIZES]
        if not (eps < _LARGEST_EPS and np.allclose(found, wanted, _NORM_TOLERANCE, 1e-9)):
            continue
        if over(range(z.ndim - 1, z.ndim)):
            return kind(eps), factor
        if over(range(1, z.ndim)):
            return kind(eps, positions=True), factor
        if kind.centred and over(range(z.ndim - 1)):
            return BatchNorm(eps), factor
    return None


@dataclass(eq=False)
class _Known:
    """A layer that can be a key, which an activation's printed name could not."""

    layer: Layer


@lru_cache(maxsize=256)
def _activation(f: Expression) -> tuple[float, _Known | None, float]:
    """b, φ and a in f(z) = a·φ(b·z). Without φ, f is a·z."""
    found = f.on(_GRID)
    finite = np.isfinite(found)

    def multiple(found: np.ndarray, values: np.ndarray) -> float | None:
        largest = np.argmax(np.where(finite & (abs(_GRID) < 10), abs(values), 0))
        factor = found[largest] / values[largest]
        close = np.allclose(found[finite], factor * values[finite], 1e-5, 2e-6 * abs(factor))
        return rounded(factor) if close else None

    if (factor := multiple(found, _GRID)) is not None:
        return 1.0, None, factor
    slope, shift = (found[-1] - found[len(_SIZES) - 1]) / (2 * _SIZES[-1]), f.on(np.zeros(1))[0]
    if np.isfinite(slope + shift) and multiple(found, slope * _GRID + shift):
        return 1.0, _Known(Scale(rounded(slope), rounded(shift))), 1.0
    inner = {factor for step in f.steps for n, factor in step.operands if n == 0 and factor}
    for before in [1.0, *inner]:
        for phi, values in _named_activations():
            if factor := multiple(f.on(_GRID / np.float64(before)), values):
                return before, _Known(Pointwise(phi)), factor
    below, above = f.on(np.array([-1.0, 1.0])) * [-1, 1]
    if above and (factor := multiple(found, np.where(_GRID > 0, 1, below / above) * _GRID)):
        return 1.0, _Known(Pointwise(LeakyRelu(rounded(below / above)))), factor
    try:
        return 1.0, _Known(Pointwise(f)), 1.0
    except NnftError as error:
        raise Unconvertible(f"it is no activation that nnft can average: {error}") from None


@cache
def _named_activations() -> list[tuple[ActivationLike, np.ndarray]]:
    functions = [*map(as_activation, _BUILT_IN), *(getattr(jax.nn, name) for name in _FROM_JAX)]
    values = jax.jit(lambda z: [phi(z) for phi in functions])(_GRID)
    return list(zip(functions, np.asarray(values, float), strict=True))
