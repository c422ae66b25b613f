"""Infinite-width kernels in tiles, the kernels of finite networks, and predictions from both."""

from typing import TYPE_CHECKING, Any

from nnft.kernels._analytic.tiled import by_layer, diagonal, kernel
from nnft.kernels._empirical.kernel import empirical, pure_empirical
from nnft.kernels._empirical.linearized import linearize, ntk_vector_product
from nnft.kernels._prediction.descent import descend, max_learning_rate
from nnft.kernels._prediction.predictor import Predictor
from nnft.kernels._prediction.pure import gradient_descent, log_marginal_likelihood, posterior
from nnft.kernels._sampled.average import estimate
from nnft.kernels._sampled.draws import sample
from nnft.kernels._sampled.limit import limit

if TYPE_CHECKING:
    from nnft.kernels._prediction.estimators import KernelClassifier, KernelRegressor

__all__ = [
    "KernelClassifier",
    "KernelRegressor",
    "Predictor",
    "by_layer",
    "descend",
    "diagonal",
    "empirical",
    "estimate",
    "gradient_descent",
    "kernel",
    "limit",
    "linearize",
    "log_marginal_likelihood",
    "max_learning_rate",
    "ntk_vector_product",
    "posterior",
    "pure_empirical",
    "sample",
]


def __getattr__(name: str) -> Any:
    if name in ("KernelClassifier", "KernelRegressor"):  # scikit-learn takes a second to load
        from nnft.kernels._prediction import estimators

        return getattr(estimators, name)
    raise AttributeError(f"module 'nnft.kernels' has no attribute {name!r}")
