"""The processors and memory that this process may really use, inside a container too."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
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


def _groups(controller: str) -> list[Path]:
    """This process's control group and those above it, in both versions' layouts. Any of them may set a limit."""
    groups = [_CGROUP, _CGROUP / controller]
    for membership in _words(_MEMBERSHIPS):
        match membership.split(":", 2):
            case [_, controllers, path] if not controllers or controller in controllers.split(","):
                root, own = _CGROUP / controller if controllers else _CGROUP, Path(path.lstrip("/"))
                groups += [root / group for group in (own, *own.parents)]
    return groups


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory() -> int:
    """Bytes that can be taken without swapping. Files in the page cache do not count as used."""
    available = _counter(_MEMINFO, "MemAvailable:")
    free = available * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _groups("memory"):
        match _words(group / "memory.max") or _words(group / "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                used = _counter(group / "memory.stat", "anon") or _counter(group / "memory.stat", "total_rss")
                free = min(free, int(limit) - (used or 0))
    return free
