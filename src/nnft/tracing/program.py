"""A JAX function as one flat list of steps, which can be inspected and run with changes.

This is the only reader of jaxprs. Taylor mode, empirical kernels and model checks build on it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jaxtyping import PyTree
from numpy.typing import ArrayLike

SWITCHES = frozenset(
    "abs argmax argmin ceil clamp eq floor ge gt le lt max min ne rem round sign".split()  # noqa: SIM905
)
_CALLS = frozenset({"jit", "closed_call", "core_call", "checkpoint", "remat2"})

Jaxpr = core.ClosedJaxpr | core.Jaxpr
"""A traced function, with or without the constants that it closes over."""


@dataclass(frozen=True)
class Operation:
    """A primitive with its settings, as a function. Equal operations compute the same."""

    primitive: core.Primitive
    settings: tuple[tuple[str, object], ...]

    def __call__(self, *operands: ArrayLike) -> list[Array]:
        found = self.primitive.bind(
            *operands, **self.primitive.get_bind_params(dict(self.settings))
        )
        return list(found) if self.primitive.multiple_results else [found]


class Step(NamedTuple):
    """One operation of a `Program`, from numbered values to numbered values."""

    name: str
    function: Callable[..., list[Array]]
    settings: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def nested(self) -> bool:
        """Whether it holds programs of its own: a loop, a branch or a custom derivative."""
        return any(True for _ in core.jaxprs_in_params(self.settings))


class Program:
    """The steps of a jaxpr, with its calls inlined. Values are numbered, the arguments first.

    Attributes:
        steps: In the order in which they run.
        types: The shape and dtype of each value.
        constants: The values that the function closes over, and its literal numbers.
        arguments: The numbers of the arguments.
        results: The numbers of the results.
    """

    def __init__(self, traced: Jaxpr) -> None:
        self.steps: list[Step] = []
        self.types: list[ShapedArray] = []
        self.constants: dict[int, Any] = {}
        self.arguments = [self._new(v.aval) for v in getattr(traced, "jaxpr", traced).invars]
        self.results = self.inline(traced, self.arguments)

    @classmethod
    def of(cls, function: Callable[..., PyTree], *arguments: PyTree) -> Self:
        """Trace a function. Its arguments and results are flattened as pytrees."""
        return cls(jax.make_jaxpr(function)(*arguments))

    def inline(self, traced: Jaxpr, arguments: Sequence[int]) -> list[int]:
        """Append the steps of a jaxpr, and return the numbers of its results."""
        jaxpr = getattr(traced, "jaxpr", traced)
        constants = getattr(traced, "consts", [None] * len(jaxpr.constvars))
        numbers = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            numbers[variable] = self._constant(value, variable.aval)

        def number(atom: core.Literal | core.Var) -> int:
            if isinstance(atom, core.Literal):
                return self._constant(atom.val, atom.aval)
            return numbers[atom]

        for equation in jaxpr.eqns:
            name, settings = equation.primitive.name, equation.params
            inputs = [number(atom) for atom in equation.invars]
            if name in _CALLS:
                outputs = self.inline(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
            else:
                operation = Operation(equation.primitive, tuple(settings.items()))
                types: list[Any] = [variable.aval for variable in equation.outvars]
                outputs = self.append(name, operation, settings, inputs, types)
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return [number(atom) for atom in jaxpr.outvars]

    def append(
        self,
        name: str,
        function: Callable[..., list[Array]],
        settings: Mapping[str, Any],
        inputs: Sequence[int],
        types: Sequence[ShapedArray],
    ) -> list[int]:
        """Add a step, and return the numbers of its outputs."""
        outputs = [self._new(kind) for kind in types]
        self.steps.append(Step(name, function, settings, tuple(inputs), tuple(outputs)))
        return outputs

    def needed(self, values: Iterable[int]) -> list[Step]:
        """The steps that these values depend on."""
        live, kept = set(values), []
        for step in reversed(self.steps):
            if not live.isdisjoint(step.outputs):
                live.update(step.inputs)
                kept.append(step)
        return kept[::-1]

    def with_nested(self) -> Iterator["Program"]:
        """This program, and those within its loops, branches and custom derivatives."""
        yield self
        for step in self.steps:
            for jaxpr in core.jaxprs_in_params(step.settings):
                yield from Program(jaxpr).with_nested()

    @property
    def switches(self) -> bool:
        """Whether it has a step, at any depth, that can make a kink or a jump."""
        return any(step.name in SWITCHES for inner in self.with_nested() for step in inner.steps)

    def run(
        self, given: Mapping[int, Any], nudges: Mapping[int, Any] | None = None
    ) -> dict[int, Any]:
        """All values, from the arguments and any constants to replace, by their numbers.

        Each of the `nudges` is added to the value of its number as that arises.
        """
        values = {**self.constants, **given}
        for step in self.steps:
            found = step.function(*(values[n] for n in step.inputs))
            for n, value in zip(step.outputs, found, strict=True):
                values[n] = value + nudges[n] if nudges and n in nudges else value
        return values

    def _new(self, kind: Any) -> int:
        self.types.append(kind)
        return len(self.types) - 1

    def _constant(self, value: ArrayLike | None, kind: Any) -> int:
        self.constants[number := self._new(kind)] = value
        return number


def scan_parts(
    body: core.ClosedJaxpr, inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray]
) -> tuple[slice, slice, slice]:
    """Which operands of a scan are fixed, carried and scanned over, from the types outside it.

    The names of the settings that say so differ between JAX's versions.
    """

    def unstacked(outer: Sequence[ShapedArray], inner: Sequence[Any]) -> int:
        return sum(a.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried, whole = unstacked(outputs, body.out_avals), unstacked(inputs, body.in_avals)
    return slice(whole - carried), slice(whole - carried, whole), slice(whole, None)
