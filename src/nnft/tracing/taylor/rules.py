"""How a truncated series passes through each of JAX's arithmetic primitives."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft.algebra.series import one_variable as series
from nnft.algebra.series.one_variable import Terms
from nnft.tracing.taylor.rounding import unless_cancelled

Value = Array | Terms
"""An array that does not depend on the variable, or else the list of its coefficients."""

Settings = Mapping[str, Any]
"""A primitive's parameters."""

Bind = Callable[..., Array]
"""A primitive with its settings, as a function of arrays."""

Rule = Callable[..., Value | None]
"""From a `Bind`, its `Settings` and its operands to their series. None leaves it to a fallback."""

# Linear between their kinks, so that their first derivative carries every order.
PIECEWISE_LINEAR = frozenset(
    """abs add add_any broadcast_in_dim clamp concatenate conj complex convert_element_type copy
    copy_p cummax cummin cumsum device_put dynamic_slice dynamic_update_slice fft gather imag max
    min name neg optimization_barrier pad real reduce_max reduce_min reduce_precision reduce_sum
    reduce_window_max reduce_window_min reduce_window_sum rem reshape reshard rev scatter
    scatter-add scatter-max scatter-min scatter-sub scatter_add select_and_gather_add
    select_and_scatter_add select_n sharding_constraint slice sort split squeeze stack sub tile
    top_k transpose unstack""".split()  # noqa: SIM905
)
# Their derivatives are simple enough to expand in turn, and to integrate.
BY_DERIVATIVE = frozenset(
    """acos acosh asin asinh atan atan2 atanh cbrt cumlogsumexp cumprod custom_jvp_call digamma erf
    erf_inv erfc exp2 lgamma log log1p log2 polygamma polynomial pow reduce_prod
    tan""".split()  # noqa: SIM905
)
STEPS = frozenset({"ceil", "floor", "round", "sign"})
# They jump with no comparison to show it. The last two are the derivatives of max pooling.
JUMPING = frozenset({"rem", "select_and_gather_add", "select_and_scatter_add"})


def value_of(operand: Value) -> Array:
    """The value at t = 0."""
    return operand[0] if isinstance(operand, list) else operand


def stackable(term: Array, length: int) -> bool:
    """Whether a series is so long and its terms so small that one array is faster than a list."""
    return length > 3 and np.size(term) <= 4096


def _bilinear(bind: Bind, _: Settings, a: Value, b: Value) -> Terms:
    if not isinstance(b, list):
        return [bind(term, b) for term in a]
    if not isinstance(a, list):
        return [bind(a, term) for term in b]
    return series.product(a, b, bind)


def _contraction(bind: Bind, params: Settings, a: Value, b: Value) -> Terms:
    """Small matrix products cost more to start than to do, so all orders go in one."""
    length = max(len(side) for side in (a, b) if isinstance(side, list))
    (contracted_axes, _), _ = params["dimension_numbers"]
    outer = not contracted_axes  # it becomes a plain product, and fuses
    if outer or not (stackable(value_of(a), length) and stackable(value_of(b), length)):
        return _bilinear(bind, params, a, b)
    if not isinstance(a, list):
        return list(jax.vmap(bind, (None, 0))(a, jnp.stack(b)))
    if not isinstance(b, list):
        return list(jax.vmap(bind, (0, None))(jnp.stack(a), b))
    pairs = jax.vmap(jax.vmap(bind, (None, 0)), (0, None))(jnp.stack(a), jnp.stack(b))
    return series.product(range(length), range(length), lambda j, k: pairs[j, k])


def _multiply(bind: Bind, params: Settings, a: Value, b: Value) -> Terms:
    return series.square(a) if a is b and isinstance(a, list) else _bilinear(bind, params, a, b)


def _divide(bind: Bind, _: Settings, a: Value, b: Value) -> Terms:
    if not isinstance(b, list):
        return [bind(term, b) for term in a]
    return series.quotient(a if isinstance(a, list) else [a, *[0.0] * (len(b) - 1)], b)


