"""Taylor-mode differentiation of any JAX function, through loops and custom derivatives.

The function's jaxpr is evaluated on truncated series. A value is either an array, which does not
depend on the variable, or the list of its coefficients. A loop carries the lists, so memory does
not grow with its length.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.algebra.elementary import derivatives
from nnft.algebra.series import one_variable as series
from nnft.algebra.series.one_variable import Terms
from nnft.errors import InputError, SlowSeriesWarning
from nnft.tracing.program import Jaxpr, Program, Step, scan_parts
from nnft.tracing.taylor.blind_spots import hides_dependence, leaves_a_tie, only_counts
from nnft.tracing.taylor.equalities import (
    EQUAL,
    UNEQUAL,
    mark_equalities,
    stay_equal,
    where_continuous,
)
from nnft.tracing.taylor.hazards import Hazards, has_pole, is_infinity, may_jump
from nnft.tracing.taylor.removable import REWRITTEN, remove_singularities
from nnft.tracing.taylor.rounding import (
    OTHER_SCALE,
    rounded_otherwise,
    unresolved_distance,
    where_repeatable,
)
from nnft.tracing.taylor.rules import (
    BY_DERIVATIVE,
    PIECEWISE_LINEAR,
    RULES,
    STEPS,
    Settings,
    Value,
    stackable,
    value_of,
)
from nnft.tracing.taylor.tanh_slopes import shorten_tanh_slopes

Outputs = Callable[..., list[Array]]
"""A function of arrays, with a list of results."""

Carried = Value | tuple[Array]
"""A value in a loop's state. A small series is stacked into one array, to be updated at once."""

LoopState = tuple[list[Carried], Array]
"""A loop's state, and whether it has met a tie."""


class Expansion(NamedTuple):
    """A function's series, and whether it passed one of the `blind_spots`."""

    terms: Terms
    doubtful: Array | bool


def taylor(function: Callable[[Array], Array], terms: Sequence[Array]) -> Expansion:
    """The coefficients of function(Σ terms[k]·tᵏ), to the order given. Both are single arrays.

    Removable singularities in one variable, such as that of sin(u)/u, are removed. A coefficient
    that does not exist, or that rounding has destroyed, is not finite.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft.tracing.taylor.expansion import taylor
        >>> line = list(jnp.array([0.0, 1.0, 0.0, 0.0]))
        >>> [round(float(term), 4) for term in taylor(jnp.exp, line).terms]
        [1.0, 1.0, 0.5, 0.1667]
    """
    hazards = Hazards()

    def expand(scale: float, unresolved: Array | None = None) -> Terms:
        interpreter = _TaylorInterpreter(len(terms), hazards, unresolved)
        scaled = [term * scale**k if k > 0 else term for k, term in enumerate(terms)]
        (found,) = interpreter.expand(lambda x: [function(x)], [scaled])
        return [term / scale**k if k > 0 else term for k, term in enumerate(found)]

    found = expand(1)
    doubtful = hazards.hidden | hazards.tied
    if len(terms) > 2 and hazards.poles:
        size, speed = (jnp.abs(term).max(initial=0) for term in terms[:2])
        again = expand(OTHER_SCALE, unresolved_distance(size, speed))
        found = where_repeatable(found, again, speed)
    return Expansion(found, doubtful)


def hazards_of(function: Callable[[Array], Array], x: ArrayLike) -> Hazards:
    """What an expansion would pass, as far as that can be told without running the function."""
    interpreter = _TaylorInterpreter(2, Hazards())
    jax.eval_shape(lambda x: interpreter.call(lambda x: [function(x)], [[x, x]]), x)
    return replace(interpreter.hazards, tied=False)


def _is_inexact(value: Array) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


