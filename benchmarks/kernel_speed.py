"""nnft's kernels beside neural-tangents', in float64.

    python benchmarks/kernel_speed.py [--peer PYTHON] [--memory 200MB] [JOB …]

`--peer` is the Python of an environment with neural-tangents 0.6.5; see docs/benchmarks.md. With
`--memory`, each job instead runs at ten times the entries, and its peak memory is measured.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the peer needs the card too

import jax
import numpy as np
import psutil
from kernel_jobs import data, jobs

import nnft
from nnft import kernels, nn


def ours(name: str, scale: float = 1, **options: str) -> Callable[[], np.ndarray]:
    job, (x, graph) = jobs()[name], data(name, scale)
    if job.layers:
        net, inputs = nn.from_spec(job.layers), nn.Inputs(x, graph=graph)
        return lambda: nnft.kernel(net, inputs, kind="ntk", **options).ntk
    apply, params = job.model()
    with jax.enable_x64():
        params = jax.device_put(params)
    return lambda: kernels.empirical(apply, params, x, kind="ntk", **options).ntk


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(name: str, peer: str | None) -> None:
    call = ours(name)
    first = seconds(call)
    best = min(seconds(call) for _ in range(3 if first > 4 else 5))
    line = f"{name:14} {best:8.3f} s (first call {first:4.1f} s)"
    if peer:
        with tempfile.TemporaryDirectory() as folder:
            script, path = Path(__file__).with_name("kernel_peer.py"), Path(folder, "peer.npz")
            if subprocess.run([peer, "-W", "ignore", script, name, path], check=False).returncode:
                print(f"{line}  the peer failed", flush=True)
                return
            with np.load(path) as theirs:
                gap = np.abs(call() - theirs["ntk"]).max() / theirs["ntk"].max()
                line += (
                    f"  peer {theirs['seconds']:7.2f} s (first {theirs['first']:5.1f} s, "
                    f"{theirs['setting']})  {theirs['seconds'] / best:6.1f}× "
                    f"(target {jobs()[name].target}×)  largest difference {gap:.0e}"
                )
    print(line, flush=True)


def peak_memory(name: str, budget: str) -> None:
    """The rise of resident memory over a first call, less the result. Compiling counts."""
    ours(name, 0.1, memory=budget)()  # loads the compiler itself
    call, process, done = ours(name, 10**0.5, memory=budget), psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    result = call()
    done.set()
    extra = (max(sizes) - sizes[0] - result.nbytes) / 1e6
    print(f"{name:14} {len(result):6,} inputs: {extra:4.0f} MB beyond the result, of {budget}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs()))
    parser.add_argument("--peer")
    parser.add_argument("--memory")
    given = parser.parse_args()
    for name in given.jobs:
        if not given.memory:
            compare(name, given.peer)
        elif len(given.jobs) == 1:
            peak_memory(name, given.memory)
        else:  # a fresh process has no freed memory to reuse
            subprocess.run([sys.executable, __file__, "--memory", given.memory, name], check=True)


if __name__ == "__main__":
    main()
