"""Lowering a chain: each block takes some rows, and streams along their columns without storing any of them."""

import math
from collections.abc import Mapping, Sequence

from tcjit.codegen import algebra as al
from tcjit.codegen.cost import instruction_count
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import Buffer, Expr, Load, Var
from tcjit.codegen.integers import ceil_div, next_power_of_two, round_up
from tcjit.codegen.loops import Builder, Comment, Declare, If, Instruction, Kernel, Store
from tcjit.codegen.stage import Reduction, label
from tcjit.codegen.tensor.chain import Chain, Weight
from tcjit.codegen.tensor.copies import Copy
from tcjit.codegen.tensor.epilogue import Window, write_results
from tcjit.codegen.tensor.factors import constant_value, product
from tcjit.codegen.tensor.masks import Mask
from tcjit.codegen.tensor.operands import PTX_TYPES, Point, distinct, global_loads
from tcjit.codegen.tensor.order import banded
from tcjit.codegen.tensor.pipeline import Pass, Pipeline
from tcjit.codegen.tensor.shape import Shape
from tcjit.codegen.tensor.tiles import Tile
from tcjit.codegen.tensor.timing import Step, timed
from tcjit.codegen.tensor.warps import Fragments, Multiplication, warps_for
from tcjit.lang.dtypes import DType

LAG = 1  # a step's slot also feeds the second products, which run after the next copies have started
_F32 = DType.FLOAT32
_ZERO, _LOWEST = al.const(0, _F32), al.const(-math.inf, _F32)


