"""The 1/width recursions of an MLP, layer by layer.

Those of V and S are due to Yaida (2020), and those of the NTK's tensors to Roberts, Yaida and Hanin
(2022). Here every tensor includes its power of 1/n, and the indices are ordered as in
`Corrections`. A superscript ⁺ means the next layer, n is the width between the two, and ⟨·⟩
averages over z ~ N(0, K). With Cw = σw², Cb = σb² and φa = φ(za),

    K⁺ = Cb + Cw⟨φa φb⟩         J = ∂K⁺/∂K        H = ∂²K⁺/∂K²
    Θ⁺ = b + ⟨Ω⟩                R = ∂⟨Ω⟩/∂K       Tab = Cw⟨φ′a φ′b⟩
    Ωab = Cw(r·φa φb + Θab φ′a φ′b)

By default r = 1 and b = Cb; `Dense.ntk_rates` gives r·Cw and b in any parameterisation. A
product such as J V contracts one pair of indices, and a…d are never summed over.

Everything is divided by the standard deviations at its indices, so that no depth overflows it.
In those units a layer's activation and σw make one function f of a standard normal variable.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from nnft import nn, sampling
from nnft.activations._averages.jets import Jet, pair_jets
from nnft.activations._averages.quartets import quartet_means
from nnft.activations._averages.standardised import StandardisedActivation
from nnft.activations._lookup import distinct_activations
from nnft.nn._mlp import HiddenLayer, Mlp
from nnft.theory._criticality.flow import held_log_variance, in_range, next_variance
from nnft.theory._width.layout import PairLayout, PairTensor
from nnft.theory._width.mlp import checked_mlp, embedded


@dataclass
class Tensors:
    """What a recursion found at the output, in a `PairLayout` and in units of `log_std`."""

    log_std: np.ndarray
    values: dict[str, np.ndarray]
    error: float = 0.0
    """An estimate of the worst integral's relative error."""
    missing: dict[str, str] = field(default_factory=dict)
    """Why there is no theory for some of the tensors."""
    first_kurtosis: float = 0.0
    """The largest excess kurtosis that the first layer's weights give its units."""


class _WideLayer(NamedTuple):
    """One hidden layer at infinite width. The jets are over the layout's pairs."""

    units: StandardisedActivation
    correlation: np.ndarray
    gain: np.ndarray
    """σw·rms over the next standard deviation, for each pair."""
    value: Jet
    """Cw⟨φa φb⟩, with J and H."""
    slope: Jet
    """T, with its derivatives."""
    next_log_std: np.ndarray
    next_correlation: np.ndarray


class _FourFactors(NamedTuple):
    """The averages that feed the recursions, each times Cw²/n."""

    values: PairTensor
    """⟨φa φb φc φd⟩."""
    mixed: PairTensor
    """Θcd⟨φa φb φ′c φ′d⟩."""
    slopes: PairTensor
    """Θab Θcd⟨φ′a φ′b φ′c φ′d⟩."""


_INPUTS_AT_ONCE, _FEW_INPUTS = 64, 8
NTK_TENSORS = ("ntk", "ntk_shift", "A", "B", "D", "F")


def mlp_tensors(
    mlp: Mlp, x: np.ndarray, layout: PairLayout, tolerance: float, *, shift: bool, ntk: bool
) -> Tensors:
    """K and V; with `shift` also S; with `ntk` the NTK and its five corrections as well."""
    rows, first_log_std = _unit_rows(mlp.first, x)
    layers = list(
        _infinite_width(mlp.hidden, rows @ rows.T, first_log_std, layout, shift, tolerance)
    )
    log_std = np.array([first_log_std, *(layer.next_log_std for layer in layers)])
    found = Tensors(log_std[-1], {})
    if cause := _obstacle_to_ntk(mlp, log_std):
        ntk, found.missing = False, dict.fromkeys(NTK_TENSORS, cause)

    recursion = _TensorRecursion(layout, shift, ntk)
    recursion.start(mlp.first, rows[:, :-1], first_log_std)
    found.first_kurtosis = float(np.abs(recursion.kurtosis).max())
    integrals = _integrals(layers, layout, ntk, tolerance)
    for layer, (means, error), hidden, dense in zip(
        layers, integrals, mlp.hidden, mlp.dense[1:], strict=True
    ):
        found.error = max(found.error, error)
        recursion.advance(layer, means, hidden.width, dense)
    found.values = recursion.values()
    return found


