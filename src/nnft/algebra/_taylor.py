"""Taylor-mode differentiation of any JAX function, through loops and custom derivatives.

The function's jaxpr is evaluated on truncated series. A value is either an array, which does not
depend on the variable, or the list of its coefficients. A loop carries the lists, so memory does
not grow with its length.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from nnft import _checks
from nnft.algebra import _series as series
from nnft.algebra._series import Terms
from nnft.algebra._series_rules import BY_DERIVATIVE, PIECEWISE_LINEAR, RULES, STEPS, value_of
from nnft.errors import InputError, NnftWarning

_CALLS = frozenset({"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"})
_HARMLESS_TESTS = frozenset({"ne", "is_finite"})


class SlowSeriesWarning(NnftWarning):
    """A primitive has no Taylor rule, so its cost grows exponentially with the order."""


def taylor(function: Callable[[Any], Any], terms: Sequence[Any]) -> Terms:
    """The coefficients of function(Σ terms[k]·tᵏ), to the order given. Both are single arrays."""
    expansion = _Expansion(len(terms), set())
    return expansion.filled(expansion.call(lambda x: [function(x)], [list(terms)])[0])


def discontinuities(function: Callable[[Any], Any], x: Any) -> set[str]:
    """The primitives, such as comparisons and rounding, at which `function` may jump."""
    expansion = _Expansion(2, set())
    jax.eval_shape(lambda x: expansion.call(lambda x: [function(x)], [[x, x]]), x)
    return expansion.jumps


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that the outputs depend on."""
    live, kept = {id(variable) for variable in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in live for variable in equation.outvars):
            live.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


