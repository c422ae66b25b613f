"""A stack of layers at infinite width: planned once, then run on each input and on each pair."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Edges, Inputs
from nnft.nn._layer import Layer
from nnft.nn._layers.per_channel.gained_activation import with_gained_activations
from nnft.nn._layers.tokens.embedding import Embedding
from nnft.nn._limit.separation import Separation
from nnft.nn._limit.steps import (
    FEW_CHANNELS,
    AsSequence,
    Diagonal,
    Fixed,
    KernelStep,
    Overlap,
    Sliced,
)
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.limit import InputSummary, Limit
from nnft.nn._repeats import Run, Stacked, find_runs, fold, stack_by_layer


class NetworkSummary(NamedTuple):
    """All that the kernels between two sets of inputs need to know about one of them."""

    rows: Int[Array, " inputs"]
    """Each input's number in the whole job."""
    layers: list[Stacked]
    """The summary of each layer, by run."""


class InfiniteSequential(KernelStep):
    """The layers of a `Sequential` at infinite width, as `plan` leaves them."""

    runs: list[Run[Limit]]
    separating: bool = eqx.field(static=True, default=False)
    """Whether tiles carry a `Separation`."""

    @property
    def preserves_offsets(self) -> bool:
        return all(layer.preserves_offsets for run in self.runs for layer in run.block)

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, list[Stacked]]:
        return fold(lambda own, layer, _: layer.own_map(own), own, self.runs)

    def kernel_map(self, tile: Tile, left: list[Stacked], right: list[Stacked]) -> Tile:
        return self._pass(tile, left, right, lambda layer, tile: None)[0]

    def own_kernels(self, inputs: Inputs) -> tuple[Tile, NetworkSummary]:
        """The first pass: each input's kernels with itself, and its summary."""
        start = Tile.blank(jnp.ones((len(inputs), 1), bool), own=True)
        own, summaries = self.own_map(SelfKernel(inputs, start))
        return own.tile, NetworkSummary(inputs.rows, summaries)

    def summarise(self, inputs: Inputs) -> NetworkSummary:
        return self.own_kernels(inputs)[1]

    def between(self, left: NetworkSummary, right: NetworkSummary) -> Tile:
        """The second pass: the kernels between two sets of inputs."""
        return self.kernel_map(self._blank(left, right), left.layers, right.layers)

    def by_layer(self, summary: NetworkSummary) -> Float[Array, "layers P P"]:
        """The NNGP, averaged over equal positions, after each layer from the first random one."""

        def observe(layer: Limit, tile: Tile) -> Array | None:
            if isinstance(layer, KernelStep):
                return None
            return tile.diagonal().nngp.reshape(*tile.same.shape, -1).mean(-1)

        start = self._blank(summary, summary)
        _, kernels = self._pass(start, summary.layers, summary.layers, observe)
        return stack_by_layer(kernels)

    def _blank(self, left: NetworkSummary, right: NetworkSummary) -> Tile:
        same = left.rows[:, None] == right.rows
        separation = None
        if self.separating:
            dtype = next(filter(eqx.is_inexact_array, jax.tree.leaves(left))).dtype
            separation = Separation.unknown(same.shape, dtype)
        return Tile.blank(same, own=False, separation=separation)

    def _pass(
        self,
        tile: Tile,
        left: list[Stacked],
        right: list[Stacked],
        observe: Callable[[Limit, Tile], Array | None],
    ) -> tuple[Tile, list[Stacked]]:
        def step(
            tile: Tile, layer: Limit, summaries: tuple[InputSummary, InputSummary]
        ) -> tuple[Tile, Array | None]:
            tile = layer.kernel_map(tile, *summaries)
            return tile, observe(layer, tile)

        runs = zip(left, right, strict=True)
        paired = [tuple(zip(rows, columns, strict=True)) for rows, columns in runs]
        return fold(step, tile, self.runs, paired)


def signal_of(inputs: Inputs, points: int) -> Signal:
    """What is known of these inputs before the first layer, in a job of `points` inputs."""
    edges = inputs.graph.weights.shape[-1] if isinstance(inputs.graph, Edges) else 0
    masked, graphless = inputs.mask is not None, inputs.graph is None
    return Signal(inputs.shape[1:], points, masked, None if graphless else edges, full=True)


def pair_needs(layers: Sequence[Layer], later: bool, masked: bool) -> list[bool]:
    """Whether unequal positions are needed before each layer, and after the last."""
    needs = accumulate(
        layers[::-1], lambda need, layer: layer.needs_pairs(need, masked), initial=later
    )
    return list(needs)[::-1]


class _TileForm(NamedTuple):
    """The position axes of a tile, and whether it holds all pairs of them."""

    positions: Shape
    full: bool


