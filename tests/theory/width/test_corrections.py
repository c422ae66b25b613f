"""The 1/width tensors against explicit networks, closed forms and slower integrals."""

import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import kernels, nn, sampling, theory
from nnft.algebra.combinatorics.symmetric_tensors import packed_entries
from nnft.algebra.gaussian.orthants import wedge_products
from nnft.algebra.gaussian.quartet_series import SLOPE_PATTERNS
from nnft.errors import InputError, NoTheoryError, NumericalError, TooLargeError
from tests import explicit
from tests.support import X, assert_within_errors

ENTRIES = [(0, 0, 0, 0), (0, 1, 0, 1), (0, 0, 1, 1), (1, 0, 0, 2), (2, 2, 0, 1)]
TENSORS = ("V", "A", "B", "D", "F")
SHIFTS = ("kernel_shift", "ntk_shift")


def mean(draws):
    return sampling.jackknife(
        draws[: len(draws) // 64 * 64].reshape(64, -1, *draws.shape[1:]).mean(1),
        lambda d: d.mean(0),
    )


def measured_and_calculated(net, widths, activation, count, kinds=None):
    draws = explicit.mlp(X[:3], widths, activation, 1.4, 0.3, count, widths[0], kinds)
    measured = {k: mean(v) for k, v in explicit.tensors(*draws, ENTRIES).items()}
    found = theory.corrections(net, X[:3], at=ENTRIES)
    for name in "kernel", "ntk":
        measured[f"{name}_shift"] = measured.pop(name) - getattr(found, name)
    return {name: (estimate, getattr(found, name)) for name, estimate in measured.items()}


def test_the_gap_to_explicit_networks_halves_when_the_width_doubles():
    gaps = []
    for n in 8, 16:
        both = measured_and_calculated(nn.mlp([n, n], "relu", 1.4, 0.3), [n, n], "relu", 51_200)
        gaps.append(sampling.stack([both[name][0][0] / both[name][1][0] - 1 for name in TENSORS]))
    assert gaps[0].value[0] > 4 * gaps[0].error[0]
    assert_within_errors(gaps[1] - gaps[0] / 2, 0)


@pytest.mark.parametrize("kind", ["gaussian", "orthogonal", "rademacher"])
def test_every_tensor_against_explicit_networks(kind):
    widths, kinds = [20, 24], ["gaussian" if kind == "rademacher" else kind, kind, "gaussian"]
    dense = [nn.Dense(n, 1.4, 0.3, weights=k) for n, k in zip([*widths, 1], kinds, strict=True)]
    net = nn.Sequential(dense[0], "tanh", dense[1], "tanh", dense[2])
    both = measured_and_calculated(net, widths, "tanh", 19_200, kinds)
    for name in TENSORS:
        resolves(*both[name], slack=0.06)
    for measured, expected in map(both.get, SHIFTS):
        assert_within_errors(measured, expected, slack=0.06 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["gaussian", "rademacher"])
def test_shifts_that_are_large_enough_to_be_told_from_zero(kind):
    widths, kinds, x = [20] * 5, ["gaussian", *[kind] * 4, "gaussian"], 0.6 * X[:2]
    dense = [nn.Dense(n, 1.1, weights=k) for n, k in zip([*widths, 1], kinds, strict=True)]
    net = nn.Sequential(*[part for layer in dense for part in (layer, "tanh")][:-1])
    found = theory.corrections(net, x)
    kernel, _, ntk = explicit.mlp(x, widths, "tanh", 1.1, 0.0, 25_600, 0, kinds)
    resolves(mean(kernel) - found.kernel, found.kernel_shift, slack=0.06)
    own = (ntk[:, :, 0, :, 0] + ntk[:, :, 1, :, 1]) / 2
    resolves(mean(own) - found.ntk, found.ntk_shift, slack=0.06)


def resolves(measured, expected, slack):
    """The prediction holds, and a prediction of zero would not."""
    assert_within_errors(measured, expected, slack=slack * np.abs(expected).max())
    with pytest.raises(AssertionError):
        assert_within_errors(measured, 0 * expected, slack=slack * np.abs(expected).max())


def test_kurtosis_of_the_weights_in_the_read_out_and_the_first_layer():
    x = np.array([[1.0, 2, -1, 0.5] * 16])
    linear = nn.Sequential(nn.Dense(1, weights="uniform"))
    expected = -1.2 * (x**4).sum() / 64**2
    assert nnft.correlator(linear, x, 4).item() == pytest.approx(expected)
    net = nn.Sequential(nn.Dense(64), "relu", nn.Dense(1, weights="rademacher"))
    assert nnft.correlator(net, x, 4, normalize=True).item() == pytest.approx((15 - 2 * 6) / 64)
    with pytest.raises(NoTheoryError, match="few input features"):
        theory.corrections(nn.mlp([64], "tanh", weights="rademacher"), X, method="recursion")


def test_the_standard_parameterisation():
    net = nn.mlp([48, 64], "relu", 1.4, 0.3, parameterization="standard")
    found, draws = theory.corrections(net, X), kernels.sample(net, X, 6400).ntk
    assert_within_errors(mean(draws), found.ntk + found.ntk_shift, slack=0.1 * abs(found.ntk_shift))
    variance = np.einsum("abab->ab", found.ntk_covariance)
    assert_within_errors(mean((draws - draws.mean(0)) ** 2), variance, slack=0.1 * variance)


def test_the_shift_of_the_standard_ntk_can_be_told_from_zero():
    net, x = nn.mlp([24] * 5, "tanh", 1.1, 0.0, parameterization="standard"), 0.6 * X[:2]
    found = theory.corrections(net, x)
    resolves(mean(kernels.sample(net, x, 64_000).ntk) - found.ntk, found.ntk_shift, slack=0.1)


@pytest.mark.parametrize("activation", ["tanh", "relu", "sin"])
def test_chosen_entries_equal_those_of_the_whole_at_many_inputs(activation):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 5)) / 2 + 0.3
    x[3], x[4], x[5] = x[2], 0, -x[2]
    net, at = nn.mlp([100, 50], activation, 1.3, 0.0), rng.integers(12, size=(16, 4))
    whole, chosen = theory.corrections(net, x), theory.corrections(net, x, at=at)
    for name in (*TENSORS, *SHIFTS, "four_point", "ntk_covariance"):
        tensor = getattr(whole, name)
        expected = tensor[*at.T[: tensor.ndim]]
        np.testing.assert_allclose(getattr(chosen, name), expected, atol=2e-6 * abs(tensor).max())
        np.testing.assert_allclose(tensor[3], tensor[2], atol=2e-6 * abs(tensor).max())
        assert not tensor[4].any()


