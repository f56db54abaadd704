"""The loop family's knobs and seeds: one kernel for all the steps, in order or as a parallel scan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from tcjit.codegen.cost.limits import check_kernel
from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.loop.composition import composition_of
from tcjit.codegen.families.loop.look_back import LookBackLowering
from tcjit.codegen.families.loop.lowering import LoopLowering
from tcjit.codegen.families.loop.nest import LoopNest, loops_in
from tcjit.codegen.families.loop.placement import BlockShape
from tcjit.codegen.families.loop.scan import ScanLowering
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div, next_power_of_two

# Each knob's field of the block's shape.
_FIELDS = {
    "row_threads": "row_threads",
    "step_threads": "step_threads",
    "groups": "groups",
    "rows_per_group": "width",
    "unroll": "unroll",
    "runs": "runs",
    "held_registers": "held",
    "split": "split",
    "look_back": "looks_back",
}
_MAX_SPLIT, _MAX_UNROLL, _MAX_RUNS = 2048, 64, 8
_MIN_STEPS_IN_A_PART = 64


def _powers(most: int) -> tuple[int, ...]:
    return tuple(1 << power for power in range(max(most, 1).bit_length()))


class LoopFamily:
    def __init__(self, nest: LoopNest, device: DeviceModel) -> None:
        self.nest, self.device, self.name = nest, device, nest.name
        self.composition = composition_of(nest)
        self._rows = al.points(nest.rows)
        self._steps = max(each.repetition.trips for each in loops_in(nest.items) if each.is_innermost)
        axes = (axis for each in nest.updates for axis in (*each.axes[-1:], *(x.axes[-1] for x in each.sweeps)))
        self._widest = max((axis.extent for axis in axes), default=1)

    @cached_property
    def knobs(self) -> list[Knob]:
        is_gpu, scans = self.device.is_gpu, self.composition is not None
        # With a split, one block would store a tensor's last value while another still fetches its first.
        may_split = scans and not any(
            name.removesuffix(".after") in self.nest.reread for name in self.nest.written if name.endswith(".after")
        )
        may_wait = is_gpu and self.device.compute_capability >= (7, 0)
        choices = {
            "row_threads": _powers(min(2 * self._widest - 1, 1024) if is_gpu else 1),
            "step_threads": _powers(min(self._steps, 1024) if is_gpu and scans else 1),
            "groups": _powers(min(max(2 * self._rows - 1, WARP), 1024) if is_gpu else 1),
            "rows_per_group": tuple(filter(self._may_take, _powers(8 if is_gpu else 64))),
            "unroll": _powers(min(self._steps, _MAX_UNROLL) if is_gpu else 1),
            "runs": _powers(min(self._steps // 2, _MAX_RUNS) if is_gpu and scans else 1),
            "held_registers": (0, 16, 32, 64, 96, 128) if is_gpu and self._widest > 1 else (0,),
            "split": _powers(min(self._steps // 2, _MAX_SPLIT) if may_split else 1),
            "look_back": (False, True) if may_split and may_wait and self._steps > WARP else (),
        }
        return [Knob((name,), each) for name, each in choices.items() if len(each) > 1]

    def _may_take(self, rows: int) -> bool:
        """A CPU's last block may repeat rows, unless it would find them updated."""
        length = al.length(self.nest.rows[-1]) if self.nest.rows else al.const(1)
        return length.multiple % rows == 0 or (rows <= length.lo and not self.device.is_gpu and not self.nest.reread)

    def _shape(self, schedule: Schedule) -> BlockShape:
        values: dict[str, Any] = {}
        for knob in self.knobs:
            wanted = schedule.number(*knob.path, default=int(knob.choices[0]))
            is_free = knob.path[0] in ("split", "held_registers")
            fitting = [each for each in knob.choices if int(each) <= wanted]
            values[_FIELDS[knob.path[0]]] = min(wanted, int(knob.choices[-1])) if is_free else fitting[-1]
        shape = BlockShape(**values)
        if shape.step_threads == 1:
            shape = replace(shape, runs=1, looks_back=False)
        if shape.looks_back:
            shape = replace(shape, step_threads=max(shape.step_threads, WARP), split=1)
        if shape.step_threads > 1 or shape.split > 1:
            shape = replace(shape, row_threads=1, width=1)
        least = WARP // gcd(WARP, shape.group_threads) if shape.group_threads > 1 else 1  # shuffles need whole warps
        return replace(shape, groups=min(max(shape.groups, least), self.device.most_threads // shape.group_threads))

    def _schedule(self, shape: BlockShape) -> Schedule:
        return Schedule({knob.path: getattr(shape, _FIELDS[knob.path[0]]) for knob in self.knobs})

    def repair(self, schedule: Schedule) -> Schedule:
        return self._schedule(self._shape(schedule))

    def seeds(self) -> Sequence[Schedule]:
        shapes = [*self._in_order(), *self._scans(), BlockShape()]
        return list(dict.fromkeys(self.repair(self._schedule(each)) for each in shapes))

    def _in_order(self) -> Iterator[BlockShape]:
        if not self.device.is_gpu:
            yield from (BlockShape(width=width) for width in (4, 8, 16, 32, 64))
            return
        whole = min(next_power_of_two(self._widest), 1024)
        for threads in dict.fromkeys([whole, max(whole // 4, 1), *[1] * (whole <= 32)]):
            tilings = [(1, 4), (1, 8), (1, 16), (1, 32), (4, 4), (2, 16)] if whole == 1 else [(1, 1), (1, 8), (2, 4)]
            for width, unroll in tilings:
                spread = max(self._rows // width // self.device.processors, 1)  # so that each processor has a block
                groups = min(max(128 // threads, 1), max(spread, WARP // threads))
                yield BlockShape(threads, 1, groups, width, unroll, 64)

    def _scans(self) -> Iterator[BlockShape]:
        """Only where the rows alone leave the device idle, or steps are what lies side by side in memory."""
        if not self.composition or self._steps < WARP:
            return
        device = self.device
        plain = [(WARP, 4), (WARP, 8), (256, 4), (256, 8), (512, 8), (1, 8)] if device.is_gpu else [(1, 1)]
        staged = [BlockShape(1, threads, unroll=8, runs=runs) for threads, runs in ((128, 4), (256, 2), (256, 4))]
        shapes = [BlockShape(1, threads, unroll=unroll) for threads, unroll in plain]
        for shape in shapes + [each for each in staged if device.is_gpu and each.tile <= self._steps]:
            threads = shape.step_threads
            shape = replace(shape, groups=max(128 // threads, 1) if self._rows * threads >= 128 else self._rows)
            wanted = device.processors * max(device.threads_per_processor // 2, 1) // (self._rows * threads)
            split = min(wanted, ceil_div(self._steps, max(shape.tile, _MIN_STEPS_IN_A_PART)))
            yield shape
            if split > 1:
                yield replace(shape, looks_back=True) if shape.runs > 1 else replace(shape, split=split)
            if split > 1 and (threads, shape.unroll, shape.runs) == (256, 8, 1):
                yield replace(shape, unroll=2 * shape.unroll, looks_back=True)

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        shape = self._shape(schedule)
        arguments = self.nest, shape, self.device
        if not self.composition or shape.step_threads == shape.split == 1:
            kernels = [LoopLowering(*arguments).kernel()]
        elif shape.looks_back:
            lowering = LookBackLowering(*arguments, self.composition)
            kernels = [*lowering.clearing_kernels(), lowering.kernel()]
        else:
            first = [ScanLowering(*arguments, self.composition).summarising_kernel()] if shape.split > 1 else []
            kernels = [*first, ScanLowering(*arguments, self.composition).kernel()]
        for kernel in kernels:
            check_kernel(kernel, self.device)
        return kernels
