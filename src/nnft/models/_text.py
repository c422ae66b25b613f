"""The plain-text layout of checks and repairs."""

import math
import textwrap
from collections.abc import Sequence

from nnft.sampling import Estimate


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def wrapped(text: str, lead: str = "") -> str:
    return textwrap.fill(text, 96, initial_indent=lead, subsequent_indent=" " * len(lead))


def facts(pairs: Sequence[tuple[str, str]]) -> str:
    return "\n".join(wrapped(text, f"  {name:<17}") for name, text in pairs)


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in (columns, *rows))
    return "\n".join(f"  {line}".rstrip() for line in lines)


def cell(estimate: Estimate) -> str:
    """An estimate, without the error where that is beyond five digits."""
    value = float(estimate.value)
    if not math.isfinite(value):
        return "–" if math.isnan(value) else f"{value}"
    return f"{value:#.5g}" if estimate.error < 1e-5 * abs(value) else str(estimate)


def shortened(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 4 else [*names[:2], "…", names[-1]])
