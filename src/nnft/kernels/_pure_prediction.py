"""The marginal likelihood as a function that JAX can differentiate."""

import math
from typing import Any, cast

import jax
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
    method of this name refuses a singular kernel. Here that gives −∞.
    """
    kind = _checks.choice("kind", kind, ("nngp", "ntk"))
    given = not isinstance(net, nn.Sequential)
    matrix = _checked("net", net) if given else getattr(cast(Any, net).kernel(x), kind)
    y, noise, ridge = _checked("y", y), _checked("noise", noise, 0), _checked("ridge", ridge, 0)
    y = y.astype(matrix.dtype)
    if noise.shape not in ((), y.shape[:1]) or ridge.shape:
        raise InputError("`ridge` must be a number, and `noise` one or one for each input.")
    if y.ndim not in (1, 2) or matrix.shape != (len(y), len(y)):
        raise InputError(f"The kernel has shape {matrix.shape}, but `y` has shape {y.shape}.")
    added = jnp.broadcast_to(noise + ridge * jnp.diagonal(matrix).mean(), len(y)).astype(y.dtype)
    factor = jnp.linalg.cholesky(matrix + jnp.diag(added))
    white = solve_triangular(factor, y.reshape(len(y), -1), lower=True)
    pivots = jnp.diagonal(factor)
    value = -(white**2).sum() / 2 - white.shape[1] * jnp.log(math.sqrt(2 * math.pi) * pivots).sum()
    regular = pivots**2 > 8 * jnp.finfo(matrix.dtype).eps * jnp.diagonal(matrix)
    return jnp.where(regular.all(), value, -jnp.inf)


def _checked(name: str, value: Any, low: float = -math.inf) -> Array:
    """Values being traced cannot be looked at. JAX arrays keep their precision."""
    if not any(map(_checks.is_traced, jax.tree.leaves(value))):
        checked = _checks.array(name, value, low)
        value = value if getattr(value, "dtype", None) == jnp.float32 else checked
    return jnp.asarray(value)
