"""`nnft kernel` and `nnft report` on a user's own model."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.nn.convert import zoo

CODE = """
import torch
from torch import nn

def signs(model):
    print("building")
    for parameter in model.parameters():
        parameter.data = parameter.data.sign()
    return model

def image():
    return signs(nn.Sequential(nn.Conv2d(2, 8, (1, 3), bias=False)))

def stack():
    hidden = nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, 1))

def bag():
    return signs(nn.Embedding(10, 8))

def pool():
    layers = nn.Conv1d(1, 8, 1, bias=False), nn.MaxPool1d(2), nn.Flatten()
    return signs(nn.Sequential(*layers))
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "net.py").write_text(CODE)


def test_images_are_read_as_the_model_takes_them(run):
    x = np.random.default_rng(0).normal(size=(3, 2, 1, 4))
    np.savetxt("x.csv", x.reshape(3, -1), delimiter=",")
    status, out, _ = run("kernel --net net.py:image --data x.csv --input-shape 2,1,4 --json")
    patches = np.stack([x[..., :3], x[..., 1:]], 1).reshape(3, 2, -1)
    expected = np.einsum("apk,bqk->abpq", patches, patches)
    assert status == 0
    np.testing.assert_allclose(np.squeeze(json.loads(out)["ntk"]["matrix"]), expected, 1e-6)


def test_tokens_come_from_both_files(run):
    np.save("a.npy", [[1, 2, 9], [3, 1, 9]])
    np.save("b.npy", [[2, 3]])
    run("kernel --net net.py:bag --tokens 2 --data a.npy --against b.npy --save K.npy")
    assert np.load("K.npy")[:, 0].tolist() == [[[0, 0], [1, 0]], [[0, 1], [0, 0]]]
    np.save("b.npy", [[2, 10]])
    status, _, error = run("kernel --net net.py:bag --tokens 2 --data a.npy --against b.npy")
    assert status == 2 and "tokens go from 0 to 9" in error


@pytest.mark.slow
def test_a_kernel_without_a_formula_is_saved_with_errors(run):
    np.save("x.npy", [[[1.0, -1.0]]])
    assert run("kernel --net net.py:pool --data x.npy --kind nngp --save K.npy")[0] == 0
    value, error = np.load("K.npy"), np.load("K.error.npy")
    assert abs(value - 1) < 4 * error < 0.05  # the larger of w and −w is |w|


@pytest.mark.slow
def test_a_hub_architecture_is_built_from_its_config(run):
    np.save("ids.npy", [[1, 2]])
    zoo.gpt2(16, "GPT2LMHeadModel").config.save_pretrained("saved")
    config = json.loads(Path("saved/config.json").read_text())
    Path("saved/config.json").write_text(
        json.dumps(config | {"architectures": ["GPT2LMHeadModel"]})
    )
    status, out, _ = run("kernel --net hf:saved --tokens 2 --data ids.npy --kind nngp --json")
    notes = " ".join(json.loads(out)["notes"])
    assert status == 0 and "initialised anew" in notes and "tied to" in notes


@pytest.mark.slow
def test_a_model_gets_a_report(run):
    status, out, _ = run("report --net net.py:stack --input-shape 2 --effort 0.01")
    assert status == 0 and "ordered" in out.lower()
