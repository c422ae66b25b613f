"""Branches that start from one signal and join again."""

import abc
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray

from nnft import _checks
from nnft._pytrees import replaced
from nnft.activations import Activation
from nnft.activations._lookup import ActivationLike
from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Inputs, sharing_masks
from nnft.nn._layer import SAMPLE_INSTEAD, ContextLayer, Layer
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.pointwise import Scale
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.finite import Params
from nnft.nn._protocols.fluctuation import ChannelT, general, map_channel
from nnft.nn._protocols.limit import InputSummary, Limit
from nnft.nn._sequential import Sequential
from nnft.nn._settings import Scalar

Branch = Layer | ActivationLike | Sequence[Layer | ActivationLike]


class JoinSummary(NamedTuple):
    """What a join knows about each input, with one item for each branch."""

    branches: tuple[InputSummary, ...]
    means: list[Float[Array, "inputs ..."]]
    """The mean over channels at the end of each branch."""


class _Join(ContextLayer):
    """Each branch is a layer, or a list of them. An empty list passes the signal through."""

    branches: tuple[Any, ...]
    """Each is a `Sequential`, or its limit once the join is at infinite width."""

    def __init__(self, *branches: Branch) -> None:
        if not 2 <= len(branches) <= 64:
            raise InputError(f"It takes 2 to 64 branches to join, but got {len(branches)}.")
        lists = (branch if isinstance(branch, list | tuple) else [branch] for branch in branches)
        self.branches = tuple(Sequential(*(layers or [Scale()])) for layers in lists)

    @abc.abstractmethod
    def _join(self, outputs: list[Array]) -> Array: ...

    @abc.abstractmethod
    def _join_kernels(self, tiles: list[Tile], left: list[Array], right: list[Array]) -> Tile:
        """The kernels of the joined signal, from the branches' kernels and means."""

    def _join_means(self, means: list[Array]) -> Array:
        return self._join(means)

    def _joined(self, outputs: list[Inputs], x: Array) -> Inputs:
        return sharing_masks(outputs, x)

    def _output(self, outputs: list[Inputs]) -> Inputs:
        return self._joined(outputs, self._join([output.x for output in outputs]))

    @property
    def parts(self) -> tuple[Layer, ...]:
        return self.branches

    @property
    def pointwise(self) -> bool:
        return all(branch.pointwise for branch in self.branches)

    @property
    def deterministic(self) -> bool:
        return all(branch.deterministic for branch in self.branches)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> list[Params]:
        keys = jax.random.split(key, len(self.branches))
        return [branch.init(keys[i], shape, dtype) for i, branch in enumerate(self.branches)]

    def output_shape(self, shape: Shape) -> Shape:
        shapes = [branch.output_shape(shape) for branch in self.branches]
        if len(set(shapes)) > 1:
            raise InputError(f"its branches must end in one shape, but end in {shapes}.")
        return shapes[0]

    def forward(self, params: list[Params] | None, inputs: Inputs) -> Inputs:
        each = zip(self.branches, params or [None] * len(self.branches), strict=True)
        return self._output([branch.forward(weights, inputs) for branch, weights in each])

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        keys = jax.random.split(key, len(self.branches))
        return self._output([part.sample(keys[i], inputs) for i, part in enumerate(self.branches)])

    def sample_size(self, points: int, shape: Shape) -> int:
        return sum(branch.sample_size(points, shape) for branch in self.branches)

    def parameter_count(self, shape: Shape) -> int:
        return sum(branch.parameter_count(shape) for branch in self.branches)

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return any(branch.needs_pairs(later, masked) for branch in self.branches)

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        start = signal._replace(fresh=False, held=0, work=0)
        limits, signals = zip(*(branch.infinite(start) for branch in self.branches), strict=True)
        self._check_independent(signals)
        joined = signal._replace(
            gaussian=self._gaussian(signals),
            wide=all(end.wide for end in signals),
            alike=all(end.alike for end in signals),
            fresh=signal.fresh or all(end.fresh for end in signals),
            largest=max(end.largest for end in signals),
            held=max(signal.held, max(end.held + len(signals) * end.largest for end in signals)),
            work=signal.work + sum(end.work for end in signals),
        )
        return replaced(self, branches=limits), joined

    def _gaussian(self, signals: Sequence[Signal]) -> bool:
        return all(signal.gaussian for signal in signals)

    def _check_independent(self, signals: Sequence[Signal]) -> None:
        if sum(not signal.fresh for signal in signals) > 1:
            raise NoTheoryError(
                "two of its branches have no weights of their own, so they are correlated in a way "
                f"that has no formula. Write them as one activation if you can. {SAMPLE_INSTEAD}"
            )
        if sum(not signal.alike for signal in signals) > 1:
            raise NoTheoryError(
                "two of its branches have channels of several kinds, as after Concat or Flatten. "
                f"End all but one in a layer with weights. {SAMPLE_INSTEAD}"
            )

    @property
    def preserves_offsets(self) -> bool:
        return all(branch.preserves_offsets for branch in self.branches)

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, JoinSummary]:
        ends, summaries = zip(*(branch.own_map(own) for branch in self.branches), strict=True)
        means = [end.mean for end in ends]
        tile = self._join_kernels([end.tile for end in ends], means, means)
        mean = self._join_means([end.inputs.x for end in ends])
        return SelfKernel(self._joined([end.inputs for end in ends], mean), tile), JoinSummary(
            summaries, means
        )

    def kernel_map(self, tile: Tile, left: JoinSummary, right: JoinSummary) -> Tile:
        each = zip(self.branches, left.branches, right.branches, strict=True)
        tiles = [branch.kernel_map(tile, rows, columns) for branch, rows, columns in each]
        return self._join_kernels(tiles, left.means, right.means)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        first, *others = (map_channel(branch, channel) for branch in self.branches)
        return general(first).combined(others, self._output)


