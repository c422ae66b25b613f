"""A field theory: an ensemble on a space of points, which may know its exact correlators."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks, _memory, sampling
from nnft._checks import Entries
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.algebra.combinatorics.symmetric_tensors import packed_entries, packed_layout, packed_size
from nnft.errors import InputError, NoTheoryError
from nnft.fields import _arguments as arguments
from nnft.fields._shapes import ComponentTuples, Correlators, Points, PointTuples, Values
from nnft.sampling._ensemble import Cost

MAX_ORDER = 8
_PAIRS_AT_ONCE = 2**20


class Field(sampling.Ensemble):
    """A random function of a point. Write `draw` to sample it, and `cumulants` to calculate it.

    Inputs have shape (P, dim). `nnft.sample`, `nnft.measure` and `nnft.correlator` all apply.

    Examples:
        A straight line of random slope, φ(x) = θx:

        >>> import jax
        >>> import nnft
        >>> class Line(nnft.fields.Field):
        ...     def draw(self, key, x):
        ...         return jax.random.normal(key, dtype=x.dtype) * x[:, 0]
        >>> found = nnft.measure(Line(dim=1), [[1.0], [2.0]], order=2, samples=100_000)
        >>> print(found.value.round(1)[0])
        [1. 2.]
    """

    dim: int = eqx.field(static=True)

    @property
    def outputs(self) -> int:
        """The number of components. With more than one, a draw has shape (P, outputs)."""
        return 1

    @property
    def measures_itself(self) -> bool:
        """Whether `nnft.measure` must hand over to this field's own `measure`."""
        return False

    def checked(self, x: ArrayLike) -> np.ndarray:
        """`x` as an array of this field's inputs, or an error."""
        return arguments.points("x", x, self.dim)

    def prepared(self, x: np.ndarray) -> tuple[sampling.Ensemble, np.ndarray]:
        self.checked(x)
        return self, x

    def cumulants(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        """Exact connected correlators ⟨φ_a₁(x₁)…φ_aₙ(xₙ)⟩, one for each entry.

        Args:
            points: The points xᵢ of each entry.
            components: The component aᵢ at each of them. For a scalar field all are zero.
        """
        raise NoTheoryError(
            f"No formula is known for the correlators of this {type(self).__name__}. "
            "Use nnft.measure."
        )

    def correlator(
        self,
        x: ArrayLike,
        order: int = 2,
        *,
        at: Entries | None = None,
        normalize: bool = False,
        memory: Memory = DEFAULT_MEMORY,
    ) -> np.ndarray:
        """What `nnft.correlator` returns: the first component's, exact at this width."""
        x = self.checked(x)
        entries, layout = choose_entries(len(x), order, at, memory)
        values = self._at(x, entries)
        if _checks.flag("normalize", normalize):
            values = values / deviations(self._at(x, diagonal(len(x))))[entries].prod(1)
        return values[layout]

    def _at(self, x: np.ndarray, entries: Int[np.ndarray, "entries order"]) -> Correlators:
        """The first component's cumulants, in pieces whose memory does not grow with the order."""
        order, dim = entries.shape[1], x.shape[1]
        at_once = _PAIRS_AT_ONCE // 4 ** max(order - 2, 0) // max(dim // 2, 1)
        pieces = np.array_split(entries, math.ceil(len(entries) / max(at_once, 1)))
        with np.errstate(over="ignore", invalid="ignore"):
            values = [self.cumulants(x[piece], np.zeros_like(piece)) for piece in pieces]
        return arguments.finite_result(np.concatenate(values))

    def indexed(self) -> "Indexed":
        """This field with one more input column, which numbers the component."""
        return Indexed(self)


def choose_entries(
    points: int, order: int, at: Entries | None, memory: Memory
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct entries of a correlator, and the layout that arranges them into the result."""
    order = _checks.integer("order", order, 1, MAX_ORDER)
    _memory.memory_bytes(memory)
    if at is not None:
        return _checks.entries(at, order, points), np.arange(len(at))
    _memory.tensor_fits(
        order, points, 24 * points**order + 16 * order * packed_size(points, order), memory
    )
    return packed_entries(points, order), packed_layout(points, order)


def diagonal(points: int) -> np.ndarray:
    """The entries (i, i) of a two-point function, which are the variances."""
    return np.arange(points)[:, None].repeat(2, 1)


def deviations(variances: np.ndarray) -> np.ndarray:
    """The standard deviations by which a correlator is normalised."""
    if np.iscomplexobj(variances) or not np.all(variances > 0):
        raise InputError("This field has no positive variance to normalize by at every point.")
    return np.sqrt(variances)


class Indexed(Field):
    """A field of several components as a scalar one, whose inputs are rows (x…, component)."""

    field: Field

    def __init__(self, field: Field) -> None:
        self.field = _checks.instance("field", field, Field, "a fields.Field")
        self.dim = field.dim

    def checked(self, x: ArrayLike) -> np.ndarray:
        x = arguments.points("x", x, self.dim + 1)
        self.field.checked(x[:, :-1])
        arguments.indices("The last column of `x`", x[:, -1], self.field.outputs)
        return x

    def draw(self, key: PRNGKeyArray, x: Points) -> Values:
        values = self.field.draw(key, x[:, :-1]).reshape(len(x), -1)
        return jnp.take_along_axis(values, x[:, -1:].astype(jnp.int32), 1)[:, 0]

    def cumulants(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        return self.field.cumulants(points[..., :-1], points[..., -1].astype(np.intp))

    def cost(self, shape: tuple[int, ...]) -> Cost:
        return self.field.cost((shape[0], self.dim))
