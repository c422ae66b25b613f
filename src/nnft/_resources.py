"""The memory and the cores that this process may use."""

import psutil


def free_memory() -> int:
    """Bytes that can still be allocated."""
    return psutil.virtual_memory().available


def cores() -> int:
    process = psutil.Process()
    count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return count or 1
