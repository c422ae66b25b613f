"""`nnft learner`, on a table that it reads and on its built-in data."""

import json
from pathlib import Path

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 3))
Y = np.sin(X[:, 0]) + 0.3 * RANDOM.normal(size=12)


@pytest.fixture
def table(run):
    lines = [",".join(map(str, row)) for row in np.column_stack([X, 100 + 10 * Y])]
    Path("d.csv").write_text("\n".join(["a,b,c,price", *lines]))
    return "learner --data d.csv --target price"


def test_the_command_on_a_network(run, table):
    status, out, _ = run(f"{table} --width 4 --steps 20 --out page.html")
    assert status == 0
    assert "Best stop" in out
    assert Path("page.html").read_text().count("<img") == 2


def test_the_command_on_built_in_data(run):
    found = json.loads(run("learner --model ridge --json")[1])
    assert (found["version"], found["rows"]) == (1, 442)
    assert 5 < found["degrees_of_freedom"]["value"] < 14
    assert found["spectrum"]["real"][0] == pytest.approx(1)  # the intercept


@pytest.mark.parametrize("model", ["lasso", "own.py:make"])
def test_the_command_on_black_boxes(run, table, model):
    Path("own.py").write_text("def make(X):\n    return lambda y: y / 2\n")
    found = json.loads(run(f"{table} --model {model} --sigma 3 --json")[1])
    assert found["profile"]["kind"] == "harmonics"
    if model == "lasso":
        assert len(found["sure"]["stages"]) == 24
    else:
        assert found["influential"]["leverage"] == pytest.approx([0.5] * 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model svm", "--model must be"),
        ("--model ridge --steps 3", "need --model mlp"),
        ("--model ridge --sigma 0", "`sigma` must be"),
        ("--model d.py:make", "does not exist"),
    ],
)
def test_the_command_names_mistakes(run, table, options, message):
    status, _, error = run(f"{table} {options}")
    assert status == 2
    assert message in error