def test_the_series_at_many_inputs_against_the_closed_form_for_erf():
    """erf z is the mean of sign(z + noise), so four of them make an orthant probability."""
    x = np.random.default_rng(1).normal(size=(14, 9)) + 0.7
    covariance = x @ x.T / 9
    std, quartets = np.sqrt(np.diagonal(covariance) + 0.5), packed_entries(14, 4)
    blurred = np.tile(covariance / np.outer(std, std), (4, 4))
    np.fill_diagonal(blurred, 1)
    signs = wedge_products(0, 1, blurred, quartets + 14 * np.arange(4))[:, -1]
    pairs = 2 / np.pi * np.arcsin(covariance / np.outer(std, std))
    a, b, c, d = quartets.T
    found = theory.vertex(nn.mlp([1], "erf", 1.0), x)
    np.testing.assert_allclose(found[a, b, c, d], signs - pairs[a, b] * pairs[c, d], atol=3e-7)


def test_four_leaky_factors_against_a_sum_over_a_circle():
    angles, slope = np.array([0.1, 0.9, 0.95, 3.0]), 0.2
    z = np.cos(np.linspace(0, 2 * np.pi, 400_000, endpoint=False) - angles[:, None])
    gate = np.where(z > 0, 1, slope).prod(0)
    expected = [
        {0: 8, 2: 2, 4: 1}[p.sum()] * (gate * z[p == 0].prod(0)).mean() for p in SLOPE_PATTERNS
    ]
    found = wedge_products(0.6, 0.4, np.cos(angles[:, None] - angles), np.arange(4)[None])
    np.testing.assert_allclose(found[0], expected, atol=3e-6)


