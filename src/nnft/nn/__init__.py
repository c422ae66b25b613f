"""Layers and architectures. One description gives the finite network, its kernels and its draws."""

from nnft.activations import (
    Abs,
    Activation,
    Cos,
    Custom,
    Erf,
    Exp,
    Gabor,
    Gaussian,
    Gelu,
    Hermite,
    LeakyRelu,
    Linear,
    Monomial,
    Polynomial,
    Rbf,
    RectifiedMonomial,
    Relu,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Softplus,
    Tanh,
)
from nnft.nn._architectures import cnn, gnn, mlp, myrtle, resnet, rnn, transformer
from nnft.nn._attention import Attention, PositionalEmbedding
from nnft.nn._branches import Concat, GatedLinear, Product, Residual, Sum
from nnft.nn._conv import Conv, ConvLocal, ConvTranspose
from nnft.nn._dense import Dense
from nnft.nn._from_model import from_model
from nnft.nn._graph import Aggregate
from nnft.nn._inputs import Edges, Inputs, check_rows, checked_inputs, matched
from nnft.nn._layer import Kernel, Layer
from nnft.nn._limit import Limit, law_of
from nnft.nn._norms import BatchNorm, LayerNorm, RmsNorm, Softmax
from nnft.nn._pointwise import Dropout, Pointwise, Scale
from nnft.nn._pooling import AvgPool, GlobalAvgPool, GlobalSumPool, Last, MaxPool, SumPool
from nnft.nn._position_maps import Flatten, LinearMap, Resize, Slice
from nnft.nn._recurrent import Gru, Lstm, Recurrent
from nnft.nn._sequential import Sequential, as_network, repeat
from nnft.nn._settings import replaced
from nnft.nn._spec import from_spec, to_spec
from nnft.nn._tile import Law, Own, Tile
from nnft.nn._window import convolution_patches

__all__ = [
    "Abs",
    "Activation",
    "Aggregate",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Conv",
    "ConvLocal",
    "ConvTranspose",
    "Cos",
    "Custom",
    "Dense",
    "Dropout",
    "Edges",
    "Erf",
    "Exp",
    "Flatten",
    "Gabor",
    "GatedLinear",
    "Gaussian",
    "Gelu",
    "GlobalAvgPool",
    "GlobalSumPool",
    "Gru",
    "Hermite",
    "Inputs",
    "Kernel",
    "Last",
    "Law",
    "Layer",
    "LayerNorm",
    "LeakyRelu",
    "Limit",
    "Linear",
    "LinearMap",
    "Lstm",
    "MaxPool",
    "Monomial",
    "Own",
    "Pointwise",
    "Polynomial",
    "PositionalEmbedding",
    "Product",
    "Rbf",
    "RectifiedMonomial",
    "Recurrent",
    "Relu",
    "Residual",
    "Resize",
    "RmsNorm",
    "Scale",
    "Sequential",
    "Sigmoid",
    "Sign",
    "Silu",
    "Sin",
    "Slice",
    "Softmax",
    "Softplus",
    "Sum",
    "SumPool",
    "Tanh",
    "Tile",
    "as_network",
    "check_rows",
    "checked_inputs",
    "cnn",
    "convolution_patches",
    "from_model",
    "from_spec",
    "gnn",
    "law_of",
    "matched",
    "mlp",
    "myrtle",
    "repeat",
    "replaced",
    "resnet",
    "rnn",
    "to_spec",
    "transformer",
]
