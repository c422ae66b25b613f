"""A network, ready for a population to pass through: its groups, its cost and its loops."""

import abc
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from nnft._pytrees import replaced
from nnft.errors import NoTheoryError
from nnft.jobs.devices import full_precision
from nnft.nn._channels.groups import Context, Group, Ledger, Mode, ParameterBlock, Tilt
from nnft.nn._channels.population import Population
from nnft.nn._channels.separable import check_separable
from nnft.nn._channels.signals import Part, Signals
from nnft.nn._inputs import Inputs
from nnft.nn._layer import Layer
from nnft.nn._protocols.fluctuation import map_channel
from nnft.nn._repeats import Run, by_run, find_runs, fold, stack_by_layer, structure
from nnft.nn._sequential import Sequential

_MOST_REMEMBERED = 512
_KEPT_NUMBERS = 2**25
"""Beyond so many, the backward pass repeats each layer in place of keeping its arrays."""


class Probe(eqx.Module):
    """What is read off a population between two layers, or after the last."""

    @abc.abstractmethod
    def __call__(self, context: Context, signals: Signals) -> Array: ...


Step = Layer | Probe


class Course(eqx.Module):
    """The steps as compiled code takes them. Calling it gives the probes' readings, stacked."""

    inputs: Inputs
    runs: list[Run[Step]]
    groups: np.ndarray
    """For each step, the number in the whole network of each of its groups."""
    coarse: np.bool_
    mode: Mode = eqx.field(static=True)
    recompute: bool = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray, tilt: Tilt) -> Float[Array, "probes ..."]:
        def step(signals: Signals, layer: Step, own: tuple[Array, Array]) -> tuple[Signals, Array]:
            key, groups = own

            def run(signals: Signals, pairs: Array) -> tuple[Signals, Array]:
                own_tilt = Tilt(tilt.half, pairs, self.coarse)  # type: ignore[arg-type]
                return _take(layer, signals, self.mode, own_tilt, key)[:2]  # type: ignore[return-value]

            return (jax.checkpoint(run) if self.recompute else run)(signals, tilt.pairs[groups])

        keys = jax.random.split(key, len(self.groups) + 1)
        each = zip(by_run(keys, self.runs), by_run(self.groups, self.runs), strict=True)  # type: ignore[arg-type]
        extras = [tuple(zip(*both, strict=True)) for both in each]
        start = _of_data(self.inputs, self.mode, keys[-1])
        return stack_by_layer(fold(step, start, self.runs, extras)[1])


@dataclass(frozen=True)
class Plan:
    """A `Course`, and what is known of it beforehand."""

    course: Course
    groups: list[Group]
    writers: list[list[int]]
    """For each group, the layers of the network that write to it."""
    rigid: set[int]
    """The groups whose width is that of the data or of the output."""
    parameters: list[ParameterBlock]
    averages: int
    """How many are taken over channels."""
    rows: int
    multiple: int
    work: float
    numbers: float
    obstacles: dict[str, str]
    shape: tuple[int, ...]
    """That of the stacked readings."""


class _Passage(NamedTuple):
    """How a step changes a signal of one form."""

    after: Signals
    """Of shapes, without values."""
    reading: jax.ShapeDtypeStruct | None
    ledger: Ledger
    leaving: list[int]
    """The groups of `after`, as the ledger numbers them."""


_passages: dict[Hashable, _Passage] = {}


def _of_data(inputs: Inputs, mode: Mode, key: PRNGKeyArray) -> Signals:
    shape = (mode.tangents, *inputs.shape)
    changed = mode.changing == "inputs"
    tangents = jax.random.rademacher(key, shape, float) if changed else jnp.zeros(shape)
    return Signals(jax.tree.map(jnp.asarray, inputs), tangents, (Part(None, inputs.shape[-1]),))


def _groups_of(signals: Signals) -> list[int]:
    return list(dict.fromkeys(part.group for part in signals.parts if part.group is not None))


def _take(
    step: Step, signals: Signals, mode: Mode, tilt: Tilt, key: PRNGKeyArray
) -> tuple[Signals, Array | None, Ledger, list[int]]:
    """One step. Groups are numbered from zero on both sides, so that equal steps look equal."""
    context = Context(mode, tilt, key, Ledger([None] * len(_groups_of(signals))))
    reading = None
    if isinstance(step, Probe):
        reading = step(context, signals)
    else:
        signals = map_channel(step, Population(context, signals)).signals
    leaving = _groups_of(signals)
    parts = tuple(
        part if part.group is None else part._replace(group=leaving.index(part.group))
        for part in signals.parts
    )
    return replaced(signals, parts=parts), reading, context.ledger, leaving


