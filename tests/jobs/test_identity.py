"""A user's code is known by what it computes now, in caches and in checkpoints."""

import copy
import importlib
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnft
from nnft import _files, _resources, nn, sampling
from nnft.activations._critical import critical_init
from nnft.errors import CheckpointError, InputError, TracedError, WorkerError
from nnft.jobs import edits
from nnft.jobs.edits import notice_edits
from nnft.kernels._analytic import assembly
from tests import small_jobs
from tests.stored import released_jobs

ONE = np.ones((1, 1))


@pytest.fixture
def clearings(monkeypatch):
    """Counts them, and spares the other tests' compiled code."""
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(1))
    return calls


def squares(activation):
    """⟨φ²⟩ and ⟨φ′²⟩ for a standard normal argument."""
    net = activation if isinstance(activation, nn.Sequential) else one_layer(activation)
    nngp, ntk = nnft.kernel(net, ONE)
    return nngp.item(), (ntk - nngp).item()


def one_layer(activation):
    return nn.mlp([4], activation, 1.0, 0.0)


def test_an_activation_follows_what_it_reads(x64):
    gain = np.array([2.0])

    def scaled(z):
        return gain[0] * z

    net = one_layer(scaled)
    kept = jax.tree.map(copy.copy, net)
    assert squares(net) == pytest.approx((4, 4))
    assert critical_init(scaled).sigma_w == pytest.approx(1 / 2)
    gain[0] = 3
    assert squares(net) == squares(scaled) == pytest.approx((9, 9))
    assert critical_init(scaled).sigma_w == pytest.approx(1 / 3)
    # What is compiled for the old program must never run the new one.
    assert kept.layers[1].activation(jnp.ones((2, 3), "float32")).tolist() == [[2] * 3] * 2
    assert squares(lambda z: 2.0 * z) == pytest.approx((4, 4))


def test_a_derivative_rule_belongs_to_the_function():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda z: 1.0 * z)
        identity.defjvps(lambda tangent, value, z: slope * tangent)
        return nn.Custom(lambda z: identity(z))

    assert with_slope(2.0) == with_slope(2.0) != with_slope(3.0)
    assert nn.Custom(lambda z: jax.nn.relu(z)) != nn.Custom(lambda z: jnp.maximum(z, 0))


def test_a_rule_for_reverse_mode_alone_is_refused():
    identity = jax.custom_vjp(lambda z: z)
    identity.defvjp(lambda z: (z, None), lambda _, cotangent: (cotangent,))
    with pytest.raises(InputError, match="Give the rule with"):
        nn.Custom(identity)


def test_a_moved_kink_is_found_again():
    corner = [1.0]
    phi = nn.Custom(lambda z: jnp.maximum(z, corner[0]))
    corner[0] = 2.0
    assert phi.landmarks.points == (0, 2)


def test_equal_lambdas_compile_nothing(caplog):
    squares(lambda z: jnp.tanh(z))
    with jax.log_compiles():
        for sigma_w in np.linspace(1, 2, 20):
            nnft.kernel(nn.mlp([4], lambda z: jnp.tanh(z), sigma_w, 0.0), ONE)
    assert "Compiling" not in caplog.text


def test_compiled_code_is_dropped_before_the_memory_maps_run_out(monkeypatch, clearings):
    assert not _resources.short_of_mappings()
    monkeypatch.setattr(_resources, "_USUAL_MAPPINGS", 10)
    nn.Custom(lambda z: 0.123 * z)
    notice_edits(lambda y: y)
    assert len(clearings) == 2 * sys.platform.startswith("linux")


def test_an_activation_over_a_traced_number_is_refused():
    with pytest.raises(TracedError, match="with the number as a field"):
        jax.grad(lambda a: nn.Custom(lambda z: a * z)(jnp.ones(())))(1.0)


