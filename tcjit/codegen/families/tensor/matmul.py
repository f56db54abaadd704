"""The tensor-core family for one contraction: its knobs, seeds and kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from tcjit.codegen.cost.tensor_cores import FITTED
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.split_reduction import Partial, SplitReduction, part_of
from tcjit.codegen.families.tensor.emit import block_shape as knob
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.demand import multiply_rate
from tcjit.codegen.families.tensor.emit.matmul import MatmulLowering, Order, waits_each_step
from tcjit.codegen.families.tensor.emit.split import DEEPEST_STEP
from tcjit.codegen.families.tensor.family import LONGEST_PART, TensorCoreFamily, sides_for
from tcjit.codegen.families.tensor.layout import FLOAT8, IN_REGISTERS, PACK, SWAP, Layout, gains_in_registers
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.match.formats import instruction_depth
from tcjit.codegen.families.tensor.match.operands import operands_of
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.footprint import split_offset
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.ir.summation import LONGEST_PLAIN_SUM
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.lang.dtypes import DType
from tcjit.support.forking import cached_property
from tcjit.support.integers import ceil_div, even_parts, round_up

_BAND, _STAGED = ("band",), ("staged",)
_FAR = 1.6  # times the least of the rough counts
_DEEPEST_FLOAT8 = 128  # terms that are summed in 14 bits
_MOST_SHARING_COLUMNS = 1024  # beside more, an operand is better computed once than in each block's registers
_LITTLE_WORK = 1 << 24  # multiply-adds, up to which another launch may cost more than packing saves

# Rows, columns, warps along each, and blocks for a multiprocessor.
_WGMMA = [(128, 256, 8, 1, 1), (256, 128, 8, 1, 1), (128, 128, 8, 1, 1), (128, 128, 8, 1, 2), (128, 64, 8, 1, 2)]
_WGMMA += [(64, 128, 4, 1, 2), (64, 64, 4, 1, 3)]
_MMA = [(128, 256, 2, 4, 1), (128, 128, 2, 2, 2), (128, 64, 2, 2, 2), (64, 64, 2, 2, 3)]
_SMALL = [(32, 64, 2, 2, 2), (16, 64, 1, 4, 2), (32, 32, 2, 2, 4)]
_BLOCKS = {"wgmma": _WGMMA, "mma": _MMA, "small": _SMALL}
# Only other blocks can hide the loads of an operand that goes through registers.
_CROWDED = {"wgmma": [(128, 32, 8, 1, 4), (64, 32, 4, 1, 4)], "mma": [(64, 32, 4, 1, 4)]}
# Where each sum takes two registers.
_WIDE_WGMMA = [(128, 128, 8, 1, 1), (128, 192, 8, 1, 1), (256, 64, 8, 1, 1), (128, 64, 8, 1, 2), (64, 128, 4, 1, 2)]
_WIDE_WGMMA += [(64, 64, 4, 1, 3)]
_WIDE_MMA = [(128, 128, 4, 2, 1), (128, 64, 4, 1, 2), (64, 128, 2, 2, 2), (64, 64, 2, 2, 3)]
_WIDE_BLOCKS = {"wgmma": _WIDE_WGMMA, "mma": _WIDE_MMA, "small": _SMALL}


class MatmulFamily(TensorCoreFamily[Contraction]):
    def __init__(self, name: str, comments: Sequence[str], contraction: Contraction, device: DeviceModel) -> None:
        results = dict.fromkeys(each.result for each in contraction.pool.reductions or contraction.products)
        partials = {result: Partial(f"sums{at}") for at, result in enumerate(results)}
        order = (*contraction.batch.axes, *contraction.rows.axes, *contraction.columns.axes)
        split = SplitReduction(name, contraction.epilogue, partials, order)
        terms = 1 if contraction.pool.reductions else contraction.depth.extent  # a pool needs whole sums
        super().__init__(split, comments, contraction, terms, device)

    @property
    def _writes_apart(self) -> bool:
        """Whether the results that a block computes are all far from each other."""
        own, strides = self.contraction, split_offset(self.contraction.epilogue.writes[0].target.offset)
        return min(abs(strides.get(side.axes[-1], 1)) for side in (own.rows, own.columns)) > 2

    @cached_property
    def _layouts(self) -> list[Layout]:
        """Those worth a seed. The left operand is best the longer one: it can stay in registers, and needs 64 lines."""
        own, found = self.contraction, list[Layout]()
        is_flat = own.columns.extent > own.rows.extent
        pads_rows = round_up(own.rows.extent, 64) > 1.2 * own.rows.extent or own.rows.extent <= 64
        for swaps in (False, True) if is_flat and pads_rows else (False,):
            packing = self._laid_out(Layout(swaps, packs=True)).layout
            found += [packing] if own.is_split and own.work > _LITTLE_WORK else [packing, Layout(swaps)]
        for swaps, side in ((False, own), (True, own.swapped())):
            others = [each.right for each in side.products]
            is_longer = side.rows.extent >= side.columns.extent or not any(map(gains_in_registers, others))
            held = self._laid_out(Layout(swaps, in_registers=True, packs=True))
            lefts = [each for each in held.contraction.operands if each.in_registers]
            is_repeated = any(each.source for each in lefts) and side.columns.extent > _MOST_SHARING_COLUMNS
            if is_longer and lefts and not any(each.tiled.is_scattered for each in lefts) and not is_repeated:
                found.append(held.layout)
        if self._has_wgmma and (narrow := self._laid_out(Layout(packs=True, in_float8=True)).layout).in_float8:
            found.append(narrow)
        return list(dict.fromkeys(found))

    @cached_property
    def knobs(self) -> list[Knob]:
        own, deep = self.contraction, instruction_depth(self.contraction.dtype)
        is_decoded = any(each.in_registers for each in self._layouts) and any(each.source for each in own.operands)
        deepest = DEEPEST_STEP if own.is_split else deep * (16 if is_decoded else 8)
        deepest = min(max(2 * own.depth.extent - 1, deep), deepest)
        offered = [
            path for path in (PACK, SWAP, IN_REGISTERS, FLOAT8) if any(each.settings[path] for each in self._layouts)
        ]
        return [
            *self._common_knobs(
                tuple(each for each in (deep, 2 * deep, 4 * deep, 8 * deep, 16 * deep) if each <= deepest),
                Knob(knob.COLUMN_WARPS, (1, 2, 4)),
            ),
            Knob(_BAND, (1, 2, 4, 8, 16)),
            Knob(knob.PERSISTENT, (True, False)),
            *(Knob(path, (False, True)) for path in [*offered, *[_STAGED] * self._writes_apart]),
        ]

    @cached_property
    def _seeds(self) -> list[Schedule]:
        blocks = [seed for layout in self._layouts for seed in self._promising(layout)]
        blocks += [each for seed in blocks if knob.has_wgmma(self.device) for each in _specialised(seed)]
        blocks += [seed | {knob.PERSISTENT: False} for seed in blocks if self._shares_unevenly(seed)]
        seeds = (seed | {_STAGED: staged} for seed, staged in product(blocks, {False, self._writes_apart}))
        return sorted(dict.fromkeys(map(self.repair, seeds)), key=lambda each: -each.number(*knob.ROWS))

    def _promising(self, layout: Layout) -> list[Schedule]:
        """Ranking a seed means lowering it, so leave out those far behind by a rough count, but not the smallest."""
        seeds = [seed | layout.settings for seed in self._blocks(layout)]
        cycles = [self._rough_cycles(self._laid_out(layout).contraction, BlockShape.of(self.repair(x))) for x in seeds]
        return [seed for seed, own in zip(seeds, cycles, strict=True) if own <= _FAR * min(cycles) or seed is seeds[-1]]

    def _rough_cycles(self, own: Contraction, shape: BlockShape) -> float:
        """For the busiest multiprocessor to start, to multiply its tiles and to fetch their operands."""
        tiles = _tiles(own, shape.rows, shape.columns)
        terms = ceil_div(tiles * shape.parts, self.device.processors) * own.pool.points.extent
        terms *= round_up(ceil_div(own.usual_depth, shape.parts), shape.depth)
        products = shape.rows * shape.columns * sum(len(each.pairs) for each in own.products)
        nbytes = _bytes_per_term(own, shape.rows, shape.columns) * len(own.rounds)
        rate = multiply_rate(own.dtype, self.device, shape.uses_wgmma)
        starts = 1 if shape.parts == 1 else 4  # with a second kernel, and the parts' way to it
        return starts * FITTED.start_cycles + terms * max(products / rate, nbytes / FITTED.cache_bytes_per_cycle)

    def _shares_unevenly(self, seed: Schedule) -> bool:
        """Whether persistent blocks could leave one multiprocessor with far more tiles than it need have."""
        own, shape = self._laid_out(Layout.of(seed)).contraction, BlockShape.of(seed)
        tiles = _tiles(own, shape.rows, shape.columns)
        least = ceil_div(tiles * shape.parts, self.device.processors)
        return shape.blocks_per_processor < least < 0.92 * round_up(least, shape.blocks_per_processor)

    def _blocks(self, layout: Layout) -> Iterator[Schedule]:
        own, device = self._laid_out(layout).contraction, self.device
        is_wide = own.restarts or own.dtype is DType.FLOAT64 or bool(own.pool.reductions)
        line_bytes = (256, 128) if own.dtype is DType.FLOAT64 else (128, 64)
        blocks = _WIDE_BLOCKS if is_wide else _BLOCKS
        if is_crowded := own.columns.extent <= 32 and not all(each.async_lanes for each in own.operands):
            line_bytes = (512, 256) if any(each.tiled is not each for each in own.operands) else (256, 128)
            blocks = {name: [*each, *_CROWDED.get(name, ())] for name, each in blocks.items()}
        for instruction, (rows, widest, *warps, resident) in self._fitting(blocks, own):
            widest //= 2 if len(own.rounds[0]) > 1 and widest > 64 else 1
            columns = min(widest, sides_for(own.columns.extent)[-1])
            per_term = _bytes_per_term(own, rows, columns)
            room = (device.shared_bytes // resident - 2048) // per_term
            depths = [min(each // own.dtype.itemsize, self._largest(knob.DEPTH)) for each in line_bytes]
            fitting = [each for each in depths if room >= (2 if own.is_split else 3) * each] or depths[1:]
            tiles = _tiles(own, rows, columns)
            for depth, parts in product(
                fitting if is_wide or is_crowded else fitting[:1], self._part_counts(tiles, resident)
            ):
                yield Schedule(
                    {
                        knob.ROWS: rows,
                        knob.COLUMNS: columns,
                        knob.DEPTH: depth,
                        knob.ROW_WARPS: warps[0],
                        knob.COLUMN_WARPS: warps[1] if columns % (16 * warps[1]) == 0 else 1,
                        knob.STAGES: min(max(room // depth, 2), 5),
                        knob.PARTS: parts,
                        knob.BLOCKS_PER_PROCESSOR: resident,
                        knob.INSTRUCTION: instruction,
                        _BAND: 8,
                        # Another block hides the start of one that has no registers to spare for its next tile.
                        knob.PERSISTENT: instruction == "wgmma" or resident == 1 or rows < 128,
                    }
                )

    def repair(self, schedule: Schedule) -> Schedule:
        schedule = self._completed(schedule)
        own = self._laid_out(Layout.of(schedule)).contraction
        if own.is_split:  # a short float32 sum loses little, and so must this one
            deepest = max(each for each in (16, 32, DEEPEST_STEP) if each == 16 or 4 * each <= own.depth.length.lo)
            schedule |= {knob.DEPTH: min(schedule.number(*knob.DEPTH), deepest)}
        if schedule.get(FLOAT8):
            depth = min(max(schedule.number(*knob.DEPTH), instruction_depth(own.dtype)), _DEEPEST_FLOAT8)
            schedule |= {knob.DEPTH: depth} if BlockShape.of(schedule).uses_wgmma else {FLOAT8: False}
        shape = BlockShape.of(schedule)
        steps = ceil_div(own.depth.extent, shape.depth)
        parts = 1 if own.pool.reductions else even_parts(steps, max(shape.parts, ceil_div(self._terms, LONGEST_PART)))
        down, across = ceil_div(own.rows.extent, shape.rows), ceil_div(own.columns.extent, shape.columns)
        has_turns = down * across * parts * own.batch.extent > self.device.processors * shape.blocks_per_processor
        band = min(schedule.number(*_BAND), down) if across > 1 else 1
        schedule |= {knob.PING_PONG: False} if shape.ping_pong and not waits_each_step(own) else {}
        schedule |= {_STAGED: False} if parts > 1 and _STAGED in schedule else {}
        # A block finds the slots for its later tiles by counting on the same number of steps in each.
        is_persistent = (schedule[knob.PERSISTENT] and not own.window) or not has_turns
        return schedule | {knob.PARTS: parts, _BAND: band, knob.PERSISTENT: is_persistent}

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        layout, shape = self._laid_out(Layout.of(schedule)), BlockShape.of(schedule)
        own, is_staged = layout.contraction, shape.parts > 1 or bool(schedule.get(_STAGED))
        shape.check(own.dtype, lag=shape.uses_wgmma and not waits_each_step(own))
        # Rounding the results to 16 bits, or the operands to tf32, loses more than the sums do.
        is_precise = own.dtype.is_narrow and not all(each.target.dtype.is_narrow for each in own.epilogue.writes)
        terms = own.depth.extent * sum(each.result is own.products[0].result for each in own.products)
        in_blocks = is_precise and not own.restarts and terms > LONGEST_PLAIN_SUM
        own = replace(own, epilogue=self._first_pass(shape.parts), is_needed=al.TRUE) if is_staged else own
        order, part = Order(schedule.number(*_BAND), bool(schedule[knob.PERSISTENT])), part_of(shape.parts)
        kernel = MatmulLowering(own, shape, order, part, in_blocks, self.device).lower(self.name, self.comments)
        return [*layout.packing_kernels(self.device), kernel, *(self._second_pass(shape.parts) if is_staged else [])]


def _tiles(own: Contraction, rows: int, columns: int) -> int:
    return ceil_div(own.rows.extent, rows) * ceil_div(own.columns.extent, columns) * own.batch.extent


def _bytes_per_term(own: Contraction, rows: int, columns: int) -> int:
    """That a block of so many rows and columns copies in a step."""
    lines = {each: rows if each.lines == own.rows else columns for each in operands_of(own.rounds[0])}
    return sum(ceil_div(count * each.tiled.dtype.itemsize, prod(each.sharing)) for each, count in lines.items())


def _specialised(seed: Schedule) -> list[Schedule]:
    """A producer is worth its registers to a block that has a multiprocessor to itself, or few sums."""
    resident = seed.number(*knob.BLOCKS_PER_PROCESSOR)
    has_room = resident == 1 or (resident == 2 and bool(seed.get(IN_REGISTERS)) and seed.number(*knob.COLUMNS) <= 32)
    return [seed | {knob.SPECIALISE: True, knob.PING_PONG: True}] * (has_room and seed[knob.INSTRUCTION] == "wgmma")
