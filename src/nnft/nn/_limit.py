"""A stack of layers at infinite width: planned once, then run on each input and on each pair."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Edges, Inputs
from nnft.nn._layer import Layer
from nnft.nn._repeats import Run, by_layer, find_runs, fold
from nnft.nn._tile import Law, Own, Tile


class _Step(Layer):
    """A step that only the infinitely wide network takes."""

    def apply(self, params: None, h: Array) -> Array:
        return h


class _Fixed(_Step):
    """A layer before the first parameters, which acts on the values themselves."""

    layer: Layer

    def own_map(self, own: Own) -> tuple[Own, None]:
        return Own(self.layer.forward(None, own.inputs), own.tile), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        return tile


class _Overlap(_Step):
    """From values to kernels: K = x·x′/channels, and no NTK yet."""

    full: bool = eqx.field(static=True)

    def own_map(self, own: Own) -> tuple[Own, Array]:
        x = own.inputs.x
        return own.after(self.kernel_map(own.tile, x, x), x.mean(-1)), x

    def kernel_map(self, tile: Tile, left: Array, right: Array) -> Tile:
        positions, channels = left.shape[1:-1], left.shape[-1]
        j, q = "i" if tile.own else "j", "q" if self.full else "p"
        result = "".join(dict.fromkeys(f"i{j}p{q}"))
        flat = (x.reshape(len(x), -1, channels) for x in (left, right))
        overlap = jnp.einsum(f"ipc,{j}{q}c->{result}", *flat, precision="highest") / channels
        overlap = overlap.reshape(*tile.same.shape, *positions * (1 + self.full))
        return tile.holding(overlap, jnp.zeros_like(overlap), self.full)


class _Diagonal(_Step):
    """Forget unequal positions, once no later layer needs them."""

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        return tile.diagonal()


class Limit(_Step):
    """The layers of a `Sequential` at infinite width, as `plan` leaves them."""

    runs: list[Run]

    def own_map(self, own: Own) -> tuple[Own, list[Any]]:
        return fold(lambda own, layer, _: layer.own_map(own), own, self.runs)

    def kernel_map(self, tile: Tile, left: list[Any], right: list[Any]) -> Tile:
        return self._pass(tile, left, right, lambda layer, tile: None)[0]

    def summarise(self, inputs: Inputs) -> tuple[Tile, Any]:
        """Each input's kernels with itself, and what `between` needs to know about it."""
        start = Tile(None, None, jnp.ones((len(inputs), 1), bool), own=True)
        own, summaries = self.own_map(Own(inputs, start))
        return own.tile, (inputs.rows, summaries)

    def between(self, left: Any, right: Any) -> Tile:
        """The kernels between two sets of inputs, from their summaries."""
        return self.kernel_map(_blank(left, right), left[1], right[1])

    def by_layer(self, summary: Any) -> Array:
        """The NNGP, averaged over equal positions, after each layer from the first random one."""

        def observe(layer: Layer, tile: Tile) -> Array | None:
            if isinstance(layer, _Step):
                return None
            return tile.diagonal().nngp.reshape(*tile.same.shape, -1).mean(-1)

        return by_layer(self._pass(_blank(summary, summary), summary[1], summary[1], observe)[1])

    def _pass(
        self, tile: Tile, left: Any, right: Any, observe: Callable[[Layer, Tile], Any]
    ) -> tuple[Tile, list[Any]]:
        def step(tile: Tile, layer: Layer, summaries: Any) -> tuple[Tile, Any]:
            tile = layer.kernel_map(tile, *summaries)
            return tile, observe(layer, tile)

        summaries = [tuple(zip(*both, strict=True)) for both in zip(left, right, strict=True)]
        return fold(step, tile, self.runs, summaries)


def _blank(left: Any, right: Any) -> Tile:
    return Tile(None, None, left[0][:, None] == right[0], own=False)


def law_of(inputs: Inputs, points: int, full: bool = True) -> Law:
    edges = inputs.graph.weights.shape[-1] if isinstance(inputs.graph, Edges) else 0
    masked, graphless = inputs.mask is not None, inputs.graph is None
    return Law(inputs.shape[1:], points, masked, None if graphless else edges, full=full)


def pair_needs(layers: Sequence[Layer], later: bool, masked: bool) -> list[bool]:
    """Whether unequal positions are needed before each layer, and after the last."""
    needs = accumulate(
        layers[::-1], lambda need, layer: layer.needs_pairs(need, masked), initial=later
    )
    return list(needs)[::-1]


def plan(layers: Sequence[Layer], law: Law, describe: Callable[[int], str]) -> tuple[Limit, Law]:
    """Take each layer to infinite width, keeping only the pairs of positions that matter."""
    needs = pair_needs(layers, law.full, law.masked)
    steps: list[Layer] = []
    # Steps can share a loop only if what passes between them has one form.
    forms: list[Any] = []

    def form(law: Law, full: bool) -> Any:
        return len(forms) if law.fixed else (law.shape[:-1], full and len(law.shape) > 1)

    def add(step: Layer, law: Law, full: bool) -> None:
        steps.append(step)
        forms.append(form(law, full))

    def begin(law: Law, full: bool) -> Law:
        law = law._replace(fixed=False)
        add(_Overlap(full), law, full)
        return _counted(law, math.prod(law.shape[:-1]) ** (1 + full))

    forms.append(form(law, True))
    if not (law.fixed or needs[0]) and len(law.shape) > 1:
        add(_Diagonal(), law, False)
    for index, layer in enumerate(layers):
        before, after = needs[index : index + 2]
        try:
            shape = layer.output_shape(law.shape)
            layer.check_job(law)
            if law.fixed and layer.deterministic:
                law = law._replace(shape=shape, masked=law.masked and len(shape) > 1)
                add(_Fixed(layer), law, False)
                continue
            if law.fixed and not layer.parts:
                law = begin(law, before)
            wide, law = layer.infinite(law._replace(full=after))
        except (NoTheoryError, InputError) as error:
            raise type(error)(f"{describe(index)}: {error}") from None
        law = law._replace(shape=shape, fixed=False, masked=law.masked and len(shape) > 1)
        law = _counted(law, math.prod(shape[:-1]) ** (1 + (before or after)))
        add(wide, law, before or after)
        if before and not after and len(shape) > 1:
            add(_Diagonal(), law, False)
    if law.fixed:
        law = begin(law, needs[-1])
    return Limit(find_runs(steps, forms)), law


def _counted(law: Law, entries: int) -> Law:
    return law._replace(largest=max(law.largest, entries), work=law.work + entries)
