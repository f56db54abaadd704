"""Reductions down the columns of an array, in the same pass as the stages that work along its rows.

The kernel is the column stage as a split reduction, with all columns in one tile. Each of its steps takes some rows,
and first runs the other stages on them. So the rows are read once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from tcjit.codegen.cost.limits import check_kernel
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.fused.family import FusedFamily
from tcjit.codegen.families.fused.look_ahead import LOOK_AHEAD, prefetch_rows
from tcjit.codegen.families.fused.row_view import Phases, RowView, names_in_row_order
from tcjit.codegen.families.split_reduction import SplitReduction
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.families.tiled.lowering import TiledLowering, lower_all_in_block
from tcjit.codegen.families.tiled.padding import with_padded_loads
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.tiling import RESIDENT_BLOCKS, Tiling
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.inlining import elements, reductions
from tcjit.codegen.fusion.stages import unmerged_stage
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Element, Expr, Reduce, Var
from tcjit.codegen.ir.stage import Stage, Sweep
from tcjit.codegen.ir.statements import Assign, Barrier, Comment, DeviceKernel, KernelBuilder
from tcjit.codegen.schedule import Knob, Path, Schedule, Setting
from tcjit.errors import ScheduleError
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk
from tcjit.support.integers import ceil_div

_MAX_COLUMNS = 16 * 1024  # whose totals stay in a block's registers
_WAVES = (1, 2, 3, 4, 6, 8, 12, 16)  # blocks for each multiprocessor


def row_places(launch: LaunchGroup, group: Group) -> tuple[int, ...] | None:
    """If the group reduces over the launch's rows: where each row axis is among its own axes and then the reduced."""
    values = [output.value for output in group.outputs]
    nodes = [node for value in values for node in reductions(value)]
    written = {output.tensor for member in launch.groups for output in member.outputs}
    outside = walk(values, lambda node: () if isinstance(node, Reduce) else node.operands)
    if group.scatter or any(isinstance(node, Element) and node.tensor in written for node in outside):
        return None
    if any(node.is_ordered or reductions(node.operands[0]) for node in nodes):
        return None
    found = {_places_in(node, group, launch) for node in nodes}
    return found.pop() if len(found) == 1 else None


def _places_in(node: Reduce, group: Group, launch: LaunchGroup) -> tuple[int, ...] | None:
    assert launch.rows
    written, read = dict[str, list[int]](), dict[str, list[int]]()  # the dimensions in which tensors have the rows
    for member, rows in zip(launch.groups, launch.rows, strict=True):
        written |= {output.tensor: list(map(member.axes.index, rows)) for output in member.outputs}
        read |= {
            each.tensor: list(map(each.operands.index, rows)) for each in member.reads if {*rows} < {*each.operands}
        }

    def rows_of(dimensions: Mapping[str, list[int]]) -> set[tuple[Expr, ...]]:
        shared = (each for each in elements(node) if each.tensor in dimensions)
        return {tuple(each.operands[at] for at in dimensions[each.tensor]) for each in shared}

    if len(spellings := rows_of(written) or rows_of(read)) != 1:
        return None
    axes: list[Expr] = [*(axis for axis in group.axes if axis.extent > 1), *node.axes]
    own = [each for each in dict.fromkeys(spellings.pop()) if isinstance(each, Var) and each in axes]
    if list(map(al.length, own)) != list(map(al.length, launch.rows[0])):
        return None
    return tuple(map(axes.index, own)) if own[-1] in node.axes and {*node.axes} <= {*own} else None


@dataclass(frozen=True)
class _Columns:
    stage: Stage
    rows: Sequence[Var]  # its axes that stand for the row axes

    @property
    def own(self) -> list[Var]:
        return [axis for axis in self.stage.root.axes if axis not in self.rows]


