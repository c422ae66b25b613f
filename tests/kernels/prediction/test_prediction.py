import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.utils.estimator_checks import check_estimator

import nnft
from nnft import kernels, nn
from nnft.errors import InputError, NumericalError
from tests.support import X, cases, name

NET = nn.mlp([64] * 3, "relu", 1.4, 0.1)
Y, TEST = np.array([0.5, -1.0, 2.0, 0.3]), np.array([[0.3, 0.2, -1.0, 0.4], [1.0, 0.0, 0.5, -0.6]])


@pytest.mark.parametrize("case", cases("predictions"), ids=name)
def test_reference_predictions(case):
    regulariser = {"noise" if case["diag_reg_absolute"] else "ridge": case["diag_reg"]}
    net = nn.from_spec(case["layers"])
    predictor = kernels.Predictor(net, case["x_train"], case["y_train"], **regulariser)
    for kind in "nngp", "ntk":
        settings = case["x_test"], case["t"] or np.inf, case["learning_rate"]
        found = predictor.gradient_descent(*settings, kind=kind, spread="covariance")
        tolerance = {"rtol": case["rtol"], "atol": 1e-12}
        np.testing.assert_allclose(found.mean, case[kind]["mean"], **tolerance)
        np.testing.assert_allclose(found.covariance, case[kind]["cov"], **tolerance)
        variance = predictor.gradient_descent(*settings, kind=kind).variance
        np.testing.assert_allclose(variance, np.diag(case[kind]["cov"]), **tolerance)


@pytest.mark.parametrize("case", cases("digits"), ids=name)
def test_digits(case, optimised):
    x, y = load_digits(return_X_y=True)
    x = x.reshape(-1, 8, 8, 1) / 16 if "conv" in case["name"] else x / 16
    train, test = slice(*case["train"]), slice(*case["test"])
    for kind in "nngp", "ntk":
        model = kernels.KernelClassifier(nn.from_spec(case["layers"]), kind).fit(x[train], y[train])
        scores = model.decision_function(x[test])
        assert (scores.argmax(1) == y[test]).sum() == case[kind]["correct"]
        error = ((scores - np.eye(10)[y[test]] + 0.1) ** 2).mean()
        assert error == pytest.approx(case[kind]["test_mse"], rel=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [kernels.KernelRegressor, kernels.KernelClassifier])
def test_scikit_learn_accepts_the_estimators(kind):
    results = check_estimator(kind(nn.mlp([8], "relu", 1.4, 0.1)))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_repeated_rows_without_a_ridge_give_the_limit_of_training():
    x, y = X[[0, 1, 2, 3, 3]], np.append(Y, 0.7)
    predictor = kernels.Predictor(NET, x, y)
    merged = kernels.Predictor(NET, X, [0.5, -1.0, 2.0, 0.5]).gradient_descent(TEST)
    for found in predictor.gradient_descent(TEST), predictor.gradient_descent(TEST, 1e9):
        np.testing.assert_allclose([found.mean, found.std], [merged.mean, merged.std], rtol=1e-9)
    with pytest.raises(NumericalError, match=r"singular.*`noise` or `ridge`"):
        predictor.log_marginal_likelihood()


def test_own_and_precomputed_kernels_with_noise_for_each_point():
    noise = np.array([0.01, 0.01, 1, 1])
    theirs = GaussianProcessRegressor(RBF(), alpha=noise, optimizer=None).fit(X, Y)
    mean, std = theirs.predict(TEST, return_std=True)
    own = kernels.Predictor(RBF(), X, Y, noise=noise)
    given = kernels.Predictor("precomputed", RBF()(X), Y, noise=noise)
    for found in own.posterior(TEST), given.posterior(RBF()(TEST, X), prior=np.ones(2)):
        np.testing.assert_allclose([found.mean, found.std], [mean, std])
        np.testing.assert_allclose(found.noisy_std([0.01, 1]) ** 2, std**2 + [0.01, 1])
    assert own.log_marginal_likelihood() == pytest.approx(theirs.log_marginal_likelihood())
    model = kernels.KernelRegressor("precomputed", ridge=0, noise=noise).fit(RBF()(X), Y)
    np.testing.assert_allclose(model.predict(RBF()(TEST, X)), mean)
    both = kernels.Predictor("precomputed", nnft.kernel(NET, X), Y)
    found = both.gradient_descent(nnft.kernel(NET, TEST, X), prior=nnft.kernel(NET, TEST))
    model = kernels.KernelRegressor(NET, ridge=0).fit(X, Y)
    np.testing.assert_allclose([found.mean, found.std], model.predict(TEST, return_std=True))


