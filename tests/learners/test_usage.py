"""Learners as users meet them: compiled code, long jobs, bad input and notebooks."""

import inspect
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.ensemble import RandomForestRegressor

from nnft import learners, sampling
from nnft.errors import CheckpointError, InputError, NnftError
from nnft.learners._sources.combined import in_units
from nnft.learners._sources.ready_made import forest_path, ridge_path
from nnft.learners._spectra.dyson import Perturbation, green
from nnft.report.learners import LearnerReport

X, Y = np.array([[1.0, 0], [0.5, 1], [-1, 2]]), np.array([0.3, -0.2, 0.5])
HALF = learners.from_function(lambda y: y / 2, 3)


def linear(weights, x):
    return x @ weights


def test_settings_are_data_and_any_number_of_steps_has_checkpoints(caplog):
    def capacity(rate, steps, scale, probes):
        optimizer = optax.sgd(rate)
        learner = learners.from_training(linear, np.zeros(2), X * scale, optimizer, steps)
        learner = cloudpickle.loads(cloudpickle.dumps(in_units(learner, scale, scale)))
        stage, end = learner.stages.member(-2), learner.stages.values[-2]
        hat = np.eye(3) - np.linalg.matrix_power(np.eye(3) - rate * scale**2 * X @ X.T / 3, end)
        np.testing.assert_allclose(learners.jacobian(stage, Y), hat, atol=1e-13)
        learners.degrees_of_freedom(learner, Y, probes=probes, seed=steps)
        return learner.stages.values

    capacity(0.1, 5, 1.0, 2)
    jax.config.update("jax_log_compiles", True)  # for the runner's threads too
    try:
        steps = capacity(0.01, 997, 0.5, 20)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text
    assert (len(steps), *steps[-2:]) == (77, 988, 997)


def test_a_checkpoint_keeps_trainings_and_more_probes_extend_it(tmp_path):
    def capacity(probes, y=Y, **where):
        return learners.degrees_of_freedom(learner, y, probes=probes, step=0.25, **where)

    def interrupted(y):
        with Path(log).open("a") as file:  # a counter in memory would be part of the learner
            if file.write(".") and file.tell() == 6:
                raise KeyboardInterrupt
        return np.tanh(y)

    log, path = str(tmp_path / "fits"), tmp_path / "run.ckpt"
    learner = learners.from_function(interrupted)
    with pytest.raises(KeyboardInterrupt):
        capacity(4, checkpoint=path)
    with ThreadPoolExecutor(2) as pool:
        resumed = capacity(6, checkpoint=path, executor=pool)
    assert Path(log).stat().st_size == 1 + 2 * 6 + 1  # only the interrupted fit is repeated
    assert resumed.value == capacity(6).value
    with pytest.raises(CheckpointError, match="differs in `y`"):
        capacity(6, -Y, checkpoint=path)


def test_the_command_resumes_and_keeps_a_users_prints_out_of_its_json(run):
    np.savetxt("d.csv", np.random.default_rng(0).normal(size=(8, 2)), delimiter=",")
    Path("own.py").write_text("def make(X):\n    return lambda y: print('fit') or y / 2\n")
    line = "learner --data d.csv --target -1 --model own.py:make --probes 2 --json --checkpoint"
    (_, first, fits), (_, again, refits) = run(f"{line} run.ckpt"), run(f"{line} run.ckpt")
    assert json.loads(first) == json.loads(again) and refits.count("fit") == 1 < fits.count("fit")
    assert "another option's file" in run(f"{line} own.py")[2]


def test_the_forest_is_scikit_learns():
    x, y = np.split(np.random.default_rng(0).normal(size=(12, 4)), [3], axis=1)
    forest = RandomForestRegressor(20, max_features=0.5, random_state=3).fit(x, y[:, 0])
    np.testing.assert_allclose(forest_path(x, 3)(y[:, 0]), forest.predict(x))


def test_jumps_without_a_comparison_are_found():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, dx: (rounded(*x), dx[0]))

    def pooled(y):
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (3,), (3,), "VALID")[0]

    for f in rounded, jax.grad(lambda y: pooled(y) ** 2), lambda y: jax.lax.rem(y, 0.25):
        assert learners.Learner(f).may_jump(Y)
    assert not learners.Learner(jax.nn.softplus).may_jump(Y)


