"""Taylor-mode differentiation of any JAX function, through loops and custom derivatives.

The function's jaxpr is evaluated on truncated series. A value is either an array, which does not
depend on the variable, or the list of its coefficients. A loop carries the lists, so memory does
not grow with its length.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.algebra.elementary import derivatives
from nnft.algebra.series import one_variable as series
from nnft.algebra.series.one_variable import Terms
from nnft.errors import InputError, SlowSeriesWarning
from nnft.tracing.program import Jaxpr, Program, Step, scan_parts
from nnft.tracing.taylor.equalities import (
    EQUAL,
    UNEQUAL,
    mark_equalities,
    stay_equal,
    where_continuous,
)
from nnft.tracing.taylor.removable import REWRITTEN, remove_singularities
from nnft.tracing.taylor.rounding import OTHER_SCALE, rounded_otherwise, where_repeatable
from nnft.tracing.taylor.rules import (
    BY_DERIVATIVE,
    JUMPING,
    PIECEWISE_LINEAR,
    RULES,
    STEPS,
    Settings,
    Value,
    stackable,
    value_of,
)
from nnft.tracing.taylor.tanh_slopes import shorten_tanh_slopes

_HARMLESS_TESTS = frozenset({"ne", UNEQUAL, "is_finite"})
_SINGULAR = frozenset(
    {"cbrt", "digamma", "lgamma", "log", "log1p", "polygamma", "pow", "rsqrt", "sqrt", "tan"}
)

Outputs = Callable[..., list[Array]]
"""A function of arrays, with a list of results."""

Carried = Value | tuple[Array]
"""A value in a loop's state. A small series is stacked into one array, to be updated at once."""


def taylor(function: Callable[[Array], Array], terms: Sequence[Array]) -> Terms:
    """The coefficients of function(Σ terms[k]·tᵏ), to the order given. Both are single arrays.

    Removable singularities in one variable, such as that of sin(u)/u, are removed. A coefficient
    that does not exist, or that rounding has destroyed, is not finite.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft.tracing.taylor.expansion import taylor
        >>> line = list(jnp.array([0.0, 1.0, 0.0, 0.0]))
        >>> [round(float(term), 4) for term in taylor(jnp.exp, line)]
        [1.0, 1.0, 0.5, 0.1667]
    """
    hazards = _Hazards(set(), set())

    def expand(scale: float) -> Terms:
        interpreter = _TaylorInterpreter(len(terms), hazards, repeating=scale != 1)
        scaled = [term * scale**k if k > 0 else term for k, term in enumerate(terms)]
        (found,) = interpreter.expand(lambda x: [function(x)], [scaled])
        return [term / scale**k if k > 0 else term for k, term in enumerate(found)]

    found = expand(1)
    if len(terms) < 3 or not hazards.poles:
        return found
    return where_repeatable(found, expand(OTHER_SCALE), jnp.abs(terms[1]).max(initial=0))


def discontinuities(function: Callable[[Array], Array], x: ArrayLike) -> set[str]:
    """The primitives, such as comparisons and rounding, at which `function` may jump."""
    interpreter = _TaylorInterpreter(2, _Hazards(set(), set()))
    jax.eval_shape(lambda x: interpreter.call(lambda x: [function(x)], [[x, x]]), x)
    return interpreter.hazards.jumps


def _is_inexact(value: Array) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def _is_infinity(value: Array) -> bool:
    """A comparison with infinity guards against overflow, and is no jump."""
    return not _checks.is_traced(value) and np.ndim(value) == 0 and not np.isfinite(value)


def _may_jump(step: Step, values: list[Array], inexact: list[bool]) -> bool:
    """Whether the step rounds or compares. `inexact` is false for its outputs that are discrete."""
    if step.name in JUMPING:
        return True
    if step.name == "custom_jvp_call":  # a staircase is one, whatever its derivative says
        inner = Program(step.settings["call_jaxpr"])
        if any(own.name in STEPS for own in inner.steps):
            return True
    discrete = step.name in STEPS or not all(inexact)
    return discrete and step.name not in _HARMLESS_TESTS and not any(map(_is_infinity, values))


def _has_pole(step: Step, operands: list[Value]) -> bool:
    """Whether the step's coefficients grow without bound near some value of its operand."""
    if step.name in ("div", "checked_div"):
        return isinstance(operands[1], list)
    if step.name == "integer_pow":
        return step.settings["y"] < 0
    return step.name in _SINGULAR