def test_marginal_likelihood_and_its_gradient(x64):
    x, y = np.vstack([X, TEST[:1]]), np.append(Y, 1.0)

    def reference(sigma_w, sigma_b, noise):
        covariance = nnft.kernel(nn.mlp([64] * 3, "relu", sigma_w, sigma_b), x).nngp
        return stats.multivariate_normal(cov=covariance + noise * np.eye(5)).logpdf(y)

    @jax.jit
    @jax.value_and_grad
    def ours(p):
        return kernels.log_marginal_likelihood(nn.mlp([64] * 3, "relu", *p[:2]), x, y, noise=p[2])

    point = np.array([1.4, 0.1, 0.05])
    value, gradient = ours(point)
    assert float(value) == pytest.approx(reference(*point), rel=1e-11)
    assert kernels.Predictor(NET, x, y, noise=0.05).log_marginal_likelihood() == pytest.approx(
        float(value)
    )
    differences = [reference(*point + d) - reference(*point - d) for d in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(gradient, np.divide(differences, 2e-6), rtol=1e-6)


def test_only_rate_times_steps_matters():
    predictor, (_, ntk), (_, cross) = (
        kernels.Predictor(NET, X, Y),
        nnft.kernel(NET, X),
        nnft.kernel(NET, TEST, X),
    )
    flow = predictor.gradient_descent(TEST, [0, 100], 0.1)
    np.testing.assert_allclose(flow.mean[1], predictor.gradient_descent(TEST, 1000, 0.01).mean)
    np.testing.assert_allclose(flow.variance[0], kernels.diagonal(NET, TEST).nngp)
    coarse, fine = (
        np.abs(kernels.descend(ntk, Y, steps, 10 / steps, ntk_test=cross).test - flow.mean[1]).max()
        for steps in (100, 1000)
    )
    assert coarse < 1e-2
    stepped = kernels.descend(ntk, Y, [0, 1, 7], 0.6, ntk_test=cross).test
    np.testing.assert_allclose(
        predictor.gradient_descent(TEST, [0, 1, 7], 0.6, discrete=True).mean, stepped
    )
    assert coarse / fine == pytest.approx(10, rel=0.1)


def test_descent_follows_optax_on_a_linear_model(x64):
    labels, weights = np.array([0, 2, 1, 2]), np.random.default_rng(0).normal(size=(4, 3))

    def loss(outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels).mean()

    optimiser = optax.sgd(0.3, momentum=0.8)

    def step(state, _):
        weights, moments = state
        update, moments = optimiser.update(
            jax.grad(lambda w: loss(X @ w, labels))(weights), moments
        )
        return (weights + update, moments), weights + update

    _, path = jax.lax.scan(step, (jnp.asarray(weights), optimiser.init(weights)), length=30)
    options = {"loss": loss, "momentum": 0.8, "start": X @ weights, "start_test": TEST @ weights}
    for blocks in np.ones(()), np.eye(3):
        train, test = (np.multiply.outer(x @ X.T, blocks) for x in (X, TEST))
        found = kernels.descend(train, labels, [30, 5], 0.3, ntk_test=test, **options)
        np.testing.assert_allclose(found.test, TEST @ np.asarray(path)[[29, 4]], rtol=1e-10)
        np.testing.assert_allclose(found.train, X @ np.asarray(path)[[29, 4]], rtol=1e-10)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_largest_learning_rate_is_the_edge_of_stability(momentum):
    x = np.random.default_rng(0).normal(size=(64, 4))
    ntk, y = nnft.kernel(NET, x).ntk, x[:, :2]
    edge = kernels.max_learning_rate(ntk, 2, momentum)
    assert kernels.descend(ntk, y, 5000, 0.99 * edge, momentum=momentum).loss < 1e-3
    with pytest.raises(NumericalError, match="diverged"):
        kernels.descend(ntk, y, 500, 1.01 * edge, momentum=momentum)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.Predictor(NET, X, Y[:3]), "4 rows, but `y` has 3"),
        (lambda: kernels.Predictor(NET, X, Y, noise=[1, 2]), "`noise`"),
        (lambda: kernels.Predictor(NET, X, Y * np.nan), "nan"),
        (lambda: kernels.Predictor(NET, X, Y).gradient_descent(TEST, -1), "`steps`"),
        (lambda: kernels.Predictor("precomputed", X, Y).posterior(TEST), "not symmetric"),
        (lambda: kernels.Predictor("precomputed", X @ X.T, Y).posterior(TEST), "`prior`"),
        (
            lambda: kernels.Predictor("precomputed", X + X.T - 2, Y).posterior(TEST, spread=None),
            "no covariance",
        ),
        (lambda: kernels.descend(np.eye(3), Y, 10, 0.1), "`ntk` must have shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_momentum_in_closed_form_follows_the_steps(kind):
    train, cross = (getattr(nnft.kernel(NET, x, X), kind) for x in (X, TEST))
    options = {"learning_rate": 0.4, "momentum": 0.8}
    found = kernels.Predictor(NET, X, Y).gradient_descent(
        TEST, 7, kind=kind, discrete=True, spread="covariance", **options
    )
    response = kernels.descend(train, np.eye(4), 7, 1.6, momentum=0.8, ntk_test=cross).test
    np.testing.assert_allclose(found.mean, response @ Y, rtol=1e-10)
    residual = np.hstack([-response, np.eye(2)])
    prior = nnft.kernel(NET, np.vstack([X, TEST])).nngp
    np.testing.assert_allclose(found.covariance, residual @ prior @ residual.T, rtol=1e-9)
