"""Infinite-width kernels in tiles, and the random kernels of finite networks."""

from nnft.kernels._sampled import KernelDraws, sample
from nnft.kernels._tiled import by_layer, diagonal, kernel
from nnft.nn import Kernel

__all__ = ["Kernel", "KernelDraws", "by_layer", "diagonal", "kernel", "sample"]