class Sum(_Join):
    """The sum of branches, each a layer or a list of them. An empty list passes the signal on.

    For kernels, all but one must have weights of their own.

    Examples:
        >>> import nnft
        >>> from nnft import nn
        >>> block = nn.Sum([], [nn.Relu(), nn.Dense(64)])  # as nn.Residual(nn.Relu(), nn.Dense(64))
        >>> nnft.kernel(nn.Sequential(nn.Dense(64), block), [[1.0]]).nngp.round(6).tolist()
        [[1.5]]
    """

    spec_type: ClassVar[str] = "sum"

    __init__ = _Join.__init__

    @property
    def identity_coefficient(self) -> float:
        return sum(branch.identity_coefficient for branch in self.branches)

    def _join(self, outputs: list[Array]) -> Array:
        return reduce(jnp.add, outputs)

    def _join_kernels(self, tiles: list[Tile], left: list[Array], right: list[Array]) -> Tile:
        """K = Σᵢ Kᵢ + Σ_{i≠j} μᵢ·μ′ⱼ and Θ = Σᵢ Θᵢ, for independent branches with means μ."""
        nngp = self._join([tile.nngp for tile in tiles])
        ntk = self._join([tile.ntk for tile in tiles])
        for i, mean in enumerate(left):
            nngp += tiles[0].outer(mean, self._join(right[:i] + right[i + 1 :]))
        return tiles[0].with_kernels(nngp, ntk)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        ends = [map_channel(branch, channel) for branch in self.branches]
        return reduce(lambda total, end: total.plus(end), ends)


class Residual(Sum):
    """skip·h + scale·f(h), where f is `layers` in order.

    Args:
        layers: The branch, which must keep the shape.
        skip: The factor on the signal that passes by.
        scale: The factor on the branch.
    """

    spec_type: ClassVar[str] = "residual"

    def __init__(
        self,
        *layers: Layer | ActivationLike,
        skip: Scalar = 1.0,
        scale: Scalar = 1.0,
    ) -> None:
        super().__init__([Scale(skip)], [Sequential(*layers), Scale(scale)])

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.branches[1].layers[:-1]

    @property
    def branch(self) -> Sequential:
        return Sequential(*self.layers)

    @property
    def skip(self) -> Scalar:
        return self.branches[0].layers[0].factor

    @property
    def scale(self) -> Scalar:
        return self.branches[1].layers[-1].factor


class Product(_Join):
    """The product of branches, which are given as for `Sum`."""

    spec_type: ClassVar[str] = "product"

    __init__ = _Join.__init__

    def _join(self, outputs: list[Array]) -> Array:
        return reduce(jnp.multiply, outputs)

    def _gaussian(self, signals: Sequence[Signal]) -> bool:
        return False

    def _join_kernels(self, tiles: list[Tile], left: list[Array], right: list[Array]) -> Tile:
        """K = K₁·K₂ and Θ = Θ₁·K₂ + K₁·Θ₂, two branches at a time."""
        return reduce(
            lambda a, b: a.with_kernels(a.nngp * b.nngp, a.ntk * b.nngp + a.nngp * b.ntk), tiles
        )