class _TaylorInterpreter:
    """Runs programs on series of `length` terms, and notes the `hazards` on the way.

    Given the `unresolved_distance`, it repeats an expansion with other rounding.
    """

    def __init__(self, length: int, hazards: Hazards, unresolved: Array | None = None) -> None:
        self.length, self.hazards, self.unresolved = length, hazards, unresolved
        self.tested_equality = False
        self.in_rewritten_step = False

    def _with_length(self, length: int) -> "_TaylorInterpreter":
        other = _TaylorInterpreter(length, self.hazards, self.unresolved)
        other.in_rewritten_step = self.in_rewritten_step
        return other

    def as_series(self, value: Value) -> Terms:
        if isinstance(value, list):
            return value
        return [value] + [jnp.zeros_like(value)] * (self.length - 1)

    def expand(self, function: Outputs, operands: Sequence[Terms]) -> list[Terms]:
        """The series of a whole function, which must not jump where an equality holds."""
        found = [self.as_series(result) for result in self.call(function, operands)]
        if not self.tested_equality:
            return found
        return list(map(where_continuous, found, function(*map(value_of, operands))))

    def call(self, function: Outputs, operands: Sequence[Value]) -> list[Value]:
        values = [value_of(operand) for operand in operands]
        if self.length == 1:
            return [[result] for result in function(*values)]
        return self.evaluate(jax.make_jaxpr(function)(*values), operands)

    def evaluate(self, jaxpr: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        program = Program(jaxpr)
        known = program.constants | dict(enumerate(operands))
        shorten_tanh_slopes(program)
        mark_equalities(program)
        if not self.in_rewritten_step:  # whose derivatives could call for rewriting without end
            moving = [n for n, operand in enumerate(operands) if isinstance(operand, list)]
            remove_singularities(program, moving)
        for step in program.needed(program.results):
            results = self._apply(program, step, [known[n] for n in step.inputs])
            known.update(zip(step.outputs, results, strict=True))
        return [known[n] for n in program.results]

    def _apply(self, program: Program, step: Step, operands: list[Value]) -> Sequence[Value]:
        """The outputs of one step: as constants, by its own rule, or from its derivative."""
        name, values = step.name, [value_of(operand) for operand in operands]
        output_types = [program.types[n] for n in step.outputs]
        if not any(isinstance(operand, list) for operand in operands):
            return step.function(*values)
        if name == "stop_gradient":
            self.hazards.hidden |= not self.in_rewritten_step and hides_dependence(program, step)
            return step.function(*values)
        if name == REWRITTEN:
            inner = self._with_length(self.length)
            inner.in_rewritten_step = True
            return inner.call(step.function, operands)
        if name == "scan":
            input_types = [program.types[n] for n in step.inputs]
            fixed, carried, scanned = scan_parts(step.settings["jaxpr"], input_types, output_types)
            return self._scan(step.settings, operands[fixed], operands[carried], operands[scanned])
        if name == "while":
            return self._while(step.settings, operands)
        if name == "cond":
            return self._cond(step.settings, operands)

        inexact = [jnp.issubdtype(kind.dtype, jnp.inexact) for kind in output_types]
        if has_pole(step, operands):
            self.hazards.poles = True
            if self.unresolved is not None:
                operands = rounded_otherwise(step, operands, self.unresolved)
        self.hazards.jumps |= may_jump(step, values, inexact)
        if not self.in_rewritten_step:
            self.hazards.tied |= leaves_a_tie(step, operands)
        if name in (EQUAL, UNEQUAL) and not any(map(is_infinity, values)):
            self.tested_equality = True
            self.hazards.tied |= (values[0] == values[1]).any()  # they may part beyond the order
            equal = stay_equal(*map(self.as_series, operands))
            return [equal if name == EQUAL else ~equal]
        if name in STEPS or not any(inexact):
            return step.function(*values)
        if name in RULES:
            terms = RULES[name](lambda *arrays: step.function(*arrays)[0], step.settings, *operands)
            if terms is not None:
                return [terms]
        return self._from_derivative(step, operands, inexact)

    def _from_derivative(
        self, step: Step, operands: list[Value], inexact: list[bool]
    ) -> Sequence[Value]:
        """Expand a step with no rule of its own. Outputs that are not `inexact` stay constant."""
        name, values = step.name, [value_of(operand) for operand in operands]
        if name.startswith("custom_vjp"):
            raise InputError(
                "The function ends in a `custom_vjp`, which has no forward derivative. Give it a "
                "`custom_jvp`, or treat the whole function as a black box."
            )
        moving = [operand for operand in operands if isinstance(operand, list)]

        def inexact_outputs(*arrays: Array) -> list[Array]:
            given = iter(arrays)
            found = step.function(*(next(given) if isinstance(o, list) else o for o in operands))
            return list(compress(found, inexact))

        if name in PIECEWISE_LINEAR and not (name == "abs" and jnp.iscomplexobj(values[0])):
            expanded = _by_linearity(inexact_outputs, moving)
        elif name in BY_DERIVATIVE or name == "abs" or self.length == 2:
            expanded = self._by_integration(inexact_outputs, moving)
        else:
            _checks.warn(
                f"`{name}` has no Taylor rule, so it is expanded by nested jvp, whose cost grows "
                "exponentially with the order. The result is exact.",
                SlowSeriesWarning,
            )
            self.hazards.poles = True
            expanded = _by_nested_jvp(inexact_outputs, moving)
        if all(inexact):
            return expanded
        outputs = zip(step.function(*values), inexact, strict=True)
        return [expanded.pop(0) if varies else constant for constant, varies in outputs]

    def _by_integration(self, function: Outputs, moving: list[Terms]) -> list[Terms]:
        """f(a) = f(a_0) + ∫ f′(a)·da/dt dt, with JAX's rule for f′ expanded to one order less."""

        def rate(*arrays: Array) -> list[Array]:
            return jax.jvp(function, arrays[: len(moving)], arrays[len(moving) :])[1]

        lower = self._with_length(self.length - 1)
        rates = lower.expand(rate, [*(a[:-1] for a in moving), *map(series.derivative, moving)])
        values = function(*(a[0] for a in moving))
        return [series.integral(v, r) for v, r in zip(values, rates, strict=True)]

    def _uniform(self, values: Sequence[Value]) -> list[Value]:
        """Every floating-point value as a series, since loops and branches must keep one form."""
        return [self.as_series(v) if _is_inexact(value_of(v)) else v for v in values]

    def _packed(self, state: Sequence[Value]) -> list[Carried]:
        return [
            (jnp.stack(v),) if isinstance(v, list) and stackable(v[0], len(v)) else v
            for v in self._uniform(state)
        ]

    def _nested(
        self, jaxpr: Jaxpr, operands: Sequence[Value], tied: Array | bool
    ) -> tuple[list[Value], Array]:
        """Evaluate the body of a loop or branch. Its ties can only leave it as a result."""
        outer, self.hazards.tied = self.hazards.tied, tied
        found = self.evaluate(jaxpr, operands)
        inner, self.hazards.tied = self.hazards.tied, outer
        return found, jnp.asarray(inner)

    def _scan(
        self, settings: Settings, fixed: list[Value], start: list[Value], items: list[Value]
    ) -> list[Value]:
        def step(loop: LoopState, item: list[Value]) -> tuple[LoopState, list[Value]]:
            state, tied = loop
            found, tied = self._nested(settings["jaxpr"], [*fixed, *_unpacked(state), *item], tied)
            return (self._packed(found[: len(state)]), tied), found[len(state) :]

        first = self._packed(start), jnp.asarray(self.hazards.tied)
        (state, self.hazards.tied), stacked = lax.scan(
            step, first, items, settings["length"], settings["reverse"]
        )
        return [*_unpacked(state), *stacked]

    def _while(self, settings: Settings, operands: list[Value]) -> list[Value]:
        body_start = settings["cond_nconsts"]
        state_start = body_start + settings["body_nconsts"]
        for_test, for_body = operands[:body_start], operands[body_start:state_start]
        self.hazards.hidden |= not only_counts(settings["cond_jaxpr"])

        def running(loop: LoopState) -> Value:
            state, tied = loop
            return self._nested(settings["cond_jaxpr"], [*for_test, *_unpacked(state)], tied)[0][0]

        def step(loop: LoopState) -> LoopState:
            state, tied = loop
            found, tied = self._nested(settings["body_jaxpr"], [*for_body, *_unpacked(state)], tied)
            return self._packed(found), tied

        first = self._packed(operands[state_start:]), jnp.asarray(self.hazards.tied)
        state, self.hazards.tied = lax.while_loop(running, step, first)
        return _unpacked(state)

    def _cond(self, settings: Settings, operands: list[Value]) -> list[Value]:
        index, *arguments = operands

        def run(branch: Jaxpr) -> tuple[list[Value], Array]:
            found, tied = self._nested(branch, arguments, self.hazards.tied)
            return self._uniform(found), tied

        branches = [partial(run, branch) for branch in settings["branches"]]
        found, self.hazards.tied = lax.switch(index, branches)
        return found


def _unpacked(state: Sequence[Carried]) -> list[Value]:
    return [list(value[0]) if isinstance(value, tuple) else value for value in state]


def _by_linearity(function: Outputs, moving: list[Terms]) -> list[Terms]:
    """Between its kinks, f(a) has the terms f(a_0) and f′(a_0)·a_k."""
    first, *rest = zip(*moving, strict=True)
    values, push = jax.linearize(function, *first)
    return [list(terms) for terms in zip(values, *(push(*terms) for terms in rest), strict=True)]


def _by_nested_jvp(function: Outputs, moving: list[Terms]) -> list[Terms]:
    """c_k = (1/k!)·dᵏf(a(t))/dtᵏ at t = 0."""

    def on_curve(t: Array) -> list[Array]:
        return function(*(series.total(c * t**k for k, c in enumerate(a)) for a in moving))

    # On the curve, a later term that is not finite would spoil the value too, as 0·∞.
    values = function(*(a[0] for a in moving))
    _, *later = derivatives(on_curve, jnp.asarray(0.0), len(moving[0]) - 1)
    by_output = zip(values, *later, strict=True)
    return [[d / float(math.factorial(k)) for k, d in enumerate(found)] for found in by_output]
