"""The backward sampler, trained ensembles, architectures side by side, and sweeps."""

import csv
import json
import pickle
from concurrent.futures import Executor, Future
from contextlib import nullcontext

import jax
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

from nnft import kernels, nn, plot, report, sampling, theory
from nnft.errors import CheckpointError, InputError, NumericalError
from nnft.jobs import runner
from tests import explicit
from tests.support import X, assert_within_errors

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(16, 4))
TARGETS = np.sign(INPUTS[:, 0] * INPUTS[:, 1])
DATA = INPUTS[:12], TARGETS[:12], INPUTS[12:], TARGETS[12:]


def mlp(width):
    return nn.mlp([width], "erf", 1.3, 0.3)


def test_outputs_and_both_kernels_are_drawn_jointly():
    """Two outputs at width 3, with a repeated and a proportional row, against explicit networks."""
    x = X[[0, 1, 0, 1]] * [[1], [1], [1], [2]]
    draws = kernels.sample(nn.mlp([3, 3], "tanh", 1.4, 0.3, outputs=2), x, 20_000, blocks=True)
    kernel, z, ntk = explicit.mlp(x, [3, 3], "tanh", 1.4, 0.3, 20_000, 0)

    def moments(kernel, f, ntk):
        own, between = ntk[..., 0, 0], ntk[..., 0, 1]
        columns = [kernel[:, 0, 1] * own[:, 2, 3], own[:, 1, 3] * ntk[:, 0, 1, 1, 1]]
        columns += [f[:, 0, 0] * f[:, 3, 1] * between[:, 0, 1], between[:, 0, 3] ** 2]
        return sampling.mean(np.column_stack([*columns, own[:, 0]]))

    found = moments(draws.nngp, draws.outputs, draws.ntk)
    assert_within_errors(found - moments(kernel, z, ntk.swapaxes(2, 3)), 0)
    np.testing.assert_array_equal(draws.ntk[:, 0], draws.ntk[:, 2])


@pytest.fixture(scope="module")
def trained():
    return theory.train(mlp(128), *DATA, learning_rate=0.5, steps=[1, 10, 100])


def test_a_wide_ensemble_follows_the_kernel_limit(trained):
    limit = trained.prediction
    for name in "train_error", "test_error", "variance", "mean", "kernel":
        expected = getattr(limit, name)
        assert_within_errors(getattr(trained, name), expected, slack=0.04 * np.abs(expected).max())
    assert trained.train_error.value[-1] < trained.train_error.value[0] / 3
    assert_within_errors(trained.kurtosis, 0, slack=0.05)
    assert_within_errors(
        trained.jacobian[0], theory.partial_jacobians(mlp(1), DATA[2])[0, 1].mean()
    )


def test_steps_equal_gradient_descent_by_hand(trained, x64):
    key = jax.random.split(jax.random.fold_in(jax.random.key(0), 5))[0]
    first, _, last = jax.tree.map(np.array, jax.jit(lambda key: mlp(128).init(key, 4))(key))

    def forward(x):
        h, slope = explicit.ACTIVATIONS["erf"](0.65 * x @ first["weight"].T + 0.3 * first["bias"])
        return 1.3 / 128**0.5 * h @ last["weight"][0] + 0.3 * last["bias"], h, slope

    for _ in range(10):
        f, h, slope = forward(DATA[0])
        push = 0.5 * (DATA[1] - f) / 12
        inner = push[:, None] * slope * 1.3 / 128**0.5 * last["weight"]
        for layer, units, seen in (
            (first, inner, 0.65 * DATA[0]),
            (last, push[:, None], 1.3 / 128**0.5 * h),
        ):
            layer["weight"] += units.T @ seen
            layer["bias"] += 0.3 * units.sum(0)
    np.testing.assert_allclose(trained.outputs[5, 2, :, 0], forward(DATA[2])[0], atol=1e-10)


@pytest.mark.slow
def test_the_ntk_drifts_less_with_width_unless_updates_are_maximal(trained):
    narrow = theory.train(mlp(16), *DATA, learning_rate=0.5, steps=[100], networks=512)
    exponent = sampling.derive(np.log2, trained.ntk_drift[-1] / narrow.ntk_drift[-1]) / 3
    assert_within_errors(exponent, -0.9, slack=0.15)
    kurtosis = np.einsum("aaaa->a", theory.four_point(mlp(16), DATA[2], normalize=True)).mean()
    assert_within_errors(narrow.kurtosis[0], kurtosis)
    settings = {"optimizer": optax.adam(0.01), "steps": [50], "parameterization": "mup"}
    drifts = [theory.train(mlp(n), *DATA, **settings, networks=16).ntk_drift[-1] for n in (32, 512)]
    assert drifts[1].value > 0.1
    assert_within_errors(drifts[1] / drifts[0], 1, slack=0.1)


