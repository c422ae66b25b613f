"""The steps of a function that call for care when it is expanded: jumps and poles."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from nnft import _checks
from nnft.tracing.program import Program, Step
from nnft.tracing.taylor.equalities import UNEQUAL
from nnft.tracing.taylor.rules import JUMPING, STEPS, Value

_HARMLESS_TESTS = frozenset({"ne", UNEQUAL, "is_finite"})
_SINGULAR = frozenset(
    {"cbrt", "digamma", "lgamma", "log", "log1p", "polygamma", "pow", "rsqrt", "sqrt", "tan"}
)


@dataclass
class Hazards:
    """What an expansion has passed that calls for care.

    Attributes:
        jumps: Whether a step, such as a comparison or rounding, may make the function jump.
        poles: Whether the coefficients of a step grow without bound near some value.
        hidden: Whether a `stop_gradient`, or a loop that runs to convergence, may hide a response.
        tied: Whether a comparison met a tie. Only this depends on the values.
    """

    jumps: bool = False
    poles: bool = False
    hidden: bool = False
    tied: Array | bool = False


def is_infinity(value: Array) -> bool:
    """A comparison with infinity guards against overflow, and is no jump."""
    return not _checks.is_traced(value) and np.ndim(value) == 0 and not np.isfinite(value)


def may_jump(step: Step, values: list[Array], inexact: list[bool]) -> bool:
    """Whether the step rounds or compares. `inexact` is false for its outputs that are discrete."""
    if step.name in JUMPING:
        return True
    if step.name == "custom_jvp_call":  # a staircase is one, whatever its derivative says
        inner = Program(step.settings["call_jaxpr"])
        if any(own.name in STEPS for own in inner.steps):
            return True
    discrete = step.name in STEPS or not all(inexact)
    return discrete and step.name not in _HARMLESS_TESTS and not any(map(is_infinity, values))


def has_pole(step: Step, operands: list[Value]) -> bool:
    """Whether the step's coefficients grow without bound near some value of its operand."""
    if step.name in ("div", "checked_div"):
        return isinstance(operands[1], list)
    if step.name == "integer_pow":
        return step.settings["y"] < 0
    return step.name in _SINGULAR