def output_correlation(
    net: nn.Sequential, x: ArrayLike, *, with_std: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """An MLP's NNGP as standard deviations (or ones) and correlations, which no depth spoils."""
    mlp = checked_mlp(net)
    first, hidden = mlp.first, mlp.hidden
    rows, log_std = _unit_rows(first, x)
    correlation = rows @ rows.T
    for layer in _infinite_width(hidden, correlation, log_std, PairLayout(len(rows)), False, 1e-9):
        log_std, correlation = layer.next_log_std, layer.next_correlation
    return in_range(log_std, 2) if with_std else np.ones(len(rows)), correlation


def _unit_rows(first: nn.Dense, x: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose inner products are the first layer's correlations, and its ln √K."""
    rows = embedded(first, x)
    largest = np.abs(rows).max(1, keepdims=True)  # so that tiny inputs do not underflow
    rows = rows / np.where(largest > 0, largest, 1)
    length = np.linalg.norm(rows, axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        return rows / np.where(length > 0, length, 1), np.log(largest * length)[:, 0]


def _integrals(
    layers: list[_WideLayer], layout: PairLayout, slopes: bool, tolerance: float
) -> Iterator[tuple[np.ndarray, float]]:
    """Each layer's `quartet_means`. With few inputs, a run of layers is integrated as one."""
    quartets, batches = layout.quartets[0], []
    size = max(_INPUTS_AT_ONCE // layout.points, 1) if layout.points <= _FEW_INPUTS else 1
    for _, run in groupby(layers, lambda layer: id(layer.units.phi)):
        same = list(run)
        batches += [same[start : start + size] for start in range(0, len(same), size)]

    def integrate(number: int) -> list[tuple[np.ndarray, float]]:
        batch = batches[number]
        offsets = layout.points * np.arange(len(batch))[:, None, None]
        means, error = quartet_means(
            StandardisedActivation.joined([layer.units for layer in batch]),
            scipy.linalg.block_diag(*(layer.correlation for layer in batch)),
            (quartets + offsets).reshape(-1, 4),
            slopes=slopes,
            tolerance=tolerance,
            most_by_quadrature=layout.most_by_quadrature * len(batch),
        )
        return [(part, error) for part in np.split(means, len(batch))]

    return chain.from_iterable(sampling.run(integrate, len(batches), "Four-point"))


def _obstacle_to_ntk(mlp: Mlp, log_std: np.ndarray) -> str:
    """Why the NTK's tensors have no theory, or nothing."""
    if not all(layer.activation.continuous for layer in mlp.hidden):
        return "an activation jumps"
    if any(layer.parameterization == "standard" for layer in mlp.dense):
        if mlp.rescaled:
            return "in the standard parameterisation a scale is not the same as a change of σw"
        if np.isinf(log_std).any() or not all(layer.sigma_w for layer in mlp.dense):
            return "a signal is exactly zero, while its gradient in the standard parameters is not"
    return ""


def _infinite_width(
    hidden: list[HiddenLayer],
    correlation: np.ndarray,
    log_std: np.ndarray,
    layout: PairLayout,
    shift: bool,
    tolerance: float,
) -> Iterator[_WideLayer]:
    """K⁺ = Cb + Cw⟨φa φb⟩, as standard deviations and correlations."""
    distinct, kinds = distinct_activations(layer.activation for layer in hidden)
    for number, (layer, kind) in enumerate(zip(hidden, kinds, strict=True), 1):
        units = StandardisedActivation(distinct[kind], np.exp(held_log_variance(2 * log_std) / 2))
        log_next, share = next_variance(layer, number, 2 * log_std, units.squares[:, 0])
        log_std, gain = log_next / 2, np.sqrt(share)
        c = correlation[*layout.pairs.T]
        jets = pair_jets(units, layout.pairs, c, curvature=shift, tolerance=tolerance)
        pair_gain, offset = layout.per_pair(gain), _over(layer.sigma_b, log_std)
        value, slope = (jet.take(layout.pair_places).times(pair_gain) for jet in jets)
        following = np.outer(gain, gain) * layout.matrix(jets[0].value) + np.outer(offset, offset)
        following = np.clip(following, -1, 1)
        np.fill_diagonal(following, np.isfinite(log_std))
        yield _WideLayer(units, correlation, pair_gain, value, slope, log_std, following)
        correlation = following


def _over(size: float, log_std: np.ndarray) -> np.ndarray:
    """`size` over each standard deviation; zero where either is."""
    return size * np.exp(-np.where(np.isfinite(log_std) & (size > 0), log_std, np.inf))


def _ntk_rates(dense: nn.Dense, fan_in: int) -> tuple[float, float]:
    """r and b, where the layer's own parameters add r·(K − Cb) + b to the NTK."""
    weight_rate, bias_rate = map(float, dense.ntk_rates(fan_in))
    return weight_rate / (float(dense.sigma_w) ** 2 or 1), bias_rate


def _outer(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x[..., None] * y[:, None]


class _TensorRecursion:
    """The tensors at one Dense layer. B and F have no symmetry, so they are kept unpacked."""

    def __init__(self, layout: PairLayout, shift: bool, ntk: bool) -> None:
        self.layout, self.with_shift, self.with_ntk = layout, shift, ntk
        self.V = np.zeros(layout.shape)
        self.kurtosis = np.zeros(layout.shape)
        """C, the fourth cumulant that non-Gaussian weights give a unit."""
        self.S, self.delta = np.zeros((2, *layout.a.shape))
        if ntk:
            self.A, self.D = np.zeros((2, *layout.shape))
            self.mixed_kurtosis = np.zeros(layout.shape)
            """C′, what those weights add to the covariance of a unit's za zb with its own NTK."""
            size = len(layout.square)
            self.B, self.F = np.zeros((2, len(layout.groups), size, size, size, size))

    def start(self, first: nn.Dense, rows: np.ndarray, log_std: np.ndarray) -> None:
        """The first layer, from its weighted inputs. Only its kind of weights can correct it."""
        layout, fan_in = self.layout, rows.shape[1]
        if first.excess_kurtosis:
            products = rows[layout.a] * rows[layout.b]
            self.kurtosis = first.excess_kurtosis * products @ products.mT
        signal = (rows @ rows.T)[layout.a, layout.b]
        self._add_parameters(first, fan_in, log_std, signal, np.zeros_like(signal))

    def advance(self, layer: _WideLayer, means: np.ndarray, width: int, dense: nn.Dense) -> None:
        """Pass through an activation of this width into the next Dense layer.

            S⁺ = J S + ½ H:(V + C/3)
            V⁺ = Cw²·Cov(φa φb, φc φd)/n + J V Jᵀ
            C⁺ = κ·Cw²⟨φa φb φc φd⟩/n

        κ is the excess kurtosis of one weight. Every right-hand side is read before it changes.
        """
        layout, value, kappa = self.layout, layer.value, dense.excess_kurtosis
        _, places = layout.quartets
        scale = _outer(layer.gain / width, layer.gain)
        four_values = means[places, 0] * scale
        if self.with_shift:
            shift = self.S[:, layout.sources]
            spread = layout.block(self.V) + layout.block(self.kurtosis) / 3
            self.S = value.bias(shift, spread)
        carried = np.zeros_like(value.value)
        if self.with_ntk:
            theta, (rate, _) = self.theta, _ntk_rates(dense, width)
            sources = _FourFactors(
                values=four_values,
                mixed=means[places, layout.second_pair_slopes] * scale * theta[:, None],
                slopes=means[places, -1] * scale * _outer(theta, theta),
            )
            omega = value.times(np.full_like(theta, rate)).plus(layer.slope.times(theta))
            self._advance_delta(layer.slope, omega.bias(shift, spread))
            self._advance_a_and_d(layer, omega, sources, rate, width)
            self._advance_b_and_f(layer, sources)
            self.mixed_kurtosis, carried = kappa * sources.mixed, layer.slope.value * theta
        self.V = layout.both(value.gradient, self.V, value.gradient)
        self.V += four_values - _outer(value.value / width, value.value)
        if kappa or self.kurtosis.any():
            self.kurtosis = kappa * four_values
        self._add_parameters(dense, width, layer.next_log_std, value.value, carried)

    def _advance_delta(self, slope: Jet, through_kernel: np.ndarray) -> None:
        """Δ⁺ = T∘Δ + R S + ½ (∂²⟨Ω⟩/∂K²):(V + C/3) + Σef (∂Tab/∂Kef)·(D + 2F + C′)[ef,ab].

        `through_kernel` holds the two middle terms. The last arises because a unit's own NTK is
        correlated with the slope at that unit.
        """
        layout = self.layout
        first, second = layout.local.T
        twice_f = (self.F + self.F.swapaxes(1, 2))[:, first, second][..., first, second]
        linked = (self.D + twice_f + self.mixed_kurtosis)[:, layout.sources, layout.sources[:, :1]]
        self.delta = slope.value * self.delta + through_kernel + (slope.gradient * linked).sum(-1)

    def _advance_a_and_d(
        self, layer: _WideLayer, omega: Jet, sources: _FourFactors, rate: float, width: int
    ) -> None:
        """The covariances of the NTK's diagonal, with itself and with G.

        A⁺ = Cov(Ωab, Ωcd)/n + R V Rᵀ + Tcd·(R D)[ab,cd] + Tab·(R D)[cd,ab] + Tab·Tcd·A
        D⁺ = Cov(Cw φa φb, Ωcd)/n + J V Rᵀ + Tcd·(J D)[ab,cd]
        """
        layout, value = self.layout, layer.value
        J, R, T = value.gradient, omega.gradient, layer.slope.value
        values, mixed = rate * sources.values, sources.mixed

        through_d = layout.left(R, self.D) * T[:, None]
        self.A = _outer(T, T) * self.A + through_d + through_d.mT
        self.A += layout.both(R, self.V, R)
        self.A += rate * (values + mixed + mixed.mT) + sources.slopes
        self.A -= _outer(omega.value / width, omega.value)

        self.D = layout.left(J, self.D) * T[:, None]
        self.D += layout.both(J, self.V, R)
        self.D += values + mixed - _outer(value.value / width, omega.value)

    def _advance_b_and_f(self, layer: _WideLayer, sources: _FourFactors) -> None:
        """The moments of the NTK between two different units.

            B⁺ = Cw²·Θab·Θcd⟨φ′a φ′b φ′c φ′d⟩/n + Tac·Tbd·B
            F⁺ = Cw²·Θcd⟨φa φb φ′c φ′d⟩/n + Σef M[ac,e]·M[bd,f]·F[ef,cd]

        M[ac,e] = Cw⟨∂e(φa φ′c)⟩ is Tac at e = a, plus Nac = Cw⟨φa φ″c⟩ at e = c.
        """
        layout = self.layout
        T = layer.slope.value[:, layout.square]
        # Nac = 2·∂K⁺ac/∂Kcc, which is the last derivative of the sorted pair unless c comes first.
        index = np.arange(len(layout.square))
        N = 2 * layer.value.gradient[:, layout.square, np.where(index[:, None] > index, 1, 2)]
        ac, bd = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]

        self.B *= T[ac] * T[bd]
        self.B += layout.unpack(sources.slopes)

        self.F = T[ac] * self.F + N[ac] * np.einsum("gcbcd->gbcd", self.F)[:, None]  # over e
        self.F = T[bd] * self.F + N[bd] * np.einsum("gadcd->gacd", self.F)[:, :, None]  # over f
        self.F += layout.unpack(sources.mixed)

    def _add_parameters(
        self,
        dense: nn.Dense,
        fan_in: int,
        log_std: np.ndarray,
        signal: np.ndarray,
        carried: np.ndarray,
    ) -> None:
        """K = signal + Cb and Θ = r·signal + carried + b, where carried is T∘Θ of the layer before.

        With m = max(fan_in, fan_out), orthogonal weights take signal⊗signal/m from V,
        carried_ab·carried_cd/m from B, and signal_ab·carried_cd/m from F.
        """
        layout = self.layout
        self.kernel = signal + layout.per_pair(_over(float(dense.sigma_b), log_std))
        if self.with_ntk:
            weight_rate, bias_rate = _ntk_rates(dense, fan_in)
            self.theta = weight_rate * signal + carried
            self.theta += layout.per_pair(_over(bias_rate**0.5, log_std))
        if dense.weights == "orthogonal":
            size = max(fan_in, dense.width)
            matrix = np.zeros((layout.points,) * 2)
            matrix[layout.a, layout.b] = matrix[layout.b, layout.a] = signal
            self.V -= layout.crossed(matrix, matrix) / size
            if self.with_ntk:
                self.B -= layout.unpack(_outer(carried, carried)) / size
                self.F -= layout.unpack(_outer(signal, carried)) / size

    def values(self) -> dict[str, np.ndarray]:
        """The tensors, by their names in `Corrections`."""
        found = {"kernel": self.kernel, "V": self.V, "kurtosis": self.kurtosis}
        if self.with_shift:
            found["kernel_shift"] = self.S
        if self.with_ntk:
            tensors = self.theta, self.delta, self.A, self.B, self.D, self.F
            found |= zip(NTK_TENSORS, tensors, strict=True)
        return found
