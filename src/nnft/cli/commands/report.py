"""`nnft report`."""

from typing import Annotated

import typer

from nnft.cli.loading.network import load_network
from nnft.cli.options import learning, positions, scale
from nnft.cli.options.data import Data, Drop, FileOptions, Header, Key, Standardize, Target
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


def report(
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
    drop: Drop = None,
    header: Header = None,
    key: Key = None,
    standardize: Standardize = False,
    input_shape: positions.InputShape = None,
    mask: positions.Mask = None,
    graph: positions.Graph = None,
    rows: Annotated[int, typer.Option(min=2, max=64, help="How many data rows to use.")] = 12,
    effort: Annotated[
        float, typer.Option(min=0.01, max=1000, help="Scales the samples behind the figures.")
    ] = 1.0,
    train: Annotated[
        bool, typer.Option("--train", help="Also train an ensemble on --target, and follow it.")
    ] = False,
    target: Target = None,
    classify: learning.Classify = None,
    train_rows: learning.TrainRows = None,
    optimizer: learning.Optimizer = None,
    learning_rate: Annotated[
        float | None, typer.Option(min=1e-12, help="The step size.  [default: a safe one, for gd]")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, help="Training steps.  [default: 32 to 256, by cost]"),
    ] = None,
    parameterization: learning.Parameterization = None,
    networks: learning.Networks = None,
    seed: Seed = 0,
    scheduler: scale.Scheduler = None,
    workers: scale.Workers = None,
    checkpoint: scale.Checkpoint = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Say whether a network is ordered, critical or chaotic, and how far it is from Gaussian.

    Without --data, the inputs are twelve points on a half circle. A --net that is no MLP gets
    a survey of its layers instead.
    """
    if out:
        check_output(out, data, spec_file(net), mask, graph)
    scale.check(scheduler, workers, checkpoint, out, data, spec_file(net), mask, graph)
    settings = {
        "learning_rate": learning_rate,
        "steps": steps,
        "parameterization": parameterization,
        "networks": networks,
    }
    if not train:
        learning.refuse_unused(
            "--train", classify=classify, train_rows=train_rows, optimizer=optimizer, **settings
        )
    mlp = MlpOptions(activation, slope, depth, width, sigma_w, sigma_b)
    model = ModelOptions(tokens, mode, seed)
    reading = FileOptions(
        drop=drop or [], header=header, key=key, standardize=standardize, target=target
    )
    network, inputs, x, _ = load_network(net, mlp, model, data, input_shape, mask, graph, **reading)

    from nnft import nn, sampling
    from nnft.cli.loading.task import Task, make_task
    from nnft.report import make

    task = make_task(inputs, data is None, classify, train_rows, seed, x) if train else None
    notes = [*inputs.notes, task.note] if task else inputs.notes

    # One job, so that one checkpoint holds the training, the diagnosis and the page's scans.
    @sampling.long_job("networks")
    def nnft_report(
        net: nn.Sequential,
        data: nn.Inputs,
        task: Task | None,
        optimizer: str | None,
        rows: int,
        seed: int,
        **settings: object,
    ) -> None:
        trained = learning.train(net, task, optimizer, seed, **settings) if task else None
        made = make(
            net,
            data,
            rows=rows,
            seed=seed,
            effort=effort,
            source=inputs.name,
            notes=notes,
            training=trained,
        )
        deliver(made, out, as_json)

    with scale.placed(scheduler, workers, checkpoint) as where:
        nnft_report(network, x, task, optimizer, rows, seed, **settings, **where)
