"""A parallel scan. Each thread summarises a few steps, learns its first state from the others, and then takes them.

Where several blocks share a row's steps, a first kernel leaves the summary of each block's part in the workspace.
The order of everything is fixed, so results repeat.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from tcjit.codegen.device import WARP, DeviceModel
from tcjit.codegen.families.loop.composition import Composition, Summary
from tcjit.codegen.families.loop.lowering import LoopLowering
from tcjit.codegen.families.loop.nest import LoopNest, Steps, updates_in
from tcjit.codegen.families.loop.placement import BlockShape
from tcjit.codegen.families.loop.staging import StagedTile, direction
from tcjit.codegen.families.tiled.register_tiles import load_fragments
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Expr, Load, Space, Var
from tcjit.codegen.ir.stage import stored_type
from tcjit.codegen.ir.statements import Barrier, Comment, Declare, DeviceKernel, Prefetch, Store
from tcjit.support.integers import ceil_div

K = TypeVar("K")

_FACTORS_IN_RANGE = 8  # so many of 32 bits cannot overflow 64


@dataclass(frozen=True)
class _Share:
    """One thread's steps in a tile."""

    each_run: Callable[[], AbstractContextManager[Var]]  # loops over its runs, and gives a counter of one's steps
    runs: int = 1
    exists: Expr = al.TRUE

    @staticmethod
    def of_one_run(step: Var, exists: Expr = al.TRUE) -> "_Share":
        return _Share(lambda: nullcontext(step), exists=exists)


