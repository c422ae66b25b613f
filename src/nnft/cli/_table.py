"""What a file reader hands over, and how large that may be."""

from typing import NamedTuple

import numpy as np

from nnft import _checks
from nnft.errors import InputError

_LARGEST_FILE = 2 * 10**9


class Table(NamedTuple):
    values: np.ndarray
    """NaN wherever a cell is not a number."""
    names: list[str]
    """Empty for a column without one."""
    row_numbers: np.ndarray
    """Each row's number in the file, counted from 1 as a spreadsheet does."""
    texts: dict[int, np.ndarray]
    """The cells as written, for the columns that are not all numbers."""
    ignored: set[int]
    """Columns that hold no feature: padding, or a saved row index."""
    notes: list[str]


def check_room(cells: int) -> None:
    """Refuse a table that would not fit in memory, with the copies that reading it takes."""
    _checks.within_ram(f"reading its {cells:.2g} cells", 24 * cells, "Save fewer rows")


def check_size(size: int) -> None:
    if size > _LARGEST_FILE:
        raise InputError(
            f"it holds {_checks.format_bytes(size)}, and the limit is "
            f"{_checks.format_bytes(_LARGEST_FILE)}. A few thousand of its rows are enough."
        )
