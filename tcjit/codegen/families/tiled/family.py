"""The tiled family's knobs, seeds and kernels for one stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tcjit.codegen.cost.limits import check_kernel
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.defaults import default_schedule
from tcjit.codegen.families.split_reduction import SplitReduction
from tcjit.codegen.families.tiled.lowering import TiledLowering, each_own_tile, launched_block
from tcjit.codegen.families.tiled.padding import with_padded_loads
from tcjit.codegen.families.tiled.seeds.gpu import seeds_for
from tcjit.codegen.families.tiled.tiling import Tiling, knobs_of
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.ir.statements import Comment, DeviceKernel, If, KernelBuilder, Traffic
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.support.forking import cached_property


class TiledFamily:
    """Any stage, as tiles of threads and registers."""

    def __init__(self, stage: Stage, device: DeviceModel, may_split: bool = True) -> None:
        self.stage, self.device, self.name = with_padded_loads(stage), device, stage.name
        self._may_split = may_split

    @cached_property
    def knobs(self) -> list[Knob]:
        return [knob for knob in knobs_of(self.stage, self.device) if self._may_split or knob.path != ("split",)]

    def seeds(self) -> Sequence[Schedule]:
        return self._seeds

    @cached_property
    def _seeds(self) -> list[Schedule]:
        return list(dict.fromkeys(map(self.repair, seeds_for(self.stage, self.device))))

    def repair(self, schedule: Schedule) -> Schedule:
        known = schedule.only(self.knobs)
        return Tiling(self.stage, known).to_schedule(self.knobs)

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        tiling = Tiling(self.stage, schedule)
        tiling.check(self.device)
        builder = KernelBuilder(simd=not self.device.is_gpu)
        builder.emit(*map(Comment, self.stage.comments))
        block, thread = launched_block(tiling), al.counter("thread@launch", tiling.threads)
        partials = self._split.first_pass(tiling.split) if tiling.split > 1 else None
        with each_own_tile(builder, tiling) as tile:
            self._lowering(builder, tiling, al.add(thread), schedule).lower(tile, partials)
        kernel = builder.finish(self.name, self.stage.comments, block, thread, tiling.resident_blocks)
        check_kernel(kernel, self.device)
        if not partials:
            return [kernel]
        return [kernel, *default_kernels(self._split.second_pass(tiling.split), self.device, False, tiling.block_limit)]

    @cached_property
    def _split(self) -> SplitReduction:
        return SplitReduction.of(self.name, self.stage)

    def _lowering(self, builder: KernelBuilder, tiling: Tiling, thread: Expr, schedule: Schedule) -> TiledLowering:
        return TiledLowering(builder, tiling, thread, may_shift=True)


@lru_cache(maxsize=256)  # many schedules of a family have the same second pass
def default_kernels(stage: Stage, device: DeviceModel, may_split: bool = True, blocks: int = 0) -> list[DeviceKernel]:
    """A small stage that goes with another kernel, at its default schedule and on at most so many `blocks`."""
    family = TiledFamily(stage.merged(stage.mergeable), device, may_split)
    if stage.is_needed is al.TRUE:
        return family.lower(default_schedule(family) | {("blocks",): blocks})
    kernels = family.lower(default_schedule(family) | {("blocks",): 2 * device.processors})  # few have to start
    test = al.expected(stage.is_needed, False)
    return [replace(each, body=(If(test, each.body),), traffic=Traffic()) for each in kernels]
