"""Infinite-width kernels in tiles, the kernels of finite networks, and predictions from both."""

from typing import TYPE_CHECKING, Any

from nnft.kernels._backprop import ntk_rates
from nnft.kernels._descent import Descent, descend, max_learning_rate
from nnft.kernels._empirical import Apply, Model, empirical, pure_empirical
from nnft.kernels._estimated import estimate
from nnft.kernels._explicit import differentiate
from nnft.kernels._linearized import linearize, ntk_vector_product
from nnft.kernels._predictor import Prediction, Predictor
from nnft.kernels._pure_prediction import gradient_descent, log_marginal_likelihood, posterior
from nnft.kernels._sampled import KernelDraws, sample
from nnft.kernels._solver import Pace
from nnft.kernels._tiled import by_layer, diagonal, kernel
from nnft.nn import Kernel

if TYPE_CHECKING:
    from nnft.kernels._estimators import KernelClassifier, KernelRegressor

__all__ = [
    "Apply",
    "Descent",
    "Kernel",
    "KernelClassifier",
    "KernelDraws",
    "KernelRegressor",
    "Model",
    "Pace",
    "Prediction",
    "Predictor",
    "by_layer",
    "descend",
    "diagonal",
    "differentiate",
    "empirical",
    "estimate",
    "gradient_descent",
    "kernel",
    "linearize",
    "log_marginal_likelihood",
    "max_learning_rate",
    "ntk_rates",
    "ntk_vector_product",
    "posterior",
    "pure_empirical",
    "sample",
]


def __getattr__(name: str) -> Any:
    if name in ("KernelClassifier", "KernelRegressor"):  # scikit-learn takes a second to load
        from nnft.kernels import _estimators

        return getattr(_estimators, name)
    raise AttributeError(f"module 'nnft.kernels' has no attribute {name!r}")
