"""What a command trains on: a split of the rows, with classes encoded or numbers standardised."""

from typing import NamedTuple

import numpy as np

from nnft import _seeds, nn
from nnft.errors import InputError
from nnft.tables.built_in import half_circle
from nnft.tables.reading import Dataset

_MOST_CLASSES = 100
_MOST_DETECTED_CLASSES = 20  # more whole numbers than this are taken for a quantity
_DEFAULT_ROWS = 128
_TEST_SHARE = 0.25
_BUILT_IN_POINTS = 64


class Split(NamedTuple):
    """Inputs and targets to train on and to test on, in the order that `theory.train` takes."""

    x: np.ndarray | nn.Inputs
    y: np.ndarray
    x_test: np.ndarray | nn.Inputs
    y_test: np.ndarray


class Task(NamedTuple):
    """What to learn, and a sentence that says so."""

    split: Split
    note: str


def make_task(
    inputs: Dataset,
    built_in: bool,
    classify: bool | None,
    most_rows: int | None,
    seed: int,
    context: nn.Inputs | None = None,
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


def _is_classification(y: np.ndarray, chosen: bool | None) -> bool:
    """The user's choice if the targets allow it, or else whether they look like classes."""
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


def _encoded_classes(y: np.ndarray) -> tuple[np.ndarray, str]:
    """Targets for the squared error, and their description."""
    classes, codes = np.unique(y, return_inverse=True)
    count = len(classes)
    if count == 2:
        return 2.0 * codes - 1, "2 classes, as ±1"
    return np.eye(count)[codes] - 1 / count, f"{count} classes, as centred one-hot rows"
