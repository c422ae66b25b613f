"""Fused aten operations, written with simpler ones. Each gives the first result, or None."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Axes = Sequence[int] | None


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: object = None) -> Tensor:
    total = x.sum(list(dim or range(x.ndim)), keepdim)
    return total * (total.numel() / x.numel())


def _variance(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - _mean(x, dim, True)
    total = (centred * centred).sum(list(dim or range(x.ndim)), keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _normalised(x: Tensor, axes: Axes, eps: float) -> Tensor:
    centred = x - _mean(x, axes, True)
    return centred * torch.rsqrt(_mean(centred * centred, axes, True) + eps)


def _affine(x: Tensor, gain: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    if gain is not None:
        x = x * gain.view(*gain.shape, *[1] * trailing)
    return x if bias is None else x + bias.view(*bias.shape, *[1] * trailing)


def _layer_norm(
    x: Tensor, shape: Sequence[int], gain: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _affine(_normalised(x, range(x.ndim - len(shape), x.ndim), eps), gain, bias)


def _rms_norm(x: Tensor, shape: Sequence[int], gain: Tensor | None, eps: float | None) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    square = _mean(x * x, range(x.ndim - len(shape), x.ndim), True)
    return _affine(x * torch.rsqrt(square + eps), gain, None)


def _group_norm(x: Tensor, gain: Tensor | None, bias: Tensor | None, *sizes: float) -> Tensor:
    *_, groups, eps = sizes
    grouped = x.contiguous().view(len(x), int(groups), -1)
    return _affine(_normalised(grouped, [2], eps).view(x.shape), gain, bias, x.ndim - 2)


def _batch_norm(
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training:
        x = _normalised(x, [0, *range(2, x.ndim)], eps)
    else:
        x = _affine(_affine(x, None, -mean, x.ndim - 2), (variance + eps).rsqrt(), None, x.ndim - 2)
    return _affine(x, gain, bias, x.ndim - 2)


def _vector_norm(x: Tensor, order: float = 2, *axes: Axes | bool, dtype: object = None) -> Tensor:
    return (x.abs() ** order).sum(*axes) ** (1 / order)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * torch.expm1(input_scale * x.clamp_max(0)))


def _clamp(x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * (1 + torch.erf(x / math.sqrt(2))) / 2
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = torch.log1p(torch.exp((beta * x).clamp_max(threshold))) / beta
    return torch.where(beta * x > threshold, x, smooth)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.split(x.shape[dim] // 2, dim)
    return value * torch.sigmoid(gate)


def _adaptive_mean(x: Tensor, size: Sequence[int]) -> Tensor:
    """Output i is the mean of the inputs from ⌊i·n/m⌋ up to ⌈(i + 1)·n/m⌉, along each axis."""
    lengths = x.shape[-len(size) :]
    if all(n % m == 0 for n, m in zip(lengths, size, strict=True)):
        window = [n // m for n, m in zip(lengths, size, strict=True)]
        pool = getattr(torch.nn.functional, f"avg_pool{len(size)}d")
        return x.clone() if max(window) == 1 else pool(x, window)
    for n, m in zip(lengths, size, strict=True):
        p, i = torch.arange(n)[:, None], torch.arange(m)
        inside = ((p >= i * n // m) & (p * m < (i + 1) * n)).to(x)
        x = x.movedim(-len(size), -1).contiguous()
        x = x.view(-1, n).mm(inside / inside.sum(0)).view(*x.shape[:-1], m)
    return x


def _adaptive_max(x: Tensor, size: Sequence[int]) -> Tensor | None:
    window, rest = np.divmod(x.shape[-len(size) :], size)
    pool = getattr(torch.nn.functional, f"max_pool{len(size)}d")
    return None if rest.any() else pool(x, window.tolist())


DECOMPOSITIONS: dict[str, Callable[..., Tensor | None]] = {
    "addmm": lambda bias, a, b, beta=1, alpha=1: alpha * a.mm(b) + beta * bias,
    "baddbmm": lambda bias, a, b, beta=1, alpha=1: alpha * a.bmm(b) + beta * bias,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "mv": lambda matrix, vector: matrix.mm(vector[:, None])[:, 0],
    "rsub": lambda x, other, alpha=1: -alpha * x + other,
    "masked_fill": lambda x, mask, fill: torch.where(mask, fill, x),
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "cudnn_batch_norm": _batch_norm,
    "_adaptive_avg_pool2d": _adaptive_mean,
    "_adaptive_avg_pool3d": _adaptive_mean,
    "adaptive_max_pool2d": _adaptive_max,
    "adaptive_max_pool3d": _adaptive_max,
    "relu": lambda x: x.clamp_min(0),
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, slope * x),
    "_prelu_kernel": lambda x, slope: torch.where(x > 0, x, slope * x),
    "threshold": lambda x, limit, fill: torch.where(x > limit, x, fill),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * torch.sigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * torch.tanh(_softplus(x)),
    "log_sigmoid_forward": lambda x: -_softplus(-x),
    "glu": _glu,
}
