"""A measured test of a claimed symmetry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._display import Brief, Shown
from nnft.algebra.combinatorics.symmetric_tensors import packed_entries, packed_size
from nnft.errors import InputError
from nnft.fields._products import multiply, padded, real_and_imaginary
from nnft.fields._shapes import Values
from nnft.sampling import Ensemble, Estimate
from nnft.sampling._expect import mean_of, observed
from nnft.sampling._options import MeanOptions
from nnft.sampling._statistics import significance
from nnft.sampling._statistics.estimate import BLOCKS

_MOST_MOMENTS = 5000


@dataclass(frozen=True, repr=False)
class SymmetryTest(Shown, Brief):
    """Whether a transformation left every moment as it was."""

    holds: bool | None
    """True means that no violation was seen. None means that heavy tails prevent a verdict."""
    deviation: float
    """The largest change of a moment, in standard errors."""
    threshold: float
    """The deviation that so many comparisons reach by chance as rarely as one reaches 4σ."""
    worst: tuple[int, ...]
    """The factors of that moment, each numbered point × outputs + component."""
    changes: Estimate
    """Transformed less original, with a first axis for the real and imaginary parts."""
    moments: list[tuple[int, ...]]
    """The factors of each moment in `changes`."""

    def __str__(self) -> str:
        verdict = {True: "No violation seen", False: "Broken", None: "Undecided (heavy tails)"}
        return (
            f"{verdict[self.holds]}: of {len(self.moments)} moments, {self.worst} changes most, by "
            f"{self.deviation:.1f}σ against a threshold of {self.threshold:.1f}σ."
        )


def check_symmetry(
    field: Ensemble,
    x: ArrayLike,
    move: Callable[[np.ndarray], ArrayLike] | None = None,
    act: Callable[[Array], Array] | None = None,
    *,
    order: int = 4,
    samples: int = 100_000,
    seed: int = 0,
    **options: Unpack[MeanOptions],
) -> SymmetryTest:
    """Test that act(φ(move(x))) has the same moments as φ(x), up to `order`.

    Args:
        field: Any ensemble.
        x: The points, of shape (P, dim).
        move: A NumPy function from the points to their images, such as a rotation.
        act: A JAX function of the values at those images, shape (P,) or (P, outputs): a sign, a
            rotation of the components or a conformal factor.
        order: The highest moment to compare.
        samples: The number of networks. Each is evaluated at both sets of points.
        seed: Equal seeds give equal draws.
        options: Those of `nnft.measure`, such as `executor` and `checkpoint`.

    Examples:
        >>> from nnft import fields
        >>> field = fields.FreeScalar(dim=1, width=8)
        >>> fields.check_symmetry(field, [[0.0], [0.5]], move=lambda x: x + 1, order=2).holds
        True
    """
    x, order = _checks.inputs("x", x), _checks.integer("order", order, 1, 8)
    act = None if act is None else _checks.function("act", act)
    moved = x if move is None else _checks.function("move", move)(x.copy())
    images = _checks.inputs("move(x)", moved)
    if images.shape != x.shape or not (move or act):
        raise InputError(f"Give `move`, `act` or both. `move` must keep the shape {x.shape}.")
    values = len(x) * getattr(field, "outputs", 1)
    if packed_size(values + 1, order) > _MOST_MOMENTS:
        raise InputError(
            f"That would compare more than {_MOST_MOMENTS:,} moments. Use fewer points or a lower "
            "`order`."
        )
    moments = [tuple(e) for n in range(1, order + 1) for e in packed_entries(values, n).tolist()]
    observable = Partial(_changes, act, values, padded(moments))
    changes = mean_of(
        *observed(field, np.concatenate([x, images]), observable), samples, seed, **options
    )
    deviations = np.abs(significance.pull(changes.value, changes.error))
    compared = max(int(np.count_nonzero(changes.error)), 1)
    threshold = significance.threshold(BLOCKS, compared)
    holds: bool | None = True
    if np.any((deviations > threshold) & changes.reliable):
        holds = False
    elif not np.all(changes.reliable):
        holds = None
    worst = moments[deviations.max(0).argmax()]
    return SymmetryTest(holds, float(deviations.max()), threshold, worst, changes, moments)


def _changes(
    act: Callable[[Values], Values] | None, count: int, factors: Array, values: Values
) -> Array:
    """The change of each moment in one draw, whose `values` are at the points and their images."""
    before, after = jnp.split(values, 2)
    if before.size != count:
        raise InputError("An ensemble with several components must give their number as `outputs`.")
    after = jnp.asarray(act(after)) if act else after
    if after.shape != before.shape:
        raise InputError(f"`act` must keep the shape {before.shape}, but gave {after.shape}.")
    size = multiply(jnp.full(count, jnp.abs(before).max()), factors)
    before, after = (multiply(side.ravel(), factors) for side in (before, after))
    # A moment that is invariant in every draw must not be judged by its rounding errors.
    rounding = jnp.finfo(before.dtype).eps ** 0.6 * size
    return real_and_imaginary(jnp.where(jnp.abs(after - before) > rounding, after - before, 0))
