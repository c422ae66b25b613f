"""The table that turns token ids into vectors."""

import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int, PRNGKeyArray

from nnft import _checks
from nnft._pytrees import Numbers, replaced
from nnft.errors import InputError
from nnft.nn._inputs import Inputs
from nnft.nn._layer import ContextLayer
from nnft.nn._layers.parameters import Storage, checked_parameterization, checked_rate
from nnft.nn._limit.tile import SelfKernel, Shape, Signal, Tile
from nnft.nn._protocols.fluctuation import ChannelT, general
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import gaussian
from nnft.nn._settings import Scalar, size

_MOST_TOKENS = 2**24
"""Ids travel as floats, and float32 holds every whole number up to here."""


class Embedding(ContextLayer):
    """A trained Gaussian vector for each token: the first layer of a language model.

    Inputs are token ids, of shape (inputs, tokens) or (inputs, positions…, 1). A mask needs the
    second form.

    Args:
        vocabulary: The number of tokens. Ids count from 0.
        width: The size of each vector.
        sigma: The standard deviation of its entries.
        rate: A factor on the table's learning rate; 0 freezes it.
        parameterization: "ntk" or "standard", which changes the NTK only.
        padding: An id whose vector is zero, and stays so.

    Examples:
        >>> import nnft
        >>> from nnft import nn
        >>> bag = nn.Sequential(nn.Embedding(50_000, 64), nn.GlobalSumPool())
        >>> nnft.kernel(bag, [[7, 8], [8, 9]]).nngp.tolist()
        [[2.0, 1.0], [1.0, 2.0]]
    """

    spec_type: ClassVar[str] = "embedding"
    spatial: ClassVar[bool] = True

    vocabulary: int = eqx.field(static=True)
    width: int = eqx.field(static=True)
    sigma: Scalar
    rate: Scalar
    parameterization: str = eqx.field(static=True)
    padding: int | None = eqx.field(static=True)

    def __init__(
        self,
        vocabulary: int,
        width: int,
        sigma: Scalar = 1.0,
        rate: Scalar = 1.0,
        parameterization: str = "ntk",
        padding: int | None = None,
    ) -> None:
        self.vocabulary = _checks.integer("vocabulary", vocabulary, 1, _MOST_TOKENS)
        self.width, self.sigma = size("width", width), _checks.scalar("sigma", sigma)
        self.rate = checked_rate("rate", rate)
        self.parameterization = checked_parameterization(parameterization)
        last = self.vocabulary - 1
        self.padding = None if padding is None else _checks.integer("padding", padding, 0, last)

    @property
    def _storage(self) -> Storage:
        return Storage(self.sigma, self.parameterization, self.rate)

    @property
    def ntk_rate(self) -> Scalar:
        """The NTK between equal tokens."""
        return self._storage.ntk_rate

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) > 1 and shape[-1] != 1:
            raise InputError(
                "it needs token ids of shape (inputs, tokens) or (inputs, positions…, 1), but each "
                f"input has shape {shape}."
            )
        return (*(shape[:-1] or shape), self.width)

    def parameter_count(self, shape: Shape) -> int:
        return self.vocabulary * self.width

    def sample_size(self, points: int, shape: Shape) -> int:
        return points * math.prod(shape) * self.width

    def check_ids(self, x: Numbers) -> None:
        """Refuse values that name no token. Traced ones cannot be read, and give NaN instead."""
        if _checks.is_traced(x):
            return
        values = np.asarray(x)
        if (wrong := values[~self._names_token(values)]).size:
            raise InputError(
                f"Token ids must be whole numbers from 0 to {self.vocabulary - 1}, but the input "
                f"holds {float(wrong[0]):.9g}."
            )

    def check_data(self, inputs: Inputs) -> None:
        self.check_ids(inputs.x if inputs.mask is None else inputs.x[inputs.mask])

    def _names_token(self, x: Numbers) -> Numbers:
        return (x == x.round()) & (x >= 0) & (x < self.vocabulary)

    def tokens(self, x: Array) -> tuple[Int[Array, "P ..."], Float[Array, "P ..."]]:
        """The id at each position, and the factor on its vector: 1, 0 for padding, NaN if wrong."""
        self.check_ids(x)
        x = x if x.ndim == 2 else x[..., 0]
        valid = self._names_token(x)
        ids = jnp.where(valid, x, 0).astype(jnp.int32)
        real = True if self.padding is None else ids != self.padding
        return ids, jnp.where(valid, real, jnp.nan).astype(x.dtype)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        table = self._storage.stored(gaussian(key, (self.vocabulary, self.width), dtype))
        return {"table": table if self.padding is None else table.at[self.padding].set(0)}

    def forward(self, params: dict[str, Array], inputs: Inputs) -> Inputs:
        ids, factors = self.tokens(inputs.zeroed())
        return inputs.with_values(factors[..., None] * self._storage.values(params["table"][ids]))

    def sample(self, key: PRNGKeyArray, inputs: Inputs) -> Inputs:
        """Draw one row for each position, and let equal tokens share the first of theirs."""
        ids, factors = self.tokens(inputs.zeroed())
        if ids.size < self.vocabulary:
            ids = jnp.searchsorted(jnp.sort(ids.ravel()), ids)
        rows = gaussian(key, (min(ids.size, self.vocabulary), self.width), factors.dtype)
        scales = jnp.asarray(self.sigma, factors.dtype) * factors
        return inputs.with_values(scales[..., None] * rows[ids])

    def check_job(self, signal: Signal) -> None:
        if not signal.fixed:
            raise InputError("it reads token ids, so no layer with parameters may come before it.")

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return replaced(self, width=1), signal.redrawn()

    @property
    def preserves_offsets(self) -> bool:
        return True

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, tuple[Array, Array]]:
        tokens = self.tokens(own.inputs.zeroed())
        return own.after(self.kernel_map(own.tile, tokens, tokens), mean=0.0), tokens

    def kernel_map(self, tile: Tile, left: tuple[Array, Array], right: tuple[Array, Array]) -> Tile:
        """K = σ²·δ(token, token′), and Θ = `ntk_rate`·δ(token, token′)."""
        (ids1, factors1), (ids2, factors2) = tile.spread(left, right)
        equal = (ids1 == ids2).astype(factors1.dtype) * factors1 * factors2
        variance, rate = (jnp.asarray(c, equal.dtype) for c in (self.sigma**2, self.ntk_rate))
        return tile.with_kernels(variance * equal, rate * equal)

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).looked_up(self)