def test_a_kink_away_from_zero():
    net = nn.mlp([40], lambda z: jnp.maximum(z - 0.5, 0), 1.2, 0.0)
    found = theory.corrections(net, X[:2])
    z = np.random.default_rng(0).multivariate_normal([0, 0], 1.44 * X[:2] @ X[:2].T / 4, 192_000)
    value, slope = np.maximum(z - 0.5, 0), z > 0.5
    products = 1.44 * value[:, 0] * value[:, 1]
    assert_within_errors(mean((products - products.mean()) ** 2) / 40, found.V[0, 1, 0, 1])
    mixed = 1.44**3 * X[0] @ X[1] / 4 * value[:, 0] ** 2 * slope[:, 1]
    assert_within_errors(mean(mixed) / 40, found.F[0, 0, 0, 1])


def test_the_shift_stays_finite_as_relu_inputs_merge():
    found = theory.corrections(nn.mlp([1000] * 50, "relu", 1.0, 0.5), X[:2], normalize=True)
    assert np.abs(found.ntk_shift).max() < 1e-5 and found.kernel[0, 1] == pytest.approx(1)


def test_six_point_term():
    found = theory.corrections(nn.mlp([50], "relu"), X, normalize=True, ntk=False)
    np.testing.assert_allclose(15 * found.U, 660 / 50**2)
    with pytest.raises(NoTheoryError, match="ntk=False"):
        _ = found.A


def block_kernels(kind, n, count):
    """G at the read-out of three blocks. The draws of a Dense layer are exact given its input."""
    rng, x = np.random.default_rng(n), X[:2]

    def dense(h, sigma_w=1.2, sigma_b=0.2):
        root = np.linalg.cholesky(sigma_b**2 + sigma_w**2 * h @ h.mT / h.shape[-1])
        return root @ rng.standard_normal((count, len(x), n))

    def norm(h):
        return (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)

    def relu(z):
        return np.maximum(z, 0)

    z = dense(x)
    for _ in range(3):
        z = {
            "one matrix": lambda z: 0.8 * z + 0.7 * dense(relu(z)),
            "pre-norm": lambda z: 0.8 * z + 0.7 * dense(relu(norm(z))),
            "post-norm": lambda z: norm(0.8 * z + 0.7 * dense(relu(dense(z)))),
            "normalised MLP": lambda z: dense(relu(norm(z))),
        }[kind](z)
    return relu(z) @ relu(z).mT / n


def block_corrections(kind, n):
    dense, norm = nn.Dense(n, 1.2, 0.2), nn.LayerNorm()
    block = {
        "one matrix": [nn.Residual("relu", dense, skip=0.8, scale=0.7)],
        "pre-norm": [nn.Residual(norm, "relu", dense, skip=0.8, scale=0.7)],
        "post-norm": [nn.Residual(dense, "relu", dense, skip=0.8, scale=0.7), norm],
        "normalised MLP": [norm, "relu", dense],
    }[kind]
    net = nn.Sequential(dense, *block * 3, "relu", nn.Dense(1))
    return theory.corrections(net, X[:2], method="recursion")


@pytest.mark.parametrize("kind", ["one matrix", "pre-norm", "post-norm", "normalised MLP"])
def test_blocks_against_explicit_networks(kind):
    found, draws = block_corrections(kind, 64), block_kernels(kind, 64, 12_800)
    errors = draws - draws.mean(0)
    resolves(mean(errors[:, :, :, None, None] * errors[:, None, None]), found.V, slack=0.05)
    if kind in ("one matrix", "pre-norm"):
        with pytest.raises(NoTheoryError, match=r"same residual stream.*nnft\.measure"):
            _ = found.kernel_shift
    else:
        slack = 0.05 * np.abs(found.kernel_shift).max()
        assert_within_errors(mean(draws) - found.kernel, found.kernel_shift, slack=slack)


@pytest.mark.parametrize("kind", ["post-norm", "normalised MLP"])
def test_the_shift_of_blocks_can_be_told_from_zero(kind):
    found, draws = block_corrections(kind, 16), block_kernels(kind, 16, 320_000)
    resolves(mean(draws) - found.kernel, found.kernel_shift, slack=0.15)  # the next order


