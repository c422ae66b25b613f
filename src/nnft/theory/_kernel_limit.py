"""What gradient descent would do at infinite width, to set beside a trained ensemble."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnft import kernels
from nnft._checks import Memory
from nnft.errors import NoTheoryError, NumericalError, TooLargeError
from nnft.theory._descent import Data, Descent
from nnft.theory._trained import Prediction


def plain_rate(optimizer: Any) -> float:
    """η if the optimiser only ever multiplies gradients by −η, as optax.sgd(η) does; else NaN."""
    if optimizer is None:
        return 1.0
    with jax.enable_x64():
        params, gradients = jnp.array([3.0, -2.0]), np.array([[1e-3, 1e4], [-7.0, 0.5]])
        if jax.tree.leaves(state := optimizer.init(params)):  # a memory, or a schedule's count
            return math.nan
        rates = [-np.asarray(optimizer.update(g, state, params)[0]) / g for g in gradients]
    return float(rates[0][0]) if np.allclose(rates, rates[0][0], atol=0) else math.nan


def kernel_limit(
    descent: Descent, data: Data, steps: np.ndarray, rate: float, memory: Memory
) -> tuple[Prediction | None, str]:
    """The prediction, if there is one, and any note on it."""
    if math.isnan(rate):
        return None, "The kernel limit is known for plain gradient descent only."
    try:
        nngp, ntk = kernels.kernel(descent.net, data.x.joined(data.x_test), memory=memory)
    except (NoTheoryError, NumericalError, TooLargeError) as error:
        return None, f"There is no kernel limit to compare with. {error}"
    nngp, count = nngp / descent.width(data.x.shape[1:]), len(data.x)
    targets, rows = np.vstack([data.y, data.y_test]), []
    probes, recorded = (slice(count, count + n) for n in (descent.probes, descent.recorded))
    for mean, covariance in _evolve(nngp, ntk, data.y, rate, steps):
        variance = np.diagonal(covariance)
        errors = ((mean - targets) ** 2).mean(1) + variance
        summary = variance[recorded].mean(), errors[:count].mean(), errors[count:].mean()
        rows.append((mean[probes], covariance[probes, probes], *summary))
    if not np.isfinite(rows[-1][-1]):
        return None, "In the kernel limit this learning rate diverges."
    note = "The kernel limit is that of full batches." if descent.batch_size else ""
    return Prediction(*map(np.array, zip(*rows, strict=True))), note


def _evolve(nngp, ntk, y, rate, steps):
    n = len(y)
    lam, vec = np.linalg.eigh(ntk[:n, :n])
    lam = np.maximum(lam, 1e-12)
    for t in steps:
        a = ntk[:, :n] @ (vec * (1 - (1 - rate * lam / n) ** t) / lam) @ vec.T
        b = np.eye(len(ntk))
        b[:, :n] -= a
        yield a @ y, b @ nngp @ b.T
