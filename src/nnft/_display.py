"""How results show themselves: as plain text, and as HTML in a notebook."""

import dataclasses
import html
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

_MOST_ROWS = 24


class Shown:
    """A result that a notebook shows as `print` does. Subclasses write `__str__`."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Brief:
    """A dataclass, declared with repr=False, that shows the sizes of its arrays and lists."""

    def __repr__(self) -> str:
        return brief(self, *(field.name for field in dataclasses.fields(self)))  # type: ignore[arg-type]


def brief(result: Any, *names: str) -> str:
    """As `Brief` shows it, with these attributes or else the fields of a named tuple."""
    shown = ", ".join(f"{n}={_brief(getattr(result, n))}" for n in names or result._fields)
    return f"{type(result).__name__}({shown})"


def _brief(value: object) -> str:
    if shape := getattr(value, "shape", ()):
        return f"<{'×'.join(map(str, shape))}>"
    if isinstance(value, list | dict):
        return f"<{len(value)} items>"
    text = _cell(value) or str(value)
    return text if len(text) <= 60 else f"<{type(value).__name__}>"


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class Heading(NamedTuple):
    text: str


class Note(NamedTuple):
    text: str


class Code(NamedTuple):
    text: str


class Facts(NamedTuple):
    """Key results, each a name and a text."""

    pairs: Sequence[tuple[str, str]]


class Table(NamedTuple):
    """A table, in a terminal, a notebook or a page. Only a page shows its title."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    marked: Sequence[int] = ()
    """The places of the rows to highlight."""
    note: str = ""


Part = str | Heading | Note | Code | Facts | Table
"""One part of a description. A plain string is a paragraph."""


class Described(Shown, ABC):
    """A result that lists the parts of its description once, for a terminal and for a notebook."""

    @abstractmethod
    def _parts(self) -> Sequence[Part]: ...

    def __str__(self) -> str:
        return paragraphs(*map(_as_text, self._parts()))

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        # Names stay text: these classes keep MathJax from reading $…$ in them.
        parts = "".join(map(_as_html, self._parts()))
        return f'<div class="mathjax_ignore tex2jax_ignore">{parts}</div>'


class Tabular(Brief, Described):
    """A result that prints as a table, and is one in a notebook."""

    @abstractmethod
    def table(self) -> tuple[Sequence[str], Sequence[Sequence[object]]]:
        """The names of the columns, and the rows."""

    def _parts(self) -> list[Part]:
        columns, rows = self.table()
        if len(rows) > _MOST_ROWS:
            rows = [*rows[: _MOST_ROWS // 2], ["…"] * len(columns), *rows[-_MOST_ROWS // 2 :]]
        return [Table("", columns, [list(map(_cell, row)) for row in rows])]


def _as_text(part: Part) -> str:
    match part:
        case str(text) | Heading(text):
            return wrap(text)
        case Note(text):
            return wrap(text, "Note: ")
        case Code(text):
            return text
        case Facts(pairs):
            return facts(pairs)
        case Table():
            columns, rows = _with_arrows(part)
            return table(columns, rows) + (f"\n  {part.note}" if part.note else "")


def _as_html(part: Part) -> str:
    match part:
        case str(text):
            return _elements("p", text)
        case Heading(text):
            return _elements("h4", text)
        case Note(text):
            return _elements("p", f"Note: {text}")
        case Code(text):
            return _elements("pre", text)
        case Facts(pairs):
            return f"<ul>{_elements('li', *(f'{name}: {text}' for name, text in pairs))}</ul>"
        case Table():
            columns, rows = _with_arrows(part)
            head = f"<thead><tr>{_elements('th', *columns)}</tr></thead>"
            body = "".join(f"<tr>{_elements('td', *row)}</tr>" for row in rows)
            return f"<table>{head}{body}</table>" + (_as_html(part.note) if part.note else "")


def _with_arrows(part: Table) -> tuple[Sequence[str], Sequence[Sequence[object]]]:
    """The columns and rows, with one more column that points at the marked rows."""
    if not part.marked:
        return part.columns, part.rows
    rows = [[*row, "←" if place in part.marked else ""] for place, row in enumerate(part.rows)]
    return [*part.columns, ""], rows


def _elements(tag: str, *contents: object) -> str:
    return "".join(f"<{tag}>{html.escape(str(content))}</{tag}>" for content in contents)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def wrap(text: str, lead: str = "") -> str:
    """A paragraph that hangs from `lead`."""
    return textwrap.fill(text, 96, initial_indent=lead, subsequent_indent=" " * len(lead))


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(wrap(text, f"  {name:<17}") for name, text in pairs)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[str(cell) for cell in line] for line in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


Result = TypeVar("Result", bound=type)


def brief_repr(result: Result) -> Result:
    """Have a named tuple, which cannot inherit from `Brief`, show only the sizes of its arrays."""
    type.__setattr__(result, "__repr__", brief)
    return result
