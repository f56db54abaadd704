"""The tensor-core family for one contraction: its knobs, seeds and kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen import algebra as al
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import Var
from tcjit.codegen.integers import ceil_div, even_parts
from tcjit.codegen.loops import Kernel
from tcjit.codegen.rounding import LONGEST_PLAIN_SUM
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.codegen.stage import Sweep, Write
from tcjit.codegen.tensor import shape as knob
from tcjit.codegen.tensor.contraction import Contraction
from tcjit.codegen.tensor.matmul import MatmulLowering, Order
from tcjit.codegen.tensor.packing import packed
from tcjit.codegen.tensor.passes import Temporary, check_partials, combining_stage, plain_kernels
from tcjit.codegen.tensor.shape import LONGEST_PART, Shape, common_knobs, completed, sides_for
from tcjit.forking import cached_property
from tcjit.lang.program import Reducer

_BAND, _PERSISTENT, _PACK = ("band",), ("persistent",), ("pack",)

# Rows, columns, warps along each, and blocks for a multiprocessor.
_WGMMA_BLOCKS = [(128, 256, 8, 1, 1), (256, 128, 8, 1, 1), (128, 128, 8, 1, 1), (128, 128, 8, 1, 2), (128, 64, 8, 1, 2)]
_WGMMA_BLOCKS += [(64, 128, 4, 1, 2), (64, 64, 4, 1, 3)]
_MMA_BLOCKS = [(128, 256, 2, 4, 1), (128, 128, 2, 2, 2), (128, 64, 2, 2, 2), (64, 64, 2, 2, 3)]
_SMALL_BLOCKS = [(32, 64, 2, 2, 2), (16, 64, 1, 4, 2), (32, 32, 2, 2, 4)]


class MatmulFamily:
    def __init__(self, name: str, comments: Sequence[str], contraction: Contraction, device: DeviceModel) -> None:
        self.name, self.comments, self.contraction, self.device = name, comments, contraction, device
        self._packing = packed(name, contraction)
        self._second_passes: dict[int, list[Kernel]] = {}

    def _contraction(self, schedule: Schedule) -> Contraction:
        return self._packing[1] if self._packing and schedule.get(_PACK) else self.contraction

    @cached_property
    def knobs(self) -> list[Knob]:
        own, itemsize = self.contraction, self.contraction.dtype.itemsize
        operands = own.operands + (self._packing[1].operands if self._packing else [])
        depths = tuple(
            nbytes // itemsize for nbytes in (32, 64, 128, 256) if nbytes < max(2 * own.depth.extent * itemsize, 33)
        )
        return [
            Knob(knob.ROWS, sides_for(own.rows.extent)),
            Knob(knob.COLUMNS, sides_for(own.columns.extent, least=16)),
            Knob(knob.DEPTH, depths),
            Knob(knob.COLUMN_WARPS, (1, 2, 4)),
            *common_knobs(self.device, operands, own.depth.extent // 128),
            Knob(_BAND, (1, 2, 4, 8, 16)),
            Knob(_PERSISTENT, (True, False)),
            *[Knob(_PACK, (False, True))] * bool(self._packing),
        ]

    def seeds(self) -> Sequence[Schedule]:
        packs = (False, True) if self._packing else (False,)
        return list(dict.fromkeys(self.repair(seed | {_PACK: pack}) for seed in self._blocks() for pack in packs))

    def _blocks(self) -> Iterator[Schedule]:
        own, device = self.contraction, self.device
        largest = {each.path: int(each.choices[-1]) for each in self.knobs if each.is_number}
        is_hopper = knob.has_wgmma(device) and own.rows.extent > 32
        blocks = [("wgmma", each) for each in _WGMMA_BLOCKS] if is_hopper else [("mma", each) for each in _MMA_BLOCKS]
        for instruction, (rows, columns, *warps, resident) in (*blocks, *(("mma", each) for each in _SMALL_BLOCKS)):
            columns = min(columns // 2 if len(own.products) > 1 and columns > 64 else columns, largest[knob.COLUMNS])
            if rows > largest[knob.ROWS] and rows >= 2 * own.rows.extent:
                continue
            lines = sum(rows if each.lines == own.rows else columns for each in own.operands)
            room = device.shared_bytes // resident - 2048
            depth_bytes = 128 if room >= 3 * 128 * lines else 64
            depth = min(depth_bytes // own.dtype.itemsize, largest[knob.DEPTH])
            tiles = ceil_div(own.rows.extent, rows) * ceil_div(own.columns.extent, columns) * own.batch.extent
            filling = min(max(device.processors * resident // tiles, 1), largest[knob.PARTS])
            for parts in {1, filling}:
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
        schedule = completed(schedule, self.knobs)
        own, shape = self._contraction(schedule), Shape.of(schedule)
        steps = ceil_div(own.depth.extent, shape.depth)
        parts = even_parts(steps, max(shape.parts, ceil_div(own.depth.extent, LONGEST_PART)))
        down, across = ceil_div(own.rows.extent, shape.rows), ceil_div(own.columns.extent, shape.columns)
        has_turns = down * across * parts * own.batch.extent > self.device.processors * shape.blocks_per_processor
        band = min(schedule.number(*_BAND), down) if across > 1 else 1
        return schedule | {knob.PARTS: parts, _BAND: band, _PERSISTENT: schedule[_PERSISTENT] or not has_turns}

    def lower(self, schedule: Schedule) -> list[Kernel]:
        own, shape = self._contraction(schedule), Shape.of(schedule)
        shape.check(own.dtype.itemsize, lag=shape.uses_wgmma)
        part = al.counter("part@split", shape.parts)
        # Rounding the results to 16 bits, or the operands to tf32, loses more than the sums do.
        is_precise = own.dtype.is_half and not all(each.target.dtype.is_half for each in own.epilogue.writes)
        in_blocks = is_precise and own.depth.extent > LONGEST_PLAIN_SUM
        if shape.parts > 1:
            partials = self._partials(part)
            check_partials(partials.values(), own.depth.extent)
            writes = tuple(Write(each.element, result) for result, each in partials.items())
            own = replace(own, epilogue=Sweep(own.epilogue.axes, writes=writes))
        order = Order(schedule.number(*_BAND), bool(schedule[_PERSISTENT]))
        kernel = MatmulLowering(own, shape, order, part, in_blocks, self.device).lower(self.name, self.comments)
        return [*(self._packing_kernels if schedule.get(_PACK) else []), kernel, *self._second_pass(part)]

    @cached_property
    def _packing_kernels(self) -> list[Kernel]:
        assert self._packing
        return [kernel for stage in self._packing[0] for kernel in plain_kernels(stage, self.device)]

    def _partials(self, part: Var) -> dict[Var, Temporary]:
        axes = (part, *self.contraction.epilogue.axes)
        products = enumerate(self.contraction.products)
        return {each.result: Temporary.over(f"{self.name}.sums{at}", each.result.dtype, axes) for at, each in products}

    def _second_pass(self, part: Var) -> list[Kernel]:
        if part.extent > 1 and part.extent not in self._second_passes:
            totals = {
                result: al.reduction(Reducer.SUM, [part], each.element) for result, each in self._partials(part).items()
            }
            stage = combining_stage(self.name, part.extent, self.contraction.epilogue, totals)
            self._second_passes[part.extent] = plain_kernels(stage, self.device)
        return self._second_passes.get(part.extent, [])
