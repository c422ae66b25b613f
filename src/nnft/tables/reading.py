"""`--data`: a file of inputs as a matrix of finite numbers, or an error that names the cell."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnft.errors import InputError, TooLargeError
from nnft.tables import cells
from nnft.tables.array_table import read_array
from nnft.tables.built_in import half_circle
from nnft.tables.raw_table import MOST_DIGITS, RawTable, check_size
from nnft.tables.row_labels import without_row_labels

STANDARDIZED = "Every column was standardised."
_LARGEST_OFFSET = 1e9  # in spreads, at which the mean still has seven digits of the spread
_TEXT_FILE = re.compile(r"\.(csv|tsv|txt|dat|data)(\.(gz|bz2|xz))?$")


class Dataset(NamedTuple):
    """The inputs of a command, one in each row, with their targets if there are any."""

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
) -> Dataset:
    """Read a data file, or make the built-in inputs if there is no `path`.

    Args:
        drop: The columns to leave out, by name or by number from 1.
        header: Whether the first row holds names. Left out, it is worked out.
        key: The array of an .npz file, or the sheet of a workbook.
        standardize: Give every column mean 0 and variance 1.
        target: The column that holds the targets.
        shape: That of one input. Left out, inputs are flat; empty, they stay as in the file.
        columns: The columns of another file, whose order this one is brought into.
    """
    if path is None:
        if drop or header is not None or key or target:
            raise InputError(
                "--drop, --header, --key and --target describe a file, so they need --data."
            )
        inputs = Dataset(half_circle(shape or (2,)), "built-in", [])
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
    spread, size = np.ptp(like, axis=0), np.abs(like).max(0)
    varies = spread > _rounding(like) * size
    # Checkpoints know the result by its bits, so it is only shifted where the mean would lose
    # digits, and scaled by a power of two, so that no square underflows.
    low = np.where(size > _LARGEST_OFFSET * spread, like.min(0), 0)
    unit = np.ldexp(1.0, np.frexp(spread)[1])
    x, like = (x - low) / unit, (like - low) / unit
    return np.where(varies, x - like.mean(0), 0) / np.where(varies, like.std(0), 1)


def _rounding(x: np.ndarray) -> np.ndarray:
    """For each column, the relative differences that rounding alone can explain."""
    with np.errstate(over="ignore"):
        single = (x.astype(np.float32) == x).all(0)
    whole = ((x == np.round(x)) & (np.abs(x) < 2**53)).all(0)
    # Spreadsheets keep 15 digits, which is coarser than float64.
    return np.select([whole, single], [0, 4 * float(np.finfo(np.float32).eps)], 5e-14)


def _read(
    path: Path,
    drop: Sequence[str],
    header: bool | None,
    key: str | None,
    target: str | None,
    shape: tuple[int, ...] | None,
    columns: Sequence[str],
) -> Dataset:
    table, stored = _open(path, header, key)
    if not table.values.size:
        raise InputError("it holds no data.")

    # Empty columns after the table, which a trailing comma makes, must not pass for column −1.
    last = max(set(range(len(table.names))) - table.ignored, default=0)
    names = table.names[: last + 1]
    targets = _columns_named(target, names, "--target") if target else []
    if len(targets) > 1:
        raise InputError("--target must name one column.")
    dropped = {column for item in drop for column in _columns_named(item, names, "--drop")}
    kept = np.delete(np.arange(len(table.names)), [*dropped, *targets, *table.ignored])
    kept, remarks = without_row_labels(table, kept, columns)
    if not len(kept):
        raise InputError("no column is left. Drop fewer.")
    kept, columns = _in_order(table.names, kept, columns)
    y = cells.classes(table, targets[0]) if targets else None
    x, used, notes = cells.numbers(table, kept), kept.tolist(), table.notes + remarks
    if targets and y is None:
        y, used = cells.numbers(table, np.array(targets))[:, 0], used + targets
    cells.check_decimal_marks(table, sorted(used))
    if not shape:
        keeps_stored_shape = shape == () and len(stored) > 1
        shape = stored if keeps_stored_shape else x.shape[1:]
    if math.prod(shape) != len(kept):
        raise InputError(
            f"each input has {len(kept)} numbers, but the shape {shape} takes {math.prod(shape)}. "
            "Correct --input-shape, or leave out other columns with --drop."
        )
    if len(stored) > 1 and shape != stored:
        notes.append(f"Each input of shape {stored} was read as {shape}.")
    return Dataset(x.reshape(-1, *shape), path.name, notes, y, columns)


def _open(path: Path, header: bool | None, key: str | None) -> tuple[RawTable, tuple[int, ...]]:
    """The file's table, and the shape in which it stores one input, if any."""
    name = path.name.lower()
    is_text = bool(_TEXT_FILE.search(name))
    if not (is_text or name.endswith((".xlsx", ".parquet", ".npy", ".npz"))):
        raise InputError(
            "--data reads .csv, .tsv, .txt, .dat and .data files, also compressed as .gz, .bz2 or "
            ".xz, and .xlsx, .parquet, .npy and .npz. Save it as one of those."
        )
    check_size(path.stat().st_size)
    if key and not name.endswith((".npz", ".xlsx")):
        raise InputError("--key chooses an array in an .npz file, or a sheet in an .xlsx file.")
    if header is not None and not (is_text or name.endswith(".xlsx")):
        raise InputError("--header and --no-header apply to text and .xlsx files only.")
    if name.endswith((".npy", ".npz")):
        return read_array(path, key)
    from nnft.tables import text_table  # pandas loads only for these

    if name.endswith(".xlsx"):
        return text_table.read_workbook(path, header, key), ()
    if is_text:
        return text_table.read_text(path, header), ()
    return text_table.read_parquet(path), ()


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


def _columns_named(item: str, names: list[str], option: str) -> list[int]:
    """The columns that one use of an option names. A column's name wins over a position."""
    item = item.strip()
    if item and item in names:
        return [column for column, name in enumerate(names) if name == item]
    if "," in item:
        return [
            column for part in item.split(",") for column in _columns_named(part, names, option)
        ]
    is_number = len(item) <= MOST_DIGITS and item.removeprefix("-").isdecimal()
    if is_number and 1 <= abs(int(item)) <= len(names):
        return [int(item) - 1 if int(item) > 0 else len(names) + int(item)]
    shown = names if len(names) <= 10 else [*names[:5], "…", *names[-4:]]
    known = f", or a name: {', '.join(shown)}" if any(names) else ""
    raise InputError(
        f"{option} {item!r} names no column. Give a number from 1 to {len(names)}{known}."
    )