def test_means_have_the_errors_of_the_jackknife():
    for count in 2, 5, 150:
        draws = np.random.default_rng(count).uniform(1, 2, (count, 2, 3))
        expected = sampling.jackknife(draws, lambda kept: np.log(kept.mean(0)))
        np.testing.assert_allclose(sampling.of_means(draws, np.log).deviations, expected.deviations)


SERIES, MATRIX = learners.Volterra.from_tensors([0, 1, 2]), np.diag([1.0, 0.5, 0.2])
GOOD = {
    **dict.fromkeys(("y", "mean", "base", "direction", "x"), Y),
    **dict.fromkeys(("learner", "teacher", "student"), learners.family([HALF], [1.0])),
    **dict.fromkeys(("matrix", "linear", "self_energy"), MATRIX),
    **dict.fromkeys(("sigma", "time", "length", "offset", "scale", "kappa", "bridge", "ridge"), 1),
    **{"series": SERIES, "n": 1, "z": 2, "to": [0], "kept": [0], "coefficients": [1, 0.1, 0.01]},
    **{"X": X, "apply": linear, "params": np.zeros(2), "optimizer": optax.sgd(0.1)},
    **{"cumulants": [0, 1], "kernels": [MATRIX], "bridges": [MATRIX], "members": [HALF]},
    "values": [1],
}
CALLS = """Levels Memory Perturbation capacity capacity_flow carleman convergence_radius
degrees_of_freedom distil dress dressed entropy family from_training green harmonics hat_matrices
heat_flow in_units jacobian label_influence leading_response leave_one_out leverage
mean_nonlinearity nested_hats optimal_coordinates pade perturbation polchinski rescaled restrict
ridge_path smoothed spectral_density study sure taylor_sum""".split()  # noqa: SIM905
INTERNAL = {each.__name__: each for each in (Perturbation, green, in_units, ridge_path)}


@pytest.mark.parametrize("call", CALLS)
def test_every_argument_refuses_nonsense(call):
    function = INTERNAL.get(call) or getattr(learners, call)
    parameters = inspect.signature(function).parameters
    good = {name: GOOD[name] for name, p in parameters.items() if p.default is p.empty}
    for name in parameters.keys() - {"executor", "checkpoint", "name"}:
        for bad in np.nan, object(), [[1], [1, 2]], np.array([1j, 0, 0]):
            with pytest.raises(NnftError):
                function(**good | {name: bad})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learners.harmonics(HALF, Y, 1, samples=10**12), "`samples` must be"),
        (lambda: learners.degrees_of_freedom(HALF, Y, 1, probes=0), "`probes` must be"),
        (lambda: learners.leverage(HALF, Y, [True, False, True]), "`rows` must list whole"),
        (lambda: learners.jacobian(np.tanh, Y), "`learner` must be a Learner"),
        (lambda: learners.jacobian(HALF, []), "`y` is empty"),
        (lambda: learners.jacobian(HALF, 1e300 * Y), "`y` must lie"),
        (lambda: learners.from_function(X.dot)(Y), "Running the learner on 3 labels failed"),
        (lambda: learners.from_function(lambda y: None)(Y), "at least one prediction"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda y: y / 2, "hold no more than rounding"),
        (lambda y: y + y**2 / 10, r"hold 0\.0\d+\(\d+\) of the first"),
        (lambda y: y + y[0] ** 4, "no reliable error"),
    ],
)
def test_the_report_gives_no_error_for_grades_that_rest_on_a_few_draws(f, words):
    found = learners.study(learners.Learner(f), np.zeros(200), 1.0)
    assert re.search(words, " ".join(str(LearnerReport(found, "f", "zeros", 200)).split()))


def test_results_are_brief():
    y = np.linspace(-1, 1, 20)
    learner = learners.family([learners.from_function(lambda y: y / 2)] * 3, [1, 2, 3])
    found = learners.study(learner, y, 0.5, probes=2)
    hats = learners.hat_matrices(learner, y, nodes=1)
    assert "horner=<20×20>" in repr(hats) and "best=1: risk" in repr(found.curve)
    assert all(len(repr(part)) < 250 for part in (found, found.response, hats, learner))
