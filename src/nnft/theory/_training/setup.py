"""The set-up of training: a network, its data and its settings, checked and cut into chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, _memory, nn
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError
from nnft.jobs.checkpoints.fingerprint import stored_as
from nnft.jobs.hardware import hardware
from nnft.nn._inputs import checked_inputs
from nnft.nn._layers.parameters import reparameterised
from nnft.nn._sequential import as_network
from nnft.theory._training.descent import PROBES, RECORDED, Data, Trainer

if TYPE_CHECKING:
    import optax

Rows = ArrayLike | nn.Inputs

_PARAMETERIZATIONS = ("ntk", "standard", "mup")
_FEWEST_NETWORKS, _MOST_BY_DEFAULT = 8, 256
_USUAL_STEPS, _FEWEST_BY_DEFAULT = 256, 32
_DEFAULT_WORK = 5e10
"""Parameters times rows times steps times networks."""
_TIMES, _MOST_TIMES = 13, 10_000
_LIVE_COPIES = 6


@stored_as("Course")
@dataclass(frozen=True)
class TrainingSetup:
    """All of an ensemble's training but the number of its networks."""

    trainer: Trainer = field(metadata={"stored_as": "descent"})
    """Its rate is NaN until a safe one has been found."""
    data: Data
    has_test: bool
    parameterization: str
    times: np.ndarray
    """The steps at which to record, from 0."""
    seed: int
    at_once: int
    """The networks in one chunk."""
    workers: int
    """The most chunks that fit into `memory` together."""
    memory: Memory

    def ensemble_size(self, networks: int | None) -> int:
        """The number given, checked, or else one that is affordable."""
        if networks is None:
            work = _step_work(self.trainer, self.data) * (self.times[-1] + 1.0)
            networks = _power_of_two(_DEFAULT_WORK / work, _FEWEST_NETWORKS, _MOST_BY_DEFAULT)
        networks = _checks.integer("networks", networks, _FEWEST_NETWORKS, 10**7)
        kept = 24 * networks * len(self.times) * RECORDED * self.data.y.shape[1]
        _memory.within_ram("Keeping the outputs", kept, "Use fewer `networks` or `steps`")
        return networks


def set_up_training(
    net: nn.Sequential,
    arrays: tuple[Rows, ArrayLike | None, Rows | None, ArrayLike | None],
    *,
    optimizer: "optax.GradientTransformation | None",
    learning_rate: float | None,
    steps: int | Sequence[int] | None,
    parameterization: str | None,
    seed: int,
    batch_size: int | None = None,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
) -> TrainingSetup:
    """The arguments are those of `train`. `arrays` is x, y, x_test and y_test."""
    net = _reparameterised(as_network(net), parameterization)
    data = _data(net, *arrays, dtype)
    if batch_size is not None:
        batch_size = _checks.integer("batch_size", batch_size, 1, len(data.x))
    is_optax = callable(getattr(optimizer, "init", None)) and hasattr(optimizer, "update")
    if not (optimizer is None or is_optax):
        raise InputError(
            f"`optimizer` must be an optax optimiser such as optax.adam(1e-3), not {optimizer!r}."
        )
    rate = 1.0 if optimizer else math.nan
    if learning_rate is not None:
        rate = _checks.real("learning_rate", learning_rate, 0)
    trainer = Trainer(net, optimizer, np.asarray(rate), parameterization == "mup", batch_size)
    if steps is None:
        affordable = 1.5 * _DEFAULT_WORK / (_FEWEST_NETWORKS * _step_work(trainer, data))
        steps = _power_of_two(affordable, _FEWEST_BY_DEFAULT, _USUAL_STEPS)
    name = parameterization or net.layers[-1].parameterization  # type: ignore[attr-defined]
    times, has_test = _times(steps), arrays[2] is not None
    at_once, workers = _chunk_sizes(net, data, memory)
    seed = _checks.seed(seed)
    return TrainingSetup(trainer, data, has_test, name, times, seed, at_once, workers, memory)


