import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import kernels, nn, sampling
from nnft.errors import CheckpointError, FileError, InputError
from nnft.jobs import runner
from nnft.jobs.checkpoints import archive
from nnft.jobs.checkpoints import checkpoint as _checkpoint
from nnft.sampling import _accumulate
from tests import small_jobs
from tests.small_jobs import JOBS, NET, X, same

pytestmark = pytest.mark.filterwarnings("ignore::nnft.errors.HeavyTailWarning")  # of short runs


@pytest.fixture(autouse=True)
def fine_chunks(monkeypatch):
    small_jobs.cut_finely(monkeypatch.setattr)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.fixture
def chunks(monkeypatch):
    """Counts the chunks that are calculated, and sends a signal before number `stop`."""

    class Chunks:
        done, stop, signal = 0, None, signal.SIGINT

    def advance():
        if Chunks.done == Chunks.stop:
            Chunks.stop = None
            signal.raise_signal(Chunks.signal)
        Chunks.done += 1

    @contextmanager
    def bar(label, steps):
        yield (lambda: None) if label in ("Estimating", "Checking blocks") else advance

    monkeypatch.setattr(runner, "progress_bar", bar)
    return Chunks


@pytest.mark.parametrize("name", JOBS)
def test_ctrl_c_keeps_the_work_and_changes_nothing(name, path, chunks):
    expected, total = JOBS[name](), chunks.done
    assert total >= 16
    chunks.done = 0
    for stop in (2, total // 2 & ~1, total - 2):
        chunks.stop = stop
        with pytest.raises(KeyboardInterrupt):
            JOBS[name](checkpoint=path)
    for _ in range(2):  # the second time, it has finished
        assert same(JOBS[name](checkpoint=path), expected)
        assert chunks.done == total
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_signal_waits_for_a_merge_to_end(path, monkeypatch):
    expected, add, calls = small_jobs.measure(), _accumulate.add, iter(range(100))

    def interrupted(totals, part):
        add(totals, part)
        if next(calls) == 3:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(_accumulate, "add", interrupted)
    with pytest.raises(SystemExit, match="143"):
        small_jobs.measure(checkpoint=path)
    with pytest.raises(CheckpointError, match="has reached 1,024 draws"):
        small_jobs.measure(100, checkpoint=path)
    assert same(small_jobs.measure(1024, checkpoint=path), small_jobs.measure(1024))
    assert same(small_jobs.measure(checkpoint=path), expected)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("measure", (33, 1001, 1024, 5000)), ("sample", (7, 1001, 5000)), ("chains", (150, 200))],
)
def test_a_larger_count_extends_the_run(name, counts, path, chunks):
    for count in counts:
        chunks.done = 0
        extended, resumed = JOBS[name](count, checkpoint=path), chunks.done
        assert same(extended, JOBS[name](count))
    assert resumed < chunks.done - resumed


def test_a_finer_precision_extends_the_run(path):
    small_jobs.measure(1001, at=[(0, 0, 1, 1)], checkpoint=path)
    rough = small_jobs.to_precision(0.1, checkpoint=path)
    value, error, samples = small_jobs.to_precision(0.03, checkpoint=path)
    assert samples > rough[2]
    assert error <= 0.03 * value
    np.testing.assert_allclose(value, small_jobs.measure(samples, at=[(0, 0, 1, 1)])[0], rtol=1e-12)


@pytest.mark.slow
def test_sigkill_at_ten_random_moments(tmp_path):
    context = multiprocessing.get_context("forkserver")  # imports JAX once, and never starts it
    context.set_forkserver_preload(["nnft.api"])
    random, unfinished = np.random.default_rng(0), 0
    for trial, name in enumerate(["measure", "sample", "chains", "kernel", "measure"] * 2):
        path, (ours, theirs) = tmp_path / f"{trial}.ckpt", context.Pipe()
        child = context.Process(target=small_jobs.until_killed, args=(name, path, theirs))
        child.start()
        assert ours.poll(120)
        ours.recv()
        seen, wanted = set(), random.integers(2, 15)
        while len(seen) < wanted and not ours.poll(0.0005):  # let a random number of saves pass
            seen.add(path.stat().st_mtime_ns if path.exists() else None)
        time.sleep(random.uniform(0, 0.002))
        child.kill()
        child.join()
        unfinished += not ours.poll()
        assert same(JOBS[name](checkpoint=path), JOBS[name]())
    assert unfinished >= 5
    assert not list(tmp_path.glob(".*"))


