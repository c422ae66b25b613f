"""`models.kernel` against plain autograd, on small Hugging Face models."""

import pytest
import torch

from nnft import models
from nnft.errors import TooLargeError
from nnft.models._kernel.torch_models import features

from .autograd import assert_close, called, expected

pytestmark = pytest.mark.slow
SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
TEXT = dict(SIZES, vocab_size=5000, pad_token_id=0, bos_token_id=1, eos_token_id=2)
STAGES = dict(hidden_sizes=[4, 8], depths=[1, 1])
MODELS = {
    "GPT2LMHeadModel": TEXT,
    "LlamaForCausalLM": dict(TEXT, num_key_value_heads=1),
    "Gemma2ForCausalLM": dict(TEXT, num_key_value_heads=1, head_dim=8),
    "OPTForCausalLM": dict(TEXT, ffn_dim=24, word_embed_proj_dim=16),
    "BertForMaskedLM": TEXT,
    "BertForSequenceClassification": TEXT,
    "T5EncoderModel": dict(vocab_size=5000, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2),
    "MambaForCausalLM": dict(TEXT, state_size=2),
    "MixtralForCausalLM": dict(
        TEXT, num_key_value_heads=1, num_local_experts=4, experts_implementation="eager"
    ),
    "ViTForImageClassification": dict(SIZES, image_size=16, patch_size=8),
    "SwinForImageClassification": dict(
        image_size=16, patch_size=2, embed_dim=4, depths=[2, 1], num_heads=[1, 2], window_size=4
    ),
    "ResNetForImageClassification": dict(STAGES, embedding_size=4, layer_type="basic"),
    "ConvNextForImageClassification": dict(STAGES, num_stages=2, layer_scale_init_value=0.5),
}


def made(name, **changes):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name] | changes)).double().eval()


@pytest.mark.parametrize("name", MODELS)
def test_against_autograd(name, monkeypatch):
    from transformers import BatchEncoding

    monkeypatch.delattr(features, "alone")
    model, keywords, call = made(name), {}, called
    if "Image" in name:
        x = batch = torch.randn(5, 3, 16, 16).double()
    else:
        mask = 1 * (torch.arange(6) < torch.tensor([6, 3, 4, 6, 2])[:, None])
        x = {"input_ids": torch.randint(3, 9, (5, 6)) * mask, "attention_mask": mask}
        batch = BatchEncoding(x)
    if "Classification" not in name:
        keywords = {"outputs": [4, 11], "position": -1}

        def call(model, x):
            return called(model, x)[:, x["attention_mask"].sum() - 1, [4, 11]]

    # Several of these take their norms or their softmax in float32.
    assert_close(models.kernel(model, batch, **keywords), expected(model, x, call=call), 1e-6)


def test_all_logits_are_refused():
    model = made("GPT2LMHeadModel", vocab_size=50257)
    with pytest.raises(TooLargeError, match=r"402,056 outputs.*position=-1"):
        models.kernel(model, torch.zeros(64, 8, dtype=int))


@pytest.mark.parametrize("length", [4, 3])
def test_the_position_of_an_encoder_and_decoder_is_the_decoders(length):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, ids = T5ForConditionalGeneration(config).double().eval(), torch.randint(1, 30, (2, 4))
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids[:, :length].flip(1)}
    wanted = expected(model, batch, call=lambda model, x: called(model, x)[:, -1, [3]])
    assert_close(models.kernel(model, batch, outputs=[3], position=-1), wanted, 1e-6)
