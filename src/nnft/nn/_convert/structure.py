"""Signs that an array of weights is no independent draw, so that its size does not describe it."""

import math

import numpy as np

_ERRORS, _HARMLESS_SPREAD = 8, 0.05
_FEWEST_IN_SLICE, _FEWEST_ROWS, _FEWEST_FOR_KURTOSIS = 4, 8, 1000
_LARGEST_KURTOSIS, _CENTRED = 8, 0.01
_IN_BAND, _FEWEST_VALUES = 2000, 20


def structure_in(weights: np.ndarray) -> str | None:
    """What sets these weights apart from a draw, if anything. Their last axis is what they read."""
    rows = weights.reshape(-1, weights.shape[-1])
    if np.count_nonzero(zero := ~rows.any(1)) == 1:  # the padding of an embedding
        weights = rows = rows[~zero]
    if not (mean_square := np.einsum("ij,ij", rows, rows, dtype=float) / max(rows.size, 1)):
        return None
    squares = np.square(weights / np.float32(math.sqrt(mean_square)))
    if any(_uneven(squares, axis) for axis in range(weights.ndim)):
        return "some of its rows, columns or taps are larger than others"
    if rows.size >= _FEWEST_FOR_KURTOSIS and np.square(squares).mean() > _LARGEST_KURTOSIS:
        return "it is sparse, or has heavy tails"
    # A row of n independent entries has a sum of mean square n.
    sums = np.square(rows.sum(1, dtype=float)).mean() / (mean_square * rows.shape[1])
    if len(rows) >= _FEWEST_ROWS and sums < _CENTRED:
        return "its rows sum to zero"
    _, counts = np.unique(typical_sizes(weights), return_counts=True)
    if len(counts) >= _FEWEST_VALUES and (counts % 2 == 0).mean() > 0.9:
        return "its entries come in pairs, as in a mirrored or symmetric matrix"
    return None


def _uneven(squares: np.ndarray, axis: int) -> bool:
    """The mean square of n Gaussian entries has a relative variance of 2/n."""
    slices, each = squares.shape[axis], squares.size / squares.shape[axis]
    means = squares.mean(tuple(other for other in range(squares.ndim) if other != axis), float)
    expected = 2 / each * (1 + _ERRORS * math.sqrt((2 + 12 / each) / slices))
    return each >= _FEWEST_IN_SLICE and means.var() > expected + _HARMLESS_SPREAD


def typical_sizes(weights: np.ndarray) -> np.ndarray:
    """Some thousand sizes just above the mean one, sorted, so that no order matters."""
    sizes = np.abs(weights).ravel("K")
    low = float(f"{sizes.mean(dtype=float):.2g}")
    return np.sort(sizes[(sizes >= low) & (sizes <= low * (1 + 2 * _IN_BAND / sizes.size))])
