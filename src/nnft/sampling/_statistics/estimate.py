"""A sampled number with its error, and functions of such numbers."""

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks
from nnft.errors import InputError

BLOCKS = 64
"""Draw i belongs to jackknife block i mod BLOCKS, in every estimate."""

STATIC = {"static": True}
"""The metadata of an estimate's field that says how it was made, and is no leaf of the pytree."""

_MOST_SHOWN = 256
_REPLICA_STEP = (BLOCKS - 1) ** -0.5


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A sampled value with its standard error; it prints as `0.973(45)`.

    Indexing, arithmetic and `derive` give new estimates. They keep the correlations between
    entries, and between estimates that share a seed.

    It is a pytree, so it can be passed to `jax.jit` and `vmap`, and indexed or stacked with
    `jax.tree.map`. Do arithmetic on the estimate itself, since its leaves know nothing of errors.

    Examples:
        >>> import numpy as np
        >>> from nnft import sampling
        >>> heights = sampling.mean(np.random.default_rng(0).normal(2.0, 1.0, size=(10_000, 2)))
        >>> print(heights[0], heights[0] / heights[1])
        2.0055(97) 1.0008(72)
    """

    value: np.ndarray
    error: np.ndarray
    """One standard error. Widened where the draws are few or have heavy tails, up to infinity."""
    samples: int = field(metadata=STATIC)
    estimator: str = field(metadata=STATIC)
    method: str = field(metadata=STATIC)
    seed: int | None = field(metadata=STATIC)
    reliable: np.ndarray
    """False where a few draws dominate or a chain has not converged: the error may be too small."""
    effective_samples: np.ndarray | None = field(default=None, kw_only=True)
    """From chains or weighted draws: how many independent draws each entry is worth."""
    r_hat: np.ndarray | None = field(default=None, kw_only=True)
    """From Markov chains: the rank-normalised R̂ of each entry, which is near 1 when they agree."""
    _packed_deviations: np.ndarray = field(kw_only=True)
    """Shape (BLOCKS, distinct entries): the entries of a symmetric tensor share a column."""
    _layout: np.ndarray | None = field(kw_only=True)
    """Each entry's column. None if the deviations were a leaf, of shape (*shape, BLOCKS)."""

    def __init_subclass__(cls) -> None:
        _register_pytree(cls)

    __array_ufunc__ = None  # makes `array * estimate` come here, and keep its error

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.value)

    @property
    def deviations(self) -> np.ndarray:
        """Each block's share of the error, shape (64, *shape); the squares sum to error²."""
        packed, layout = self._packed()
        return packed[:, layout]

    def _packed(self) -> tuple[np.ndarray, np.ndarray]:
        if self._layout is not None:
            return self._packed_deviations, self._layout
        _checks.concrete("estimate", self.value, "its `value` and `error`")
        layout = np.arange(np.size(self.value)).reshape(self.shape)
        return np.asarray(self._packed_deviations, float).reshape(layout.size, BLOCKS).T, layout

    def _blocks_last(self) -> np.ndarray:
        if self._layout is None:
            return self._packed_deviations
        return self._packed_deviations.T[self._layout]

    def covariance(self) -> np.ndarray:
        """The covariance of the errors, of shape `shape + shape`."""
        deviations = self.deviations
        return np.tensordot(deviations, deviations, (0, 0))

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Estimate"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Estimate":
        packed, layout = self._packed()
        return replace(
            self,
            value=self.value[index],
            error=self.error[index],
            reliable=self.reliable[index],
            effective_samples=_pick(self.effective_samples, index),
            r_hat=_pick(self.r_hat, index),
            _packed_deviations=packed,
            _layout=layout[index],
        )

    def __add__(self, other: "Operand") -> "Estimate":
        return derive(operator.add, self, other)

    def __sub__(self, other: "Operand") -> "Estimate":
        return derive(operator.sub, self, other)

    def __mul__(self, other: "Operand") -> "Estimate":
        return derive(operator.mul, self, other)

    def __truediv__(self, other: "Operand") -> "Estimate":
        return derive(operator.truediv, self, other)

    def __pow__(self, other: "Operand") -> "Estimate":
        return derive(operator.pow, self, other)

    def __rsub__(self, other: ArrayLike) -> "Estimate":
        return derive(operator.sub, other, self)

    def __rtruediv__(self, other: ArrayLike) -> "Estimate":
        return derive(operator.truediv, other, self)

    def __neg__(self) -> "Estimate":
        return derive(operator.neg, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        value, error = (np.asarray(part, float).ravel() for part in (self.value, self.error))
        places = np.arange(value.size).reshape(self.shape)
        edge = 3 if places.ndim < 3 else 1
        return np.array2string(
            places,
            threshold=_MOST_SHOWN,
            edgeitems=edge,
            formatter={"int": lambda i: _format(value[i], error[i])},
        )

    def __repr__(self) -> str:
        doubt = "" if np.all(self.reliable) else ", heavy tails"
        if self.effective_samples is not None and self.r_hat is not None:
            doubt = (
                f", effective_samples={np.min(self.effective_samples):.0f}, "
                f"r_hat={np.max(self.r_hat):.3f}{doubt and ', not converged'}"
            )
        return (
            f"Estimate({self}, samples={self.samples}, estimator={self.estimator!r}, "
            f"method={self.method!r}, seed={self.seed}{doubt})"
        )


Operand = Estimate | ArrayLike


def _register_pytree(kind: type[Estimate]) -> None:
    """Every leaf has the estimate's own axes first, so that leaves can be indexed and stacked."""

    def names(static: bool) -> list[str]:
        return [
            each.name
            for each in fields(kind)
            if each.metadata.get("static", False) == static and not each.name.startswith("_")
        ]

    def flatten(estimate: Estimate) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = {name: getattr(estimate, name) for name in names(static=False)}
        leaves["deviations"] = estimate._blocks_last()
        keyed = [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in leaves.items()]
        return keyed, tuple(getattr(estimate, name) for name in names(static=True))

    def unflatten(record: tuple[Any, ...], children: Iterable[Any]) -> Estimate:
        *leaves, deviations = children
        given = dict(zip(names(True) + names(False), (*record, *leaves), strict=True))
        return _covering_rounding(kind(**given, _packed_deviations=deviations, _layout=None))

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


def _covering_rounding(estimate: Estimate) -> Estimate:
    """JAX may have rounded the value to float32. An error below that last digit is raised to it."""
    leaves = estimate.value, estimate.error, estimate._packed_deviations
    if not all(isinstance(leaf, jax.Array) and not _checks.is_traced(leaf) for leaf in leaves):
        return estimate
    value, error, deviations = map(np.asarray, leaves)
    if value.dtype != np.float32 or not value.shape == error.shape == deviations.shape[:-1]:
        return estimate
    precision = np.finfo(np.float32)
    last_digit = np.maximum(precision.eps * np.abs(value), precision.tiny)
    if not (raised := (error < last_digit) | np.isinf(value)).any():
        return estimate
    with np.errstate(all="ignore"):
        shares = np.where(error[..., None] > 0, deviations / error[..., None], BLOCKS**-0.5)
        deviations = np.where(raised[..., None], shares * last_digit[..., None], deviations)
    return replace(
        estimate,
        error=np.where(raised, last_digit, error),
        reliable=np.logical_and(estimate.reliable, np.isfinite(value)),
        _packed_deviations=deviations,
    )


_register_pytree(Estimate)


def _pick(record: np.ndarray | None, index: Any) -> np.ndarray | None:
    return None if record is None else record[index]


def root_sum_square(deviations: np.ndarray) -> np.ndarray:
    """The error from its blocks' shares, safe from underflow, and infinite if any is not finite."""
    largest = np.abs(deviations).max(axis=0)
    with np.errstate(invalid="ignore"):
        scaled = deviations / np.where(largest > 0, largest, 1)
        error = largest * np.sqrt(np.einsum("b...,b...->...", scaled, scaled))
    return np.where(np.isfinite(error), error, np.inf)[()]


def derive(function: Callable[..., ArrayLike], *operands: Operand) -> Estimate:
    """`function` of the operands' values, with the error from the jackknife replicas.

    At least one operand must be an estimate; the others are exact. The result takes the worst
    effective sample size and R̂ of any operand.

    Examples:
        >>> import numpy as np
        >>> from nnft import sampling
        >>> mean = sampling.mean(np.random.default_rng(0).normal(2.0, 1.0, size=10_000))
        >>> print(mean, sampling.derive(np.log, mean))
        2.0063(92) 0.6963(46)
    """
    estimates = [operand for operand in operands if isinstance(operand, Estimate)]
    if not estimates:
        raise InputError("At least one operand must be an Estimate, whose error is carried over.")
    _checks.concrete("estimate", [each.value for each in estimates], "its `value` and `error`")
    # In float32, as after `jit`, the replicas' small steps would be rounded away.
    values = [
        np.asarray(o.value, float)[()] if isinstance(o, Estimate) else real_array(o)
        for o in operands
    ]
    value = np.asarray(_checks.function("function", function)(*values), float)
    with np.errstate(all="ignore"):
        moved = [
            v + _REPLICA_STEP * o.deviations if isinstance(o, Estimate) else [v] * BLOCKS
            for o, v in zip(operands, values, strict=True)
        ]
        replicas = np.array([function(*replica) for replica in zip(*moved, strict=True)], float)
        deviations = (replicas - value) / _REPLICA_STEP
        reliable = np.ones(value.shape, bool)
        if not all(np.all(estimate.reliable) for estimate in estimates):
            # NaN marks every result that an unreliable entry feeds.
            marked = [
                np.where(o.reliable, v, np.nan) if isinstance(o, Estimate) else v
                for o, v in zip(operands, values, strict=True)
            ]
            reliable = ~np.isnan(np.asarray(function(*marked), float))
    seeds = {estimate.seed for estimate in estimates}
    result = from_deviations(
        value,
        deviations,
        reliable,
        min(estimate.samples for estimate in estimates),
        " and ".join(dict.fromkeys(estimate.estimator for estimate in estimates)),
        " and ".join(dict.fromkeys(estimate.method for estimate in estimates)),
        seeds.pop() if len(seeds) == 1 else None,
    )
    sizes = [np.min(e.effective_samples) for e in estimates if e.effective_samples is not None]
    r_hats = [np.max(e.r_hat) for e in estimates if e.r_hat is not None]
    return replace(
        result,
        effective_samples=np.full(value.shape, min(sizes))[()] if sizes else None,
        r_hat=np.full(value.shape, max(r_hats))[()] if r_hats else None,
    )


def real_array(operand: object) -> np.ndarray:
    """An operand without an error. It may be an index, or an infinity."""
    _checks.concrete("operand", operand)
    exact = np.asarray(operand)
    if exact.dtype.kind not in "biuf":
        raise InputError(
            f"An Estimate combines with real numbers, not with {reprlib.repr(operand)}."
        )
    return exact


def from_deviations(
    value: np.ndarray,
    deviations: np.ndarray,
    reliable: np.ndarray | np.bool_,
    samples: int,
    estimator: str,
    method: str,
    seed: int | None,
) -> Estimate:
    error = root_sum_square(deviations)
    return Estimate(
        value[()],
        error,
        samples,
        estimator,
        method,
        seed,
        np.isfinite(error) & reliable,
        _packed_deviations=deviations.reshape(BLOCKS, -1),
        _layout=np.arange(value.size).reshape(value.shape),
    )


def with_deviations(estimate: Estimate, deviations: np.ndarray, reliable: np.ndarray) -> Estimate:
    """The same value from the same draws, with another error."""
    record = estimate.samples, estimate.estimator, estimate.method, estimate.seed
    found = from_deviations(np.asarray(estimate.value), deviations, reliable, *record)
    return replace(found, effective_samples=estimate.effective_samples, r_hat=estimate.r_hat)


def unbounded_where_constant(estimate: Estimate, among: np.ndarray | bool) -> Estimate:
    """The estimate with an infinite error at those of these entries whose draws were all equal."""
    constant = estimate.error <= 16 * np.finfo(float).eps * np.abs(estimate.value)
    deviations = np.where(constant & among, np.inf, estimate.deviations)
    return with_deviations(estimate, deviations, estimate.reliable)


def stack(estimates: Sequence[Estimate]) -> Estimate:
    """Join estimates of one shape along a new first axis."""
    estimates = list(_checks.instance("estimates", estimates, Iterable, "a list of Estimates"))
    if len({np.shape(getattr(estimate, "value", estimate)) for estimate in estimates}) != 1:
        raise InputError("`estimates` must list one or more Estimates of the same shape.")
    return derive(lambda *values: np.stack(values), *estimates)


def _format(value: float, error: float) -> str:
    """The value, rounded to the two digits of its error that follow in brackets."""
    if error == 0:
        return f"{value:.6g}(0)"
    if not (math.isfinite(error) and math.isfinite(value)):
        return f"{value:.2g}(∞)"
    last_digit = int(f"{error:.1e}".split("e")[1]) - 1
    exponent = math.floor(math.log10(max(abs(value), error)))
    if -4 <= exponent < 6 and last_digit <= 0:
        exponent = 0
    decimals = max(exponent - last_digit, 0)
    value, error = value / 10.0**exponent, error / 10.0**exponent
    shown = f"{error:.1f}" if decimals == 1 else f"{error * 10**decimals:.0f}"
    return f"{value:.{decimals}f}({shown})" + (f"e{exponent:+03d}" if exponent else "")
