"""Steps at which a series that follows JAX's derivative rules may not be that of the function.

- At a tie, each of max(u, 0), |u| and u > 0 picks a side by a rule of its own. A smooth function
  that is built from several can get the series of neither side.
- A `stop_gradient` hides a dependence.
- A loop that runs until its values converge can stop before their derivatives have.
"""

from itertools import zip_longest

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import PyTree

from nnft.tracing.program import Jaxpr, Program, Step
from nnft.tracing.taylor.rules import Value, value_of

_COMPARING_TWO = frozenset({"ge", "gt", "le", "lt", "max", "min"})
_COMPARING_WITH_ZERO = frozenset({"abs", "sign"})
_HELD = "nnft_held"


def held(tree: PyTree) -> PyTree:
    """`stop_gradient`, for values whose motion is known not to change the function's series."""
    return lax.stop_gradient(checkpoint_name(tree, _HELD))


def hides_dependence(program: Program, stop: Step) -> bool:
    """Whether a `stop_gradient` may matter. That on softmax's shift, a maximum, does not."""
    passing = {"broadcast_in_dim", "convert_element_type", "reshape", "select_n"}
    value = stop.inputs[0]
    for step in reversed(program.needed([value])):
        if value in step.outputs:
            if step.name not in passing:
                return step.name not in ("max", "reduce_max") and step.settings.get("name") != _HELD
            value = step.inputs[-1]
    return True


def only_counts(condition: Jaxpr) -> bool:
    """Whether a loop's condition is that of `fori_loop`, one comparison of integers."""
    program = Program(condition)
    compared = [program.types[n].dtype for step in program.steps for n in step.inputs]
    return len(program.steps) == 1 and all(jnp.issubdtype(kind, jnp.integer) for kind in compared)


def leaves_a_tie(step: Step, operands: list[Value]) -> Array | bool:
    """Whether the step compares values that are equal at t = 0, and then part."""
    is_cast = step.name == "convert_element_type" and step.settings["new_dtype"] == np.bool_
    if step.name in _COMPARING_WITH_ZERO or is_cast:
        operands = [*operands, jnp.zeros_like(value_of(operands[0]))]
    elif step.name not in _COMPARING_TWO:
        return False
    a, b = (side if isinstance(side, list) else [side] for side in operands)
    parting = jnp.zeros((), bool)
    for first, second in zip_longest(a[1:], b[1:], fillvalue=0):
        parting |= first != second
    # On a CPU, a maximum of numbers is faster than `any`.
    return ((a[0] == b[0]) & parting).astype(jnp.float32).max(initial=0) > 0
