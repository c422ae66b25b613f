"""Clusters, within this process, that lose workers or whose workers differ from the client."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from distributed import Client, LocalCluster
from distributed.comm import CommClosedError

import nnft
from nnft import sampling
from nnft.errors import WorkerError
from nnft.jobs.executors import dask_cluster, remote
from nnft.jobs.executors import worker as _worker
from tests.stored import released_jobs


@pytest.fixture
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=False,
            memory_limit=0,
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            **settings,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@sampling.long_job()
def shifted(offset, *, executor=None):
    return sampling.gather(lambda chunk: chunk + offset, 8, "Test")


def registered(client):
    holders = [client.cluster.scheduler.worker_plugins]
    holders += [worker.plugins for worker in client.cluster.workers.values()]
    return {name for plugins in holders for name in plugins if name.startswith("nnft")}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_may_die_while_the_job_is_delivered(client):
    victim = client.cluster.workers[0]

    async def die(comm, **message):
        comm.abort()
        await victim.close()

    victim.handlers["plugin-add"] = die
    assert shifted(1, executor=client) == list(range(1, 9))
    wait_until(lambda: len(client.nthreads()) == 1)


def test_a_worker_that_missed_the_delivery_is_sent_the_job(client, monkeypatch):
    def fail(*arguments, **keywords):
        raise CommClosedError

    monkeypatch.setattr(client, "register_plugin", fail)
    assert shifted(2, executor=client) == list(range(2, 10))


def test_finished_jobs_are_withdrawn(client):
    _worker._jobs.clear()
    with sampling.using(client):
        for offset in range(3):
            shifted(offset)
            assert not registered(client)
            assert not _worker._jobs
        for offset in range(3):
            list(sampling.run(offset.__add__, 4, "Test"))
            assert len(registered(client)) == 1
    assert not registered(client)


def test_the_job_of_a_client_that_vanishes_is_withdrawn(client):
    with Client(client.scheduler.address, set_as_default=False) as other:
        assert list(dask_cluster.Cluster(other).map(abs, 2, int)) == [0, 1]
        assert registered(client)
    wait_until(lambda: not registered(client))


def test_a_cluster_without_workers_says_so_and_waits(client, caplog, monkeypatch):
    monkeypatch.setattr(dask_cluster, "_RECOUNT_SECONDS", 0.05)

    def job():
        with sampling.using(client):
            first = shifted(0)
            client.cluster.scale(0)
            wait_until(lambda: not client.nthreads())
            return first, shifted(1)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        wait_until(lambda: "has no workers" in caplog.text or running.done())
        client.cluster.scale(1)
        assert running.result(60) == (list(range(8)), list(range(1, 9)))
    assert caplog.text.count("has no workers") == 1


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (jax, "__version__", "0.1", "has JAX 0.1, but you have"),
        (nnft, "__version__", "9.9", "has nnft 9.9"),
        (_worker, "_source_digest", lambda: "another", "has the nnft source another"),
        (released_jobs, "SLOPE", 0.5, r"another .*released_jobs\.SLOPE"),
        (released_jobs.bent, "__code__", released_jobs.leaky.__code__, r"released_jobs\.bent"),
    ],
)
def test_a_worker_that_differs_is_refused(owner, name, value, message, monkeypatch):
    class Differing(ThreadPoolExecutor):
        def submit(self, *call):
            monkeypatch.setattr(owner, name, value)
            return super().submit(*call)

    _worker._jobs.clear()
    with Differing(1) as pool, pytest.raises(WorkerError, match=message):
        list(remote.Remote(pool).map(released_jobs.bent, 1, float))
