"""Inputs that bring their own mask or graph."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks
from nnft._pytrees import replaced
from nnft.errors import InputError
from nnft.nn._settings import numbers

if TYPE_CHECKING:
    AnyArray: TypeAlias = Any  # no checker can tell which of the two a layer is given
else:
    AnyArray = Array | np.ndarray  # NumPy's on the host, and JAX's inside compiled code

Mask = Bool[Array, "inputs ..."]
"""True at real positions, and false at padding."""


class Edges(eqx.Module):
    """A sparse graph. `pairs`, of shape (edges, 2), holds the node numbers (from, to).

    With a first axis over inputs there is one graph for each. A pair with a −1 is padding.
    """

    pairs: Int[np.ndarray, "*inputs edges 2"]
    weights: Float[np.ndarray, "*inputs edges"]

    def __init__(self, pairs: ArrayLike, weights: ArrayLike | None = None) -> None:
        ends = numbers("pairs", pairs)
        if ends.ndim not in (2, 3) or ends.shape[-1] != 2:
            raise InputError(f"`pairs` must have shape (edges, 2), but has shape {ends.shape}.")
        if isinstance(ends, np.ndarray) and ((ends % 1 != 0) | (ends < -1) | (ends > 2e9)).any():
            raise InputError("`pairs` must hold node numbers, or −1 for padding.")
        given = np.ones(ends.shape[:-1]) if weights is None else numbers("weights", weights)
        if given.shape != ends.shape[:-1]:
            raise InputError(f"`weights` must have shape {ends.shape[:-1]}, one for each pair.")
        self.pairs = ends.clip(0).astype(np.int32)
        self.weights = given * (ends >= 0).all(-1)


Graph = Edges | Float[np.ndarray, "*inputs nodes nodes"]
"""Sparse or dense; one for all inputs, or one for each."""


def as_graph(graph: object) -> Graph | None:
    """`Edges`, from those or a SciPy sparse matrix, or else a square array."""
    if graph is None or isinstance(graph, Edges):
        return graph
    if hasattr(graph, "tocoo"):
        sparse = graph.tocoo()
        return Edges(np.column_stack([sparse.row, sparse.col]), sparse.data)
    matrix = numbers("graph", graph)
    if matrix.ndim not in (2, 3) or matrix.shape[-1] != matrix.shape[-2]:
        raise InputError(
            f"`graph` must have shape (nodes, nodes) or (inputs, nodes, nodes), but has shape "
            f"{matrix.shape}. For a list of edges, pass nn.Edges(pairs)."
        )
    return matrix


def graph_count(graph: Graph) -> int | None:
    """The number of graphs, or None for a single one that all inputs share."""
    array = graph.pairs if isinstance(graph, Edges) else graph
    return len(array) if array.ndim == 3 else None


def check_nodes(graph: Graph, nodes: int) -> None:
    """Refuse a graph that does not fit inputs with this many positions."""
    if not isinstance(graph, Edges):
        if graph.shape[-1] != nodes:
            raise InputError(f"The graph has {graph.shape[-1]} nodes, but the input has {nodes}.")
    elif isinstance(graph.pairs, np.ndarray) and graph.pairs.max(initial=0) >= nodes:
        raise InputError(
            f"An edge names node {graph.pairs.max()}, but the input has nodes 0 to {nodes - 1}."
        )


class Inputs(eqx.Module):
    """Inputs `x` of shape (P, positions…, channels), each with its own mask or graph.

    `mask`, of shape (P, positions…), is true at real positions and false at padding. `graph` is an
    array (P, nodes, nodes), where [p, i, j] weighs the edge from node i to node j, or `Edges`.
    Indexing selects inputs, as it does on an array.

    Examples:
        >>> import numpy as np
        >>> from nnft import nn
        >>> sentences = nn.Inputs.padded([np.ones((3, 2)), np.ones((1, 2))])
        >>> sentences.mask.tolist()
        [[True, True, True], [True, False, False]]
    """

    x: Float[AnyArray, "P ... channels"]
    mask: Bool[AnyArray, "P ..."] | None
    graph: Graph | None
    rows: Int[AnyArray, " P"]
    """Each input's number in the whole job, once it has been cut into tiles. None until then."""

    def __init__(self, x: object, mask: object = None, graph: object = None) -> None:
        if isinstance(x, np.ndarray):
            self.x = _checks.snapshot("x", x)
        else:
            self.x = x if isinstance(x, Array) else numbers("x", x)
        self.mask = None if mask is None else numbers("mask", mask) != 0
        self.graph, self.rows = as_graph(graph), None
        shape = self.x.shape
        if self.mask is not None and (self.mask.shape != shape[:-1] or len(shape) < 3):
            raise InputError(
                f"`mask` has shape {self.mask.shape}, but `x` has shape {shape}. They must be "
                "(inputs, positions…) and (inputs, positions…, channels)."
            )
        if self.graph is not None:
            if len(shape) < 3 or graph_count(self.graph) != shape[0]:
                raise InputError(
                    "`graph` must hold one graph for each input, and `x` must have shape "
                    "(inputs, nodes, channels). Give a shared graph to nn.Aggregate."
                )
            check_nodes(self.graph, int(np.prod(shape[1:-1])))

    @classmethod
    def padded(cls, items: Sequence[ArrayLike], graphs: Sequence[object] | None = None) -> "Inputs":
        """Sequences, images or graphs of unequal size, padded at the end and masked."""
        items = _checks.instance("items", items, Iterable, "a list of arrays")
        arrays = [numbers("items", item) for item in items]
        if len({(a.ndim, a.shape[-1:]) for a in arrays}) != 1 or arrays[0].ndim < 2:
            raise InputError("`items` must be arrays (positions…, channels) with equal channels.")
        x, mask = _stack(arrays), _stack([np.ones(a.shape[:-1], bool) for a in arrays])
        if graphs is None:
            return cls(x, mask)
        graphs = _checks.instance("graphs", graphs, Iterable, "a list of graphs")
        given = [as_graph(graph) for graph in graphs]
        if len(given) != len(arrays) or len({type(graph) for graph in given}) != 1:
            raise InputError("`graphs` needs one graph for each item, all dense or all sparse.")
        for graph, array in zip(given, arrays, strict=True):
            if graph is not None:
                check_nodes(graph, len(array))
        return cls(x, mask, jax.tree.map(lambda *leaves: _stack(leaves), *given))

    def __repr__(self) -> str:
        extras = [name for name in ("mask", "graph") if getattr(self, name) is not None]
        return f"Inputs({', '.join([f'shape={np.shape(self.x)}', *extras])})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | ArrayLike) -> "Inputs":
        return jax.tree.map(lambda array: array[rows], self)

    def with_values(self, x: Array | np.ndarray | None) -> "Inputs":
        """The same masks and graphs, with other values."""
        return replaced(self, x=x)

    def zeroed(self) -> Array:
        """The values, with zeros at padding."""
        return self.x if self.mask is None else jnp.where(self.mask[..., None], self.x, 0)

    def joined(self, other: "Inputs") -> "Inputs":
        """These inputs, then the others."""
        return jax.tree.map(lambda a, b: _stack([*a, *b]), self, other)


