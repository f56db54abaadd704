"""Products of split floats: making pieces in registers, their order, and adding sums up outside the tensor cores."""

from collections.abc import Sequence

from tcjit.codegen.families.tensor.emit.mma import Fragments, Left, Multiplication, Slot, Warps
from tcjit.codegen.families.tensor.match.formats import FORMATS, Split
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer
from tcjit.codegen.ir.statements import Comment, Instruction, KernelBuilder, Store
from tcjit.lang.dtypes import DType

DEEPEST_STEP = 64  # tensor cores round toward zero, which loses no more than float32 does only over so few terms


def split_in_registers(builder: KernelBuilder, floats: Buffer, split: Split) -> list[Buffer]:
    """Each piece, two to a word."""
    pieces = [builder.registers(f"piece{at}", DType.UINT32, floats.size // 2) for at in range(split.count)]
    pair, lane = builder.counter("pair", floats.size // 2), builder.counter("e", 2)
    with builder.loop(pair, unrolled=True):
        rest = builder.registers("rest", DType.FLOAT32, 2)
        with builder.loop(lane, unrolled=True):
            value = al.load(floats, al.linear([(pair, 2), (lane, 1)]))
            builder.emit(Store(al.load(rest, lane), al.op("mul", value, al.const(split.scale, DType.FLOAT32))))
        for words in pieces:
            places = al.load(words, al.add(pair)), al.load(rest, 0)
            builder.emit(Instruction("take_piece", places, (), (FORMATS[split.dtype].name,)))
    return pieces


def round_in_pairs(builder: KernelBuilder, floats: Buffer, words: Buffer, dtype: DType) -> None:
    """For floats that are not split."""
    builder.emit(
        Instruction("pack_pairs", (al.load(words, 0), al.load(floats, 0)), (), (words.size, FORMATS[dtype].name))
    )


def piece_products(
    sums: Fragments, lefts: Sequence[Left], rights: Sequence[Slot], pairs: Sequence[tuple[int, int]]
) -> list[Multiplication]:
    """The small ones go first, while the sums are too small for their rounding to matter."""
    return [Multiplication(sums, lefts[left], rights[right], is_early=left + right > 0) for left, right in pairs]


def add_up(warps: Warps, totals: Fragments, sums: Fragments, scale: float, starts: bool = False) -> None:
    builder, at = warps.builder, warps.builder.counter("i", sums.buffer.size)
    total, own = al.load(totals.buffer, al.add(at)), al.load(sums.buffer, al.add(at))
    term = own if scale == 1 else al.op("mul", own, al.const(scale, own.dtype))
    builder.emit(*[] if starts else [Comment("Tensor cores round toward zero, so add their sums up outside them.")])
    with builder.loop(at, unrolled=True):
        builder.emit(Store(total, term if starts else al.op("add", total, term)))
