"""The tensor-core family for a chain, as in FlashAttention: its knobs, seeds and kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.split_reduction import Partial, SplitReduction, part_of
from tcjit.codegen.families.tensor.emit import block_shape as knob
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.chain import LAG, ChainLowering
from tcjit.codegen.families.tensor.family import LONGEST_PART, TensorCoreFamily
from tcjit.codegen.families.tensor.match.chain import Chain
from tcjit.codegen.families.tensor.match.masks import mask_of
from tcjit.codegen.families.tensor.match.operands import global_loads
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.ir.summation import BLOCK_TERMS
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div, even_parts, round_up

_SKIP = ("skip_masked",)
_LARGE_MATRIX = 1 << 20

# Rows, columns, warps, and blocks for a multiprocessor.
_WGMMA = [(128, 128, 8, 1), (128, 96, 8, 2), (128, 64, 8, 2), (128, 64, 8, 1), (64, 128, 4, 2), (64, 64, 4, 3)]
_WGMMA += [(128, 256, 8, 1)]
_SMALL = [(64, 32, 4, 1), (32, 64, 2, 2), (16, 64, 1, 2), (16, 16, 1, 1)]
_BLOCKS = {"wgmma": _WGMMA, "mma": [(128, 64, 4, 2), (128, 64, 8, 1), (64, 64, 4, 2)], "small": _SMALL}


class ChainFamily(TensorCoreFamily):
    def __init__(self, name: str, comments: Sequence[str], chain: Chain, device: DeviceModel) -> None:
        partials = {result: _partial(chain, result, f"parts{at}") for at, result in enumerate(chain.terms)}
        rows, columns = chain.rows.extent, chain.columns.extent
        super().__init__(SplitReduction(name, chain.epilogue, partials), rows, columns, columns, device)
        self.comments, self.chain = comments, chain
        self._itemsize = chain.dtype.itemsize
        self._mask = mask_of(name, chain)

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
        return (*shorter, whole) if whole <= knob.LONGEST_SIDE else tuple(shorter)

    @cached_property
    def knobs(self) -> list[Knob]:
        skipping = [Knob(_SKIP, (True, False))] if self._mask else []
        return self._common_knobs(self._depths, self.chain.operands) + skipping

    def seeds(self) -> Sequence[Schedule]:
        skips = (True, False) if self._mask else (False,)
        return list(dict.fromkeys(self.repair(seed | {_SKIP: skip}) for seed in self._blocks() for skip in skips))

    def _blocks(self) -> Iterator[Schedule]:
        stays = self._depths[-1] >= self.chain.depth.extent
        for instruction, (rows, columns, warps, resident) in self._fitting(_BLOCKS):
            for parts in self._part_counts(ceil_div(self._rows, rows) * self.chain.batch.extent, resident):
                yield Schedule(
                    {
                        knob.ROWS: rows,
                        knob.COLUMNS: min(columns, self._largest(knob.COLUMNS)),
                        knob.DEPTH: self._depths[-1] if stays else 128 // self._itemsize,
                        knob.ROW_WARPS: warps,
                        knob.STAGES: 3 if stays or resident > 1 else 4,
                        knob.PARTS: parts,
                        knob.BLOCKS_PER_PROCESSOR: resident,
                        knob.INSTRUCTION: instruction,
                    }
                )

    def repair(self, schedule: Schedule) -> Schedule:
        schedule = self._completed(schedule)
        shape, columns = BlockShape.of(schedule), self.chain.columns.extent
        parts = max(shape.parts, ceil_div(columns, LONGEST_PART) if self.chain.seconds else 1)
        turns = ceil_div(columns, shape.columns)
        if any(each.drifts for each in self.chain.reductions):
            parts = max(parts, ceil_div(turns, 2 * BLOCK_TERMS))
        return schedule | {knob.PARTS: even_parts(turns, parts)}

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        chain, shape = self.chain, BlockShape.of(schedule)
        shape.check(self._itemsize, LAG)
        chain, part = replace(chain, epilogue=self._epilogue(shape.parts)), part_of(shape.parts)
        mask = self._mask if schedule.get(_SKIP) else None
        kernel = ChainLowering(chain, shape, part, mask, self.device).lower(self.name, self.comments)
        return [*(self._mask_check if mask else []), kernel, *self._second_pass(shape.parts)]

    @cached_property
    def _mask_check(self) -> list[DeviceKernel]:
        stage = self._mask and self._mask.check()
        return default_kernels(stage, self.device) if stage else []


def _partial(chain: Chain, result: Var, name: str) -> Partial:
    """Each part's weighted sums are relative to its own maximum."""
    weight, reducers = chain.weight_of(result), {each.result: each.reducer for each in chain.reductions}

    def scale(stored: Mapping[Var, Load], part: Var) -> Expr:
        assert weight
        own, other = stored[weight.top.result], al.counter("other@split", part.extent)
        top = al.reduction(Reducer.MAX, [other], al.substitute(own, {part: other}))
        is_empty = al.compare("eq", own, al.const(-math.inf, DType.FLOAT32))
        return al.select(is_empty, al.const(0, DType.FLOAT32), weight.ratio(own, top))

    constant_along = chain.outputs.axes if result in reducers else ()
    return Partial(name, reducers.get(result, Reducer.SUM), constant_along, scale if weight else None)
