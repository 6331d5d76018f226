import os

import pytest

from logdens.core import resources


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "12800000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_core_count_respects_cpu_quota(write_cgroup, files, expected):
    write_cgroup(files)
    assert resources.count_cores() == expected


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_memory_limit_is_enforced_with_size_and_advice(write_cgroup, name):
    write_cgroup({name: 10**9})
    resources.require_memory(10**9, "The draws", "Take fewer.")
    with pytest.raises(MemoryError, match=r"The draws take 1\.5 GB, and this machine has 1\.0 GB\. Take fewer"):
        resources.require_memory(15 * 10**8, "The draws", "Take fewer.")
