"""The one runner behind every long job: numbered chunks, run on threads, returned in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

import jax
import psutil
from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

_QUIET_SECONDS = 1.0
_thread = threading.local()


def workers() -> int:
    """How many chunks run at once: one for each core that this process may use."""
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return cores or 1


def one_blas_thread() -> AbstractContextManager[object]:
    """For NumPy work that already fills the cores, where BLAS's own threads only compete."""
    return _blas().limit(limits=1)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def device_kind() -> str:
    """ "cpu" or "accelerator": jobs size their arrays for a cache or for a full device."""
    return "cpu" if jax.default_backend() == "cpu" else "accelerator"


def run(
    job: Callable[[int], T], chunks: int, label: str, *, most_workers: int | None = None
) -> Iterator[T]:
    """Yield job(0) … job(chunks − 1) in order, holding only a few results at a time.

    Jobs run with float64 enabled. A job may call `run` itself, and then keeps to its own thread.
    """
    threads = min(workers(), most_workers or chunks, chunks)
    nested = getattr(_thread, "in_job", False)

    def work(chunk: int) -> T:
        with jax.enable_x64():
            return job(chunk)

    if nested:
        yield from map(work, range(chunks))
        return
    with progress_bar(label, chunks) as advance:
        results = map(work, range(chunks)) if threads <= 1 else _threaded(work, chunks, threads)
        for result in results:
            advance()
            yield result


def _threaded(work: Callable[[int], T], chunks: int, threads: int) -> Iterator[T]:
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_thread, "in_job", True))
    pending: deque[Future[T]] = deque()
    try:
        for chunk in range(chunks):
            pending.append(pool.submit(work, chunk))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _display() -> Progress:
    return Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextmanager
def progress_bar(label: str, steps: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal or in a notebook, shown once the work has lasted a second."""
    display = _display()
    if not (display.console.is_interactive or display.console.is_jupyter):
        yield lambda: None
        return
    task = display.add_task(label, total=steps, visible=False)

    def show() -> None:
        display.update(task, visible=True)
        display.start()

    timer = threading.Timer(_QUIET_SECONDS, show)
    timer.start()
    try:
        yield lambda: display.advance(task)
    finally:
        timer.cancel()
        timer.join()
        display.remove_task(task)
        if not display.tasks and display.live.is_started:
            display.stop()
