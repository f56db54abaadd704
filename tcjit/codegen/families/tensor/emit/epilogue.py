"""Writing results straight from the registers that hold the sums."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tcjit.codegen.families.tensor.emit.mma import Warps
from tcjit.codegen.families.tensor.emit.vector_loads import VectorRun
from tcjit.codegen.families.tensor.match.operands import Point, Side
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load
from tcjit.codegen.ir.stage import Sweep, Write, label
from tcjit.codegen.ir.statements import Comment, Instruction, Move, Store

Known = Callable[[Expr, Expr, Expr], Mapping[Expr, Expr]]  # the values in registers, by row, piece and lane

_QUAD = 4


@dataclass(frozen=True)
class FragmentView:
    """The part of a matrix that a block holds in fragments."""

    warps: Warps
    batch: Point
    rows: Side
    first_row: Expr
    columns: Side
    first_column: Expr
    is_whole: bool = False  # known to have all its columns

    def row_point(self, own: Expr) -> tuple[Point, Expr]:
        point, is_inside = self.rows.confined(al.add(self.first_row, self.warps.row(own)))
        return self.batch | point, is_inside

    @contextmanager
    def runs(self, row: Point, piece: Expr) -> Iterator[tuple[VectorRun, Expr, Expr]]:
        """A thread's two columns of a piece, together if they can be: each run, its first lane, and if it exists."""
        builder, lanes = self.warps.builder, self.columns.run(2)
        first = builder.counter("column", 2 // lanes)
        with builder.loop(first, unrolled=True):
            column = al.add(self.first_column, self.warps.column(piece), first)
            point, is_inside = (
                (self.columns.point(column), al.TRUE) if self.is_whole else self.columns.confined(column, lanes)
            )
            yield VectorRun(builder, self.columns, row | point, builder.counter("e", lanes)), al.add(first), is_inside


def write_results(window: FragmentView, pieces: int, epilogue: Sweep, known: Known) -> None:
    """Four lanes hold 16 bytes of a row of 16-bit results. Swapping four pieces among them gives each 16 of its own."""
    builder, columns, writes = window.warps.builder, window.columns, epilogue.writes
    builder.emit(Comment("Write the results."))
    wide = [each for each in writes if each.target.dtype.bits == 16 and columns.lanes(each.target, each.condition) == 8]
    wide = wide if pieces % _QUAD == 0 else []
    together = _QUAD if wide else 1
    lot, own = builder.counter("lot", pieces // together), builder.counter("row", window.warps.rows)
    member = builder.counter("piece", together)
    piece = al.linear([(lot, together), (member, 1)])
    # A load that is clamped to an edge cannot pass a store to the same array, so there an update loads all first.
    shape = window.warps.shape
    has_edges = window.rows.length.multiple % shape.rows or columns.length.multiple % shape.columns
    kept = [own, lot] if epilogue.updated and has_edges else []
    start = al.scale(al.flatten(kept, [each.extent for each in kept]), 2 * together) if kept else al.ZERO
    results: dict[Write, Buffer] = {}

    def declare() -> None:
        for each in writes:
            name, count = label(each.target.buffer.name) + "_out", 2 * together * al.points(kept)
            results[each] = builder.registers(name, each.target.dtype, count, may_spill=bool(kept))

    def each_lot(computes: bool, stores: bool) -> None:
        with builder.loops([lot, own]):
            row, has_row = window.row_point(al.add(own))
            if not kept:
                declare()
            with builder.loop(member, unrolled=True), window.runs(row, piece) as (run, first, has_column):
                at, exists = al.linear([(start, 1), (member, 2), (first, 1)]), al.both(has_row, has_column)
                if computes:
                    *values, fault = run.values(epilogue.values, known(al.add(own), piece, al.add(first, run.lane)))
                    with builder.loop(run.lane, unrolled=True):
                        for registers, value in zip(results.values(), values, strict=True):
                            builder.emit(Store(al.load(registers, al.add(at, run.lane)), value))
                        with builder.when(exists if fault.hi else al.TRUE):
                            builder.note_fault(fault)
                for each in (each for each in writes if stores and each not in wide):
                    _store_run(run, each, al.load(results[each], at), exists)
            for each in wide if stores else ():
                _store_wide(window, row, has_row, al.scale(lot, _QUAD), each, al.load(results[each], start))

    if kept:
        declare()
        each_lot(computes=True, stores=False)
    each_lot(computes=not kept, stores=True)


def _store_run(run: VectorRun, write: Write, source: Load, exists: Expr) -> None:
    builder = run.builder
    lanes = min(run.side.lanes(write.target, write.condition), run.lane.extent)
    lane = builder.counter("e", run.lane.extent // lanes)
    condition = al.both(exists, al.substitute(write.condition, run.point(al.add(lane))))
    with builder.loop(lane, unrolled=True), builder.when(condition):
        value = al.load(source.buffer, al.add(source.offset, lane))
        builder.emit(Move(run.place(write.target, al.add(lane)), value, lanes))


def _store_wide(
    window: FragmentView, row: Point, has_row: Expr, first_piece: Expr, write: Write, registers: Load
) -> None:
    warps, builder = window.warps, window.warps.builder
    builder.emit(Instruction("transpose_quads", (registers,), (warps.lane,)))
    start = al.linear([(window.first_column, 1), (warps.first_column, 1), (first_piece, 8), (warps.in_quad, 8)])
    column, has_column = window.columns.confined(start, 8)
    offset, condition = (al.substitute(each, row | column) for each in (write.target.offset, write.condition))
    with builder.when(al.both(has_row, has_column, condition)):
        builder.emit(Move(al.load(write.target.buffer, offset), registers, 8))
