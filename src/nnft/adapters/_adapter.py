"""What each framework must offer: run a model, pull gradients back, read and write weights."""

import abc
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nnft import _checks
from nnft.adapters._batch import Batch
from nnft.adapters._tape import Tape
from nnft.errors import InputError, NnftError

Call = Callable[[Any, Any], Any]
"""`call(model, batch)` runs a model that needs more than `model(batch)`."""


class Settings(NamedTuple):
    """How a model is run."""

    training: bool = True
    seed: Any = 0
    """Of dropout masks, and of a Flax module without variables. JAX models also take a key."""
    call: Call | None = None

    @classmethod
    def of(cls, mode: str, call: Call | None, seed: int) -> "Settings":
        """From a user's arguments."""
        _checks.instance("call", call, Callable | None, "a function call(model, batch)")
        return cls(
            _checks.choice("mode", mode, ("train", "eval")) == "train", _checks.seed(seed), call
        )


class Recording(abc.ABC):
    """Chosen values of one forward pass, by their numbers on the tape."""

    @abc.abstractmethod
    def value(self, number: int) -> np.ndarray: ...

    @abc.abstractmethod
    def pull(self, end: int, cotangent: np.ndarray, starts: Sequence[int]) -> list[np.ndarray]:
        """The gradients of cotangent·value(end) with respect to earlier values."""


Visit = Callable[[int, Recording], float]
"""Called as each kept value is reached. The pass goes on with the value times the result."""

LossGradient = Callable[[np.ndarray], np.ndarray]
"""The gradient of a loss with respect to the model's first output."""


class Adapter(abc.ABC):
    """A model and a batch. Nothing here changes the model or any global random state."""

    framework: ClassVar[str]
    traceable: ClassVar[bool] = False
    """Whether `output` can run under jax.jit."""

    def __init__(self, model: Any, batch: Batch, settings: Settings) -> None:
        self.model, self.batch, self.settings = model, batch, settings

    @classmethod
    def pretrained(cls, model: Any) -> bool:
        """Whether the model is known to hold weights from a hub."""
        return False

    @classmethod
    @abc.abstractmethod
    def names(cls, model: Any, part: Any) -> list[str]:
        """The names under which `model` holds the module `part`."""

    @property
    @abc.abstractmethod
    def tape(self) -> Tape: ...

    @abc.abstractmethod
    def run(self, keep: Collection[int], visit: Visit | None = None) -> Recording: ...

    @abc.abstractmethod
    def output(self) -> Any:
        """The model's first floating-point output, as the framework's own array."""

    @abc.abstractmethod
    def batch_axis(self, number: int) -> int | None:
        """The axis of a value along which the inputs lie, if there is one."""

    @property
    @abc.abstractmethod
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @property
    @abc.abstractmethod
    def largest_number(self) -> float:
        """Of the floating-point type to which inputs are converted."""

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.parameter_shapes.values()))

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A parameter. Do not write to it."""

    @abc.abstractmethod
    def written(self, parameters: Mapping[str, np.ndarray]) -> Any:
        """A copy of the model with these parameters replaced."""

    @abc.abstractmethod
    def optimizer(self, name: str, rate: float) -> Any:
        """The framework's "adam" or "sgd"."""

    @abc.abstractmethod
    def after_steps(self, optimizer: Any, loss_gradient: LossGradient, steps: int) -> Any:
        """The model after training on the batch. This alone may change the model in place."""

    def with_model(self, model: Any) -> "Adapter":
        """For a result of `written` or `after_steps`: the same model, with other parameters."""
        return type(self)(model, self.batch, self.settings)

    def on(self, batch: Batch) -> "Adapter":
        """The same model on another batch."""
        return type(self)(self.model, batch, self.settings)

    def axes_of_batch_size(self, number: int) -> list[int]:
        """The axes as long as the batch or, failing that, a first axis that is a multiple."""
        shape, size = self.tape.ops[number].shape, self.batch.size
        exact = [axis for axis, length in enumerate(shape) if length == size]
        return exact or ([0] if shape and shape[0] % size == 0 else [])

    def explaining_failure(self) -> AbstractContextManager[None]:
        """Turn an error in the user's model into one that says how it was called."""
        return explaining(
            "The model",
            lambda: f" on a batch of shape {self.batch.map(lambda array: tuple(array.shape))}",
            " A tuple is passed as arguments and a dict as keywords, so leave the labels out. For "
            "anything else, give call=lambda model, batch: …",
        )


@contextmanager
def explaining(what: str, how: Callable[[], str] = str, remedy: str = "") -> Iterator[None]:
    """Turn an error in the user's code into an `InputError`, which keeps it as its cause."""
    try:
        yield
    except (NnftError, Warning):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{what} failed{how()} ({type(error).__name__}: {cause}).{remedy}"
        ) from error
