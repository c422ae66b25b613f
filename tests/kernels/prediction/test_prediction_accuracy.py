"""Predictions under bad scaling and ill conditioning, against solves in 60 digits."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, NumericalError, TracedError

NET = nn.mlp([64] * 3, "relu", 1.4, 0.1)
RANDOM = np.random.default_rng(0)
X, TEST = RANDOM.normal(size=(12, 4)), RANDOM.normal(size=(3, 4))
Y = np.sin(X[:, 0]) + X[:, 1]


def exact_relu_kernels(x, sigma_w=1.4, sigma_b=0.1, depth=3):
    """The arc-cosine recursion, in mpmath's working precision."""
    x = mpmath.matrix(x.tolist())
    weight, bias = mpmath.mpf(sigma_w) ** 2, mpmath.mpf(sigma_b) ** 2
    nngp = weight * x * x.T / x.cols + bias
    ntk = nngp.copy()
    for _ in range(depth):
        before = nngp.copy()
        for i, j in np.ndindex(x.rows, x.rows):
            size = mpmath.sqrt(before[i, i] * before[j, j])
            angle = mpmath.acos(min(before[i, j] / size, 1))
            shape = mpmath.sin(angle) + (mpmath.pi - angle) * mpmath.cos(angle)
            nngp[i, j] = weight * size * shape / (2 * mpmath.pi) + bias
            ntk[i, j] = nngp[i, j] + weight * (mpmath.pi - angle) / (2 * mpmath.pi) * ntk[i, j]
    return {"nngp": nngp, "ntk": ntk}


@mpmath.workdps(60)
def exact_prediction(x, y, test, noise, kind, time=mpmath.inf):
    both, n = exact_relu_kernels(np.vstack([x, test])), len(x)
    gram = both[kind][:n, :n] + noise * mpmath.eye(n)
    values, vectors = mpmath.eigsy(gram)
    gains = [-mpmath.expm1(-time * v) / v if v > 1e-30 else 0 for v in values]
    response = both[kind][n:, :n] * vectors * mpmath.diag(gains) * vectors.T
    prior = both["nngp"]
    start = gram if kind == "nngp" else prior[:n, :n]
    spread = prior[n:, n:] + response * (start * response.T - 2 * prior[:n, n:])
    mean = response * mpmath.matrix(y.tolist())
    return np.array([[mean[i], spread[i, i]] for i in range(len(test))], float).T


