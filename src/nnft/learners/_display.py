"""Short forms of results, so that a notebook shows no screenful of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnft import _terminal
from nnft.sampling import Estimate

_MOST_SHOWN = 8


def summary(result: Any, parts: Mapping[str, Any] | None = None) -> str:
    """The parts of a result, by default a named tuple's fields. Large ones show their shape."""
    shown = result._asdict() if parts is None else parts
    rows = [(f".{name}", _brief(part)) for name, part in shown.items()]
    return f"{type(result).__name__}\n{_terminal.table(rows[0], rows[1:])}"


def _brief(part: Any) -> str:
    if isinstance(part, np.ndarray | Estimate):
        if len(part.shape) > 1 or np.prod(part.shape) > _MOST_SHOWN:
            return f"{'array' if isinstance(part, np.ndarray) else 'Estimate'}, shape {part.shape}"
        if isinstance(part, np.ndarray):
            return np.array2string(part, 200, 4)
    if isinstance(part, float):
        return f"{part:.6g}"
    return type(part).__name__ if hasattr(part, "_asdict") else " ".join(str(part).split())
