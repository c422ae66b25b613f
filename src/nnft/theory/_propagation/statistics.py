"""What is read off a signal, be its channels a real network's or a sampled population."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from nnft.nn._inputs import Inputs


class Statistics(NamedTuple):
    """Numbers that leave padding out. A gap is 1 − the mean cosine, and 1 without any pair."""

    variance: Array
    input_gap: Array
    token_gap: Array
    gain: Array
    has_input_pairs: Array
    has_token_pairs: Array


def _rows(values: Array, inputs: Inputs) -> tuple[Array, Bool[Array, "P tokens"]]:
    rows = values.reshape(len(values), -1, values.shape[-1])
    real = jnp.ones(rows.shape[:2], bool) if inputs.mask is None else inputs.mask
    real = real.reshape(rows.shape[:2])
    return jnp.where(real[..., None], rows, 0), real


def mean_squares(values: Array, inputs: Inputs, weights: Array) -> Float[Array, " P"]:
    """Each input's, with these weights on the channels."""
    rows, real = _rows(values, inputs)
    return (rows**2 @ weights).sum(1) / jnp.maximum(real.sum(1), 1)


def statistics(inputs: Inputs, change: Array, weights: Float[Array, " channels"]) -> Statistics:
    """The cosines are those of `models.check`. With unit vectors uᵢₜ, of input i at token t,

        between inputs:  the mean over i, of the mean over t and j ≠ i, of uᵢₜ·uⱼₜ
        between tokens:  the mean over i, of the mean over s ≠ t, of uᵢₛ·uᵢₜ

    A token that is zero has no direction, and is left out.
    """
    rows = _rows(inputs.x, inputs)[0]
    squares = rows**2 @ weights
    nonzero = (squares > 0).astype(rows.dtype)
    units = rows / jnp.sqrt(jnp.where(squares > 0, squares, 1))[..., None]
    tokens = nonzero.sum(1)
    input_pairs, token_pairs = nonzero @ (nonzero.sum(0) - 1), tokens * (tokens - 1)
    return Statistics(
        variance=mean_squares(inputs.x, inputs, weights).mean(),
        input_gap=_gap(((units * units.sum(0)) @ weights).sum(1) - tokens, input_pairs),
        token_gap=_gap(units.sum(1) ** 2 @ weights - tokens, token_pairs),
        gain=mean_squares(change, inputs, weights).mean(),
        has_input_pairs=input_pairs.any().astype(rows.dtype),
        has_token_pairs=token_pairs.any().astype(rows.dtype),
    )


def _gap(overlaps: Float[Array, " P"], pairs: Float[Array, " P"]) -> Array:
    """An input without any pair takes the mean of the others."""
    pooled = jnp.where(pairs.any(), overlaps.sum() / jnp.maximum(pairs.sum(), 1), 0)
    return 1 - jnp.where(pairs > 0, overlaps / jnp.maximum(pairs, 1), pooled).mean()
