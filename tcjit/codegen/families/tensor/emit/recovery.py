"""Computing again, with ordinary arithmetic, the sums that the tensor cores left infinite or NaN.

The pieces of an infinity or of a huge value are not finite, and neither is an infinity times a zero that stands for
a guard. So every sum that could differ from the program's is one of these.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from tcjit.codegen.families.tensor.emit.epilogue import FragmentView
from tcjit.codegen.families.tensor.emit.mma import Fragments
from tcjit.codegen.families.tensor.match.chain import SecondProduct
from tcjit.codegen.families.tensor.match.factors import zero
from tcjit.codegen.families.tensor.match.operands import Term
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load
from tcjit.codegen.ir.statements import Comment, KernelBuilder, Store

_QUAD = 4
_BLOCK = 64  # terms


def recover_sums(window: FragmentView, sums: Fragments, term: Term, first: Expr, count: Expr) -> None:
    """Each is over `count` positions of the depth, from `first`."""
    builder, dtype = window.warps.builder, sums.buffer.dtype
    with builder.when(_any_not_finite(builder, sums)), _each_element(builder, sums) as (own, piece, lane, place):
        column = al.add(window.first_column, window.warps.column(piece), lane)
        point = window.row_point(own)[0] | window.columns.confined(column)[0]
        block, at = builder.counter("block", al.ceil_quotient(count, _BLOCK)), builder.counter("k", _BLOCK)
        with builder.when(_is_not_finite(place)):
            builder.emit(Store(place, zero(dtype)))
            with builder.loop(block, unrolled=False), builder.when(al.compare("eq", place, place)):  # NaN is final
                partial, position = _start(builder, "partial", zero(dtype)), al.linear([(block, _BLOCK), (at, 1)])
                along, is_inside = term.depth.confined(al.add(first, position))
                is_own = al.both(is_inside, al.compare("lt", position, count))
                with builder.loop(at, unrolled=False):
                    grown = al.op("add", partial, al.substitute(term.value, point | along))
                    builder.emit(Store(partial, al.select(is_own, grown, partial)))
                builder.emit(Store(place, al.op("add", place, partial)))


def recover_second_sums(
    window: FragmentView, sums: Fragments, lefts: Fragments, second: SecondProduct, outputs: FragmentView
) -> None:
    builder = window.warps.builder
    with builder.when(al.op("any_in_warp", _any_not_finite(builder, sums))):
        _second_sums(window, sums, lefts, second, outputs, lambda old, new: al.select(_is_not_finite(old), new, old))


def add_second_sums(
    window: FragmentView, sums: Fragments, lefts: Fragments, second: SecondProduct, outputs: FragmentView
) -> None:
    window.warps.builder.emit(Comment("The second operand is not finite somewhere, so add only the terms that count."))
    _second_sums(window, sums, lefts, second, outputs, lambda old, new: al.op("add", old, new))


def _second_sums(
    window: FragmentView,
    sums: Fragments,
    lefts: Fragments,
    second: SecondProduct,
    outputs: FragmentView,
    merge: Callable[[Expr, Expr], Expr],
) -> None:
    """`lefts` are the window's. Four lanes share a row of them, so they work together."""
    warps, builder = window.warps, window.warps.builder
    with _each_element(builder, sums) as (own, piece, lane, place):
        owner, source = builder.counter("owner", _QUAD), builder.counter("i", 2 * lefts.pieces)
        position = al.linear([(outputs.warps.first_column, 1), (piece, 8), (owner, 2), (lane, 1)])
        output = outputs.columns.confined(position)[0]
        at = al.quotient(source, 2), al.modulo(source, 2)
        column, is_inside = window.columns.confined(al.add(window.first_column, warps.column(at[0]), at[1]))
        counts = al.both(is_inside, al.substitute(second.guard, window.row_point(own)[0] | column))
        left: Expr = lefts.at(al.ZERO, *at)
        for row in range(1, warps.rows):
            left = al.select(al.compare("eq", own, row), lefts.at(al.const(row), *at), left)
        with builder.loop(owner, unrolled=False):
            total, factor = (
                _start(builder, "total", zero(place.dtype)),
                al.substitute(second.factor, window.batch | output | column),
            )
            with builder.loop(source, unrolled=True):
                builder.emit(Store(total, al.select(counts, al.op("add", total, al.op("mul", left, factor)), total)))
            for distance in (1, 2):
                builder.emit(Store(total, al.op("add", total, al.op("shuffle_xor", total, al.const(distance)))))
            builder.emit(Store(place, al.select(al.compare("eq", warps.in_quad, owner), merge(place, total), place)))


def _start(builder: KernelBuilder, name: str, value: Expr) -> Load:
    place = al.load(builder.registers(name, value.dtype, 1), 0)
    builder.emit(Store(place, value))
    return place


def _is_not_finite(value: Expr) -> Expr:
    return al.op("not", al.compare("lt", al.op("fabs", value), al.const(math.inf, value.dtype)))


def _any_not_finite(builder: KernelBuilder, sums: Fragments) -> Expr:
    builder.emit(Comment("Where a sum is not finite, take it again in the ordinary way."))
    probes = [_start(builder, "probe", al.load(sums.buffer, at)) for at in range(2)]
    pair = builder.counter("pair", sums.buffer.size // 2 - 1)
    with builder.loop(pair, unrolled=True):
        for at, probe in enumerate(probes):
            builder.emit(Store(probe, al.op("add", probe, al.load(sums.buffer, al.linear([(pair, 2)], 2 + at)))))
    return _is_not_finite(reduce(lambda a, b: al.op("add", a, b), list[Expr](probes)))


@contextmanager
def _each_element(builder: KernelBuilder, sums: Fragments) -> Iterator[tuple[Expr, Expr, Expr, Load]]:
    """A row, a piece, a lane and a place. Registers have no index, so the elements rotate through that place."""
    number, at = builder.counter("element", sums.buffer.size), builder.counter("i", sums.buffer.size - 1)
    lane, lower, piece, band = al.unflatten(al.add(number), (2, 2, sums.pieces, sums.buffer.size // 4 // sums.pieces))
    with builder.loop(number, unrolled=False):
        place = _start(builder, "again", al.load(sums.buffer, 0))
        yield al.linear([(band, 2), (lower, 1)]), piece, lane, place
        with builder.loop(at, unrolled=True):
            builder.emit(Store(al.load(sums.buffer, at), al.load(sums.buffer, al.add(at, 1))))
        builder.emit(Store(al.load(sums.buffer, sums.buffer.size - 1), place))
