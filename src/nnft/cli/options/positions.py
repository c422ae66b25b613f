"""Inputs that have positions: their shape, masks and graphs."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

from nnft.cli.options.data import FileOptions
from nnft.cli.options.numbers import whole_numbers
from nnft.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Float

    from nnft import nn
    from nnft.tables.reading import Dataset

InputShape = Annotated[
    str | None,
    typer.Option(
        metavar="N,N,…",
        help="The shape of one input, channels last, such as 8,8,1. For a --net model, "
        "as that model takes it.  [default: as in the file]",
    ),
]
Mask = Annotated[
    Path | None,
    typer.Option(
        exists=True, dir_okay=False, help="A .npy file (inputs, positions…), 0 at padding."
    ),
]
Graph = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="A .npy file (inputs, nodes, nodes) of edges."),
]

# For the built-in inputs, the first that fits is used: vectors, sequences, images and volumes.
_SEQUENCE_SHAPE = (16, 4)
_USUAL_SHAPES = (2,), _SEQUENCE_SHAPE, (16, 16, 3), (32, 32, 3), (8, 8, 8, 3)
_NODE_FEATURES = 4


def load_for(
    net: "nn.Sequential",
    data: Path | None,
    shape: str | None,
    mask: Path | None = None,
    graph: Path | None = None,
    **reading: Unpack[FileOptions],
) -> tuple["Dataset", "nn.Inputs"]:
    """The data as read, and as the network takes it."""
    from nnft import nn
    from nnft.tables.reading import load

    spatial = any(layer.spatial for layer in net.walk())
    sizes: tuple[int, ...] | None
    if shape:
        sizes = _sizes(shape)
    elif data is None:
        sizes = _usual_shape(net)
    else:
        sizes = () if spatial else None  # as in the file, or flat
    read = load(data, shape=sizes, **reading)
    try:
        net.check_shape("--data", read.x.shape)
    except InputError as error:
        if not spatial and read.x.ndim > 2:
            raise InputError("This network takes flat inputs: leave out --input-shape.") from None
        raise InputError(f"{error} --input-shape sets the shape of one input.") from None
    masks = load(mask, shape=()).x if mask else None
    graphs = load(graph, shape=()).x if graph else None
    needs_graphs = any(
        isinstance(layer, nn.Aggregate) and layer.graph is None for layer in net.walk()
    )
    if needs_graphs and data is None and graph is None:
        graphs = _rings(len(read.x), nodes=math.prod(read.x.shape[1:-1]))
    return read, nn.Inputs(read.x, masks, graphs)


def _rings(count: int, nodes: int) -> "Float[np.ndarray, 'count nodes nodes']":
    """Graphs in which each node takes the mean of itself and its two neighbours."""
    import numpy as np

    ring = sum(np.roll(np.eye(nodes), step, 0) for step in (-1, 0, 1)) / 3
    return np.broadcast_to(ring, (count, nodes, nodes))


def _sizes(text: str) -> tuple[int, ...]:
    shape = whole_numbers("--input-shape", text)
    if math.prod(shape) > 10**7 or len(shape) > 8:
        raise InputError("--input-shape may have at most 8 axes and ten million numbers.")
    return shape


def _usual_shape(net: "nn.Sequential") -> tuple[int, ...]:
    """A shape for the built-in inputs."""
    graphs = (getattr(layer, "graph", ()) for layer in net.walk())
    graph_shapes = [
        (graph.shape[-1], _NODE_FEATURES) for graph in graphs if hasattr(graph, "shape")
    ]
    for shape in (*_USUAL_SHAPES, *graph_shapes):
        try:
            net.check_shape("x", (1, *shape))
        except InputError:
            continue
        return shape
    return _SEQUENCE_SHAPE
