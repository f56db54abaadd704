"""Writing results straight from the registers that hold the sums."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tcjit.codegen.families.tensor.emit.mma import Warps
from tcjit.codegen.families.tensor.emit.vector_loads import VectorRun
from tcjit.codegen.families.tensor.match.operands import Point, Side
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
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
    builder, shape, writer = window.warps.builder, window.warps.shape, _Writer(window, pieces, epilogue, known)
    builder.emit(Comment("Write the results."))
    lots = [writer.lot, writer.own]
    # A load that is clamped to an edge cannot pass a store to the same array, so there an update loads all first.
    if epilogue.updated and (
        window.rows.length.multiple % shape.rows or window.columns.length.multiple % shape.columns
    ):
        results = writer.registers(lots)
        for action in (writer.compute, writer.store):
            with builder.loops(lots):
                writer.each_run(results, [action])
        return
    with builder.loops(lots):
        writer.each_run(writer.registers([]), [writer.compute, writer.store])


_Results = Mapping[Write, Load]  # where the values of each write start
_Action = Callable[[_Results, VectorRun, Expr, Expr], None]  # given a run, its first lane, and whether it exists


class _Writer:
    """Four lanes hold 16 bytes of a row of 16-bit results. Swapping four pieces among them gives each 16 of its own."""

    def __init__(self, window: FragmentView, pieces: int, epilogue: Sweep, known: Known) -> None:
        self.window, self.epilogue, self.known, self.builder = window, epilogue, known, window.warps.builder
        narrow = (each for each in epilogue.writes if each.target.dtype.bits == 16 and pieces % _QUAD == 0)
        self.wide = [each for each in narrow if window.columns.lanes(each.target, each.condition) == 8]
        together = _QUAD if self.wide else 1
        self.lot, self.own = (
            self.builder.counter("lot", pieces // together),
            self.builder.counter("row", window.warps.rows),
        )
        self.member = self.builder.counter("piece", together)
        self.piece = al.linear([(self.lot, together), (self.member, 1)])

    def registers(self, kept: Sequence[Var]) -> _Results:
        """For one lot of one row, at each point of `kept`."""
        count, names = 2 * self.member.extent, {x: label(x.target.buffer.name) + "_out" for x in self.epilogue.writes}
        start = al.scale(al.point_number(kept), count) if kept else al.ZERO
        return {
            each: al.load(self.builder.registers(name, each.target.dtype, count * al.points(kept), bool(kept)), start)
            for each, name in names.items()
        }

    def each_run(self, results: _Results, actions: Sequence[_Action]) -> None:
        """Of one lot of one row."""
        row, has_row = self.window.row_point(al.add(self.own))
        with (
            self.builder.loop(self.member, unrolled=True),
            self.window.runs(row, self.piece) as (run, first, has_column),
        ):
            for action in actions:
                action(results, run, first, al.both(has_row, has_column))
        for each in self.wide if self.store in actions else ():
            _store_wide(self.window, row, has_row, al.scale(self.lot, _QUAD), each, results[each])

    def compute(self, results: _Results, run: VectorRun, first: Expr, exists: Expr) -> None:
        builder, lane = self.builder, al.add(first, run.lane)
        *values, fault = run.values(self.epilogue.values, self.known(al.add(self.own), self.piece, lane))
        with builder.loop(run.lane, unrolled=True):
            for start, value in zip(results.values(), values, strict=True):
                builder.emit(Store(self._place(start, lane), value))
            with builder.when(exists if fault.hi else al.TRUE):
                builder.note_fault(fault)

    def store(self, results: _Results, run: VectorRun, first: Expr, exists: Expr) -> None:
        for each in (each for each in results if each not in self.wide):
            _store_run(run, each, self._place(results[each], first), exists)

    def _place(self, start: Load, lane: Expr) -> Load:
        return al.load(start.buffer, al.linear([(start.offset, 1), (self.member, 2), (lane, 1)]))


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
