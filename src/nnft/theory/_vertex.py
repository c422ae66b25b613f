"""V[ab,cd] = Cov(Gab, Gcd) to leading order in 1/width, by the recursion V⁺ = Σ/n + J V Jᵀ.

Everything is divided by the standard deviations at its indices, so that no depth overflows it.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, activations, nn, sampling
from nnft._checks import DEFAULT_MEMORY, Entries, Memory
from nnft.algebra import packed_entries, packed_layout, packed_size, pairings, unique_rows
from nnft.theory._flow import flow_from, in_range
from nnft.theory._quartets import quartet_means, sobol_noise
from nnft.theory._stages import Stage, embedded, stages

MOST_POINTS_BY_QUADRATURE = 8


class _Layer(NamedTuple):
    """What one hidden layer does at infinite width. Matrices are over the inputs."""

    std: np.ndarray
    correlation: np.ndarray
    rms: np.ndarray
    """√⟨φ²⟩, or 1 where that is zero."""
    overlap: np.ndarray
    """⟨φaφb⟩ over the two `rms`."""
    gain: np.ndarray
    """σw·rms over the next standard deviation."""
    jacobian: np.ndarray
    """[a, b] holds the derivatives of the next Gab by Gab, Gaa and Gbb."""


def vertex(
    net: nn.Sequential,
    x: ArrayLike,
    *,
    at: Entries | None = None,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
) -> np.ndarray:
    """V at the output: [a, b, c, d] is Cov(Gab, Gcd). With one hidden layer it is exact.

    The integrals are good to about 1e-6 of the largest entry with `at` or up to eight inputs, and
    to about 2e-3 for the whole tensor at more. `normalize` divides by √(Kaa Kbb Kcc Kdd).
    """
    first, hidden = stages(net)
    rows = embedded(first, x)
    if at is None:
        size = 24 * len(rows) ** 4 + 120 * packed_size(len(rows), 2) ** 2
        _checks.tensor_fits(4, len(rows), size, memory)
        pairs = packed_entries(len(rows), 2)[None]
        layout = packed_layout(len(rows), 2)
        sources = np.column_stack([np.arange(pairs.shape[1]), np.diagonal(layout)[pairs[0]]])
        blocks, log_std, _ = _recurse(hidden, rows, pairs[0], pairs, pairs, sources)
        result = blocks[0][layout[:, :, None, None], layout]
        indices = np.ix_(*[range(len(rows))] * 4)
    else:
        entries = _checks.entries(at, 4, len(rows))
        used, places = np.unique(entries, return_inverse=True)
        entries = places.reshape(entries.shape)
        size = 48 * len(used) ** 2 * (len(hidden) + 1)
        _checks.within_budget(f"Following {len(used):,} inputs", size, memory, "Shorten `at`")
        result, log_std, _ = _chosen(hidden, rows[used], entries)
        indices = tuple(entries.T)
    if not normalize:
        std = in_range(log_std, 4)
        for index in indices:
            result *= std[index]
    return result


def four_point(
    net: nn.Sequential,
    x: ArrayLike,
    *,
    at: Entries | None = None,
    normalize: bool = False,
    memory: Memory = DEFAULT_MEMORY,
) -> np.ndarray:
    """The connected four-point function, V[ab,cd] + V[ac,bd] + V[ad,bc]. See `vertex`."""
    channels = np.array(pairings(4)).reshape(-1, 4)
    if at is None:
        whole = vertex(net, x, normalize=normalize, memory=memory)
        return reduce(np.add, (whole.transpose(np.argsort(channel)) for channel in channels))
    entries = _checks.entries(at, 4, len(_checks.inputs("x", x)))[:, channels].reshape(-1, 4)
    chosen = vertex(net, x, at=entries.tolist(), normalize=normalize, memory=memory)
    return chosen.reshape(-1, len(channels)).sum(1)


def kernel_and_vertex(
    net: nn.Sequential, x: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """K and V[entries] from one pass."""
    first, hidden = stages(net)
    chosen, log_std, correlation = _chosen(hidden, embedded(first, x), entries, every_pair=True)
    std = in_range(log_std, 4)
    return correlation * np.outer(std, std), chosen * std[entries].prod(1)


def _chosen(
    hidden: list[Stage], rows: np.ndarray, entries: np.ndarray, every_pair: bool = False
) -> tuple[np.ndarray, ...]:
    """The pairs ab, aa and bb feed only each other, so each entry needs one 3 × 3 block."""
    closed = np.array([[0, 1], [0, 0], [1, 1]])
    sources = np.array([[0, 1, 2], [1, 1, 1], [2, 2, 2]])
    met = np.sort(entries[:, np.transpose(np.triu_indices(4))], axis=-1).reshape(-1, 2)
    pairs = packed_entries(len(rows), 2) if every_pair else unique_rows(met)[0]
    left, right = entries[:, closed], entries[:, 2 + closed]
    blocks, *output = _recurse(hidden, rows, pairs, left, right, sources)
    return blocks[:, 0, 0], *output


def _recurse(
    hidden: list[Stage],
    rows: np.ndarray,
    pairs: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    sources: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Blocks of V between the pairs `left` and `right`, then the output's ln std and correlation.

    `pairs` lists every two inputs that share a block. `left` and `right` have shape (blocks, n, 2).
    Row i of `sources` says where the pairs ab, aa and bb that feed pair i stand in a block.
    """
    log_std = flow_from((rows**2).sum(1), hidden).log_variance / 2
    layers, correlation = _infinite_width(hidden, rows, log_std, pairs)
    (a, b), (c, d) = np.moveaxis(left[:, :, None], -1, 0), np.moveaxis(right[:, None], -1, 0)
    by_sobol = len(left) == 1 and left.shape[1] > packed_size(MOST_POINTS_BY_QUADRATURE, 2)
    quartets = np.sort(np.stack(np.broadcast_arrays(a, b, c, d), -1), -1)
    integrated = np.ones(quartets.shape[:-1], bool)
    if by_sobol:
        integrated = np.count_nonzero(np.diff(quartets), axis=-1) <= 1
    quartets, places = unique_rows(quartets[integrated])

    def noise(number: int) -> np.ndarray:
        layer, stage = layers[number], hidden[number]
        gaussian = stage.activation, layer.std, layer.correlation, layer.rms
        covariance = (
            sobol_noise(*gaussian, number)[None] if by_sobol else np.empty(integrated.shape)
        )
        disconnected = (layer.overlap[a, b] * layer.overlap[c, d])[integrated]
        covariance[integrated] = quartet_means(*gaussian, quartets)[places] - disconnected
        gain = np.outer(layer.gain, layer.gain)
        return covariance * gain[a, b] * gain[c, d] / stage.width

    blocks: Any = np.zeros(integrated.shape)
    for layer, added in zip(layers, sampling.run(noise, len(layers), "Four-point"), strict=True):
        blocks = sum(layer.jacobian[a, b, k] * blocks[:, sources[:, k]] for k in range(3))
        blocks = sum(layer.jacobian[c, d, k] * blocks[:, :, sources[:, k]] for k in range(3))
        blocks += added
    return blocks, log_std[-1], correlation


