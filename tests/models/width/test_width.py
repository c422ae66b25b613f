"""`check_width` tells μP from parameterisations whose updates grow or vanish."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

from nnft import models
from nnft.errors import InputError
from tests.models.torch_models import X
from tests.support import assert_within_errors

WIDTHS = (32, 128, 512)


def standard(width):
    layers = nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 4))


def maximal_update(width):
    model = standard(width)
    model[2].bias.data *= 0
    model[4].weight.data *= (32 / width) ** 0.5
    return model


def scaled_adam(model, width):
    wide = [model[2].weight, model[4].weight]
    rest = [p for p in model.parameters() if all(p is not other for other in wide)]
    return torch.optim.Adam([{"params": wide, "lr": 0.03 / width}, {"params": rest}], 1e-3)


def test_standard_updates_grow_with_width_and_maximal_update_ones_do_not():
    labels = np.arange(64) % 4
    found = models.check_width(standard, X, labels, widths=WIDTHS, learning_rate=1e-4)
    assert (found.verdict, found.blocks) == ("fail", ["0", "2", "(output)"])
    assert found.outcomes == ["pass", "fail", "fail"] and "first block to fail is 2" in found.reason
    assert_within_errors(found.exponents[2, 0], 0)
    fixed = models.check_width(maximal_update, X, labels, widths=WIDTHS, optimizer=scaled_adam)
    assert fixed.verdict == "pass" and "pass" in str(fixed)


def test_weights_of_a_fixed_size_grow_as_the_root_of_the_width():
    def make(width):
        model = standard(width)
        nn.init.normal_(model[2].weight, std=0.5)
        return model

    found = models.check_width(make, X, widths=WIDTHS, steps=1, seeds=8)
    assert_within_errors(found.exponents[0, :2], [0, 0.5])
    assert "its size at the start" in found.reason


@pytest.mark.parametrize("power", [1.5, 3])
def test_updates_that_vanish_with_width_fail(power):
    def optimizer(model, width):
        return torch.optim.Adam(model.parameters(), 1e-3 * (32 / width) ** power)

    found = models.check_width(maximal_update, X, widths=WIDTHS, optimizer=optimizer, seeds=3)
    assert found.verdict == "fail" and "will not learn" in found.reason


def test_ignored_labels_count_for_nothing():
    def outputs(rows, labels):
        options = dict(widths=(16, 32), seeds=2, optimizer="sgd", steps=1)
        return models.check_width(standard, X[rows], labels, **options).sizes.value

    twice, labels = np.arange(64) % 32, np.arange(32) % 4
    found = outputs(twice, np.append(labels, np.full(32, -100)))
    np.testing.assert_allclose(found, outputs(np.arange(32), labels), rtol=1e-4)


def test_optimisers_that_need_a_closure_or_the_loss():
    def lbfgs(model, width):
        return torch.optim.LBFGS(model.parameters(), max_iter=3)

    def make(width, key):
        return eqx.nn.Linear(32, width, key=key)

    options = dict(widths=(8, 16), seeds=2, steps=1)
    assert models.check_width(standard, X, optimizer=lbfgs, **options).sizes.value[2].all()
    for optimizer in optax.lbfgs(), optax.polyak_sgd():
        found = models.check_width(make, X, optimizer=lambda *_, o=optimizer: o, **options)
        assert found.sizes.value[2].all()


def test_too_few_models_are_inconclusive():
    found = models.check_width(maximal_update, X, widths=(32, 36), optimizer=scaled_adam, seeds=2)
    assert found.verdict == "inconclusive" and "more seeds" in found.reason


def test_width_scaling_in_jax():
    def make(width, key):
        """With Equinox's distribution, whose own draws would be compiled for each shape."""
        random = np.random.default_rng(np.asarray(jax.random.key_data(key)))

        def draw(leaf):
            return np.float32(random.uniform(-1, 1, leaf.shape) / leaf.shape[1] ** 0.5)

        options = {"use_bias": False, "use_final_bias": False, "key": key}
        empty = eqx.filter_eval_shape(eqx.nn.MLP, 32, 4, width, 1, jax.numpy.tanh, **options)
        return jax.tree.map(lambda leaf: leaf if callable(leaf) else draw(leaf), empty)

    found = models.check_width(
        make, X, widths=(256, 4096), steps=1, seeds=3, optimizer=lambda *_: optax.sgd(1e-4)
    )
    np.testing.assert_allclose(found.exponents.value[2], [-0.5, 1], atol=0.15)
    assert found.outcomes == ["pass", "fail"]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda width: standard(8), {}, "ignores its width"),
        (standard, {"widths": [8, 8]}, "two different widths"),
        (standard, {"targets": np.arange(64)}, "class numbers from 0 to 3"),
        (standard, {"targets": np.zeros((64, 3))}, r"output has shape \(64, 4\)"),
    ],
)
def test_bad_width_checks_are_explained(make, options, message):
    with pytest.raises(InputError, match=message):
        models.check_width(make, X, **{"widths": (8, 16), "seeds": 2} | options)
