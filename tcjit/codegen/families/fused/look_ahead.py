"""Asking the L2 cache for rows that will be needed next.

Blocks that hold whole rows in registers are too few to keep the memory busy while they compute and wait.
"""

from tcjit.codegen.families.fused.row_view import Phases
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Space, Var
from tcjit.codegen.ir.statements import Comment, KernelBuilder, Prefetch
from tcjit.codegen.schedule import Knob
from tcjit.support.integers import ceil_div

LOOK_AHEAD = Knob(("look_ahead",), (False, True))

_LINE_BYTES = 128


def prefetch_rows(builder: KernelBuilder, phases: Phases, block: Expr, rank: Expr) -> None:
    """The rows of another `block`, if that exists. `rank` counts the threads that share the work."""
    later: dict[Var, Expr] = {phases.block: al.minimum(block, al.sub(al.length(phases.block), 1))}
    for each in phases.prologue:
        later[each.var] = al.substitute(each.value, later)
    written = {write.target.buffer for stage in phases.stages for write in stage.root.writes}
    stretches = {
        found
        for stage in phases.stages
        for read in stage.operands.values()
        if read.buffer.space is Space.GLOBAL and read.buffer not in written
        if (found := _stretch(read, set(stage.axes.values()), set(later)))
    }
    builder.emit(Comment("Have the cache fetch the rows that come next."))
    for first, length in sorted(stretches, key=lambda each: each[0].buffer.name):
        line = _LINE_BYTES // first.dtype.itemsize
        trip = builder.counter("trip", ceil_div(length.hi, line * (rank.hi + 1)))
        position = al.linear([(trip, line * (rank.hi + 1)), (rank, line)])
        place = al.add(al.substitute(first.offset, later), position)
        with builder.loop(trip, unrolled=True), builder.when(al.compare("lt", position, length)):
            builder.emit(Prefetch(al.load(first.buffer, place)))


def _stretch(read: Load, axes: set[Var], rows: set[Var]) -> tuple[Load, Expr] | None:
    """The first of its elements and their number, if they follow each other and move with the rows."""
    parts = al.terms_of(read.offset)[0]
    if rows.isdisjoint(parts) or not parts.keys() <= axes | rows:
        return None
    length: Expr = al.const(1)
    for axis in sorted((each for each in axes if each in parts), key=parts.__getitem__):
        if al.const(parts[axis]) is not length:
            return None
        length = al.product([length, al.length(axis)])
    first = al.load(read.buffer, al.substitute(read.offset, dict.fromkeys(axes, al.ZERO)))
    return (first, length) if length.hi * read.dtype.itemsize >= _LINE_BYTES else None
