"""The memory and the cores that this process may use.

That is the machine's, unless Docker, Kubernetes, SLURM or systemd have put the process in a control
group (cgroup) with less, or `ulimit` has capped it.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

LEAST_ADDRESS_SPACE = 1_000_000_000
_ADDRESS_SPACE_PER_CORE = 500_000_000  # for the stacks, heaps and BLAS buffers of its threads
_PROC = Path("/proc")
_RESERVE = 1_500_000_000
_USUAL_MAPPINGS = 65_530


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    file_cache: tuple[str, ...]
    """The lines of memory.stat that count as usage, but that the kernel frees on demand."""


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles("memory.high", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(  # version 1
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory() -> int:
    """Bytes that can still be allocated."""
    rooms = [psutil.virtual_memory().available, *_room_under_ulimit()]
    rooms += [limit - _in_use(folder, files) for limit, folder, files in _memory_limits()]
    return max(min(rooms), 0)


@cache
def total_memory() -> int:
    """Bytes that this process could have. Unlike what is free, that is the same in every run."""
    step = 2**28  # hides that libraries take a little more or less address space in each run
    rooms = [max(room // step * step, step) for room in _room_under_ulimit()]
    return min([psutil.virtual_memory().total, *rooms, *(limit for limit, *_ in _memory_limits())])


def working_memory() -> int:
    """The largest budget: what is left of `total_memory` beside Python, JAX and the data."""
    total = total_memory()
    return total - min(total * 3 // 5, _RESERVE)


def cores() -> int:
    """How many threads can work at once."""
    counts = [assigned_cores(), *_core_quotas()]
    if (limit := address_space_limit()) is not None:
        counts.append(1 + max(limit - LEAST_ADDRESS_SPACE, 0) // _ADDRESS_SPACE_PER_CORE)
    return min(counts)


def assigned_cores() -> int:
    """The cores that the process may run on, though perhaps not on all at once."""
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return count or 1


def address_space_limit() -> int | None:
    """What `ulimit -v` allows, in bytes."""
    return _ulimit("RLIMIT_AS")


def short_of_mappings() -> bool:
    """Whether half of the memory maps that Linux allows a process are taken."""
    allowed = _numbers(_PROC / "sys/vm/max_map_count")
    return 2 * _text(_PROC / "self/maps").count("\n") > min([*allowed, _USUAL_MAPPINGS])


def _ulimit(name: str) -> int | None:
    if not hasattr(psutil, name):  # other systems than Linux and FreeBSD enforce none
        return None
    limit = psutil.Process().rlimit(getattr(psutil, name))[0]
    return None if limit == psutil.RLIM_INFINITY else limit


def _room_under_ulimit() -> Iterator[int]:
    for name, usage in ("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data"):
        if (limit := _ulimit(name)) is not None:
            yield limit - getattr(psutil.Process().memory_info(), usage)


@cache
def _memory_limits() -> list[tuple[int, Path, _MemoryFiles]]:
    installed = psutil.virtual_memory().total
    return [
        (limit, folder, files)
        for folder in _control_groups("memory")
        for files in _MEMORY_FILES
        for limit in _numbers(folder / files.limit)
        if limit < installed
    ]


def _in_use(folder: Path, files: _MemoryFiles) -> int:
    counts = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
    file_cache = sum(int(counts.get(name, 0)) for name in files.file_cache)
    return max(sum(_numbers(folder / files.usage)) - file_cache, 0)


@cache
def _core_quotas() -> list[int]:
    """A group may run for `quota` microseconds in each `period`, summed over its cores."""
    quotas = []
    for folder in _control_groups("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return quotas


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits all apply."""
    groups = {}  # by controller, which is empty in version 2
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), Path(group)))
    for line in _text(_PROC / "self/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = Path(fields[3]), Path(fields[4]), fields[-3], fields[-1]
        if kind == "cgroup2":
            own = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            own = groups.get(controller)
        else:
            continue
        # A container sees only its own part of the tree, mounted as if it were the whole.
        below = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        yield from (mount / part for part in (below, *below.parents))


def _numbers(path: Path) -> list[int]:
    """Those in a file of the kernel. "No limit" is written as max or −1, which are left out."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
