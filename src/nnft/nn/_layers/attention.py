"""Self-attention."""

import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray

from nnft import _checks
from nnft._checks import flag, scalar
from nnft._pytrees import Numbers
from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Inputs
from nnft.nn._layer import SAMPLE_INSTEAD, ContextLayer, positions_of
from nnft.nn._layers.dense import Dense, projection
from nnft.nn._layers.parameters import (
    NEW_PARAMETERIZATION,
    NEW_RATE,
    Storage,
    check_bias,
    checked_parameterization,
    checked_rate,
)
from nnft.nn._layers.tokens.attention_limits import AveragedAttention, IdentityAttention
from nnft.nn._layers.tokens.positions import PositionalEmbedding
from nnft.nn._layers.tokens.weighting import MECHANISMS, Weighting
from nnft.nn._limit.tile import Shape, Signal
from nnft.nn._protocols.finite import Params
from nnft.nn._protocols.fluctuation import ChannelT, general
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import gaussians
from nnft.nn._settings import Scalar, size


class Projections(NamedTuple):
    """The Dense layers of an attention layer, with the heads side by side in their units."""

    query: Dense | None
    """None with "linear" scaling, where the keys are the queries too."""
    key: Dense
    value: Dense
    output: Dense


class Attention(ContextLayer):
    """Multi-head self-attention over all positions. Infinite width has infinitely many heads.

    Args:
        width: The output's channels.
        heads: The number of heads.
        key_dim: The size of each head's keys; by default width/heads.
        value_dim: The same for its values.
        scaling: With "linear", logits are divided by `key_dim`, and queries share the keys'
            weights. With "sqrt" they are divided by its root and the weights are independent, as in
            most models.
        mechanism: "softmax", "identity", "abs" or "relu", applied to the logits.
        sigma_q: The standard deviation of the queries' weights, times √fan_in.
        sigma_k: That of the keys'.
        sigma_v: That of the values'.
        sigma_o: That of the output's.
        sigma_b: The output biases' standard deviation.
        causal: Whether a position attends only to itself and those before it.
        embedding: Added to the input of queries and keys alone.
        rotary: The base of rotary embeddings, such as 10000. At position p, pair i of the d rotated
            channels of queries and keys turns by p/base^(2i/d).
        rotary_fraction: The share of each head's key channels that is rotated.
        kv_heads: The number of heads of keys and values, each shared by a group of adjacent query
            heads. It needs scaling="sqrt".
        bias: Whether the output has biases.
        sigma_qkv_b: The standard deviation of the biases of queries, keys and values, or None if
            they have none. Those of zero still count in the standard NTK.
        parameterization: "ntk" or "standard", which changes the NTK only.
        window: A position attends to at most this many, itself included. It implies `causal`.
        logit_scale: A further factor on the logits.
        weight_rate: A factor on the weights' learning rate; 0 freezes them.
        bias_rate: The same for the biases.
    """

    spec_type: ClassVar[str] = "attention"
    spatial: ClassVar[bool] = True

    width: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)
    key_dim: int = eqx.field(static=True)
    value_dim: int = eqx.field(static=True)
    scaling: str = eqx.field(static=True)
    mechanism: str = eqx.field(static=True)
    causal: bool = eqx.field(static=True)
    sigma_q: Scalar
    sigma_k: Scalar
    sigma_v: Scalar
    sigma_o: Scalar
    sigma_b: Scalar
    embedding: PositionalEmbedding | None
    rotary: float | None = eqx.field(static=True, metadata={"unrecorded": None})
    rotary_fraction: float = eqx.field(static=True, metadata={"unrecorded": 1.0})
    kv_heads: int | None = eqx.field(static=True, metadata={"unrecorded": None})
    bias: bool = eqx.field(static=True, metadata={"unrecorded": True})
    sigma_qkv_b: Scalar | None = eqx.field(metadata={"unrecorded": None})
    parameterization: str = eqx.field(static=True, metadata=NEW_PARAMETERIZATION)
    window: int | None = eqx.field(static=True, metadata={"unrecorded": None})
    logit_scale: Scalar = eqx.field(metadata=NEW_RATE)
    weight_rate: Scalar = eqx.field(metadata=NEW_RATE)
    bias_rate: Scalar = eqx.field(metadata=NEW_RATE)

    def __init__(
        self,
        width: int,
        heads: int = 4,
        key_dim: int | None = None,
        value_dim: int | None = None,
        scaling: str = "linear",
        mechanism: str = "softmax",
        sigma_q: Scalar = 1.0,
        sigma_k: Scalar = 1.0,
        sigma_v: Scalar = 1.0,
        sigma_o: Scalar = 1.0,
        sigma_b: Scalar = 0.0,
        causal: bool = False,
        embedding: PositionalEmbedding | None = None,
        rotary: float | None = None,
        rotary_fraction: float = 1.0,
        kv_heads: int | None = None,
        bias: bool = True,
        sigma_qkv_b: Scalar | None = None,
        parameterization: str = "ntk",
        window: int | None = None,
        logit_scale: Scalar = 1.0,
        weight_rate: Scalar = 1.0,
        bias_rate: Scalar = 1.0,
    ) -> None:
        self.width, self.heads = size("width", width), size("heads", heads)
        usual = max(self.width // self.heads, 1)
        self.key_dim = usual if key_dim is None else size("key_dim", key_dim)
        self.value_dim = usual if value_dim is None else size("value_dim", value_dim)
        self.scaling = _checks.choice("scaling", scaling, ("linear", "sqrt"))
        self.mechanism = _checks.choice("mechanism", mechanism, MECHANISMS)
        self.sigma_q, self.sigma_k = scalar("sigma_q", sigma_q), scalar("sigma_k", sigma_k)
        self.sigma_v, self.sigma_o = scalar("sigma_v", sigma_v), scalar("sigma_o", sigma_o)
        self.sigma_b, self.bias = scalar("sigma_b", sigma_b), flag("bias", bias)
        self.sigma_qkv_b = None if sigma_qkv_b is None else scalar("sigma_qkv_b", sigma_qkv_b)
        self.window = None if window is None else size("window", window)
        self.causal = flag("causal", causal) or window is not None
        self.kv_heads = None if kv_heads is None else size("kv_heads", kv_heads)
        self.rotary = None if rotary is None else _checks.real("rotary", rotary, 1)
        fraction = _checks.real("rotary_fraction", rotary_fraction, 0, 1)
        self.rotary_fraction = fraction
        self.logit_scale = checked_rate("logit_scale", logit_scale)
        self.parameterization = checked_parameterization(parameterization)
        self.weight_rate = checked_rate("weight_rate", weight_rate)
        self.bias_rate = checked_rate("bias_rate", bias_rate)
        if not isinstance(embedding, PositionalEmbedding | None):
            raise InputError("`embedding` must be a PositionalEmbedding.")
        self.embedding = embedding
        self._check_options()

    def _check_options(self) -> None:
        check_bias(self.bias, self.sigma_b)
        if self.heads % self._key_heads:
            raise InputError(f"`kv_heads` must divide the {self.heads} heads.")
        if self._key_heads != self.heads and self.scaling == "linear":
            raise InputError("`kv_heads` needs scaling='sqrt', where queries have own weights.")
        if self.rotary is None and self.rotary_fraction != 1:
            raise InputError("`rotary_fraction` needs `rotary`, the base, such as 10000.")
        if self.rotary is not None and (self.key_dim % 2 or not self._rotated_pairs):
            raise InputError(
                "`rotary` turns pairs of channels, so `key_dim` must be even and `rotary_fraction` "
                f"must cover a pair, but they are {self.key_dim} and {self.rotary_fraction:g}."
            )

    @property
    def _key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def _rotated_pairs(self) -> int:
        return int(self.key_dim * self.rotary_fraction / 2 + 1e-9)

    @property
    def frequencies(self) -> Float[np.ndarray, " pairs"] | None:
        """The angle by which each pair of a head's key channels turns from position to position."""
        if self.rotary is None:
            return None
        turning = self.rotary ** -(np.arange(self._rotated_pairs) / self._rotated_pairs)
        return np.pad(turning, (0, self.key_dim // 2 - len(turning)))

    @property
    def weighting(self) -> Weighting:
        return Weighting(self.mechanism, self.causal, self.window)

    def attention_weights(self, logits: Array, mask: Array | None) -> Array:
        """Attention weights from logits of shape (P, heads, queries, keys)."""
        return self.weighting.weights(logits, mask)

    def projections(self, channels: int) -> Projections:
        """The Dense layers within, for an input with this many channels."""
        shared, sigma_b = self.scaling == "linear", self.sigma_qkv_b
        sigma_k = (self.sigma_q * self.sigma_k) ** 0.5 if shared else self.sigma_k
        return Projections(
            None if shared else projection(self, self.heads * self.key_dim, self.sigma_q, sigma_b),
            projection(self, self._key_heads * self.key_dim, sigma_k, sigma_b),
            projection(self, self._key_heads * self.value_dim, self.sigma_v, sigma_b),
            projection(self, self.width, self.sigma_o, self.sigma_b if self.bias else None),
        )

    def output_shape(self, shape: Shape) -> Shape:
        shape = self.embedding.output_shape(shape) if self.embedding else shape
        return (*positions_of(shape), self.width)

    def _layout(self, channels: int) -> dict[str, tuple[Shape, Storage]]:
        """The shape and storage of each array of parameters, in the order of their draws."""
        dense = self.projections(channels)
        layout: dict[str, tuple[Shape, Storage]] = {}
        for name, layer, per_head in (
            ("key", dense.key, self.key_dim),
            ("query", dense.query, self.key_dim),
            ("value", dense.value, self.value_dim),
        ):
            if layer is not None:
                of_weight, of_bias = layer.storage(channels)
                units = layer.width // per_head, per_head
                layout[name] = (channels, *units), of_weight
                if layer.bias:
                    layout[f"{name}_bias"] = units, of_bias
        of_weight, of_bias = dense.output.storage(self.heads * self.value_dim)
        layout["output"] = (self.heads, self.value_dim, self.width), of_weight
        return layout | {"bias": ((self.width,), of_bias)} if self.bias else layout

    def parameter_count(self, shape: Shape) -> int:
        count = sum(math.prod(array) for array, _ in self._layout(shape[-1]).values())
        return count + (self.embedding.parameter_count(shape) if self.embedding else 0)

    def sample_size(self, points: int, shape: Shape) -> int:
        count = math.prod(shape[:-1])
        per_head = points * count * max(count, self.key_dim, self.value_dim)
        return max(super().sample_size(points, shape), self.heads * per_head)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Params]:
        key, other = jax.random.split(key) if self.embedding else (key, key)
        layout = self._layout(shape[-1])
        draws = gaussians(key, {name: array for name, (array, _) in layout.items()}, dtype)
        params = {name: storage.stored(draws[name]) for name, (_, storage) in layout.items()}
        return params | {"embedding": self.embedding and self.embedding.init(other, shape, dtype)}

    def forward(self, params: dict[str, Params], inputs: Inputs) -> Inputs:
        h = inputs.zeroed()
        placed = self.embedding.apply(params["embedding"], h) if self.embedding else h
        storage = {name: kept for name, (_, kept) in self._layout(h.shape[-1]).items()}

        def product(indices: str, h: Array, name: str) -> Array:
            weights = storage[name].trained(params[name])
            z = jnp.einsum(indices, h, weights, precision="highest")
            return storage[name].factor(z.dtype) * z

        def project(h: Array, name: str) -> Array:
            z = product("pnc,chd->phnd", h.reshape(len(h), -1, h.shape[-1]), name)
            if (bias := f"{name}_bias") in storage:
                z += storage[bias].values(params[bias])[:, None]
            if name != "value" and (frequencies := self.frequencies) is not None:
                z = rotated(z, frequencies)
            return jnp.repeat(z, self.heads // z.shape[1], 1)

        keys = project(placed, "key")
        queries = project(placed, "query") if self.scaling == "sqrt" else keys
        scale = self.logit_scale / self.key_dim ** (0.5 if self.scaling == "sqrt" else 1)
        logits = jnp.asarray(scale, h.dtype) * jnp.matmul(queries, keys.mT, precision="highest")
        weights = self.attention_weights(logits, inputs.mask)
        heads = jnp.matmul(weights, project(h, "value"), precision="highest")
        z = product("phnd,hdw->pnw", heads, "output")
        z = z + storage["bias"].values(params["bias"]) if self.bias else z
        return inputs.with_values(z.reshape(*h.shape[:-1], self.width))

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        if self.scaling == "sqrt" and self.mechanism != "identity":
            raise NoTheoryError(
                f"{self.mechanism} attention scaled by 1/√d has no formula at infinite width; "
                f"scaling='linear' has one. {SAMPLE_INSTEAD}"
            )

        def wide(layer: Dense, fan_in: int = signal.shape[-1]) -> Limit:
            return layer.infinite(signal._replace(shape=(fan_in,)))[0]

        query, key, value, output = self.projections(signal.shape[-1])
        ends = wide(value), wide(output, self.heads * self.value_dim)
        shared = *ends, self.embedding, self.weighting, self.frequencies, self.logit_scale
        if query is None:
            limit = AveragedAttention(*shared, self.sigma_q * self.sigma_k, key.sigma_b**2)
            return limit, signal.redrawn()
        return IdentityAttention(*shared, wide(query), wide(key)), signal.redrawn()

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return True

    def channel_map(self, channel: ChannelT) -> ChannelT:
        return general(channel).attended(self)


def rotated(x: Float[Array, "... positions channels"], frequencies: Numbers) -> Array:
    """Channels 2i and 2i + 1 at position p, turned by the angle p·frequencies[i]."""
    xp = jnp if isinstance(frequencies, Array) else np  # NumPy keeps long sequences' angles exact
    angles = np.arange(x.shape[-2])[:, None] * frequencies
    cos, sin = (jnp.asarray(wave(angles), x.dtype) for wave in (xp.cos, xp.sin))
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.stack([cos * even - sin * odd, sin * even + cos * odd], -1).reshape(x.shape)
