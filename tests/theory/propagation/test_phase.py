"""The phases and critical scales of networks whose answers are known."""

import math

import numpy as np
import pytest

from nnft import nn, theory
from nnft.errors import NoTheoryError
from nnft.theory._propagation import budget
from nnft.theory._propagation.phase import study_depth
from tests.support import assert_within_errors

pytestmark = pytest.mark.slow

ROWS = np.random.default_rng(0).normal(size=(32, 8))
SEQUENCES = ROWS.reshape(2, -1, 8)[:, :4]


@pytest.fixture(autouse=True)
def without_u(monkeypatch):
    """It takes the longest to compile, and has tests of its own."""
    monkeypatch.setattr("nnft.theory._propagation.phase._with_coupling", lambda found, *_: found)


def study(net, x):
    return study_depth(net, nn.Inputs(x), seed=0, effort=0.2)


def ring(activation, sigma_w, sigma_b=0.0):
    return nn.cnn([8] * 17, activation, sigma_w, sigma_b, kernel=(3,), padding="circular")


@pytest.mark.parametrize(
    ("sigma_w", "phase"), [(1.2, "ordered"), (math.sqrt(2), "critical"), (1.7, "unstable")]
)
def test_a_relu_cnn_is_critical_at_root_two(sigma_w, phase):
    found = study(ring("relu", sigma_w), SEQUENCES)
    assert found.phase == phase
    assert_within_errors(found.laws["gain"].rate, math.log(sigma_w**2 / 2))
    assert_within_errors(found.critical.value, math.sqrt(2))


@pytest.mark.parametrize(("sigma_w", "phase"), [(1.0, "ordered"), (2.5, "chaotic")])
def test_a_tanh_cnn_has_the_phases_of_the_mlp(sigma_w, phase):
    found = study(ring("tanh", sigma_w, 0.3), SEQUENCES)
    assert found.phase == phase
    assert_within_errors(found.critical.value, theory.critical_init("tanh", 0.3).sigma_w, 0.005)


def test_an_unscaled_resnet_grows_exponentially():
    found = study(nn.resnet([8] * 16, scale=1.0), ROWS[:2])
    assert found.phase == "unstable"
    assert_within_errors(found.critical.value, math.sqrt(math.exp(1 / 16) - 1), 0.01)


def test_no_sigma_makes_batch_norm_critical():
    """The closed form for a batch of B, which tends to π/(π − 1) = 1.21²."""
    batch, cosine = 12, -1 / 11
    slope = 1 - math.acos(cosine) / math.pi
    overlap = math.sqrt(1 - cosine**2) / math.pi + slope * cosine
    factor = ((batch - 1 + slope) / (1 - overlap) - 1) / (batch - 3)
    found = study(nn.repeat(15, nn.Dense(8), nn.BatchNorm(), nn.Relu()), ROWS[:batch])
    assert (found.phase, found.critical.factor) == ("chaotic", None)
    assert_within_errors(found.laws["gain"].rate, math.log(factor))


def test_post_norm_tokens_collapse():
    found = study(nn.transformer([8] * 8, scaling="sqrt", norm="post"), SEQUENCES)
    assert (found.phase, found.tokens_collapse) == ("ordered", True)
    assert found.leading == "token_decorrelation"
    assert 0.2 < found.critical.value.value < 1


def test_a_few_pre_norm_blocks_are_continued_to_their_power():
    found = study(nn.resnet([8] * 2, norm=True), ROWS[:2])
    assert (found.phase, found.continued_to, found.critical) == ("critical", 32, None)


def test_a_linear_recurrence_is_critical_at_one():
    found = study(nn.rnn([8], "linear", 0.7, 0.0), ROWS.reshape(2, -1, 8)[:, :7])
    assert found.phase == "ordered"
    assert_within_errors(found.laws["gain_through_time"].rate, math.log(0.7**2))
    assert_within_errors(found.critical.value, 1.0)


def test_large_inputs_are_cut_and_shallow_networks_refused():
    part = budget.allowance(nn.cnn([8] * 4), nn.Inputs(np.ones((6, 512, 512, 1))), effort=1)
    assert len(part.inputs) == 2
    assert 16 <= part.inputs.shape[1] < 512
    with pytest.raises(NoTheoryError, match="fewer than 4 blocks"):
        theory.critical_scale(nn.mlp([8] * 2), ROWS)