@pytest.mark.parametrize("seed", range(6))
def test_badly_scaled_rows_against_sixty_digits(seed):
    random, x = np.random.default_rng(seed), X.copy()
    x[3, 2] = 99999999
    x[random.integers(4, 12, size=2)] *= 10.0 ** random.uniform(-6, 8, size=(2, 1))
    noise, kind = (0.01, 0.0, 1e-6)[seed % 3], ("nngp", "ntk")[seed % 2]
    if not noise:  # a repeated row, with another label
        x[1] = x[0]
    predictor = kernels.Predictor(NET, x, Y, noise=noise)
    for steps in np.inf, 30.0:
        found = predictor.gradient_descent(TEST, steps, kind=kind)
        expected = exact_prediction(x, Y, TEST, noise, kind, steps / 12)
        np.testing.assert_allclose([found.mean, found.variance], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("cell", [1e4, 99999999])
def test_one_huge_cell_does_not_spoil_the_other_predictions(cell):
    x, test = np.random.default_rng(1).normal(size=(2, 200, 4))
    y, truth, spoilt = np.sin(x[:, 0]), np.sin(test[:, 0]), x.copy()
    spoilt[3, 2] = cell
    gram, cross = nnft.kernel(NET, spoilt).nngp, nnft.kernel(NET, test, spoilt).nngp
    found = kernels.Predictor(NET, spoilt, y, noise=0.01).posterior(test).mean
    np.testing.assert_allclose(found, cross @ np.linalg.solve(gram + np.eye(200) / 100, y), 0, 1e-6)
    clean, dirty = (
        np.std(kernels.KernelRegressor(NET).fit(rows, y).predict(test) - truth)
        for rows in (x, spoilt)
    )
    assert dirty < 1.05 * clean
    clean, dirty = (
        kernels.KernelClassifier(NET).fit(rows, y > 0).score(test, truth > 0)
        for rows in (x, spoilt)
    )
    assert dirty >= clean - 0.01


def test_a_fit_that_rounding_decides_is_refused():
    net, x = nn.mlp([64] * 2, "erf", 1.5, 0.05), np.linspace(-np.pi, np.pi, 60)[:, None]
    smooth = np.sin(x[:, 0])
    noisy = smooth + np.random.default_rng(0).normal(size=60) / 10
    with pytest.raises(NumericalError, match=r"ill-conditioned.*`noise` or `ridge`"):
        kernels.Predictor(net, x, noisy).posterior(x)
    with pytest.raises(NumericalError, match="ill-conditioned"):
        kernels.Predictor(net, x, noisy).gradient_descent(x, 1e18)
    found = kernels.Predictor(net, x, smooth).posterior(x)
    assert np.all(np.abs(found.mean - smooth) < np.minimum(2 * found.std, 1e-4))
    early = kernels.Predictor(net, x, noisy).gradient_descent(x, 100, 0.1, discrete=True).mean
    np.testing.assert_allclose(early, kernels.descend(nnft.kernel(net, x).ntk, noisy, 100, 0.1)[0])


def test_rounding_is_not_mistaken_for_low_rank():
    x = 1e10 * np.linspace(1, 2, 12)[:, None]  # the bias, which tells the rows apart, is lost
    with pytest.raises(NumericalError, match="standardise"):
        kernels.Predictor(NET, x, Y, noise=0.01).posterior(x)
    found = kernels.Predictor(nn.mlp([64] * 3, "relu", 1.4, 0.0), x, Y).posterior(x).mean
    np.testing.assert_allclose(found, x @ np.linalg.lstsq(x, Y)[0])


def test_a_kernel_of_low_rank_gives_least_squares():
    x = X * np.where(np.arange(12) == 5, 1e3, 1)[:, None]
    found = kernels.Predictor(lambda a, b: a @ b.T, x, Y).posterior(TEST).mean
    np.testing.assert_allclose(found, TEST @ np.linalg.lstsq(x, Y)[0], rtol=1e-8)


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_float32_kernels_are_used_only_where_they_suffice(kind):
    net, x = nn.mlp([64] * 2, "relu", 1.5, 0.05), np.linspace(-10, 10, 100)[:, None] * np.pi
    y, test = np.sin(x[:, 0]), x[1:] - 0.3
    gram, cross = (getattr(nnft.kernel(net, rows, x), kind) for rows in (x, test))
    expected = cross @ np.linalg.solve(gram + 1e-4 * np.eye(100), y)
    predictor = kernels.Predictor(net, x, y, noise=1e-4, dtype="float32")
    np.testing.assert_allclose(predictor.gradient_descent(test, kind=kind).mean, expected, 0, 1e-5)
    easy = kernels.Predictor(NET, X, Y, noise=0.1, dtype="float32")
    found = easy.gradient_descent(TEST, kind=kind).mean
    np.testing.assert_allclose(found, exact_prediction(X, Y, TEST, 0.1, kind)[0], atol=1e-4)
    assert easy.dtype == np.float32
    rounded = nnft.kernel(net, x, dtype="float32")
    with pytest.raises(NumericalError, match="in float32"):
        kernels.Predictor("precomputed", rounded, y, noise=1e-4).posterior(
            cross, kind=kind, spread=None
        )


def test_the_likelihood_of_raw_data_needs_no_x64():
    x, y = load_wine(return_X_y=True)

    def reference(sigma_w):
        gram = nnft.kernel(nn.mlp([64] * 3, "relu", sigma_w), x).nngp + 0.01 * np.eye(len(x))
        return -(y @ np.linalg.solve(gram, y) + np.linalg.slogdet(2 * np.pi * gram)[1]) / 2

    def evidence(sigma_w):
        return kernels.log_marginal_likelihood(nn.mlp([64] * 3, "relu", sigma_w), x, y, noise=0.01)

    value, slope = jax.jit(jax.value_and_grad(evidence))(2**0.5)
    assert float(value) == pytest.approx(-107.17, abs=0.01)
    differences = (reference(2**0.5 + 1e-3) - reference(2**0.5 - 1e-3)) / 2e-3
    assert float(slope) == pytest.approx(differences, rel=1e-3)


def test_a_singular_matrix_has_no_finite_likelihood():
    assert kernels.log_marginal_likelihood(np.ones((2, 2)), None, [0.0, 1.0]) == -np.inf
    hilbert = 1 / (1 + np.add.outer(np.arange(14), np.arange(14)))
    with pytest.raises(NumericalError, match="ill-conditioned"):
        kernels.log_marginal_likelihood(hilbert, None, np.ones(14))


@pytest.mark.parametrize(("kind", "steps"), [("nngp", None), ("ntk", 30.0)])
def test_pure_predictions_and_their_derivatives(kind, steps):
    x = X.copy()
    x[3, 2] = 1e6

    @jax.jit
    def predict(noise):
        found = kernels.gradient_descent(NET, x, Y, TEST, steps, noise=noise, kind=kind)
        return jnp.stack([found.mean, found.variance])

    def reference(noise):
        return exact_prediction(x, Y, TEST, noise, kind, steps / 12 if steps else mpmath.inf)

    value, slope = jax.jvp(predict, (0.125,), (1.0,))
    np.testing.assert_allclose(value, reference(0.125), rtol=1e-5)
    np.testing.assert_allclose(slope, (reference(0.125001) - reference(0.124999)) / 2e-6, rtol=1e-4)


def test_pure_predictions_with_many_inputs_and_outputs_pull_back():
    def covariance(test):
        return kernels.posterior(NET, X[:5], Y[:5], test, noise=0.1, spread="covariance").covariance

    slope = jax.jit(jax.grad(lambda test: covariance(test).sum()))(X)
    predictor, step = kernels.Predictor(NET, X[:5], Y[:5], noise=0.1), 1e-5 * X[::-1]
    up, down = (predictor.posterior(X + d, spread="covariance").covariance for d in (step, -step))
    assert np.vdot(slope, step) == pytest.approx((up - down).sum() / 2, rel=1e-4)


def test_the_predictor_names_the_pure_calls():
    with pytest.raises(TracedError, match=r"kernels\.posterior"):
        jax.grad(lambda y: kernels.Predictor(NET, X, y).posterior(TEST).mean[0])(Y)
    with pytest.raises(TracedError, match=r"kernels\.posterior"):
        jax.grad(lambda test: kernels.Predictor(NET, X, Y).posterior(test).mean[0])(TEST)


def test_white_noise_of_a_scikit_learn_kernel_counts():
    kernel = RBF(2.0) + WhiteKernel(0.3)
    theirs = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, Y)
    predictor = kernels.Predictor(kernel, X, Y)
    kernel.set_params(k1__length_scale=0.1)
    found = predictor.posterior(TEST)
    np.testing.assert_allclose([found.mean, found.std], theirs.predict(TEST, return_std=True))
    assert predictor.log_marginal_likelihood() == pytest.approx(theirs.log_marginal_likelihood())


