"""What a layer is: a finite pass, a map of kernels, and an action on one channel."""

import abc
import inspect
from typing import Any, ClassVar, NamedTuple, TypeGuard

from jax import Array

from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Inputs
from nnft.nn._limit.tile import SelfKernel, Shape, Signal
from nnft.nn._protocols.finite import Finite, Params
from nnft.nn._protocols.fluctuation import Fluctuation
from nnft.nn._protocols.limit import InputSummary, Limit
from nnft.nn._settings import as_call

SAMPLE_INSTEAD = (
    "kernels.limit samples its kernels with error bars, and nnft.measure its correlators."
)

_ABOUT_THE_PASS = {
    *("sample", "sample_size", "pointwise", "deterministic"),
    *("kernel_map", "own_map", "infinite", "preserves_offsets", "channel_map"),
    "identity_coefficient",
}


class Kernel(NamedTuple):
    """The two kernels of one output unit: NumPy arrays, JAX arrays or estimates, by the call."""

    nngp: Any
    """The covariance of the outputs over initialisations."""
    ntk: Any
    """The inner product of their gradients with respect to the parameters."""


class Layer(Finite, Limit, Fluctuation):
    """A layer. It follows up to three protocols, each of which needs one method.

    | protocol | method | what it gives |
    |---|---|---|
    | finite | `apply` | The network can be run, sampled and measured |
    | limit | `kernel_map` | The NNGP and NTK at infinite width |
    | fluctuation | `channel_map` | Corrections in 1/width, flows and Jacobians |

    A subclass of another layer that overrides `apply`, `forward` or `init` inherits neither
    map, nor any faster way to draw it.

    Examples:
        >>> from nnft import nn, theory
        >>> class Doubled(nn.Layer):
        ...     def apply(self, params, h):
        ...         return 2 * h
        ...
        ...     def channel_map(self, channel):
        ...         return channel.scaled(2.0)
        >>> net = nn.Sequential(nn.Dense(100), Doubled(), nn.Relu(), nn.Dense(1))
        >>> theory.flow(net, [[1.0]]).variance.round(6).ravel().tolist()
        [4.0, 2.0]
    """

    spec_type: ClassVar[str | None] = None
    """The "type" that names this class in a spec, where its arguments are the other keys."""
    spatial: ClassVar[bool] = False
    """Whether it makes use of position axes."""

    overrides_pass: ClassVar[bool] = False
    """Whether it replaces the finite pass of another layer class, from which it derives."""

    def __init_subclass__(cls) -> None:
        """A subclass with its own `apply`, `forward` or `init` loses its parent's maps and draw."""
        super().__init_subclass__()
        parent = next(filter(_has_finite_pass, cls.__mro__[1:]), None)
        if parent is None or cls.__module__.startswith("nnft."):
            return
        below_parent = cls.__mro__[: cls.__mro__.index(parent)]
        written = {name for base in below_parent for name in vars(base)}
        if written.isdisjoint({"apply", "forward", "init"}):
            return
        if "apply" in written and "forward" not in written and parent.forward is not Layer.forward:
            raise InputError(
                f"{cls.__name__} overrides `apply`, but a network runs {parent.__name__} through "
                "`forward`. Write a subclass of nn.Layer that holds it and calls it."
            )
        cls.overrides_pass = True
        for name in _ABOUT_THE_PASS - written:
            setattr(cls, name, inspect.getattr_static(Layer, name))

    def __repr__(self) -> str:
        return as_call(self)

    @property
    def parts(self) -> tuple["Layer", ...]:
        """The layers inside this one."""
        return ()

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("nnft.")

    @property
    def identity_coefficient(self) -> float:
        """The factor with which skip connections carry the input to the output."""
        return 0.0

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, InputSummary]:
        """Each input's kernels with itself after this layer, and a summary for `kernel_map`.

        The default has no summary, and suits a layer that is linear in its input.
        """
        if type(self).init is not Layer.init:
            raise NoTheoryError(
                f"{type(self).__name__} has parameters, so its kernels need `own_map` too."
            )
        mean = self.forward(None, own.inputs)
        return SelfKernel(mean, self.kernel_map(own.tile, None, None)), None

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        """This layer at infinite width, and what is then known of its output.

        The default does not promise a Gaussian output, which an activation after it would need.
        Dropping sizes that no longer matter lets unequal layers share compiled code.
        """
        if type(self).kernel_map is Layer.kernel_map:
            raise NoTheoryError(f"it has no formula at infinite width. {SAMPLE_INSTEAD}")
        return self, signal._replace(gaussian=False)

    def check_job(self, signal: Signal) -> None:
        """Raise `InputError` if the layer does not fit the job's inputs as a whole."""
        for part in self.parts:
            part.check_job(signal)

    def check_data(self, inputs: Inputs) -> None:
        """Raise `InputError` if the layer comes first, and cannot read these values."""
        for part in self.parts:
            part.check_data(inputs)

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        """Whether it reads the kernel at unequal positions, given whether later layers do."""
        return later


def _has_finite_pass(kind: type) -> TypeGuard[type[Layer]]:
    return issubclass(kind, Layer) and kind.apply is not Layer.apply


class ContextLayer(Layer):
    """A layer that reads masks or graphs. It writes `forward`, from which `apply` follows."""

    @abc.abstractmethod
    def forward(self, params: Params, inputs: Inputs) -> Inputs: ...

    def apply(self, params: Params, h: Array) -> Array:
        return self.forward(params, Inputs(h)).x

    @property
    def pointwise(self) -> bool:
        return True


def positions_of(shape: Shape, rank: int | None = None) -> Shape:
    """The position axes of a shape, which must have `rank` of them, or else at least one."""
    positions = shape[:-1]
    if not positions or (rank is not None and len(positions) != rank):
        axes = {None: "positions…", 1: "length", 2: "height, width"}.get(rank, f"{rank} positions")
        raise InputError(
            f"it needs inputs of shape (inputs, {axes}, channels), but each has shape {shape}."
        )
    return positions
