"""A JAX function as one flat list of steps, which can be inspected and run with changes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Literal


class Step(NamedTuple):
    primitive: Any
    settings: dict[str, Any]
    inputs: list[int]
    outputs: list[int]


class Program:
    """`function(*arguments)`, which gives one array. Values are numbered, the arguments first."""

    def __init__(self, function: Callable[..., Array], arguments: Sequence[Any]) -> None:
        traced = jax.make_jaxpr(function)(*arguments)
        self.steps: list[Step] = []
        self.types: list[Any] = []
        self._constants: dict[int, Any] = {}
        (self.output,) = self._inline(traced, [self._new(aval) for aval in traced.in_avals])

    def _new(self, aval: Any, value: Any = None) -> int:
        if value is not None:
            self._constants[len(self.types)] = value
        self.types.append(aval)
        return len(self.types) - 1

    def _inline(self, closed: Any, inputs: list[int]) -> list[int]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {
            v: self._new(v.aval, c) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)
        }

        def read(atom: Any) -> int:
            return self._new(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            given = [read(atom) for atom in equation.invars]
            if equation.primitive.name == "jit":
                results = self._inline(equation.params["jaxpr"], given)
            else:
                results = [self._new(variable.aval) for variable in equation.outvars]
                self.steps.append(Step(equation.primitive, equation.params, given, results))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def run(self, arguments: Sequence[Array], nudges: dict[int, Array]) -> dict[int, Any]:
        """All values, with `nudges` added to those of their numbers as they arise."""
        values = self._constants | dict(enumerate(arguments))
        for primitive, settings, inputs, outputs in self.steps:
            found = primitive.bind(
                *(values[n] for n in inputs), **primitive.get_bind_params(settings)
            )
            for n, value in zip(
                outputs, found if primitive.multiple_results else [found], strict=True
            ):
                values[n] = value + nudges[n] if n in nudges else value
        return values
