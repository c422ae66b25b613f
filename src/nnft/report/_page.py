"""The forms that every command's result takes: a page, and strict JSON."""

import base64
import io
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from nnft._display import Described, Table
from nnft.sampling import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULT_VERSION = 1
"""The `version` of every JSON result."""


class Picture(NamedTuple):
    """One figure of a `Page`."""

    title: str
    reading: str
    """How to read the figure or, without an image, why it is left out."""
    image: str | None = None
    """A data URL, from `as_image`."""


@dataclass(frozen=True, repr=False)
class Page:
    """A self-contained web page. All text is escaped."""

    command: str
    headline: str
    paragraphs: Sequence[str] = ()
    advice: Sequence[str] = ()
    facts: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = ()
    legend: str = ""
    pictures: Sequence[Picture] = ()
    footer: Sequence[str] = ()
    lead: Sequence[Table | Picture] = ()
    """What comes straight after the paragraphs."""
    code: str = ""
    """Shown with the advice."""
    tone: str = ""
    """Colours the headline: green for "critical", orange for "chaotic" and "unstable"."""

    def _repr_html_(self) -> str:
        """In a frame, so that its style stays out of the notebook."""
        style = "width: 100%; height: 48rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html())}"></iframe>'

    def html(self) -> str:
        """The text of the page. Save it as UTF-8."""
        pages = jinja2.Environment(loader=jinja2.PackageLoader("nnft.report", "."), autoescape=True)
        return pages.get_template("page.html").render(vars(self))


class Paged(Described):
    """A result that also has a page with figures."""

    @abstractmethod
    def page(self) -> Page:
        """The page, which a notebook shows."""

    def html(self) -> str:
        """The text of one self-contained page."""
        return self.page().html()


def drawn(draw: Callable[..., object], *results: object) -> str:
    """The image of a function of `plot`, on a figure of which pyplot keeps no record."""
    from matplotlib.figure import Figure

    from nnft.plot import new_axes

    figure = Figure()
    draw(*results, axes=new_axes(figure))
    return as_image(figure)


def as_image(figure: "Figure") -> str:
    """The figure as a data URL."""
    import matplotlib

    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "nnft"}):  # equal runs give equal pages
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def strict_json(data: object) -> Any:
    """Plain data, in which None stands for infinite or undefined, and estimates are records."""
    if isinstance(data, Estimate):
        names = "value", "error", "reliable", "samples", "effective_samples", "r_hat"
        record = {name: getattr(data, name) for name in names}
        data = {name: value for name, value in record.items() if value is not None}
    if isinstance(data, np.ndarray | np.generic):
        data = data.tolist()
    if isinstance(data, dict):
        return {key: strict_json(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict_json(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
