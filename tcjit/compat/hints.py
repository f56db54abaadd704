"""Following upstream's mapping options as far as a tiled schedule can."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from tcjit.codegen.families.defaults import default_schedule
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.planner.plan import Plan
from tcjit.codegen.planner.regions import Region
from tcjit.codegen.schedule import Choice, Family, Path, Schedule, Setting
from tcjit.errors import ScheduleError
from tcjit.support.integers import ceil_div


def follow(hints: Mapping[str, Any], plan: Plan, tuned: Choice) -> Choice:
    """A schedule for each plain kernel of the plan. Hints that a kernel cannot follow are dropped."""
    choice, limit = Choice(), dict[Path, Setting]()
    if "mapToBlocks" in hints and plan.device.is_gpu:
        limit[("blocks",)] = prod(hints["mapToBlocks"])
    for family in (family for region in plan.regions for family in _plain(region)):
        start = tuned.get(family.name) or default_schedule(family, Schedule())
        choice[family.name] = start = family.repair(start | limit)
        for schedule in _attempts(hints, family, start) if isinstance(family, TiledFamily) else ():
            try:
                kernels = family.lower(schedule := family.repair(schedule | limit))
            except ScheduleError:
                continue
            if all(each.shared_bytes <= hints.get("maxSharedMemory", each.shared_bytes) for each in kernels):
                choice[family.name] = schedule
                break
    return choice


def _plain(region: Region) -> Sequence[Family]:
    return next(each for each in region.alternatives if not each.is_fused and not each.uses_tensor_cores).families


def _attempts(hints: Mapping[str, Any], family: TiledFamily, start: Schedule) -> Iterator[Schedule]:
    names = {axis: name for name, axis in family.stage.axes.items()}
    extents = {names[axis]: axis.extent for axis in family.stage.root.axes}
    unshared = {path: False for path in start if path[0] == "shared"}
    settings: dict[Path, Setting] = {}
    if not hints.get("useSharedMemory", True):
        settings |= unshared
    if not hints.get("usePrivateMemory", True):
        settings |= {(level, name): 1 for level in ("repeat", "width") for name in extents}
    if "unroll" in hints:
        settings[("unroll",)] = hints["unroll"] > 1
    if "mapToThreads" in hints and extents and family.device.is_gpu:
        settings |= {("threads", name): 1 for name in names.values()}
        settings |= {("threads", name): n for name, n in zip(reversed(extents), hints["mapToThreads"], strict=False)}
        settings[("lanes",)] = list(extents)[-1]
    mapped = family.repair(start | settings)
    for schedule in (_tiled(mapped, extents, hints), mapped):
        yield from (schedule, schedule | unshared)
    yield start | unshared


def _tiled(schedule: Schedule, extents: Mapping[str, int], hints: Mapping[str, Any]) -> Schedule:
    for name, size in zip(extents, hints.get("tile", ()), strict=False):
        if size:
            threads = schedule.number("threads", name)
            width = min(schedule.number("width", name), ceil_div(size, threads))
            schedule |= {("width", name): width, ("repeat", name): ceil_div(size, threads * width)}
    return schedule