def test_a_skip_that_adds_nothing_leaves_the_dense_theory():
    layers = nn.Dense(40, 1.4, 0.3), "tanh", nn.Dense(30, 1.4, 0.3, weights="orthogonal"), "erf"
    plain = nn.Sequential(*layers, nn.Dense(1))
    skipped = nn.Sequential(nn.Residual(nn.Dense(4), scale=0), plain)
    one, other = (theory.corrections(net, X, ntk=False) for net in (plain, skipped))
    for name in "kernel", "V", "kernel_shift":
        np.testing.assert_allclose(getattr(other, name), getattr(one, name), atol=1e-8)
    np.testing.assert_allclose(nnft.correlator(skipped, X, 4), one.four_point, atol=1e-8)


def test_the_action_reproduces_the_moments_that_it_came_from():
    """To first order, ⟨g⟩ = ⟨g⟩₀ − Cov₀(g, S − S₀) over the infinite-width Gaussian."""
    net = nn.mlp([500, 300], "tanh", 1.4, 0.3)
    action, found = theory.effective_action(net, X[:2]), theory.corrections(net, X[:2])
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    u = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    f, p = u @ np.linalg.cholesky(found.kernel).T, np.outer(weights, weights).ravel() / (2 * np.pi)
    excess = action(f) - (u * u).sum(1) / 2
    p = p * (1 - excess + p @ excess)
    np.testing.assert_allclose(f.T * p @ f, found.kernel + found.kernel_shift, atol=1e-12)
    k, s = found.kernel, found.kernel_shift
    wick = k[0, 0] * k[1, 1] + 2 * k[0, 1] ** 2 + k[0, 0] * s[1, 1] + s[0, 0] * k[1, 1]
    expected = wick + 4 * k[0, 1] * s[0, 1] + found.four_point[0, 0, 1, 1]
    assert p @ (f**2).prod(1) == pytest.approx(expected, abs=1e-12)
    with pytest.raises(NumericalError, match="singular"):
        theory.effective_action(net, X[[0, 0]])


def test_posterior_mean_against_weighted_draws():
    net, y = nn.mlp([96, 96], "tanh", 1.4, 0.3), [2.0, -1.5]
    found = theory.posterior_mean(net, X[:2], y, X[2:], noise=0.3)
    measured = theory.measure_posterior_mean(net, X[:2], y, X[2:], noise=0.3, samples=40_000)
    assert np.all(np.abs(found.correction) > 8 * measured.error)
    assert_within_errors(measured, found.mean, slack=0.1 * np.abs(found.correction))


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (nn.Sequential(nn.GatedLinear(8), nn.Dense(1)), r"Layer 0 \(GatedLinear"),
        (nn.Sequential(nn.Dense(8), nn.Residual(nn.Softmax()), nn.Dense(1)), "branch of layer 1"),
        (nn.Sequential(nn.Dense(8), nn.Residual(nn.Dense(8), "relu"), nn.Dense(1)), "must end in"),
        (nn.Sequential(nn.Dense(8), "relu", nn.LayerNorm(), nn.Dense(1)), "must follow a Dense"),
        (nn.Sequential(nn.Dense(8), "relu"), "must end in a Dense"),
    ],
)
def test_a_layer_with_no_recursion_points_to_measure(net, message):
    with pytest.raises(NoTheoryError, match=message) as raised:
        theory.corrections(net, X, method="recursion")
    assert "nnft.measure" in str(raised.value)


def test_limits():
    net = nn.mlp([8], "tanh")
    with pytest.raises(TooLargeError, match="at="):
        theory.corrections(net, np.ones((200, 3)))
    with pytest.raises(InputError, match="tolerance"):
        theory.corrections(net, X, tolerance=0)
    with pytest.raises(NoTheoryError, match="jumps"):
        _ = theory.corrections(nn.mlp([8], "sign", 1.0), X).B
    with pytest.raises(NoTheoryError, match="not Gaussian"):
        theory.flow(nn.mlp([8], "tanh", weights="orthogonal"), X)
