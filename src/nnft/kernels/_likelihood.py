"""The marginal likelihood as a function that JAX can differentiate."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from nnft import _checks, nn
from nnft.errors import InputError


def log_marginal_likelihood(
    net: nn.Sequential | ArrayLike,
    x: Any,
    y: ArrayLike,
    *,
    noise: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
    kind: str = "nngp",
) -> Array:
    """ln p(y | x) under the network's Gaussian process, as a pure function for jit and grad.

    `net` may be a kernel matrix, with `x=None`. The other arguments are those of `Predictor`, whose
    method of this name checks its input. Here a singular kernel gives −∞.
    """
    kind = _checks.choice("kind", kind, ("nngp", "ntk"))
    matrix = getattr(net.kernel(x), kind) if isinstance(net, nn.Sequential) else jnp.asarray(net)
    y = jnp.asarray(y, matrix.dtype)
    if y.ndim not in (1, 2) or matrix.shape != (len(y), len(y)):
        raise InputError(f"The kernel has shape {matrix.shape}, but `y` has shape {y.shape}.")
    added = jnp.broadcast_to(noise + ridge * jnp.diagonal(matrix).mean(), len(y))
    factor = jnp.linalg.cholesky(matrix + jnp.diag(added))
    white = solve_triangular(factor, y.reshape(len(y), -1), lower=True)
    pivots = jnp.diagonal(factor)
    value = -(white**2).sum() / 2 - white.shape[1] * jnp.log(math.sqrt(2 * math.pi) * pivots).sum()
    regular = pivots**2 > 8 * jnp.finfo(matrix.dtype).eps * jnp.diagonal(matrix)
    return jnp.where(regular.all(), value, -jnp.inf)
