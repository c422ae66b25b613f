"""How any architecture approaches its Gaussian limit, measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, _seeds, nn, sampling
from nnft._display import Brief
from nnft._files import PathLike
from nnft.errors import InputError, NumericalError
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate
from nnft.theory._probes import readout_kernels
from nnft.theory._studies.arguments import whole_numbers

Builder = Callable[[list[int]], nn.Sequential]
"""Makes a network from its hidden widths, as `nn.mlp` does."""


@dataclass(frozen=True, repr=False)
class GaussianLimit(Brief):
    """Rₘ = κₘ/κ₂^(m/2) of the output at one input, and its laws."""

    widths: np.ndarray
    couplings: Estimate
    """R₄ and R₆ at each width, shape (widths, 2)."""
    depths: np.ndarray
    by_depth: Estimate
    """R₄ at each depth, at the largest width."""

    @property
    def alpha4(self) -> Estimate:
        """R₄ falls as width^(−α₄). The fit allows for a correction of relative order 1/width."""
        return self._alpha(self.couplings[:, 0])

    @property
    def alpha6(self) -> Estimate:
        """The same for R₆."""
        return self._alpha(self.couplings[:, 1])

    @property
    def amplitude(self) -> Estimate:
        """width·R₄, extrapolated to infinite width."""
        return _fit([1 / self.widths], self.couplings[:, 0] * self.widths)[0]

    @property
    def depth_exponent(self) -> Estimate:
        """The slope of ln R₄ against ln depth: 1 if each layer adds as much, 0 if none does."""
        return _fit([np.log(self.depths)], _log(self.by_depth))[1]

    def _alpha(self, coupling: Estimate) -> Estimate:
        return -_fit([np.log(self.widths), 1 / self.widths], _log(coupling))[1]


def _log(values: Estimate) -> Estimate:
    return sampling.derive(lambda v: np.log(np.abs(v)), values)


def _fit(columns: list[np.ndarray], y: Estimate) -> Estimate:
    """Weighted least squares. The constant comes first."""
    weights = 1 / y.error if np.isfinite(y.error).all() else np.ones(len(y))
    solver = (
        np.linalg.pinv(np.column_stack([np.ones(len(y)), *columns]) * weights[:, None]) * weights
    )
    return sampling.derive(lambda values: solver @ values, y)


@sampling.long_job()
def gaussian_limit(
    build: Builder,
    x: ArrayLike,
    *,
    widths: Sequence[int] = (32, 64, 128, 256),
    depths: Sequence[int] = (2, 4, 8),
    samples: int = 20_000,
    seed: int = 0,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> GaussianLimit:
    """Measure how an architecture's output becomes Gaussian with width, and less so with depth.

    Each width is measured at the least depth, and each depth at the largest width.

    Args:
        build: Makes a network from a list of hidden widths, as `nn.mlp` does.
        x: Inputs, of which the first is used.
        widths: Three or more widths.
        depths: Two or more depths.
        samples: How many networks to draw at each size.
        seed: Equal seeds give equal draws.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file that keeps the draws. More `samples` extend it.
    """
    x, seed = _checks.inputs("x", x)[:1], _checks.seed(seed)
    _checks.function("build", build)
    across, deeper = whole_numbers("widths", widths), whole_numbers("depths", depths, 10_000)
    if len(across) < 3 or len(deeper) < 2:
        raise InputError("The fits need three different `widths` and two different `depths`.")
    sizes = [(width, deeper[0]) for width in across] + [(across[-1], depth) for depth in deeper[1:]]
    found = []
    for number, (width, depth) in enumerate(sizes):
        net = build([int(width)] * depth)
        draws = readout_kernels(net, x, samples, _seeds.offset(seed, number))
        if np.ptp(draws) <= 1e-9 * draws.max():
            raise NumericalError(
                f"At width {width} every network has the same variance at this input, as after a "
                "final norm, so the output there is exactly Gaussian and has no exponents. Put a "
                "Dense layer and an activation between the norm and the read-out."
            )
        orders = [sampling.cumulants(draws, m, conditional=True, normalize=True) for m in (4, 6)]
        found.append(sampling.derive(lambda *values: np.array([v.item() for v in values]), *orders))
    table = sampling.stack(found)
    return GaussianLimit(across, table[: len(across)], deeper, table[len(across) - 1 :, 0])
