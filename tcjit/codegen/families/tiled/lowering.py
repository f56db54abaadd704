"""One block of a tiled stage, as loop IR.

Tails need no masked loads. The last tile of an axis is moved back until it ends at the edge, and so is a run
that would stick out of a short axis, so every thread works on valid points. Only the points that a tile repeats
are masked: out of its stores, and out of its reductions. Where runs do not divide an axis that is contiguous in shared
memory, threads take interleaved points instead, which the copy puts side by side: reads from shared memory stay wide,
and accesses to global memory coalesce.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from tcjit.codegen.families.split_reduction import part_of
from tcjit.codegen.families.tiled import register_tiles
from tcjit.codegen.families.tiled.accumulators import Accumulator
from tcjit.codegen.families.tiled.block_reduce import ThreadGroup, block_reduce
from tcjit.codegen.families.tiled.cpu_panels import Panel
from tcjit.codegen.families.tiled.shared_tiles import SharedLayout, SharedTile
from tcjit.codegen.families.tiled.slow_values import with_slow_values_named
from tcjit.codegen.families.tiled.tiling import AxisTile, Tiling, staging_axes
from tcjit.codegen.families.tiled.windows import Spread, Steps, gathered_positions, steps_in, with_tests_named
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Expr, Load, Space, Var
from tcjit.codegen.ir.footprint import Footprint, footprint, packed_footprint, unconfined
from tcjit.codegen.ir.guards import unguarded
from tcjit.codegen.ir.intervals import Window, window_of
from tcjit.codegen.ir.pairs import combine
from tcjit.codegen.ir.stage import NO_FAULT, Reduction, Sweep, Write, label
from tcjit.codegen.ir.statements import Barrier, Comment, If, KernelBuilder, Store, only_if
from tcjit.codegen.ir.summation import BLOCK_TERMS, loop_in_blocks


@dataclass(frozen=True)
class _Axis:
    """The variables that place a thread's points along one axis."""

    name: str
    tile: AxisTile
    coordinate: Expr  # of this thread
    run: Var
    lane: Var
    origin: Var  # stands for the first point of the current tile
    inside: Var  # stands for a point's distance from that
    interleaved: bool  # a run is every `threads`-th point, and its points are neighbours only in shared memory

    @property
    def counters(self) -> list[Var]:
        return [var for var in (self.run, self.lane) if var.extent > 1]

    @property
    def run_start(self) -> Expr:
        return al.linear([(self.run, self.tile.threads * self.tile.width), (self.coordinate, self.tile.width)])

    @property
    def padding(self) -> int:
        """Points past the end of a short axis, which exist only in shared memory."""
        return self.interleaved * (self.tile.threads * self.tile.repeat * self.tile.width - self.tile.span)

    @property
    def in_shared(self) -> Expr:
        if self.interleaved:
            return al.flatten([self.coordinate, self.lane, self.run], [self.tile.threads, self.tile.width])
        return al.add(al.minimum(self.run_start, al.sub(self.tile.reach, self.tile.width)), self.lane)

    @property
    def local(self) -> Expr:
        return al.minimum(self.in_shared, al.sub(self.tile.reach, 1)) if self.interleaved else self.in_shared

    def is_new(self, index: Expr | None) -> Expr:
        """Whether no other thread has this point, nor, given the index of this tile, the tile before."""
        own = al.compare("ge", self.local, self.in_shared if self.interleaved else self.run_start)
        if index is None or not self.tile.is_uneven:
            return own
        is_in_runs = not self.interleaved and self.tile.length.multiple % self.tile.width == 0  # one test serves a run
        point = al.sub(self.local, self.lane) if is_in_runs else self.local
        return al.both(own, al.compare("ge", point, self.tile.repeated(index)))


def launched_block(tiling: Tiling) -> Var:
    limit = tiling.block_limit
    return al.counter("block@launch", al.minimum(tiling.blocks, limit) if limit else tiling.blocks)


@contextmanager
def each_own_tile(builder: KernelBuilder, tiling: Tiling) -> Iterator[Expr]:
    """A block has one tile, unless the grid is limited."""
    block = al.add(launched_block(tiling))
    if not tiling.block_limit:
        yield block
        return
    tile, share = builder.counter("tile", tiling.blocks), al.ceil_quotient(tiling.blocks, tiling.block_limit)
    with builder.loop(tile, unrolled=False, start=al.op("mul", block, share), trips=share):
        yield al.add(tile)


