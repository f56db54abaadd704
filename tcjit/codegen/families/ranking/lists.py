"""The family for the K largest keys of each row: a tiled maximum whose state is a sorted list.

Each thread keeps such a list in registers, and most terms cost it one comparison with the last. The threads of a row
are in one warp, and merge their lists by shuffles. More threads than that take a split, and a second kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from tcjit.codegen.cost.limits import check_kernel
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.defaults import default_schedule
from tcjit.codegen.families.ranking.queue import WAITING, FloatQueue, Queue
from tcjit.codegen.families.split_reduction import part_of
from tcjit.codegen.families.tiled import register_tiles
from tcjit.codegen.families.tiled.accumulators import Accumulator
from tcjit.codegen.families.tiled.block_reduce import ThreadGroup, block_reduce
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.families.tiled.lowering import TiledLowering, each_own_tile, launched_block
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.seeds.draft import Draft
from tcjit.codegen.families.tiled.slow_values import with_slow_values_named
from tcjit.codegen.families.tiled.tiling import Tiling
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.intervals import typical
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, Write
from tcjit.codegen.ir.statements import Comment, DeviceKernel, KernelBuilder, Store
from tcjit.codegen.schedule import Schedule
from tcjit.codegen.translate.ranking import NO_KEY
from tcjit.errors import ScheduleError
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div

_BLOCK_THREADS, _RESIDENT_BLOCKS = 128, 6
_SHORT_SWEEP = 8  # terms of a nested reduction, which a thread takes in one step
_MOST_UNROLLED = 256  # places in lists, for all the terms of a step
_LEAST_TERMS = 16  # of a thread, for each place in its list; with fewer, most terms go into it
_MAX_QUEUE_BYTES = 32 << 10


class RankingFamily(TiledFamily):
    """The stage writes each row's maximum. This writes the `count` largest from there on."""

    def __init__(self, stage: Stage, device: DeviceModel, count: int, may_split: bool = True) -> None:
        super().__init__(stage, device, may_split)
        self.count = count

    def seeds(self) -> Sequence[Schedule]:
        stage, is_gpu = typical(self.stage), self.device.is_gpu
        [sweep], found = stage.root.inner, []
        axis, terms = sweep.axes[-1], al.points(sweep.axes)
        lanes = AccessPattern(stage).widest.contiguous or axis
        shapes = [*product((1, 4, 16, WARP), (4, 1)), (1, 8)] if is_gpu else [(1, 16), (1, 1)]
        for threads, width in shapes:
            draft = Draft(stage, lanes if lanes in stage.root.axes and threads == 1 else axis)
            draft.fill("width", [axis], width)
            draft.fill("threads", [axis], threads, whole_warps=True)
            for inner in (each for nested in sweep.inner for each in nested.axes if each.extent <= _SHORT_SWEEP):
                draft.fill("width" if is_gpu else "repeat", [inner], inner.extent)
            rows = _BLOCK_THREADS // draft.factor("threads", axis) if is_gpu else 1
            draft.fill("threads", stage.root.axes[::-1], rows, whole_warps=True)
            seed = draft.schedule
            if draft.factor("threads", axis) > 1 and Tiling(stage, seed).threads % WARP:
                continue
            # Each part fills a list of its own, so there are few, and no more than share out evenly.
            blocks, processors = Tiling(stage, seed).blocks.hi, self.device.processors
            filling = processors * _RESIDENT_BLOCKS // blocks if is_gpu else ceil_div(processors, blocks)
            parts = max(min(filling, terms // (threads * _LEAST_TERMS * self.count)), 1)
            found.append(self.repair(seed | {("split",): parts}))
        return list(dict.fromkeys(found))

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        tiling, root = Tiling(self.stage, schedule), self.stage.root
        tiling.check(self.device)
        [sweep], [write] = root.inner, root.writes
        if (places := tiling.points_per_thread([*root.axes, *sweep.axes]) * self.count) > max(
            _MOST_UNROLLED, self.count
        ):
            raise ScheduleError(f"it unrolls {places} places in lists, and the limit is {_MOST_UNROLLED}")
        keys = al.counter("key@parts", tiling.split * self.count)
        lists = Temporary.over(f"{self.name}.parts", NO_KEY.dtype, (*root.axes, keys)).element
        own = al.substitute(lists.offset, {keys: al.scale(part_of(tiling.split), self.count)})
        target = al.load(lists.buffer, own) if tiling.split > 1 else write.target
        ranked = [al.variable(f"best{at}@ranked", NO_KEY.dtype) for at in range(self.count)]
        writes = tuple(Write(al.load(target.buffer, al.add(target.offset, at)), each) for at, each in enumerate(ranked))

        builder = KernelBuilder(simd=not self.device.is_gpu)
        builder.emit(*map(Comment, self.stage.comments))
        block, thread = launched_block(tiling), al.counter("thread@launch", tiling.threads)
        with each_own_tile(builder, tiling) as tile:
            _RankingLowering(builder, tiling, al.add(thread), ranked).lower(tile, replace(root, writes=writes))
        kernel = builder.finish(self.name, self.stage.comments, block, thread, tiling.resident_blocks)
        check_kernel(kernel, self.device)
        return [kernel, *(self._second_pass(lists, keys) if tiling.split > 1 else ())]

    def _second_pass(self, lists: Load, keys: Var) -> list[DeviceKernel]:
        root, comment = self.stage.root, f"Merge the lists of {keys.extent // self.count} parts."
        [reduction] = root.inner[0].reductions
        sweep = Sweep((keys,), reductions=(replace(reduction, term=lists),))
        stage = Stage(f"{self.name}.combine", (comment,), Sweep(root.axes, (sweep,), writes=root.writes))
        family = RankingFamily(stage, self.device, self.count, may_split=False)
        return family.lower(default_schedule(family))


class _RankingLowering(TiledLowering):
    def __init__(self, builder: KernelBuilder, tiling: Tiling, thread: Expr, ranked: Sequence[Var]) -> None:
        super().__init__(builder, tiling, thread)
        [self.sweep], self.ranked, self.count = tiling.stage.root.inner, ranked, len(ranked)
        self.rows = self._counters(tiling.stage.root.axes)

    def _place(self, rank: al.ExprLike) -> Load:
        """In the list of the row that the register loops are at."""
        row = al.point_number(self.rows[::-1])
        return al.load(self.lists, al.linear([(row, self.count), (rank, 1)]))

    def _takes_terms_singly(self, sweep: Sweep) -> bool:
        return sweep is self.sweep or super()._takes_terms_singly(sweep)

    def _reduce(self, sweep: Sweep, outer: Sequence[Var], part: Expr | None = None) -> None:
        if sweep is self.sweep:
            self.lists = self.builder.registers("best", NO_KEY.dtype, al.points(self.rows) * self.count)
            with self.builder.loops([each := al.counter("i0@loop", self.lists.size)]):
                self.builder.emit(Store(al.load(self.lists, each), NO_KEY))
            if self._is_queued:
                is_float = len(sweep.axes) == 1 and FloatQueue.takes(sweep.reductions[0].term, sweep.axes[0])
                sizes = self.tiling.threads, self._queue_length
                kind = FloatQueue if is_float else Queue
                self.queue = kind(self.builder, self.thread, *sizes, self._place(self.count - 1))
        super()._reduce(sweep, outer, part)

    def _accumulate(
        self,
        sweep: Sweep,
        outer: Sequence[Var],
        values: Sequence[Expr],
        accumulators: Sequence[Accumulator],
        counts: Expr,
    ) -> None:
        if sweep is not self.sweep:
            super()._accumulate(sweep, outer, values, accumulators, counts)
            return
        builder, moving = self.builder, [*self.rows, *self._counters(sweep.axes)]
        term, fault = register_tiles.load_fragments(builder, values, moving)
        [term] = with_slow_values_named(builder, [term], moving)
        if self._is_queued:
            with builder.loops(moving):
                self.queue.offer(term, counts)
            with builder.when(al.expected(self.queue.is_full, False)):
                self._insert_queued()
        else:
            keys = builder.registers("keys", NO_KEY.dtype, al.points(moving))
            key = al.load(keys, al.point_number(moving[::-1]))
            with builder.loops(moving):
                builder.emit(Store(key, al.select(counts, term, NO_KEY)))
            with builder.loops(moving), builder.when(al.compare("gt", key, self._place(self.count - 1))):
                self._insert(key)
        self._note_fault(fault, self._leads(sweep.inner), (*outer, *sweep.axes), moving)

    @cached_property
    def _queue_length(self) -> int:
        return WAITING + self.tiling.points_per_thread(self.sweep.axes)

    @cached_property
    def _is_queued(self) -> bool:
        tiling = self.tiling
        terms = tiling.steps(self.sweep).hi * tiling.points_per_thread(self.sweep.axes) // tiling.split
        is_in_step = not self.builder.simd and tiling.threads % WARP == 0 and not self._window(self.sweep)
        fits = not self.rows and self._queue_length * tiling.threads * NO_KEY.dtype.itemsize <= _MAX_QUEUE_BYTES
        return is_in_step and fits and self.count > 2 and terms >= _LEAST_TERMS * self.count

    def _insert_queued(self) -> None:
        with self.queue.emptied() as key:
            self._insert(key)

    def _insert(self, key: Expr) -> None:
        """From the end, so that each place still finds the old key before it."""
        if self.count > 1:
            with self.builder.loops([back := al.counter("back@loop", self.count - 1)]):
                own, before = (self._place(al.sub(self.count - ahead, back)) for ahead in (1, 2))
                kept = al.select(al.compare("gt", key, own), key, own)
                self.builder.emit(Store(own, al.select(al.compare("gt", key, before), before, kept)))
        self.builder.emit(Store(self._place(0), al.op("max", self._place(0), key)))

    def _combine(self, sweep: Sweep, group: ThreadGroup, accumulators: Sequence[Accumulator]) -> None:
        if sweep is not self.sweep:
            super()._combine(sweep, group, accumulators)
            return
        if group.size > group.in_one_warp:
            raise ScheduleError(f"the {group.size} threads of a row are not neighbours in one warp")
        if self._is_queued:
            self._insert_queued()
        if group.size > 1:
            self._merge(group)
        self.results |= {each: self._place(at) for at, each in enumerate(self.ranked)}

    def _merge(self, group: ThreadGroup) -> None:
        builder, rank, place = self.builder, al.counter("rank@loop", self.count), al.counter("place@loop", self.count)
        builder.emit(Comment("Take the best of the lists' heads, again and again, and move that one list up."))
        merged = builder.registers("merged", NO_KEY.dtype, self.lists.size)
        head, owner = (
            al.load(builder.registers(*each, 1), 0) for each in (("head", NO_KEY.dtype), ("owner", DType.INT32))
        )
        own = builder.let("own", al.cast(group.rank, DType.INT32))
        with builder.loops([*self.rows, rank]):
            builder.emit(Store(head, self._place(0)))
            block_reduce(builder, group, [(Reducer.MAX, head.buffer)])
            builder.emit(Store(al.load(merged, self._place(rank).offset), head))
            builder.emit(
                Store(owner, al.select(al.compare("eq", head, self._place(0)), own, al.const(-1, DType.INT32)))
            )
            block_reduce(builder, group, [(Reducer.MAX, owner.buffer)])
            with builder.loops([place]):
                is_last, following = al.compare("eq", place, place.hi), al.minimum(al.add(place, 1), place.hi)
                moved = al.select(is_last, NO_KEY, self._place(following))
                builder.emit(
                    Store(self._place(place), al.select(al.compare("eq", owner, own), moved, self._place(place)))
                )
        self.lists = merged
