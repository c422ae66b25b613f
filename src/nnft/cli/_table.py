"""What a file reader hands over."""

from typing import NamedTuple

import numpy as np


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