def _checked_divide(
    _: Bind, params: Settings, a: Value, b: Value, size_a: Value, size_b: Value
) -> Terms:
    """a/b, where each side is a difference of numbers of the given size."""
    quotient = _divide(jnp.divide, params, a, b)
    if not isinstance(b, list):
        return quotient
    return unless_cancelled(quotient, b, value_of(size_a), value_of(size_b))


def _extreme(bind: Bind, _: Settings, a: Value, b: Value) -> Terms | None:
    """max or min: the terms of the side that wins, or at a tie their mean, as in JAX.

    A finite side that loses need not be smooth, as ‖v‖ is not in max(1, ‖v‖) at v = 0. An infinite
    one may win beside the pole. A norm's first term is finite, so there JAX's faster rule serves.
    """
    if len(a if isinstance(a, list) else b) == 2:
        return None
    value = bind(value_of(a), value_of(b))
    share = jnp.where(value_of(a) == value_of(b), 0.5, 1).astype(value.dtype)

    def contribution(side: Terms) -> Terms:
        wins = side[0] == value
        matters = wins | ~jnp.isfinite(side[0])
        return [jnp.where(matters, jnp.where(wins, share, 0) * term, 0) for term in side[1:]]

    parts = [contribution(side) for side in (a, b) if isinstance(side, list)]
    return [value, *map(series.total, zip(*parts, strict=True))]


def _whole_power(a: Terms, exponent: int) -> Terms:
    if exponent > 0:
        return series.whole_power(a, exponent)
    one = [jnp.ones_like(a[0]), *map(jnp.zeros_like, a[1:])]
    return series.quotient(one, series.whole_power(a, -exponent)) if exponent else one


def _power(bind: Bind, _: Settings, a: Value, exponent: Value) -> Terms | None:
    if isinstance(exponent, list) or not isinstance(a, list):
        return None
    if not isinstance(exponent, jax.core.Tracer) and np.ndim(exponent) == 0:
        number = float(np.asarray(exponent))
        if number.is_integer():
            return _whole_power(a, int(number))
    return series.power_through_zero(a, exponent, bind(a[0], exponent))


def _exponential_less_one(bind: Bind, _: Settings, a: Terms) -> Terms:
    return [bind(a[0]), *series.exponential(a, jnp.exp(a[0]))[1:]]


def _tanh_slope(bind: Bind, params: Settings, g: Value, t: Value) -> Terms:
    if not isinstance(t, list):
        return _bilinear(bind, params, g, t)
    return _bilinear(jnp.multiply, params, g, series.tanh_slope(t))


def _recurrence(function: Callable[[Terms, Array], Terms]) -> Rule:
    return lambda bind, _, a: function(a, bind(a[0]))


RULES: dict[str, Rule] = {
    "mul": _multiply,
    "dot_general": _contraction,
    "conv_general_dilated": _bilinear,
    "div": _divide,
    "checked_div": _checked_divide,
    "max": _extreme,
    "min": _extreme,
    "square": lambda bind, _, a: series.square(a),
    "integer_pow": lambda bind, params, a: _whole_power(a, params["y"]),
    "pow": _power,
    "sqrt": _recurrence(series.root),
    "rsqrt": lambda bind, _, a: series.power(a, -0.5, bind(a[0])),
    "exp": _recurrence(series.exponential),
    "expm1": _exponential_less_one,
    "tanh": _recurrence(series.tanh),
    "one_minus_square": lambda bind, _, a: [bind(a[0]), *series.tanh_slope(a)[1:]],
    "tanh_slope": _tanh_slope,
    "logistic": _recurrence(series.logistic),
    "sin": lambda bind, _, a: series.sine_and_cosine(a)[0],
    "cos": lambda bind, _, a: series.sine_and_cosine(a)[1],
    "sinh": lambda bind, _, a: series.sine_and_cosine(a, hyperbolic=True)[0],
    "cosh": lambda bind, _, a: series.sine_and_cosine(a, hyperbolic=True)[1],
}
