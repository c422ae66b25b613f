"""This process's cores and devices, and the settings under which chunks run on them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from nnft import _resources

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_blas_lock = threading.Lock()
_blas_users: list[Any] = []
"""One entry for each thread inside `one_blas_thread`. The first holds threadpoolctl's limiter."""


def devices() -> list[jax.Device]:
    """Every local device, unless the caller has chosen one with `jax.default_device`."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def on_cpu() -> bool:
    """Whether this thread compiles for a CPU, whose compiler options a GPU rejects."""
    return _platform() == "cpu"


def _platform() -> str:
    return devices()[0].platform


def device_memory() -> int:
    """The bytes that JAX may use on the smallest device. Unlike what is free, that is fixed."""
    reports = [device.memory_stats() or {} for device in devices()]
    return min(report.get("bytes_limit") or _resources.free_memory() for report in reports)


def workers() -> int:
    """How many chunks run at once in this process: one for each core, or each device if more."""
    return max(_resources.cores(), len(devices()))


@contextmanager
def full_precision() -> Iterator[None]:
    """Float64 enabled, and float32 products in float32 where a GPU would round them to TF32."""
    with jax.enable_x64(), ExitStack() as stack:
        if not on_cpu():
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


@contextmanager
def on_device(device: jax.Device) -> Iterator[None]:
    with ExitStack() as stack:
        if device != jax.local_devices()[0]:  # naming the first would compile everything again
            stack.enter_context(jax.default_device(device))
        yield


@cache
def spare_page_faults() -> None:
    """Once glibc has freed a block of nearly 32 MiB, it keeps smaller ones for the next chunk."""
    np.empty(31 * 2**20, np.uint8)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For NumPy work that already fills the cores, where BLAS's own threads only compete."""
    with _blas_lock:  # the limit belongs to the process, so the last thread to leave lifts it
        _blas_users.append(None if _blas_users else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:
            if (limit := _blas_users.pop()) is not None:
                limit.restore_original_limits()


@cache
def _blas() -> "ThreadpoolController":
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def make_room_to_compile() -> None:
    """Call this for each new function: XLA crashes once its code has used up the memory maps."""
    if _resources.short_of_mappings():
        jax.clear_caches()
