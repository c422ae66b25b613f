"""Trained models and black boxes against closed forms and against training them again."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

from nnft import learners, nn, theory
from nnft.errors import InputError, NumericalError
from nnft.learners import Learner, Phase
from tests.support import assert_within_errors

RANDOM = np.random.default_rng(0)
X, V = RANDOM.normal(size=(12, 3)), RANDOM.normal(size=12)
Y = np.sin(X[:, 0]) + 0.3 * RANDOM.normal(size=12)
PARAMS = RANDOM.normal(size=(3, 8)), RANDOM.normal(size=8) / 3
SGD, STEP = optax.sgd(0.2), np.eye(12) - 0.2 * X @ X.T / 12


def linear(weights, x):
    return x @ weights


def network(params, x):
    return jnp.tanh(x @ params[0] + 0.3) @ params[1]


def descent(steps, **settings):
    return learners.from_training(linear, np.zeros(3), X, SGD, steps, **settings)


def hat(steps):
    return np.eye(12) - np.linalg.matrix_power(STEP, steps)


def assert_matches_refitting(learner, h=1e-4):
    c = learners.series(learner, V, 2, base=Y)
    low, middle, high = learner.predict(Y + np.outer([-h, 0, h], V))
    np.testing.assert_allclose(c[:2], [middle, (high - low) / (2 * h)], 1e-4, 1e-6)
    np.testing.assert_allclose(c[2], (high - 2 * middle + low) / (2 * h * h), 1e-3, 1e-5)


def test_our_network_with_adam_and_idle_biases():
    net = nn.mlp([4], "relu")  # σb = 0, so the biases have no gradient
    params = jax.tree.map(
        lambda leaf: RANDOM.normal(size=leaf.shape),
        jax.eval_shape(lambda: net.init(jax.random.key(0), 3)),
    )
    learner = learners.from_training(net.apply, params, X, optax.adam(0.01), 20, batch_size=6)
    assert_matches_refitting(learner)
    assert learner.may_jump(Y)


def test_equinox_and_flax_models_train_alike():
    linen = pytest.importorskip("flax.linen")
    layer = jax.eval_shape(lambda: eqx.nn.Linear(3, 1, use_bias=False, key=jax.random.key(0)))
    layer = eqx.tree_at(lambda m: m.weight, layer, np.zeros((1, 3), np.float32))
    weights = {"params": {"kernel": np.zeros((3, 1), np.float32)}}
    models = (lambda m, x: jax.vmap(m)(x), layer), (linen.Dense(1, use_bias=False).apply, weights)
    for apply, params in models:
        c = learners.series(learners.from_training(apply, params, X, SGD, 7), Y, 1)
        np.testing.assert_allclose(c[1], hat(7) @ Y, atol=1e-13)


def test_a_pytorch_loop_as_a_black_box():
    torch = pytest.importorskip("torch")

    def train(y):
        x, weights = torch.tensor(X), torch.zeros(3, dtype=torch.float64, requires_grad=True)
        for _ in range(7):
            loss = ((x @ weights - torch.tensor(y)) ** 2).mean() / 2
            weights = weights - 0.2 * torch.autograd.grad(loss, weights)[0]
        return (x @ weights).detach().numpy()

    found = learners.degrees_of_freedom(learners.from_function(train), Y, sigma=0.3)
    assert_within_errors(found, np.trace(hat(7)))


def test_sure_follows_the_closed_form():
    found = learners.sure(descent(40, every=4), Y, 0.3)
    hats = [hat(steps) for steps in range(4, 41, 4)]
    risks = [np.mean((Y - h @ Y) ** 2) - 0.09 + 0.18 * np.trace(h) / 12 for h in hats]
    np.testing.assert_allclose(found.risk.value, risks)
    assert found.best == 4 + 4 * np.argmin(risks)
    np.testing.assert_allclose(found.learner(Y), hat(found.best) @ Y)


def test_phases_add_their_times_and_distillation_multiplies():
    phases = learners.from_phases(linear, np.zeros(3), X, [Phase(SGD, 3), Phase(SGD, 4)])
    np.testing.assert_allclose(phases(Y), hat(7) @ Y)
    teacher, student = (learners.from_function(hat(n).dot) for n in (3, 4))
    np.testing.assert_allclose(learners.distil(teacher, student)(Y), hat(4) @ hat(3) @ Y)
    first, second = np.arange(6), np.arange(6, 12)
    tuned = [Phase(SGD, 2, first), Phase(optax.sgd(0.1), 1, second)]
    weights = np.zeros(3)
    for rate, rows in (0.2, first), (0.2, first), (0.1, second):
        weights += rate * (Y[rows] - X[rows] @ weights) @ X[rows] / 6
    found = learners.from_phases(linear, np.zeros(3), X, tuned, at=X[:2] + 1)
    np.testing.assert_allclose(found(Y), (X[:2] + 1) @ weights)
    with pytest.raises(InputError, match="Leave out `at`"):
        learners.leverage(found, Y, [0], step=1e-3)


@pytest.mark.parametrize(("shuffle", "gap"), [(False, 0), (True, -0.0225)])
def test_linear_sgd_matches_descent_unless_it_reshuffles(shuffle, gap):
    problem = linear, np.zeros(1), [[1.0], [2.0]], optax.sgd(0.1), 2, [1, -1]
    found = learners.sgd_against_gd(*problem, batch_size=1, shuffle=shuffle, order=1)
    assert found.full_batch[1, 0] == pytest.approx(-0.0875)
    assert_within_errors(found.difference[1, 0], gap)
    assert not shuffle or found.difference.value[1, 0] < -4 * found.difference.error[1, 0]


def test_orders_start_one_after_another():
    learner = learners.from_training(
        network, PARAMS, X, optax.sgd(1e-5), 400, centre=True, every=200
    )
    found = learners.crossover_times(learner, Y, 3, threshold=1e-9)
    np.testing.assert_allclose(found.norms[1, 1:] / found.norms[0, 1:], [2, 4, 8], 0.02)
    assert found.times == {2: 200, 3: 200}
    odd = learners.family([Learner(jnp.tanh)], [1.0])
    assert learners.crossover_times(odd, [1.0], 3).times == {2: np.inf, 3: 1}


def test_influence_and_the_linear_kernel():
    learner = learners.from_training(network, PARAMS, X, SGD, 30, centre=True)
    jacobian = learners.jacobian(learner, Y)
    np.testing.assert_allclose(learners.label_influence(learner, Y, [2, 5]), jacobian[[2, 5]])
    moved = [learners.jacobian(learner, Y + h * np.eye(12)[1])[:, 4] for h in (1e-5, -1e-5)]
    interaction = learners.label_interaction(learner, Y, 1, 4)
    np.testing.assert_allclose(interaction, np.subtract(*moved) / 2e-5, atol=1e-8)
    # K_1 is the NTK predictor only if the model starts at rest.
    step = learners.linearised_step(network, PARAMS, X, 0.2)
    predictor = np.eye(12) - np.linalg.matrix_power(step, 30)
    np.testing.assert_allclose(learners.jacobian(learner, 0 * Y), predictor, atol=1e-12)
    assert np.abs(jacobian - predictor).max() > 0.01
    memory = learners.Memory(step, [0, 3])
    exact = (np.linalg.matrix_power(step, 9) @ Y)[[0, 3]]
    np.testing.assert_allclose(memory.trajectory(Y, 9)[-1], exact)
    assert np.abs(memory.trajectory(Y, 9, memory=0)[-1] - exact).max() > 1e-3


def test_failures_are_reported():
    with pytest.raises(NumericalError, match="Training diverged"):
        learners.from_training(linear, np.zeros(3), X, optax.sgd(3.0), 10)(Y)
    with pytest.raises(NumericalError, match="Raise `steps`"):
        learners.from_flow(linear, np.zeros(3), X, 150.0, steps=128)(Y)
    redundant = learners.from_optimum(lambda t, y: (t.sum() - y) ** 2, np.zeros(2), jnp.sum)
    with pytest.raises(NumericalError, match="Hessian is singular"):
        redundant([1.0])
    with pytest.raises(InputError, match="5 entries, but there are 12 labels"):
        descent(3)(Y[:5])
    with pytest.raises(InputError, match="Pass `sigma`"):
        learners.degrees_of_freedom(learners.from_sklearn(Ridge(), X), Y)


def test_jumps_count_by_default():
    hard, y = Learner(lambda y: y * (jnp.abs(y) > 1)), np.random.default_rng(1).normal(size=20_000)
    exact = 2 * (stats.norm.sf(1) + stats.norm.pdf(1))
    found = learners.degrees_of_freedom(hard, y, sigma=1.0) / len(y)
    assert_within_errors(found, exact, slack=4 / len(y) ** 0.5)  # the labels' own spread
    assert learners.degrees_of_freedom(hard, y, method="probes").value / len(y) < 0.33
    x = np.random.default_rng(2).normal(size=(60, 3))
    tree = learners.from_sklearn(DecisionTreeRegressor(max_leaf_nodes=4), x)
    assert learners.degrees_of_freedom(tree, y[:60], sigma=1.0).value > 12
    assert_within_errors(learners.degrees_of_freedom(tree, y[:60], step=1e-9), 4)
    forest = learners.from_sklearn(RandomForestRegressor(2), x)
    assert np.array_equal(forest(y[:60]), forest(y[:60]))


def test_ridge_rows_and_coordinates():
    ridge = learners.from_sklearn(Ridge(2.0), X)
    others = [np.delete(np.arange(12), i) for i in range(12)]
    refitted = [Ridge(2.0).fit(X[o], Y[o]).predict(X[[i]])[0] for i, o in enumerate(others)]
    np.testing.assert_allclose(learners.leave_one_out(ridge, Y), Y - refitted, 1e-8)
    learner, matrix = learners.from_function(hat(5).dot), hat(5)
    found, values = learners.leading_response(learner, Y, 5), np.linalg.eigvalsh(matrix)[::-1]
    np.testing.assert_allclose(found.eigenvalues, values[:5], atol=1e-9)
    influence = np.linalg.norm(matrix, axis=0) * np.abs(Y - matrix @ Y)
    assert found.rows.tolist() == np.argsort(-influence)[:5].tolist()
    best = learners.optimal_coordinates(learner, Y, 0.5, samples=4)
    np.testing.assert_allclose(best.energies, values**2 / 4, atol=1e-9)
    assert best.retained.value[2] == pytest.approx(1)
    within = learners.restrict(learner, Y, best.basis[:, :3], square=True)
    assert_within_errors(learners.capacity(within, np.zeros(3), 0.5), values.sum())
    assert learners.mean_nonlinearity(within, np.zeros(3), 1, samples=2).value < 1e-8


def test_fitted_levels_find_the_rate_of_forgetting():
    ordered = learners.fit_levels(nn.mlp([8] * 16, "tanh", 1.0, 0.3), X)
    gain = ordered.levels.bridge[0] / ordered.levels.ridge[0]
    assert gain == pytest.approx(theory.fixed_point("tanh", 1.0, 0.3).chi_perp, rel=0.02)
    assert ordered.growth < -0.1
    residual = learners.fit_levels(nn.resnet([8] * 4, "linear", 1.0, 0.0, scale=1.0), X)
    np.testing.assert_allclose(residual.levels.skip, 0.5)
    assert residual.growth == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
def test_the_second_order_and_the_change_of_the_ntk_fall_with_width():
    def make(width, depth=1):
        return nn.mlp([width], "tanh", 1.0, 0.5)

    settings = {"widths": (8, 256), "samples": 8}
    scaling = learners.order_scaling(make, X, Y, SGD, 20, order=3, **settings)
    assert_within_errors(scaling.exponents[0], [0, -1, -1], slack=0.15)
    assert scaling.sizes.reliable[..., 0].all() and not scaling.sizes.reliable[..., 2].all()
    found = learners.feature_learning(make, X, Y, SGD, 20, **settings)
    for size in found.second_order, found.ntk_change:
        assert size.value[1] < size.value[0] / 4


def test_two_initialisations_give_exponents_with_wide_errors():
    found = learners.order_scaling(
        lambda width, depth: nn.mlp([width] * depth, "tanh", 1.0, 0.5),
        X,
        Y,
        SGD,
        2,
        widths=(2, 8),
        order=2,
        samples=2,
    )
    sizes = found.sizes.value[0]
    np.testing.assert_allclose(found.exponents.value[0], np.log(sizes[1] / sizes[0]) / np.log(4))
    assert np.isfinite(found.exponents.error).all() and (found.exponents.error > 1).all()
