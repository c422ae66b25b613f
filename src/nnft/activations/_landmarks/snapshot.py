"""A user's elementwise function, known by what it computes and not by its address.

Two lambdas with one body then share their compiled code, and a function whose global has changed
does not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jaxtyping import PyTree

from nnft import _checks
from nnft.errors import InputError, NnftError, WorkerError
from nnft.jobs.checkpoints.fingerprint import StandIn, fingerprint
from nnft.jobs.edits import call_in_hand
from nnft.jobs.user_code import state_of
from nnft.tracing.program import Program, Step

Function = Callable[[Array], Array]

_ONE_INPUT = jax.ShapeDtypeStruct((1,), np.float64)
_RULES_FOLLOWED = 2  # a custom derivative may itself have a custom derivative
_SAMPLED_AT = np.sinh(np.linspace(-4.1, 4.3, 64))


@contextmanager
def explaining(function: object) -> Iterator[None]:
    try:
        yield
    except NnftError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(
            f"The activation {function!r} cannot run on a JAX array "
            f"({str(error).splitlines()[0]}). Write it with jax.numpy, and use jnp.where in "
            "place of `if`."
        ) from None


class Snapshot(StandIn):
    """What a function computed at one moment. It equals any other with the same program."""

    def __init__(self, source: Function) -> None:
        source = source.source if isinstance(source, StandIn) else source
        self.source, self.__name__ = source, getattr(source, "__name__", "custom")
        with jax.enable_x64(), explaining(source):
            # A new lambda each time, since JAX remembers the trace of a function that it knows.
            self._program = Program.of(lambda z: jnp.asarray(source(z), z.dtype), _ONE_INPUT)
            programs = [self._program, *self._derivative_programs()]
        programs = [inner for program in programs for inner in program.with_nested()]
        constants = [list(program.constants.values()) for program in programs]
        _checks.concrete(
            self.__name__, constants, pure="a subclass of nn.Activation, with the number as a field"
        )
        for number, value in self._program.constants.items():
            if isinstance(value, np.ndarray):  # which its owner may edit
                self._program.constants[number] = value.copy()
        self._state = state_of(source)
        self.stops_gradient = any(
            step.name == "stop_gradient" for program in programs for step in program.steps
        )
        opaque = any("callback" in step.name for program in programs for step in program.steps)
        outlines = repr([_outline(program) for program in programs])
        self._key = fingerprint([self.__name__, outlines, constants, opaque and self._state])

    def __call__(self, z: Array) -> Array:
        if not self.outdated:
            return self.source(z)
        with jax.enable_x64():
            rows = jnp.asarray(z, np.float64).reshape(-1, 1)
            return jax.vmap(self._replay)(rows).reshape(z.shape).astype(z.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(self.source)

    def __reduce__(self) -> tuple[object, ...]:
        return _traced_again, (self.source, self.samples())

    def __deepcopy__(self, memo: object) -> "Snapshot":
        return self

    @property
    def outdated(self) -> bool:
        """Whether the function, or something that it reads, has changed since."""
        return state_of(self.source) != self._state

    def samples(self) -> np.ndarray:
        return self._samples

    @cached_property
    def _samples(self) -> np.ndarray:
        """Values and slopes, rounded so that all processors and versions of JAX agree on them."""
        with jax.ensure_compile_time_eval(), jax.enable_x64():
            both = jax.jit(jax.vmap(partial(_with_slope, self._replay)))(_SAMPLED_AT[:, None])
        return np.arcsinh(np.asarray(both)).round(6) + 0.0

    def _replay(self, z: Array) -> Array:
        values = self._program.run({self._program.arguments[0]: z})
        return jnp.asarray(values[self._program.results[0]])

    def _derivative_programs(self) -> Iterator[Program]:
        """A custom rule enters a program only once it is differentiated."""
        names = {step.name for inner in self._program.with_nested() for step in inner.steps}
        if "custom_vjp_call" in names:
            raise InputError(
                f"The activation {self.__name__} uses jax.custom_vjp, but its slope is taken in "
                "forward mode. Give the rule with jax.custom_jvp."
            )
        if "custom_jvp_call" in names:
            derivative: Callable[[Array], PyTree[Array]] = self._replay
            for _ in range(_RULES_FOLLOWED):
                derivative = partial(_with_slope, derivative)
            yield Program.of(derivative, _ONE_INPUT)


@jax.tree_util.register_pytree_node_class
class Followed(StandIn):
    """A function as it is now. JAX flattens it, on the way to any cache, into its `Snapshot`.

    The copies that JAX rebuilds keep to that snapshot, under which their code is cached.
    """

    def __init__(self, snapshot: Snapshot, following: bool = True) -> None:
        self._snapshot, self._following = snapshot, following
        self.source = snapshot.source
        if hasattr(self.source, "__name__"):
            self.__name__ = snapshot.__name__
        self._checked_in: object = None

    def __call__(self, z: Array) -> Array:
        return self.source(z) if self._following else self._snapshot(z)

    def __repr__(self) -> str:
        return repr(self.source)

    def now(self) -> Snapshot:
        call = call_in_hand()  # a deep network is flattened many times in each
        if self._following and (call is None or call is not self._checked_in):
            if self._snapshot.outdated:
                self._snapshot = Snapshot(self.source)
            self._checked_in = call
        return self._snapshot

    def samples(self) -> np.ndarray:
        return self.now().samples()

    def __reduce__(self) -> tuple[object, ...]:
        return Followed, (self.now(), self._following)

    def tree_flatten(self) -> tuple[tuple[()], Snapshot]:
        return (), self.now()

    @classmethod
    def tree_unflatten(cls, snapshot: Snapshot, children: object) -> "Followed":
        return cls(snapshot, following=False)


def _with_slope(function: Callable[[Array], PyTree[Array]], z: Array) -> PyTree[Array]:
    return jax.jvp(function, (z,), (jnp.ones_like(z),))


def _outline(program: Program) -> tuple[object, ...]:
    """All of a program but its constants and the programs within it."""

    def settings(step: Step) -> list[tuple[str, object]]:
        if step.name == "custom_jvp_call":  # its settings hold the rule, as an address
            return []
        return [
            (name, value)
            for name, value in step.settings.items()
            if not list(core.jaxprs_in_params({name: value}))
        ]

    steps = [(step.name, step.inputs, settings(step)) for step in program.steps]
    return steps, program.types, program.results


def _traced_again(source: Function, samples: np.ndarray) -> Snapshot:
    """Programs cannot be pickled, so a worker traces the function as it finds it."""
    function = Snapshot(source)
    if not np.allclose(function.samples(), samples, atol=1e-4, equal_nan=True):
        raise WorkerError(
            f"The activation {function.__name__} computes something else in this process than "
            "where it was pickled: its module, or a global that it reads, differs. Restart the "
            "workers after an edit, and pass settings as arguments with functools.partial."
        )
    return function
