"""What an activation is, and its Gaussian averages when no closed form is known."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from nnft._batching import replaced_where
from nnft.activations._averages.hermite_series import hermite_series, summed_series
from nnft.activations._landmarks.subclasses import Findings, findings
from nnft.activations._landmarks.surrogates import SURROGATE, Surrogate
from nnft.algebra.elementary import correlation, refusing_derivatives, safe_sqrt
from nnft.algebra.gaussian.quadrature import Landmarks, gaussian_product, landmark_rule
from nnft.errors import InputError

_PAIRS_AT_ONCE = 16


def pair_root(std1: Array, std2: Array, c: Array, sine: Array | None = None) -> Array:
    """The Cholesky factor of a pair's covariance. `sine` is as in `Activation.table`."""
    plain = safe_sqrt((1 - c) * (1 + c))
    sine = plain if sine is None else jnp.where(sine >= 0, sine, plain)
    return jnp.array([[std1, 0 * std1], [std2 * c, std2 * sine]])


def _surveyed(phi: "Activation") -> Findings:
    """What is found in a user's function. The built-in classes declare what is not the default."""
    if type(phi).__call__.__module__.startswith("nnft."):
        return Findings(Landmarks())
    return findings(phi)


class Activation(eqx.Module):
    """An elementwise nonlinearity φ. A subclass needs only `__call__` and, for lookup, `name`.

    Its averages ⟨…⟩ are over centred Gaussian z, and come from a Hermite series or quadrature,
    around the kinks and jumps that are found in it.
    Subclass `ClosedForm` or `Analytic` instead if you know them.

    Examples:
        >>> import jax.numpy as jnp
        >>> from nnft import nn
        >>> relu, one = nn.Relu(), jnp.ones(())
        >>> value, slope = relu.pair(one, one, 0 * one)  # of two independent inputs
        >>> round(float(value), 4), round(float(slope), 4)  # 1/2π and 1/4
        (0.1592, 0.25)
    """

    @abc.abstractmethod
    def __call__(self, z: Array) -> Array:
        """φ(z), elementwise."""

    @property
    def name(self) -> str:
        """What `nn.mlp` and specs call it: by default the class's name in lower case."""
        return type(self).__name__.lower()

    @property
    def label(self) -> str:
        """The name with any settings, such as leaky_relu(0.2)."""
        settings = [self.degree] if hasattr(self, "degree") else jax.tree.leaves(self)
        shown = ", ".join(f"{value:.6g}" for value in settings if isinstance(value, int | float))
        return f"{self.name}({shown})" if shown else self.name

    @property
    def landmarks(self) -> Landmarks:
        """Where φ has kinks, jumps or steep bends. They are found, unless a subclass says."""
        found = _surveyed(self)
        if found.obstacle:
            name = type(self).__name__
            raise InputError(f"The kinks and jumps of {name} cannot be found. {found.obstacle}")
        return found.landmarks

    @property
    def continuous(self) -> bool:
        """Whether φ has no jumps."""
        declared = self.landmarks.continuous
        # The series for ⟨φφ⟩ integrates φ′, which knows nothing of a jump.
        if declared and not _surveyed(self).landmarks.continuous:
            raise InputError(
                f"{type(self).__name__} jumps, but its `landmarks` do not say so. Give them "
                "continuous=False, or leave the property out."
            )
        if declared and self._surrogate == Surrogate.SLOPE:
            raise InputError(f"{self.name} has no Gaussian averages. {SURROGATE}")
        return declared

    @property
    def _surrogate(self) -> Surrogate:
        return _surveyed(self).surrogate

    @property
    def settled_std(self) -> float:
        """The standard deviation of z beyond which the law of φ(z) no longer changes."""
        return float("inf")

    @property
    def angle_sensitive(self) -> bool:
        """Whether φ is bounded, so that between large inputs even a tiny angle matters."""
        return _surveyed(self).bounded

    def with_slope(self, z: Float[Array, "*shape"]) -> Float[Array, "2 ..."]:
        """φ(z) and φ′(z), stacked. A jump has slope zero, as in backpropagation."""
        return jnp.stack(jax.jvp(self, (z,), (jnp.ones_like(z),)))

    def _integrand(self, z: Float[Array, "*shape"]) -> Float[Array, "2 ..."]:
        """`with_slope`, for an average that may be differentiated."""
        misleading = self._surrogate == Surrogate.CURVATURE or (
            self._surrogate == Surrogate.SLOPE and not self.continuous
        )
        reason = f"The activation's averages cannot be differentiated. {SURROGATE}"
        return self.with_slope(refusing_derivatives(reason, z) if misleading else z)

    def rule(self, std: Array, nodes: int, limit: float) -> tuple[Array, Array]:
        """Nodes u and weights for averaging functions of φ(std·u); `std` may have any shape."""
        if any(isinstance(point, Array) for point in self.landmarks.points):
            raise InputError(
                f"The `landmarks` of {type(self).__name__} shape the compiled code, so they must "
                "be Python numbers, and cannot come from a JAX array or a traced value."
            )
        return landmark_rule(self.landmarks, std[..., None], nodes, limit)

    def squares(self, std: Float[Array, "*inputs"]) -> Float[Array, "2 ..."]:
        """⟨φ²⟩ and ⟨φ′²⟩, stacked. NaN where a finer and wider rule gives another answer."""
        rules = self.rule(std, 40, 8.5), self.rule(std, 64, 10.0)
        coarse, fine = ((w * self._integrand(std[..., None] * u) ** 2).sum(-1) for u, w in rules)
        # Both rules spread thin over a vast range of z, and neither sees a bend beyond it.
        tolerance = jnp.where(std < 1e4, 1e-6, 1e-4) + 1e3 * float(jnp.finfo(std.dtype).eps)
        agree = jnp.abs(coarse - fine) <= tolerance * (fine + 1e-6 * fine.max(0) / (1 + std))
        blind = (std > 1e7) & (fine[1] == 0) & self.continuous
        # If φ is zero within 5.5 deviations, what is left is too small to have a relative accuracy.
        probes = jnp.array([[-5.5, -2, 2, 5.5], [-10, -8, 8, 10]], std.dtype)
        inner, outer = jnp.moveaxis((self(std[..., None, None] * probes) ** 2).max(-1), -1, 0)
        dead = (inner == 0) & (fine[0] <= 1e-8 * outer) & (outer < jnp.inf)
        # By a product, so that no derivative is finite either.
        return fine * jnp.where((agree.all(0) | dead) & ~blind, 1, jnp.nan)

    def mean(self, std: Array) -> Array:
        """⟨φ⟩."""
        u, weights = self.rule(std, 64, 10.0)
        return (weights * self(std[..., None] * u)).sum(-1)

    def pair(self, std1: Array, std2: Array, covariance: Array) -> tuple[Array, Array]:
        """⟨φ(z₁)φ(z₂)⟩ and ⟨φ′(z₁)φ′(z₂)⟩ for one centred Gaussian pair."""
        return self._integrated(std1, std2, covariance)

    def _integrated(
        self, std1: Array, std2: Array, covariance: Array, sine: Array | None = None
    ) -> tuple[Array, Array]:
        root = pair_root(std1, std2, correlation(covariance, std1, std2), sine)
        value, slope = gaussian_product([self._integrand] * 2, root, self.landmarks)
        return value, slope

    def product(self, root: Float[Array, "m m"], powers: Array, units: Array) -> Array:
        """⟨Π (φ(zᵢ)/unitsᵢ)^powersᵢ⟩ for z = root·u, with `root` lower triangular."""

        def factor(i: int) -> Callable[[Array], Array]:
            def evaluate(z: Array) -> Array:
                value = self(z) / units[i]
                return jnp.select([powers[i] == 1, powers[i] == 2], [value, value**2], value**3)

            return evaluate

        return gaussian_product([factor(i) for i in range(len(root))], root, self.landmarks)

    def summarise(self, variance: Array) -> tuple[Float[Array, "2 ..."], PyTree[Array]]:
        """`squares`, and what `table` needs to know, in arrays that end in the variance's shape."""
        std = safe_sqrt(variance).ravel()
        flat = hermite_series(self._integrand, self.landmarks, std, self.squares(std))
        series = jax.tree.map(lambda a: a.reshape(*a.shape[:-1], *variance.shape), flat)
        return series.squares, series

    def table(
        self,
        covariance: Array,
        left: PyTree[Array],
        right: PyTree[Array],
        sine: Array | None = None,
    ) -> tuple[Array, Array]:
        """`pair` for an array of covariances, given summaries that broadcast against it.

        `sine` is √(1 − c²) where that is known better than c, and negative elsewhere. Pairs for
        which the Hermite series is not within 1e-10 are integrated directly.
        """
        averages, doubtful = summed_series(covariance, left, right, sine, not self.continuous)

        def by_quadrature(*entries: Array) -> Array:
            return jnp.stack(self.pair(*entries) if sine is None else self._integrated(*entries))

        def repaired(averages: Array) -> Array:
            arguments = [left.std, right.std, covariance] + ([] if sine is None else [sine])
            at_once = max(_PAIRS_AT_ONCE // self.landmarks.resolution**2, 1)
            return replaced_where(doubtful, by_quadrature, arguments, averages, at_once)

        value, slope = lax.cond(doubtful.any(), repaired, lambda same: same, averages)
        return value, slope


class ClosedForm(Activation):
    """An activation whose `pair` is a formula that broadcasts over its arguments."""

    def __check_init__(self) -> None:
        """Refuse another φ under the formulas of a built-in one."""
        changes_function = False
        for base in type(self).__mro__:
            if not base.__module__.startswith("nnft."):
                if not vars(base).keys().isdisjoint({"pair", "formula"}):
                    return
                changes_function |= "__call__" in vars(base)
            elif changes_function and "__call__" in vars(base) and base is not Activation:
                raise InputError(
                    f"{type(self).__name__} overrides `__call__`, but would keep the Gaussian "
                    f"averages of {base.__name__}. Subclass nn.Activation, or use nn.Custom."
                )

    @property
    def landmarks(self) -> Landmarks:
        """Those that can be found, since the formula needs none."""
        return _surveyed(self).landmarks

    @abc.abstractmethod
    def pair(self, std1: Array, std2: Array, covariance: Array) -> tuple[Array, Array]:
        """⟨φ(z₁)φ(z₂)⟩ and ⟨φ′(z₁)φ′(z₂)⟩."""

    def squares(self, std: Float[Array, "*inputs"]) -> Float[Array, "2 ..."]:
        return jnp.stack(self.pair(std, std, std * std))

    def summarise(self, variance: Array) -> tuple[Float[Array, "2 ..."], PyTree[Array]]:
        std = safe_sqrt(variance)
        return self.squares(std), std

    def table(
        self, covariance: Array, left: Array, right: Array, sine: Array | None = None
    ) -> tuple[Array, Array]:
        return self.pair(left, right, covariance)
