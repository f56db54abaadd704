"""More keys than registers hold: short runs are sorted, and then merged in pairs until one is left.

Each thread of a merge finds by a binary search where its stretch of the result starts in both lists (merge path).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.ranking.lists import RankingFamily
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.stages import build_stage
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Load, Var
from tcjit.codegen.ir.stage import Stage, Temporary, TensorLayout, Write
from tcjit.codegen.ir.statements import Comment, DeviceKernel, KernelBuilder, Store
from tcjit.codegen.schedule import Schedule
from tcjit.codegen.translate.ranking import LONGEST_LIST, NO_KEY
from tcjit.support.integers import ceil_div

_RUN = 16  # terms that one thread sorts
_BLOCK_THREADS = 128
_GPU_STRETCH, _CPU_STRETCH = 8, 1024  # keys that one thread merges


def ranking_family(
    group: Group, texts: Sequence[str], layouts: Mapping[str, TensorLayout], device: DeviceModel
) -> RankingFamily:
    point, count = [al.add(axis) for axis in group.axes], group.outputs[0].ranks
    axes, first = [axis for axis in group.axes if axis.extent > 1], layouts[group.name].at([*point, al.ZERO])
    stage = build_stage(group, texts, layouts, axes, point, lambda _, value: [Write(first, value)])
    return (RankingFamily if count <= LONGEST_LIST else SortingFamily)(stage, device, count)


@dataclass(frozen=True)
class _Lists:
    """Sorted runs of each row. `first` is where a row's start."""

    first: Load
    runs: int
    width: int

    def at(self, row: Mapping[Var, Expr], run: al.ExprLike, rank: al.ExprLike) -> Load:
        start = al.substitute(self.first.offset, row)
        return al.load(self.first.buffer, al.linear([(start, 1), (run, self.width), (rank, 1)]))


class SortingFamily(RankingFamily):
    """Its schedule is that of the kernel which sorts the runs."""

    def __init__(self, stage: Stage, device: DeviceModel, count: int) -> None:
        root, [sweep], [write] = stage.root, stage.root.inner, stage.root.writes
        [axis], self.rows = sweep.axes, root.axes
        self.levels, runs, width = list[_Lists](), ceil_div(axis.extent, _RUN), _RUN
        while runs > 1 or not self.levels:
            keys = al.counter("key@runs", runs * width)
            first = Temporary.over(f"{stage.name}.runs{width}_{runs}", NO_KEY.dtype, (*self.rows, keys)).element
            self.levels.append(_Lists(al.load(first.buffer, al.substitute(first.offset, {keys: al.ZERO})), runs, width))
            runs, width = ceil_div(runs, 2), min(2 * width, count)
        self.levels.append(_Lists(write.target, 1, count))

        run, inside = al.counter("run@runs", self.levels[0].runs), al.counter(axis.name, _RUN)
        position, length = al.linear([(run, _RUN), (inside, 1)]), al.length(axis)
        moved = sweep.map(lambda value: al.substitute(value, {axis: al.confine(position, length)}))
        masked = (replace(x, term=al.select(al.inside(position, length), x.term, NO_KEY)) for x in moved.reductions)
        sweep = replace(moved, axes=(inside,), reductions=tuple(masked))
        writes = (replace(write, target=self.levels[0].at({}, run, 0)),)
        root = replace(root, axes=(*self.rows, *[run] * (run.extent > 1)), inner=(sweep,), writes=writes)
        super().__init__(replace(stage, root=root), device, _RUN, may_split=False)

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        return [*super().lower(schedule), *map(self._merge, self.levels, self.levels[1:])]

    def _merge(self, source: _Lists, target: _Lists) -> DeviceKernel:
        builder, is_gpu = KernelBuilder(simd=not self.device.is_gpu), self.device.is_gpu
        stretch, threads = min(_GPU_STRETCH if is_gpu else _CPU_STRETCH, target.width), _BLOCK_THREADS if is_gpu else 1
        extents: list[al.ExprLike] = [ceil_div(target.width, stretch), target.runs, *map(al.length, self.rows)]
        total, thread = al.product(extents), al.counter("thread@launch", threads)
        block = al.counter("block@launch", al.ceil_quotient(total, threads))
        number, comment = al.linear([(block, threads), (thread, 1)]), f"Merge runs of {source.width} keys in pairs."
        builder.emit(Comment(comment))
        with builder.when(al.compare("lt", number, total)):
            piece, run, *row = (builder.let("at", each) for each in al.unflatten(number, extents))
            point, first = dict(zip(self.rows, row, strict=True)), al.scale(piece, stretch)

            def key(second: int, rank: Expr) -> Expr:
                """Beyond the runs there are no keys."""
                place, lengths = (al.linear([(run, 2)], second), rank), (source.runs, source.width)
                found = source.at(point, *map(al.confine, place, lengths))
                return al.select(al.both(*map(al.inside, place, lengths)), found, NO_KEY)

            taken = al.load(builder.registers("taken", INDEX, 1), 0)  # of the keys so far, from the first run
            builder.emit(Store(taken, al.ZERO))
            with builder.loop(halving := builder.counter("halving", source.width.bit_length()), unrolled=False):
                more = builder.let(
                    "more", al.op("add", taken, al.op("shift_left", al.const(1), al.sub(halving.hi, halving)))
                )
                leads = al.compare("gt", key(0, al.op("sub", more, al.const(1))), key(1, al.op("sub", first, more)))
                builder.emit(Store(taken, al.select(al.both(al.compare("le", more, first), leads), more, taken)))
            with builder.loop(rank := builder.counter("rank", target.width), False, first, stretch):
                left, right = (
                    builder.let("left", key(0, taken)),
                    builder.let("right", key(1, al.op("sub", rank, taken))),
                )
                builder.emit(Store(target.at(point, run, rank), al.op("max", left, right)))
                builder.emit(Store(taken, al.op("add", taken, al.cast(al.compare("gt", left, right), INDEX))))
        builder.traffic.nbytes += 2 * threads * stretch * NO_KEY.dtype.itemsize
        return builder.finish(f"{self.name}.merge", (comment,), block, thread, 0)
