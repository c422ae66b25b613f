"""Each repair of all blocks does what it says."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from nnft import models
from nnft.errors import InputError
from tests.models.torch_models import TOKENS, X, bert, drawn, gpt2, mlp, residual_mlp


@pytest.mark.parametrize(
    ("activation", "method"),
    [(nn.Tanh, "orthogonal"), (nn.ReLU, "mirrored"), (nn.GELU, "mirrored")],
)
def test_plain_networks_get_the_repair_that_fits(activation, method):
    result = models.tune(mlp(30, activation), X)
    assert (result.before.phase, result.method, result.succeeded) == ("ordered", method, True)
    assert abs(result.after.profile.log10_gain.value) < 0.5
    assert result.after.profile.correlation.value[-1] < 0.1
    assert str(result.after) == str(models.check(result.model, X[32:]))  # the unseen half
    assert "0.bias, 2.bias, …, 60.bias: set to zero" in str(result)


def test_mirrored_weights_start_linear_and_follow_the_printed_recipe():
    result = models.tune(mlp(20, nn.ReLU), X)
    a, b = torch.tensor(X).chunk(2)
    torch.testing.assert_close(
        result.model(a - 2 * b), result.model(a) - 2 * result.model(b), atol=1e-4, rtol=0
    )
    assert "kron(U, [[1, -1], [-1, 1]]), with σw = 1.41" in " ".join(result.recipe.steps())
    weight = result.model[10].weight.detach().numpy()
    u = weight[::2, ::2]
    np.testing.assert_array_equal(weight, np.kron(u, [[1, -1], [-1, 1]]))
    np.testing.assert_allclose(u @ u.T, np.eye(32), atol=1e-5)


def test_a_repaired_network_learns_and_the_original_does_not():
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor((x - x.mean(0))[:, 16:48] / 5, dtype=torch.float32), torch.tensor(y)

    def accuracy(model):
        optimizer = torch.optim.SGD(model.parameters(), 3e-3, momentum=0.9)
        for rows in torch.arange(3200).view(100, 32) % 1400:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        return (model(x[1400:]).argmax(1) == y[1400:]).double().mean()

    model = mlp(20, nn.ReLU)
    assert accuracy(models.tune(model, x[:128]).model) > 0.7 > 0.2 > accuracy(model)


def test_rescaling_keeps_the_directions_and_sets_each_jacobian_to_one():
    model = mlp(20, nn.Tanh)
    result = models.tune(model, X, method="rescale", holdout=-X[:40])
    assert result.after.inputs == 40
    assert result.after.profile.chi.value == pytest.approx(1, abs=0.04)
    ratio = (result.model[10].weight / model[10].weight).detach()
    assert ratio.std() < 1e-5 < 1.5 < ratio.mean()


def test_convolutions_are_mirrored_too():
    torch.manual_seed(0)
    layers = [f for _ in range(12) for f in (nn.Conv1d(8, 8, 3, padding=1), nn.ReLU())]
    result = models.tune(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)), X.reshape(64, 8, 4)
    )
    assert result.method == "mirrored" and result.succeeded
    np.testing.assert_allclose(result.after.profile.jacobian.value[1:], 1, atol=0.2)


@pytest.mark.parametrize("model", [drawn(mlp(10, nn.Tanh), 1.1), residual_mlp(20, nn.LayerNorm)])
def test_a_healthy_model_is_left_alone(model):
    result = models.tune(model, X)
    assert result.method is None and not result.recipe and "Nothing was changed" in str(result)
    assert result.model is not model
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_residual_branches_are_scaled_by_the_root_of_the_depth():
    model = residual_mlp(36)
    result = models.tune(model, X, blocks=list(model[1:-1]))
    assert result.method == "branches" and result.succeeded
    assert 10**result.after.profile.log10_gain.value == pytest.approx(np.e, rel=0.3)
    changes = result.recipe.changes
    assert {name.split(".", 1)[1] for name in changes} == {"branch.3.weight"}
    assert np.mean([change.factor for change in changes.values()]) == pytest.approx(1 / 6, rel=0.15)


def test_token_collapse_is_repaired():
    result = models.tune(drawn(bert(24), 1.0), TOKENS)
    assert "token collapse" in result.before.flags and result.succeeded
    assert all("output.dense" in name for name in result.recipe.changes)


def test_tied_embeddings_stay_and_transposed_weights_are_found():
    model = gpt2(initializer_range=3.0)
    result = models.tune(model, TOKENS, method="branches")
    copy = result.model
    assert copy.lm_head.weight is copy.transformer.wte.weight
    assert torch.equal(copy.lm_head.weight, model.lm_head.weight)
    assert result.recipe.changes["transformer.h.0.mlp.c_fc.weight"].factor == pytest.approx(
        1 / (3 * 32**0.5), rel=0.1
    )


def test_fused_attention_and_identical_layers_are_repaired():
    layer = drawn(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), 1.5)
    model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    result = models.tune(model, X.reshape(8, 8, 32))
    assert "token collapse" in result.before.flags and result.succeeded
    assert result.recipe.changes["layers.0.self_attn.out_proj.weight"].factor < 0.5
    assert not any("copies" in note for note in result.after.notes)


def test_a_layer_that_is_called_ten_times_gets_one_scale():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), *[nn.Tanh(), nn.Linear(128, 128)] * 10)
    result = models.tune(model, X, method="rescale", probes=8)
    assert result.before.blocks[1:3] == ["2 #1", "2 #2"] and "10 times" in result.before.notes[0]
    assert np.log(result.after.profile.jacobian.value[1:]).mean() == pytest.approx(0, abs=0.03)


def test_a_recurrent_net_is_made_to_remember():
    torch.manual_seed(0)
    result = models.tune(nn.RNN(2, 32, batch_first=True, bias=False), X.reshape(64, 16, 2))
    assert result.before.phase == "ordered" and result.succeeded
    gated = models.tune(nn.LSTM(2, 32, batch_first=True), X.reshape(64, 16, 2))
    assert not gated.recipe and "forget gate" in gated.summary


def test_it_says_that_rescaling_cannot_help_with_batch_norm():
    model = mlp(30, lambda: nn.BatchNorm1d(64), nn.ReLU)
    result = models.tune(model, X, method="rescale")
    assert not result.succeeded and result.after.profile.chi.value > 1.4
    assert "not enough" in result.summary and "Rescaling cannot help" in result.summary


def test_a_fault_beyond_repair_is_admitted():
    class Round(nn.Module):
        def forward(self, x):
            return x.round()

    result = models.tune(mlp(4, Round), X)
    assert not result.succeeded and "No gradient gets through" in result.summary


def test_a_recipe_repairs_a_fresh_model_without_data():
    recipe = models.tune(mlp(30, nn.ReLU), X).recipe
    assert models.check(recipe.apply(mlp(30, nn.ReLU), seed=5), X).healthy
    with pytest.raises(InputError, match="another shape"):
        recipe.apply(mlp(30, nn.ReLU, width=16))
    with pytest.raises(InputError, match="needs a residual network"):
        models.tune(mlp(3, nn.ReLU), X, method="branches")


def test_notebooks_get_tables_in_which_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(32, 4))
    result = models.tune(model, X, method="rescale")
    for page in result._repr_html_(), result.before._repr_html_():
        assert "<table>" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert len(repr(result.before.profile)) < 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 1e60 * X.astype(float)}, "dtype ends at"),
        ({"batch": X[:, :0]}, "its inputs are empty"),
        ({"holdout": X * np.nan}, "of `holdout` holds NaN"),
        ({"trained": "no"}, "`trained` must be"),
        ({"call": "forward"}, "`call` must be"),
        ({"mask": "all"}, "`mask` must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        models.tune(**{"model": nn.Linear(32, 4), "batch": X} | options)
