"""The checked arguments of `models.kernel`, as each framework receives them."""

from typing import NamedTuple

from nnft._files import PathLike
from nnft._memory import Memory
from nnft.adapters.adapter import Settings
from nnft.adapters.batch import Batch
from nnft.errors import InputError
from nnft.models._kernel.selection import Selection


class Request(NamedTuple):
    rows: Batch
    columns: Batch | None
    """None if they are the rows again."""
    selection: Selection
    settings: Settings
    own_mode: bool
    """Whether the user named no mode."""
    kind: str
    blocks: bool
    out: PathLike | None
    memory: Memory
    max_operations: float

    @property
    def batches(self) -> list[Batch]:
        return [self.rows] if self.columns is None else [self.rows, self.columns]


def check_same_outputs(counts: list[int]) -> None:
    """Refuse inputs at which the model has different numbers of outputs."""
    if len(set(counts)) > 1:
        raise InputError(
            f"The model has {counts[0]:,} outputs at some inputs and {counts[-1]:,} at others. "
            "Pad the inputs to one length, or choose a `position`."
        )
