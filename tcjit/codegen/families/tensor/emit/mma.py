"""How a block's warps share a tile of sums, and the two instructions that multiply for them."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.tensor.emit.block_shape import GROUP, BlockShape
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.formats import FORMATS, instruction_depth, signature
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Load, Op, Var
from tcjit.codegen.ir.statements import Instruction, KernelBuilder, Move, Store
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


Slot = tuple[SwizzledTile, Expr]
Left = Slot | Buffer  # a tile in shared memory, or fragments that are words in registers


@dataclass(frozen=True)
class Multiplication:
    sums: Fragments
    left: Left
    right: Slot
    is_early: bool = False  # taken along the whole depth before the others

    @property
    def signature(self) -> str:
        right = self.right[0].operand.dtype
        return signature(self.left[0].operand.dtype if isinstance(self.left, tuple) else right, right)


def _rounds(work: Sequence[Multiplication]) -> list[list[Multiplication]]:
    return [own for is_early in (True, False) if (own := [each for each in work if each.is_early is is_early])]


class Warps:
    """`mma.sync`: each warp loads its own fragments, and multiplies at once."""

    lag = 0

    def __init__(self, builder: KernelBuilder, shape: BlockShape, thread: Var, device: DeviceModel) -> None:
        self.builder, self.shape, self.device = builder, shape, device
        self.lane = builder.let("lane", al.modulo(al.add(thread), WARP))
        self.warp = al.quotient(al.add(thread), WARP)
        self.bands = shape.rows // shape.row_warps // 16  # of 16 rows, for each warp
        self.group = self._group(al.quotient(al.add(thread), GROUP * WARP))
        self.sharers = shape.column_warps
        self.first_column = al.scale(self._column_warp(), shape.columns // self.sharers)

    def across(self, columns: int, is_shared: bool) -> Self:
        """The same warps, on a tile of so many columns. Unless it is shared, each of a row's warps has all of them."""
        view = copy(self)
        view.sharers = self.shape.column_warps if is_shared else 1
        view.first_column = al.scale(self._column_warp(), is_shared * columns // view.sharers)
        return view

    def _group(self, number: Expr) -> Expr:
        return number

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

    def fragments(self, name: str, columns: int, dtype: DType = DType.FLOAT32, may_spill: bool = False) -> Fragments:
        pieces = columns // self.sharers // 8
        return Fragments(self.builder.registers(name, dtype, 4 * self.bands * pieces, may_spill), pieces)

    def clear(self, sums: Sequence[Fragments], value: float = 0) -> None:
        for each in sums:
            at = self.builder.counter("i", each.buffer.size)
            with self.builder.loop(at, unrolled=True):
                self.builder.emit(Store(al.load(each.buffer, al.add(at)), al.const(value, each.buffer.dtype)))

    def reset(self, sums: Sequence[Fragments]) -> None:
        """Prepares for a `multiply` that starts new sums."""
        self.clear(sums)

    def multiply(self, work: Sequence[Multiplication], adds: Expr = al.TRUE) -> None:
        """Adds products to the sums. `adds` is false for the first after a `reset`."""
        builder, tile = self.builder, work[0].right[0]
        dtype = tile.operand.dtype
        is_narrow = dtype is DType.FLOAT64 and self.device.compute_capability < (9, 0)
        shape = "m8n8k4" if is_narrow else f"m16n8k{instruction_depth(dtype)}"
        for own in _rounds(work):
            step = builder.counter("k", tile.depth // instruction_depth(dtype))
            with builder.loop(step, unrolled=True):
                shared = dict.fromkeys(each.left for each in own if isinstance(each.left, tuple))
                lefts = {left: self._load_left(*left, al.add(step)) for left in shared}
                for right in dict.fromkeys(each.right for each in own):
                    pair, band = builder.counter("j", own[0].sums.pieces // 2), builder.counter("band", self.bands)
                    words, half = builder.registers("right", FORMATS[dtype].word, 4), builder.counter("half", 2)
                    with builder.loop(pair, unrolled=True):
                        first = al.linear([(self.first_column, 1), (pair, 16)])
                        self._load(al.load(words, 0), *right, first, al.add(step), lines_first=False)
                        for each in (each for each in own if each.right == right):
                            if isinstance(each.left, tuple):
                                left = al.load(lefts[each.left], al.scale(band, 4))
                            else:
                                left = al.load(each.left, al.linear([(band, 4 * step.extent), (step, 4)]))
                            with builder.loops([band, half]):
                                sums = each.sums.at(al.scale(band, 2), al.linear([(pair, 2), (half, 1)]))
                                places = sums, left, al.load(words, al.scale(half, 2))
                                builder.emit(Instruction("mma", places, (), (shape, each.signature)))

    def _load_left(self, tile: SwizzledTile, slot: Expr, step: Expr) -> Buffer:
        words = self.builder.registers("left", FORMATS[tile.operand.dtype].word, 4 * self.bands)
        band = self.builder.counter("band", self.bands)
        with self.builder.loop(band, unrolled=True):
            self._load(al.load(words, al.scale(band, 4)), tile, slot, self._band_start(al.add(band)), step, True)
        return words

    def _load(
        self, words: Load, tile: SwizzledTile, slot: Expr, first_line: Expr, step: Expr, lines_first: bool
    ) -> None:
        """16 lines by one instruction's depth, as four matrices. For `ldmatrix`, each lane names a row of one."""
        is_wide = words.dtype.itemsize == 8
        word = self.builder.counter("word", 4 if is_wide else 1)
        row, *halves = al.unflatten(self.lane, (8, 2, 2))
        minor, major = al.unflatten(al.add(word), (2, 2)) if is_wide else halves
        line_half, depth_half = (minor, major) if lines_first else (major, minor)
        line, half = al.linear([(first_line, 1), (line_half, 8)]), al.linear([(step, 2), (depth_half, 1)])
        if is_wide:
            place = tile.oriented(al.add(line, al.quotient(self.lane, 4)), self._wide_depth(half, tile.depth))
            with self.builder.loop(word, unrolled=True):
                self.builder.emit(Move(al.load(words.buffer, al.add(words.offset, word)), tile.at(slot, *place), 1))
            return
        outer, inner = tile.oriented(line, al.scale(half, tile.chunk))
        places = words, tile.at(slot, al.add(outer, row), inner)
        self.builder.emit(Instruction("load_matrices", places, (), (int(tile.operand.is_transposed),)))

    def _wide_depth(self, quarter: Expr, depth: int) -> Expr:
        """Any order of the depth will do. In this one, 64-bit loads share no banks, whichever way a tile lies."""
        if depth % 16:
            return al.linear([(quarter, 4), (self.in_quad, 1)])
        own = al.linear(zip(al.unflatten(self.in_quad, (2, 2)), (3, 12), strict=True))
        flips = al.linear(zip(al.unflatten(quarter, (2, 2)), (1, 4), strict=True))
        return al.linear([(al.quotient(quarter, 4), 16), (Op(INDEX, (own, flips), 0, 15, 1, "bit_xor"), 1)])

    def wait_for_earlier(self) -> None:
        """Waits for every `multiply` but the latest."""

    def wait(self, sums: Sequence[Fragments], pending: int = 0) -> None:
        """Waits for every `multiply` but the last `pending`."""


class WarpGroups(Warps):
    """`wgmma`: four warps multiply straight from shared memory, in the background."""

    lag = 1

    def _group(self, number: Expr) -> Expr:
        return self.builder.let("group", warp_uniform(number))

    def _column_warp(self) -> Expr:
        return al.quotient(self.group, self.shape.row_warps // GROUP)

    def _group_start(self, band: Expr) -> Expr:
        return al.linear([(al.modulo(self.group, self.shape.row_warps // GROUP), 64 * self.bands), (band, 64)])

    def _band_start(self, band: Expr) -> Expr:
        return al.linear([(self._group_start(band), 1), (al.modulo(self.warp, GROUP), 16)])

    def reset(self, sums: Sequence[Fragments]) -> None:
        """The first product overwrites the sums."""

    def multiply(self, work: Sequence[Multiplication], adds: Expr = al.TRUE) -> None:
        builder, tile, started = self.builder, work[0].right[0], set[Fragments]()
        deep = instruction_depth(tile.operand.dtype)
        if held := [
            buffer for each in work if isinstance(each.left, Buffer) for buffer in (each.sums.buffer, each.left)
        ]:
            self._pin(list(dict.fromkeys(held)))
        builder.emit(Instruction("begin_products"))
        for own in _rounds(work):
            step, band = builder.counter("k", tile.depth // deep), builder.counter("band", self.bands)
            with builder.loops([step, band]):
                for each in own:
                    continues = al.TRUE if each.sums in started else al.op("or", adds, al.compare("gt", step, 0))
                    started.add(each.sums)
                    builder.emit(self._instruction(each, step, al.add(band), deep, continues))
        builder.emit(Instruction("commit_products"))

    def _instruction(self, work: Multiplication, step: Var, band: Expr, deep: int, continues: Expr) -> Instruction:
        (right, slot), depth = work.right, al.scale(step, deep)
        layout: tuple[int, ...]
        if isinstance(work.left, Buffer):
            name, layout = "wgmma_from_registers", right.layout
            left = al.load(work.left, al.linear([(band, 4 * step.extent), (step, 4)]))
        else:
            shared, left_slot = work.left
            name, layout = "wgmma", (*shared.layout, *right.layout)
            left = shared.corner(left_slot, *shared.oriented(self._group_start(band), depth))
        sums = work.sums.at(al.scale(band, 2), al.ZERO)
        places = sums, left, right.corner(slot, *right.oriented(self.first_column, depth))
        return Instruction(name, places, (continues,), (8 * work.sums.pieces, deep, work.signature, *layout))

    def wait_for_earlier(self) -> None:
        self.builder.emit(Instruction("wait_for_products", modifiers=(1,)))

    def wait(self, sums: Sequence[Fragments], pending: int = 0) -> None:
        self.builder.emit(Instruction("wait_for_products", modifiers=(pending,)))
        self._pin([each.buffer for each in sums])

    def _pin(self, buffers: Sequence[Buffer]) -> None:
        self.builder.emit(*(Instruction("pin", (al.load(each, 0),), (), (each.size,)) for each in buffers))


def warp_uniform(index: Expr) -> Expr:
    """Tells the assembler that a warp's lanes agree, without which it would wait for each product."""
    return index if index.lo == index.hi else Op(INDEX, (index,), index.lo, index.hi, 1, "warp_uniform")


def warps_for(builder: KernelBuilder, shape: BlockShape, thread: Var, device: DeviceModel) -> Warps:
    return (WarpGroups if shape.uses_wgmma else Warps)(builder, shape, thread, device)
