"""Empirical kernels of functions that mix their rows, or have unusual dtypes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

from nnft import kernels, nn
from nnft.errors import InputError, TracedError
from nnft.kernels._empirical.kernel import Model

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(6, 4)), RANDOM.normal(size=(4, 6))  # as many units as rows
pytestmark = pytest.mark.usefixtures("x64")


def by_jacobian(apply, params, x):
    leaves = jax.tree.leaves(jax.jit(jax.jacrev(apply))(params, x))
    jacobian = np.hstack([np.reshape(leaf, (len(x), -1)) for leaf in leaves])
    return jacobian @ jacobian.T / apply(params, x)[0].size


def test_batch_norm_before_a_zero_readout():
    def apply(params, x):
        h = x @ params[0]
        return jax.nn.relu((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5)) @ params[1]

    params = [W, np.zeros((6, 1))]
    expected = by_jacobian(apply, params, X)
    np.testing.assert_allclose(kernels.empirical(apply, params, X).ntk, expected)
    pure = jax.jit(lambda params: kernels.pure_empirical(apply, params, X).ntk)
    np.testing.assert_allclose(pure(params), expected)


def running(h):
    return lax.scan(lambda total, now: (total + now,) * 2, jnp.zeros_like(h[0]), h)[1]


MIXING = {
    "mean": lambda h: h - 1e-30 * h.mean(0),
    "stopped mean": lambda h: h - lax.stop_gradient(h.mean(0)),
    "batch size": lambda h: h / len(h),
    "branch on size": lambda h: jnp.tanh(h) if len(h) > 4 else jnp.sin(h),
    "row number": lambda h: h * jnp.arange(len(h))[:, None],
    "table of rows": lambda h: h * np.linspace(1, 2, len(h))[:, None],
    "dropout": lambda h: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape),
    "transposed": lambda h: h.T,
    "reshaped": lambda h: h.reshape(6, -1).T,
    "reversed": lambda h: h[::-1],
    "rolled": lambda h: jnp.roll(h, 1, 0),
    "shifted": lambda h: lax.pad(h, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "sorted": lambda h: jnp.sort(h, 0),
    "summed": lambda h: jnp.cumsum(h, 0),
    "first row": lambda h: h + h[0],
    "gathered": lambda h: h[jnp.argmax(h, 1)],
    "set": lambda h: h.at[0].set(1.0),
    "attention": lambda h: jax.nn.softmax(h @ h.T) @ h,
    "scan": running,
    "branch": lambda h: lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h),
    "loop": lambda h: lax.while_loop(lambda h: h.max() > 1, lambda h: h / 2, lax.stop_gradient(h)),
    "window": lambda h: lax.reduce_window(h, 0.0, lax.add, (2, 1), (1, 1), "SAME"),
    "fft": lambda h: jnp.fft.fft(h, axis=0).real,
}
ALONE = {
    "norm": lambda h: jax.nn.standardize(jax.nn.softmax(jax.nn.gelu(h))),
    "merged": lambda h: (h.reshape(-1, 2) @ W[:2]).reshape(len(h), -1),
    "along": lambda h: jnp.sort(jnp.cumsum(jnp.roll(h, 1, 1)[:, ::-1], 1)),
    "joined": lambda h: jnp.stack(jnp.split(jnp.tile(jnp.pad(h, [(0, 0), (1, 1)]), 2), 2, 1), 1),
    "gathered": lambda h: jnp.take_along_axis(h, h.argsort(1), 1)[:, np.array([0, 2])],
    "embedded": lambda h: jnp.asarray(W)[(h > 0).astype(int)] * lax.top_k(h, 1)[0][..., None],
    "set": lambda h: h.at[:, 0].set(1.0).at[:, np.array([1, 3])].add(h[:, :2]),
    "attention": lambda h: jax.nn.dot_product_attention(*[h.reshape(-1, 3, 1, 2)] * 3),
    "scan": lambda h: running(h.T).T,
    "map": lambda h: lax.map(jnp.tanh, h),
    "branch": lambda h: jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cos, row))(h),
    "loop": lambda h: lax.fori_loop(0, 3, lambda _, h: jax.checkpoint(jax.nn.relu)(h), h),
    "pool": lambda h: linen.max_pool(h[..., None], (2,)) + linen.avg_pool(h[..., None], (2,)),
    "fft": lambda h: jnp.fft.rfft(h).real,
}


@pytest.mark.parametrize("name", MIXING)
def test_mixed_rows_are_found_in_the_program(name):
    assert Model(lambda w, x: MIXING[name](x @ w), W).couples_rows(X)


@pytest.mark.parametrize("name", ALONE)
def test_separate_rows_keep_the_fast_way(name):
    assert not Model(lambda w, x: ALONE[name](x @ w), W).couples_rows(X)


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (nn.myrtle(5, 4), (8, 8, 1)),
        (nn.rnn([4], cell="lstm"), (3, 2)),
        (nn.transformer([8]), (3, 8)),
        (nn.resnet([4], norm=True), (4,)),
    ],
)
def test_whole_architectures_keep_the_fast_way(net, shape):
    params = jax.eval_shape(lambda: net.init(jax.random.key(0), shape))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape), params)
    assert not Model(net.apply, params).couples_rows(np.zeros((5, *shape)))


def linear(params, x):
    return (x @ params["w"]) * params["gain"]


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.float16, jnp.bfloat16])
def test_narrow_inputs_and_parameters_lose_nothing(dtype):
    x = RANDOM.integers(256, size=(6, 4)).astype(dtype)
    w = W.astype(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float32)
    expected = by_jacobian(linear, {"w": w.astype(float), "gain": 0.5}, x.astype(float))
    found = kernels.empirical(linear, {"w": w, "gain": 0.5}, x).ntk
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_complex_numbers_are_refused_or_kept():
    with pytest.raises(InputError, match="complex"):
        kernels.empirical(lambda w, x: jnp.abs(x @ w), W * (1 + 1j), X)
    with pytest.raises(InputError, match="complex"):
        kernels.empirical(lambda w, x: 1j * x @ w, W, X)

    def apply(w, x):
        return jnp.abs(jnp.exp(1j * x) @ w)

    np.testing.assert_allclose(kernels.empirical(apply, W, X).ntk, by_jacobian(apply, W, X))


def test_the_pure_form_has_derivatives_and_is_named():
    model = eqx.nn.MLP(4, 2, 5, 1, jnp.tanh, key=jax.random.key(0))

    def apply(model, x):
        return jax.vmap(model)(x)

    slope = jax.jit(jax.grad(lambda x: kernels.pure_empirical(apply, model, x).ntk.sum()))(X)
    up, down = (kernels.empirical(apply, model, X + d * X[::-1]).ntk.sum() for d in (1e-6, -1e-6))
    assert np.vdot(slope, X[::-1]) == pytest.approx((up - down) / 2e-6, rel=1e-6)
    with pytest.raises(TracedError, match=r"kernels\.pure_empirical"):
        jax.grad(lambda x: kernels.empirical(apply, model, x).ntk.sum())(X)


def test_edits_reach_a_function_but_not_what_was_made_from_it():
    gain, w = np.ones(1), W.copy()

    def apply(w, x):
        return float(gain[0]) * x @ w

    def square(w, x):
        return x @ w**2

    before, expanded = kernels.empirical(apply, w, X).ntk, kernels.linearize(square, w)
    gain[0], w[:] = 3, 0
    np.testing.assert_allclose(kernels.empirical(apply, w, X).ntk, 9 * before)
    np.testing.assert_allclose(expanded(W, X), X @ W**2)


def test_a_model_that_runs_in_float32_only():
    class Recurrent(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(1)(linen.RNN(linen.GRUCell(4))(x)[:, -1])

    x, model = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("f4"), Recurrent()
    variables = jax.jit(model.init)(jax.random.key(0), x)
    parts = jax.tree.leaves(jax.jit(jax.jacrev(model.apply))(variables, x))
    jacobian = np.hstack([part.reshape(3, -1) for part in parts])
    found = kernels.empirical(model.apply, variables, x).ntk
    np.testing.assert_allclose(found, jacobian @ jacobian.T, rtol=1e-4, atol=1e-6)


def test_a_backward_rule_may_couple_the_rows():
    centring = jax.custom_vjp(lambda z: z)
    centring.defvjp(lambda z: (z, None), lambda _, gradient: (gradient - gradient.mean(0),))

    def apply(weights, x):
        return centring(jnp.tanh(x @ weights)).sum(1, keepdims=True)

    weights, x = np.random.default_rng(0).normal(size=(2, 4, 4))
    jacobian = jax.jacrev(apply)(weights, x).reshape(4, -1)
    np.testing.assert_allclose(kernels.empirical(apply, weights, x).ntk, jacobian @ jacobian.T)


def test_a_float32_model_takes_a_single_row():
    """Its filter fixes the type, so float64 fails, whatever the number of rows."""
    smoothing = jnp.ones((1, 1, 2), jnp.float32)

    def apply(weights, x):
        return jax.lax.conv(x[:, None], smoothing, (1,), "VALID")[:, 0] @ weights

    x = np.array([[1.0, 2.0, 4.0]], np.float32)
    found = kernels.empirical(apply, np.ones(2, np.float32), x)
    np.testing.assert_allclose(found.ntk, [[3**2 + 6**2]])
