"""Lowering a contraction: each block multiplies along the depth for a tile of results, and runs the epilogue."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape, banded
from tcjit.codegen.families.tensor.emit.copies import Copy
from tcjit.codegen.families.tensor.emit.demand import StepCounter
from tcjit.codegen.families.tensor.emit.epilogue import FragmentView, Known, write_results
from tcjit.codegen.families.tensor.emit.left_in_registers import take_left
from tcjit.codegen.families.tensor.emit.mma import Fragments, Left, warps_for
from tcjit.codegen.families.tensor.emit.pipeline import FedPipeline, Pass, Pipeline
from tcjit.codegen.families.tensor.emit.recovery import recover_sums
from tcjit.codegen.families.tensor.emit.roles import Baton, Ring, specialise
from tcjit.codegen.families.tensor.emit.split import add_up, piece_products
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.match.operands import Operand, Point, Side, operands_of
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.footprint import SECTOR_BYTES, split_offset
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import Comment, DeviceKernel, KernelBuilder, Store
from tcjit.codegen.ir.summation import loop_in_blocks
from tcjit.errors import ScheduleError
from tcjit.support.integers import ceil_div

_BLOCK_DEPTH = 1024


@dataclass(frozen=True)
class Order:
    """The order in which blocks take their tiles (rasterisation)."""

    band: int  # the rows of tiles that go across together, so that they share what they read
    is_persistent: bool  # a block takes many tiles, and copies for the next while it writes the last


@dataclass(frozen=True)
class _TileOrigin:
    batch: Point
    row: Expr
    column: Expr
    depth: Expr
    steps: Expr


def waits_each_step(contraction: Contraction) -> bool:
    """Whether a step's products have to end before the next one's start."""
    return contraction.restarts or any(each.in_registers for each in contraction.operands)


class MatmulLowering:
    def __init__(
        self, contraction: Contraction, shape: BlockShape, order: Order, part: Var, in_blocks: bool, device: DeviceModel
    ) -> None:
        """`part` counts the pieces that the depth is split into. The epilogue may use it.

        Tensor cores round their sums toward zero. `in_blocks`, they start afresh often, and ordinary additions follow.
        With split or 8-bit operands they do so at every step.
        """
        self.contraction, self.shape, self.order, self.part, self.device = contraction, shape, order, part, device
        self.steps = al.ceil_quotient(al.ceil_quotient(contraction.depth.length, shape.depth), part.extent)
        self.rounds = contraction.rounds
        self.in_blocks = in_blocks and self.steps.hi * shape.depth * len(self.rounds) > _BLOCK_DEPTH
        self.waits = waits_each_step(contraction)
        self.lag = int(shape.uses_wgmma and (not self.waits or (shape.stages > 2 and not shape.is_specialised)))
        self.down = al.ceil_quotient(contraction.rows.length, shape.rows)
        self.across = al.ceil_quotient(contraction.columns.length, shape.columns)
        self.grid = al.product([self.down, self.across]), part.extent, contraction.batch.length
        self.count = al.product(self.grid)
        self.most_blocks = device.processors * shape.blocks_per_processor if order.is_persistent else self.count.hi
        self.block = al.counter("block@launch", al.minimum(self.count, self.most_blocks))
        self.thread = al.counter("thread@launch", shape.all_threads)
        self.builder = KernelBuilder(simd=False)

    def lower(self, name: str, comments: Sequence[str]) -> DeviceKernel:
        builder, shape, contraction = self.builder, self.shape, self.contraction
        builder.emit(*map(Comment, comments))
        self.needed = self.count
        if contraction.is_needed is not al.TRUE:
            self.needed = builder.let("tiles", al.product([*self.grid[:2], contraction.needed_batches]))
        self.tiles = {each: self._tile(each) for each in operands_of(self.rounds[0])}
        copied = [each.tiled for each in contraction.operands]
        self.pipeline: Pipeline | FedPipeline
        if shape.is_specialised:
            ring = Ring(builder, shape, "tile", shape.stages, copied)
            self.pipeline = FedPipeline(ring, self.lag)
            specialise(builder, shape, self.thread, [ring], lambda thread: self._produce(ring, thread), self._consume)
        else:
            self.pipeline = Pipeline(builder, shape, self.thread, copied, self.lag)
            with builder.when(al.TRUE if self.needed is self.count else self._exists(al.ZERO)):
                self.pipeline.fill(self._pass(self._locate(al.ZERO), al.ZERO))
            self._consume(self.thread)
        return self._counted(builder.finish(name, comments, self.block, self.thread, shape.blocks_per_processor))

    @contextmanager
    def _each_turn(self) -> Iterator[Expr]:
        turn = self.builder.counter("turn", ceil_div(self.count.hi, self.most_blocks))
        with self.builder.loop(turn, unrolled=False), self.builder.when(self._exists(al.add(turn))):
            yield al.add(turn)

    def _produce(self, ring: Ring, thread: Var) -> None:
        with self._each_turn() as turn:
            trip = self._pass(self._locate(turn), turn)
            step = self.builder.counter("step", trip.steps)
            with self.builder.loop(step, unrolled=False):
                ring.fill(al.add(trip.earlier, step), lambda slot: trip.copies(al.add(step), slot), thread)

    def _consume(self, thread: Var) -> None:
        self.warps = warps_for(self.builder, self.shape, thread, self.device)
        results = dict.fromkeys(each.result for each in self.contraction.products)
        self.sums = {each: self.warps.fragments("sums", self.shape.columns, each.dtype) for each in results}
        self.baton = Baton(self.builder, self.shape, self.warps.group)
        self.baton.hand_out()
        with self._each_turn() as turn:
            self._compute_tile(turn)
        self.baton.put_away()

    def _tile(self, operand: Operand) -> SwizzledTile:
        shape, is_left, (per_line, per_term) = self.shape, operand.lines == self.contraction.rows, operand.sharing
        lines, share = (shape.rows, 64) if is_left else (shape.columns, shape.columns // shape.column_warps)
        if lines % per_line or shape.depth % per_term:
            raise ScheduleError(f"a block must take whole elements of {operand.tiled.name}")
        lines, depth = lines // per_line, shape.depth // per_term
        share = share if shape.uses_wgmma and operand.tiled is operand else lines  # the lines of one instruction
        return SwizzledTile.declare(self.builder, operand.tiled, lines, depth, shape.stages, share)

    def _number(self, turn: Expr) -> Expr:
        return al.linear([(turn, self.most_blocks), (self.block, 1)])

    def _exists(self, turn: Expr) -> Expr:
        return al.compare("lt", self._number(turn), self.needed)

    def _locate(self, turn: Expr) -> _TileOrigin:
        let, shape = self.builder.let, self.shape
        number = let("tile", al.minimum(self._number(turn), al.sub(self.count, 1)))
        within, part, batch = al.unflatten(number, self.grid)
        row, column = banded(let("within", within), self.down, self.across, self.order.band)
        point = {axis: let(label(axis.name), at) for axis, at in self.contraction.batch.point(batch).items()}
        skipped, steps = self._reach(point)
        return _TileOrigin(
            point | {self.part: let("part", part)},
            let("first_row", al.scale(row, shape.rows)),
            let("first_column", al.scale(column, shape.columns)),
            let("first_depth", al.scale(al.add(skipped, al.product([part, steps])), shape.depth)),
            steps,
        )

    def _reach(self, batch: Point) -> tuple[Expr, Expr]:
        """The steps before the window, and those of each part within it. An empty window takes one, of zeros."""
        if not (window := self.contraction.window):
            return al.ZERO, self.steps
        [interval], inner, depth = window.intervals, Side(self.contraction.depth.axes[1:]).length, self.shape.depth
        ends = interval.ends(window.axis)
        first, stop = (al.product([al.clamp(al.substitute(x, batch), 0, window.axis.extent), inner]) for x in ends)
        skipped = self.builder.let("skipped", al.quotient(first, depth))
        steps = al.ceil_quotient(al.sub(al.ceil_quotient(stop, depth), skipped), self.part.extent)
        return skipped, self.builder.let("steps", al.clamp(steps, 1, self.steps.hi))

    def _pass(self, place: _TileOrigin, turn: Expr) -> Pass:
        """Through the depth, for each point of the pool. Each stretch of it takes a step for each round."""

        def copies(number: Expr, slot: Expr) -> list[Copy]:
            found = []
            for at, products in enumerate(self.rounds):
                is_now = al.compare("eq", al.modulo(number, len(self.rounds)), at)
                for each, first in zip(operands_of(products), self.tiles, strict=True):
                    own, (per_line, per_term) = self._part(first, place, number, slot), each.sharing
                    tile, line = replace(own.tile, operand=each.tiled), al.quotient(own.line, per_line)
                    found.append(Copy(tile, slot, own.batch, line, al.quotient(own.depth, per_term), is_now))
            return found

        steps = al.product([place.steps, self.contraction.pool.points.length, len(self.rounds)])
        return Pass(copies, steps, al.product([turn, steps]))

    def _part(self, operand: Operand, place: _TileOrigin, number: Expr, slot: Expr) -> Copy:
        """Of an operand, in one step of a pass."""
        pool, line = self.contraction.pool.points, place.row if operand.lines == self.contraction.rows else place.column
        number = al.quotient(number, len(self.rounds))
        step, point = al.unflatten(number, (self.steps, pool.length)) if pool.axes else (number, al.ZERO)
        depth = al.linear([(place.depth, 1), (step, self.shape.depth)])
        return Copy(self.tiles[operand], slot, place.batch | pool.point(point), line, depth)

    def _compute_tile(self, turn: Expr) -> None:
        builder, contraction, place = self.builder, self.contraction, self._locate(turn)
        window = FragmentView(self.warps, place.batch, contraction.rows, place.row, contraction.columns, place.column)
        self.pipeline.start()
        results = (self._pooled if contraction.pool.reductions else self._summed)(
            window, place, self._pass(place, turn)
        )
        if turn.hi and isinstance(self.pipeline, Pipeline):
            with builder.when(self._exists(following := al.add(turn, 1))):
                self.pipeline.fill(self._pass(self._locate(following), following))
        write_results(window, next(iter(results.values())).pieces, contraction.epilogue, _known(results))

    def _pooled(self, window: FragmentView, place: _TileOrigin, trip: Pass) -> dict[Var, Fragments]:
        builder, warps, pool = self.builder, self.warps, self.contraction.pool
        results = {}
        for each in pool.reductions:
            results[each.result] = warps.fragments(label(each.result.name), self.shape.columns, each.result.dtype)
            warps.clear([results[each.result]], each.reducer.identity(each.result.dtype))
        point = builder.counter("point", pool.points.length)
        with builder.loop(point, unrolled=False):
            window = replace(window, batch=window.batch | pool.points.point(al.add(point)))
            sums = self._summed(window, place, trip, al.product([point, self.steps]))
            own, piece = builder.counter("row", warps.rows), builder.counter("piece", next(iter(sums.values())).pieces)
            row = window.row_point(al.add(own))[0]
            with builder.loops([own, piece]), window.runs(row, al.add(piece)) as (run, first, _):
                at = al.add(own), al.add(piece), al.add(first, run.lane)
                terms = run.values([each.term for each in pool.reductions], _known(sums)(*at))
                with builder.loop(run.lane, unrolled=True):
                    for each, term in zip(pool.reductions, terms, strict=True):
                        running = results[each.result].at(*at)
                        builder.emit(Store(running, al.op(each.reducer.value, running, term)))
        return results

    def _summed(
        self, window: FragmentView, place: _TileOrigin, trip: Pass, earlier: Expr = al.ZERO
    ) -> dict[Var, Fragments]:
        """The products' results, from the steps of `trip` that follow the `earlier` ones."""
        builder, warps, contraction, sums = self.builder, self.warps, self.contraction, list(self.sums.values())
        steps = al.scale(place.steps, len(self.rounds))
        step, totals = builder.counter("step", steps), self.sums
        if self.in_blocks or contraction.restarts:
            totals = {each: warps.fragments("totals", self.shape.columns, may_spill=self.in_blocks) for each in totals}
            warps.clear(list(totals.values()))

        def add_block() -> None:
            if not self.waits:
                warps.wait(sums)
            for result, scale in {each.result: each.scale for each in contraction.products}.items():
                add_up(warps, totals[result], self.sums[result], scale)
            warps.reset(sums)

        warps.reset(sums)
        if totals is self.sums:
            with builder.loop(step, unrolled=False):
                self._step(place, trip, al.add(earlier, step), al.compare("gt", step, 0))
            warps.wait(sums)
        else:
            longest = 1 if contraction.restarts else _BLOCK_DEPTH // self.shape.depth
            with loop_in_blocks(builder, step, al.ZERO, steps, longest, add_block) as first:
                self._step(place, trip, al.add(earlier, step), al.compare("gt", step, first))
        for each in contraction.products:
            if each.term:
                recover_sums(
                    window, totals[each.result], each.term, place.depth, al.scale(place.steps, self.shape.depth)
                )
        return totals

    def _step(self, place: _TileOrigin, trip: Pass, step: Expr, adds: Expr) -> None:
        warps, pipeline, products = self.warps, self.pipeline, self.rounds[0]
        slot = pipeline.acquire(trip, step)
        sides = dict.fromkeys(each.lefts for each in products)
        lefts = {side: self._left_pieces(side, place, step, slot) for side in sides}
        work = [
            multiplication
            for each in products
            for rights in [[(self.tiles[right], slot) for right in each.rights]]
            for multiplication in piece_products(self.sums[each.result], lefts[each.lefts], rights, each.pairs)
        ]
        self.baton.take()
        warps.multiply(work, adds)
        self.baton.pass_on()
        if not self.waits:
            warps.wait_for_earlier()
        if self.lag:
            pipeline.release(trip, step)
        if self.waits:
            warps.wait(list(self.sums.values()))
        if not self.lag:
            pipeline.release(trip, step)

    def _left_pieces(self, side: Sequence[Operand], place: _TileOrigin, step: Expr, slot: Expr) -> Sequence[Left]:
        if not side[0].in_registers:
            return [(self.tiles[each], slot) for each in side]
        return take_left(self.warps, side[0], self._part(side[0], place, step, slot))

    def _counted(self, kernel: DeviceKernel) -> DeviceKernel:
        shape, contraction = self.shape, self.contraction
        epilogue, pool = contraction.epilogue, contraction.pool
        step = StepCounter(contraction, shape, self.device)
        for each in self.rounds[0]:
            step.multiply(shape.columns, shape.depth, contraction.dtype, not each.left.in_registers, len(each.pairs))
        for operand, tile in self.tiles.items():
            step.copy(tile)
            if operand.in_registers:
                step.take(operand)
        step.compute(len(self.sums) * contraction.restarts)
        pooling = instruction_count(each.term for each in pool.reductions) + len(pool.reductions)
        instructions, points = (
            instruction_count(epilogue.values) + 3 + pooling * pool.points.extent,
            shape.rows * shape.columns,
        )
        ending = points * instructions / WARP, points * sum(self._store_bytes(each.target) for each in epilogue.writes)
        steps = ceil_div(ceil_div(contraction.usual_depth, shape.depth), self.part.extent) * pool.points.extent
        return step.finish(kernel, steps * len(self.rounds), self.count.hi, self.lag, ending, self.order.is_persistent)

    def _store_bytes(self, target: Load) -> int:
        """An element takes a whole sector, unless its neighbours along a side are near."""
        strides, sides = split_offset(target.offset), (self.contraction.rows, self.contraction.columns)
        nearest = min(abs(strides.get(side.axes[-1], 1)) for side in sides)
        return min(nearest * target.dtype.itemsize, 2 * SECTOR_BYTES)


def _known(results: Mapping[Var, Fragments]) -> Known:
    return lambda *at: {result: fragments.at(*at) for result, fragments in results.items()}
