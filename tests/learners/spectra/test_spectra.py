"""Perturbation theory, the effective medium and nested levels."""

import numpy as np
import pytest

from nnft import learners, nn
from nnft.errors import NumericalError
from nnft.learners import Levels
from nnft.learners._spectra.dyson import Perturbation
from tests.learners.support import MATRIX
from tests.support import assert_within_errors


def test_perturbation_theory():
    random = np.random.default_rng(0)
    axes, noise = random.normal(size=(2, 4, 4))
    linear = axes @ np.diag([1, 0.5, 0.5, 0]) @ np.linalg.inv(axes)
    errors = []
    for size in 1e-3, 1e-4:
        found = Perturbation(linear, size * noise)
        errors.append(np.abs(found.shifted_eigenvalues() - found.eigenvalues()).max())
    assert errors[0] / errors[1] == pytest.approx(1000, rel=0.2)
    expected = np.linalg.inv(2j * np.eye(4) - linear - 1e-4 * noise)
    np.testing.assert_allclose([found.green(2j), found.born(2j, 6)], [expected] * 2, atol=1e-13)
    with pytest.raises(NumericalError, match="Born series diverges"):
        found.born(1 + 1e-7, 3)
    close = Perturbation(np.diag([1, 1 - 1e-6]), [[0, 0.01], [0.01, 0]])
    np.testing.assert_allclose(close.shifted_eigenvalues(), [1.01, 0.99], 1e-5)
    nilpotent = Perturbation(np.zeros((2, 2)), [[0, 50], [0, 0]])  # of norm 50
    np.testing.assert_allclose(nilpotent.born(1, 1), [[1, 50], [0, 1]])
    x = np.linspace(-50, 50, 10_001)
    assert np.trapezoid(learners.spectral_density(MATRIX, x, 0.05), x) == pytest.approx(3, 1e-2)
    with pytest.raises(NumericalError, match="off the real axis"):
        learners.spectral_density([[0, 1], [-1, 0]], x)


@pytest.mark.parametrize("z", [2.0, 1 + 1j])
def test_the_effective_medium_holds_the_fluctuations(z):
    learner = learners.from_function(lambda y: y**2 / 2)  # Σ = y, so Σ̄ ≈ σ²/z
    labels = np.random.default_rng(0).normal(size=(100, 1)) * [[[0.05]], [[0.07]]]
    narrow, wide = (learners.effective_medium(learner, y, z) for y in labels)
    assert np.abs((narrow.self_energy - narrow.second_order).value).max() < 5e-5
    expected = [0.0025 / 2] if z == 2 else [0.00125, -0.00125]
    gap = (narrow.self_energy - narrow.mean_field)[..., 0, 0]
    assert_within_errors(gap, np.squeeze(expected))
    np.testing.assert_allclose(narrow.shift(wide).value, (wide.green - narrow.green).value, 0.02)


def test_nested_levels():
    random = np.random.default_rng(0)
    kappa, bridge, ridge = random.uniform(0.1, 3, (3, 3000, 2))
    levels = Levels(kappa, bridge, ridge)
    rate = 2 * levels.lyapunov() - np.log(bridge * ridge).mean(0)
    np.testing.assert_allclose(levels.forgetting_rate(), rate, atol=2e-3)
    h = levels.capacities()
    assert (h[1:] * levels.transmissions()[:-1]).max() <= 0.25
    assert np.all(h >= kappa / (kappa + ridge))
    assert not levels.sensitivity().any()  # though the capacity is far from zero
    for skip, scale in (0, 0.9), (0, 1.1), (0.5, 0.45), (0.5, 0.55):
        chain = Levels(0, np.full(400, scale), 1, skip)
        assert (chain.capacities()[0] > 1e-4) == (chain.growth() > 0) == (scale > 1 - skip)
    assert Levels(1, [1, 1], 1).depth_gain(5, 1) > 0 > Levels(1, [1, 1], 1).depth_gain(0.1, 1)

    axes, few = np.linalg.qr(random.normal(size=(2, 2)))[0], Levels(kappa[:3], bridge[:3], 0.7, 0.3)
    own, bridges = ([axes * v @ axes.T for v in each[:3]] for each in (kappa, bridge**0.5))
    hats = learners.nested_hats(own, bridges, 0.7, skip=0.3)
    np.testing.assert_allclose(hats[0], axes * few.capacities()[0] @ axes.T)
    slope = (few.capacities(0.5 + 1e-6)[0] - few.capacities(0.5 - 1e-6)[0]) / 2e-6
    np.testing.assert_allclose(few.sensitivity(0.5), slope, 1e-6)


def test_levels_read_the_skip_of_any_spelling_of_a_residual_block():
    x = np.random.default_rng(0).normal(size=(12, 5))
    branch = [nn.Relu(), nn.Dense(8, 2**0.5)]  # which keeps the variance

    def skips(block):
        net = nn.Sequential(nn.Dense(8), block, block, nn.Dense(1))
        return learners.fit_levels(net, x).levels.skip

    np.testing.assert_allclose(skips(nn.Residual(*branch)), 1 / 2)
    np.testing.assert_allclose(skips(nn.Sum([], branch)), 1 / 2)
    np.testing.assert_allclose(skips(nn.Residual(*branch, skip=0.5)), 0.25 / 1.25)
