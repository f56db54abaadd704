"""Lowering a chain: each block takes some rows, and streams along their columns without storing any of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape, banded
from tcjit.codegen.families.tensor.emit.chain_tiles import ChainTiles
from tcjit.codegen.families.tensor.emit.copies import Copy
from tcjit.codegen.families.tensor.emit.demand import StepCounter
from tcjit.codegen.families.tensor.emit.epilogue import FragmentView, write_results
from tcjit.codegen.families.tensor.emit.mma import Fragments, Multiplication, warp_uniform, warps_for
from tcjit.codegen.families.tensor.emit.online_softmax import RowState, RowUpdate
from tcjit.codegen.families.tensor.emit.pipeline import Pass, Pipeline
from tcjit.codegen.families.tensor.emit.reach import Reach
from tcjit.codegen.families.tensor.emit.recovery import add_second_sums, recover_second_sums, recover_sums
from tcjit.codegen.families.tensor.emit.split import add_up, piece_products, round_in_pairs, split_in_registers
from tcjit.codegen.families.tensor.match.chain import Chain, SecondProduct
from tcjit.codegen.families.tensor.match.masks import Mask
from tcjit.codegen.families.tensor.match.operands import axes_in, global_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Var
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import Comment, Declare, DeviceKernel, If, KernelBuilder
from tcjit.lang.dtypes import DType
from tcjit.support.integers import ceil_div, next_power_of_two, round_up

LAG = 1  # a step's slot also feeds the second products, which run after the next copies have started
_FEW_BLOCKS = 8  # for each multiprocessor


class ChainLowering:
    """All warps copy and multiply. Where several share a row, each finds all its scores, and some of its outputs."""

    def __init__(
        self, chain: Chain, shape: BlockShape, part: Var, mask: Mask | None, is_persistent: bool, device: DeviceModel
    ) -> None:
        """`part` counts the pieces that the columns are split into. The epilogue may use it."""
        self.chain, self.shape, self.part, self.mask, self.device = chain, shape, part, mask, device
        self.laps = mask.laps if mask else 1  # a tile's turns in all the laps come one after another
        self.lap_length = al.quotient(chain.columns.length, self.laps)
        self.all_tiles = al.ceil_quotient(self.lap_length, shape.columns)
        self.tiles = al.ceil_quotient(self.all_tiles, part.extent)
        self.turns = al.scale(self.tiles, self.laps)
        self.depths = ceil_div(chain.depth.extent, shape.depth)
        self.width = round_up(chain.outputs.extent, 16 * shape.column_warps)
        self.down = al.ceil_quotient(chain.rows.length, shape.rows)
        self.is_persistent = is_persistent
        self.folds = 2 if is_persistent and mask and mask.margins and self.down.hi > 1 else 1
        self.pairs = al.ceil_quotient(self.down, self.folds)
        self.jobs = al.product([self.pairs, chain.batch.length, part.extent])
        most_blocks = device.processors * shape.blocks_per_processor
        self.block = al.counter("block@launch", al.minimum(self.jobs, most_blocks) if is_persistent else self.jobs)
        self.thread = al.counter("thread@launch", shape.all_threads)
        self.builder = KernelBuilder(simd=False)

    def lower(self, name: str, comments: Sequence[str]) -> DeviceKernel:
        builder = self.builder
        builder.emit(*map(Comment, comments))
        self.held = ChainTiles(builder, self.chain, self.shape, self.width)
        self._run()
        return self._counted(builder.finish(name, comments, self.block, self.thread, self.shape.blocks_per_processor))

    def _run(self) -> None:
        self._declare_warps(self.thread)
        self._locate(*self._place(al.add(self.block)))
        operands = [each.operand for each in (*self.held.lefts, *self.held.rights, *self.held.seconds)]
        self.pipeline = Pipeline(self.builder, self.shape, self.thread, operands, LAG)
        self.trip = Pass(self._copies, al.scale(self.own_turns, self.depths))
        self.pipeline.fill(self.trip)
        self._declare_state()
        self.pipeline.start()
        with self._each_turn() as turn:
            self._turn(turn)
        self._finish()

    def _declare_warps(self, thread: Var) -> None:
        warps = warps_for(self.builder, self.shape, thread, self.device)
        self.warps, self.wide = warps.across(self.shape.columns, False), warps.across(self.width, True)

    def _declare_state(self) -> None:
        self.state = RowState.declare(self.warps, self.wide, self.chain, self.width)

    @contextmanager
    def _each_turn(self) -> Iterator[Expr]:
        turn = self.builder.counter("turn", self.turns)
        exists = al.compare("lt", turn, self.own_turns) if turn.extent == 1 else al.TRUE
        with self.builder.loop(turn, unrolled=False, trips=self.own_turns), self.builder.when(exists):
            yield al.add(turn)

    def _place(self, block: Expr) -> tuple[Expr, Expr, Expr]:
        """The matrix, the band of its rows, and the part."""
        matrices = self.chain.batch.length
        number, part = al.unflatten(block, (al.product([self.down, matrices]), self.part.extent))
        batch, row = banded(number, matrices, self.down, self._band)
        # The rows that see the most should start first.
        row = al.maximum(al.sub(self.down, al.add(row, 1)), 0) if self.mask and not self.mask.narrows else row
        return batch, row, part

    def _locate(self, batch: Expr, row: Expr, part: Expr) -> None:
        let, shape = self.builder.let, self.shape
        self.batch = {axis: let(label(axis.name), at) for axis, at in self.chain.batch.point(batch).items()}
        self.batch[self.part] = part = let("part", part)
        self.first_row = let("first_row", al.scale(row, shape.rows))
        first = al.product([part, self.tiles])
        stop = al.minimum(al.add(first, self.tiles), self.all_tiles)
        if self.mask:
            reach = Reach(self.builder, self.thread, self.chain.rows, self.first_row, shape.rows)
            first_column, last_column = self.mask.visible(
                self.batch, self.first_row, shape.rows, reach.extreme, reach.passing
            )
            ends = self.mask.unmasked(self.batch, self.first_row, shape.rows, reach.extreme)
            self.unmasked = let("first_unmasked", ends[0]), let("last_unmasked", ends[1])
            first = al.maximum(first, al.quotient(first_column, shape.columns))
            stop = al.minimum(stop, al.add(al.quotient(last_column, shape.columns), 1))
        self.first_tile = let("first_tile", first)
        turns = al.scale(al.clamp(al.sub(stop, self.first_tile), 0, self.tiles.hi), self.laps)
        # A shuffle hides that the loop around the products is uniform.
        self.own_turns = let("turns", warp_uniform(turns) if self.mask and self.mask.is_irregular else turns)

    @property
    def _band(self) -> int:
        """Blocks of unequal length finish together if many matrices start together: as many as the cache holds."""
        rights = [each for each in self.chain.operands if each.lines != self.chain.rows]
        nbytes = sum(each.lines.extent * each.depth.extent * each.dtype.itemsize for each in rights)
        return next_power_of_two(self.device.cache_bytes // 4 // nbytes) if self.mask else 1

    def _first_column(self, turn: Expr) -> Expr:
        tile = al.minimum(al.add(self.first_tile, al.quotient(turn, self.laps)), self.all_tiles.hi - 1)
        return al.linear([(tile, self.shape.columns), (al.modulo(turn, self.laps), self.lap_length.hi)])

    def _copies(self, step: Expr, slot: Expr) -> list[Copy]:
        chunk, turn = al.unflatten(step, (self.depths, self.turns.hi))
        depth, column = al.scale(chunk, self.shape.depth), self._first_column(turn)
        left_slot, needs_left = (slot, al.TRUE) if self.depths > 1 else (al.ZERO, al.compare("eq", step, 0))
        is_last_chunk = al.compare("eq", chunk, self.depths - 1)
        wanted = [
            *(Copy(tile, left_slot, self.batch, self.first_row, depth, needs_left) for tile in self.held.lefts),
            *(Copy(tile, slot, self.batch, column, depth) for tile in self.held.rights),
            *(Copy(tile, slot, self.batch, al.ZERO, column, is_last_chunk) for tile in self.held.seconds),
        ]
        return [each for each in wanted if each.condition is not al.FALSE]

    def _acquire(self, turn: Expr, chunk: Expr) -> tuple[Expr, Expr, Expr]:
        """Waits for a step's tiles. The slots are those of the left operands, the right ones, and any that are lent."""
        slot = self.pipeline.acquire(self.trip, al.linear([(turn, self.depths), (chunk, 1)]))
        return slot if self.depths > 1 else al.ZERO, slot, slot

    def _after_first_step(self, turn: Expr, chunk: Expr) -> None:
        self.warps.wait_for_earlier()
        self.pipeline.release(self.trip, al.linear([(turn, self.depths), (chunk, 1)]))

    def _after_first_products(self, turn: Expr) -> None:
        """Nothing is due unless warps are specialised."""

    def _before_second_products(self) -> None:
        """Nor here."""

    def _second_slot(self, turn: Expr) -> Expr:
        return self.builder.let(
            "slot", self.pipeline.slot(self.trip, al.linear([(turn, self.depths)], self.depths - 1))
        )

    def _window(self, turn: Expr) -> FragmentView:
        first_column = self.builder.let("first_column", self._first_column(turn))
        return FragmentView(self.warps, self.batch, self.chain.rows, self.first_row, self.chain.columns, first_column)

    @property
    def _outputs(self) -> FragmentView:
        return FragmentView(self.wide, self.batch, self.chain.rows, self.first_row, self.chain.outputs, al.ZERO)

    def _turn(self, turn: Expr) -> None:
        builder, chain, window = self.builder, self.chain, self._window(turn)
        with builder.scope():
            self._first_products(turn)
        self._after_first_products(turn)
        lefts = self._weighted()
        self._reduce_tile(window, lefts, {})
        slot = self._second_slot(turn) if chain.seconds else None
        self._before_second_products()
        if slot:
            is_safe = self._is_safe
            with builder.when(is_safe):
                self._second_products(window, lefts, slot)
            self._add_unless_safe(window, lefts, is_safe)

    def _weighted(self) -> dict[Var, Fragments]:
        """The scores die as these are made, so they take no further registers."""
        scores = self.state.scores[self.chain.products[0].result]
        return {each.result: self._alias("weighted", scores) for each in self.chain.seconds}

    @property
    def _is_safe(self) -> Expr:
        """Whether the terms that a guard leaves out may be multiplied as zeros."""
        may_spoil = self.chain.has_guard and not self.chain.checks_each_turn
        return self.builder.let("is_safe", self.mask.is_safe(self.batch)) if self.mask and may_spoil else al.TRUE

    def _add_unless_safe(self, window: FragmentView, lefts: Mapping[Var, Fragments], is_safe: Expr) -> None:
        if is_safe is not al.TRUE:
            with self.builder.when(al.op("not", is_safe)):
                for each in self.chain.seconds:
                    add_second_sums(window, self.state.sums[each.result], lefts[each.result], each, self._outputs)

    def _first_work(self, sums: Mapping[Var, Fragments], left: Expr, right: Expr, lent: Expr) -> list[Multiplication]:
        """On the tiles in these slots."""
        tiles, work = self.held, list[Multiplication]()
        for first in self.chain.products:
            lefts = [(tiles.of[each], left) for each in first.lefts]
            rights = [(tiles.of[each], lent if each in tiles.lent else right) for each in first.rights]
            work += piece_products(sums[first.result], lefts, rights, first.pairs)
        return work

    def _second_work(
        self, sums: Mapping[Var, Fragments], words: Mapping[Var, Sequence[Buffer]], slot: Expr
    ) -> list[Multiplication]:
        work = list[Multiplication]()
        for each in self.chain.seconds:
            rights = [(self.held.of[right], slot) for right in each.rights]
            work += piece_products(sums[each.result], words[each.result], rights, each.pairs)
        return work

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
            work = self._first_work(sums, *self._acquire(turn, al.add(chunk)))
            warps.multiply(work, adds=al.FALSE if adds_up else al.compare("gt", chunk, 0))
            self._after_first_step(turn, al.add(chunk))
            if adds_up:
                finish()
                warps.reset(list(sums.values()))
        if not adds_up:
            finish()

    def _second_products(self, window: FragmentView, lefts: Mapping[Var, Fragments], slot: Expr) -> None:
        warps, seconds, totals = self.wide, self.chain.seconds, self.state.sums
        self.builder.emit(Comment("Multiply what the rows weigh by the second operands."))
        sums = totals
        if restarts := self.chain.checks_each_turn:
            sums = {result: warps.fragments("turn_sums", self.width) for result in totals}
            warps.reset(list(sums.values()))
        words = {each.result: self._words(each, lefts[each.result].buffer) for each in seconds}
        warps.multiply(self._second_work(sums, words, slot), adds=al.FALSE if restarts else al.TRUE)
        # The assembler waits after every single product if sums are in flight from one turn to the next.
        warps.wait(list(sums.values()))
        for each in seconds if restarts else ():
            own = sums[each.result]
            add_up(warps, own, own, each.scale, starts=True)
            recover_second_sums(window, own, lefts[each.result], each, self._outputs)
            add_up(warps, totals[each.result], own, 1)

    def _words(self, second: SecondProduct, floats: Buffer) -> list[Buffer]:
        if second.split:
            return split_in_registers(self.builder, floats, second.split)
        words = self.builder.registers("weighted_pairs", DType.UINT32, floats.size // 2)
        round_in_pairs(self.builder, floats, words, second.right.dtype)
        return [words]

    def _alias(self, name: str, like: Fragments) -> Fragments:
        buffer = Buffer(self.builder.unique(name), DType.FLOAT32, like.buffer.space, like.buffer.size)
        self.builder.emit(Declare(buffer))
        return Fragments(buffer, like.pieces)

    def _reduce_tile(self, tile: FragmentView, lefts: Mapping[Var, Fragments], ratios: Mapping[Var, Buffer]) -> None:
        """Only a tile that reaches past the last column, or that the mask cuts through, pays for tests."""
        builder, chain, first_column, arms = self.builder, self.chain, tile.first_column, []
        for each in chain.products:
            if each.term:
                recover_sums(tile, self.state.scores[each.result], each.term, al.ZERO, each.term.depth.length)
        last_whole = al.sub(chain.columns.length, self.shape.columns)
        is_plain = is_whole = al.compare("le", first_column, last_whole)
        if self.mask:
            first, last = self.unmasked
            in_lap = al.modulo(first_column, self.lap_length.hi) if self.laps > 1 else first_column
            is_plain = al.both(is_whole, al.within(in_lap, first, al.sub(last, self.shape.columns - 2)))
        for plain in (each for each, never in ((True, al.FALSE), (False, al.TRUE)) if is_plain is not never):
            whole = plain or is_whole is al.TRUE
            start = al.minimum(first_column, last_whole.hi) if whole else first_column
            window = replace(tile, first_column=start, is_whole=whole)
            own, answers = builder.counter("row", self.warps.rows), self.mask.tests if self.mask and plain else {}
            with builder.capture() as arm, builder.loop(own, unrolled=True):
                RowUpdate(chain, self.state, window, al.add(own), answers).emit(lefts, ratios)
            arms.append(tuple(arm))
        builder.emit(*([If(is_plain, *arms)] if len(arms) > 1 else arms[0]))

    def _finish(self) -> None:
        self.state.combine(self.warps, self.chain)
        pieces = next((each.pieces for each in self.state.sums.values()), 1)
        write_results(self._outputs, pieces, self.chain.epilogue, self.state.results)

    @property
    def _lag(self) -> int:
        """The steps for which a slot stays in use after its own."""
        return LAG

    def _counted(self, kernel: DeviceKernel) -> DeviceKernel:
        chain, shape, share, repeats = self.chain, self.shape, 1 / self.depths, self.shape.column_warps
        step, width = StepCounter(chain, shape, self.device), self.width // repeats
        firsts = sum(len(each.pairs) for each in chain.products)
        step.multiply(shape.columns * repeats, shape.depth, chain.dtype, times=firsts)
        step.compute(len(chain.products) * chain.is_split * (1 + share), repeats)
        for each in chain.seconds:
            step.multiply(self.width, shape.columns, each.right.dtype, False, share * len(each.pairs))
            step.compute(2 * each.split.count + 3 * width / shape.columns if each.split else 0, share * repeats)
        for tiles, times in ((self.held.lefts, self.depths > 1), (self.held.rights, 1), (self.held.seconds, share)):
            for tile in tiles:
                step.copy(tile, times)
        terms = list(chain.terms.values())
        rescaling = len(chain.weights) * (6 + (len(chain.seconds) * width + 64) / shape.columns)
        step.compute(instruction_count(terms) + len(terms) + rescaling + 4 * len(global_loads(terms)), share * repeats)
        step.step.awaited_loads = share * bool(axes_in(global_loads(terms)) & set(chain.columns.axes))
        share = self.mask.share if self.mask else 1
        if self.mask and self.jobs.hi <= _FEW_BLOCKS * self.device.processors:
            share /= self.mask.used  # they all start at once, and the longest decides
        turns = min(self.turns.hi, math.ceil(self.turns.hi * share + 0.5))
        points = self.folds * shape.rows * self.width
        ending = points * (instruction_count(chain.epilogue.values) + 3) / WARP, 2 * points
        hides_start, used = self.is_persistent and turns > 1, self.mask.used if self.mask else 1
        return step.finish(kernel, self.folds * turns * self.depths, self.jobs.hi, self._lag, ending, hides_start, used)