def test_a_full_disk_keeps_the_last_checkpoint(path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "SAVE_SECONDS", 0)
    monkeypatch.setattr(_checkpoint, "_WORK_PER_SAVE", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(FileError, match=r"run\.ckpt cannot be written.*free space"):
            small_jobs.sample(checkpoint=path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (state,) = archive.read(path)["sections"].values()
    assert 1000 < len(state["draws"]) < 2000
    assert list(path.parent.iterdir()) == [path]
    assert same(small_jobs.sample(checkpoint=path), small_jobs.sample())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "`seed`"),
        ({"x": X[:2] + 1e-12}, "`x`"),
        ({"net": nn.mlp([8], "relu", sigma_w=1.0)}, "`ensemble`"),
        ({"net": nn.mlp([9], "relu")}, "`ensemble`"),
        ({"net": nn.mlp([8], "abs", 2**0.5, 0.0)}, "`ensemble`"),
        ({"dtype": "float32", "normalize": True}, "`dtype`, `normalize`"),
    ],
)
def test_another_job_is_refused(change, named, path):
    small_jobs.measure(100, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=f"differs in {named}"):
        small_jobs.measure(200, checkpoint=path, **change)
    with pytest.raises(CheckpointError, match="made by `measure`, not by `sample`"):
        small_jobs.sample(checkpoint=path)
    assert path.read_bytes() == before


def test_edited_code_is_another_job(path):
    def defined(body, gain):
        names = {"jax": jax, "sampling": sampling, "gain": gain}
        text = f"class Noise(sampling.Ensemble):\n def draw(self, key, x): return {body}"
        exec(text, names)
        return names["Noise"]()

    body = "gain * jax.random.normal(key, (1,))"
    first = nnft.sample(defined(body, 2.0), [[0.0]], 8, checkpoint=path)
    assert same([nnft.sample(defined(body, 2.0), [[0.0]], 8, checkpoint=path)], [first])
    for edited in defined(body, 3.0), defined(body.replace("*", "+"), 2.0):
        with pytest.raises(CheckpointError, match="`ensemble`"):
            nnft.sample(edited, [[0.0]], 8, checkpoint=path)


def above_attribute(z):
    return z > above_attribute.threshold


def above_variable(z):
    return z > float(os.environ["THRESHOLD"])


def above_argument(z):
    return z > float(sys.argv[1])


@pytest.mark.parametrize("observable", [above_attribute, above_variable, above_argument])
def test_a_setting_from_outside_the_code_is_part_of_the_job(observable, path, monkeypatch):
    def run(threshold):
        monkeypatch.setattr(above_attribute, "threshold", threshold, raising=False)
        monkeypatch.setenv("THRESHOLD", str(threshold))
        monkeypatch.setattr(sys, "argv", ["script.py", str(threshold)])
        line = nn.Sequential(nn.Dense(1))
        return sampling.expect(line, [[1.0]], observable, 1000, checkpoint=path).value

    assert run(0.5) == run(0.5)
    with pytest.raises(CheckpointError, match="before an edit"):
        run(1.0)


