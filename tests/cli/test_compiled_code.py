"""The commands' cache of compiled code."""

import os
import subprocess
import sys
import time

from nnft.cli import compiled_code


def test_old_compiled_code_is_pruned_for_every_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_code, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(compiled_code, "_PRUNING_SECONDS", 600)
    monkeypatch.setattr(compiled_code.platform, "node", lambda: "here")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    days = {"here/a-cache": 31, "gone/a-cache": 31, "busy/a-cache": 31, "busy/b-cache": 29}
    for name, age in days.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age * 86_400,) * 2)
    compiled_code.reuse_compiled_code()
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left == {"here", "busy", "busy/b-cache"}


def test_compiled_code_that_was_cut_short_is_replaced(tmp_path):
    script = """
import os, pathlib
from nnft.cli.compiled_code import reuse_compiled_code
reuse_compiled_code()
import jax
def double(x): return 2 * x
for _ in range(3):
    assert jax.jit(double)(1) == 2
    (entry,) = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_double-*-cache")
    assert entry.stat().st_size > 100
    entry.write_bytes(entry.read_bytes()[:100])
    jax.clear_caches()
"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"compilation cache" not in done.stderr
