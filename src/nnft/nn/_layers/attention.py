"""Self-attention and positional embeddings."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks
from nnft._checks import flag, scalar
from nnft._pytrees import replaced
from nnft.errors import InputError, NoTheoryError
from nnft.nn._inputs import Inputs
from nnft.nn._layer import SAMPLE_INSTEAD, ContextLayer, Layer, positions_of
from nnft.nn._limit.tile import SelfKernel, Shape, Side, Signal, Tile
from nnft.nn._protocols.finite import Params
from nnft.nn._protocols.limit import Limit
from nnft.nn._samplers.weights import gaussian, gaussians
from nnft.nn._settings import Scalar, numbers, size

_MECHANISMS = {"identity": lambda s: s, "abs": jnp.abs, "relu": jax.nn.relu, "softmax": None}


class PositionalEmbedding(Layer):
    """h + σ·e, with a trained Gaussian vector e for each position.

    They are independent, or have a given `covariance` over the flattened positions.
    """

    spec_type: ClassVar[str] = "positional_embedding"
    spatial: ClassVar[bool] = True

    sigma: Scalar
    covariance: Float[np.ndarray, "positions positions"] | None
    root: Float[np.ndarray, "positions positions"] | None

    def __init__(self, sigma: Scalar = 1.0, covariance: ArrayLike | None = None) -> None:
        self.sigma, self.covariance, self.root = scalar("sigma", sigma), None, None
        if covariance is not None:
            _checks.concrete("covariance", covariance, "a fixed matrix, and vary `sigma`")
            matrix = numbers("covariance", covariance)
            square = matrix.ndim == 2 and matrix.size and matrix.shape == matrix.T.shape
            values, vectors = np.linalg.eigh(matrix if square else [[-1]])
            if (
                values[0] < -1e-9 * values[-1]
                or values[-1] < 0
                or not np.allclose(matrix, matrix.T)
            ):
                raise InputError("`covariance` must be a symmetric, positive semidefinite matrix.")
            self.covariance, self.root = matrix, vectors * np.sqrt(values.clip(0))

    @property
    def pointwise(self) -> bool:
        return True

    def output_shape(self, shape: Shape) -> Shape:
        count = math.prod(positions_of(shape))
        if self.root is not None and len(self.root) != count:
            raise InputError(f"its covariance has {len(self.root)} positions, the input {count}.")
        return shape

    def parameter_count(self, shape: Shape) -> int:
        return math.prod(shape)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Array]:
        return {"vectors": gaussian(key, (math.prod(shape[:-1]), shape[-1]), dtype)}

    def apply(self, params: dict[str, Array], h: Array) -> Array:
        vectors = params["vectors"]
        if self.root is not None:
            vectors = jnp.matmul(jnp.asarray(self.root, h.dtype), vectors, precision="highest")
        return h + jnp.asarray(self.sigma, h.dtype) * vectors.reshape(h.shape[1:])

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        return self, signal

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, None]:
        return SelfKernel(own.inputs, self.kernel_map(own.tile, None, None)), None

    def kernel_map(self, tile: Tile, left: None, right: None) -> Tile:
        """Both kernels gain σ²·covariance(p, p′)."""
        if self.covariance is None:
            covariance = tile.equal_positions()
        else:
            entries = self.covariance if tile.full else jnp.diagonal(self.covariance)
            covariance = jnp.reshape(entries, tile.nngp.shape[2:])
        added = jnp.asarray(self.sigma**2 * covariance, tile.nngp.dtype)
        return tile.map(lambda kernel: kernel + added)


class Attention(ContextLayer):
    """Multi-head self-attention over all positions. Infinite width has infinitely many heads.

    Args:
        width: The output's channels.
        heads: The number of heads.
        key_dim: The size of each head's keys; by default width/heads.
        value_dim: The same for its values.
        scaling: With "linear", logits are divided by `key_dim`, and queries share the keys'
            weights. With "sqrt" they are divided by its root and the weights are independent, as in
            most models; the kernels then have a formula only for `mechanism="identity"`.
        mechanism: "softmax", "identity", "abs" or "relu", applied to the logits.
        sigma_q: The standard deviation of the queries' weights, times √fan_in.
        sigma_k: That of the keys'.
        sigma_v: That of the values'.
        sigma_o: That of the output's.
        sigma_b: The biases' standard deviation.
        causal: Whether a position attends only to itself and those before it.
        embedding: Added to the input of queries and keys alone.
    """

    spec_type: ClassVar[str] = "attention"
    ntk_parameterization_only: ClassVar[bool] = True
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
    ) -> None:
        self.width, self.heads = size("width", width), size("heads", heads)
        usual = max(self.width // self.heads, 1)
        self.key_dim = usual if key_dim is None else size("key_dim", key_dim)
        self.value_dim = usual if value_dim is None else size("value_dim", value_dim)
        self.scaling = _checks.choice("scaling", scaling, ("linear", "sqrt"))
        self.mechanism = _checks.choice("mechanism", mechanism, _MECHANISMS)
        self.sigma_q, self.sigma_k = scalar("sigma_q", sigma_q), scalar("sigma_k", sigma_k)
        self.sigma_v, self.sigma_o = scalar("sigma_v", sigma_v), scalar("sigma_o", sigma_o)
        self.sigma_b, self.causal = scalar("sigma_b", sigma_b), flag("causal", causal)
        if not isinstance(embedding, PositionalEmbedding | None):
            raise InputError("`embedding` must be a PositionalEmbedding.")
        self.embedding = embedding

    def output_shape(self, shape: Shape) -> Shape:
        shape = self.embedding.output_shape(shape) if self.embedding else shape
        return (*positions_of(shape), self.width)

    def _parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        keys = shape[-1], self.heads, self.key_dim
        return (
            {"key": keys}
            | ({"query": keys} if self.scaling == "sqrt" else {})
            | {
                "value": (shape[-1], self.heads, self.value_dim),
                "output": (self.heads, self.value_dim, self.width),
                "bias": (self.width,),
            }
        )

    def parameter_count(self, shape: Shape) -> int:
        count = sum(map(math.prod, self._parameter_shapes(shape).values()))
        return count + (self.embedding.parameter_count(shape) if self.embedding else 0)

    def sample_size(self, points: int, shape: Shape) -> int:
        count = math.prod(shape[:-1])
        per_head = points * count * max(count, self.key_dim, self.value_dim)
        return max(super().sample_size(points, shape), self.heads * per_head)

    def init(self, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = float) -> dict[str, Params]:
        key, other = jax.random.split(key) if self.embedding else (key, key)
        params = gaussians(key, self._parameter_shapes(shape), dtype)
        return params | {"embedding": self.embedding and self.embedding.init(other, shape, dtype)}

    def _gains(self, dtype: DTypeLike) -> tuple[Array, Array, Array]:
        """The factors on the logits, on the attended values and on the bias."""
        return (
            jnp.asarray(self.sigma_q * self.sigma_k, dtype),
            jnp.asarray(self.sigma_v * self.sigma_o, dtype),
            jnp.asarray(self.sigma_b, dtype),
        )

    def _weights(self, logits: Array, mask: Array | None) -> Array:
        """Attention weights from logits of shape (P, heads, queries, keys)."""
        seen = jnp.tri(logits.shape[-1], dtype=bool) if self.causal else jnp.array(True)
        if mask is not None:
            seen = seen & mask.reshape(len(mask), 1, 1, -1)
        if function := _MECHANISMS[self.mechanism]:
            return jnp.where(seen, function(logits), 0)
        lowest = jnp.finfo(logits.dtype).min
        return jnp.where(seen, jax.nn.softmax(jnp.where(seen, logits, lowest)), 0)

    def forward(self, params: dict[str, Params], inputs: Inputs) -> Inputs:
        h = inputs.zeroed()
        placed = self.embedding.apply(params["embedding"], h) if self.embedding else h
        logit_gain, gain, offset = self._gains(h.dtype)

        def project(h: Array, weights: Array) -> Array:
            flat = h.reshape(len(h), -1, h.shape[-1]) / math.sqrt(h.shape[-1])
            return jnp.einsum("pnc,chd->phnd", flat, weights, precision="highest")

        keys = project(placed, params["key"])
        queries = project(placed, params["query"]) if self.scaling == "sqrt" else keys
        logit_gain /= self.key_dim ** (0.5 if self.scaling == "sqrt" else 1)
        logits = logit_gain * jnp.matmul(queries, keys.mT, precision="highest")
        weights = self._weights(logits, inputs.mask)
        heads = jnp.matmul(weights, project(h, params["value"]), precision="highest")
        z = jnp.einsum("phnd,hdw->pnw", heads, params["output"], precision="highest")
        z = gain / math.sqrt(self.heads * self.value_dim) * z + offset * params["bias"]
        return inputs.with_values(z.reshape(*h.shape[:-1], self.width))

    def infinite(self, signal: Signal) -> tuple[Limit, Signal]:
        if self.scaling == "sqrt" and self.mechanism != "identity":
            raise NoTheoryError(
                f"{self.mechanism} attention scaled by 1/√d has no formula at infinite width; "
                f"scaling='linear' has one. {SAMPLE_INSTEAD}"
            )
        return replaced(self, width=1, heads=1, key_dim=1, value_dim=1), signal.redrawn()

    def needs_pairs(self, later: bool, masked: bool) -> bool:
        return True

    def _placed(self, tile: Tile) -> Tile:
        return self.embedding.kernel_map(tile, None, None) if self.embedding else tile

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Array | None]:
        """The summary is the attention weights if `scaling` is "linear", and else the mask."""
        summary = own.inputs.mask
        if self.scaling == "linear":  # the logits converge to each input's own kernel
            nngp, count = self._placed(own.tile).nngp, math.prod(own.tile.positions)
            logits = self._gains(nngp.dtype)[0] * nngp.reshape(-1, 1, count, count)
            summary = self._weights(logits, own.inputs.mask)[:, 0]
        return own.after(self.kernel_map(own.tile, summary, summary), mean=0.0), summary

    def kernel_map(self, tile: Tile, left: Array | None, right: Array | None) -> Tile:
        """The kernels of infinitely many heads (Hron, Bahri, Sohl-Dickstein and Novak 2020).

        With "linear" scaling the attention weights A are not random, and M = A K A′ᵀ. With "sqrt"
        and no softmax, M is σq²σk² times `_cubic`. If Ṁ is the change of M when K changes by Θ,

            K⁺ = σb² + σv²σo²·M
            Θ⁺ = σb² + σv²σo²·(m·M + Ṁ)

        where m counts the weight matrices that contribute to the NTK.
        """
        logit_gain, gain, offset = self._gains(tile.nngp.dtype)
        if self.scaling == "linear":
            assert left is not None and right is not None

            def attend(kernel: Array, side: Side, weights: Array) -> Array:
                return side.multiply(weights, kernel, tile.positions)

            mixed = tile.transformed(attend, left, right)
            nngp, ntk, matrices = mixed.nngp, mixed.ntk, 2
        else:
            placed, real = self._placed(tile), tile.weighted(left, right)
            nngp, ntk = jax.jvp(self._cubic, (placed.nngp, real.nngp), (placed.ntk, real.ntk))
            gain, matrices = gain * logit_gain, 4
        return tile.with_kernels(
            gain**2 * nngp + offset**2, gain**2 * (matrices * nngp + ntk) + offset**2
        )

    def _cubic(self, placed: Array, values: Array) -> Array:
        """The queries' kernel times the sum, over attended pairs, of the keys' and the values'."""
        count = math.isqrt(math.prod(placed.shape[2:]))
        terms = (placed * values).reshape(*placed.shape[:2], count, count)
        total = terms.cumsum(2).cumsum(3) if self.causal else terms.sum((2, 3), keepdims=True)
        return (placed.reshape(terms.shape) * total).reshape(placed.shape)