def test_a_worker_refuses_an_activation_that_it_finds_changed(monkeypatch):
    packed = cloudpickle.dumps(one_layer(released_jobs.bent))  # by its module and name
    assert pickle.loads(packed).layers[1].activation == nn.Custom(released_jobs.bent)
    monkeypatch.setattr(released_jobs, "SLOPE", 0.5)
    with pytest.raises(WorkerError, match="bent computes something else"):
        pickle.loads(packed)


def test_every_kind_of_code_follows_an_edit():
    """In a process of its own, since an edit drops all compiled code."""
    script = """
        import jax.numpy as jnp, numpy as np, nnft
        from nnft import kernels, learners, nn, sampling
        from nnft.activations._averages.moments import moments

        class Constant(sampling.Ensemble):
            def draw(self, key, x): return GAIN * x[:, 0]
        class Steeper(nn.Activation):
            def __call__(self, z): return GAIN * z
        class Louder(nn.Layer):
            def apply(self, params, h): return GAIN * h
            def kernel_map(self, tile, left, right): return tile.map(lambda k: GAIN**2 * k)
        def apply(weight, x): return GAIN * x * weight
        def loss(f, y): return -GAIN * f.sum()
        one, learner = np.ones((1, 1)), learners.Learner(lambda y: GAIN * y)
        net = nn.Sequential(nn.Dense(1, 1.0, 0.0), Louder())

        for gain in lambda: nnft.sample(Constant(), one, 1), lambda: learner(one[0]), \\
                lambda: moments(Steeper(), 1.0).square ** 0.5, \\
                lambda: nnft.kernel(net, one).nngp ** 0.5, \\
                lambda: kernels.empirical(apply, one[0], one, kind="nngp").nngp ** 0.5, \\
                lambda: kernels.descend(one, one[0], 1, learning_rate=1.0, loss=loss)[0]:
            for GAIN in 2.0, 3.0:
                np.testing.assert_allclose(gain(), GAIN)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_what_code_changes_by_running_is_no_edit(tmp_path, clearings):
    class Counting(sampling.Ensemble):
        traces = types.SimpleNamespace(count=0)

        def draw(self, key, x):
            self.traces.count += 1
            return x[:, 0]

    for _ in range(2):
        nnft.sample(Counting(), ONE, 8, checkpoint=tmp_path / "run")
    assert Counting.traces.count
    assert not clearings
    Counting.traces.count = 0  # as in a new process
    nnft.sample(Counting(), ONE, 8, checkpoint=tmp_path / "run")


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        forget()
        importlib.invalidate_caches()

    yield write
    forget()


HELPER = """
import jax
GAIN = {}
def scale(z): return GAIN * z
class Settings: gain = GAIN
rule = jax.custom_jvp(lambda z: z)
rule.defjvps(lambda tangent, value, z: GAIN * tangent)
"""
USES = {
    "attribute": "import own_package.helper\ndef f(z): return own_package.helper.scale(z)",
    "constant": "from own_package import helper\ndef f(z): return helper.GAIN * z",
    "getattr": "from own_package import helper\ndef f(z): return getattr(helper, 'scale')(z)",
    "class": "from own_package.helper import Settings\ndef f(z): return Settings.gain * z",
    "wrapped call": "import jax\nfrom own_package import helper\nclass F:\n"
    " @staticmethod\n @jax.jit\n def __call__(z): return helper.scale(z)\nf = F()",
    "jit": "import jax\nfrom own_package import helper\nf = jax.jit(lambda z: helper.scale(z))",
    "rule": "from own_package.helper import rule as f",
    "module as a value": "from own_package import helper\ndef g(settings, z): "
    "return settings.GAIN * z\ndef f(z): return g(helper, z)",
    "module in a field": "import dataclasses\nfrom own_package import helper\n"
    "@dataclasses.dataclass\nclass F:\n settings: object\n"
    " def __call__(self, z): return self.settings.GAIN * z\nf = F(helper)",
    "name in a list": "from own_package import helper\nnames = ['GAIN']\n"
    "def f(z): return getattr(helper, names[0]) * z",
    "import_module": "import importlib\n"
    "def f(z): return importlib.import_module('own_package.helper').GAIN * z",
    "globals": "from own_package.helper import GAIN\ndef f(z): return globals()['GAIN'] * z",
    "eval": "from own_package.helper import GAIN\ndef f(z): return eval('GAIN * z')",
    "late import": "def f(z):\n from own_package import helper\n return helper.scale(z)",
    "relative import": "def f(z):\n from .helper import scale\n return scale(z)",
}


@pytest.mark.parametrize("use", USES)
def test_a_checkpoint_is_refused_after_an_edit_of_a_helper(use, write_module, tmp_path):
    @sampling.long_job()
    def job(f, *, checkpoint=None):
        return sampling.gather(lambda chunk: float(f(1.0)), 1, "Test")

    def rerun(helper):
        write_module("own_package/helper.py", helper)
        f = importlib.import_module("own_package.main").f
        return job(f, checkpoint=tmp_path / "run")

    write_module("own_package/main.py", USES[use])
    first = rerun(HELPER.format(2))
    assert rerun(f"# A comment.\nUNUSED = 1\n{HELPER.format(2)}") == first
    with pytest.raises(CheckpointError, match="before an edit of the code or data behind `f`"):
        rerun(HELPER.format(3))


def test_a_released_checkpoint_learns_the_code_that_continues_it(tmp_path, monkeypatch, clearings):
    job = released_jobs.own_ensemble
    if not released_jobs.folder_of(job).exists() or jax.default_backend() != "cpu":
        pytest.skip("the checkpoint belongs to another version of Python, and to a CPU")
    path = shutil.copy(released_jobs.folder_of(job) / "run.ckpt", tmp_path)
    job(checkpoint=path)
    monkeypatch.setattr(released_jobs.Wave, "setting", 1, raising=False)
    monkeypatch.setattr(edits, "_states", {})
    with pytest.raises(CheckpointError, match="before an edit"):
        job(checkpoint=path)


def test_a_checkpoint_knows_an_activation_by_its_values(tmp_path, monkeypatch):
    def from_outside(z):
        return float(os.getenv("GAIN")) * z

    monkeypatch.setenv("GAIN", "2")
    nnft.kernel(one_layer(from_outside), ONE, checkpoint=tmp_path / "run")
    monkeypatch.setenv("GAIN", "3")
    with pytest.raises(CheckpointError, match="`net`"):
        nnft.kernel(one_layer(from_outside), ONE, checkpoint=tmp_path / "run")


def test_two_runs_with_their_own_checkpoints_save_one_whole_matrix(tmp_path, monkeypatch):
    """The second starts when the first has written half of its blocks."""
    small_jobs.cut_finely(monkeypatch.setattr)
    expected, write, blocks = small_jobs.kernel(), assembly._write, iter(range(1000))
    found, out = [], tmp_path / "K.npy"

    def run(name):
        found.append(small_jobs.kernel(out=out, checkpoint=tmp_path / name))
        assert small_jobs.same(np.load(out), expected)

    def overtaken(*arguments):
        if next(blocks) == 8:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(run, "second").result()
        write(*arguments)

    monkeypatch.setattr(assembly, "_write", overtaken)
    run("first")
    assert [small_jobs.same(matrices, expected) for matrices in found] == [True, True]
    assert {path.name for path in tmp_path.iterdir()} == {"K.npy", "first", "second"}


def test_a_checkpoint_serves_one_run_at_a_time(tmp_path):
    path = tmp_path / "run"
    first = small_jobs.sample(8, checkpoint=path)
    with _files.claiming(path), pytest.raises(CheckpointError, match="in use by another run"):
        small_jobs.sample(8, checkpoint=path)
    assert small_jobs.same(small_jobs.sample(8, checkpoint=path), first)
    assert list(tmp_path.iterdir()) == [path]
