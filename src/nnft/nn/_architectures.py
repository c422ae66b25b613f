"""Ready-made architectures. Each ends in a linear read-out of `outputs` units."""

from collections.abc import Callable, Iterable
from itertools import islice

from nnft import _checks
from nnft.activations._critical import critical_init, default_sigma_b
from nnft.activations._lookup import ActivationLike, as_activation
from nnft.errors import InputError
from nnft.nn._layer import Layer
from nnft.nn._layers.attention import Attention
from nnft.nn._layers.branches import Residual
from nnft.nn._layers.conv import Conv, Sizes
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.graph import Aggregate
from nnft.nn._layers.norms import LayerNorm
from nnft.nn._layers.pointwise import Pointwise
from nnft.nn._layers.pooling import AvgPool, GlobalAvgPool, GlobalSumPool, Last
from nnft.nn._layers.position_maps import Flatten
from nnft.nn._layers.recurrent import Gru, Lstm, Recurrent
from nnft.nn._layers.tokens.positions import PositionalEmbedding
from nnft.nn._layers.window import Padding
from nnft.nn._sequential import MAX_LAYERS, Sequential
from nnft.nn._settings import Scalar, size

Sigma = Scalar | None
"""A standard deviation, or None for its critical value."""

_READOUTS: dict[str, Callable[[], Layer]] = {
    "mean": GlobalAvgPool,
    "sum": GlobalSumPool,
    "flatten": Flatten,
    "last": Last,
}
_MYRTLE_STAGES = {"5": (2, 1, 1), "7": (2, 2, 2), "10": (3, 3, 3)}


def mlp(
    widths: Iterable[int],
    activation: ActivationLike = "relu",
    sigma_w: Sigma = None,
    sigma_b: Sigma = None,
    *,
    outputs: int = 1,
    parameterization: str = "ntk",
    weights: str = "gaussian",
) -> Sequential:
    """Dense hidden layers, then a linear read-out, all with the same sigmas.

    Args:
        widths: The width of each hidden layer, such as [128] * 10.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: The weights' standard deviation, times √fan_in. Left out, it is critical: at the
            critical point, or on the critical line if `sigma_b` is given.
        sigma_b: The biases' standard deviation. Left out, it is that of the critical point, which
            is zero except for gelu, silu and their like, or zero if there is none.
        outputs: The number of output units.
        parameterization: "ntk" or "standard", which changes the NTK only.
        weights: "gaussian", "orthogonal", "uniform" or "rademacher".

    Examples:
        >>> from nnft import nn
        >>> nn.mlp([128] * 3, "relu")
        Sequential(repeat(3, Dense(128, sigma_w=1.41421), Relu()), Dense(1, sigma_w=1.41421))
    """
    widths, phi, sigmas = _settings(widths, activation, sigma_w, sigma_b, fewest=0)
    widths.append(size("outputs", outputs))
    each = {width: Dense(width, *sigmas, parameterization, weights) for width in set(widths)}
    dense = [each[width] for width in widths]
    return Sequential(*(layer for hidden in dense[:-1] for layer in (hidden, phi)), dense[-1])


def cnn(
    widths: Iterable[int],
    activation: ActivationLike = "relu",
    sigma_w: Sigma = None,
    sigma_b: Sigma = None,
    *,
    kernel: Sizes = (3, 3),
    padding: Padding = "same",
    readout: str = "mean",
    outputs: int = 1,
) -> Sequential:
    """Convolutions, each followed by the activation, then a linear read-out.

    Args:
        widths: The channels of each convolution.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: By default critical, as in `mlp`.
        sigma_b: Likewise.
        kernel: The filter's size along each position axis.
        padding: "same", "valid", "circular", or a pair (low, high) for each axis.
        readout: "mean", "sum", "flatten", "last", or "none" for an output at every position.
        outputs: The number of output units.
    """
    widths, phi, sigmas = _settings(widths, activation, sigma_w, sigma_b)
    blocks = (Sequential(Conv(width, kernel, None, padding, *sigmas), phi) for width in widths)
    return Sequential(*blocks, *_readout(readout), Dense(size("outputs", outputs), *sigmas))


