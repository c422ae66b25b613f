"""Small models of the usual architectures at any width, and their kernels by autograd.

The tests use a few, and benchmarks/converted_models.py uses all.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import torch
import transformers
from flax import linen
from jax.flatten_util import ravel_pytree
from torch import nn as tn

import nnft
from nnft import kernels, models, nn

VOCABULARY = 20
IDS = np.array([[3, 7, 7, 11], [3, 5, 9, 7]])
SEQUENCES = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
IMAGES = np.random.default_rng(1).normal(size=(3, 3, 8, 8)).astype(np.float32)
OUTPUTS, DIRECTIONS, CHANNELS = 256, 3, 2**14


class Case(NamedTuple):
    make: Callable
    """From the width, which is a square: there are √width heads of √width channels."""
    x: np.ndarray
    call: Callable | None = None
    """Gives outputs of shape (inputs, units)."""
    blocks: str | None = None

    @property
    def inputs(self):
        """`x` as the converted network takes it."""
        if self.x.dtype.kind == "i":
            return self.x[..., None]
        return np.moveaxis(self.x, 1, -1) if self.x.ndim == 4 else self.x


def from_config(name, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def sizes(width):
    """Hugging Face draws weights with a fixed deviation, which must shrink as the model widens."""
    return dict(
        hidden_size=width,
        num_hidden_layers=2,
        num_attention_heads=math.isqrt(width),
        intermediate_size=2 * width,
        initializer_range=width**-0.5,
    )


NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def gpt2(width, head="GPT2Model", dropout=0.0):
    rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    ids = dict(vocab_size=VOCABULARY, n_positions=8, bos_token_id=0, eos_token_id=0)
    return from_config(head, n_inner=2 * width, **ids, **rates, **sizes(width))


def bert(width):
    settings = dict(vocab_size=VOCABULARY, max_position_embeddings=8)
    return from_config("BertModel", **settings, **NO_DROPOUT, **sizes(width))


def llama(width, name="LlamaModel", **settings):
    groups = dict(num_key_value_heads=math.isqrt(width) // 2, head_dim=math.isqrt(width))
    return from_config(name, vocab_size=VOCABULARY, **groups, **sizes(width), **settings)


def vit(width):
    settings = dict(image_size=8, patch_size=4, num_labels=OUTPUTS)
    return from_config("ViTForImageClassification", **settings, **NO_DROPOUT, **sizes(width))


def resnet(width):
    """One stage. After a second, a batch norm would see three numbers, and the NTK have no mean."""
    stages = dict(hidden_sizes=[width], depths=[2], layer_type="basic")
    name = "ResNetForImageClassification"
    return from_config(name, embedding_size=width // 2, num_labels=OUTPUTS, **stages)


def convnext(width):
    stages = dict(num_stages=2, hidden_sizes=[width, width], depths=[1, 1], patch_size=2)
    start = dict(layer_scale_init_value=0.5, initializer_range=width**-0.5, num_labels=OUTPUTS)
    return from_config("ConvNextForImageClassification", **stages, **start)


def vgg(width):
    def block(channels):
        return tn.Conv2d(channels, width, 3, padding=1), tn.ReLU(inplace=True), tn.MaxPool2d(2)

    head = tn.AdaptiveAvgPool2d(3), tn.Flatten(), tn.Linear(9 * width, OUTPUTS)
    model = tn.Sequential(*block(3), *block(width), *head)
    for layer in model[0], model[3]:
        tn.init.kaiming_normal_(layer.weight)
        tn.init.zeros_(layer.bias)
    return model


def encoder(width):
    layer = tn.TransformerEncoderLayer(width, math.isqrt(width), 2 * width, 0.0, batch_first=True)
    model = tn.Sequential(tn.Embedding(VOCABULARY, width), tn.TransformerEncoder(layer, 2))
    for block in model[1].layers:  # which would otherwise be copies of one layer
        for linear in block.linear1, block.linear2:
            linear.reset_parameters()
        for weight in block.self_attn.in_proj_weight, block.self_attn.out_proj.weight:
            tn.init.xavier_uniform_(weight)
    return model


class Recurrent(tn.Module):
    def __init__(self, width, cell=tn.LSTM, **settings):
        super().__init__()
        self.embedding = tn.Embedding(VOCABULARY, width)
        self.cell = cell(width, width, batch_first=True, **settings)

    def forward(self, ids):
        return self.cell(self.embedding(ids))[0]


class FlaxTransformer(linen.Module):
    width: int

    @linen.compact
    def __call__(self, ids):
        places = self.param("places", linen.initializers.normal(1.0), (ids.shape[1], self.width))
        h = linen.Embed(VOCABULARY, self.width, embedding_init=linen.initializers.normal(1.0))(ids)
        h, mask = h + places, linen.make_causal_mask(ids)
        attention = linen.MultiHeadDotProductAttention(math.isqrt(self.width))
        h += attention(linen.LayerNorm()(h), mask=mask)
        hidden = linen.gelu(linen.Dense(2 * self.width)(linen.RMSNorm()(h)))
        return linen.Dense(OUTPUTS)((h + linen.Dense(self.width)(hidden))[:, -1])


class EquinoxTransformer(eqx.Module):
    embedding: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    rotary: eqx.nn.RotaryPositionalEmbedding
    attention: eqx.nn.MultiheadAttention
    head: eqx.nn.MLP

    def __init__(self, width, key):
        keys, heads = jax.random.split(key, 3), math.isqrt(width)
        self.embedding = eqx.nn.Embedding(VOCABULARY, width, key=keys[0])
        self.norm, self.rotary = eqx.nn.LayerNorm(width), eqx.nn.RotaryPositionalEmbedding(heads)
        self.attention = eqx.nn.MultiheadAttention(heads, width, key=keys[1])
        self.head = eqx.nn.MLP(width, OUTPUTS, width, 1, jax.nn.silu, key=keys[2])

    def __call__(self, ids):
        h, turn = jax.vmap(self.embedding)(ids), jax.vmap(self.rotary, 1, 1)
        n = jax.vmap(self.norm)(h)
        h += self.attention(n, n, n, process_heads=lambda q, k, v: (turn(q), turn(k), v))
        return self.head(h.mean(0))


def _key():
    return jax.random.key(int(torch.randint(2**30, ())))


def flax_transformer(width):
    return (module := FlaxTransformer(width)), module.init(_key(), IDS)


def last_hidden(model, ids):
    return model(ids).last_hidden_state[:, -1]


def last(model, ids):
    return model(ids)[:, -1]


def logits(model, x):
    return model(x).logits


CASES = {
    "VGG": Case(vgg, IMAGES),
    "ResNet": Case(resnet, IMAGES, logits),
    "ConvNeXt": Case(convnext, IMAGES, logits),
    "ViT": Case(vit, IMAGES, logits, "vit.*layer*.*"),
    "GPT-2": Case(gpt2, IDS, last_hidden, "h.*"),
    "BERT": Case(bert, IDS, last_hidden, "encoder.layer.*"),
    "Llama": Case(llama, IDS, last_hidden, "layers.*"),
    "TransformerEncoder": Case(encoder, IDS, last, "1.layers.*"),
    "LSTM": Case(Recurrent, IDS, last),
    "GRU": Case(lambda width: Recurrent(width, tn.GRU, bias=False), IDS, last),
    "Flax transformer": Case(flax_transformer, IDS),
    "Equinox transformer": Case(lambda width: EquinoxTransformer(width, _key()), IDS),
}


def drawn(case, width, seed):
    torch.manual_seed(seed)
    return case.make(width)


@eqx.filter_jit
def _jax_pass(model, x, directions):
    def run(model):
        return model[0].apply(model[1], x) if isinstance(model, tuple) else jax.vmap(model)(x)

    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    flat, rebuilt = ravel_pytree(parameters)
    return run(model), jax.jacrev(
        lambda flat: directions @ run(eqx.combine(rebuilt(flat), rest)).T
    )(flat)


def _torch_pass(case, model, signs):
    x, parameters = torch.tensor(case.x), [*model.parameters()]
    outputs = case.call(model, x) if case.call else model(x)

    def gradient(output):
        parts = torch.autograd.grad(output, parameters, retain_graph=True, allow_unused=True)
        return np.concatenate([part.ravel() for part in parts if part is not None])

    projections = torch.tensor(signs(outputs.shape[1])) @ outputs.T
    return outputs.detach().numpy(), [np.stack([*map(gradient, row)]) for row in projections]


def autograd_kernels(case, width, seed):
    """The NNGP and NTK of one model. Random signs average the NTK over its outputs."""

    def signs(units):
        return np.random.default_rng(seed).choice(np.float32([-1, 1]), (DIRECTIONS, units))

    if isinstance(model := drawn(case, width, seed), tn.Module):
        outputs, jacobians = _torch_pass(case, model, signs)
    else:
        outputs, jacobians = map(np.asarray, _jax_pass(model, case.x, signs(OUTPUTS)))
    ntk = np.mean([jacobian @ jacobian.T for jacobian in jacobians], 0)
    return np.array([outputs @ outputs.T, ntk], float) / outputs.shape[1]


def kernel_gaps(case, width, draws, edit=lambda net: net):
    """For the NNGP and the NTK, how far real models are from the calculated kernel.

    Returns the root mean square over models, the gap of their mean, and the largest gap of an
    entry of that mean in standard errors. The first two are relative, in the Frobenius norm.
    """
    net = edit(nn.from_model(drawn(case, width, 0), case.x, call=case.call))
    calculated = kernels.limit(net, case.inputs, samples=CHANNELS)
    values, errors = (
        np.array([getattr(k, part) for k in calculated]) for part in ("value", "error")
    )
    real = np.array([autograd_kernels(case, width, 1 + n) for n in range(draws)])
    gaps = (real - values) / np.linalg.norm(values, axis=(1, 2), keepdims=True)
    sigmas = abs(real.mean(0) - values) / np.sqrt(real.var(0, ddof=1) / draws + errors**2)
    single = np.sqrt(np.mean(np.sum(gaps**2, (2, 3)), 0))
    return single, np.linalg.norm(gaps.mean(0), axis=(1, 2)), sigmas.max((1, 2))


def token_correlations(case, width, draws):
    """The mean cosine between an input's tokens after the last block: calculated, and measured."""
    layers = nn.from_model(drawn(case, width, 0), case.x, call=case.call).layers
    end = 1 + max(n for n, layer in enumerate(layers) if isinstance(layer, nn.Residual))
    post_norm = not isinstance(layers[end - 1].layers[0], nn.LayerNorm)
    trunk = nn.Sequential(*layers[: end + 2 * post_norm])

    def mean_cosine(kernel):
        own = np.einsum("aast->ast", kernel)
        norms = np.sqrt(np.einsum("ass->as", own))
        cosines = own / norms[:, :, None] / norms[:, None, :]
        return cosines[:, ~np.eye(own.shape[1], dtype=bool)].mean()

    nngp = kernels.limit(trunk, case.inputs, kind="nngp", samples=CHANNELS).nngp
    profiles = (
        models.check(drawn(case, width, 1 + n), case.x, blocks=[case.blocks]).profile
        for n in range(draws)
    )
    measured = np.array([profile.token_correlation.value[-1] for profile in profiles])
    error = measured.std(ddof=1) / math.sqrt(draws)
    return nnft.sampling.derive(mean_cosine, nngp), measured.mean(), error
