"""Lowering a chain: each block takes some rows, and streams along their columns without storing any of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape, banded
from tcjit.codegen.families.tensor.emit.copies import Copy
from tcjit.codegen.families.tensor.emit.demand import StepCounter
from tcjit.codegen.families.tensor.emit.epilogue import FragmentView, write_results
from tcjit.codegen.families.tensor.emit.mma import Fragments, Multiplication, warps_for
from tcjit.codegen.families.tensor.emit.online_softmax import RowState, RowUpdate
from tcjit.codegen.families.tensor.emit.pipeline import Pass, Pipeline
from tcjit.codegen.families.tensor.emit.recovery import add_second_sums, recover_second_sums, recover_sums
from tcjit.codegen.families.tensor.emit.split import add_up, piece_products, split_in_registers
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.chain import Chain, SecondProduct
from tcjit.codegen.families.tensor.match.formats import FORMATS
from tcjit.codegen.families.tensor.match.masks import Mask
from tcjit.codegen.families.tensor.match.operands import Operand, global_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Var
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.ir.stage import NO_FAULT, label
from tcjit.codegen.ir.statements import Comment, Declare, DeviceKernel, If, Instruction, KernelBuilder, Store
from tcjit.lang.dtypes import DType
from tcjit.support.integers import ceil_div, next_power_of_two, round_up

LAG = 1  # a step's slot also feeds the second products, which run after the next copies have started
_FEW_BLOCKS = 8  # for each multiprocessor


class ChainLowering:
    def __init__(self, chain: Chain, shape: BlockShape, part: Var, mask: Mask | None, device: DeviceModel) -> None:
        """`part` counts the pieces that the columns are split into. The epilogue may use it."""
        self.chain, self.shape, self.part, self.mask, self.device = chain, shape, part, mask, device
        self.laps = mask.laps if mask else 1  # a tile's turns in all the laps come one after another
        self.lap_length = al.quotient(chain.columns.length, self.laps)
        self.all_tiles = al.ceil_quotient(self.lap_length, shape.columns)
        self.tiles = al.ceil_quotient(self.all_tiles, part.extent)
        self.turns = al.scale(self.tiles, self.laps)
        self.depths = ceil_div(chain.depth.extent, shape.depth)
        self.width = round_up(chain.outputs.extent, 16)
        self.down = al.ceil_quotient(chain.rows.length, shape.rows)
        self.block = al.counter("block@launch", al.product([self.down, chain.batch.length, part.extent]))
        self.thread = al.counter("thread@launch", shape.threads)
        self.builder = KernelBuilder(simd=False)

    def lower(self, name: str, comments: Sequence[str]) -> DeviceKernel:
        builder, chain, shape = self.builder, self.chain, self.shape
        builder.emit(*map(Comment, comments))
        self.warps = warps_for(builder, shape, self.thread, self.device)
        self._locate()
        self._declare_tiles()
        self.pipeline = Pipeline(builder, shape, self.thread, chain.operands, LAG)
        self.trip = Pass(self._copies, al.scale(self.own_turns, self.depths))
        self.pipeline.fill(self.trip)
        self.state = RowState.declare(self.warps, chain, self.width)
        self.pipeline.start()
        turn = builder.counter("turn", self.turns)
        with builder.loop(turn, unrolled=False), builder.when(al.compare("lt", turn, self.own_turns)):
            self._turn(al.add(turn))
        self._finish()
        return self._counted(builder.finish(name, comments, self.block, self.thread, shape.blocks_per_processor))

    def _locate(self) -> None:
        let, shape, matrices = self.builder.let, self.shape, self.chain.batch.length
        number, part = al.unflatten(al.add(self.block), (al.product([self.down, matrices]), self.part.extent))
        batch, row = banded(number, matrices, self.down, self._band)
        self.batch = {axis: let(label(axis.name), at) for axis, at in self.chain.batch.point(batch).items()}
        self.batch[self.part] = part = let("part", part)
        # The rows that see the most should start first.
        row = al.maximum(al.sub(self.down, al.add(row, 1)), 0) if self.mask and not self.mask.narrows else row
        self.first_row = let("first_row", al.scale(row, shape.rows))
        first = al.product([part, self.tiles])
        stop = al.minimum(al.add(first, self.tiles), self.all_tiles)
        if self.mask:
            first_column, last_column = self.mask.visible(self.batch, self.first_row, shape.rows, self._extreme)
            ends = self.mask.unmasked(self.batch, self.first_row, shape.rows, self._extreme)
            self.unmasked = let("first_unmasked", ends[0]), let("last_unmasked", ends[1])
            first = al.maximum(first, al.quotient(first_column, shape.columns))
            stop = al.minimum(stop, al.add(al.quotient(last_column, shape.columns), 1))
        self.first_tile = let("first_tile", first)
        turns = al.scale(al.clamp(al.sub(stop, self.first_tile), 0, self.tiles.hi), self.laps)
        if self.mask and self.mask.reads_rows:  # a shuffle hides that the loop around the products is uniform
            turns = al.clamp(al.op("warp_uniform", turns), turns.lo, turns.hi)
        self.own_turns = let("turns", turns)

    def _extreme(self, kind: str, value: Expr) -> Expr:
        """Each warp finds it for itself, with the rows shared among its lanes."""
        builder, lot = self.builder, self.builder.counter("lot", ceil_div(self.shape.rows, WARP))
        found, level = al.load(builder.registers("reach", value.dtype, 1), 0), builder.counter("level", 5)
        builder.emit(Store(found, al.const(value.lo if kind == "max" else value.hi)))
        with builder.loop(lot, unrolled=True):
            row = al.minimum(al.linear([(lot, WARP), (al.modulo(self.thread, WARP), 1)]), self.shape.rows - 1)
            point = self.chain.rows.confined(al.add(self.first_row, row))[0]
            builder.emit(Store(found, al.op(kind, found, al.substitute(value, point))))
        with builder.loop(level, unrolled=True):
            other = al.op("shuffle_xor", found, al.op("shift_left", al.const(1), al.add(level)))
            builder.emit(Store(found, al.op(kind, found, other)))
        return builder.let("reach", al.clamp(found, value.lo, value.hi))

    @property
    def _band(self) -> int:
        """Blocks of unequal length finish together if many matrices start together: as many as the cache holds."""
        rights = [each for each in self.chain.operands if each.lines != self.chain.rows]
        nbytes = sum(each.lines.extent * each.depth.extent * each.dtype.itemsize for each in rights)
        return next_power_of_two(self.device.cache_bytes // 4 // nbytes) if self.mask else 1

    def _declare_tiles(self) -> None:
        """If one step covers the depth, the left operands are the same in all steps, and stay."""
        builder, chain, shape = self.builder, self.chain, self.shape
        slots = shape.stages if self.depths > 1 else 1
        share = 64 if shape.uses_wgmma else shape.rows
        self.lefts = {
            each: SwizzledTile.declare(builder, each, shape.rows, shape.depth, slots, share)
            for each in dict.fromkeys(piece for each in chain.products for piece in each.lefts)
        }
        self.seconds = {
            each: SwizzledTile.declare(builder, each, self.width, shape.columns, shape.stages, self.width)
            for each in dict.fromkeys(piece for each in chain.seconds for piece in each.rights)
        }
        rights = dict.fromkeys(piece for each in chain.products for piece in each.rights)
        borrowed = {each: tile for each in rights if (tile := self._among_seconds(each))}
        self.own_rights = {
            each: SwizzledTile.declare(builder, each, shape.columns, shape.depth, shape.stages, shape.columns)
            for each in rights
            if each not in borrowed
        }
        self.rights = self.own_rights | borrowed

    def _among_seconds(self, right: Operand) -> SwizzledTile | None:
        """A second operand's tile may hold the same elements, as in a gradient, which multiplies by its transpose."""
        lengths = list(map(al.length, right.depth.axes))
        if self.depths > 1 or right.depth.length.lo != self.shape.depth or right.fault is not NO_FAULT:
            return None
        for second, tile in self.seconds.items():
            is_turned = second.is_transposed and not right.is_transposed and second.depth == right.lines
            if is_turned and list(map(al.length, second.lines.axes)) == lengths and tile.inner == self.shape.depth:
                names = dict(zip(second.lines.axes, right.depth.axes, strict=True))
                if al.substitute(second.value, names) is right.value:
                    return replace(tile, operand=right)
        return None

    def _first_column(self, turn: Expr) -> Expr:
        tile = al.minimum(al.add(self.first_tile, al.quotient(turn, self.laps)), self.all_tiles.hi - 1)
        return al.linear([(tile, self.shape.columns), (al.modulo(turn, self.laps), self.lap_length.hi)])

    def _left_slot(self, slot: Expr) -> Expr:
        return slot if self.depths > 1 else al.ZERO

    def _copies(self, step: Expr, slot: Expr) -> list[Copy]:
        chunk, turn = al.unflatten(step, (self.depths, self.turns.hi))
        depth, column = al.scale(chunk, self.shape.depth), self._first_column(turn)
        needs_left = al.TRUE if self.depths > 1 else al.compare("eq", step, 0)
        is_last_chunk = al.compare("eq", chunk, self.depths - 1)
        left_slot = self._left_slot(slot)
        wanted = [
            *(Copy(tile, left_slot, self.batch, self.first_row, depth, needs_left) for tile in self.lefts.values()),
            *(Copy(tile, slot, self.batch, column, depth) for tile in self.own_rights.values()),
            *(Copy(tile, slot, self.batch, al.ZERO, column, is_last_chunk) for tile in self.seconds.values()),
        ]
        return [each for each in wanted if each.condition is not al.FALSE]

    def _turn(self, turn: Expr) -> None:
        builder, chain = self.builder, self.chain
        first_column = builder.let("first_column", self._first_column(turn))
        window = FragmentView(self.warps, self.batch, chain.rows, self.first_row, chain.columns, first_column)
        with builder.scope():
            self._first_products(turn)
        for each in chain.products:
            if each.term:
                recover_sums(window, self.state.scores[each.result], each.term, al.ZERO, each.term.depth.length)
        # The scores die as these are made, so they take no further registers.
        lefts = {
            each.result: self._alias("weighted", self.state.scores[chain.products[0].result]) for each in chain.seconds
        }
        self._reduce_tile(first_column, lefts)
        if chain.seconds:
            slot = self.pipeline.slot(self.trip, al.linear([(turn, self.depths)], self.depths - 1))
            slot, may_spoil = builder.let("slot", slot), chain.has_guard and not chain.checks_each_turn
            is_safe = self.mask.is_safe(self.batch) if self.mask and may_spoil else al.TRUE
            with builder.when(is_safe):
                self._second_products(window, lefts, slot)
            if is_safe is not al.TRUE:
                with builder.when(al.op("not", is_safe)):
                    for one in chain.seconds:
                        add_second_sums(window, self.state.sums[one.result], lefts[one.result], one, chain.outputs)

    def _first_products(self, turn: Expr) -> None:
        """Split ones are added up after each step of the depth. After just one, that needs no further registers."""
        builder, warps, chain, scores = self.builder, self.warps, self.chain, self.state.scores
        sums, chunk = scores, builder.counter("chunk", self.depths)
        if adds_up := chain.is_split and self.depths > 1:
            sums = {result: warps.fragments("sums", self.shape.columns) for result in scores}
            warps.clear(list(scores.values()))

        def finish() -> None:
            warps.wait(list(sums.values()))
            for each in chain.products if chain.is_split else ():
                add_up(warps, scores[each.result], sums[each.result], each.scale, starts=not adds_up)

        warps.reset(list(sums.values()))
        with builder.loop(chunk, unrolled=False):
            step = al.linear([(turn, self.depths), (chunk, 1)])
            slot, work = self.pipeline.acquire(self.trip, step), list[Multiplication]()
            for first in chain.products:
                lefts = [(self.lefts[each], self._left_slot(slot)) for each in first.lefts]
                rights = [(self.rights[each], slot) for each in first.rights]
                work += piece_products(sums[first.result], lefts, rights, first.pairs)
            warps.multiply(work, adds=al.FALSE if adds_up else al.compare("gt", chunk, 0))
            warps.wait_for_earlier()
            self.pipeline.release(self.trip, step)
            if adds_up:
                finish()
                warps.reset(list(sums.values()))
        if not adds_up:
            finish()

    def _second_products(self, window: FragmentView, lefts: Mapping[Var, Fragments], slot: Expr) -> None:
        warps, seconds, totals = self.warps, self.chain.seconds, self.state.sums
        self.builder.emit(Comment("Multiply what the rows weigh by the second operands."))
        sums, work = totals, list[Multiplication]()
        if restarts := self.chain.checks_each_turn:
            sums = {result: warps.fragments("turn_sums", self.width) for result in totals}
            warps.reset(list(sums.values()))
        for each in seconds:
            rights = [(self.seconds[right], slot) for right in each.rights]
            work += piece_products(sums[each.result], self._words(each, lefts[each.result].buffer), rights, each.pairs)
        warps.multiply(work, adds=al.FALSE if restarts else al.TRUE)
        # The assembler waits after every single product if sums are in flight from one turn to the next.
        warps.wait(list(sums.values()))
        for each in seconds if restarts else ():
            own = sums[each.result]
            add_up(warps, own, own, each.scale, starts=True)
            recover_second_sums(window, own, lefts[each.result], each, self.chain.outputs)
            add_up(warps, totals[each.result], own, 1)

    def _words(self, second: SecondProduct, floats: Buffer) -> list[Buffer]:
        if second.split:
            return split_in_registers(self.builder, floats, second.split)
        words = self.builder.registers("weighted_pairs", DType.UINT32, floats.size // 2)
        places = al.load(words, 0), al.load(floats, 0)
        self.builder.emit(Instruction("pack_pairs", places, (), (words.size, FORMATS[second.right.dtype].name)))
        return [words]

    def _alias(self, name: str, like: Fragments) -> Fragments:
        buffer = Buffer(self.builder.unique(name), DType.FLOAT32, like.buffer.space, like.buffer.size)
        self.builder.emit(Declare(buffer))
        return Fragments(buffer, like.pieces)

    def _reduce_tile(self, first_column: Expr, lefts: Mapping[Var, Fragments]) -> None:
        """Only a tile that reaches past the last column, or that the mask cuts through, pays for tests."""
        builder, chain, arms = self.builder, self.chain, []
        last_whole = al.sub(chain.columns.length, self.shape.columns)
        is_plain = is_whole = al.compare("le", first_column, last_whole)
        if self.mask:
            first, last = self.unmasked
            in_lap = al.modulo(first_column, self.lap_length.hi) if self.laps > 1 else first_column
            is_plain = al.both(is_whole, al.within(in_lap, first, al.sub(last, self.shape.columns - 2)))
        for plain in (each for each, never in ((True, al.FALSE), (False, al.TRUE)) if is_plain is not never):
            whole = plain or is_whole is al.TRUE
            start = al.minimum(first_column, last_whole.hi) if whole else first_column
            window = FragmentView(self.warps, self.batch, chain.rows, self.first_row, chain.columns, start, whole)
            own, answers = builder.counter("row", self.warps.rows), self.mask.tests if self.mask and plain else {}
            with builder.capture() as arm, builder.loop(own, unrolled=True):
                RowUpdate(chain, self.state, window, al.add(own), answers).emit(lefts)
            arms.append(tuple(arm))
        builder.emit(*([If(is_plain, *arms)] if len(arms) > 1 else arms[0]))

    def _finish(self) -> None:
        chain, warps = self.chain, self.warps
        self.state.combine(warps, chain)
        window = FragmentView(warps, self.batch, chain.rows, self.first_row, chain.outputs, al.ZERO)
        write_results(window, self.width // 8 if chain.seconds else 1, chain.epilogue, self.state.results)

    def _counted(self, kernel: DeviceKernel) -> DeviceKernel:
        chain, shape, share = self.chain, self.shape, 1 / self.depths
        step = StepCounter(chain, shape, self.device)
        step.multiply(shape.columns, shape.depth, chain.dtype, times=sum(len(each.pairs) for each in chain.products))
        step.compute(len(chain.products) * chain.is_split * (1 + share))
        for each in chain.seconds:
            step.multiply(self.width, shape.columns, each.right.dtype, False, share * len(each.pairs))
            step.compute(2 * each.split.count + 3 * self.width / shape.columns if each.split else 0, share)
        for tiles, times in ((self.lefts, self.depths > 1), (self.own_rights, 1), (self.seconds, share)):
            for tile in tiles.values():
                step.copy(tile, times)
        terms = list(chain.terms.values())
        rescaling = len(chain.weights) * (6 + (len(chain.seconds) * self.width + 64) / shape.columns)
        step.compute(instruction_count(terms) + len(terms) + rescaling + 4 * len(global_loads(terms)), share)
        share = self.mask.share if self.mask else 1
        if self.mask and self.block.extent <= _FEW_BLOCKS * self.device.processors:
            share /= self.mask.used  # they all start at once, and the longest decides
        turns = min(self.turns.hi, math.ceil(self.turns.hi * share + 0.5))
        points = shape.rows * self.width
        ending = points * (instruction_count(chain.epilogue.values) + 3) / WARP, 2 * points
        return step.finish(
            kernel, turns * self.depths, self.block.extent, LAG, ending, False, self.mask.used if self.mask else 1
        )
