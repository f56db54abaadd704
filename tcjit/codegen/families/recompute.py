"""The recomputing family: a reduction over a temporary that is too large to store, one tile of it at a time.

In `dx(n, d) +=! g(n, m) * c(m, d)`, where `g` is itself a reduction, a plain tiled kernel computes `g(n, m)` again
in every thread that has another `d`. Here the whole block computes each step's tile of `g` once, under a tiling of
its own, and leaves it in shared memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from tcjit.codegen.cost.gpu import estimate_us
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.families.tiled.lowering import TiledLowering, lower_all_in_block
from tcjit.codegen.families.tiled.seeds.access_pattern import AccessPattern
from tcjit.codegen.families.tiled.seeds.draft import Draft
from tcjit.codegen.families.tiled.seeds.gpu import seeds_for, with_splits
from tcjit.codegen.families.tiled.tiling import AxisTile, Tiling, knobs_of
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Buffer, Expr, Load, Space, Var
from tcjit.codegen.ir.stage import Stage, Sweep, Write, label, stored_type
from tcjit.codegen.ir.statements import Assign, Barrier, Comment, KernelBuilder
from tcjit.codegen.schedule import Knob, Schedule
from tcjit.errors import ScheduleError
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk
from tcjit.support.integers import next_power_of_two

_THREADS = 256
_UNROLLED_TERMS = 8
_MAX_USES = 256  # of one element, in one block

_INNER = "inner"  # the key of the knobs that tile the temporary
_MIN_USES = 8
_MAX_VALUES = 4
_MAX_AXES = 7  # both tilings' loops nest, and Python allows only 20
_WIDEST_TILE = 256


@dataclass(frozen=True)
class _Producer:
    """One tile of the temporary. `origins` and `buffers` go with the axes and the values of the `Cut`."""

    stage: Stage
    origins: tuple[Var, ...]
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Cut:
    """A stage that reads its nested reductions, and what follows from them alone, as if they were stored."""

    consumer: Stage
    axes: tuple[Var, ...]  # of the temporary; the first is contiguous
    values: Mapping[Load, Expr]
    inner: tuple[Sweep, ...]

    def producer(self, tiles: Sequence[AxisTile]) -> _Producer:
        origins, counters, point = [], [], dict[Var, Expr]()
        for at, (axis, tile) in enumerate(zip(self.axes, tiles, strict=True)):
            origin, name = tile.origin(al.counter("tile", tile.count)), label(axis.name)
            origins.append(Var(INDEX, (), 0, origin.hi, origin.multiple, f"{name}_start@inner{at}"))
            counters.append(al.counter(f"{name}@inner{at}", tile.span))
            point[axis] = al.add(origins[-1], al.confine(counters[-1], tile.reach))  # a dynamic axis may be shorter
        buffers = tuple(replace(load.buffer, size=al.points(counters)) for load in self.values)
        offset = al.point_number(counters)
        writes = (Write(al.load(to, offset), value) for to, value in zip(buffers, self.values.values(), strict=True))
        root = Sweep(tuple(counters[::-1]), self.inner, writes=tuple(writes))
        return _Producer(Stage(_INNER, (), root.map(lambda expr: al.substitute(expr, point))), tuple(origins), buffers)


def cut(stage: Stage) -> Cut | None:
    """None unless the stage's one reduction uses each result of those inside it many times."""
    root = stage.root
    if len(root.inner) != 1 or not (sweep := root.inner[0]).inner or len(stage.axes) > _MAX_AXES:
        return None
    nested = [each for inner in sweep.inner for each in inner.nest()]
    used = al.variables(value for each in nested for value in each.values)
    axes = tuple(axis for axis in (*root.axes[::-1], *sweep.axes[::-1]) if axis in used)
    others = {*root.axes, *sweep.axes} - used
    if al.points(others) < _MIN_USES:
        return None
    results = {each.result for inner in sweep.inner for each in inner.reductions}
    offset, values = al.point_number(axes), dict[Load, Expr]()
    table: dict[Expr, Expr] = {}
    for at, value in enumerate(_largest_parts(sweep.values, results, others)):
        load = al.load(Buffer(f"recomputed@{at}", stored_type(value.dtype), Space.SHARED, al.points(axes)), offset)
        values[load], table[value] = al.cast(value, load.dtype), al.cast(load, value.dtype)
    reading = replace(sweep, inner=()).map(lambda expr: al.substitute(expr, table))
    is_gathered = not values.keys().isdisjoint(walk(load.offset for load in reading.loads))
    if is_gathered or not 0 < len(values) <= _MAX_VALUES:
        return None
    consumer = Stage(f"{stage.name}.recompute", stage.comments, replace(root, inner=(reading,)))
    return Cut(consumer, axes, values, sweep.inner)


