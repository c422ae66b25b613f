"""`--data`: a file of inputs as a matrix of finite numbers, or an error that names the cell."""

import math
import shlex
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnft._checks import format_bytes
from nnft.cli._table import Table
from nnft.errors import InputError

LARGEST_FILE = 2 * 10**9
STANDARDIZED = "Every column was standardised."
_LABEL_NAMES = {"label", "labels", "target", "class", "y", "id"}


class Inputs(NamedTuple):
    x: np.ndarray
    name: str
    notes: list[str]
    """What was done to the data, or deserves a look."""
    y: np.ndarray | None = None
    """The target column, as numbers or else as text."""


def load(
    path: Path | None,
    *,
    drop: Sequence[str] = (),
    header: bool | None = None,
    key: str | None = None,
    standardize: bool = False,
    target: str | None = None,
    shape: tuple[int, ...] | None = None,
) -> Inputs:
    """`shape` is that of one input. Left out, inputs are flat; empty, they stay as in the file."""
    if path is None:
        if drop or header is not None or key or target:
            raise InputError(
                "--drop, --header, --key and --target describe a file, so they need --data."
            )
        inputs = Inputs(_built_in(shape or (2,)), "built-in", [])
    else:
        try:
            inputs = _read(path, drop, header, key, target, shape)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not standardize:
        return inputs
    return inputs._replace(x=standardized(inputs.x, inputs.x), notes=[*inputs.notes, STANDARDIZED])


def standardized(x: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`x`, shifted and scaled as it takes to give the columns of `like` mean 0 and variance 1."""
    varies = np.ptp(like, axis=0) > 0
    return np.where(varies, x - like.mean(0), 0) / np.where(varies, like.std(0), 1)


def _built_in(shape: tuple[int, ...]) -> np.ndarray:
    """Twelve inputs of mean square one, on a half circle through two orthogonal directions."""
    size, angles = math.prod(shape), np.linspace(0, np.pi, 12, endpoint=False)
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
) -> Inputs:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".npy", ".npz"):
        raise InputError("--data reads .csv, .tsv, .npy and .npz files. Save it as one of those.")
    _check_size(path.stat().st_size)
    if key and suffix != ".npz":
        raise InputError("--key chooses an array in an .npz file, which this is not.")
    stored: tuple[int, ...] = ()
    if suffix in (".csv", ".tsv"):
        from nnft.cli._text_table import read_table  # pandas loads only for text

        table = read_table(path, header)
    elif header is not None:
        raise InputError("--header and --no-header apply to .csv and .tsv files only.")
    else:
        table, stored = _read_array(path, key)
    if not table.values.size:
        raise InputError("it holds no data.")

    targets = _columns_named(target, table.names, "--target") if target else []
    dropped = {column for item in drop for column in _columns_named(item, table.names, "--drop")}
    kept = [c for c in range(len(table.names)) if c not in {*dropped, *targets, *table.ignored}]
    if not kept:
        raise InputError("no column is left. Drop fewer.")
    x = _numbers(table, kept)
    notes = table.notes + [
        f"Column {table.names[c]!r} is used as a feature. If it is not one, add --drop {c + 1}."
        for c in kept
        if table.names[c].lower() in _LABEL_NAMES
    ]
    shape = shape or (stored if shape == () and len(stored) > 1 else x.shape[1:])
    if math.prod(shape) != len(kept):
        raise InputError(
            f"each input has {len(kept)} numbers, but the shape {shape} takes {math.prod(shape)}."
        )
    if len(stored) > 1 and shape != stored:
        notes.append(f"Each input of shape {stored} was read as {shape}.")
    y = _target(table, targets) if targets else None
    return Inputs(x.reshape(-1, *shape), path.name, notes, y)


def _numbers(table: Table, columns: list[int]) -> np.ndarray:
    x = table.values[:, columns]
    if not (fine := np.abs(x) < 1e100).all():
        row, column = divmod(int(fine.argmin()), len(columns))
        raise InputError(_bad_cell(table, row, columns[column]))
    return x


def _target(table: Table, columns: list[int]) -> np.ndarray:
    if len(columns) > 1:
        raise InputError("--target must name one column.")
    # A few words among numbers are typing errors, not classes.
    cells = table.texts.get(columns[0])
    if cells is None or np.isfinite(table.values[:, columns[0]]).mean() > 0.5:
        return _numbers(table, columns)[:, 0]
    if empty := [row for row, cell in enumerate(cells) if cell != cell]:
        raise InputError(_bad_cell(table, empty[0], columns[0]))
    return np.char.strip(cells.astype(str))


def _check_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise InputError(
            f"it holds {format_bytes(size)}, and the limit is {format_bytes(LARGEST_FILE)}. "
            "A few thousand of its rows are enough."
        )


def _read_array(path: Path, key: str | None) -> tuple[Table, tuple[int, ...]]:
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
    notes = [f"The {len(array):,} numbers were read as one column."] * (array.ndim == 1)
    names, rows = [""] * values.shape[1], np.arange(1, len(values) + 1)
    return Table(values, names, rows, {}, set(), notes), array.shape[1:]


def _choose_array(archive: np.lib.npyio.NpzFile, key: str | None) -> np.ndarray:
    with archive:
        if key is None and len(archive.files) == 1:
            key = archive.files[0]
        if key not in archive.files:
            raise InputError(f"choose one of its arrays with --key: {', '.join(archive.files)}.")
        _check_size(archive.zip.infolist()[archive.files.index(key)].file_size)  # type: ignore[union-attr]
        return np.asarray(archive[key])


def _columns_named(item: str, names: list[str], option: str) -> list[int]:
    """The columns that one use of an option names. A column's name wins over a position."""
    item = item.strip()
    if item and item in names:
        return [column for column, name in enumerate(names) if name == item]
    if "," in item:
        return [
            column for part in item.split(",") for column in _columns_named(part, names, option)
        ]
    if item.removeprefix("-").isdecimal() and 1 <= abs(int(item)) <= len(names):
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