def myrtle(
    depth: int = 5,
    width: int = 128,
    activation: ActivationLike = "relu",
    sigma_w: Sigma = None,
    sigma_b: Sigma = None,
    *,
    outputs: int = 1,
) -> Sequential:
    """Myrtle-5, 7 or 10: three stages of 3×3 convolutions, with average pools between and after.

    Args:
        depth: 5, 7 or 10.
        width: The channels of each convolution.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: By default critical, as in `mlp`.
        sigma_b: Likewise.
        outputs: The number of output units.
    """
    stages = _MYRTLE_STAGES[_checks.choice("depth", str(depth), _MYRTLE_STAGES)]
    _, phi, sigmas = _settings([size("width", width)], activation, sigma_w, sigma_b)
    block = Sequential(Conv(width, (3, 3), None, "same", *sigmas), phi)
    each = zip(stages, (AvgPool(), AvgPool(), GlobalAvgPool()), strict=True)
    return Sequential(
        *(Sequential(*[block] * n, pool) for n, pool in each),
        Dense(size("outputs", outputs), *sigmas),
    )


def resnet(
    widths: Iterable[int],
    activation: ActivationLike = "relu",
    sigma_w: Sigma = None,
    sigma_b: Sigma = None,
    *,
    kernel: Sizes | None = None,
    norm: bool = False,
    scale: Sigma = None,
    readout: str = "mean",
    outputs: int = 1,
) -> Sequential:
    """One block h + scale·W₂φ(W₁h) for each width.

    The layers that make or change the width, and W₁, keep the variance: they have σw = 1.

    Args:
        widths: The width of each hidden block.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: By default critical, as in `mlp`.
        sigma_b: Likewise.
        kernel: The size of the convolutions. Left out, the layers are dense.
        norm: Start each branch with a layer norm.
        scale: By default 1/√blocks, or 1 with `norm`.
        readout: "mean", "sum", "flatten", "last", or "none" for an output at every position.
        outputs: The number of output units.

    Examples:
        >>> from nnft import nn
        >>> nn.resnet([64] * 3, "relu").output_shape((10,))
        (1,)
    """
    widths, phi, (sigma_w, sigma_b) = _settings(widths, activation, sigma_w, sigma_b)
    norm = _checks.flag("norm", norm)
    scale = (1.0 if norm else len(widths) ** -0.5) if scale is None else scale
    norms = [LayerNorm()] if norm else []

    def weights(width: int, sigma_w: Scalar = 1.0, sigma_b: Scalar = 0.0) -> Layer:
        if kernel is None:
            return Dense(width, sigma_w, sigma_b)
        return Conv(width, kernel, None, "same", sigma_w, sigma_b)

    layers: list[Layer] = []
    for previous, width in zip([None, *widths], widths, strict=False):
        if width != previous:
            layers.append(weights(width))
        branch = *norms, weights(width, 1.0, sigma_b), phi, weights(width, sigma_w, sigma_b)
        layers.append(Residual(*branch, scale=scale))
    pools = _readout(readout)
    if kernel is None:  # dense blocks have no positions to pool
        pools = []
    return Sequential(*layers, *norms, *pools, Dense(size("outputs", outputs)))


def rnn(
    widths: Iterable[int],
    activation: ActivationLike = "tanh",
    sigma_w: Sigma = None,
    sigma_b: Sigma = None,
    *,
    sigma_u: Scalar = 1.0,
    cell: str = "simple",
    readout: str = "last",
    outputs: int = 1,
) -> Sequential:
    """Stacked recurrent layers, on inputs of shape (inputs, steps, channels).

    Args:
        widths: The width of each hidden block.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: By default critical, as in `mlp`.
        sigma_b: Likewise.
        sigma_u: The input weights' standard deviation, times √channels.
        cell: "lstm", "gru" or "simple", which alone has formulas and uses `activation`.
        readout: "mean", "sum", "flatten", "last", or "none" for an output at every position.
        outputs: The number of output units.
    """
    widths, phi, (sigma_w, sigma_b) = _settings(widths, activation, sigma_w, sigma_b)
    gated = {"simple": None, "lstm": Lstm, "gru": Gru}
    kind = gated[_checks.choice("cell", cell, gated)]
    blocks = (
        kind(width, sigma_w, sigma_u, sigma_b)
        if kind
        else Sequential(Recurrent(width, phi.activation, sigma_w, sigma_u, sigma_b), phi)
        for width in widths
    )
    return Sequential(
        *blocks, *_readout(readout), Dense(size("outputs", outputs), sigma_w, sigma_b)
    )


