"""Groups of channels, and the weight that each sampled channel has in its group's averages."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray, PyTree

from nnft.nn._layer import Layer
from nnft.nn._limit.tile import Shape
from nnft.sampling._random import next_key, normal

_SIGNS = np.array([1.0, -1.0])


class Mode(NamedTuple):
    """What a population is followed for."""

    size: int
    """The number of sampled channels."""
    purpose: Literal["limit", "influence", "shift"]
    """Values alone, first derivatives by the channels' weights, or second differences."""
    tangents: int = 0
    """How many small random changes are carried beside the values."""
    changing: Literal["parameters", "inputs"] = "parameters"


class Group(NamedTuple):
    """Signals that share their channels: a hidden layer, or a stream and all that write to it."""

    role: str
    width: int
    strength: float
    """The variance of its averages in the real network, over that in the population.

    That is sampled channels over real ones. It is negative for what takes variance away.
    """
    family: int | None = None
    """The group whose width also sets this one's size."""
    shift_only: bool = False
    """Whether each head fluctuates alone, which shifts the mean and averages out of V."""


class ParameterBlock(NamedTuple):
    """So many parameters, a number that is proportional to the widths of these groups."""

    number: float
    groups: tuple[int, ...]


@dataclass
class Ledger:
    """What one layer did to a population. None of it depends on the values."""

    groups: list[Group | None]
    """None stands for those that came in."""
    joins: list[tuple[int, int]] = field(default_factory=list)
    read: list[int] = field(default_factory=list)
    """The group of each average that it took."""
    parameters: list[ParameterBlock] = field(default_factory=list)
    rows: int = 1
    """The side of the largest Gram matrix."""
    multiple: int = 4
    """What the population's size must be a multiple of."""
    work: float = 0.0
    """About the number of multiplications."""
    numbers: float = 0.0
    """About the size of all its arrays."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why "shift" or "ntk" has no theory."""
    untested: list[tuple[Layer, Shape]] = field(default_factory=list)
    """Users' layers and functions that claim to treat each channel alone, and the shape read."""


class Tilt(NamedTuple):
    """How the channels' weights differ from 1/size.

    The channel axis is (2 halves, 2 members of a pair, size/4). Channel (h, m, j) of group g has

        weight = (1 ± half)·(1 ± pairs[g, h, j])/size

    with the signs of h and of m. So `half` = ±1 leaves a population of half the size, and `pairs`
    keeps the sum at one. A pair is drawn alike in all that is not random in the real network, such
    as the column of the data that it carries, so only what is random can move an average.
    """

    half: Float[Array, ""]
    pairs: Float[Array, "groups size//2"]
    coarse: Bool[Array, ""] | bool = False
    """Whether rows count as parallel as soon as the jitter in their root would disturb them."""


@dataclass
class Context:
    """What a population needs while it passes one layer."""

    mode: Mode
    tilt: Tilt
    key: PRNGKeyArray
    ledger: Ledger

    def new_key(self) -> PRNGKeyArray:
        self.key = next_key(self.key)
        return self.key

    def normal(self, *shape: int) -> Array:
        self.spend(150 * math.prod(shape), math.prod(shape))
        return normal(self.new_key(), shape, float)

    def spend(self, work: float, numbers: float = 0.0) -> None:
        self.ledger.work += work
        self.ledger.numbers += numbers

    def need_multiple(self, number: int) -> None:
        self.ledger.multiple = math.lcm(self.ledger.multiple, number)

    def new_group(
        self, role: str, width: int, strength: float | None = None, **details: int | bool | None
    ) -> int:
        strength = self.mode.size / width if strength is None else strength
        self.ledger.groups.append(Group(role, width, strength, **details))  # type: ignore[arg-type]
        return len(self.ledger.groups) - 1

    def halving(self, count: int) -> Float[Array, " count"]:
        """The factor 1 ± half, for each of `count` members."""
        return jnp.repeat(1 + self.tilt.half * _SIGNS, count // 2)

    def tilting(self, group: int, count: int) -> Float[Array, " count"]:
        """The factor 1 ± pairs."""
        self.ledger.read.append(group)
        # A plan does not yet know how many groups there are, and reads only shapes.
        pairs = self.tilt.pairs[min(group, len(self.tilt.pairs) - 1), : count // 2]
        return (1 + pairs.reshape(2, 1, -1) * _SIGNS[:, None]).ravel()

    def weights(self, group: int) -> Float[Array, " size"]:
        size = self.mode.size
        return self.halving(size) * self.tilting(group, size) / size

    def shared_by_pairs(self, choices: int) -> Array:
        """One of 0 … choices − 1 for each channel: equal in a pair, and even over each half."""
        self.need_multiple(4 * choices)
        return jnp.tile(jnp.arange(self.mode.size // 4) % choices, 4)

    def random_like(self, tree: PyTree) -> PyTree:
        """A standard normal change for each parameter and each tangent."""
        count = self.mode.tangents
        if self.mode.changing == "inputs":
            return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape)), tree)
        return jax.tree.map(
            lambda leaf: self.normal(count * leaf.size).reshape(count, *leaf.shape), tree
        )
