"""`--data`: a file of inputs as a matrix of finite numbers, or an error that names the cell."""

import math
import shlex
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnft._checks import format_bytes
from nnft.cli._table import Table
from nnft.errors import InputError

LARGEST_FILE = 2 * 10**9
_LABEL_NAMES = {"label", "labels", "target", "class", "y", "id"}


class Inputs(NamedTuple):
    x: np.ndarray
    name: str
    notes: list[str]
    """What was done to the data, or deserves a look."""


def load(
    path: Path | None, *, drop: list[str], header: bool | None, key: str | None, standardize: bool
) -> Inputs:
    notes: list[str] = []
    if path is None:
        if drop or header is not None or key:
            raise InputError("--drop, --header and --key describe a file, so they need --data.")
        angles = np.linspace(0, np.pi, 12, endpoint=False)
        x = np.sqrt(2) * np.column_stack([np.cos(angles), np.sin(angles)])
    else:
        try:
            x, notes = _read(path, drop, header, key)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    if standardize:
        varies = np.ptp(x, axis=0) > 0
        x = np.where(varies, x - x.mean(0), 0) / np.where(varies, x.std(0), 1)
        notes.append("Every column was standardised.")
    return Inputs(x, path.name if path else "built-in", notes)


def _read(
    path: Path, drop: list[str], header: bool | None, key: str | None
) -> tuple[np.ndarray, list[str]]:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".npy", ".npz"):
        raise InputError("--data reads .csv, .tsv, .npy and .npz files. Save it as one of those.")
    _check_size(path.stat().st_size)
    if key and suffix != ".npz":
        raise InputError("--key chooses an array in an .npz file, which this is not.")
    if suffix in (".csv", ".tsv"):
        from nnft.cli._text_table import read_table  # pandas loads only for text

        table = read_table(path, header)
    elif header is not None:
        raise InputError("--header and --no-header apply to .csv and .tsv files only.")
    else:
        table = _read_array(path, key)
    if not table.values.size:
        raise InputError("it holds no data.")

    dropped = {column for item in drop for column in _columns_named(item, table.names)}
    kept = [c for c in range(len(table.names)) if c not in dropped | table.ignored]
    if not kept:
        raise InputError("no column is left. Drop fewer.")
    x = table.values[:, kept]
    if not (fine := np.abs(x) < 1e100).all():
        row, column = divmod(int(fine.argmin()), len(kept))
        raise InputError(_bad_cell(table, row, kept[column]))
    notes = table.notes + [
        f"Column {table.names[c]!r} is used as a feature. If it is not one, add --drop {c + 1}."
        for c in kept
        if table.names[c].lower() in _LABEL_NAMES
    ]
    return x, notes


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise InputError(
            f"it holds {format_bytes(size)}, and the limit is {format_bytes(LARGEST_FILE)}. "
            "A few thousand of its rows are enough."
        )


def _read_array(path: Path, key: str | None) -> Table:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        array = loaded if isinstance(loaded, np.ndarray) else _choose_array(loaded, key)
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            "it is damaged, or is not a NumPy file of numbers. Pickled objects are never loaded; "
            "save a numeric array with numpy.save."
        ) from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(
            f"it holds {array.dtype} of shape {array.shape}, but a table of real numbers is needed."
        )
    values = np.asarray(array, float).reshape(len(array), math.prod(array.shape[1:]))
    notes = (
        [] if array.ndim == 2 else [f"The array of shape {array.shape} was read as {values.shape}."]
    )
    return Table(values, [""] * values.shape[1], np.arange(1, len(values) + 1), {}, set(), notes)


def _choose_array(archive: np.lib.npyio.NpzFile, key: str | None) -> np.ndarray:
    with archive:
        if key is None and len(archive.files) == 1:
            key = archive.files[0]
        if key not in archive.files:
            raise InputError(f"choose one of its arrays with --key: {', '.join(archive.files)}.")
        _check_size(archive.zip.infolist()[archive.files.index(key)].file_size)  # type: ignore[union-attr]
        return np.asarray(archive[key])


def _columns_named(item: str, names: list[str]) -> list[int]:
    """The columns that one --drop names. A column's name wins over a position."""
    item = item.strip()
    if item and item in names:
        return [column for column, name in enumerate(names) if name == item]
    if "," in item:
        return [column for part in item.split(",") for column in _columns_named(part, names)]
    if item.removeprefix("-").isdecimal() and 1 <= abs(int(item)) <= len(names):
        return [int(item) - 1 if int(item) > 0 else len(names) + int(item)]
    shown = names if len(names) <= 10 else [*names[:5], "…", *names[-4:]]
    known = f", or a name: {', '.join(shown)}" if any(names) else ""
    raise InputError(
        f"--drop {item!r} names no column. Give a number from 1 to {len(names)}{known}."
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
