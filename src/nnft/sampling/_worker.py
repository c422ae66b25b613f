"""What a worker process does with a task."""

import itertools
import pickle
import threading
import time
from collections import OrderedDict
from typing import Any

import cloudpickle

from nnft.sampling._devices import (
    devices,
    full_precision,
    on_device,
    one_blas_thread,
    spare_page_faults,
)
from nnft.sampling._scope import Scope, entered

_MOST_JOBS = 4

# A job that is unpacked only once keeps its functions' identities, and so their compiled code.
_jobs: OrderedDict[str, Any] = OrderedDict()
_lock = threading.Lock()
_turns = itertools.count()


def work(name: str, packed: bytes | None, items: bytes) -> tuple[float, bytes] | None:
    """The seconds that these chunks took, and their results; None if the job is unknown here."""
    spare_page_faults()
    with _lock, full_precision():
        if name not in _jobs:
            if packed is None:
                return None
            _jobs[name] = pickle.loads(packed)
        _jobs.move_to_end(name)
        job, places = _jobs[name], devices()
        if len(_jobs) > _MOST_JOBS:
            _jobs.popitem(last=False)
    start, device = time.perf_counter(), places[next(_turns) % len(places)]
    with entered(Scope(crowded=True)), on_device(device), full_precision(), one_blas_thread():
        answer = cloudpickle.dumps([job(item) for item in pickle.loads(items)])
    return max(time.perf_counter() - start, 1e-6), answer