class _PlannedStep(NamedTuple):
    step: Limit
    shape: Shape
    """The shape that it receives."""
    entries: int
    """The size of its kernels for one pair of inputs."""
    form: _TileForm | None
    """What it hands on. Steps can share a loop only where that is known, and stays the same."""


def plan(
    layers: Sequence[Layer], signal: Signal, describe: Callable[[int], str]
) -> tuple[InfiniteSequential, Signal]:
    """Take each layer to infinite width, keeping only the pairs of positions that matter.

    Layers before the first weights act on the values themselves. An `Overlap` then turns those
    into kernels, and a `Diagonal` drops unequal positions once no later layer reads them.
    """
    needs, start = pair_needs(layers, signal.full, signal.masked), signal
    steps: list[_PlannedStep] = []

    def add(step: Limit, shape: Shape, full: bool) -> None:
        positions = 0 if signal.fixed else math.prod(signal.shape[:-1])
        entries = positions**2 if full else positions
        steps.append(_PlannedStep(step, shape, entries, _form(signal, full)))

    if not (signal.fixed or needs[0]) and len(signal.shape) > 1:
        add(Diagonal(), signal.shape, full=False)
    for index, layer in enumerate(with_gained_activations(layers)):
        full_before, full_after, shape = needs[index], needs[index + 1], signal.shape
        try:
            output = layer.output_shape(shape)
            layer.check_job(signal)
            if isinstance(layer, Embedding) and len(shape) == 1:
                add(AsSequence(), shape, full=False)
                signal = signal._replace(shape=(shape := (*shape, 1)))
            if signal.fixed and layer.deterministic:
                wide: Limit = Fixed(layer)
            else:
                if signal.fixed and not layer.parts:
                    signal = signal._replace(fixed=False)
                    add(Overlap(full_before), shape, full_before)
                signal = signal._replace(full=full_after, most_entries=math.inf)
                wide, signal = layer.infinite(signal)
                signal = signal._replace(fixed=False)
        except (NoTheoryError, InputError) as error:
            raise type(error)(f"{describe(index)}: {error}") from None
        signal = signal._replace(shape=output, masked=signal.masked and len(output) > 1)
        add(wide, shape, full_before or full_after)
        if full_before and not (full_after or signal.fixed) and len(output) > 1:
            add(Diagonal(), output, full=False)
    if signal.fixed:
        signal = signal._replace(fixed=False)
        add(Overlap(needs[-1]), signal.shape, needs[-1])
    work = sum(step.entries for step in steps)
    steps = _sliced(steps, start)
    largest = max(signal.largest, *(step.entries for step in steps))
    limit = InfiniteSequential(_runs(steps, _form(start, full=True)), start.separating)
    return limit, signal._replace(largest=largest, work=signal.work + work)


def _form(signal: Signal, full: bool) -> _TileForm | None:
    return None if signal.fixed else _TileForm(signal.shape[:-1], full and len(signal.shape) > 1)


def _runs(steps: Sequence[_PlannedStep], entering: _TileForm | None) -> list[Run[Limit]]:
    forms = [entering, *(planned.form for planned in steps)]
    # A new object equals nothing else, so a step beside an unknown form joins no loop.
    keys = [object() if form is None else form for form in forms]
    return find_runs([planned.step for planned in steps], keys)


def _sliced(steps: list[_PlannedStep], signal: Signal) -> list[_PlannedStep]:
    """The steps, where each stretch of large ones that preserve offsets becomes one `Sliced`."""

    def wants_slices(planned: _PlannedStep) -> bool:
        if planned.form is None or not planned.form.full or planned.entries <= signal.most_entries:
            return False
        thin = isinstance(planned.step, Overlap) and planned.shape[-1] <= FEW_CHANNELS
        return thin or planned.step.preserves_offsets

    stretches = [(wanted, list(stretch)) for wanted, stretch in groupby(steps, wants_slices)]
    result = []
    for index, (wanted, stretch) in enumerate(stretches):
        if not wanted or len(stretch) == 1:
            result += stretch
            continue
        if isinstance(stretch[0].step, Overlap):
            stretch[0] = stretch[0]._replace(step=Overlap(False))
        length, pool, entries = stretch[0].shape[0], None, stretch[-1].entries
        following = stretches[index + 1][1] if index + 1 < len(stretches) else []
        if following and not signal.masked and len(shape := following[0].shape) > 2:
            pool, rest = following[0].step.split_off_trailing_axes()
            following[0] = following[0]._replace(step=rest)
            entries = math.prod(pool.output_shape(shape)[:-1]) ** 2 if pool else entries
        step = Sliced(InfiniteSequential(_runs(stretch, None)), pool, length)
        # The slices are all held at the end, but in few copies.
        entries = max(entries // 2, *(planned.entries // length for planned in stretch))
        result.append(_PlannedStep(step, stretch[0].shape, entries, None))
    return result
