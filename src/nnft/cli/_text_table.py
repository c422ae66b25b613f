"""CSV and TSV files as people save them, read by one call to pandas."""

import csv
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnft.cli._table import Table, check_room
from nnft.cli._text_layout import Layout, find_layout
from nnft.errors import InputError

_HEAD_LINES, _HEAD_CHARACTERS, _LONGEST_LINE = 60, 10**6, 10**7


def read_table(path: Path, header: bool | None) -> Table:
    try:
        head = _head(path)
        layout = find_layout(head, header)
        check_room(layout.columns * len(head) * path.stat().st_size // sum(map(len, head)))
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                path,
                sep=layout.separator,
                decimal=layout.decimal,
                header=None,
                skiprows=layout.start,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                encoding="utf-8-sig",
            )
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except pd.errors.EmptyDataError:
        raise InputError("it holds no data.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        cause = str(error).split("C error: ")[-1].strip()
        raise InputError(
            f"it is not a table with rows of equal length ({cause}). Correct that row, and remove "
            "any text around the table."
        ) from None
    return _table(frame, layout)


def _head(path: Path) -> list[str]:
    lines: list[str] = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        while len(lines) < _HEAD_LINES and (line := file.readline(_LONGEST_LINE)):
            if len(line) == _LONGEST_LINE:
                raise InputError(f"row {len(lines) + 1} is longer than 10 MB. Save it as .npy.")
            lines.append(line)
            if len(lines) > 4 and sum(map(len, lines)) > _HEAD_CHARACTERS:
                break
    return lines


def _table(frame: pd.DataFrame, layout: Layout) -> Table:
    names, start, notes = layout.names, layout.start, list(layout.notes)
    missing = frame.isna().to_numpy()
    filled, empty = ~missing.all(1), missing.all(0)
    if len(empty) == 1:  # an empty row between its numbers may be a missing value, and stays
        filled = np.logical_or.accumulate(filled[::-1])[::-1]
    frame = frame if filled.all() else frame[filled]
    if any(names[len(empty) :]) or (names and not empty[len(names) :].all()):
        raise InputError(
            f"the header has {len(names)} cell(s), but row {start + 1} has {len(empty)}. Give "
            "every column a name. If the commas are decimal marks, save the file with points."
        )
    names = (names + [""] * len(empty))[: len(empty)]
    kinds = enumerate(frame.dtypes)
    texts = {c: frame[c].to_numpy(object) for c, dtype in kinds if dtype.kind not in "biuf"}
    for column, cells in texts.items():
        frame[column] = _numbers(cells, layout.decimal)
    values = frame.to_numpy(float)

    padding = np.logical_and.accumulate(empty) | np.logical_and.accumulate(empty[::-1])[::-1]
    ignored = {int(c) for c in np.flatnonzero(padding) if not names[c]}
    notes += [f"Column {c + 1} is empty, and was left out." for c in sorted(ignored)[:10]]
    could_be_index = not empty[0] and not np.any(np.modf(values[:, 0])[0] > 0)
    if any(names) and names[0] in ("", "Unnamed: 0") and could_be_index:
        ignored.add(0)
        notes.append("The first column has no name, so it was left out as a row index.")
    return Table(values, names, frame.index.to_numpy() + start + 1, texts, ignored, notes)


def _numbers(cells: np.ndarray, decimal: str) -> Any:
    """The numbers in a column that also holds text, and NaN for the text."""
    swapped = str.maketrans(decimal + ".", "." + decimal)
    plain = [cell.translate(swapped) if isinstance(cell, str) else float(cell) for cell in cells]
    return pd.to_numeric(np.array(plain, object), errors="coerce").astype(float)
