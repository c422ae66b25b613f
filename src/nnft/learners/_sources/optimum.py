"""A converged optimum as a learner, by implicit differentiation.

Not by Optimistix: its Newton method is undamped, and ran to a maximum of a double well and away
from a pseudo-Huber minimum; its BFGS kept 8 digits of 15; and its series took 7 times as long.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int, PyTree

from nnft import _checks, _memory
from nnft._pytrees import Numbers
from nnft.errors import InputError
from nnft.jobs.devices import full_precision
from nnft.learners import _arguments as arguments
from nnft.learners._compiled import LabelMapModule
from nnft.learners._learner import Learner
from nnft.learners._sources.problem import frozen_float64_copy
from nnft.tracing.taylor.blind_spots import held

_MOST_ITERATIONS = 500
_SINGULAR = 1e-11  # the lowest eigenvalue of the Hessian, over its largest
_STATIONARY = 1e-7  # the longest last Newton step that is accepted, relative to θ
_ROUNDING = 1e-13  # relative changes of θ or of the loss that no longer count
_SMALLEST_DAMPING = 1e-14


class _NewtonState(NamedTuple):
    theta: Float[Array, " n"]
    inverse_hessian: Float[Array, "n n"]
    conditioning: Float[Array, ""]
    """The Hessian's lowest eigenvalue over its largest in size."""
    distance: Float[Array, ""]
    """The length of the last undamped step, relative to θ."""
    iterations: Int[Array, ""]


class Optimum(LabelMapModule):
    """The map from labels to readout(θ) at a minimum of L(θ, y), or to NaN if none is found."""

    loss: Callable[[PyTree, Array], Array]
    readout: Callable[[PyTree], Array]
    params: PyTree
    orders: int

    def __call__(self, y: Float[Array, " N"]) -> Array:
        minimum = self.solve(held(y))

        # With the Hessian A held fixed, each step θ ← θ − A⁻¹∇L(θ, y) makes one more order of
        # θ(y) exact.
        def refine(theta: Array, _: None) -> tuple[Array, None]:
            return theta - minimum.inverse_hessian @ jax.grad(self._objective)(theta, y), None

        theta = lax.scan(refine, minimum.theta, length=self.orders)[0]
        found = (minimum.conditioning > _SINGULAR) & (minimum.distance < _STATIONARY)
        return self.readout(self._combined(theta)) * jnp.where(found, 1, jnp.nan)

    def _flattened(self) -> tuple[Array, Callable[[Array], PyTree]]:
        return ravel_pytree(eqx.filter(self.params, eqx.is_inexact_array))

    def _combined(self, theta: Array) -> PyTree:
        _, unravel = self._flattened()
        return eqx.combine(unravel(theta), self.params)

    def _objective(self, theta: Array, y: Array) -> Array:
        return jnp.reshape(self.loss(self._combined(theta), y), ())

    def solve(self, y: Float[Numbers, " N"]) -> _NewtonState:
        """Newton's method from `params`, until θ no longer moves."""

        def unfinished(state: _NewtonState) -> Array:
            return (state.distance > _ROUNDING) & (state.iterations < _MOST_ITERATIONS)

        theta, _ = self._flattened()
        start = _NewtonState(
            theta, jnp.eye(len(theta)), jnp.zeros(()), jnp.ones(()), jnp.zeros((), int)
        )
        return lax.while_loop(unfinished, partial(self._newton_step, jnp.asarray(y)), start)

    def _newton_step(self, y: Array, state: _NewtonState) -> _NewtonState:
        """θ ← θ − α·|A|⁻¹∇L, with α halved from 1 until the loss does not rise.

        |A| has the absolute eigenvalues of the Hessian, so the step goes downhill at a saddle too.
        """
        theta = state.theta
        curvatures, axes = jnp.linalg.eigh(jax.hessian(self._objective)(theta, y))
        largest = jnp.abs(curvatures).max() + 1e-300
        inverse = axes / jnp.maximum(jnp.abs(curvatures), _SINGULAR * largest) @ axes.T
        move = inverse @ jax.grad(self._objective)(theta, y)
        loss = self._objective(theta, y)

        def overshoots(alpha: Array) -> Array:
            lower = self._objective(theta - alpha * move, y) <= loss + _ROUNDING * jnp.abs(loss)
            return ~lower & (alpha > _SMALLEST_DAMPING)

        alpha = lax.while_loop(overshoots, lambda alpha: alpha / 2, jnp.ones(()))
        return _NewtonState(
            theta=theta - alpha * move,
            inverse_hessian=inverse,
            conditioning=curvatures[0] / largest,
            distance=jnp.linalg.norm(move) / (1 + jnp.linalg.norm(theta)),
            iterations=state.iterations + 1,
        )

    def explain(self, y: np.ndarray) -> str:
        """Why no minimum was found at these labels."""
        with full_precision():
            end = eqx.filter_jit(Optimum.solve)(self, y)
            conditioning, distance = float(end.conditioning), float(end.distance)
        if conditioning <= _SINGULAR:
            return (
                "The Hessian is singular or indefinite where the search ended: its lowest "
                f"eigenvalue is {conditioning:.1e} of its largest. Add a penalty on the "
                "parameters, or unroll training with `from_training`."
            )
        return (
            f"No stationary point was found: the last Newton step was {distance:.1e} of the "
            "parameters. Start nearer the optimum, or use `from_training`."
        )


def from_optimum(
    loss: Callable[[PyTree, Array], Array],
    params: PyTree,
    readout: Callable[[PyTree], Array],
    *,
    highest_order: int = 8,
    memory: _memory.Memory = _memory.DEFAULT_MEMORY,
) -> Learner:
    """`readout(θ)` at the minimum of `loss(θ, y)` that Newton's method finds from `params`.

    Args:
        loss: `loss(θ, y)`, a smooth JAX function with a scalar value.
        params: The pytree θ to start the search from.
        readout: `readout(θ)` gives the predictions.
        highest_order: The highest derivative that will be asked for. The cost is proportional.
        memory: The budget for the full Hessian, which derivatives use.

    Examples:
        >>> from nnft import learners
        >>> def ridge(theta, y):
        ...     return (theta - y) ** 2 + 3 * theta**2
        >>> learners.from_optimum(ridge, 0.0, lambda theta: theta)([2.0]).round(6)
        array([0.5])
    """
    loss, readout = _checks.function("loss", loss), _checks.function("readout", readout)
    params = jax.tree.map(lambda p: np.asarray(p) if type(p) is float else p, params)
    params = frozen_float64_copy("params", params)
    count = sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(params, eqx.is_inexact_array)))
    if not count:
        raise InputError("`params` must hold floating-point arrays or numbers.")
    what = f"The Hessian of {count:,} parameters"
    _memory.within_budget(what, 40 * count**2, memory, "Use `from_training`")
    orders = _checks.integer("highest_order", highest_order, 1, arguments.HIGHEST_ORDER)
    optimum = Optimum(loss, readout, params, orders)
    return Learner(optimum, highest_order=orders, explain=optimum.explain)
