"""The training options that `report` and `sweep` share, and the task that they resolve to."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from nnft.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import optax

    from nnft import _seeds, nn
    from nnft.tables.reading import Dataset
    from nnft.theory._training.result import Training

_MOST_CLASSES = 100
_MOST_DETECTED_CLASSES = 20  # more whole numbers than this are taken for a quantity
_DEFAULT_ROWS = 128
_TEST_SHARE = 0.25
_BUILT_IN_POINTS = 64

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


class Split(NamedTuple):
    """Inputs and targets to train on and to test on, in the order that `theory.train` takes."""

    x: "np.ndarray | nn.Inputs"
    y: "np.ndarray"
    x_test: "np.ndarray | nn.Inputs"
    y_test: "np.ndarray"


class Task(NamedTuple):
    """What to learn, and a sentence that says so."""

    split: Split
    note: str


def task(
    inputs: "Dataset",
    built_in: bool,
    classify: bool | None,
    most_rows: int | None,
    seed: int,
    context: "nn.Inputs | None" = None,
) -> Task:
    """A seeded split of the rows. Classes become one-hot rows, and numbers are standardised.

    Args:
        inputs: The data as read.
        built_in: Whether no file was given. The task is then sin 3θ on a half circle.
        classify: Whether the targets name classes. None decides from their values.
        most_rows: The most rows to train on, and to test on.
        seed: Fixes the split.
        context: Holds the inputs' masks and graphs.
    """
    import numpy as np

    from nnft.tables.reading import half_circle

    if built_in:
        x = half_circle(inputs.x.shape[1:], _BUILT_IN_POINTS)
        y = np.sin(3 * np.linspace(0, np.pi, _BUILT_IN_POINTS, endpoint=False))
    elif inputs.y is None:
        raise InputError("Training needs targets. Name their column with --target.")
    else:
        x, y = inputs.x, inputs.y
    rows: np.ndarray | nn.Inputs = x
    if context is not None:
        rows = context[np.arange(len(x)) % len(context)].with_values(x)
    if len(x) < 4:
        raise InputError(f"Training needs at least 4 rows, but the data has {len(x)}.")
    classify = _is_classification(y, classify)

    most_rows = most_rows or _DEFAULT_ROWS
    order = _seeds.generator(seed).permutation(len(x))
    count = min(most_rows, round((1 - _TEST_SHARE) * len(x)))
    train, test = order[:count], order[count : count + most_rows]
    if classify:
        targets, kind = _encoded_classes(y)
    else:
        targets = (y - y[train].mean()) / (y[train].std() or 1)
        kind = "sin 3θ on a half circle, standardised" if built_in else "the target, standardised"
    note = f"Training fits {kind}, on {len(train):,} rows; {len(test):,} others are the test."
    return Task(Split(rows[train], targets[train], rows[test], targets[test]), note)


def _is_classification(y: "np.ndarray", chosen: bool | None) -> bool:
    """The user's choice if the targets allow it, or else whether they look like classes."""
    import numpy as np

    values, numeric = np.unique(y), y.dtype.kind in "biuf"
    if len(values) < 2:
        raise InputError("The --target column has only one value, so there is nothing to learn.")
    if chosen is None:
        few = len(values) <= min(_MOST_DETECTED_CLASSES, len(y) / 2)
        chosen = not numeric or (few and not (values % 1).any())
    if not (chosen or numeric):
        raise InputError("--regress needs numbers, but the --target column holds text.")
    if chosen and len(values) > _MOST_CLASSES:
        raise InputError(
            f"The --target column has {len(values):,} different values, and the limit for "
            f"classes is {_MOST_CLASSES}. Check the column, or use --regress for numbers."
        )
    return chosen


def _encoded_classes(y: "np.ndarray") -> tuple["np.ndarray", str]:
    """Targets for the squared error, and their description."""
    import numpy as np

    classes, codes = np.unique(y, return_inverse=True)
    count = len(classes)
    if count == 2:
        return 2.0 * codes - 1, "2 classes, as ±1"
    return np.eye(count)[codes] - 1 / count, f"{count} classes, as centred one-hot rows"


def train(
    net: "nn.Sequential", task: Task, method: str | None, seed: int, **settings: Any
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
