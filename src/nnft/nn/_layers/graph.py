"""Aggregation over the edges of a graph."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nnft.errors import InputError
from nnft.nn._inputs import Edges, Graph, Inputs, as_graph, check_nodes, graph_count
from nnft.nn._layer import positions_of
from nnft.nn._layers.position_maps import PositionMap
from nnft.nn._limit.tile import Shape, Side, Signal
from nnft.nn._protocols.limit import Limit


class Aggregate(PositionMap):
    """out[j] = Σ graph[i, j]·h[i]. No self-loops or normalisation are added.

    `graph` is an array, a SciPy sparse matrix or `Edges`, shared by all inputs or with a first axis
    over them. Left out, each input brings its own, in `nn.Inputs`.
    """

    spec_type: ClassVar[str] = "aggregate"

    graph: Graph | None

    def __init__(self, graph: object = None) -> None:
        self.graph = as_graph(graph)

    @property
    def pointwise(self) -> bool:
        return self.graph is None or graph_count(self.graph) is None

    def output_shape(self, shape: Shape) -> Shape:
        nodes = math.prod(positions_of(shape))
        if self.graph is not None:
            check_nodes(self.graph, nodes)
        return shape

    def check_job(self, signal: Signal) -> None:
        if self.graph is None and signal.edges is None:
            raise _no_graph()
        self._check_count(signal.points)

    def _check_count(self, points: int) -> None:
        if self.graph is not None and graph_count(self.graph) not in (None, points):
            raise InputError(
                f"Aggregate holds {graph_count(self.graph)} graphs, but there are {points} inputs. "
                "Let each input bring its own: nn.Aggregate() and nn.Inputs(x, graph=…)."
            )

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        if self.graph is None:
            edges = signal.edges or 0
        else:
            edges = self.graph.weights.shape[-1] if isinstance(self.graph, Edges) else 0
        return self, signal._replace(
            largest=max(signal.largest, edges * math.prod(signal.shape[:-1]))
        )

    def per_input(self, inputs: Inputs) -> Graph | None:
        if self.graph is None:
            if inputs.graph is None:
                raise _no_graph()
            check_nodes(inputs.graph, math.prod(inputs.shape[1:-1]))
            return inputs.graph
        if self.pointwise:
            return None
        if inputs.rows is None:
            self._check_count(len(inputs))
            return self.graph
        return jax.tree.map(lambda array: jnp.asarray(array)[inputs.rows], self.graph)

    def act(self, array: Array, side: Side, per_input: Graph | None) -> Array:
        graph = self.graph if per_input is None else per_input
        positions = array.shape[side.first : side.first + side.rank]
        if not isinstance(graph, Edges):
            return side.multiply(jnp.asarray(graph).mT, array, positions)

        def send(nodes: Array, edges: Edges) -> Array:
            weights = jnp.asarray(edges.weights, nodes.dtype).reshape(-1, *[1] * (nodes.ndim - 1))
            messages = weights * nodes[edges.pairs[:, 0]]
            return jax.ops.segment_sum(messages, edges.pairs[:, 1], len(nodes))

        moved = side.batch, side.first
        flat = jnp.moveaxis(side.reshaped(array, (-1,)), moved, (0, 1))
        sent = jax.vmap(send, (0, None if per_input is None else 0))(flat, graph)
        return jnp.moveaxis(sent, (0, 1), moved).reshape(array.shape)


def _no_graph() -> InputError:
    return InputError(
        "Aggregate needs a graph. Pass nn.Inputs(x, graph=…) as the inputs, or give the layer one "
        "that all inputs share."
    )
