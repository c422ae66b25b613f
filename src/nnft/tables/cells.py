"""The chosen columns of a table as numbers or classes, or an error that names the cell."""

import re
import shlex

import numpy as np
from jaxtyping import Float, Int

from nnft.errors import InputError
from nnft.tables.raw_table import MISSING, RawTable

_LARGEST = 1e100  # squares and their sums must stay finite
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def numbers(
    table: RawTable, columns: Int[np.ndarray, " chosen"]
) -> Float[np.ndarray, "rows chosen"]:
    """These columns, if every cell of them is a finite number."""
    x = table.values.take(columns, 1)
    if not (fine := (x < _LARGEST) & (x > -_LARGEST)).all():
        row, column = divmod(int(fine.argmin()), len(columns))
        raise _bad_cell(table, row, columns[column])
    return x


def classes(table: RawTable, column: int) -> np.ndarray | None:
    """The column as text, or None if it is meant to hold numbers."""
    if column not in table.texts:
        return None
    cells, values = table.texts[column].astype(str), table.values[:, column]
    is_number, is_missing = np.isfinite(values), np.isin(np.char.lower(cells), list(MISSING))
    words = set(cells[~is_number & ~is_missing])
    # Words among numbers are typing errors or stand for gaps, even where they fill most rows.
    if is_number.mean() > 0.5 or len(set(values[is_number])) > len(words):
        return None
    if is_missing.any():
        row = int(is_missing.argmax())
        found = f"holds {str(cells[row])!r}, which marks a gap" if cells[row] else "is empty"
        raise InputError(
            f"{_place(table, row, column)} {found}. Remove the rows that have no class or, if this "
            "is one, give it another name."
        )
    return cells


def check_decimal_marks(table: RawTable, columns: list[int]) -> None:
    """Refuse marks that may group thousands. All rows count, and only the columns in use."""
    if (marks := table.marks) is None:
        return
    has_one_mark = table.texts.keys().isdisjoint(columns)
    if has_one_mark and (marks.found == marks.usual or _has_decimals(table.values[:, columns])):
        return
    cells, other = marks.written(columns), "." if marks.usual == "," else ","
    marked = [place for place, cell in enumerate(cells.flat) if other in cell]
    if marked and any(marks.usual in cell for cell in cells.flat):
        fault = f"where others have the decimal mark {marks.usual!r}"
    elif marked and all(_THOUSANDS.fullmatch(cells.flat[place].strip()) for place in marked):
        fault = "whose mark may stand for decimals or thousands"
    else:
        return
    row, column = divmod(marked[0], len(columns))
    raise InputError(
        f"{_place(table, row, columns[column])} holds {cells[row, column]!r}, {fault}. Save the "
        "file with commas between cells, decimal points and no thousands separators."
    )


def _has_decimals(values: np.ndarray) -> bool:
    """Whether some number cannot have been written in thousands, like 1.234."""
    return bool(np.any(np.abs(1000 * values - np.round(1000 * values)) > 1e-6))


def _place(table: RawTable, row: int, column: int) -> str:
    named = f" ({table.names[column]!r})" if table.names[column] else ""
    return f"row {table.row_numbers[row]}, column {column + 1}{named}"


def _bad_cell(table: RawTable, row: int, column: int) -> InputError:
    name, value = table.names[column], table.values[row, column]
    text = table.texts[column][row] if column in table.texts else ""
    if text and np.isnan(value):
        found = f"holds {text[:40]!r}, which is not a finite number"
    elif np.isnan(value):
        found = "is empty or NaN"
    else:
        found = "is infinite" if np.isinf(value) else f"holds {value:g}, which is too large"
    # A name such as "3" would be taken for another column's position, and the other way round.
    handle = shlex.quote(name) if name and str(column + 1) in table.names else column + 1
    return InputError(
        f"{_place(table, row, column)} {found}. Correct the cell, or "
        f"leave the column out with --drop {handle}."
    )
