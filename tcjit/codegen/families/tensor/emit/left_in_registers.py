"""A left operand whose tile holds what it is computed from: floats to be split, say, or packed 4-bit weights.

Each thread computes just the elements of its own fragments, so the operand itself never passes through memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import permutations
from math import gcd

from tcjit.codegen.families.tensor.emit.copies import Copy
from tcjit.codegen.families.tensor.emit.mma import Warps
from tcjit.codegen.families.tensor.emit.split import round_in_pairs, split_in_registers
from tcjit.codegen.families.tensor.emit.vector_loads import VectorRun
from tcjit.codegen.families.tensor.match.factors import ONE, is_exact_in, zero
from tcjit.codegen.families.tensor.match.formats import FORMATS, instruction_depth
from tcjit.codegen.families.tensor.match.operands import Operand, Point
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Op, Var
from tcjit.codegen.ir.stage import NO_FAULT
from tcjit.codegen.ir.statements import Instruction, Move, Store
from tcjit.lang.dtypes import DType

_FIRST_WHOLE = {DType.FLOAT16: 1024, DType.BFLOAT16: 128}  # from here on, the last bit counts 1


def take_left(warps: Warps, operand: Operand, held: Copy) -> list[Buffer]:
    """The words of each piece. `held` says where the tile is, and where in the operand it starts."""
    builder, count = warps.builder, warps.bands * warps.shape.depth // 2
    if scaled := scaled_integers(operand):
        words = builder.registers("left_words", DType.UINT32, count // 2)
        with _each_run(warps, operand, 2) as (first, line, along):
            _in_pairs(warps, operand, scaled, held, line, along, al.load(words, al.quotient(first, 2)))
        return [words]
    per_word = instruction_depth(operand.multiplied_as) // 8
    floats = builder.registers("left", DType.FLOAT32, count, may_spill=per_word > 1)
    lanes = operand.depth.run(per_word) if operand.source else 1 if operand.is_transposed else per_word
    with _each_run(warps, operand, lanes) as (first, line, along):
        if operand.source:
            lane, is_term, [value] = _computed(warps, operand, [_before_rounding(operand.value)], held, line, along)
            with builder.loop(lane, unrolled=True):
                builder.emit(Store(al.load(floats, al.add(first, lane)), al.select(is_term, value, zero(value.dtype))))
        else:
            assert operand.dtype is DType.FLOAT32
            builder.emit(Move(al.load(floats, first), held.tile.at(held.slot, *held.tile.oriented(line, along)), lanes))
    if operand.split:
        return split_in_registers(builder, floats, operand.split)
    if not operand.dtype.is_narrow:
        return [floats]
    words = builder.registers("left_words", DType.UINT32, count // 2)
    round_in_pairs(builder, floats, words, operand.dtype)
    return [words]


def scaled_integers(operand: Operand) -> tuple[Expr, Expr] | None:
    """A small integer and a 16-bit factor, if the operand is their product. Two such take one multiplication."""
    if not operand.source or operand.dtype not in _FIRST_WHOLE or operand.depth.run(2) < 2:
        return None
    value, most = _before_rounding(operand.value), _FIRST_WHOLE[operand.dtype]
    sides = value.operands if isinstance(value, Op) and value.name == "mul" else (value, ONE)
    for first, scale in permutations(sides):
        number = first.operands[0] if isinstance(first, Op) and first.name == "cast" else first
        is_small = not number.dtype.is_float and number.hi - number.lo < most and abs(number.lo) <= most
        if is_small and is_exact_in(first, operand.dtype) and is_exact_in(scale, operand.dtype):
            return number, scale
    return None


@contextmanager
def _each_run(warps: Warps, operand: Operand, lanes: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A thread's elements, in the order of the words that they become: each run's number, its line and its term."""
    builder, deep = warps.builder, instruction_depth(operand.multiplied_as)
    per_word, band = deep // 8, builder.counter("band", warps.bands)
    step, word = builder.counter("k", warps.shape.depth // deep), builder.counter("word", 4)
    element = builder.counter("e", per_word // lanes)
    line = warps.row(al.linear([(band, 2), (al.modulo(word, 2), 1)]))
    along = al.linear([(step, deep), (al.quotient(word, 2), deep // 2), (warps.in_quad, per_word), (element, 1)])
    with builder.loops([band, step, word, element]):
        yield al.flatten([element, word, step, band], [per_word, 4, step.extent]), line, along


def _computed(
    warps: Warps, operand: Operand, values: Sequence[Expr], held: Copy, line: Expr, along: Expr
) -> tuple[Var, Expr, list[Expr]]:
    """A counter of a run's lanes, whether the run is within the depth, and those parts of the operand there."""
    builder, lanes = warps.builder, operand.depth.run(instruction_depth(operand.multiplied_as) // 8)
    start, is_row, is_term = _locate(operand, held, line, along, warps.shape.depth, lanes)
    run = VectorRun(builder, operand.depth, start, builder.counter("lane", lanes))
    assert operand.source
    *values, fault = run.values(
        [*values, operand.fault], {operand.source.read: _stored(run, operand, held, line, along)}
    )
    if fault is not NO_FAULT:
        with builder.loop(run.lane, unrolled=True):
            builder.note_fault(al.select(al.both(is_row, is_term), fault, NO_FAULT))
    return run.lane, is_term, values


def _in_pairs(
    warps: Warps, operand: Operand, scaled: tuple[Expr, Expr], held: Copy, line: Expr, along: Expr, word: Load
) -> None:
    builder, least = warps.builder, scaled[0].lo
    lane, is_term, (number, scale) = _computed(warps, operand, scaled, held, line, along)
    numbers, scales = builder.registers("numbers", DType.INT32, 2), builder.registers("scales", DType.FLOAT32, 2)
    with builder.loop(lane, unrolled=True):
        builder.emit(Store(al.load(numbers, lane), al.cast(number, DType.INT32)))
        builder.emit(Store(al.load(scales, lane), al.select(is_term, scale, zero(scale.dtype))))
    places, lift = (word, al.load(numbers, 0), al.load(scales, 0)), _FIRST_WHOLE[operand.dtype] - least
    builder.emit(Instruction("scale_pair", places, (), (lift, FORMATS[operand.dtype].name)))


def _locate(operand: Operand, held: Copy, line: Expr, along: Expr, depth: int, lanes: int) -> tuple[Point, Expr, Expr]:
    """A point of the operand, and whether its line and its term are the ones asked for."""
    across, is_row = operand.lines.confined(al.add(held.line, line))
    # Moving whole stretches back from the edge lets their terms share loads, such as that of a group's scale.
    stretch, length = max(gcd(operand.depth.length.multiple, depth), lanes), operand.depth.length
    wanted = al.linear([(held.depth, 1), (al.quotient(along, stretch), stretch)])
    position = al.add(al.minimum(wanted, al.sub(length, stretch)), al.modulo(along, stretch))
    return held.batch | across | operand.depth.point(position), is_row, al.compare("lt", wanted, length)


def _stored(run: VectorRun, operand: Operand, held: Copy, line: Expr, along: Expr) -> Expr:
    """Loads what the tile has for the run, and gives that for use in a loop over its lanes."""
    builder, tile, (per_line, per_term) = run.builder, held.tile, operand.sharing
    count = max(run.lane.extent // per_term, 1)
    lanes = 1 if tile.operand.is_transposed else count
    registers = builder.registers(f"{tile.operand.name}_here", tile.operand.dtype, count)
    each = builder.counter("i", count // lanes)
    with builder.loop(each, unrolled=True):
        place = tile.oriented(al.quotient(line, per_line), al.add(al.quotient(along, per_term), each))
        builder.emit(Move(al.load(registers, al.add(each)), tile.at(held.slot, *place), lanes))
    return al.load(registers, al.quotient(al.add(run.lane), per_term))


def _before_rounding(value: Expr) -> Expr:
    """As a float32. Packing rounds it."""
    is_rounded = value.dtype.is_narrow and isinstance(value, Op) and value.name == "cast"
    return al.cast(value.operands[0] if is_rounded else value, DType.FLOAT32)