class ChainLowering:
    def __init__(self, chain: Chain, shape: Shape, part: Var, mask: Mask | None, device: DeviceModel) -> None:
        """`part` counts the pieces that the columns are split into. The epilogue may use it."""
        self.chain, self.shape, self.part, self.mask, self.device = chain, shape, part, mask, device
        self.all_turns = ceil_div(chain.columns.extent, shape.columns)
        self.turns = ceil_div(self.all_turns, part.extent)
        self.depths = ceil_div(chain.depth.extent, shape.depth)
        self.width = round_up(chain.outputs.extent, 16)
        self.grid = ceil_div(chain.rows.extent, shape.rows), part.extent, chain.batch.extent
        self.block, self.thread = (
            al.counter("block@launch", math.prod(self.grid)),
            al.counter("thread@launch", shape.threads),
        )
        self.builder = Builder(simd=False)

    def lower(self, name: str, comments: Sequence[str]) -> Kernel:
        builder, chain, shape = self.builder, self.chain, self.shape
        builder.emit(*map(Comment, comments))
        self.warps = warps_for(builder, shape, self.thread)
        self._locate()
        self._declare_tiles()
        self.pipeline = Pipeline(builder, shape, self.thread, chain.operands, LAG)
        self.trip = Pass(self._copies, al.scale(self.own_turns, self.depths))
        self.pipeline.fill(self.trip)
        self._declare_sums()
        self.pipeline.start()
        turn = builder.counter("turn", self.turns)
        with builder.loop(turn, unrolled=False), builder.when(al.compare("lt", turn, self.own_turns)):
            self._turn(al.add(turn))
        self._finish()
        return self._timed(builder.finish(name, comments, self.block, self.thread, shape.blocks_per_processor))

    def _locate(self) -> None:
        let, shape, (down, parts, matrices) = self.builder.let, self.shape, self.grid
        number, part = al.unflatten(al.add(self.block), (down * matrices, parts))
        batch, row = banded(number, matrices, down, self._band)
        self.batch = {axis: let(label(axis.name), at) for axis, at in self.chain.batch.point(batch).items()}
        self.batch[self.part] = part = let("part", part)
        # Under a causal mask the last rows see the most, and should start first.
        self.first_row = let("first_row", al.scale(al.sub(down - 1, row) if self.mask else row, shape.rows))
        first, stop = al.scale(part, self.turns), al.minimum(al.scale(al.add(part, 1), self.turns), self.all_turns)
        if self.mask:
            first_column, last_column = self.mask.visible(self.batch, self.first_row, shape.rows)
            first = al.maximum(first, al.quotient(first_column, shape.columns))
            stop = al.minimum(stop, al.add(al.quotient(last_column, shape.columns), 1))
        self.first_turn = let("first_turn", first)
        self.own_turns = let("turns", al.clamp(al.sub(stop, self.first_turn), 0, self.turns))

    @property
    def _band(self) -> int:
        """Blocks of unequal length finish together if many matrices start together: as many as the cache holds."""
        rights = [*(each.right for each in self.chain.products), *(each.right for each in self.chain.seconds)]
        nbytes = sum(each.lines.extent * each.depth.extent * each.dtype.itemsize for each in rights)
        return next_power_of_two(self.device.cache_bytes // 4 // nbytes) if self.mask else 1

    def _declare_tiles(self) -> None:
        """If one step covers the depth, the left operands are the same in all steps, and stay."""
        builder, chain, shape = self.builder, self.chain, self.shape
        slots = shape.stages if self.depths > 1 else 1
        self.lefts = {
            each: Tile.declare(builder, each, shape.rows, shape.depth, slots, 64 if shape.uses_wgmma else shape.rows)
            for each in distinct(each.left for each in chain.products)
        }
        self.rights = {
            each: Tile.declare(builder, each, shape.columns, shape.depth, shape.stages, shape.columns)
            for each in distinct(each.right for each in chain.products)
        }
        self.seconds = {
            each: Tile.declare(builder, each, self.width, shape.columns, shape.stages, self.width)
            for each in distinct(each.right for each in chain.seconds)
        }

    def _declare_sums(self) -> None:
        builder, warps = self.builder, self.warps
        self.scores = {each.result: warps.fragments("scores", self.shape.columns) for each in self.chain.products}
        self.sums = {each.result: warps.fragments("sums", self.width) for each in self.chain.seconds}
        warps.clear(list(self.sums.values()))
        self.running: dict[Var, Buffer] = {}
        for each in self.chain.reductions:
            self.running[each.result] = builder.registers(label(each.result.name), each.result.dtype, warps.rows)
            own = builder.counter("row", warps.rows)
            with builder.loop(own, unrolled=True):
                builder.emit(Store(al.load(self.running[each.result], al.add(own)), _identity(each)))

    def _first_column(self, turn: Expr) -> Expr:
        return al.scale(al.minimum(al.add(self.first_turn, turn), self.all_turns - 1), self.shape.columns)

    def _left_slot(self, slot: Expr) -> Expr:
        return slot if self.depths > 1 else al.ZERO

    def _copies(self, step: Expr, slot: Expr) -> list[Copy]:
        chunk, turn = al.unflatten(step, (self.depths, self.turns))
        depth, column = al.scale(chunk, self.shape.depth), self._first_column(turn)
        needs_left = al.TRUE if self.depths > 1 else al.compare("eq", step, 0)
        is_last_chunk = al.compare("eq", chunk, self.depths - 1)
        wanted = [
            *(
                Copy(tile, self._left_slot(slot), self.batch, self.first_row, depth, needs_left)
                for tile in self.lefts.values()
            ),
            *(Copy(tile, slot, self.batch, column, depth) for tile in self.rights.values()),
            *(Copy(tile, slot, self.batch, al.ZERO, column, is_last_chunk) for tile in self.seconds.values()),
        ]
        return [each for each in wanted if each.condition is not al.FALSE]

    def _turn(self, turn: Expr) -> None:
        builder, warps, chain = self.builder, self.warps, self.chain
        scores, chunk = list(self.scores.values()), builder.counter("chunk", self.depths)
        warps.reset(scores)
        with builder.loop(chunk, unrolled=False):
            step = al.linear([(turn, self.depths), (chunk, 1)])
            slot = self.pipeline.acquire(self.trip, step)
            work = [
                Multiplication(
                    self.scores[each.result],
                    (self.lefts[each.left], self._left_slot(slot)),
                    (self.rights[each.right], slot),
                )
                for each in chain.products
            ]
            warps.multiply(work, adds=al.compare("gt", chunk, 0))
            warps.wait_for_earlier()
            self.pipeline.release(self.trip, step)
        warps.wait(scores)

        # The scores die as these are made, so they take no further registers.
        lefts = {each.result: self._alias("weighted", scores[0]) for each in chain.seconds}
        self._reduce_tile(builder.let("first_column", self._first_column(turn)), lefts)
        if chain.seconds:
            builder.emit(Comment("Multiply what the rows weigh by the second operands."))
            slot = builder.let("slot", self.pipeline.slot(self.trip, al.linear([(turn, self.depths)], self.depths - 1)))
            work = []
            for each in chain.seconds:
                floats = lefts[each.result].buffer
                words = builder.registers("weighted_pairs", DType.UINT32, floats.size // 2)
                places = al.load(words, 0), al.load(floats, 0)
                builder.emit(Instruction("pack_pairs", places, (), (words.size, PTX_TYPES[each.right.dtype])))
                work.append(Multiplication(self.sums[each.result], words, (self.seconds[each.right], slot)))
            warps.multiply(work)
            # The assembler waits after every single product if sums are in flight from one turn to the next.
            warps.wait(list(self.sums.values()))

    def _alias(self, name: str, like: Fragments) -> Fragments:
        buffer = Buffer(self.builder.unique(name), _F32, like.buffer.space, like.buffer.size)
        self.builder.emit(Declare(buffer))
        return Fragments(buffer, like.pieces)

    def _reduce_tile(self, first_column: Expr, lefts: Mapping[Var, Fragments]) -> None:
        """Only a tile that reaches past the last column pays for masks."""
        builder, last_whole = self.builder, self.chain.columns.extent - self.shape.columns
        is_whole = al.compare("le", first_column, last_whole)
        arms = []
        for start in [al.minimum(first_column, last_whole)] * (is_whole is not al.FALSE) + [first_column] * (
            is_whole is not al.TRUE
        ):
            with builder.capture() as arm:
                window = Window(self.warps, self.batch, self.chain.rows, self.first_row, self.chain.columns, start)
                own = builder.counter("row", self.warps.rows)
                with builder.loop(own, unrolled=True):
                    _RowUpdate(self, window, al.add(own)).emit(lefts)
            arms.append(tuple(arm))
        builder.emit(*([If(is_whole, *arms)] if len(arms) > 1 else arms[0]))

    def _finish(self) -> None:
        builder, chain, warps = self.builder, self.chain, self.warps
        own = builder.counter("row", warps.rows)
        with builder.loop(own, unrolled=True):
            for each in chain.reductions:
                if all(each != weight.top for weight in chain.weights):
                    _combine_quad(builder, each, al.load(self.running[each.result], al.add(own)))

        def known(row: Expr, piece: Expr, lane: Expr) -> dict[Expr, Expr]:
            rows: dict[Expr, Expr] = {result: al.load(buffer, row) for result, buffer in self.running.items()}
            return rows | {result: sums.at(row, piece, lane) for result, sums in self.sums.items()}

        window = Window(warps, self.batch, chain.rows, self.first_row, chain.outputs, al.ZERO)
        write_results(window, self.width // 8 if chain.seconds else 1, chain.epilogue, known)

    def _timed(self, kernel: Kernel) -> Kernel:
        chain, shape, share = self.chain, self.shape, 1 / self.depths
        step = Step(shape, self.device)
        step.multiply(shape.columns, shape.depth, chain.products[0].left.dtype.itemsize, times=len(chain.products))
        step.multiply(self.width, shape.columns, 2, left_is_shared=False, times=share * len(chain.seconds))
        for tiles, times in ((self.lefts, self.depths > 1), (self.rights, 1), (self.seconds, share)):
            for tile in tiles.values():
                step.copy(tile, times)
        terms = list(chain.terms.values())
        rescaling = len(chain.weights) * (6 + (len(chain.seconds) * self.width + 64) / shape.columns)
        step.compute(instruction_count(terms) + len(terms) + rescaling + 4 * len(global_loads(terms)), share)
        turns = min(self.turns, math.ceil(self.turns * self.mask.share + 0.5)) if self.mask else self.turns
        return timed(kernel, step, turns * self.depths, self.block.extent, shape.rows * self.width / 8, LAG, False)


class _RowUpdate:
    """Takes one tile of one of a thread's rows into the running results."""

    def __init__(self, lowering: ChainLowering, window: Window, own: Expr) -> None:
        self.lowering, self.window, self.own = lowering, window, own
        self.builder, self.chain = lowering.builder, lowering.chain
        self.row: Point = window.row_point(own)[0]
        self.pieces = lowering.shape.columns // 8
        self.kept: dict[Reduction, Buffer] = {}  # the terms of the running maxima
        self.shifts: dict[Reduction, Expr] = {}

    def emit(self, lefts: Mapping[Var, Fragments]) -> None:
        for top in dict.fromkeys(weight.top for weight in self.chain.weights):
            self._raise_top(top)
        self._accumulate(lefts)

    def _keep(self, name: str, value: Expr) -> Expr:
        place = al.load(self.builder.registers(name, _F32, 1), 0)
        self.builder.emit(Store(place, value))
        return place

    def _running(self, result: Var) -> Load:
        return al.load(self.lowering.running[result], self.own)

    def _scores(self, piece: Expr, lane: Expr) -> dict[Expr, Expr]:
        return {result: scores.at(self.own, piece, lane) for result, scores in self.lowering.scores.items()}

    def _raise_top(self, top: Reduction) -> None:
        builder, running = self.builder, self._running(top.result)
        builder.emit(Comment("Raise the row's running maximum, and rescale what was summed under the old one."))
        old, piece = self._keep("old_top", running), builder.counter("piece", self.pieces)
        self.kept[top] = kept = builder.registers("terms", _F32, 2 * self.pieces)
        with builder.loop(piece, unrolled=True), self.window.runs(self.row, al.add(piece)) as (run, first, has_column):
            lane = al.add(first, run.lane)
            [term] = run.values([top.term], self._scores(al.add(piece), lane))
            place = al.load(kept, al.linear([(piece, 2), (lane, 1)]))
            with builder.loop(run.lane, unrolled=True):
                builder.emit(
                    Store(place, al.select(has_column, term, _LOWEST)), Store(running, al.op("max", running, place))
                )
        _combine_quad(builder, top, running)
        # While every term so far is -inf, their weights must be 0 and not NaN.
        self.shifts[top] = self._keep("shift", al.select(al.compare("eq", running, _LOWEST), _ZERO, running))
        for weight in (each for each in self.chain.weights if each.top == top):
            ratio = self._keep("ratio", al.select(al.compare("eq", old, _LOWEST), _ZERO, self._weigh(weight, old)))
            for result in (each for each in self.chain.terms if self.chain.weight_of(each) == weight):
                self._rescale(result, ratio)

    def _weigh(self, weight: Weight, value: Expr) -> Expr:
        rate = product([al.substitute(weight.rate, self.row), al.const(math.log2(math.e), _F32)])
        folded = rate if (number := constant_value(rate)) is None else al.const(number, _F32)
        # The difference comes first. Folded into one multiply-add, a mask of -1e30 would leave a huge residue.
        return al.op("fast_exp2", al.op("mul", al.op("sub", value, self.shifts[weight.top]), folded))

    def _rescale(self, result: Var, ratio: Expr) -> None:
        builder, sums = self.builder, self.lowering.sums.get(result)
        piece, lane = builder.counter("piece", sums.pieces if sums else 1), builder.counter("e", 2 if sums else 1)
        place = sums.at(self.own, al.add(piece), al.add(lane)) if sums else self._running(result)
        with builder.loops([piece, lane]):
            builder.emit(Store(place, al.op("mul", place, ratio)))

    def _accumulate(self, lefts: Mapping[Var, Fragments]) -> None:
        builder, chain = self.builder, self.chain
        others = [each for each in chain.reductions if each not in self.kept]
        piece = builder.counter("piece", self.pieces)
        with builder.loop(piece, unrolled=True), self.window.runs(self.row, al.add(piece)) as (run, first, has_column):
            lane = al.add(first, run.lane)
            kept = {top: al.load(buffer, al.linear([(piece, 2), (lane, 1)])) for top, buffer in self.kept.items()}
            known = self._scores(al.add(piece), lane) | {top.term: place for top, place in kept.items()}
            known |= {weight.value: self._weigh(weight, kept[weight.top]) for weight in chain.weights}
            terms = run.values([*(each.term for each in others), *(each.left for each in chain.seconds)], known)
            with builder.loop(run.lane, unrolled=True):
                for each, term in zip(others, terms, strict=False):
                    running = self._running(each.result)
                    builder.emit(
                        Store(running, al.op(each.reducer.value, running, al.select(has_column, term, _identity(each))))
                    )
                for second, term in zip(chain.seconds, terms[len(others) :], strict=True):
                    builder.emit(
                        Store(
                            lefts[second.result].at(self.own, al.add(piece), lane), al.select(has_column, term, _ZERO)
                        )
                    )


def _identity(reduction: Reduction) -> Expr:
    return al.const(reduction.reducer.identity(reduction.result.dtype), reduction.result.dtype)


def _combine_quad(builder: Builder, reduction: Reduction, place: Load) -> None:
    """Leaves the result of the four lanes that share a row in each of them."""
    for distance in (1, 2):
        builder.emit(
            Store(place, al.op(reduction.reducer.value, place, al.op("shuffle_xor", place, al.const(distance))))
        )
