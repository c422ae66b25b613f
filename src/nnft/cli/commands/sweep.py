"""`nnft sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nnft.cli.options import learning, scale
from nnft.cli.options.data import Data, Drop, Header, Key, Standardize, Target
from nnft.cli.options.numbers import Seed, listed_values
from nnft.cli.options.output import Json, Out, check_output, deliver, write_output


def _list_option(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="LIST", help=text)


def sweep(
    activation: Annotated[str, _list_option("Names, as for `nnft report`.")] = "tanh",
    width: Annotated[str, _list_option("Units in each hidden layer.")] = "256",
    depth: Annotated[str, _list_option("Hidden layers.")] = "4",
    sigma_w: Annotated[str | None, _list_option("Weight deviation.  [default: critical]")] = None,
    sigma_b: Annotated[str | None, _list_option("Bias deviation.  [default: critical]")] = None,
    learning_rate: Annotated[str | None, _list_option("Trains.  [default: a safe one]")] = None,
    steps: Annotated[str | None, _list_option("Trains, for this long.  [default: 256]")] = None,
    data: Data = None,
    target: Target = None,
    drop: Drop = None,
    header: Header = None,
    key: Key = None,
    standardize: Standardize = False,
    classify: learning.Classify = None,
    train_rows: learning.TrainRows = None,
    optimizer: learning.Optimizer = None,
    parameterization: learning.Parameterization = None,
    networks: learning.Networks = None,
    samples: Annotated[
        int, typer.Option(min=0, help="Networks to draw at each setting; 0 for theory alone.")
    ] = 4000,
    seed: Seed = 0,
    scheduler: scale.Scheduler = None,
    workers: scale.Workers = None,
    checkpoint: scale.Checkpoint = None,
    csv: Annotated[Path | None, typer.Option(dir_okay=False, help="Write a tidy table.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Calculate, measure and perhaps train MLPs at every combination of the settings.

    A LIST is one value, values separated by commas, FIRST:LAST:COUNT for even steps, or
    FIRST:LAST:COUNT:log for even ratios. --target, --learning-rate or --steps turns training on.
    """
    settings: dict[str, Any] = {
        "activation": [name.strip() for name in activation.split(",")],
        "width": listed_values("--width", width, 1, 1e9, whole=True),
        "depth": listed_values("--depth", depth, 1, 1e4, whole=True),
        "sigma_w": listed_values("--sigma-w", sigma_w, 1e-6, 1e3),
        "sigma_b": listed_values("--sigma-b", sigma_b, 0, 1e3),
        "learning_rate": listed_values("--learning-rate", learning_rate, 1e-12, 1e9),
        "steps": listed_values("--steps", steps or "256", 0, 1e9, whole=True),
    }
    if out:
        check_output(out, data)
    if csv:
        check_output(csv, data, option="--csv", suffixes=(".csv",))
    scale.check(scheduler, workers, checkpoint, out, csv, data)

    from nnft.tables.reading import load

    inputs = load(
        data, drop=drop or [], header=header, key=key, standardize=standardize, target=target
    )
    settings["x"], notes = inputs.x, inputs.notes
    if target or learning_rate or steps:
        from nnft.cli.loading.task import make_task

        split, note = make_task(inputs, data is None, classify, train_rows, seed)
        notes = [*notes, note]
        settings |= {
            **split._asdict(),
            "optimizer": learning.optimizer(optimizer, has_rate=learning_rate is not None),
            "parameterization": parameterization or "ntk",
            "networks": networks,
        }
    else:
        learning.refuse_unused(
            "--target, --learning-rate or --steps",
            classify=classify,
            train_rows=train_rows,
            optimizer=optimizer,
            parameterization=parameterization,
            networks=networks,
        )

    from nnft import report, theory

    with scale.placed(scheduler, workers, checkpoint) as where:
        found = theory.sweep(**settings, samples=samples, seed=seed, **where)
    result = report.SweepReport(found, inputs.name, notes)
    if csv:
        write_output(csv, result.csv())
    deliver(result, out, as_json)
    if csv and not as_json:
        typer.echo(f"Wrote {csv}" if out else f"\nWrote {csv}")
