"""Per-input gradients of any JAX function, left factored where a weight matrix allows it.

If z = a·W, the gradient with respect to W is the outer product of a and ∂f/∂z. Inner products of
such gradients are products of two small inner products, and the gradient itself is never formed.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

_REARRANGEMENTS = {"transpose", "reshape", "squeeze", "copy"}


class Factors(NamedTuple):
    """A gradient Σₜ seen[t] ⊗ back[o, t] for each output o. Without `seen`, it is `back` itself."""

    seen: Array | None
    back: Array


Features = tuple[Array, list[Factors]]
"""Outputs and their gradients."""


class _Step(NamedTuple):
    primitive: Any
    settings: dict[str, Any]
    inputs: list[int]
    outputs: list[int]


class _Use(NamedTuple):
    """The matrix product that is the only use of a parameter."""

    leaf: int
    side: int
    """Which operand the parameter is."""
    scalings: list[_Step]


class Program:
    """`function(*leaves, *data)` as one flat list of steps, in which values are numbered."""

    def __init__(self, function: Callable[..., Array], leaves: Sequence[Any], data: Any) -> None:
        traced = jax.make_jaxpr(function)(*leaves, *data)
        self.steps: list[_Step] = []
        self.constants: dict[int, Any] = {}
        self.types: dict[int, Any] = {}
        self._numbers = count()
        self.inputs = [self._new(aval) for aval in traced.in_avals]
        (self.output,) = self._inline(traced, self.inputs)
        self.outputs = self.types[self.output].size
        self.leaves = self.inputs[: len(leaves)]
        self.uses = self._find_uses()

    def _new(self, aval: Any, value: Any = None) -> int:
        number = next(self._numbers)
        self.types[number] = aval
        if value is not None:
            self.constants[number] = value
        return number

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
                self.steps.append(_Step(equation.primitive, equation.params, given, results))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _find_uses(self) -> dict[int, _Use]:
        """By the number of its result, each product whose weights are cheaper left factored."""
        readers = Counter([self.output, *(n for step in self.steps for n in step.inputs)])
        reader = {n: step for step in self.steps for n in step.inputs}
        uses: dict[int, _Use] = {}
        for leaf, value in enumerate(self.leaves):
            scalings = []
            while readers[value] == 1 and (step := reader.get(value)):
                side, name = step.inputs.index(value), step.primitive.name
                if name == "dot_general":
                    if step.outputs[0] not in uses and self._worth_factoring(step, side):
                        uses[step.outputs[0]] = _Use(leaf, side, scalings)
                    break
                if name == "mul" or (name == "div" and side == 0):
                    if self.types[step.inputs[1 - side]].shape:
                        break
                    scalings.append(step._replace(inputs=[step.inputs[1 - side]]))
                elif name not in _REARRANGEMENTS:
                    break
                value = step.outputs[0]
        return uses

    def _worth_factoring(self, step: _Step, side: int) -> bool:
        contracted, batched = step.settings["dimension_numbers"]
        weight, seen = (self.types[step.inputs[i]] for i in (side, 1 - side))
        fan_in = math.prod(weight.shape[axis] for axis in contracted[side])
        places, units = seen.size // fan_in, weight.size // fan_in
        return not batched[0] and (
            places**2 * (fan_in + self.outputs * units) < self.outputs * weight.size
        )

    def numbers_per_input(self) -> int:
        """About how many numbers the backward passes of one input hold."""
        weights = set(self.leaves)
        for step in self.steps:
            if all(n in weights or not self.types[n].shape for n in step.inputs):
                weights.update(step.outputs)
        values = (n for step in self.steps for n in step.outputs if n not in weights)
        return (1 + self.outputs) * sum(self.types[n].size for n in values)

    def gradients(self, leaves: Sequence[Array], data: Sequence[Array]) -> Features:
        """The outputs, and the gradient of each with respect to every leaf."""
        factored = {use.leaf for use in self.uses.values()}
        whole = {i: leaf for i, leaf in enumerate(leaves) if i not in factored}
        nudges = {n: jnp.zeros(self.types[n].shape, self.types[n].dtype) for n in self.uses}

        def run(
            whole: dict[int, Array], nudges: dict[int, Array]
        ) -> tuple[Array, dict[int, Array]]:
            given = [whole.get(i, value) for i, value in enumerate([*leaves, *data])]
            values, seen = self.constants | dict(zip(self.inputs, given, strict=True)), {}
            for primitive, settings, inputs, outputs in self.steps:
                results = primitive.bind(
                    *(values[n] for n in inputs), **primitive.get_bind_params(settings)
                )
                if not primitive.multiple_results:
                    results = [results + nudges[outputs[0]] if outputs[0] in nudges else results]
                values.update(zip(outputs, results, strict=True))
                if outputs and (use := self.uses.get(outputs[0])):
                    seen[outputs[0]] = _seen(values, inputs, settings, use)
            return values[self.output].ravel(), seen

        output, pull, seen = jax.vjp(run, whole, nudges, has_aux=True)
        by_leaf, by_nudge = jax.vmap(pull)(jnp.eye(self.outputs, dtype=output.dtype))
        factors = [Factors(None, g.reshape(self.outputs, -1)) for g in by_leaf.values()]
        for number, use in self.uses.items():
            back, places = by_nudge[number], len(seen[number])
            if use.side == 0:  # a product's result has its left operand's axes first
                back = back.reshape(self.outputs, -1, places).mT
            factors.append(Factors(seen[number], back.reshape(self.outputs, places, -1)))
        return output, factors


def _seen(values: dict[int, Any], inputs: list[int], settings: dict[str, Any], use: _Use) -> Array:
    """The operand that the weights multiply, as (places, fan-in), times their scalar factors."""
    seen, axes = values[inputs[1 - use.side]], settings["dimension_numbers"][0][1 - use.side]
    fan_in = math.prod(seen.shape[axis] for axis in axes)
    seen = jnp.moveaxis(seen, axes, tuple(np.arange(-len(axes), 0))).reshape(-1, fan_in)
    for step in use.scalings:
        factor = values[step.inputs[0]]
        seen = seen * factor if step.primitive.name == "mul" else seen / factor
    return seen


def gram(left: Sequence[Factors], right: Sequence[Factors], blocks: bool) -> Array:
    """Inner products of two batches of gradients: (P1, P2), or (P1, P2, outputs, outputs)."""

    def inner(one: Factors, other: Factors) -> Array:
        o = "oq" if blocks else ""
        q = "q" if blocks else "o"
        if one.seen is None:
            return jnp.einsum(f"iom,j{q}m->ij{o}", one.back, other.back, precision="highest")
        seen = jnp.einsum("itk,juk->itju", one.seen, other.seen, precision="highest")
        back = jnp.einsum(f"iotm,j{q}um->itju{o}", one.back, other.back, precision="highest")
        return (back * seen[..., *[None] * len(o)]).sum((1, 3))

    total = sum(map(inner, left, right), jnp.zeros(()).astype(left[0].back.dtype))
    return total if blocks else total / left[0].back.shape[1]
