"""Evaluating expressions at a few neighbouring points, with the widest loads that they allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from tcjit.codegen.families.tensor.match.operands import Point, Side, global_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Var
from tcjit.codegen.ir.footprint import irregular_variables, widest_lanes
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.statements import KernelBuilder, Move


@dataclass(frozen=True)
class VectorRun:
    """The points from `start` on, along the last axis of `side`. `lane` counts them."""

    builder: KernelBuilder
    side: Side
    start: Point
    lane: Var

    def point(self, lane: Expr) -> Point:
        return self.start | {axis: al.add(self.start[axis], lane) for axis in self.side.axes[-1:]}

    def place(self, access: Load, lane: Expr) -> Load:
        return al.load(access.buffer, al.substitute(access.offset, self.point(lane)))

    def values(self, roots: Sequence[Expr], known: Mapping[Expr, Expr] | None = None) -> list[Expr]:
        """Emits the loads, and gives the values for use in a loop over `lane`. `known` stands in for some parts."""
        table: dict[Expr, Expr] = dict(self.point(al.add(self.lane)).items())
        marks = {old: al.variable(f"known@{at}", old.dtype) for at, old in enumerate(known or {})}
        roots = al.rewrite(roots, marks.get)
        table |= {marks[old]: new for old, new in (known or {}).items()}
        table |= {access: self._loaded(access, table) for access in global_loads(roots)}
        return al.rewrite(roots, table.get)

    def _loaded(self, access: Load, table: Mapping[Expr, Expr]) -> Expr:
        builder, used = self.builder, al.variables([access])
        if any(var in table and var not in self.start for var in used):  # a subscript that depends on a result
            return al.substitute(access, table)
        if packed := self._packed(access):
            return packed
        count = self.lane.extent if used & set(self.side.axes[-1:]) else 1
        lanes = gcd(self.side.lanes(access), count)
        registers = builder.registers(label(access.buffer.name) + "_here", access.dtype, count)
        each = builder.counter("i", count // lanes)
        with builder.loop(each, unrolled=True):
            first = al.scale(each, lanes)
            builder.emit(Move(al.load(registers, first), self.place(access, first), lanes))
        return al.load(registers, al.add(self.lane) if count > 1 else 0)

    def _packed(self, access: Load) -> Expr | None:
        """Where neighbouring points share an element, as at `k / 2`, the few that they have come in one access."""
        if not set(self.side.axes[-1:]) & irregular_variables(access.offset):
            return None
        offset = self.place(access, al.add(self.lane)).offset
        first = al.substitute(offset, {self.lane: al.ZERO})
        step = al.sub(offset, first)
        lanes = gcd(step.hi + 1, first.multiple, widest_lanes(access.buffer))
        if not al.variables([step]) <= {self.lane} or global_loads([step]) or step.lo or lanes != step.hi + 1:
            return None
        if al.substitute(step, {self.lane: al.const(self.lane.hi)}).lo != step.hi or step.multiple > 1:
            return None
        registers = self.builder.registers(label(access.buffer.name) + "_here", access.dtype, lanes)
        self.builder.emit(Move(al.load(registers, 0), al.load(access.buffer, first), lanes))
        return al.load(registers, step)
