"""`nnft report`."""

from typing import Annotated

import typer

from nnft.cli import _options as options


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
    rows: Annotated[int, typer.Option(min=2, max=64, help="How many data rows to use.")] = 12,
    effort: Annotated[
        float, typer.Option(min=0.01, max=1000, help="Scales the samples behind the figures.")
    ] = 1.0,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a network is ordered, critical or chaotic, and how far it is from Gaussian.

    Without --data, the inputs are twelve points on a half circle.
    """
    from nnft.cli._data import load

    if out:
        options.check_output(out, data, net)
    inputs = load(data, drop=drop or [], header=header, key=key, standardize=standardize)
    network = options.network(net, activation, slope, depth, width, sigma_w, sigma_b)

    from nnft.report import make

    result = make(
        network,
        inputs.x,
        rows=rows,
        seed=seed,
        effort=effort,
        source=inputs.name,
        notes=inputs.notes,
    )
    options.deliver(result, out, as_json)
