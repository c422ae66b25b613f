"""What each framework must offer: run a model, pull gradients back, read and write weights."""

import abc
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from types import MappingProxyType
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from nnft import _checks
from nnft.adapters.batch import Batch
from nnft.adapters.objective import Targets
from nnft.adapters.operations import Pass
from nnft.adapters.tape import Tape, split_rows
from nnft.adapters.types import Call, Loss, Model, Tensor
from nnft.errors import InputError, InternalError, NnftError

MOMENTUM = 0.9
"""Of SGD, where it has any."""


class Settings(NamedTuple):
    """How a model is run."""

    training: bool = True
    seed: int = 0
    """Of dropout masks, and of a Flax module without variables."""
    call: Call | None = None
    loss: Loss | None = None
    key: PRNGKeyArray | None = None
    """Stands in for `seed` where a JAX model runs within compiled code."""

    @classmethod
    def of(cls, mode: str, call: Call | None, seed: int, loss: Loss | None = None) -> "Settings":
        """From a user's arguments."""
        _checks.instance("call", call, Callable | None, "a function call(model, batch)")
        _checks.instance("loss", loss, Callable | None, "a function loss(model, batch)")
        training = _checks.choice("mode", mode, ("train", "eval")) == "train"
        return cls(training, _checks.seed(seed), call or loss, loss)


class Backward(NamedTuple):
    """One forward and backward pass by the framework alone, as in the first step of training."""

    loss: float | None
    """The user's or the model's own. Without either, a random direction stood in for it."""
    gradients: dict[str, np.ndarray | None]
    """For each parameter that is trained. None where the framework found no path."""
    logits: np.ndarray | None
    """The model's first output, unless a loss function hid it."""

    @property
    def is_finite(self) -> bool:
        """Whether the loss is or, without one, the first output."""
        result = self.logits if self.loss is None else self.loss
        return result is None or bool(np.isfinite(result).all())


class AfterSteps(NamedTuple):
    """The result of a few steps of an optimiser."""

    model: Model
    losses: Float[np.ndarray, " steps"]
    """The loss before each step."""


class Recording(abc.ABC):
    """Chosen values of one forward pass, by their numbers on the tape."""

    @abc.abstractmethod
    def value(self, number: int) -> np.ndarray:
        """A value that the pass was asked to keep."""

    @abc.abstractmethod
    def pull(self, end: int, cotangent: np.ndarray, starts: Sequence[int]) -> list[np.ndarray]:
        """The gradients of cotangent·value(end) with respect to earlier values.

        They are NaN where the framework kept no graph, as under `torch.no_grad`.
        """

    def follows(self, number: int) -> bool:
        """Whether gradients can be taken at this value."""
        return True

    @abc.abstractmethod
    def tracked_gradient(self) -> np.ndarray:
        """The gradient of the run's `tracked` parameter, as the recorded steps give it.

        It differs from that of `Adapter.backward` if the recording missed a part of the model.
        """


Rescale = Callable[[int, Recording], float]
"""Called as each kept value is reached. The pass goes on with the value times the result."""

Hooks = Mapping[int, Callable[[np.ndarray], None]]
"""Forward hooks, by the number of the value that each is shown. None may keep or change it."""
NO_HOOKS: Hooks = MappingProxyType({})


