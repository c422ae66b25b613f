"""The same weights in each framework give the same check, and agree with the theory."""

from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen

from nnft import models, theory
from nnft.errors import InputError
from tests.models.torch_models import X, mlp

KEY = jax.random.key(0)
WIDTH, DEPTH = 32, 12


@cache
def weights(sigma_w, sigma_b, width=WIDTH, depth=DEPTH):
    rng = np.random.default_rng(0)
    return [
        (
            np.float32(rng.normal(size=(fan_in, width)) * sigma_w / fan_in**0.5),
            np.float32(rng.normal(size=width) * sigma_b),
        )
        for fan_in in [32] + [width] * (depth - 1)
    ]


def in_torch(layers, name):
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[name]
    model = mlp(len(layers), activation, width=len(layers[0][1]))[:-1]
    for layer, (w, b) in zip(model[::2], layers, strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(w.T), torch.tensor(b)
    return model


def in_linen(layers, name):
    parts = [f for _, b in layers for f in (linen.Dense(len(b)), getattr(jax.nn, name))]
    params = {f"layers_{2 * i}": {"kernel": w, "bias": b} for i, (w, b) in enumerate(layers)}
    return linen.Sequential(parts), {"params": params}


def flax_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX


def in_nnx(layers, name):
    nnx = flax_nnx()
    parts, rngs = [], nnx.Rngs(0)
    for w, b in layers:
        given = {"kernel_init": lambda *_, w=w: w, "bias_init": lambda *_, b=b: b}
        parts += [nnx.Linear(*w.shape, **given, rngs=rngs), getattr(jax.nn, name)]
    return nnx.Sequential(*parts)


@cache
def empty_linear(*shape):
    return eqx.filter_eval_shape(eqx.nn.Linear, *shape, key=KEY)


def linear(w, b):
    """Equinox's own initialisation would be compiled for each shape."""
    return eqx.tree_at(lambda layer: (layer.weight, layer.bias), empty_linear(*w.shape), (w.T, b))


def in_equinox(layers, name):
    activation = eqx.nn.Lambda(getattr(jax.nn, name))
    return eqx.nn.Sequential([part for w, b in layers for part in (linear(w, b), activation)])


JAX = [in_linen, in_nnx, in_equinox]


@pytest.mark.parametrize("build", [in_torch, *JAX])
@pytest.mark.parametrize(("sigma_w", "sigma_b"), [(0.9, 0.3), (2.0, 0.3)])
def test_chi_agrees_with_the_fixed_point(build, sigma_w, sigma_b):
    point = theory.fixed_point("tanh", sigma_w, sigma_b)
    found = models.check(build(weights(sigma_w, sigma_b, 512, 24), "tanh"), X)
    late = found.profile.jacobian.value[8:]  # the layers are independent draws of the weights
    assert abs(late.mean() - point.chi_perp) < 4 * late.std(ddof=1) / 4 < 0.04 * point.chi_perp
    assert found.phase == point.phase


@pytest.mark.parametrize("build", JAX)
def test_checks_and_repairs_equal_those_in_pytorch(build):
    layers = weights(0.6, 0.1)
    model = build(layers, "relu")
    ours, theirs = models.tune(model, X), models.tune(in_torch(layers, "relu"), X)
    assert ours.method == theirs.method == "mirrored" and ours.succeeded
    assert type(ours.model) is type(model)
    again = models.check(model, X)  # the original is as it was
    for one, other in (again, theirs.before), (ours.after, theirs.after):
        for name in "variance", "jacobian", "log10_gradient":
            values = (getattr(found.profile, name).value for found in (one, other))
            np.testing.assert_allclose(*values, rtol=1e-3, atol=1e-4)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return x + linen.Dense(WIDTH)(linen.relu(2 * linen.Dense(WIDTH)(x))), None


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return linen.scan(linen.remat(Block), length=DEPTH, **axes)(name="stack")(x, None)[0]


def test_scanned_layers_are_checked_and_repaired_one_by_one():
    random, shapes = np.random.default_rng(0), jax.eval_shape(Scanned().init, KEY, X)
    drawn = jax.tree.map(lambda a: np.float32(random.normal(size=a.shape) / WIDTH**0.5), shapes)
    bound = Scanned().bind(drawn)
    result = models.tune(bound, X)
    assert result.before.blocks == [f"stack[{block}]" for block in range(DEPTH)]
    assert result.before.phase == "chaotic" and result.method == "branches" and result.succeeded
    assert result.before.profile.variance.value[-1] == pytest.approx(
        float(np.mean(bound(X) ** 2)), 1e-4
    )
    assert np.mean(np.square(result.model(X))) < 5


class LinenNorms(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        for _ in range(DEPTH):
            x = linen.BatchNorm(use_running_average=not train)(linen.Dense(WIDTH)(x))
            x = linen.Dropout(0.01, deterministic=not train)(linen.relu(x))
        return x


def nnx_norms():
    nnx = flax_nnx()
    rngs = nnx.Rngs(0)

    def layer():
        norm, dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.01, rngs=rngs)
        return nnx.Linear(WIDTH, WIDTH, rngs=rngs), norm, nnx.relu, dropout

    return nnx.Sequential(*(part for _ in range(DEPTH) for part in layer()))


def equinox_norms():
    def layer(w, b):
        norm = eqx.nn.BatchNorm(WIDTH, "b", mode="batch")
        return linear(w, b), norm, eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.01)

    parts = [part for w, b in weights(1, 0) for part in layer(w, b)]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(parts)


