"""Smooth functions that are written through a singular step, rewritten for Taylor mode.

sin(u)/u, ‖v‖² and hypot(a, b) are smooth, but a step inside each is not. Expanded step by step,
their series are NaN at the singular point, and near it lose a factor 1/u of accuracy per order.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nnft import _checks
from nnft.algebra.series.limits import (
    DenominatorZero,
    Elementwise,
    cancelled_quotient,
    cancelled_root,
    find_zero,
    shares_zero,
)
from nnft.tracing.program import Program, Step
from nnft.tracing.taylor.equalities import EQUAL, UNEQUAL
from nnft.tracing.taylor.rounding import agree

REWRITTEN = "rewritten"
"""The name of a step whose function is plain JAX, to be traced and expanded in its turn."""

_ELEMENTWISE = frozenset(
    """add asin asinh atan atanh cbrt convert_element_type copy cos cosh div erf erfc
    exp exp2 expm1 integer_pow log log1p logistic mul neg pow rewritten rsqrt sin sinh sqrt square
    sub tan tanh""".split()  # noqa: SIM905
)
_LINEAR = frozenset({"add", "convert_element_type", "copy", "div", "neg", "sub"})
_BESSEL_ORDERS = {"bessel_i0e": 0, "bessel_i1e": 1}
_BESSEL_REACH, _BESSEL_TERMS = 8, 32


def remove_singularities(program: Program, moving_arguments: Collection[int]) -> None:
    """Rewrite such steps in place. `moving_arguments` numbers the arguments that are series."""
    dataflow = _Dataflow(program, moving_arguments)
    steps = []
    for step in program.steps:
        replacement = None
        if step.name in _REWRITES and not dataflow.moving.isdisjoint(step.inputs):
            replacement = _REWRITES[step.name](dataflow, step)
        for new in replacement or ():
            dataflow.makers[new.outputs[0]] = new
        steps += replacement or [step]
    program.steps = steps


class _Fraction(NamedTuple):
    """N(u)/D(u), where N and D act on each entry of one value u, with the help of constants."""

    steps: tuple[Step, ...]
    variable: int
    constants: tuple[int, ...]
    numerator: int
    denominator: int

    def side(self, result: int, constants: Sequence[Array | None], u: Array) -> Any:
        """The numerator or the denominator; None if it needs a constant that is given as None."""
        values = {n: c for n, c in zip(self.constants, constants, strict=True) if c is not None}
        values[self.variable] = u
        needed = {result}
        for step in reversed(self.steps):
            if step.outputs[0] in needed:
                needed.update(step.inputs)
        for step in self.steps:
            if step.outputs[0] in needed and all(n in values for n in step.inputs):
                values[step.outputs[0]] = step.function(*(values[n] for n in step.inputs))[0]
        return values.get(result)

    def sides(self, constants: Sequence[Array | None]) -> tuple[Elementwise, Elementwise]:
        return (
            partial(self.side, self.numerator, constants),
            partial(self.side, self.denominator, constants),
        )


class _Dataflow:
    """Which step makes each value, and which values depend on the variable."""

    def __init__(self, program: Program, moving_arguments: Collection[int]) -> None:
        self.program, self.moving = program, set(moving_arguments)
        self.makers = {n: step for step in program.steps for n in step.outputs}
        self.originals = dict(self.makers)
        self.extremes = {(s.name, s.inputs) for s in program.steps if s.name in ("max", "min")}
        for step in program.steps:
            if not self.moving.isdisjoint(step.inputs):
                self.moving.update(step.outputs)

    def made_by(self, value: int, *names: str, original: bool = False) -> Step | None:
        """The step that makes the value, if it has such a name. `original` ignores rewriting."""
        step = (self.originals if original else self.makers).get(value)
        return step if step is not None and step.name in names else None

    def constant(self, value: int) -> Array | None:
        """The value, if it is known while tracing, and otherwise None."""
        if value in self.program.constants:
            known = self.program.constants[value]
            return None if _checks.is_traced(known) else known
        step = self.made_by(value, "broadcast_in_dim", *_ELEMENTWISE)
        if step is None:
            return None
        operands = [self.constant(n) for n in step.inputs]
        if any(operand is None for operand in operands):
            return None
        with jax.ensure_compile_time_eval():
            return step.function(*operands)[0]

    def unguarded(self, value: int) -> int:
        """x, for where(x == 0, 1, x). Any other value stands for itself."""
        choice = self.made_by(value, "select_n")
        test = choice and self.made_by(choice.inputs[0], EQUAL, UNEQUAL)
        if choice is None or test is None:
            return value
        general = choice.inputs[1 if test.name == EQUAL else 2]
        return general if general in test.inputs else value

    def fractions(self, top: int, bottom: int) -> Iterator[_Fraction]:
        """Walk back from two values, and give a fraction wherever their paths meet."""
        numerator, denominator = self.unguarded(top), self.unguarded(bottom)
        kind = self.program.types[bottom]
        frontier, constants = {numerator, denominator}, set[int]()
        steps: list[Step] = []
        while frontier and frontier <= self.moving and jnp.issubdtype(kind.dtype, jnp.floating):
            types = [self.program.types[n] for n in frontier]
            if any((own.shape, own.dtype) != (kind.shape, kind.dtype) for own in types):
                return
            latest = max(frontier)
            if len(frontier) == 1:
                in_order = tuple(reversed(steps))
                yield _Fraction(in_order, latest, tuple(constants), numerator, denominator)
            step = self.made_by(latest, *_ELEMENTWISE)
            if step is None:
                return
            step = step._replace(inputs=tuple(map(self.unguarded, step.inputs)))
            steps.append(step)
            frontier = (frontier - {latest}) | (self.moving & set(step.inputs))
            constants |= set(step.inputs) - self.moving

    def zero(self, fraction: _Fraction) -> DenominatorZero | None:
        """Where the denominator vanishes, if tracing can tell, unless that is surely a pole."""
        kind = self.program.types[fraction.variable]
        like = jax.ShapeDtypeStruct(kind.shape, kind.dtype)
        numerator, denominator = fraction.sides([self.constant(n) for n in fraction.constants])
        if jax.eval_shape(denominator, like) is None:
            return None
        zero = find_zero(denominator, like)
        if zero is None or jax.eval_shape(numerator, like) is None:
            return zero
        with jax.ensure_compile_time_eval():
            return zero if shares_zero(numerator, zero).any() else None

    def minuend(self, value: int) -> int:
        """a, for a − b: its size sets the rounding error. Any other value stands for itself."""
        difference = self.made_by(value, "sub")
        return value if difference is None else difference.inputs[0]

    def copied(self, step: Step) -> Step:
        """The step with an output of its own, for its replacement to fall back on."""
        self.program.types.append(self.program.types[step.outputs[0]])
        return step._replace(outputs=(len(self.program.types) - 1,))


def _rewritten(step: Step, function: Callable[..., Array], *inputs: int) -> Step:
    """A step with the same output, which is `function` of other inputs."""
    return Step(REWRITTEN, lambda *operands: [function(*operands)], {}, inputs, step.outputs)


def _quotient(dataflow: _Dataflow, step: Step) -> list[Step] | None:
    """Cancel a common zero. Where one may exist but cannot be located, check for lost digits."""
    fraction = next(dataflow.fractions(*step.inputs), None)
    zero = fraction and dataflow.zero(fraction)
    if fraction is None or zero is None:
        if not dataflow.made_by(step.inputs[1], "sub", "expm1", "log1p", "sin", "sinh", "tanh"):
            return None
        inputs = step.inputs + tuple(map(dataflow.minuend, step.inputs))
        return [Step("checked_div", lambda a, b, *_: [a / b], {}, inputs, step.outputs)]

    def quotient(top: Array, bottom: Array, u: Array, *constants: Array) -> Array:
        sides = fraction.sides(constants)
        cancelled, valid = cancelled_quotient(*sides, zero, u)
        for side, given in zip(sides, (top, bottom), strict=True):
            valid &= agree(side(u), given)  # they differ where a guard has replaced u
        return jnp.where(valid, cancelled, top / jnp.where(valid, 1, bottom))

    return [_rewritten(step, quotient, *step.inputs, fraction.variable, *fraction.constants)]


def _root(dataflow: _Dataflow, step: Step) -> list[Step] | None:
    """√(u⁴) or ∛(u³): take the whole power of u out of the root."""
    degree = 2 if step.name == "sqrt" else 3
    # The last of these is the radicand as a function of the earliest value.
    candidates = list(dataflow.fractions(step.inputs[0], step.inputs[0]))
    radicand = candidates[-1] if candidates else None
    if radicand is None or all(own.name in _LINEAR for own in radicand.steps):
        return None
    zero = dataflow.zero(radicand)
    if zero is None or zero.multiplicity % degree:
        return None
    plain = dataflow.copied(step)

    def root(far: Array, given: Array, u: Array, *constants: Array) -> Array:
        function = radicand.sides(constants)[0]
        near, valid = cancelled_root(function, degree, zero, u)
        return jnp.where(valid & agree(function(u), given), near, far)

    inputs = *plain.outputs, *step.inputs, radicand.variable, *radicand.constants
    return [plain, _rewritten(step, root, *inputs)]


def _squared_length(dataflow: _Dataflow, step: Step) -> list[Step] | None:
    """An even power of √a or of a complex |z|, which are not smooth at zero."""
    exponent = step.settings.get("y", 2)
    if step.name == "pow":
        known = dataflow.constant(step.inputs[1]) if step.inputs[1] not in dataflow.moving else None
        exponent = float(known) if known is not None and jnp.ndim(known) == 0 else 1
    length = dataflow.made_by(step.inputs[0], "sqrt", "abs", original=True)
    is_power = step.name != "mul" or step.inputs[0] == step.inputs[1]
    if length is None or not is_power or exponent % 2 or exponent <= 0:
        return None
    half = int(exponent) // 2
    if length.name == "sqrt":
        return [_rewritten(step, lambda a: a**half, *length.inputs)]
    if jnp.issubdtype(dataflow.program.types[length.inputs[0]].dtype, jnp.complexfloating):
        return [_rewritten(step, lambda z: (z.real**2 + z.imag**2) ** half, *length.inputs)]
    return None


def _ordered_pair(dataflow: _Dataflow, step: Step) -> list[Step] | None:
    """max(a, b) beside min(a, b), as in hypot: at a tie, one takes a and the other b.

    JAX would give both the mean slope, which loses a − b from every higher order.
    """
    if not {("max", step.inputs), ("min", step.inputs)} <= dataflow.extremes:
        return None
    if not jnp.issubdtype(dataflow.program.types[step.outputs[0]].dtype, jnp.floating):
        return None

    def extreme(a: Array, b: Array) -> Array:
        swapped = jnp.less(*lax.stop_gradient((a, b)))
        return jnp.where(swapped, b, a) if step.name == "max" else jnp.where(swapped, a, b)

    return [_rewritten(step, extreme, *step.inputs)]


def _bessel(dataflow: _Dataflow, step: Step) -> list[Step]:
    """Iₙ(x) = Σ (x/2)^(2k+n)/(k!(k + n)!) near zero, where JAX's derivative divides by x."""
    n, plain = _BESSEL_ORDERS[step.name], dataflow.copied(step)
    factors = [1 / (math.factorial(k) * math.factorial(k + n)) for k in range(_BESSEL_TERMS)]

    def scaled_bessel(far: Array, x: Array) -> Array:
        series = jnp.polyval(jnp.array(factors[::-1], x.dtype), x * x / 4) * (x / 2) ** n
        near = jnp.abs(lax.stop_gradient(x)) < _BESSEL_REACH
        return jnp.where(near, series * jnp.exp(-jnp.abs(x)), far)

    return [plain, _rewritten(step, scaled_bessel, *plain.outputs, *step.inputs)]


_REWRITES: dict[str, Callable[[_Dataflow, Step], list[Step] | None]] = {
    "div": _quotient,
    **dict.fromkeys(("sqrt", "cbrt"), _root),
    **dict.fromkeys(("integer_pow", "mul", "pow", "square"), _squared_length),
    **dict.fromkeys(("max", "min"), _ordered_pair),
    **dict.fromkeys(_BESSEL_ORDERS, _bessel),
}
