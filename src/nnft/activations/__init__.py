"""Nonlinearities: their Gaussian expectations and their critical values."""

from nnft.activations._base import Activation, ClosedForm
from nnft.activations._builtin import (
    Abs,
    Cos,
    Erf,
    Gelu,
    LeakyRelu,
    Linear,
    PiecewiseLinear,
    Relu,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Softplus,
    Tanh,
)
from nnft.activations._critical import (
    CriticalInit,
    critical_init,
    critical_line,
    critical_points,
    curvature_at_zero,
    default_sigma_b,
    scale_invariant,
)
from nnft.activations._custom import Custom
from nnft.activations._lookup import ActivationLike, by_name, get, unique
from nnft.activations._moments import Moments, moments, unresolved
from nnft.activations._pairs import PairMeans, pair_means

__all__ = [
    "Abs",
    "Activation",
    "ActivationLike",
    "ClosedForm",
    "Cos",
    "CriticalInit",
    "Custom",
    "Erf",
    "Gelu",
    "LeakyRelu",
    "Linear",
    "Moments",
    "PairMeans",
    "PiecewiseLinear",
    "Relu",
    "Sigmoid",
    "Sign",
    "Silu",
    "Sin",
    "Softplus",
    "Tanh",
    "by_name",
    "critical_init",
    "critical_line",
    "critical_points",
    "curvature_at_zero",
    "default_sigma_b",
    "get",
    "moments",
    "pair_means",
    "scale_invariant",
    "unique",
    "unresolved",
]
