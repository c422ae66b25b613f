"""What one population says of the probes' readings F: their limit, covariance and shift."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from nnft.nn._channels.groups import Tilt
from nnft.nn._channels.plan import Course, Plan


class Reading(eqx.Module):
    """One number for each entry, with a bias that falls as 1/size."""

    halves: ClassVar[bool] = True
    """Whether it can be taken of half a population, which has twice the bias."""

    strengths: Float[np.ndarray, " groups"]

    @abc.abstractmethod
    def __call__(self, course: Course, key: PRNGKeyArray, half: Array) -> Float[Array, " entries"]:
        """A flat array that starts with F."""

    @property
    def passes(self) -> float:
        """Its cost, counted in passes through the layers."""
        return 1

    def numbers(self, size: int) -> float:
        """The size of its own arrays."""
        return 0

    def _level(self, course: Course) -> Array:
        return jnp.zeros((len(self.strengths), course.mode.size // 2))


def _strengths(plan: Plan, *, with_shift_only: bool) -> np.ndarray:
    kept = [g.strength if with_shift_only or not g.shift_only else 0.0 for g in plan.groups]
    return np.array(kept or [0.0])


class Limit(Reading):
    """F at infinite width."""

    def __init__(self, plan: Plan) -> None:
        self.strengths = _strengths(plan, with_shift_only=False)

    def __call__(self, course: Course, key: PRNGKeyArray, half: Array) -> Array:
        return course(key, Tilt(half, self._level(course))).ravel()


class Covariance(Reading):
    """F, then the covariance over real networks of some of its entries.

    One backward pass gives the influence Y of every channel on an entry. Groups are independent:

        Cov(F, F′) = Σ_groups Cov(Y, Y′)/width

    The derivative by a pair's tilt is (Y₁ − Y₂)/N, so their products sum to Cov(Y, Y′)/N.
    """

    picks: np.ndarray
    by_group: bool = eqx.field(static=True)
    """Whether to give the variances, shape (groups, picks), in place of (picks, picks)."""
    units: Int[np.ndarray, "picks m"] | None
    """Each pick is measured in the geometric mean of these entries of the same population.

    A covariance follows the size of its population's signal, so such a ratio is far less noisy.
    """

    def __init__(
        self, plan: Plan, picks: np.ndarray, by_group: bool = False, units: np.ndarray | None = None
    ) -> None:
        self.strengths = _strengths(plan, with_shift_only=False)
        self.picks, self.by_group, self.units = picks, by_group, units

    @property
    def passes(self) -> float:
        return 1 + 1.5 * len(self.picks)

    def numbers(self, size: int) -> float:
        return len(self.picks) * (len(self.strengths) * size + len(self.picks))

    def __call__(self, course: Course, key: PRNGKeyArray, half: Array) -> Array:
        values, pull = jax.vjp(
            lambda pairs: course(key, Tilt(half, pairs)).ravel(), self._level(course)
        )
        slopes = lax.map(lambda pick: pull(jax.nn.one_hot(pick, len(values)))[0], self.picks)
        if self.units is not None:
            unit = (values[self.units] ** (1 / self.units.shape[1])).prod(1)
            slopes /= jnp.where(unit > 0, unit, 1)[:, None, None]
        weighted = slopes * (self.strengths * (1 - jnp.abs(half) / 2))[:, None]
        subscripts = "agj,agj->ga" if self.by_group else "agj,bgj->ab"
        return jnp.concatenate([values, jnp.einsum(subscripts, weighted, slopes).ravel()])


class Shift(Reading):
    """F, then its mean over real networks less its limit.

    Random tilts ±t make every average stray as in a real network, on a smaller scale. The first
    order cancels between them, and the second is the shift. Differences also feel kinks, which
    second derivatives would miss. The relative bias, of order 1/N, is not taken away.
    """

    halves: ClassVar[bool] = False

    signs: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, plan: Plan) -> None:
        self.strengths = _strengths(plan, with_shift_only=True)
        self.signs = (1.0, -1.0) if self.strengths.min() < 0 else (1.0,)

    @property
    def passes(self) -> float:
        return 1 + 2 * len(self.signs)

    def __call__(self, course: Course, key: PRNGKeyArray, half: Array) -> Array:
        key, other = jax.random.split(key)
        signs, level = np.array(self.signs), self._level(course)
        # Tilts stay below one, so that no weight is zero or negative.
        scale = jnp.abs(self.strengths).max() / 0.9 + np.finfo(float).tiny
        sizes = jnp.sqrt(jnp.maximum(signs[:, None] * self.strengths, 0) / scale)
        tilts = sizes[..., None] * jax.random.rademacher(other, level.shape, float)
        tilts = jnp.concatenate([level[None], tilts, -tilts])
        found = lax.map(lambda pairs: course(key, Tilt(half, pairs)).ravel(), tilts)
        second = found[1:].reshape(2, len(signs), -1).mean(0) - found[0]
        return jnp.concatenate([found[0], scale * signs @ second])