def gnn(
    widths: Iterable[int],
    activation: ActivationLike = "relu",
    sigma_w: Sigma = None,
    sigma_b: Sigma = None,
    *,
    graph: object = None,
    readout: str = "mean",
    outputs: int = 1,
) -> Sequential:
    """Blocks of aggregation, Dense and the activation, on inputs (inputs, nodes, channels).

    Args:
        widths: The width of each hidden block.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: By default critical, as in `mlp`.
        sigma_b: Likewise.
        graph: A graph that all inputs share. Left out, each brings its own in `Inputs`.
        readout: "mean", "sum", "flatten", "last", or "none" for an output at every position.
        outputs: The number of output units.
    """
    widths, phi, sigmas = _settings(widths, activation, sigma_w, sigma_b)
    aggregate = Aggregate(graph)
    blocks = (Sequential(aggregate, Dense(width, *sigmas), phi) for width in widths)
    return Sequential(*blocks, *_readout(readout), Dense(size("outputs", outputs), *sigmas))


def transformer(
    widths: Iterable[int],
    activation: ActivationLike = "gelu",
    sigma_w: Sigma = 1.0,
    sigma_b: Sigma = 0.0,
    *,
    heads: int | None = None,
    scaling: str = "linear",
    causal: bool = False,
    norm: str = "pre",
    kv_heads: int | None = None,
    rotary: float | None = None,
    branch_scale: Scalar = 1.0,
    sigma_position: Scalar = 1.0,
    readout: str = "mean",
    outputs: int = 1,
) -> Sequential:
    """An embedding, then for each width a block of attention and a four times wider MLP.

    Args:
        widths: The width of each hidden block.
        activation: A name such as "tanh", an `Activation`, or a JAX function.
        sigma_w: That of the MLPs' weights; None for critical.
        sigma_b: The biases' standard deviation.
        heads: By default about √width, since the infinite-width kernel needs many heads and large
            keys at once.
        scaling: "linear" or "sqrt", as in `Attention`.
        causal: Whether a position attends only to itself and those before it.
        norm: Whether layer norms come "pre" or "post".
        kv_heads: The number of heads of keys and values, as in `Attention`.
        rotary: The base of rotary embeddings, such as 10000.
        branch_scale: The factor on every residual branch.
        sigma_position: The standard deviation of the positional embedding. Set it to 0 to leave
            positions to `rotary` alone.
        readout: "mean", "sum", "flatten", "last", or "none" for an output at every position.
        outputs: The number of output units.

    Examples:
        >>> from nnft import nn
        >>> nn.transformer([64] * 2).output_shape((16, 8))  # 16 tokens of 8 features
        (1,)
    """
    widths, phi, sigmas = _settings(widths, activation, sigma_w, sigma_b)
    pre_norm = _checks.choice("norm", norm, ("pre", "post")) == "pre"
    layers: list[Layer] = []
    for previous, width in zip([None, *widths], widths, strict=False):
        if width != previous:
            layers.append(Dense(width))
        if previous is None:
            layers.append(PositionalEmbedding(sigma_position))
        count = 2 ** ((int(width).bit_length() - 1) // 2) if heads is None else heads
        attention = Attention(
            width,
            count,
            scaling=scaling,
            causal=causal,
            sigma_b=sigmas[1],
            rotary=rotary,
            kv_heads=kv_heads,
        )
        for branch in [attention], [Dense(4 * width, *sigmas), phi, Dense(width, *sigmas)]:
            if pre_norm:
                layers.append(Residual(LayerNorm(), *branch, scale=branch_scale))
            else:
                layers += Residual(*branch, scale=branch_scale), LayerNorm()
    if pre_norm:
        layers.append(LayerNorm())
    return Sequential(*layers, *_readout(readout), Dense(size("outputs", outputs)))


def _settings(
    widths: Iterable[int],
    activation: ActivationLike,
    sigma_w: Sigma,
    sigma_b: Sigma,
    fewest: int = 1,
) -> tuple[list[int], Pointwise, tuple[Scalar, Scalar]]:
    """The checked widths, the activation as a layer, and (σw, σb) with their defaults."""
    if not isinstance(widths, Iterable) or isinstance(widths, str):
        raise InputError("`widths` must list the hidden widths, such as [128] * depth.")
    widths = [size("widths", width) for width in islice(widths, MAX_LAYERS)]
    if not fewest <= len(widths) <= MAX_LAYERS // 2:
        raise InputError(f"`widths` must list {fewest} to {MAX_LAYERS // 2:,} hidden widths.")
    phi = as_activation(activation)
    if sigma_w is None:
        critical = critical_init(phi, sigma_b)  # type: ignore[arg-type]
        sigma_w, sigma_b = critical.sigma_w, critical.sigma_b
    elif sigma_b is None:
        sigma_b = default_sigma_b(phi)
    return widths, Pointwise(phi), (sigma_w, sigma_b)


def _readout(name: str) -> list[Layer]:
    _checks.choice("readout", name, (*_READOUTS, "none"))
    return [] if name == "none" else [_READOUTS[name]()]
