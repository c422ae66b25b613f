"""`nnft report` on networks that are no MLP."""

import json

import numpy as np
import pytest

from nnft import nn, report, theory
from tests.support import X, assert_within_errors


@pytest.fixture(autouse=True)
def spec_files(tmp_path):
    nets = {
        "cnn": nn.cnn([16] * 2, kernel=3),
        "resnet": nn.resnet([16] * 3),
        "myrtle": nn.myrtle(width=8),
        "gnn": nn.gnn([16] * 2),
        "lstm": nn.rnn([8], cell="lstm"),
        "transformer": nn.transformer([16], "relu"),
        "exploding": nn.resnet([16] * 20, scale=1.0),
    }
    for name, net in nets.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(nn.to_spec(net)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "resnet", "myrtle", "gnn", "lstm", "transformer"])
def test_report_runs_on_every_architecture(run, name):
    status, out, _ = run(f"report --net {name}.json --rows 2 --effort 0.01 --json")
    result = json.loads(out)
    assert (status, result["phase"]) == (0, None)
    assert 0 < result["gradient_gain"]["value"] < 10
    assert 0 < result["propagation"]["gain"]["value"][-1] < 10
    assert (result["calculated"] is None) == (name == "lstm")
    assert ("Lstm" in " ".join(result["left_out"].values())) == (name == "lstm")


@pytest.mark.slow
def test_report_names_an_exploding_signal(run, tmp_path):
    _, out, _ = run("report --net exploding.json --rows 2 --effort 0.01 --out page.html")
    assert out.startswith("This network is unstable: the signal explodes")
    assert "Set the scale of the residual branches to 0.2" in out
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<img"), page.count("Left out.")) == (4, 0)


@pytest.mark.slow
def test_the_survey_follows_a_linear_residual_network():
    """Each block multiplies the signal's square, and a small change's, by 1 + scale²."""
    block = nn.Residual(nn.Dense(50), scale=0.5)
    found = theory.survey(nn.Sequential(nn.Dense(50), nn.repeat(3, block)), X, effort=0.1)
    growth = 1.25 ** np.arange(4)
    np.testing.assert_allclose(found.calculated.variance, (X**2).mean() * growth)
    assert_within_errors(found.measured.profile.variance, (X**2).mean() * growth)
    assert_within_errors(found.measured.profile.correlation, found.calculated.correlation)
    assert_within_errors(found.measured.gain, growth)
    assert_within_errors(found.measured.u[0], 2 / 50)
    assert_within_errors(found.depth.propagation.gain, growth)


@pytest.mark.slow
def test_token_ids_are_followed_from_their_vectors():
    net = nn.Sequential(nn.Embedding(10**6, 32, 0.02), nn.Dense(32, 3.0))
    made = report.make(net, [[1, 2, 3], [3, 2, 999_999]], effort=0.1)
    assert_within_errors(made.survey.measured.gain, [1, 9])
    assert str(made).startswith("The signal reaches the output. The phase is undetermined.")
    assert "This network has 0" in made.to_dict()["left_out"]["Phase and critical values"]