class ScanLowering(LoopLowering):
    def __init__(self, nest: LoopNest, shape: BlockShape, device: DeviceModel, composition: Composition) -> None:
        super().__init__(nest, shape, device)
        self.composition = composition
        self.loop = next(each for each in nest.items if isinstance(each, Steps))
        self.states = {name: self.placement.element(each, each.operands) for name, each in composition.states.items()}
        tile, stop = shape.tile, self.loop.repetition.stop
        share = al.scale(al.ceil_quotient(stop, tile * shape.split), tile)
        self.start = self.builder.let("first_step", al.op("mul", self.part, share))
        self.count = stop if shape.split == 1 else al.maximum(al.minimum(al.sub(stop, self.start), share), 0)
        self.count, self.typical = share if stop is al.scale(share, shape.split) else self.count, min(share.hi, stop.hi)

    def summarising_kernel(self) -> DeviceKernel:
        self.builder.emit(Comment("Summarise this block's part of the steps."))
        self.run(self.nest.items[: self.nest.items.index(self.loop)])
        part = self._new("part", self.composition.identity)
        for share in self._tiles(has_results=False):
            with self._in_first_warp(self._running(self._summary(share))) as (_, whole):
                self._set(part, self.composition.composed(self._values(part), whole))
            self._meet_warps()
        with self.builder.when(al.both(self.is_real, al.compare("eq", self.member, 0))):
            self._set(self._stored(self.part), self._values(part))
        return self.finish(f"{self.nest.name}.parts")

    def repeat(self, loop: Steps, start: Expr, stop: Expr, typical: int) -> None:
        builder, carried = self.builder, self._first_states()
        if self.shape.split > 1:
            builder.emit(Comment("Pass over the parts before this one."))
            with self.rolled("earlier", self.part, self.shape.split - 1) as earlier:
                stored = self._values(self._stored(earlier))
                loaded = dict(zip(stored, load_fragments(builder, list(stored.values()), []), strict=True))
                self._set(carried, self.composition.applied(loaded, carried))
        self._set(self.states, carried)
        if self.shape.step_threads == 1:
            super().repeat(loop, self.start, al.add(self.start, self.count), self.typical)
        else:
            self._take_tiles(carried)
        self._let_store(al.const(self.shape.split - 1))

    def _first_states(self) -> dict[str, Load]:
        """Registers for the states at the start of a tile. Only a row's first warp keeps them up to date."""
        started = {each.target.tensor for each in updates_in(self.nest.items[: self.nest.items.index(self.loop)])}
        first = {name: each if name in started else al.ZERO for name, each in self.states.items()}
        return self._new("carried", {name: al.cast(x, self.composition.rings[name].dtype) for name, x in first.items()})

    def _let_store(self, last_part: Expr) -> None:
        """The last thread of all is left with the final states."""
        is_last = al.compare("eq", self.member, self.shape.step_threads - 1), al.compare("eq", self.part, last_part)
        self.may_store = al.both(self.is_real, *is_last)

    def _take_tiles(self, carried: dict[str, Load]) -> None:
        for share in self._tiles():
            self._enter(self._summary(share), carried)
            with self.builder.when(share.exists), share.each_run() as step:
                self.take_steps(self.loop, step)

    def _enter(self, own: Summary, carried: dict[str, Load], first: Callable[[Summary], None] | None = None) -> None:
        """Gives each thread the states before its steps. `first` gets the tile's summary, and may change `carried`."""
        builder, applied, running = self.builder, self.composition.applied, self._running(own)
        before = self._before(running)
        if self._warps == 1:
            starts = self._new("start", carried)
        else:
            size = self._warps * self.shape.groups
            shared = {name: builder.shared("starts", each.dtype, size) for name, each in carried.items()}
            starts = self._of_warp(shared, self.member)
        with self._in_first_warp(running) as (ahead, whole):
            if first:
                first(whole)
            with builder.when(al.compare("lt", self.member, self._warps) if self._warps > 1 else al.TRUE):
                self._set(starts, applied(ahead, carried) if self._warps > 1 else carried)
            self._set(carried, applied(whole, carried))
        self._meet_warps()
        starts = self._of_warp(shared, al.quotient(self.member, WARP)) if self._warps > 1 else starts
        self._set(self.states, applied(before, starts))

    def _tiles(self, has_results: bool = True) -> Iterator[_Share]:
        """Loops over whole tiles, then with one run to a thread, and then with one step."""
        threads, unroll, rest, typical = self.shape.step_threads, self.shape.unroll, self.count, self.typical
        done: Expr = al.ZERO
        for runs in dict.fromkeys([self.shape.runs, 1]):
            size = threads * runs * unroll
            if (whole := al.quotient(rest, size)).hi:
                with self.rolled("tile", whole, typical // size) as tile:
                    origin = al.linear([(self.start, 1), (done, 1), (tile, size)])
                    with self._whole_tile(origin, runs, has_results) as share:
                        self._prefetch(al.add(origin, size), runs if whole.hi > 1 else 0)
                        yield share
            done, rest, typical = al.add(done, al.scale(whole, size)), al.modulo(rest, size), typical % size
        if rest.hi:
            with self.rolled("tile", al.ceil_quotient(rest, threads), ceil_div(typical, threads)) as tile:
                at = al.linear([(done, 1), (tile, threads), (self.member, 1)])
                last = al.sub(self.loop.repetition.stop, 1)
                with self.fetched(self.loop, al.minimum(al.add(self.start, at), last), 1) as step:
                    yield _Share.of_one_run(step, al.compare("lt", at, self.count))

    @contextmanager
    def _whole_tile(self, origin: Expr, runs: int, has_results: bool = True) -> Iterator[_Share]:
        """One run stays in registers. Several are read twice, from shared memory if they lie side by side."""
        loop, unroll = self.loop, self.shape.unroll
        first = al.linear([(origin, 1), (self.member, runs * unroll)])
        if runs == 1:
            with self.fetched(loop, first, unroll) as step:
                yield _Share.of_one_run(step)
            return
        tile = StagedTile(self.builder, self.shape, self.group, self.member, loop.repetition.step, origin)
        operands = tile.copy_in(self._operands_along())
        along = self.results_along(loop) if has_results and unroll > 1 else {}
        results = dict(zip(along, tile.reserve(each.write.target for each in along.values()), strict=True))

        @contextmanager
        def each_run() -> Iterator[Var]:
            before = self.known
            with self.rolled("run", al.const(runs), runs) as run:
                at = al.linear([(run, unroll), (self.ahead(loop, unroll), 1)])
                self.known = before | {each.access: tile.own(each, at) for each in operands}
                self.diverted = {update: tile.own(each, at) for update, each in results.items()}
                with self.fetched(loop, al.add(first, al.scale(run, unroll)), unroll) as step:
                    yield step
            self.known, self.diverted = before, {}

        yield _Share(each_run, runs)
        tile.copy_out(results.values(), self.may_store)

    def _operands_along(self) -> list[Load]:
        loads = (each.load for each in self.streamed(self.loop) if not each.counters)
        direct = (each for each in loads if not any(isinstance(x, Load) for x in al.nodes_of(each.offset)))
        return [each for each in direct if direction(each, self.loop.repetition.step)]

    def _prefetch(self, origin: Expr, runs: int) -> None:
        """A block does not load while it scans, so the cache fetches as much of its next tile as it can keep."""
        repetition, loads, shape = self.loop.repetition, self._operands_along(), self.shape
        if not (loads and runs and shape.step_threads > 1):
            return
        run_bytes = self.block.extent * self.thread.extent * shape.unroll * sum(each.dtype.itemsize for each in loads)
        run = al.counter("run@loop", min(runs, max(self.device.cache_bytes // 4 // run_bytes, 1)))
        first = al.linear([(origin, 1), (run, shape.step_threads * shape.unroll), (self.member, shape.unroll)])
        step = {repetition.step: al.minimum(first, al.sub(repetition.stop, 1))}
        with self.builder.loops([run]):
            self.builder.emit(*(Prefetch(al.load(each.buffer, al.substitute(each.offset, step))) for each in loads))

    def _summary(self, share: _Share) -> Summary:
        builder, composition = self.builder, self.composition
        own, step_values = self._new("own", composition.identity), list(composition.step.values())
        is_narrow = all(x.dtype.bits <= 32 for x in composition.states.values())
        with builder.when(share.exists), share.each_run() as step:
            run = own if share.runs == 1 else self._new("in_run", composition.identity)
            is_short = is_narrow and step.extent <= _FACTORS_IN_RANGE
            with builder.loops([step]):
                for update in composition.preparing:
                    self.update(update, self.placed[update])
                values = load_fragments(builder, self.now(self.placement.with_loads(step_values)), [])
                new = dict(zip(composition.step, values, strict=True))
                self._set(run, composition.composed(self._values(run), new, is_short))
            if run is not own:
                self._set(own, composition.composed(self._values(own), self._values(run)))
        return self._values(own)

    def _running(self, own: Summary, lanes: int = WARP) -> Summary:
        """The summary of the steps of this thread, and of those before it among so many lanes."""
        builder, threads, running = self.builder, min(self.shape.step_threads, lanes), self._new("running", own)
        if threads > 1:
            with builder.loops([level := al.counter("level@loop", threads.bit_length() - 1)]):
                half = al.op("shift_left", al.const(1), al.add(level))
                # The upper half of each set of lanes reads the last of the lower half.
                to_last = al.op("bit_and", al.op("bit_xor", self.member, al.const(WARP - 1)), al.sub(half, 1))
                lower = self._shuffled(self._values(running), al.op("bit_or", half, to_last))
                with builder.when(al.compare("ne", al.op("bit_and", self.member, half), 0)):
                    self._set(running, self.composition.composed(lower, self._values(running)))
        return self._values(running)

    def _before(self, running: Summary, lanes: int = WARP) -> Summary:
        threads, identity = min(self.shape.step_threads, lanes), self.composition.identity
        lane = al.modulo(self.member, threads)
        previous = self._shuffled(running, al.op("bit_xor", lane, al.maximum(al.sub(lane, 1), 0)))
        return {key: al.select(al.compare("eq", lane, 0), identity[key], each) for key, each in previous.items()}

    def _total(self, running: Summary, lanes: int = WARP) -> Summary:
        threads = min(self.shape.step_threads, lanes)
        return self._shuffled(running, al.sub(threads - 1, al.modulo(self.member, threads)))

    def _shuffled(self, summary: Summary, distance: Expr) -> Summary:
        if distance is al.ZERO:
            return summary
        stored = {key: al.cast(each, stored_type(each.dtype)) for key, each in summary.items()}
        return self._values(self._new("other", {key: al.op("shuffle_xor", x, distance) for key, x in stored.items()}))

    @property
    def _warps(self) -> int:
        return max(self.shape.step_threads // WARP, 1)

    @property
    def _is_first_warp(self) -> Expr:
        """Spelled so that the assembler knows that no warp parts ways, and the cost model that most skip it."""
        warp = al.quotient(self.member, WARP)
        return al.expected(al.compare("eq", al.op("warp_uniform", warp), 0), False) if warp.hi else al.TRUE

    def _of_warp(self, shared: Mapping[K, Buffer], warp: Expr) -> dict[K, Load]:
        at = al.linear([(self.group, self._warps), (al.minimum(warp, self._warps - 1), 1)])
        return {key: al.load(each, at) for key, each in shared.items()}

    def _meet_warps(self) -> None:
        self.builder.emit(*[Barrier()] * (self._warps > 1))

    @contextmanager
    def _in_first_warp(self, running: Summary) -> Iterator[tuple[Summary, Summary]]:
        """Each of its lanes stands for a warp of the row, and gets the summaries of the warps before, and of all."""
        builder, identity = self.builder, self.composition.identity
        if self._warps == 1:
            yield identity, self._total(running)
            return
        size = self._warps * self.shape.groups
        shared = {key: builder.shared("summaries", stored_type(each.dtype), size) for key, each in running.items()}
        with builder.when(al.compare("eq", al.modulo(self.member, WARP), WARP - 1)):
            self._set(self._of_warp(shared, al.quotient(self.member, WARP)), running)
        builder.emit(Barrier())
        with builder.when(self._is_first_warp):
            own = self._values(self._of_warp(shared, al.modulo(self.member, self._warps)))
            running = self._running(own, self._warps)
            yield self._before(running, self._warps), self._total(running, self._warps)

    def _stored(self, part: Expr) -> dict[tuple[str, str], Load]:
        rows, at = al.points(self.nest.rows), self.row
        names = (f"{self.nest.name}.summary{number}" for number in range(len(self.composition.step)))
        buffers = (
            Buffer(name, stored_type(x.dtype), Space.GLOBAL, rows * self.shape.split)
            for name, x in zip(names, self.composition.step.values(), strict=True)
        )
        return {
            key: al.load(each, al.linear([(part, rows), (at, 1)]))
            for key, each in zip(self.composition.step, buffers, strict=True)
        }

    def _new(self, name: str, values: Mapping[K, Expr]) -> dict[K, Load]:
        """Registers that are not counted, since few of them are live at once."""
        buffers = (Buffer(self.builder.unique(name), stored_type(x.dtype), Space.REGISTERS, 1) for x in values.values())
        places = {key: al.load(buffer, 0) for key, buffer in zip(values, buffers, strict=True)}
        self.builder.emit(*(Declare(each.buffer) for each in places.values()))
        self.builder.emit(*(Store(place, al.cast(values[key], place.dtype)) for key, place in places.items()))
        return places

    def _set(self, places: Mapping[K, Load], values: Mapping[K, Expr]) -> None:
        """All at once, since a value may read any of the places."""
        if not set(places.values()).isdisjoint(al.nodes_of(*values.values())) and len(places) > 1:
            values = self._new("next", values)
        self.builder.emit(*(Store(place, al.cast(values[key], place.dtype)) for key, place in places.items()))

    def _values(self, places: Mapping[tuple[str, str], Load]) -> Summary:
        return {key: al.cast(each, self.composition.step[key].dtype) for key, each in places.items()}
