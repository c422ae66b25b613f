"""Attention in a population of channels.

With "linear" scaling the logits are an average over key channels, and all heads attend alike. With
"sqrt" scaling each head's logits stay random, so heads are a group of their own, and H of them
leave corrections of order 1/H however wide each is (Hron, Bahri, Sohl-Dickstein and Novak 2020).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from nnft.nn._channels.groups import Context, ParameterBlock
from nnft.nn._channels.signals import Part, Signals, with_tangents
from nnft.nn._channels.weights import count_affine, root_of, units
from nnft.nn._layers.attention import Attention, rotated
from nnft.nn._layers.dense import Dense

_VALUES_PER_HEAD, _KEYS_PER_HEAD = 16, 64
"""Of a sampled head. Halving the population halves its keys too, which removes their bias."""
_LONE_HEADS = 16

Project = Callable[[Dense, int, bool], Float[Array, "1+tangents P positions columns"]]
"""Units of a projection, given its columns and whether it reads the embedding too."""


def attend(context: Context, signals: Signals, placed: Signals | None, layer: Attention) -> Signals:
    inputs, fan_in, size = signals.inputs, signals.width, context.mode.size
    projections = layer.projections(fan_in)
    key_heads = projections.value.width // layer.value_dim
    shares_a_head = layer.scaling == "linear"
    # Sampled heads bring the noise of their own few values along, which is taken off here.
    per_head = 1 / layer.value_dim - (0 if shares_a_head else 1 / _VALUES_PER_HEAD)
    values = context.new_group("attention", projections.value.width, size * per_head / key_heads)
    if layer.mechanism in ("abs", "relu"):
        context.ledger.obstacles["ntk"] = (
            f"its attention weights, by {layer.mechanism}, have a kink"
        )

    plain = root_of(context, signals.stack, signals.weights(context))
    embedded = plain if placed is None else root_of(context, placed.stack, placed.weights(context))

    def project(dense: Dense, columns: int, with_embedding: bool) -> Array:
        count_affine(context, signals, dense, values)
        z = units(context, embedded if with_embedding else plain, dense, fan_in, values, columns)
        return z.reshape(len(z), len(inputs), -1, columns)

    heads = _alike_heads if shares_a_head else _random_heads
    attended, weights = heads(context, layer, fan_in, project, inputs.mask, values)

    group, output = context.new_group("units", layer.width), projections.output
    inner = layer.heads * layer.value_dim
    context.ledger.parameters.append(ParameterBlock(inner * layer.width, (values, group)))
    context.ledger.parameters.append(ParameterBlock(layer.width if output.bias else 0, (group,)))
    z = units(context, root_of(context, attended, weights), output, inner, group, size)
    stack = z.reshape(len(z), *inputs.shape[:-1], size)
    return Signals.unstacked(stack, inputs, [Part(group, layer.width)])


def _stacked(function: Callable[..., Array], *stacks: Array) -> Array:
    """The function of the values, with its tangents after it."""
    value, tangents, _ = with_tangents(
        lambda *values: (function(*values), None),
        [stack[0] for stack in stacks],
        [stack[1:] for stack in stacks],
    )
    return jnp.concatenate([value[None], tangents])


def _alike_heads(
    context: Context,
    layer: Attention,
    fan_in: int,
    project: Project,
    mask: Array | None,
    group: int,
) -> tuple[Array, Array]:
    """The attended values, and the weights of their columns, for logits L = mean of k·k′."""
    size, (_, key, value, _) = context.mode.size, layer.projections(fan_in)
    frequencies = layer.frequencies
    unit = 1 if frequencies is None else 2  # a rotation ties two key channels together
    keys = context.new_group("keys", key.width, size * unit / key.width, family=group)
    weights = jnp.repeat(context.weights(keys), unit) / unit
    heads, apart = 1, None
    if context.mode.purpose == "shift" and layer.heads > 1:
        # Each head's logits also stray from the mean over heads, by order 1/√key_dim.
        heads = _LONE_HEADS
        variance = unit / layer.key_dim * (1 - 1 / layer.heads) / (1 - 1 / heads)
        lone = context.new_group(
            "keys", key.width, size / heads * variance, family=group, shift_only=True
        )
        apart = jnp.repeat(context.tilting(lone, size) - 1, unit) * heads / (size * unit)
    context.need_multiple(4 * heads * (1 if frequencies is None else len(frequencies)))

    def attend(k: Array, v: Array) -> Array:
        if frequencies is not None:
            k = rotated(k, frequencies[(np.arange(size) // heads) % len(frequencies)])
        logits = ((k * weights) @ k.mT)[:, None]
        if apart is not None:
            left, right = (x.reshape(*x.shape[:2], -1, heads, unit) for x in (k * apart, k))
            strays = jnp.einsum("pichu,pjchu->phij", left, right)
            logits += strays - strays.mean(1, keepdims=True)
        attention = layer.attention_weights(layer.logit_scale * logits, mask)
        by_head = jnp.einsum("phij,pjch->pich", attention, v.reshape(*v.shape[:2], -1, heads))
        return by_head.reshape(v.shape)

    k, v = project(key, size * unit, True), project(value, size, False)
    context.spend(k.shape[2] * (k.size + v.size), k.size + v.size)
    return _stacked(attend, k, v), context.weights(group)


def _random_heads(
    context: Context,
    layer: Attention,
    fan_in: int,
    project: Project,
    mask: Array | None,
    group: int,
) -> tuple[Array, Array]:
    """The same for L = q·k/√key_dim. A sampled head is a key head with all its query heads."""
    size, (query, key, value, _) = context.mode.size, layer.projections(fan_in)
    assert query is not None
    count, pairs = size // _VALUES_PER_HEAD, _KEYS_PER_HEAD // 2
    key_heads = key.width // layer.key_dim
    sharing = layer.heads // key_heads
    context.need_multiple(4 * _VALUES_PER_HEAD)
    heads = context.new_group("heads", key_heads, count / key_heads, family=group)
    factors = context.halving(pairs)
    if context.mode.purpose == "shift":  # finitely many keys give the logits a kurtosis
        strength = _KEYS_PER_HEAD / layer.key_dim
        keys = context.new_group("keys", key.width, strength, family=group, shift_only=True)
        factors = factors * context.tilting(keys, pairs)
    scales = layer.logit_scale * jnp.repeat(jnp.sqrt(factors), 2) / math.sqrt(_KEYS_PER_HEAD)
    frequencies = None
    if layer.frequencies is not None:
        drawn = jax.random.choice(context.new_key(), layer.frequencies, (count, 2, 1, pairs // 4))
        frequencies = jnp.repeat(drawn, 2, axis=2).reshape(count, pairs)

    def attend(q: Array, k: Array, v: Array) -> Array:
        points, positions = v.shape[:2]
        if frequencies is not None:
            k = rotated(k, frequencies.ravel())
            q = rotated(q, jnp.tile(frequencies.ravel(), sharing))
        q = q.reshape(points, positions, sharing, count, -1)
        logits = jnp.einsum("pishd,pjhd->pshij", q, k.reshape(*k.shape[:2], count, -1) * scales)
        flat = layer.attention_weights(logits.reshape(points, -1, positions, positions), mask)
        # The channel axis is (half, member of a pair, head within the half, value).
        attention = flat.reshape(points, sharing, 2, count // 2, positions, positions)
        v = v.reshape(points, positions, 2, 2, count // 2, -1)
        return jnp.einsum("psahij,pjamhd->pisamhd", attention, v).reshape(points, positions, -1)

    q = project(query, sharing * count * _KEYS_PER_HEAD, True)
    k, v = project(key, count * _KEYS_PER_HEAD, True), project(value, size, False)
    logits = q.size // _KEYS_PER_HEAD * q.shape[2]
    context.spend(logits * (2 * _KEYS_PER_HEAD + 100), q.size + k.size + 3 * logits)
    by_head = context.tilting(heads, count).reshape(2, 1, -1, 1)
    weights = (context.weights(group).reshape(2, 2, count // 2, -1) * by_head).ravel()
    return _stacked(attend, q, k, v), jnp.tile(weights, sharing) / sharing
