"""Weights that are no independent draws are refused, and draws are not."""

import numpy as np
import pytest
import torch
from torch import nn as tn

import nnft
from nnft import nn
from nnft.errors import InputError, NoTheoryError
from nnft.nn._convert.sigmas import with_pooled_sigmas
from nnft.nn._convert.structure import structure_in

RNG = np.random.default_rng(0)
W = RNG.normal(size=(64, 72)).astype(np.float32)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (W * (np.arange(72) // 8 == 4), "larger than others"),
        (W * np.logspace(-1, 1, 64)[:, None], "larger than others"),
        (W - W.mean(1, keepdims=True), "sum to zero"),
        (np.block([[W, W], [-W, -W]]), "in pairs"),
        (RNG.normal(size=(300, 300)) * (RNG.random((300, 300)) < 0.2), "sparse"),
    ],
)
def test_structure_is_found(weights, cause):
    assert cause in structure_in(weights)


@pytest.mark.parametrize("shape", [(1, 16), (8, 2), (16, 9), (4, 8, 32), (64, 64), (3, 3000)])
def test_draws_have_none(shape):
    for draw in RNG.normal, lambda size: RNG.uniform(-1, 1, size):
        for _ in range(100):
            weights = draw(size=shape).astype(np.float32)
            assert structure_in(weights) is None
            assert structure_in(weights.astype(np.float16).astype(np.float32)) is None


def test_a_transposed_copy_is_refused():
    torch.manual_seed(0)
    model = tn.Sequential(tn.Linear(64, 64), tn.ReLU(), tn.Linear(64, 64))
    model[2].weight.data.copy_(model[0].weight.T)
    with pytest.raises(NoTheoryError, match=r"copy of `0\.weight`"):
        nn.from_model(model)


def test_images_with_their_channels_first_are_refused():
    torch.manual_seed(0)
    model = tn.Sequential(tn.Conv2d(3, 16, 3), tn.ReLU(), tn.AdaptiveAvgPool2d(1), tn.Flatten())
    net = nn.from_model(model, x := torch.randn(2, 3, 5, 5))
    with pytest.raises(InputError, match="3 channels last"):
        nnft.kernel(net, x.numpy())


def test_sigmas_are_pooled_only_within_their_errors():
    sigmas = [(1.4152, 0.101), (1.4160, 0.097), (1.4131, 0.3), (1.5, 0.1)]
    net = nn.Sequential(*(nn.Dense(256, w, b) for w, b in sigmas))
    pooled = with_pooled_sigmas(net, (256,)).layers
    assert [layer.sigma_w for layer in pooled] == pytest.approx([2**0.5] * 3 + [1.5])
    assert [layer.sigma_b for layer in pooled] == pytest.approx([0.0993, 0.0993, 0.3, 0.0993], 1e-3)