def test_columns_are_matched_by_name():
    x, test = (pd.DataFrame(rows, columns=list("abcd")) for rows in (X, TEST))
    predictor, shuffled = kernels.Predictor(NET, x, Y), test[list("dbac")]
    expected = kernels.Predictor(NET, X, Y).posterior(TEST).mean
    np.testing.assert_allclose(predictor.posterior(shuffled).mean, expected)
    np.testing.assert_allclose(nnft.kernel(NET, x, shuffled).ntk, nnft.kernel(NET, X, TEST).ntk)
    with pytest.raises(InputError, match="columns"):
        predictor.posterior(test.rename(columns={"a": "e"}))


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, np.ndarray.tolist, nn.Inputs])
def test_later_edits_change_no_prediction(form):
    source, y, noise = X.copy(), Y.copy(), np.full(12, 0.1)
    x = form(source)
    predictor = kernels.Predictor(NET, x, y, noise=noise)
    model = kernels.KernelRegressor(NET, "nngp", ridge=0, noise=noise).fit(x, y)
    for edited in source, y, noise, x.x if form is nn.Inputs else x:
        edited[:] = np.full(np.shape(edited), 7.0)
    expected = kernels.Predictor(NET, X, Y, noise=0.1).posterior(TEST).mean
    np.testing.assert_allclose(
        [predictor.posterior(TEST).mean, model.predict(TEST)], [expected] * 2
    )


@pytest.mark.parametrize("activation", ["relu", "linear"])
@pytest.mark.parametrize(("offset", "noise"), [(1e8, 0.1), (1.7e9, 0.1), (1.7e9, 0.0)])
def test_a_column_of_unix_times_is_not_taken_for_a_kernel_of_rank_one(offset, noise, activation):
    x = np.random.default_rng(0).normal(size=(40, 5))
    stamped = np.column_stack([x, offset + np.arange(40) % 28])
    predictor = kernels.Predictor(nn.mlp([64], activation), stamped, x[:, 0], noise=noise)
    with pytest.raises(NumericalError, match="standardise"):
        predictor.posterior(stamped[:3])


def test_masked_entries_are_gaps():
    x, net = np.eye(3), nn.mlp([8], "relu")
    for inputs, y in (x, np.ma.masked_equal([1, -999, 2], -999)), (np.ma.masked_equal(x, 1), x[0]):
        with pytest.raises(InputError, match="nan"):
            kernels.Predictor(net, inputs, y, noise=0.1).posterior(x)


def test_the_evidence_has_a_gradient_at_a_python_float():
    x = np.random.default_rng(0).normal(size=(5, 4))

    def evidence(sigma_w):
        net = nn.mlp([8], "relu", sigma_w, 0.1)
        return kernels.log_marginal_likelihood(net, x, x[:, 0], noise=0.01)

    difference = (evidence(1.51) - evidence(1.49)) / 0.02
    np.testing.assert_allclose(jax.grad(evidence)(1.5), difference, rtol=1e-3)