class GatedLinear(Product):
    """Dense(h) · gate(Dense(h)): GLU with "sigmoid", GEGLU with "gelu" and SwiGLU with "silu"."""

    spec_type: ClassVar[str] = "gated_linear"

    def __init__(
        self,
        width: int,
        gate: ActivationLike = "sigmoid",
        sigma_w: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
    ) -> None:
        dense = Dense(width, sigma_w, sigma_b)
        super().__init__(dense, [dense, gate])

    @property
    def width(self) -> int:
        return self.branches[0].layers[0].width

    @property
    def gate(self) -> Activation:
        return self.branches[1].layers[1].activation

    @property
    def sigma_w(self) -> Scalar:
        return self.branches[0].layers[0].sigma_w

    @property
    def sigma_b(self) -> Scalar:
        return self.branches[0].layers[0].sigma_b


class Concat(_Join):
    """Branches side by side: in channels, or along the position axis numbered `axis` from 0.

    At infinite width, channels keep the proportions of the finite widths.
    """

    spec_type: ClassVar[str] = "concat"

    axis: int = eqx.field(static=True)
    shares: Float[np.ndarray, " branches"] | None
    """Each branch's part of the channels, kept at infinite width."""

    def __init__(self, *branches: Branch, axis: int = -1) -> None:
        super().__init__(*branches)
        self.axis, self.shares = _checks.integer("axis", axis, -1, 8), None

    def output_shape(self, shape: Shape) -> Shape:
        shapes = [branch.output_shape(shape) for branch in self.branches]
        axis = len(shapes[0]) - 1 if self.axis < 0 else self.axis
        rests = {(len(end), end[:axis], end[axis + 1 :]) for end in shapes}
        if len(rests) > 1 or self.axis >= len(shapes[0]) - 1:
            along = "channels" if self.axis < 0 else f"position axis {axis}"
            raise InputError(f"its branches end in {shapes}, which do not join along {along}.")
        return (*shapes[0][:axis], sum(end[axis] for end in shapes), *shapes[0][axis + 1 :])

    def _join(self, outputs: list[Array]) -> Array:
        return jnp.concatenate(outputs, -1 if self.axis < 0 else self.axis + 1)

    def _joined(self, outputs: list[Inputs], x: Array) -> Inputs:
        masks = [output.mask for output in outputs if output.mask is not None]
        if self.axis < 0 or not masks:
            return super()._joined(outputs, x)
        return replaced(outputs[0], x=x, mask=self._join(masks))

    def channel_map(self, channel: ChannelT) -> ChannelT:
        if self.axis >= 0:
            return super().channel_map(channel)
        first, *others = (map_channel(branch, channel) for branch in self.branches)
        return general(first).beside(others)

    def _join_means(self, means: list[Array]) -> Array:
        return self._mixed(means) if self.axis < 0 else self._join(means)

    @property
    def preserves_offsets(self) -> bool:
        return self.axis < 0 and super().preserves_offsets

    def _mixed(self, arrays: list[Array]) -> Array:
        shares = jnp.asarray(self.shares, arrays[0].dtype)
        return reduce(jnp.add, (shares[i] * array for i, array in enumerate(arrays)))

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        widths = np.array([branch.output_shape(signal.shape)[-1] for branch in self.branches])
        wide, after = super().infinite(signal)
        wide = replaced(wide, shares=widths / math.fsum(widths))
        return wide, after._replace(alike=after.alike and self.axis >= 0)

    def _gaussian(self, signals: Sequence[Signal]) -> bool:
        return self.axis >= 0 and super()._gaussian(signals)

    def _check_independent(self, signals: Sequence[Signal]) -> None:
        if self.axis >= 0:
            super()._check_independent(signals)

    def _join_kernels(self, tiles: list[Tile], left: list[Array], right: list[Array]) -> Tile:
        """A weighted mean along channels. Along positions, blocks with μᵢ·μ′ⱼ between them."""
        first = tiles[0]

        def join(kernels: list[Array], between: Callable[[Array, Array], Array]) -> Array:
            if self.axis < 0:
                return self._mixed(kernels)
            rows, columns = (side.axes[self.axis] for side in first.sides)
            if not first.full:
                return jnp.concatenate(kernels, rows)
            grid = [[between(mean1, mean2) for mean2 in right] for mean1 in left]
            for i, kernel in enumerate(kernels):
                grid[i][i] = kernel
            return jnp.concatenate([jnp.concatenate(row, columns) for row in grid], rows)

        nngp = join([tile.nngp for tile in tiles], first.outer)
        ntk = join([tile.ntk for tile in tiles], lambda a, b: jnp.zeros_like(first.outer(a, b)))
        return first.with_kernels(nngp, ntk)
