"""Residual networks, transformers and recurrent models. Each conversion carries its own proof."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn as tn

from nnft import nn
from nnft._pytrees import replaced
from nnft.errors import NnftWarning, NoTheoryError

from . import zoo
from .test_from_model import KEY, Step, kinds

MASK = np.array([[1, 1, 1, 1], [1, 1, 1, 0]])


def attention_of(net):
    return next(layer for layer in net.walk() if isinstance(layer, nn.Attention))


def test_hand_written_attention_norms_and_gelu():
    def forward(x, qkv, out, up):
        n = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-3).sqrt()
        q, k, v = qkv(n).view(len(x), 4, 3, 2, 6).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / 6).masked_fill(torch.ones(4, 4).triu(1) == 1, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
        heads = weights / weights.sum(-1, keepdim=True) @ v
        z = up(x + out(heads.transpose(1, 2).flatten(2)))
        return 0.5 * z * (1 + torch.erf(z / math.sqrt(2)))

    parts = dict(qkv=tn.Linear(3, 36, bias=False), out=tn.Linear(12, 3), up=tn.Linear(3, 5))
    net = nn.from_model(Step(forward, **parts), zoo.SEQUENCES)
    assert kinds(net) == ["Residual", "Dense", "Gelu"]
    norm, attention = net.layers[0].layers
    assert (norm.eps, attention.heads, attention.key_dim, attention.causal) == (1e-3, 2, 6, True)
    assert attention.logit_scale == pytest.approx(6**-0.5, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ResNet", "ConvNeXt", "ViT", "Equinox transformer"])
def test_every_parameter_finds_its_layer(name):
    case = zoo.CASES[name]
    model = zoo.drawn(case, 16, 0)
    net = nn.from_model(model, case.x)
    is_torch = isinstance(model, tn.Module)
    parameters = (
        model.parameters() if is_torch else jax.tree.leaves(eqx.filter(model, eqx.is_array))
    )
    count = sum(math.prod(parameter.shape) for parameter in parameters)
    assert net.parameter_count(case.inputs.shape[1:]) == count


@pytest.mark.slow
def test_rotary_embeddings_groups_windows_and_padding():
    rope = dict(rope_type="default", rope_theta=500.0)
    model = zoo.llama(16, "MistralModel", sliding_window=2, rope_parameters=rope)
    found = attention_of(nn.from_model(model, dict(input_ids=zoo.IDS, attention_mask=MASK)))
    assert (found.rotary, found.heads, found.kv_heads, found.window) == (500, 4, 2, 2)
    stretched = zoo.llama(16, rope_parameters=rope | dict(rope_type="linear", factor=2.0))
    with pytest.raises(NoTheoryError, match="rotary frequencies are rescaled"):
        nn.from_model(stretched, zoo.IDS)


@pytest.mark.slow
def test_a_tied_head_and_attention_dropout_are_announced():
    model = zoo.gpt2(16, "GPT2LMHeadModel", dropout=0.1)
    with pytest.warns(NnftWarning) as caught:
        net = nn.from_model(model, zoo.IDS)
    said = " ".join(str(warning.message) for warning in caught)
    assert "in eval mode" in said and "tied to `transformer.wte.weight`" in said
    assert net.output_shape((4, 1)) == (4, 16) and model.training
    with pytest.raises(NoTheoryError, match=r"h\.0\.attn`: it is dropout of the attention weights"):
        nn.from_model(model, zoo.IDS, mode="train")


@pytest.mark.slow
def test_what_transformers_do_beyond_the_layers_is_named():
    types = dict(input_ids=zoo.IDS, token_type_ids=1 - MASK)
    alibi = zoo.from_config("BloomModel", vocab_size=20, hidden_size=8, n_layer=1, n_head=2)
    time_first = tn.TransformerEncoderLayer(3, 1, 4, 0.0)
    for model, example, cause in [
        (zoo.bert(16), types, "token_type_embeddings.weight`: it adds other vectors to other"),
        (alibi, zoo.IDS, "ALiBi"),
        (time_first, zoo.SEQUENCES, "batch_first=False"),
        (zoo.Recurrent(4, tn.GRU), zoo.IDS, "reset gate multiplies a bias"),
        (zoo.Recurrent(4, bidirectional=True), zoo.IDS, "bidirectional"),
    ]:
        with pytest.raises(NoTheoryError, match=cause):
            nn.from_model(model, example)


@pytest.mark.slow
def test_cells_in_scans_and_loops():
    def loop(x, cell):
        state = None
        for step in x.unbind(1):
            state = cell(step, state)
        return state[0]

    looped = nn.from_model(Step(loop, cell=tn.LSTMCell(3, 8)), zoo.SEQUENCES)
    assert (kinds(looped), looped.layers[0].bias_rate) == (["Lstm", "Slice"], 2)
    assert kinds(nn.from_model(linen.RNN(linen.OptimizedLSTMCell(8)), zoo.SEQUENCES)) == ["Lstm"]
    with pytest.raises(NoTheoryError, match="misses its value"):
        nn.from_model(linen.RNN(linen.LSTMCell(8, gate_fn=jnp.cos)), zoo.SEQUENCES)


@pytest.mark.slow
def test_a_function_that_scans_over_blocks():
    def apply(params, x):
        def block(h, weights):
            return h + jnp.tanh(h / jnp.sqrt(jnp.mean(h**2, -1, keepdims=True))) @ weights, None

        return jax.lax.scan(block, x, params)[0]

    net = nn.from_model((apply, jax.random.normal(KEY, (3, 8, 8))), (8,))
    assert [kinds(block.branch) for block in net.layers] == [["RmsNorm", "Tanh", "Dense"]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "LSTM"])
def test_real_kernels_approach_the_calculated_ones(name):
    narrow, _, _ = zoo.kernel_gaps(zoo.CASES[name], 16, 16)
    wide, _, sigmas = zoo.kernel_gaps(zoo.CASES[name], 256, 16)
    assert np.all(wide < narrow / 2) and np.all(sigmas < 4)


@pytest.mark.slow
def test_that_comparison_sees_a_wrong_rate():
    def slower(net):
        return nn.Sequential(
            net.layers[0], replaced(net.layers[1], weight_rate=0.8), *net.layers[2:]
        )

    assert zoo.kernel_gaps(zoo.CASES["LSTM"], 256, 16, slower)[2][1] > 4


@pytest.mark.slow
def test_token_correlations_match_the_check():
    calculated, measured, error = zoo.token_correlations(zoo.CASES["BERT"], 144, 12)
    assert abs(calculated.value - measured) < 4 * math.hypot(calculated.error, error) < 0.08
