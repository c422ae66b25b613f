"""Layers of new weights, whose channels are independent Gaussians given what they read.

With random changes Ẇ and ḃ of the parameters, the units and their tangents are

    z = σw·W h/√n + σb·b
    ż = σw·W ḣ/√n + √a·Ẇ h/√n + √b·ḃ

where a and b are the layer's `ntk_rates`. One W reads h and all ḣ, so those rows are stacked. The
NTK is then the kernel of ż, and all its fluctuations are those of this larger network.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from nnft.algebra.elementary import safe_sqrt
from nnft.nn._channels.groups import Context, ParameterBlock
from nnft.nn._channels.signals import Part, Signals
from nnft.nn._inputs import Inputs
from nnft.nn._layers.affine import Affine
from nnft.nn._layers.tokens.embedding import Embedding
from nnft.nn._limit.tile import Tile
from nnft.nn._samplers.weights import EXCESS_KURTOSIS, draw_weights

_JITTER_PER_ROW = 1e-13
_ROUNDING, _DISTURBED = 5e-15, 100
"""Of a gap 1 − |cosine|: below the first it is none, and below so many jitters they change it."""
_MOST_EXPLICIT_FEATURES = 2048
"""Beyond so many features, weights of any distribution sum to a Gaussian."""


class Root(NamedTuple):
    """A matrix whose product with standard normal noise has the covariance of what is read."""

    rows: Float[Array, "1+tangents rows r"]
    leading: int
    """The values' own rows are zero beyond this many columns."""
    of_data: bool = False
    """Whether the rows are the data themselves, so that the noise stands for the weights."""


def cholesky(gram: Float[Array, "n n"], scale: Array, jitter: float) -> Float[Array, "n n"]:
    """The factor of a covariance that may be singular, with jitter·scale² added to its diagonal.

    Never under `vmap`: LAPACK's batched calls can deadlock in worker threads.
    """
    unit = jnp.where(scale > 0, scale, 1)
    correlation = gram / unit / unit[:, None] + jitter * np.eye(len(gram))
    return scale[:, None] * jnp.linalg.cholesky(correlation)


def kept_parallel(context: Context, root: Array, gram: Array, jitter: float) -> Array:
    """The root, with parallel rows still parallel. Chaos would amplify the jitter between them."""
    own = jnp.diagonal(gram)
    std, rows = safe_sqrt(own), jnp.arange(len(gram))
    gap = jnp.where(context.tilt.coarse, _DISTURBED * jitter, _ROUNDING)
    parallel = jnp.abs(gram) > (1 - gap) * std * std[:, None]
    first = jnp.argmax(parallel | (rows == rows[:, None]), axis=1)
    return root[first] * (gram[rows, first] / jnp.where(own > 0, own, 1)[first])[:, None]


def gram_matrix(context: Context, stack: Array, weights: Array) -> Float[Array, "rows rows"]:
    rows = stack.reshape(-1, stack.shape[-1])
    context.ledger.rows = max(context.ledger.rows, len(rows))
    context.spend(len(rows) * rows.size, 2 * rows.size + len(rows) ** 2)
    return (rows * weights) @ rows.T


