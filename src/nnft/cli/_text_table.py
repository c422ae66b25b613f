"""CSV and TSV files as people save them. The first rows settle the layout, and pandas reads."""

import csv
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from nnft.cli._table import Table
from nnft.errors import InputError

_HEAD_LINES = 60
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING = {"", "na", "n/a", "null", "none", "?", "-"}
# From this many columns on, a first row of 0, 1, 2, … is pandas' default header and not chance.
_COUNTING_HEADER = 16


def read_table(path: Path, header: bool | None) -> Table:
    try:
        return _read(path, header)
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except pd.errors.EmptyDataError:
        raise InputError("it holds no data.") from None
    except (pd.errors.ParserError, csv.Error) as error:
        cause = str(error).split("C error: ")[-1].strip()
        raise InputError(f"it is not a table with rows of equal length ({cause}).") from None


def _read(path: Path, header: bool | None) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        head = list(islice(file, _HEAD_LINES))
    separator = _separator(head)
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader(head, delimiter=separator, skipinitialspace=True)
    ]
    decimal = _decimal_mark(rows, separator)
    start = _first_table_row(rows)
    notes = [f"The text above row {start + 1} was skipped."] if any(map(any, rows[:start])) else []
    body = [row for row in rows[start + 1 :] if any(row)]
    names: list[str] = []
    if _has_header(rows[start], body, start + 1) if header is None else header:
        names, start = rows[start], start + 1
        start += next((i for i, row in enumerate(rows[start:]) if any(row)), 0)

    frame = pd.read_csv(
        path,
        sep=separator,
        decimal=decimal,
        header=None,
        skiprows=start,
        skip_blank_lines=False,
        skipinitialspace=True,
        keep_default_na=False,
        na_values=[""],
        encoding="utf-8-sig",
        low_memory=False,
    )
    filled = frame.notna().any(axis=1)
    # With one column, an empty row between numbers may be a missing value, so it stays an error.
    frame = frame[filled[::-1].cummax()[::-1] if frame.shape[1] == 1 else filled]
    empty = frame.isna().all().to_numpy()
    if any(names[len(empty) :]) or (names and not empty[len(names) :].all()):
        raise InputError(
            f"the header has {len(names)} cell(s), but row {start + 1} has {len(empty)}. Give "
            "every column a name. If the commas are decimal marks, save the file with points."
        )
    names = (names + [""] * len(empty))[: len(empty)]
    texts = {c: frame[c].to_numpy(object) for c in frame if frame[c].dtype.kind not in "biuf"}
    for column in texts:
        swapped = str.maketrans(decimal + ".", "." + decimal)
        frame[column] = pd.to_numeric(
            frame[column].astype(str).str.translate(swapped), errors="coerce"
        )
    values = frame.to_numpy(float)

    padding = np.logical_and.accumulate(empty) | np.logical_and.accumulate(empty[::-1])[::-1]
    ignored = {int(c) for c in np.flatnonzero(padding) if not names[c]}
    notes += [f"Column {c + 1} is empty, and was left out." for c in sorted(ignored)]
    could_be_index = not empty[0] and not np.any(np.modf(values[:, 0])[0] > 0)
    if any(names) and names[0] in ("", "Unnamed: 0") and could_be_index:
        ignored.add(0)
        notes.append("The first column has no name, so it was left out as a row index.")
    return Table(values, names, frame.index.to_numpy() + start + 1, texts, ignored, notes)


def _separator(head: list[str]) -> str:
    """The mark that splits most lines. Commas come late, since they may be decimal marks."""
    lines = [re.sub(r'"[^"]*"', "", line).strip("\r\n") for line in head if line.strip()]
    for mark in "\t;|,":
        if 2 * sum(mark in line for line in lines) > len(lines):
            return mark
    spaced = [line.split() for line in lines]
    numeric = sum(len(cells) > 1 and all(map(_is_number, cells)) for cells in spaced)
    return " " if 2 * numeric > len(lines) else ","


def _decimal_mark(rows: list[list[str]], separator: str) -> str:
    commas = [cell for row in rows for cell in row if _DECIMAL_COMMA.fullmatch(cell)]
    if separator == "," or not commas:
        return "."
    if separator != ";" and all(_MAYBE_THOUSANDS.fullmatch(cell) for cell in commas):
        raise InputError(
            f"the comma in {commas[0]!r} may mark decimals or thousands. Save the file with "
            "decimal points and no thousands separators."
        )
    return ","


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _is_text(cell: str) -> bool:
    return cell.lower() not in _MISSING and not _is_number(cell)


def _first_table_row(rows: list[list[str]]) -> int:
    """Skip empty rows, and titles: lone text above another row of text or an empty row."""
    for index, row in enumerate(rows):
        cells = [cell for cell in row if cell]
        following = rows[index + 1] if index + 1 < len(rows) else ["0"]
        above_text = not any(map(_is_number, following))
        lone = len(cells) == 1 and _is_text(cells[0])
        comment = bool(cells) and cells[0].startswith("#") and len(row) != len(rows[-1])
        if cells and not (comment or (lone and (above_text or _counts(following)))):
            return index
    raise InputError("it holds no data.")


def _counts(row: list[str]) -> bool:
    """Whether the numbers in the row are 0, 1, 2, …, as in a header that pandas made up."""
    numbers = [cell for cell in row if _is_number(cell)]
    return bool(numbers) and numbers == [str(n) for n in range(len(numbers))]


def _has_header(first: list[str], body: list[list[str]], number: int) -> bool:
    numbers = sum(map(_is_number, first))
    if not numbers:
        return any(map(_is_text, first))
    # Text above a column of numbers is a name or a mistake; text above text is a label.
    odd = [
        column
        for column, cell in enumerate(first)
        if _is_text(cell) and any(_is_number(row[column]) for row in body if column < len(row))
    ]
    if _counts(first) and (numbers >= _COUNTING_HEADER or (numbers > 1 and (odd or not first[0]))):
        return True
    if odd:
        cause = (
            f"row {number}, column {odd[0] + 1} holds the text {first[odd[0]][:40]!r} among numbers"
        )
    elif _counts(first) and (numbers > 2 or (numbers == len(first) and _has_fractions(body))):
        cause = f"row {number} counts up from 0, like the header that pandas writes"
    else:
        return False
    raise InputError(
        f"{cause}. Pass --header if that row holds names, or --no-header if it is data."
    )


def _has_fractions(rows: list[list[str]]) -> bool:
    return any(
        _is_number(cell) and not cell.lstrip("-").isdecimal() for row in rows for cell in row
    )