class _Hazards(NamedTuple):
    """The names of the primitives that an expansion has passed, and that call for care."""

    jumps: set[str]
    poles: set[str]


class _TaylorInterpreter:
    """Runs programs on series of `length` terms, and notes the `hazards` on the way."""

    def __init__(self, length: int, hazards: _Hazards, repeating: bool = False) -> None:
        self.length, self.hazards, self.repeating = length, hazards, repeating
        self.tested_equality = False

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
        remove_singularities(program, [n for n, o in enumerate(operands) if isinstance(o, list)])
        for step in program.needed(program.results):
            results = self._apply(program, step, [known[n] for n in step.inputs])
            known.update(zip(step.outputs, results, strict=True))
        return [known[n] for n in program.results]

    def _apply(self, program: Program, step: Step, operands: list[Value]) -> Sequence[Value]:
        """The outputs of one step: as constants, by its own rule, or from its derivative."""
        name, values = step.name, [value_of(operand) for operand in operands]
        output_types = [program.types[n] for n in step.outputs]
        if name == "stop_gradient" or not any(isinstance(operand, list) for operand in operands):
            return step.function(*values)
        if name == REWRITTEN:
            return self.call(step.function, operands)
        if name == "scan":
            input_types = [program.types[n] for n in step.inputs]
            fixed, carried, scanned = scan_parts(step.settings["jaxpr"], input_types, output_types)
            return self._scan(step.settings, operands[fixed], operands[carried], operands[scanned])
        if name == "while":
            return self._while(step.settings, operands)
        if name == "cond":
            return self._cond(step.settings, operands)

        inexact = [jnp.issubdtype(kind.dtype, jnp.inexact) for kind in output_types]
        if _has_pole(step, operands):
            self.hazards.poles.add(name)
            if self.repeating:
                operands = rounded_otherwise(operands, step.outputs[0])
        if _may_jump(step, values, inexact):
            self.hazards.jumps.add(name)
        if name in (EQUAL, UNEQUAL) and not any(map(_is_infinity, values)):
            self.tested_equality = True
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
            self.hazards.poles.add(name)
            expanded = _by_nested_jvp(inexact_outputs, moving)
        if all(inexact):
            return expanded
        outputs = zip(step.function(*values), inexact, strict=True)
        return [expanded.pop(0) if varies else constant for constant, varies in outputs]

    def _by_integration(self, function: Outputs, moving: list[Terms]) -> list[Terms]:
        """f(a) = f(a_0) + ∫ f′(a)·da/dt dt, with JAX's rule for f′ expanded to one order less."""

        def rate(*arrays: Array) -> list[Array]:
            return jax.jvp(function, arrays[: len(moving)], arrays[len(moving) :])[1]

        lower = _TaylorInterpreter(self.length - 1, self.hazards, self.repeating)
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

    def _scan(
        self, settings: Settings, fixed: list[Value], start: list[Value], items: list[Value]
    ) -> list[Value]:
        def step(state: list[Carried], item: list[Value]) -> tuple[list[Carried], list[Value]]:
            found = self.evaluate(settings["jaxpr"], [*fixed, *_unpacked(state), *item])
            return self._packed(found[: len(state)]), found[len(state) :]

        state, stacked = lax.scan(
            step, self._packed(start), items, settings["length"], settings["reverse"]
        )
        return [*_unpacked(state), *stacked]

    def _while(self, settings: Settings, operands: list[Value]) -> list[Value]:
        body_start = settings["cond_nconsts"]
        state_start = body_start + settings["body_nconsts"]
        for_test, for_body = operands[:body_start], operands[body_start:state_start]

        def running(state: list[Carried]) -> Value:
            return self.evaluate(settings["cond_jaxpr"], [*for_test, *_unpacked(state)])[0]

        def step(state: list[Carried]) -> list[Carried]:
            found = self.evaluate(settings["body_jaxpr"], [*for_body, *_unpacked(state)])
            return self._packed(found)

        return _unpacked(lax.while_loop(running, step, self._packed(operands[state_start:])))

    def _cond(self, settings: Settings, operands: list[Value]) -> list[Value]:
        index, *arguments = operands

        def run(branch: Jaxpr) -> list[Value]:
            return self._uniform(self.evaluate(branch, arguments))

        return lax.switch(index, [partial(run, branch) for branch in settings["branches"]])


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