def _form(signals: Signals) -> Hashable:
    leaves, tree = jax.tree.flatten(signals)
    return tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def _passage(
    step: Step, before: Signals, mode: Mode, of_users: dict[Hashable, _Passage]
) -> _Passage:
    """A user's code may be edited between calls, so `of_users` remembers its steps for one plan."""
    name = structure(step), _form(before), mode
    if (known := _passages.get(name) or of_users.get(name)) is not None:
        return known
    notes = []

    def run(signals: Signals) -> tuple[Signals, Array | None]:
        tilt = Tilt(jnp.zeros(()), jnp.zeros((1, mode.size // 2)))
        after, reading, *rest = _take(step, signals, mode, tilt, jax.random.key(0))
        notes.extend(rest)
        return after, reading

    found = _Passage(*jax.eval_shape(run, before), *notes)
    for layer, shape in found.ledger.untested:
        if not check_separable(layer, shape):
            found.ledger.obstacles["ntk"] = "it has a kink, and no `channel_map` that says where"
    if len(_passages) >= _MOST_REMEMBERED:
        _passages.clear()
    layers = [] if isinstance(step, Probe) else Sequential(step).walk()
    (_passages if all(layer.is_built_in for layer in layers) else of_users)[name] = found
    return found


def plan(
    net: Sequential,
    inputs: Inputs,
    mode: Mode,
    probes: Mapping[int, Probe],
    stop: int | None = None,
) -> Plan:
    """Follow the layers before `stop`, with `probes[i]` read after the first i of them."""
    steps: list[tuple[int, Step]] = []
    for index, layer in enumerate(net.layers[:stop]):
        steps.append((index, layer))
        if index + 1 in probes:
            steps.append((index, probes[index + 1]))
    if 0 in probes:
        steps.insert(0, (0, probes[0]))
    passages: list[_Passage] = []
    obstacles: dict[str, str] = {}
    of_users: dict[Hashable, _Passage] = {}
    with full_precision():
        signals = jax.eval_shape(lambda: _of_data(inputs, mode, jax.random.key(0)))
        forms = [_form(signals)]
        for index, step in steps:
            try:
                passages.append(_passage(step, signals, mode, of_users))
            except NoTheoryError as error:
                raise net.blame(index, error) from None
            signals = passages[-1].after
            forms.append(_form(signals))
            for name, reason in passages[-1].ledger.obstacles.items():
                obstacles.setdefault(name, f"{net.describe(index)}: {reason}")
    table = _GroupTable([index for index, _ in steps], passages)
    ledgers = [passage.ledger for passage in passages]
    numbers = sum(ledger.numbers for ledger in ledgers)
    largest = max(ledger.numbers for ledger in ledgers)
    recompute = mode.purpose == "influence" and numbers > _KEPT_NUMBERS
    if mode.purpose != "influence" or recompute:
        between = sum(passage.after.inputs.x.size for passage in passages) * (1 + mode.tangents)
        numbers = largest + (between if recompute else 0)
    readings = [passage.reading for passage in passages if passage.reading is not None]
    runs = find_runs([step for _, step in steps], forms)
    return Plan(
        course=Course(inputs, runs, table.by_step, np.False_, mode, recompute),
        groups=table.groups,
        writers=table.writers,
        rigid=table.rigid,
        parameters=table.parameters,
        averages=sum(len(ledger.read) for ledger in ledgers),
        rows=max(ledger.rows for ledger in ledgers),
        multiple=math.lcm(*(ledger.multiple for ledger in ledgers)),
        work=sum(ledger.work for ledger in ledgers),
        numbers=numbers,
        obstacles=obstacles,
        shape=(len(readings), *readings[0].shape),
    )


class _GroupTable:
    """The groups of the whole network, from each step's own and the joins between them."""

    def __init__(self, layers: list[int], passages: list[_Passage]) -> None:
        made: list[tuple[Group, int]] = []
        parents: list[int] = []

        def root(group: int) -> int:
            while parents[group] != group:
                group = parents[group]
            return group

        numbered: list[list[int]] = []
        entering: list[int] = []
        for layer, passage in zip(layers, passages, strict=True):
            own = list(entering)
            for group in filter(None, passage.ledger.groups):
                family = None if group.family is None else own[group.family]
                own.append(len(made))
                parents.append(len(made))
                made.append((group._replace(family=family), layer))
            for kept, absorbed in passage.ledger.joins:
                parents[root(own[absorbed])] = root(own[kept])
            numbered.append(own)
            entering = [own[group] for group in passage.leaving]

        roots = {old: new for new, old in enumerate(dict.fromkeys(map(root, range(len(made)))))}
        final = [roots[root(group)] for group in range(len(made))]
        self.groups = [
            group if group.family is None else group._replace(family=final[group.family])
            for group, _ in (made[old] for old in roots)
        ]
        self.writers: list[list[int]] = [[] for _ in roots]
        for number, (_, layer) in zip(final, made, strict=True):
            if layer not in self.writers[number]:
                self.writers[number].append(layer)
        self.rigid = {final[i] for i, (group, _) in enumerate(made) if group.role == "data"}
        self.by_step = np.zeros((len(passages), max(1, *map(len, numbered))), np.int32)
        self.parameters = []
        for row, own, passage in zip(self.by_step, numbered, passages, strict=True):
            row[: len(own)] = [final[group] for group in own]
            self.parameters += [
                ParameterBlock(count, tuple(final[own[group]] for group in groups))
                for count, groups in passage.ledger.parameters
            ]
