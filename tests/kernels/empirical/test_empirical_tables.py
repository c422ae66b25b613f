"""Embedding tables cost only the rows that are looked up."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

from nnft import kernels
from nnft.kernels._analytic import assembly
from nnft.kernels._empirical.gradients import Lookups
from nnft.kernels._empirical.model import Model

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(80, 3))
TOKENS = np.array([[1, 1, 5], [5, 79, -1], [0, 7, 1], [7, 200, 0]])
pytestmark = pytest.mark.usefixtures("x64")


def pooled(h):
    return (jnp.sin(h) * jnp.arange(1, 4)[:, None]).sum(1)


LOOKUPS = {
    "take": lambda w, x: pooled(jnp.take(w, x, 0, mode="clip")),
    "filled": lambda w, x: pooled(jnp.take(w, x, 0, fill_value=1.0)),
    "scaled": lambda w, x: pooled((w * 3 / 7)[x % 80]),
    "one by one": lambda w, x: pooled(jax.vmap(jax.vmap(lambda i: w[i]))(x % 80)),
    "switched": lambda w, x: pooled(
        jnp.where(True, w, lax.stop_gradient(w))[x % 80] * jnp.where(False, w, 2.0)[x % 7]
    ),
    "twice": lambda w, x: pooled(w[x % 80] * w[(x + 4) % 80]),
    "positions": lambda w, x: pooled(w[x % 80] * w[1:6:2] + lax.dynamic_slice_in_dim(w, 4, 1)),
    "tied": lambda w, x: (pooled(w[x % 80]) @ w.T)[:, :6],
    "tied, at positions": lambda w, x: jnp.einsum("vd,btd->btv", 2 * w, w[x % 80])[..., 1:6:4],
}
OTHERS = {
    "part of a row": lambda w, x: pooled(w[x % 80, 1:]),
    "columns": lambda w, x: jnp.sin(w.T[x % 3]).sum(1)[:, :2],
    "also its norm": lambda w, x: pooled(w[x % 80]) / jnp.linalg.norm(w),
    "tied the other way": lambda w, x: (
        pooled(w[x % 80]) * (jnp.sin(x[:, :1] * np.arange(80.0)) @ w)
    ),
}


@pytest.mark.parametrize("name", LOOKUPS | OTHERS)
def test_lookups_match_the_jacobian(name):
    apply = (LOOKUPS | OTHERS)[name]
    J = np.reshape(jax.jit(jax.jacrev(apply))(TABLE, TOKENS), (len(TOKENS), -1, TABLE.size))
    expected = np.einsum("ion,jpn->ijop", J, J)

    @jax.jit
    def both(w):
        apart = kernels.pure_empirical(apply, w, TOKENS[:3], TOKENS, blocks=True)
        return apart.ntk, kernels.pure_empirical(apply, w, TOKENS).ntk

    apart, mean = both(TABLE)
    np.testing.assert_allclose(apart, expected[:3], atol=1e-10)
    np.testing.assert_allclose(mean, np.einsum("ijoo->ij", expected) / J.shape[1], atol=1e-10)
    (form,) = jax.eval_shape(Model(apply, TABLE).features, TOKENS).gradients
    assert isinstance(form, Lookups) == (name in LOOKUPS)


@pytest.mark.parametrize("library", ["flax", "equinox"])
def test_a_large_table_fits_a_small_budget(library):
    """f = mean(W[x]) R has the NTK |R|²/10 · (matching pairs of tokens)/tokens²."""
    table = jnp.zeros((32000, 512), jnp.float32)
    readout, x = RANDOM.normal(size=(512, 10)), RANDOM.integers(31950, 32000, size=(16, 12))

    def apply(table, x):
        if library == "flax":
            h = linen.Embed(32000, 512).apply({"params": {"embedding": table}}, x)
        else:
            h = jax.vmap(jax.vmap(eqx.nn.Embedding(weight=table)))(x)
        return h.mean(1) @ readout

    matches = (x[:, None, :, None] == x[None, :, None, :]).mean((2, 3))
    found = kernels.empirical(apply, table, x, memory="100MB")
    np.testing.assert_allclose(found.ntk, matches * (readout**2).sum() / 10)


def test_a_checkpoint_that_was_begun_with_smaller_blocks_continues(tmp_path, monkeypatch):
    """A table's whole gradient made the blocks of version 0.1.0 smaller."""
    module, path = sys.modules[kernels.empirical.__module__], tmp_path / "kernel.ckpt"
    table, ids = np.random.default_rng(0).normal(size=(9, 2)), np.arange(7) % 5
    write, written = assembly._write, []

    def write_two(*arguments):
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(write(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "_LARGEST_BLOCK", 2)
        patch.setattr(assembly, "_write", write_two)
        kernels.empirical(_looked_up, table, ids, checkpoint=path)
    found = kernels.empirical(_looked_up, table, ids, checkpoint=path)
    np.testing.assert_allclose(found.ntk, ids[:, None] == ids)
    np.testing.assert_allclose(found.nngp, table[ids] @ table[ids].T / 2)


def _looked_up(table, ids):
    return table[ids]
