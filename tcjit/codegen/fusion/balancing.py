"""Sharing the long rows of a ragged range among blocks, so that one of a million terms does not hold up a GPU.

The range's hull is cut into chunks. If the rows follow one another, as offsets make them, a chunk meets at most two
rows that are longer than it: one at its start, and one at its end. Those *pieces* are computed by themselves. Rows in
any other order are all taken as short, which is slower but right. No sum depends on the order in which blocks run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isqrt

from tcjit.codegen.fusion.inlining import elements, reductions
from tcjit.codegen.fusion.stages import outermost_reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Expr, Reduce, Scatter, Var
from tcjit.codegen.ir.guards import conjuncts, unguarded
from tcjit.codegen.ir.intervals import interval_of
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.lang.sizes import LONGEST
from tcjit.support.integers import ceil_div, next_power_of_two

LEAST_HULL = 1 << 16  # below this, the further launches cost more than a long row is likely to
_LEAST_CHUNKS = 64  # with fewer, splitting every row does as well
_ROWS_IN_A_CHUNK = 4  # of the average length, at least
_FAN_OUT = 64  # of the search for a position's row


@dataclass(frozen=True)
class _Rows:
    """Each point of `row` has the range from `lo` up to `hi` of `axis`."""

    axis: Var
    row: Var
    lo: Expr
    hi: Expr

    def at(self, row: Expr) -> tuple[Expr, Expr]:
        return al.substitute(self.lo, {self.row: row}), al.substitute(self.hi, {self.row: row})


class _Chunks:
    """`made` has the definitions that tell whether the rows are in order, and which one each chunk starts in."""

    def __init__(self, rows: _Rows, name: str, statements: frozenset[int]) -> None:
        self.rows, self.size, self.made = rows, _chunk_size(rows), list[Definition]()
        self.count = al.ceil_quotient(al.length(rows.axis), self.size)
        blank, length = Definition(name, (), al.ZERO, statements, is_stored=True), al.length(rows.row)

        def stored(suffix: str, axes: tuple[Var, ...], value: Expr) -> Expr:
            self.made.append(replace(blank, tensor=f"{name}.{suffix}", axes=axes, value=value))
            return al.element(self.made[-1].tensor, value.dtype, axes)

        row = al.counter(f"row@{name}", length)
        (lo, hi), following = rows.at(row), rows.at(al.confine(al.add(row, 1), length))[0]
        clashes = al.both(al.inside(al.add(row, 1), length), al.compare("gt", al.maximum(lo, hi), following))
        disorder = stored("disorder", (), al.reduction(Reducer.MAX, [row], al.cast(clashes, DType.INT32)))
        self._in_order = al.compare("eq", disorder, al.const(0, DType.INT32))

        self._edge, found = al.counter(f"chunk@{name}", al.add(self.count, 1)), al.add(0)
        for level in reversed(range(ceil_div(rows.row.hi.bit_length(), _FAN_OUT.bit_length() - 1))):
            probe = al.counter(f"probe@{name}{level}", _FAN_OUT)
            tried = al.confine(al.linear([(found, 1), (probe, _FAN_OUT**level)]), length)
            has_begun = al.compare("le", rows.at(tried)[0], al.scale(self._edge, self.size))
            last = al.reduction(Reducer.MAX, [probe], al.select(has_begun, tried, al.ZERO))
            found = al.confine(stored(f"row{level}", (self._edge,), last), length)
        self._owner = found

    def is_long(self, row: Expr) -> Expr:
        lo, hi = self.rows.at(row)
        return al.both(self._in_order, al.compare("gt", al.sub(hi, lo), self.size))

    def piece(self, chunk: Expr, side: Expr) -> tuple[Expr, Expr]:
        """The row at a chunk's start or end, and whether that makes a piece."""
        first, row = (al.substitute(self._owner, {self._edge: each}) for each in (chunk, al.add(chunk, side)))
        is_new = al.op("or", al.compare("eq", side, 0), al.compare("ne", row, first))
        return row, al.both(is_new, self.is_long(row))


