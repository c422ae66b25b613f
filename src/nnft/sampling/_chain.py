"""What a Markov chain must offer, and a set of them that advance together."""

import abc
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from nnft.errors import InputError, NumericalError
from nnft.sampling._estimate import Estimate
from nnft.sampling._runner import device_kind, progress_bar, run

Records = dict[str, np.ndarray]
Observables = Mapping[str, Callable[..., Any]]

GROUP_NUMBERS = {"cpu": 2**14, "accelerator": 2**24}
"""Numbers in the states of one compiled call: within the cache on CPU."""
_STEPS_PER_CALL = 256
_NUMBERS_PER_CALL = 2**22
_KEY_STRIDE = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


class Chain(eqx.Module):
    """A Markov chain. `step`, `observe` and `configuration` act on one state, in JAX."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The numbers in one configuration. It sets how many chains run, and how many together."""

    @abc.abstractmethod
    def start(self, rng: np.random.Generator, chains: int) -> Any:
        """The first states, as arrays whose leading axis counts the chains."""

    @abc.abstractmethod
    def step(self, key: PRNGKeyArray, state: Any) -> tuple[Any, dict[str, Array]]:
        """The next state, and numbers about the move for `tuned`, such as its acceptance."""

    @abc.abstractmethod
    def observe(self, state: Any) -> dict[str, Array]:
        """The observables. A precision asked of a run applies to the one named `primary`."""

    @abc.abstractmethod
    def configuration(self, state: Any) -> dict[str, Array]:
        """What is exported. Users' observables take these arrays as arguments, in this order."""

    primary: eqx.AbstractClassVar[str]
    method: eqx.AbstractClassVar[str]

    def tuned(self, moves: Records, records: Records, last: bool) -> Self:
        """The chain for the next window of the warm-up or, if `last`, for the run itself."""
        return self

    def settings(self) -> dict[str, Any]:
        """What the tuning chose, for the record."""
        return {}

    def derived(self, estimates: dict[str, Estimate]) -> dict[str, Estimate]:
        """Functions of the averages, to be reported with them."""
        return {}


class Walkers:
    """Independent chains, in groups that the runner spreads over the cores."""

    def __init__(self, chain: Chain, count: int, seed: int, observables: Observables) -> None:
        if not isinstance(observables, Mapping) or not all(map(callable, observables.values())):
            raise InputError("`observables` must be a dict of names and functions.")
        kind = device_kind()
        most = min(max(GROUP_NUMBERS[kind] // chain.size, 1), count // (2 if kind == "cpu" else 1))
        group = max(size for size in range(1, most + 1) if count % size == 0)
        rng = np.random.default_rng(seed)
        with jax.enable_x64():
            states = chain.start(rng, count)
        words = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
        self.chain, self._observables, self._done = chain, tuple(observables.items()), 0
        self._groups = [
            jax.tree.map(lambda a, first=first: a[first : first + group], (words, states))
            for first in range(0, count, group)
        ]
        self._per_call = int(np.clip(_NUMBERS_PER_CALL // (group * chain.size), 1, _STEPS_PER_CALL))
        self.numbers_per_record = sum(a[0, 0].size for a in self._call(0, 0)[1][1].values())

    def _call(self, group: int, steps: int) -> tuple[Any, Any, Any]:
        words, states = self._groups[group]
        span = np.array([self._done, steps], np.int64)
        with jax.enable_x64():
            states, *results = _compiled()(self.chain, self._observables, words, states, span)
        moves, records, configurations = (
            {name: np.asarray(array) for name, array in result.items()} for result in results
        )
        return (words, states), (moves, records), configurations

    def advance(self, steps: int, label: str) -> tuple[Records, Records]:
        """The numbers about each move, and the observables: all of shape (chains, steps, …)."""
        parts = []
        starts = range(0, steps, self._per_call)
        with progress_bar(label, len(starts)) as tick:
            for start in starts:
                count = min(self._per_call, steps - start)
                results = run(partial(self._call, steps=count), len(self._groups), label)
                groups, outputs, configurations = zip(*results, strict=True)
                self._groups, self._done = list(groups), self._done + count
                parts.append(
                    [
                        join([{n: a[:count].swapaxes(0, 1) for n, a in o.items()} for o in kind], 0)
                        for kind in zip(*outputs, strict=True)
                    ]
                )
                tick()
        self.configurations = join(configurations, 0)
        moves, records = (join(kind, 1) for kind in zip(*parts, strict=True))
        for name, record in records.items():
            if not np.isfinite(record).all():
                raise NumericalError(f"The observable {name!r} is infinite or NaN on the chain.")
        return moves, records


def join(parts: Sequence[Records], axis: int) -> Records:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}


@cache
def _compiled() -> Any:
    # Higher levels take up to three times as long to compile, for a few % of speed.
    options: dict[str, Any] = {"xla_backend_optimization_level": 1}
    if device_kind() == "cpu":  # the runner already gives each core its own chains
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return eqx.filter_jit(_advance, compiler_options=options)  # type: ignore[call-overload]


def _advance(chain: Chain, observables: Any, words: Array, states: Any, span: Array) -> Any:
    """`span` holds the number of the first step, and how many to take."""

    @jax.jit  # traced once for both the shapes and the loop
    @partial(jax.vmap, in_axes=(None, 0, 0))
    def step(number: Array, words: Array, state: Any) -> Any:
        # Threefry's streams are unrelated for any two distinct keys.
        words = words + number.astype(jnp.uint32) * _KEY_STRIDE
        state, moves = chain.step(jax.random.wrap_key_data(words, impl="threefry2x32"), state)
        # Unlike a dict, this keeps its order through JAX.
        records = OrderedDict(chain.observe(state))
        for name, function in observables:
            value = jnp.asarray(function(*chain.configuration(state).values()))
            if name in records or jnp.iscomplexobj(value):
                raise InputError(
                    f"The observable {name!r} must be real, and named unlike {', '.join(records)}."
                )
            records[name] = value.astype(float)
        return state, (moves, records)

    def record(row: Array, carry: Any) -> Any:
        states, outputs = step(span[0] + row, words, carry[0])
        return states, jax.tree.map(lambda rows, new: rows.at[row].set(new), carry[1], outputs)

    like = jax.eval_shape(step, span[0], words, states)[1]
    empty = jax.tree.map(lambda a: jnp.zeros((_STEPS_PER_CALL, *a.shape), a.dtype), like)
    states, outputs = lax.fori_loop(jnp.zeros_like(span[1]), span[1], record, (states, empty))
    return states, *outputs, jax.vmap(lambda s: OrderedDict(chain.configuration(s)))(states)