def _power_of_two(value: float, low: int, high: int) -> int:
    return 2 ** int(np.log2(np.clip(value, low, high)))


def _step_work(trainer: Trainer, data: Data) -> float:
    """Parameters times rows. The update itself costs about as much as 32 rows."""
    rows = (trainer.batch_size or len(data.x)) * math.prod(data.x.shape[1:-1])
    return trainer.net.parameter_count(data.x.shape[1:]) * (rows + 32.0)


def _times(steps: int | Sequence[int]) -> np.ndarray:
    given = _checks.array("steps", steps)
    if given.ndim == 0:
        given = np.geomspace(1, _checks.integer("steps", steps, 1, 10**9), _TIMES).round()
    if given.ndim > 1 or not 0 < len(given) <= _MOST_TIMES:
        raise InputError(f"`steps` must be the last step, or list 1 to {_MOST_TIMES:,} steps.")
    return np.union1d(0, [_checks.integer("steps", step, 0, 10**9) for step in given.tolist()])


def _chunk_sizes(net: nn.Sequential, data: Data, memory: Memory) -> tuple[int, int]:
    """How many networks one chunk trains, and how many chunks may run at once."""
    shape, rows = data.x.shape[1:], max(len(data.x), len(data.x_test))
    units = rows * max(map(math.prod, net.shapes(shape))) * sum(1 for _ in net.walk())
    numbers = net.parameter_count(shape) + units
    size = data.y.itemsize * (_LIVE_COPIES + PROBES) * numbers
    _memory.within_budget("Training one network", size, memory, "Use fewer rows or less width")
    # Neither depends on the size of the ensemble, so a larger one compiles nothing, and repeats a
    # smaller one's networks bit for bit.
    room, sizes = _memory.memory_bytes(memory) // size, hardware()
    fitting = min(sizes.training_numbers // numbers, room)
    at_once = _power_of_two(fitting, 1, sizes.training_networks)
    return at_once, room // at_once


def _reparameterised(net: nn.Sequential, parameterization: str | None) -> nn.Sequential:
    if len(net.layers) < 2 or not isinstance(net.layers[-1], nn.Dense):
        raise InputError("Training needs hidden layers, and a Dense layer last as the read-out.")
    if parameterization is None:
        return net
    _checks.choice("parameterization", parameterization, _PARAMETERIZATIONS)
    return reparameterised(net, "standard" if parameterization == "standard" else "ntk")


def _data(
    net: nn.Sequential,
    x: Rows,
    y: ArrayLike | None,
    x_test: Rows | None,
    y_test: ArrayLike | None,
    dtype: DTypeLike,
) -> Data:
    if (x_test is None) != (y_test is None):
        raise InputError("Give both `x_test` and `y_test`, or neither.")
    training = test = _examples(net, "", x, y, dtype)
    if x_test is not None:
        test = _examples(net, "_test", x_test, y_test, dtype)
    data = Data(*training, *test)
    if data.x.shape[1:] != data.x_test.shape[1:]:
        raise InputError(f"Inputs have shape {data.x.shape[1:]} in `x`, but not in `x_test`.")
    return data


def _examples(
    net: nn.Sequential, suffix: str, x: Rows, y: ArrayLike | None, dtype: DTypeLike
) -> tuple[nn.Inputs, np.ndarray]:
    """Inputs and targets that fit the network. `suffix` completes their names in messages."""
    inputs = checked_inputs(f"x{suffix}", x, dtype)
    net.check_shape(f"x{suffix}", inputs.shape)
    net.check_data(inputs)
    targets = _checks.array(f"y{suffix}", y)
    targets = targets[:, None] if targets.ndim == 1 else targets
    targets = _checks.inputs(f"y{suffix}", targets, dtype)
    wanted = len(inputs), math.prod(net.output_shape(inputs.shape[1:]))
    if targets.shape != wanted:
        raise InputError(
            f"`y{suffix}` must have shape {wanted}, one row for each input and one column for "
            f"each output, but has shape {targets.shape}. Set the outputs with "
            "nn.mlp(…, outputs=…)."
        )
    return inputs, targets
