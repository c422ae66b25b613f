"""`nnft kernel`."""

import json

import numpy as np
import pytest

import nnft
from nnft import kernels, nn
from tests.support import X

SEQUENCES = np.random.default_rng(0).normal(size=(3, 3, 2))
MLP = "kernel --activation relu --depth 3 --sigma-w 1.4 --sigma-b 0.1"


@pytest.fixture(autouse=True)
def files(tmp_path):
    np.savetxt(tmp_path / "x.csv", X, delimiter=",")
    np.savetxt(tmp_path / "flat.csv", SEQUENCES.reshape(3, -1), delimiter=",")
    np.save(tmp_path / "x.npy", SEQUENCES)
    np.save(tmp_path / "two.npy", X[:2])
    np.save(tmp_path / "mask.npy", np.tri(3, dtype=bool))
    nets = {
        "cnn": nn.cnn([16] * 2, kernel=3),
        "gnn": nn.gnn([16] * 2),
        "lstm": nn.rnn([8], cell="lstm"),
    }
    for name, net in nets.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(nn.to_spec(net)))
    return nets


def test_kernel_saves_prints_and_draws(run, tmp_path):
    net = nn.mlp([8] * 3, "relu", 1.4, 0.1)
    status, out, _ = run(f"{MLP} --data x.csv --save K.npy --out page.html")
    assert (status, out.splitlines()[0]) == (0, "Infinite-width NTK of x.csv, 4 × 4")
    np.testing.assert_allclose(np.load("K.npy"), nnft.kernel(net, X).ntk, rtol=1e-13)
    assert (tmp_path / "page.html").read_text().count("<img") == 1
    _, out, _ = run(f"{MLP} --data x.csv --against two.npy --standardize --kind both --json")
    scaled = (X - X.mean(0)) / X.std(0)
    expected = nnft.kernel(net, scaled).nngp[:, :2]
    np.testing.assert_allclose(json.loads(out)["nngp"]["matrix"], expected, rtol=1e-12)


def test_kernel_takes_shapes_masks_and_samples(run, files):
    run("kernel --net cnn.json --data flat.csv --input-shape 3,2 --mask mask.npy --save K.npy")
    expected = nnft.kernel(files["cnn"], nn.Inputs(SEQUENCES, np.tri(3)), kind="ntk").ntk
    np.testing.assert_allclose(np.load("K.npy"), expected, rtol=1e-13)
    run("kernel --net lstm.json --data x.npy --kind nngp --samples 64 --save K.npy")
    sampled = kernels.estimate(files["lstm"], SEQUENCES, samples=64, kind="nngp").nngp
    np.testing.assert_array_equal(
        [np.load("K.npy"), np.load("K.error.npy")], [sampled.value, sampled.error]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--net none.json", "is no file"),
        ("--net net.py --tokens 4", "FILE.py:NAME"),
        ("--net net.py:make", "Say what the model takes"),
        ("--net cnn.json --tokens 4", "need a model"),
        ("--net cnn.json --data flat.csv", "--input-shape"),
        ("--net cnn.json --data flat.csv --input-shape 4,2", "has 6 numbers"),
        ("--net gnn.json --data x.npy", "needs a graph"),
        ("--data x.csv --input-shape 2,2", "flat inputs"),
        ("--data x.npy --save x.npy", "would be overwritten"),
        ("--data x.csv --save K.csv", "must end in .npy"),
        ("--data x.csv --against flat.csv", "6 features"),
        ("--data x.csv --memory lots", "500MB"),
    ],
)
def test_kernel_mistakes(run, line, message):
    status, _, error = run(f"kernel {line}")
    assert status == 2
    assert message in error


def test_two_files_are_matched_by_their_headers(run):
    np.savetxt("one.csv", X, delimiter=",", header="a,b,c,d", comments="")
    np.savetxt("other.csv", X[:, ::-1], delimiter=",", header="d,c,b,a", comments="")
    assert run(f"{MLP} --data one.csv --against other.csv --save K.npy")[0] == 0
    expected = nnft.kernel(nn.mlp([8] * 3, "relu", 1.4, 0.1), X).ntk
    np.testing.assert_allclose(np.load("K.npy"), expected, rtol=1e-12)
