"""The training options that `report` and `sweep` share."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nnft.errors import InputError

if TYPE_CHECKING:
    import optax

    from nnft import nn
    from nnft.cli.loading.task import Task
    from nnft.theory._training.result import Training


Optimizer = Annotated[
    Literal["gd", "momentum", "adam"] | None,
    typer.Option(help="Plain gradient descent, momentum 0.9, or Adam.  [default: gd]"),
]
Parameterization = Annotated[
    Literal["ntk", "standard", "mup"] | None,
    typer.Option(help="What the optimiser steps in; mup is maximal update.  [default: ntk]"),
]
Networks = Annotated[
    int | None,
    typer.Option(min=8, max=10**6, help="How many to train.  [default: 8 to 256, by cost]"),
]
TrainRows = Annotated[
    int | None,
    typer.Option(min=2, help="The most rows to train on, and to test on.  [default: 128]"),
]
Classify = Annotated[
    bool | None,
    typer.Option(
        "--classify/--regress",
        help="Whether the target names classes.  [default: if text, or up to 20 integers]",
    ),
]


def train(
    net: "nn.Sequential", task: "Task", method: str | None, seed: int, **settings: Any
) -> "Training":
    """`theory.train`, with the read-out resized to the targets. None is a default setting."""
    from nnft import nn, theory
    from nnft._pytrees import replaced

    if isinstance(last := net.layers[-1], nn.Dense):
        net = nn.Sequential(*net.layers[:-1], replaced(last, width=task.split.y[0].size))
    given = {name: value for name, value in settings.items() if value is not None}
    chosen = optimizer(method, has_rate="learning_rate" in given)
    return theory.train(net, *task.split, optimizer=chosen, seed=seed, **given)


def optimizer(name: str | None, has_rate: bool) -> "optax.GradientTransformation | None":
    """The optax optimiser at rate 1, which the learning rate multiplies. None for plain gd."""
    if name in (None, "gd"):
        return None
    if not has_rate:
        raise InputError(f"--optimizer {name} needs a --learning-rate. Only gd has a default.")
    import optax

    return optax.adam(1.0) if name == "adam" else optax.sgd(1.0, momentum=0.9)


def refuse_unused(needs: str, **options: object) -> None:
    """Options that would be ignored are a mistake."""
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(
            f"--{given[0].replace('_', '-')} applies to training, so it needs {needs}."
        )
