"""Finding how far a block's rows see, where data decides it. Each warp does so for itself."""

from collections.abc import Callable
from dataclasses import dataclass

from tcjit.codegen.device import WARP
from tcjit.codegen.families.tensor.match.operands import Side
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Load, Var
from tcjit.codegen.ir.statements import KernelBuilder, Store
from tcjit.support.integers import ceil_div

_LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Reach:
    builder: KernelBuilder
    thread: Var
    side: Side
    first_row: Expr
    rows: int

    def extreme(self, kind: str, value: Expr) -> Expr:
        """The "min" or the "max" of a value, over the rows."""
        builder, lot = self.builder, self.builder.counter("lot", ceil_div(self.rows, WARP))
        found = self._start(value.lo if kind == "max" else value.hi)
        with builder.loop(lot, unrolled=True):
            row = al.minimum(al.linear([(lot, WARP), (al.modulo(self.thread, WARP), 1)]), self.rows - 1)
            point = self.side.confined(al.add(self.first_row, row))[0]
            builder.emit(Store(found, al.op(kind, found, al.substitute(value, point))))
        return self._of_warp(kind, found, value.lo, value.hi)

    def passing(self, column: Var, test: Callable[[Expr], Expr], first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """The first and the last of these columns that pass. If none does, the first is the greater."""
        builder, step, end = self.builder, WARP * _LOADS_IN_FLIGHT, al.sub(al.length(column), 1)
        first, last = (builder.let("end", al.minimum(al.maximum(each, 0), end)) for each in (first, last))
        lots = al.clamp(al.add(al.quotient(al.sub(last, first), step), 1), 0, ceil_div(column.extent, step))
        lot, each = builder.counter("lot", max(lots.hi, 2)), builder.counter("i", _LOADS_IN_FLIGHT)
        least, most = self._start(column.extent), self._start(-1)
        with builder.loop(lot, unrolled=False, trips=lots), builder.loop(each, unrolled=True):
            position = al.linear([(first, 1), (lot, step), (each, WARP), (al.modulo(self.thread, WARP), 1)])
            passes = builder.let("passes", test(at := builder.let("column", al.minimum(position, last))))
            for kind, found in (("min", least), ("max", most)):
                known = al.clamp(found, -1, column.extent)
                builder.emit(Store(found, al.select(passes, al.op(kind, known, at), known)))
        return self._of_warp("min", least, 0, column.extent), self._of_warp("max", most, -1, column.hi)

    def _start(self, value: int) -> Load:
        place = al.load(self.builder.registers("reach", INDEX, 1), 0)
        self.builder.emit(Store(place, al.const(value)))
        return place

    def _of_warp(self, kind: str, found: Load, lo: int, hi: int) -> Expr:
        level = self.builder.counter("level", 5)
        with self.builder.loop(level, unrolled=True):
            other = al.op("shuffle_xor", found, al.op("shift_left", al.const(1), al.add(level)))
            self.builder.emit(Store(found, al.op(kind, found, other)))
        return self.builder.let("reach", al.clamp(found, lo, hi))
