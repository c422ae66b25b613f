"""The layout of plain text."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any


class Shown:
    """A result that a notebook shows as `print` does. Subclasses write `__str__`."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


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
