"""The tensor-core family for one contraction: its knobs, seeds and kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.split_reduction import Partial, SplitReduction, part_of
from tcjit.codegen.families.tensor.emit import block_shape as knob
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.matmul import MatmulLowering, Order
from tcjit.codegen.families.tensor.family import LONGEST_PART, TensorCoreFamily
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.packing import packed
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.ir.summation import LONGEST_PLAIN_SUM
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div, even_parts

_BAND, _PERSISTENT, _PACK = ("band",), ("persistent",), ("pack",)

# Rows, columns, warps along each, and blocks for a multiprocessor.
_WGMMA = [(128, 256, 8, 1, 1), (256, 128, 8, 1, 1), (128, 128, 8, 1, 1), (128, 128, 8, 1, 2), (128, 64, 8, 1, 2)]
_WGMMA += [(64, 128, 4, 1, 2), (64, 64, 4, 1, 3)]
_MMA = [(128, 256, 2, 4, 1), (128, 128, 2, 2, 2), (128, 64, 2, 2, 2), (64, 64, 2, 2, 3)]
_BLOCKS = {"wgmma": _WGMMA, "mma": _MMA, "small": [(32, 64, 2, 2, 2), (16, 64, 1, 4, 2), (32, 32, 2, 2, 4)]}


class MatmulFamily(TensorCoreFamily):
    def __init__(self, name: str, comments: Sequence[str], contraction: Contraction, device: DeviceModel) -> None:
        partials = {each.result: Partial(f"sums{at}") for at, each in enumerate(contraction.products)}
        sides = contraction.rows.extent, contraction.columns.extent, contraction.depth.extent
        super().__init__(SplitReduction(name, contraction.epilogue, partials), *sides, device)
        self.comments, self.contraction, self._packing = comments, contraction, packed(name, contraction)

    def _contraction(self, schedule: Schedule) -> Contraction:
        return self._packing[1] if self._packing and schedule.get(_PACK) else self.contraction

    @cached_property
    def knobs(self) -> list[Knob]:
        own, itemsize = self.contraction, self.contraction.dtype.itemsize
        operands = own.operands + (self._packing[1].operands if self._packing else [])
        too_deep = max(2 * own.depth.extent * itemsize, 33)
        depths = tuple(nbytes // itemsize for nbytes in (32, 64, 128, 256) if nbytes < too_deep)
        return [
            *self._common_knobs(depths, operands, Knob(knob.COLUMN_WARPS, (1, 2, 4))),
            Knob(_BAND, (1, 2, 4, 8, 16)),
            Knob(_PERSISTENT, (True, False)),
            *([Knob(_PACK, (False, True))] if self._packing else []),
        ]

    def seeds(self) -> Sequence[Schedule]:
        packs = (False, True) if self._packing else (False,)
        return list(dict.fromkeys(self.repair(seed | {_PACK: pack}) for seed in self._blocks() for pack in packs))

    def _blocks(self) -> Iterator[Schedule]:
        own, device = self.contraction, self.device
        for instruction, (rows, widest, *warps, resident) in self._fitting(_BLOCKS):
            columns = min(widest // 2 if len(own.products) > 1 and widest > 64 else widest, self._largest(knob.COLUMNS))
            lines = sum(rows if each.lines == own.rows else columns for each in own.operands)
            room = device.shared_bytes // resident - 2048
            depth_bytes = 128 if room >= 3 * 128 * lines else 64
            depth = min(depth_bytes // own.dtype.itemsize, self._largest(knob.DEPTH))
            tiles = ceil_div(own.rows.extent, rows) * ceil_div(own.columns.extent, columns) * own.batch.extent
            for parts in self._part_counts(tiles, resident):
                yield Schedule(
                    {
                        knob.ROWS: rows,
                        knob.COLUMNS: columns,
                        knob.DEPTH: depth,
                        knob.ROW_WARPS: warps[0],
                        knob.COLUMN_WARPS: warps[1] if columns % (16 * warps[1]) == 0 else 1,
                        knob.STAGES: min(max(room // (depth_bytes * lines), 2), 5),
                        knob.PARTS: parts,
                        knob.BLOCKS_PER_PROCESSOR: resident,
                        knob.INSTRUCTION: instruction,
                        _BAND: 8,
                    }
                )

    def repair(self, schedule: Schedule) -> Schedule:
        schedule = self._completed(schedule)
        own, shape = self._contraction(schedule), BlockShape.of(schedule)
        steps = ceil_div(own.depth.extent, shape.depth)
        parts = even_parts(steps, max(shape.parts, ceil_div(own.depth.extent, LONGEST_PART)))
        down, across = ceil_div(own.rows.extent, shape.rows), ceil_div(own.columns.extent, shape.columns)
        has_turns = down * across * parts * own.batch.extent > self.device.processors * shape.blocks_per_processor
        band = min(schedule.number(*_BAND), down) if across > 1 else 1
        return schedule | {knob.PARTS: parts, _BAND: band, _PERSISTENT: schedule[_PERSISTENT] or not has_turns}

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        own, shape = self._contraction(schedule), BlockShape.of(schedule)
        shape.check(own.dtype.itemsize, lag=shape.uses_wgmma)
        # Rounding the results to 16 bits, or the operands to tf32, loses more than the sums do.
        is_precise = own.dtype.is_half and not all(each.target.dtype.is_half for each in own.epilogue.writes)
        in_blocks = is_precise and own.depth.extent > LONGEST_PLAIN_SUM
        own, part = replace(own, epilogue=self._epilogue(shape.parts)), part_of(shape.parts)
        order = Order(schedule.number(*_BAND), bool(schedule[_PERSISTENT]))
        kernel = MatmulLowering(own, shape, order, part, in_blocks, self.device).lower(self.name, self.comments)
        return [*(self._packing_kernels if schedule.get(_PACK) else []), kernel, *self._second_pass(shape.parts)]

    @cached_property
    def _packing_kernels(self) -> list[DeviceKernel]:
        assert self._packing
        return [kernel for stage in self._packing[0] for kernel in default_kernels(stage, self.device)]
