"""Following upstream's mapping options as far as a tiled schedule can."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from tcjit.codegen.integers import ceil_div
from tcjit.codegen.plan import Choice, Plan
from tcjit.codegen.ranking import default_schedule
from tcjit.codegen.schedule import Path, Schedule, Setting
from tcjit.codegen.tiled.family import TiledFamily
from tcjit.errors import ScheduleError

_MOST_REPEATS = 64  # points that one thread takes to keep the grid within its limit


def follow(hints: Mapping[str, Any], plan: Plan, tuned: Choice) -> Choice:
    """A schedule for each plain kernel of the plan. Hints that a kernel cannot follow are dropped."""
    choice = Choice()
    for family in (family for part in plan.parts for family in part.ways[0].families):
        choice[family.name] = start = tuned.get(family.name) or default_schedule(family, Schedule())
        for schedule in _attempts(hints, family, start) if isinstance(family, TiledFamily) else ():
            try:
                kernels = family.lower(schedule := family.repair(schedule))
            except ScheduleError:
                continue
            if all(each.shared_bytes <= hints.get("maxSharedMemory", each.shared_bytes) for each in kernels):
                choice[family.name] = schedule
                break
    return choice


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
    for schedule in (_within_grid(_tiled(mapped, extents, hints), extents, hints), mapped):
        yield from (schedule, schedule | unshared)
    yield start | unshared


def _tiled(schedule: Schedule, extents: Mapping[str, int], hints: Mapping[str, Any]) -> Schedule:
    for name, size in zip(extents, hints.get("tile", ()), strict=False):
        if size:
            threads = schedule.number("threads", name)
            width = min(schedule.number("width", name), ceil_div(size, threads))
            schedule |= {("width", name): width, ("repeat", name): ceil_div(size, threads * width)}
    return schedule


def _within_grid(schedule: Schedule, extents: Mapping[str, int], hints: Mapping[str, Any]) -> Schedule:
    """A block takes one tile here, so fewer blocks mean larger tiles."""
    for name in extents if "mapToBlocks" in hints else ():
        spans = {
            each: prod(schedule.number(level, each) for level in ("threads", "repeat", "width")) for each in extents
        }
        blocks = prod(ceil_div(extents[each], spans[each]) for each in extents)
        room = max(_MOST_REPEATS // prod(schedule.number("repeat", each) for each in extents), 1)
        tiles = ceil_div(extents[name], spans[name])
        allowed = max(prod(hints["mapToBlocks"]) * tiles // blocks, 1)
        schedule |= {("repeat", name): schedule.number("repeat", name) * min(ceil_div(tiles, allowed), room)}
    return schedule
