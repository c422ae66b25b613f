"""Parts that call no torch function are measured through, or named. They are never skipped."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nnft import models
from nnft.adapters.torch_models import fused_rnn, taping
from nnft.errors import InternalError
from tests.models.torch_models import TOKENS, X, drawn, edited, gpt2, mlp, same_measurements

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


@pytest.mark.parametrize("place", [0, 1, 10, 11, 26])
def test_a_scripted_layer_changes_no_measurement(place):
    model = mlp(13, nn.ReLU)
    expected = models.check(model, X)
    model[place] = torch.jit.script(model[place])
    found = models.check(model, X)
    same_measurements(found, expected)
    assert found.profile.log10_gain.value < -9 and found.trainable is False


def test_a_scripted_stack_is_named_and_left_as_it_was():
    inner = drawn(nn.Sequential(*mlp(3, lambda: nn.BatchNorm1d(64), nn.ReLU)[3:-1]), 1.0).eval()
    model = nn.Sequential(nn.Linear(32, 64), torch.jit.script(inner), nn.Linear(64, 3))
    before, found = copy.deepcopy(model.state_dict()), models.check(model, X)
    assert (found.phase, found.healthy, found.trainable) == ("undetermined", False, None)
    assert "1.0.weight" in found.reason and not found.faulty
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model[1].training
    assert models.check(torch.jit.script(mlp(14, nn.ReLU)), X).phase == "ordered"


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_blocks_are_measured_through(reentrant):
    model = gpt2()
    expected = models.check(model, TOKENS)
    renamed = getattr(model, "activation_checkpointing_enable", None)  # transformers 5.5 lacks it
    (renamed or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    same_measurements(models.check(model, TOKENS), expected)
    assert model.transformer.h[0].gradient_checkpointing

    def call(model, x):
        return model[7:](checkpoint(model[1:7], model[0](x), use_reentrant=reentrant))

    model = mlp(4, lambda: nn.BatchNorm1d(64), nn.Tanh)
    same_measurements(models.check(model, X, call=call), models.check(model, X))
    assert model[1].num_batches_tracked == 0


def test_a_reentrant_checkpoint_on_the_inputs_cuts_the_gradient_as_in_training():
    def call(model, x):
        return model[2:](checkpoint(model[:2], x, use_reentrant=True))

    assert models.check(drawn(mlp(3, nn.Tanh), 1.0), X, call=call).suspects == ["0.weight"]


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_backward_hooks_are_part_of_the_gain():
    model = drawn(mlp(8, nn.Tanh), 1.0)
    expected = models.check(model, X)
    for layer in model[2:]:
        layer.register_full_backward_hook(lambda *_: None)
    same_measurements(models.check(model, X), expected)
    model[7].register_full_backward_hook(lambda _, gradients, __: (1e-6 * gradients[0],))
    found = models.check(model, X)
    assert found.profile.log10_gain.value == pytest.approx(expected.profile.log10_gain.value - 12)


def test_a_part_without_a_graph_is_undetermined():
    def call(model, x):
        with torch.no_grad():
            x = model[:4](x)
        return model[4:](x)

    model = drawn(mlp(4, nn.Tanh), 1.0)
    model[:4].requires_grad_(False)
    found = models.check(model, X, call=call)
    assert found.phase == "undetermined" and "no_grad" in found.reason and not found.faulty


class Packed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(4, 24, batch_first=True, **options)

    def forward(self, x):
        lengths = torch.arange(len(x)) % 5 + x.shape[1] - 4
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        outputs, state = self.lstm(packed)
        return nn.utils.rnn.pad_packed_sequence(outputs, True)[0], *state


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{}, dict(num_layers=2, bidirectional=True, proj_size=6)])
def test_packed_sequences_are_followed_step_by_step(options):
    model, x, outputs = Packed(**options), torch.tensor(X).view(32, 16, 4), []
    found = models.check(model, x, call=lambda model, x: outputs.append(model(x)) or outputs[-1])
    torch.testing.assert_close(outputs[0], model(x))
    assert len(found.blocks) >= 15 and not found.faulty
    found = models.check(edited(model, "*weight*", lambda w: 3 * torch.randn_like(w))[0], x)
    assert found.faulty and "weight" in found.suspects[0]


def test_a_recording_that_differs_from_plain_autograd_is_not_judged(monkeypatch):
    def wrong(driven, fed_back, state):
        return (torch.tanh(0.01 * driven + fed_back),)

    monkeypatch.setitem(fused_rnn.UNROLLED, "rnn_tanh", lambda *a: fused_rnn._layers(wrong, *a))
    torch.manual_seed(0)
    found = models.check(nn.RNN(8, 24, batch_first=True), X.reshape(64, 4, 8))
    assert found.phase == "undetermined" and "plain autograd gives" in found.reason


def test_an_error_of_ours_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(taping, "_describe", lambda *_: {}[np.pi])
    with pytest.raises(InternalError, match=r"KeyError.*fault in nnft"):
        models.check(mlp(2, nn.ReLU), X)
