"""A check of a learner's series against its own predictions beside the base labels.

If the first wrong coefficient is c_m, and it is off by δ, then as t → 0

    R(t) = f(base + t·v) − Σ c_n tⁿ → δ·tᵐ,

so R/tᵐ levels off as t shrinks. At a kink it levels off at another δ on each side.
"""

import numpy as np
from jaxtyping import Float

_RUNGS = 3.9 ** -np.arange(1, 13)  # at powers of two, rounding would drop whole terms
_SIDES = np.array([1.0, -1.0])[:, None]
_SAME_LEVEL = 0.25  # between rungs, a wrong m would change R/tᵐ fourfold
_SMALLEST_ERROR = 1e-3  # of the coefficient
_ROUNDING, _FLOAT32_ROUNDING = 1e-11, 1e-6  # of the predictions


def ladder(
    base: Float[np.ndarray, " N"], direction: Float[np.ndarray, " N"]
) -> Float[np.ndarray, "sides rungs"]:
    """The values of t at which to predict: they move the labels by ¼ to 1e-7 of their size."""
    largest = np.abs(direction).max() or 1
    return _SIDES * _RUNGS * (np.abs(base).max() or min(largest, 1)) / largest


def first_wrong_order(
    terms: Float[np.ndarray, "order+1 M"],
    t: Float[np.ndarray, "sides rungs"],
    predictions: Float[np.ndarray, "sides rungs M"],
) -> int | None:
    """The order at which the series is shown wrong: 0 if the learner jumps, and None if at none."""
    with np.errstate(all="ignore"):
        powers = t[..., None] ** np.arange(len(terms))
        residual = predictions - powers @ terms
        unmoved = (predictions == terms[0]).all(-1)  # as it is where a model computes in float32
        size = np.abs(predictions).max(initial=0, where=np.isfinite(predictions))
        for order, term in enumerate(terms):
            noise = np.where(unmoved | (order == 0), _FLOAT32_ROUNDING, _ROUNDING) * size
            scale = powers[..., order]
            up, down = map(_level, residual / scale[..., None], noise / np.abs(scale))
            is_kink = order > 0 and _size(up - down) > _SAME_LEVEL * _size(up)
            if not is_kink and max(_size(up), _size(down)) > _SMALLEST_ERROR * _size(term):
                return order
    return None


def _level(
    ratios: Float[np.ndarray, "rungs M"], noise: Float[np.ndarray, " rungs"]
) -> Float[np.ndarray, " M"]:
    """The value that R/tᵐ keeps over three rungs, or zero if there is none.

    It does not count if it fades on a lower rung: then a kink or jump is near, but not at the base.
    """
    sizes = _size(ratios)
    steady = (_size(np.diff(ratios, axis=0)) <= _SAME_LEVEL * sizes[1:]) & (sizes > noise)[1:]
    for rung in 2 + np.flatnonzero(steady[:-1] & steady[1:])[::-1]:
        if not (sizes[rung:] + noise[rung:] < sizes[rung] / 2).any():
            return ratios[rung]
    return np.zeros(ratios.shape[1])


def _size(outputs: np.ndarray) -> np.ndarray:
    return np.abs(outputs).max(-1)
