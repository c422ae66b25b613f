"""Running, reading and writing PyTorch, Flax and Equinox models.

An adapter runs a model and lists what it did as a tape of operations. Everything that is known
about a model's structure is read from that tape, in the same way for each framework.
"""

from nnft.adapters._adapter import Adapter, Call, Recording, Settings, explaining
from nnft.adapters._batch import Batch, to_numpy
from nnft.adapters._graph import Graph, Join, Layer, members
from nnft.adapters._open import OPTIONAL, adapt, adapter_type, built, need, randomness
from nnft.adapters._tape import Convolution, Op, Tape, Weight

__all__ = [
    "OPTIONAL",
    "Adapter",
    "Batch",
    "Call",
    "Convolution",
    "Graph",
    "Join",
    "Layer",
    "Op",
    "Recording",
    "Settings",
    "Tape",
    "Weight",
    "adapt",
    "adapter_type",
    "built",
    "explaining",
    "members",
    "need",
    "randomness",
    "to_numpy",
]
