"""The generating functional Z[J] = E exp Σ Jᵢφ(xᵢ), calculated and measured."""

import math
from dataclasses import replace
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import i0
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.special import factorial

from nnft import _checks, sampling
from nnft.algebra.combinatorics.symmetric_tensors import packed_entries, packed_size
from nnft.algebra.waves import cos_turns
from nnft.errors import InputError, NoTheoryError, NumericalError
from nnft.fields import _arguments as arguments
from nnft.fields._free.cos_net import CosNet
from nnft.fields._free.mode_net import TorusNet
from nnft.fields._free.plane_waves import turns
from nnft.fields._products import first_component
from nnft.sampling import Ensemble, Estimate
from nnft.sampling._expect import mean_of, observed
from nnft.sampling._options import MeanOptions
from nnft.sampling._random import normal

_MOST_TERMS = 1000
_MOST_POWERS = 60


def generating_functional(field: Ensemble, x: ArrayLike, source: ArrayLike) -> float:
    """Z[J] = E exp Σ Jᵢφ(xᵢ), exactly at this width.

    On a torus it is exp(½ J·K·J). For a cos-net it is (E I₀(√(2/N) a A |Ĵ(k)|))^N, where
    Ĵ(k) = Σ Jᵢ exp(ik·xᵢ), and the series of I₀ is summed to a relative 1e-9.

    Args:
        field: A `CosNet`, `ModeNet` or `LatticeNet`.
        x: The points of the source, of shape (P, dim).
        source: Its weight Jᵢ at each of them.

    Examples:
        >>> from nnft import fields
        >>> site = fields.LatticeNet(1, mass2=1.0)  # one standard normal number: Z = exp(J²/2)
        >>> round(fields.generating_functional(site, [[0]], [1.0]), 4)
        1.6487
    """
    if not isinstance(field, CosNet | TorusNet):
        raise NoTheoryError(
            f"Z[J] has no formula for a {type(field).__name__}. "
            "Use fields.measure_generating_functional."
        )
    x = field.checked(x)
    source = arguments.vector("source", source, len(x))
    if isinstance(field, TorusNet):
        return _exponentiated(source @ field.correlator(x) @ source / 2)
    # E I₀ − 1 = Σ_{p≥1} E a^(2p) · E[A^(2p) |Ĵ(k)|^(2p)]/((2N)^p p!²)
    excess = 0.0
    for power in range(1, _MOST_POWERS):
        if packed_size(len(x), power) > _MOST_TERMS:
            break
        # Ĵ(k)^p is a sum of waves: one for each way to choose p of the points.
        chosen = packed_entries(len(x), power)
        repeats = (chosen[..., None] == np.arange(len(x))).sum(1)
        weights, places = source[chosen].prod(1) / factorial(repeats).prod(1), x[chosen].sum(1)
        term = weights @ field.spectrum.moment(places[:, None] - places, power) @ weights
        term *= field.amplitude_moment(power) / (2.0 * field.width) ** power
        excess += term
        if not excess < 1e100:
            break
        if field.width * abs(term) <= 1e-9 * (1 + excess):
            return _exponentiated(field.width * math.log1p(excess))
    raise NoTheoryError(
        "The series for Z[J] is too long for a source this strong or with this many points. "
        "Use fields.measure_generating_functional."
    )


def _exponentiated(logarithm: float) -> float:
    if not logarithm < 709:
        raise NumericalError(f"Z[J] = exp({logarithm:.6g}) exceeds float64. Use a weaker `source`.")
    return math.exp(logarithm)


def measure_generating_functional(
    field: Ensemble,
    x: ArrayLike,
    source: ArrayLike,
    samples: int = 100_000,
    seed: int = 0,
    *,
    estimator: str = "auto",
    **options: Unpack[MeanOptions],
) -> Estimate:
    """Z[J] = E exp Σ Jᵢφ(xᵢ) of any real ensemble's first output, sampled.

    Args:
        field: A field, a network or another `Ensemble`.
        x: The points of the source, of shape (P, dim).
        source: Its weight Jᵢ at each of them.
        samples: The number of networks.
        seed: Equal seeds give equal draws.
        estimator: "plain" averages the exponential. "conditional", the default for cos-nets,
            integrates phases and amplitudes exactly and averages over drawn frequencies.
        options: Those of `nnft.measure`, such as `executor` and `checkpoint`.
    """
    x = _checks.inputs("x", x)
    source = arguments.vector("source", source, len(x))
    estimator = _checks.choice("estimator", estimator, ("auto", "conditional", "plain"))
    if estimator == "conditional" and not isinstance(field, CosNet):
        raise InputError("The conditional estimator of Z[J] is for cos-nets. Use 'plain'.")
    if estimator == "plain" or not isinstance(field, CosNet):
        found = mean_of(
            *observed(field, x, Partial(_exponential, source)), samples, seed, **options
        )
        return replace(found, estimator="plain")
    statistic = Partial(_bessel, field.for_draws(), source)
    cost = field.cost(field.checked(x).shape)
    excess = mean_of(statistic, x, cost, samples, seed, **options)
    found = sampling.derive(lambda value: np.exp(field.width * np.log1p(value)), excess)
    return replace(found, estimator="conditional")


def _exponential(source: Array, values: Array) -> Array:
    return jnp.exp(source @ first_component(values))


def _bessel(net: CosNet, source: Array, key: PRNGKeyArray, x: Array) -> Array:
    """E I₀(a·z) − 1, averaged over one network's frequencies."""
    normals = normal(key, (net.dim + 1, net.width), x.dtype)
    k, amplitude = net.spectrum.frequencies(normals)
    angles = turns(k, 0.0, x)
    power = (source @ cos_turns(angles)) ** 2 + (source @ cos_turns(angles - 0.25)) ** 2
    quarter = amplitude**2 * power / (2 * net.width)  # z²/4
    if net.amplitudes == "fixed":
        return jnp.mean(i0(2 * jnp.sqrt(quarter)) - 1)
    if net.amplitudes == "rayleigh":  # E I₀(az) = exp(z²/4)
        return jnp.mean(jnp.exp(quarter) - 1)
    return jnp.mean(jnp.exp(quarter) * i0(quarter) - 1)  # for Gaussian a, exp(z²/4) I₀(z²/4)
