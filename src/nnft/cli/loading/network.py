"""The network of `nnft report` and `nnft kernel`, with its inputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Unpack

from nnft.cli.options import positions
from nnft.cli.options.data import FileOptions
from nnft.cli.options.network import (
    MlpOptions,
    ModelOptions,
    chosen_network,
    names_model,
    spec_file,
)
from nnft.errors import InputError

if TYPE_CHECKING:
    from nnft import nn
    from nnft.tables.reading import Dataset


class Loaded(NamedTuple):
    network: "nn.Sequential"
    rows: "Dataset"
    inputs: "nn.Inputs"
    read: Callable[..., tuple["Dataset", "nn.Inputs"]]
    """Reads another file in the same way, given its path and `FileOptions`."""


def load_network(
    net: str | None,
    mlp: MlpOptions,
    model: ModelOptions,
    data: Path | None,
    shape: str | None,
    mask: Path | None,
    graph: Path | None,
    **reading: Unpack[FileOptions],
) -> Loaded:
    if net is not None and any(value is not None for value in mlp):
        raise InputError(
            "--net describes the whole network. Leave out --activation, --slope, --depth, "
            "--width, --sigma-w and --sigma-b."
        )
    if net is not None and names_model(net):
        from nnft.cli.loading.converted import converted

        if graph:
            raise InputError("--graph goes with a spec, and not with a model.")
        found, rows = converted(net, model, data, shape, **reading)
        return Loaded(found.conversion.net, *found.inputs(rows, mask), found.read)
    if model.tokens or model.mode:
        raise InputError("--tokens and --mode need a model: --net FILE.py:NAME or hf:NAME.")
    network = chosen_network(spec_file(net), mlp)
    rows, inputs = positions.load_for(network, data, shape, mask, graph, **reading)
    return Loaded(network, rows, inputs, partial(positions.load_for, network, shape=shape))
