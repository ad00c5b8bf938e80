import os

import pytest

from llamasrv import machine

GIB = 1 << 30


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine of 8 cores and 6 free GiB, and a function that writes its control group's files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(machine, "_MEMINFO", tmp_path / "meminfo")
    (tmp_path / "meminfo").write_text(f"MemFree: 1 kB\nMemAvailable: {6 * GIB // 1024} kB\n")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "9900000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"self": "0::/pod/own", "pod/own/cpu.max": "200000 100000", "pod/other/cpu.max": "100000 100000"}, 2),
        ({"self": "0::/pod/own", "pod/own/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        ({"self": "2:cpuset:/\n1:cpu,cpuacct:/own", "cpu/own/cpu.cfs_quota_us": 6, "cpu/own/cpu.cfs_period_us": 2}, 3),
        ({"self": "1:cpu:/docker/unseen", "cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_cores_follow_the_quota(container, files, cores):
    container(files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"memory.max": "max"}, 6),
        ({"memory.max": 4 * GIB, "memory.stat": f"anon {GIB}\nfile {2 * GIB}"}, 3),
        ({"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.stat": f"total_rss {GIB}"}, 2),
        ({"self": "0::/a/b", "a/b/memory.max": 4 * GIB, "a/memory.max": 2 * GIB, "a/memory.stat": f"anon {GIB}"}, 1),
        ({"self": "4:memory:/own\n0::/", "memory/own/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_memory_follows_the_limit(container, files, free):
    container(files)
    assert machine.free_memory() == free * GIB
