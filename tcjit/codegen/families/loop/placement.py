"""Which thread computes each point of a row, and where each tensor is kept.

The threads of a row share one axis of each update, its *spread* one: the last of its own, or else of its reductions.
With neither, they all compute the same. A tensor is in registers if every thread reads only what it wrote itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from tcjit.codegen.families.loop.nest import LoopNest, Update, terms_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Element, Expr, Load, Space, Var
from tcjit.codegen.ir.pairs import combine
from tcjit.codegen.ir.stage import Reduction, Sweep, Write, label, stored_type
from tcjit.codegen.ir.statements import KernelBuilder
from tcjit.support.integers import ceil_div

_VECTOR, _CPU_VECTOR, _PIECES = 4, 16, 4
_MAX_OWN_REGISTERS = 128  # of one tensor
_MAX_UNROLLED_POINTS, _MAX_UNROLLED_TERMS, _MAX_CPU_UNROLLED = 128, 512, 64


@dataclass(frozen=True)
class BlockShape:
    row_threads: int = 1  # that share a row's elements
    step_threads: int = 1  # that share its steps, in a parallel scan
    groups: int = 1  # of such threads in a block
    width: int = 1  # neighbouring rows that one group has
    unroll: int = 1  # steps whose operands are loaded together
    held: int = 0  # registers for operands that are the same in every step
    split: int = 1  # blocks that share a row's steps
    looks_back: bool = False  # there are then as many of those as it has tiles
    runs: int = 1  # of `unroll` steps, that a thread takes in a scan's tile; several wait in shared memory

    @property
    def group_threads(self) -> int:
        return self.row_threads * self.step_threads

    @property
    def tile(self) -> int:
        return self.step_threads * self.runs * self.unroll


@dataclass(frozen=True)
class Nesting:
    """One thread's loops. The `moving` ones are innermost and unrolled, and run only if the point `is_valid`."""

    outer: tuple[Var, ...]
    is_unrolled: bool
    moving: tuple[Var, ...]
    is_valid: Expr

    @property
    def unrolled(self) -> tuple[Var, ...]:
        return self.outer * self.is_unrolled + self.moving


@dataclass(frozen=True)
class PlacedSweep:
    """Some of a sweep's terms. Neighbouring ones with the same results add to them."""

    loops: Nesting
    inner: tuple["PlacedSweep", ...]
    reductions: tuple[Reduction, ...]
    fault: Expr
    is_spread: bool


@dataclass(frozen=True)
class PlacedUpdate:
    loops: Nesting
    sweeps: tuple[PlacedSweep, ...]
    write: Write
    fault: Expr
    is_owner: Expr  # whether this thread is the one to store it


@dataclass(frozen=True)
class _Span:
    """One thread's points along an axis."""

    counters: tuple[Var, ...]  # the last counts the elements of a vector
    position: Expr
    slot: Expr  # its number among the thread's own
    is_valid: Expr


