"""Two tests for Taylor coefficients that rounding has destroyed, and which then become NaN.

Near a zero of a denominator, an error grows by a factor 1/u with each order. Neither test finds
what the other does:

- The error may be in a value, as in (eᵃ − eᵇ)/(a − b). Every expansion about that point shares it,
  so it is bounded, within the quotient. That takes one pass, and so serves first derivatives too.
- It may arise between steps that are each accurate, as in coth u − 1/u or sin u·(1/u). No one step
  can see that, so the whole expansion is repeated with other rounding. That also exposes a root or
  a denominator of mere rounding error, such as Adam's √v where the gradient should be zero.
"""

import jax.numpy as jnp
from jax import Array, lax

from nnft.algebra.series.one_variable import Terms, total
from nnft.tracing.program import Step

OTHER_SCALE = 1.0471975511965976
"""The unit of t in a repeated expansion: any number near 1 whose products need rounding."""

_LARGEST_RELATIVE_ERROR = 1e-4
_UNRESOLVED_UNITS = 512  # in the last place of the function's argument
_OPERAND_SINGULAR_AT_ZERO = {
    **dict.fromkeys(("cbrt", "integer_pow", "log", "pow", "rsqrt", "sqrt"), 0),
    **dict.fromkeys(("checked_div", "div"), 1),
}


def agree(first: Array, second: Array) -> Array:
    """Where two values differ by rounding alone."""
    tolerance = 64 * float(jnp.finfo(first.dtype).eps)
    return jnp.isclose(*lax.stop_gradient((first, second)), tolerance, tolerance)


def unless_cancelled(q: Terms, b: Terms, size_a: Array, size_b: Array) -> Terms:
    """The terms of q = a/b, where a and b are differences of numbers of these sizes.

    The error e_0 = ε·(size_a + size_b·|q_0|)/|b_0| passes through the recurrence of the quotient,
    as e_k = Σ_{j≥1} |b_j|·e_{k−j}/|b_0|. The true terms grow as fast at a pole, but not at a zero
    that the numerator shares.
    """
    largest, kept = jnp.abs(q[0]), [q[0]]
    eps = jnp.finfo(b[0].dtype).eps
    errors = [eps * (jnp.abs(size_a) + jnp.abs(size_b) * largest) / jnp.abs(b[0])]
    for k in range(1, len(q)):
        errors.append(total(jnp.abs(b[j]) * errors[k - j] for j in range(1, k + 1)) / jnp.abs(b[0]))
        largest = jnp.maximum(largest, jnp.abs(q[k]))
        kept.append(jnp.where(errors[k] > _LARGEST_RELATIVE_ERROR * largest, jnp.nan, q[k]))
    return kept


def unresolved_distance(size: Array, speed: Array) -> Array:
    """The change in t that moves an argument of this size and speed as far as rounding can."""
    return _UNRESOLVED_UNITS * jnp.finfo(size.dtype).eps * jnp.where(size > 0, size / speed, 1)


def rounded_otherwise(
    step: Step, operands: list[Terms | Array], unresolved: Array
) -> list[Terms | Array]:
    """The operands of a step with a pole, whose values move by a few units in the last place.

    Another scale alone repeats an error in a value, as in (1 + u)^(1/u), and a cancellation to the
    last bit. The shift depends on the step's number, so that two poles do not move together. A
    value that is singular within the `unresolved` distance has no digit to trust, and is doubled.
    """

    def moved(place: int, terms: Terms) -> Terms:
        value, units = terms[0], 1 + (step.outputs[0] + 8 * place) % 17
        if place == _OPERAND_SINGULAR_AT_ZERO.get(step.name):
            change = sum(jnp.abs(term) * unresolved**k for k, term in enumerate(terms[1:3], 1))
            value = jnp.where(jnp.abs(value) < change, 2 * value, value)
        return [value * (1 + units * jnp.finfo(value.dtype).eps), *terms[1:]]

    return [
        moved(place, operand) if isinstance(operand, list) else operand
        for place, operand in enumerate(operands)
    ]


def where_repeatable(found: Terms, again: Terms, speed: Array) -> Terms:
    """The terms on which two expansions that differ only in their rounding agree.

    A term is judged by its own size, or that of an earlier one times powers of the argument's
    `speed`, so that one that vanishes by symmetry passes. A leading one that cancels, as in
    ln(1 + u) − u, has only later ones to go by: it passes if it is within rounding of zero.
    """
    eps = jnp.finfo(found[0].dtype).eps
    sure = jnp.zeros((), found[0].dtype)  # the first term that repeats, for a unit speed
    for k in reversed(range(1, len(found))):
        repeats = jnp.abs(found[k] - again[k]) < eps**0.4 * jnp.abs(found[k])
        own = jnp.abs(found[k]).max(initial=0, where=repeats) / speed**k
        sure = jnp.where(own > 0, own, sure)
    kept, size = found[:1], jnp.abs(found[0]).max(initial=0)
    for k, (first, second) in enumerate(zip(found[1:], again[1:], strict=True), 1):
        size = jnp.maximum(size * speed, jnp.abs(first).max(initial=0))
        lost = jnp.abs(first - second) > eps**0.4 * size
        lost &= jnp.maximum(jnp.abs(first), jnp.abs(second)) > 64 * eps * sure * speed**k
        kept.append(jnp.where(lost | jnp.isnan(second), jnp.nan, first))
    return kept
