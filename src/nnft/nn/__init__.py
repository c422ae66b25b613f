"""Layers and architectures. One description gives the finite network, its kernels and its draws."""

from nnft.activations import (
    Abs,
    Activation,
    Cos,
    Custom,
    Erf,
    Gelu,
    LeakyRelu,
    Linear,
    Relu,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Softplus,
    Tanh,
)
from nnft.nn._architectures import mlp
from nnft.nn._dense import Dense
from nnft.nn._layer import Kernel, Layer
from nnft.nn._pointwise import Pointwise
from nnft.nn._sequential import Sequential, as_network, check_rows
from nnft.nn._spec import from_spec, to_spec

__all__ = [
    "Abs",
    "Activation",
    "Cos",
    "Custom",
    "Dense",
    "Erf",
    "Gelu",
    "Kernel",
    "Layer",
    "LeakyRelu",
    "Linear",
    "Pointwise",
    "Relu",
    "Sequential",
    "Sigmoid",
    "Sign",
    "Silu",
    "Sin",
    "Softplus",
    "Tanh",
    "as_network",
    "check_rows",
    "from_spec",
    "mlp",
    "to_spec",
]
