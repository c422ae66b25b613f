"""`nnft kernel`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nnft import _files
from nnft.cli.loading.network import load_network
from nnft.cli.options import positions, scale
from nnft.cli.options.data import Data, Drop, FileOptions, Header, Key, Standardize
from nnft.cli.options.network import (
    Activation,
    Depth,
    MlpOptions,
    Mode,
    ModelOptions,
    Net,
    SigmaB,
    SigmaW,
    Slope,
    Tokens,
    Width,
    spec_file,
)
from nnft.cli.options.numbers import Seed
from nnft.cli.options.output import Json, Out, check_output, deliver
from nnft.errors import InputError, NoTheoryError

if TYPE_CHECKING:
    from nnft import nn


def kernel(
    activation: Activation = None,
    slope: Slope = None,
    depth: Depth = None,
    width: Width = None,
    sigma_w: SigmaW = None,
    sigma_b: SigmaB = None,
    net: Net = None,
    tokens: Tokens = None,
    mode: Mode = None,
    data: Data = None,
    against: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Inputs for the columns, read as --data is."
        ),
    ] = None,
    drop: Drop = None,
    header: Header = None,
    key: Key = None,
    standardize: Standardize = False,
    input_shape: positions.InputShape = None,
    mask: positions.Mask = None,
    graph: positions.Graph = None,
    kind: Annotated[Literal["ntk", "nngp", "both"], typer.Option(help="Which kernel.")] = "ntk",
    save: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="A .npy file for the matrix, which may exceed RAM."),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=32, help="Average this many finite networks, and save errors as NAME.error.npy."
        ),
    ] = None,
    dtype: Annotated[Literal["float64", "float32"], typer.Option(help="Precision.")] = "float64",
    memory: Annotated[str, typer.Option(help="Working memory beyond data and result.")] = "4GB",
    seed: Seed = 0,
    scheduler: scale.Scheduler = None,
    workers: scale.Workers = None,
    checkpoint: scale.Checkpoint = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Calculate the infinite-width NTK or NNGP of a network on your data.

    With --kind both, the saved array's first axis is (NNGP, NTK). A kernel that has no formula
    comes with errors, which are saved as NAME.error.npy. A --net FILE.py:NAME RUNS that file.
    """
    given = data, against, spec_file(net), mask, graph
    files = [save] if save else []
    if save and samples:
        files.append(_error_file(save))
    for path in files:
        check_output(path, *given, option="--save", suffixes=(".npy",))
    if out:
        check_output(out, *given)
    scale.check(scheduler, workers, checkpoint, out, *files, *given)
    if against and (mask or graph or not data):
        raise InputError("--against needs --data, and takes no --mask or --graph.")
    mlp = MlpOptions(activation, slope, depth, width, sigma_w, sigma_b)
    model = ModelOptions(tokens, mode, seed)
    reading = FileOptions(drop=drop or [], header=header, key=key)
    network, read, x1, read_other = load_network(
        net, mlp, model, data, input_shape, mask, graph, **reading
    )
    x2, notes = None, read.notes
    if against:
        reading["columns"] = read.columns  # so that the two files are matched by their headers
        other, x2 = read_other(against, **reading)
        notes = list(dict.fromkeys(notes + other.notes))

    from nnft import kernels
    from nnft.nn._inputs import matched
    from nnft.report.kernel import KernelReport
    from nnft.tables.reading import STANDARDIZED, standardized

    if standardize:  # both sets by the statistics of --data, or they could not be compared
        if x2 is not None:
            matched(x1, x2)
            x2 = x2.with_values(standardized(x2.x, read.x))
        x1 = x1.with_values(standardized(read.x, read.x))
        notes = [*notes, STANDARDIZED]
    settings: dict[str, Any] = {"kind": kind, "dtype": dtype, "memory": memory}
    with scale.placed(scheduler, workers, checkpoint) as where:
        if samples:
            found = kernels.estimate(network, x1, x2, samples, seed, **settings, **where)
        else:
            try:
                found = kernels.kernel(network, x1, x2, out=save, **settings, **where)
            except NoTheoryError:
                if save:
                    files.append(_error_file(save))
                    check_output(files[-1], *given, option="--save", suffixes=(".npy",))
                found = _limit(network, x1, x2, kind=kind, seed=seed, memory=memory, **where)
    if len(files) > 1:
        _save_estimates(found, files, dtype)
    deliver(KernelReport(found, read.name, list(map(str, files)), notes), out, as_json)


def _error_file(save: Path) -> Path:
    return save.with_suffix(".error.npy")


def _limit(
    network: "nn.Sequential", x1: "nn.Inputs", x2: "nn.Inputs | None", **settings: Any
) -> "nn.Kernel":
    from nnft import kernels

    try:
        return kernels.limit(network, x1, x2, **settings)
    except NoTheoryError as error:
        raise NoTheoryError(f"{error} Here, add --samples 256.") from None


def _save_estimates(found: "nn.Kernel", files: list[Path], dtype: str) -> None:
    """Values go to the first file, and errors to the second. Two kernels are stacked."""
    import numpy as np

    estimates = [estimate for estimate in found if estimate is not None]
    values = [estimate.value for estimate in estimates]
    errors = [estimate.error for estimate in estimates]
    for path, matrices in zip(files, (values, errors), strict=True):
        stacked = np.array(matrices, dtype)
        with _files.replacing(path) as file:
            np.save(file, stacked if len(stacked) > 1 else stacked[0])
