"""The limits that a container or a batch system puts on this process, through control groups of either version."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """More threads than a container's quota would spend it early in each period, and then all stall."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def cpu_quota() -> float:
    """The CPU time that this process may use, in cores."""
    quotas = [*_numbers("cpu", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in quotas if quota > 0), default=math.inf)


def memory_limit() -> float:
    """The memory that this process may use, in bytes."""
    limits = [*_numbers("memory", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")]
    return min((limit for [limit] in limits), default=math.inf)


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """What these files hold, for each group that has them. No limit reads "max", or else is negative or huge."""
    for folder in _groups(controller):
        with contextlib.suppress(OSError, ValueError):
            if numbers := [int(word) for file in files for word in (folder / file).read_text().split()]:
                yield numbers


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups, and of those above them, whose limits apply too."""
    try:
        groups, mounts = ((_PROCESS / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    rows = (line.split(":", 2) for line in groups.splitlines())
    paths = {name: PurePath(path) for _, names, path in rows for name in names.split(",")}
    for fields in map(str.split, mounts.splitlines()):
        root, mount, kind, options = fields[3], Path(fields[4]), fields[fields.index("-") + 1], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            path = paths.get("" if kind == "cgroup2" else controller, PurePath())
            # A container may see only its own group, mounted as the top one.
            below = path.relative_to(root) if path.is_relative_to(root) and ".." not in path.parts else PurePath()
            yield from (mount / each for each in (below, *below.parents))
