"""Tests for equality on series, such as the guard in where(u == 0, 1, sin(u)/u).

Two series that meet at t = 0 alone count as unequal. What is expanded is then the function beside
that point, however the test steers it: by a selection, a branch, a loop or a mask. That is the
function's own series if the two agree at t = 0, and otherwise it has none.
"""

import jax.numpy as jnp
from jax import Array

from nnft.algebra.series.one_variable import Terms
from nnft.tracing.program import Program, Step

EQUAL, UNEQUAL = "equal_series", "unequal_series"
"""The names of the steps that compare whole series."""

_EXTREMES = frozenset({"max", "min", "reduce_max", "reduce_min"})
_RESHAPING = frozenset({"broadcast_in_dim", "convert_element_type", "reshape"})


def mark_equalities(program: Program) -> None:
    """Rename the tests for equality in place, but for two kinds that ask about values alone.

    x ≠ x asks for NaN. JAX's derivative rules ask for the side of a kink, either by x = max(x, y),
    or by x > y and then x = y, which only choose between the constant slopes of that maximum.
    """
    makers = {n: step for step in program.steps for n in step.outputs}

    def origin(value: int) -> int | None:
        """The value before any change of shape or type. All constants count as one, None."""
        while value in makers and makers[value].name in _RESHAPING:
            value = makers[value].inputs[0]
        return None if value in program.constants else value

    def is_extreme_of(extreme: int, candidate: int) -> bool:
        source = origin(extreme)
        if source not in makers or makers[source].name not in _EXTREMES:
            return False
        return origin(candidate) in map(origin, makers[source].inputs)

    def operands(step: Step) -> frozenset[int | None]:
        return frozenset(map(origin, step.inputs))

    extremes = {operands(step) for step in program.steps if step.name in _EXTREMES}

    def is_tie(before: Step, test: Step) -> bool:
        if before.name != "gt" or operands(before) != operands(test):
            return False
        readers = (step for step in program.steps if test.outputs[0] in step.inputs)
        return operands(test) in extremes and all(
            step.name == "select_n" and all(origin(case) is None for case in step.inputs[1:])
            for step in readers
        )

    for index, step in enumerate(program.steps):
        if step.name in ("eq", "ne"):
            a, b = step.inputs
            at_kink = is_extreme_of(a, b) or is_extreme_of(b, a)
            if not (a == b or at_kink or is_tie(program.steps[index - 1], step)):
                program.steps[index] = step._replace(name=EQUAL if step.name == "eq" else UNEQUAL)


def stay_equal(a: Terms, b: Terms) -> Array:
    """Where two series have the same value and, up to rounding, the same later terms."""
    rounding = 64 * float(jnp.finfo(a[0].dtype).eps)
    later = [jnp.isclose(x, y, rounding, 0) for x, y in zip(a[1:], b[1:], strict=True)]
    return (a[0] == b[0]) & (jnp.stack(later).all(0) | jnp.isinf(a[0]))


def where_continuous(beside: Terms, value: Array) -> Terms:
    """The series of a function with this value at t = 0, from its series beside that point."""
    sizes = jnp.abs(jnp.stack(beside[:2]))
    size = sizes.max(initial=0, where=jnp.isfinite(sizes))
    meets = jnp.abs(beside[0] - value) <= jnp.finfo(value.dtype).eps ** 0.4 * size
    return [value, *(jnp.where(meets, term, jnp.nan) for term in beside[1:])]
