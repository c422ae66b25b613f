import gc
import os
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from nnft import cli

os.environ["JAX_COMPILATION_CACHE_DIR"] = ""  # commands leave the user's cache alone
gc.set_threshold(200_000)  # tracing makes many objects, and little garbage

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# These files run code that is tuned to the compiler, so `make test-slow` compiles them as users do.
TUNED = {
    "algebra/test_algebra.py",
    "jobs/test_accelerator.py",
    "kernels/analytic/test_analytic.py",
    "kernels/empirical/test_empirical.py",
    "learners/series/test_series.py",
    "nn/layers/test_architectures.py",
    "nn/limit/test_kernel_scales.py",
    "nn/layers/test_layers.py",
    "nn/test_networks.py",
    "sampling/statistics/test_calibration.py",
    "sampling/chains/test_chains.py",
    "sampling/test_measure.py",
    "sampling/statistics/test_statistics.py",
    "stored/test_released_checkpoints.py",
}


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="without XLA's optimisation")


def pytest_configure(config):
    config.addinivalue_line("markers", "tuned: runs code that is tuned to the compiler")
    config.addinivalue_line("markers", "slow: left to `make test-slow`")
    if config.getoption("quick_compile"):  # compiling is most of the time, and this halves it
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for the processes that tests start
        if jax.__version_info__ < (0, 11):
            os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.relative_to(Path(__file__).parent).as_posix() in TUNED:
            item.add_marker("tuned")


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """Idle BLAS threads spin, and take the core of the other test process."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture
def optimised(request):
    """Compile as users do, for a test that spends its time running."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", request.config.getoption("quick_compile"))


@pytest.fixture
def as_accelerator(monkeypatch):
    """A call that switches to an accelerator's sizes and code paths, whatever the device."""
    return lambda: monkeypatch.setattr("nnft.jobs.devices._platform", lambda: "gpu")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command line, in an empty folder. It gives the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["nnft", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
