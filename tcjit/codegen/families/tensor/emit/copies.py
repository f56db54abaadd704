"""Bringing an operand's tile into shared memory: by TMA (bulk copies), by `cp.async`, or through registers.

Lines past the edge repeat the last one, or are zeros, and their results are never used. Depth past the edge is zeros.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from tcjit.codegen.families.tensor.emit.swizzle import CHUNK_BYTES, SwizzledTile
from tcjit.codegen.families.tensor.emit.vector_loads import VectorRun
from tcjit.codegen.families.tensor.match.factors import zero
from tcjit.codegen.families.tensor.match.operands import Operand, Point, axes_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Confined, Const, Expr, Load, Var
from tcjit.codegen.ir.footprint import widest_lanes
from tcjit.codegen.ir.stage import NO_FAULT
from tcjit.codegen.ir.statements import Instruction, KernelBuilder, Move, Store, TensorMap
from tcjit.support.integers import ceil_div

_MAX_RANK = 5
_MAX_STRIDE_BYTES = 1 << 40
_MAX_EXTENT = 2**31 - 1024  # so that a corner just past the edge still fits 32 bits
_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Copy:
    """A copy of the tile that starts at `line` and `depth`, in the matrix at `batch`, if `condition` holds."""

    tile: SwizzledTile
    slot: Expr
    batch: Point
    line: Expr
    depth: Expr
    condition: Expr = al.TRUE


@dataclass(frozen=True)
class BulkView:
    """An operand as TMA sees it: its contiguous side, its other side, and then one dimension for each of `rest`."""

    source: Load
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    rest: tuple[Expr, ...]
    first_line: Expr = al.ZERO  # of the array, where the operand is some of its lines


def bulk_view(operand: Operand) -> BulkView | None:
    if not operand.as_copy or operand.as_copy[1] is not al.TRUE or operand.fault is not NO_FAULT:
        return None
    source = operand.as_copy[0]
    strides, offset = al.terms_of(source.offset)
    sides = (operand.lines, operand.depth) if operand.is_transposed else (operand.depth, operand.lines)
    own, lengths = {axis for side in sides for axis in side.axes}, [side.extent for side in sides]
    first_line: Expr = al.ZERO
    if window := _window_of_lines(operand, strides):
        [axis], lengths[1] = operand.lines.axes, window.length.hi
        first_line, strides[axis] = al.sub(window.position, axis), strides.pop(window)
    rest = tuple(part for part in strides if part not in own)
    if not own <= set(strides) or own & axes_in([*rest, first_line]):
        return None
    if any(side.length.lo < side.extent for side in sides):  # a map is encoded for one length
        return None
    if any(strides[a] != strides[b] * b.extent for side in sides for a, b in pairwise(side.axes)):
        return None
    steps = (*(strides[side.axes[-1]] for side in sides), *(strides[part] for part in rest))
    extents = (*lengths, *(part.hi + 1 for part in rest))
    itemsize = source.dtype.itemsize
    chunk = CHUNK_BYTES // itemsize
    fits = len(steps) <= _MAX_RANK and max(extents) <= _MAX_EXTENT and all(part.lo >= 0 for part in rest)
    is_aligned = widest_lanes(source.buffer) == chunk and all(each % chunk == 0 for each in (offset, *steps[1:]))
    has_short_steps = all(0 < step * itemsize < _MAX_STRIDE_BYTES for step in steps)
    if not (fits and is_aligned and steps[0] == 1 and has_short_steps):
        return None
    return BulkView(source, offset, extents, steps, rest, first_line)


def _window_of_lines(operand: Operand, strides: Mapping[Expr, int]) -> Confined | None:
    """A subscript such as `start(g) + i`. Nothing uses a line that is out of range, so that may as well be zeros."""
    if operand.is_transposed or len(operand.lines.axes) != 1 or (axis := operand.lines.axes[0]) in strides:
        return None
    windows = (each for each in strides if isinstance(each, Confined) and isinstance(each.length, Const))
    near = (each for each in windows if max(-each.position.lo, each.position.hi) <= _MAX_EXTENT)
    return next((each for each in near if al.terms_of(each.position)[0].get(axis) == 1), None)


class Copier:
    """Starts the copies of some operands, each in the best way that it allows."""

    def __init__(self, builder: KernelBuilder, operands: Sequence[Operand], in_bulk: bool) -> None:
        self.builder, self.views = builder, {each: view for each in operands if in_bulk and (view := bulk_view(each))}
        self.uses_threads = len(self.views) < len(set(operands))

    def in_bulk(self, wanted: Sequence[Copy], arrival: Load) -> None:
        for copy in (each for each in wanted if each.tile.operand in self.views):
            with self.builder.when(copy.condition):
                _copy_in_bulk(self.builder, copy, self.views[copy.tile.operand], arrival)

    def by_threads(self, wanted: Sequence[Copy], thread: Var) -> None:
        for copy in (each for each in wanted if each.tile.operand not in self.views):
            with self.builder.when(copy.condition):
                how = _copy_asynchronously if copy.tile.operand.async_lanes else _copy_through_registers
                how(self.builder, copy, thread)


def _copy_in_bulk(builder: KernelBuilder, copy: Copy, view: BulkView, arrival: Load) -> None:
    """One thread asks for each panel."""
    tile, rank = copy.tile, len(view.extents)
    box = (tile.span, tile.outer, *[1] * len(view.rest))
    tensor_map = TensorMap(view.source.buffer, view.offset, view.extents, view.strides, box)
    row, position = tile.oriented(al.add(copy.line, al.substitute(view.first_line, copy.batch)), copy.depth)
    panel = builder.counter("panel", tile.inner // tile.span)
    with builder.loop(panel, unrolled=True):
        start = al.scale(panel, tile.span)
        corner = [al.add(position, start), row, *(al.substitute(part, copy.batch) for part in view.rest)]
        corner += [al.ZERO] * (_MAX_RANK - rank)
        places, nbytes = (tile.corner(copy.slot, al.ZERO, start), arrival), tile.outer * tile.layout[0]
        builder.emit(Instruction("copy_box", places, tuple(corner), (rank, nbytes), tensor_map))


@contextmanager
def _pieces(
    builder: KernelBuilder, copy: Copy, thread: Var, lanes: int, most_unrolled: int
) -> Iterator[tuple[Expr, Expr]]:
    """The rows and positions of a thread's share. Neighbouring threads take neighbouring pieces."""
    tile = copy.tile
    in_row = tile.inner // lanes
    trips = ceil_div(tile.outer * in_row, thread.extent)
    unrolled = max(count for count in range(1, most_unrolled + 1) if trips % count == 0)
    lap, each = builder.counter("lap", trips // unrolled), builder.counter("piece", unrolled)
    number = al.linear([(lap, unrolled * thread.extent), (each, thread.extent), (thread, 1)])
    exists = al.compare("lt", number, tile.outer * in_row)
    with builder.loop(lap, unrolled=False), builder.loop(each, unrolled=True), builder.when(exists):
        yield al.minimum(al.quotient(number, in_row), tile.outer - 1), al.scale(al.modulo(number, in_row), lanes)


def _locate(copy: Copy, row: Expr, position: Expr, lanes: int) -> tuple[Point, Expr]:
    """Where in the operand a piece starts, and whether that is within the depth."""
    operand = copy.tile.operand
    line, depth = copy.tile.oriented(row, position)
    line_lanes, depth_lanes = (lanes, 1) if operand.is_transposed else (1, lanes)
    across, _ = operand.lines.confined(al.add(copy.line, line), line_lanes)
    along, is_inside = operand.depth.confined(al.add(copy.depth, depth), depth_lanes)
    return copy.batch | across | along, is_inside


def _copy_asynchronously(builder: KernelBuilder, copy: Copy, thread: Var) -> None:
    operand, lanes = copy.tile.operand, copy.tile.operand.async_lanes
    assert operand.as_copy
    with _pieces(builder, copy, thread, lanes, most_unrolled=16) as (row, position):
        point, is_inside = _locate(copy, row, position, lanes)
        source, condition, fault = (al.substitute(each, point) for each in (*operand.as_copy, operand.fault))
        assert isinstance(source, Load)
        places = copy.tile.at(copy.slot, row, position), source
        nbytes = lanes * source.dtype.itemsize
        builder.emit(Instruction("copy_async", places, (al.both(is_inside, condition),), (nbytes,)))
        builder.note_fault(fault)


def _copy_through_registers(builder: KernelBuilder, copy: Copy, thread: Var) -> None:
    """For operands that are computed, or not aligned. Each thread makes whole chunks."""
    tile, operand = copy.tile, copy.tile.operand
    side = operand.contiguous_side
    lanes = side.run(tile.chunk)
    values = builder.registers(f"{operand.name}_chunk", operand.dtype, tile.chunk)
    with _pieces(builder, copy, thread, tile.chunk, _LOADS_IN_FLIGHT * lanes // tile.chunk + 1) as (row, position):
        run, lane = builder.counter("run", tile.chunk // lanes), builder.counter("lane", lanes)
        with builder.loop(run, unrolled=True):
            point, is_inside = _locate(copy, row, al.linear([(position, 1), (run, lanes)]), lanes)
            value, fault = VectorRun(builder, side, point, lane).values([operand.value, operand.fault])
            with builder.loop(lane, unrolled=True):
                place = al.load(values, al.linear([(run, lanes), (lane, 1)]))
                builder.emit(Store(place, al.select(is_inside, value, zero(operand.dtype))))
                builder.note_fault(fault)
        builder.emit(Move(tile.at(copy.slot, row, position), al.load(values, 0), tile.chunk))