def _chunk_size(rows: _Rows) -> int:
    """The longest short row and the pieces of a huge one each keep a warp busy when all others have ended.

    Rows of the first kind are far more common, and a gathered term takes longer than a piece.
    """
    return next_power_of_two(max(isqrt(rows.axis.extent) // 12, _ROWS_IN_A_CHUNK * rows.axis.extent // rows.row.extent))


def _rows_of(tests: Sequence[Expr], axis: Var, others: Sequence[Var], late: set[Var]) -> _Rows | None:
    interval = interval_of(tests, axis, late)
    lo, hi = interval.ends(axis)
    used = [each for each in others if each in al.variables([lo, hi])]
    if (
        len(used) != 1
        or not elements(lo)
        or reductions(lo)
        or reductions(hi)
        or not LEAST_HULL <= axis.extent < LONGEST
    ):
        return None
    rows = _Rows(axis, used[0], al.minimum(lo, al.length(axis)), al.maximum(hi, 0))
    return rows if used[0] in al.variables([lo]) and axis.extent >= _LEAST_CHUNKS * _chunk_size(rows) else None


def balanced(definitions: Sequence[Definition]) -> list[Definition]:
    return list(_Balancer().run(definitions))


class _Balancer:
    def __init__(self) -> None:
        self._known: dict[tuple[Expr, ...], _Chunks] = {}
        self._new: list[Definition] = []

    def run(self, definitions: Sequence[Definition]) -> Iterator[Definition]:
        for each in definitions:
            changed = self._scatter(each, each.value) if isinstance(each.value, Scatter) else self._reducing(each)
            yield from (*self._new, changed)
            self._new = []

    def _chunks(self, rows: _Rows, user: Definition) -> _Chunks:
        """All that go by the same offsets share one search."""
        key = *rows.at(al.counter("row@any", al.length(rows.row))), al.length(rows.axis)
        if key not in self._known:
            self._known[key] = _Chunks(rows, f"{user.tensor}.chunks{len(self._known) or ''}", user.statements)
            self._new += self._known[key].made
        return self._known[key]

    def _reducing(self, definition: Definition) -> Definition:
        nodes = [node for group in outermost_reductions([definition.value]) for node in group if not definition.ranks]
        changed: dict[Expr, Expr] = {}
        for node in nodes:
            idle = al.const(node.reducer.identity(node.dtype), node.dtype)
            if rows := _rows_of(unguarded(node.operands[0], idle)[1], node.axes[0], definition.axes, set(node.axes)):
                changed[node] = self._in_pieces(
                    definition, node, rows, idle, f"{definition.tensor}.pieces{len(changed)}"
                )
        return replace(definition, value=al.substitute(definition.value, changed)) if changed else definition

    def _in_pieces(self, definition: Definition, node: Reduce, rows: _Rows, idle: Expr, name: str) -> Expr:
        chunks, (axis, *inner), [term] = self._chunks(rows, definition), node.axes, node.operands
        rest = [each for each in definition.axes if each is not rows.row and each in al.variables([node])]
        # Those at the chunks' starts come first. The others seldom exist, and so get blocks that end at once.
        number = al.counter(f"chunk@{name}", al.scale(chunks.count, 2))
        side = al.cast(al.compare("ge", number, chunks.count), INDEX)
        chunk = al.clamp(al.sub(number, al.op("mul", side, chunks.count)), 0, chunks.count.hi - 1)
        inside = al.counter(f"{axis.name}piece", chunks.size)
        (row, exists), position = chunks.piece(chunk, side), al.linear([(chunk, chunks.size), (inside, 1)])
        moved = al.substitute(term, {rows.row: row, axis: al.confine(position, al.length(axis))})
        counts = al.both(al.expected(exists, True), al.within(position, *rows.at(row)))
        pieces = al.reduction(node.reducer, [inside, *inner], al.select(counts, moved, idle))
        self._new.append(Definition(name, (number, *rest), pieces, definition.statements, is_stored=True))

        is_long, own = chunks.is_long(rows.row), al.counter(f"chunk@{name}sum", chunks.count)
        start = al.scale(own, chunks.size)
        reached = al.both(al.compare("gt", al.add(start, chunks.size), rows.lo), al.compare("lt", start, rows.hi))
        at = al.add(own, al.select(al.compare("lt", start, rows.lo), chunks.count, al.ZERO))
        piece = al.element(name, node.dtype, [at, *rest])
        long = al.reduction(node.reducer, [own], al.select(al.both(al.expected(is_long, False), reached), piece, idle))
        return al.op(node.reducer.value, al.rebuild(node, [al.select(al.op("not", is_long), term, idle)]), long)

    def _scatter(self, definition: Definition, scatter: Scatter) -> Definition:
        """The pieces become further rows."""
        value, test, *place = scatter.operands
        found = (
            _rows_of(conjuncts(test), axis, [x for x in definition.axes if x is not axis], {axis})
            for axis in definition.axes
        )
        if not (rows := next(filter(None, found), None)):
            return definition
        chunks, count, name = self._chunks(rows, definition), al.length(rows.row), f"{definition.tensor}.rows"
        more = al.counter(f"{rows.row.name}more", al.linear([(count, 1), (chunks.count, 2)]))
        number, is_whole = al.confine(al.sub(more, count), al.scale(chunks.count, 2)), al.inside(more, count)
        (row, exists), start = (
            chunks.piece(al.quotient(number, 2), al.modulo(number, 2)),
            al.scale(al.quotient(number, 2), chunks.size),
        )
        row = al.select(is_whole, al.confine(more, count), row)
        lo, hi = rows.at(row)
        exists = al.select(is_whole, al.op("not", chunks.is_long(row)), exists)
        stop = al.select(exists, al.select(is_whole, hi, al.minimum(hi, al.add(start, chunks.size))), al.ZERO)
        table = {"row": row, "lo": al.select(is_whole, lo, al.maximum(lo, start)), "hi": stop}
        self._new += [
            Definition(f"{name}.{key}", (more,), x, definition.statements, is_stored=True) for key, x in table.items()
        ]
        row, lo, hi = (al.element(f"{name}.{key}", INDEX, [more]) for key in table)
        value, test, *place = (al.substitute(each, {rows.row: al.confine(row, count)}) for each in scatter.operands)
        axes = tuple(more if axis is rows.row else axis for axis in definition.axes)
        return replace(
            definition,
            axes=axes,
            value=al.rebuild(scatter, [value, al.both(al.within(rows.axis, lo, hi), test), *place]),
        )
