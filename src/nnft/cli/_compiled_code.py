"""Compiled code kept on disk, so that a repeated command does not compile again."""

import os
import platform
import time
import warnings
from contextlib import suppress

from platformdirs import user_cache_path

_KEPT_SECONDS = 30 * 86_400


def reuse_compiled_code() -> None:
    """Point JAX, which reads these variables on import, to a cache unless the user has one."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # A damaged entry or a full disk costs time and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with suppress(OSError):
        # Machines that share a home folder may have different processors.
        folder = user_cache_path("nnft") / platform.node()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        for entry in folder.glob("*-cache"):
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                entry.unlink()
