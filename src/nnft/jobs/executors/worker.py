"""What a worker process does with a task."""

import hashlib
import itertools
import pickle
import platform
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import cloudpickle
import jax

from nnft.errors import WorkerError
from nnft.jobs.devices import devices, full_precision, on_device, one_blas_thread, spare_page_faults
from nnft.jobs.edits import edits_noticed, notice_edits
from nnft.jobs.scope import Scope, entered
from nnft.jobs.user_code import definitions

_MOST_JOBS = 4

Answer = tuple[float, bytes]
"""The seconds that a task took, and its pickled results."""

# A job that is unpacked only once keeps its functions' identities, and so their compiled code.
_jobs: OrderedDict[str, Callable[[object], object]] = OrderedDict()
_lock = threading.Lock()
_turns = itertools.count()


def work(name: str, packed: bytes | None, items: bytes) -> Answer | None:
    """Run the job of this name on some chunks' `items`. None if the job is unknown here."""
    spare_page_faults()
    with _lock, full_precision():
        if (job := _jobs.pop(name, None)) is None:
            if packed is None:
                return None
            job = _unpacked(packed)
        _jobs[name], places = job, devices()
        if len(_jobs) > _MOST_JOBS:
            _jobs.popitem(last=False)
    start, device = time.perf_counter(), places[next(_turns) % len(places)]
    with entered(Scope(nested=True)), on_device(device), full_precision(), one_blas_thread():
        answer = cloudpickle.dumps([job(item) for item in pickle.loads(items)])
    return max(time.perf_counter() - start, 1e-6), answer


def forget(name: str) -> None:
    _jobs.pop(name, None)  # without the lock, since a worker's event loop must not wait


def software() -> dict[str, str]:
    """What must be the same on every worker, or the chunks of one result would not match."""
    found = {"JAX": jax.__version__, "Python": "{}.{}".format(*sys.version_info)}
    with suppress(PackageNotFoundError):  # a checkout on the path has no version
        found["nnft"] = sys.modules["nnft"].__version__
    return found | {"the nnft source": _source_digest()}


@cache
def _source_digest() -> str:
    """Tells apart the commits that share a version number."""
    files = Path(__file__).parents[2].rglob("*.py")
    texts = sorted(file.read_text("utf-8") for file in files if file.stem.isidentifier())
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:8]


def _unpacked(packed: bytes) -> Callable[[object], object]:
    """The job, once it is sure to compute here what it would for its sender."""
    their_software, their_definitions, pickled = pickle.loads(packed)
    for name, version in software().items():
        if version != their_software.get(name, version):
            raise WorkerError(
                f"A worker on {platform.node()} has {name} {version}, but you have "
                f"{their_software[name]}. Install the same there, and restart the workers."
            )
    job, edits = pickle.loads(pickled), edits_noticed()
    for name, digest in definitions(job).items():
        if digest != their_definitions.get(name, digest):
            raise WorkerError(
                f"A worker on {platform.node()} has another {name} than you, since it imports "
                "that module itself. Restart the workers after an edit, and pass what you set at "
                "run time as an argument or a field."
            )
    notice_edits(job)
    if edits_noticed() != edits:  # cloudpickle has redefined a class that earlier jobs hold too
        _jobs.clear()
    return job
