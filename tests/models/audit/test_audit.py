"""Planted faults are found and named, and sound models are left in peace."""

import copy
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen
from torch import nn

from nnft import models
from nnft.errors import InputError
from tests.models.torch_models import (
    LABELS,
    TOKENS,
    Residual,
    X,
    cross_entropy,
    drawn,
    edited,
    llama,
    mlp,
)

TEXT = {"input_ids": TOKENS, "labels": TOKENS}


def sound_mlp(depth=4, activation=nn.ReLU):
    return drawn(mlp(depth, activation), 1.3)


LLAMA_BUGS = {
    "not finite": ("lm_head.weight", lambda w: w * np.nan),
    "no gradient": ("*_proj.weight", torch.zeros_like),
    "zero": ("model.norm.weight lm_head.weight", torch.zeros_like),
    "constant": ("model.layers.1.mlp.up_proj.weight", torch.ones_like),
    "symmetric units": ("model.layers.1.mlp.down_proj.weight", lambda w: w[:1].expand_as(w)),
    "out of scale": ("model.layers.2.self_attn.v_proj.weight", lambda w: 1000 * w),
    "saturated attention": ("*.1.self_attn.[qk]_proj.weight", lambda w: 25 * w),
    "initial loss": ("lm_head.weight", lambda w: 90 * w),
}


@pytest.mark.parametrize("batch", [TEXT, TOKENS], ids=["own loss", "no loss"])
@pytest.mark.parametrize("kind", LLAMA_BUGS)
def test_a_bug_in_a_llama_is_found_and_named(kind, batch):
    model, guilty = edited(llama(), *LLAMA_BUGS[kind])
    found = models.check(model, batch)
    assert found.faulty and found.findings[0].name == kind
    assert found.suspects[0] in guilty and found.suspects[0] in found.headline


def test_a_sound_llama_has_its_own_loss_and_no_suspect():
    found = models.check(llama(), TEXT)
    assert (
        found.healthy and not found.suspects and found.outlook == dict(adam="trains", sgd="trains")
    )
    assert found.loss == pytest.approx(
        llama()(**{k: torch.tensor(v) for k, v in TEXT.items()}).loss.item()
    )


def test_tied_embeddings_of_unit_size_give_a_loss_far_from_chance():
    model, _ = edited(llama(tie_word_embeddings=True), "*.embed_tokens.weight", torch.randn_like)
    for batch in TEXT, TOKENS:
        found = models.check(model, batch)
        assert found.suspects[0] == "model.embed_tokens.weight" and "4.61" in found.reason  # ln 100


def test_sizes_and_gradients_are_those_of_plain_autograd():
    model = sound_mlp()
    found = models.check(model, (X, LABELS), cross_entropy)
    cross_entropy(model, (torch.tensor(X), torch.tensor(LABELS))).backward()
    expected = [
        (n, p.square().mean().sqrt().item(), p.grad.square().mean().sqrt().item())
        for n, p in model.named_parameters()
    ]
    assert [p.name for p in found.parameters] == [name for name, *_ in expected]
    np.testing.assert_allclose([p[3:] for p in found.parameters], [e[1:] for e in expected], 1e-4)


@pytest.mark.parametrize(
    ("kind", "name", "edit"),
    [
        ("dead activation", "4.bias", lambda b: b - 7.5),
        ("zero", "0.weight", torch.zeros_like),
        ("out of scale", "2.weight", lambda w: 1e-5 * w),
        ("symmetric units", "2.weight", torch.rand_like),
        ("not finite", "2.weight", lambda w: w.where(w < w.max(), np.nan)),
    ],
)
def test_a_bug_in_an_mlp(kind, name, edit):
    found = models.check(edited(sound_mlp(), name, edit)[0], X)
    assert (found.findings[0].name, found.suspects[0]) == (kind, name)
    assert "exploding variance" not in found.flags or kind == "symmetric units"


def test_copied_units_that_can_never_part():
    model = sound_mlp(1)
    model[0].weight.data[32:] = model[0].weight.data[:32]
    assert models.check(model, X).healthy  # the next layer tells them apart
    model[2].weight.data[:, 32:] = model[2].weight.data[:, :32]
    assert "also in their gradients" in models.check(model, X).reason


