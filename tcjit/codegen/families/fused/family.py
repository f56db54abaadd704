"""The fused-block family: several stages in one launch.

If the stages feed each other, a block takes a few rows and runs every stage on them, with what they pass on in
shared memory. A cluster of blocks can take the place of one. Independent stages each get their own range of blocks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf, prod
from operator import itemgetter

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.cost.limits import REGISTER_FILE, check_kernel
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.fused.cluster import CLUSTER, LARGEST_CLUSTER, Cluster, lower_all_in_cluster, spread_over
from tcjit.codegen.families.fused.look_ahead import LOOK_AHEAD, prefetch_rows
from tcjit.codegen.families.fused.row_view import MAX_ROWS, RowView, is_row, names_in_row_order
from tcjit.codegen.families.tiled.lowering import lower_all_in_block, lower_in_block
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.seeds.gpu import seeds_for
from tcjit.codegen.families.tiled.tiling import LEVELS, RESIDENT_BLOCKS, Tiling, knobs_of
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Var
from tcjit.codegen.ir.statements import Assign, Barrier, Comment, DeviceKernel, KernelBuilder
from tcjit.codegen.schedule import Knob, Path, Schedule, Setting
from tcjit.errors import ScheduleError
from tcjit.support.forking import cached_property
from tcjit.support.integers import next_power_of_two

_LONG_ROW = 16 * 1024  # points, from which a cluster can pay
_HELD_IN_64_REGISTERS = 40  # points
_CLEAR_MARGIN = 1.1  # the model is not strictly monotonic in the work that a kernel has

_Shape = tuple[int, int, int]  # rows and threads in a block, and blocks in a cluster


class FusedFamily:
    def __init__(self, view: RowView, device: DeviceModel) -> None:
        self.view, self.device = view, device
        self.name = "+".join(group.name for group in view.groups)
        self._widest = view.phases(min(view.row_extent, MAX_ROWS)).stages
        self._leaders = list(dict.fromkeys(view.leaders))
        self._row_points = max(al.points(stage.axes.values()) for stage in view.phases(1).stages)
        self._is_streaming = all(AccessPattern(stage).is_streaming for stage in self._widest)
        self._may_cluster = view.chained and device.has_clusters
        self._ranked: dict[tuple[int, ...], tuple[Schedule, float]] = {}

    @cached_property
    def knobs(self) -> list[Knob]:
        return (
            [*self._row_knobs, LOOK_AHEAD] if self._may_cluster and self._row_points >= _LONG_ROW else self._row_knobs
        )

    @property
    def _row_knobs(self) -> list[Knob]:
        rows = {min(2**power, self.view.row_extent) for power in range(9)}
        rows |= {count for count in range(1, MAX_ROWS) if self.view.row_extent % count == 0}
        knobs = [Knob(("rows",), tuple(sorted(rows)))] if self.view.row_extent > 1 else []
        for stage in (self._widest[at] for at in self._leaders):
            knobs += [knob.within(stage.name, True) for knob in knobs_of(stage, self.device, in_one_block=True)]
        if self._may_cluster:
            knobs.append(CLUSTER if self._row_points >= _LONG_ROW else replace(CLUSTER, choices=(1,)))
        return [*knobs, RESIDENT_BLOCKS] if self.device.is_gpu else knobs

    def seeds(self) -> Sequence[Schedule]:
        found = []
        for rows, threads, cluster in self._shapes:
            schedule = Schedule({("rows",): rows, CLUSTER.path: cluster})
            for leader in self._leaders:
                schedule |= self._best_alone(leader, rows, threads, cluster)[0]
            found.append(self.repair(schedule | self._room_for_neighbours(threads, cluster)))
            found.append(self.repair(found[-1] | {LOOK_AHEAD.path: cluster > 1}))
        return list(dict.fromkeys(found))

    def is_slower_than(self, time_us: float) -> bool:
        """Whether every seed has stages that alone take far longer, so that the others need not be ranked."""

        def takes_longer(leader: int, shape: _Shape) -> bool:
            return time_us * _CLEAR_MARGIN < self._best_alone(leader, *shape)[1] < inf

        if not self.device.is_gpu or any(cluster > 1 for _, _, cluster in self._shapes):
            return False
        largest_first = sorted(self._leaders, key=lambda at: -self.view.groups[at].work)
        return all(any(takes_longer(leader, shape) for leader in largest_first) for shape in self._shapes)

    @cached_property
    def _shapes(self) -> list[_Shape]:
        shapes = [*((rows, threads, 1) for rows, threads in self._block_shapes()), *self._cluster_shapes()]
        return list(dict.fromkeys(shapes))

    def _best_alone(self, leader: int, rows: int, threads: int, cluster: int) -> tuple[Schedule, float]:
        """A leader's best tiling, and the time of a kernel of only the stages that follow it."""
        if (key := (leader, rows, threads, cluster)) not in self._ranked:
            shape, stage = Schedule({("rows",): rows, CLUSTER.path: cluster}), self.view.phases(rows).stages[leader]
            own = [spread_over(cluster, stage, seed) for seed in seeds_for(stage, self.device, threads * cluster)]
            if self._must_hold_rows(leader, cluster):
                own = [each for each in own if _tiles_in_a_row(Tiling(stage, each)) <= cluster] or own
            options = dict.fromkeys(seed.within(stage.name) for seed in own)
            self._ranked[key] = min(((x, self._estimate_us(shape | x, leader)) for x in options), key=itemgetter(1))
        return self._ranked[key]

    def _must_hold_rows(self, leader: int, cluster: int) -> bool:
        """Whether the kernel pays only if a row stays in registers, which a stage that is costed alone cannot show."""
        return cluster > 1

    def _block_shapes(self) -> Iterator[tuple[int, int]]:
        """Rows and threads for a block: enough work to keep the threads busy, and blocks for every processor."""
        one_row = self.view.phases(1)
        filling = next_power_of_two(max(one_row.block.extent // self.device.processors, 1))
        row_bytes = sum(buffer.nbytes for buffer in one_row.kept)
        most = min(filling, self.view.row_extent, 64, next_power_of_two(48 * 1024 // (row_bytes + 1) + 1) // 2 or 1)
        row_points, is_streaming = self._row_points, self._is_streaming
        if not self.device.is_gpu:
            yield (1 if row_points > 4096 else min(most, 4)), 1
            yield from [] if is_streaming else [(most, 1)]
        elif not self.view.chained:
            yield 1, 256
        elif is_streaming:
            for per_thread in (16, 32):
                rows = max(min(128 * per_thread // next_power_of_two(row_points), most), 1)
                yield rows, min(max(next_power_of_two(rows * row_points // per_thread), 32), 1024)
        else:
            yield from [(most, 256), (max(most // 2, 1), 256)]

    def _cluster_shapes(self) -> Iterator[_Shape]:
        """Rows, threads in a block, and blocks, whose registers together hold a long row."""
        is_held = _LONG_ROW <= self._row_points <= LARGEST_CLUSTER * REGISTER_FILE
        if self._may_cluster and self._is_streaming and is_held:
            for per_thread in (16, 32, 64):
                threads = next_power_of_two(self._row_points // per_thread)
                if (cluster := min(threads // 256, LARGEST_CLUSTER)) > 1:
                    yield 1, min(threads // cluster, 1024), cluster

    def _room_for_neighbours(self, threads: int, cluster: int) -> dict[Path, Setting]:
        """While a cluster waits for its totals, only another one can keep the memory busy."""
        fits = cluster > 1 and self._row_points <= _HELD_IN_64_REGISTERS * threads * cluster
        return {RESIDENT_BLOCKS.path: 1024 // threads} if fits else {}

    def _estimate_us(self, schedule: Schedule, leader: int) -> float:
        try:
            kernel = self._kernel(schedule, self.view.followers(leader))
        except ScheduleError:
            return inf
        return estimate_us([kernel], self.device)

    def repair(self, schedule: Schedule) -> Schedule:
        settings = self._settings(schedule)
        return Schedule({knob.path: settings[knob.path] for knob in self.knobs})

    def _settings(self, schedule: Schedule) -> dict[Path, Setting]:
        rows = self._rows(schedule)
        settings: dict[Path, Setting] = {("rows",): rows, CLUSTER.path: self._cluster_size(schedule)}
        for leader in self._leaders:
            stage = self.view.phases(rows).stages[leader]
            knobs = knobs_of(self._widest[leader], self.device, in_one_block=True)
            settings |= self._tiling(schedule, rows, leader).to_schedule(knobs).within(stage.name)
        settings[RESIDENT_BLOCKS.path] = schedule.number(*RESIDENT_BLOCKS.path, default=0)
        return settings | {LOOK_AHEAD.path: bool(schedule.get(LOOK_AHEAD.path))}

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        return [self._kernel(schedule, range(len(self.view.groups)))]

    def _rows(self, schedule: Schedule) -> int:
        return min(schedule.number("rows"), self.view.row_extent)

    def _cluster_size(self, schedule: Schedule) -> int:
        return min(schedule.number(*CLUSTER.path), LARGEST_CLUSTER) if self._may_cluster else 1

    def _tiling(self, schedule: Schedule, rows: int, at: int) -> Tiling:
        stages = self.view.phases(rows).stages
        stage, leader = stages[at], stages[self.view.leaders[at]]
        own = Schedule({path: value for path, value in schedule.under(leader.name).items() if path != ("split",)})
        if stage is not leader:
            names = dict(zip(names_in_row_order(leader), names_in_row_order(stage), strict=True))
            tiles: dict[Path, Setting] = {
                (level, new): own.number(level, old) for level in LEVELS for old, new in names.items()
            }
            tiles[("lanes",)] = names.get(str(own.get(("lanes",))), False)
            own |= tiles
        return Tiling(stage, own)

    def _kernel(self, schedule: Schedule, included: Sequence[int]) -> DeviceKernel:
        rows = self._rows(schedule)
        phases, tilings = self.view.phases(rows), [self._tiling(schedule, rows, at) for at in included]
        for tiling in tilings:
            tiling.check(self.device)
        chained = self.view.chained
        block = phases.block if chained else al.counter("block@launch", al.add(*(each.blocks for each in tilings)))
        thread = al.counter("thread@launch", max(tiling.threads for tiling in tilings))
        builder = KernelBuilder(simd=not self.device.is_gpu)
        cluster = None
        if (size := self._cluster_size(schedule)) > 1:
            block, cluster = _in_clusters(builder, block, size)
        builder.emit(*phases.prologue)
        for buffer in phases.kept:
            builder.declare_shared(buffer)
        if schedule.get(LOOK_AHEAD.path):
            running = self.device.processors * max(schedule.number(*RESIDENT_BLOCKS.path), 1) // size
            rank = al.linear([(cluster.rank if cluster else 0, thread.extent), (thread, 1)])
            prefetch_rows(builder, phases, al.add(phases.block, running), rank)
        first_block: Expr = al.ZERO
        for tiling in tilings:
            builder.emit(*map(Comment, tiling.stage.comments))
            if chained:
                if cluster:
                    lower_all_in_cluster(builder, tiling, thread, cluster)
                else:
                    lower_all_in_block(builder, tiling, thread)
                builder.emit(*[Barrier()] * (tiling is not tilings[-1]))
            else:
                with builder.when(al.within(block, first_block, al.add(first_block, tiling.blocks))):
                    tile_number = builder.let("tile", al.clamp(al.sub(block, first_block), 0, tiling.blocks.hi - 1))
                    lower_in_block(builder, tiling, tile_number, thread)
                first_block = al.add(first_block, tiling.blocks)
        statements = [text for tiling in tilings for text in tiling.stage.comments]
        kernel = builder.finish(self.name, statements, block, thread, schedule.number(*RESIDENT_BLOCKS.path, default=0))
        check_kernel(kernel, self.device)
        return kernel


def _tiles_in_a_row(tiling: Tiling) -> int:
    return prod(tile.count.hi for axis, tile in tiling.tiles.items() if not is_row(axis))


def _in_clusters(builder: KernelBuilder, group: Var, size: int) -> tuple[Var, Cluster]:
    """The launch's block, where `group` counts clusters."""
    block = al.counter("cluster_block@launch", al.scale(al.length(group), size))
    if not group.is_fixed:
        builder.emit(Assign(group, al.quotient(block, size)))
    return block, Cluster(size, builder.let("block_rank", al.modulo(block, size)))