def _largest_parts(roots: Sequence[Expr], results: set[Var], others: set[Var]) -> list[Expr]:
    """Those that depend on `results` but not on `others`. Index arithmetic is left, since it would lose its bounds."""
    nested, varying = set[Expr](results), set[Expr](others)
    for node in walk(roots):
        for found in (nested, varying):
            if not found.isdisjoint(node.operands):
                found.add(node)
    parts = {node for node in nested - varying if node.dtype is not INDEX or node in results}
    return [node for node in walk(roots, lambda node: () if node in parts else node.operands) if node in parts]


class RecomputingFamily(TiledFamily):
    def __init__(self, found: Cut, device: DeviceModel) -> None:
        super().__init__(found.consumer, device)
        self.cut = found
        self._producers: dict[tuple[AxisTile, ...], _Producer] = {}

    @cached_property
    def _inner_knobs(self) -> list[Knob]:
        widest = self.cut.producer([AxisTile(al.length(axis), 1, 1, _WIDEST_TILE) for axis in self.cut.axes])
        return knobs_of(widest.stage, self.device, in_one_block=True)

    @cached_property
    def knobs(self) -> list[Knob]:
        return [*knobs_of(self.stage, self.device), *(knob.within(_INNER, False) for knob in self._inner_knobs)]

    def _producer(self, tiling: Tiling) -> _Producer:
        tiles = tuple(AxisTile(al.length(axis), 1, 1, tiling.tiles[axis].span) for axis in self.cut.axes)
        return self._producers.get(tiles) or self._producers.setdefault(tiles, self.cut.producer(tiles))

    def seeds(self) -> Sequence[Schedule]:
        return self._seeds

    @cached_property
    def _seeds(self) -> list[Schedule]:
        found: list[Schedule] = []
        for draft in wide_drafts(self.stage, self.cut.axes, self.device):
            tiling = Tiling(self.stage, draft.schedule)
            options = seeds_for(self._producer(tiling).stage, self.device, tiling.threads)
            best = self._best_inner(draft.schedule, list(dict.fromkeys(each.within(_INNER) for each in options)))
            found += [schedule | best for schedule in with_splits(draft, self.device)]
        return list(dict.fromkeys(map(self.repair, [*found, Schedule()])))

    def _best_inner(self, outer: Schedule, options: Sequence[Schedule]) -> Schedule:
        """A staged one, if any is legal: with shared tiles beside them, direct reads miss the L1 cache."""
        staged = [each for each in options if any(axis for path, axis in each.items() if path[1] == "shared")]
        for group in (staged, [each for each in options if each not in staged]):
            estimates = {each: self._estimate_us(self.repair(outer | each)) for each in group}
            if min(estimates.values(), default=inf) < inf:
                return min(estimates, key=estimates.__getitem__)
        return options[0]

    def _estimate_us(self, schedule: Schedule) -> float:
        try:
            return estimate_us(self.lower(schedule), self.device)
        except ScheduleError:
            return inf

    def repair(self, schedule: Schedule) -> Schedule:
        known = schedule.only(self.knobs)
        tiling = Tiling(self.stage, known)
        inner = Tiling(self._producer(tiling).stage, known.under(_INNER)).to_schedule(self._inner_knobs)
        return tiling.to_schedule([knob for knob in self.knobs if knob.path[0] != _INNER]) | inner.within(_INNER)

    def _lowering(self, builder: KernelBuilder, tiling: Tiling, thread: Expr, schedule: Schedule) -> TiledLowering:
        producer = self._producer(tiling)
        inner = Tiling(producer.stage, schedule.under(_INNER))
        inner.check(self.device)
        if inner.threads > tiling.threads:
            raise ScheduleError(f"its '{_INNER}' tiles take {inner.threads} threads, and a block has {tiling.threads}")
        return _RecomputingLowering(builder, tiling, thread, self.cut, producer, inner)