class _Expansion:
    def __init__(self, length: int, jumps: set[str]) -> None:
        self.length, self.jumps = length, jumps

    def filled(self, value: Any) -> Any:
        """A real constant as a series."""
        if isinstance(value, list) or not _is_real(value):
            return value
        return [value, *[jnp.zeros_like(value)] * (self.length - 1)]

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        if self.length == 1:
            return [[out] for out in function(*map(value_of, operands))]
        return self.evaluate(jax.make_jaxpr(function)(*map(value_of, operands)), operands)

    def evaluate(self, closed: Any, operands: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, operands, strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, Literal) else known[variable]

        for equation in _needed(jaxpr):
            results = self._apply(equation, [read(variable) for variable in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _apply(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        name, values = primitive.name, [value_of(operand) for operand in operands]

        def bind(*arrays: Any) -> Any:
            return primitive.bind(*arrays, **primitive.get_bind_params(params))

        def outputs(*arrays: Any) -> list[Any]:
            return list(bind(*arrays)) if primitive.multiple_results else [bind(*arrays)]

        if name == "stop_gradient" or not any(isinstance(operand, list) for operand in operands):
            return outputs(*values)
        if name in _CALLS:
            return self.evaluate(params.get("jaxpr") or params["call_jaxpr"], operands)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(equation, operands)
        real = [jnp.issubdtype(out.aval.dtype, jnp.inexact) for out in equation.outvars]
        if name in STEPS or not all(real):
            literals = [v.val for v in equation.invars if isinstance(v, Literal)]
            if name not in _HARMLESS_TESTS and all(np.isfinite(v).all() for v in literals):
                self.jumps.add(name)
            if name in STEPS or not any(real):
                return outputs(*values)
        if name in RULES and (terms := RULES[name](bind, params, *operands)) is not None:
            return [terms]
        if name.startswith("custom_vjp"):
            raise InputError(
                "The function ends in a `custom_vjp`, which has no forward derivative. Give it a "
                "`custom_jvp`, or treat the whole function as a black box."
            )
        moving = [operand for operand in operands if isinstance(operand, list)]

        def smooth_part(*arrays: Any) -> list[Any]:
            given = iter(arrays)
            found = outputs(*(next(given) if isinstance(o, list) else o for o in operands))
            return [out for out, kept in zip(found, real, strict=True) if kept]

        if name in PIECEWISE_LINEAR:
            expanded = _linear(smooth_part, moving)
        elif name in BY_DERIVATIVE or self.length == 2:
            expanded = self._integrated(smooth_part, moving)
        else:
            _checks.warn(
                f"`{name}` has no Taylor rule, so it is expanded by nested jvp, whose cost grows "
                "exponentially with the order. The result is exact.",
                SlowSeriesWarning,
            )
            expanded = _nested(smooth_part, moving)
        if all(real):
            return expanded
        each = zip(outputs(*values), real, strict=True)
        return [expanded.pop(0) if kept else out for out, kept in each]

    def _integrated(self, function: Callable[..., list[Any]], moving: list[Terms]) -> list[Terms]:
        """Expand the function's own derivative rule to one order less, and integrate it."""

        def rate(*arrays: Any) -> list[Any]:
            return jax.jvp(function, arrays[: len(moving)], arrays[len(moving) :])[1]

        lower = _Expansion(self.length - 1, self.jumps)
        rates = lower.call(rate, [*(a[:-1] for a in moving), *map(series.derivative, moving)])
        values = function(*(a[0] for a in moving))
        return [series.integral(v, lower.filled(r)) for v, r in zip(values, rates, strict=True)]

    def _all_filled(self, values: Sequence[Any]) -> list[Any]:
        return [self.filled(value) for value in values]

    def _scan(self, equation: Any, operands: list[Any]) -> list[Any]:
        params = equation.params
        body = params["jaxpr"]

        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(v.aval.ndim == aval.ndim for v, aval in zip(outer, inner, strict=True))

        carried = unstacked(equation.outvars, body.out_avals)
        sliced = unstacked(equation.invars, body.in_avals)
        fixed = operands[: sliced - carried]

        def step(state: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            found = self.evaluate(body, [*fixed, *state, *items])
            return self._all_filled(found[:carried]), found[carried:]

        start = self._all_filled(operands[sliced - carried : sliced])
        state, stacked = lax.scan(
            step, start, operands[sliced:], params["length"], params["reverse"]
        )
        return [*state, *stacked]

    def _while(self, equation: Any, operands: list[Any]) -> list[Any]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def running(state: list[Any]) -> Any:
            return self.evaluate(params["cond_jaxpr"], [*operands[:first], *state])[0]

        def step(state: list[Any]) -> list[Any]:
            found = self.evaluate(params["body_jaxpr"], [*operands[first:second], *state])
            return self._all_filled(found)

        return lax.while_loop(running, step, self._all_filled(operands[second:]))

    def _cond(self, equation: Any, operands: list[Any]) -> list[Any]:
        branches = [
            lambda branch=branch: self._all_filled(self.evaluate(branch, operands[1:]))
            for branch in equation.params["branches"]
        ]
        return lax.switch(operands[0], branches)


def _linear(function: Callable[..., list[Any]], moving: list[Terms]) -> list[Terms]:
    first, *rest = zip(*moving, strict=True)
    values, push = jax.linearize(function, *first)
    return [list(terms) for terms in zip(values, *(push(*terms) for terms in rest), strict=True)]


def _nested(function: Callable[..., list[Any]], moving: list[Terms]) -> list[Terms]:
    def on_curve(t: Any) -> list[list[Any]]:
        return [function(*(series.total(c * t**k for k, c in enumerate(a)) for a in moving))]

    def one_more(known: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
        def derivatives(t: Any) -> list[Any]:
            lower, higher = jax.jvp(known, (t,), (1.0,))
            return [*lower, higher[-1]]

        return derivatives

    derivatives: Callable[[Any], list[Any]] = on_curve
    for _ in moving[0][1:]:
        derivatives = one_more(derivatives)
    by_output = zip(*derivatives(0.0), strict=True)
    return [[d / float(math.factorial(k)) for k, d in enumerate(found)] for found in by_output]
