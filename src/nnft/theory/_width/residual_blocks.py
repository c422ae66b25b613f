"""V and S for networks with sums of branches and norms.

`GramChannel` follows the Gram matrix Q = h hᵀ/n of each signal through the layers' `channel_map`.
Below, (X⊗Y)[ab,cd] = Xac·Ybd + Xad·Ybc, and `gram_noise` says how the noises add up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from nnft import nn
from nnft.activations import Activation
from nnft.activations._averages.jets import correlation_jet, derivative_series, pair_jets
from nnft.activations._averages.moments import unresolved
from nnft.activations._averages.standardised import StandardisedActivation
from nnft.activations._lookup import distinct_activations
from nnft.algebra.gaussian.hermite import power_table
from nnft.errors import NoTheoryError
from nnft.nn._protocols.fluctuation import map_channel
from nnft.nn._sequential import suggesting
from nnft.theory._width.ancestry import Ancestry
from nnft.theory._width.gram_noise import Gram, Noises, Reading, Share, Shares, reciprocal
from nnft.theory._width.layout import PairLayout
from nnft.theory._width.mlp import MEASURE_INSTEAD
from nnft.theory._width.recursion import Tensors


@dataclass
class NoiseCount:
    """A `Channel` that only counts the operations which add noise."""

    dense_layers: int = 0
    total: int = 0

    def dense(self, layer: nn.Dense) -> Self:
        self.dense_layers += 1
        self.total += 1
        return self

    def activated(self, activation: Activation) -> Self:
        self.total += 1
        return self

    def scaled(self, factor: float) -> Self:
        return self

    def normalised(self, eps: float, *, centred: bool) -> Self:
        return self

    def plus(self, other: Self) -> Self:
        self.total += 1
        return self


def count_noises(net: nn.Sequential) -> NoiseCount:
    """Raises `NoTheoryError` for a layer that has no `channel_map`."""
    with suggesting(MEASURE_INSTEAD):
        return map_channel(net, NoiseCount())


def block_tensors(
    net: nn.Sequential, x: np.ndarray, layout: PairLayout, tolerance: float, *, shift: bool
) -> Tensors:
    """K and V, and with `shift` also S, unless several activations read one stream."""
    # The read-out is followed twice: as any other Dense layer, and then for its own G.
    noises = Noises(layout, count_noises(net).total + 1, tolerance, shift)
    with suggesting(MEASURE_INSTEAD):
        readout = map_channel(net, GramChannel.of_data(noises, x)).readout
        if readout is None:
            reason = NoTheoryError("the network must end in a Dense layer")
            raise net.blame(len(net.layers) - 1, reason)
    gram = readout.kernel(noises, over_units=False)
    std = np.sqrt(np.diagonal(gram.limit))
    unit = layout.per_pair(reciprocal(std))
    values = {
        "kernel": gram.limit[layout.a, layout.b] * unit,
        "V": noises.covariance(gram.response * unit[..., None]),
    }
    with np.errstate(divide="ignore"):
        found = Tensors(np.log(std), values, noises.error)
    if noises.correlated:
        found.missing["kernel_shift"] = "several activations read the same residual stream"
    elif shift:
        values["kernel_shift"] = gram.shift * unit
    return found


class _DenseStep(NamedTuple):
    """A Dense layer, what it read, and a factor on its output."""

    layer: nn.Dense
    before: Gram
    fan_in: int
    factor: float = 1.0

    def kernel(self, noises: Noises, *, over_units: bool) -> Gram:
        """G = σb² + σw²·Q or, with `over_units`, the Gram matrix of n units drawn from N(0, G).

        That mean over units adds noise of covariance K⊗K/n. Orthogonal weights take
        (K − σb²)⊗(K − σb²)/max(fan_in, n) from it.
        """
        layer, layout = self.layer, noises.layout
        signal = self.before.times((self.factor * float(layer.sigma_w)) ** 2)
        limit = signal.limit + (self.factor * float(layer.sigma_b)) ** 2
        noise = layout.crossed(limit, limit) / layer.width if over_units else np.zeros(layout.shape)
        if layer.weights == "orthogonal":
            noise -= layout.crossed(signal.limit, signal.limit) / max(self.fan_in, layer.width)
        return noises.added_to(signal._replace(limit=limit), noise)


@dataclass(frozen=True)
class GramChannel:
    """A `Channel` that follows the Gram matrix of a signal, with its fluctuations."""

    noises: Noises
    gram: Gram
    width: int
    ancestry: Ancestry
    shares: Shares = field(default_factory=dict)
    """Its parts that are outputs of Dense layers. They are all of it, if it is Gaussian."""
    rows: Float[np.ndarray, "P width"] | None = None
    """The signal itself, as long as it is not random."""
    readout: _DenseStep | None = None
    """The layer that made it, if it could be a network's output."""

    @staticmethod
    def of_data(noises: Noises, rows: np.ndarray) -> "GramChannel":
        gram = noises.constant(rows @ rows.T / rows.shape[1])
        return GramChannel(noises, gram, rows.shape[1], Ancestry(), rows=rows)

    def _on_data(self, function: Callable[[Array], Array]) -> "GramChannel":
        with jax.enable_x64():
            rows = np.asarray(function(jax.numpy.asarray(self.rows)))
        return self.of_data(self.noises, rows)

    def dense(self, layer: nn.Dense) -> "GramChannel":
        if layer.excess_kurtosis:
            raise NoTheoryError("with norms or skips, the weights must be Gaussian or orthogonal")
        noises, step = self.noises, _DenseStep(layer, self.gram, self.width)
        gram, number = step.kernel(noises, over_units=True), len(noises.dense_kernels)
        noises.dense_kernels.append(gram.limit)
        ones = np.ones(noises.layout.points)
        ancestry, shares = self.ancestry.after_dense(number), {number: Share(ones, ones)}
        return GramChannel(noises, gram, layer.width, ancestry, shares, readout=step)

    def scaled(self, factor: float) -> "GramChannel":
        """Q⁺ = factor²·Q."""
        if factor == 1:
            return self
        if self.rows is not None:
            return self.of_data(self.noises, factor * self.rows)
        readout = self.readout and self.readout._replace(factor=factor * self.readout.factor)
        shares = _rescaled(self.shares, factor, factor)
        return replace(self, gram=self.gram.times(factor**2), shares=shares, readout=readout)

    def plus(self, other: "GramChannel") -> "GramChannel":
        """Q⁺ = Q + Q′, where the cross terms add noise of covariance (Q⊗Q′ + Q′⊗Q)/n."""
        noises, layout = self.noises, self.noises.layout
        if self.width != other.width:
            raise NoTheoryError(f"it adds signals of {self.width} and of {other.width} units")
        if self.rows is not None and other.rows is not None:
            return self.of_data(noises, self.rows + other.rows)
        ancestry = self.ancestry.after_sum(other.ancestry)
        self._check_cross_terms(other)
        other._check_cross_terms(self)
        left, right = self.gram.limit, other.gram.limit
        noise = (layout.crossed(left, right) + layout.crossed(right, left)) / self.width
        gram = noises.added_to(self.gram.plus(other.gram), noise)
        return GramChannel(noises, gram, self.width, ancestry, self.shares | other.shares)

    def _check_cross_terms(self, other: "GramChannel") -> None:
        """If this signal has a mean, the cross terms are linear in the other's units.

        They are then correlated with the residue of any activation that has read those units.
        """
        if self.ancestry.gaussian:
            return
        if any(reading.shares.keys() & other.shares.keys() for reading in self.noises.readings):
            raise NoTheoryError(
                "it adds a residual stream to a signal that is not Gaussian, so put a Dense layer "
                "after one of them"
            )

    def normalised(self, eps: float, *, centred: bool) -> "GramChannel":
        """Q⁺ab = Qab/√((Qaa + eps)(Qbb + eps)). Centring first shifts Q by −Cov(mean, mean)."""
        noises, layout, gram = self.noises, self.noises.layout, self.gram
        if self.rows is not None:
            norm = nn.LayerNorm(eps) if centred else nn.RmsNorm(eps)
            return self._on_data(lambda rows: norm.apply(None, rows))
        if centred:
            if not self.ancestry.gaussian:
                raise NoTheoryError(
                    "a layer norm must follow a Dense layer, or a sum of such layers"
                )
            _, means = noises.between(self.shares, self.shares)
            gram = gram._replace(shift=gram.shift - means[layout.a, layout.b] / self.width)
        inverse = reciprocal(np.sqrt(np.diagonal(gram.limit) + eps))
        limit = gram.limit * np.outer(inverse, inverse)
        gram = noises.mapped(gram, correlation_jet(limit[layout.a, layout.b]), inverse, limit)
        shares = _rescaled(self.shares, inverse, 0.0 if centred else inverse)
        return replace(self, gram=gram, shares=shares, readout=None)

    def activated(self, activation: Activation) -> "GramChannel":
        """Q⁺ = m(Q) + ε, with m(Q) = ⟨φa φb⟩ over N(0, Q)."""
        noises, layout = self.noises, self.noises.layout
        if self.rows is not None:
            return self._on_data(activation)
        if not self.ancestry.gaussian:
            raise NoTheoryError("its input is not Gaussian, so put a Dense layer before it")
        reading, limit = self._read_by(activation)
        for earlier in noises.readings:
            if earlier.shares.keys() & self.shares.keys():
                if len(distinct_activations([earlier.units.phi, activation])[0]) > 1:
                    raise NoTheoryError("activations that read one residual stream must be equal")
                noises.correlated.append((reading, earlier))
        noises.readings.append(reading)

        jet, size = reading.jet, layout.per_pair(reading.units.rms)
        gram = noises.mapped(self.gram, jet.times(size), reciprocal(reading.units.std), limit)
        # Given Q, the units lie on a sphere, which lacks this much of a Gaussian's spread.
        lacking = (
            layout.block(layout.crossed(reading.correlation, reading.correlation)) / self.width
        )
        gram = gram._replace(shift=gram.shift - size * jet.bias(np.zeros(3), lacking))
        gram = noises.added_to(gram, noises.residue_covariance(reading, reading))
        return GramChannel(noises, gram, self.width, self.ancestry.after_nonlinearity())

    def _read_by(self, activation: Activation) -> tuple[Reading, np.ndarray]:
        """The activation's Gaussian averages at this signal, and m(K)."""
        noises, layout = self.noises, self.noises.layout
        std = np.sqrt(np.diagonal(self.gram.limit))
        units, inverse = StandardisedActivation(activation, std), reciprocal(std)
        if np.isnan(units.squares).any():
            raise unresolved(activation, std.max() ** 2)
        correlation = self.gram.limit * np.outer(inverse, inverse)
        c = correlation[*layout.pairs.T]
        jet, _ = pair_jets(
            units, layout.pairs, c, curvature=noises.with_shift, tolerance=noises.tolerance
        )
        # ⟨g(a) h(b)⟩ = Σₖ gₖ hₖ cᵏ in the Hermite coefficients, for (g, h) = (f′, f) and (f, f′).
        at_a, at_b = derivative_series(units, 1)[layout.pairs.T]
        first_order = (at_a[:, ::-1] * at_b * power_table(c, at_a.shape[-1])[:, None]).sum(-1)
        reading = Reading(
            noise=len(noises.covariances),
            width=self.width,
            shares=self.shares,
            correlation=correlation,
            units=units,
            jet=jet.take(layout.pair_places),
            first_order=first_order[layout.pair_places],
        )
        return reading, layout.matrix(jet.value) * np.outer(units.rms, units.rms)


def _rescaled(shares: Shares, units: float | np.ndarray, mean: float | np.ndarray) -> Shares:
    return {
        layer: Share(units * share.of_units, mean * share.of_mean)
        for layer, share in shares.items()
    }
