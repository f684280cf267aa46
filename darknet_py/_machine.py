"""What this process may use of the machine."""

import os
from contextlib import suppress
from math import ceil
from pathlib import Path


def allowed_cpus() -> int:
    """Runtimes count the machine's cores, though a container or taskset may allow far fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, ceil(quota / period))
    return cpus