def test_momentum_is_recognised_in_the_standard_parameterisation():
    found = theory.train(
        mlp(32),
        *DATA[:2],
        optimizer=optax.sgd(0.004, 0.8),
        steps=[3, 30],
        parameterization="standard",
    )
    expected = found.prediction.train_error
    assert expected[-1] < 0.6 * expected[0]
    assert_within_errors(found.train_error, expected, slack=0.1 * expected)
    assert "test_error" not in found.quantities()


def test_mistakes_in_training():
    with pytest.raises(NumericalError, match="Lower the learning rate"):
        theory.train(mlp(128), *DATA, learning_rate=50, steps=[100])
    with pytest.raises(InputError, match=r"must have shape \(12, 1\)"):
        theory.train(mlp(8), DATA[0], np.ones((12, 3)))
    with pytest.raises(InputError, match="optax"):
        theory.train(mlp(8), *DATA, optimizer="adam")


def test_the_default_rate_is_near_half_the_stable_one():
    rate = theory.train(mlp(128), *DATA, steps=1, networks=8).learning_rate
    assert 0.2 < rate / kernels.max_learning_rate(kernels.kernel(mlp(128), DATA[0]).ntk) < 0.5


@pytest.fixture
def chunks(monkeypatch):
    """The labels of the chunks that have been calculated."""
    done = []
    monkeypatch.setattr(
        runner, "progress_bar", lambda label, _: nullcontext(lambda: done.append(label))
    )
    return done


class Elsewhere(Executor):
    """As another machine would, it sees only what has been pickled."""

    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(function(*arguments))))
        return future


def test_more_networks_extend_a_checkpoint_on_any_executor(trained, chunks, tmp_path):
    settings = {"learning_rate": 0.5, "steps": [1, 10, 100], "checkpoint": tmp_path / "run"}
    theory.train(mlp(128), *DATA, **settings, networks=20, executor=Elsewhere())
    assert chunks.count("Training") == 2
    more = theory.train(mlp(128), *DATA, **settings, networks=40)
    assert (chunks.count("Training"), chunks.count("Kernel limits")) == (3, 1)
    np.testing.assert_array_equal(more.outputs, trained.outputs[:40])
    np.testing.assert_array_equal(more.prediction.kernel, trained.prediction.kernel)
    with pytest.raises(CheckpointError, match="`seed`"):
        theory.train(mlp(128), *DATA, **settings, seed=1)


def test_a_larger_sweep_extends_its_checkpoint_and_compiles_nothing(chunks, tmp_path, caplog):
    def sweep(sigma_w=(1.2, 1.3), **counts):
        return theory.sweep(*DATA, activation="erf", width=128, depth=1, sigma_w=sigma_w, **counts)

    sweep(samples=1024, networks=8, steps=2, checkpoint=tmp_path / "run", executor=Elsewhere())
    chunks.clear()
    more = sweep(samples=1500, networks=24, steps=2, checkpoint=tmp_path / "run")
    assert [chunks.count(label) for label in ("Theory", "Sweep", "Training")] == [0, 2, 2]
    assert more.rows == sweep(samples=1500, networks=24, steps=2).rows
    with jax.log_compiles():
        sweep(0.9, sigma_b=0.2, samples=99, networks=9, steps=3, learning_rate=0.1, seed=7)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "job",
    [
        lambda **where: theory.coarse_grain(mlp(128), X[:3], samples=200, **where).coupling,
        lambda **where: theory.measure_beta("erf", 1.3, 0.3, samples=64, **where).change,
        lambda **where: theory.survey(mlp(4), X, effort=0.01, **where).measured.gain,
        lambda **where: report.make(mlp(128), X[:3], effort=0.01, **where).weights.chi_perp,
    ],
    ids=["coarse_grain", "measure_beta", "survey", "report"],
)
def test_a_finished_job_is_read_from_its_checkpoint(job, chunks, tmp_path):
    first = job(checkpoint=tmp_path / "run", executor=Elsewhere())
    assert "Sampling" in chunks
    chunks.clear()
    again = job(checkpoint=tmp_path / "run")
    assert "Sampling" not in chunks
    np.testing.assert_array_equal([first.value, again.value], [job().value] * 2)


def test_a_survey_of_large_inputs_takes_them_in_pairs(monkeypatch):
    monkeypatch.setattr("nnft.theory._studies.survey._ROOM_FOR_ALL", 0)
    found = theory.survey(mlp(4), X, effort=0.01)
    np.testing.assert_allclose(found.kernel, kernels.kernel(mlp(4), X[found.rows]).nngp)


def test_report_with_training(trained):
    made = report.make(mlp(128), INPUTS, training=trained)
    assert "kernel limit predicts" in " ".join(str(made).split())
    record = json.loads(json.dumps(made.to_dict(), allow_nan=False))["training"]
    assert record["steps"] == [0, 1, 10, 100]
    assert record["test_error"]["measured"]["value"] == trained.test_error.value.tolist()
    for draw in plot.training_errors, plot.training_couplings, plot.training_drift:
        assert all(ax.containers for ax in draw(trained, plot.new_axes(Figure())).axes)


