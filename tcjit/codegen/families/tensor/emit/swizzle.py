"""Operand tiles in shared memory, swizzled so that both the copies and the tensor cores are free of bank conflicts."""

from dataclasses import dataclass
from math import gcd

from tcjit.codegen.families.tensor.emit.block_shape import LONGEST_SIDE
from tcjit.codegen.families.tensor.match.operands import Operand
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Load, Op, Space
from tcjit.codegen.ir.statements import KernelBuilder
from tcjit.errors import ScheduleError

CHUNK_BYTES = 16
_WIDEST_SPAN_BYTES = 128


@dataclass(frozen=True)
class SwizzledTile:
    """Slots of `outer` rows of `inner` elements. The rows are cut into panels, each `span` elements wide.

    Within a panel, the number of a row's 16-byte chunk is XORed with the number of its 128-byte line.
    """

    operand: Operand
    buffer: Buffer
    outer: int
    inner: int
    span: int

    @staticmethod
    def declare(
        builder: KernelBuilder, operand: Operand, lines: int, depth: int, slots: int, share: int
    ) -> "SwizzledTile":
        """The tensor cores take the lines `share` at a time, and each share starts a panel."""
        outer, inner = (depth, lines) if operand.is_transposed else (lines, depth)
        if outer > LONGEST_SIDE:
            raise ScheduleError(f"no side of a block may pass {LONGEST_SIDE}")
        span = gcd(share if operand.is_transposed else depth, _WIDEST_SPAN_BYTES // operand.dtype.itemsize)
        if not outer or not inner or outer % 8 or span * operand.dtype.itemsize < 2 * CHUNK_BYTES:
            raise ScheduleError(f"a tile of {operand.name} needs 8 rows of {2 * CHUNK_BYTES} bytes, or a multiple")
        name, period_bytes = builder.unique(f"{operand.name}_tiles"), 8 * span * operand.dtype.itemsize
        buffer = builder.declare_shared(Buffer(name, operand.dtype, Space.SHARED, slots * lines * depth, period_bytes))
        return SwizzledTile(operand, buffer, outer, inner, span)

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.buffer.dtype.itemsize

    @property
    def depth(self) -> int:
        return self.outer if self.operand.is_transposed else self.inner

    @property
    def layout(self) -> tuple[int, int]:
        """As `wgmma` wants it: the bytes of a span, and those of a panel if the tile is transposed."""
        span_bytes = self.span * self.buffer.dtype.itemsize
        return span_bytes, self.outer * span_bytes * self.operand.is_transposed

    def oriented(self, line: Expr, depth: Expr) -> tuple[Expr, Expr]:
        """The row and the position in it. Being a swap, this is its own inverse."""
        return (depth, line) if self.operand.is_transposed else (line, depth)

    def corner(self, slot: Expr, row: Expr, position: Expr) -> Load:
        """The place before swizzling, which is what the hardware is told."""
        panel, within = al.quotient(position, self.span), al.modulo(position, self.span)
        starts = [(slot, self.outer * self.inner), (panel, self.outer * self.span), (row, self.span), (within, 1)]
        return al.load(self.buffer, al.linear(starts))

    def at(self, slot: Expr, row: Expr, position: Expr) -> Load:
        chunks, number = self.span // self.chunk, al.quotient(position, self.chunk)
        line = al.quotient(al.modulo(row, 8), 8 // chunks)
        moved = Op(INDEX, (al.modulo(number, chunks), line), 0, chunks - 1, 1, "bit_xor")
        start = self.corner(slot, row, al.scale(al.quotient(number, chunks), self.span))
        within = al.modulo(position, self.chunk)
        return al.load(self.buffer, al.linear([(start.offset, 1), (moved, self.chunk), (within, 1)]))