def test_damage_is_refused_or_harmless(path):
    expected, whole = small_jobs.measure(100, checkpoint=path), path.read_bytes()
    random = np.random.default_rng(0)
    cut = [whole[:end] for end in (0, 3, len(whole) // 2, len(whole) - 1)] + [b"x,y\n1,2\n"]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << random.integers(8)]) + whole[at + 1 :]
        for at in [*random.integers(len(whole), size=40), *range(len(whole) - 90, len(whole), 3)]
    ]
    refused = 0
    for damaged in cut + flipped:
        path.write_bytes(damaged)
        try:
            assert same(small_jobs.measure(100, checkpoint=path), expected)  # a time stamp, say
            assert damaged not in cut
        except CheckpointError as error:
            refused += "is damaged" in str(error)
        assert path.read_bytes() == damaged
    assert refused > 40


def test_a_newer_format_is_refused(path):
    document = json.dumps({"format": "nnft checkpoint", "version": 2}).encode()
    with path.open("wb") as file:
        np.savez(file, document=np.frombuffer(document, np.uint8))
    with pytest.raises(CheckpointError, match=r"version 2.*Upgrade"):
        small_jobs.measure(checkpoint=path)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the file was made on a CPU")
def test_a_version_1_file_continues(path, chunks):
    """The file holds the first 1,024 draws."""
    shutil.copy(Path(__file__).parents[2] / "reference" / "measure-v1.ckpt", path)
    x = np.eye(2)
    found = small_jobs.measure(2048, x=x, checkpoint=path)
    assert chunks.done == 4
    np.testing.assert_allclose(found[0], small_jobs.measure(2048, x=x)[0], rtol=1e-9)


def test_a_kernel_resumes_into_its_file(path, chunks):
    out, expected = path.with_name("K.npy"), small_jobs.kernel()
    chunks.stop = chunks.done + 12
    with pytest.raises(KeyboardInterrupt):
        small_jobs.kernel(out=out, checkpoint=path)
    (partial,) = path.parent.glob("K.npy*")
    blocks = partial.read_bytes()
    for damaged in blocks[:200] + b"?" + blocks[201:], blocks[:-8]:
        partial.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="does not match its matrix"):
            small_jobs.kernel(out=out, checkpoint=path)
    partial.write_bytes(blocks)
    for _ in range(2):
        assert same(small_jobs.kernel(out=out, checkpoint=path), expected)
        assert chunks.done == 50
    assert same(np.load(out), expected)
    assert set(path.parent.iterdir()) == {out, path}
    out.unlink()
    assert same(small_jobs.kernel(out=out, checkpoint=path), expected)


def test_an_empirical_kernel_knows_its_parameters(path):
    def apply(weight, x):
        return jnp.tanh(x @ weight)

    for _ in range(2):
        found = kernels.empirical(apply, X[:3], X[:4], kind="nngp", checkpoint=path).nngp
        np.testing.assert_allclose(found, np.tanh(X[:4] @ X[:3]) @ np.tanh(X[:4] @ X[:3]).T / 3)
    with pytest.raises(CheckpointError, match="`params`"):
        kernels.empirical(apply, X[1:4], X[:4], kind="nngp", checkpoint=path)


def test_gather_keeps_each_chunk_of_a_composite_job(path, chunks):
    @sampling.long_job("count")
    def squares(count, *, executor=None, checkpoint=None):
        def job(n):
            return {"square": np.arange(n) ** 2, "rest": (n, np.float32(n), None, [0.5, "text"])}

        return sampling.gather(job, count, "Squares"), nnft.sample(NET, X[:2], 8)

    first, second = squares(3, checkpoint=path), squares(5, checkpoint=path)
    assert chunks.done == 3 + 1 + 2
    assert repr(second[0][:3]) == repr(first[0])
    assert second[0][4]["square"].tolist() == [0, 1, 4, 9]


def test_a_bad_place_or_argument_leaves_nothing(path):
    for place in path.parent, 3, "":
        with pytest.raises(InputError, match="`checkpoint` must be the name of a file"):
            small_jobs.measure(checkpoint=place)
    with pytest.raises(FileError, match="cannot be written"):
        small_jobs.measure(checkpoint=path / "missing")
    with pytest.raises(InputError, match="seed"):
        small_jobs.measure(seed=-1, checkpoint=path)
    assert not os.listdir(path.parent)  # noqa: PTH208
