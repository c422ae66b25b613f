"""Attention with infinitely many heads (Hron, Bahri, Sohl-Dickstein and Novak 2020).

Heads that share keys and values still have their own output weights, so grouping changes nothing.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from nnft.nn._inputs import Mask
from nnft.nn._layers.tokens.positions import PositionalEmbedding
from nnft.nn._layers.tokens.weighting import Weighting
from nnft.nn._limit.tile import SelfKernel, Side, Tile
from nnft.nn._protocols.limit import Limit
from nnft.nn._settings import Scalar


class _AttentionLimit(Limit):
    value: Limit
    output: Limit
    embedding: PositionalEmbedding | None
    weighting: Weighting
    frequencies: Float[np.ndarray, " pairs"] | None
    logit_scale: Scalar

    def _placed(self, tile: Tile) -> Tile:
        """The kernels of what queries and keys read."""
        return self.embedding.kernel_map(tile, None, None) if self.embedding else tile


class AveragedAttention(_AttentionLimit):
    """Logits divided by d, which converge to each input's own kernel, and take no part in the NTK.

    The logit between positions i and j is logit_scale·(σq·σk·K(i,j) + σb²)·⟨cos ω(j − i)⟩, with the
    mean over the rotary frequencies ω. Its weights A turn each kernel of the values into A K A′ᵀ.
    """

    key_gain: Scalar
    key_offset: Scalar

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Array]:
        nngp, count = self._placed(own.tile).nngp, math.prod(own.tile.positions)
        scale, gain, offset = (
            jnp.asarray(c, nngp.dtype) for c in (self.logit_scale, self.key_gain, self.key_offset)
        )
        logits = scale * (gain * nngp.reshape(-1, 1, count, count) + offset)
        if self.frequencies is not None:
            steps = jnp.arange(count)
            by_distance = jnp.cos(steps[:, None] * self.frequencies).mean(1).astype(nngp.dtype)
            logits *= by_distance[abs(steps - steps[:, None])]
        weights = self.weighting.weights(logits, own.inputs.mask)[:, 0]
        return own.after(self.kernel_map(own.tile, weights, weights), mean=0.0), weights

    def kernel_map(self, tile: Tile, left: Array, right: Array) -> Tile:
        def attend(kernel: Array, side: Side, weights: Array) -> Array:
            return side.multiply(weights, kernel, tile.positions)

        heads = self.value.kernel_map(tile, None, None).transformed(attend, left, right)
        return self.output.kernel_map(heads, None, None)


class IdentityAttention(_AttentionLimit):
    """Logits divided by √d and used as they are, so that a head is cubic in three Gaussians.

        M(i,i′) = logit_scale²·Q(i,i′)·Σjj′ K(j,j′)·V(j,j′)·⟨cos ω((i − i′) − (j − j′))⟩

    Q, K and V are the kernels of queries, keys and values. The heads' NTK is the change of M when
    each of them changes by its own NTK.
    """

    query: Limit
    key: Limit

    def own_map(self, own: SelfKernel) -> tuple[SelfKernel, Mask | None]:
        mask = own.inputs.mask
        return own.after(self.kernel_map(own.tile, mask, mask), mean=0.0), mask

    def kernel_map(self, tile: Tile, left: Mask | None, right: Mask | None) -> Tile:
        placed = self._placed(tile)
        factors = (
            self.query.kernel_map(placed, None, None),
            self.key.kernel_map(placed, None, None),
            self.value.kernel_map(tile, None, None).weighted(left, right),
        )
        heads = jax.jvp(self._cubic, [f.nngp for f in factors], [f.ntk for f in factors])
        return self.output.kernel_map(tile.with_kernels(*heads), None, None)

    def _cubic(self, queries: Array, keys: Array, values: Array) -> Array:
        count = math.isqrt(math.prod(queries.shape[2:]))
        terms = (keys * values).reshape(*queries.shape[:2], count, count)
        total = self.weighting.total(terms) if self.frequencies is None else self._rotated(terms)
        scale = jnp.asarray(self.logit_scale, terms.dtype)
        return (scale**2 * queries.reshape(terms.shape) * total).reshape(queries.shape)

    def _rotated(self, terms: Array) -> Array:
        """The sum over j and j′, with cos(a − b) = cos a·cos b + sin a·sin b for each frequency."""
        steps = jnp.arange(terms.shape[-1])

        def add(total: Array, frequency: Array) -> tuple[Array, None]:
            angles = frequency * (steps - steps[:, None])
            for wave in jnp.cos(angles).astype(terms.dtype), jnp.sin(angles).astype(terms.dtype):
                total += wave * self.weighting.total(wave * terms)
            return total, None

        frequencies = jnp.asarray(self.frequencies)
        return lax.scan(add, jnp.zeros_like(terms), frequencies)[0] / len(frequencies)
