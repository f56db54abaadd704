"""How a block's warps share a tile of sums, and the two instructions that multiply for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tcjit.codegen.device import WARP
from tcjit.codegen.families.tensor.emit.block_shape import GROUP, BlockShape
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.operands import PTX_TYPES
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Load, Op, Var
from tcjit.codegen.ir.statements import Instruction, KernelBuilder, Store
from tcjit.lang.dtypes import DType


@dataclass(frozen=True)
class Fragments:
    """A thread's part of a matrix, in the layout of the tensor cores' sums.

    Each 16 x 8 piece gives a thread four values: two neighbouring columns of one row, and of the row 8 below.
    """

    buffer: Buffer
    pieces: int  # along a row

    def at(self, row: Expr, piece: Expr, lane: Expr = al.ZERO) -> Load:
        """`row` counts the thread's own rows."""
        position = [(al.quotient(row, 2), 4 * self.pieces), (piece, 4), (al.modulo(row, 2), 2), (lane, 1)]
        return al.load(self.buffer, al.linear(position))


@dataclass(frozen=True)
class Multiplication:
    """The left operand is a tile in shared memory, or fragments that were packed into words."""

    sums: Fragments
    left: tuple[SwizzledTile, Expr] | Buffer
    right: tuple[SwizzledTile, Expr]  # and its slot