Lowering = Callable[[KernelBuilder, Tiling, Expr], "TiledLowering"]


def lower_in_block(
    builder: KernelBuilder, tiling: Tiling, tile: Expr, thread: Expr, lowering: Lowering | None = None
) -> None:
    """One tile, by as many of a block's threads as the tiling has."""
    with builder.capture() as body:
        member = builder.let("member", al.add(al.minimum(thread, tiling.threads - 1)))
        (lowering or partial(TiledLowering, may_shift=True))(builder, tiling, member).lower(tile)
    builder.emit(*only_if(al.compare("lt", thread, tiling.threads), body))


def lower_all_in_block(builder: KernelBuilder, tiling: Tiling, thread: Expr, lowering: Lowering | None = None) -> None:
    """Every tile, one after another."""
    tile = builder.counter("tile", tiling.blocks)
    with builder.loop(tile, unrolled=False):
        lower_in_block(builder, tiling, al.add(tile), thread, lowering)


class TiledLowering:
    """With `may_shift`, nothing else relies on where a reduction's tiles lie."""

    def __init__(self, builder: KernelBuilder, tiling: Tiling, thread: Expr, may_shift: bool = False) -> None:
        self.builder, self.tiling, self.thread, self.may_shift = builder, tiling, thread, may_shift
        self.order, self.parts = tiling.thread_order, tiling.split
        coordinates = al.unflatten(thread, [tiling.tiles[axis].threads for axis in self.order])
        self.axes = {axis: self._axis(axis, at) for axis, at in zip(self.order, coordinates, strict=True)}
        self.origins: dict[Var, Expr] = {}
        self.results: dict[Expr, Expr] = {}
        self.panels: dict[Load, Panel] = {}
        self.gathers: dict[Expr, Expr] = {}  # for a subscript that is read from data, where it is of use
        self.steps_taken: dict[Sweep, Expr] = {}

    def _axis(self, axis: Var, coordinate: Expr) -> _Axis:
        builder, tile, name = self.builder, self.tiling.tiles[axis], label(axis.name)
        origin = tile.origin(al.counter("tile", tile.count))
        return _Axis(
            name,
            tile,
            builder.let(f"{name}_thread", coordinate),
            builder.counter(f"{name}_run", tile.repeat),
            builder.counter(f"{name}_lane", tile.width),
            Var(axis.dtype, (), 0, origin.hi, origin.multiple, builder.unique(f"{name}_origin")),
            builder.counter(f"{name}_inside", tile.span),
            self.tiling.interleaves(axis),
        )

    def lower(self, block: Expr, partials: Sweep | None = None) -> None:
        """With a split reduction, `partials` has the writes that take the place of the stage's own."""
        root, tiling = self.tiling.stage.root, self.tiling
        others = tiling.grid_axes
        groups = al.ceil_quotient(tiling.sharing_tiles, tiling.tiles_per_block)
        count = al.product(self.axes[axis].tile.count for axis in others)
        group, tile, part = al.unflatten(block, [groups, count, tiling.split])
        indices = self._enter_tile(others, tile)
        part = self.builder.let("part", part)
        for load, sweep in tiling.packed.items():
            self._pack(load, sweep, part if partials and sweep is root.inner[0] else None)
        if partials:
            root = replace(partials.map(lambda at: al.substitute(at, {part_of(tiling.split): part})), inner=root.inner)
        with self._sharing_tiles(group) as number, ExitStack() as loops:
            indices |= self._enter_tile(tiling.sharing, number)
            for window in tiling.looped:
                step = self.builder.counter("step", tiling.tiles[window.axis].count)
                own = self._steps_in(window, root, root.axes, al.const(1), part if window is tiling.looped[0] else None)
                loops.enter_context(self.builder.ragged_loop(step, own.first, own.stop, own.typical))
                indices |= self._enter_tile([window.axis], al.add(step))
            for sweep in root.inner:
                self._reduce(sweep, root.axes, part if partials else None)
            self._write(root, indices)

    @contextmanager
    def _sharing_tiles(self, group: Expr) -> Iterator[Expr]:
        if (count := self.tiling.tiles_per_block) == 1:
            yield group
            return
        number = self.builder.counter("tile", self.tiling.sharing_tiles)
        with self.builder.loop(number, unrolled=False, start=al.scale(group, count), trips=count):
            yield al.add(number)

    def _steps(self, sweep: Sweep, part: Expr | None) -> tuple[Var, Expr, Expr]:
        """A counter of a reduction's steps, the first that this block takes, and how many it takes at most."""
        step = self.builder.counter("step", self.tiling.steps(sweep))
        trips = al.length(step) if part is None else al.ceil_quotient(al.length(step), self.parts)
        return step, al.ZERO if part is None else al.op("mul", part, trips), trips

    def _window(self, sweep: Sweep) -> Window | None:
        window = window_of(sweep)
        if not window or self.tiling.steps(sweep).hi < 2:
            return None
        # What a subclass puts in the place of a load is only there once a step has begun.
        return window if self.results.keys().isdisjoint(al.nodes_of(*window.parts)) else None

    def _steps_in(self, window: Window, sweep: Sweep, outer: Sequence[Var], per_tile: Expr, part: Expr | None) -> Steps:
        """Each thread finds its own, unless the block meets inside the loop."""
        tiling, spreads, meets = self.tiling, {}, self._meets_inside(sweep)
        for axis in (each for each in outer if each in al.variables(window.parts)):
            own, origin = self.axes[axis], self.origins[self.axes[axis].origin]
            last = al.add(origin, al.sub(own.tile.reach, 1))
            if meets:
                spreads[axis] = Spread(al.minimum(al.add(origin, own.inside), last), (own.inside,), origin, last, False)
            else:
                point = al.add(origin, own.local)
                ends = (al.substitute(point, {x: al.const(x.hi * end) for x in own.counters}) for end in (0, 1))
                first, last = ends if own.tile.repeat == 1 or own.tile.width == 1 else (origin, last)
                spreads[axis] = Spread(point, tuple(own.counters), first, last, True)
        share = None if part is None or self.parts == 1 else (part, self.parts)
        is_alone = sweep is not tiling.stage.root and len(sweep.axes) == 1
        may_shift = self.may_shift and is_alone and not meets and not self.builder.simd
        return steps_in(self.builder, window, tiling.tiles[window.axis], spreads, per_tile, share, may_shift)

    def _meets_inside(self, sweep: Sweep) -> bool:
        """Whether a step has a barrier or a shuffle."""
        nested = [axis for inner in sweep.inner for each in inner.nest() for axis in each.axes]
        stages = any(load in self.tiling.shared for each in sweep.nest() for load in each.loads)
        return stages or any(self.tiling.tiles[axis].threads > 1 for axis in nested)

    def _pack(self, load: Load, sweep: Sweep, part: Expr | None) -> None:
        builder, (step, first, trips) = self.builder, self._steps(sweep, part)
        used = sorted(staging_axes(self.tiling.stage, load), key=lambda axis: axis is self.tiling.lanes)[::-1]
        tiles = {axis: self.axes[axis].tile for axis in used}
        builder.emit(Comment(f"Pack what the block's tiles read of {label(load.buffer.name)}."))
        self.panels[load] = panel = Panel.declare(builder, load, tiles, trips.hi)
        piece = builder.counter("piece", panel.pieces)
        with builder.loop(piece, unrolled=False), builder.loop(step, False, first, None if part is None else trips):
            self._enter_tile(sweep.axes, al.add(step))
            panel.fill(
                builder, al.sub(step, first), piece, {axis: self.origins[self.axes[axis].origin] for axis in used}
            )

    def _tile_indices(self, axes: Sequence[Var], number: Expr) -> dict[Var, Expr]:
        return dict(
            zip(axes[::-1], al.unflatten(number, [self.axes[axis].tile.count for axis in axes[::-1]]), strict=True)
        )

    def _tile_origins(self, indices: Mapping[Var, Expr], suffix: str) -> dict[Var, Expr]:
        axes = [(self.axes[axis], index) for axis, index in reversed(list(indices.items()))]
        return {axis.origin: self.builder.let(axis.name + suffix, axis.tile.origin(index)) for axis, index in axes}

    def _enter_tile(self, axes: Sequence[Var], number: Expr) -> dict[Var, Expr]:
        indices = self._tile_indices(axes, number)
        for axis, index in indices.items():
            if self.axes[axis].tile.is_uneven:
                indices[axis] = self.builder.let(f"{self.axes[axis].name}_tile", index)
        self.origins |= self._tile_origins(indices, "_origin")
        return indices

    def _enter_shifted_tile(self, axis: Var, step: Var, shift: Expr) -> Expr:
        """Gives the mask of the points that the tile before did not have."""
        own = self.axes[axis]
        wanted = self.builder.let(f"{own.name}_start", al.linear([(step, own.tile.span), (shift, 1)]))
        last = al.maximum(al.sub(own.tile.length, own.tile.span), 0)
        self.origins[own.origin] = origin = self.builder.let(f"{own.name}_origin", al.minimum(wanted, last))
        return al.both(own.is_new(None), al.compare("ge", own.local, al.sub(wanted, origin)))

    def _counters(self, axes: Sequence[Var]) -> list[Var]:
        """The register loops of some axes, outermost first."""
        ordered = sorted(axes, key=lambda axis: axis is self.tiling.lanes)
        return [var for axis in ordered for var in self.axes[axis].counters]

    def _for_thread(
        self, values: Sequence[Expr], scope: Sequence[Var], tiles: Mapping[Expr, SharedTile], slot: Expr = al.ZERO
    ) -> list[Expr]:
        """The values at the point that this thread's register loops are at."""
        points = {self.axes[axis].inside: self.axes[axis].in_shared for axis in scope}
        table: dict[Expr, Expr] = {load: tile.read(points, slot) for load, tile in tiles.items()}
        for load, panel in self.panels.items():
            if set(panel.tiles) <= set(scope):
                inside = {axis: self.axes[axis].local for axis in panel.tiles}
                table[load] = panel.at(self.steps_taken[self.tiling.packed[load]], inside)
        table.update(self.results.items())
        for axis in scope:
            table[axis] = al.add(self.origins[self.axes[axis].origin], self.axes[axis].local)

        def sparing(old: Expr, node: Expr) -> Expr:
            """Past the end of its window, a gather reads what is in the cache."""
            if old in self.gathers:
                return al.select(al.substitute(self.gathers[old], {x: table[x] for x in scope}), node, al.ZERO)
            return table.get(old, node)

        return al.rewrite(values, sparing if self.gathers else table.get)

    def _shared_tiles(self, sweep: Sweep, scope: Sequence[Var], slots: int) -> dict[Expr, SharedTile]:
        tiles: dict[Expr, SharedTile] = {}
        for load in sweep.loads:
            if load in self.tiling.shared:
                contiguous = self.axes[self.tiling.shared[load]]
                box = self._box(self._within_short_axes(load, scope), scope, join_rows=False)
                padding = {self.axes[axis].inside: self.axes[axis].padding for axis in scope}
                layout = SharedLayout(box, padding, contiguous.inside, contiguous.tile, contiguous.interleaved)
                tiles[load] = SharedTile(self.builder, layout, self.thread, self.tiling.threads, slots)
        return tiles

    def _within_short_axes(self, load: Load, scope: Sequence[Var]) -> Load:
        """A tile in shared memory has a fixed size, which a dynamic axis may not fill."""
        tiles = {axis: self.axes[axis].tile for axis in scope}
        short = {axis: al.confine(axis, tile.length) for axis, tile in tiles.items() if tile.length.lo < tile.span}
        return al.load(load.buffer, al.substitute(load.offset, short))

    def _box(self, access: Load, scope: Sequence[Var], join_rows: bool) -> Footprint:
        """What the block touches in the current tile of every axis."""
        points = {axis: al.add(self.axes[axis].origin, self.axes[axis].inside) for axis in scope}
        moved = al.load(access.buffer, al.substitute(access.offset, points))
        moving = [self.axes[axis].inside for axis in scope]
        is_packed = join_rows and not self.builder.simd
        return packed_footprint(moved, moving) if is_packed else footprint(moved, moving, join_rows)

    def _count_reads(self, accesses: Sequence[Load], scope: Sequence[Var], steps: int) -> None:
        # Reads that differ only by a constant, as a stencil's do, find each other's data in the cache.
        offsets = {each: unconfined(each.offset) for each in accesses}
        distinct = {(each.buffer, al.sub(at, al.terms_of(at)[1])): each for each, at in offsets.items()}
        for access in distinct.values():
            if access.buffer.space is Space.GLOBAL:
                box = self._box(access, scope, join_rows=True)
                self.builder.traffic.read(self.tiling.stage.name, box, steps * self.builder.repeats)

    def _copy(self, tiles: Mapping[Expr, SharedTile]) -> None:
        with self.builder.capture() as copy:
            for tile in tiles.values():
                tile.fetch(self.origins)
            for tile in tiles.values():
                tile.stash(al.ZERO)
        self.builder.emit(*copy, *[Barrier()] * bool(tiles))

    def _prefetch(self, sweep: Sweep, tiles: Mapping[Expr, SharedTile], step: Expr, suffix: str) -> None:
        origins = self.origins | self._tile_origins(self._tile_indices(sweep.axes, step), suffix)
        for tile in tiles.values():
            tile.fetch(origins, is_early=True)

    def _leads(self, sweeps: Sequence[Sweep]) -> Expr:
        """Whether this thread ends up with the totals of these sweeps."""
        axes = [axis for sweep in sweeps for inner in sweep.nest() for axis in inner.axes]
        return al.both(*(al.compare("eq", self.axes[axis].coordinate, 0) for axis in axes))

    def _write(self, root: Sweep, indices: Mapping[Var, Expr]) -> None:
        builder, scope = self.builder, root.axes
        self._count_reads(root.loads, scope, 1)
        for write in root.writes:
            if write.target.buffer.space is Space.GLOBAL:
                builder.traffic.write(self._box(write.target, scope, join_rows=True), builder.repeats)
        tiles = self._shared_tiles(root, scope, slots=1)
        self._copy(tiles)
        counters = self._counters(scope)
        with builder.when(self._leads(root.inner)):
            parts = [expr for write in root.writes for expr in (write.value, write.target.offset, write.condition)]
            parts = self._for_thread([*parts, root.fault], scope, tiles)
            *parts, fault = register_tiles.load_fragments(builder, parts, counters, root.updated)
            is_masked = bool(counters) and any(self.axes[x].is_new(indices[x]) is not al.TRUE for x in scope)
            parts = with_slow_values_named(builder, parts, counters, is_masked)
            for at, write in enumerate(root.writes):
                value, offset, condition = parts[3 * at : 3 * at + 3]
                target = al.load(write.target.buffer, offset)
                self._store(replace(write, target=target, value=value, condition=condition), indices)
            # A repeated point may have read what its owner has already updated.
            is_new = [self.axes[axis].is_new(indices[axis]) for axis in scope if root.updated]
            self._note_fault(fault, al.both(*is_new), scope, counters)
        if tiles and builder.repeats > 1:
            builder.emit(Barrier())

    def _store(self, write: Write, indices: Mapping[Var, Expr]) -> None:
        root = self.tiling.stage.root

        def store(is_new: Expr) -> None:
            masked = replace(write, condition=al.both(is_new, write.condition))
            register_tiles.store(self.builder, masked, self._counters(root.axes))

        if not self.builder.simd:
            store(al.both(*(self.axes[axis].is_new(indices[axis]) for axis in root.axes)))
        elif root.updated:
            self._each_point_once(root, indices, store)
        else:  # repeated points get the same values again, and a mask would stop the stores from vectorising
            store(al.TRUE)

    def _note_fault(self, fault: Expr, has_totals: Expr, scope: Sequence[Var], counters: Sequence[Var]) -> None:
        """Only real points can be at fault: not padding, and not threads that are left with partial results."""
        if fault is not NO_FAULT:
            real = (self.axes[axis].is_new(None) for axis in scope if self.axes[axis].interleaved)
            fault = al.select(al.both(has_totals, *real), fault, NO_FAULT)
            used = al.variables([fault])
            with self.builder.loops(var for var in counters if var in used):
                self.builder.note_fault(fault)

    def _reduce(self, sweep: Sweep, outer: Sequence[Var], part: Expr | None = None) -> None:
        builder, tiling, scope = self.builder, self.tiling, (*outer, *sweep.axes)
        builder.emit(Comment(f"Reduce over {', '.join(self.axes[axis].name for axis in sweep.axes)}."))
        # SIMD needs a partial result for each lane.
        lanes = self.axes[tiling.lanes].lane if builder.simd and tiling.lanes in sweep.axes else None
        lanes = None if self._takes_terms_singly(sweep) else lanes
        accumulators = [self._accumulator(each, sweep, outer, lanes) for each in sweep.reductions]
        outer_gathers = dict(self.gathers)

        step, first, trips = self._steps(sweep, part)
        steps, self.steps_taken[sweep] = al.length(step), al.sub(step, first)
        ragged = None
        if window := self._window(sweep):
            per_tile = al.product(tiling.tiles[axis].count for axis in sweep.axes[1:])
            ragged = self._steps_in(window, sweep, outer, per_tile, part)
            first = ragged.first
            if ragged.end:
                self.gathers |= dict.fromkeys(gathered_positions(sweep), al.compare("lt", window.axis, ragged.end))
        self._count_reads(sweep.loads, scope, ragged.typical if ragged else trips.hi)
        overlapped = tiling.double_buffer and trips.hi > 1 and any(load in tiling.shared for load in sweep.loads)
        tiles = self._shared_tiles(sweep, scope, slots=1 + overlapped)
        if overlapped:
            self._prefetch(sweep, tiles, al.minimum(first, al.sub(steps, 1)), "_first")
        with self._each_step(sweep, step, ragged or first, trips, accumulators, lanes.extent if lanes else 1):
            if ragged and ragged.shift is not al.ZERO:
                indices, is_new = {}, self._enter_shifted_tile(sweep.axes[0], step, ragged.shift)
            else:
                indices, is_new = self._enter_tile(sweep.axes, al.add(step)), None
            slot = builder.let("slot", al.modulo(step, 2)) if overlapped else al.ZERO
            if overlapped:
                # Loading before the barrier keeps the compiler from putting the loads off until they are needed.
                for tile in tiles.values():
                    tile.stash(slot)
                following = builder.let("next_step", al.minimum(al.add(step, 1), al.sub(steps, 1)))
                self._prefetch(sweep, tiles, following, "_next")
                builder.emit(Barrier())
            else:
                self._copy(tiles)
            self._nested(sweep, scope, follows_barrier=bool(tiles))
            values = self._for_thread(sweep.values, scope, tiles, slot)
            accumulate = partial(self._accumulate, sweep, outer, values, accumulators)
            if is_new:
                accumulate(is_new)
            else:
                self._each_point_once(sweep, indices, accumulate)
            if tiles and not overlapped and builder.repeats > 1:
                builder.emit(Barrier())
        if overlapped and builder.repeats > 1:
            builder.emit(Barrier())

        self.gathers = outer_gathers
        if lanes and lanes.extent > 1:
            accumulators = [each.with_lanes_folded() for each in accumulators]
        stride = prod(self.axes[axis].tile.threads for axis in self.order[: min(map(self.order.index, sweep.axes))])
        group = ThreadGroup(
            self.thread, tiling.threads, stride, prod(self.axes[axis].tile.threads for axis in sweep.axes)
        )
        self._combine(sweep, group, accumulators)
        self.results |= {each.reduction.result: each.current for each in accumulators}

    def _takes_terms_singly(self, sweep: Sweep) -> bool:
        return sweep.is_ordered

    def _combine(self, sweep: Sweep, group: ThreadGroup, accumulators: Sequence[Accumulator]) -> None:
        block_reduce(self.builder, group, [(each.reduction.reducer, each.registers) for each in accumulators])

    def _nested(self, sweep: Sweep, scope: Sequence[Var], follows_barrier: bool) -> None:
        """Adds to `results` what one step of the sweep needs."""
        for inner in sweep.inner:
            self._reduce(inner, scope)

    def _accumulator(self, reduction: Reduction, sweep: Sweep, outer: Sequence[Var], lanes: Var | None) -> Accumulator:
        used = al.variables(
            [reduction.term, *(v for inner in sweep.inner for each in inner.nest() for v in each.values)]
        )
        counters = self._counters([axis for axis in outer if axis in used])
        return Accumulator(self.builder, reduction, [*counters, lanes] if lanes and lanes.extent > 1 else counters)

    @contextmanager
    def _each_step(
        self, sweep: Sweep, step: Var, first: Expr | Steps, trips: Expr, accumulators: Sequence[Accumulator], lanes: int
    ) -> Iterator[None]:
        """The loop of a reduction, in blocks if its sums would drift."""
        tiling, builder = self.tiling, self.builder
        if isinstance(first, Steps):
            plain = builder.ragged_loop(step, first.first, first.stop, first.typical)
        else:
            plain = builder.loop(step, False, first, None if trips is al.length(step) else trips)
        if not tiling.sums_in_blocks(sweep, lanes, is_gpu=not builder.simd):
            with plain:
                yield
            return
        sums, terms = [each for each in accumulators if each.reduction.drifts], tiling.points_per_thread(sweep.axes)
        sharing = (self.thread, tiling.threads) if tiling.shared_totals and sweep in tiling.stage.root.inner else None
        for each in sums:
            each.start_total(trips.hi * terms // lanes, sharing)

        def carry() -> None:
            for each in sums:
                each.carry()

        period = max(BLOCK_TERMS * lanes // terms, 1)
        if isinstance(first, Steps):
            with plain:
                yield
                with builder.when(al.compare("eq", al.modulo(step, period), period - 1)):
                    carry()
        else:
            with loop_in_blocks(builder, step, first, trips, period, carry):
                yield
        for each in sums:
            each.add_total()

    def _each_point_once(self, sweep: Sweep, indices: Mapping[Var, Expr], emit: Callable[[Expr], None]) -> None:
        """`emit` gets a mask. Only the last tile of an axis repeats points, so the others get a simpler one."""
        axes = [(self.axes[axis], indices[axis]) for axis in sweep.axes]
        uneven = [(axis, index) for axis, index in axes if axis.tile.is_uneven]
        with self.builder.capture() as interior:
            emit(al.both(*(axis.is_new(None) for axis, _ in axes)))
        if not uneven:
            self.builder.emit(*interior)
            return
        with self.builder.capture() as edge:
            emit(al.both(*(axis.is_new(at) for axis, at in axes)))
        is_interior = al.both(*(al.compare("lt", index, al.sub(axis.tile.count, 1)) for axis, index in uneven))
        self.builder.emit(If(is_interior, tuple(interior), tuple(edge)))

    def _accumulate(
        self,
        sweep: Sweep,
        outer: Sequence[Var],
        values: Sequence[Expr],
        accumulators: Sequence[Accumulator],
        counts: Expr,
    ) -> None:
        builder = self.builder
        runs = [self.axes[axis].run for axis in sweep.axes]
        lanes = [self.axes[axis].lane for axis in sweep.axes if self.axes[axis].lane.extent > 1]
        # A CPU would add up an unrolled loop as a vector, in another order.
        may_unroll = not (builder.simd and sweep.is_ordered)
        unrolled, moving = may_unroll and (self.tiling.unroll or bool(sweep.inner)), lanes + self._counters(outer)
        is_straight = unrolled and not builder.simd and not self._window(sweep)
        if is_straight and all(map(partial(Accumulator.takes_steps_whole, step=runs + lanes), accumulators, values)):
            with builder.scope():
                *terms, fault = register_tiles.load_fragments(builder, values, runs + moving)
                terms = with_slow_values_named(builder, terms, runs + moving)
                for accumulator, term in zip(accumulators, terms, strict=True):
                    accumulator.take_step(term, counts, runs + lanes)
                self._note_fault(fault, self._leads(sweep.inner), (*outer, *sweep.axes), runs + moving)
            return
        with ExitStack() as inside:
            if is_straight and al.points(runs) > 1 and register_tiles.should_load_first(values, runs + moving):
                inside.enter_context(builder.scope())
                values = register_tiles.load_fragments(builder, values, runs + moving)
            inside.enter_context(builder.loops(runs, unrolled))
            loaded = register_tiles.load_fragments(builder, values, moving)
            *terms, fault = with_tests_named(builder, loaded, moving) if self._window(sweep) else loaded
            terms = with_slow_values_named(builder, terms, moving)
            for accumulator, term in zip(accumulators, terms, strict=True):
                own, reducer = accumulator.current, accumulator.reduction.reducer
                tests: list[Expr] = []
                # A mask around the update is a predicate, and leaves a product free to fuse with its sum.
                if self._window(sweep) and not builder.simd and not sweep.is_ordered:
                    term, tests = unguarded(term, al.const(reducer.identity(term.dtype), term.dtype))
                kept = accumulator.counters[::-1]
                with builder.loops((var for var in lanes if var not in kept), may_unroll), builder.loops(kept):
                    builder.emit(Store(own, al.select(al.both(counts, *tests), combine(reducer, own, term), own)))
                accumulator.carry_within_step(runs, al.points(var for var in lanes if var not in kept))
            self._note_fault(fault, self._leads(sweep.inner), (*outer, *sweep.axes), moving)
