"""Limits that others set on the process."""

import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import nnft
from nnft import _memory, _resources, kernels, nn
from nnft.errors import TooLargeError

MB = 10**6
V2 = "30 24 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 24 0:27 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"
    "32 24 0:28 {root} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct"
)
V1_FILES = {
    "memory/{}memory.limit_in_bytes": 1000 * MB,
    "memory/{}memory.usage_in_bytes": 700 * MB,
    "memory/{}memory.stat": f"inactive_file 1\ntotal_inactive_file {300 * MB}",
    "cpu/{}cpu.cfs_quota_us": 250_000,
    "cpu/{}cpu.cfs_period_us": 100_000,
}
V2_FILES = {
    "{}memory.max": 1000 * MB,
    "{}memory.current": 700 * MB,
    "{}memory.stat": f"anon {400 * MB}\nactive_file {100 * MB}\ninactive_file {200 * MB}",
    "{}cpu.max": "250000 100000",
}
NO_V1_LIMIT = {"memory/job/step/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1}
NO_V2_LIMIT = {"job/step/memory.max": "max", "job/step/cpu.max": "max 100000"}
# Each has a limit of 1,000 MB, of which 400 MB cannot be freed, and of two and a half cores.
SYSTEMS = {
    "Docker 2": ("0::/", V2, "/", "", V2_FILES),
    "SLURM 2": ("0::/job/step", V2, "/", "job/", V2_FILES | NO_V2_LIMIT),
    "Docker 1": ("4:memory:/box\n3:cpu,cpuacct:/box", V1, "/box", "", V1_FILES),
    "SLURM 1": ("4:memory:/job/step\n3:cpu,cpuacct:/job", V1, "/", "job/", V1_FILES | NO_V1_LIMIT),
}


def forget_limits():
    for cached in _resources.total_memory, _resources._memory_limits, _resources._core_quotas:
        cached.cache_clear()


@pytest.fixture(params=SYSTEMS)
def confined(request, tmp_path, monkeypatch):
    groups, mounts, root, limited, files = SYSTEMS[request.param]
    mounts = mounts.format(root=root, folder=tmp_path)
    for name, text in {**files, "self/cgroup": groups, "self/mountinfo": mounts}.items():
        (path := tmp_path / name.format(limited)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    monkeypatch.setattr(_resources, "_PROC", tmp_path)
    monkeypatch.setattr(_resources, "assigned_cores", lambda: 64)
    forget_limits()
    yield
    forget_limits()


def test_a_control_group_sets_the_memory_the_cores_and_the_budget(confined):
    assert (_resources.free_memory(), _resources.cores()) == (600 * MB, 3)
    assert _memory.memory_bytes("4GB") == 400 * MB
    assert _memory.memory_bytes("100MB") == 100 * MB
    with pytest.raises(TooLargeError, match=r"needs 1\.6 GB, but only 600 MB"):
        nnft.kernel(nn.mlp([8], "relu"), np.ones((10_000, 1)))
    with pytest.raises(TooLargeError, match="only 400 MB of this process's 1 GB"):
        _memory.within_budget("It", 500 * MB, "4GB", "Use less")


def test_a_system_without_control_groups_has_the_whole_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(_resources, "_PROC", tmp_path)
    assert _resources.total_memory.__wrapped__() <= psutil.virtual_memory().total
    assert _resources._memory_limits.__wrapped__() == _resources._core_quotas.__wrapped__() == []


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce ulimit -v")
@pytest.mark.parametrize(
    ("kilobytes", "rows", "status", "message"),
    [
        (500_000, 10, 2, "`ulimit -v` allows 0.51 GB"),
        (2_000_000, 20_000, 2, "needs 3.2 GB, but only"),
        (2_000_000, 2_000, 0, "NTK"),
    ],
)
def test_under_ulimit(kilobytes, rows, status, message, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((rows, 2)))
    line = f"-m nnft kernel --activation relu --depth 1 --data {tmp_path}/x.npy"
    done = subprocess.run(
        ["sh", "-c", f'ulimit -v {kilobytes}; exec "$0" {line}', sys.executable],
        capture_output=True,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    assert done.returncode == status, done.stderr
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't start new thread")])
def test_memory_that_runs_out_gives_one_message(error, run, monkeypatch):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr(kernels, "kernel", fail)
    status, _, message = run("kernel --activation relu")
    assert (status, message.count("\n")) == (2, 1)
    assert message.startswith("Error: Memory ran out")