def root_of_gram(context: Context, gram: Array) -> Root:
    context.spend(len(gram) ** 3, 3 * gram.size)
    copies = 1 + context.mode.tangents
    jitter = _JITTER_PER_ROW * len(gram)
    root = kept_parallel(
        context, cholesky(gram, safe_sqrt(jnp.diagonal(gram)), jitter), gram, jitter
    )
    return Root(root.reshape(copies, -1, len(gram)), len(gram) // copies)


def needs_no_root(context: Context, rows: int, columns: int) -> bool:
    """Whether to draw the weights themselves. They are noisier, so only values allow it."""
    return context.mode.purpose == "limit" and columns < 2 * rows


def root_of(context: Context, stack: Array, weights: Array, *, of_data: bool = False) -> Root:
    """The root for units that see this stack, of shape (1 + tangents, …, columns)."""
    rows, columns = stack.size // stack.shape[-1], stack.shape[-1]
    few_features = of_data and columns <= _MOST_EXPLICIT_FEATURES
    if few_features or needs_no_root(context, rows, columns):
        explicit = stack.reshape(len(stack), -1, columns) * safe_sqrt(weights)
        return Root(explicit, columns, of_data)
    return root_of_gram(context, gram_matrix(context, stack, weights))


def _root_for(context: Context, signals: Signals, layer: Affine) -> Root:
    """The root of what the layer's units see. A convolution shifts one Gram matrix for all taps."""
    stack, weights, inputs = signals.stack, signals.weights(context), signals.inputs
    positions, count = inputs.shape[1:-1], len(stack) * len(inputs)
    mask = None if inputs.mask is None else jnp.concatenate([inputs.mask] * len(stack))
    taps = layer.fan_in(signals.real_shape) // signals.width
    explicit = needs_no_root(context, count * math.prod(positions), taps * len(weights))
    if (signals.is_data or explicit or not layer.spatial) and not layer.own_positions(
        stack.shape[2:]
    ):
        seen = layer.seen(Inputs(stack.reshape(count, *stack.shape[2:]), mask)).x
        context.spend(seen.size, seen.size)
        seen = seen.reshape(len(stack), -1, seen.shape[-1])
        # Gaussian weights need not be drawn, where the rows are fewer than the features.
        fewer_rows = (
            layer.weights not in EXCESS_KURTOSIS and seen.shape[-1] > seen.size // seen.shape[-1]
        )
        weights = jnp.tile(weights, taps) / taps
        return root_of(context, seen, weights, of_data=signals.is_data and not fewer_rows)
    gram = gram_matrix(context, stack, weights).reshape(count, *positions, count, *positions)
    kernel = jnp.moveaxis(gram, 1 + len(positions), 1)
    tile = Tile(kernel, kernel, jnp.eye(count, dtype=bool), own=False, full=True)
    seen = jnp.moveaxis(layer.seen_kernel(tile, mask, mask).nngp, 1, 1 + len(positions))
    return root_of_gram(context, seen.reshape(math.isqrt(seen.size), -1))


def orthogonal_change(
    context: Context, rank: int, layer: Affine, fan_in: int, family: int | None
) -> Float[Array, "rank rank"]:
    """Orthogonal weights lack a variance K⊗K/max(fan_in, width): a group of negative strength.

    Its average makes the covariance of the weights 1 + Δ. This is Δ.
    """
    size, long = context.mode.size, max(fan_in, layer.width)
    lacking = context.new_group("orthogonal weights", long, -size / long, family=family)
    change = context.weights(lacking) - context.halving(size) / size
    return gram_matrix(context, context.normal(rank, size), change)


def units(
    context: Context,
    root: Root,
    layer: Affine,
    fan_in: int,
    group: int,
    columns: int,
    biases: int = 1,
) -> Float[Array, "1+tangents rows columns"]:
    """Independent units of `layer`, and their tangents. `biases` positions have their own."""
    (copies, rows, rank), leading = root.rows.shape, root.leading
    changed = context.mode.tangents if context.mode.changing == "parameters" else 0
    # One generator for all, since each takes long to compile.
    noise = context.normal(rank + changed * leading + (1 + changed) * biases, columns)
    weight, weight_change, bias = jnp.split(noise, [rank, rank + changed * leading])
    if root.of_data and layer.weights in EXCESS_KURTOSIS:
        weight = draw_weights(context.new_key(), layer.weights, weight.shape, float)
    elif layer.weights in EXCESS_KURTOSIS:
        context.ledger.obstacles["shift"] = f"it has {layer.weights} weights"
    elif layer.weights == "orthogonal" and context.mode.purpose != "limit":
        change = orthogonal_change(context, rank, layer, fan_in, group)
        weight += change @ (weight / 2 - change @ weight / 8)  # √(1 + Δ), to second order
    bias = bias.reshape(-1, biases, columns)
    bias = bias if biases == 1 else jnp.tile(bias, (1, rows // biases, 1))
    context.spend((copies * rank + changed * leading) * rows * columns, copies * rows * columns)

    z = (layer.sigma_w * root.rows.reshape(-1, rank)) @ weight
    z, tangents = jnp.split(z.reshape(copies, rows, columns), [1])
    if changed:
        weight_rate, bias_rate = layer.ntk_rates(fan_in)
        own = jnp.sqrt(weight_rate) * root.rows[0, :, :leading]
        tangents += own @ weight_change.reshape(changed, leading, columns)
        tangents += jnp.sqrt(bias_rate) * bias[1:]
    return jnp.concatenate([z + layer.sigma_b * bias[0], tangents])


def count_affine(
    context: Context, signals: Signals, layer: Affine, group: int, copies: int = 1
) -> None:
    """Weights grow with the widths on both sides, and biases only with that of `group`."""
    total, fan_in = layer.parameter_count(signals.real_shape), layer.fan_in(signals.real_shape)
    biases = total / (fan_in + 1) if layer.bias else 0
    signals.count_parameters(context, copies * (total - biases), group)
    context.ledger.parameters.append(ParameterBlock(copies * biases, (group,)))


def affine(context: Context, signals: Signals, layer: Affine) -> Signals:
    shape, size = signals.real_shape, context.mode.size
    group, fan_in = context.new_group("units", layer.width), layer.fan_in(shape)
    count_affine(context, signals, layer, group)
    root, biases = _root_for(context, signals, layer), math.prod(layer.own_positions(shape))
    z = units(context, root, layer, fan_in, group, size, biases)
    z = z.reshape(len(z), len(signals.inputs), *layer.output_shape(shape)[:-1], size)
    like = layer.seen(signals.inputs.with_values(signals.inputs.x[..., :1]))
    return Signals.unstacked(z, like, [Part(group, layer.width)])


def embedding(context: Context, signals: Signals, layer: Embedding) -> Signals:
    """One Gaussian vector for each token, shared by equal tokens."""
    inputs, size, mode = signals.inputs, context.mode.size, context.mode
    group, (ids, real) = context.new_group("units", layer.width), layer.tokens(inputs.x)
    count = layer.parameter_count(signals.real_shape)
    context.ledger.parameters.append(ParameterBlock(count, (group,)))
    _, first, places = jnp.unique(ids.ravel(), True, True, size=ids.size)
    noise = context.normal(1 + mode.tangents, ids.size, size)
    vectors = noise[:, first[places]]
    # Ids cannot change a little, so a change of the inputs is one of their vectors.
    tangents = noise[1:] if mode.changing == "inputs" else jnp.sqrt(layer.ntk_rate) * vectors[1:]
    stack = jnp.concatenate([layer.sigma * vectors[:1], tangents]) * real.reshape(-1, 1)
    return Signals.unstacked(
        stack.reshape(-1, *ids.shape, size), inputs, [Part(group, layer.width)]
    )
