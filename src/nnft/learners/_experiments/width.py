"""How the nonlinear orders of a trained network fall with its width."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from nnft import _checks, kernels, nn, sampling
from nnft._display import brief_repr
from nnft._files import PathLike
from nnft.errors import InputError, NumericalError
from nnft.jobs.scope import Executor
from nnft.learners import _arguments as arguments
from nnft.learners._compiled import explaining
from nnft.learners._experiments.trainings import each_training
from nnft.learners._learner import accept
from nnft.learners._results import average, of_positive
from nnft.learners._series.rays import series
from nnft.learners._sources.problem import initialised
from nnft.learners._sources.training import TrainingRun, from_training
from nnft.learners._types import LabelMap
from nnft.sampling import Estimate
from nnft.sampling._statistics.dominance import widened_where_dominated

_WIDEST, _DEEPEST = 10**6, 1000


@brief_repr
class OrderScaling(NamedTuple):
    """The result of `order_scaling`."""

    widths: np.ndarray
    depths: np.ndarray
    sizes: Estimate
    """RMS‖c_n‖ over initialisations, shape (depths, widths, orders), from order 1."""
    exponents: Estimate
    """Of the width, shape (depths, orders)."""


@sampling.long_job(pure=arguments.PURE_CALL)
def order_scaling(
    make: Callable[[int, int], nn.Sequential],
    X: ArrayLike,
    y: ArrayLike,
    optimizer: optax.GradientTransformation,
    steps: int = 100,
    *,
    widths: Sequence[int] = (32, 128, 512),
    depths: Sequence[int] = (1,),
    order: int = 5,
    samples: int = 8,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> OrderScaling:
    """How the size of each order along `y` falls with the width.

    Args:
        make: `make(width, depth)` gives a network, which is trained less its initial output.
        X: The training inputs.
        y: The labels.
        optimizer: An optax optimiser.
        steps: How many steps to train for.
        widths: At least two.
        depths: Each gets a fit of its own.
        order: The highest order.
        samples: Initialisations of each network.
        seed: Of those.
        executor: Where the trainings run: a `concurrent.futures` executor or a Dask client.
        checkpoint: A file that keeps them, so that a rerun continues.
    """
    x, y, seed = arguments.features("X", X), arguments.vector("y", y), _checks.seed(seed)
    widths, depths = _sizes("widths", widths, _WIDEST), _sizes("depths", depths, _DEEPEST)
    samples, order = arguments.count(samples), arguments.order(order)
    if len(set(widths)) < 2:
        raise InputError("`widths` must hold at least two different widths.")

    def squares(case: tuple[int, int, int]) -> np.ndarray:
        draw, depth, width = case
        net = _network(make, width, depth)
        params = initialised(net, x, seed, width, depth, draw)
        learner = from_training(net.apply, params, x, optimizer, steps, centre=True)
        return (series(learner, accept(learner, "y", y), order)[1:] ** 2).sum(1)

    draws = each_training(squares, list(product(range(samples), depths, widths)))
    draws = draws.reshape(samples, len(depths), len(widths), order)
    mean_squares = average(draws, "initialisations", seed)
    sizes = of_positive(partial(sampling.derive, np.sqrt), mean_squares)
    # Unseen draws lower the sizes at all widths alike, so the exponents keep their errors.
    sizes = widened_where_dominated(sizes, draws)
    exponents = of_positive(partial(_exponents, widths), mean_squares)
    return OrderScaling(np.array(widths), np.array(depths), sizes, exponents)


def _exponents(widths: Sequence[int], mean_squares: Estimate) -> Estimate:
    """The p in RMS‖c_n‖ ∝ width^p, for each depth and order."""
    by_depth = []
    for sizes in sampling.derive(np.sqrt, mean_squares):
        fits = [sampling.fit_power_law(widths, sizes[:, n]) for n in range(sizes.shape[1])]
        by_depth.append(sampling.stack([fit.exponent for fit in fits]))
    return sampling.stack(by_depth)


@brief_repr
class FeatureLearning(NamedTuple):
    """The result of `feature_learning`."""

    widths: np.ndarray
    second_order: Estimate
    """‖c_2‖/‖c_1‖ along the labels, at each width."""
    third_order: Estimate
    """‖c_3‖/‖c_1‖."""
    ntk_change: Estimate
    """‖Θ_trained − Θ_0‖/‖Θ_0‖."""


@sampling.long_job(pure=arguments.PURE_CALL)
def feature_learning(
    make: Callable[[int], nn.Sequential],
    X: ArrayLike,
    y: ArrayLike,
    optimizer: optax.GradientTransformation,
    steps: int = 100,
    *,
    widths: Sequence[int] = (32, 128, 512),
    samples: int = 8,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> FeatureLearning:
    """K₂ and K₃ beside the change of the NTK in training, for the networks `make(width)`.

    The other arguments are those of `order_scaling`.
    """
    x, y, seed = arguments.features("X", X), arguments.vector("y", y), _checks.seed(seed)
    widths, samples = _sizes("widths", widths, _WIDEST), arguments.count(samples)

    def sizes(case: tuple[int, int]) -> np.ndarray:
        draw, width = case
        net = _network(make, width)
        params = initialised(net, x, seed, width, draw)
        learner = from_training(net.apply, params, x, optimizer, steps, centre=True)
        norms = np.linalg.norm(series(learner, accept(learner, "y", y), 3), axis=1)
        if not norms[1]:
            raise InputError(
                "The predictions do not respond to `y`. Give labels that are not zero."
            )
        trained, predictions = _trained(learner.f, y)
        if not np.isfinite(predictions).all():
            raise NumericalError(learner.explain(y))
        before, after = (
            np.asarray(kernels.empirical(net.apply, p, x).ntk) for p in (params, trained)
        )
        change = np.linalg.norm(after - before) / np.linalg.norm(before)
        return np.append(norms[2:] / norms[1], change)

    draws = each_training(sizes, list(product(range(samples), widths)))
    by_draw = draws.reshape(samples, len(widths), 3).mT
    second_order, third_order, ntk_change = average(by_draw, "initialisations", seed)
    return FeatureLearning(np.array(widths), second_order, third_order, ntk_change)


def _sizes(name: str, values: Sequence[int], high: int) -> list[int]:
    return [_checks.integer(name, value, 1, high) for value in arguments.listed(name, values)]


def _network(make: Callable[..., nn.Sequential], *sizes: int) -> nn.Sequential:
    with explaining("`make`"):
        return _checks.instance("make(…)", make(*sizes), nn.Sequential, "a network, such as nn.mlp")


@eqx.filter_jit
def _trained(training: LabelMap, y: np.ndarray) -> tuple[PyTree[Array], Array]:
    assert isinstance(training, TrainingRun)
    return training.run(jnp.asarray(y))