class Warps:
    """`mma.sync`: each warp loads its own fragments, and multiplies at once."""

    lag = 0

    def __init__(self, builder: KernelBuilder, shape: BlockShape, thread: Var) -> None:
        self.builder, self.shape = builder, shape
        self.lane = builder.let("lane", al.modulo(al.add(thread), WARP))
        self.warp = al.quotient(al.add(thread), WARP)
        self.bands = shape.rows // shape.row_warps // 16  # of 16 rows, for each warp
        self.first_column = al.scale(self._column_warp(), shape.columns // shape.column_warps)

    def _column_warp(self) -> Expr:
        return al.quotient(self.warp, self.shape.row_warps)

    def _band_start(self, band: Expr) -> Expr:
        return al.linear([(al.modulo(self.warp, self.shape.row_warps), 16 * self.bands), (band, 16)])

    @property
    def rows(self) -> int:
        """How many rows one thread holds."""
        return 2 * self.bands

    def row(self, own: Expr) -> Expr:
        below = al.linear([(al.modulo(own, 2), 8), (al.quotient(self.lane, 4), 1)])
        return al.add(self._band_start(al.quotient(own, 2)), below)

    @property
    def in_quad(self) -> Expr:
        """Four neighbouring lanes hold the same rows."""
        return al.modulo(self.lane, 4)

    def column(self, piece: Expr) -> Expr:
        return al.linear([(self.first_column, 1), (piece, 8), (self.in_quad, 2)])

    def fragments(self, name: str, columns: int, may_spill: bool = False) -> Fragments:
        pieces = columns // self.shape.column_warps // 8
        return Fragments(self.builder.registers(name, DType.FLOAT32, 4 * self.bands * pieces, may_spill), pieces)

    def clear(self, sums: Sequence[Fragments]) -> None:
        for each in sums:
            at = self.builder.counter("i", each.buffer.size)
            with self.builder.loop(at, unrolled=True):
                self.builder.emit(Store(al.load(each.buffer, al.add(at)), al.const(0, DType.FLOAT32)))

    def reset(self, sums: Sequence[Fragments]) -> None:
        """Prepares for a `multiply` that starts new sums."""
        self.clear(sums)

    def multiply(self, work: Sequence[Multiplication], adds: Expr = al.TRUE) -> None:
        """Adds products to the sums. `adds` is false for the first after a `reset`."""
        builder, tile = self.builder, work[0].right[0]
        step = builder.counter("k", tile.depth // (2 * tile.chunk))
        kind = PTX_TYPES[tile.operand.dtype]
        with builder.loop(step, unrolled=True):
            shared = dict.fromkeys(each.left for each in work if isinstance(each.left, tuple))
            lefts = {left: self._load_left(*left, al.add(step)) for left in shared}
            for each in work:
                pair = builder.counter("j", each.sums.pieces // 2)
                band, half = builder.counter("band", self.bands), builder.counter("half", 2)
                right = builder.registers("right", DType.UINT32, 4)
                if isinstance(each.left, tuple):
                    left = al.load(lefts[each.left], al.scale(band, 4))
                else:
                    left = al.load(each.left, al.linear([(band, 4 * step.extent), (step, 4)]))
                with builder.loop(pair, unrolled=True):
                    first = al.linear([(self.first_column, 1), (pair, 16)])
                    self._load(al.load(right, 0), *each.right, first, al.add(step), lines_first=False)
                    with builder.loops([band, half]):
                        sums = each.sums.at(al.scale(band, 2), al.linear([(pair, 2), (half, 1)]))
                        builder.emit(Instruction("mma", (sums, left, al.load(right, al.scale(half, 2))), (), (kind,)))

    def _load_left(self, tile: SwizzledTile, slot: Expr, step: Expr) -> Buffer:
        words = self.builder.registers("left", DType.UINT32, 4 * self.bands)
        band = self.builder.counter("band", self.bands)
        with self.builder.loop(band, unrolled=True):
            self._load(al.load(words, al.scale(band, 4)), tile, slot, self._band_start(al.add(band)), step, True)
        return words

    def _load(
        self, words: Load, tile: SwizzledTile, slot: Expr, first_line: Expr, step: Expr, lines_first: bool
    ) -> None:
        """16 lines by two chunks of depth, as four matrices. Each lane names a row of one of them."""
        row, minor, major = al.unflatten(self.lane, (8, 2, 2))
        line_half, depth_half = (minor, major) if lines_first else (major, minor)
        line = al.linear([(first_line, 1), (line_half, 8)])
        depth = al.linear([(step, 2 * tile.chunk), (depth_half, tile.chunk)])
        outer, inner = tile.oriented(line, depth)
        places = words, tile.at(slot, al.add(outer, row), inner)
        self.builder.emit(Instruction("load_matrices", places, (), (int(tile.operand.is_transposed),)))

    def wait_for_earlier(self) -> None:
        """Waits for every `multiply` but the latest."""

    def wait(self, sums: Sequence[Fragments]) -> None:
        """Waits for every `multiply`."""


class WarpGroups(Warps):
    """`wgmma`: four warps multiply straight from shared memory, in the background."""

    lag = 1

    def __init__(self, builder: KernelBuilder, shape: BlockShape, thread: Var) -> None:
        group = al.quotient(al.add(thread), GROUP * WARP)
        uniform = Op(INDEX, (group,), group.lo, group.hi, 1, "warp_uniform") if group.hi else group
        self.group = builder.let("group", uniform)
        super().__init__(builder, shape, thread)

    def _column_warp(self) -> Expr:
        return al.quotient(self.group, self.shape.row_warps // GROUP)

    def _group_start(self, band: Expr) -> Expr:
        return al.linear([(al.modulo(self.group, self.shape.row_warps // GROUP), 64 * self.bands), (band, 64)])

    def _band_start(self, band: Expr) -> Expr:
        return al.linear([(self._group_start(band), 1), (al.modulo(self.warp, GROUP), 16)])

    def reset(self, sums: Sequence[Fragments]) -> None:
        """The first product overwrites the sums."""

    def multiply(self, work: Sequence[Multiplication], adds: Expr = al.TRUE) -> None:
        builder, tile = self.builder, work[0].right[0]
        step, band = builder.counter("k", tile.depth // (2 * tile.chunk)), builder.counter("band", self.bands)
        depth, kind = al.scale(step, 2 * tile.chunk), PTX_TYPES[tile.operand.dtype]
        for each in work:
            if isinstance(each.left, Buffer):
                self._pin([each.sums.buffer, each.left])
        builder.emit(Instruction("begin_products"))
        with builder.loops([step, band]):
            continues = al.op("or", adds, al.compare("gt", step, 0))
            for each in work:
                right, slot = each.right
                layout: tuple[int, ...]
                if isinstance(each.left, Buffer):
                    name, layout = "wgmma_from_registers", right.layout
                    left = al.load(each.left, al.linear([(band, 4 * step.extent), (step, 4)]))
                else:
                    shared, left_slot = each.left
                    name, layout = "wgmma", (*shared.layout, *right.layout)
                    left = shared.corner(left_slot, *shared.oriented(self._group_start(al.add(band)), depth))
                sums = each.sums.at(al.scale(band, 2), al.ZERO)
                places = sums, left, right.corner(slot, *right.oriented(self.first_column, depth))
                builder.emit(Instruction(name, places, (continues,), (8 * each.sums.pieces, kind, *layout)))
        builder.emit(Instruction("commit_products"))

    def wait_for_earlier(self) -> None:
        self.builder.emit(Instruction("wait_for_products", modifiers=(1,)))

    def wait(self, sums: Sequence[Fragments]) -> None:
        self.builder.emit(Instruction("wait_for_products", modifiers=(0,)))
        self._pin([each.buffer for each in sums])

    def _pin(self, buffers: Sequence[Buffer]) -> None:
        self.builder.emit(*(Instruction("pin", (al.load(each, 0),), (), (each.size,)) for each in buffers))


def warps_for(builder: KernelBuilder, shape: BlockShape, thread: Var) -> Warps:
    return (WarpGroups if shape.uses_wgmma else Warps)(builder, shape, thread)
