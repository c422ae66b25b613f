"""Kernel regression and classification as scikit-learn estimators."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from nnft import _checks, nn
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError
from nnft.kernels._prediction.prediction import Prediction
from nnft.kernels._prediction.predictor import Predictor, Source
from nnft.kernels._prediction.solver import Stepping

_DEFAULT_RIDGE = 1e-4
_OUTLYING = 1e3


class _WithDefaultRidge(Predictor):
    def _ridge_on(self, diagonal: np.ndarray) -> np.ndarray:
        """Each row's ridge is relative to the mean diagonal, without the rows that dwarf it.

        One huge row would otherwise set a ridge that drowns all the others.
        """
        ordered = np.sort(diagonal)
        usual = np.quantile(ordered[ordered > 0], 0.25) if ordered[-1] > 0 else 0.0
        counts = np.searchsorted(ordered, _OUTLYING * np.maximum(diagonal, usual), side="right")
        return self.ridge * np.cumsum(ordered)[counts - 1] / counts


class _KernelEstimator(BaseEstimator):
    def __init__(
        self,
        net: Source | None = None,
        kind: str = "ntk",
        ridge: float | None = None,
        noise: ArrayLike = 0.0,
        steps: float = math.inf,
        learning_rate: float = 1.0,
        dtype: str = "float64",
        memory: Memory = DEFAULT_MEMORY,
    ) -> None:
        self.net, self.kind, self.ridge, self.noise = net, kind, ridge, noise
        self.steps, self.learning_rate = steps, learning_rate
        self.dtype, self.memory = dtype, memory

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = isinstance(self.net, str)
        return tags

    def _training_data(
        self, x: ArrayLike | nn.Inputs, y: ArrayLike, **options: bool
    ) -> tuple[np.ndarray | nn.Inputs, np.ndarray]:
        _checks.concrete("X", (x, y), "kernels.gradient_descent")
        if not isinstance(x, nn.Inputs):
            return validate_data(self, x, y, allow_nd=True, dtype=float, **options)
        check_consistent_length(x, y)
        return x, check_array(y, ensure_2d=False) if options else column_or_1d(y)

    def _fit(self, x: ArrayLike | nn.Inputs, targets: np.ndarray) -> Self:
        net = nn.mlp([1024] * 3, "relu", 2**0.5, 0.1) if self.net is None else self.net
        options = {name: getattr(self, name) for name in ("noise", "dtype", "memory")}
        if self.ridge is None:
            predictor: Predictor = _WithDefaultRidge(
                net, x, targets, ridge=_DEFAULT_RIDGE, **options
            )
        else:
            predictor = Predictor(net, x, targets, ridge=self.ridge, **options)
        steps = _checks.real("steps", self.steps, 0, math.inf)
        rate = _checks.real("learning_rate", self.learning_rate, 1e-300) / predictor.y.size
        predictor.solver(self.kind).fit(
            predictor.y, steps, Stepping(rate)
        )  # factor or refuse it now
        self.predictor_ = predictor
        return self

    def _predict(self, x: ArrayLike | nn.Inputs, spread: str | None = None) -> Prediction:
        check_is_fitted(self)
        _checks.concrete("X", x, "kernels.gradient_descent")
        if not isinstance(x, nn.Inputs):
            x = validate_data(self, x, reset=False, allow_nd=True, dtype=float)
        return self.predictor_.gradient_descent(
            x, self.steps, self.learning_rate, kind=self.kind, spread=spread
        )


class KernelRegressor(MultiOutputMixin, RegressorMixin, _KernelEstimator):
    """An ensemble of infinitely wide networks, trained on the squared error.

    `net` defaults to three hidden ReLU layers. `kind="nngp"` gives the Bayesian posterior.
    `ridge` defaults to 1e-4 of the mean training diagonal, in which outlying rows do not count. The
    other arguments are those of `Predictor` and its `gradient_descent`.

    Examples:
        >>> import numpy as np
        >>> from nnft import kernels, nn
        >>> x = np.linspace(-2, 2, 20)[:, None]
        >>> net = nn.mlp([512, 512], "erf", sigma_w=1.5, sigma_b=0.5)
        >>> kernels.KernelRegressor(net).fit(x, np.sin(x[:, 0])).predict([[0.5]]).round(2)
        array([0.48])
    """

    def fit(self, X: ArrayLike | nn.Inputs, y: ArrayLike) -> Self:
        return self._fit(*self._training_data(X, y, multi_output=True, y_numeric=True))

    def predict(
        self, X: ArrayLike | nn.Inputs, return_std: bool = False, return_cov: bool = False
    ) -> Any:
        """The mean and, on request, the ensemble's spread, which has no observation noise."""
        if return_std and return_cov:
            raise InputError("Ask for `return_std` or `return_cov`, not both.")
        found = self._predict(X, "covariance" if return_cov else "variance" if return_std else None)
        if not (return_std or return_cov):
            return found.mean
        spread = found.std if return_std else found.covariance
        return found.mean, np.multiply.outer(np.asarray(spread), np.ones(found.mean.shape[1:]))


class KernelClassifier(ClassifierMixin, _KernelEstimator):
    """`KernelRegressor` on one-hot targets minus 1/classes. The largest output is the class.

    Examples:
        >>> from sklearn.datasets import load_digits
        >>> from nnft import kernels
        >>> X, y = load_digits(return_X_y=True)
        >>> fitted = kernels.KernelClassifier().fit(X[:1000] / 16, y[:1000])
        >>> print(f"{fitted.score(X[1000:] / 16, y[1000:]):.2f}")
        0.97
    """

    def fit(self, X: ArrayLike | nn.Inputs, y: ArrayLike) -> Self:
        X, y = self._training_data(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        return self._fit(X, np.eye(len(self.classes_))[labels] - 1 / len(self.classes_))

    def decision_function(self, X: ArrayLike | nn.Inputs) -> np.ndarray:
        """The outputs, shape (P, classes), or for two classes the second minus the first."""
        scores = np.asarray(self._predict(X).mean)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike | nn.Inputs) -> np.ndarray:
        best = self._predict(X).mean.argmax(1)
        return self.classes_[best]
