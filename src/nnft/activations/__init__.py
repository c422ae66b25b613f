"""Nonlinearities: their Gaussian expectations and their critical values."""

from nnft.activations._analytic import Analytic
from nnft.activations._averages import Marked, own_averages, pair_averages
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
from nnft.activations._families import (
    Exp,
    Gabor,
    Gaussian,
    Hermite,
    Monomial,
    Polynomial,
    Rbf,
    RectifiedMonomial,
)
from nnft.activations._jets import Jet, correlation_jet, derivative_series, pair_jets
from nnft.activations._lookup import ActivationLike, by_name, get, labels, unique
from nnft.activations._moments import Moments, inseparable, moments, unresolved
from nnft.activations._pairs import PairMeans, pair_means
from nnft.activations._quartets import WORST_ACCEPTED_ERROR, quartet_means
from nnft.activations._units import Units

__all__ = [
    "WORST_ACCEPTED_ERROR",
    "Abs",
    "Activation",
    "ActivationLike",
    "Analytic",
    "ClosedForm",
    "Cos",
    "CriticalInit",
    "Custom",
    "Erf",
    "Exp",
    "Gabor",
    "Gaussian",
    "Gelu",
    "Hermite",
    "Jet",
    "LeakyRelu",
    "Linear",
    "Marked",
    "Moments",
    "Monomial",
    "PairMeans",
    "PiecewiseLinear",
    "Polynomial",
    "Rbf",
    "RectifiedMonomial",
    "Relu",
    "Sigmoid",
    "Sign",
    "Silu",
    "Sin",
    "Softplus",
    "Tanh",
    "Units",
    "by_name",
    "correlation_jet",
    "critical_init",
    "critical_line",
    "critical_points",
    "curvature_at_zero",
    "default_sigma_b",
    "derivative_series",
    "get",
    "inseparable",
    "labels",
    "moments",
    "own_averages",
    "pair_averages",
    "pair_jets",
    "pair_means",
    "quartet_means",
    "scale_invariant",
    "unique",
    "unresolved",
]
