"""`check` measures what explicit Jacobians give, and names the phase."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from nnft import models
from nnft.errors import InputError
from tests.models.torch_models import (
    TOKENS,
    Residual,
    X,
    bert,
    drawn,
    gpt2,
    mlp,
    residual_mlp,
    same_measurements,
)
from tests.support import assert_within_errors


def exact_norm(function, x):
    """The squared Jacobian norm per output unit, averaged over inputs."""
    jacobians = torch.func.vmap(torch.func.jacrev(function))(x)
    return jacobians.double().square().sum().item() / function(x).numel()


def test_measurements_match_explicit_jacobians_and_cosines():
    model, x = drawn(mlp(4, nn.Tanh), 1.5, 0.3), torch.tensor(X)
    profile = models.check(model, x, probes=16).profile
    with torch.no_grad():
        values = [x] + [model[: 2 * layer + 1](x) for layer in range(4)]
        blocks = [model[:1]] + [model[2 * layer - 1 : 2 * layer + 1] for layer in range(1, 4)]
        exact = [exact_norm(block, h) for block, h in zip(blocks, values, strict=False)]
        gain = exact_norm(model[:7], x)
    assert_within_errors(profile.jacobian, exact)
    assert_within_errors(profile.log10_gain, np.log10(gain))
    assert np.all(profile.jacobian.error < 0.04 * profile.jacobian.value)
    np.testing.assert_allclose(profile.variance.value, [h.square().mean() for h in values], 1e-5)
    cosines = [torch.cosine_similarity(h[:, None], h, dim=2) for h in values]
    expected = [c[~torch.eye(64, dtype=bool)].mean() for c in cosines]
    np.testing.assert_allclose(profile.correlation.value, expected, atol=1e-6)


def test_errors_match_the_spread_over_batches():
    model, rng = drawn(mlp(3, nn.ReLU), 1.4, 0.5), np.random.default_rng(1)
    runs = [models.check(model, rng.normal(size=(24, 32)), seed=i).profile for i in range(60)]
    for name, entry in ("variance", 3), ("correlation", 3), ("jacobian", 2), ("log10_gradient", 0):
        found = [getattr(profile, name)[entry] for profile in runs]
        ratio = np.std([e.value for e in found], ddof=1) / np.mean([e.error for e in found])
        assert abs(np.log(ratio)) < 4 / np.sqrt(2 * 59), name


@pytest.mark.parametrize(
    ("activation", "sigma_w", "phase", "flags", "trainable"),
    [
        (nn.Tanh, 0.6, "ordered", [], False),
        (nn.Tanh, 1.1, "critical", [], True),
        (nn.Tanh, 3.0, "chaotic", [], False),
        (nn.ReLU, 2**0.5, "critical", ["input collapse"], True),
        (nn.ReLU, 2.0, "chaotic", ["exploding variance", "input collapse"], False),
    ],
)
def test_phases_and_flags(activation, sigma_w, phase, flags, trainable):
    found = models.check(drawn(mlp(30, activation, width=128), sigma_w), X)
    assert (found.phase, found.flags, found.trainable) == (phase, flags, trainable)
    assert found.healthy == (found.first_bad_block is None) == (phase == "critical" and not flags)
    assert phase in str(found).lower()


def test_biases_hide_the_decay_from_the_variance_but_not_from_the_gain():
    found = models.check(mlp(50, nn.Tanh), X)
    assert found.profile.variance.value[-1] > 1e-3 and found.profile.log10_gain.value < -20
    assert (found.phase, found.flags) == ("ordered", ["input collapse"])


def test_one_bad_layer_is_named_even_if_a_later_one_makes_up_for_it():
    model = drawn(mlp(10, nn.ReLU), 2**0.5)
    model[8].weight.data *= 1e-3
    assert models.check(model, X).first_bad_block == "8"
    model[14].weight.data *= 1e3
    assert not models.check(model, X).healthy
    model[8].weight.data *= 0
    found = models.check(model, X)
    assert (found.phase, found.first_bad_block) == ("ordered", "8")


def test_a_gain_at_the_edge_of_the_band_needs_enough_inputs():
    model, x = drawn(mlp(12, nn.ReLU, width=8), 2**0.5), torch.tensor(X)
    model[12].weight.data *= (0.01 / exact_norm(model[:23], x)) ** 0.5
    few = [models.check(model, rows, probes=1).phase for rows in x.view(16, 4, 32)]
    assert "undetermined" in few
    assert models.check(model, x, probes=32).phase != "undetermined"


def test_overflow_is_a_verdict_and_not_a_crash():
    found = models.check(drawn(mlp(30, nn.ReLU), 100.0), X)
    assert found.phase == "chaotic" and "exploding variance" in found.flags
    assert "overflow" in str(found) and np.isnan(found.profile.jacobian.value[-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_gain_survives_underflow_in_any_precision(dtype):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(60)))
    for layer in model:
        nn.init.orthogonal_(layer.weight, gain=0.1)
    found = models.check(model.to(dtype), X)
    assert found.profile.log10_gain.value == pytest.approx(-120, abs=0.05)
    assert "e-12" in str(found)


def test_residual_networks_are_judged_by_growth_with_depth():
    normalised = models.check(residual_mlp(50, nn.LayerNorm, 128), X)
    assert normalised.residual and normalised.healthy and normalised.phase == "critical"
    assert normalised.blocks == [str(block) for block in range(1, 51)]
    late = np.arange(10, 51)
    assert np.mean(late * (normalised.profile.jacobian.value[9:] - 1)) == pytest.approx(1, abs=0.2)
    assert models.check(residual_mlp(150, nn.LayerNorm), X / 3).phase == "critical"  # G > 100

    bare = models.check(residual_mlp(30), X)
    assert (bare.phase, bare.flags[0], bare.trainable) == ("chaotic", "exploding variance", False)
    assert abs(bare.profile.log10_relative_gain.value) < 1  # which alone would look healthy


def test_token_collapse_is_flagged_although_the_gain_is_healthy_and_no_product_of_j():
    found = models.check(drawn(bert(24), 1.0), TOKENS)
    assert found.phase == "critical" and "token collapse" in found.flags
    assert np.log10(found.profile.jacobian.value).sum() < found.profile.log10_gain.value - 3
    assert models.check(bert(24), TOKENS).healthy


def test_blocks_can_be_chosen_and_never_end_inside_a_branch():
    model = residual_mlp(6)
    found = models.check(model, X)
    for blocks in list(model[1:7]), "[1-6]", "*.branch.1":
        same_measurements(models.check(model, X, blocks=blocks), found)
    assert models.check(model, X, blocks=["2", "4", "6"]).blocks == ["2", "4", "6"]
    with pytest.raises(InputError, match=r"names no module.*This model has 0, 1"):
        models.check(model, X, blocks="encoder")
    with pytest.raises(InputError, match="no part of the model"):
        models.check(model, X, blocks=[nn.ReLU()])


def test_sums_and_activations_written_in_forward_are_followed():
    class Loop(nn.Module):
        def __init__(self, modular):
            super().__init__()
            self.stem = modular[0]
            self.up = nn.ModuleList(block.branch[1] for block in modular[1:-1])
            self.down = nn.ModuleList(block.branch[3] for block in modular[1:-1])

        def forward(self, x):
            x = self.stem(x)
            for up, down in zip(self.up, self.down, strict=True):
                branch = down(torch.relu(x @ up.weight.T + up.bias))
                branch += x
                x = branch
            return x

    modular = residual_mlp(5)
    same_measurements(models.check(Loop(modular), X), models.check(modular, X))


def test_stages_of_different_sizes_and_projection_shortcuts():
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 3])
    torch.manual_seed(0)
    found = models.check(ResNetModel(config), torch.randn(8, 3, 32, 32))
    places = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]
    assert found.blocks == [f"encoder.stages.{stage}.layers.{layer}" for stage, layer in places]
    assert found.residual and found.profile.token_correlation is None


def test_a_change_of_scale_between_stages_is_no_decay():
    model = residual_mlp(8, nn.LayerNorm)
    model[4] = drawn(nn.Linear(64, 64), 0.035)
    for block in model[5:-1]:
        block.branch[3].weight.data *= 0.02
    found = models.check(model, X)
    assert found.profile.log10_gain.value < -2 and found.healthy
    model[4].weight.data *= 1e-3
    assert models.check(model, X).phase == "ordered"


def test_an_encoder_beside_a_decoder_is_named_and_can_be_chosen():
    torch.manual_seed(0)
    model, batch = nn.Transformer(32, 2, 2, 3, 32, batch_first=True), tuple(X.reshape(2, 8, 4, 32))
    found = models.check(model, batch)
    assert found.blocks == [f"decoder.layers.{block}" for block in range(3)]
    assert any("encoder.layers.0, encoder.layers.1" in note for note in found.notes)
    assert len(models.check(model, batch, blocks=model.encoder.layers).blocks) == 2


def test_the_gain_of_a_u_net_takes_in_its_skips():
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.middle, self.up = nn.Linear(32, 32), mlp(2, nn.Tanh), nn.Linear(42, 42)
            self.last = nn.Linear(42, 42)

        def forward(self, x):
            x = self.down(x)
            return self.last(self.up(torch.cat([x, self.middle(x)], -1)).tanh())

    model = drawn(UNet(), 1.2)
    found = models.check(model, X, probes=8)
    assert found.blocks == ["down", "middle.0", "middle.2", "middle.4", "up", "last"]
    assert found.profile.on_trunk.tolist() == [True, True, False, False, False, True, True]
    assert_within_errors(found.profile.log10_gain, np.log10(exact_norm(model, torch.tensor(X))))


def test_hugging_face_containers_integer_tokens_and_frozen_weights():
    model = gpt2()
    found = models.check(model, {"input_ids": TOKENS}, mode="eval")
    assert found.blocks == [f"transformer.h.{block}" for block in range(4)]
    assert found.healthy and not found.trained
    assert any("wte.weight is both an embedding" in note for note in found.notes)
    states = model.eval()(torch.tensor(TOKENS), output_hidden_states=True).hidden_states
    expected = [state.square().mean().item() for state in states[:-1]]
    np.testing.assert_allclose(found.profile.variance.value[:-1], expected, rtol=1e-5)
    model.requires_grad_(False)
    with torch.inference_mode():
        same_measurements(models.check(model, TOKENS, mode="eval", blocks="transformer.h"), found)


def test_padding_is_left_out():
    model, mask = bert(), np.arange(12) < np.array([12, 9, 5, 12, 7, 3, 10, 8])[:, None]
    batches = [
        {"input_ids": np.where(mask, TOKENS, filler), "attention_mask": mask.astype(int)}
        for filler in (0, 77)
    ]
    found = models.check(model, batches[0])
    same_measurements(found, models.check(model, batches[1]))
    same_measurements(found, models.check(model, tuple(batches[1].values()), mask=mask))
    last = model(**{k: torch.tensor(v) for k, v in batches[0].items()})[0].detach()
    rows = [
        nn.functional.normalize(row[:n], dim=1) for row, n in zip(last, mask.sum(1), strict=True)
    ]
    expected = np.mean([((r @ r.T).sum() - len(r)) / (len(r) * (len(r) - 1)) for r in rows])
    assert found.profile.token_correlation.value[-1] == pytest.approx(expected, abs=1e-6)


def test_in_place_layers_change_neither_the_measurements_nor_the_batch():
    x = torch.tensor(X).view(16, 4, 32)
    in_place = nn.Sequential(nn.ReLU(True), mlp(6, lambda: nn.ReLU(True)))
    plain = nn.Sequential(nn.ReLU(), mlp(6, nn.ReLU))
    same_measurements(models.check(in_place, x), models.check(plain, x))
    assert np.array_equal(x.view(64, 32), X)


def test_batch_norm_is_measured_as_in_training():
    model = mlp(20, lambda: nn.BatchNorm1d(128), nn.ReLU, width=128).eval()
    found, small = models.check(model, X), models.check(model, X[:4], probes=16)
    assert found.profile.chi.value == pytest.approx(np.pi / (np.pi - 1), rel=0.05)
    assert models.check(model, X, mode="eval").profile.chi.value == pytest.approx(1 / 6, rel=0.15)
    assert small.profile.chi.value > 1.2 * found.profile.chi.value
    assert "overstate" in small.notes[0] and "overstate" not in found.notes[0]
    assert models.check(model[:19], 255 * X).phase == "critical"  # the inputs' scale is undone


def test_dropout_is_stated_and_seeded():
    model = drawn(mlp(12, nn.ReLU, lambda: nn.Dropout(0.2), width=256), 2**0.5)
    on, off = models.check(model, X), models.check(model, X, mode="eval")
    assert on.profile.chi.value / off.profile.chi.value == pytest.approx(1.25, rel=0.05)
    assert "Dropout is on" in on.notes[0] and not off.notes
    assert str(on) == str(models.check(model, X)) != str(models.check(model, X, seed=1))


@pytest.mark.parametrize("job", [models.check, models.tune])
def test_the_model_and_the_random_state_are_left_as_they_were(job):
    model = mlp(20, lambda: nn.BatchNorm1d(64), nn.ReLU, lambda: nn.Dropout(0.1))
    model[1].eval()
    model.register_forward_hook(lambda *_: (random.random(), np.random.rand(), None)[2])  # noqa: NPY002

    def state():
        modes = [module.training for module in model.modules()]
        numpy_state = np.random.get_state()  # noqa: NPY002
        generators = torch.get_rng_state().tolist(), random.getstate(), numpy_state[1].tolist()
        return modes, generators, numpy_state[2], [p.grad for p in model.parameters()]

    before, weights = state(), copy.deepcopy(model.state_dict())
    job(model, X)
    with pytest.raises(InputError, match=r"failed on a batch of shape \(\d+, 5\)"):
        job(model, X[:, :5])
    assert state() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_built_in_transformers_in_either_layout():
    def encoder(batch_first):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=batch_first)
        return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    x = X.reshape(8, 8, 32)  # as many tokens as inputs
    found = models.check(encoder(True), x, mode="eval")
    assert found.blocks == ["layers.0", "layers.1", "layers.2"]
    assert any("8 weight matrices" in note and "copies" in note for note in found.notes)
    other = models.check(encoder(False), x, mode="eval", call=lambda m, x: m(x.transpose(0, 1)))
    same_measurements(other, found)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_fused_recurrent_layers_are_followed_step_by_step(kind):
    torch.manual_seed(0)
    x, outputs = torch.tensor(X).view(16, 16, 8), []
    found = models.check(kind(8, 24, batch_first=True), x)
    assert len(found.blocks) == 16 and found.phase == "ordered"
    assert found.trainable and "forgotten" in found.reason

    model = kind(8, 24, num_layers=2, bidirectional=True, batch_first=True)
    models.check(model, x, call=lambda model, x: outputs.append(model(x)) or outputs[-1])
    torch.testing.assert_close(outputs[0], model(x))


def test_massive_activations_are_reported_apart():
    class Sink(nn.Module):
        def forward(self, x):
            return x + 300 * torch.outer(torch.arange(16) == 0, torch.arange(32) == 5)

    blocks = [Residual(nn.LayerNorm(32), nn.Linear(32, 32)) for _ in range(4)]
    model = drawn(nn.Sequential(blocks[0], Sink(), *blocks[1:]), 0.5)
    found = models.check(model, X.reshape(4, 16, 32))
    assert found.profile.variance.value[-1] > 150 and found.profile.median_variance[-1] < 3
    assert found.profile.channel_share[-1] > 0.98 and "Massive" in found.notes[-1]
    assert "exploding variance" not in found.flags


def test_trained_models_are_described_and_not_judged(tmp_path):
    model = drawn(bert(12), 1.0)
    assert models.check(model, TOKENS).flags
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    for found in models.check(loaded, TOKENS), models.check(model, TOKENS, trained=True):
        assert (found.phase, found.flags, found.trainable) == ("undetermined", [], None)
        assert found.mode == "eval" and len(found.profile.jacobian) == 12
    assert not models.tune(loaded, TOKENS).recipe
    assert not models.check(type(model)(loaded.config), TOKENS).trained


@pytest.mark.parametrize("depth", [5, 80])
def test_the_work_is_a_few_passes_at_any_depth(depth):
    from torch.profiler import profile

    def products(job):
        with profile() as record:
            job()
        return sum(event.name in ("aten::mm", "aten::addmm") for event in record.events())

    model = mlp(depth, nn.Tanh)
    one_pass = products(lambda: model(torch.tensor(X)).sum().backward())
    assert one_pass < products(lambda: models.check(model, X)) <= 3 * one_pass


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (nn.Linear, X, "but got the class Linear"),
        (nn.ReLU(), X, "No dense or convolutional weight"),
        (nn.LazyLinear(3), X, "lazy or meta"),
        (nn.Linear(32, 3), X[:1], "at least 2 inputs"),
        (nn.Linear(32, 3), 0 * X, "All inputs in `batch` are equal"),
        (nn.Linear(32, 3), "text", "must be an array"),
        (nn.Linear(32, 3), [[1.0], [1.0, 2.0]], "differ in length"),
        (nn.Linear(32, 3), np.where(np.arange(64)[:, None] == 9, np.nan, X), "Input 9 .* NaN"),
        (nn.Linear(32, 3), (X, np.arange(64)), "leave the labels out"),
        (nn.Linear(32, 3), {"input": X, "attention_mask": 0 * X}, "all padding"),
    ],
)
def test_bad_input_is_explained(model, batch, message):
    with pytest.raises(InputError, match=message):
        models.check(model, batch)
