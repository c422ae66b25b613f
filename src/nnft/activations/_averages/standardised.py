"""One layer's activation at each input, as a function of a standard normal variable."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from nnft._batching import map_rows
from nnft.activations._base import Activation
from nnft.algebra.gaussian.hermite import hermite_rule, hermite_table
from nnft.algebra.gaussian.quartet_series import Tabulated

# The rows of each input's table. The last holds only ⟨φ²⟩ and ⟨φ′²⟩, at its start.
_NODES, _WEIGHTS, _VALUE_AND_SLOPE, _SQUARES = 0, 1, slice(2, 4), 4
_RESOLVED = 1e-8


class StandardisedActivation:
    """f(u) = φ(std·u)/rms and its derivative in u, with rms = √⟨φ²⟩ or, if that is zero, 1."""

    def __init__(
        self,
        phi: Activation,
        std: Float[np.ndarray, " P"],
        rows: Float[np.ndarray, "P 5 nodes"] | None = None,
    ) -> None:
        self.phi, self.std = phi, std
        self._rows = map_rows(_tabulate, phi, std, per_call=16) if rows is None else rows
        self.squares = self._rows[:, _SQUARES, :2]
        """⟨φ²⟩ and ⟨φ′²⟩; NaN where they cannot be resolved."""
        self.rms = np.sqrt(np.where(self.squares[:, 0] == 0, 1, self.squares[:, 0]))

    @classmethod
    def joined(cls, layers: Sequence["StandardisedActivation"]) -> "StandardisedActivation":
        """The inputs of several layers that have the same activation, one layer after another."""
        std = np.concatenate([units.std for units in layers])
        return cls(layers[0].phi, std, np.concatenate([units._rows for units in layers]))

    @property
    def functions(self) -> Tabulated:
        """f and f′ on the nodes of each input's rule."""
        scale = np.column_stack([1 / self.rms, self.std / self.rms])
        nodes = self._rows[:, _NODES]
        if (nodes == nodes[0]).all():
            tables = [_table(nodes[0].tobytes())] * len(nodes)
        else:
            tables = [_table(own.tobytes()) for own in nodes]
        values = self._rows[:, _VALUE_AND_SLOPE] * scale[..., None]
        return Tabulated(values, self._rows[:, _WEIGHTS], tables)

    @cached_property
    def coefficients(self) -> Float[np.ndarray, "P 2 terms"]:
        """The Hermite coefficients of f and f′."""
        functions = self.functions
        return functions.expand(functions.values)

    @cached_property
    def resolved(self) -> Bool[np.ndarray, " P"]:
        """Whether the nodes behind the coefficients reproduce ⟨φ²⟩ and ⟨φ′²⟩."""
        energy = (self._rows[:, _VALUE_AND_SLOPE] ** 2 * self._rows[:, _WEIGHTS, None]).sum(-1)
        return (np.abs(energy - self.squares) <= _RESOLVED * self.squares).all(1)


def _tabulate(phi: Activation, std: Float[Array, ""]) -> Float[Array, "5 nodes"]:
    squares = phi.squares(std)
    u, weights = hermite_rule(phi.landmarks, std)
    return jnp.vstack([u, weights, phi.with_slope(std * u), jnp.pad(squares, (0, len(u) - 2))])


@lru_cache(maxsize=8)
def _table(nodes: bytes) -> np.ndarray:
    with jax.enable_x64():
        return np.asarray(jax.jit(hermite_table)(np.frombuffer(nodes)))
