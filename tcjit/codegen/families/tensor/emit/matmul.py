"""Lowering a contraction: each block multiplies along the depth for a tile of results, and runs the epilogue."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import BlockShape, banded
from tcjit.codegen.families.tensor.emit.copies import Copy
from tcjit.codegen.families.tensor.emit.cost import StepCost, timed
from tcjit.codegen.families.tensor.emit.epilogue import FragmentView, write_results
from tcjit.codegen.families.tensor.emit.mma import Fragments, Multiplication, warps_for
from tcjit.codegen.families.tensor.emit.pipeline import Pass, Pipeline
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.contraction import Contraction
from tcjit.codegen.families.tensor.match.operands import Point
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Var
from tcjit.codegen.ir.instruction_count import instruction_count
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import Comment, DeviceKernel, KernelBuilder, Store
from tcjit.codegen.ir.summation import loop_in_blocks
from tcjit.support.integers import ceil_div

_STORE_BYTES_PER_CYCLE = 24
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


class MatmulLowering:
    def __init__(
        self, contraction: Contraction, shape: BlockShape, order: Order, part: Var, in_blocks: bool, device: DeviceModel
    ) -> None:
        """`part` counts the pieces that the depth is split into. The epilogue may use it.

        Tensor cores round their sums toward zero. `in_blocks`, they start afresh often, and ordinary additions follow.
        """
        self.contraction, self.shape, self.order, self.part, self.device = contraction, shape, order, part, device
        self.steps = al.ceil_quotient(al.ceil_quotient(contraction.depth.length, shape.depth), part.extent)
        self.in_blocks = in_blocks and self.steps.hi * shape.depth > _BLOCK_DEPTH
        self.down = al.ceil_quotient(contraction.rows.length, shape.rows)
        self.across = al.ceil_quotient(contraction.columns.length, shape.columns)
        self.grid = al.product([self.down, self.across]), part.extent, contraction.batch.length
        self.count = al.product(self.grid)
        self.most_blocks = device.processors * shape.blocks_per_processor if order.is_persistent else self.count.hi
        self.block = al.counter("block@launch", al.minimum(self.count, self.most_blocks))
        self.thread = al.counter("thread@launch", shape.threads)
        self.builder = KernelBuilder(simd=False)

    def lower(self, name: str, comments: Sequence[str]) -> DeviceKernel:
        builder, shape, contraction = self.builder, self.shape, self.contraction
        builder.emit(*map(Comment, comments))
        self.warps = warps_for(builder, shape, self.thread)
        self.tiles = {
            each: SwizzledTile.declare(builder, each, lines, shape.depth, shape.stages, share)
            for each in contraction.operands
            for lines, share in [self._lines(each.lines == contraction.rows)]
        }
        self.pipeline = Pipeline(builder, shape, self.thread, contraction.operands, self.warps.lag)
        self.sums = {each.result: self.warps.fragments("sums", shape.columns) for each in contraction.products}

        turn = builder.counter("turn", ceil_div(self.count.hi, self.most_blocks))
        self.pipeline.fill(self._pass(self._locate(al.ZERO), al.ZERO))
        with builder.loop(turn, unrolled=False), builder.when(self._exists(al.add(turn))):
            self._compute_tile(al.add(turn))
        kernel = builder.finish(name, comments, self.block, self.thread, shape.blocks_per_processor)
        return self._timed(kernel)

    def _lines(self, is_left: bool) -> tuple[int, int]:
        """An operand's lines in a block, and in one instruction."""
        shape = self.shape
        lines, share = (shape.rows, 64) if is_left else (shape.columns, shape.columns // shape.column_warps)
        return lines, share if shape.uses_wgmma else lines

    def _number(self, turn: Expr) -> Expr:
        return al.linear([(turn, self.most_blocks), (self.block, 1)])

    def _exists(self, turn: Expr) -> Expr:
        return al.compare("lt", self._number(turn), self.count)

    def _locate(self, turn: Expr) -> _TileOrigin:
        let, shape = self.builder.let, self.shape
        number = let("tile", al.minimum(self._number(turn), al.sub(self.count, 1)))
        within, part, batch = al.unflatten(number, self.grid)
        row, column = banded(let("within", within), self.down, self.across, self.order.band)
        point = {axis: let(label(axis.name), at) for axis, at in self.contraction.batch.point(batch).items()}
        return _TileOrigin(
            point | {self.part: let("part", part)},
            let("first_row", al.scale(row, shape.rows)),
            let("first_column", al.scale(column, shape.columns)),
            let("first_depth", al.product([part, self.steps, shape.depth])),
        )

    def _pass(self, place: _TileOrigin, turn: Expr) -> Pass:
        def copies(step: Expr, slot: Expr) -> list[Copy]:
            depth = al.linear([(place.depth, 1), (step, self.shape.depth)])
            return [
                Copy(tile, slot, place.batch, place.row if each.lines == self.contraction.rows else place.column, depth)
                for each, tile in self.tiles.items()
            ]

        return Pass(copies, self.steps, al.product([turn, self.steps]))

    def _compute_tile(self, turn: Expr) -> None:
        builder, warps, pipeline, contraction = self.builder, self.warps, self.pipeline, self.contraction
        place, step = self._locate(turn), builder.counter("step", self.steps)
        trip, results = self._pass(place, turn), self.sums
        if self.in_blocks:
            results = {each: warps.fragments("totals", self.shape.columns, may_spill=True) for each in self.sums}
            warps.clear(list(results.values()))
        warps.reset(list(self.sums.values()))
        pipeline.start()
        with self._each_step(step, results) as first:
            slot = pipeline.acquire(trip, al.add(step))
            work = [
                Multiplication(self.sums[each.result], (self.tiles[each.left], slot), (self.tiles[each.right], slot))
                for each in contraction.products
            ]
            warps.multiply(work, adds=al.compare("gt", step, first))
            warps.wait_for_earlier()
            pipeline.release(trip, al.add(step))
        if turn.hi:
            with builder.when(self._exists(following := al.add(turn, 1))):
                pipeline.fill(self._pass(self._locate(following), following))
        window = FragmentView(warps, place.batch, contraction.rows, place.row, contraction.columns, place.column)
        write_results(
            window,
            next(iter(results.values())).pieces,
            contraction.epilogue,
            lambda *at: {result: fragments.at(*at) for result, fragments in results.items()},
        )

    @contextmanager
    def _each_step(self, step: Var, totals: Mapping[Var, Fragments]) -> Iterator[Expr]:
        """It gives the step at which the tensor cores start new sums."""
        builder, sums = self.builder, list(self.sums.values())

        def add_block() -> None:
            self.warps.wait(sums)
            for result, each in self.sums.items():
                at = builder.counter("i", each.buffer.size)
                total = al.load(totals[result].buffer, al.add(at))
                with builder.loop(at, unrolled=True):
                    builder.emit(Store(total, al.op("add", total, al.load(each.buffer, al.add(at)))))
            self.warps.reset(sums)

        if self.in_blocks:
            with loop_in_blocks(builder, step, al.ZERO, self.steps, _BLOCK_DEPTH // self.shape.depth, add_block) as at:
                yield at
            return
        with builder.loop(step, unrolled=False):
            yield al.ZERO
        self.warps.wait(sums)

    def _timed(self, kernel: DeviceKernel) -> DeviceKernel:
        shape, epilogue = self.shape, self.contraction.epilogue
        step, ending = StepCost(shape, self.device), StepCost(shape, self.device)
        step.multiply(shape.columns, shape.depth, self.contraction.dtype.itemsize, times=len(self.sums))
        for tile in self.tiles.values():
            step.copy(tile)
        ending.compute(instruction_count(epilogue.values) + 3)
        written = shape.rows * shape.columns * sum(each.target.dtype.itemsize for each in epilogue.writes)
        per_tile = ending.serial + written / _STORE_BYTES_PER_CYCLE
        return timed(kernel, step, self.steps.hi, self.count.hi, per_tile, self.warps.lag, self.order.is_persistent)