class Adapter(abc.ABC):
    """A model and a batch, behind the interface that all frameworks share.

    To support another framework, write the abstract methods and name the subclass in
    `frameworks.adapter_type`. Parameters go by their dotted names, and the values of a forward pass
    by their numbers on the `tape`; both are handed over as NumPy arrays.

    Only `after_steps` may change the model, and nothing changes any global random state.
    """

    framework: ClassVar[str]
    traceable: ClassVar[bool] = False
    """Whether `output` can run under jax.jit."""

    def __init__(self, model: Model, batch: Batch, settings: Settings) -> None:
        self.model, self.batch, self.settings = model, batch, settings

    @classmethod
    def pretrained(cls, model: Model) -> bool:
        """Whether the model is known to hold weights from a hub."""
        return False

    @classmethod
    @abc.abstractmethod
    def names(cls, model: Model, part: object) -> list[str]:
        """The names under which `model` holds `part`, a module or a parameter."""

    @property
    @abc.abstractmethod
    def tape(self) -> Tape:
        """The operations that the model runs on the batch."""

    @abc.abstractmethod
    def run(
        self,
        keep: Collection[int],
        rescale: Rescale | None = None,
        hooks: Hooks = NO_HOOKS,
        tracked: str | None = None,
    ) -> Recording:
        """One forward pass.

        Args:
            keep: The numbers of the values to record, and to take gradients between.
            rescale: Gives a factor for each kept value, before the pass goes on with it.
            hooks: Functions to show values to, which need not be kept.
            tracked: The name of a parameter, for `Recording.tracked_gradient`.
        """

    @abc.abstractmethod
    def backward(self, replaced: Mapping[str, np.ndarray] = {}, seed: int = 0) -> Backward:
        """One forward and backward pass, as training would take it.

        Args:
            replaced: Other values for some parameters, for this pass alone.
            seed: Added to the seed of the random masks.
        """

    @abc.abstractmethod
    def output(self) -> Tensor:
        """The model's first floating-point output, as the framework's own array."""

    @abc.abstractmethod
    def operations(self, replaced: Mapping[str, np.ndarray], fixed: Collection[str]) -> Pass:
        """One forward pass to the first output, as a graph. Only the first array is an input.

        Args:
            replaced: Other values for some parameters, for this pass alone.
            fixed: The parameters that count as constants.
        """

    @abc.abstractmethod
    def batch_axis(self, number: int) -> int | None:
        """The axis of a value along which the inputs lie, if there is one."""

    @property
    @abc.abstractmethod
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every parameter, by its dotted name."""

    @property
    @abc.abstractmethod
    def largest_number(self) -> float:
        """The largest number of the floating-point type to which inputs are converted."""

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes.values()))

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A parameter's values, which may share its memory. Do not write to them."""

    @abc.abstractmethod
    def with_parameters(self, parameters: Mapping[str, np.ndarray]) -> Model:
        """A copy of the model with these parameters replaced."""

    @abc.abstractmethod
    def trainable_copy(self) -> Model:
        """A copy of the model to be trained: in float32 if it is in float16, where Adam fails."""

    @abc.abstractmethod
    def optimizer(self, name: str, rate: float, momentum: bool = False) -> object:
        """The framework's "adam" or "sgd", for `after_steps`. Only SGD reads `momentum`."""

    @abc.abstractmethod
    def after_steps(
        self, optimizer: object, steps: int, targets: Targets | None = None
    ) -> AfterSteps:
        """Train on the batch with one of the framework's optimisers, in place if need be.

        The loss is that of `targets`, or else that of `backward`.
        """

    @abc.abstractmethod
    def recipe_code(self, rows: bool) -> str:
        """Code that applies a dict `RECIPE`, of functions of NumPy arrays by name, to `model`.

        With `rows`, it also handles names such as "kernel[3]".
        """

    def with_model(self, model: Model) -> "Adapter":
        """The adapter for a copy of the model that differs only in its parameters' values."""
        return type(self)(model, self.batch, self.settings)

    def on(self, batch: Batch) -> "Adapter":
        """The same model on another batch."""
        return type(self)(self.model, batch, self.settings)

    def parameter_rows(self, name: str) -> list[str]:
        """The names by which the tape knows a parameter: itself, or the rows that a scan takes."""
        return self._rows.get(name, [name])

    @cached_property
    def _rows(self) -> dict[str, list[str]]:
        rows: dict[str, list[str]] = {}
        for name in dict.fromkeys(name for op in self.tape.ops for name in op.sources):
            rows.setdefault(split_rows(name)[0], []).append(name)
        return rows

    def axes_of_batch_size(self, number: int) -> list[int]:
        """The axes as long as the batch or, failing that, a first axis that is a multiple."""
        shape, size = self.tape.ops[number].shape, self.batch.size
        if size in shape:
            return [axis for axis, length in enumerate(shape) if length == size]
        return [0] if shape and shape[0] % size == 0 else []

    def explaining_failure(self) -> AbstractContextManager[None]:
        """Turn an error in the user's model into one that says how it was called."""
        remedy = (
            " A tuple is passed as arguments and a dict as keywords, so leave the labels out, "
            "or give loss=lambda model, batch: …. For anything else, give `call`."
        )
        return explaining(
            "The model or its `loss`" if self.settings.loss else "The model",
            lambda: f" on a batch of shape {self.batch.map(lambda array: tuple(array.shape))}",
            "" if self.settings.call else remedy,
        )


@contextmanager
def as_internal_error(doing: str) -> Iterator[None]:
    """Turn an error into an `InternalError`: the model is known to run, so it is nnft's fault."""
    try:
        yield
    except (NnftError, Warning, MemoryError):
        raise
    except Exception as error:
        raise InternalError(
            f"nnft failed while {doing} ({_cause(error)}). The model itself runs, "
            "so this is a fault in nnft. Please report it."
        ) from error


@contextmanager
def explaining(what: str, how: Callable[[], str] = str, remedy: str = "") -> Iterator[None]:
    """Turn an error in the user's code into an `InputError`, which keeps it as its cause."""
    try:
        yield
    except (NnftError, Warning):
        raise
    except Exception as error:
        raise InputError(f"{what} failed{how()} ({_cause(error)}).{remedy}") from error


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
