"""`tune` changes what is at fault and nothing else, and never returns a worse model."""

import copy

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from nnft import models
from nnft.errors import InputError
from tests.adapters.test_frameworks import JAX, Scanned, in_torch, weights
from tests.models.torch_models import LABELS, TOKENS, X, cross_entropy, drawn, edited, llama, mlp

TEXT = {"input_ids": TOKENS, "labels": TOKENS}


def changed(model, repair):
    new = repair.model.state_dict()
    return {name for name, old in model.state_dict().items() if not torch.equal(old, new[name])}


@pytest.mark.parametrize(
    ("names", "edit"),
    [
        ("lm_head.weight", lambda w: w * np.nan),
        ("model.layers.1.mlp.down_proj.weight", lambda w: 1000 * w),
        ("model.layers.0.mlp.*.weight", torch.zeros_like),
        ("*.1.self_attn.[qk]_proj.weight", lambda w: 25 * w),
        ("lm_head.weight", lambda w: 90 * w),
    ],
)
def test_only_the_guilty_tensors_are_mended(names, edit):
    model, guilty = edited(llama(), names, edit)
    repair = models.tune(model, TEXT, steps=12)
    assert repair.succeeded and repair.method == "parameters" and repair.after.healthy
    assert changed(model, repair) == set(guilty)
    assert repair.losses.shape == (2, 12) and repair.losses[1, 0] < 1.3 * np.log(100)


def test_frozen_and_excluded_parameters_are_never_touched():
    model = mlp(20, nn.ReLU)
    model[0].requires_grad_(False)
    repair = models.tune(model, X, exclude=[model[2], "4", "6.w*", model[8].bias])
    kept = {f"{layer}.{kind}" for layer in (0, 2, 4) for kind in ("weight", "bias")}
    assert set(model.state_dict()) - changed(model, repair) >= kept | {"6.weight", "8.bias"}
    assert "10.weight" in changed(model, repair) and not repair.model[0].weight.requires_grad
    with pytest.raises(InputError, match="'head', which names no parameter"):
        models.tune(model, X, exclude="head")


def test_a_guilty_tensor_that_is_frozen_stays():
    model = edited(drawn(mlp(3, nn.Tanh), 1.0), "8.weight 6.weight", lambda w: 1000 * w)[0]
    repair = models.tune(model, X, exclude="6.weight")
    assert not repair.recipe and not repair.succeeded and "6.weight is frozen" in repair.summary


def trained(model, steps=150):
    batch, optimizer = (torch.tensor(X), torch.tensor(LABELS)), torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model, batch).backward()
        optimizer.step()
    return model


def test_trained_weights_are_recognised_however_they_were_loaded():
    model = mlp(8, nn.ReLU)
    assert not models.check(model, X).trained
    model.load_state_dict(trained(copy.deepcopy(model)).state_dict())
    repair = models.tune(model, X)
    assert repair.before.trained and not changed(model, repair) and "erase" in repair.summary
    found = models.check(edited(model, "4.bias", lambda b: b * np.nan)[0], X)
    assert found.suspects == ["4.bias"] and found.trainable is False


def test_a_trained_part_of_a_new_model_is_kept():
    model = nn.Sequential(*trained(mlp(3, nn.ReLU))[:4], *mlp(20, nn.ReLU)[2:])
    repair = models.tune(model, X)
    assert repair.recipe and not any(name[:2] in ("0.", "2.") for name in changed(model, repair))


def test_no_initialisation_is_taken_for_training():
    fills = nn.init.orthogonal_, nn.init.uniform_, nn.init.trunc_normal_, nn.init.eye_
    fills += (lambda w: nn.init.sparse_(w, 0.7), lambda w: w.copy_(w.sign()))
    for fill in fills:
        assert not models.check(edited(mlp(3, nn.ReLU), "*weight", fill)[0], X).trained
    assert not models.tune(mlp(12, nn.ReLU), X).after.trained


def test_a_repair_that_trains_worse_is_not_returned():
    model = mlp(12, nn.ReLU)

    def loss(model, x):  # it wants the constant outputs that the ordered model already has
        return model(x).var(0).mean()

    repair = models.tune(model, X, loss, steps=8)
    assert not changed(model, repair) and not repair.succeeded
    assert "trained no better" in repair.summary and repair.losses[1, -1] > repair.losses[0, -1]
    assert models.tune(model, (X, LABELS), cross_entropy).succeeded


def test_a_projection_shortcut_that_runs_after_its_branch():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.shortcut = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            return self.b(self.a(x).relu()) + self.shortcut(x)

    repair = models.tune(drawn(nn.Sequential(*(Block() for _ in range(20))), 1.3), X)
    assert repair.method == "branches" and repair.before.faulty
    last, x = repair.model[0], torch.tensor(X[:32])
    share = last.b(last.a(x).relu()).square().mean() / last.shortcut(x).square().mean()
    assert share.item() == pytest.approx(1 / 20, rel=0.01)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
    ],
)
def test_pruned_and_weight_normed_models_are_repaired(wrap):
    model = mlp(14, nn.Tanh)
    for layer in model[::2]:
        wrap(layer)
    repair = models.tune(model, (X, LABELS), cross_entropy, steps=10)
    assert repair.before.faulty and repair.succeeded
    assert not models.check(repair.model, X).faulty and models.check(model, X).faulty


@pytest.mark.parametrize("build", [in_torch, *JAX])
def test_the_recipe_is_code_that_gives_the_same_model(build):
    layers = [*weights(0.6, 0.1)]
    layers[3] = layers[3][0], layers[3][1] * np.nan
    model = build(layers, "relu")
    repair = models.tune(model, X)
    assert repair.succeeded and "nnft" not in repair.recipe.code
    names = {"variables": model[1]} if isinstance(model, tuple) else {"model": model}
    exec(str(repair.recipe), names)
    pasted = (model[0], names["variables"]) if isinstance(model, tuple) else names["model"]
    found = models.check(pasted, X[32:]).profile.variance.value
    np.testing.assert_allclose(found, repair.after.profile.variance.value, rtol=1e-5)


def test_the_code_for_scanned_layers():
    random, shapes = np.random.default_rng(0), jax.eval_shape(Scanned().init, jax.random.key(0), X)
    names = {
        "variables": jax.tree.map(lambda a: np.float32(random.normal(size=a.shape) / 5), shapes)
    }
    repair = models.tune((Scanned(), names["variables"]), X)
    exec(repair.recipe.code, names)
    assert repair.recipe and eqx.tree_equal(names["variables"], repair.model[1], rtol=1e-5)
