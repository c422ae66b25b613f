"""`nnft report`."""

from typing import Annotated

import typer

from nnft.cli import _learning as learning
from nnft.cli import _options as options
from nnft.cli import _positions as positions
from nnft.errors import InputError


def report(
    activation: options.Activation = None,
    slope: options.Slope = None,
    depth: options.Depth = None,
    width: options.Width = None,
    sigma_w: options.SigmaW = None,
    sigma_b: options.SigmaB = None,
    net: options.Net = None,
    data: options.Data = None,
    drop: options.Drop = None,
    header: options.Header = None,
    key: options.Key = None,
    standardize: options.Standardize = False,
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
    target: options.Target = None,
    classify: learning.Classify = None,
    train_rows: learning.TrainRows = None,
    optimizer: learning.Optimizer = None,
    learning_rate: Annotated[
        float | None, typer.Option(min=1e-12, help="The step size.  [default: a safe one, for gd]")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Training steps.  [default: 256]")
    ] = None,
    parameterization: learning.Parameterization = None,
    networks: learning.Networks = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a network is ordered, critical or chaotic, and how far it is from Gaussian.

    Without --data, the inputs are twelve points on a half circle. A --net that is no MLP gets
    a survey of its layers instead.
    """
    if out:
        options.check_output(out, data, net, mask, graph)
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
    if train and (mask or graph):
        raise InputError("--train takes no --mask or --graph.")
    network = options.network(net, activation, slope, depth, width, sigma_w, sigma_b)
    reading = {"drop": drop or [], "header": header, "key": key, "standardize": standardize}
    inputs, x = positions.load_for(
        network, data, input_shape, mask, graph, target=target, **reading
    )

    from nnft.report import make

    training, notes = None, inputs.notes
    if train:
        task = learning.task(inputs, data is None, classify, train_rows, seed)
        training, notes = (
            learning.train(network, task, optimizer, seed, **settings),
            [*notes, task.note],
        )
    result = make(
        network,
        x,
        rows=rows,
        seed=seed,
        effort=effort,
        source=inputs.name,
        notes=notes,
        training=training,
    )
    options.deliver(result, out, as_json)