def _infinite_width(
    hidden: list[Stage], rows: np.ndarray, log_std: np.ndarray, pairs: np.ndarray
) -> tuple[list[_Layer], np.ndarray]:
    """Each hidden layer's kernel map and its derivatives, at the pairs that the blocks need."""
    a, b = pairs.T
    units = rows / np.where(np.isfinite(log_std[0]), np.exp(log_std[0]), 1)[:, None]
    correlation, layers = units @ units.T, []
    for stage, log_now, log_next in zip(hidden, log_std, log_std[1:], strict=False):
        std = np.where(np.isfinite(log_now), np.exp(np.clip(log_now, -50, 50)), 0)
        c = correlation[a, b]
        value, by_c, by_a, by_b = activations.pair_means(stage.activation, std[a], std[b], c)
        rms = np.sqrt(value[a == b])
        rms = np.where(rms > 0, rms, 1)
        offset = stage.sigma_b * np.exp(-log_next) if stage.sigma_b else np.zeros_like(std)
        # The signal's share of the next variance, free of cancellation when the bias is large.
        direct = stage.sigma_w * rms * offset / (stage.sigma_b or 1)
        gain = np.where(offset < 0.5, np.sqrt(np.abs(1 - offset**2)), direct)
        gain[np.isinf(log_next)] = 0

        overlap, jacobian = np.zeros_like(correlation), np.zeros((*correlation.shape, 3))
        overlap[a, b] = overlap[b, a] = value / (rms[a] * rms[b])
        slopes = np.column_stack([by_c, (by_a - c * by_c) / 2, (by_b - c * by_c) / 2])
        jacobian[a, b] = slopes * ((gain / rms)[a] * (gain / rms)[b])[:, None]
        jacobian[b, a] = jacobian[a, b][:, [0, 2, 1]]
        layers.append(_Layer(std, correlation, rms, overlap, gain, jacobian))
        correlation = np.outer(gain, gain) * overlap + np.outer(offset, offset)
        np.fill_diagonal(correlation, np.isfinite(log_next))
    return layers, correlation
