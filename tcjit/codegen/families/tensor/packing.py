"""Copying awkward operands once into a layout that wide asynchronous copies can read.

That suits rows that are not aligned, computed operands, the pieces of a float, and convolutions with channels first.
"""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.families.tensor.emit.swizzle import CHUNK_BYTES
from tcjit.codegen.families.tensor.match.contraction import Kind
from tcjit.codegen.families.tensor.match.factors import zero
from tcjit.codegen.families.tensor.match.operands import Operand, Side, Term, axes_in, main_load
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Var
from tcjit.codegen.ir.footprint import split_offset, unconfined
from tcjit.codegen.ir.sliding import slides_in
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, Write

_MAX_GROWTH = 4  # of a packed operand over the tensors that it reads, padding aside
_MAX_PIECE_BYTES = 8 << 30  # of one operand: a problem that large may leave the device no room for more


def packed(name: str, contraction: Kind) -> tuple[list[Stage], Kind] | None:
    """The stages that pack, and the contraction of what they write, unless that gains nothing or is too large."""
    firsts = [each for each in contraction.operands if each.depth == contraction.depth]
    if contraction.depth.axes[1:] and any(_is_awkward(each) and not _stays_along_lines(each) for each in firsts):
        contraction = _with_chunks_of_depth(contraction, firsts)
    stages, changed = [], dict[Operand, Operand]()
    for number, pieces in enumerate(contraction.sides):
        may_pad_lines = pieces[0].lines not in (contraction.rows, contraction.columns) and not pieces[0].lines.axes[1:]
        if _is_awkward(pieces[0]) and (found := _pack(f"{name}.packed{number}", pieces, may_pad_lines)):
            stages.append(found[0])
            changed |= dict(zip(pieces, found[1], strict=True))
    return (stages, contraction.map(lambda each: [changed.get(each, each)])) if stages else None


def _chunk(operand: Operand) -> int:
    return CHUNK_BYTES // operand.dtype.itemsize


def _is_awkward(operand: Operand) -> bool:
    """An operand goes to registers so as to be read only once, from where it lies."""
    return not operand.in_registers and operand.async_lanes < _chunk(operand)


def _stays_along_lines(operand: Operand) -> bool:
    is_whole = operand.lines.run(_chunk(operand)) == _chunk(operand)
    return operand.is_transposed and is_whole and not slides_in(operand.value, [*axes_in([operand.value])])


def _padded(axis: Var, chunk: int) -> Var:
    """A very short axis is padded to half a chunk."""
    multiple = chunk // 2 if axis.extent <= chunk // 2 else chunk
    return al.counter(axis.name, al.scale(al.ceil_quotient(al.length(axis), multiple), multiple))


def _zero_past(value: Expr, axis: Var, padded: Var) -> Expr:
    confined = al.substitute(value, {axis: al.confine(padded, al.length(axis))})
    return al.select(al.inside(padded, al.length(axis)), confined, zero(value.dtype))


def _along(operand: Operand, axis: Var, padded: Var) -> Operand:
    """With `padded` in place of `axis`, and last on its side."""

    def moved(side: Side) -> Side:
        return Side((*(each for each in side.axes if each is not axis), padded)) if axis in side.axes else side

    value, fault = (
        _zero_past(each, axis, padded) if each.operands else each for each in (operand.value, operand.fault)
    )
    return replace(operand, value=value, fault=fault, lines=moved(operand.lines), depth=moved(operand.depth))


def _with_chunks_of_depth(contraction: Kind, firsts: Sequence[Operand]) -> Kind:
    """All operands count the depth alike. Its last axis is the longest that no window slides along."""
    windows = [each for operand in firsts for each in slides_in(operand.value, [*axes_in([operand.value])])]
    sliding = {axis for each in windows for axis in (each.fine, each.coarse)}
    last = max(reversed(contraction.depth.axes), key=lambda axis: (axis not in sliding, axis.extent))
    padded = _padded(last, max(map(_chunk, firsts)))
    moved = contraction.map(lambda each: [_along(each, last, padded) if each in firsts else each])
    products = (
        replace(each, term=each.term and Term(_zero_past(each.term.value, last, padded), moved.depth))
        for each in moved.products
    )
    return replace(moved, products=tuple(products))


def _pack(name: str, pieces: Sequence[Operand], may_pad_lines: bool) -> tuple[Stage, list[Operand]] | None:
    """A side that has several axes keeps its length, since others count along it too."""
    first = pieces[0]
    by_lines = _stays_along_lines(first) or (first.is_transposed and may_pad_lines)
    side, other = (first.lines, first.depth) if by_lines else (first.depth, first.lines)
    last = side.axes[-1]
    padded = last if side.axes[1:] or _stays_along_lines(first) else _padded(last, _chunk(first))
    pieces = [_along(each, last, padded) for each in pieces]
    *values, fault = *(each.value for each in pieces), pieces[0].fault
    positions: dict[Var, Expr] = {}
    while windows := slides_in(values[0], [*axes_in([*values, fault]) - {padded}], fault):
        positions[windows[0].joined] = al.substitute(windows[0].position, positions)
        *values, fault = (al.substitute(each, windows[0].point) for each in (*values, fault))
    strides = split_offset(unconfined(access.offset)) if (access := main_load(values[0])) else {}
    places = {} if positions else {axis: at for at, axis in enumerate([*other.axes, *side.axes])}
    outer = sorted(
        axes_in([*values, fault]) - {padded}, key=lambda x: (places.get(x, -1), -abs(strides.get(x, 0)), x.name)
    )
    names = [f"{name}.piece{at}" for at in range(len(pieces))] if pieces[1:] else [name]
    copies = [Temporary.over(each, first.dtype, [*outer, padded]) for each in names]
    packed = [Operand(al.substitute(each.element, positions), pieces[0].lines, pieces[0].depth) for each in copies]
    read = sum(buffer.size for buffer in {load.buffer for load in first.loads})
    if al.points(outer) * last.extent > _MAX_GROWTH * read or packed[0].async_lanes <= first.async_lanes:
        return None
    if pieces[1:] and sum(each.element.buffer.nbytes for each in copies) > _MAX_PIECE_BYTES:
        return None
    writes = tuple(Write(each.element, value) for each, value in zip(copies, values, strict=True))
    comment = f"{'Split' if pieces[1:] else 'Pack'} {first.name} for the tensor cores."
    return Stage(name, (comment,), Sweep(copies[0].axes, writes=writes, fault=fault)), packed
