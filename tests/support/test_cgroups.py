import math
import os

import pytest

from tcjit.support import cgroups
from tcjit.support.cgroups import usable_cores

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(kind, root, group, files):
        for name, text in {
            "cgroup": group,
            "mountinfo": f"3 2 0:3 {root} {tmp_path} rw shared:1 - {kind}",
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    return make


@pytest.mark.parametrize(
    ("kind", "root", "group", "files", "cores"),
    [
        (V2, "/", "0::/", {"cpu.max": "400000 100000"}, 4),
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, 64),
        (V2, "/", "0::/", {"cpu.max": "10000 100000"}, 1),
        (V2, "/", "0::/", {"cpu.max": "9900000 100000"}, 64),
        (V2, "/", "0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        (V1, "/docker/a", "2:cpu,cpuacct:/docker/a", {"cpu.cfs_quota_us": 100000, "cpu.cfs_period_us": 50000}, 2),
        (V1, "/", "3:cpuset:/b\n2:cpu,cpuacct:/a", {"a/cpu.cfs_quota_us": 500, "a/cpu.cfs_period_us": 100}, 5),
        (V1, "/", "2:cpu,cpuacct:/", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cores_are_counted_within_the_quota(kind, root, group, files, cores, container):
    container(kind, root, group, files)
    assert usable_cores() == cores


def test_memory_is_limited_by_any_group_above(container):
    assert cgroups.memory_limit() == math.inf
    container(V2, "/", "0::/pod/job", {"pod/memory.max": 4096, "pod/job/memory.max": "max"})
    assert cgroups.memory_limit() == 4096
