"""The cores and memory that this process may use."""

import os
from pathlib import Path

import psutil

from edge_of_reach.errors import UserError

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_cgroup_memory_limits() -> list[int]:
    """The limits in bytes of this process's cgroups and their ancestors, as Slurm and Docker set them."""
    limits = []
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):  # cgroup v2 and v1
            group = Path(name.lstrip("/"))
            for directory in (group, *group.parents):
                path = CGROUP_ROOT / controller / directory / ("memory.limit_in_bytes" if controller else "memory.max")
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
                    limits.append(int(text))
    return limits


def get_available_memory() -> int:
    resident_bytes = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - resident_bytes for limit in read_cgroup_memory_limits())])


def require_memory(required_bytes: float, purpose: str, remedy: str, available_bytes: float | None = None) -> None:
    """Raise `UserError` if `required_bytes` exceeds `available_bytes`, by default the free host memory."""
    available_bytes = available_bytes or get_available_memory()
    if required_bytes > available_bytes:
        raise UserError(
            f"{purpose} needs {required_bytes / 2**30:,.1f} GiB, and {available_bytes / 2**30:,.1f} GiB are free. "
            f"{remedy}"
        )