class Placement:
    """`member` is the thread's number in its group, `rows` has its row's positions, and `lane` counts its rows."""

    def __init__(
        self,
        nest: LoopNest,
        shape: BlockShape,
        builder: KernelBuilder,
        group: Expr,
        member: Expr,
        rows: Mapping[Var, Expr],
        lane: Var,
    ) -> None:
        self.nest, self.shape, self.builder = nest, shape, builder
        self.group, self.member, self.rows, self.lane = group, member, rows, lane
        self.spread = {update: self._spread_axes(update) for update in nest.updates}
        owned = {name: self._owned_dim(name) for name in nest.written}
        self.exchanged = {name for name, dim in owned.items() if dim is None}  # between threads, across barriers
        self._split_dims = {name: dim for name, dim in owned.items() if dim is not None and dim >= 0}
        self._buffers = {name: self._declare(name) for name, each in nest.written.items() if not each.layout}

    def _spread_axes(self, update: Update) -> tuple[Var, ...]:
        own = [axis for axis in update.axes if axis in update.target.operands][-1:]
        if update.sweeps and not (
            own and 2 * own[0].extent > min(self.shape.row_threads, update.sweeps[0].axes[-1].extent)
        ):
            return tuple(sweep.axes[-1] for sweep in update.sweeps)
        return tuple(own)

    def _owned_dim(self, name: str) -> int | None:
        """The one that threads share out, -1 if each has a copy of all, and None if they read each other's."""
        written = self.nest.written[name]
        writes = [each for each in self.nest.updates if each.target.tensor == name]
        reads = [(each, read) for each in self.nest.updates for read in each.reads if read.tensor == name]
        spread = [(each, each.target) for each in writes if set(self.spread[each]) & set(each.axes)]
        if self.shape.row_threads == 1 or (written.layout and not reads and len(writes) == 1):
            return -1
        if not spread:
            return None if written.layout or written.points * self.shape.width > _MAX_OWN_REGISTERS else -1
        accesses = [*spread, *reads, *((each, each.target) for each in writes if written.layout)]
        for dim in written.local:
            pairs = ((access.operands[dim], self.spread[update]) for update, access in accesses)
            if all(isinstance(at, Var) and at in axes and al.length(at) is written.shape[dim] for at, axes in pairs):
                share = written.points // written.shape[dim].hi * self._slots(written.shape[dim]) * self.shape.width
                return dim if written.layout or share <= _MAX_OWN_REGISTERS else None
        return None

    def _vector(self, length: Expr, threads: int) -> int:
        widest = _VECTOR if not self.builder.simd else _CPU_VECTOR if self.shape.width == 1 else 1
        return gcd(length.multiple, widest, 1 << max(length.hi // threads, 1).bit_length() - 1)

    def _slots(self, length: Expr) -> int:
        vector = self._vector(length, threads := self.shape.row_threads)
        return ceil_div(length.hi, threads * vector) * vector

    def _extents(self, name: str) -> dict[int, int]:
        written, split = self.nest.written[name], self._split_dims.get(name)
        return {
            dim: self._slots(written.shape[dim]) if dim == split else written.shape[dim].hi for dim in written.local
        }

    def _declare(self, name: str) -> Buffer:
        dtype, size = stored_type(self.nest.written[name].dtype), prod(self._extents(name).values())
        if name not in self.exchanged and size * self.shape.width <= _MAX_OWN_REGISTERS:
            return self.builder.registers(name, dtype, size * self.shape.width)
        return self.builder.shared(name, dtype, self._row_stride(size) * self.shape.width * self.shape.groups)

    def _row_stride(self, size: int) -> int:
        """Rows that one warp reads side by side start in different banks."""
        is_crowded = not self.builder.simd and self.shape.row_threads < 32 and size % 8 == 0
        return size + _VECTOR * is_crowded

    def _span(self, axis: Var, name: str, is_spread: bool, first: int = 0, count: int = 0) -> _Span:
        """With a `count`, only of so many points from the `first`."""
        length = al.const(count) if count else al.length(axis)
        threads = self.shape.row_threads if is_spread else 1
        vector = self._vector(length, threads)
        pieces = 1 if is_spread or self.builder.simd else gcd(length.multiple // vector, _PIECES)
        extents = {"run": ceil_div(length.hi, threads * vector * pieces), "piece": pieces, "lane": vector}
        run, piece, lane = (al.counter(f"{label(axis.name)}_{kind}@{name}{first}", n) for kind, n in extents.items())
        start = al.linear(
            [(run, threads * vector * pieces), (self.member if is_spread else 0, vector), (piece, vector)]
        )
        position = al.add(al.minimum(start, al.sub(length, vector)), lane, first)
        return _Span(
            (run, piece, lane), position, al.linear([(run, vector), (lane, 1)]), al.compare("lt", start, length)
        )

    def element(self, access: Element, place: Sequence[Expr], slot: Expr | None = None) -> Load:
        """`slot` stands for the subscript that threads share out."""
        name = access.tensor
        if name not in self._buffers:
            layout = self.nest.written[name].layout if name in self.nest.written else self.nest.layouts[name]
            assert layout
            return layout.at(place)
        buffer, extents = self._buffers[name], self._extents(name)
        own = [slot if slot and dim == self._split_dims.get(name) else place[dim] for dim in extents]
        offset = al.flatten(own[::-1], list(extents.values())[::-1])
        if buffer.space is Space.REGISTERS or self.builder.simd:
            return al.load(buffer, al.linear([(offset, self.shape.width), (self.lane, 1)]))
        row = al.linear([(self.group, self.shape.width), (self.lane, 1)])
        return al.load(buffer, al.linear([(row, self._row_stride(prod(extents.values()))), (offset, 1)]))

    def with_loads(self, values: Sequence[Expr], spans: Mapping[Var, _Span] = {}) -> list[Expr]:
        def rule(old: Expr, node: Expr) -> Expr:
            if isinstance(old, Element):
                at = old.operands[self._split_dims[old.tensor]] if old.tensor in self._split_dims else None
                slot = spans[at].slot if isinstance(at, Var) and at in spans else None
                return al.cast(self.element(old, node.operands, slot), old.dtype)
            return (spans[old].position if old in spans else self.rows.get(old, node)) if isinstance(old, Var) else node

        return al.rewrite(values, rule)

    def placed(self, update: Update) -> PlacedUpdate:
        spread = [axis for axis in update.axes if axis in self.spread[update]]
        spans = {axis: self._span(axis, f"own{at}", axis in spread) for at, axis in enumerate(update.axes)}
        in_order = sorted(spans, key=lambda axis: axis in spread)
        # Points that may land on one element have to take turns.
        is_distinct = all(axis in update.target.operands for axis in update.axes)
        loops = self._nesting([spans[axis] for axis in in_order], _MAX_UNROLLED_POINTS // self.shape.width, is_distinct)
        loops = replace(loops, moving=(*loops.moving, *[self.lane] * (self.lane.extent > 1)))
        points = al.points((*loops.outer, *loops.moving))
        sweeps = tuple(x for each in update.sweeps for x in self._sweeps(each, update, spans, points, 0))
        value, condition, fault, *place = self.with_loads(
            [update.value, update.condition, update.fault, *update.target.operands], spans
        )
        name, slot, is_owner = update.target.tensor, None, al.TRUE
        if name in self._split_dims and spread:
            slot = spans[spread[0]].slot
        elif name in self._split_dims:
            at, threads = place[self._split_dims[name]], self.shape.row_threads
            vector = self._vector(self.nest.written[name].shape[self._split_dims[name]], threads)
            slot = al.linear([(al.quotient(at, vector * threads), vector), (al.modulo(at, vector), 1)])
            condition = al.both(condition, al.compare("eq", al.modulo(al.quotient(at, vector), threads), self.member))
        target = self.element(update.target, place, slot)
        if not spread and target.buffer.space is not Space.REGISTERS:
            is_owner = al.compare("eq", self.member, 0)
        value = al.cast(value, target.dtype)
        value = combine(update.reducer, target, value) if update.reducer else value
        return PlacedUpdate(loops, sweeps, Write(target, value, condition), fault, is_owner)

    def _nesting(self, spans: Sequence[_Span], most: int, may_move: bool = True) -> Nesting:
        counters = [counter for span in spans for counter in span.counters if counter.extent > 1]
        is_valid = al.both(*(span.is_valid for span in spans))
        vectors = (span.counters[-1] for span in (spans[-1:] if self.builder.simd else spans))
        moving = [each for each in vectors if each.extent > 1 and may_move][-1:]
        is_small = al.points(counters) <= (min(most, _MAX_CPU_UNROLLED) if self.builder.simd else most)
        return Nesting(tuple(x for x in counters if x not in moving), is_small and may_move, tuple(moving), is_valid)

    def _sweeps(
        self, sweep: Sweep, update: Update, outer: Mapping[Var, _Span], points: int, depth: int
    ) -> list[PlacedSweep]:
        is_spread, last, placed = sweep.axes[-1] in self.spread[update], sweep.axes[-1], []
        for first, count in [(0, 0)] if is_spread else self._cuts(sweep, points):
            own = {axis: self._span(axis, f"term{depth}{at}_", False) for at, axis in enumerate(sweep.axes[:-1])}
            own[last] = self._span(last, f"term{depth}_", is_spread, first, count)
            spans = {**outer, **own}
            loops = self._nesting(list(own.values()), _MAX_UNROLLED_TERMS // points, may_move=not sweep.inner)
            within = points * al.points(loops.outer)
            inner = tuple(x for each in sweep.inner for x in self._sweeps(each, update, spans, within, depth + 1))
            *terms, fault = self.with_loads(sweep.values, spans)
            reductions = tuple(replace(each, term=term) for each, term in zip(sweep.reductions, terms, strict=True))
            placed.append(PlacedSweep(loops, inner, reductions, fault, is_spread))
        return placed

    def _cuts(self, sweep: Sweep, points: int) -> list[tuple[int, int]]:
        """An operand that is too large to hold in registers is held there in part."""
        axis, elements = sweep.axes[-1], (x for x in al.nodes_of(*sweep.values) if isinstance(x, Element))
        moving = {*self.nest.steps, *self.nest.rows}
        is_fixed = any(
            x.tensor in self.nest.layouts and axis in x.operands and moving.isdisjoint(al.variables(x.operands))
            for x in elements
        )
        held = self.shape.held * self.shape.width // points // 16 * 16
        if not is_fixed or al.length(axis).lo != terms_in(sweep) or not 0 < held < axis.extent:
            return [(0, 0)]
        return [(0, held), (held, axis.extent - held)]
