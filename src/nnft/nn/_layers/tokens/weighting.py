"""From the logits of attention to its weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

MECHANISMS = {"identity": lambda s: s, "abs": jnp.abs, "relu": jax.nn.relu, "softmax": None}


class Weighting(eqx.Module):
    """Which keys each query sees, and what it makes of their logits."""

    mechanism: str = eqx.field(static=True)
    causal: bool = eqx.field(static=True)
    window: int | None = eqx.field(static=True)

    def visible(self, count: int) -> Bool[Array, "queries keys"]:
        if not self.causal:
            return jnp.ones((count, count), bool)
        too_old = jnp.tri(count, k=-min(self.window or count, count), dtype=bool)
        return jnp.tri(count, dtype=bool) & ~too_old

    def weights(self, logits: Array, mask: Array | None) -> Array:
        """Attention weights from logits of shape (P, heads, queries, keys)."""
        seen = self.visible(logits.shape[-1]) if self.causal else jnp.array(True)
        if mask is not None:
            seen = seen & mask.reshape(len(mask), 1, 1, -1)
        if function := MECHANISMS[self.mechanism]:
            return jnp.where(seen, function(logits), 0)
        lowest = jnp.finfo(logits.dtype).min
        return jnp.where(seen, jax.nn.softmax(jnp.where(seen, logits, lowest)), 0)

    def total(self, terms: Array) -> Array:
        """For each pair of queries, the sum of `terms` (…, keys, keys) over the keys they see."""
        if not self.causal:
            return terms.sum((-2, -1), keepdims=True)
        if self.window is None:
            return terms.cumsum(terms.ndim - 2).cumsum(terms.ndim - 1)
        seen = self.visible(terms.shape[-1]).astype(terms.dtype)
        return jnp.einsum("ij,...jk,lk->...il", seen, terms, seen, precision="highest")
