import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, TooLargeError
from nnft.kernels._empirical.kernel import _features
from nnft.kernels._empirical.model import Model
from tests.support import X

RANDOM = np.random.default_rng(2)
IMAGES = RANDOM.normal(size=(5, 4, 3, 2))
pytestmark = pytest.mark.usefixtures("x64")


def by_jacobians(apply, params, *sets):
    """Output-by-output NTK blocks from whole Jacobians."""
    arrays, rest = eqx.partition(params, eqx.is_inexact_array)
    jacobian = jax.jit(jax.jacrev(lambda arrays, x: apply(eqx.combine(arrays, rest), x)))
    left, right = (
        [np.reshape(j, (*j.shape[:2], -1)) for j in jax.tree.leaves(jacobian(arrays, x))]
        for x in sets
    )
    return sum(np.einsum("iop,jqp->ijoq", a, b) for a, b in zip(left, right, strict=True))


def randomised(build):
    """A model or its parameters, without the time that compiling its initialiser takes."""
    shapes = eqx.filter_eval_shape(build, jax.random.key(0))
    return jax.tree.map(
        lambda leaf: (
            RANDOM.normal(size=leaf.shape) / 2 if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
        ),
        shapes,
    )


class Mixed(linen.Module):
    @linen.compact
    def __call__(self, x):
        h = linen.tanh(linen.Conv(9, (3, 2), strides=(2, 1), kernel_dilation=(1, 2))(x))
        h = linen.BatchNorm(use_running_average=True, epsilon=3.0)(
            linen.ConvTranspose(4, (2, 2), (2, 1))(h)
        )
        h = linen.Conv(4, (2, 2), feature_group_count=2)(h)
        return linen.Dense(2)(linen.gelu(linen.Dense(7)(h.reshape(len(h), -1))))


def equinox_model(key):
    return eqx.nn.Sequential([
        eqx.nn.Conv2d(4, 16, 2, key=key), eqx.nn.Lambda(jnp.ravel), eqx.nn.MLP(32, 2, 8, 1, key=key)
    ])  # fmt: skip


def tied(params, tokens):
    h = params["table"][tokens].mean(1)
    h = jnp.tanh(h @ params["twice"]) @ params["twice"].T
    return jnp.einsum("oab,pab->po", 3 * params["last"] / 7, h.reshape(-1, 2, 3))


def batch_normalised(params, x):
    h = x @ params[0]
    return jnp.tanh((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1)) @ params[1]


@pytest.mark.parametrize(
    ("apply", "params", "x"),
    [
        (lambda model, x: jax.vmap(model)(x), randomised(equinox_model), IMAGES),
        (
            tied,
            {
                n: RANDOM.normal(size=s)
                for n, s in [("table", (9, 6)), ("twice", (6, 6)), ("last", (2, 2, 3))]
            },
            RANDOM.integers(9, size=(5, 3)),
        ),
        (
            batch_normalised,
            [RANDOM.normal(size=s) for s in [(24, 5), (5, 2)]],
            IMAGES.reshape(5, -1),
        ),
    ],
    ids=["equinox", "tokens and tied weights", "batch norm"],
)
def test_the_ntk_equals_that_from_whole_jacobians(apply, params, x):
    found = kernels.empirical(apply, params, x, x[::-1], blocks=True)
    np.testing.assert_allclose(found.ntk, by_jacobians(apply, params, x, x[::-1]), atol=1e-10)
    outputs = np.asarray(apply(params, x))
    np.testing.assert_allclose(found.nngp, np.einsum("io,jq->ijoq", outputs, outputs[::-1]))


def test_flax_statistics_are_not_parameters():
    variables = randomised(lambda key: Mixed().init(key, IMAGES))

    def trained(params, x):
        return Mixed().apply(variables | {"params": params}, x)

    expected = by_jacobians(trained, variables["params"], IMAGES, IMAGES)
    found = kernels.empirical(Mixed().apply, variables, IMAGES, kind="ntk", memory="600kB")
    np.testing.assert_allclose(found.ntk, np.einsum("ijoo->ij", expected) / 2, rtol=1e-10)


def test_no_whole_jacobians_are_held():
    net, x = nn.mlp([1024], "relu", outputs=10), RANDOM.normal(size=(64, 784))
    params = randomised(lambda key: net.init(key, 784))
    model = Model(net.apply, params)
    program = _features.lower(model, x, None, 64, True).compile().compiled
    held = (
        program.memory_analysis().temp_size_in_bytes
        + program.memory_analysis().output_size_in_bytes
    )
    assert held < 8 * 64 * 10 * net.parameter_count((784,)) / 50
    assert kernels.empirical(net.apply, params, x, memory="50MB").ntk.shape == (64, 64)
    with pytest.raises(TooLargeError, match="One input's gradients"):
        kernels.empirical(net.apply, params, x, memory="100kB")


def test_analytic_and_empirical_kernels_share_shape_and_scale():
    net = nn.mlp([20_000], "erf", 1.3, 0.2, outputs=2)
    params = jax.jit(net.init, static_argnums=1)(jax.random.key(0), 4)
    for blocks in False, True:
        exact = nnft.kernel(net, X, blocks=blocks).ntk
        found = kernels.empirical(net.apply, params, X, blocks=blocks).ntk
        assert found.shape == exact.shape == (4, 4, *[2, 2] * blocks)
        np.testing.assert_allclose(found, exact, atol=4 * exact.max() * (2 / 20_000) ** 0.5)


def test_products_and_expansions():
    params, x = [RANDOM.normal(size=s) for s in [(4, 5), (5, 2)]], X
    vector, step = RANDOM.normal(size=(3, 2)), [RANDOM.normal(size=p.shape) for p in params]
    product = jax.jit(lambda v: kernels.ntk_vector_product(batch_normalised, params, x, x[:3], v))
    blocks = by_jacobians(batch_normalised, params, x, x[:3])
    np.testing.assert_allclose(product(vector), np.einsum("ijoq,jq->io", blocks, vector))
    for order in 1, 2:
        expanded = kernels.linearize(batch_normalised, params, order)
        error = jax.jit(lambda p, f=expanded: jnp.abs(f(p, x) - batch_normalised(p, x)).max())
        far, near = (
            error([p + size * s for p, s in zip(params, step, strict=True)])
            for size in (2e-3, 1e-3)
        )
        assert float(far / near) == pytest.approx(2 ** (order + 1), rel=0.02)


@pytest.mark.parametrize(
    ("apply", "params", "x", "message"),
    [
        (lambda p, x: (x @ p).sum(), np.ones(4), X, "a row for each"),
        (lambda p, x: x @ p, np.ones(4, int), X, "floating-point"),
        (lambda p, x: x @ p, np.ones(4), X * np.nan, "nan"),
        (lambda p, x: x[0] @ p, np.ones(4), (X, X[:2]), "equally many rows"),
    ],
)
def test_bad_input(apply, params, x, message):
    with pytest.raises(InputError, match=message):
        kernels.empirical(apply, params, x)
