"""Series where JAX's derivative rules mislead are refused, and sound ones beside them are kept."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from nnft import learners
from nnft.errors import NumericalError
from nnft.learners import Learner


def series(function, at, order, speed=1.0):
    return Learner(function).expand(np.array([at]), np.array([[speed]]), order)[0, :, 0]


def halved_gap(u):
    """Iterates x ← (x + u)/2 from 1 until it has settled, so it returns u."""
    return lax.while_loop(lambda x: jnp.abs(x - u).max() > 1e-14, lambda x: (x + u) / 2, u * 0 + 1)


def guarded(function, value=0.0):
    return lambda u: jnp.where(u == 0, value, function(u))


MISLEADING = {
    "stop_gradient": (lambda u: u * lax.stop_gradient(u), 0.7, 2),
    "a loop that starts at its solution": (halved_gap, 1.0, 1),
    "softplus from two kinks": (lambda u: jax.nn.relu(u) + jnp.log1p(jnp.exp(-jnp.abs(u))), 0.0, 2),
    "a square from its sign": (lambda u: jnp.sign(u) * jnp.abs(u) * u, 0.0, 2),
    "a step": (lambda u: jnp.where(u > 0, 1.0, u), 0.0, 1),
    "a guard that parts beyond the order": (lambda u: jnp.where(u * u == 0, 0, u), 0.0, 1),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_a_series_that_the_predictions_contradict_is_refused(name):
    with pytest.raises(NumericalError, match=r"disagrees with the learner|jumps at these labels"):
        series(*MISLEADING[name])


SOUND = {
    "a kink": (jax.nn.relu, [0, 0, 0]),
    "softplus": (jax.nn.softplus, [np.log(2), 1 / 2, 1 / 8, 0]),
    "a cancelling logarithm": (lambda u: jnp.log1p(u) - u, [0, 0, -1 / 2, 1 / 3]),
    "a guarded exponential": (guarded(lambda u: jnp.exp(u) - 1 - u), [0, 0, 1 / 2, 1 / 6, 1 / 24]),
    "a guarded cosine": (guarded(lambda u: jnp.cos(u) - 1), [0, 0, -1 / 2, 0, 1 / 24]),
    "float32": (guarded(lambda u: jnp.exp(u.astype(jnp.float32)), 1.0), [1, 1, 1 / 2, 1 / 6]),
    "float32 from zero": (guarded(lambda u: jnp.exp(u.astype(jnp.float32)) - 1), [0, 1, 1 / 2]),
    "a harmless stop": (
        lambda u: jnp.exp(u - lax.stop_gradient(u)) * jnp.exp(lax.stop_gradient(u)),
        [1, 1, 1 / 2],
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_series_at_a_tie_is_kept(name):
    function, expected = SOUND[name]
    np.testing.assert_allclose(series(function, 0.0, len(expected) - 1), expected, atol=1e-7)


def test_a_long_direction_is_not_taken_for_a_jump():
    np.testing.assert_allclose(series(guarded(jnp.tanh), 0.0, 1, speed=1e9), [0, 1e9])


def test_influence_behind_a_stop_gradient_is_not_taken_from_reverse_mode():
    learner = Learner(lambda y: y + lax.stop_gradient(y.mean()))
    with pytest.raises(NumericalError, match="disagrees with the learner"):
        learners.label_influence(learner, np.array([0.3, -0.6, 0.5]), outputs=[0])


def test_training_through_a_layer_norm_matches_differences():
    random = np.random.default_rng(0)
    x, y, v = random.normal(size=(6, 3)), random.normal(size=6), random.normal(size=6)
    start = random.normal(size=(3, 5)), random.normal(size=5)

    def predict(weights):
        hidden = x @ weights[0]
        hidden -= hidden.mean(1, keepdims=True)
        return jnp.tanh(hidden * lax.rsqrt(hidden.var(1, keepdims=True) + 1e-5)) @ weights[1]

    def train(labels):
        def step(weights, _):
            slope = jax.grad(lambda w: ((predict(w) - labels) ** 2).mean())(weights)
            return optax.apply_updates(weights, jax.tree.map(lambda g: -0.05 * g, slope)), None

        return predict(lax.scan(step, start, length=5)[0])

    learner, h = Learner(train), 1e-3
    found = learner.expand(y, v[None], 2)[0]
    up, down = learner(y + h * v), learner(y - h * v)
    np.testing.assert_allclose(found[1], (up - down) / (2 * h), atol=1e-5)
    np.testing.assert_allclose(found[2], (up + down - 2 * found[0]) / (2 * h**2), atol=1e-5)


@pytest.mark.parametrize("order", [2, 3])
def test_a_kink_within_rounding_of_the_base_is_refused(order):
    def adam_step(u):
        gradient = u + 0.1 + 0.2 - 0.3  # zero at the base, but for rounding
        return gradient / (jnp.sqrt(gradient * gradient * 1.1) + 0.01)

    with pytest.raises(NumericalError, match="not finite"):
        series(adam_step, 0.0, order)


def test_centred_adam_has_no_series_at_zero_labels():
    random = np.random.default_rng(0)
    x, params = random.normal(size=(10, 4)), (random.normal(size=(4, 8)), random.normal(size=8))
    learner = learners.from_training(
        lambda p, x: jnp.tanh(x @ p[0]) @ p[1],
        params,
        x,
        optax.adam(0.01, eps=0.01),
        5,
        centre=True,
    )
    with pytest.raises(NumericalError, match="not finite"):
        learners.series(learner, np.sin(x[:, 0]), 3)


def test_a_kink_just_beyond_rounding_keeps_its_series():
    found = series(lambda u: 1 / (jnp.sqrt((u + 1e-9) * (u + 1e-9) * 4) + 1), 0.0, 2)
    np.testing.assert_allclose(found, [1, -2, 4], rtol=1e-5)


def test_a_norm_that_clipping_discards_need_not_be_smooth():
    clipped = Learner(lambda y: y / jnp.maximum(1, jnp.linalg.norm(y)))
    found = learners.series(clipped, [1.0, 2.0], 3)
    np.testing.assert_array_equal(found, [[0, 0], [1, 2], [0, 0], [0, 0]])


def test_a_pole_that_clipping_discards_on_one_side_is_refused():
    with pytest.raises(NumericalError, match="not finite"):
        series(lambda u: jnp.minimum(1, 1 / u), 0.0, 1)
