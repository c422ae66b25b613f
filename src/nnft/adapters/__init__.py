"""Running, reading and writing PyTorch, Flax and Equinox models.

An adapter runs a model and lists what it did as a tape of operations. Everything that is known
about a model's structure is read from that tape, in the same way for each framework.
"""

from nnft.adapters._adapter import (
    Adapter,
    Backward,
    Call,
    Glances,
    Loss,
    Recording,
    Settings,
    explaining,
    our_fault,
)
from nnft.adapters._batch import Batch, to_numpy
from nnft.adapters._graph import Graph, Join, Layer, members
from nnft.adapters._objective import Targets
from nnft.adapters._open import OPTIONAL, adapt, adapter_type, built, need, randomness
from nnft.adapters._tape import Convolution, Op, Tape, Weight, split_rows

__all__ = [
    "OPTIONAL",
    "Adapter",
    "Backward",
    "Batch",
    "Call",
    "Convolution",
    "Glances",
    "Graph",
    "Join",
    "Layer",
    "Loss",
    "Op",
    "Recording",
    "Settings",
    "Tape",
    "Targets",
    "Weight",
    "adapt",
    "adapter_type",
    "built",
    "explaining",
    "members",
    "need",
    "our_fault",
    "randomness",
    "split_rows",
    "to_numpy",
]