class ColumnsFamily(FusedFamily):
    def __init__(self, view: RowView, group: Group, places: Sequence[int], device: DeviceModel) -> None:
        super().__init__(view, device)
        self.name, self._group, self._places = f"{self.name}+{group.name}.columns", group, places
        self._may_cluster, self._by_rows = False, dict[int, _Columns]()

    @cached_property
    def leader(self) -> int | None:
        """The stage whose tiling the columns follow, so that a thread finds what that loaded still in its registers."""
        columns = self._columns(1)
        if not 1 < al.points(columns.own) <= _MAX_COLUMNS or not AccessPattern(columns.stage).is_streaming:
            return None
        for at in self._leaders:
            stage = self._widest[at]
            own = [stage.axes[name] for name in names_in_row_order(stage)[1:]]
            if AccessPattern(stage).is_streaming and list(map(al.length, own)) == list(map(al.length, columns.own)):
                return at
        return None

    def _columns(self, rows: int) -> _Columns:
        if rows not in self._by_rows:
            layouts = {**self.view.layouts, **self.view.phases(rows).layouts}
            stage = with_padded_loads(unmerged_stage(self._group, self.view.texts, layouts))
            own = [list(stage.axes.values())[at] for at in self._places]
            merged = stage.merged({pair for pair in stage.mergeable if {*pair}.isdisjoint(own)})
            self._by_rows[rows] = _Columns(merged, own)
        return self._by_rows[rows]

    def _split_for(self, waves: int) -> int:
        columns = self._columns(1)
        tiles = al.points(axis for axis in columns.rows if axis in columns.stage.root.axes)
        return max(self.device.processors * waves // tiles, 1)

    @cached_property
    def knobs(self) -> list[Knob]:
        return [*self._row_knobs, LOOK_AHEAD, Knob(("split",), tuple(sorted({1, *map(self._split_for, _WAVES)})))]

    def seeds(self) -> Sequence[Schedule]:
        splits = [Schedule({("split",): self._split_for(waves)}) for waves in (1, 2, 3, 4, 8)]
        splits += [each | {LOOK_AHEAD.path: True} for each in splits]
        return list(dict.fromkeys(self.repair(seed | split) for seed in super().seeds() for split in splits))

    def _must_hold_rows(self, leader: int, cluster: int) -> bool:
        return leader == self.leader

    def is_slower_than(self, time_us: float) -> bool:
        return False  # its grid is not that of its stages alone

    def _settings(self, schedule: Schedule) -> dict[Path, Setting]:
        return super()._settings(schedule) | {("split",): self._column_tiling(schedule).split}

    def _column_tiling(self, schedule: Schedule) -> Tiling:
        assert self.leader is not None
        rows = self._rows(schedule)
        columns, led = self._columns(rows), self._tiling(schedule, rows, self.leader)
        names = {axis: name for name, axis in columns.stage.axes.items()}
        settings: dict[Path, Setting] = {("split",): schedule.number("split")}
        for axis, name in zip([columns.rows[-1], *columns.own], names_in_row_order(led.stage), strict=True):
            tile, own = led.tiles[led.stage.axes[name]], names[axis]
            if axis in columns.own:
                threads, width, span = tile.threads, tile.width, axis.extent
            else:
                threads = gcd(tile.threads, rows)
                width, span = gcd(tile.width, rows // threads), rows
            settings |= {("threads", own): threads, ("width", own): width}
            settings["repeat", own] = ceil_div(span, threads * width)
            settings |= {("lanes",): own} if led.lanes is led.stage.axes[name] else {}
        return Tiling(columns.stage, Schedule(settings))

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        rows, tiling = self._rows(schedule), self._column_tiling(schedule)
        phases, columns = self.view.phases(rows), self._columns(rows)
        tilings = [self._tiling(schedule, rows, at) for at in range(len(phases.stages))]
        for each in (*tilings, tiling):
            each.check(self.device)
            if each.threads > tiling.threads:
                raise ScheduleError(f"'{each.stage.name}' takes {each.threads} threads, of {tiling.threads} in a block")
        block, thread = al.counter("columns_block@launch", tiling.blocks), al.counter("thread@launch", tiling.threads)
        builder, split = KernelBuilder(simd=False), SplitReduction.of(self.name, columns.stage)
        for buffer in phases.kept:
            builder.declare_shared(buffer)

        def run_phases() -> None:
            if schedule.get(LOOK_AHEAD.path):
                prefetch_rows(builder, phases, al.add(phases.block, 1), al.add(thread))
            for each in tilings:
                builder.emit(Barrier(), *map(Comment, each.stage.comments))
                lower_all_in_block(builder, each, thread)
            builder.emit(
                *[Barrier()] * any(each.target.buffer in phases.kept for each in tilings[-1].stage.root.writes)
            )
            builder.emit(*map(Comment, columns.stage.comments))

        lowering = _AroundPhases(builder, tiling, al.add(thread), columns.rows, phases, run_phases)
        lowering.lower(al.add(block), split.first_pass(tiling.split) if tiling.split > 1 else None)
        statements = [text for each in (*tilings, tiling) for text in each.stage.comments]
        kernel = builder.finish(self.name, statements, block, thread, schedule.number(*RESIDENT_BLOCKS.path, default=0))
        check_kernel(kernel, self.device)
        if tiling.split == 1:
            return [kernel]
        return [kernel, *default_kernels(split.second_pass(tiling.split), self.device, False)]


class _AroundPhases(TiledLowering):
    def __init__(
        self,
        builder: KernelBuilder,
        tiling: Tiling,
        thread: Expr,
        rows: Sequence[Var],
        phases: Phases,
        run_phases: Callable[[], None],
    ) -> None:
        super().__init__(builder, tiling, thread)
        self.rows, self.phases, self.run_phases = rows, phases, run_phases
        self.indices: dict[Var, Expr] = {}

    def _enter_tile(self, axes: Sequence[Var], number: Expr) -> dict[Var, Expr]:
        self.indices |= (indices := super()._enter_tile(axes, number))
        return indices

    def _reduce(self, sweep: Sweep, outer: Sequence[Var], part: Expr | None = None) -> None:
        origins, self.builder.traffic.period = dict(self.origins), self._steps(sweep, part)[2].hi
        super()._reduce(sweep, outer, part)
        self.origins = origins

    def _window(self, sweep: Sweep) -> None:
        """Every row has its stages to run."""

    def _nested(self, sweep: Sweep, scope: Sequence[Var], follows_barrier: bool) -> None:
        number: Expr = al.ZERO
        for axis in self.rows:
            number = al.add(al.op("mul", number, self.axes[axis].tile.count), self.indices[axis])
        self.builder.emit(
            *[Assign(self.phases.block, number)] * (not self.phases.block.is_fixed), *self.phases.prologue
        )
        self.origins |= {
            self.axes[axis].origin: each for axis, each in zip(self.rows, self.phases.origins, strict=True)
        }
        self.run_phases()
