"""The tiled family's knobs, seeds and kernels for one stage."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen import algebra as al
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import Buffer, Expr, Space, Var
from tcjit.codegen.limits import check_kernel
from tcjit.codegen.loops import Builder, Comment, Kernel
from tcjit.codegen.ranking import default_schedule
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.codegen.stage import Stage, Sweep, label
from tcjit.codegen.tiled.lowering import TiledLowering, each_own_tile, launched_block, partial_result
from tcjit.codegen.tiled.padding import with_padded_loads
from tcjit.codegen.tiled.seeds import seeds_for
from tcjit.codegen.tiled.tiling import Tiling, knobs_of
from tcjit.forking import cached_property


class TiledFamily:
    def __init__(self, stage: Stage, device: DeviceModel, may_split: bool = True) -> None:
        self.stage, self.device, self.name = with_padded_loads(stage), device, stage.name
        self._may_split = may_split
        self._second_passes: dict[tuple[int, int], list[Kernel]] = {}

    @cached_property
    def knobs(self) -> list[Knob]:
        return [knob for knob in knobs_of(self.stage, self.device) if self._may_split or knob.path != ("split",)]

    def seeds(self) -> Sequence[Schedule]:
        return list(dict.fromkeys(map(self.repair, seeds_for(self.stage, self.device))))

    def repair(self, schedule: Schedule) -> Schedule:
        known = schedule.only(self.knobs)
        return Tiling(self.stage, known).to_schedule(self.knobs)

    def lower(self, schedule: Schedule) -> list[Kernel]:
        tiling = Tiling(self.stage, schedule)
        tiling.check(self.device)
        builder = Builder(simd=not self.device.is_gpu)
        builder.emit(*map(Comment, self.stage.comments))
        block, thread = launched_block(tiling), al.counter("thread@launch", tiling.threads)
        partials = self._partials(tiling.split) if tiling.split > 1 else None
        with each_own_tile(builder, tiling) as tile:
            self._lowering(builder, tiling, al.add(thread), schedule).lower(tile, partials)
        kernel = builder.finish(self.name, self.stage.comments, block, thread, tiling.resident_blocks)
        check_kernel(kernel, self.device)
        return [kernel, *self._second_pass(tiling.split, tiling.block_limit)] if partials else [kernel]

    def _lowering(self, builder: Builder, tiling: Tiling, thread: Expr, schedule: Schedule) -> TiledLowering:
        return TiledLowering(builder, tiling, thread)

    def _partials(self, split: int) -> dict[Var, Buffer]:
        root = self.stage.root
        return {
            each.result: Buffer(
                f"{self.name}.{label(each.result.name)}s{number or ''}",
                each.result.dtype,
                Space.GLOBAL,
                split * al.points(root.axes),
            )
            for number, each in enumerate(root.inner[0].reductions)
        }

    def _second_pass(self, split: int, block_limit: int) -> list[Kernel]:
        """Combines the parts of a split reduction, and only then applies what follows it."""
        if (split, block_limit) not in self._second_passes:
            root, part, partials = self.stage.root, al.counter("part@split", split), self._partials(split)
            reductions = tuple(
                replace(each, term=partial_result(partials[each.result], root, part))
                for each in root.inner[0].reductions
            )
            comments = (f"Combine the {split} parts of the reduction.",)
            stage = Stage(f"{self.name}.combine", comments, replace(root, inner=(Sweep((part,), (), reductions),)))
            family = TiledFamily(stage.merged(stage.mergeable), self.device, may_split=False)
            schedule = default_schedule(family) | {("blocks",): block_limit}
            self._second_passes[split, block_limit] = family.lower(schedule)
        return self._second_passes[split, block_limit]
