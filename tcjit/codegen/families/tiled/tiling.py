"""A tiled schedule, read against the stage that it is for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tiled.padding import is_padded
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Const, DynamicCounter, Expr, Load, Space, Var
from tcjit.codegen.ir.footprint import footprint, split_offset
from tcjit.codegen.ir.intervals import window_of, windows_of_writes
from tcjit.codegen.ir.stage import Stage, Sweep
from tcjit.codegen.ir.summation import BLOCK_TERMS, LONGEST_PLAIN_SUM
from tcjit.codegen.schedule import Knob, Path, Schedule, Setting
from tcjit.errors import ScheduleError
from tcjit.support.integers import ceil_div, even_parts, next_power_of_two

LARGE_TILE = 32  # sums in one thread
_MAX_UNROLLED_POINTS = 8192
_MAX_NESTED_LOOPS = 14  # Python compiles at most 20, and lowering adds a few of its own


@dataclass(frozen=True)
class AxisTile:
    """Each of `threads` threads takes `repeat` interleaved runs of `width` neighbouring points."""

    length: Expr
    threads: int
    repeat: int
    width: int

    @property
    def span(self) -> int:
        """The points that a block takes at a time, at most."""
        return min(self.threads * self.repeat * self.width, self.length.hi)

    @property
    def reach(self) -> Expr:
        """The span in this launch, where a dynamic axis may be shorter."""
        return al.minimum(self.length, self.span)

    @property
    def count(self) -> Expr:
        return al.ceil_quotient(self.length, self.span)

    @property
    def is_uneven(self) -> bool:
        """Whether the last tile may repeat points of the one before."""
        return self.count.hi > 1 and self.length.multiple % self.span != 0

    def origin(self, index: Expr) -> Expr:
        """Where a tile starts. The last one is moved back, to end at the edge."""
        return al.minimum(al.scale(index, self.span), al.maximum(al.sub(self.length, self.span), 0))

    def repeated(self, index: Expr) -> Expr:
        """How many of a tile's first points the one before it also has."""
        if not self.is_uneven:
            return al.ZERO
        if not isinstance(self.length, Const):
            return al.sub(al.scale(index, self.span), self.origin(index))
        return al.select(al.compare("eq", index, self.count.hi - 1), al.const(-self.length.hi % self.span), al.ZERO)


