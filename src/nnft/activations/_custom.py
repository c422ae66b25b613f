"""Any elementwise JAX function as an activation. Its kinks are found by bisection."""

from collections.abc import Callable
from functools import lru_cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnft import _checks, sampling
from nnft.activations._base import Activation
from nnft.activations._snapshot import Followed, Snapshot, explaining
from nnft.algebra import Landmarks
from nnft.errors import InputError

_REACH = 32.0
_MOST_KINKS = 6
_MOST_INTERVALS = 512
_KINK_WIDTH = 2e-3
_NODES = np.cos(np.linspace(np.pi, 0, 17))
_LAST_COEFFICIENTS = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, 16))[-3:]


class Custom(Activation):
    """An elementwise function written with `jax.numpy`.

    Kinks and jumps between −32 and 32 are located automatically. Raise `resolution` if an error
    says that the function oscillates or bends too fast for the default number of nodes.
    """

    function: Followed
    _landmarks: Landmarks = eqx.field(static=True, repr=False)
    """Those of the function as it was given, by which a checkpoint knows it."""

    def __init__(self, function: Callable[[Array], Array], *, resolution: int = 1) -> None:
        if not callable(function):
            raise InputError(
                f"`function` must be a function such as jax.nn.elu, but got "
                f"{type(function).__name__}."
            )
        self.function = Followed(Snapshot(function))
        self._landmarks = _landmarks(
            self.function, _checks.integer("resolution", resolution, 1, 16)
        )

    def __call__(self, z: Array) -> Array:
        return jnp.asarray(self.function(z), z.dtype)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "custom").replace("<lambda>", "custom")

    @property
    def resolution(self) -> int:
        return self._landmarks.resolution

    @property
    def landmarks(self) -> Landmarks:
        return _landmarks(self.function, self.resolution)


def _landmarks(function: Followed, resolution: int) -> Landmarks:
    snapshot = function.now()
    with jax.ensure_compile_time_eval(), jax.enable_x64():
        return _survey(snapshot)._replace(resolution=resolution)


@lru_cache(maxsize=128)
def _survey(function: Snapshot) -> Landmarks:
    """Halve every interval on which φ or φ′ is no polynomial; kinks are what never settles."""
    sampling.make_room_to_compile()
    evaluate = _evaluator(function)
    # Irrational ends keep kinks at round numbers off the edges, where they would be missed.
    width, starts = 4.0, np.arange(-_REACH, _REACH, 4.0) - np.pi / 10
    kinks, sharpest = np.empty(0), (np.inf, 0.0)
    while len(starts) and width > 1e-12:
        values = evaluate(starts[:, None] + width * (1 + _NODES) / 2)
        misfit = np.abs(values @ _LAST_COEFFICIENTS.T).max(-1)
        rough = starts[(misfit > 1e-10 * (1 + np.abs(values).max(-1))).any(0)]
        if len(rough) > _MOST_INTERVALS // 2:
            raise _too_rough()
        if width < _KINK_WIDTH:
            superseded = np.abs(kinks[:, None] - rough).min(1, initial=np.inf) < 4 * _KINK_WIDTH
            distinct = rough[np.diff(rough, prepend=-np.inf) > 4 * _KINK_WIDTH]
            kinks = np.append(kinks[~superseded], [_roundest(a, a + width) for a in distinct])
        elif len(rough):
            sharpest = width, rough.mean() + width / 2
        starts, width = np.sort(np.append(rough, rough + width / 2)), width / 2
    if len(kinks) > _MOST_KINKS:
        raise _too_rough()
    if not len(kinks):
        scale, centre = min(sharpest[0], 1.0), float(sharpest[1])
        points = (0.0, centre) if abs(centre) > 2 * scale else (0.0,)
        return Landmarks(points, scale)
    below, above = evaluate(kinks[:, None] + 1e-10 * np.sign(_NODES))[0][:, [0, -1]].T
    continuous = bool(np.all(np.abs(above - below) < 1e-6))
    return Landmarks(tuple(sorted({0.0, *kinks.tolist()})), smooth=False, continuous=continuous)


def _evaluator(function: Callable[[Array], Array]) -> Callable[[np.ndarray], np.ndarray]:
    """φ and φ′ on rows of nodes, after checking that `function` is fit to be an activation."""

    def real(z: Array) -> Array:
        return jnp.asarray(function(z), z.dtype)

    probe = jnp.linspace(-2.0, 3.0, 6)
    with explaining(function):
        together, apart = jax.jit(real)(probe), jax.vmap(real)(probe[:, None])
    if together.shape != probe.shape or not np.allclose(together, apart.ravel(), equal_nan=True):
        raise InputError(
            f"The activation {function!r} is not elementwise. Write a function that mixes units "
            "as a subclass of nn.Layer."
        )
    with_slope = jax.jit(lambda z: jnp.stack(jax.jvp(real, (z,), (jnp.ones_like(z),))))

    def evaluate(z: np.ndarray) -> np.ndarray:
        values = np.asarray(with_slope(np.resize(z, (_MOST_INTERVALS, len(_NODES)))))[:, : len(z)]
        if not np.isfinite(values).all():
            raise InputError(
                f"The activation or its slope is not finite at z = "
                f"{z[~np.isfinite(values).all(0)][0]:.4g}. It must be defined for every real z."
            )
        return values

    return evaluate


def _roundest(low: float, high: float) -> float:
    """The number with the fewest decimals in the interval, or just beside it."""
    middle = float(low + high) / 2
    return next(
        r + 0.0 for n in range(20) if abs((r := round(middle, n)) - middle) <= 2 * (high - low)
    )


def _too_rough() -> InputError:
    return InputError(
        f"The activation has more than {_MOST_KINKS} kinks, or oscillates too fast, between "
        f"−{_REACH:g} and {_REACH:g} for its Gaussian averages to be integrated. To sample it "
        "without theory, write it as a subclass of nn.Layer."
    )
