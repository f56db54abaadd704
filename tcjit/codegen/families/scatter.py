"""The family for a scatter: a tiled stage whose writes are atomic.

With `private`, each block combines its terms in a copy of the target in shared memory, and only then in the target.
Such a block must take many tiles to be worth its copy, so `blocks` says how many blocks share all of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from tcjit.codegen.cost.limits import check_kernel
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tiled import register_tiles
from tcjit.codegen.families.tiled.lowering import TiledLowering, each_own_tile, launched_block
from tcjit.codegen.families.tiled.padding import with_padded_loads
from tcjit.codegen.families.tiled.seeds.gpu import seeds_for
from tcjit.codegen.families.tiled.tiling import Tiling, knobs_of
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.stages import parts_of_update, separate, with_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Space, Var
from tcjit.codegen.ir.intervals import typical, windows_of_writes
from tcjit.codegen.ir.stage import Stage, Sweep, TensorLayout, Write, contiguous_strides, label
from tcjit.codegen.ir.statements import Atomic, Barrier, Comment, DeviceKernel, KernelBuilder, Store
from tcjit.codegen.schedule import Knob, Path, Schedule, Setting
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div

_TERMS_WORTH_A_COPY = 4  # for each element of the copy, in one block
_WIDE_ATOMICS = (9, 0)
_PRIVATE = Knob(("private",), (False, True))


class ScatterFamily:
    def __init__(
        self,
        group: Group,
        texts: Sequence[str],
        layouts: Mapping[str, TensorLayout],
        shape: Sequence[int],
        device: DeviceModel,
    ) -> None:
        """`shape` is the most that the target can have."""
        assert group.scatter
        self.name, self.device, self._shape = group.name, device, shape
        self._reducer, self._target = group.scatter.reducer, layouts[group.scatter.target]
        operands = [
            x for each in group.outputs for x in parts_of_update(each.at([al.add(axis) for axis in group.axes]))
        ]
        flat, inner, fault = separate(with_loads(operands, layouts), "")
        size = len(flat) // len(group.outputs)
        updates = [flat[start : start + size] for start in range(0, len(flat), size)]
        axes = tuple(axis for axis in group.axes if axis.extent > 1)

        # Shared memory has no instruction to add 64 bits, and counts seldom need one.
        most = sum(max(-value.lo, value.hi) for value, *_ in updates) * al.points(axes)
        is_small = most < 2**31 and self._reducer is Reducer.SUM
        dtype = DType.INT32 if is_small and not flat[0].dtype.is_float else flat[0].dtype
        self._copy = Buffer(f"{label(self._target.buffer.name)}_copy@private", dtype, Space.SHARED, prod(shape))

        comments = tuple(texts[at] for at in group.statements)

        def stage(place: TensorLayout) -> Stage:
            writes = (Write(place.at(at), al.cast(x, place.buffer.dtype), ok, self._reducer) for x, ok, *at in updates)
            return Stage(self.name, comments, Sweep(axes, inner, (), tuple(writes), fault))

        stages = [stage(self._target), stage(TensorLayout(self._copy, contiguous_strides(shape)))]
        pairs = stages[0].mergeable & stages[1].mergeable
        self.stage, self._private_stage = (with_padded_loads(each.merged(pairs)) for each in stages)

    @cached_property
    def knobs(self) -> list[Knob]:
        knobs = [knob for knob in knobs_of(self.stage, self.device) if knob.path not in [("split",), ("blocks",)]]
        counts = {0, 1, *(ceil_div(self.device.processors * 2**power, 4) for power in range(7))}
        fits = self._copy.nbytes <= self.device.shared_bytes and self._reducer is not Reducer.ANY
        knobs += [Knob(("split",), tuple(2**power for power in range(10)))] * bool(windows_of_writes(self.stage.root))
        return [*knobs, Knob(("blocks",), tuple(sorted(counts))), *([_PRIVATE] if fits else [])]

    def seeds(self) -> Sequence[Schedule]:
        """On the CPU one block goes first, because it needs no atomics, and they cost more than a few cores gain."""
        processors, room = self.device.processors, self.device.shared_bytes // self._copy.nbytes
        worthwhile = al.points(typical(self.stage).root.axes) // (_TERMS_WORTH_A_COPY * self._copy.size + 4096)
        counts = {min(processors * min(room, each), worthwhile) for each in ((2, 8) if self.device.is_gpu else (1,))}
        strategies: list[dict[Path, Setting]] = [
            {_PRIVATE.path: True, ("blocks",): count} for count in sorted(counts) if count > 1
        ]
        needs_atomics = self._reducer is not Reducer.ANY
        strategies = [*strategies * needs_atomics, {("blocks",): int(needs_atomics and not self.device.is_gpu)}]
        tilings = [each for seed in seeds_for(self.stage, self.device) for each in self._with_splits(seed)]
        return list(dict.fromkeys(self.repair(tiling | strategy) for strategy in strategies for tiling in tilings))

    def _with_splits(self, seed: Schedule) -> list[Schedule]:
        """The blocks that share a ragged range get about one of its tiles each, or as many as fill the device."""
        tiling = Tiling(self.stage, seed := seed | {("split",): 1})
        if not tiling.looped or not self.device.is_gpu:
            return [seed]
        window, filling = tiling.looped[0], ceil_div(8 * self.device.processors, tiling.blocks.hi)
        tiles = ceil_div(window.typical_length({}), tiling.tiles[window.axis].span)
        return [seed | {("split",): count} for count in {min(tiles, filling), min(tiles, 8 * filling)}]

    def repair(self, schedule: Schedule) -> Schedule:
        known = schedule.only(self.knobs)
        tiles = Tiling(self.stage, known).to_schedule([knob for knob in self.knobs if knob != _PRIVATE])
        return tiles | ({_PRIVATE.path: bool(known.get(_PRIVATE.path))} if _PRIVATE in self.knobs else {})

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        is_private = bool(schedule.get(_PRIVATE.path))
        tiling = Tiling(self._private_stage if is_private else self.stage, schedule)
        tiling.check(self.device)
        builder = KernelBuilder(simd=not self.device.is_gpu)
        builder.emit(*map(Comment, self.stage.comments))
        block, thread = launched_block(tiling), al.counter("thread@launch", tiling.threads)
        is_alone = not self.device.is_gpu and (is_private or block.extent == 1)
        identity = al.const(self._reducer.identity(self._copy.dtype), self._copy.dtype.computed_as)
        if is_private:
            builder.declare_shared(self._copy)
            with self._each_element(builder, thread) as element:
                builder.emit(Store(element, identity))
            builder.emit(Barrier())
        with each_own_tile(builder, tiling) as tile:
            _ScatterLowering(builder, tiling, al.add(thread), is_alone, self.device).lower(tile)
        if is_private:
            builder.emit(Barrier(), Comment("Pass on the elements that this block has touched."))
            with self._each_element(builder, thread) as element, builder.when(al.compare("ne", element, identity)):
                place = al.unflatten(element.offset, self._shape[::-1])[::-1]
                builder.emit(Atomic(self._target.at(place), al.cast(element, self._target.buffer.dtype), self._reducer))
        kernel = builder.finish(self.name, self.stage.comments, block, thread, tiling.resident_blocks)
        check_kernel(kernel, self.device)
        return [kernel]

    @contextmanager
    def _each_element(self, builder: KernelBuilder, thread: Var) -> Iterator[Load]:
        turn = builder.counter("turn", ceil_div(self._copy.size, thread.extent))
        slot = al.linear([(turn, thread.extent), (thread, 1)])
        with builder.loop(turn, unrolled=False), builder.when(al.compare("lt", slot, self._copy.size)):
            yield al.load(self._copy, slot)


class _ScatterLowering(TiledLowering):
    def __init__(
        self, builder: KernelBuilder, tiling: Tiling, thread: Expr, is_alone: bool, device: DeviceModel
    ) -> None:
        """`is_alone` says that no other thread writes to the same memory."""
        super().__init__(builder, tiling, thread)
        self._is_alone, self._device = is_alone, device

    def _store(self, write: Write, indices: Mapping[Var, Expr]) -> None:
        assert write.reducer
        kind = write.reducer, write.target.dtype, write.target.buffer.space
        has_wide_atomics = self._device.compute_capability >= _WIDE_ATOMICS
        may_widen = has_wide_atomics and kind == (Reducer.SUM, DType.FLOAT32, Space.GLOBAL)
        if write.reducer is Reducer.ANY:
            write, may_widen = write if self._device.is_gpu else replace(write, reducer=None), True
        elif self._is_alone:
            write = replace(write, value=al.op(write.reducer.value, write.target, write.value), reducer=None)
        root = self.tiling.stage.root

        def combine(is_new: Expr) -> None:
            masked = replace(write, condition=al.both(is_new, write.condition))
            register_tiles.store(self.builder, masked, self._counters(root.axes), may_widen)

        self._each_point_once(root, indices, combine)
