"""`--data`: a file of inputs as a matrix of finite numbers, or an error that names the cell."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnft.cli._array_table import read_array
from nnft.cli._table import Table, check_size
from nnft.errors import InputError, TooLargeError

STANDARDIZED = "Every column was standardised."
_LABEL_NAMES = {"label", "labels", "target", "class", "y", "id"}


class Inputs(NamedTuple):
    x: np.ndarray
    name: str
    notes: list[str]
    """What was done to the data, or deserves a look."""
    y: np.ndarray | None = None
    """The target column, as numbers or else as text."""
    columns: Sequence[str] = ()
    """The features' names, if the file names each differently."""


def load(
    path: Path | None,
    *,
    drop: Sequence[str] = (),
    header: bool | None = None,
    key: str | None = None,
    standardize: bool = False,
    target: str | None = None,
    shape: tuple[int, ...] | None = None,
    columns: Sequence[str] = (),
) -> Inputs:
    """`shape` is that of one input. Left out, inputs are flat; empty, they stay as in the file.

    `columns` are those of another file, whose order this one is brought into.
    """
    if path is None:
        if drop or header is not None or key or target:
            raise InputError(
                "--drop, --header, --key and --target describe a file, so they need --data."
            )
        inputs = Inputs(half_circle(shape or (2,)), "built-in", [])
    else:
        try:
            inputs = _read(path, drop, header, key, target, shape, columns)
        except (InputError, TooLargeError) as error:
            raise type(error)(f"{path}: {error}") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not standardize:
        return inputs
    return inputs._replace(x=standardized(inputs.x, inputs.x), notes=[*inputs.notes, STANDARDIZED])


def standardized(x: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`x`, shifted and scaled as it takes to give the columns of `like` mean 0 and variance 1."""
    varies = np.ptp(like, axis=0) > 0
    return np.where(varies, x - like.mean(0), 0) / np.where(varies, like.std(0), 1)


def half_circle(shape: tuple[int, ...], count: int = 12) -> np.ndarray:
    """Inputs of mean square one, on a half circle through two orthogonal directions."""
    size, angles = math.prod(shape), np.linspace(0, np.pi, count, endpoint=False)
    if size < 2:
        raise InputError("The built-in inputs need at least two numbers each. Give --data.")
    plane = np.eye(2)
    if shape != (2,):
        plane = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 2)))[0].T
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return (np.sqrt(size) * circle @ plane).reshape(-1, *shape)


def _read(
    path: Path,
    drop: Sequence[str],
    header: bool | None,
    key: str | None,
    target: str | None,
    shape: tuple[int, ...] | None,
    columns: Sequence[str],
) -> Inputs:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".npy", ".npz"):
        raise InputError("--data reads .csv, .tsv, .npy and .npz files. Save it as one of those.")
    check_size(path.stat().st_size)
    if key and suffix != ".npz":
        raise InputError("--key chooses an array in an .npz file, which this is not.")
    stored: tuple[int, ...] = ()
    if suffix in (".csv", ".tsv"):
        from nnft.cli._text_table import read_table  # pandas loads only for text

        table = read_table(path, header)
    elif header is not None:
        raise InputError("--header and --no-header apply to .csv and .tsv files only.")
    else:
        table, stored = read_array(path, key)
    if not table.values.size:
        raise InputError("it holds no data.")

    targets = _columns_named(target, table.names, "--target") if target else []
    dropped = {column for item in drop for column in _columns_named(item, table.names, "--drop")}
    kept = np.delete(np.arange(len(table.names)), [*dropped, *targets, *table.ignored])
    if not len(kept):
        raise InputError("no column is left. Drop fewer.")
    kept, columns = _in_order(table.names, kept, columns)
    x = _numbers(table, kept)
    notes = table.notes + [
        f"Column {name!r} is used as a feature. If it is not one, add --drop {c + 1}."
        for c, name in enumerate(table.names)
        if name and name.lower() in _LABEL_NAMES and c in kept
    ]
    shape = shape or (stored if shape == () and len(stored) > 1 else x.shape[1:])
    if math.prod(shape) != len(kept):
        raise InputError(
            f"each input has {len(kept)} numbers, but the shape {shape} takes {math.prod(shape)}. "
            "Correct --input-shape, or leave out other columns with --drop."
        )
    if len(stored) > 1 and shape != stored:
        notes.append(f"Each input of shape {stored} was read as {shape}.")
    y = _target(table, targets) if targets else None
    return Inputs(x.reshape(-1, *shape), path.name, notes, y, columns)


def _in_order(
    names: list[str], kept: np.ndarray, wanted: Sequence[str]
) -> tuple[np.ndarray, Sequence[str]]:
    """The kept columns and their names, in the wanted order if both sides have names."""
    places = {names[column]: column for column in kept if names[column]} if any(names) else {}
    if len(places) < len(kept):
        return kept, ()
    if wanted and (odd := sorted(places.keys() ^ set(wanted))):
        raise InputError(
            f"only one of the two files has a column {odd[0]!r}. Give both the same header."
        )
    return np.array([places[name] for name in wanted or places]), wanted or list(places)


def _numbers(table: Table, columns: np.ndarray) -> np.ndarray:
    x = table.values.take(columns, 1)
    if not (fine := (x < 1e100) & (x > -1e100)).all():
        row, column = divmod(int(fine.argmin()), len(columns))
        raise InputError(_bad_cell(table, row, columns[column]))
    return x


def _target(table: Table, columns: list[int]) -> np.ndarray:
    if len(columns) > 1:
        raise InputError("--target must name one column.")
    # A few words among numbers are typing errors, not classes.
    cells = table.texts.get(columns[0])
    if cells is None or np.isfinite(table.values[:, columns[0]]).mean() > 0.5:
        return _numbers(table, np.array(columns))[:, 0]
    if empty := [row for row, cell in enumerate(cells) if cell != cell]:
        raise InputError(_bad_cell(table, empty[0], columns[0]))
    return np.char.strip(cells.astype(str))


def _columns_named(item: str, names: list[str], option: str) -> list[int]:
    """The columns that one use of an option names. A column's name wins over a position."""
    item = item.strip()
    if item and item in names:
        return [column for column, name in enumerate(names) if name == item]
    if "," in item:
        return [
            column for part in item.split(",") for column in _columns_named(part, names, option)
        ]
    if len(item) < 19 and item.removeprefix("-").isdecimal() and 1 <= abs(int(item)) <= len(names):
        return [int(item) - 1 if int(item) > 0 else len(names) + int(item)]
    shown = names if len(names) <= 10 else [*names[:5], "…", *names[-4:]]
    known = f", or a name: {', '.join(shown)}" if any(names) else ""
    raise InputError(
        f"{option} {item!r} names no column. Give a number from 1 to {len(names)}{known}."
    )


def _bad_cell(table: Table, row: int, column: int) -> str:
    name, value = table.names[column], table.values[row, column]
    text = table.texts[column][row] if column in table.texts else value
    if isinstance(text, str):
        found = f"holds {text[:40]!r}, which is not a finite number"
    elif np.isnan(value):
        found = "is empty or NaN"
    else:
        found = "is infinite" if np.isinf(value) else f"holds {value:g}, which is too large"
    named = f" ({name!r})" if name else ""
    # A name such as "3" would be taken for another column's position, and the other way round.
    handle = shlex.quote(name) if name and str(column + 1) in table.names else column + 1
    return (
        f"row {table.row_numbers[row]}, column {column + 1}{named} {found}. Correct the cell, or "
        f"leave the column out with --drop {handle}."
    )
