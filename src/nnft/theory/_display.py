"""How results show themselves: never as a screenful of numbers."""

import abc
import dataclasses
import html
from collections.abc import Sequence
from typing import Any

from nnft import _terminal

_MOST_ROWS = 24


class Brief:
    """A dataclass, declared with repr=False, that shows the sizes of its arrays and lists."""

    def __repr__(self) -> str:
        names = (field.name for field in dataclasses.fields(self))  # type: ignore[arg-type]
        shown = ", ".join(f"{name}={_brief(getattr(self, name))}" for name in names)
        return f"{type(self).__name__}({shown})"


def _brief(value: Any) -> str:
    if shape := getattr(value, "shape", ()):
        return f"<{'×'.join(map(str, shape))}>"
    if isinstance(value, list | dict):
        return f"<{len(value)} items>"
    text = _cell(value) if isinstance(value, float) else str(value)
    return text if len(text) <= 60 else f"<{type(value).__name__}>"


class Tabular(Brief, _terminal.Shown, abc.ABC):
    """A result that prints as a table, and is one in a notebook."""

    @abc.abstractmethod
    def table(self) -> tuple[Sequence[str], Sequence[Sequence[Any]]]:
        """The names of the columns, and the rows."""

    def _cells(self) -> tuple[Sequence[str], list[list[str]]]:
        columns, rows = self.table()
        if len(rows) > _MOST_ROWS:
            rows = [*rows[: _MOST_ROWS // 2], ["…"] * len(columns), *rows[-_MOST_ROWS // 2 :]]
        return columns, [list(map(_cell, row)) for row in rows]

    def __str__(self) -> str:
        return _terminal.table(*self._cells())

    def _repr_html_(self) -> str:
        columns, rows = self._cells()
        lines = [("th", columns), *(("td", row) for row in rows)]
        cells = ("".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in row) for tag, row in lines)
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in cells)}</table>"


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