class Tiling:
    def __init__(self, stage: Stage, schedule: Schedule) -> None:
        self.stage = stage
        self.tiles = {axis: _tile(schedule, name, axis) for name, axis in stage.axes.items()}
        for sweep in (each for each in stage.root.nest() if each.is_ordered):
            self._keep_order(sweep)
        last = stage.root.axes[-1:] or list(self.tiles)[-1:]
        self.lanes = stage.axes.get(str(schedule.get(("lanes",)))) or next(iter(last), None)
        self.shared = {
            load: axis
            for name, load in stage.operands.items()
            if (axis := stage.axes.get(str(schedule.get(("shared", name))))) and axis in staging_axes(stage, load)
        }
        self.double_buffer = bool(schedule.get(("double_buffer",))) and bool(self.shared) and bool(stage.root.inner)
        self.unroll = bool(schedule.get(("unroll",), True))
        self.resident_blocks = schedule.number("resident_blocks", default=0)
        self._most_blocks = schedule.number("blocks", default=0)
        steps = self.steps(stage.root.inner[0]).hi if len(stage.root.inner) == 1 else 1
        may_split = not any(sweep.is_ordered for sweep in stage.root.inner)
        # A block loops over the tiles of these axes of a scatter, and `split` blocks share the outermost loop.
        self.looped = [each for each in windows_of_writes(stage.root) if self.tiles[each.axis].count.hi > 1]
        if any(write.reducer for write in stage.root.writes):
            steps, may_split = self.tiles[self.looped[0].axis].count.hi if self.looped else 1, True
        self.split = even_parts(steps, schedule.number("split")) if may_split else 1
        self.shared_totals = bool(schedule.get(SHARED_TOTALS.path)) and any(map(self.sums_in_blocks, stage.root.inner))
        self.reuse = None if self.looped else stage.operands.get(str(schedule.get(("reuse",))))
        # Tiles that differ only along these axes read the same part of that operand, so they follow one another.
        self.sharing = [axis for axis in stage.root.axes if self.reuse and axis not in al.variables([self.reuse])]
        self.packed = self._packable() if self.reuse and schedule.get(("pack",)) else {}
        self.tiles_per_block = min(schedule.number("tiles"), self.sharing_tiles.hi) if self.packed else 1

    def _keep_order(self, sweep: Sweep) -> None:
        """One thread takes all the terms. An axis takes several points a step only if those inside it are whole."""
        is_whole = True
        for axis in reversed(sweep.axes):
            tile = self.tiles[axis]
            width = tile.width if axis is sweep.axes[-1] else 1
            repeat = min(tile.threads * tile.repeat * tile.width // width, ceil_div(axis.extent, width))
            self.tiles[axis] = AxisTile(tile.length, 1, repeat if is_whole else 1, width)
            is_whole &= self.tiles[axis].count.hi == 1

    def points_per_thread(self, axes: Iterable[Var]) -> int:
        return prod(self.tiles[axis].repeat * self.tiles[axis].width for axis in axes)

    def sums_in_blocks(self, sweep: Sweep, lanes: int = 1, is_gpu: bool = True) -> bool:
        """Whether one accumulator takes so many terms that it would drift. A CPU shares them among `lanes`."""
        steps = ceil_div(self.steps(sweep).hi, self.split if sweep in self.stage.root.inner and not self.looped else 1)
        if steps * self.points_per_thread(sweep.axes) <= 2 * BLOCK_TERMS * lanes or sweep.is_ordered:
            return False
        path = next(path for path in paths(self.stage.root) if sweep in path)
        tile = self.points_per_thread(axis for outer in path[: path.index(sweep)] for axis in outer.axes)
        is_costly = is_gpu and tile >= LARGE_TILE and al.points(sweep.axes) <= LONGEST_PLAIN_SUM
        return not is_costly and any(each.drifts for each in sweep.reductions)

    def _packable(self) -> dict[Load, Sweep]:
        """The reads of vectors that are the same for all the tiles that share, and the sweep that each moves with."""
        root = self.stage.root
        steady, found = set(root.axes) - set(self.sharing), {}
        for sweep in list(root.nest())[1:] if self.lanes in steady else ():
            for load in sweep.loads:
                used = set(staging_axes(self.stage, load))
                if (
                    self.lanes in used
                    and set() < used - steady <= set(sweep.axes)
                    and not is_padded(load)
                    and not window_of(sweep)
                ):
                    found[load] = sweep
        return found

    @property
    def sharing_tiles(self) -> Expr:
        return al.product(self.tiles[axis].count for axis in self.sharing)

    def steps(self, sweep: Sweep) -> Expr:
        return al.product(self.tiles[axis].count for axis in sweep.axes)

    def interleaves(self, axis: Var) -> bool:
        if axis not in self.shared.values() or al.length(axis).multiple % self.tiles[axis].width == 0:
            return False
        if isinstance(axis, DynamicCounter):  # few lengths divide, but only a contiguous axis suffers from that
            accesses = [*self.shared, *(write.target for write in self.stage.root.writes)]
            if self.tiles[axis].span <= axis.length.lo and all(
                footprint(each, [axis], False).run == 1 for each in accesses
            ):
                return False
        dims = [dim for load in self.shared for dim in footprint(load, [axis], join_rows=False).dims]
        return all(split_offset(dim.coordinate)[axis] > 0 for dim in dims)

    @property
    def grid_axes(self) -> list[Var]:
        """Those along which each block has one tile."""
        looped = [each.axis for each in self.looped]
        return [axis for axis in self.stage.root.axes if axis not in self.sharing and axis not in looped]

    @property
    def blocks(self) -> Expr:
        others = (self.tiles[axis].count for axis in self.grid_axes)
        return al.product([*others, al.ceil_quotient(self.sharing_tiles, self.tiles_per_block), self.split])

    @property
    def block_limit(self) -> int:
        """How many blocks share the work of all `blocks`. 0 if each has its own. It also limits a second pass."""
        return self._most_blocks if self._most_blocks < self.blocks.hi or self.split > 1 else 0

    @property
    def threads(self) -> int:
        return prod(tile.threads for tile in self.tiles.values())

    @property
    def thread_order(self) -> list[Var]:
        """The axes from the one that varies fastest across threads. A sweep's axes stay together."""
        sweeps = sorted(self.stage.root.nest(), key=lambda sweep: self.lanes not in sweep.axes)
        return sorted((axis for sweep in sweeps for axis in sweep.axes[::-1]), key=lambda axis: axis is not self.lanes)

    def to_schedule(self, knobs: list[Knob]) -> Schedule:
        names = {axis: name for name, axis in self.stage.axes.items()}
        settings: dict[Path, Setting] = {
            (level, names[axis]): getattr(tile, level) for axis, tile in self.tiles.items() for level in LEVELS
        }
        for name, load in self.stage.operands.items():
            settings["shared", name] = names[self.shared[load]] if load in self.shared else False
        settings[("lanes",)] = names[self.lanes] if self.lanes else False
        for name in ("double_buffer", "unroll", "split", "resident_blocks", "shared_totals"):
            settings[(name,)] = getattr(self, name)
        settings[("reuse",)] = self.stage.name_of(self.reuse) if self.reuse and (self.sharing or self.packed) else False
        settings |= {("pack",): bool(self.packed), ("tiles",): self.tiles_per_block, ("blocks",): self.block_limit}
        return Schedule({knob.path: settings[knob.path] for knob in knobs})

    def check(self, device: DeviceModel) -> None:
        """The limits that are known before lowering."""
        if self.threads > device.most_threads:
            raise ScheduleError(f"it has {self.threads} threads in a block, and the limit is {device.most_threads}")
        if self.split > 1 and self.blocks.hi > 64 * max(device.processors, 16):
            raise ScheduleError(f"it splits a reduction over {self.blocks.hi} blocks, far more than the device runs")
        for path in paths(self.stage.root):
            tiles = [self.tiles[axis] for sweep in path for axis in sweep.axes]
            rolled = [self.tiles[axis].repeat for axis in path[-1].axes if len(path) > 1 and not self.unroll]
            unrolled = prod(tile.repeat * tile.width for tile in tiles) // prod(rolled)
            if not device.is_gpu and self.lanes and any(self.lanes in sweep.axes for sweep in path):
                unrolled //= min(self.tiles[self.lanes].width, 4)
            if unrolled > _MAX_UNROLLED_POINTS:
                raise ScheduleError(f"it unrolls {unrolled} points, and the limit is {_MAX_UNROLLED_POINTS}")
            if (loops := sum((tile.repeat > 1) + (tile.width > 1) for tile in tiles)) > _MAX_NESTED_LOOPS:
                raise ScheduleError(f"it nests {loops} loops, and the limit is {_MAX_NESTED_LOOPS}")


LEVELS = ("threads", "repeat", "width")


def _tile(schedule: Schedule, name: str, axis: Var) -> AxisTile:
    width = min(schedule.number("width", name), al.length(axis).lo)
    threads = min(schedule.number("threads", name), next_power_of_two(ceil_div(axis.extent, width)))
    repeat = min(schedule.number("repeat", name), ceil_div(axis.extent, threads * width))
    return AxisTile(al.length(axis), threads, repeat, width)


def paths(sweep: Sweep) -> Iterator[tuple[Sweep, ...]]:
    """Each chain of sweeps from this one to an innermost one."""
    if not sweep.inner:
        yield (sweep,)
    for inner in sweep.inner:
        yield from ((sweep, *path) for path in paths(inner))


def staging_axes(stage: Stage, load: Load) -> list[Var]:
    """The axes that a read could have contiguous in shared memory. None if it cannot be staged."""
    used = al.variables([load.offset])
    results = {each.result for sweep in stage.root.nest() for each in sweep.reductions}
    if load.buffer.space is not Space.GLOBAL or used & results:
        return []
    return [axis for axis in stage.axes.values() if axis in used]


def knobs_of(stage: Stage, device: DeviceModel, in_one_block: bool = False) -> list[Knob]:
    knobs = []
    for level in LEVELS if device.is_gpu else LEVELS[1:]:
        for name, axis in stage.axes.items():
            most = {"threads": 1024, "repeat": 64, "width": 16 if device.is_gpu else 256}[level]
            factor_of = (("tile", name), ("threads",) if level == "threads" else ("registers",))
            knobs.append(Knob((level, name), _factors(axis.extent, most), factor_of, named=(1,)))
    if stage.axes:
        knobs.append(Knob(("lanes",), tuple(stage.axes), named=(1,)))
    if device.is_gpu:
        names = {axis: name for name, axis in stage.axes.items()}
        for name, load in stage.operands.items():
            if axes := staging_axes(stage, load):
                knobs.append(Knob(("shared", name), (False, *(names[axis] for axis in axes)), named=(1, 2)))
        if stage.root.inner:
            knobs.append(Knob(("double_buffer",), (False, True)))
    if stage.root.inner:
        knobs.append(Knob(("unroll",), (False, True)))
    if stage.root.inner and stage.root.axes and not device.is_gpu:
        knobs.append(Knob(("reuse",), (False, *stage.operands), named=(1,)))
        knobs.append(Knob(("pack",), (False, True)))
        knobs.append(Knob(("tiles",), tuple(2**power for power in range(al.points(stage.root.axes).bit_length()))))
    if len(stage.root.inner) == 1 and not in_one_block:
        fills = {ceil_div(device.processors * waves, share) for waves in (1, 2, 4, 8) for share in (1, 2, 4, 8)}
        splits = {*_factors(al.points(stage.root.inner[0].axes), 16), *(2**power for power in range(12)), *fills}
        knobs.append(Knob(("split",), tuple(sorted(splits)), (("threads",),)))
    if device.is_gpu and not in_one_block:
        knobs += [RESIDENT_BLOCKS, Knob(("blocks",), (0,))]  # the tuner leaves the grid unlimited
        long_sums = (sweep for sweep in stage.root.inner if al.points(sweep.axes) > LONGEST_PLAIN_SUM)
        if any(each.drifts for sweep in long_sums for each in sweep.reductions):
            knobs.append(SHARED_TOTALS)
    return knobs


RESIDENT_BLOCKS = Knob(("resident_blocks",), (0, 1, 2, 3, 4, 6, 8))
SHARED_TOTALS = Knob(("shared_totals",), (False, True))  # of sums in blocks, which otherwise double the registers


def _factors(extent: int, most: int) -> tuple[int, ...]:
    """Powers of two, and the numbers that cut `extent` into equal parts, or nearly."""
    top = min(next_power_of_two(extent), most)
    even = {size for size in range(1, top + 1) if extent % size == 0 or (size < 4 and size < extent)}
    nearly = {ceil_div(extent, parts) for parts in (2, 3, 4, 8, 32)}
    return tuple(sorted(size for size in even | nearly | {2**power for power in range(11)} if size <= top))
