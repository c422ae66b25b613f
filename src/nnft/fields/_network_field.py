"""A field theory of the user's own: an architecture and a density of its parameters."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from nnft import _checks, sampling
from nnft.errors import InputError
from nnft.fields import _arguments as arguments
from nnft.fields._network import Narrowable
from nnft.fields._shapes import Points, Values
from nnft.jobs.devices import full_precision
from nnft.jobs.edits import notice_edits
from nnft.sampling._ensemble import Cost

Architecture = Callable[[PyTree[Array], Float[Array, " dim"]], Float[Array, "*outputs"]]
"""From one copy's parameters and one point to its value there."""
ParameterSampler = Callable[[PRNGKeyArray], PyTree[Array]]
LogDensity = Callable[[PyTree[Array]], Float[Array, ""]]


class NetworkField(Narrowable):
    """φ(x) = N^(−1/2) Σᵢ apply(θᵢ, x), with N independent copies θᵢ = init(keyᵢ).

    Args:
        apply: A JAX function of the parameters and one point, of shape (dim,). It returns a real
            number, or a vector of components.
        init: A JAX function from a key to the parameters, which may be any pytree of arrays.
        dim: The dimension of space.
        width: The number of copies N. Leave it at 1 if `apply` is the whole network.
        log_density: The logarithm of the density of `init`, up to a constant. Only Hybrid Monte
            Carlo needs it.

    Examples:
        Neurons θ·x with standard normal θ have the kernel x·y:

        >>> import jax
        >>> import nnft
        >>> field = nnft.fields.NetworkField(
        ...     lambda theta, x: theta @ x, lambda key: jax.random.normal(key, (2,)), dim=2, width=4
        ... )
        >>> found = nnft.measure(field, [[1.0, 0.0], [1.0, 1.0]], order=2, samples=100_000)
        >>> print(found.value.round(1)[1])
        [1. 2.]
    """

    architecture: Architecture
    sampler: ParameterSampler
    density: LogDensity | None
    components: int = eqx.field(static=True)
    parameters_per_copy: int = eqx.field(static=True, metadata={"stored_as": "numbers"})

    def __init__(
        self,
        apply: Architecture,
        init: ParameterSampler,
        dim: int,
        width: int = 1,
        *,
        log_density: LogDensity | None = None,
    ) -> None:
        notice_edits(apply, init, log_density)
        apply, init, log_density = _checks.frozen("apply", (apply, init, log_density))
        self.architecture = _checks.function("apply", apply)
        self.sampler = _checks.function("init", init)
        self.density = None if log_density is None else _checks.function("log_density", log_density)
        self.dim, self.width = arguments.dimension(dim, 1, 10**6), arguments.width(width)
        with full_precision():
            params = jax.eval_shape(lambda: init(jax.random.key(0)))
            point = jax.ShapeDtypeStruct((self.dim,), float)
            # A cached trace of `apply` itself would pin its NumPy constants to float64.
            value = jax.eval_shape(lambda *given: apply(*given), params, point)
        if getattr(value, "ndim", 2) > 1 or value.dtype.kind != "f" or not value.size:
            raise InputError(
                f"`apply` must return a real number or vector for one point, but gave {value}."
            )
        self.components = value.size
        self.parameters_per_copy = sum(leaf.size for leaf in jax.tree.leaves(params))

    @property
    def outputs(self) -> int:
        return self.components

    def prepared(self, x: np.ndarray) -> tuple[sampling.Ensemble, np.ndarray]:
        point, neuron = self.checked(x)[:1], self.narrowed(1)
        with full_precision():
            program = jax.make_jaxpr(lambda: neuron.draw(jax.random.key(0), jnp.asarray(point)))()
        _checks.concrete("apply", program.consts)  # it must not close over a traced value
        return self, x

    def init(self, key: PRNGKeyArray, dtype: DTypeLike) -> PyTree[Array]:
        return jax.vmap(self.sampler)(jax.random.split(key, self.width))

    def apply(self, params: PyTree[Array], x: Points) -> Values:
        at_all_points = jax.vmap(self.architecture, in_axes=(None, 0))
        values = jax.vmap(at_all_points, in_axes=(0, None))(params, x)
        values = (values.sum(0) / self.width**0.5).reshape(len(x), -1).astype(x.dtype)
        return values[:, 0] if self.components == 1 else values

    def log_density(self, params: PyTree[Array]) -> Array:
        if self.density is None:
            raise InputError(
                "Hybrid Monte Carlo needs the density of the parameters. Give NetworkField a "
                "`log_density`, or use `reweight`, which only draws them."
            )
        return jnp.sum(jax.vmap(self.density)(params))

    def cost(self, shape: tuple[int, ...]) -> Cost:
        numbers = self.width * (self.parameters_per_copy + 1) * shape[0]
        return Cost(numbers, 8 * numbers)
