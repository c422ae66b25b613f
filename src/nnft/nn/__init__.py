"""Layers and architectures. One description gives the finite network, its kernels and its draws."""

from nnft.activations._base import Activation
from nnft.activations._kinds.builtin import (
    Abs,
    Cos,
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
from nnft.activations._kinds.custom import Custom
from nnft.activations._kinds.families import (
    Exp,
    Gabor,
    Gaussian,
    Hermite,
    Monomial,
    Polynomial,
    Rbf,
    RectifiedMonomial,
)
from nnft.nn._architectures import cnn, gnn, mlp, myrtle, resnet, rnn, transformer
from nnft.nn._convert.from_model import from_model
from nnft.nn._inputs import Edges, Inputs
from nnft.nn._layer import Kernel, Layer
from nnft.nn._layers.attention import Attention
from nnft.nn._layers.branches import Concat, GatedLinear, Product, Residual, Sum
from nnft.nn._layers.conv import Conv, ConvLocal, ConvTranspose
from nnft.nn._layers.dense import Dense
from nnft.nn._layers.graph import Aggregate
from nnft.nn._layers.norms import BatchNorm, LayerNorm, RmsNorm, Softmax
from nnft.nn._layers.per_channel.depthwise import DepthwiseConv
from nnft.nn._layers.per_channel.gain import Gain
from nnft.nn._layers.pointwise import Dropout, Scale
from nnft.nn._layers.pooling import AvgPool, GlobalAvgPool, GlobalSumPool, Last, MaxPool, SumPool
from nnft.nn._layers.position_maps import Flatten, LinearMap, Resize, Slice
from nnft.nn._layers.recurrent import Gru, Lstm, Recurrent
from nnft.nn._layers.tokens.embedding import Embedding
from nnft.nn._layers.tokens.positions import ClassToken, FlattenPositions, PositionalEmbedding
from nnft.nn._limit.tile import SelfKernel, Signal, Tile
from nnft.nn._protocols.fluctuation import Channel
from nnft.nn._sequential import Sequential, repeat
from nnft.nn._spec import from_spec, to_spec

__all__ = [
    "Abs",
    "Activation",
    "Aggregate",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Channel",
    "ClassToken",
    "Concat",
    "Conv",
    "ConvLocal",
    "ConvTranspose",
    "Cos",
    "Custom",
    "Dense",
    "DepthwiseConv",
    "Dropout",
    "Edges",
    "Embedding",
    "Erf",
    "Exp",
    "Flatten",
    "FlattenPositions",
    "Gabor",
    "Gain",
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
    "Layer",
    "LayerNorm",
    "LeakyRelu",
    "Linear",
    "LinearMap",
    "Lstm",
    "MaxPool",
    "Monomial",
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
    "SelfKernel",
    "Sequential",
    "Sigmoid",
    "Sign",
    "Signal",
    "Silu",
    "Sin",
    "Slice",
    "Softmax",
    "Softplus",
    "Sum",
    "SumPool",
    "Tanh",
    "Tile",
    "cnn",
    "from_model",
    "from_spec",
    "gnn",
    "mlp",
    "myrtle",
    "repeat",
    "resnet",
    "rnn",
    "to_spec",
    "transformer",
]