@pytest.mark.parametrize("make", [LinenNorms, nnx_norms, equinox_norms])
def test_state_and_randomness_run_in_training_mode_and_stay_untouched(make):
    def arrays():
        leaves = jax.tree.leaves(flax_nnx().state(model) if make is nnx_norms else model)
        return [id(leaf) for leaf in leaves]

    model = make()
    before, found = arrays(), models.check(model, X)
    assert len(found.blocks) == DEPTH and arrays() == before
    np.testing.assert_allclose(found.profile.variance.value[1:], 1, atol=1e-3)
    assert found.profile.chi.value == pytest.approx(np.pi / (np.pi - 1), rel=0.1)
    assert [note.split()[0] for note in found.notes] == ["Dropout", "Batch"]


def test_an_equinox_sequence_model_on_padded_tokens():
    class Model(eqx.Module):
        embed: eqx.nn.Embedding
        blocks: list

        def __call__(self, tokens, attention_mask):
            x = jax.vmap(self.embed)(tokens)
            for block in self.blocks:
                x = x + jax.vmap(block)(x)
            return x

    blocks = [linear(w[:8, :8], b[:8]) for w, b in weights(1, 0.1)[:3]]
    model = Model(eqx.nn.Embedding(weight=jnp.asarray(X[:, :8])), blocks)
    tokens, mask = np.arange(64).reshape(8, 8), np.arange(8) < np.arange(8)[:, None] // 2 + 4
    found = models.check(model, {"tokens": tokens, "attention_mask": mask}, blocks=blocks)
    assert found.blocks == ["blocks.0", "blocks.1", "blocks.2"] and found.residual
    h = X[tokens, :8]
    for block in blocks:
        h = h + h @ np.asarray(block.weight).T + np.asarray(block.bias)
    expected = np.mean([np.mean(row[real] ** 2) for row, real in zip(h, mask, strict=True)])
    assert found.profile.variance.value[-1] == pytest.approx(expected, rel=1e-5)


def test_a_failing_jax_model_is_explained():
    with pytest.raises(InputError, match=r"failed on a batch of shape \(64, 5\)"):
        models.check(in_equinox(weights(1, 0), "relu"), X[:, :5])


def test_a_surrogate_gradient_is_not_taken_for_relu():
    straight = jax.custom_jvp(jax.nn.relu)
    straight.defjvp(lambda x, dx: (straight(*x), dx[0]))
    layers = weights(1, 0, depth=2)
    parts = [linen.Dense(WIDTH), straight, linen.Dense(WIDTH)]
    found = models.check((linen.Sequential(parts), in_linen(layers, "relu")[1]), X)
    assert found.profile.jacobian.value[1] == pytest.approx(1, abs=0.2)  # ReLU's is ½
