"""The tensor-core family for a chain: its knobs, seeds and kernels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen import algebra as al
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import Expr, Var
from tcjit.codegen.integers import ceil_div, even_parts, round_up
from tcjit.codegen.loops import Kernel
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.codegen.stage import Sweep, Write
from tcjit.codegen.summation import BLOCK_TERMS
from tcjit.codegen.tensor import shape as knob
from tcjit.codegen.tensor.chain import Chain
from tcjit.codegen.tensor.masks import mask_of
from tcjit.codegen.tensor.operands import global_loads
from tcjit.codegen.tensor.passes import Temporary, check_partials, combining_stage, plain_kernels
from tcjit.codegen.tensor.shape import LONGEST_PART, Shape, common_knobs, completed, sides_for
from tcjit.codegen.tensor.streaming import LAG, ChainLowering
from tcjit.forking import cached_property
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer

_SKIP = ("skip_masked",)
_LARGE_MATRIX = 1 << 20

# Rows, columns, warps, and blocks for a multiprocessor.
_WGMMA_BLOCKS = [
    (128, 128, 8, 1),
    (128, 96, 8, 2),
    (128, 64, 8, 2),
    (128, 64, 8, 1),
    (64, 128, 4, 2),
    (64, 64, 4, 3),
    (128, 256, 8, 1),
]
_MMA_BLOCKS = [(128, 64, 4, 2), (128, 64, 8, 1), (64, 64, 4, 2)]
_SMALL_BLOCKS = [(64, 32, 4, 1), (32, 64, 2, 2), (16, 64, 1, 2), (16, 16, 1, 1)]


class ChainFamily:
    def __init__(self, name: str, comments: Sequence[str], chain: Chain, device: DeviceModel) -> None:
        self.name, self.comments, self.chain, self.device = name, comments, chain, device
        self._itemsize = chain.products[0].left.dtype.itemsize
        self._mask = mask_of(name, chain)
        self._second_passes: dict[int, list[Kernel]] = {}

    @property
    def is_decisive(self) -> bool:
        """Whether the matrix that it never stores is large, and larger than all that it reads and writes."""
        chain = self.chain
        loads = [*global_loads(each.value for each in chain.operands), *(each.target for each in chain.epilogue.writes)]
        points = chain.batch.extent * chain.rows.extent * chain.columns.extent
        return points > max(sum(buffer.size for buffer in {each.buffer for each in loads}), _LARGE_MATRIX)

    @cached_property
    def _depths(self) -> tuple[int, ...]:
        """The last covers the whole depth, if a block can."""
        whole = round_up(self.chain.depth.extent, knob.STEP_BYTES // self._itemsize)
        shorter = (nbytes // self._itemsize for nbytes in (32, 64, 128, 256) if nbytes // self._itemsize < whole)
        return (*shorter, *[whole] * (whole <= knob.LONGEST_SIDE))

    @cached_property
    def knobs(self) -> list[Knob]:
        chain = self.chain
        return [
            Knob(knob.ROWS, sides_for(chain.rows.extent)),
            Knob(knob.COLUMNS, sides_for(chain.columns.extent, least=16)),
            Knob(knob.DEPTH, self._depths),
            *common_knobs(self.device, chain.operands, chain.columns.extent // 128),
            *[Knob(_SKIP, (True, False))] * bool(self._mask),
        ]

    def seeds(self) -> Sequence[Schedule]:
        skips = (True, False) if self._mask else (False,)
        return list(dict.fromkeys(self.repair(seed | {_SKIP: skip}) for seed in self._blocks() for skip in skips))

    def _blocks(self) -> Iterator[Schedule]:
        chain, device = self.chain, self.device
        largest = {each.path: int(each.choices[-1]) for each in self.knobs if each.is_number}
        is_hopper = knob.has_wgmma(device) and chain.rows.extent > 32
        blocks = [("wgmma", each) for each in _WGMMA_BLOCKS] if is_hopper else [("mma", each) for each in _MMA_BLOCKS]
        stays = self._depths[-1] >= chain.depth.extent
        for instruction, (rows, columns, warps, resident) in (*blocks, *(("mma", each) for each in _SMALL_BLOCKS)):
            if rows > largest[knob.ROWS] and rows >= 2 * chain.rows.extent:
                continue
            filling = device.processors * resident // (ceil_div(chain.rows.extent, rows) * chain.batch.extent)
            for parts in {1, min(max(filling, 1), largest[knob.PARTS])}:
                yield Schedule(
                    {
                        knob.ROWS: rows,
                        knob.COLUMNS: min(columns, largest[knob.COLUMNS]),
                        knob.DEPTH: self._depths[-1] if stays else 128 // self._itemsize,
                        knob.ROW_WARPS: warps,
                        knob.STAGES: 3 if stays or resident > 1 else 4,
                        knob.PARTS: parts,
                        knob.BLOCKS_PER_PROCESSOR: resident,
                        knob.INSTRUCTION: instruction,
                    }
                )

    def repair(self, schedule: Schedule) -> Schedule:
        schedule = completed(schedule, self.knobs)
        shape, columns = Shape.of(schedule), self.chain.columns.extent
        parts = max(shape.parts, ceil_div(columns, LONGEST_PART) if self.chain.seconds else 1)
        turns = ceil_div(columns, shape.columns)
        if any(each.drifts for each in self.chain.reductions):
            parts = max(parts, ceil_div(turns, 2 * BLOCK_TERMS))
        return schedule | {knob.PARTS: even_parts(turns, parts)}

    def lower(self, schedule: Schedule) -> list[Kernel]:
        chain, shape = self.chain, Shape.of(schedule)
        shape.check(self._itemsize, LAG)
        part = al.counter("part@split", shape.parts)
        if shape.parts > 1:
            partials = self._partials(part)
            check_partials(partials.values(), chain.columns.extent)
            first = al.both(*(al.compare("eq", axis, 0) for axis in chain.outputs.axes))
            wide = {each.result for each in chain.seconds}
            writes = (
                Write(each.element, result, al.TRUE if result in wide else first) for result, each in partials.items()
            )
            chain = replace(chain, epilogue=Sweep(chain.epilogue.axes, writes=tuple(writes)))
        mask = self._mask if schedule.get(_SKIP) else None
        kernel = ChainLowering(chain, shape, part, mask, self.device).lower(self.name, self.comments)
        return [*(self._mask_check if mask else []), kernel, *self._second_pass(part)]

    @cached_property
    def _mask_check(self) -> list[Kernel]:
        stage = self._mask and self._mask.check()
        return plain_kernels(stage, self.device) if stage else []

    def _partials(self, part: Var) -> dict[Var, Temporary]:
        chain = self.chain
        wide = {each.result for each in chain.seconds}
        rows = [axis for axis in chain.epilogue.axes if axis not in chain.outputs.axes]
        return {
            result: Temporary.over(
                f"{self.name}.parts{at}", result.dtype, (part, *(chain.epilogue.axes if result in wide else rows))
            )
            for at, result in enumerate(chain.terms)
        }

    def _second_pass(self, part: Var) -> list[Kernel]:
        if part.extent > 1 and part.extent not in self._second_passes:
            stage = combining_stage(self.name, part.extent, self.chain.epilogue, self._totals(part))
            self._second_passes[part.extent] = plain_kernels(stage, self.device)
        return self._second_passes.get(part.extent, [])

    def _totals(self, part: Var) -> dict[Var, Expr]:
        """Each part's sums are relative to its own maximum."""
        chain, partials = self.chain, self._partials(part)
        reducers = {each.result: each.reducer for each in chain.reductions}
        other = al.counter("other@split", part.extent)
        totals = {}
        for result, partial in partials.items():
            term: Expr = partial.element
            if weight := chain.weight_of(result):
                own = partials[weight.top.result].element
                top = al.reduction(Reducer.MAX, [other], al.substitute(own, {part: other}))
                is_empty = al.compare("eq", own, al.const(-math.inf, DType.FLOAT32))
                term = al.op("mul", term, al.select(is_empty, al.const(0, DType.FLOAT32), weight.ratio(own, top)))
            totals[result] = al.reduction(reducers.get(result, Reducer.SUM), [part], term)
        return totals