def test_relu_and_erf_networks_share_exponents_but_are_told_apart():
    builders = {
        "relu": lambda widths: nn.mlp(widths, "relu"),
        "again": lambda widths: nn.mlp(widths, "relu", 1.0),
        "erf": lambda widths: nn.mlp(widths, "erf", 1.3, 0.3),
    }
    found = theory.compare(builders, X, widths=(24, 48, 96), depths=(1, 2), samples=6400)
    relu = found.limits["relu"]
    assert_within_errors(sampling.stack([relu.alpha4, relu.alpha6, relu.amplitude]), [1, 2, 15])
    assert_within_errors(relu.depth_exponent, np.log2(2 + 5 / 96))
    assert found.differences["relu", "again"] == []
    assert found.differences["relu", "erf"] == ["amplitude", "depth_exponent", "scaling"]
    assert "cannot be told apart" in str(found)
    assert plot.architectures(found, plot.new_axes(Figure())).axes


def test_symmetries_of_a_periodic_convolution():
    net = nn.cnn([8], "relu", kernel=(3,), padding="circular")
    found = theory.symmetries(net, RNG.normal(size=(2, 5, 2)), samples=1000)
    assert {name: symmetry.holds_for for name, symmetry in found.items()} == {
        "sign": "the ensemble",
        "scaling": "each network",
        "rotation": "the ensemble",
        "shift": "each network",
        "reversal": "the ensemble",
        "permutation": "neither",
    }


def test_sweep_writes_a_tidy_table_and_a_page(run, tmp_path):
    settings = "--activation relu,softplus --width 24:96:3:log --depth 1"
    status, text, _ = run(f"sweep {settings} --csv sweep.csv --out sweep.html")
    assert status == 0 and "softplus has no critical point" in text
    table = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    rows = [row for row in table if row["quantity"] == "kurtosis"]
    assert [row["width"] for row in rows] == ["24", "48", "96"]
    for row in rows:
        assert float(row["theory"]) == pytest.approx(15 / int(row["width"]))
        assert abs(float(row["measured"]) - float(row["theory"])) < 4 * float(row["error"])
    assert (tmp_path / "sweep.html").read_text().count("<img") == 2


def test_sweep_and_report_train_on_a_column_of_classes(run, tmp_path):
    lines = [[*row, "cat" if y > 0 else "dog"] for row, y in zip(INPUTS, TARGETS, strict=True)]
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["a", "b", "c", "d", "kind"], *lines])
    shared = "--activation erf --depth 1 --width 128 --sigma-w 1.3 --sigma-b 0.3"
    shared += " --data data.csv --target kind --json"
    found = json.loads(run(f"sweep {shared} --learning-rate 0.5,90 --steps 1,50 --samples 0")[1])
    errors = [row for row in found["rows"] if row["quantity"] == "train_error"]
    assert [(row["learning_rate"], row["steps"]) for row in errors] == [(0.5, 1), (0.5, 50)]
    assert errors[1]["measured"] == pytest.approx(errors[1]["theory"], rel=0.1)
    assert "2 classes" in found["notes"][0] and "diverged" in found["notes"][1]
    line = f"report {shared} --train --learning-rate 0.5 --steps 50 --checkpoint run"
    assert run(f"{line} --networks 8")[0] == 0 and "`seed`" in run(f"{line} --seed 1")[2]
    made = json.loads(run(line)[1])
    last = made["training"]["train_error"]["measured"]["value"][-1]
    assert last == pytest.approx(errors[1]["measured"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep --width 1.5", "whole numbers"),
        ("sweep --sigma-w 0:2:3:log", "positive ends"),
        ("sweep --sigma-w nan", "takes numbers"),
        ("sweep --sigma-w 1:2:100 --sigma-b 0:1:100", "limit is 2,500"),
        ("sweep --networks 100", "applies to training"),
        ("sweep --csv table.txt", "end in .csv"),
        ("sweep --csv a.csv --checkpoint a.csv", "another option's file"),
        ("report --workers 2 --scheduler=", "not both"),
        ("report --steps 10", "needs --train"),
        ("report --train --optimizer adam", "needs a --learning-rate"),
    ],
)
def test_mistakes_on_the_command_line(run, line, message):
    status, _, error = run(line)
    assert status == 2 and message in error


@pytest.mark.parametrize(("width", "depth", "reliable"), [(64, 1, True), (8, 12, False)])
def test_log_normal_ensembles_are_not_called_reliable(width, depth, reliable):
    # Each ReLU layer multiplies E G²/K² by 1 + 5/width, so the deep ensemble's G varies 18-fold.
    net = nn.mlp([width] * depth, "relu", 2**0.5, 0.0)
    found = theory.train(net, *DATA, steps=[0, 1], learning_rate=1e-6, networks=256)
    for name in "train_error", "variance", "kernel", "hidden_kernel", "ntk", "jacobian":
        assert np.all(getattr(found, name).reliable == reliable), name
    assert reliable or not found.kurtosis.reliable.any()
    assert_within_errors(found.hidden_kernel[0], kernels.kernel(net, DATA[2]).nngp)
