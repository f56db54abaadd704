"""The tensor-core family for a chain, as in FlashAttention: its knobs, seeds and kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.split_reduction import Partial, SplitReduction, part_of
from tcjit.codegen.families.tensor.emit import block_shape as knob
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.chain import LAG, ChainLowering
from tcjit.codegen.families.tensor.emit.chain_tiles import ChainTiles
from tcjit.codegen.families.tensor.emit.specialised_chain import SpecialisedChain
from tcjit.codegen.families.tensor.emit.split import DEEPEST_STEP
from tcjit.codegen.families.tensor.family import LONGEST_PART, TensorCoreFamily
from tcjit.codegen.families.tensor.layout import PACK, Layout
from tcjit.codegen.families.tensor.match.chain import Chain
from tcjit.codegen.families.tensor.match.formats import instruction_depth
from tcjit.codegen.families.tensor.match.masks import mask_of
from tcjit.codegen.families.tensor.match.operands import axes_in, global_loads
from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.statements import DeviceKernel, KernelBuilder
from tcjit.codegen.ir.summation import BLOCK_TERMS
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.errors import ScheduleError
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div, even_parts, round_up

_SKIP = ("skip_masked",)
_LARGE_MATRIX = 1 << 20
_UNEVEN_BLOCKS = 32  # for each multiprocessor
_BARRIER_BYTES = 256
_DEEPEST = 768  # beyond which the left tile and two right ones do not fit in shared memory

# Rows, columns, warps, and blocks for a multiprocessor.
_WGMMA = [(128, 128, 8, 1), (128, 96, 8, 2), (128, 64, 8, 2), (128, 64, 8, 1), (64, 128, 4, 2), (64, 64, 4, 3)]
_WGMMA += [(128, 256, 8, 1)]
_CROWDED = {"wgmma": [(128, 32, 8, 1), (64, 64, 4, 1), (64, 32, 4, 2)], "mma": [(64, 32, 4, 2), (64, 32, 4, 1)]}
_SMALL = [(64, 32, 4, 1), (32, 64, 2, 2), (16, 64, 1, 2), (16, 16, 1, 1)]
_BLOCKS = {"wgmma": _WGMMA, "mma": [(128, 64, 4, 2), (128, 64, 8, 1), (64, 64, 4, 2)], "small": _SMALL}
# The pieces of split operands leave less room.
_SPLIT_WGMMA = [(128, 128, 8, 1), (128, 64, 8, 2), (128, 64, 8, 1), (128, 32, 8, 1), (64, 64, 4, 2), (64, 32, 4, 2)]
_SPLIT_WGMMA += [(64, 64, 4, 1), (64, 32, 4, 1), (128, 16, 8, 1)]
_SPLIT_MMA = [(128, 64, 8, 1), (128, 32, 8, 1), (64, 64, 4, 2), (64, 32, 4, 2)]
_SPLIT_BLOCKS = {"wgmma": _SPLIT_WGMMA, "mma": _SPLIT_MMA, "small": _SMALL}
_SPECIALISED = [(128, 128, 8, 1), (128, 64, 8, 1), (192, 128, 12, 1)]
_WIDE = [(64, 64, 4, 1), (64, 32, 4, 1)]  # two warp groups share each row's outputs


class ChainFamily(TensorCoreFamily[Chain]):
    def __init__(self, name: str, comments: Sequence[str], chain: Chain, device: DeviceModel) -> None:
        partials = {result: _partial(chain, result, f"parts{at}") for at, result in enumerate(chain.terms)}
        split = SplitReduction(name, chain.epilogue, partials, chain.epilogue.axes)
        super().__init__(split, comments, chain, chain.columns.extent, device)
        self._mask = mask_of(name, chain)
        self.skips = bool(self._mask and self._mask.skips)

    @property
    def saves_memory(self) -> bool:
        """Whether the matrix that it never stores is large, and larger than all that it reads and writes."""
        chain = self.contraction
        loads = [*global_loads(each.value for each in chain.operands), *(each.target for each in chain.epilogue.writes)]
        multiplied = axes_in(side.value for each in chain.products for side in (each.left, each.right))
        repeats = axes_in(chain.terms.values()) - multiplied
        points = al.points(set(chain.batch.axes) - repeats) * chain.rows.extent * chain.columns.extent
        return points > max(sum(buffer.size for buffer in {each.buffer for each in loads}), _LARGE_MATRIX)

    @cached_property
    def _layouts(self) -> list[Layout]:
        return list(dict.fromkeys([self._laid_out(Layout(packs=True)).layout, Layout()]))

    @cached_property
    def _depths(self) -> tuple[int, ...]:
        """The last covers the whole depth, if a block can."""
        deep, is_split = instruction_depth(self.contraction.dtype), self.contraction.is_split
        whole = round_up(max(self._laid_out(each).contraction.depth.extent for each in self._layouts), deep)
        shorter = (each for each in (deep, 2 * deep, 4 * deep, 8 * deep) if each < whole)
        shorter = (each for each in shorter if not is_split or each <= DEEPEST_STEP)
        deepest = 2 * DEEPEST_STEP if is_split else _DEEPEST if self._is_wide else knob.LONGEST_SIDE
        return (*shorter, whole) if whole <= deepest else tuple(shorter)

    @property
    def _is_wide(self) -> bool:
        return self.contraction.outputs.extent > knob.LONGEST_SIDE

    @cached_property
    def knobs(self) -> list[Knob]:
        return [
            *self._common_knobs(self._depths, *[Knob(knob.COLUMN_WARPS, (2,))] * self._is_wide),
            *(Knob(path, (False, True)) for path in (knob.OVERLAP, knob.PERSISTENT) if knob.has_wgmma(self.device)),
            *[Knob(_SKIP, (True, False))] * self.skips,
            *[Knob(PACK, (False, True))] * (len(self._layouts) > 1),
        ]

    @cached_property
    def _seeds(self) -> list[Schedule]:
        # With few rows, the check that skipping takes may cost more than it saves.
        skipping, is_short = (True, False) if self.skips else (False,), self.contraction.rows.extent <= 512
        choices = [*product(self._specialised_blocks(), self._layouts[:1], skipping[: 1 + is_short])]
        choices += product([] if self._is_wide else self._blocks(), self._layouts, skipping)
        return list(
            dict.fromkeys(self.repair(seed | layout.settings | {_SKIP: skip}) for seed, layout, skip in choices)
        )

    def _blocks(self) -> Iterator[Schedule]:
        chain = self.contraction
        whole, chunk = self._depths[-1], (2 if chain.is_split else 4) * instruction_depth(chain.dtype)
        depths = [whole] if whole >= chain.depth.extent else []
        depths += [chunk] if not depths or whole > 2 * chunk else []  # a long one leaves room only for small blocks
        blocks = _SPLIT_BLOCKS if chain.has_pieces else _BLOCKS
        if len(chain.products) > 1:  # as in a gradient
            blocks = {name: [*own, *_CROWDED.get(name, ())] for name, own in blocks.items()}
        for (instruction, block), depth in product(self._fitting(blocks, chain), depths):
            yield from self._sized(instruction, block, depth)

    def _sized(self, instruction: str, block: tuple[int, ...], depth: int) -> Iterator[Schedule]:
        chain, (rows, columns, warps, resident) = self.contraction, block
        tiles = ceil_div(chain.rows.extent, rows) * chain.batch.extent
        is_uneven = bool(self._mask and self._mask.used < 1)  # then it takes many more blocks to keep the device full
        for parts in self._part_counts(tiles, resident) | self._part_counts(tiles, _UNEVEN_BLOCKS * is_uneven):
            yield Schedule(
                {
                    knob.ROWS: rows,
                    knob.COLUMNS: min(columns, self._largest(knob.COLUMNS)),
                    knob.DEPTH: depth,
                    knob.ROW_WARPS: warps,
                    knob.STAGES: 3 if depth >= chain.depth.extent or resident > 1 or chain.has_pieces else 4,
                    knob.PARTS: parts,
                    knob.BLOCKS_PER_PROCESSOR: resident,
                    knob.INSTRUCTION: instruction,
                }
            )

    def _specialised_blocks(self) -> Iterator[Schedule]:
        chain, whole = self.contraction, self._depths[-1]
        if not self._has_wgmma or (chain.rows.extent <= 32 and not self._is_wide):
            return
        depth = whole if whole >= chain.depth.extent else min(4 * instruction_depth(chain.dtype), whole)
        blocks = _WIDE if self._is_wide else _SPECIALISED if chain.seconds else [(128, 256, 8, 1), *_SPECIALISED[:1]]
        # Persistent blocks share out the tiles beforehand, which cannot be even if data says how long each takes.
        persistence = (False,) if self._mask and self._mask.is_irregular else (True, False)
        for block in (each for each in blocks if each[0] < max(2 * chain.rows.extent, 65)):
            for sized in self._sized("wgmma", block, depth):
                seed = sized | {knob.SPECIALISE: True}
                seed |= {knob.STAGES: self._most_stages(seed)}
                ways = [(True, True)] * (seed[knob.STAGES] != 2) + [(True, False), (False, False)]
                for (ping_pong, overlaps), is_persistent in product(ways, persistence):
                    yield seed | {knob.PING_PONG: ping_pong, knob.OVERLAP: overlaps, knob.PERSISTENT: is_persistent}

    def _most_stages(self, seed: Schedule) -> int:
        """That fit in shared memory, up to four."""
        chain = self._laid_out(self._layouts[0]).contraction

        def fits(stages: int) -> bool:
            builder, shape = KernelBuilder(simd=False), BlockShape.of(self._completed(seed) | {knob.STAGES: stages})
            with suppress(ScheduleError):  # which lowering will raise again
                ChainTiles(builder, chain, shape, round_up(chain.outputs.extent, 16 * shape.column_warps))
            return builder.shared_bytes + _BARRIER_BYTES <= self.device.shared_bytes

        return next(filter(fits, (4, 3)), 2)

    def repair(self, schedule: Schedule) -> Schedule:
        chain, schedule = self.contraction, self._completed(schedule)
        shape, columns = BlockShape.of(schedule), chain.columns.extent
        parts = max(shape.parts, ceil_div(columns, LONGEST_PART) if chain.seconds else 1)
        turns = ceil_div(columns, shape.columns)
        if any(each.drifts for each in chain.reductions):
            parts = max(parts, ceil_div(turns, 2 * BLOCK_TERMS))
        depth = min(shape.depth, self._depths[-1]) if chain.is_split else shape.depth
        parts, is_one_step = even_parts(turns, parts), depth >= chain.depth.extent
        may_overlap = shape.uses_wgmma and is_one_step and bool(chain.seconds) and not chain.has_pieces
        tiles = ceil_div(chain.rows.extent, shape.rows) * chain.batch.extent * parts
        possible = {
            knob.PING_PONG: is_one_step,
            knob.OVERLAP: may_overlap and not chain.checks_each_turn,
            knob.PERSISTENT: tiles > self.device.processors * shape.blocks_per_processor,
        }
        schedule |= {
            path: False for path, is_possible in possible.items() if not (is_possible and shape.is_specialised)
        }
        return (schedule | {knob.PARTS: parts, knob.DEPTH: depth}).only(self.knobs)

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        layout, shape = self._laid_out(Layout.of(schedule)), BlockShape.of(schedule)
        chain, mask = layout.contraction, self._mask
        if mask and not (schedule.get(_SKIP) and mask.suits(shape.columns)):
            mask = replace(mask, tests={}, searched={}) if chain.has_guard and not chain.checks_each_turn else None
        shape.check(chain.dtype, 0 if shape.is_specialised else LAG)
        chain = replace(chain, epilogue=self._first_pass(shape.parts)) if shape.parts > 1 else chain
        kind = SpecialisedChain if shape.is_specialised else ChainLowering
        lowering = kind(chain, shape, part_of(shape.parts), mask, bool(schedule.get(knob.PERSISTENT)), self.device)
        kernel = lowering.lower(self.name, self.comments)
        before = [*(self._mask_check if mask else []), *layout.packing_kernels(self.device)]
        return [*before, kernel, *(self._second_pass(shape.parts) if shape.parts > 1 else [])]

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
