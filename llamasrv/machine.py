"""The processors and memory that this process may really use, inside a container too."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _counter(path: Path, name: str) -> int | None:
    """The number after `name` in a file of names and numbers."""
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    older = _words(_CGROUP / "cpu/cpu.cfs_quota_us") + _words(_CGROUP / "cpu/cpu.cfs_period_us")
    match _words(_CGROUP / "cpu.max") or older:
        case [quota, period] if quota.isdigit():
            return max(1, min(cores, math.ceil(int(quota) / int(period))))
    return cores


def free_memory() -> int:
    """Bytes that can be taken without swapping. Files in the page cache do not count as used."""
    available = _counter(_MEMINFO, "MemAvailable:")
    free = available * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    match _words(_CGROUP / "memory.max") or _words(_CGROUP / "memory/memory.limit_in_bytes"):
        case [limit] if limit.isdigit():
            used = _counter(_CGROUP / "memory.stat", "anon") or _counter(_CGROUP / "memory/memory.stat", "total_rss")
            return min(free, int(limit) - (used or 0))
    return free