def test_a_fault_in_the_stem_is_not_blamed_on_a_block():
    blocks = [Residual(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(4)]
    model = nn.Sequential(nn.Linear(32, 64, False), nn.BatchNorm1d(64), nn.ReLU(), *blocks)
    found = models.check(edited(model, "0.weight", torch.zeros_like)[0], X)
    assert (found.suspects[0], found.first_bad_block) == ("0.weight", None)
    assert found.phase == "undetermined" and found.trainable is False


def test_every_tower_is_audited_and_judged():
    class TwoTowers(nn.Module):
        def __init__(self):
            super().__init__()
            self.long, self.short = drawn(mlp(16, nn.Tanh), 1.1), mlp(14, nn.ReLU)

        def forward(self, x):
            return self.long(x) * self.short(x)

    found = models.check(TwoTowers(), X)
    assert found.phase == "critical" and found.faulty and found.suspects[0].startswith("short.")


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


def test_a_detached_branch_gets_no_gradient():
    branches = [Residual(nn.Linear(32, 32), *[Detach()] * (i == 1)) for i in range(3)]
    found = models.check(nn.Sequential(*branches), X)
    assert found.suspects == ["1.branch.0.weight"] and "never will" in found.reason


def test_zeros_that_training_will_leave_are_no_fault():
    class Lora(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = drawn(nn.Linear(32, 32), 1.0).requires_grad_(False)
            self.down, self.up = nn.Linear(32, 4, False), nn.Linear(4, 32, False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    branch = Residual(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32))
    model = nn.Sequential(Lora(), branch, nn.Linear(32, 10))
    edited(model, "0.up.weight 1.branch.3.weight 2.weight", torch.zeros_like)
    assert models.check(model, (X, LABELS), cross_entropy).healthy
    edited(model, "0.down.weight", torch.zeros_like)
    assert set(models.check(model, X).suspects) == {"0.down.weight", "0.up.weight"}


def test_a_weight_that_the_model_rescales_is_not_out_of_scale():
    class Equalised(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight) / self.in_features**0.5

    model = nn.Sequential(
        nn.Linear(32, 512), *[f for _ in range(3) for f in (nn.Tanh(), Equalised(512, 512))]
    )
    assert models.check(edited(model, "[246].weight", torch.randn_like)[0], X).healthy


def test_a_gradient_or_a_loss_that_is_not_finite_is_traced():
    class Root(nn.Module):
        def forward(self, x):
            return (x * (x > 0)).sqrt()

    found = models.check(nn.Sequential(nn.Linear(32, 8), Root(), nn.Linear(8, 10)), X)
    assert found.findings[0].name == "gradient not finite" and found.suspects[0][:2] == "0."
    found = models.check(sound_mlp(), X, lambda model, x: model(x).log().mean())
    assert "`log`, after 8." in found.reason and found.trainable is False


def test_unused_layers_are_a_mild_finding():
    model = sound_mlp()
    found = models.check(model, X, call=lambda model, x: model[4:](model[:2](x)))
    assert found.suspects == ["2.weight"] and not found.faulty


def lenet():
    torch.manual_seed(0)
    features = nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU()
    head = nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.Flatten(), *head)


@pytest.mark.parametrize("shift", [0, 1], ids=["centred", "positive"])
def test_ordinary_shallow_models_raise_no_alarm(shift):
    images = np.random.default_rng(0).normal(shift, size=(32, 1, 28, 28))
    for model, x in (mlp(4, nn.ReLU, width=256), X + shift), (lenet(), images):
        found = models.check(model, x)
        assert found.healthy and found.trainable and found.phase == "ordered"
        assert found.headline == "Mildly ordered: this model should train"


def test_the_outlook_under_each_optimiser_is_what_training_shows():
    x, y = torch.tensor(X), torch.tensor(X[:, :4].argmax(1))

    def final_loss(make):
        model = mlp(8, nn.ReLU)
        optimizer = make(model.parameters())
        for _ in range(200):
            optimizer.zero_grad()
            (loss := cross_entropy(model, (x, y))).backward()
            optimizer.step()
        return loss.item()

    assert models.check(mlp(8, nn.ReLU), X).outlook == dict(adam="trains", sgd="fails")
    assert final_loss(lambda p: torch.optim.Adam(p, 1e-3)) < 0.2
    assert final_loss(lambda p: torch.optim.SGD(p, 1e-2, 0.9)) > 1.3  # chance is ln 4


def test_a_forward_pass_that_writes_to_parameters_leaves_no_trace():
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.ready = nn.Parameter(torch.ones(16)), False

        def forward(self, x):
            if not self.ready:
                self.scale.data.copy_(1 / x.detach().std(0))
                self.ready = True
            return x * self.scale

    model = nn.Sequential(nn.EmbeddingBag(100, 16, max_norm=0.5), ActNorm(), nn.Linear(16, 3))
    before = copy.deepcopy(model.state_dict())
    models.check(model, TOKENS)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model[1].ready


def test_a_loss_must_be_one_number():
    with pytest.raises(InputError, match=r"one number, but returns shape \(64, 10\)"):
        models.check(sound_mlp(), X, lambda model, x: model(x))


class Attending(linen.Module):
    detached: bool = False

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(100, 32)(tokens)
        x += linen.MultiHeadDotProductAttention(2, name="attention")(linen.LayerNorm()(x))
        branch = linen.Dense(32, name="down")(linen.relu(linen.Dense(32, name="up")(x)))
        x += jax.lax.stop_gradient(branch) if self.detached else branch
        return linen.Dense(100, name="head")(linen.LayerNorm(name="norm")(x))


@cache
def attending_variables():
    return jax.jit(Attending().init)(jax.random.key(0), TOKENS)


def next_token(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens[:, ::-1]).mean()


def test_a_dead_relu6_is_found_in_flax():
    dead = linen.Dense(32, bias_init=linen.initializers.constant(-7.0))
    model = linen.Sequential([dead, linen.relu6, linen.Dense(4)])
    x = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
    found = models.check((model, model.init(jax.random.key(0), x)), x)
    assert "dead activation" in [finding.name for finding in found.findings]


@pytest.mark.parametrize("custom_rule", [False, True])
def test_attention_is_found_however_jax_differentiates_its_softmax(custom_rule):
    def sharpened(path, leaf):
        return leaf * (4 if path[-2].key in ("query", "key") else 1)

    model = Attending(), jax.tree.map_with_path(sharpened, attending_variables())
    with jax.softmax_custom_jvp(custom_rule):
        found = models.check(model, TOKENS, next_token)
    assert found.findings[0].name == "saturated attention"


@pytest.mark.parametrize(
    ("kind", "names", "edit"),
    [
        (None, "", None),
        ("not finite", "head.kernel", lambda w: w * np.nan),
        ("saturated attention", "attention.query.kernel attention.key.kernel", lambda w: 4 * w),
        ("dead activation", "up.bias", lambda b: b - 7),
        ("no gradient", "norm.scale head.kernel", lambda w: 0 * w),
        ("initial loss", "head.kernel", lambda w: 12 * w),
    ],
)
def test_bugs_in_flax(kind, names, edit):
    def planted(path, leaf):
        name = jax.tree_util.keystr(path[1:], simple=True, separator=".")
        return edit(np.asarray(leaf)) if name in names.split() else leaf

    model = Attending(), jax.tree.map_with_path(planted, attending_variables())
    found = models.check(model, TOKENS, next_token)
    assert [finding.name for finding in found.findings[:1]] == ([kind] if kind else [])
    assert set(found.suspects[:1]) <= set(names.split())


def test_a_stopped_branch_is_a_fault_and_a_stopped_parameter_is_frozen():
    found = models.check((Attending(detached=True), attending_variables()), TOKENS)
    assert found.suspects == ["down.kernel", "up.kernel"]

    class Fourier(eqx.Module):
        frequencies: jax.Array
        head: jax.Array

        def __call__(self, x):
            return self.head @ jnp.sin(jax.lax.stop_gradient(self.frequencies) @ x)

    found = models.check(Fourier(jnp.asarray(X[:16] / 5), jnp.asarray(X[16:26, :16] / 4)), X)
    assert found.healthy and "1 parameters are frozen: frequencies" in found.notes[0]