def sharing_masks(signals: Sequence[Inputs], x: Array) -> Inputs:
    """`x`, which is real only where all of these signals are."""
    masks = [signal.mask for signal in signals if signal.mask is not None]
    return replaced(signals[0], x=x, mask=reduce(jnp.logical_and, masks) if masks else None)


def _stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of unequal shape, padded with zeros."""
    shape = map(max, zip(*(array.shape for array in arrays), strict=True))
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked[index : index + 1][:, *(slice(n) for n in array.shape)] = array
    return stacked


def _borrowed(x: np.ndarray) -> Inputs:
    """`Inputs` for the length of one call, which need no copy."""
    return Inputs(np.empty(0)).with_values(x)


def as_inputs(x: object) -> Inputs:
    """Floating-point `Inputs` in JAX, with zeros at padding. Nothing is checked."""
    if isinstance(x, np.ndarray):
        x = _borrowed(x)
    inputs = x if isinstance(x, Inputs) else Inputs(x)
    values = inputs.x
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise InputError(f"The inputs must be real, but their dtype is {values.dtype}.")
    # Whole numbers become floats first, since JAX would wrap 64-bit ones around without x64.
    floating = jnp.issubdtype(values.dtype, jnp.floating)
    values = jnp.asarray(values if floating else values.astype(jnp.result_type(float)))
    return inputs.with_values(inputs.with_values(values).zeroed())


def checked_inputs(name: str, x: ArrayLike | Inputs, dtype: DTypeLike = "float64") -> Inputs:
    """Finite `Inputs` in NumPy. What stands at padding is ignored."""
    _checks.concrete(name, x)
    if not isinstance(x, Inputs):
        return _borrowed(_checks.inputs(name, x, dtype))
    inputs = jax.tree.map(np.asarray, x)
    if inputs.mask is None:
        return inputs.with_values(_checks.inputs(name, inputs.x, dtype))
    if not (real := inputs.mask.reshape(len(inputs), -1).any(1)).all():
        raise InputError(
            f"The mask of `{name}` hides all of input {real.argmin()}. True marks a real position."
        )
    values = np.where(inputs.mask[..., None], inputs.x, 0)
    return inputs.with_values(_checks.inputs(name, values, dtype))


def matched(first: Inputs, second: Inputs) -> tuple[Inputs, Inputs]:
    """Two sets that can be compared: numbered, padded to one size, both masked if one is."""
    if first.shape[-1] != second.shape[-1]:
        raise InputError(f"`x2` has {second.shape[-1]} features, but `x1` has {first.shape[-1]}.")
    if isinstance(first.graph, Edges) != isinstance(second.graph, Edges) or (
        (first.graph is None) != (second.graph is None)
    ):
        raise InputError("Give both `x1` and `x2` dense graphs, or both sparse ones, or neither.")
    masked = first.mask is not None or second.mask is not None
    if first.shape[1:] != second.shape[1:] and not (masked and first.x.ndim == second.x.ndim):
        raise InputError(
            f"Each input of `x2` has shape {second.shape[1:]}, but those of `x1` have "
            f"{first.shape[1:]}. For unequal sizes, use nn.Inputs.padded."
        )
    both = []
    for inputs, start in (first, 0), (second, len(first)):
        mask = np.ones(inputs.shape[:-1], bool) if masked and inputs.mask is None else inputs.mask
        both.append(replaced(inputs, mask=mask, rows=np.arange(len(inputs), dtype="int32") + start))
    first, second = both
    return jax.tree.map(_grown, first, second), jax.tree.map(_grown, second, first)


def _grown(array: Array | np.ndarray, like: Array | np.ndarray) -> Array | np.ndarray:
    """`array`, padded with zeros to be at least as large as `like` along all but the first axis."""
    gaps = [(0, max(m - n, 0)) for n, m in zip(array.shape[1:], like.shape[1:], strict=True)]
    pad = np.pad if isinstance(array, np.ndarray) else jnp.pad
    return pad(array, [(0, 0), *gaps]) if any(gap for _, gap in gaps) else array


def check_rows(name: str, shape: tuple[int, ...]) -> None:
    """Refuse inputs of this shape unless they are flat: (inputs, features)."""
    if len(shape) != 2:
        raise InputError(
            f"`{name}` must have shape (inputs, features), but has shape {shape}. Start the "
            f"network with nn.Flatten(), or use {name}.reshape(len({name}), -1)."
        )