class _RecomputingLowering(TiledLowering):
    def __init__(
        self, builder: KernelBuilder, tiling: Tiling, thread: Expr, found: Cut, producer: _Producer, inner: Tiling
    ) -> None:
        super().__init__(builder, tiling, thread)
        self.producer, self.inner = producer, inner
        self.tile_axes = [self.axes[axis] for axis in found.axes]
        offset = al.flatten([axis.local for axis in self.tile_axes], [axis.tile.span for axis in self.tile_axes])
        for load, buffer in zip(found.values, producer.buffers, strict=True):
            self.results[load] = al.load(builder.declare_shared(buffer), offset)

    def _meets_inside(self, sweep: Sweep) -> bool:
        return True

    def _nested(self, sweep: Sweep, scope: Sequence[Var], follows_barrier: bool) -> None:
        builder = self.builder
        builder.emit(*[Barrier()] * (not follows_barrier), Comment("Compute this step's tile of the temporary."))
        builder.emit(*self._origin_assignments())
        lower_all_in_block(builder, self.inner, self.thread)
        builder.emit(Barrier(), Comment("Add up its share."))

    def _origin_assignments(self) -> Iterator[Assign]:
        for origin, axis in zip(self.producer.origins, self.tile_axes, strict=True):
            if not origin.is_fixed:
                yield Assign(origin, self.origins[axis.origin])


def wide_drafts(stage: Stage, own: Sequence[Var], device: DeviceModel) -> Iterator[Draft]:
    """`own` are the axes of the temporary. The others only use it again."""
    s = AccessPattern(stage)
    rows, columns = ([axis for axis in s.outer if (axis in own) is wanted] for wanted in (True, False))
    for draft in _for_gpu(stage, s, rows, columns) if device.is_gpu else _for_cpu(stage, s, rows, columns, device):
        draft.settings[("unroll",)] = False
        yield draft


def _for_gpu(stage: Stage, s: AccessPattern, rows: list[Var], columns: list[Var]) -> Iterator[Draft]:
    span = min(next_power_of_two(al.points(columns)), _MAX_USES)
    across = 8 if span > 64 else 4
    for down, depth in [(8, 64), (4, 64), (2, 32)]:
        draft, spare = Draft(stage, next(iter(columns + rows), None)), _THREADS
        for side, most_threads, registers in [(columns, max(span // across, 1), across), (rows, _THREADS, down)]:
            registers *= draft.fill("width", side[:1], min(registers, 4))
            threads = min(most_threads, spare)
            spare = spare // threads * draft.fill("threads", side, threads, whole_warps=True)
            draft.fill("repeat", side, max(registers // 4, 1))
        draft.fill("threads", s.reduced, spare, whole_warps=True)
        draft.fill("width", s.reduced[:1], _UNROLLED_TERMS)
        draft.fill("repeat", s.reduced, depth // spare // _UNROLLED_TERMS)
        draft.settings[("resident_blocks",)] = 2 if down * across <= 16 else 0
        for read in s.reads:
            if columns and read.axes & set(s.reduced) and columns[0] in read.axes and read.axes.isdisjoint(rows):
                draft.share(read.load, columns[0])
        yield draft


def _for_cpu(
    stage: Stage, s: AccessPattern, rows: list[Var], columns: list[Var], device: DeviceModel
) -> Iterator[Draft]:
    full = device.vector_bytes // max(s.write.load.dtype.itemsize, 4)
    room = device.vector_registers * 3 // 4
    shapes = [(columns, rows, vectors) for vectors in (4, 8, 16)] + [(rows, columns, 1), (rows, columns, 2)]
    for along, across, vectors in shapes:
        draft = Draft(stage, along[0] if along else None)
        spare = draft.fill("width", along[:1], vectors * full) // full
        draft.fill("width", across, max(room * max(spare, 1) // vectors, 4))
        draft.fill("repeat", s.reduced, 128)
        yield draft
