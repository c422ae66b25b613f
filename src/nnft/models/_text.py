"""Numbers and names, as checks and repairs show them."""

import math
from collections.abc import Sequence
from html import escape

from nnft.sampling import Estimate


def cell(estimate: Estimate) -> str:
    """An estimate, without the error where that is beyond five digits."""
    value = float(estimate.value)
    if not math.isfinite(value):
        return "–" if math.isnan(value) else f"{value}"
    return f"{value:#.5g}" if estimate.error < 1e-5 * abs(value) else str(estimate)


def html(
    title: str | None,
    paragraphs: Sequence[str],
    table: tuple[Sequence[str], Sequence[Sequence[str]]] | None = None,
    items: Sequence[str] = (),
    code: str = "",
) -> str:
    """For a notebook. Names stay text: the classes keep MathJax from reading $…$ in them."""

    def each(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    parts = [each("h4", [title] if title else []), each("p", paragraphs)]
    if table:
        rows = "".join(f"<tr>{each('td', row)}</tr>" for row in table[1])
        parts.append(f"<table><thead><tr>{each('th', table[0])}</tr></thead>{rows}</table>")
    parts.append(f"<ul>{each('li', items)}</ul>")
    parts.append(each("pre", [code] if code else []))
    return f'<div class="mathjax_ignore tex2jax_ignore">{"".join(parts)}</div>'


def shortened(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 4 else [*names[:2], "…", names[-1]])
