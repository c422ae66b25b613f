import json
import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from distributed import Client

import nnft
from nnft import sampling
from nnft.cli.options import scale
from nnft.errors import InputError, NumericalError, WorkerError
from nnft.jobs import devices, runner
from nnft.jobs.executors import remote as _remote
from tests import small_jobs
from tests.small_jobs import JOBS, NET, X, same

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])}


@pytest.fixture(autouse=True)
def fine_chunks(monkeypatch):
    small_jobs.cut_finely(monkeypatch.setattr)


@pytest.mark.slow
def test_on_a_dask_cluster(tmp_path, monkeypatch, run):
    """One test, so that one cluster is started however the tests are shared out."""
    address = str(tmp_path / "scheduler.json")

    def start(*words):
        shared = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *words, *shared, "--scheduler-file", address],
            env=os.environ | ENVIRONMENT,
            cwd=tmp_path,
            stderr=subprocess.DEVNULL,
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        client = stack.enter_context(Client(scheduler_file=address, timeout=120))
        client.wait_for_workers(2, timeout=120)

        for job in JOBS.values():
            assert same(job(executor=client), job())
        with pytest.raises(NumericalError, match="overflows"):
            nnft.sample(NET, [[1e308, 1e308, 1e308]] * 2, executor=client)

        check_data_goes_to_each_worker_once(client, tmp_path)
        plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
        assert "nnft" not in str(plugins)

        np.save(tmp_path / "x.npy", X)
        line = "kernel --activation relu --depth 1 --width 8 --data x.npy --kind both --save K.npy"
        assert run(f"{line} --scheduler {client.scheduler.address} --checkpoint k.ckpt")[0] == 0
        assert same(np.load("K.npy"), small_jobs.kernel())

        results, merged = _remote.Remote.map, iter(range(10**6))

        def killing(*arguments):
            for result in results(*arguments):
                if next(merged) == 20:
                    workers[0].kill()
                yield result

        monkeypatch.setattr(_remote.Remote, "map", killing)
        assert same(small_jobs.measure(100_000, executor=client), small_jobs.measure(100_000))
        assert len(client.nthreads()) == 1


def check_data_goes_to_each_worker_once(client, folder):
    log = folder / "arrivals"

    def arrive():
        with log.open("a") as file:
            print(os.getpid(), file=file)

    class Data:
        def __reduce__(self):
            return arrive, ()

    def job(chunk, data=Data()):  # noqa: B008
        time.sleep(0.01)
        return os.getpid(), jnp.zeros(()).dtype

    with sampling.using(client):
        found = {result for _ in range(2) for result in sampling.run(job, 40, "Test")}
    assert sorted(found) == [(pid, np.float64) for pid in sorted(map(int, log.read_text().split()))]
    assert len(found) == 2
    assert set(client.run(lambda: jax.config.jax_enable_x64).values()) == {False}


def test_on_a_process_pool():
    with ProcessPoolExecutor(1) as pool:  # before Python 3.14 it forks, which JAX cannot survive
        assert same(small_jobs.measure(executor=pool), small_jobs.measure())
        lock = threading.Lock()
        with sampling.using(pool):
            with pytest.raises(InputError, match="cannot be sent"):
                list(sampling.run(lambda chunk: lock, 1, "Test"))
            with pytest.raises(WorkerError, match="lost its workers"):
                list(sampling.run(os._exit, 1, "Test"))


def test_a_worker_that_lacks_the_job_is_sent_it():
    with ThreadPoolExecutor(1) as pool:
        remote = _remote.Remote(pool)
        for offset in [*range(6), 0]:  # more jobs than a worker holds
            job = np.int64(offset).__add__
            assert list(remote.map(job, 50, int)) == list(range(offset, 50 + offset))


@pytest.mark.parametrize("name", JOBS)
def test_the_number_of_threads_changes_nothing(name, monkeypatch):
    expected = JOBS[name](memory="200kB" if name == "sample" else "4GB")
    for count in 1, 5:
        for module in runner, devices:
            monkeypatch.setattr(module, "workers", lambda count=count: count)
        with ThreadPoolExecutor(3) as pool:
            options = {"memory": "200kB" if name == "sample" else "4GB"}
            assert same(JOBS[name](executor=pool if count > 1 else None, **options), expected)


def test_what_we_start_listens_on_loopback_only():
    with scale.placed(None, 1, None) as where:
        assert where["executor"].submit(abs, -3).result() == 3
        assert where["executor"].scheduler.address.startswith("tls://")
        family = psutil.Process(), *psutil.Process().children(recursive=True)
        sockets = [s for process in family if process.is_running() for s in _sockets(process)]
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    logging.getLogger("distributed").setLevel(logging.WARNING)


def _sockets(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
        ("--scheduler nonsense://", "cannot be reached"),
        ("--save K.npy --checkpoint K.npy", "also another option's file"),
    ],
)
def test_mistaken_options(options, message, run):
    status, _, error = run(f"kernel --activation relu {options}")
    assert status == 2
    assert message in error


def test_anything_else_is_no_executor():
    with pytest.raises(InputError, match=r"`executor` must be.*but got str"):
        small_jobs.measure(executor="tcp://127.0.0.1:8786")


def test_all_local_devices_are_used(tmp_path):
    script = """
import json, threading, jax, jax.numpy as jnp, numpy as np
from tests import small_jobs
from nnft import sampling
small_jobs.cut_finely(setattr)
together, held = threading.Barrier(3, timeout=60), jnp.ones(())
def place(chunk):
    together.wait()
    return jax.jit(jnp.negative)(held).device.id
used = set(sampling.run(place, 3, "Test", most_workers=1))
spread = [*small_jobs.measure(), *small_jobs.kernel()]
with jax.default_device(jax.devices()[2]):
    chosen = set(sampling.run(lambda chunk: jnp.ones(()).device.id, 8, "Test"))
    alone = [*small_jobs.measure(), *small_jobs.kernel()]
print(json.dumps([sorted(used), sorted(chosen), small_jobs.same(spread, alone)]))
"""
    three = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | ENVIRONMENT | three
    )
    assert json.loads(output) == [[0, 1, 2], [2], True]
