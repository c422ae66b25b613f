"""What gradient descent would do at infinite width, to set beside a trained ensemble."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnft import kernels, nn
from nnft._checks import Memory
from nnft.errors import NoTheoryError, NumericalError, TooLargeError
from nnft.theory._descent import PROBES, RECORDED, Data, Descent
from nnft.theory._trained import KernelLimit


def kernel_limit(
    descent: Descent, data: Data, steps: np.ndarray, memory: Memory
) -> tuple[KernelLimit | None, str]:
    """The prediction, if there is one, and any note on it.

    Steps are taken one by one, since at the usual rates the first few differ from gradient flow.
    """
    if (rule := _heavy_ball(descent.optimizer)) is None:
        return None, "The kernel limit is known for gradient descent and momentum only."
    count, rate, momentum = len(data.x), rule[0] * float(descent.rate), rule[1]
    try:
        both = nn.Inputs.joined(*nn.matched(data.x, data.x_test))
        whole = kernels.kernel(descent.net, both, memory=memory)
    except (NoTheoryError, NumericalError, TooLargeError) as error:
        return None, f"There is no kernel limit to compare with. {error}"
    prior, ntk = whole.nngp / descent.width(data.x.shape[1:]), whole.ntk[:, :count]
    values, vectors = kernels.Predictor("precomputed", ntk[:count], data.y).solver("ntk").spectrum
    # One step multiplies each eigenmode's residual and velocity by this matrix.
    step = np.array([[1, -rate * momentum], [0, momentum]]) + np.multiply.outer(
        values / count, np.array([[-rate, 0], [1, 0]])
    )
    if np.abs(np.linalg.eigvals(step)).max(initial=0) > 1 + 1e-12:
        return None, "In the kernel limit this learning rate diverges."

    targets, reach, rows = np.vstack([data.y, data.y_test]), ntk @ vectors / values, []
    probes, recorded = (slice(count, count + n) for n in (PROBES, RECORDED))
    for time in steps:
        weights = reach * (1 - np.linalg.matrix_power(step, time)[:, 0, 0]) @ vectors.T
        mean, moved = weights @ data.y, weights @ prior[:count, :count] / 2 - prior[:, :count]
        variance = np.diagonal(prior) + 2 * np.vecdot(weights, moved)
        change = weights[probes] @ moved[probes].T
        errors = ((mean - targets) ** 2).mean(1) + variance
        summary = variance[recorded].mean(), errors[:count].mean(), errors[count:].mean()
        rows.append((mean[probes], prior[probes, probes] + change + change.T, *summary))
    note = "The kernel limit is that of full batches." if descent.batch_size else ""
    return KernelLimit(*map(np.array, zip(*rows, strict=True))), note


def _heavy_ball(optimizer: Any) -> tuple[float, float] | None:
    """The rate and momentum, if the optimiser answers a few gradients as optax.sgd would."""
    if optimizer is None:
        return 1.0, 0.0
    gradients, changes = np.array([[1e-3, 1e4], [-7.0, 0.5], [2.0, 3.0]]), []
    with jax.enable_x64():
        params = jnp.array([3.0, -2.0])
        try:
            state = optimizer.init(params)
            if any(leaf.shape != params.shape for leaf in jax.tree.leaves(state)):
                return None  # it counts steps, as a schedule does
            for gradient in gradients:
                change, state = optimizer.update(jnp.asarray(gradient), state, params)
                changes.append(-np.asarray(change))
        except (TypeError, ValueError):  # it needs a loss, or the network's own tree of parameters
            return None
    rate = changes[0][1] / gradients[0, 1]
    momentum = (changes[1][1] - rate * gradients[1, 1]) / (changes[0][1] or 1)
    expected = rate * gradients + momentum * np.array([0 * changes[0], *changes[:-1]])
    return (rate, momentum) if np.allclose(changes, expected, atol=0) else None
