"""Chunks on a Dask cluster, which schedules them and repeats those of a worker that dies."""

import time
import uuid
from contextlib import suppress
from functools import cached_property
from typing import Any

import distributed

from nnft.sampling import _worker
from nnft.sampling._devices import on_cpu
from nnft.sampling._remote import Remote

_RECOUNT_SECONDS = 2.0


class _Delivery(distributed.WorkerPlugin):
    """A job. The scheduler hands a plugin to each worker once, also to those that join later."""

    def __init__(self, job: bytes) -> None:
        self.job = job


def _work(plugin: str, name: str, items: bytes) -> tuple[float, bytes] | None:
    delivery: Any = distributed.get_worker().plugins[plugin]
    return _worker.work(name, delivery.job, items)


class Cluster(Remote):
    lost = (*Remote.lost, distributed.KilledWorker, distributed.comm.CommClosedError)

    def __init__(self, client: distributed.Client) -> None:
        super().__init__(client)
        self._plugins: dict[str, str] = {}
        self._slots, self._counted = 1, -float("inf")

    def slots(self) -> int:
        if time.monotonic() > self._counted + _RECOUNT_SECONDS:  # a batch queue adds workers late
            self._slots = max(sum(self.executor.nthreads().values()), 1)
            self._counted = time.monotonic()
        return self._slots

    @cached_property
    def on_cpu(self) -> bool:
        with self._explained():
            return self.executor.submit(on_cpu, pure=False).result()

    def submit(self, name: str, job: bytes, items: bytes) -> Any:
        if name not in self._plugins:
            self._plugins[name] = f"nnft-{uuid.uuid4()}"
            self.executor.register_plugin(_Delivery(job), name=self._plugins[name])
        return self.executor.submit(
            _work, self._plugins[name], name, items, key=f"nnft-{uuid.uuid4().hex}"
        )

    def result(self, future: Any, name: str, job: bytes, items: bytes) -> tuple[float, bytes]:
        return future.result()

    def close(self) -> None:
        for plugin in self._plugins.values():
            with suppress(Exception):  # a cluster that is gone holds nothing
                self.executor.unregister_worker_plugin(plugin)
